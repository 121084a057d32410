"""An ART classifier or regressor as a differentiable torch module on raw inputs."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from art.estimators.classification import PyTorchClassifier
from art.estimators.estimator import LossGradientsMixin
from art.estimators.regression import RegressorMixin
from art.estimators.regression.pytorch import PyTorchRegressor
from art.preprocessing.standardisation_mean_std.pytorch import StandardisationMeanStdPyTorch
from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from torch import Tensor, nn

from fw_plugins.bpda.intercept import with_gradient_of
from fw_plugins.models.outputs import are_probabilities, log_probabilities
from fw_plugins.models.wrapping import Wrapped, unwrapped
from fw_plugins.tasks import Task, task_of


def as_module(estimator: Any, task: Task | None = None) -> nn.Module:
    """Return the estimator with its preprocessing and its defences, as one module."""
    defences = [d for d in estimator.postprocessing_defences or () if d.apply_predict]
    # Subclasses with their own predict, such as randomised smoothing, are more than their model.
    if type(estimator).predict in (PyTorchClassifier.predict, PyTorchRegressor.predict):
        model = unwrapped(estimator.model)
    elif isinstance(estimator, RegressorMixin) or not task_of(task).has_classes:
        # ART's loss gradient serves only class scores, so these outputs are taken without one.
        return Wrapped(partial(_predictions, estimator))
    elif (
        isinstance(getattr(estimator, "model", None), LogisticRegression | LinearSVC)
        and not defences
    ):
        model = _Linear(estimator.model)
    else:
        inner = getattr(estimator, "model", None)
        owner = inner if isinstance(inner, nn.Module) else None
        return Wrapped(partial(_through_numpy, estimator), owner)
    return Wrapped(
        lambda x, **side: _postprocess(defences, model(_preprocess(estimator, x), **side)), model
    )


def _postprocess(defences: list[Any], output: Any) -> Any:
    """The defences decide the scores, and the gradient passes them by."""
    if not defences:
        return output
    scores = output.reshape(len(output), -1).float()
    changed = _array(scores)
    for defence in defences:
        changed = defence(changed)
    real = _like(changed, scores)
    real = with_gradient_of(scores, real) if scores.requires_grad else real
    return real.view(output.shape) if real.shape == scores.shape and output.ndim > 2 else real


class _Linear(nn.Module):
    """scikit-learn's decision function, which unlike its probabilities never saturates."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.weight = torch.tensor(model.coef_, dtype=torch.float64)
        self.bias = torch.tensor(model.intercept_, dtype=torch.float64)

    def forward(self, x: Tensor) -> Tensor:
        return x.double() @ self.weight.T + self.bias


def _preprocess(estimator: Any, x: Tensor) -> Tensor:
    dtype = x.dtype
    for operation in estimator.preprocessing_operations:
        if not operation.apply_predict:
            continue
        if type(operation) is StandardisationMeanStdPyTorch:
            x = _standardised(operation, x)
        elif isinstance(operation, PreprocessorPyTorch):
            # EoT returns several draws of each sample. One will do, since attacks draw again.
            drawn, _ = operation.forward(x, None)
            x = drawn[:: len(drawn) // len(x)]
        else:
            x = _NumpyDefence.apply(x, operation)
    return x.to(dtype)


def _standardised(operation: Any, x: Tensor) -> Tensor:
    """ART's own forward sends the mean and std to the device in each call, which no graph can."""
    parts = broadcastable_mean_std(x, operation.mean, operation.std)
    mean, std = (_constant(tuple(part.flat), part.shape, x.device) for part in parts)
    return (x - mean) / std


@cache  # for good, since graphs go on reading these few numbers
def _constant(values: tuple[float, ...], shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu").view(shape).to(device)


@torch.no_grad()
def preprocess_for_fit(estimator: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Defences such as label smoothing and mixup change the one-hot labels too."""
    dtype = x.dtype
    for operation in estimator.preprocessing_operations:
        if not operation.apply_fit:
            continue
        if isinstance(operation, PreprocessorPyTorch):
            x, y = operation.forward(x, y)
        else:
            new_x, new_y = operation(_array(x), _array(y))
            x, y = _like(new_x, x), _like(new_y, y)
    return x.to(dtype), y


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().cpu().numpy().copy()


def _like(array: Any, other: Tensor) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array)).to(other)


class _NumpyDefence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operation: Any) -> Tensor:
        ctx.operation, ctx.x = operation, _array(x)
        return _like(operation(_array(x))[0], x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _like(ctx.operation.estimate_gradient(ctx.x, _array(gradient)), gradient), None


def _predictions(estimator: Any, x: Tensor) -> Tensor:
    return torch.tensor(np.asarray(estimator.predict(_array(x)), np.float32), device=x.device)


def _through_numpy(estimator: Any, x: Tensor) -> Tensor:
    if not isinstance(estimator, LossGradientsMixin):
        x = x.detach()
    logits: Tensor = _NumpyClassifier.apply(x, estimator)
    return logits


class _NumpyClassifier(torch.autograd.Function):
    """Logits from ``predict``, and their gradient from ``loss_gradient``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, estimator: Any) -> Tensor:
        ctx.estimator, ctx.x = estimator, _array(x)
        scores = _like(estimator.predict(ctx.x), x).reshape(len(x), -1)
        ctx.single = scores.shape[1] == 1
        if ctx.single:  # ART reads one column as the probability of class 1
            scores = torch.cat([1 - scores, scores], dim=1)
        ctx.labels_only = bool(((scores == 0) | (scores == 1)).all())
        return log_probabilities(scores) if are_probabilities(scores).all() else scores

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        """Our losses raise some logits and lower others by the same total.

        The cross-entropy gradients for those two sets of soft labels differ by just that
        direction, so two calls serve any number of classes.
        """
        raised, lowered = weights.clamp_min(0), (-weights).clamp_min(0)
        total = raised.sum(1, keepdim=True)

        def loss_gradient(share: Tensor) -> Tensor:
            labels = share / total.clamp_min(torch.finfo(share.dtype).tiny)
            if ctx.labels_only:
                # Bare labels do not say which rival is closest, so only a named class counts.
                named = (labels.amax(1) > 0.99).to(labels.dtype)
            else:
                named = torch.ones_like(labels[:, 0])
            with torch.enable_grad():  # for estimators that are themselves written in torch
                found = ctx.estimator.loss_gradient(ctx.x, _array(labels[:, ctx.single :]))
            return _like(found, weights).flatten(1) * named[:, None]

        return ((loss_gradient(lowered) - loss_gradient(raised)) * total).view(ctx.x.shape), None
