"""A step function of each input value on its own, fitted to its inputs and outputs.

Rounding, binarisation, look-up tables and thermometer codes are all such staircases, whether they
are written in torch or not. The fit shows where the steps are, which a search can then aim at.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fw_plugins.bpda.smoothing import Shapes, Smoothing, StandIn, soft_step

MOST_STEPS = 512
# A function is a staircase if it changes between at most this share of neighbouring inputs.
CHANGING_SHARE = 0.5
# Outputs that differ by less than this share of their range count as equal.
TOLERANCE = 1e-5
# A level is too narrow to count if it has less than this share of the mean width.
NARROW_SHARE = 0.01
# A value is put this share of a level's width beyond a step, so that rounding cannot undo it.
CLEARANCE = 1e-5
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


class Staircase(StandIn):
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

    def __init__(
        self, shapes: Shapes, arrangement: _Arrangement, groups: list[tuple[Tensor, ...]]
    ) -> None:
        super().__init__(shapes)
        self._arrangement = arrangement
        steps = max(len(below) for below, *_ in groups)
        parts = zip(*(_extended(steps, *group) for group in groups), strict=True)
        for name, values in zip(("below", "above", "levels", "sides"), parts, strict=True):
            self.register_buffer(name, torch.stack(values))

    @classmethod
    def fit(cls, shapes: Shapes, inputs: Tensor, outputs: Tensor) -> "Staircase | None":
        """Return the staircase that gives exactly these outputs, or None if there is none."""
        codes, rest = divmod(outputs.numel(), inputs.numel())
        if rest or not outputs.isfinite().all():
            return None
        count = max(MOST_VALUES // outputs[0].numel(), 2)
        inputs, outputs = shapes.channels_first(inputs[:count]), outputs[:count]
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
                    return cls(shapes, arrangement, found)
        return None

    def forward(self, inputs: Tensor, smoothing: Smoothing) -> Tensor:
        values = self._grouped(inputs)
        nearest = self._nearest_step(values.detach())
        offset = values - self._places.gather(1, nearest)
        if self.is_straight:
            share = (offset > 0) + (values - values.detach())
        else:
            width = self._grouped(smoothing.strength_for(inputs).expand_as(inputs))
            share = soft_step(offset / self.sides.gather(1, nearest + (offset > 0)), width)
        group = torch.arange(len(values), device=values.device)[:, None]
        before, after = self.levels[group, nearest], self.levels[group, nearest + 1]
        outputs = self._by_sample(before.lerp(after, share[..., None]), len(inputs))
        return outputs.permute(self._arrangement.order).reshape(-1, *self.shapes.output)

    def level_of(self, inputs: Tensor) -> Tensor:
        """Return how many steps lie below each of the ``[B, D]`` values."""
        return self._flat(torch.searchsorted(self._places, self._grouped(inputs).float()), inputs)

    def nearest_on(self, level: Tensor, inputs: Tensor) -> Tensor:
        """Return the values on the given levels that are nearest to the ``[B, D]`` inputs.

        The value on a level that does not exist is NaN.
        """
        clearance, count = CLEARANCE * self.sides, self.sides.shape[1]
        lowest = functional.pad(self.above, (1, 0), value=-torch.inf) + clearance
        highest = functional.pad(self.below, (0, 1), value=torch.inf) - clearance
        known = self._grouped(level).clamp(0, count - 1)
        edges = (self._flat(edge.gather(1, known), inputs).to(inputs) for edge in (lowest, highest))
        values = inputs.where(level == self.level_of(inputs), inputs.clamp(*edges))
        return values.where((level >= 0) & (level < count), torch.nan)

    def within_nearest_step(self, inputs: Tensor, shares: Tensor) -> Tensor:
        """Return values that lie ``shares`` of the way through each input's nearest step."""
        nearest = self._nearest_step(self._grouped(inputs).float())
        below, above = (
            self._flat(end.gather(1, nearest), inputs) for end in (self.below, self.above)
        )
        return below.to(shares).lerp(above.to(shares), shares)

    @property
    def _places(self) -> Tensor:
        return (self.below + self.above) / 2

    def _nearest_step(self, values: Tensor) -> Tensor:
        places = self._places
        return torch.searchsorted((places[:, :-1] + places[:, 1:]) / 2, values)

    def _grouped(self, inputs: Tensor) -> Tensor:
        """Return a batch of inputs as ``[groups, B * values]``."""
        values = self.shapes.channels_first(inputs).reshape(len(inputs), len(self.below), -1)
        return values.transpose(0, 1).flatten(1).contiguous()

    def _by_sample(self, grouped: Tensor, count: int) -> Tensor:
        """Return ``[groups, count * values, ...]`` as ``[count, groups, values, ...]``."""
        return torch.unflatten(grouped, 1, (count, -1)).transpose(0, 1)

    def _flat(self, grouped: Tensor, like: Tensor) -> Tensor:
        return self.shapes.flattened(self._by_sample(grouped, len(like)))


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
    levels = torch.cat([outputs[:1], outputs[1:][changes]])
    span = (inputs[-1:] - inputs[:1]).clamp_min(TOLERANCE)
    if len(below) == 0:
        return below, above, levels, span
    # A level of next to no width, such as that of sign(0), is part of one step.
    is_wide = above[1:] - below[:-1] > NARROW_SHARE * span / len(below)
    is_kept = functional.pad(is_wide, (1, 1), value=True)
    below, above = below[is_kept[:-1]], above[is_kept[1:]]
    places = (below + above) / 2
    # A sigmoid reaches to the middle of a level, so the outer levels count double.
    sides = torch.cat([2 * inputs[:1] - places[:1], places, 2 * inputs[-1:] - places[-1:]]).diff()
    return below, above, levels[is_kept], sides.clamp_min(NARROW_SHARE * span / len(below))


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
