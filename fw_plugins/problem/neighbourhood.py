"""The inputs that an attacker may choose around one batch of samples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.regions import NORM_TOLERANCE, Region
from fw_plugins.core.tensors import select
from fw_plugins.problem.grids import Grid

SHRINK_ROUNDS = 12


@dataclass(frozen=True)
class Neighbourhood:
    """Maps points of ``region``, which are flat perturbations in eps's units, to model inputs."""

    region: Region
    clean: Tensor
    floor: Tensor
    ceiling: Tensor
    std: Tensor | None
    grid: Grid
    slack: float
    """Float error in a distance between two values of the grid."""
    shape: torch.Size
    dtype: torch.dtype

    def __getitem__(self, rows: Tensor) -> "Neighbourhood":
        clean, floor, ceiling = (
            part.index_select(0, rows) for part in (self.clean, self.floor, self.ceiling)
        )
        region = select(self.region, rows)
        return replace(self, region=region, clean=clean, floor=floor, ceiling=ceiling)

    def inputs(self, point: Tensor) -> Tensor:
        """The storable input at ``point``. The search sees these, so rounding undoes no success."""
        flat = self._round(point)
        if self.region.name != "Linf" and not (fits := self._within_eps(flat)).all():
            flat = self._shrink(point, fits)
        return flat.to(self.dtype).view(-1, *self.shape)

    def rounded_inputs(self, point: Tensor) -> Tensor:
        """Without the wait to learn whether rounding took an L2 or L1 move just beyond eps."""
        return self._round(point).to(self.dtype).view(-1, *self.shape)

    def point(self, inputs: Tensor) -> Tensor:
        moved = inputs.flatten(1).to(self.clean) - self.clean
        return moved if self.std is None else moved * self.std

    def pull_back(self, gradient: Tensor) -> Tensor:
        """A gradient with respect to inputs, as one with respect to points."""
        flat = gradient.flatten(1).to(self.clean.dtype)
        return flat if self.std is None else flat / self.std

    def admits(self, inputs: Tensor) -> Tensor:
        """Finite, inside the bounds and the mask, and within eps."""
        flat = inputs.flatten(1).to(self.clean)
        return ((self.floor <= flat) & (flat <= self.ceiling)).all(1) & self._within_eps(flat)

    def _round(self, point: Tensor) -> Tensor:
        moved = self.clean + (point if self.std is None else point / self.std)
        return self.grid.nearest(moved).clamp_(self.floor, self.ceiling)

    def _within_eps(self, flat: Tensor) -> Tensor:
        limit = self.region.eps.amax(1) * (1 + NORM_TOLERANCE) + self.slack
        return self.region.norm(self.point(flat))[:, 0] <= limit

    def _shrink(self, point: Tensor, fits: Tensor) -> Tensor:
        """Bisect for the longest share of each move that is still within eps once rounded."""
        low = fits[:, None].to(point.dtype)
        high = torch.ones_like(low)
        for _ in range(SHRINK_ROUNDS):
            middle = (low + high) / 2
            fits = self._within_eps(self._round(point * middle))[:, None]
            low, high = middle.where(fits, low), high.where(fits, middle)
        return self._round(point * low)
