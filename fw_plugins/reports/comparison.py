"""Several runs, arranged as a paper shows them: a row for each model, a column for each threat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, groupby, product
from typing import NamedTuple

import torch

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.words import radius_text
from fw_plugins.reports.differences import Difference, differences
from fw_plugins.reports.summaries import Summary, radius_key


class ThreatColumn(NamedTuple):
    """One threat at one radius. Only figures of the same column can be compared."""

    threat: tuple[str, str]
    radius: float


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """One run folder.

    Attributes:
        folder: Its path, as the user gave it.
        summary: The content of its ``report.json``.
        result: Its result, or None for a training run.
        model_state: The fingerprint of its model's state, where one is known.
        label: What the user calls its model, if anything.
    """

    folder: str
    summary: Summary
    result: Evaluation | None
    model_state: str | None = None
    label: str | None = None

    def has_data_of(self, other: "ComparedRun") -> bool:
        """Return whether both runs were measured on the same inputs and labels."""
        ours, theirs = (
            {one["fingerprints"].get("data"), one.get("samples_fingerprint")} - {None}
            for one in (self.summary, other.summary)
        )
        kinds = {(r.summary["kind"], r.summary["settings"].get("held out")) for r in (self, other)}
        return self is other or (len(kinds) == 1 and bool(ours & theirs))


@dataclass(frozen=True, eq=False)
class Row:
    """One model on one set of data, with its evaluations under different threats."""

    label: str
    runs: tuple[ComparedRun, ...]

    @property
    def results(self) -> list[Evaluation]:
        """The result of each of its runs."""
        return [run.result for run in self.runs if run.result is not None]

    @property
    def whole(self) -> Evaluation:
        """The result that leaves out the fewest samples, whose clean accuracy stands for all."""
        return max(self.results, key=lambda result: result.samples)

    @cached_property
    def cells(self) -> dict[ThreatColumn, tuple[Evaluation, float]]:
        """For each column that it has, the result and the radius that give its figure."""
        return {column_of(one, eps): (one, eps) for one in self.results for eps in one.radii}


class Comparison:
    """Runs side by side.

    Args:
        runs: The evaluations and training runs.
        eps: The radii to show. None shows all.
        threat_labels: A title for each column, in place of the threat's own words.

    Attributes:
        runs: The runs.
        rows: The models.
        columns: The title of each threat, in the order of the runs and then by radius.

    Raises:
        InputError: If no run has one of the radii, or the labels are too many or too few.
    """

    def __init__(
        self,
        runs: Sequence[ComparedRun],
        eps: Sequence[float] | None = None,
        threat_labels: Sequence[str] | None = None,
    ) -> None:
        self.runs = runs
        self.rows = _labelled(_rows_of([run for run in runs if run.result is not None]))
        self.columns = _columns_of(self.rows, eps)
        if threat_labels is not None:
            if len(threat_labels) != len(self.columns):
                raise InputError(
                    f"There are {len(threat_labels)} labels for {len(self.columns)} threats. "
                    f"Give one for each of: {'; '.join(self.columns.values())}."
                )
            self.columns = dict(zip(self.columns, threat_labels, strict=True))

    @cached_property
    def curves(self) -> list[list[ThreatColumn]]:
        """The columns, in groups that differ only in their radius."""
        return [list(group) for _, group in groupby(self.columns, lambda column: column[:2])]

    @cached_property
    def data_marks(self) -> dict[ComparedRun, str]:
        """A numbered name for each run's data, or nothing if all have the same."""
        firsts = {run: next(filter(run.has_data_of, self.runs)) for run in self.runs}
        kinds = list(dict.fromkeys(firsts.values()))
        return {
            run: f"data {kinds.index(first) + 1} ({run.summary['about'].get('data', 'unnamed')})"
            for run, first in firsts.items()
            if len(kinds) > 1
        }

    @cached_property
    def differences(self) -> dict[tuple[Row, Row], dict[ThreatColumn | None, Difference]]:
        """For each pair of models, their difference when clean (None) and in each shared column."""
        found: dict[tuple[Row, Row], dict[ThreatColumn | None, Difference]] = {}
        for one, other in combinations(self.rows, 2):
            every: dict[ThreatColumn | None, Difference] = {}
            for a, b in [(one.whole, other.whole), *product(one.results, other.results)]:
                for difference in differences(a, b):
                    column = None if difference.eps is None else column_of(a, difference.eps)
                    every.setdefault(column, difference)
            found[one, other] = {key: every[key] for key in (None, *self.columns) if key in every}
        return found

    @property
    def verdict(self) -> str:
        """A sentence on the two most robust models, in the last column that all models have."""
        shared = [one for one in self.columns if all(one in row.cells for row in self.rows)]
        if len(self.rows) < 2 or not shared:
            return "Runs side by side"
        column = shared[-1]
        shares = {row: row.cells[column][0].curve[row.cells[column][1]] for row in self.rows}
        best = sorted(self.rows, key=shares.__getitem__, reverse=True)[:2]
        a, b = (row for row in self.rows if row in best)
        if (found := self.differences[a, b].get(column)) is None:
            return "Runs side by side"
        result, eps = a.cells[column]
        start, has_others = f"If {result.threat_at(eps)}", len(self.rows) > 2
        if found.p_value >= 0.05:
            top = ", the two most robust," if has_others else ""
            return (
                f"{start}, {a.label} and {b.label}{top} cannot be told apart on "
                f"{found.samples:,} samples."
            )
        ahead, behind = (a, b) if found.difference > 0 else (b, a)
        return (
            f"{start}, {ahead.label} is {100 * abs(found.difference):.1f} points more robust than "
            f"{behind.label}{', the next best' if has_others else ''}."
        )


