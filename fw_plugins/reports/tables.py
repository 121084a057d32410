"""The three tables of a comparison: the accuracies, the paired differences, and the runs."""

from collections.abc import Sequence
from typing import Any

from fw_plugins.evaluation.result.evaluation import BASELINES, Evaluation
from fw_plugins.reports.comparison import ComparedRun, Comparison
from fw_plugins.reports.formats import MISSING, Number, ReportTable, Share

ATTACKS = (*BASELINES, "AutoAttack", "Robust")
IN_PLACE_OF_NOTES = ("AutoAttack samples", "Ours on those")
DIFFERENT_DATA = (
    "These runs were measured on different data, or with different preprocessing. "
    "Compare only those with the same data number."
)
PAIRED = (
    "A minus B, in points, on the samples that both runs have. Low and High bound the 95% "
    "interval, and p is McNemar's exact test, not corrected for the number of rows."
)


def accuracy_table(comparison: Comparison, *, without_notes: bool = False) -> ReportTable:
    """Return the table for a paper, with a row for each model and a column for each threat.

    Args:
        comparison: The runs.
        without_notes: Whether the table gets columns for what its notes say, and for the folders.
    """
    rows, marks = comparison.rows, comparison.data_marks
    words: dict[str, Sequence[Any]] = {}
    if without_notes:
        words["Run"] = [", ".join(run.folder for run in row.runs) for row in rows]
    words["Model"] = [row.label for row in rows]
    if marks:
        words["Data"] = [marks[row.runs[0]] for row in rows]
    columns: dict[tuple[str, str], Sequence[Any]] = {(title, ""): words[title] for title in words}
    counts = {row.whole.samples for row in rows}
    if without_notes or len(counts) > 1:
        columns["Samples", ""] = [_count(row.whole.samples) for row in rows]
    columns["Clean", ""] = [Share(r.whole.clean_accuracy, r.whole.clean_interval) for r in rows]
    titles, groups = (list(part) for part in zip(*columns, strict=True))
    cells = list(columns.values())
    for column, threat in comparison.columns.items():
        figures = [
            _figures(*row.cells[column], without_notes) if column in row.cells else {}
            for row in rows
        ]
        for attack in (*ATTACKS, *IN_PLACE_OF_NOTES) if without_notes else ATTACKS:
            if any(attack in found for found in figures):
                titles.append(attack)
                groups.append(threat)
                cells.append([found.get(attack, Share(None)) for found in figures])
    if len(rows) > 1 and len(counts) == 1 and not marks:  # only like is compared with like
        cells = [
            _with_best(own) if title in ("Clean", "Robust") else own
            for title, own in zip(titles, cells, strict=True)
        ]
    size = f" on {min(counts):,} samples" if len(counts) == 1 else ""
    notes = [f"Accuracy in %{size}, with 95% intervals.", *_accuracy_notes(comparison)]
    return ReportTable(titles, list(zip(*cells, strict=True)), len(words), notes, groups)


def _figures(result: Evaluation, eps: float, without_notes: bool) -> dict[str, Share | Number]:
    figures: dict[str, Share | Number] = {"Robust": Share(result.curve[eps], result.intervals[eps])}
    figures |= {name: Share(curve[eps]) for name, curve in result.baselines.items()}
    if (compared := result.autoattack) is not None and eps == result.radii[-1]:
        count = len(compared)
        theirs, ours = int(compared.robust.sum()) / count, int(compared.ours.sum()) / count
        # A figure on fewer samples than its neighbours has meaning only beside ours on the same.
        if without_notes or count == len(result):
            figures["AutoAttack"] = Share(theirs)
        figures |= dict(zip(IN_PLACE_OF_NOTES, (_count(count), Share(ours)), strict=True))
    return figures


def _with_best(cells: Sequence[Share]) -> Sequence[Share]:
    values = [cell.value for cell in cells if cell.value is not None]
    return [cell._replace(is_best=len(values) > 1 and cell.value == max(values)) for cell in cells]


