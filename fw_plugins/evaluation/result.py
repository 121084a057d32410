"""What an evaluation returns."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fw_plugins
from fw_plugins.core.rows import concatenate, indices
from fw_plugins.evaluation.findings import Doubt, describe, near_chance
from fw_plugins.evaluation.source import SHOWN, Source, digests_of
from fw_plugins.evaluation.wording import notebook_html
from fw_plugins.problem.threat import in_255ths

Z_95 = 1.959964
BASELINES = ("FGSM", "PGD-20")


@dataclass(frozen=True)
class Cost:
    """One stage's account. A pass is one sample through the model, forward or backward."""

    passes: int = 0
    seconds: float = 0.0
    broken: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.passes + other.passes, self.seconds + other.seconds, self.broken + other.broken
        )


@dataclass(frozen=True)
class Audit:
    """Counts for one chunk and norm, at the largest radius."""

    survivors: int
    sampled: int
    """Drawn from the survivors at random, for the full effort."""
    broken: int
    spared: int
    """Those that stand without having met the full effort."""


@dataclass(frozen=True)
class AutoAttackComparison:
    """The real AutoAttack beside the ensemble, on the first samples and at the largest radius.

    Attributes:
        ours: For each compared sample, whether the ensemble alone left it unbroken.
        theirs: For each compared sample, whether AutoAttack alone left it unbroken.
        our_cost: The ensemble's cost, in proportion to the number of compared samples.
        their_cost: AutoAttack's cost.
    """

    ours: Tensor
    theirs: Tensor
    our_cost: Cost
    their_cost: Cost


def could_fall(audits: Sequence[Audit]) -> int:
    """A 95% upper bound on how many of the spared samples the full effort would break.

    Each such sample had at least the smallest chunk's chance of being drawn, so the number that
    were missed for those that were found is at most negative binomial.
    """
    from scipy.stats import nbinom  # slow to import

    spared = [audit for audit in audits if audit.spared]
    chance = min((audit.sampled / audit.survivors for audit in spared if audit.sampled), default=0)
    unsampled = sum(audit.spared for audit in spared if not audit.sampled)
    missed = nbinom.ppf(0.95, 1 + sum(audit.broken for audit in audits), chance) if chance else 0
    return min(int(missed) + unsampled, sum(audit.spared for audit in spared))


