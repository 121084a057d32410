"""Every report of a run folder, from the folder alone."""

from itertools import islice
from pathlib import Path

from jinja2 import UndefinedError

from fw_plugins.errors import InputError
from fw_plugins.problem.checks import require_choice
from fw_plugins.reports.pages import gallery, write_page
from fw_plugins.reports.summaries import Summary, evaluation_summary, training_summary
from fw_plugins.reports.tables import side_by_side, write_samples
from fw_plugins.runs.chunks import SHOWN, finished_chunks, load_evaluation, read_chunk
from fw_plugins.runs.store import read_json, read_manifest, write_json

JSON, HTML, CSV = "report.json", "report.html", "samples.csv"


def write_report(folder: str | Path) -> Summary:
    """Write the reports of an evaluation or a training run. Returns what ``report.json`` holds."""
    try:
        return _write_report(Path(folder))
    except (KeyError, UndefinedError) as error:
        raise InputError(
            f"A file in {folder} lacks an entry ({error}). Restore it from a copy, or repeat the "
            "run in a new folder."
        ) from error


def _write_report(folder: Path) -> Summary:
    shown = []
    manifest = read_manifest(folder)
    if manifest["identity"]["kind"] == "training":
        summary = training_summary(manifest, folder)
    else:
        summary = evaluation_summary(manifest, load_evaluation(folder, examples=False))
        chunks = finished_chunks(folder)
        write_samples(folder / CSV, manifest, (read_chunk(path, examples=False) for path in chunks))
        shown = list(islice(gallery(manifest, chunks), SHOWN))
    write_json(folder / JSON, summary)
    stored = read_json(folder / JSON)
    write_page(folder / HTML, stored, shown)
    return stored


def compare_runs(*folders: str | Path, format: str = "markdown") -> str:
    """Rebuild each run's reports, and return one table of them all, in Markdown or LaTeX."""
    require_choice("format", format, ("markdown", "latex"))
    return side_by_side({str(folder): write_report(folder) for folder in folders}, format)
