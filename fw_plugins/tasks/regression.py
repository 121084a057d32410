"""Regression: the model predicts values, which must stay within a tolerance of the true ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fw_plugins.core.checks import as_tensor, require_choice, require_flag
from fw_plugins.errors import InputError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import Readout, Values
from fw_plugins.problem.goals import Goal, LossName, SeparateMargins
from fw_plugins.tasks.base import (
    Answers,
    Metrics,
    Names,
    Task,
    float_type,
    for_each_output,
    own_output,
    plain_numbers,
    require_one_per_output,
    rows_of,
)

Direction = Literal["both", "up", "down"]


@dataclass(frozen=True)
class ExceedTolerance(SeparateMargins):
    """Some output must leave its tolerance. O outputs have O margins upwards, then O downwards.

    A margin is in units of its tolerance, so that outputs of any scale can be compared.

    Attributes:
        tolerance: ``[N, O]``.
        is_relative: Where the tolerance is a share of the label's size.
    """

    tolerance: Tensor
    is_relative: Tensor

    @property
    def _allowed(self) -> Tensor:
        return self.tolerance * self.labels.abs().where(self.is_relative, 1)

    @property
    def _unit(self) -> Tensor:
        return self._allowed.where(self._allowed > 0, 1)

    @property
    def _is_counted(self) -> Tensor:
        """``[N, O]`` flags for the outputs that count in some direction."""
        return torch.logical_or(*self.counts.chunk(2, 1))

    def margins(self, logits: Tensor) -> Tensor:
        error = logits - self.labels
        margins = (torch.stack([error, -error], -2) - self._allowed[:, None]) / self._unit[:, None]
        return margins.flatten(-2).where(self.counts, -torch.inf)

    def half_planes(self) -> Tensor:
        """Return ``[N, K, 1 + O]`` weights on 1 and the outputs, with each margin's sign."""
        units = torch.eye(self.labels.shape[1], dtype=self.labels.dtype, device=self.labels.device)
        slopes = torch.cat([units, -units]).expand(len(self.labels), -1, -1)
        offsets = torch.cat([-self.labels - self._allowed, self.labels - self._allowed], 1)
        return torch.cat([offsets[..., None], slopes], 2)

    def combine(self, margins: Tensor) -> Tensor:
        """Choose one side where the error is zero, since the two sides' gradients would cancel."""
        return margins.max(-1).values

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        by_output = torch.stack(self.margins(logits).chunk(2, -1)).max(0).values
        return by_output.logsumexp(-1) if name == "ce" else self.combine(by_output)

    def predict(self, scores: Tensor) -> Tensor:
        return scores.to(self.labels.dtype)

    def vote(self, predictions: Tensor) -> Tensor:
        return predictions.median(0).values

    def is_defined(self, scores: Tensor) -> Tensor:
        return (scores.isfinite() | ~self._is_counted).all(-1)

    def magnitude(self, logits: Tensor) -> Tensor:
        return (logits.abs() / self._unit).where(self._is_counted, 0).amax(-1)

    def blur(self, error: float) -> Tensor:
        return self.magnitude(torch.full_like(self.labels, error))

    def training_loss(self, logits: Tensor) -> Tensor:
        """Return the squared error, averaged over the outputs that count."""
        errors = (logits - self.labels).where(self._is_counted, 0)
        return errors.square().sum(-1) / self._is_counted.sum(-1)


