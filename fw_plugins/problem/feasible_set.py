"""Feasible sets: the inputs that a threat allows around each sample.

A search moves *points* of a region, which are flat perturbations in the units of eps. A feasible
batch turns points into the model's *inputs* and back, and says which inputs are allowed. Inputs lie
on a *grid*: the values that an example can take once it is stored, such as 8-bit levels.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, upload
from fw_plugins.core.regions import Region
from fw_plugins.core.rows import Buffers, layout, select

# Rounds of the bisection that takes a rounded move back within eps.
SHRINK_ROUNDS = 12
# Samples with at most this many values in all stay on the device, with their regions ready.
# Larger ones stay where the user has them, and go to the device a batch at a time.
RESIDENT_VALUES = 2**23


class Grid(Protocol):
    """A set of values that a feature can take."""

    def nearest(self, values: Tensor) -> Tensor:
        """Return the values of the grid that are nearest to these."""

    def farthest(self, origin: Tensor, limit: Tensor, reach: Tensor) -> Tensor:
        """Return the last value from ``origin`` towards ``limit``, not beyond it or ``reach``."""


@dataclass(frozen=True)
class FloatGrid:
    """The values of a floating-point type."""

    dtype: torch.dtype

    def nearest(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).to(values.dtype)

    def farthest(self, origin: Tensor, limit: Tensor, reach: Tensor) -> Tensor:
        rounded = limit.to(self.dtype)
        beyond = (rounded - origin).abs() > reach.minimum((limit - origin).abs())
        return rounded.nextafter(origin.to(self.dtype)).where(beyond, rounded).to(origin.dtype)


@dataclass(frozen=True)
class LevelGrid:
    """The ``intervals + 1`` evenly spaced values from ``low`` to ``high``."""

    low: Tensor
    high: Tensor
    intervals: int

    def nearest(self, values: Tensor) -> Tensor:
        return self._value(self._level(values).round())

    def farthest(self, origin: Tensor, limit: Tensor, reach: Tensor) -> Tensor:
        # k/255 + 8/255 must count as level k + 8, though floats may put it just short.
        level, slack = self._level(limit), 1e-4
        inward = torch.where(limit > origin, (level + slack).floor(), (level - slack).ceil())
        return self._value(inward.where(limit != origin, level.round()))

    def _level(self, values: Tensor) -> Tensor:
        return (values - self.low) / (self.high - self.low) * self.intervals

    def _value(self, level: Tensor) -> Tensor:
        return self.low + (self.high - self.low) * level / self.intervals


class Space:
    """The part of a threat that all samples share, in the model's units and on its device.

    Equal spaces can share a batch.

    Args:
        kind: The geometry.
        shape: The shape of one sample.
        dtype: The type in which the inputs are stored.
        low: ``[1, D]`` lower bounds, on the host, in the type that the searches compute in.
        high: The upper bounds.
        std: ``[1, D]`` factors from the model's units to those of eps, or None if they are equal.
        levels: The number of values that each feature can take, or None for any float.
        device: The model's.
        options: What else the region needs to know of the threat. See ``Region.around``.
    """

    has_constraints = False
    """Whether the samples are the rows of a table under ``Constraints``."""
    has_ties = False
    """Whether some of their changes are allowed, or may pay, only together."""
    changes_categories = False
    """Whether a sample may change even at a radius of zero."""

    def __init__(
        self,
        kind: type[Region],
        shape: torch.Size,
        dtype: torch.dtype,
        low: Tensor,
        high: Tensor,
        std: Tensor | None,
        levels: int | None,
        device: torch.device,
        options: Hashable = None,
    ) -> None:
        self.kind, self.shape, self.dtype, self.device = kind, shape, dtype, device
        self.options = options
        self.low, self.high = upload(low, device), upload(high, device)
        self.std = None if std is None else upload(std, device)
        self.bounds = low, high
        """On the host."""
        self.widths = (high - low) * (1 if std is None else std)
        """The distance between the bounds in the units of eps, on the host."""
        self.grid: Grid = FloatGrid(dtype)
        self.slack = 0.0
        """The float error in a distance between two values of the grid."""
        if levels is not None:
            self.grid = LevelGrid(self.low, self.high, levels - 1)
            self.slack = 4 * torch.finfo(torch.float32).eps * float(self.widths.max())
        values = torch.cat([low, high] if std is None else [low, high, std])
        self._key = kind, shape, dtype, levels, device, options, values.numpy().tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _zero(self) -> Tensor:
        return torch.zeros_like(self.low)

    def origin(self, count: int) -> Tensor:
        """Return the point zero for ``count`` samples, as a view that must not be written to."""
        return self._zero.expand(count, -1)

    def on_levels(self, levels: int) -> "Space":
        """Return the same space with only so many values for each feature, stored at full width."""
        (low, high), std = self.bounds, None if self.std is None else self.std.to(HOST)
        return Space(
            self.kind, self.shape, low.dtype, low, high, std, levels, self.device, self.options
        )

    def around(self, clean: Tensor, eps: Tensor, mask: Tensor | None = None) -> "FeasibleBatch":
        """Return the feasible inputs around ``[B, D]`` samples. All lie on the device."""
        reach = self.kind.reach(eps)
        if self.std is not None:
            reach = reach / self.std
        if mask is not None:
            reach = reach.where(mask > 0, 0.0)
        lowest = (clean - reach).clamp_(self.low, clean)
        highest = (clean + reach).clamp_(max=self.high).clamp_(min=clean)
        floor = self.grid.farthest(clean, lowest, reach)
        ceiling = self.grid.farthest(clean, highest, reach)
        if not self.kind.is_convex:  # a feature may stay as it is, even a hair off the grid
            floor, ceiling = floor.minimum(clean), ceiling.maximum(clean)
        lower, upper = (floor - clean).clamp_max_(0), (ceiling - clean).clamp_min_(0)
        if self.std is not None:
            lower, upper = lower * self.std, upper * self.std
        region = self.kind.around(clean, eps, lower, upper, self.shape, self.options)
        return FeasibleBatch(self, region, clean, floor, ceiling, mask)

    def broken_rules(self, x: Tensor) -> dict[str, list[int]]:
        """Return each rule between columns that clean samples break, with those samples."""
        return {}

    @property
    def guessed_columns(self) -> Sequence[str]:
        """The columns of a table that may have more categories than the threat knows of."""
        return ()

    def tolerated_bounds(self) -> tuple[Tensor, Tensor]:
        """Return the bounds on the host, widened by the few roundings that normalising leaves."""
        low, high = self.bounds
        error = 4 * max(torch.finfo(self.dtype).eps, torch.finfo(torch.float32).eps)
        allowance = error * torch.cat([low, high]).nan_to_num(0, 0, 0).abs().amax(0)
        return low - allowance, high + allowance


@dataclass(frozen=True)
class FeasibleBatch:
    """The feasible inputs around a batch of samples, on the model's device.

    Attributes:
        space: What the samples share.
        region: The points that a search may visit.
        clean: ``[B, D]``, the samples themselves.
        floor: The lowest value that each feature may take, as it would be stored.
        ceiling: The highest.
        mask: 0 where a feature must not change, or None.
    """

    space: Space
    region: Region
    clean: Tensor
    floor: Tensor
    ceiling: Tensor
    mask: Tensor | None

    def widened(self, factor: Tensor | float) -> "FeasibleBatch":
        """Return the feasible inputs within ``factor`` times eps."""
        return self.space.around(self.clean, self.region.eps * factor, self.mask)

    def inputs(self, point: Tensor, *, exact: bool = False) -> Tensor:
        """Return the inputs at ``point``, as they would be stored, so rounding undoes no success.

        Rounding can take a move beyond eps, unless the region is a box. With floats of full width
        that is so rare that, on a device, only an ``exact`` call waits to find out.

        If the region is not convex, the point is first rounded to a member. So the model sees
        members only, and a search that works in the hull must widen its batch.
        """
        if not self.region.is_convex:
            member = self.region.pull_inside(point)
            return self._stored(self._round(member).where(member != 0, self.clean))
        flat = self._round(point)
        is_coarse = self.space.grid != FloatGrid(flat.dtype)
        may_wait = exact or self.region.may_wait
        if not self.region.is_box and (is_coarse or may_wait):
            fits = self._is_within_eps(flat)
            if not (may_wait and fits.all()):
                flat = self._shrink(point, fits)
        return self._stored(flat)

    def point(self, inputs: Tensor) -> Tensor:
        """Return the points at which these inputs lie."""
        return self._move(inputs.flatten(1).to(self.clean))

    def pull_back(self, gradient: Tensor) -> Tensor:
        """Return a gradient with respect to inputs as one with respect to points."""
        flat = gradient.flatten(1).to(self.clean.dtype)
        return flat if self.space.std is None else flat / self.space.std

    def admits(self, inputs: Tensor) -> Tensor:
        """Return which inputs are finite, inside the bounds and the mask, and within eps."""
        flat = inputs.flatten(1).to(self.clean)
        is_in_box = (flat.clamp(self.floor, self.ceiling) == flat).all(1)
        return is_in_box & self._is_within_eps(flat)

    def _stored(self, flat: Tensor) -> Tensor:
        return flat.to(self.space.dtype).view(-1, *self.space.shape)

    def _move(self, flat: Tensor) -> Tensor:
        moved = flat - self.clean
        return moved if self.space.std is None else moved.mul_(self.space.std)

    def _round(self, point: Tensor) -> Tensor:
        moved = self.clean + (point if self.space.std is None else point / self.space.std)
        return self.space.grid.nearest(moved).clamp_(self.floor, self.ceiling)

    def _is_within_eps(self, flat: Tensor) -> Tensor:
        return self.region.contains(self._move(flat), self.space.slack)

    def _shrink(self, point: Tensor, fits: Tensor) -> Tensor:
        """Bisect for the longest share of each move that is still within eps once rounded."""

        def fits_at(share: Tensor) -> Tensor:
            return self._is_within_eps(self._round(point * share))

        return self._round(point * longest_share(fits, point.dtype, fits_at))


def longest_share(fits: Tensor, dtype: torch.dtype, fits_at: Callable[[Tensor], Tensor]) -> Tensor:
    """Bisect for a long share of each move that fits. It is 1 where ``fits``, and at worst 0."""
    low = fits[..., None].to(dtype)
    high = torch.ones_like(low)
    for _ in range(SHRINK_ROUNDS):
        middle = (low + high) / 2
        fits = fits_at(middle)[..., None]
        low, high = middle.where(fits, low), high.where(fits, middle)
    return low


@dataclass(frozen=True)
class FeasibleSet:
    """The feasible inputs around each of N samples. ``Threat.around`` makes one.

    Attributes:
        space: What the samples share.
        x: The samples, as the user gave them. They are never written to.
        eps: ``[N, 1]``, or for a box the shape of ``x``.
        mask: The shape of ``x``, with 0 where a feature must not change, or None.
    """

    space: Space
    x: Tensor
    eps: Tensor
    mask: Tensor | None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def kind(self) -> type[Region]:
        """The geometry."""
        return self.space.kind

    @property
    def shape(self) -> torch.Size:
        """The shape of one sample."""
        return self.space.shape

    @property
    def allows_change(self) -> bool:
        """Whether there may be anything to search."""
        return bool(self.eps.any()) or self.space.changes_categories

    @property
    def is_small(self) -> bool:
        """Whether all the samples may lie on the device at once, several times over."""
        return self.x.numel() <= RESIDENT_VALUES

    @property
    def home(self) -> torch.device:
        """Where to keep a point or an example for every sample."""
        return self.space.device if self.is_small else self.x.device

    @property
    def batch_layout(self) -> Hashable:
        """A key that is equal for sets whose samples can share a batch."""
        return self.space, layout(self.eps), self.mask is None

    def batch(self, samples: Tensor | None = None) -> FeasibleBatch:
        """Return the set for the given sample numbers, or for all, on the model's device."""
        if not self.is_small:
            return (self if samples is None else select(self, samples))._on_device()
        if samples is None or torch.equal(samples, torch.arange(len(self), device=HOST)):
            return self._resident.rows(len(self))
        return self._resident.select(samples)

    def with_radius(self, eps: Tensor) -> "FeasibleSet":
        """Return the set with another radius for each sample."""
        return replace(self, eps=eps.reshape(len(self), 1))

    def on_levels(self, levels: int) -> "FeasibleSet":
        """Return the part of the set that lies on evenly spaced levels, as 8-bit images do."""
        return replace(self, space=self.space.on_levels(levels))

    @cached_property
    def _resident(self) -> Buffers[FeasibleBatch]:
        return Buffers([self._on_device()], self.space.device)

    def _on_device(self) -> FeasibleBatch:
        def flat(values: Tensor) -> Tensor:
            # A copy, since autograd cannot keep a tensor that was made in inference mode.
            values = values.to(self.space.low.dtype, copy=True).flatten(1).contiguous()
            return upload(values, self.space.device)

        mask = None if self.mask is None else flat(self.mask)
        return self.space.around(flat(self.x), flat(self.eps), mask)
