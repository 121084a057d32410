"""The losses of training, which the attack raises and the update lowers.

An objective is the user's own loss, or TRADES. Otherwise a batch's ``Targets`` give the task's
loss. They are the only part of training that knows whether a label is a class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import checked_labels, leading_classes, require_choice, require_number
from fw_plugins.core.devices import HOST, upload
from fw_plugins.core.rows import mapped
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.model import Model
from fw_plugins.problem.goals import Goal, Misclassify, Output
from fw_plugins.tasks.base import Task
from fw_plugins.tasks.classification import naming_other_task
from fw_plugins.training.radius import Reading

NAMES = ("ce", "trades")
FORMS = "objective(logits, y) or objective(logits, clean_logits, y)"

UserObjective = str | Callable[..., Tensor]
# A reading looks at no more than about this many pixels of each mask.
READ_PIXELS = 256


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Return each sample's cross-entropy. A class masked with minus infinity is left out."""
    return -(y * logits.log_softmax(-1).where(y > 0, 0)).sum(-1)


def class_shares(y: Tensor, classes: int) -> Tensor:
    """Return any form of labels as rows of ``classes`` shares that add up to 1."""
    if y.shape[1:] == (classes,):
        return y.to(torch.float32, copy=True)
    column = y.reshape(-1, 1)
    if classes == 2 and y.is_floating_point():  # the probability of class 1
        return torch.cat([1 - column, column], 1).float()
    return (column == torch.arange(classes, device=y.device)).float()


@dataclass(frozen=True)
class Trades:
    """The TRADES objective (Zhang et al., 2019): the clean loss, plus a divergence under attack.

    Args:
        beta: The weight of KL(clean || adversarial).

    Raises:
        InputError: If ``beta`` is not above 0.
    """

    beta: float = 6.0

    def __post_init__(self) -> None:
        require_number("beta", self.beta)
        if not 0 < self.beta < torch.inf:
            raise InputError(f"beta must be above 0, but is {self.beta}. The usual value is 6.")

    def __call__(self, logits: Tensor, clean_logits: Tensor, y: Tensor) -> Tensor:
        clean = clean_logits.softmax(-1)
        ratios = (clean_logits.log_softmax(-1) - logits.log_softmax(-1)).where(clean > 0, 0)
        return cross_entropy(clean_logits, y) + self.beta * (clean * ratios).sum(-1)


@dataclass(frozen=True, eq=False)
class TrainingObjective:
    """An objective of either form behind one call, whose ``y`` holds each sample's class shares."""

    function: Callable[..., Tensor]
    reads_clean: bool

    def __call__(self, logits: Tensor, clean_logits: Tensor, y: Tensor) -> Tensor:
        outputs = (logits, clean_logits) if self.reads_clean else (logits,)
        values = self.function(*outputs, y.to(logits))
        if getattr(values, "shape", None) != logits.shape[:1]:
            raise InputError(
                "The objective must return one loss per sample, but returned "
                f'{getattr(values, "shape", values)!r:.60}. Use reduction="none".'
            )
        return values


def checked_objective(objective: UserObjective) -> TrainingObjective | None:
    """Return the user's objective behind one call, or None for cross-entropy."""
    if isinstance(objective, str):
        require_choice("objective", objective, NAMES)
        return None if objective == "ce" else TrainingObjective(Trades(), reads_clean=True)
    if not callable(objective) or isinstance(objective, type):
        raise InputTypeError(
            f'objective must be "ce", "trades" or a function {FORMS}, but is {objective!r:.60}.'
        )
    function = objective.forward if isinstance(objective, nn.Module) else objective
    needed = sum(
        parameter.default is Parameter.empty and parameter.kind < Parameter.VAR_POSITIONAL
        for parameter in signature(function).parameters.values()
    )
    if needed not in (2, 3):
        raise InputTypeError(f"The objective needs {needed} arguments. Write it as {FORMS}.")
    return TrainingObjective(objective, reads_clean=needed == 3)


class Targets(ABC):
    """The labels of one batch, on the model's device. Only ``read`` waits for it.

    They are read anew at each call, so ``y`` may be a buffer that later batches are copied into.

    Args:
        task: What the model's output means.
        model: The probed model.
        y: The labels, in any form that the task takes.
    """

    def __init__(self, task: Task, model: Model, y: Tensor) -> None:
        self.task, self.model, self.y = task, model, y

    @property
    def goal(self) -> Goal | None:
        """The goal that the model's output is read with, if that needs one."""
        return None

    @abstractmethod
    def is_flawed(self) -> Tensor:
        """Return whether some label is unfit, as a flag that stays on the device."""

    @abstractmethod
    def mean_loss(self, logits: Tensor) -> Tensor:
        """Return the loss that the update lowers."""

    @abstractmethod
    def attack_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the attack raises for each sample, and that sample's training loss."""

    @abstractmethod
    def read(self, clean: Output, attacked: Output) -> Reading:
        """Return how the model's outputs vary with the labels."""


