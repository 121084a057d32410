"""Stopping rules: when a Frank-Wolfe job ends before its last step.

The gap, ``<v - x, gradient>``, is what a linear model of the loss says is left to gain. If the
loss stays negative even with a multiple of the gap added, the job cannot succeed.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.models.model import Obstacle

# A smoothed gradient soon sees nothing left, while the true one may add this share of its gain.
UNSEEN_SHARE = 0.1


class JobProgress(Protocol):
    """A batch of jobs, as far as a stopping rule needs to know them."""

    @property
    def step(self) -> Tensor: ...
    @property
    def done(self) -> Tensor: ...
    @property
    def fooled(self) -> Tensor: ...
    @property
    def slack(self) -> Tensor: ...
    @property
    def gap(self) -> Tensor: ...
    @property
    def has_gradient(self) -> Tensor: ...


@dataclass(frozen=True)
class StoppingRule:
    """The base of the rules. One that remembers earlier steps has a row for each job."""

    ends_early: ClassVar[bool] = True

    def start(self, point: Tensor, surrogates: frozenset[Obstacle]) -> "StoppingRule":
        """Return the rule for jobs that begin at these points, with these surrogates."""
        return self

    def promised_gain(self, jobs: JobProgress, loss: Tensor, gap: Tensor) -> Tensor:
        """Return what is left to gain, given this step's gap. ``jobs.gap`` is the last one's."""
        return gap

    def is_finished(self, jobs: JobProgress, loss: Tensor) -> Tensor:
        """Flag the jobs that have succeeded, cannot move, or cannot succeed."""
        # A single mean of a randomised model's gradients may cancel, so the first step is spared.
        is_stuck = ~jobs.has_gradient & (jobs.step > 0)
        return jobs.fooled | is_stuck | self._is_hopeless(jobs, loss)

    def _is_hopeless(self, jobs: JobProgress, loss: Tensor) -> Tensor:
        return (torch.addcmul(loss, jobs.slack, jobs.gap) < 0) & (jobs.slack < torch.inf)


@dataclass(frozen=True)
class AllSteps(StoppingRule):
    """Every job takes every step, as in PGD. Its last point is its result."""

    ends_early = False


@dataclass(frozen=True)
class GapRule(StoppingRule):
    """A job ends once it has succeeded, or its gap says that it cannot."""

    def start(self, point: Tensor, surrogates: frozenset[Obstacle]) -> StoppingRule:
        if "relu" not in surrogates:
            return self
        zeros = per_job(0, point)
        return DampedGapRule(first_loss=zeros, first_gain=zeros, scale=zeros + 1)


@dataclass(frozen=True)
class DampedGapRule(StoppingRule):
    """The gap rule for smoothed ReLUs, each layer of which shortens the gradient.

    Such a gap promises too little, so it is scaled by how far the first step outdid it.
    """

    first_loss: Tensor
    first_gain: Tensor
    scale: Tensor

    def promised_gain(self, jobs: JobProgress, loss: Tensor, gap: Tensor) -> Tensor:
        copy_where(jobs.step == 0, loss, self.first_loss)
        gain, is_due = (loss - self.first_loss).nan_to_num(0, 0, 0), (jobs.step == 1) & ~jobs.done
        copy_where(is_due, gain, self.first_gain)
        copy_where(is_due, (gain / jobs.gap).nan_to_num(1, 1, 1).clamp_min(1), self.scale)
        return (self.scale * gap).maximum(UNSEEN_SHARE * self.first_gain)

    def _is_hopeless(self, jobs: JobProgress, loss: Tensor) -> Tensor:
        return super()._is_hopeless(jobs, loss) & (jobs.step > 0)  # once the scale is known
