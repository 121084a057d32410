"""The three tables of a comparison: the accuracies, the paired differences, and the runs."""

from collections.abc import Sequence
from typing import Any

from fw_plugins.evaluation.result import BASELINES, Evaluation, wilson_interval
from fw_plugins.reports.comparison import Comparison, Run
from fw_plugins.reports.formats import MISSING, Number, Share, Table

ATTACKS = (*BASELINES, "AutoAttack", "Robust")
DIFFERENT_DATA = (
    "These runs were measured on different data, or with different preprocessing. "
    "Compare only those with the same data number."
)
PAIRED = (
    "A minus B, in points, on the samples that both runs have. Low and High bound the 95% "
    "interval, and p is McNemar's exact test, not corrected for the number of rows."
)


def accuracy_table(comparison: Comparison, *, with_folders: bool = False) -> Table:
    """Return the table for a paper, with a row for each model and a column for each threat.

    Args:
        comparison: The runs.
        with_folders: Whether each row also names its folders and its number of samples, as a table
            without notes must.
    """
    rows, marks = comparison.rows, comparison.data_marks
    words: dict[str, Sequence[Any]] = {}
    if with_folders:
        words["Run"] = [", ".join(run.folder for run in row.runs) for row in rows]
    words["Model"] = [row.label for row in rows]
    if marks:
        words["Data"] = [marks[row.runs[0]] for row in rows]
    columns: dict[tuple[str, str], Sequence[Any]] = {(title, ""): words[title] for title in words}
    counts = {row.whole.samples for row in rows}
    if with_folders or len(counts) > 1:
        columns["Samples", ""] = [_count(row.whole.samples) for row in rows]
    columns["Clean", ""] = [Share(r.whole.clean_accuracy, r.whole.clean_interval) for r in rows]
    titles, groups = (list(part) for part in zip(*columns, strict=True))
    cells = list(columns.values())
    for column, threat in comparison.columns.items():
        figures = [_figures(*row.cells[column]) if column in row.cells else {} for row in rows]
        for attack in ATTACKS:
            if any(attack in found for found in figures):
                titles.append(attack)
                groups.append(threat)
                cells.append([found.get(attack, Share(None)) for found in figures])
    size = f" on {min(counts):,} samples" if len(counts) == 1 else ""
    notes = [f"Accuracy in %{size}, with 95% Wilson intervals.", *_accuracy_notes(comparison)]
    return Table(titles, list(zip(*cells, strict=True)), len(words), notes, groups)


def _figures(result: Evaluation, eps: float) -> dict[str, Share]:
    figures = {name: Share(curve[eps]) for name, curve in result.baselines.items()}
    if (compared := result.autoattack) is not None and eps == result.radii[-1]:
        unbroken = int(compared.robust.sum())
        # On fewer samples than its neighbours, it needs an interval of its own.
        is_part = len(compared) < len(result)
        interval = wilson_interval(unbroken, len(compared)) if is_part else None
        figures["AutoAttack"] = Share(unbroken / len(compared), interval)
    return figures | {"Robust": Share(result.curve[eps], result.intervals[eps])}


def _accuracy_notes(comparison: Comparison) -> list[str]:
    notes = [DIFFERENT_DATA] if comparison.data_marks else []
    partly: dict[int, list[str]] = {}
    for row in comparison.rows:
        notes += [f"{row.label}: {note}" for run in row.runs for note in _notes_on(run)]
        for column, threat in comparison.columns.items():
            result, eps = row.cells.get(column, (row.whole, None))
            compared = result.autoattack
            if compared is not None and eps == result.radii[-1] and len(compared) < len(result):
                ours = 100 * int(compared.ours.sum()) / len(compared)
                partly.setdefault(len(compared), []).append(f"{ours:.1f} ({row.label}, {threat})")
    for count, figures in partly.items():
        notes.append(
            f"AutoAttack ran on the first {count:,} samples. On those, fw-plugins alone leaves "
            f"{'; '.join(figures)}."
        )
    return list(dict.fromkeys(notes))


def _notes_on(run: Run) -> list[str]:
    summary = run.summary
    notes = list(summary.get("remarks", ()))
    if "published" in summary["about"]:
        notes.append(summary["about"]["published"])
    if not summary.get("reliable", True):
        notes.append(f"Do not rely on its figure at {summary['threat_label']}: no bound is known.")
    elif summary["findings"]:
        notes.append("Its report has findings. Read them before quoting the figure.")
    if summary["settings"].get("effort") == "quick":
        notes.append("Quick effort may overstate robustness.")
    return notes


def differences_table(comparison: Comparison) -> Table:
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
        notes.append(f"These share no samples: {'; '.join(apart)}.")
    return Table([*titles, "Low", "High", "p"], rows, 3, notes)


def runs_table(comparison: Comparison) -> Table:
    """Return a row for each run, training runs too, at its largest radius and with its cost."""
    titles = ["Run", "Model", "Measured on", "Threat", "Clean", "Robust", "95% interval"]
    marks = comparison.data_marks
    rows = [_run_cells(run, marks.get(run)) for run in comparison.runs]
    notes = [DIFFERENT_DATA] if marks else []
    notes += [f"{run.folder}: {note}" for run in comparison.runs for note in _notes_on(run)]
    return Table([*titles, "Passes", "Seconds", "Findings"], rows, 4, notes)


def _run_cells(run: Run, mark: str | None) -> list[Any]:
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
