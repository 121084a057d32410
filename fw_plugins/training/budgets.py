"""Step budgets: how many attack steps each training batch gets.

High distortion means that the gradient's signs hardly change along the attack, so that further
steps would find little. The adaptive budgets measure it now and then, and save steps while it is.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from fw_plugins.errors import InputError
from fw_plugins.problem.checks import require_choice, require_count, require_number

# Where the length of an epoch is unknown, this many batches count as one: about CIFAR-10's.
NOMINAL_BATCHES = 400


@dataclass(frozen=True)
class Fixed:
    """FW-AT: ``steps`` for every batch."""

    steps: int = 10
    name: ClassVar[str] = "fixed"

    def __post_init__(self) -> None:
        require_count("steps", self.steps)

    @property
    def check_steps(self) -> int:
        return self.steps

    def check_begins(self, epoch: int, batch: int, batches: int) -> bool:
        return False

    def check_is_complete(self, batches: int, samples: float) -> bool:
        return True

    def after_check(self, distortion: float, steps: int) -> int:
        return self.steps

    def resumed_at(self, steps: int) -> int:
        """The steps to go on with, from a state that another budget may have left."""
        return self.steps


@dataclass(frozen=True)
class _Adaptive(Fixed):
    threshold: float = 0.92

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("threshold", self.threshold)
        if not 0 <= self.threshold <= 1:
            raise InputError(f"threshold is a distortion from 0 to 1, but is {self.threshold}.")

    def resumed_at(self, steps: int) -> int:
        return min(steps, self.steps)


@dataclass(frozen=True)
class AdaptE(_Adaptive):
    """Each epoch's first ``window`` batches take ``steps``. Above ``threshold``, the rest save."""

    low_steps: int = 3
    window: int = 3
    warmup_epochs: int = 1
    name = "adapt-e"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("low_steps", self.low_steps)
        require_count("window", self.window)
        require_count("warmup_epochs", self.warmup_epochs, 0)
        if self.low_steps > self.steps:
            raise InputError(
                f"low_steps is {self.low_steps}, more than steps, which is {self.steps}. "
                'Lower it, or use the budget "fixed".'
            )

    def check_begins(self, epoch: int, batch: int, batches: int) -> bool:
        return epoch >= self.warmup_epochs and batch == 0

    def check_is_complete(self, batches: int, samples: float) -> bool:
        return batches >= self.window

    def after_check(self, distortion: float, steps: int) -> int:
        return self.low_steps if distortion > self.threshold else self.steps


@dataclass(frozen=True)
class AdaptP(AdaptE):
    """The same check, on one batch at 0%, 30% and 60% of each epoch."""

    window: int = 1
    name = "adapt-p"

    def check_begins(self, epoch: int, batch: int, batches: int) -> bool:
        return epoch >= self.warmup_epochs and batch in (0, batches * 3 // 10, batches * 6 // 10)


@dataclass(frozen=True)
class Halving(_Adaptive):
    """Probe each epoch's first ``samples`` with 2 steps, then halve the steps or add 2."""

    steps: int = 15
    threshold: float = 0.9
    samples: int = 1000
    name = "halving"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("samples", self.samples)

    @property
    def check_steps(self) -> int:
        return 2

    def check_begins(self, epoch: int, batch: int, batches: int) -> bool:
        return batch == 0

    def check_is_complete(self, batches: int, samples: float) -> bool:
        return samples >= self.samples

    def after_check(self, distortion: float, steps: int) -> int:
        return max(steps // 2, 1) if distortion > self.threshold else min(steps + 2, self.steps)


Budget = Fixed
BUDGETS: dict[str, type[Budget]] = {kind.name: kind for kind in (Fixed, AdaptE, AdaptP, Halving)}


def checked_budget(budget: Budget | str, norm: str) -> Budget:
    if not isinstance(budget, Budget):
        require_choice("budget", budget, BUDGETS)
        budget = BUDGETS[budget]()
    if isinstance(budget, _Adaptive) and norm != "Linf":
        raise InputError(
            f'The budget "{budget.name}" reads the distortion, which needs the Linf norm. '
            f'For {norm}, use the budget "fixed".'
        )
    return budget


def with_steps(budget: Budget, steps: int) -> Budget:
    if isinstance(budget, AdaptE):
        return replace(budget, steps=steps, low_steps=min(budget.low_steps, steps))
    return replace(budget, steps=steps)


@dataclass
class StepSchedule:
    """A budget's state during a run. It holds plain numbers, so that a checkpoint can."""

    steps: int
    epoch: int = 0
    batch: int = 0
    batches: int = NOMINAL_BATCHES
    checked_batches: int = 0
    """How many the current check has read. Zero between checks."""
    checked_samples: float = 0.0
    checked_distortion: float = 0.0
    just_checked: bool = False

    def begin_epoch(self, batches: int | None) -> None:
        if self.batch:
            self.epoch, self.batch = self.epoch + 1, 0
        self.batches = batches or NOMINAL_BATCHES

    def is_check(self, budget: Budget) -> bool:
        # No check follows another directly, or a short data set would be all checks.
        begins = not self.just_checked and budget.check_begins(self.epoch, self.batch, self.batches)
        return begins or self.checked_batches > 0

    def read(self, budget: Budget, distortion_sum: float, samples: float) -> None:
        self.checked_batches += 1
        self.checked_samples += samples
        self.checked_distortion += distortion_sum
        if self.checked_batches >= self.batches // 2 or budget.check_is_complete(
            self.checked_batches, self.checked_samples
        ):
            mean = self.checked_distortion / self.checked_samples
            self.steps = budget.after_check(mean, self.steps)
            self.checked_batches, self.checked_samples, self.checked_distortion = 0, 0.0, 0.0

    def advance(self, *, checked: bool) -> None:
        self.batch, self.just_checked = self.batch + 1, checked
        if self.batch == self.batches:
            self.begin_epoch(self.batches)
