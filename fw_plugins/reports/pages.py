"""HTML pages that need no other file, rendered by Jinja from ``templates``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fw_plugins.checks.diagnosis import Diagnosis
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.words import limit_words, radius_text, stage_words
from fw_plugins.reports import pictures, tables
from fw_plugins.reports.comparison import ComparedRun, Comparison
from fw_plugins.reports.formats import percent
from fw_plugins.reports.gallery import gallery_of
from fw_plugins.runs.format import write_text

PAGE_SUFFIXES = (".html", ".htm")

TEMPLATES = Environment(
    loader=PackageLoader("fw_plugins.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    percent=percent,
    radius=radius_text,
    commas="{:,.0f}".format,
    interval=lambda ends: "{:.1%} to {:.1%}".format(*ends),
)
TEMPLATES.globals.update(
    pictures=pictures, tables=tables, stage_words=stage_words, limit_words=limit_words
)


def write_diagnosis(diagnosis: Diagnosis, path: str | Path, title: str = "Your model") -> None:
    """Write one HTML page with the pictures and the verdict of a diagnosis.

    Args:
        diagnosis: What ``diagnose`` returned.
        path: The file to write. Its folder is made if need be.
        title: The model's name, for the page's heading.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_text(Path(path), _render("diagnosis", found=diagnosis, title=title))


def write_page(path: Path, run: ComparedRun) -> None:
    """Write the page of one evaluation or training run."""
    if run.result is None:
        page = _render("training", run=run.summary)
    else:
        page = _render(
            "evaluation",
            run=run.summary,
            result=run.result,
            comparison=Comparison([run]),
            **gallery_of(run.result),
        )
    write_text(path, page)


def write_comparison(path: Path, comparison: Comparison) -> None:
    """Write the page that compares several runs."""
    write_text(path, _render("comparison", comparison=comparison))


def notebook_html(result: Evaluation) -> str:
    """Return a result as HTML without styles, so that it takes those of the notebook."""
    return _render("notebook", result=result)


def file_or_folder(out: Path, name: str, other_suffixes: Sequence[str] = ()) -> Path:
    """Return ``out`` if it names a file that can be written, or the page ``name`` inside it.

    Raises:
        InputError: If it looks like a file of another kind, which must not become a folder.
    """
    suffixes = (*PAGE_SUFFIXES, *other_suffixes)
    if out.suffix.lower() in suffixes:
        return out
    if out.suffix[1:].isalpha() and not out.is_dir():
        raise InputError(
            f"{out} cannot be written as {out.suffix}. Name a folder, or a file that ends in one "
            f"of: {', '.join(suffixes)}."
        )
    return out / name


def _render(template: str, **values: Any) -> str:
    return TEMPLATES.get_template(f"{template}.html").render(**values)
