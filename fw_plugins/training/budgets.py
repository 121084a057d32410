"""Step budgets: how many attack steps each training batch gets.

``Auto`` measures what each step adds to the loss. The papers' budgets measure the distortion: while
it is high, the gradient's signs hardly change along the attack, so further steps find little.
"""

from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import ClassVar

from fw_plugins.core.checks import require_choice, require_count, require_number
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.errors import InputError
from fw_plugins.runs.store import MANIFEST, read_manifest


@dataclass(frozen=True)
class Fixed:
    """FW-AT: ``steps`` for every batch."""

    steps: int = 10
    c: float = field(default=2.0, kw_only=True)
    """Step k mixes in ``c / (c + k)`` of its vertex."""
    name: ClassVar[str] = "fixed"
    attack_momentum: ClassVar[float] = 0.0
    starts_at_random: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_number("c", self.c)
        Harmonic(self.c)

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
class Auto(Fixed):
    """Once in ``check_every`` batches, take all ``steps`` and see how the loss grows.

    The other batches take the fewest steps that reached ``gain_share`` of that growth. Momentum
    gets there sooner, and a random start keeps the model from fitting so short an attack.
    """

    gain_share: float = 0.9
    check_every: int = 40
    name = "auto"
    attack_momentum = 0.5
    starts_at_random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("check_every", self.check_every)
        require_number("gain_share", self.gain_share)
        if not 0 < self.gain_share <= 1:
            raise InputError(
                f"gain_share must be above 0 and at most 1, but is {self.gain_share}. Try 0.9."
            )

    def resumed_at(self, steps: int) -> int:
        return min(steps, self.steps)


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
BUDGETS: dict[str, type[Budget]] = {
    kind.name: kind for kind in (Auto, Fixed, AdaptE, AdaptP, Halving)
}


def default_budget(out: str | PathLike[str] | None) -> str:
    """Where none is named, a run that has begun in ``out`` keeps its own."""
    if not (isinstance(out, str | PathLike) and Path(out, MANIFEST).is_file()):
        return Auto.name
    return str(read_manifest(Path(out))["identity"].get("budget", Auto.name))


def checked_budget(budget: Budget | str, norm: str) -> Budget:
    if not isinstance(budget, Budget):
        require_choice("budget", budget, BUDGETS)
        budget = BUDGETS[budget]()
    if isinstance(budget, _Adaptive) and norm != "Linf":
        raise InputError(
            f'The budget "{budget.name}" reads the distortion, which needs the Linf norm. '
            f'For {norm}, use the budget "auto" or "fixed".'
        )
    return budget


def with_steps(budget: Budget, steps: int) -> Budget:
    if isinstance(budget, AdaptE):
        return replace(budget, steps=steps, low_steps=min(budget.low_steps, steps))
    return replace(budget, steps=steps)
