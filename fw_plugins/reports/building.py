"""The calls that write reports and comparisons, from run folders alone."""

import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import UndefinedError

from fw_plugins.core.checks import as_tensor, require_choice
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.reports import pages, pictures, tables
from fw_plugins.reports.comparison import ComparedRun, Comparison, with_labels
from fw_plugins.reports.formats import FORMATS, ReportTable, as_csv
from fw_plugins.reports.summaries import Summary, evaluation_summary, training_summary
from fw_plugins.runs.folder import RunFolder
from fw_plugins.runs.format import write_json, write_text

JSON, HTML, CSV, COMPARISON = "report.json", "report.html", "samples.csv", "comparison.html"
TABLES = ("accuracy", "differences", "runs")
TABLE_SUFFIXES = {".tex": "latex", ".md": "markdown", ".csv": "csv"}
FIGURE_SUFFIXES = (".pdf", ".svg", ".png")


def write_report(folder: str | Path) -> Summary:
    """Write the reports of an evaluation or a training run into its folder.

    Args:
        folder: A run folder of this or any earlier release.

    Returns:
        The content of ``report.json``.

    Raises:
        InputError: If the folder holds no finished run, or a file in it is damaged.
    """
    return _rebuilt(folder).summary


def compare_runs(
    *folders: str | Path,
    format: str = "markdown",
    table: str | None = None,
    eps: float | Sequence[float] | None = None,
    labels: Sequence[str] | None = None,
    threat_labels: Sequence[str] | None = None,
    out: str | Path | None = None,
) -> str:
    """Rebuild the reports of some runs, and compare the runs in a table.

    Evaluations of one model on the same data share a row, and each threat gets a column.

    Args:
        *folders: The run folders.
        format: The form of the returned table: "markdown", "latex" or "csv".
        table: "accuracy", "differences" or "runs". None means "runs" if one is a training run, and
            else "accuracy", which in Markdown is followed by "differences".
        eps: The radii to show. None shows all.
        labels: A name for each model in the order of its first folder, or one for each folder.
            None takes the names that the runs recorded.
        threat_labels: A title for each threat's column. None takes the threat's own words.
        out: A file to write, whose suffix says what it holds: the page (.html), the figure of the
            curves (.pdf, .svg, .png) or the table (.tex, .md, .csv). A folder gets the page.

    Returns:
        The table as text.

    Raises:
        InputError: If a folder holds no finished run, or an argument does not fit the runs.
    """
    require_choice("format", format, FORMATS)
    if table is not None:
        require_choice("table", table, TABLES)
    if not folders or not all(isinstance(folder, str | Path) for folder in folders):
        raise InputTypeError(
            "compare_runs takes run folders, one argument each. For a result in memory, call "
            "result.save(folder) first."
        )
    path = None if out is None else output_path(Path(out))
    radii = None if eps is None else as_tensor("eps", eps).flatten().tolist()
    runs = [_rebuilt(folder) for folder in folders]
    if labels is not None:
        runs = with_labels(runs, labels)
    runs = list({run.folder: run for run in runs}.values())
    is_figure = path is not None and path.suffix.lower() in FIGURE_SUFFIXES
    for run in runs:
        if run.result is None:
            if radii or is_figure or table not in (None, "runs"):
                raise InputError(
                    f"{run.folder} is a training run, which only the table 'runs' lists, at its "
                    "own eps. Evaluate its checkpoint, or leave it out."
                )
            table = "runs"
    comparison = Comparison(runs, radii, threat_labels)
    if path is not None:
        _write(path, comparison, table)
    return _as_text(comparison, table, format)


def output_path(out: Path) -> Path:
    """Return the file that ``compare_runs`` writes for ``out``.

    Raises:
        InputError: If the suffix is unknown, or the file is a run's own.
    """
    path = pages.file_or_folder(out, COMPARISON, (*FIGURE_SUFFIXES, *TABLE_SUFFIXES))
    if path.name in (HTML, CSV) and RunFolder(path.parent).exists:
        raise InputError(f"{path} is that run's own report. Choose another name.")
    return path


def _write(path: Path, comparison: Comparison, table: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    if suffix in FIGURE_SUFFIXES:
        pictures.write_curves(path, comparison)
    elif suffix in TABLE_SUFFIXES:
        write_text(path, _as_text(comparison, table, TABLE_SUFFIXES[suffix]) + "\n")
    else:
        pages.write_comparison(path, comparison)


def _as_text(comparison: Comparison, table: str | None, format: str) -> str:
    if table == "runs":
        chosen = [tables.runs_table(comparison)]
    elif table == "differences":
        chosen = [tables.differences_table(comparison)]
    else:
        chosen = [tables.accuracy_table(comparison, without_notes=format == "csv")]
        if table is None and format == "markdown" and any(comparison.differences.values()):
            chosen.append(tables.differences_table(comparison))
    return "\n\n".join(map(FORMATS[format], chosen))


def _rebuilt(path: str | Path) -> ComparedRun:
    """Write a run's reports again, and return the run."""
    folder = RunFolder(path)
    manifest, result = folder.manifest(), None
    try:
        if manifest.identity["kind"] == "training":
            summary = training_summary(manifest, folder.load_history())
        else:
            result = folder.load_evaluation(examples=False)
            summary = evaluation_summary(manifest, result)
            write_text(folder.path / CSV, as_csv(_samples(result)) + "\n")
        write_json(folder.path / JSON, summary)
        summary = json.loads((folder.path / JSON).read_bytes())
        run = ComparedRun(str(path), summary, result, manifest.search.get("model"))
        pages.write_page(folder.path / HTML, run)
    except (KeyError, UndefinedError) as error:
        raise InputError(
            f"A file in {path} lacks an entry ({error}). Restore it from a copy, or repeat the "
            "run in a new folder."
        ) from error
    return run


def _samples(result: Evaluation) -> ReportTable:
    columns = result.table()
    for name in ("margin", "distance"):
        columns[name] = [float(f"{value:.6g}") for value in columns[name]]
    return ReportTable(list(columns), list(zip(*columns.values(), strict=True)))
