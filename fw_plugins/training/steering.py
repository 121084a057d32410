"""The steering of the attack: each batch's steps and radius, and the response to a collapse."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.training.attack import Attacked, TrainingAttack
from fw_plugins.training.budgets import Auto, StepSchedule
from fw_plugins.training.history import Tally
from fw_plugins.training.radius import Health, RadiusSchedule
from fw_plugins.training.settings import TrainingSettings
from fw_plugins.training.starts import WarmStarts
from fw_plugins.training.update import Update


@dataclass(frozen=True)
class Turn:
    """One batch's turn, with what the steering may use and change.

    Attributes:
        settings: The trainer's settings.
        attack: Its attack.
        tally: The epoch's sums and events.
        epoch: The epoch's number.
        update: The trainer's update, or None if the weights are the user's to change.
    """

    settings: TrainingSettings
    attack: TrainingAttack
    tally: Tally
    epoch: int
    update: Update | None


class Steering:
    """The state that decides how hard each batch is attacked.

    Args:
        steps: The steps to begin with.

    Attributes:
        schedule: The budget's state.
        radius: The radius' state.
    """

    def __init__(self, steps: int) -> None:
        self.schedule = StepSchedule(steps)
        self.radius = RadiusSchedule()
        self._starts = WarmStarts()
        self._fallback: dict[str, Any] | None = None
        """The last sound weights, with where they are from."""

    def begin_epoch(self, batches: int | None) -> None:
        """Start an epoch of ``batches``, or of an unknown length."""
        self.schedule.begin_epoch(batches)
        self._starts.end_epoch()

    def forget_model(self) -> None:
        """Forget all that was learned about the weights."""
        self.schedule.forget_gains()
        self.radius = RadiusSchedule()
        self._starts = WarmStarts()
        self._fallback = None

    def attack(self, turn: Turn, x: Tensor, y: Tensor) -> Attacked:
        """Attack a batch with the steps and the radius that are due, and update both."""
        schedule, radius, budget = self.schedule, self.radius, turn.settings.step_budget
        if not turn.settings.has_attack:
            turn.tally.add_plain(len(x))
            schedule.advance(checked=False)
            return Attacked(torch.clone(x), 0, 0, x.new_full((len(x),), torch.nan))
        follows = turn.settings.radius_follows_model
        if follows and radius.share is None:
            turn.tally.watch_passes += len(x)
            radius.begin(turn.attack.read(x, x, y))
            self._keep_fallback(turn, learned_share=0.0)

        is_check = schedule.is_check(budget)
        measures = is_check and isinstance(budget, Auto)
        steps = budget.check_steps if is_check else schedule.steps
        share = (radius.share or 1.0) if follows else schedule.share_of(turn.settings.ramp_epochs)
        found = turn.attack(x, y, steps, scale=share, measures=measures, starts=self._warm(turn))
        turn.tally.add_attack(steps, found.passes, share, found.distortion)

        health = None
        if measures or radius.is_due or schedule.is_last_batch:
            health = self._watch(turn, x, found.examples, y)
        are_steps_enough = self._check(turn, found) if is_check else not isinstance(budget, Auto)
        if are_steps_enough and (health is Health.LEARNING if follows else measures):
            self._keep_fallback(turn, learned_share=share)

        if schedule.is_last_batch:
            self._starts.end_epoch()
        radius.advance(schedule.batches, rises=follows)
        schedule.advance(checked=is_check)
        return found

    def _warm(self, turn: Turn) -> WarmStarts | None:
        # A shifted image, or one that another rank had last epoch, would not be recognised.
        is_recognised = turn.settings.augment == "none" and distributed.count() == 1
        applies = turn.attack.may_start_warm and is_recognised and self._starts.is_useful
        return self._starts if applies else None

    def _check(self, turn: Turn, found: Attacked) -> bool:
        """Let the budget read a check. Return whether the steps in use have been enough."""
        turn.tally.require_sound()
        schedule, budget = self.schedule, turn.settings.step_budget
        if found.losses is None or not isinstance(budget, Auto):
            sums = torch.stack([found.distortion.sum(), torch.ones_like(found.distortion).sum()])
            schedule.read(budget, *distributed.total(sums))
            return True
        tracking = schedule.read_losses(budget, found.losses)
        if tracking.has_collapsed:
            turn.tally.events.append(
                f"Catastrophic overfitting at batch {schedule.batch + 1}: FW({tracking.steps}) "
                f"gained {tracking.share:.0%} of the loss that FW({budget.steps}) did. "
                f"The attack now takes at least {schedule.fewest} steps.{self._go_back(turn)}"
            )
        return tracking.is_enough and not tracking.has_collapsed

    def _watch(self, turn: Turn, x: Tensor, examples: Tensor, y: Tensor) -> Health:
        """Read how the model is doing. After a collapse, go back and go on more gently."""
        turn.tally.require_sound()
        turn.tally.watch_passes += 2 * len(x)
        health = self.radius.read(turn.attack.read(x, examples, y), self.schedule.batches)
        is_constant = turn.tally.is_constant = self.radius.is_constant
        if health is Health.COLLAPSED:
            what = "The model gave one answer" if is_constant else "Clean accuracy collapsed"
            remedy = 'Lower the learning rate, or let the radius follow with eps_ramp="auto".'
            if turn.settings.radius_follows_model:
                remedy = self._back_off(turn) + self._go_back(turn)
            turn.tally.events.append(f"{what} at batch {self.schedule.batch + 1}. {remedy}")
        return health

    def _back_off(self, turn: Turn) -> str:
        """Lower the radius, and if need be the learning rate. Return a sentence that says so."""
        fallback = None if turn.update is None else self._fallback
        is_rate_at_fault = self.radius.back_off(fallback["share"] if fallback else 0.0)
        restart = f"The radius starts again from {self.radius.share:.0%} of eps"
        if not is_rate_at_fault:
            return f"{restart}, and rises half as fast."
        if turn.update is None:
            return f"{restart}. Lower the learning rate."
        turn.update.cut_learning_rate()
        return f"{restart}, at {turn.update.rate_factor:.2g} times the learning rate."

    def _keep_fallback(self, turn: Turn, learned_share: float) -> None:
        if turn.update is not None:
            self._fallback = copy.deepcopy(turn.update.trained.state_dict()) | {
                "place": f"epoch {turn.epoch}, batch {self.schedule.batch + 1}",
                "share": learned_share,
                "skill": self.radius.sound_skill,
            }

    def _go_back(self, turn: Turn) -> str:
        """Restore the last sound weights, and return a sentence that says so."""
        if turn.update is None or self._fallback is None:
            return ""
        turn.update.trained.load_state_dict(self._fallback)
        self.radius.expect(self._fallback["skill"])
        turn.tally.is_constant = False
        return f" The weights are back at those of {self._fallback['place']}."

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and plain values."""
        return {
            "budget": asdict(self.schedule),
            "radius": asdict(self.radius),
            "starts": self._starts.state_dict(),
            "fallback": self._fallback,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self.schedule = StepSchedule(**state["budget"])
        self.radius = RadiusSchedule.from_dict(state["radius"])
        self._starts.load_state_dict(state["starts"])
        self._fallback = state["fallback"]
