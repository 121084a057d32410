"""The verdict on each sample of an evaluation, the figures that follow, and how sure they are."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError
from fw_plugins.evaluation.classification import ClassAccuracy, accuracy_per_class, near_chance
from fw_plugins.evaluation.comparison import AutoAttackComparison
from fw_plugins.evaluation.confidence import Audit, could_fall, pooled_interval, wilson_interval
from fw_plugins.evaluation.costs import Cost
from fw_plugins.evaluation.findings import VOIDING, FindingKind, describe
from fw_plugins.evaluation.source import Source
from fw_plugins.tasks import Classification, Task
from fw_plugins.tasks.base import Answers, Metrics

BASELINES = ("FGSM", "PGD-20")


@dataclass(frozen=True, kw_only=True, repr=False)
class Verdicts:
    """The data and the figures of an ``Evaluation``. That class describes each field."""

    norm: str
    radii: tuple[float, ...]
    classes: int
    labels: Tensor
    prediction: Tensor
    unbroken_radii: Tensor
    broken_by: tuple[str | None, ...]
    adversarial: Tensor
    adversarial_prediction: Tensor
    margin: Tensor
    distance: Tensor
    proved: Tensor
    counted: Tensor
    worst_prediction: Tensor
    stages: dict[str, Cost]
    finding_counts: Counter[FindingKind]
    audits: tuple[Audit, ...]
    baseline_counts: dict[tuple[str, float], int] = field(default_factory=dict)
    source: Source = field(default_factory=Source)
    variant: str = ""
    execution: Execution | None = None
    autoattack: AutoAttackComparison | None = None
    task: Task = field(default_factory=Classification)

    def __len__(self) -> int:
        return len(self.labels)

    # Each sample's verdict

    @property
    def correct(self) -> Tensor:
        """Whether the sample is counted, and right without an attack."""
        return self.counted & (self.unbroken_radii >= 0)

    @property
    def robust(self) -> Tensor:
        """Whether the sample is counted, and no attack broke it."""
        return self.counted & (self.unbroken_radii == len(self.radii))

    @property
    def broken(self) -> Tensor:
        """Whether the sample is right without an attack, and has a verified example."""
        return self.correct & ~self.robust

    @property
    def status(self) -> list[str]:
        """A word for each sample: "left out", "misclassified", "broken" or "robust".

        A segmented image that has any right pixel left is "partly right", and never "robust".
        """
        words = ["left out", "misclassified", "broken", "robust"]
        if self.task.is_graded:
            words[-1] = "partly right"
        levels = self.counted.long() + self.correct.long() + self.robust.long()
        return [words[level] for level in levels.tolist()]

    def class_name(self, label: int) -> str:
        """Return the name of the class with this label, or else the label as text."""
        return self.source.setup.class_names.get(str(label), str(label))

    # The figures

    @property
    def samples(self) -> int:
        """The number of samples that the figures count."""
        return int(self.counted.sum())

    @property
    def clean_accuracy(self) -> float:
        """The share of the samples, or of the pixels, that are right without an attack."""
        return self._accuracy(self.correct, self.prediction)

    @property
    def robust_accuracy(self) -> float:
        """The share of the samples that no attack broke, or of the pixels that stayed right."""
        return self._accuracy(self.robust, self.adversarial_prediction)

    @property
    def metrics(self) -> Metrics:
        """The task's own figures by name, such as the mean IoU. Each task lists its own."""
        return self.task.metrics(self._answers) if len(self) else {}

    @property
    def clean_interval(self) -> tuple[float, float]:
        """The 95% interval of ``clean_accuracy``, for the choice of samples alone."""
        return self._interval(self.correct, self.prediction)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The 95% interval of ``robust_accuracy``, for the choice of samples alone."""
        return self._interval(self.robust, self.adversarial_prediction)

    @property
    def curve(self) -> dict[float, float]:
        """The robust accuracy at each radius."""
        attacked = self.adversarial_prediction
        return {eps: self._accuracy(self.robust_at(eps), attacked) for eps in self.radii}

    @property
    def intervals(self) -> dict[float, tuple[float, float]]:
        """The 95% interval of the robust accuracy at each radius."""
        attacked = self.adversarial_prediction
        return {eps: self._interval(self.robust_at(eps), attacked) for eps in self.radii}

    @property
    def baselines(self) -> dict[str, dict[float, float]]:
        """The accuracy under FGSM and PGD-20 at each radius, if they were run."""
        return {
            name: {eps: self._share(self.baseline_counts[name, eps]) for eps in self.radii}
            for name in BASELINES
            if all((name, eps) in self.baseline_counts for eps in self.radii)
        }

    @property
    def per_class(self) -> list[ClassAccuracy]:
        """The clean and robust accuracy of each class that has counted samples.

        For several labels it is each label's, and for a segmentation that of each class's pixels.
        The other tasks have none.
        """
        if not self.task.has_classes:
            counts = self.task.class_counts(self._answers) if len(self) else None
            return [
                ClassAccuracy(label, self.class_name(label), cases, clean / cases, robust / cases)
                for label, (cases, clean, robust) in enumerate(
                    [] if counts is None else counts.T.tolist()
                )
                if cases
            ]
        labels, correct, robust = (
            column[self.counted] for column in (self.labels, self.correct, self.robust)
        )
        return accuracy_per_class(labels, correct, robust, self.source.setup.class_names)

    @property
    def passes(self) -> int:
        """The samples that went through the model, forward or backward, in all stages."""
        return sum(cost.passes for cost in self.stages.values())

    @property
    def seconds(self) -> float:
        """The time that all stages took."""
        return sum(cost.seconds for cost in self.stages.values())

    def robust_at(self, eps: float) -> Tensor:
        """Return whether each sample is counted and unbroken at ``eps``, one of the radii."""
        return self.counted & (self.unbroken_radii > self.radii.index(eps))

    def require_counted(self) -> None:
        """Raise an ``InputError`` if there are samples, but the figures count none of them."""
        if len(self) and not self.samples and self.task.is_graded:
            raise InputError("No pixel has a label. Check the masks and ignore_index.")
        if len(self) and not self.samples:
            raise InputError(
                "Every sample's label is the attacker's target, so there is nothing to attack. "
                "Choose another target, or give samples of other classes."
            )

    def _share(self, count: int) -> float:
        return count / self.samples if self.samples else torch.nan

    def _accuracy(self, is_right: Tensor, predictions: Tensor) -> float:
        if not (self.task.is_graded and self.samples):
            return self._share(int(is_right.sum()))
        right, parts = self.task.grades(self.labels, predictions)
        return int(right.sum()) / int(parts.sum())

    def _interval(self, is_right: Tensor, predictions: Tensor) -> tuple[float, float]:
        if not (self.task.is_graded and self.samples):
            return wilson_interval(int(is_right.sum()), self.samples)
        return pooled_interval(*self.task.grades(self.labels, predictions))

    @property
    def _answers(self) -> Answers:
        worst = self.worst_prediction if self.worst_prediction.numel() else None
        return Answers(
            self.labels, self.prediction, self.adversarial_prediction, worst, self.classes
        )

    # How sure the figures are

    @property
    def is_reliable(self) -> bool:
        """Whether ``could_fall`` is a bound from a proof or an audit.

        It is False if a finding says not to rely on a figure that proofs do not cover.
        """
        return not (self.unproved_count and any(self.finding_counts[kind] for kind in VOIDING))

    @property
    def could_fall(self) -> float:
        """A 95% upper bound on the share of the samples that ``effort="thorough"`` would break.

        It holds for any seed, and says nothing of other attacks. Where no bound is known, it is
        the share of all the samples that are unbroken without a proof. No audit bounds a
        segmentation's figure.
        """
        if self.task.is_graded:
            return self.robust_accuracy
        most = could_fall(self.audits) if self.is_reliable else self.unproved_count
        return self._share(min(most, self.unproved_count))

    @property
    def findings(self) -> list[str]:
        """The reasons to doubt the figure, as sentences. A smooth, sound model has none."""
        found = describe(self.finding_counts)
        if not self.task.has_classes:
            return found
        return near_chance(self.labels, self.prediction, self.classes) + found

    @property
    def unproved_count(self) -> int:
        """The number of samples that are unbroken without a proof."""
        return int((self.robust & ~self.proved).sum())
