"""What a report shows of the examples: images and masks, or a table's changed cells."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.words import ThreatRecord, counts_places, is_image
from fw_plugins.reports import pictures
from fw_plugins.reports.columns import changed_cells, columns_of
from fw_plugins.tasks import Regression


def gallery_of(result: Evaluation) -> dict[str, Any]:
    """Return the values that the page of an evaluation needs for its examples."""
    places = result.source.places
    has_map = counts_places(result.norm) and places is not None and bool(places.any())
    return {
        "gallery": list(_images(result)),
        "is_magnified": not counts_places(result.norm),
        "changed_rows": list(_changed_rows(result)),
        "places": pictures.places(places) if places is not None and has_map else None,
        "errors": _errors(result),
    }


def _images(result: Evaluation) -> Iterator[dict[str, Any]]:
    """Yield the pictures and the captions of the first examples, if they are images."""
    source = result.source
    for row, *pair in source.shown if is_image(source.shape) else ():
        clean, example = _as_unit(torch.stack(pair).float().cpu(), result.record.threat)
        change = example - clean
        if counts_places(result.norm):  # a few pixels that change a lot need no magnifying
            change = (change != 0).any(0, keepdim=True).float()
        else:
            change = 0.5 + change / (2.5 * change.abs().max().clamp_min(1e-12))
        shown = {"clean image": clean, "perturbation": change, "example": example}
        if result.task.label_kind == "mask" and result.labels[row].ndim == 2:
            shown |= {
                "true mask": pictures.coloured(result.labels[row]),
                "mask before": pictures.coloured(result.prediction[row]),
                "mask after": pictures.coloured(result.adversarial_prediction[row]),
            }
        images = {name: pictures.image(unit) for name, unit in shown.items()}
        yield _caption(result, row) | {"images": images}


def _changed_rows(result: Evaluation) -> Iterator[dict[str, Any]]:
    """Yield the changed cells and the captions of the first examples, if they are rows."""
    columns = columns_of(result)
    for row, clean, example in result.source.shown if columns else ():
        yield _caption(result, row) | {"cells": changed_cells(columns, clean.cpu(), example.cpu())}


def _errors(result: Evaluation) -> str | None:
    """Return the plot of a regression's errors before and under attack."""
    task = result.task
    if not isinstance(task, Regression):
        return None
    has_worst = result.worst_prediction.numel() > 0
    attacked = result.worst_prediction if has_worst else result.adversarial_prediction
    clean, worst = (task.errors(result.labels, one) for one in (result.prediction, attacked))
    # A tolerance that differs between samples or outputs is no single line.
    tolerance = None
    if isinstance(task.tolerance, float) and task.relative is False:
        tolerance = task.tolerance
    return pictures.errors(clean, worst.maximum(clean), result.robust, tolerance)


def _caption(result: Evaluation, row: int) -> dict[str, Any]:
    radius = result.radii[min(int(result.unbroken_radii[row]), len(result.radii) - 1)]
    before, after = (
        result.task.caption(result.labels[row], predictions[row], result.class_name)
        for predictions in (result.prediction, result.adversarial_prediction)
    )
    return {
        "name": result.source.names[row],
        "before": before,
        "after": after,
        "eps": f"{result.norm} {result.eps_text(radius)}",
    }


def _as_unit(images: Tensor, threat: ThreatRecord) -> Tensor:
    """Return images with their normalisation undone, and with values from 0 to 1."""
    if threat.normalization:
        mean, std = (images.new_tensor(part).view(-1, 1, 1) for part in threat.normalization)
        images = images * std + mean
    low, high = float(images.min()), float(images.max())
    return images if -1e-3 < low <= high < 1.001 else (images - low) / (high - low)
