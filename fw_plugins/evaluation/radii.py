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
    def highest(self, fell: Tensor) -> Tensor:
        """The largest radius of interest below the one at which a sample ``fell``, or 0."""

    @abstractmethod
    def next(self, fell: Tensor, held: Tensor, falls: Tensor) -> Tensor:
        """For samples that ``held`` at a smaller radius than that, and have had some ``falls``."""

    def count_below(self, fell: Tensor) -> Tensor:
        return torch.zeros_like(fell, dtype=torch.long)


@dataclass(frozen=True)
class Listed(Radii):
    """From the top down, since a sample that withstands one radius withstands all below it."""

    radii: tuple[float, ...]

    def highest(self, fell: Tensor) -> Tensor:
        return fell.new_tensor([0, *self.radii])[self.count_below(fell)]

    def next(self, fell: Tensor, held: Tensor, falls: Tensor) -> Tensor:
        return self.highest(fell)

    def count_below(self, fell: Tensor) -> Tensor:
        return (fell.new_tensor(self.radii) < fell[:, None]).sum(1)


class Bisected(Radii):
    """Just below the example, then in growing strides for as long as it falls, then by halves."""

    is_exact = True

    def highest(self, fell: Tensor) -> Tensor:
        return fell * (1 - TOLERANCE)

    def next(self, fell: Tensor, held: Tensor, falls: Tensor) -> Tensor:
        stride = (TOLERANCE * 2.0 ** (falls - 1).clamp_min(0)).clamp_max(0.5)
        return (fell * (1 - stride)).maximum((held + fell) / 2).minimum(self.highest(fell))


class WholeBisected(Bisected):
    """The same among the whole numbers, for a radius that is a count."""

    def highest(self, fell: Tensor) -> Tensor:
        return super().highest(fell).floor()

    def next(self, fell: Tensor, held: Tensor, falls: Tensor) -> Tensor:
        return super().next(fell, held, falls).floor().maximum(held + 1)
