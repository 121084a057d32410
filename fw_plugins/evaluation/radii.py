"""Below its nearest example, at which radius the ensemble should meet a sample next."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

# The radius search is expected to end within this share of the smallest distance.
TOLERANCE = 0.02


class Radii(ABC):
    is_exact: ClassVar[bool] = False
    """The distances themselves are wanted, and not only their place among some radii."""

    @abstractmethod
    def highest(self, broken_at: Tensor) -> Tensor:
        """The largest radius of interest below the one at which a sample was broken, or 0."""

    @abstractmethod
    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        """The next radius for samples that the ensemble has broken ``breaks`` times so far."""

    def count_below(self, broken_at: Tensor) -> Tensor:
        return torch.zeros_like(broken_at, dtype=torch.long)


@dataclass(frozen=True)
class Listed(Radii):
    """From the top down, since a sample that is unbroken at one radius is so at all below it."""

    radii: tuple[float, ...]

    def highest(self, broken_at: Tensor) -> Tensor:
        return broken_at.new_tensor([0, *self.radii])[self.count_below(broken_at)]

    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        return self.highest(broken_at)

    def count_below(self, broken_at: Tensor) -> Tensor:
        return (broken_at.new_tensor(self.radii) < broken_at[:, None]).sum(1)


class Bisected(Radii):
    """Just below the example, then in growing strides while it still breaks, then by halves."""

    is_exact = True

    def highest(self, broken_at: Tensor) -> Tensor:
        return broken_at * (1 - TOLERANCE)

    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        stride = (TOLERANCE * 2.0 ** (breaks - 1).clamp_min(0)).clamp_max(0.5)
        halfway = (robust_up_to + broken_at) / 2
        return (broken_at * (1 - stride)).maximum(halfway).minimum(self.highest(broken_at))


class WholeBisected(Bisected):
    """The same among the whole numbers, for a radius that is a count."""

    def highest(self, broken_at: Tensor) -> Tensor:
        return super().highest(broken_at).floor()

    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        return super().next(broken_at, robust_up_to, breaks).floor().maximum(robust_up_to + 1)
