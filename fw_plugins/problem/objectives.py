"""Objectives: the function of the model's logits that a search with gradients maximises."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fw_plugins.problem.goals import Goal, LossName, pick


class Aimed(Protocol):
    """A batch of jobs, as far as an objective needs to know them."""

    @property
    def goal(self) -> Goal: ...
    @property
    def target(self) -> Tensor:
        """``[B, R]``: the margins to aim at. -1 stands for any."""

    @property
    def step(self) -> Tensor: ...
    @property
    def steps(self) -> Tensor: ...


class Objective(ABC):
    """A function to maximise. One that remembers earlier steps is a record with a row per job."""

    def start(self, jobs: Aimed, dtype: torch.dtype) -> "Objective":
        """Return the objective for these jobs, with whatever it remembers set up on the host."""
        return self

    def shared_part(self) -> "Objective":
        """Return the objective without what ``start`` remembers. Equal ones share a batch."""
        return self

    @abstractmethod
    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        """Return each job's value, ``[B]``."""

    def advance(self, jobs: Aimed, logits: Tensor, step_size: Tensor, gap: Tensor) -> None:  # noqa: B027
        """Take note of a step, in place."""


@dataclass(frozen=True)
class Loss(Objective):
    """One of the goal's losses, which aim at no target in particular.

    Attributes:
        name: Which loss.
        margin_from: The step from which the margin takes its place, or None for never.
    """

    name: LossName
    margin_from: int | None = None

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        loss = jobs.goal.loss(self.name, logits)
        if self.margin_from is None:
            return loss
        return loss.where(jobs.step < self.margin_from, jobs.goal.margin(logits))


@dataclass(frozen=True)
class TargetMargin(Objective):
    """The margin of each job's target, or without a target the one that decides success."""

    def start(self, jobs: Aimed, dtype: torch.dtype) -> Objective:
        return _Signed.at_first(jobs, dtype, sign=1)

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        margins, target = jobs.goal.margins(logits), jobs.target[:, 0]
        return jobs.goal.combine(margins).where(target < 0, pick(margins, target.clamp_min(0)))


@dataclass(frozen=True)
class OwnScore(Objective):
    """The target's own score, or without a target minus the label's, whatever the others do."""

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        return jobs.goal.own_score(logits, jobs.target[:, 0])


@dataclass(frozen=True)
class Reversed(Objective):
    """Minus the target's margin, for a defence whose gradient points the wrong way."""

    def start(self, jobs: Aimed, dtype: torch.dtype) -> Objective:
        return _Signed.at_first(jobs, dtype, sign=-1)

    def shared_part(self) -> Objective:
        return TargetMargin()

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        return -TargetMargin().values(jobs, logits)


@dataclass(frozen=True)
class FarSide(Objective):
    """The target's margin, after one step against it.

    A margin such as a distance falls and then rises again along that step, towards a second peak.
    """

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        margin = TargetMargin().values(jobs, logits)
        return margin.where(jobs.step > 0, -margin)


@dataclass(frozen=True)
class _Signed(Objective):
    """The target's margin with a sign for each job, so that both directions share a batch."""

    margin: Objective
    sign: Tensor

    @classmethod
    def at_first(cls, jobs: Aimed, dtype: torch.dtype, sign: int) -> "_Signed":
        margin = WeakestCondition.at_first(jobs, dtype) if jobs.goal.is_joint else TargetMargin()
        return cls(margin, torch.full_like(jobs.step, sign, dtype=dtype))

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        return self.sign * self.margin.values(jobs, logits)

    def advance(self, jobs: Aimed, logits: Tensor, step_size: Tensor, gap: Tensor) -> None:
        self.margin.advance(jobs, logits, step_size, gap)


# Conditions within this many steps' gain of the weakest share its weight.
SOFTNESS = 2.0
# How fast the multipliers follow the weights, and the least weight from which one can come back.
MULTIPLIER_RATE, LEAST_WEIGHT = 0.3, 1e-3


@dataclass(frozen=True)
class WeakestCondition(Objective):
    """A soft minimum of a joint goal's conditions, by the exponential method of multipliers.

    The plain minimum would swing from one condition to the next, and stall short of the optimum.
    This weighted mean is never below the minimum, so its gap still rules a job out.
    """

    log_multipliers: Tensor
    largest_gap: Tensor
    temperature: Tensor

    @classmethod
    def at_first(cls, jobs: Aimed, dtype: torch.dtype) -> "WeakestCondition":
        """Return equal weights for all of the goal's conditions."""
        logits = jobs.target.new_zeros(len(jobs.target), jobs.goal.margin_count, dtype=dtype)
        zeros = torch.zeros_like(_conditions(jobs, logits))
        return cls(zeros, zeros[:, 0], zeros[:, 0])

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        conditions = _conditions(jobs, logits)
        weights = self._weights(conditions.detach())
        weakest = (weights * conditions.where(conditions.isfinite(), 0)).sum(1)
        return jobs.goal.margin(logits).where(jobs.target[:, 0] < 0, weakest)

    def advance(self, jobs: Aimed, logits: Tensor, step_size: Tensor, gap: Tensor) -> None:
        self.largest_gap.clamp_(min=gap)
        self.temperature.copy_(SOFTNESS * step_size * self.largest_gap)
        weights = self._weights(_conditions(jobs, logits)).clamp_min(LEAST_WEIGHT)
        self.log_multipliers.lerp_(weights.log().to(step_size.dtype), MULTIPLIER_RATE)

    def _weights(self, conditions: Tensor) -> Tensor:
        surplus = conditions - conditions.amin(1, keepdim=True)
        temperature = self.temperature[:, None].clamp_min(1e-20)
        return (self.log_multipliers - surplus / temperature).softmax(1)


def _conditions(jobs: Aimed, logits: Tensor) -> Tensor:
    return jobs.goal.conditions(logits, jobs.target.clamp_min(0))
