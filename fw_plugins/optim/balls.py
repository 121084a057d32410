"""The core's regions without a box, over a list of tensors that are never joined into one.

Joining a network's weights would cost more than the step itself. These oracles minimise.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

CACHED_VALUES = 2**17


def length(tensors: list[Tensor], order: float) -> Tensor:
    """Return the norm of all the tensors together, in at least single precision."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    if tensors[0].is_cpu:  # where torch's norm is slow, and loses digits on a large tensor
        parts = [_cpu_length(tensor.to(wide), order) for tensor in tensors]
    else:
        parts = list(torch._foreach_norm(tensors, order, dtype=wide))
    together = torch.stack([part.to(parts[0].device) for part in parts])
    norm: Tensor = torch.linalg.vector_norm(together, order)
    return norm


def _cpu_length(tensor: Tensor, order: float) -> Tensor:
    flat = _as_stored(tensor).reshape(-1)
    if order == 2:
        return flat.dot(flat).sqrt()
    return flat.abs().sum() if order == 1 else torch.stack(flat.aminmax()).abs().max()


def _as_stored(tensor: Tensor) -> Tensor:
    """Put the axes in memory order, so that channels-last weights flatten without a copy."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _blocks(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Yield views that stay in a CPU's cache from one operation to the next."""
    for tensor in tensors:
        yield from torch.atleast_1d(tensor).chunk(-(-tensor.numel() // CACHED_VALUES))


class Ball(ABC):
    """A norm ball around zero, with the order of its norm and that of the dual norm."""

    order: ClassVar[float]
    dual_order: ClassVar[float]

    @abstractmethod
    def mix(self, points: list[Tensor], slopes: list[Tensor], radius: float, rate: float) -> None:
        """Set ``x <- x + rate (v - x)`` in place. Where there is no slope, nothing moves."""

    def move_inside(self, points: list[Tensor], radius: float) -> None:
        """Bring the tensors into the ball, in place."""
        if (size := float(length(points, self.order))) > radius:
            torch._foreach_mul_(points, radius / size)

    def radius_left(self, radius: float, fixed: list[Tensor]) -> float:
        """Return the room for the other tensors, when ``fixed`` ones share the ball."""
        if not fixed or self.order == torch.inf:
            return radius
        taken = float(length(fixed, self.order))
        return float(max(radius**self.order - taken**self.order, 0.0) ** (1 / self.order))

    def gap(self, points: list[Tensor], slopes: list[Tensor], radius: float) -> float:
        """Return what a linear model of the loss says is left to gain within the ball."""
        pairs = zip(points, slopes, strict=True)
        dots = (float((x * g).cpu().sum(dtype=torch.float64)) for x, g in pairs)
        return sum(dots) + radius * float(length(slopes, self.dual_order))


class L2Ball(Ball):
    """The Euclidean ball, whose vertex lies against the slope."""

    order = dual_order = 2

    def mix(self, points: list[Tensor], slopes: list[Tensor], radius: float, rate: float) -> None:
        steepness = length(slopes, 2)
        moves = steepness > 0
        scale = (-rate * radius / steepness).where(moves, 0.0)
        torch._foreach_mul_(points, 1 - rate * moves.to(scale.dtype))
        torch._foreach_addcmul_(points, slopes, [scale.to(point.device) for point in points])


class LinfBall(Ball):
    """Every weight lies within the radius."""

    order, dual_order = torch.inf, 1

    def move_inside(self, points: list[Tensor], radius: float) -> None:
        torch._foreach_clamp_min_(points, -radius)
        torch._foreach_clamp_max_(points, radius)

    def mix(self, points: list[Tensor], slopes: list[Tensor], radius: float, rate: float) -> None:
        if points[0].is_cpu:
            for point, slope in zip(_blocks(points), _blocks(slopes), strict=True):
                vertex = slope.sign()
                torch.add(point, vertex, alpha=-3 * radius, out=vertex).clamp_(-radius, radius)
                point.lerp_(vertex, rate)
            return
        vertices = torch._foreach_add(points, torch._foreach_sign(slopes), alpha=-3 * radius)
        torch._foreach_clamp_min_(vertices, -radius)
        torch._foreach_clamp_max_(vertices, radius)
        torch._foreach_lerp_(points, vertices, rate)


class L1Ball(Ball):
    """The ball whose vertex moves only the weight with the steepest slope."""

    order, dual_order = 1, torch.inf

    def mix(self, points: list[Tensor], slopes: list[Tensor], radius: float, rate: float) -> None:
        peaks = [length([slope], torch.inf).to(slopes[0].device) for slope in slopes]
        peak, steepest = torch.stack(peaks).max(0)
        if peak == 0:
            return
        point, slope = points[steepest], slopes[steepest]
        place = torch.unravel_index(slope.abs().argmax(), slope.shape) if slope.ndim else ()
        torch._foreach_mul_(points, 1 - rate)
        point[place] -= rate * radius * slope[place].sign()


BALLS: dict[str, Ball] = {"L2": L2Ball(), "Linf": LinfBall(), "L1": L1Ball()}
