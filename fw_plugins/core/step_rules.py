"""Step rules: how far a Frank-Wolfe step moves towards the oracle's vertex.

A step size is a mixing weight between 0 and 1, and not a distance. Steps count from zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST
from fw_plugins.core.rows import copy_where
from fw_plugins.errors import InputError


class Position(Protocol):
    """Where each job of a batch stands, as far as a step rule needs to know."""

    @property
    def step(self) -> Tensor: ...
    @property
    def done(self) -> Tensor: ...
    @property
    def point(self) -> Tensor: ...
    @property
    def direction(self) -> Tensor: ...


class RuleState(Protocol):
    """What a rule remembers: a record with one row for each job."""

    def advance(self, jobs: Position, loss: Tensor) -> Tensor:
        """Return each job's step size. A rule may first send a job back to an earlier point."""


class StepRule(ABC):
    """A way to choose the size of each step."""

    @abstractmethod
    def start(self, steps: int, point: Tensor) -> RuleState:
        """Begin runs of ``steps`` steps from the ``[B, D]`` points."""

    def radii(self, steps: int) -> list[float] | None:
        """Return each step's radius in multiples of eps, or None if it is always eps."""
        return None


class Schedule(StepRule):
    """A rule that depends on the step's number alone. Subclass it and write ``size_at``."""

    @abstractmethod
    def size_at(self, step: int, steps: int) -> float:
        """Return the size of step number ``step`` in a run of ``steps`` steps."""

    def start(self, steps: int, point: Tensor) -> RuleState:
        return _ScheduleState(per_step([self.size_at(step, steps) for step in range(steps)], point))


def per_job(value: float, point: Tensor) -> Tensor:
    """Return ``[B]`` copies of a number, on the host and in the points' type."""
    return torch.full(point.shape[:1], value, dtype=point.dtype, device=HOST)


def per_step(values: Sequence[float], point: Tensor) -> Tensor:
    """Return a ``[B, steps]`` table on the host: jobs in one batch are at different steps."""
    return torch.tensor(values, dtype=point.dtype, device=HOST).expand(len(point), -1)


def at_step(table: Tensor, step: Tensor) -> Tensor:
    """Return each job's entry of such a table. After the last step, it stays the last."""
    return table.gather(1, step.clamp_max(table.shape[1] - 1)[:, None])[:, 0]


@dataclass(frozen=True)
class _ScheduleState:
    sizes: Tensor

    def advance(self, jobs: Position, loss: Tensor) -> Tensor:
        return at_step(self.sizes, jobs.step)


def _require_fraction(name: str, value: float) -> None:
    if not 0 < value <= 1:
        raise InputError(
            f"{name} must be above 0 and at most 1, but is {value}. "
            "Frank-Wolfe steps are mixing weights, not distances: try 0.5."
        )


@dataclass(frozen=True)
class Constant(Schedule):
    """The same size at every step.

    Args:
        size: Above 0, and at most 1.

    Raises:
        InputError: If the size is out of range.
    """

    size: float

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)

    def size_at(self, step: int, steps: int) -> float:
        return self.size


@dataclass(frozen=True)
class Harmonic(Schedule):
    """The classic Frank-Wolfe rule: step ``t`` has the size ``c / (c + t)``.

    Args:
        c: At least 1. A larger value keeps the steps large for longer.

    Raises:
        InputError: If ``c`` is below 1.
    """

    c: float = 2.0

    def __post_init__(self) -> None:
        if not self.c >= 1:
            raise InputError(f"c must be at least 1, but is {self.c}. The usual value is 2.")

    def size_at(self, step: int, steps: int) -> float:
        return self.c / (self.c + step)


@dataclass(frozen=True)
class Power(Schedule):
    """A power law: step ``t`` has the size ``1 / (t + 1) ** exponent``.

    Args:
        exponent: Above 0, and at most 1.

    Raises:
        InputError: If the exponent is out of range.
    """

    exponent: float = 1.0

    def __post_init__(self) -> None:
        _require_fraction("exponent", self.exponent)

    def size_at(self, step: int, steps: int) -> float:
        return float((step + 1) ** -self.exponent)


@dataclass(frozen=True)
class Stepwise(Schedule):
    """A size that falls by a fixed factor at fixed intervals.

    Args:
        size: The first size: above 0, and at most 1.
        factor: What the size is multiplied by, in the same range.
        every: The number of steps between two changes.

    Raises:
        InputError: If a value is out of range.
    """

    size: float
    factor: float
    every: int

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)
        _require_fraction("factor", self.factor)
        if self.every < 1:
            raise InputError(f"every must be a number of steps, at least 1, but is {self.every}.")

    def size_at(self, step: int, steps: int) -> float:
        return self.size * self.factor ** (step // self.every)


@dataclass(frozen=True)
class Linear(StepRule):
    """A size that falls in a straight line to zero over the run.

    Args:
        size: The first size: above 0, and at most 1.

    Raises:
        InputError: If the size is out of range.
    """

    size: float = 1.0

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)

    def start(self, steps: int, point: Tensor) -> RuleState:
        return _LinearState(per_job(self.size, point), per_job(steps, point))


