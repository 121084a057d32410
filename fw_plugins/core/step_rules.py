"""Step rules: how far to mix towards the oracle's vertex. Steps count from zero."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fw_plugins.errors import InputError


class Stepper(Protocol):
    """A rule's state: a record with one row per run."""

    def advance(self, step: Tensor, value: Tensor, best: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return each row's step size, and which rows first go back to their best point."""


class StepRule(ABC):
    rewinds: ClassVar[bool] = False

    @abstractmethod
    def start(self, steps: int, like: Tensor) -> Stepper:
        """Begin a run of ``steps`` steps on as many rows as the ``[B]`` tensor ``like``."""


class Schedule(StepRule):
    """A rule that depends on the step number alone."""

    @abstractmethod
    def size_at(self, step: int, steps: int) -> float: ...

    def start(self, steps: int, like: Tensor) -> Stepper:
        return _ScheduleState(per_step([self.size_at(step, steps) for step in range(steps)], like))


def per_step(values: Sequence[float], like: Tensor) -> Tensor:
    """A ``[B, steps]`` table, since rows that share a batch are at different steps."""
    table = torch.tensor(values, dtype=like.dtype, device="cpu")
    return table.to(like.device, non_blocking=True).repeat(len(like), 1)


def at_step(table: Tensor, step: Tensor) -> Tensor:
    return table.gather(1, step.clamp_max(table.shape[1] - 1)[:, None])[:, 0]


@dataclass(frozen=True)
class _ScheduleState:
    sizes: Tensor

    def advance(self, step: Tensor, value: Tensor, best: Tensor) -> tuple[Tensor, None]:
        return at_step(self.sizes, step), None


def _require_fraction(name: str, value: float) -> None:
    if not 0 < value <= 1:
        raise InputError(
            f"{name} must be above 0 and at most 1, but is {value}. "
            "Frank-Wolfe steps are mixing weights, not distances: try 0.5."
        )


@dataclass(frozen=True)
class Constant(Schedule):
    size: float

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)

    def size_at(self, step: int, steps: int) -> float:
        return self.size


@dataclass(frozen=True)
class Harmonic(Schedule):
    """``c / (c + t)``."""

    c: float = 2.0

    def __post_init__(self) -> None:
        if not self.c >= 1:
            raise InputError(f"c must be at least 1, but is {self.c}. The usual value is 2.")

    def size_at(self, step: int, steps: int) -> float:
        return self.c / (self.c + step)


@dataclass(frozen=True)
class Power(Schedule):
    """``1 / (t + 1) ** exponent``."""

    exponent: float = 1.0

    def __post_init__(self) -> None:
        _require_fraction("exponent", self.exponent)

    def size_at(self, step: int, steps: int) -> float:
        return float((step + 1) ** -self.exponent)


@dataclass(frozen=True)
class Stepwise(Schedule):
    """``size``, multiplied by ``factor`` after every ``every`` steps."""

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
class Linear(Schedule):
    """From ``size`` down to zero over the run."""

    size: float = 1.0

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)

    def size_at(self, step: int, steps: int) -> float:
        return self.size * (1 - step / steps)

    def start(self, steps: int, like: Tensor) -> Stepper:
        return _LinearState(torch.full_like(like, self.size), torch.full_like(like, steps))


@dataclass(frozen=True)
class _LinearState:
    """Without a table, so that runs of any length can share a batch."""

    size: Tensor
    steps: Tensor

    def advance(self, step: Tensor, value: Tensor, best: Tensor) -> tuple[Tensor, None]:
        return self.size * (1 - step / self.steps), None


@dataclass(frozen=True)
class Shrinking(Schedule):
    """For L1: find the features that matter in a wider ball, and shrink it to eps in stages.

    At eps itself the oracle keeps choosing the few features with the steepest gradient, and
    misses those that pay only once they have moved far.
    """

    widest: float = 4.0
    stages: int = 7

    def size_at(self, step: int, steps: int) -> float:
        return self._course(steps)[step][0]

    def radii(self, steps: int) -> list[float]:
        """Each step's ball, in multiples of eps."""
        return [radius for _, radius in self._course(steps)]

    def _course(self, steps: int) -> list[tuple[float, float]]:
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
    """ASFW's rule (Algorithm 4): at a checkpoint, a stalled row halves its step and rewinds.

    ``first`` replaces the size of step 0 alone; None leaves it at ``size``, as in the paper.
    """

    rewinds = True

    size: float = 0.75
    rho: float = 0.75
    first: float | None = None

    def __post_init__(self) -> None:
        _require_fraction("size", self.size)
        _require_fraction("rho", self.rho)
        if self.first is not None:
            _require_fraction("first", self.first)

    def start(self, steps: int, like: Tensor) -> Stepper:
        spans = {end: end - begin for begin, end in pairwise([0, *checkpoints(steps)])}
        return _HalvingState(
            rule=self,
            spans=per_step([spans.get(step, 0) for step in range(steps)], like),
            size=torch.full_like(like, self.size),
            rises=torch.zeros_like(like),
            previous=torch.full_like(like, torch.inf),
            best_then=torch.zeros_like(like),
            halved_then=torch.zeros_like(like, dtype=torch.bool),
        )


def checkpoints(steps: int) -> list[int]:
    """APGD's checkpoints, in whole percent so that rounding cannot shift one."""
    percents = [0, 22]
    while percents[-1] < 100:
        percents.append(percents[-1] + max(percents[-1] - percents[-2] - 3, 6))
    return sorted({-(-percent * steps // 100) for percent in percents[1:-1]})


@dataclass
class _HalvingState:
    rule: Halving
    spans: Tensor
    """At a checkpoint, the steps since the last one. Elsewhere zero."""
    size: Tensor
    rises: Tensor
    previous: Tensor
    best_then: Tensor
    halved_then: Tensor

    def advance(self, step: Tensor, value: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        span, rises = at_step(self.spans, step), self.rises + (value > self.previous)
        is_checkpoint = span > 0
        oscillates = rises < self.rule.rho * span  # condition (i)
        stagnates = ~self.halved_then & (best <= self.best_then)  # condition (ii)
        stalled = is_checkpoint & (oscillates | stagnates)
        self.size = torch.where(stalled, self.size / 2, self.size)
        self.previous = torch.where(stalled, best, value)
        self.rises = rises * ~is_checkpoint
        self.best_then = torch.where(is_checkpoint | (step == 0), best, self.best_then)
        self.halved_then = torch.where(is_checkpoint, stalled, self.halved_then)
        return self.size.masked_fill(step == 0, self.rule.first or self.rule.size), stalled
