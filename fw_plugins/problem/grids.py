"""The values that an example can take once it is stored: floats, 8-bit levels or whole numbers."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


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
