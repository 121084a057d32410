"""Plots and images: as data URIs, so that a page needs no other file, and as a paper's figure."""

import base64
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from fw_plugins.checks.diagnosis import Diagnosis
from fw_plugins.reports.comparison import Comparison, ThreatColumn
from fw_plugins.reports.summaries import Summary
from fw_plugins.runs.format import atomic

CLEAN, ROBUST, BROKEN = "#8a94a3", "#1f6fd0", "#d1402f"
COLOURS = (ROBUST, "#e08a00", "#009e73", "#cc79a7", "#d1402f", "#56b4e9", "#6a4c93", "#1b2330")
# Each model has a marker of its own too, so that a figure can be read in black and white.
MARKERS = "os^Dv<>P"
# The panels in one row of a figure, and the most labelled radii on a panel.
PANELS_PER_ROW, MOST_TICKS = 3, 6


def _png(save: Callable[..., object]) -> str:
    buffer = io.BytesIO()
    save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def image(unit: Tensor) -> str:
    """Return an image of shape ``[channels, height, width]``, with values from 0 to 1."""
    return _png(to_pil_image((unit.float().clamp(0, 1) * 255).round().byte()).save)


def coloured(mask: Tensor) -> Tensor:
    """Return a mask as an image with a colour for each class, and black where it has no label."""
    palette = torch.from_numpy(colormaps["tab20"](range(20))[:, :3])
    mask = mask.cpu().long()
    # The palette has a dark and a light shade of ten hues. The dark ones come first.
    shades = 2 * mask % 20 + mask // 10 % 2
    return (palette[shades] * (mask >= 0)[..., None]).permute(2, 0, 1)


def places(counts: Tensor) -> str:
    """Return the heat map of how many examples changed each pixel."""
    figure, (axes,) = _panels(1, 3.2, width=4.2)
    bar = figure.colorbar(axes.imshow(counts.numpy(), vmin=0), label="examples")
    bar.locator = MaxNLocator(5, integer=True)
    axes.set_axis_off()
    return _png(figure.savefig)


def errors(clean: Tensor, attacked: Tensor, robust: Tensor, tolerance: float | None) -> str:
    """Return the scatter plot of each sample's error under attack against its clean error."""
    figure, (axes,) = _panels(1, 3.2, width=5.5)
    colours = [ROBUST if flag else BROKEN for flag in robust.tolist()]
    axes.scatter(clean.cpu().numpy(), attacked.cpu().numpy(), 14, colours, alpha=0.7)
    if tolerance is not None:
        axes.axhline(tolerance, color=CLEAN, lw=1)
        axes.axvline(tolerance, color=CLEAN, lw=1)
    axes.set(xlabel="error without an attack", ylabel="worst error found", xlim=0, ylim=0)
    return _png(figure.savefig)


def _panels(count: int, height: float, width: float = 9) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def colour(number: int) -> str:
    """Return the colour of the model in this row of a comparison."""
    return COLOURS[number % len(COLOURS)]


def curves(comparison: Comparison) -> str:
    """Return the plot of accuracy against eps for a page, which has a legend of its own."""
    return _png(partial(_curves_figure(comparison).savefig, dpi=220))


def write_curves(path: Path, comparison: Comparison) -> None:
    """Write the plot of accuracy against eps with its legend, in the format of the suffix."""
    figure, rows = _curves_figure(comparison), comparison.rows
    handles = [Line2D([], [], **_style(number)) for number in range(len(rows))]
    legend = figure.legend(
        handles, ["."] * len(rows), loc="outside upper center", ncols=3, frameon=False
    )
    for text, row in zip(legend.get_texts(), rows, strict=True):
        text.set(text=row.label, parse_math=False)  # so that "$" and a leading "_" stay text
    # Publishers refuse the Type 3 fonts that are matplotlib's default.
    with rc_context({"pdf.fonttype": 42}), atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=300, bbox_inches="tight")


def _style(number: int) -> dict[str, Any]:
    line = "--" if number >= len(COLOURS) else "-"
    return {"color": colour(number), "marker": MARKERS[number % len(MARKERS)], "ls": line, "ms": 4}


def _curves_figure(comparison: Comparison) -> Figure:
    """Return a figure with a panel for each kind of threat, and a line for each model."""
    count = len(comparison.curves)
    across, down = min(count, PANELS_PER_ROW), -(-count // PANELS_PER_ROW)
    figure = Figure(figsize=(max(5, 2.8 * across), 2.9 * down), layout="constrained")
    for place, columns in enumerate(comparison.curves):
        axes = figure.add_subplot(down, across, place + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(ylabel="" if place % across else "accuracy")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _draw_curves(axes, comparison, columns)
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, 0), min(high, 1))
    return figure


def _draw_curves(axes: Any, comparison: Comparison, columns: list[ThreatColumn]) -> None:
    ticks = {0.0: "0"}
    for number, row in enumerate(comparison.rows):
        cells = {column.radius: row.cells[column] for column in columns if column in row.cells}
        if not cells:
            continue
        first, _ = cells[min(cells)]
        points = {0.0: (first.clean_accuracy, *first.clean_interval)}
        for radius, (result, eps) in cells.items():
            points[radius] = result.curve[eps], *result.intervals[eps]
            ticks.setdefault(radius, result.eps_text(eps))
        shares, lows, highs = zip(*points.values(), strict=True)
        axes.fill_between(list(points), lows, highs, color=colour(number), alpha=0.12, lw=0)
        axes.plot(list(points), shares, clip_on=False, **_style(number))
        axes.set_xlabel(f"eps ({first.threat_label(None)})", parse_math=False)
    kept: list[float] = []
    for radius in sorted(ticks, reverse=True):  # as many as have room
        if not kept or kept[-1] - radius >= kept[0] / MOST_TICKS:
            kept.append(radius)
    axes.set_xticks(kept, [ticks[radius] for radius in kept], parse_math=False)


def training(run: Summary) -> str:
    """Return the plots of a training run's accuracy, loss, distortion and steps by epoch."""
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
    """Return the histogram of the samples' distortion."""
    figure, (axes,) = _panels(1, 2.5)
    axes.hist(found.distortion.clamp(0, 1).numpy(), bins=50, range=(0, 1), color=ROBUST)
    axes.set(xlabel="FW(20) distortion", ylabel="samples")
    return _png(figure.savefig)


def surfaces(found: Diagnosis) -> str:
    """Return the pictures of the loss around a few samples."""
    figure, panels = _panels(len(found.surfaces), 2.7)
    for axes, surface in zip(panels, found.surfaces, strict=True):
        offsets = surface.offsets.numpy()
        figure.colorbar(axes.pcolormesh(offsets, offsets, surface.loss.T.numpy()))
        axes.scatter([0, 1], [0, 0], c=["white", "red"], edgecolors="black")
        axes.set(xlabel="adversarial direction", ylabel="random direction")
        axes.set_title(f"sample {surface.sample}", fontsize=10)
    return _png(figure.savefig)


def margins(found: Diagnosis) -> str:
    """Return the scatter plot of each sample's white-box margin against that of Square."""
    figure, (axes,) = _panels(1, 3.6)
    colours = [BROKEN if won else ROBUST for won in found.square_won.tolist()]
    axes.scatter(
        found.white_box_margin.numpy(), found.square_margin.numpy(), 14, colours, alpha=0.7
    )
    axes.axline((0, 0), slope=1, color=CLEAN, lw=1)
    axes.set(xlabel="white-box margin", ylabel="Square's margin")
    return _png(figure.savefig)