def add_costs(accounts: Sequence[dict[str, Cost]]) -> dict[str, Cost]:
    total: dict[str, Cost] = {}
    for account in accounts:
        for stage, cost in account.items():
            total[stage] = total.get(stage, Cost()) + cost
    return total


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """95% confidence in a share, from the sampling of the data alone."""
    if count == 0:
        return 0.0, 1.0
    middle = (successes + Z_95**2 / 2) / (count + Z_95**2)
    spread = math.sqrt(successes * (count - successes) / count + Z_95**2 / 4)
    half = Z_95 * spread / (count + Z_95**2)
    return max(middle - half, 0.0), min(middle + half, 1.0)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Tensors have one row per sample. Given several radii, the figures are for the largest."""

    norm: str
    radii: tuple[float, ...]
    classes: int
    labels: Tensor
    prediction: Tensor
    """The model's class for the clean input."""
    withstood: Tensor
    """How many of the radii the sample withstood, or -1 if it was misclassified to begin with."""
    broken_by: tuple[str | None, ...]
    """The stage that found the example: "clean" if none was needed, None for a robust sample."""
    adversarial: Tensor
    """The verified example, from the smallest radius that had one, or else the closest call."""
    adversarial_prediction: Tensor
    margin: Tensor
    """The best wrong class's lead there, in logits: negative where the model holds."""
    distance: Tensor
    stages: dict[str, Cost]
    doubts: Counter[Doubt]
    audits: tuple[Audit, ...]
    held_against: dict[tuple[str, float], int] = field(default_factory=dict)
    """How many samples withstood each baseline at each radius."""
    source: Source = field(default_factory=Source)
    variant: str = ""
    """The words before ``norm`` in ``threat``."""
    proved: Tensor = None  # type: ignore[assignment]
    """No example exists within the largest radius."""
    counted: Tensor = None  # type: ignore[assignment]
    """False for a sample whose label is its target, which no figure includes."""
    execution: Any = None
    autoattack: AutoAttackComparison | None = None

    def __post_init__(self) -> None:
        for name, flag in {"proved": False, "counted": True}.items():
            if getattr(self, name) is None:
                flags = torch.full_like(self.withstood, flag, dtype=torch.bool)
                object.__setattr__(self, name, flags)

    @staticmethod
    def join(parts: Sequence["Evaluation"]) -> "Evaluation":
        return replace(
            concatenate(parts),
            broken_by=tuple(stage for part in parts for stage in part.broken_by),
            stages=add_costs([part.stages for part in parts]),
            doubts=sum((part.doubts for part in parts), Counter()),
            audits=tuple(audit for part in parts for audit in part.audits),
            held_against={
                key: sum(part.held_against[key] for part in parts)
                for key in parts[0].held_against
                if all(key in part.held_against for part in parts)
            },
            source=Source.join([part.source for part in parts]),
        )

    def with_inputs(
        self, clean: Tensor, names: Sequence[str], record: Mapping[str, Any]
    ) -> "Evaluation":
        rows = indices(self.correct & ~self.robust)[:SHOWN].tolist()
        shown = tuple((row, clean[row].clone(), self.adversarial[row].clone()) for row in rows)
        digests, shape = digests_of(clean, self.labels), tuple(clean.shape[1:])
        return replace(self, source=Source(tuple(names), digests, shape, shown, record))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def threat(self) -> str:
        """All but the radius. Figures can be compared only where it is the same."""
        return self.variant + self.norm

    @property
    def correct(self) -> Tensor:
        return self.withstood >= 0

    @property
    def robust(self) -> Tensor:
        return self.withstood == len(self.radii)

    @property
    def broken(self) -> Tensor:
        return self.correct & ~self.robust

    @property
    def status(self) -> list[str]:
        """ "misclassified", "broken" or "robust"."""
        names = ("misclassified", "broken", "robust")
        return [names[index] for index in (self.correct.long() + self.robust).tolist()]

    @property
    def clean_accuracy(self) -> float:
        return _share(self.correct)

    @property
    def robust_accuracy(self) -> float:
        return _share(self.robust)

    @property
    def clean_interval(self) -> tuple[float, float]:
        return wilson_interval(int(self.correct.sum()), len(self))

    @property
    def robust_interval(self) -> tuple[float, float]:
        return wilson_interval(int(self.robust.sum()), len(self))

    @property
    def could_fall(self) -> float:
        """A 95% upper bound on the share of all samples that the full effort would still break."""
        return (
            min(could_fall(self.audits), int(self.robust.sum())) / len(self)
            if len(self)
            else torch.nan
        )

    @property
    def curve(self) -> dict[float, float]:
        """Robust accuracy at each radius."""
        return {eps: _share(self.withstood > index) for index, eps in enumerate(self.radii)}

    @property
    def baselines(self) -> dict[str, dict[float, float]]:
        """Accuracy under FGSM and PGD-20 at each radius, if they were run."""
        return {
            name: {eps: self.held_against[name, eps] / len(self) for eps in self.radii}
            for name in BASELINES
            if all((name, eps) in self.held_against for eps in self.radii)
        }

    def shares(self) -> list[tuple[float, tuple[float, float]]]:
        """Accuracy and its interval: clean, and then at each radius."""
        flags = [self.withstood >= least for least in range(len(self.radii) + 1)]
        return [(_share(held), wilson_interval(int(held.sum()), len(self))) for held in flags]

    @property
    def passes(self) -> int:
        return sum(cost.passes for cost in self.stages.values())

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.stages.values())

    @property
    def findings(self) -> list[str]:
        """Reasons for doubt. Empty on a smooth, sound model."""
        return near_chance(self.labels, self.prediction, self.classes) + describe(self.doubts)

    def class_name(self, label: int) -> str:
        return str(self.source.record.get("class_names", {}).get(str(label), label))

    def eps_text(self, eps: float) -> str:
        """As it was typed."""
        return str(self.source.record.get("eps_texts", {}).get(repr(eps)) or radius_text(eps))

    def table(self) -> dict[str, list[Any]]:
        """A row per sample, as columns of plain values: ``pandas.DataFrame(result.table())``."""
        labels, classes = self.labels.tolist(), self.adversarial_prediction.tolist()
        radii = dict(enumerate(self.radii))
        return {
            "index": list(range(len(self))),
            "name": list(self.source.names or map(str, range(len(self)))),
            "label": labels,
            "class": list(map(self.class_name, labels)),
            "prediction": self.prediction.tolist(),
            "status": self.status,
            "broken_by": list(self.broken_by),
            "broken_at": list(map(radii.get, self.withstood.tolist())),
            "adversarial_prediction": classes,
            "margin": self.margin.tolist(),
            "distance": self.distance.tolist(),
            "adversarial_class": list(map(self.class_name, classes)),
        }

    def save(self, folder: str | Path, *, about: Mapping[str, str] | None = None) -> None:
        """Short for ``fw_plugins.save_evaluation``."""
        fw_plugins.save_evaluation(self, folder, about=about)

    def _repr_html_(self) -> str:
        return notebook_html(self)

    def __repr__(self) -> str:
        lines = [f"{len(self):,} samples, {self.threat}", f"{'':<22}accuracy   95% interval"]
        names = ["clean", *(f"robust at {self.eps_text(eps)}" for eps in self.radii)]
        for name, (share, (low, high)) in zip(names, self.shares(), strict=True):
            lines.append(f"{name:<22}{share:8.2%}   {low:.1%} to {high:.1%}")
        for name, curve in self.baselines.items():
            lines += [f"{f'{name} at {self.eps_text(e)}':<22}{curve[e]:8.2%}" for e in curve]
        if any(audit.sampled for audit in self.audits) and (points := 100 * self.could_fall):
            lines.append(f"effort thorough would take off at most {points:.1f} points (95% sure)")
        lines += ["", f"{'stage':<22}{'broke':>8}{'passes':>13}{'seconds':>10}"]
        for name, cost in self.stages.items():
            lines.append(f"{name:<22}{cost.broken:8,}{cost.passes:13,}{cost.seconds:10.1f}")
        return "\n".join(lines + [f"\nFinding: {finding}" for finding in self.findings])


def radius_text(eps: float) -> str:
    levels = in_255ths(eps) or (in_255ths(4 * eps) or 0) / 4  # such as 0.5/255
    return f"{levels:g}/255" if levels else f"{eps:g}"


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags) if len(flags) else torch.nan
