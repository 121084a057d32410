"""Tables for other programs: CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fw_plugins.evaluation.result import radius_text
from fw_plugins.reports.summaries import Summary, class_name
from fw_plugins.runs.chunks import StoredChunk
from fw_plugins.runs.store import atomic

COLUMNS = (
    *("index", "name", "label", "class", "prediction", "status", "broken_by", "broken_at"),
    *("adversarial_prediction", "margin", "distance"),
)
DIFFERENT_DATA = (
    "These runs were measured on different data, or with different preprocessing. "
    "Compare only those with the same data number."
)
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + text if re.match(r"\s*[=+\-@]|[\t\r\n]", text) else text


def write_samples(path: Path, manifest: dict[str, Any], chunks: Iterator[StoredChunk]) -> None:
    with atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        table = csv.writer(text)
        table.writerow(COLUMNS)
        rows = (row for chunk in chunks for row in _rows(manifest, chunk))
        table.writerows([index, *row] for index, row in enumerate(rows))
        text.detach()


def _rows(manifest: dict[str, Any], chunk: StoredChunk) -> Iterator[list[object]]:
    result = chunk.result
    for row, status in enumerate(result.status):
        label = int(result.labels[row])
        yield [
            _inert(chunk.names[row]),
            label,
            _inert(class_name(manifest, label)),
            int(result.prediction[row]),
            status,
            _inert(result.broken_by[row] or ""),
            result.radii[result.withstood[row]] if status == "broken" else "",
            int(result.adversarial_prediction[row]),
            f"{result.margin[row]:.6g}",
            f"{result.distance[row]:.6g}",
        ]


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.2%}"


def _data_marks(runs: Mapping[str, Summary]) -> dict[str, str]:
    """A number for each set of inputs and labels, if the runs have several."""
    keys = {
        name: (run["kind"], run["fingerprints"].get("data", name), run["settings"].get("held out"))
        for name, run in runs.items()
    }
    kinds = list(dict.fromkeys(keys.values()))
    return {name: f"data {kinds.index(key) + 1}" for name, key in keys.items() if len(kinds) > 1}


def _cells(name: str, run: Summary, mark: str | None) -> list[str]:
    is_training, interval = run["kind"] == "training", run.get("robust_interval")
    measured = (
        "training, held-out data"
        if is_training
        else f"{run['samples']:,} samples, {run['settings']['effort']}"
    )
    return [
        name,
        str(run["about"].get("model", "")),
        f"{mark} ({run['about'].get('data', 'unnamed')}): {measured}" if mark else measured,
        f"{run['norm']} {radius_text(run['eps'])}",
        percent(run["clean_accuracy"]),
        percent(run["robust_accuracy"]),
        f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else "n/a",
        f"{run['passes']:,}",
        f"{run['seconds']:,.1f}",
        str(len(run["findings"])),
    ]


def side_by_side(runs: Mapping[str, Summary], form: str) -> str:
    titles = ["Run", "Model", "Measured on", "Threat", "Clean", "Robust", "95% interval"]
    marks = _data_marks(runs)
    rows = [[*titles, "Passes", "Seconds", "Findings"]]
    rows += [_cells(name, run, marks.get(name)) for name, run in runs.items()]
    notes = [DIFFERENT_DATA] if marks else []
    notes += [
        f"{n}: {r['about']['published']}" for n, r in runs.items() if "published" in r["about"]
    ]
    if form == "latex":
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows)
        lines = [r"\begin{tabular}{llllrrrrrr}", r"\hline", head, r"\hline", *body, r"\hline"]
        lines += [rf"\multicolumn{{10}}{{l}}{{{_latex(note)}}} \\" for note in notes]
        return "\n".join([*lines, r"\end{tabular}"])
    head, *body = ("| " + " | ".join(map(_markdown, row)) + " |" for row in rows)
    table = "\n".join([head, "|" + " --- |" * 4 + " ---: |" * 6, *body])
    return "\n\n".join([table, *(f"Note: {_markdown(note)}" for note in notes)])


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX))


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))
