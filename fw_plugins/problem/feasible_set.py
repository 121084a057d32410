"""The inputs that an attacker may choose around a batch of samples."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fw_plugins.core.regions import NORM_TOLERANCE, REGIONS, Norm, Region
from fw_plugins.problem.grids import FloatGrid, Grid

SHRINK_ROUNDS = 12


class Space(NamedTuple):
    """What all samples share. Bounds are in the model's units, and ``std`` leads to eps's."""

    norm: Norm
    low: Tensor
    high: Tensor
    std: Tensor | None
    grid: Grid
    slack: float
    """Float error in a distance between two values of the grid."""
    shape: torch.Size
    dtype: torch.dtype

    def around(self, clean: Tensor, eps: Tensor, mask: Tensor | None = None) -> "FeasibleSet":
        reach = eps if self.std is None else eps / self.std
        if mask is not None:
            reach = reach * mask
        floor, ceiling = (
            self.grid.farthest(clean, limit, reach)
            for limit in (
                (clean - reach).clamp_(self.low, clean),
                (clean + reach).clamp_(max=self.high).clamp_(min=clean),
            )
        )
        lower, upper = (floor - clean).clamp_max_(0), (ceiling - clean).clamp_min_(0)
        if self.std is not None:
            lower, upper = lower * self.std, upper * self.std
        region = REGIONS[self.norm].within(eps, lower, upper)
        return FeasibleSet(self, region, clean, floor, ceiling, mask)


@dataclass(frozen=True)
class FeasibleSet:
    """Maps points of ``region``, which are flat perturbations in eps's units, to model inputs."""

    space: Space
    region: Region
    clean: Tensor
    floor: Tensor
    ceiling: Tensor
    mask: Tensor | None

    def widened(self, factor: Tensor | float) -> "FeasibleSet":
        return self.space.around(self.clean, self.region.eps * factor, self.mask)

    def inputs(self, point: Tensor, *, exact: bool = False) -> Tensor:
        """The storable inputs at ``point``. A search sees these, so rounding undoes no success.

        Rounding can take an L2 or L1 move beyond eps. With floats of full width that is so rare
        that, on a device, only an ``exact`` call waits to find out.
        """
        flat = self._round(point)
        is_coarse = self.space.grid != FloatGrid(flat.dtype)
        may_wait = exact or self.region.may_wait
        if self.space.norm != "Linf" and (is_coarse or may_wait):
            fits = self._within_eps(flat)
            if not (may_wait and fits.all()):
                flat = self._shrink(point, fits)
        return flat.to(self.space.dtype).view(-1, *self.space.shape)

    def point(self, inputs: Tensor) -> Tensor:
        return self._move(inputs.flatten(1).to(self.clean))

    def pull_back(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to inputs, as one with respect to points."""
        flat = gradient.flatten(1).to(self.clean.dtype)
        return flat if self.space.std is None else flat / self.space.std

    def admits(self, inputs: Tensor) -> Tensor:
        """Finite, inside the bounds and the mask, and within eps."""
        flat = inputs.flatten(1).to(self.clean)
        excess = flat.clamp(self.floor, self.ceiling).sub_(flat).abs_().amax(1)
        return (excess == 0) & self._within_eps(flat)

    def _move(self, flat: Tensor) -> Tensor:
        moved = flat - self.clean
        return moved if self.space.std is None else moved.mul_(self.space.std)

    def _round(self, point: Tensor) -> Tensor:
        moved = self.clean + (point if self.space.std is None else point / self.space.std)
        return self.space.grid.nearest(moved).clamp_(self.floor, self.ceiling)

    def _within_eps(self, flat: Tensor) -> Tensor:
        limit = self.region.eps.amax(1) * (1 + NORM_TOLERANCE) + self.space.slack
        return self.region.norm(self._move(flat))[..., 0] <= limit

    def _shrink(self, point: Tensor, fits: Tensor) -> Tensor:
        """Bisect for the longest share of each move that is still within eps once rounded."""
        low = fits[..., None].to(point.dtype)
        high = torch.ones_like(low)
        for _ in range(SHRINK_ROUNDS):
            middle = (low + high) / 2
            fits = self._within_eps(self._round(point * middle))[..., None]
            low, high = middle.where(fits, low), high.where(fits, middle)
        return self._round(point * low)
