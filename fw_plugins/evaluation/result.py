"""The result of an evaluation as users meet it, and how results are joined and narrowed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import add
from typing import Any, TypeVar

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.evaluation import summary
from fw_plugins.evaluation.comparison import AutoAttackComparison
from fw_plugins.evaluation.confidence import Audit
from fw_plugins.evaluation.costs import add_costs
from fw_plugins.evaluation.sample_table import sample_table
from fw_plugins.evaluation.source import SHOWN, Shown, Source, digests_of, moves_of, places_of
from fw_plugins.evaluation.verdicts import Verdicts
from fw_plugins.evaluation.wording import threat_label, threat_words, typed_radius

Result = TypeVar("Result", bound="Evaluation")


@dataclass(frozen=True, kw_only=True, repr=False)
class Evaluation(Verdicts):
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
        broken_by: The stage that found the example: "clean" if none was needed, and None for a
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
        source: The samples' names, and the settings of the run.
        variant: What tells this threat from a plain ball. Figures can be compared only where it and
            the norm are the same.
        proved: Whether it is proved that the sample has no example within the largest radius.
        counted: Whether the figures include the sample. They leave out those whose label is the
            attacker's target, which have nothing to fear.
        execution: The device, and how many steps were replayed from a graph or why none was.
            It is None for a run of release 0.1 or 0.2.
        autoattack: The comparison with the real AutoAttack, if it was asked for.
        task: What the model's output means.
        worst_prediction: For several labels, each label's answer under an attack of its own. For
            a regression, the outputs at the sample's worst error. Otherwise it has no columns.
    """

    # In words

    def __repr__(self) -> str:
        return summary.summary_of(self)

    @property
    def threat(self) -> str:
        """What the attacker may do at the largest radius, in plain words."""
        return summary.threat_of(self)

    @property
    def headline(self) -> str:
        """One sentence that says how robust the model is."""
        return summary.headline_of(self)

    @property
    def certainty(self) -> str:
        """A few sentences that say how much of the figure a longer search could still take."""
        return summary.certainty_of(self)

    @property
    def remarks(self) -> list[str]:
        """Sentences on the scales, the samples left out and the release, if there is any need."""
        return summary.remarks_on(self)

    def eps_text(self, eps: float) -> str:
        """Return a radius as it was typed, or else as people write it."""
        return typed_radius(self.source, eps)

    def threat_at(self, eps: float) -> str:
        """Return what the attacker may do at radius ``eps``, in plain words."""
        return threat_words(self.source, self.norm, eps)

    def threat_label(self, eps: float | None) -> str:
        """Return the threat at radius ``eps`` in a few words, or with None that of the curve."""
        return threat_label(self.source, self.norm, eps)

    def table(self) -> dict[str, list[Any]]:
        """Return a row per sample, as columns of plain values for ``pandas.DataFrame``."""
        return sample_table(self)

    # From one result to another

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that have one row per sample, by name."""
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @staticmethod
    def join(parts: Sequence[Result]) -> Result:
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

    def with_inputs(self: Result, clean: Tensor, names: Sequence[str]) -> Result:
        """Return a chunk's result with what reports need of its clean inputs and their names."""
        rows = indices(self.correct if self.task.is_graded else self.broken)[:SHOWN].tolist()
        source = replace(
            self.source,
            names=tuple(names),
            digests=digests_of(clean, self.labels),
            shape=tuple(clean.shape[1:]),
            moves=moves_of(clean, self.adversarial),
            places=places_of(clean, self.adversarial, self.broken),
            shown=tuple(
                Shown(row, clean[row].clone(), self.adversarial[row].clone()) for row in rows
            ),
        )
        return replace(self, source=source)

    def at_radii(self: Result, radii: tuple[float, ...]) -> Result:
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
