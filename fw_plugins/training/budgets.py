"""Step budgets, which say how many attack steps each batch gets, and their state in a run.

``Auto`` measures what each step adds to the loss. The papers' budgets measure the distortion: while
it is high, the gradient's signs hardly change along the attack, so further steps find little.
"""

from dataclasses import dataclass, field, replace
from os import PathLike
from typing import ClassVar

import torch
from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_choice, require_count, require_flag, require_number
from fw_plugins.core.regions import region_named
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.errors import InputError
from fw_plugins.runs.folder import RunFolder

# Where the length of an epoch is unknown, this many batches count as one: about CIFAR-10's.
NOMINAL_BATCHES = 400
# One batch is a noisy reading, so a check's gains are added to this share of the earlier ones.
MEMORY = 0.5
# A model changes fastest at the start and after a collapse, so there checks begin this close
# together. The interval then doubles, up to the budget's.
FIRST_INTERVAL = 5
# A collapse must stand out by this many standard errors, which a few odd samples cannot.
STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Fixed:
    """A budget that gives every batch the same steps: FW-AT (Tsiligkaridis and Roberts, 2021).

    Args:
        steps: The number of attack steps.
        c: Step k, counted from 0, goes the share ``c / (c + k)`` of the way to its vertex.

    Raises:
        InputError: If a setting is out of range.
    """

    steps: int = 10
    c: float = field(default=2.0, kw_only=True)
    name: ClassVar[str] = "fixed"
    attack_momentum: ClassVar[float] = 0.0
    starts_at_random: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_number("c", self.c)
        Harmonic(self.c)

    @property
    def check_steps(self) -> int:
        """The steps that a batch takes while it is part of a check."""
        return self.steps

    def check_begins(self, epoch: int, batch: int, batches: int) -> bool:
        """Return whether a check of the distortion begins at this batch of an epoch."""
        return False

    def check_is_complete(self, batches: int, samples: float) -> bool:
        """Return whether a check has read enough, after so many batches and samples."""
        return True

    def after_check(self, distortion: float, steps: int) -> int:
        """Return the steps to take after a check has found this mean distortion."""
        return self.steps

    def resumed_at(self, steps: int) -> int:
        """Return the steps to go on with, from a state that another budget may have left."""
        return self.steps


@dataclass(frozen=True)
class Auto(Fixed):
    """A budget that measures how the loss grows with each step, and takes no more than it needs.

    Its attack has momentum, which gains sooner, and a random start, which keeps the model from
    fitting so short an attack.

    Args:
        steps: The steps of a check, and the most that any batch takes.
        gain_share: The other batches take the fewest steps that reached this share of the
            checks' gain in loss.
        check_every: One batch in so many is a check.
        warm_start: Whether in Linf each sample starts from its perturbation of the last epoch.
        c: Step k, counted from 0, goes the share ``c / (c + k)`` of the way to its vertex.

    Raises:
        InputError: If a setting is out of range.
    """

    gain_share: float = 0.85
    check_every: int = 40
    warm_start: bool = field(default=False, kw_only=True)
    name = "auto"
    attack_momentum = 0.5
    starts_at_random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("warm_start", self.warm_start)
        require_count("check_every", self.check_every)
        require_number("gain_share", self.gain_share)
        if not 0 < self.gain_share <= 1:
            raise InputError(
                f"gain_share must be above 0 and at most 1, but is {self.gain_share}. Try 0.85."
            )

    def resumed_at(self, steps: int) -> int:
        return min(steps, self.steps)


