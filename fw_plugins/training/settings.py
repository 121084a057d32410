"""The trainer's settings, as one value that is checked when it is made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from torch import Tensor

from fw_plugins.core.checks import (
    as_tensor,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from fw_plugins.core.devices import PRECISIONS
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.settings.values import settings_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task
from fw_plugins.tasks.classification import Classification
from fw_plugins.training.batches import Augment
from fw_plugins.training.budgets import Auto, Budget, checked_budget
from fw_plugins.training.keys import TrainerKeys
from fw_plugins.training.losses import TrainingObjective, UserObjective, checked_objective

EpsRamp = float | Literal["auto"] | None


def _assignable(default: Any) -> Any:
    """Declare a setting that has no flag, and that may be assigned between batches."""
    return field(default=default, metadata={"assignable": True})


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingSettings(TrainerKeys):
    """The settings of an ``AdversarialTrainer``, as the user gave them. That class describes each.

    Raises:
        InputError: If a setting is out of range, or two of them contradict each other.
    """

    # In Python, eps may also have a value for each feature.
    eps: Numbers = _assignable(8 / 255)  # type: ignore[assignment]
    task: Task = field(default_factory=Classification)
    bounds: tuple[Numbers, Numbers] | None = _assignable((0.0, 1.0))
    normalization: tuple[Numbers, Numbers] | None = _assignable(None)
    scale: Numbers | None = _assignable(None)
    constraints: Constraints | None = _assignable(None)
    budget: Budget | str | None = _assignable(None)
    objective: UserObjective = _assignable("ce")
    loss: Callable[[Any, Tensor], Tensor] | None = _assignable(None)
    preprocess: Callable[[Tensor], Tensor] | None = _assignable(None)

    def __post_init__(self) -> None:
        checked_budget(self.step_budget, self.threat.norm)
        _require_function("loss", self.loss)
        _require_function("preprocess", self.preprocess)
        if self.checked_objective is not None and self.loss is not None:
            raise InputError("The objective is also the update's loss. Give it or loss, not both.")
        if self.task.has_classes and not self.task.is_plain:
            raise InputError("Training has no targets, top_k or reject. Leave out the task.")
        if self.checked_objective is not None and not self.task.has_classes:
            raise InputError(
                f"An objective such as TRADES needs class labels. The task is {self.task.name}, "
                "which has a loss of its own. Leave it out, or give loss= for the update."
            )
        if self.eps_ramp not in (None, "auto"):
            require_number("eps_ramp", self.eps_ramp, 0)
        require_choice("augment", self.augment, get_args(Augment))
        require_number("lr_warmup", self.lr_warmup, 0)
        require_choice("precision", self.precision, PRECISIONS)
        _require_share("label_smoothing", self.label_smoothing, usual=0.1)
        if self.label_smoothing and (self.loss is not None or not self.task.has_classes):
            raise InputError(
                "label_smoothing needs class labels and the trainer's own loss. Omit it, and "
                "smooth the labels in your loss."
            )
        require_flag("compile", self.compile)
        _require_share("average", self.average, usual=0.999)
        _require_share("weight_perturbation", self.weight_perturbation, usual=0.005)
        require_count("accumulate", self.accumulate)
        if self.max_grad_norm is not None:
            require_number("max_grad_norm", self.max_grad_norm)
            if not self.max_grad_norm > 0:
                raise InputError(
                    f"max_grad_norm must be above 0, or None, but is {self.max_grad_norm}."
                )

    @cached_property
    def threat(self) -> Threat:
        """The threat model that the attack and the validation share."""
        return Threat(
            **{name: getattr(self, name) for name in settings_of(Threat) if name != "levels"}
        )

    @cached_property
    def step_budget(self) -> Budget:
        """The budget as an object, also where it was given by name or not at all."""
        return checked_budget(self.budget, self.threat.norm)

    @cached_property
    def checked_objective(self) -> TrainingObjective | None:
        """The objective behind one call, or None for cross-entropy."""
        return checked_objective(self.objective)

    @cached_property
    def has_attack(self) -> bool:
        """Whether eps is above zero anywhere."""
        return bool(as_tensor("eps", self.eps).any())

    @property
    def reads_clean(self) -> bool:
        """Whether the objective needs the model's output on the clean inputs too."""
        return self.checked_objective is not None and self.checked_objective.reads_clean

    @property
    def radius_follows_model(self) -> bool:
        """Whether the trainer chooses the radius. The papers' budgets keep the papers' radius."""
        if self.eps_ramp is None:
            return isinstance(self.step_budget, Auto)
        return self.eps_ramp == "auto"

    @property
    def ramp_epochs(self) -> float:
        """The length of a ramp that the user has set, or 0."""
        return 0.0 if self.eps_ramp is None or isinstance(self.eps_ramp, str) else self.eps_ramp


def _require_function(name: str, value: object) -> None:
    if not (value is None or callable(value)):
        raise InputTypeError(f"{name} must be a function, but is {value!r:.60}.")


def _require_share(name: str, value: float | None, usual: float) -> None:
    if value is not None:
        require_number(name, value)
        if not 0 <= value < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {value}. Try {usual}.")
