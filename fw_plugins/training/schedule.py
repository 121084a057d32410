"""A budget's state during a run: when it checks, and what it has concluded."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.training.budgets import Auto, Budget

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
class Tracking:
    """How well the attack in use has kept up with the full one."""

    steps: int
    share: float
    """Of the full attack's gain in loss."""
    is_enough: bool
    has_collapsed: bool


@dataclass
class StepSchedule:
    """It holds plain numbers, so that a checkpoint can."""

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

    @property
    def progress(self) -> float:
        """In epochs, at the end of the current batch."""
        return self.epoch + (self.batch + 1) / self.batches

    def begin_epoch(self, batches: int | None) -> None:
        if self.batch:
            self.epoch, self.batch = self.epoch + 1, 0
        self.batches = batches or NOMINAL_BATCHES

    def forget_gains(self) -> None:
        self.until_check, self.interval, self.gains = 0, 0, []

    def is_check(self, budget: Budget) -> bool:
        if isinstance(budget, Auto):
            return self.until_check == 0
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

    def read_losses(self, budget: Auto, losses: Tensor) -> Tracking:
        """``losses`` is ``[steps + 1, B]``: at the start, and after each step."""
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
        self.batch, self.just_checked = self.batch + 1, checked
        self.until_check = max(self.until_check - 1, 0)
        if self.batch == self.batches:
            self.begin_epoch(self.batches)