def _accuracy_notes(comparison: Comparison) -> list[str]:
    """Return each note once, with the models that it is about unless it is about all."""
    labels: dict[str, list[str]] = {}
    for row in comparison.rows:
        notes = [note for run in row.runs for note in _notes_on(run)]
        for result in row.results:
            if (compared := result.autoattack) is not None and len(compared) < len(result):
                notes.append(
                    f"On the first {len(compared):,} samples at "
                    f"{result.threat_label(result.radii[-1])}, AutoAttack leaves "
                    f"{int(compared.robust.sum())} and fw-plugins {int(compared.ours.sum())}."
                )
        for note in dict.fromkeys(notes):
            labels.setdefault(note, []).append(row.label)
    notes = [DIFFERENT_DATA] if comparison.data_marks else []
    for note, named in labels.items():
        is_general = len(named) == len(comparison.rows) > 1
        notes.append(note if is_general else f"{', '.join(named)}: {note}")
    return notes


def _notes_on(run: ComparedRun) -> list[str]:
    summary = run.summary
    notes = list(summary.get("remarks", ()))
    if "published" in summary["about"]:
        notes.append(summary["about"]["published"])
    if not summary.get("reliable", True):
        notes.append(f"Do not rely on the figure at {summary['threat_label']}: no bound is known.")
    elif summary["findings"]:
        notes.append("The report has findings. Read them before quoting the figure.")
    if summary["settings"].get("effort") == "quick":
        notes.append("Quick effort may overstate robustness.")
    return notes


def differences_table(comparison: Comparison) -> ReportTable:
    """Return the difference between each pair of models, when clean and under each threat."""
    titles = ["A", "B", "At", "Shared samples", "Only A holds", "Only B holds", "Difference"]
    rows, apart = [], []
    for (a, b), differences in comparison.differences.items():
        if not differences:
            apart.append(f"{a.label} and {b.label}")
        for column, found in differences.items():
            rows.append(
                [
                    *(a.label, b.label, "clean" if column is None else comparison.columns[column]),
                    *map(_count, (found.samples, found.only_first, found.only_second)),
                    *(Number(x, f"{100 * x:+.2f}") for x in (found.difference, *found.interval)),
                    Number(found.p_value, f"{found.p_value:.2g}"),
                ]
            )
    notes = [PAIRED] if rows else []
    if apart:
        notes.append(f"These share no samples, or count pixels: {'; '.join(apart)}.")
    return ReportTable([*titles, "Low", "High", "p"], rows, 3, notes)


def runs_table(comparison: Comparison) -> ReportTable:
    """Return a row for each run, training runs too, at its largest radius and with its cost."""
    titles = ["Run", "Model", "Measured on", "Threat", "Clean", "Robust", "95% interval"]
    marks = comparison.data_marks
    rows = [_run_cells(run, marks.get(run)) for run in comparison.runs]
    notes = [DIFFERENT_DATA] if marks else []
    notes += [f"{run.folder}: {note}" for run in comparison.runs for note in _notes_on(run)]
    return ReportTable([*titles, "Passes", "Seconds", "Findings"], rows, 4, notes)


def _run_cells(run: ComparedRun, mark: str | None) -> list[Any]:
    summary, measured, interval = run.summary, "training, held-out data", MISSING
    if run.result is not None:
        measured = f"{summary['samples']:,} samples, {summary['settings']['effort']}"
        interval = "{:.1%} to {:.1%}".format(*summary["robust_interval"])
    return [
        run.folder,
        run.label or str(summary["about"].get("model", "")),
        f"{mark}: {measured}" if mark else measured,
        summary["threat_label"],
        Share(summary["clean_accuracy"]),
        Share(summary["robust_accuracy"]),
        interval,
        _count(summary["passes"]),
        Number(summary["seconds"], f"{summary['seconds']:,.1f}"),
        len(summary["findings"]),
    ]


def _count(count: int) -> Number:
    return Number(count, f"{count:,}")
