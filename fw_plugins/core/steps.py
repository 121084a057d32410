"""Step rules: how far to mix towards the oracle's vertex. Steps count from zero."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fw_plugins.errors import InputError


class Stepper(Protocol):
    """A rule's state during one run."""

    def advance(self, step: int, value: Tensor, best: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return each row's step size, and which rows first go back to their best point."""

    def keep(self, rows: Tensor) -> None:
        """Forget every other row."""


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
        return _ScheduleRun(self, steps)


@dataclass(frozen=True)
class _ScheduleRun:
    schedule: Schedule
    steps: int

    def advance(self, step: int, value: Tensor, best: Tensor) -> tuple[Tensor, None]:
        return torch.full_like(value, self.schedule.size_at(step, self.steps)), None

    def keep(self, rows: Tensor) -> None:
        pass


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
        return _HalvingRun(self, steps, like)


def checkpoints(steps: int) -> list[int]:
    """APGD's checkpoints, in whole percent so that rounding cannot shift one."""
    percents = [0, 22]
    while percents[-1] < 100:
        percents.append(percents[-1] + max(percents[-1] - percents[-2] - 3, 6))
    return sorted({-(-percent * steps // 100) for percent in percents[1:-1]})


class _HalvingRun:
    def __init__(self, rule: Halving, steps: int, like: Tensor) -> None:
        self.rule = rule
        self.checkpoints = checkpoints(steps)
        self.last_checkpoint = 0
        self.size = torch.full_like(like, rule.size)
        self.rises = torch.zeros_like(like)
        self.previous = torch.full_like(like, torch.inf)
        self.best_then = torch.full_like(like, -torch.inf)
        self.halved_then = torch.zeros_like(like, dtype=torch.bool)

    def advance(self, step: int, value: Tensor, best: Tensor) -> tuple[Tensor, Tensor | None]:
        self.rises += value > self.previous
        self.previous = value
        if step == 0:
            self.best_then = best
            return torch.full_like(value, self.rule.first or self.rule.size), None
        if step not in self.checkpoints:
            return self.size, None

        oscillates = self.rises < self.rule.rho * (step - self.last_checkpoint)  # condition (i)
        stagnates = ~self.halved_then & (best <= self.best_then)  # condition (ii)
        stalled = oscillates | stagnates
        self.size = torch.where(stalled, self.size / 2, self.size)
        self.previous = torch.where(stalled, best, value)
        self.rises = torch.zeros_like(self.rises)
        self.last_checkpoint, self.best_then, self.halved_then = step, best, stalled
        return self.size, stalled

    def keep(self, rows: Tensor) -> None:
        self.size, self.rises, self.previous = (
            self.size[rows],
            self.rises[rows],
            self.previous[rows],
        )
        self.best_then, self.halved_then = self.best_then[rows], self.halved_then[rows]
