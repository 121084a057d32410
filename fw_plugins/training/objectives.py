"""The objectives, which the attack raises and the update lowers."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, signature

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import require_choice, require_number
from fw_plugins.errors import InputError, InputTypeError

NAMES = ("ce", "trades")
FORMS = "objective(logits, y) or objective(logits, clean_logits, y)"

UserObjective = str | Callable[..., Tensor]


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
