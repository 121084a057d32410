"""Self-contained HTML pages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.evaluation.result import radius_text
from fw_plugins.reports import pictures
from fw_plugins.reports.summaries import Summary, class_name
from fw_plugins.reports.tables import percent
from fw_plugins.runs.chunks import SHOWN, read_chunk
from fw_plugins.runs.store import write_text

TEMPLATES = Environment(
    loader=PackageLoader("fw_plugins.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(percent=percent, radius=radius_text, commas="{:,.0f}".format)
TEMPLATES.globals.update(pictures=pictures)


def write_page(path: Path, run: Summary, gallery: list[dict[str, Any]]) -> None:
    write_text(path, TEMPLATES.get_template(f"{run['kind']}.html").render(run=run, gallery=gallery))


def write_diagnosis(diagnosis: Diagnosis, path: str | Path, title: str = "Your model") -> None:
    """One HTML page with the diagnosis's pictures and its verdict."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    page = TEMPLATES.get_template("diagnosis.html").render(found=diagnosis, title=title)
    write_text(Path(path), page)


def gallery(manifest: dict[str, Any], chunks: list[Path]) -> Iterator[dict[str, Any]]:
    """Broken samples, in the data's order, if they are images."""
    for path in chunks:
        chunk = read_chunk(path, examples=False, shown=SHOWN)
        for row, *pair in chunk.shown:
            if pair[0].ndim != 3 or len(pair[0]) not in (1, 3):
                return
            clean, example = _as_unit(torch.stack(pair).float(), manifest["identity"])
            change, result = example - clean, chunk.result
            yield {
                "name": chunk.names[row],
                "label": class_name(manifest, int(result.labels[row])),
                "prediction": class_name(manifest, int(result.adversarial_prediction[row])),
                "eps": result.radii[result.withstood[row]],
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
