"""The tables that compare runs."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result import BASELINES, Evaluation, radius_text
from fw_plugins.reports.differences import Difference, differences
from fw_plugins.reports.formats import Number, Table, share_cell
from fw_plugins.reports.summaries import Summary, radius_key

Runs = Mapping[str, Summary]
Pairs = dict[tuple[str, str], list[Difference]]

DIFFERENT_DATA = (
    "These runs were measured on different data, or with different preprocessing. "
    "Compare only those with the same data number."
)
PAIRED = (
    "A minus B, in points, on the samples that both runs have. Low and High bound the 95% "
    "interval, and p is McNemar's exact test, not corrected for the number of rows."
)


def _is_same_data(one: Summary, other: Summary) -> bool:
    ours, theirs = (
        {run["fingerprints"].get("data"), run.get("samples_fingerprint")} - {None}
        for run in (one, other)
    )
    kinds = [(run["kind"], run["settings"].get("held out")) for run in (one, other)]
    return one is other or (kinds[0] == kinds[1] and bool(ours & theirs))


def _data_marks(runs: Runs) -> dict[str, str]:
    """A number for each set of inputs and labels, if the runs have several."""
    firsts = {n: next(m for m in runs if _is_same_data(runs[m], run)) for n, run in runs.items()}
    kinds = list(dict.fromkeys(firsts.values()))
    return {
        name: f"data {kinds.index(first) + 1} ({runs[name]['about'].get('data', 'unnamed')})"
        for name, first in firsts.items()
        if len(kinds) > 1
    }


def _notes(runs: Runs) -> list[str]:
    notes = [DIFFERENT_DATA] if _data_marks(runs) else []
    for name, run in runs.items():
        if "published" in run["about"]:
            notes.append(f"{name}: {run['about']['published']}")
        if run["findings"]:
            notes.append(f"{name}: its report has findings. Read them before quoting the figure.")
    return notes


def require_radii(runs: Runs, eps: Sequence[float]) -> None:
    known = {radius_key(p["eps"]): p["eps"] for run in runs.values() for p in run.get("curve", ())}
    for radius in (radius for radius in eps if radius_key(radius) not in known):
        raise InputError(
            f"No run was evaluated at eps {radius_text(radius)}. Choose among "
            f"{', '.join(map(radius_text, sorted(known.values())))}."
        )


def _is_chosen(radius: float, eps: Sequence[float] | None) -> bool:
    return eps is None or radius_key(radius) in map(radius_key, eps)


def accuracy_table(runs: Runs, eps: Sequence[float] | None) -> Table:
    """As papers print it. A column holds one attack, under one threat, at one radius."""
    texts: dict[tuple[str, float], str] = {}
    figures: dict[tuple[str, float], dict[str, dict[str, float]]] = {}
    for name, run in runs.items():
        for index, point in enumerate(run["curve"]):
            if _is_chosen(point["eps"], eps):
                key = (run["threat"], radius_key(point["eps"]))
                texts.setdefault(key, run["eps_texts"][index])
                found = {attack: curve[index] for attack, curve in run["baselines"].items()}
                for attack, share in (found | {"Robust": point["robust_accuracy"]}).items():
                    figures.setdefault(key, {}).setdefault(attack, {})[name] = share
    columns = {
        f"{attack} {key[0]} {texts[key]}": figures[key][attack]
        for key in sorted(figures)
        for attack in (*BASELINES, "Robust")
        if attack in figures[key]
    }
    words = {
        "Run": {name: name for name in runs},
        "Model": {n: str(r["about"]["model"]) for n, r in runs.items() if "model" in r["about"]},
        "Data": _data_marks(runs),
    }
    words = {title: cells for title, cells in words.items() if cells}
    rows = [
        [
            *(cells.get(name, "") for cells in words.values()),
            _count(run["samples"]),
            share_cell(run["clean_accuracy"]),
            *(share_cell(shares.get(name)) for shares in columns.values()),
        ]
        for name, run in runs.items()
    ]
    quick = [name for name, run in runs.items() if run["settings"]["effort"] == "quick"]
    notes = [f"Quick effort may overstate robustness: {', '.join(quick)}."] * bool(quick)
    return Table([*words, "Samples", "Clean", *columns], rows, len(words), _notes(runs) + notes)


def pairs_of(results: Mapping[str, Evaluation], eps: Sequence[float] | None) -> Pairs:
    return {
        (a, b): [
            d
            for d in differences(results[a], results[b])
            if d.eps is None or _is_chosen(d.eps, eps)
        ]
        for a, b in combinations(results, 2)
    }


def measured_at(run: Summary, eps: float | None) -> str:
    if eps is None:
        return "clean"
    return f"{run['threat']} {run['eps_texts'][[p['eps'] for p in run['curve']].index(eps)]}"


def differences_table(runs: Runs, pairs: Pairs) -> Table:
    titles = ["A", "B", "At", "Shared samples", "Only A holds", "Only B holds", "Difference"]
    rows = [
        [
            *(a, b, measured_at(runs[a], found.eps)),
            *map(_count, (found.samples, found.only_first, found.only_second)),
            *(Number(x, f"{100 * x:+.2f}") for x in (found.difference, *found.interval)),
            Number(found.p_value, f"{found.p_value:.2g}"),
        ]
        for (a, b), all_found in pairs.items()
        for found in all_found
    ]
    apart = "; ".join(f"{a} and {b}" for (a, b), found in pairs.items() if not found)
    notes = [PAIRED] * bool(rows) + [f"These share no samples: {apart}."] * bool(apart)
    return Table([*titles, "Low", "High", "p"], rows, 3, notes)


def runs_table(runs: Runs) -> Table:
    """Training runs too, each at its largest radius and with its cost."""
    titles = ["Run", "Model", "Measured on", "Threat", "Clean", "Robust", "95% interval"]
    marks = _data_marks(runs)
    rows = [_cells(name, run, marks.get(name)) for name, run in runs.items()]
    return Table([*titles, "Passes", "Seconds", "Findings"], rows, 4, _notes(runs))


def _cells(name: str, run: Summary, mark: str | None) -> list[Any]:
    is_training, interval = run["kind"] == "training", run.get("robust_interval")
    measured = (
        "training, held-out data"
        if is_training
        else f"{run['samples']:,} samples, {run['settings']['effort']}"
    )
    return [
        name,
        str(run["about"].get("model", "")),
        f"{mark}: {measured}" if mark else measured,
        f"{run['norm']} {radius_text(run['eps'])}" if is_training else measured_at(run, run["eps"]),
        share_cell(run["clean_accuracy"]),
        share_cell(run["robust_accuracy"]),
        f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else "n/a",
        _count(run["passes"]),
        Number(run["seconds"], f"{run['seconds']:,.1f}"),
        len(run["findings"]),
    ]


def _count(count: int) -> Number:
    return Number(count, f"{count:,}")
