"""Perturbation to loss, gradient and success. The only caller of autograd on inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fw_plugins.attacks.task import Task
from fw_plugins.core.loop import Observation
from fw_plugins.core.tensors import concatenate
from fw_plugins.errors import InputError
from fw_plugins.problem.losses import LossName, attack_loss
from fw_plugins.problem.model import Classifier
from fw_plugins.problem.neighbourhood import Neighbourhood

# Logits shift by about this share with the batch size. A slimmer lead may not survive the verifier.
LOGIT_NOISE = 1e-5


class NoGradientError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output has no gradient with respect to its input, so a gradient attack "
            "would report it as robust without having tested it. Remove any detach(), no_grad() or "
            "NumPy step from its forward pass."
        )


class AttackObjective:
    """The loss of the task's ``samples``, averaged over ``draws(step)`` runs of the model."""

    def __init__(
        self,
        task: Task,
        samples: Tensor,
        near: Neighbourhood,
        loss: LossName,
        draws: Callable[[int], int],
    ) -> None:
        self.classifier, self.batch_size = task.classifier, task.batch_size
        self.labels = task.labels[samples]
        self.near = self._running = near
        self.draws = draws
        self._loss = attack_loss(loss, task.targeted)
        self._margin = attack_loss("margin", task.targeted)
        self._is_margin = loss == "margin"

    def score(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to ascend, and the value by which points are compared."""
        loss = self._loss(logits, self.labels[rows])
        return loss, loss

    def __call__(self, point: Tensor, rows: Tensor, step: int, *, gradient: bool) -> Observation:
        if len(rows) != len(self._running.clean):  # rows only ever leave
            self._running = self.near[rows]
        inputs = self._running.inputs(point)
        if len(rows) <= self.batch_size:
            return self._average(inputs.requires_grad_(gradient), rows, self.draws(step))
        parts = [
            self._average(part.detach().requires_grad_(gradient), part_rows, self.draws(step))
            for part, part_rows in zip(
                inputs.split(self.batch_size), rows.split(self.batch_size), strict=True
            )
        ]
        return concatenate(parts)

    def _average(self, inputs: Tensor, rows: Tensor, draws: int) -> Observation:
        value, success, slope = self._draw(inputs, rows)
        if draws == 1:
            return Observation(value, success, slope)
        for _ in range(draws - 1):
            more_value, more_success, more_slope = self._draw(inputs, rows)
            value, success = value + more_value, success & more_success
            if slope is not None and more_slope is not None:
                slope = slope + more_slope
        return Observation(value / draws, success, None if slope is None else slope / draws)

    def _draw(self, inputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        slope = None
        with torch.set_grad_enabled(inputs.requires_grad):
            logits = self.classifier(inputs)
            loss, value = self.score(logits, rows)
            if inputs.requires_grad:
                slope = self.near.pull_back(input_gradient(self.classifier, loss, inputs))
        logits = logits.detach()
        margin = value.detach() if self._is_margin else self._margin(logits, self.labels[rows])
        success = margin > logits.amax(1).abs_().mul_(LOGIT_NOISE)
        return value.detach().to(self.near.clean.dtype), success, slope


def input_gradient(
    classifier: Classifier, loss: Tensor, inputs: Tensor, *, again: bool = False
) -> Tensor:
    """Each row's gradient of its own loss. ``again`` keeps the forward pass for another."""
    if not loss.requires_grad:
        raise NoGradientError
    (slope,) = torch.autograd.grad(loss.sum(), inputs, retain_graph=again, allow_unused=True)
    if slope is None:
        raise NoGradientError
    classifier.passes += classifier.padded(len(inputs))
    return slope
