"""What counts as success, and the losses that lead there.

Logits are ``[B, classes]``, or ``[W, B, classes]`` for several points per sample.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

LossName = Literal["ce", "margin", "dlr"]
LOSSES = get_args(LossName)


def pick(values: Tensor, classes: Tensor) -> Tensor:
    """Each row's value for its own class."""
    return values.gather(-1, classes.expand(values.shape[:-1])[..., None])[..., 0]


def _without(values: Tensor, classes: Tensor, fill: float) -> Tensor:
    return values.scatter(-1, classes.expand(values.shape[:-1])[..., None], fill)


@dataclass(frozen=True)
class Goal:
    labels: Tensor
    """The classes to leave, or if ``targeted``, to reach."""
    targeted: bool = False
    is_joint: ClassVar[bool] = False
    """Success needs several leads to be positive at once."""

    @property
    def needed(self) -> int:
        """How many classes must lead."""
        return 1

    @property
    def is_possible(self) -> Tensor:
        return torch.ones_like(self.labels, dtype=torch.bool)

    def met(self, prediction: Tensor, scores: Tensor) -> Tensor:
        """Both come from the model's real output."""
        return (prediction == self.labels) == self.targeted

    def leads(self, logits: Tensor) -> Tensor:
        """How far each class is ahead of what it must beat. Minus infinity if it cannot count."""
        return _without(logits - pick(logits, self.labels)[..., None], self.labels, -torch.inf)

    def margin(self, logits: Tensor) -> Tensor:
        """Positive where the goal is met."""
        margin = self.leads(logits).amax(-1)
        return -margin if self.targeted else margin

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        """The function that an attack without a target maximises."""
        ranks = 4 if self.targeted else 3
        if name == "ce":  # its softplus is cross-entropy: the same direction, but no underflow
            loss = self.leads(logits).logsumexp(-1)
            return -loss if self.targeted else loss
        if name == "dlr" and logits.shape[-1] >= ranks:  # Croce and Hein's scale-free margin
            top = logits.topk(ranks).values
            return self.margin(logits) / (top[..., 0] - top[..., 2:].mean(-1) + 1e-12)
        return self.margin(logits)

    def conditions(self, logits: Tensor, targets: Tensor) -> Tensor:
        """``[B, M]`` differences of logits, which must all be positive for those targets to win."""
        return self.leads(logits).gather(1, targets)


@dataclass(frozen=True, kw_only=True)
class ReachClass(Goal):
    """The prediction must become the chosen class. A sample of that class has nothing to fear."""

    chosen: Tensor
    is_joint = True

    @property
    def is_possible(self) -> Tensor:
        return self.chosen != self.labels

    def met(self, prediction: Tensor, scores: Tensor) -> Tensor:
        return (prediction == self.chosen) & self.is_possible

    def leads(self, logits: Tensor) -> Tensor:
        lead = pick(logits, self.chosen) - _without(logits, self.chosen, -torch.inf).amax(-1)
        classes = torch.arange(logits.shape[-1], device=logits.device)
        counts = (classes == self.chosen[:, None]) & (classes != self.labels[:, None])
        return lead[..., None].where(counts, -torch.inf)

    def conditions(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _without(pick(logits, self.chosen)[:, None] - logits, self.chosen, torch.inf)


@dataclass(frozen=True, kw_only=True)
class AvoidRejection(Goal):
    """The prediction must be wrong, and not the class that means "rejected"."""

    reject: Tensor
    is_joint = True

    def met(self, prediction: Tensor, scores: Tensor) -> Tensor:
        return (prediction != self.labels) & (prediction != self.reject)

    def leads(self, logits: Tensor) -> Tensor:
        leads = logits - pick(logits, self.labels).maximum(pick(logits, self.reject))[..., None]
        return _without(_without(leads, self.labels, -torch.inf), self.reject, -torch.inf)

    def conditions(self, logits: Tensor, targets: Tensor) -> Tensor:
        rivals = torch.stack([self.labels, self.reject], 1)
        return logits.gather(1, targets[:, :1]) - logits.gather(1, rivals)


@dataclass(frozen=True, kw_only=True)
class LeaveTop(Goal):
    """``k`` other classes must all outrank the label."""

    k: int
    is_joint = True

    @property
    def needed(self) -> int:
        return self.k

    def met(self, prediction: Tensor, scores: Tensor) -> Tensor:
        # A tie goes to the lower class, as it does in argmax.
        leads = self.leads(scores)
        is_lower = torch.arange(leads.shape[-1], device=leads.device) < self.labels[:, None]
        return ((leads > 0) | ((leads == 0) & is_lower)).sum(-1) >= self.k

    def margin(self, logits: Tensor) -> Tensor:
        return self.leads(logits).topk(self.k).values[..., -1]

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        top = self.leads(logits).topk(self.k).values
        return -(-top).logsumexp(-1) if name == "ce" else top[..., -1]
