"""Multi-label classification: the model answers yes or no for each of several labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fw_plugins.core.checks import as_tensor, require_flag
from fw_plugins.errors import InputError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import LabelScores, Readout
from fw_plugins.problem.goals import Goal, SeparateMargins
from fw_plugins.tasks.base import (
    MOST_LISTED,
    Answers,
    Metrics,
    Names,
    Task,
    float_type,
    for_each_output,
    own_output,
    plain_numbers,
    refuse_first,
    require_one_per_output,
    rows_of,
)


@dataclass(frozen=True)
class FlipLabel(SeparateMargins):
    """Some label's answer must become wrong. Each label has a margin.

    Attributes:
        threshold: ``[N, L]``: the real output above which a label is present.
        logit_threshold: The same for the logits.
    """

    threshold: Tensor
    logit_threshold: Tensor

    def margins(self, logits: Tensor) -> Tensor:
        return self._against_label(logits - self.logit_threshold).where(self.counts, -torch.inf)

    def _against_label(self, values: Tensor) -> Tensor:
        return torch.where(self.labels, -values, values)

    def predict(self, scores: Tensor) -> Tensor:
        return scores > self.threshold

    def vote(self, predictions: Tensor) -> Tensor:
        return predictions.float().mean(0) > 0.5

    def met(self, scores: Tensor) -> Tensor:
        return ((self.predict(scores) != self.labels) & self.counts).any(-1)

    def is_defined(self, scores: Tensor) -> Tensor:
        return ~(scores.isnan() & self.counts).any(-1)

    def magnitude(self, logits: Tensor) -> Tensor:
        return logits.nan_to_num(0, 0, 0).abs().amax(-1)

    def training_loss(self, logits: Tensor) -> Tensor:
        """Return the binary cross-entropy, averaged over the labels that count."""
        losses = softplus(self._against_label(logits)).where(self.counts, 0)
        return losses.sum(-1) / self.counts.sum(-1)


@dataclass(frozen=True, eq=False)
class MultiLabel(Task):
    """A sample is right while the answer for every label is.

    The model gives a logit or a probability for each label, and ``y`` a 0 or a 1. The metrics are
    ``clean_label_accuracy`` and ``robust_label_accuracy``, each a list with a value for each label.

    Args:
        threshold: A label is present where its score lies above this: one number, or one for each
            label. It is in the units of the output, so probabilities need one such as 0.5.
        chosen: The indices of the labels under attack, which are then the only ones that count.
            None means all.
        per_label: Whether to find each label's own robust accuracy. That attacks the other labels
            of a sample that is already wrong, which costs more.

    Raises:
        InputError: If a setting is out of range.
    """

    threshold: float | Sequence[float] = 0.0
    chosen: Sequence[int] | None = None
    per_label: bool = True

    name = "multi-label"
    label_kind = "values"

    def __post_init__(self) -> None:
        self._set("threshold", plain_numbers("threshold", self.threshold))
        if not as_tensor("threshold", self.threshold).isfinite().all():
            raise InputError(f"threshold must be finite, but is {self.threshold!r:.60}.")
        require_flag("per_label", self.per_label)
        self._set("per_label", bool(self.per_label))
        if self.chosen is not None:
            chosen = as_tensor("chosen", self.chosen)
            if chosen.dtype == torch.bool or chosen.is_floating_point() or (chosen < 0).any():
                raise InputError(
                    f"chosen must list at least one label by its index, but is {self.chosen!r:.60}."
                )
            self._set("chosen", tuple(chosen.unique().tolist()))

    @property
    def follow_up(self) -> Literal["each margin"] | None:
        return "each margin" if self.per_label else None

    def readout(self, y: Any) -> Readout:
        return LabelScores()

    def check(self, count: int | None, model: Model) -> None:
        thresholds = for_each_output("threshold", self.threshold, model.classes)
        if self.chosen is not None and max(self.chosen) >= model.classes:
            raise InputError(
                f"chosen holds {max(self.chosen)}, but the model's labels are 0 to "
                f"{model.classes - 1}."
            )
        if model.traits.suggested_task == "MultiLabel" and any(thresholds):
            raise InputError(
                "The estimator's own predict decides which labels are present. Leave threshold "
                "out, or pass a function that returns its probabilities."
            )
        if model.traits.returns == "sigmoids" and not 0 < min(thresholds) <= max(thresholds) < 1:
            raise InputError(
                f"The model returns probabilities, so with threshold={self.threshold!r:.40} no "
                "answer could change. Pass MultiLabel(threshold=0.5), or return the logits."
            )

    def _check_labels(self, y: Tensor, model: Model) -> None:
        require_one_per_output(y, model, "Pass a 0 or a 1 for each label of each sample.")
        refuse_first((y != 0) & (y != 1), y, "is neither 0 nor 1. Mark each label with one of them")

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        return y.reshape(len(y), model.classes) > 0.5

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        scores = own_output(model, x)
        return self.goal(scores.bool(), model).predict(scores)

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        thresholds = for_each_output("threshold", self.threshold, model.classes)
        threshold = rows_of(thresholds, labels, float_type(model))
        return FlipLabel(
            labels,
            counts=rows_of(self._counts(model.classes), labels, torch.bool),
            threshold=threshold,
            logit_threshold=threshold.logit() if model.traits.returns == "sigmoids" else threshold,
        )

    def _counts(self, labels: int) -> list[bool]:
        return [self.chosen is None or label in self.chosen for label in range(labels)]

    def metrics(self, answers: Answers) -> Metrics:
        def accuracy(predictions: Tensor) -> Tensor:
            return (predictions == answers.labels).double().mean(0)

        found: Metrics = {"clean_label_accuracy": accuracy(answers.clean).tolist()}
        if answers.worst is not None:
            is_attacked = answers.labels.new_tensor(self._counts(answers.classes))
            robust = accuracy(answers.worst).where(is_attacked, torch.nan)
            found["robust_label_accuracy"] = robust.tolist()
        return found

    def class_counts(self, answers: Answers) -> Tensor | None:
        if answers.worst is None:
            return None
        labels = answers.labels
        cases = [torch.ones_like(labels), answers.clean == labels, answers.worst == labels]
        return torch.stack(cases).sum(1) * labels.new_tensor(self._counts(answers.classes))

    def describe(self, names: Names) -> str:
        if self.chosen is None:
            return "make any one label wrong"
        if len(self.chosen) > MOST_LISTED:
            return f"make one of {len(self.chosen)} chosen labels wrong"
        return f"make the label {' or '.join(map(names, self.chosen))} wrong"

    def answer_text(self, answer: Tensor, names: Names) -> str:
        return ", ".join(map(names, answer.nonzero()[:, 0].tolist())) or "none"
