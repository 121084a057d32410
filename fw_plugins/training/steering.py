"""The steering of the attack: each batch's steps and radius, and the response to a collapse."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.training.attack import Attacked, TrainingAttack
from fw_plugins.training.budgets import Auto, Budget, StepSchedule
from fw_plugins.training.history import Tally
from fw_plugins.training.radius import Health, RadiusSchedule
from fw_plugins.training.starts import WarmStarts
from fw_plugins.training.update import Update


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

    def attack(
        self,
        attack: TrainingAttack,
        x: Tensor,
        y: Tensor,
        tally: Tally,
        epoch: int,
        update: Update | None,
    ) -> Attacked:
        """Attack a batch with the steps and the radius that are due, and update both.

        Args:
            attack: The trainer's attack.
            x: The inputs.
            y: Their labels.
            tally: The epoch's sums and events.
            epoch: The epoch's number.
            update: The trainer's update, or None if the weights are the user's to change.
        """
        schedule, radius, settings = self.schedule, self.radius, attack.settings
        budget, follows = settings.step_budget, settings.radius_follows_model
        if not settings.has_attack:
            tally.add_plain(len(x))
            schedule.advance(checked=False)
            return Attacked(torch.clone(x), 0, 0, x.new_full((len(x),), torch.nan))
        if follows and radius.share is None:
            tally.watch_passes += len(x)
            radius.begin(attack.read(x, x, y))
            self._keep_fallback(update, epoch, learned_share=0.0)

        is_check = schedule.is_check(budget)
        measures = is_check and isinstance(budget, Auto)
        steps = budget.check_steps if is_check else schedule.steps
        share = (radius.share or 1.0) if follows else schedule.share_of(settings.ramp_epochs)
        # A shifted image, or one that another rank had last epoch, would not be recognised.
        is_recognised = settings.augment == "none" and distributed.count() == 1
        is_warm = attack.may_start_warm and is_recognised and self._starts.is_useful
        starts = self._starts if is_warm else None
        found = attack(x, y, steps, scale=share, measures=measures, starts=starts)
        tally.add_attack(steps, found.passes, share, found.distortion)

        health = None
        if measures or radius.is_due or schedule.is_last_batch:
            tally.require_sound()
            tally.watch_passes += 2 * len(x)
            health = radius.read(attack.read(x, found.examples, y), schedule.batches)
            tally.is_constant = radius.is_constant
        if health is Health.COLLAPSED:
            what = "The model gave one answer" if tally.is_constant else "Clean accuracy collapsed"
            remedy = 'Lower the learning rate, or let the radius follow with eps_ramp="auto".'
            if follows:
                remedy = self._back_off(update) + self._go_back(update, tally)
            tally.events.append(f"{what} at batch {schedule.batch + 1}. {remedy}")

        are_steps_enough = not isinstance(budget, Auto)
        if is_check:
            are_steps_enough = self._read_check(budget, found, tally, update)
        if are_steps_enough and (health is Health.LEARNING if follows else measures):
            self._keep_fallback(update, epoch, learned_share=share)
        if schedule.is_last_batch:
            self._starts.end_epoch()
        radius.advance(schedule.batches, rises=follows)
        schedule.advance(checked=is_check)
        return found

    def _read_check(
        self, budget: Budget, found: Attacked, tally: Tally, update: Update | None
    ) -> bool:
        """Let the budget read a check. Return whether the steps in use have been enough."""
        tally.require_sound()
        schedule = self.schedule
        if found.losses is None or not isinstance(budget, Auto):
            sums = torch.stack([found.distortion.sum(), torch.ones_like(found.distortion).sum()])
            schedule.read(budget, *distributed.total(sums))
            return True
        tracking = schedule.read_losses(budget, found.losses)
        if tracking.has_collapsed:
            tally.events.append(
                f"Catastrophic overfitting at batch {schedule.batch + 1}: FW({tracking.steps}) "
                f"gained {tracking.share:.0%} of the loss that FW({budget.steps}) did. The attack "
                f"now takes at least {schedule.fewest} steps.{self._go_back(update, tally)}"
            )
        return tracking.is_enough and not tracking.has_collapsed

    def _back_off(self, update: Update | None) -> str:
        """Lower the radius, and if need be the learning rate. Return a sentence that says so."""
        fallback = None if update is None else self._fallback
        is_rate_at_fault = self.radius.back_off(fallback["share"] if fallback else 0.0)
        restart = f"The radius starts again from {self.radius.share:.0%} of eps"
        if not is_rate_at_fault:
            return f"{restart}, and rises half as fast."
        if update is None:
            return f"{restart}. Lower the learning rate."
        update.cut_learning_rate()
        return f"{restart}, at {update.rate_factor:.2g} times the learning rate."

    def _keep_fallback(self, update: Update | None, epoch: int, learned_share: float) -> None:
        if update is not None:
            self._fallback = copy.deepcopy(update.trained.state_dict()) | {
                "place": f"epoch {epoch}, batch {self.schedule.batch + 1}",
                "share": learned_share,
                "skill": self.radius.sound_skill,
            }

    def _go_back(self, update: Update | None, tally: Tally) -> str:
        """Restore the last sound weights, and return a sentence that says so."""
        if update is None or self._fallback is None:
            return ""
        update.trained.load_state_dict(self._fallback)
        self.radius.expect(self._fallback["skill"])
        tally.is_constant = False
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
