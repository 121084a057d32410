"""Perturbation to loss, gradient and success. The only caller of autograd on inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fw_plugins.attacks.losses import LossName, attack_loss
from fw_plugins.attacks.neighbourhood import Neighbourhood
from fw_plugins.attacks.task import Task
from fw_plugins.core.loop import Observation

# Logits shift by about this share with the batch size. A slimmer lead may not survive the verifier.
LOGIT_NOISE = 1e-5


class NoGradientError(ValueError):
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
        self.classifier = task.classifier
        self.labels = task.labels[samples]
        self.near = self._running = near
        self.draws = draws
        self._loss = attack_loss(loss, task.targeted)
        self._margin = attack_loss("margin", task.targeted)

    def loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        return self._loss(logits, self.labels[rows])

    def __call__(self, point: Tensor, rows: Tensor, step: int, *, gradient: bool) -> Observation:
        if len(rows) != len(self._running.clean):  # rows only ever leave
            self._running = self.near[rows]
        inputs = self._running.inputs(point).requires_grad_(gradient)
        draws = self.draws(step)
        value, success, slope = self._draw(inputs, rows)
        for _ in range(draws - 1):
            more_value, more_success, more_slope = self._draw(inputs, rows)
            value, success = value + more_value, success & more_success
            if slope is not None and more_slope is not None:
                slope = slope + more_slope
        if slope is not None and draws > 1:
            slope = slope / draws
        return Observation(value / draws, success, slope)

    def _draw(self, inputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        with torch.set_grad_enabled(inputs.requires_grad):
            logits = self.classifier(inputs)
            loss = self.loss(logits, rows)
            slope = self._gradient(loss, inputs) if inputs.requires_grad else None
        logits = logits.detach()
        noise = LOGIT_NOISE * logits.amax(1).abs()
        success = self._margin(logits, self.labels[rows]) > noise
        return loss.detach().to(self.near.clean.dtype), success, slope

    def _gradient(self, loss: Tensor, inputs: Tensor) -> Tensor:
        if not loss.requires_grad:
            raise NoGradientError
        (slope,) = torch.autograd.grad(loss.sum(), inputs, allow_unused=True)
        if slope is None:
            raise NoGradientError
        self.classifier.passes += len(inputs)
        return self.near.pull_back(slope)