@dataclass(frozen=True)
class _Adaptive(Fixed):
    """A budget that reads the distortion."""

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
    """A budget that reads the distortion as each epoch begins (Tsiligkaridis and Roberts, 2021).

    Args:
        steps: The high step count, K1, which the checks take.
        threshold: The mean distortion, r, above which the epoch's other batches save steps.
        low_steps: The step count that they then take, K0.
        window: The number of batches that a check reads.
        warmup_epochs: The epochs at the high step count before the first check.
        c: Step k, counted from 0, goes the share ``c / (c + k)`` of the way to its vertex.

    Raises:
        InputError: If a setting is out of range.
    """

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
    """A budget that makes ``AdaptE``'s check at 0%, 30% and 60% of each epoch.

    Args:
        steps: The high step count, K1, which the checks take.
        threshold: The mean distortion, r, above which the next batches save steps.
        low_steps: The step count that they then take, K0.
        window: The number of batches that a check reads.
        warmup_epochs: The epochs at the high step count before the first check.
        c: Step k, counted from 0, goes the share ``c / (c + k)`` of the way to its vertex.

    Raises:
        InputError: If a setting is out of range.
    """

    window: int = 1
    name = "adapt-p"

    def check_begins(self, epoch: int, batch: int, batches: int) -> bool:
        return epoch >= self.warmup_epochs and batch in (0, batches * 3 // 10, batches * 6 // 10)


@dataclass(frozen=True)
class Halving(_Adaptive):
    """A budget that halves its steps or adds 2 each epoch (Tsiligkaridis and Roberts, 2022).

    Args:
        steps: The first step count, and the highest.
        threshold: The mean distortion above which the steps are halved.
        samples: Each epoch reads the distortion of 2 steps on so many samples.
        c: Step k, counted from 0, goes the share ``c / (c + k)`` of the way to its vertex.

    Raises:
        InputError: If a setting is out of range.
    """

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
BUDGETS: dict[str, type[Budget]] = {
    kind.name: kind for kind in (Auto, Fixed, AdaptE, AdaptP, Halving)
}


def named_budget(name: str | None, out: str | PathLike[str] | None = None) -> Budget:
    """Return the budget of that name, or without a name the default one.

    A run that has begun in ``out`` keeps the defaults that it began with.
    """
    stored = RunFolder(out).identity if isinstance(out, str | PathLike) else {}
    name = stored.get("budget", Auto.name) if name is None else name
    require_choice("budget", name, BUDGETS)
    if name == Auto.name:
        return Auto(gain_share=stored.get("gain_share", Auto.gain_share))
    return BUDGETS[name]()


def checked_budget(
    budget: Budget | str | None, norm: str, out: str | PathLike[str] | None = None
) -> Budget:
    """Return the budget as an object, or refuse it if it does not work in ``norm``."""
    if not isinstance(budget, Budget):
        budget = named_budget(budget, out)
    if isinstance(budget, _Adaptive) and not region_named(norm).is_box:
        raise InputError(
            f'The budget "{budget.name}" reads the distortion, which needs the Linf norm. '
            f'For {norm}, use the budget "auto" or "fixed".'
        )
    return budget


def with_steps(budget: Budget, steps: int) -> Budget:
    """Return the same budget with another high step count."""
    if isinstance(budget, AdaptE):
        return replace(budget, steps=steps, low_steps=min(budget.low_steps, steps))
    return replace(budget, steps=steps)


@dataclass(frozen=True)
class Tracking:
    """What a check found: how well the attack in use has kept up with the full one.

    Attributes:
        steps: The steps that were in use.
        share: Their share of the full attack's gain in loss.
        is_enough: Whether the budget stays at those steps, or lowers them.
        has_collapsed: Whether the model has overfitted catastrophically to them.
    """

    steps: int
    share: float
    is_enough: bool
    has_collapsed: bool


@dataclass
class StepSchedule:
    """A budget's state during a run, in plain numbers that a checkpoint can hold."""

    steps: int
    epoch: int = 0
    batch: int = 0
    batches: int = NOMINAL_BATCHES
    checked_batches: int = 0
    """How many the current check has read. Zero between checks."""
    checked_samples: float = 0.0
    checked_distortion: float = 0.0
    just_checked: bool = False
    until_check: int = 0
    interval: int = 0
    gains: list[float] = field(default_factory=list)
    """What the recent checks added to the loss in 1, 2, ... steps."""
    fewest: int = 1
    """A step count under which the model has collapsed is not used again."""

    def share_of(self, epochs: float) -> float:
        """Return the share of the first ``epochs`` that is over after the current batch."""
        done = self.epoch + (self.batch + 1) / self.batches
        return min(done / epochs, 1.0) if epochs else 1.0

    @property
    def is_last_batch(self) -> bool:
        """Whether the current batch ends its epoch."""
        return self.batch + 1 == self.batches

    def begin_epoch(self, batches: int | None) -> None:
        """Start an epoch of ``batches``, which ends one that was cut short."""
        if self.batch:
            self.epoch, self.batch = self.epoch + 1, 0
        self.batches = batches or NOMINAL_BATCHES

    def forget_gains(self) -> None:
        """Forget what the checks have found, and make the next batch one."""
        self.until_check, self.interval, self.gains = 0, 0, []

    def is_check(self, budget: Budget) -> bool:
        """Return whether the current batch is part of a check."""
        if isinstance(budget, Auto):
            return self.until_check == 0
        # No check follows another directly, or a short data set would be all checks.
        begins = not self.just_checked and budget.check_begins(self.epoch, self.batch, self.batches)
        return begins or self.checked_batches > 0

    def read(self, budget: Budget, distortion_sum: float, samples: float) -> None:
        """Add a batch to a check of the distortion, and choose the steps if that completes it."""
        self.checked_batches += 1
        self.checked_samples += samples
        self.checked_distortion += distortion_sum
        if self.checked_batches >= self.batches // 2 or budget.check_is_complete(
            self.checked_batches, self.checked_samples
        ):
            mean = self.checked_distortion / self.checked_samples
            self.steps = budget.after_check(mean, self.steps)
            self.checked_batches, self.checked_samples, self.checked_distortion = 0, 0.0, 0.0

    def read_losses(self, budget: Auto, losses: Tensor) -> Tracking:
        """Choose the steps from ``[steps + 1, B]`` losses: at the start, and after each step."""
        used = self.steps if self.gains else budget.steps
        missed = losses[-1] - losses[used]
        sums = [missed.sum(), missed.square().sum(), torch.ones_like(missed).sum()]
        *gains, total, squares, count = distributed.total(
            torch.cat([(losses[1:] - losses[0]).sum(1), torch.stack(sums)]).float()
        )
        share = gains[used - 1] / gains[-1] if gains[-1] > 0 else 1.0
        spread = count * squares - total**2
        is_clear = total**2 * (count - 1) > STANDARD_ERRORS**2 * spread
        has_collapsed = share < budget.gain_share / 2 and is_clear

        earlier = self.gains if len(self.gains) == len(gains) else [0.0] * len(gains)
        self.gains = [MEMORY * old + new for old, new in zip(earlier, gains, strict=True)]
        wanted = budget.gain_share * max(self.gains)
        enough = (steps for steps, gain in enumerate(self.gains, 1) if gain >= wanted > 0)
        if has_collapsed:
            self.fewest, self.interval = max(self.fewest, used + 1), 0
        self.steps = min(max(next(enough, budget.steps), self.fewest), budget.steps)
        self.interval = min(2 * self.interval or FIRST_INTERVAL, budget.check_every)
        self.until_check = self.interval
        return Tracking(used, share, self.steps <= used, has_collapsed)

    def advance(self, *, checked: bool) -> None:
        """Move on to the next batch."""
        self.batch, self.just_checked = self.batch + 1, checked
        self.until_check = max(self.until_check - 1, 0)
        if self.batch == self.batches:
            self.begin_epoch(self.batches)
