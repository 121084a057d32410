"""Every report of a run folder, from the folder alone."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import UndefinedError

from fw_plugins.core.checks import as_tensor, require_choice
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.reports import tables
from fw_plugins.reports.formats import FORMATS, Table, as_csv
from fw_plugins.reports.pages import gallery, write_comparison, write_page
from fw_plugins.reports.summaries import Summary, evaluation_summary, training_summary
from fw_plugins.runs.chunks import load_evaluation
from fw_plugins.runs.store import MANIFEST, read_json, read_manifest, write_json, write_text

JSON, HTML, CSV, COMPARISON = "report.json", "report.html", "samples.csv", "comparison.html"


def write_report(folder: str | Path) -> Summary:
    """Write the reports of an evaluation or a training run. Returns what ``report.json`` holds."""
    return _rebuilt(Path(folder))[0]


def _rebuilt(folder: Path) -> tuple[Summary, Evaluation | None]:
    try:
        manifest, result = read_manifest(folder), None
        if manifest["identity"]["kind"] == "training":
            summary = training_summary(manifest, folder)
        else:
            result = load_evaluation(folder, examples=False)
            summary = evaluation_summary(manifest, result)
            write_text(folder / CSV, as_csv(_samples(result)) + "\n")
        write_json(folder / JSON, summary)
        stored = read_json(folder / JSON)
        write_page(folder / HTML, stored, [] if result is None else list(gallery(result)))
    except (KeyError, UndefinedError) as error:
        raise InputError(
            f"A file in {folder} lacks an entry ({error}). Restore it from a copy, or repeat the "
            "run in a new folder."
        ) from error
    return stored, result


def _samples(result: Evaluation) -> Table:
    columns = result.table()
    for name in ("margin", "distance"):
        columns[name] = [float(f"{value:.6g}") for value in columns[name]]
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def page_path(out: Path) -> Path:
    page = out if out.suffix in (".html", ".htm") else out / COMPARISON
    if page.name == HTML and (page.parent / MANIFEST).exists():
        raise InputError(f"{page} is that run's own report. Choose another name for the page.")
    return page


def compare_runs(
    *folders: str | Path,
    format: str = "markdown",
    table: str | None = None,
    eps: float | Sequence[float] | None = None,
    out: str | Path | None = None,
) -> str:
    """Rebuild each run's reports, and return their comparison in Markdown, LaTeX or CSV.

    ``table`` is "accuracy", "differences" or "runs". None gives the first two (in CSV the first),
    or "runs" if one is a training run. ``eps`` chooses radii, and ``out`` names a page to write.
    """
    require_choice("format", format, FORMATS)
    if table is not None:
        require_choice("table", table, ("accuracy", "differences", "runs"))
    if not folders or not all(isinstance(folder, str | Path) for folder in folders):
        raise InputTypeError(
            "compare_runs takes run folders, one argument each. For a result in memory, call "
            "result.save(folder) first."
        )
    page = None if out is None else page_path(Path(out))
    radii = None if eps is None else as_tensor("eps", eps).flatten().tolist()
    rebuilt = {str(folder): _rebuilt(Path(folder)) for folder in folders}
    runs = {name: summary for name, (summary, _) in rebuilt.items()}
    results = {name: result for name, (_, result) in rebuilt.items() if result is not None}
    evaluations = {name: runs[name] for name in results}
    if len(results) < len(runs) and (radii or table not in (None, "runs")):
        raise InputError(
            f"{next(name for name in runs if name not in results)} is a training run, which only "
            "the table 'runs' lists, at its own eps. Evaluate its checkpoint, or leave it out."
        )
    tables.require_radii(runs, radii or ())
    pairs = tables.pairs_of(results, radii)
    built = {
        "accuracy": tables.accuracy_table(evaluations, radii),
        "differences": tables.differences_table(evaluations, pairs),
        "runs": tables.runs_table(runs),
    }
    if page is not None:
        write_comparison(page, evaluations, pairs, built)
    chosen = [table or ("runs" if len(results) < len(runs) else "accuracy")]
    if table is None and chosen == ["accuracy"] and format != "csv" and any(pairs.values()):
        chosen.append("differences")
    return "\n\n".join(FORMATS[format](built[name]) for name in chosen)