def column_of(result: Evaluation, eps: float) -> ThreatColumn:
    """Return the column of a result's figure at one of its radii."""
    return ThreatColumn(result.record.threat.key, radius_key(eps))


def with_labels(runs: Sequence[ComparedRun], labels: Sequence[str]) -> list[ComparedRun]:
    """Return the runs with the user's labels, of which there is one for each run or each model.

    Raises:
        InputError: If their number is neither.
    """
    groups: list[tuple[ComparedRun, ...]] = [(run,) for run in runs]
    if len(labels) != len(runs) and all(run.result is not None for run in runs):
        groups = [row.runs for row in _rows_of(runs)]
    if isinstance(labels, str) or len(labels) != len(groups):
        models = f", or for each of their {len(groups)} models" if len(groups) < len(runs) else ""
        raise InputError(
            f"labels needs a name for each of the {len(runs)} runs{models}, but is {labels!r:.80}."
        )
    named = {run: label for group, label in zip(groups, labels, strict=True) for run in group}
    return [replace(run, label=named[run]) for run in runs]


def _rows_of(runs: Sequence[ComparedRun]) -> list[Row]:
    rows: list[Row] = []
    for run in runs:
        alone = Row("", (run,))
        for place, row in enumerate(rows):
            if _is_same_model(row.runs[0], run) and not row.cells.keys() & alone.cells.keys():
                rows[place] = Row("", (*row.runs, run))
                break
        else:
            rows.append(alone)
    return rows


def _is_same_model(one: ComparedRun, other: ComparedRun) -> bool:
    """Return whether two evaluations are of one model on the same data."""
    assert one.result is not None
    assert other.result is not None
    if one.label != other.label or not one.has_data_of(other):
        return False
    # A row has one clean accuracy, but top-k or another tolerance changes what is right.
    both = one.result.counted & other.result.counted
    if not torch.equal(one.result.correct[both], other.result.correct[both]):
        return False
    prints = [
        [run.summary["fingerprints"].get(key) for key in ("model weights", "model code")]
        for run in (one, other)
    ]
    states = {one.model_state, other.model_state}
    if prints[0] == prints[1] and len(states) == 1 and None not in states:
        return True
    # Without a whole fingerprint, the user's word decides, unless the predictions contradict it.
    names = {run.label or run.summary["about"].get("model") for run in (one, other)}
    is_told = len(names) == 1 and None not in names
    return is_told and torch.equal(one.result.prediction, other.result.prediction)


def _labelled(rows: Sequence[Row]) -> list[Row]:
    """Return the rows with their labels. Equal names get the weights' file or the folder too."""

    def about(row: Row, key: str) -> str | None:
        words: dict[str, str] = row.runs[0].summary["about"]
        return words.get(key)

    def folders(row: Row) -> str:
        return ", ".join(run.folder for run in row.runs)

    names = [row.runs[0].label or about(row, "model") or folders(row) for row in rows]
    labelled = []
    for row, name in zip(rows, names, strict=True):
        twins = [other for other, same in zip(rows, names, strict=True) if same == name]
        weights = {about(twin, "weights") for twin in twins} - {None}
        detail = about(row, "weights") if len(weights) == len(twins) else folders(row)
        labelled.append(replace(row, label=name if len(twins) == 1 else f"{name} ({detail})"))
    return labelled


def _columns_of(rows: Sequence[Row], eps: Sequence[float] | None) -> dict[ThreatColumn, str]:
    titles: dict[ThreatColumn, str] = {}
    for row in rows:
        for column, (result, radius) in row.cells.items():
            titles.setdefault(column, result.threat_label(radius))
    radii = sorted({column.radius for column in titles})
    for missing in (radius for radius in eps or () if radius_key(radius) not in radii):
        known = {c.radius: one.eps_text(e) for row in rows for c, (one, e) in row.cells.items()}
        raise InputError(
            f"No run was evaluated at eps {radius_text(missing)}. Choose among "
            f"{', '.join(known[radius] for radius in radii)}."
        )
    chosen = radii if eps is None else list(map(radius_key, eps))
    curves = list(dict.fromkeys(column[:2] for column in titles))
    columns = sorted(titles, key=lambda column: (curves.index(column[:2]), column.radius))
    # Two threats can have the same words, as when only their scales differ.
    seen, result_titles = Counter[str](), {}
    for column in (column for column in columns if column.radius in chosen):
        seen[title := titles[column]] += 1
        result_titles[column] = title if seen[title] == 1 else f"{title} ({seen[title]})"
    return result_titles
