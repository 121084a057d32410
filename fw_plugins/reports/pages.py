"""Self-contained HTML pages."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.evaluation.result import Evaluation, radius_text
from fw_plugins.evaluation.source import is_image
from fw_plugins.evaluation.wording import stage_words
from fw_plugins.reports import pictures
from fw_plugins.reports.formats import Table, percent
from fw_plugins.reports.summaries import Summary, radius_key
from fw_plugins.reports.tables import Pairs, Runs, measured_at
from fw_plugins.runs.store import write_text


def _by_radius(titles: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Titles such as "FGSM Linf 8/255", as a header of two rows."""
    parts = (title.split(" ", 1) for title in titles)
    return [(at, [attack for attack, _ in group]) for at, group in groupby(parts, itemgetter(1))]


TEMPLATES = Environment(
    loader=PackageLoader("fw_plugins.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    by_radius=_by_radius, percent=percent, radius=radius_text, commas="{:,.0f}".format
)
TEMPLATES.globals.update(pictures=pictures, stage_words=stage_words)


def write_page(path: Path, run: Summary, gallery: list[dict[str, Any]]) -> None:
    write_text(path, TEMPLATES.get_template(f"{run['kind']}.html").render(run=run, gallery=gallery))


def write_diagnosis(diagnosis: Diagnosis, path: str | Path, title: str = "Your model") -> None:
    """One HTML page with the diagnosis's pictures and its verdict."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    page = TEMPLATES.get_template("diagnosis.html").render(found=diagnosis, title=title)
    write_text(Path(path), page)


def write_comparison(path: Path, runs: Runs, pairs: Pairs, tables: Mapping[str, Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    page = TEMPLATES.get_template("comparison.html")
    write_text(path, page.render(runs=runs, tables=tables, verdict=_verdict(runs, pairs)))


def _verdict(runs: Runs, pairs: Pairs) -> str:
    """On the two best runs, at the largest radius that all have."""
    curves = {
        name: {(run["threat"], radius_key(p["eps"])): p["robust_accuracy"] for p in run["curve"]}
        for name, run in runs.items()
    }
    common = [
        key for key in next(iter(curves.values()), ()) if all(key in c for c in curves.values())
    ]
    if len(runs) < 2 or not common:
        return "Runs side by side"
    key = common[-1]
    best = sorted(runs, key=lambda name: -curves[name][key])[:2]
    a, b = (name for name in runs if name in best)
    for found in pairs[a, b]:
        if found.eps is not None and radius_key(found.eps) == key[1]:
            start = f"At {measured_at(runs[a], found.eps)}"
            if found.p_value >= 0.05:
                top = ", the two most robust," if len(runs) > 2 else ""
                return (
                    f"{start}, {a} and {b}{top} cannot be told apart on {found.samples:,} samples."
                )
            ahead, behind = (a, b) if found.difference > 0 else (b, a)
            points = f"{100 * abs(found.difference):.1f} points"
            next_best = ", the next best" if len(runs) > 2 else ""
            return f"{start}, {ahead} is {points} more robust than {behind}{next_best}."
    return "Runs side by side"


def gallery(result: Evaluation) -> Iterator[dict[str, Any]]:
    """The first broken samples, if they are images."""
    source = result.source
    for row, *pair in source.shown if is_image(source.shape) else ():
        clean, example = _as_unit(torch.stack(pair).float(), source.record["identity"])
        change = example - clean
        yield {
            "name": source.names[row],
            "label": result.class_name(int(result.labels[row])),
            "prediction": result.class_name(int(result.adversarial_prediction[row])),
            "eps": result.eps_text(result.radii[result.withstood[row]]),
            "clean": pictures.image(clean),
            "change": pictures.image(0.5 + change / (2.5 * change.abs().max())),
            "example": pictures.image(example),
        }


def _as_unit(images: Tensor, identity: dict[str, Any]) -> Tensor:
    if identity["normalization"]:
        mean, std = (torch.tensor(part).view(-1, 1, 1) for part in identity["normalization"])
        images = images * std + mean
    low, high = float(images.min()), float(images.max())
    return images if -1e-3 < low <= high < 1.001 else (images - low) / (high - low)
