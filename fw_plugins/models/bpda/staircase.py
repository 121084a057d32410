"""A step function of each input value on its own, fitted to its inputs and outputs.

Rounding, binarisation, look-up tables and thermometer codes are all such staircases, whether they
are written in torch or not. The fit shows where the steps are, which a search can then aim at.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fw_plugins.models.bpda.smoothing import Smoothing, soft_step

MOST_STEPS = 512
# A function is a staircase if it changes between at most this share of neighbouring inputs.
CHANGING_SHARE = 0.5
# Outputs that differ by less than this share of their range count as equal.
TOLERANCE = 1e-5
# Inputs and outputs are fitted on at most about this many values.
MOST_VALUES = 2**22


@dataclass(frozen=True)
class _Arrangement:
    """How an output holds ``[B, groups, values, codes]``: the order of those axes in it.

    Each input value becomes ``codes`` outputs. The values of a group share one staircase.
    """

    groups: int
    order: tuple[int, int, int, int]

    def read(self, outputs: Tensor, codes: int) -> Tensor:
        sizes = len(outputs), self.groups, -1, codes
        return outputs.reshape([sizes[axis] for axis in self.order]).movedim(
            (0, 1, 2, 3), self.order
        )


class Staircase(nn.Module):
    """A fitted staircase for each group of input values, such as each channel.

    A group with fewer steps than the others has steps of no height, far beyond its values.

    Attributes:
        below: ``[groups, steps]``. The largest input that was seen below each step.
        above: The smallest input that was seen above it.
        levels: ``[groups, steps + 1, codes]``. The outputs between the steps.
        sides: ``[groups, steps + 1]``. The widths of those levels.
        is_straight: Keep the hard values, and let the gradient be the height of the nearest step,
            however far away that is.
    """

    is_stepped = True
    is_straight = False
    below: Tensor
    above: Tensor
    levels: Tensor
    sides: Tensor

    def __init__(self, arrangement: _Arrangement, groups: list[tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._arrangement = arrangement
        steps = max(len(below) for below, *_ in groups)
        parts = zip(*(_extended(steps, *group) for group in groups), strict=True)
        for name, values in zip(("below", "above", "levels", "sides"), parts, strict=True):
            self.register_buffer(name, torch.stack(values))

    @classmethod
    def fit(cls, inputs: Tensor, outputs: Tensor) -> "Staircase | None":
        """Return the staircase that gives exactly these outputs, or None if there is none."""
        codes, rest = divmod(outputs.numel(), inputs.numel())
        if rest or not outputs.isfinite().all():
            return None
        count = max(MOST_VALUES // outputs[0].numel(), 2)
        inputs, outputs = inputs[:count], outputs[:count]
        orders = [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 1, 2)][: 3 if codes > 1 else 1]
        for groups in dict.fromkeys((1, inputs.shape[1])):
            values = inputs.reshape(len(inputs), groups, -1)
            for arrangement in (_Arrangement(groups, order) for order in orders):
                coded, found = arrangement.read(outputs, codes), []
                for group in range(groups):
                    if (
                        steps := _steps(values[:, group].flatten(), coded[:, group].flatten(0, 1))
                    ) is None:
                        break
                    found.append(steps)
                if len(found) == groups and any(len(below) for below, *_ in found):
                    return cls(arrangement, found)
        return None

    def grouped(self, inputs: Tensor) -> Tensor:
        """Return a batch of inputs as ``[groups, B * values]``."""
        return (
            inputs.reshape(len(inputs), len(self.below), -1).transpose(0, 1).flatten(1).contiguous()
        )

    def ungrouped(self, values: Tensor, count: int) -> Tensor:
        """Return ``[groups, count * values, ...]`` as ``[count, groups, values, ...]``."""
        return torch.unflatten(values, 1, (count, -1)).transpose(0, 1)

    def forward(self, inputs: Tensor, smoothing: Smoothing) -> Tensor:
        values, places = self.grouped(inputs), (self.below + self.above) / 2
        middles = (places[:, :-1] + places[:, 1:]) / 2
        nearest = torch.searchsorted(middles, values.detach())
        offset = values - places.gather(1, nearest)
        if self.is_straight:
            share = (offset > 0) + (values - values.detach())
        else:
            width = self.grouped(smoothing.strength_for(inputs).expand_as(inputs))
            share = soft_step(offset / self.sides.gather(1, nearest + (offset > 0)), width)
        group = torch.arange(len(places), device=values.device)[:, None]
        outputs = self.levels[group, nearest].lerp(
            self.levels[group, nearest + 1], share[..., None]
        )
        return self.ungrouped(outputs, len(inputs)).permute(self._arrangement.order)


def _steps(inputs: Tensor, outputs: Tensor) -> tuple[Tensor, ...] | None:
    """Return one group's steps and levels, from ``[N]`` inputs and their ``[N, codes]`` outputs."""
    inputs, order = inputs.sort()
    outputs, is_new = outputs[order], inputs.diff() > 0
    changes = outputs.diff(dim=0).abs().amax(1) > TOLERANCE * (outputs.max() - outputs.min())
    if (changes & ~is_new).any() or changes.sum() > min(
        MOST_STEPS, CHANGING_SHARE * int(is_new.sum())
    ):
        return None
    below, above = inputs[:-1][changes], inputs[1:][changes]
    places = (below + above) / 2
    # The outer levels are as wide as their neighbours, or for a single step, reach to both ends.
    inner = places.diff() if len(places) > 1 else (inputs[-1:] - inputs[:1]).clamp_min(TOLERANCE)
    sides = torch.cat([inner[:1], inner[: max(len(places) - 1, 0)], inner[-1:]])[: len(places) + 1]
    return below, above, torch.cat([outputs[:1], outputs[1:][changes]]), sides


def _extended(
    steps: int, below: Tensor, above: Tensor, levels: Tensor, sides: Tensor
) -> tuple[Tensor, ...]:
    missing, far = steps - len(below), torch.finfo(below.dtype).max ** 0.5
    return (
        functional.pad(below, (0, missing), value=far),
        functional.pad(above, (0, missing), value=far),
        torch.cat([levels, levels[-1:].expand(missing, -1)]),
        torch.cat([sides, sides[-1:].expand(missing)]),
    )
