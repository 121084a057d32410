"""Plots and images as data URIs, so that a page needs no other file."""

import base64
import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.reports.summaries import Summary

CLEAN, ROBUST = "#8a94a3", "#1f6fd0"
COLOURS = (ROBUST, "#e08a00", "#009e73", "#cc79a7", "#d1402f", "#56b4e9", "#6a4c93", "#1b2330")


def _png(save: Callable[..., object]) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def image(unit: Tensor) -> str:
    """``unit`` is ``[channels, height, width]``, from 0 to 1."""
    return _png(to_pil_image((unit.float().clamp(0, 1) * 255).round().byte()).save)


def _panels(count: int, height: float, width: float = 9) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def curves(runs: Mapping[str, Summary], threat: str) -> str:
    """Without a legend: the page has one, in which any name stays text."""
    figure, (axes,) = _panels(1, 3.0, width=5.5)
    ticks = {0.0: "0"}
    for number, run in enumerate(runs.values()):
        if run["threat"] != threat:
            continue
        radii = [0, *(point["eps"] for point in run["curve"])]
        shares = [run["clean_accuracy"], *(point["robust_accuracy"] for point in run["curve"])]
        intervals = [run["clean_interval"], *(point["interval"] for point in run["curve"])]
        ends = zip(*intervals, strict=True)
        axes.fill_between(radii, *ends, color=colour(number), alpha=0.12, lw=0)
        line = "--" if number // len(COLOURS) else "-"
        axes.plot(radii, shares, "o", ls=line, ms=4, color=colour(number), clip_on=False)
        ticks = dict(zip(radii[1:], run["eps_texts"], strict=True)) | ticks
    kept: list[float] = []
    for eps in sorted(ticks, reverse=True):  # as many as have room
        if not kept or kept[-1] - eps >= kept[0] / 8.5:
            kept.append(eps)
    axes.set_xticks(kept, [ticks[eps] for eps in kept], parse_math=False)
    axes.set_xlabel(f"eps ({threat})", parse_math=False)
    axes.set(ylabel="accuracy", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _png(partial(figure.savefig, dpi=220))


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
