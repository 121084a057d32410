"""The result of an evaluation: each sample's verdict, the figures that follow, and their words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.confidence import (
    Audit,
    could_fall,
    mean_interval,
    share_interval,
)
from fw_plugins.evaluation.result.findings import VOIDING, FindingKind, describe
from fw_plugins.evaluation.result.records import (
    SHOWN,
    AutoAttackComparison,
    ClassAccuracy,
    Cost,
    RunRecord,
    Shown,
    Source,
    add_costs,
    digests_of,
)
from fw_plugins.evaluation.result.words import count_words, is_image
from fw_plugins.tasks import Classification, Task
from fw_plugins.tasks.base import Answers, Metrics, SampleColumns
from fw_plugins.version import __version__

# How the facts begin that say what was made of a table's columns. The figure depends on them.
TABLE_FACTS = ("columns ", "constraints", "categories", "one-hot groups", "whole numbers")

# A summary prints so many of the values of a metric that has one for each class.
MOST_PRINTED = 8


TRIES = 10
BASELINES = ("FGSM", "PGD-20")


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation:
    """The verdict on each sample, and the figures that follow from the verdicts.

    Tensors have one row per sample. Given several radii, the figures are for the largest. The
    accuracies of a segmentation are shares of the labelled pixels, and an image counts as broken
    only once all of those are wrong.

    Attributes:
        norm: The norm of the radii. For a union, it is the last of its norms.
        radii: The radii, in rising order.
        classes: The number of the model's classes, or of its outputs or margins.
        labels: The true classes, or the task's labels. A mask is -1 where it has no label.
        prediction: The model's class for the clean input, or what the task calls a prediction.
        unbroken_radii: The number of radii at which the sample is unbroken, or -1 if it was wrong
            to begin with.
        broken_by: The stage that first found an example: "clean" if none was needed, and None for a
            sample that is unbroken.
        adversarial: The verified example from the smallest radius that had one, or else the
            closest call.
        adversarial_prediction: The prediction for that input.
        margin: The best wrong class's lead there, in logits, or the task's margin. It is negative
            where the model holds.
        distance: How far that input lies from the clean one.
        stages: Each stage's cost, by its name.
        finding_counts: The number of samples to which each kind of finding applies.
        audits: The outcome of each chunk's audit.
        baseline_counts: How many samples each baseline left unbroken at each radius.
        source: The samples' names and digests, and what reports show of their inputs.
        record: The threat and the other settings of the run.
        proved: Whether it is proved that the sample has no example within the largest radius.
        counted: Whether the figures include the sample. They leave out those whose label is the
            attacker's target, which have nothing to fear.
        execution: The device, and how many steps were replayed from a graph or why none was.
            It is None for a run of release 0.1 or 0.2.
        autoattack: The comparison with the real AutoAttack, if it was asked for.
        task: What the model's output means.
        worst_prediction: For several labels, each label's answer under an attack of its own. For
            a regression, the outputs at the sample's worst error. Otherwise it has no columns.
        draws: For a randomised model, the share of the clean input's draws that were right and
            their number, and then the same for the example. Otherwise it has no columns.
    """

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
    draws: Tensor
    stages: dict[str, Cost]
    finding_counts: Counter[FindingKind]
    audits: tuple[Audit, ...]
    record: RunRecord
    baseline_counts: dict[tuple[str, float], int] = field(default_factory=dict)
    source: Source = field(default_factory=Source)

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
    def has_example(self) -> Tensor:
        """Whether ``adversarial`` lowers a figure. In a segmentation, even a closest call does."""
        return self.correct if self.task.is_graded else self.broken

    @property
    def status(self) -> list[str]:
        """A word for each sample: "left out", "misclassified", "broken" or "robust".

        A segmented image that has any right pixel left is "partly right", and never "robust".
        """
        words = ["left out", "misclassified", "broken", self.task.unbroken_status]
        levels = self.counted.long() + self.correct.long() + self.robust.long()
        return [words[level] for level in levels.tolist()]

    def class_name(self, label: int) -> str:
        """Return the name of the class with this label, or else the label as text."""
        return self.record.class_names.get(str(label), str(label))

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
        """The task's own figures by name, such as the mean IoU. Each task lists its own.

        A randomised model adds ``clean_mean_accuracy`` and ``attacked_mean_accuracy``, the shares
        of fresh draws that are right, and ``right_in_10_draws``, the share of the samples that ten
        tries with their example would not break.
        """
        shares = {name: float(own.mean()) for name, own in self._draw_shares().items()}
        return self.task.metrics(self.answers) | shares if len(self) else {}

    @property
    def metric_intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% intervals of a randomised model's metrics, for the samples and the draws."""
        return {name: mean_interval(own) for name, own in self._draw_shares().items()}

    def _draw_shares(self) -> dict[str, Tensor]:
        if not self.draws.numel():
            return {}
        clean, _, right, count = self.draws[self.counted].cpu().double().T
        # The chance that ten of the draws, taken at random, are all right has no bias.
        taken = torch.arange(TRIES, device="cpu")[:, None]
        survives = ((right * count - taken).clamp_min(0) / (count - taken).clamp_min(1)).prod(0)
        return {
            "clean_mean_accuracy": clean,
            "attacked_mean_accuracy": right,
            "right_in_10_draws": survives,
        }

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
        counts = self.task.class_counts(self.answers) if len(self) else None
        rows = [] if counts is None else counts.T.tolist()
        return [
            ClassAccuracy(label, self.class_name(label), cases, clean / cases, robust / cases)
            for label, (cases, clean, robust) in enumerate(rows)
            if cases
        ]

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
        if len(self) and not self.samples:
            raise InputError(self.task.none_counted)

    def _share(self, count: int) -> float:
        return count / self.samples if self.samples else torch.nan

    def _accuracy(self, is_right: Tensor, predictions: Tensor) -> float:
        if not self.samples:
            return torch.nan
        right, parts = self.task.tally(self.answers, is_right, predictions)
        return int(right.sum()) / int(parts.sum())

    def _interval(self, is_right: Tensor, predictions: Tensor) -> tuple[float, float]:
        if not self.samples:
            return 0.0, 1.0
        return share_interval(*self.task.tally(self.answers, is_right, predictions))

    @property
    def answers(self) -> Answers:
        """The labels, the predictions and the verdicts, from which the task takes its figures."""
        return Answers(
            labels=self.labels,
            clean=self.prediction,
            attacked=self.adversarial_prediction,
            worst=self.worst_prediction if self.worst_prediction.numel() else None,
            classes=self.classes,
            counted=self.counted,
            correct=self.correct,
            robust=self.robust,
        )

    # How sure the figures are

    @property
    def is_reliable(self) -> bool:
        """Whether ``could_fall`` is a bound from a proof or an audit.

        It is False if a finding says not to rely on a figure that proofs do not cover.
        """
        is_void = any(kind.startswith(VOIDING) for kind in +self.finding_counts)
        return not (self.unproved_count and is_void)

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
        return self.task.findings(self.answers) + describe(self.finding_counts)

    @property
    def unproved_count(self) -> int:
        """The number of samples that are unbroken without a proof."""
        return int((self.robust & ~self.proved).sum())

    # In words

    def __repr__(self) -> str:
        lines = [f"{self.samples:,} samples. Threat: {self.threat}.", *self.remarks]
        lines.append(f"{'':<22}accuracy   95% interval")
        rows = {"clean": (self.clean_accuracy, self.clean_interval)}
        for eps, interval in self.intervals.items():
            name = "robust" if self.record.threat.other_norms else f"robust at {self.eps_text(eps)}"
            rows[name] = self.curve[eps], interval
        for name, (share, (low, high)) in rows.items():
            lines.append(f"{name:<21} {share:8.2%}   {low:.1%} to {high:.1%}")
        for name, curve in self.baselines.items():
            for eps, share in curve.items():
                lines.append(f"{f'{name} at {self.eps_text(eps)}':<21} {share:8.2%}")
        metrics, intervals = self.metrics, self.metric_intervals
        for name, (low, high) in intervals.items():
            lines.append(f"{name:<22}{metrics.pop(name):8.2%}   {low:.1%} to {high:.1%}")
        for name, value in metrics.items():
            shown = value[:MOST_PRINTED] if isinstance(value, list) else [value]
            more = " ..." if isinstance(value, list) and len(value) > len(shown) else ""
            lines.append(f"{name:<21} {' '.join(f'{one:8.4g}' for one in shown)}{more}")
        lines.append(self.certainty)
        if self.autoattack is not None:
            lines.append(str(self.autoattack))
        lines += ["", f"{'stage':<22}{'broke':>8}{'passes':>13}{'seconds':>10}"]
        for name, cost in self.stages.items():
            lines.append(f"{name:<22}{cost.broken:8,}{cost.passes:13,}{cost.seconds:10.1f}")
        if self.execution is not None:
            lines.append(f"Execution: {self.execution}")
        return "\n".join(lines + [f"\nFinding: {finding}" for finding in self.findings])

    @property
    def threat(self) -> str:
        """What the attacker may do at the largest radius, in plain words."""
        return self.threat_at(self.radii[-1])

    @property
    def variant(self) -> str:
        """What tells this threat from a plain ball. Figures compare where it and the norm agree."""
        return self.record.threat.key[0]

    @property
    def headline(self) -> str:
        """One sentence that says how robust the model is."""
        failing = self.samples - int(self.robust.sum())
        wrong = self.samples - int(self.correct.sum())
        threat, total = self.threat, self._counted(self.samples)
        if self.task.is_graded:
            return (
                f"If {threat}, {self.robust_accuracy:.1%} of the labelled pixels of {total} "
                f"stay right, against {self.clean_accuracy:.1%} without any change."
            )
        if not failing:
            return f"If {threat}, the attacks made none of {total} fail."
        unchanged = f", {wrong:,} of them without any change" if wrong else ""
        return f"If {threat}, {failing:,} of {total} can be made to fail{unchanged}."

    @property
    def certainty(self) -> str:
        """A few sentences that say how much of the figure a longer search could still take."""
        if not self.robust.any():
            return "The model itself confirmed every failure, and no attack can go below zero."
        if self.task.is_graded:
            return (
                "The model itself confirmed one example for each image, and the figures are those "
                "of these examples. No bound is known on what a longer search would add."
            )
        if not self.unproved_count:
            return "The figure is exact: it is proved that no unbroken sample has an example."
        proved = int((self.robust & self.proved).sum())
        proofs = f"It is proved that {self._counted(proved)} cannot fail. " if proved else ""
        if not self.is_reliable:
            return (
                f"{proofs}No bound is known on what another attack would break: see the findings."
            )
        if self.draws.numel() and not any(audit.sampled for audit in self.audits):
            return (
                "Each example was judged once, on draws that no search has seen. No bound is known "
                "on what a longer search would add."
            )
        most = round(self.could_fall * self.samples)
        if not any(audit.spared for audit in self.audits):
            again = (
                " On this model its random starts matter: with 95% confidence, another seed would "
                f"break at most another {self._counted(most)}."
            )
            return (
                f"{proofs}Every unbroken sample met our full effort.{again if most else ''} "
                "Another attack may break more."
            )
        if not (sampled := sum(audit.sampled for audit in self.audits)):
            if self.draws.numel():
                return "No audit bounds a randomised model's figure. Thorough effort may lower it."
            if not self.task.margin_decides:
                return (
                    "Your own verdict says nothing of how close a call was, so no bound is known."
                )
            is_quick = self.record.identity.get("effort") == "quick"
            return (
                f"{proofs}No audit covers this figure, so no bound is known on what a longer "
                "search would break. For one, evaluate "
                f"{'at standard effort' if is_quick else 'in a new folder'}."
            )
        return (
            f"{proofs}With 95% confidence, thorough effort would break at most another "
            f"{self._counted(most)}, or {100 * self.could_fall:.1f} points, by an audit of "
            f"{sampled:,} drawn at random. That bounds our own search, and not every attack."
        )

    @property
    def remarks(self) -> list[str]:
        """Sentences on the scales, the samples left out and the release, if there is any need."""
        remarks = []
        if words := self.record.threat.scale_words:
            remarks.append(f"The scales: {words}.")
        for name, words in self.record.about.items():
            if name.startswith(TABLE_FACTS):
                remarks.append(f"The {name}: {words:.300}{'...' * (len(words) > 300) or '.'}")
        if left_out := len(self) - self.samples:
            remarks.append(f"Left out: {self._counted(left_out)} {self.task.left_out}.")
        if (release := self.record.versions.get("fw-plugins", __version__)) != __version__:
            remarks.append(
                f"Release {release} of fw-plugins made this run. Repeat its command to have "
                f"{__version__} search the unbroken samples again."
            )
        return remarks

    def _counted(self, count: int) -> str:
        return count_words(count, self.source.shape)

    def eps_text(self, eps: float) -> str:
        """Return a radius as it was typed, or else as people write it."""
        return self.record.threat.eps_text(eps)

    def threat_at(self, eps: float) -> str:
        """Return what the attacker may do at radius ``eps``, in plain words."""
        return self.record.threat.words(eps, self.source.shape)

    def threat_label(self, eps: float | None) -> str:
        """Return the threat at radius ``eps`` in a few words, or with None that of the curve."""
        return self.record.threat.label(eps)

    def table(self) -> dict[str, list[Any]]:
        """Return a row per sample, as columns of plain values for ``pandas.DataFrame``."""
        rows = range(len(self))
        verdicts: SampleColumns = {
            "status": self.status,
            "broken_by": list(self.broken_by),
            "broken_at": list(map(dict(enumerate(self.radii)).get, self.unbroken_radii.tolist())),
        }
        measures = {"margin": self.margin.tolist(), "distance": self.distance.tolist()}
        return {
            "index": list(rows),
            "name": list(self.source.names or map(str, rows)),
            **self.task.sample_columns(self.answers, self.class_name, verdicts, measures),
            "proved": self.proved.tolist(),
        }

    # Keeping it

    def save(self, folder: str | Path, *, about: Mapping[str, str] | None = None) -> None:
        """Write the result, its examples and its reports to a new folder.

        Args:
            folder: A new or empty folder.
            about: Words for the report, such as the name of the ``"model"`` and the ``"data"``.

        Raises:
            InputError: If the folder holds other files, or the result has no examples.
        """
        from fw_plugins.reports import write_report
        from fw_plugins.runs import RunFolder

        self.require_examples()
        record = replace(self.record, about={**self.record.about, **(about or {})})
        RunFolder(folder).save_evaluation(replace(self, record=record))
        write_report(folder)

    def changed_rows(self) -> Any:
        """Return the changed rows that fooled the model, in the table's own names and types.

        Returns:
            A pandas table with the model's columns, and a row for each broken sample. Its index
            is the row's position in your table, counting from 0.

        Raises:
            InputError: If the data was no table, or the result has no examples.
        """
        from fw_plugins.reports import changed_rows

        self.require_examples()
        return changed_rows(self)

    def require_examples(self) -> None:
        """Raise an ``InputError`` unless the result holds its examples and its settings."""
        if not self.record.identity:
            raise InputError(
                "A host's attack class keeps no record of its run. For that, call evaluate."
            )
        if not self.adversarial.numel():
            raise InputError(
                "This result holds no examples. run_evaluation leaves them on disk: use its "
                "folder, or load_evaluation(folder)."
            )

    def _repr_html_(self) -> str:
        from fw_plugins.reports import notebook_html

        return notebook_html(self)

    # From one result to another

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that have one row per sample, by name."""
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @staticmethod
    def join(parts: Sequence["Evaluation"]) -> "Evaluation":
        """Return the result of consecutive chunks, taken together."""
        first = parts[0]
        columns: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in first.tensors()
        }
        executions = [part.execution for part in parts if part.execution is not None]
        # AutoAttack meets the first samples, so its comparison ends with the first gap.
        compared = []
        for part in parts:
            if part.autoattack is None:
                break
            compared.append(part.autoattack)
            if len(part.autoattack) < len(part):
                break
        return replace(
            first,
            **columns,
            broken_by=tuple(stage for part in parts for stage in part.broken_by),
            stages=add_costs([part.stages for part in parts]),
            finding_counts=sum((part.finding_counts for part in parts), Counter()),
            audits=tuple(audit for part in parts for audit in part.audits),
            baseline_counts={
                key: sum(part.baseline_counts[key] for part in parts)
                for key in first.baseline_counts
                if all(key in part.baseline_counts for part in parts)
            },
            source=Source.join([part.source for part in parts]),
            execution=reduce(add, executions) if executions else None,
            autoattack=AutoAttackComparison.join(compared),
        )

    def with_inputs(self, clean: Tensor, names: Sequence[str]) -> "Evaluation":
        """Return a chunk's result with what reports need of its clean inputs and their names."""
        examples, moves, places = self.adversarial, None, None
        if clean.ndim == 2:
            moves = (examples.cpu() - clean.cpu()).sign().to(torch.int8)
        if is_image(clean.shape[1:]):
            is_changed = (examples.to(clean.device) != clean).any(1).cpu()
            places = is_changed[self.broken.cpu()].sum(0)
        rows = indices(self.has_example)[:SHOWN].tolist()
        source = Source(
            names=tuple(names),
            digests=digests_of(clean, self.labels),
            shape=tuple(clean.shape[1:]),
            shown=tuple(Shown(row, clean[row].clone(), examples[row].clone()) for row in rows),
            moves=moves,
            places=places,
        )
        return replace(self, source=source)

    def at_radii(self, radii: tuple[float, ...]) -> "Evaluation":
        """Return the result at some of its radii. It must have been loaded without examples."""
        if radii == self.radii:
            return self
        places = torch.tensor([self.radii.index(eps) for eps in radii], device="cpu")
        unbroken_radii = (
            (self.unbroken_radii[:, None] > places).sum(1).where(self.unbroken_radii >= 0, -1)
        )
        # These broke only beyond the radii, so no closest call is known, and no audit covers them.
        beyond = (unbroken_radii == len(radii)) & self.broken
        count = int(beyond.sum())
        broken_by = tuple(
            None if is_beyond else stage
            for stage, is_beyond in zip(self.broken_by, beyond.tolist(), strict=True)
        )
        broken, keeps_largest = Counter(broken_by), radii[-1] == self.radii[-1]
        shown = tuple(sample for sample in self.source.shown if not beyond[sample.row])
        return replace(
            self,
            radii=radii,
            unbroken_radii=unbroken_radii,
            broken_by=broken_by,
            adversarial_prediction=self.adversarial_prediction.index_put(
                (beyond,), self.prediction[beyond]
            ),
            # It was found within the largest radius.
            worst_prediction=self.worst_prediction[:, : None if keeps_largest else 0],
            draws=self.draws[:, : None if keeps_largest else 0],
            margin=self.margin.masked_fill(beyond, torch.nan),
            distance=self.distance.masked_fill(beyond, torch.nan),
            stages={name: replace(cost, broken=broken[name]) for name, cost in self.stages.items()},
            audits=(*self.audits, Audit(count, 0, 0, count)),
            baseline_counts={
                key: count for key, count in self.baseline_counts.items() if key[1] in radii
            },
            source=replace(self.source, shown=shown),
            autoattack=self.autoattack if keeps_largest else None,
        )