class ClassTargets(Targets):
    """Class indices, or rows of class shares such as smoothed or mixed labels."""

    @property
    def shares(self) -> Tensor:
        """The labels as ``[B, classes]`` rows that add up to 1."""
        return class_shares(self.y, self.model.classes)

    @property
    def _are_indices(self) -> bool:
        return not (self.y.is_floating_point() or self.y.shape[1:] == (self.model.classes,))

    @property
    def _indices(self) -> Tensor:
        # ``is_flawed`` reports a label that is out of range, on which a GPU's kernel would abort.
        return self.y.flatten().long().clamp(0, self.model.classes - 1)

    def is_flawed(self) -> Tensor:
        if self._are_indices:
            return (self._indices != self.y.flatten()).any()
        return ~((self.shares.sum(1) - 1).abs() < 0.01).all()

    def mean_loss(self, logits: Tensor) -> Tensor:
        if self._are_indices:
            return nn.functional.cross_entropy(logits, self._indices)
        return cross_entropy(logits, self.shares.to(logits)).mean()

    def attack_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._are_indices:
            values = self._odds_against(self._indices, logits)
            return values, nn.functional.softplus(values.detach())
        shares = self.shares
        loss = cross_entropy(logits, shares)
        return self._odds_against(shares.argmax(1), logits).where(shares.amax(1) == 1, loss), loss

    def doubt(self, logits: Tensor) -> Tensor:
        """Return values that rise as the model moves away from its own predictions."""
        return self._odds_against(logits.argmax(1), logits)

    def _odds_against(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Return the log odds, whose softplus is cross-entropy, and whose gradient never fades."""
        return Misclassify(labels, self.model.classes).loss("ce", logits)

    def read(self, clean: Output, attacked: Output) -> Reading:
        answers = class_shares(clean.logits.argmax(1), self.model.classes)
        return Reading.of(self.shares, answers, clean.logits, attacked.logits)


class TaskTargets(Targets):
    """The labels of any other task, whose goal has the loss."""

    def __init__(self, task: Task, model: Model, y: Tensor) -> None:
        super().__init__(task, model, y)
        # Made on the host, from which a goal's own settings reach the device without a wait.
        blank = torch.zeros((), dtype=y.dtype, device=HOST).expand(y.shape)
        goal = task.training_goal(task.as_labels(blank, model), model)
        self._goal = mapped(partial(upload, device=y.device), replace(goal, labels=y))

    @property
    def goal(self) -> Goal:
        return replace(self._goal, labels=self.task.as_labels(self.y, self.model))

    def is_flawed(self) -> Tensor:
        if self.task.label_kind != "mask":
            return ~self.y.isfinite().all()
        masks = self.goal.labels  # in which -1 stands for a pixel without a label
        return (masks.clamp(-1, self.model.classes - 1) != masks).any()

    def mean_loss(self, logits: Tensor) -> Tensor:
        return self.goal.training_loss(logits).mean()

    def attack_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        loss = self.goal.training_loss(logits)
        return loss, loss

    def read(self, clean: Output, attacked: Output) -> Reading:
        goal = self.goal
        if self.task.label_kind == "mask":
            masks = goal.labels, goal.predict(clean.real), goal.predict(attacked.real)
            targets, answers, after = map(self._some_pixels, masks)
            parts = [targets, answers, answers, after]
        elif self.model.readout.needs_goal:  # the user's own margins say nothing of the labels
            parts = [clean.logits.new_zeros(len(self.y), 1)] * 4
        else:
            is_binary = goal.labels.dtype == torch.bool
            answers = goal.predict(clean.real) if is_binary else clean.logits
            parts = [goal.labels, answers, clean.logits, attacked.logits]
        # A reading takes each unit of variance for one independent sample.
        spread = parts[0].float().var(0, correction=0).sum().sqrt()
        unit = spread.clamp_min(1e-20 if goal.labels.is_floating_point() else 1)
        return Reading.of(*(part / unit for part in parts))

    def _some_pixels(self, masks: Tensor) -> Tensor:
        pixels = masks.flatten(1)
        pixels = pixels[:, :: max(pixels.shape[1] // READ_PIXELS, 1), None]
        return (pixels == torch.arange(self.model.classes, device=masks.device)).flatten(1)


def targets_of(task: Task, model: Model, y: Tensor) -> Targets:
    """Return the targets for the labels ``y`` of a batch."""
    return (ClassTargets if task.has_classes else TaskTargets)(task, model, y)


def check_labels(task: Task, model: Model, y: Any, count: int) -> None:
    """Refuse labels that do not fit the task, the model, or ``count`` samples."""
    if task.has_classes:  # training also takes soft labels, on which no class leads
        with naming_other_task(y, model):
            checked_labels(leading_classes(y, model.classes), count, model.classes)
    elif not task.trains_without_labels:
        task.labels(y, count, model)


def smoothed(shares: Tensor, smoothing: float | None) -> Tensor:
    """Return rows of class shares, with this share of each spread evenly over the classes."""
    return shares * (1 - smoothing) + smoothing / shares.shape[1] if smoothing else shares
