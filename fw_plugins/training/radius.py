"""The radius that follows the model, and the watch for a model that collapses.

Under an attack that is too strong for it, a model lowers its loss fastest by giving every input
the same answer, and seldom recovers. For cross-entropy, the pull towards that answer is minus the
covariance of the attacked logits with the labels. So the radius rises while that covariance stays
a fair share of the clean one, and waits while it does not. Unlike a bar on the loss, this share
does not depend on the scale of the logits, on class weights, or on the number of classes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core import distributed

# The share of eps at which a model that knows nothing begins.
FIRST_SHARE = 0.05
# At its full pace the radius reaches eps within this share of an epoch, and this many batches.
RAMP_EPOCHS, RAMP_BATCHES = 0.75, 400
# The radius rises at its full pace while the attack leaves this share of the clean covariance.
FULL_PACE_SHARE = 0.5
# While the radius is below eps, the model is read at least once in this many batches.
READING_INTERVAL = 5
# Readings are pooled over about this many samples, so that small batches say something too.
POOLED_SAMPLES = 32
# A model has learned something once its skill is above this. Skill is 0 for a constant answer.
LEAST_SKILL = 0.25
# A trained model that first meets an attack often loses its skill, and has it back a few batches
# later. So a collapse must last this share of an epoch, or this many batches.
PATIENCE_EPOCHS, PATIENCE_BATCHES = 1 / 3, 25
# A change of skill must stand out by this many standard errors.
STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Reading:
    """How a model's answers vary with the targets, as sums over the samples of all ranks.

    Attributes:
        samples: The number of samples.
        target_variance: The targets' variance. It is 0 if they are all the same.
        answer_variance: The variance of the answers to the clean inputs.
        answer_covariance: The covariance of those answers with the targets.
        clean_covariance: The covariance of the outputs for the clean inputs with the targets.
        attacked_covariance: The same for the attacked inputs.
    """

    samples: float
    target_variance: float
    answer_variance: float
    answer_covariance: float
    clean_covariance: float
    attacked_covariance: float

    @classmethod
    def of(cls, targets: Tensor, answers: Tensor, clean: Tensor, attacked: Tensor) -> "Reading":
        """Read one batch, which waits for the device.

        Args:
            targets: ``[B, K]``, such as one-hot labels.
            answers: The model's decisions on the clean inputs, in the form of the targets.
            clean: Its outputs for the clean inputs, such as logits.
            attacked: Its outputs for the attacked inputs.
        """
        parts = torch.stack([part.float() for part in (targets, answers, clean, attacked)])
        parts = parts.nan_to_num(0, 0, 0)  # a model may mask a class with minus infinity
        parts = (parts - parts[:, :1]).flatten(2)  # so that equal rows give exactly zero
        parts = parts - parts.mean(1, keepdim=True)
        covariances = (parts * parts[0]).sum((1, 2))
        others = [torch.ones_like(parts[0, :, 0]).sum(), parts[1].square().sum()]
        *with_targets, samples, answer_variance = distributed.total(
            torch.cat([covariances, torch.stack(others)])
        )
        target_variance, answer_covariance, clean_covariance, attacked_covariance = with_targets
        return cls(
            samples,
            target_variance,
            answer_variance,
            answer_covariance,
            clean_covariance,
            attacked_covariance,
        )

    def after(self, earlier: "Reading | None") -> "Reading":
        """Return this reading pooled with an earlier one, which fades with each new sample."""
        if earlier is None:
            return self
        weight = math.exp(-self.samples / POOLED_SAMPLES)
        pairs = zip(vars(self).values(), vars(earlier).values(), strict=True)
        return Reading(*(new + weight * old for new, old in pairs))

    @property
    def is_informative(self) -> bool:
        """Whether the targets differ, without which no model can be told from a constant."""
        return self.target_variance > 0.5

    @property
    def is_constant(self) -> bool:
        """Whether the model gave one answer to samples of which many needed another."""
        return self.answer_variance == 0 and self.target_variance >= 4

    @property
    def skill(self) -> float:
        """Clean accuracy, on a scale from 0 for any constant answer to 1 for no mistake."""
        return self.answer_covariance / self.target_variance

    @property
    def margin_of_error(self) -> float:
        """A change of ``skill`` within this may be chance."""
        return STANDARD_ERRORS * 0.5 / math.sqrt(self.target_variance)

    @property
    def has_learned(self) -> bool:
        """Whether the model is clearly better than a constant answer on clean inputs."""
        return self.skill > max(LEAST_SKILL, self.margin_of_error)

    @property
    def surviving_share(self) -> float:
        """The share of the clean covariance that the attack leaves, from 0 to 1."""
        if self.clean_covariance <= 0:
            return 0.0
        return min(max(self.attacked_covariance / self.clean_covariance, 0.0), 1.0)


class Health(Enum):
    """What a reading says about the model."""

    LEARNING = auto()
    """It beats a constant answer under attack, so these weights are worth going back to."""
    STRUGGLING = auto()
    COLLAPSED = auto()


@dataclass
class RadiusSchedule:
    """The share of eps that the attack uses, and what the readings of the model have shown.

    Attributes:
        share: The share of eps for the next batch, or None before the first reading.
        pace: The speed at which the share rises, from 0 to 1.
        caution: Multiplies the pace. Each collapse halves it.
        collapsed_at: The share at the last collapse, or 0.
        until_reading: The batches until the next reading, while the share is below 1 or the
            model looks collapsed.
        pooled: The recent readings together.
        is_constant: Whether the last reading found a constant answer.
        suspect_for: For how many batches the model has looked collapsed, or None if it does not.
        sound_skill: The model's skill when it was last learning.
        peak_skill: The highest such skill.
    """

    share: float | None = None
    pace: float = 0.0
    caution: float = 1.0
    collapsed_at: float = 0.0
    until_reading: int = 0
    pooled: Reading | None = None
    is_constant: bool = False
    suspect_for: int | None = None
    sound_skill: float = 0.0
    peak_skill: float = 0.0

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "RadiusSchedule":
        """Return the schedule that ``dataclasses.asdict`` turned into ``state``."""
        pooled = None if state["pooled"] is None else Reading(**state["pooled"])
        return cls(**{**state, "pooled": pooled})

    def begin(self, reading: Reading) -> None:
        """Choose the first radius. A trained model begins at eps, as in the training paper."""
        is_new = reading.is_informative and not reading.has_learned
        self.share = FIRST_SHARE if is_new else 1.0
        if reading.is_informative and reading.has_learned:
            self.expect(reading.skill)

    @property
    def is_due(self) -> bool:
        """Whether this batch must be read, besides those that the budget checks anyway."""
        is_rising = self.share is not None and self.share < 1
        return self.until_reading == 0 and (is_rising or self.suspect_for is not None)

    def read(self, reading: Reading, batches: int) -> Health:
        """Set the pace by a new reading, in an epoch of ``batches``, and judge the model."""
        self.pooled = pooled = reading.after(self.pooled)
        self.until_reading = max(min(READING_INTERVAL, batches // 10), 1)
        if not pooled.is_informative:
            self.pace = 1.0
            self.suspect_for = None
            return Health.LEARNING
        self.pace = min(pooled.surviving_share / FULL_PACE_SHARE, 1.0)
        self.is_constant = reading.is_constant
        self.suspect_for = (self.suspect_for or 0) if self._looks_collapsed(pooled) else None
        if (self.suspect_for or 0) >= min(PATIENCE_EPOCHS * batches, PATIENCE_BATCHES):
            self.expect(0.0)  # one collapse is one event
            return Health.COLLAPSED
        if self.suspect_for is not None or self.is_constant or self.pace < 0.5:
            return Health.STRUGGLING
        if pooled.has_learned or self.peak_skill:
            self.sound_skill = pooled.skill
            self.peak_skill = max(self.peak_skill, pooled.skill)
        return Health.LEARNING

    def expect(self, skill: float) -> None:
        """Forget the readings, since the model now has other weights, with this skill."""
        self.sound_skill = self.peak_skill = skill
        self.suspect_for = self.pooled = None

    def _looks_collapsed(self, pooled: Reading) -> bool:
        if self.is_constant:
            return self.peak_skill > 0
        # Robustness costs some clean accuracy, so a slow fall must be deeper than a sudden one.
        expected = max(self.sound_skill, self.peak_skill / 2)
        lost = expected - pooled.skill
        return self.peak_skill > 0 and lost > max(2 / 3 * expected, pooled.margin_of_error)

    def back_off(self, restored_share: float) -> bool:
        """Go on more gently after a collapse.

        Args:
            restored_share: The largest share that the weights now in use have learned under.

        Returns:
            Whether the radius was too small to be the cause, which leaves the learning rate.
        """
        share = self.share or 1.0
        is_rate_at_fault = share < self.collapsed_at or share <= 2 * FIRST_SHARE
        if not is_rate_at_fault:
            self.caution /= 2
        self.collapsed_at, self.pace, self.until_reading = share, 0.0, 0
        self.share = max(min(share, restored_share) / 2, FIRST_SHARE)
        return is_rate_at_fault

    def advance(self, batches: int, *, rises: bool) -> None:
        """Move on by one batch, in an epoch of ``batches``."""
        self.until_reading = max(self.until_reading - 1, 0)
        if self.suspect_for is not None:
            self.suspect_for += 1
        elif rises and self.share is not None:
            ramp = min(RAMP_EPOCHS * batches, RAMP_BATCHES)
            self.share = min(self.share + self.pace * self.caution / ramp, 1.0)
