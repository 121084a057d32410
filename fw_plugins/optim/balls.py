"""The core's regions without a box, over a list of tensors that are never joined into one.

Joining a network's weights would cost more than the step itself. These oracles minimise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

CACHED_VALUES = 2**17
# The spectral oracle brings every singular value above this share of the Frobenius norm to within
# this error of 1. Smaller ones add little to the gap, and are only scaled up.
SMALLEST_SINGULAR_VALUE, POLAR_ERROR = 1e-3, 0.02
# Its steps allow for singular values that rounding has lifted by this factor.
ROUNDING_ROOM = 1.01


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
    looks_ahead: ClassVar[bool] = False
    """Whether its direction is Nesterov's, in which the newest gradient counts twice."""

    def size(self, points: list[Tensor]) -> float:
        """Return the norm of all the tensors together."""
        return float(length(points, self.order))

    def dual_size(self, slopes: list[Tensor]) -> float:
        """Return their dual norm."""
        return float(length(slopes, self.dual_order))

    @abstractmethod
    def mix(self, points: list[Tensor], slopes: list[Tensor], radius: float, rate: float) -> None:
        """Set ``x <- x + rate (v - x)`` in place. Where there is no slope, nothing moves."""

    def move_inside(self, points: list[Tensor], radius: float) -> None:
        """Bring the tensors into the ball, in place."""
        if (size := self.size(points)) > radius:
            torch._foreach_mul_(points, radius / size)

    def radius_left(self, radius: float, fixed: list[Tensor]) -> float:
        """Return the room for the other tensors, when ``fixed`` ones share the ball."""
        if not fixed or self.order == torch.inf:
            return radius
        taken = self.size(fixed)
        return float(max(radius**self.order - taken**self.order, 0.0) ** (1 / self.order))

    def gap(self, points: list[Tensor], slopes: list[Tensor], radius: float) -> float:
        """Return what a linear model of the loss says is left to gain within the ball."""
        pairs = zip(points, slopes, strict=True)
        dots = (float((x * g).cpu().sum(dtype=torch.float64)) for x, g in pairs)
        return sum(dots) + radius * self.dual_size(slopes)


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


class SpectralBall(Ball):
    """No matrix stretches any vector by more than the radius. A filter counts as ``[out, rest]``.

    The vertex for a slope ``U S V^T`` is ``-radius U V^T``. A step towards it is the optimizer Muon
    (Jordan et al., 2024) with weight decay.
    """

    order, dual_order = torch.inf, 1  # of the singular values
    looks_ahead = True

    def size(self, points: list[Tensor]) -> float:
        return super().size(list(map(_singular_values, points)))

    def dual_size(self, slopes: list[Tensor]) -> float:
        return super().dual_size(list(map(_singular_values, slopes)))

    def move_inside(self, points: list[Tensor], radius: float) -> None:
        for point in points:
            super().move_inside([point], radius)

    def mix(self, points: list[Tensor], slopes: list[Tensor], radius: float, rate: float) -> None:
        alike: dict[object, list[int]] = {}
        for number, point in enumerate(points):
            alike.setdefault((point.shape, point.dtype, point.device), []).append(number)
        for numbers in alike.values():  # which share their launches
            own = [points[number] for number in numbers]
            stacked = torch.stack([slopes[number] for number in numbers])
            matrices = stacked.reshape(len(own), *_as_matrix(own[0]).shape)
            vertices = polar(matrices).to(stacked).reshape(stacked.shape) * -radius
            has_slope = matrices.any((1, 2)).view(-1, *[1] * own[0].ndim)
            torch._foreach_lerp_(own, vertices.where(has_slope, torch.stack(own)).unbind(), rate)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1)


def _singular_values(tensor: Tensor) -> Tensor:
    matrix = _as_matrix(tensor).to("cpu", torch.float64)
    values: Tensor = torch.linalg.svdvals(matrix) if matrix.isfinite().all() else matrix
    return values


def polar(matrices: Tensor) -> Tensor:
    """Return ``U V^T`` for each of a batch of matrices ``U S V^T``, by matrix products alone.

    These are Newton-Schulz steps, each scaled to the range that the singular values have reached
    (Chen and Chow, 2014). None of them lifts a singular value above 1, so a vertex is in the ball.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return polar(matrices.mT).mT
    x = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
    # In two parts, since the squares of a faint gradient would underflow.
    x = x / x.abs().amax((1, 2), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1)
    x = x if x.is_cpu else x.half()  # which a GPU multiplies ten times as fast
    low, high = SMALLEST_SINGULAR_VALUE, ROUNDING_ROOM
    while low < 1 - POLAR_ERROR:
        scale = math.sqrt(3 / (high**2 + high * low + low**2))
        x = torch.baddbmm(x, x @ x.mT, x, beta=1.5 * scale, alpha=-0.5 * scale**3)
        low = 1.5 * scale * low - 0.5 * (scale * low) ** 3
    return x * (1 - 2 * torch.finfo(x.dtype).eps)


BALLS: dict[str, Ball] = {
    "L2": L2Ball(),
    "Linf": LinfBall(),
    "L1": L1Ball(),
    "spectral": SpectralBall(),
}
