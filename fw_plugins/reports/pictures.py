"""Plots and images as data URIs, so that a page needs no other file."""

import base64
import io
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.evaluation.result import radius_text
from fw_plugins.reports.summaries import Summary

CLEAN, ROBUST = "#8a94a3", "#1f6fd0"


def _png(save: Callable[..., object]) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def image(unit: Tensor) -> str:
    """``unit`` is ``[channels, height, width]``, from 0 to 1."""
    return _png(to_pil_image((unit.float().clamp(0, 1) * 255).round().byte()).save)


def _panels(count: int, height: float = 3.0) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, height), dpi=150, layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def curve(run: Summary) -> str:
    figure, (axes,) = _panels(1)
    clean = {"eps": 0, "robust_accuracy": run["clean_accuracy"], "interval": run["clean_interval"]}
    points = [clean, *(point for point in run["curve"] if point["eps"] > 0)]
    radii, intervals = [p["eps"] for p in points], [p["interval"] for p in points]
    axes.fill_between(radii, *zip(*intervals, strict=True), color=ROBUST, alpha=0.15, lw=0)
    axes.plot(radii, [point["robust_accuracy"] for point in points], "o-", color=ROBUST)
    axes.set_xticks(radii, map(radius_text, radii))
    axes.set(xlabel=f"eps ({run['norm']})", ylabel="accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _png(figure.savefig)


def training(run: Summary) -> str:
    figure, panels = _panels(4, 2.5)
    numbers = [epoch["epoch"] for epoch in run["epochs"]]
    titles = {"robust_accuracy": "clean and robust accuracy", "loss": "loss"}
    titles |= {"distortion": "distortion", "attack_steps": "attack steps"}
    panels[0].plot(numbers, [epoch["clean_accuracy"] for epoch in run["epochs"]], color=CLEAN)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, 0))
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        axes.plot(numbers, [epoch[key] for epoch in run["epochs"]], ".-", color=ROBUST)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _png(figure.savefig)


def distortion(found: Diagnosis) -> str:
    figure, (axes,) = _panels(1, 2.5)
    axes.hist(found.distortion.clamp(0, 1).numpy(), bins=50, range=(0, 1), color=ROBUST)
    axes.set(xlabel="FW(20) distortion", ylabel="samples")
    return _png(figure.savefig)


def surfaces(found: Diagnosis) -> str:
    figure, panels = _panels(len(found.surfaces), 2.7)
    for axes, surface in zip(panels, found.surfaces, strict=True):
        offsets = surface.offsets.numpy()
        figure.colorbar(axes.pcolormesh(offsets, offsets, surface.loss.T.numpy()))
        axes.scatter([0, 1], [0, 0], c=["white", "red"], edgecolors="black")
        axes.set(xlabel="adversarial direction", ylabel="random direction")
        axes.set_title(f"sample {surface.sample}", fontsize=10)
    return _png(figure.savefig)


def margins(found: Diagnosis) -> str:
    figure, (axes,) = _panels(1, 3.6)
    colours = ["#d1402f" if won else ROBUST for won in found.square_won.tolist()]
    axes.scatter(
        found.white_box_margin.numpy(), found.square_margin.numpy(), 14, colours, alpha=0.7
    )
    axes.axline((0, 0), slope=1, color=CLEAN, lw=1)
    axes.set(xlabel="white-box margin", ylabel="Square's margin")
    return _png(figure.savefig)
