"""``onnx:FILE``. ONNX Runtime gives every score, and a conversion to torch only the gradients."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fw_plugins.errors import InputError
from fw_plugins.hosts import require_host
from fw_plugins.loading.loaded import LoadedModel, ModelRequest
from fw_plugins.loading.programs import digest_of, image_shape, in_batches, model_file
from fw_plugins.models.bpda.intercept import with_gradient_of
from fw_plugins.models.numpy_models import as_array, led_by, logs_of
from fw_plugins.models.outputs import are_probabilities

require_host("onnx", "onnxruntime")
require_host("onnx", "onnx2pytorch")

import onnx
import onnx2pytorch
import onnxruntime

TYPES = {
    "tensor(float)": torch.float32,
    "tensor(double)": torch.float64,
    "tensor(float16)": torch.float16,
}
HEADS = ("Softmax", "LogSoftmax", "Sigmoid")
# A conversion whose scores differ by more than this share is another model.
TOLERANCE = 0.02


def load(request: ModelRequest) -> LoadedModel:
    path = model_file(request)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        stored = onnx.load(path)
    except Exception as error:  # the runtime's errors share no class
        raise InputError(
            f"ONNX Runtime cannot load {path} ({' '.join(str(error).split()):.200}). "
            "Export it again, and keep any .data file beside it."
        ) from None
    network = Runtime(session, stored, path)
    return LoadedModel(
        network,
        shape=image_shape(network.sizes),
        class_names=network.classes,
        # The weights may lie in a file of their own.
        file_digest=digest_of(path, (weight.raw_data for weight in stored.graph.initializer)),
    )


class Runtime(nn.Module):
    def __init__(self, session: Any, stored: Any, path: Path) -> None:
        super().__init__()
        inputs = session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in TYPES or len(inputs[0].shape) < 2:
            kinds = ", ".join(f"{one.name}: {one.type} {one.shape}" for one in inputs)
            raise InputError(
                f"{path} takes {kinds}. Export a model whose one input is a batch of floats."
            )
        self.session, self.name, self.dtype = session, inputs[0].name, TYPES[inputs[0].type]
        rows, *self.sizes = inputs[0].shape
        self.rows = rows if isinstance(rows, int) and rows > 0 else None
        self.is_channels_last = (
            len(self.sizes) == 3 and self.sizes[2] in (1, 3) and self.sizes[0] not in (1, 3)
        )
        if self.is_channels_last:  # as Keras exports
            self.sizes = [self.sizes[2], *self.sizes[:2]]
        self.classes = _classes(stored)
        self._conversion = _Conversion(stored)

    def forward(self, x: Tensor) -> Any:
        if self.is_channels_last and x.shape[1] == self.sizes[0]:
            x = x.permute(0, 2, 3, 1)
        return in_batches(self._run, x.to("cpu", self.dtype), self.rows or 1, self.rows)

    def _run(self, x: Tensor) -> Any:
        try:
            outputs = self.session.run(None, {self.name: as_array(x)})
        except Exception as error:
            raise RuntimeError(" ".join(str(error).split())) from None
        if self.classes is not None:
            return _of_classifier(outputs, self.classes)
        return self._conversion.joined(x, [torch.from_numpy(np.asarray(o)) for o in outputs])


def _classes(stored: Any) -> list[Any] | None:
    """Those of a classifier that was converted from scikit-learn or its like."""
    for node in reversed(stored.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return [name.decode() for name in attribute.strings] or list(attribute.ints)
    return None


def _of_classifier(outputs: list[Any], classes: list[Any]) -> Tensor:
    """It returns its label first, and then scores, which may be a dict for each sample."""
    predicted = np.asarray(outputs[0]).reshape(-1, 1) == np.array(classes, object)
    if not predicted.any(1).all():
        raise InputError("The model's first output is not its label. Export it with that label.")
    scores = outputs[-1]
    if isinstance(scores, list):
        scores = np.array([[row[name] for name in classes] for row in scores])
    if scores.shape != predicted.shape:
        scores = predicted * 2.0 - 1
    are_shares = are_probabilities(torch.from_numpy(scores)).all()
    return led_by(predicted, logs_of(scores) if are_shares else scores)


class _Conversion:
    """No module, so that nothing trains or moves the copy apart from the file."""

    def __init__(self, stored: Any) -> None:
        self._model: Callable[[Tensor], Any] | None = None
        kinds = [node.op_type for node in stored.graph.node if node.op_type != "Identity"]
        # The logits under a head are read from the conversion, which must then always run.
        self._has_head = bool(kinds) and kinds[-1] in HEADS
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self._model = onnx2pytorch.ConvertModel(stored).eval().requires_grad_(False)
            except Exception:  # an operator that it lacks
                return

    def joined(self, x: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        """The outputs, with gradients for as long as the conversion repeats them."""
        if self._model is None or not (x.requires_grad or self._has_head):
            return outputs
        try:
            found = self._model(x.contiguous())
            pairs = list(zip([found] if isinstance(found, Tensor) else found, outputs, strict=True))
            if all(_repeats(*pair) for pair in pairs):
                return [with_gradient_of(a, b) if a.requires_grad else b for a, b in pairs]
        except Exception:  # or one that it runs wrongly
            pass
        self._model = None
        return outputs


def _repeats(converted: Tensor, real: Tensor) -> bool:
    if not real.is_floating_point():
        return True
    allowed = TOLERANCE * float(real.nan_to_num(0, 0, 0).abs().max())
    return converted.shape == real.shape and torch.allclose(
        converted.detach().to(real), real, 0, allowed, equal_nan=True
    )
