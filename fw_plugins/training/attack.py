"""The training attack: exactly K gradients from the clean point, with no wait for the device."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fw_plugins.attacks.objective import input_gradient
from fw_plugins.core.loop import Observation, frank_wolfe
from fw_plugins.core.steps import Harmonic
from fw_plugins.errors import InputError
from fw_plugins.problem.checks import checked_inputs, checked_labels
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.isolation import borrowed
from fw_plugins.problem.losses import cross_entropy_odds
from fw_plugins.problem.model import Classifier
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.wrapping import device_of


class TrainingAttack:
    """Learns the model's ways and the inputs' form from the batch ``x``."""

    def __init__(
        self, model: nn.Module, threat: Threat, x: Tensor, precision: torch.dtype | None
    ) -> None:
        self.model, self.threat, self.precision = model, threat, precision
        with borrowed(model):
            self.classifier = Classifier(model, checked_inputs(x))
        self.domain = Domain(threat, x[:1], self.classifier.device)
        self.eps = self.domain.eps.to(self.domain.device, self.domain.dtype).flatten(1)

    def suits(self, x: Tensor) -> bool:
        same_form = (x.shape[1:], x.dtype) == (self.domain.x.shape[1:], self.domain.x.dtype)
        return same_form and device_of(self.model, self.domain.device) == self.domain.device

    def check(self, x: Tensor, y: Tensor) -> None:
        Domain(self.threat, checked_inputs(x), x.device)
        classes = self.classifier.classes
        if not _is_soft(y, classes):
            checked_labels(y, len(x), classes)
            return
        shares = class_shares(y, classes)
        checked_labels(shares, len(x), classes)
        if not ((shares.sum(1) - 1).abs() < 0.01).all():
            raise InputError("Each row of soft labels must add up to 1. Divide it by its sum.")

    def is_flawed(self, x: Tensor, y: Tensor) -> Tensor:
        """The gist of ``check``, as a flag that stays on the device."""
        totals = class_shares(y, self.classifier.classes).sum(1)
        return ~(self.domain.within_bounds(x.flatten(1)).all() & ((totals - 1).abs() < 0.01).all())

    def __call__(self, x: Tensor, y: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The last iterate, and each sample's distortion."""
        with borrowed(self.model), self.classifier.lowered(self.precision):
            shares = class_shares(y, self.classifier.classes)
            near = self.domain.surround(x.flatten(1).to(self.eps), self.eps.expand(len(x), -1))

            def objective(point: Tensor, rows: Tensor, step: int, *, gradient: bool) -> Observation:
                inputs = near.rounded_inputs(point).requires_grad_()
                loss = _ascended_loss(self.classifier(inputs), shares)
                slope = near.pull_back(input_gradient(self.classifier, loss, inputs))
                value = loss.detach().to(point.dtype)
                return Observation(value, torch.zeros_like(value, dtype=torch.bool), slope)

            region, start = replace(near.region, may_wait=False), torch.zeros_like(near.clean)
            found = frank_wolfe(
                objective, region, start, steps=steps, rule=Harmonic(), distortion=True
            )
            return near.rounded_inputs(found.point), found.distortion


def _is_soft(y: Tensor, classes: int) -> bool:
    is_one_probability = classes == 2 and y.is_floating_point() and y.shape[1:] in ((), (1,))
    return y.shape[1:] == (classes,) or is_one_probability


def class_shares(y: Tensor, classes: int) -> Tensor:
    """Any form of labels as rows that add up to 1."""
    if y.shape[1:] == (classes,):
        return y.to(torch.float32, copy=True)
    column = y.reshape(-1, 1)
    if _is_soft(y, classes):
        return torch.cat([1 - column, column], 1).float()
    return (column == torch.arange(classes, device=y.device)).float()


def _ascended_loss(logits: Tensor, shares: Tensor) -> Tensor:
    """Cross-entropy. For a hard label, in the form whose gradient cannot underflow."""
    most, labels = shares.max(1)
    soft = nn.functional.cross_entropy(logits, shares.to(logits.dtype), reduction="none")
    return cross_entropy_odds(logits, labels).where(most == 1, soft)
