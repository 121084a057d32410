"""What L0 and the patch have in common: they limit which pixels change, and not by how much."""

import math
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.regions.region import Region
from fw_plugins.errors import InputError

P = TypeVar("P", bound="PixelRegion")

# An axis this short holds channels, which are not each other's neighbours.
MOST_CHANNELS = 4
# A weight that decides only between pixels that gain nothing.
TIE_BREAK = 1e-30


def channel_axis(shape: torch.Size) -> int | None:
    """Return the axis of one sample that holds a pixel's channels, or None if it has no such axis.

    A sample with three or more axes has channels: on its first short axis, or else on its first.
    """
    if len(shape) < 3:
        return None
    return next((axis for axis, size in enumerate(shape) if size <= MOST_CHANNELS), 0)


def top_scores(scores: Tensor, count: Tensor) -> Tensor:
    """Flag the highest of the ``[..., B, N]`` scores, with a ``[B, 1]`` count for each row."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    fits = torch.arange(1, scores.shape[-1] + 1, device=scores.device) <= count
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order, fits.expand_as(order))


@dataclass(frozen=True)
class PixelRegion(Region):
    """The points that change only an allowed set of pixels, each to any value within the bounds.

    A pixel is one position with all its channels, or in a table one column. ``eps`` counts pixels,
    and its fraction is ignored. A subclass says which sets are allowed, in ``norm`` and ``select``.

    Attributes:
        shape: The shape of one sample.
    """

    shape: torch.Size

    is_convex = False
    radius_step = 1

    @abstractmethod
    def select(self, scores: Tensor) -> Tensor:
        """Flag the allowed set of pixels with the highest sum of ``[..., B, pixels]`` scores."""

    @abstractmethod
    def select_wider(self, scores: Tensor, factor: Tensor) -> Tensor:
        """Flag the best pixels for a ``[B, 1]`` factor times as many such sets. 1 is ``select``."""

    @classmethod
    def reach(cls, eps: Tensor) -> Tensor:
        return torch.zeros_like(eps).masked_fill_(eps >= 1, torch.inf)

    @classmethod
    def rounded_down(cls, eps: Tensor) -> Tensor:
        return eps.floor()

    @classmethod
    def around(
        cls: type[P],
        clean: Tensor,
        eps: Tensor,
        lower: Tensor,
        upper: Tensor,
        shape: torch.Size,
        options: Hashable,
    ) -> P:
        return cls(eps, lower, upper, shape).resized(eps)

    @classmethod
    def require_settings(cls, eps: Tensor, width: float) -> None:
        if len(fractions := eps[eps % 1 != 0]):
            raise InputError(
                f"With norm={cls.name!r}, eps counts pixels or columns, so it must be a whole "
                f"number, but is {float(fractions[0]):.4g}. Give one, such as eps=3."
            )
        if width == math.inf:
            raise InputError(
                f"With norm={cls.name!r}, a value that changes may go anywhere within the bounds, "
                "so they must be finite. Give bounds=(low, high), as numbers or for each feature."
            )

    @classmethod
    def covering_radius(cls, widths: Tensor) -> float:
        return float(widths.shape[1])

    @property
    def pixel_count(self) -> int:
        """The number of pixels in one sample."""
        before, _, after = self._axes
        return before * after

    @property
    def _axes(self) -> tuple[int, int, int]:
        """The sizes before the channels, of the channels, and after them."""
        if (axis := channel_axis(self.shape)) is None:
            return 1, 1, self.shape.numel()
        return self.shape[:axis].numel(), self.shape[axis], self.shape[axis + 1 :].numel()

    def by_pixel(self, values: Tensor) -> Tensor:
        """Add up ``[..., D]`` values over each pixel's channels."""
        return torch.unflatten(values, -1, self._axes).sum(-2).flatten(-2)

    def by_value(self, of_pixels: Tensor) -> Tensor:
        """Repeat ``[..., pixels]`` values for each channel, which gives ``[..., D]``."""
        before, _, after = self._axes
        repeated = torch.unflatten(of_pixels, -1, (before, 1, after))
        return repeated.expand(*of_pixels.shape[:-1], *self._axes).flatten(-3)

    def changed(self, point: Tensor) -> Tensor:
        """Flag the pixels that a point changes."""
        return self.by_pixel(point != 0) > 0

    def corner(self, direction: Tensor, point: Tensor) -> Tensor:
        """Return the corner of the bounds that a direction points to. Its zeros keep ``point``."""
        return self.upper.where(direction > 0, self.lower.where(direction < 0, point))

    def gains(self, direction: Tensor) -> Tensor:
        """Return what each pixel adds to a linear function by moving from zero to its corner."""
        return self.by_pixel(torch.maximum(direction * self.upper, direction * self.lower))

    def weights(self, point: Tensor) -> Tensor:
        """Return how far a point moves each pixel, as a share of the farthest that it can move."""
        farthest = self.by_pixel(self.upper.maximum(-self.lower))
        return (self.by_pixel(point.abs()) / farthest).nan_to_num_(0, 0, 0)

    def scores(self, direction: Tensor, point: Tensor) -> Tensor:
        """Return the gains. Of pixels that gain nothing, those that ``point`` moves come first."""
        return self.gains(direction) + TIE_BREAK * self.weights(point)

    def everywhere(self: P) -> P:
        """Return the region in which all the pixels may change at once."""
        return replace(self, eps=torch.full_like(self.eps, self.covering_radius(self.lower)))

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        chosen = self.select(self.scores(direction, point))
        return self.corner(direction, point) * self.by_value(chosen)

    def contains(self, point: Tensor, slack: float = 0.0) -> Tensor:
        """Return whether each point is a member. Even the least change to a pixel counts."""
        return (self.norm(point) <= self.eps)[..., 0]

    def pull_inside(self, point: Tensor) -> Tensor:
        """Keep the allowed pixels that ``point`` moves the farthest. A member stays as it is."""
        point = point.clamp(self.lower, self.upper)
        is_member = self.contains(point)[..., None]
        if self.may_wait and is_member.all():
            return point
        return point * self.by_value(self.select(self.weights(point)) | is_member)

    def along(self, direction: Tensor) -> Tensor:
        return self.farthest(direction)

    def projected_step(self, point: Tensor, direction: Tensor, size: float) -> Tensor:
        """eps is no length here: step towards the vertex, and keep the largest moves."""
        return self.pull_inside(point + size * self.farthest(direction))

    def random_move(self, noise: Tensor) -> Tensor:
        return self.along(noise.to(self.lower))  # whose sizes choose the pixels

    def steer(
        self, mean: Tensor, gradient: Tensor, momentum: float, step: Tensor, size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A mixture of vertices would leave half-changed pixels, so mix the gradients instead."""
        return mean.add_(functional.normalize(gradient, dim=1, eps=1e-30)), torch.ones_like(size)

    def random_point(self, seed: Tensor) -> Tensor:
        shares = uniform(seed, self.lower.shape[1]).to(self.lower)
        chosen = self.select(self._random_scores(derive(seed, 0)))
        return self.lower.lerp(self.upper, shares) * self.by_value(chosen)

    def add_move(self, point: Tensor, direction: Tensor, share: Tensor) -> Tensor:
        """Move towards the corner, half of the time all the way. The new pixels replace others."""
        move = self.corner(direction, 0 * point) * direction.abs().where(share < 0.5, 1.0)
        chosen = self.select(self.weights(point) + 2 * self.changed(move))
        return (point + move) * self.by_value(chosen)

    def _random_scores(self, seed: Tensor) -> Tensor:
        """Return a number between 0 and 1 for each pixel, or 0 for one that cannot change."""
        return uniform(seed, self.pixel_count).to(self.lower) * self.changed(
            self.upper - self.lower
        )

    def random_corner(self, seed: Tensor) -> Tensor:
        """Return a corner of the bounds. Of a value's two, the farther is the likelier."""
        middle = (self.upper + self.lower) / (self.upper - self.lower)
        return self.upper.where(symmetric(seed, self.lower.shape[1]) < middle, self.lower)
