"""Similarity: the model gives an embedding, which is matched to a reference by its cosine."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn.functional import normalize

from fw_plugins.core.checks import require_flag, require_number
from fw_plugins.errors import InputError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import Readout, Values
from fw_plugins.problem.goals import Goal
from fw_plugins.tasks.base import (
    Answers,
    Metrics,
    Names,
    Task,
    float_type,
    own_output,
    require_one_per_output,
)

# An embedding that equals its reference has no direction in which to leave it. So the gradient is
# taken this far to one side.
SIDESTEP = 1e-4


@dataclass(frozen=True)
class AngleGoal(Goal):
    """A goal for the angle between the embedding and its reference, which is the label.

    The one margin is in radians. Unlike the cosine, the angle keeps its slope near zero.

    Attributes:
        threshold: The least cosine of a match.
    """

    threshold: float

    @property
    def margin_count(self) -> int:
        return 1

    def _beyond_threshold(self, embeddings: Tensor) -> Tensor:
        """Return ``[..., B, 1]``: by how much the angle is too wide for a match."""
        unit, reference = _unit(embeddings), _unit(self.labels)
        along = vecdot(unit, reference)[..., None]
        across = unit - along * reference
        side = torch.arange(unit.shape[-1], device=unit.device).add(0.5).cos()
        side = _unit(side - vecdot(side.to(unit), reference)[..., None] * reference)
        smooth = vector_norm(across + SIDESTEP * side, dim=-1, keepdim=True)
        length = smooth + (vector_norm(across, dim=-1, keepdim=True) - smooth).detach()
        return torch.atan2(length, along) - math.acos(self.threshold)

    def predict(self, scores: Tensor) -> Tensor:
        """Return the cosine with the reference."""
        cosines: Tensor = vecdot(_unit(scores.to(self.labels.dtype)), _unit(self.labels))
        return cosines

    def blank_predictions(self) -> Tensor:
        return self.labels.new_zeros(len(self.labels))

    def vote(self, predictions: Tensor) -> Tensor:
        return predictions.median(0).values

    def magnitude(self, logits: Tensor) -> Tensor:
        return torch.ones_like(logits[..., 0])

    def training_loss(self, logits: Tensor) -> Tensor:
        """Return the squared distance to the reference: FARE (Schlarmann et al., 2024)."""
        return (logits - self.labels).square().sum(-1)


@dataclass(frozen=True)
class Dodge(AngleGoal):
    """The embedding must cease to match its reference."""

    is_curved = True
    has_kink = True

    def margins(self, logits: Tensor) -> Tensor:
        return self._beyond_threshold(logits)

    def met(self, scores: Tensor) -> Tensor:
        return self.predict(scores) < self.threshold


@dataclass(frozen=True)
class Impersonate(AngleGoal):
    """The embedding must come to match another's reference."""

    def margins(self, logits: Tensor) -> Tensor:
        return -self._beyond_threshold(logits)

    def met(self, scores: Tensor) -> Tensor:
        return self.predict(scores) >= self.threshold


def _unit(vectors: Tensor) -> Tensor:
    return normalize(vectors, dim=-1, eps=1e-30)


@dataclass(frozen=True, eq=False)
class Similarity(Task):
    """A sample is right while the cosine of its embedding and its reference reaches a threshold.

    ``y`` holds a reference embedding for each sample, and a prediction is that cosine. The metric
    is ``clean_mean_similarity``. Training needs no labels: it keeps the embedding of the attacked
    input near the one that the model gave the clean input before training.

    Args:
        threshold: The least cosine of a match, above -1 and below 1.
        impersonate: Whether the references are those of others. A sample is then right while it
            does not match its reference, and the attacker seeks a match.

    Raises:
        InputError: If a setting is out of range.
    """

    threshold: float
    impersonate: bool = False

    name = "similarity"
    label_kind = "embedding"
    trains_without_labels = True

    def __post_init__(self) -> None:
        require_number("threshold", self.threshold)
        require_flag("impersonate", self.impersonate)
        if not -1 < self.threshold < 1:
            raise InputError(
                f"threshold is a cosine, and must lie between -1 and 1, but is {self.threshold}."
            )
        self._set("threshold", float(self.threshold))
        self._set("impersonate", bool(self.impersonate))

    def readout(self, y: Any) -> Readout:
        return Values()

    def check(self, count: int | None, model: Model) -> None:
        if model.classes < 2:
            raise InputError(
                "The model returns one number, which is no embedding. For a value, pass "
                "task=tasks.Regression(tolerance), and for a score, task=tasks.Margin(function)."
            )

    def _check_labels(self, y: Tensor, model: Model) -> None:
        require_one_per_output(y, model, "Pass a reference embedding for each sample.")
        if (is_zero := ~y.flatten(1).any(1)).any():
            raise InputError(
                f"The reference of sample {int(is_zero.nonzero()[0])} is zero, so it has no cosine "
                "with anything. Repair or drop the sample."
            )

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        return y.reshape(len(y), model.classes).to(float_type(model))

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        if self.impersonate:
            raise InputError("Impersonation needs the others' embeddings: pass them as the labels.")
        return own_output(model, x)

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        return (Impersonate if self.impersonate else Dodge)(labels, self.threshold)

    def training_goal(self, labels: Tensor, model: Model) -> Goal:
        return Dodge(labels, self.threshold)

    def metrics(self, answers: Answers) -> Metrics:
        return {"clean_mean_similarity": float(answers.clean.mean())}

    def describe(self, names: Names) -> str:
        if self.impersonate:
            return f"raise the cosine with another's reference to {self.threshold:g}"
        return f"lower the cosine with the reference below {self.threshold:g}"
