"""The attacker's half of training: the threat, the budget, and each batch's examples."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor, nn

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor, require_choice, require_number
from fw_plugins.core.devices import PRECISIONS, Precision
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.models.wrapping import Wrapped, device_of, unwrapped
from fw_plugins.problem.threat import Threat
from fw_plugins.training.attack import Attacked, TrainingAttack
from fw_plugins.training.augmentation import Augment, augmented
from fw_plugins.training.budgets import Auto, Budget, checked_budget
from fw_plugins.training.history import Tally
from fw_plugins.training.objectives import UserObjective, checked_objective
from fw_plugins.training.recipes import refuse_unread
from fw_plugins.training.schedule import StepSchedule, Tracking

THREAT = ("eps", "norm", "bounds", "normalization")
CHANGEABLE = (*THREAT, "budget", "objective", "loss", "preprocess", "eps_ramp", "augment")


class BatchAttacker:
    model: nn.Module
    threat: Threat
    budget: Budget
    precision: Precision
    objective: UserObjective
    loss: Callable[[Any, Tensor], Tensor] | None
    preprocess: Callable[[Tensor], Tensor] | None
    eps_ramp: float
    augment: Augment

    def __init__(self, model: nn.Module, precision: Precision, settings: dict[str, Any]) -> None:
        self._is_budget_default = settings["budget"] is None
        self._configure(settings)
        require_choice("precision", precision, PRECISIONS)
        if not isinstance(model, nn.Module):
            raise InputTypeError(
                f"The model must be a torch module, but is a {type(model).__name__}."
            )
        vars(self).update(model=unwrapped(model), precision=precision)
        self.step_schedule = StepSchedule(self.budget.steps)
        self._tally = Tally()
        self._flawed: Tensor | bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting takes effect from the next batch, or is refused."""
        if name not in CHANGEABLE:
            refuse_unread(name, CHANGEABLE)
            super().__setattr__(name, value)
            return
        self._configure({key: getattr(self, key) for key in CHANGEABLE} | {name: value})
        if name == "budget":
            self._is_budget_default = value is None
            self.step_schedule.steps = self.budget.steps
        if name in ("budget", "norm", "objective", "preprocess"):  # eps may be set for each batch
            self.step_schedule.forget_gains()

    def _configure(self, settings: dict[str, Any]) -> None:
        threat = Threat(**{name: settings[name] for name in THREAT})
        chosen = settings["budget"]
        budget = checked_budget(Auto() if chosen is None else chosen, threat.norm)
        objective = checked_objective(settings["objective"])
        for name in ("loss", "preprocess"):
            if not (settings[name] is None or callable(settings[name])):
                raise InputTypeError(f"{name} must be a function, but is {settings[name]!r:.60}.")
        if objective is not None and settings["loss"] is not None:
            raise InputError("The objective is also the update's loss. Give it or loss, not both.")
        require_number("eps_ramp", settings["eps_ramp"], 0)
        require_choice("augment", settings["augment"], get_args(Augment))
        vars(self).update(settings, threat=threat, budget=budget)
        self._objective, self._is_plain = objective, not as_tensor("eps", threat.eps).any()
        self._attack: TrainingAttack | None = None

    @property
    def device(self) -> torch.device:
        return device_of(self.model, torch.device("cpu"))

    @property
    def network(self) -> nn.Module:
        """The model outside ``torch.compile``, whose wrapper would rename the weights."""
        return getattr(self.model, "_orig_mod", self.model)

    def begin_epoch(self, batches: int | None = None) -> None:
        self._require_sound_batches()
        self.step_schedule.begin_epoch(batches)
        self._tally, self._attack = Tally(), None

    def perturb(self, x: Any, y: Any) -> Tensor:
        """The batch's adversarial examples, on the model's device. The model is left as it is."""
        x, y = as_tensor("x", x), as_tensor("y", y)
        attack = self.attack_for(x, y)
        return self._perturb(
            attack, *self._prepared(attack, x, y, checked=False), trains=False
        ).examples

    def attack_for(self, x: Tensor, y: Tensor) -> TrainingAttack:
        """Built and checked anew on each epoch's first batch, and when the inputs' form changes."""
        if x.numel() == 0:
            raise InputError("The batch is empty. Skip it.")
        if self._attack is None or not self._attack.suits(x):
            method = PRECISIONS[self.precision], self.budget, self._objective
            attack = TrainingAttack(self.predictor(), self.threat, x, *method)
            attack.check(x, y)
            self._attack = attack
        return self._attack

    def predictor(self) -> nn.Module:
        """The model as an attacker meets it."""
        return self._behind_preprocess(self.model)

    def _behind_preprocess(self, model: nn.Module) -> nn.Module:
        preprocess = self.preprocess
        return model if preprocess is None else Wrapped(lambda x: model(preprocess(x)), model)

    def _prepared(
        self, attack: TrainingAttack, x: Tensor, y: Tensor, *, checked: bool
    ) -> tuple[Tensor, Tensor]:
        domain = attack.domain
        x, y = (part.to(domain.device, non_blocking=True) for part in (x, y))
        if not checked:
            self._flawed = attack.is_flawed(x, y) | self._flawed
        if self.augment != "none":  # whose zeros may lie outside the bounds
            flat = augmented(x, self.augment).flatten(1).clamp(domain.low, domain.high)
            x = flat.to(x.dtype).view(x.shape)
        return x, y

    def _perturb(self, attack: TrainingAttack, x: Tensor, y: Tensor, *, trains: bool) -> Attacked:
        if self._is_plain:
            found = Attacked(torch.clone(x), 0, x.new_full((len(x),), torch.nan))
            self._tally.add_attack(0, found.distortion)
            return found
        schedule, budget = self.step_schedule, self.budget
        is_check = schedule.is_check(budget)
        steps = budget.check_steps if is_check else schedule.steps
        scale = min(schedule.progress / self.eps_ramp, 1.0) if self.eps_ramp else 1.0
        found = attack(x, y, steps, scale=scale, measures=is_check and isinstance(budget, Auto))
        self._tally.add_attack(steps, found.distortion)
        if is_check:
            self._check(found, trains=trains)
        schedule.advance(checked=is_check)
        return found

    def _check(self, found: Attacked, *, trains: bool) -> None:
        self._require_sound_batches()
        schedule, budget, distortion = self.step_schedule, self.budget, found.distortion
        if found.losses is None or not isinstance(budget, Auto):
            reading = torch.stack([distortion.sum(), torch.ones_like(distortion).sum()])
            schedule.read(budget, *distributed.total(reading))
            return
        self._tally.passes += len(distortion)
        tracking = schedule.read_losses(budget, found.losses)
        remedy = self._after_tracking(tracking) if trains else ""
        if tracking.has_collapsed:
            self._tally.events.append(
                f"Catastrophic overfitting at batch {schedule.batch + 1}: FW({tracking.steps}) "
                f"gained {tracking.share:.0%} of the loss that FW({budget.steps}) did. "
                f"The attack now takes at least {schedule.fewest} steps.{remedy}"
            )

    def _after_tracking(self, tracking: Tracking) -> str:
        """What a trainer that owns the weights does about it, as a sentence for the history."""
        return ""

    def _require_sound_batches(self) -> None:
        """Batches are checked on their device, and the outcome read when a wait is due anyway."""
        flawed, self._flawed = self._flawed, False
        if flawed:
            raise InputError(
                "A recent batch held NaN, inputs outside the bounds, or a label that is none of "
                "the model's classes. Repair the data, or declare its bounds or normalization."
            )
        if not torch.as_tensor(self._tally.loss).isfinite():
            self._tally.loss = 0.0
            raise DivergedError