@dataclass(frozen=True, eq=False)
class Regression(Task):
    """A sample is right while every output lies within its tolerance of ``y``.

    The search goes on beyond the tolerance, for the worst error of each sample. The metrics are
    ``clean_mean_error``, ``clean_worst_error``, ``attacked_mean_error`` and ``worst_error``, in the
    units of the output. They are the mean and the maximum of each sample's largest error.

    Args:
        tolerance: The largest error that is still right: one number, or one for each output.
            Infinity leaves an output out.
        relative: Whether the tolerance is a share of the true value's size, for all outputs or for
            each.
        direction: The errors that count, for all outputs or for each: "both", "up" for
            predictions that are too high, or "down" for those that are too low.

    Raises:
        InputError: If a setting is out of range.
    """

    tolerance: float | Sequence[float]
    relative: bool | Sequence[bool] = False
    direction: Direction | Sequence[Direction] = "both"

    name = "regression"
    label_kind = "values"

    def __post_init__(self) -> None:
        self._set("tolerance", plain_numbers("tolerance", self.tolerance))
        tolerance = as_tensor("tolerance", self.tolerance)
        if (tolerance < 0).any() or tolerance.isinf().all():
            raise InputError(
                "tolerance must be at least 0, and finite for some output, but is "
                f"{self.tolerance!r:.60}."
            )
        for flag in (flags := _listed(self.relative)):
            require_flag("relative", flag)
        for direction in (directions := _listed(self.direction)):
            require_choice("direction", direction, get_args(Direction))
        self._set("relative", bool(flags[0]) if len(flags) == 1 else tuple(map(bool, flags)))
        self._set("direction", directions[0] if len(directions) == 1 else directions)

    @property
    def follow_up(self) -> Literal["worst case"]:
        return "worst case"

    def readout(self, y: Any) -> Readout:
        return Values()

    def check(self, count: int | None, model: Model) -> None:
        for name in ("tolerance", "relative", "direction"):
            for_each_output(name, getattr(self, name), model.classes)

    def _check_labels(self, y: Tensor, model: Model) -> None:
        require_one_per_output(y, model, "Pass the true value of each output.")

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        return y.reshape(len(y), model.classes).to(float_type(model))

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        return own_output(model, x)

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        outputs = model.classes
        tolerances = for_each_output("tolerance", self.tolerance, outputs)
        return ExceedTolerance(
            labels,
            counts=rows_of(self._counts(outputs), labels, torch.bool),
            # An infinite tolerance has no margin, and would only put NaN into the gradient.
            tolerance=rows_of(tolerances, labels, labels.dtype).nan_to_num(posinf=1.0),
            is_relative=rows_of(
                for_each_output("relative", self.relative, outputs), labels, torch.bool
            ),
        )

    def worst_case_goal(self, goal: Goal) -> Goal:
        """Without a tolerance, each margin is an error in the output's own units."""
        assert isinstance(goal, ExceedTolerance)
        return replace(goal, tolerance=torch.zeros_like(goal.tolerance))

    def _counts(self, outputs: int) -> list[bool]:
        """Return which of the margins count, in the goal's order."""
        tolerances = for_each_output("tolerance", self.tolerance, outputs)
        directions = for_each_output("direction", self.direction, outputs)
        return [
            direction in ("both", side) and tolerance < torch.inf
            for side in ("up", "down")
            for tolerance, direction in zip(tolerances, directions, strict=True)
        ]

    def errors(self, labels: Tensor, predictions: Tensor) -> Tensor:
        """Return each sample's largest error among the outputs and directions that count."""
        signed = torch.cat([predictions - labels, labels - predictions], 1)
        counts = rows_of(self._counts(labels.shape[1]), labels, torch.bool)
        return signed.where(counts, 0).amax(1).clamp_min(0)

    def metrics(self, answers: Answers) -> Metrics:
        clean = self.errors(answers.labels, answers.clean)
        found: Metrics = {
            "clean_mean_error": float(clean.mean()),
            "clean_worst_error": float(clean.max()),
        }
        if answers.worst is not None:
            worst = self.errors(answers.labels, answers.worst).maximum(clean)
            found |= {"attacked_mean_error": float(worst.mean()), "worst_error": float(worst.max())}
        return found

    def describe(self, names: Names) -> str:
        sides = {"up": "too high", "down": "too low"}
        side = sides.get(self.direction, "off") if isinstance(self.direction, str) else "off"
        if not (isinstance(self.tolerance, float) and isinstance(self.relative, bool)):
            return f"make an output {side} by more than its tolerance"
        amount = f"{100 * self.tolerance:g}%" if self.relative else f"{self.tolerance:g}"
        return f"make a prediction {side} by more than {amount}"

    def record(self) -> dict[str, Any]:
        """JSON has no infinity, so an output that is left out has no tolerance."""
        if isinstance(self.tolerance, float):
            return super().record()
        finite = [None if value == torch.inf else value for value in _listed(self.tolerance)]
        return super().record() | {"tolerance": finite}

    @classmethod
    def restored(cls, settings: Any) -> Task:
        if isinstance(tolerance := settings["tolerance"], list):
            tolerance = [torch.inf if value is None else value for value in tolerance]
        return cls(**{**settings, "tolerance": tolerance})


def _listed(value: Any) -> tuple[Any, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(value) if isinstance(value, list | tuple) and value else (value,)
