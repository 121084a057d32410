"""The training attack: exactly K gradients from the clean point, with no wait for the device."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fw_plugins.core.steps import Harmonic
from fw_plugins.problem.best import Problem
from fw_plugins.problem.checks import checked_inputs, checked_labels, leading_classes
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.goal import Goal, LossName
from fw_plugins.problem.isolation import borrowed
from fw_plugins.problem.probing import probed
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.wrapping import device_of
from fw_plugins.search.base import Jobs, State, take_step
from fw_plugins.search.frank_wolfe import FrankWolfe


@dataclass(frozen=True, kw_only=True)
class SoftGoal(Goal):
    shares: Tensor

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        """Cross-entropy. For a hard label, in the form whose gradient cannot underflow."""
        soft = -(self.shares * logits.log_softmax(-1).where(self.shares > 0, 0)).sum(-1)
        return super().loss(name, logits).where(self.shares.amax(1) == 1, soft)


class TrainingAttack:
    """Learns the model's ways and the inputs' form from the batch ``x``."""

    def __init__(
        self, module: nn.Module, threat: Threat, x: Tensor, precision: torch.dtype | None
    ) -> None:
        self.threat, self.precision = threat, precision
        with borrowed(module):
            self.model = probed(module, checked_inputs(x), len(x), pads=False)
        self.domain = Domain(threat, x[:1], self.model.device)
        self.eps = self.domain.eps.to(self.domain.device, self.domain.dtype).flatten(1)

    def suits(self, x: Tensor) -> bool:
        same_form = (x.shape[1:], x.dtype) == (self.domain.x.shape[1:], self.domain.x.dtype)
        return same_form and device_of(self.model.module, self.domain.device) == self.domain.device

    def check(self, x: Tensor, y: Tensor) -> None:
        Domain(self.threat, checked_inputs(x), x.device)
        checked_labels(leading_classes(y, self.model.classes), len(x), self.model.classes)

    def is_flawed(self, x: Tensor, y: Tensor) -> Tensor:
        """The gist of ``check``, as a flag that stays on the device."""
        totals = class_shares(y, self.model.classes).sum(1)
        return ~(self.domain.within_bounds(x.flatten(1)).all() & ((totals - 1).abs() < 0.01).all())

    def __call__(self, x: Tensor, y: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The last iterate, and each sample's distortion."""
        search = FrankWolfe(
            steps=steps,
            rule=Harmonic(),
            loss="ce",
            stops=False,
            distortion=True,
            precision=self.precision,
        )
        with borrowed(self.model.module):
            shares = class_shares(y, self.model.classes)
            near = self.domain.space.around(x.flatten(1).to(self.eps), self.eps.expand(len(x), -1))
            near = replace(near, region=replace(near.region, may_wait=False))
            problem = Problem(near, SoftGoal(shares.argmax(1), shares=shares))
            rows = torch.arange(len(x), device=x.device)
            jobs = Jobs.of(search, "clean", rows, rows)
            state = search.start(
                State.at(torch.zeros_like(near.clean), problem, jobs, self.model.classes)
            )
            for _ in range(steps):
                take_step(search, state, self.model)
            return near.inputs(state.point), search.measures(state)["distortion"]


def class_shares(y: Tensor, classes: int) -> Tensor:
    """Any form of labels as rows that add up to 1."""
    if y.shape[1:] == (classes,):
        return y.to(torch.float32, copy=True)
    column = y.reshape(-1, 1)
    if classes == 2 and y.is_floating_point():  # the probability of class 1
        return torch.cat([1 - column, column], 1).float()
    return (column == torch.arange(classes, device=y.device)).float()