@dataclass(frozen=True)
class _LinearState:
    """It has no table, so that runs of any length can share a batch."""

    size: Tensor
    steps: Tensor

    def advance(self, jobs: Position, loss: Tensor) -> Tensor:
        return self.size * (1 - jobs.step / self.steps)


@dataclass(frozen=True)
class Shrinking(Schedule):
    """A rule for sparse regions: it begins in a wider ball, and shrinks that to eps in stages.

    At eps itself the oracle keeps choosing the few features with the steepest gradient, and
    misses those that pay only once they have moved far. The idea is that of Croce and Hein's
    multi-radius APGD for L1 (2021).

    Args:
        widest: The first radius, in multiples of eps.
        stages: The number of wider balls.
    """

    widest: float = 4.0
    stages: int = 7

    def size_at(self, step: int, steps: int) -> float:
        return self._sizes_and_radii(steps)[step][0]

    def radii(self, steps: int) -> list[float]:
        return [radius for _, radius in self._sizes_and_radii(steps)]

    def _sizes_and_radii(self, steps: int) -> list[tuple[float, float]]:
        """A third of the steps are taken at eps. In each stage the size falls to zero."""
        last = max(steps // 3, 1)
        count = min(self.stages, steps - last)
        stages = [
            ((steps - last + n) // count, 0.4 if n else 1.0, self.widest ** (1 - n / count))
            for n in range(count)
        ]
        return [
            (size * (1 - step / length), radius)
            for length, size, radius in [*stages, (last, 0.3, 1.0)]
            for step in range(length)
        ]


@dataclass(frozen=True)
class Halving(StepRule):
    """ASFW's rule, from Algorithm 4 of the SFW paper.

    At each checkpoint, a job that has stalled halves its step size and returns to its best point.

    Args:
        size: The initial step size: above 0, and at most 1.
        rho: A job has stalled if fewer than this share of its steps raised the loss.
        first: Another size for step 0 alone. None leaves it at ``size``, as in the paper.

    Raises:
        InputError: If a value is out of range.
    """

    size: float = 0.75
    rho: float = 0.75
    first: float | None = None

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)
        _require_fraction("rho", self.rho)
        if self.first is not None:
            _require_fraction("first", self.first)

    def start(self, steps: int, point: Tensor) -> RuleState:
        spans = {end: end - begin for begin, end in pairwise([0, *checkpoints(steps)])}
        return _HalvingState(
            rule=self,
            spans=per_step([spans.get(step, 0) for step in range(steps)], point),
            size=per_job(self.size, point),
            rises=per_job(0, point),
            previous_loss=per_job(torch.inf, point),
            best_loss=per_job(-torch.inf, point),
            best_point=point,
            best_direction=torch.zeros_like(point),
            best_loss_at_checkpoint=per_job(0, point),
            halved_at_checkpoint=per_job(0, point).bool(),
        )


def checkpoints(steps: int) -> list[int]:
    """Return APGD's checkpoints (Croce and Hein, 2020), computed in whole percent."""
    percents = [0, 22]
    while percents[-1] < 100:
        percents.append(percents[-1] + max(percents[-1] - percents[-2] - 3, 6))
    return sorted({-(-percent * steps // 100) for percent in percents[1:-1]})


@dataclass(frozen=True)
class _HalvingState:
    rule: Halving
    spans: Tensor
    """At a checkpoint, the steps since the last one. Elsewhere zero."""
    size: Tensor
    rises: Tensor
    """How many steps have raised the loss since the last checkpoint."""
    previous_loss: Tensor
    best_loss: Tensor
    best_point: Tensor
    best_direction: Tensor
    best_loss_at_checkpoint: Tensor
    halved_at_checkpoint: Tensor

    def advance(self, jobs: Position, loss: Tensor) -> Tensor:
        self._keep_if_best(jobs, loss)
        stalled = self._has_stalled(jobs.step, loss) & ~jobs.done
        copy_where(stalled, self.size / 2, self.size)
        copy_where(stalled, self.best_point, jobs.point)
        copy_where(stalled, self.best_direction, jobs.direction)
        torch.where(stalled, self.best_loss, loss, out=self.previous_loss)
        return self.size.masked_fill(jobs.step == 0, self.rule.first or self.rule.size)

    def _keep_if_best(self, jobs: Position, loss: Tensor) -> None:
        is_best = loss > self.best_loss
        copy_where(is_best, loss, self.best_loss)
        copy_where(is_best, jobs.point, self.best_point)
        copy_where(is_best, jobs.direction, self.best_direction)

    def _has_stalled(self, step: Tensor, loss: Tensor) -> Tensor:
        span = at_step(self.spans, step)
        is_checkpoint = span > 0
        self.rises.add_(loss > self.previous_loss)
        oscillates = self.rises < self.rule.rho * span  # condition (i)
        is_no_better = self.best_loss <= self.best_loss_at_checkpoint
        stagnates = is_no_better & ~self.halved_at_checkpoint  # condition (ii)
        stalled = is_checkpoint & (oscillates | stagnates)

        self.rises.masked_fill_(is_checkpoint, 0)
        copy_where(is_checkpoint | (step == 0), self.best_loss, self.best_loss_at_checkpoint)
        copy_where(is_checkpoint, stalled, self.halved_at_checkpoint)
        return stalled
