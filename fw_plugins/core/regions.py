"""Feasible sets: a norm ball around zero, cut by a box. One set per row of a ``[B, D]`` batch.

Points may also be ``[W, B, D]``: several for each set.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

import torch
from torch import Tensor

Norm = Literal["Linf", "L2", "L1"]
R = TypeVar("R", bound="Region")

# Room for the rounding in a float32 sum over a large image.
NORM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Region(ABC):
    """The points with ``norm <= eps`` and ``lower <= point <= upper``."""

    eps: Tensor
    lower: Tensor
    upper: Tensor
    may_wait: bool = True
    """Let the oracle read values back and stop early. That suits a CPU, and stalls a GPU."""

    name: ClassVar[Norm]

    @classmethod
    def within(cls: type[R], eps: Tensor, lower: Tensor, upper: Tensor) -> R:
        """Cut a ball by a box that holds zero. Sides may be infinite; a mask sets both to zero."""
        return cls(eps, lower.maximum(-eps), upper.minimum(eps), may_wait=eps.device.type == "cpu")

    @abstractmethod
    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        """The oracle: a maximiser of ``<v, direction>``. A zero direction returns ``point``."""

    @abstractmethod
    def norm(self, point: Tensor) -> Tensor:
        """Each row's length, ``[B, 1]``."""

    def contains(self, point: Tensor) -> Tensor:
        in_box = ((self.lower <= point) & (point <= self.upper)).all(-1)
        return in_box & (self.norm(point) <= self.eps.amax(-1, True) * (1 + NORM_TOLERANCE))[..., 0]

    def pull_inside(self, point: Tensor) -> Tensor:
        """A member close to ``point``, which may come from a larger region."""
        point = point.clamp(self.lower, self.upper)
        length, eps = self.norm(point), self.eps.amax(-1, True)
        return point * torch.where(length > eps, eps / length, 1.0)

    def farthest(self, direction: Tensor) -> Tensor:
        """The oracle's vertex as seen from the centre."""
        return self.vertex(direction, torch.zeros_like(direction))


class LinfRegion(Region):
    """``eps`` may also be ``[B, D]``: a radius per coordinate."""

    name = "Linf"

    def norm(self, point: Tensor) -> Tensor:
        return point.abs().amax(-1, keepdim=True)

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        # A move longer than the box lands on its corner, and a zero sign does not move.
        signs = direction.sign()
        moved = torch.addcmul(point, signs, self.eps, value=3, out=signs)
        return moved.clamp_(self.lower, self.upper)


class L2Region(Region):
    name = "L2"

    def norm(self, point: Tensor) -> Tensor:
        return point.square().sum(-1, keepdim=True).sqrt()

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        """``clamp(scale * direction)``, with the scale that makes its norm ``eps``."""
        peak = direction.amax(-1, keepdim=True).maximum(-direction.amin(-1, keepdim=True))
        direction = direction / peak.clamp_min(torch.finfo(direction.dtype).tiny)
        vertex = self._by_newton(direction) if self.may_wait else self._by_sorting(direction)
        return vertex.addcmul_(point, (peak == 0).to(point.dtype))

    def _by_sorting(self, direction: Tensor) -> Tensor:
        """Take the coordinates as clamped in the order in which they meet the box.

        Each guess at their number gives a scale that is not too large, and the right one is exact.
        """
        room = self.upper.where(direction > 0, -self.lower)
        order = (room / direction.abs()).nan_to_num(torch.inf).argsort(-1)
        clamped = torch.nn.functional.pad(room.gather(-1, order).square()[..., :-1], (1, 0)).cumsum(
            -1
        )
        free = direction.gather(-1, order).square().flip(-1).cumsum(-1).flip(-1)
        limits = torch.finfo(direction.dtype)
        scales = (self.eps.square() - clamped).clamp_min(0).sqrt() / free.clamp_min(
            limits.tiny
        ).sqrt()
        return self.pull_inside(direction * scales.amax(-1, keepdim=True))

    def _by_newton(self, direction: Tensor) -> Tensor:
        """The squared norm is concave and piecewise linear in ``scale**2``.

        So Newton's method climbs to the exact answer from below, in a few rounds.
        """
        limits = torch.finfo(direction.dtype)
        budget = self.eps.square()
        scale = self.eps / self.norm(direction).clamp_min(limits.tiny**0.5)
        wanted, vertex, squares = (torch.empty_like(direction) for _ in range(3))
        unclamped = torch.ones_like(scale)
        for _ in range(direction.shape[-1] + 1):
            torch.clamp(torch.mul(direction, scale, out=wanted), self.lower, self.upper, out=vertex)
            unspent = budget - torch.mul(vertex, vertex, out=squares).sum(-1, keepdim=True)
            short = unspent > 32 * limits.eps * budget
            if not (short & (unclamped > 0)).any():
                break
            unclamped = squares.mul_(wanted.eq_(vertex)).sum(-1, keepdim=True)
            short &= unclamped > 0
            growth = ((unspent + unclamped).sqrt() / unclamped.sqrt()).where(short, 1.0)
            scale = (scale * growth).clamp_max(limits.max)
        return vertex


class L1Region(Region):
    name = "L1"

    def norm(self, point: Tensor) -> Tensor:
        return point.abs().sum(-1, keepdim=True)

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        corner = (direction.sign() * self.eps).clamp_(self.lower, self.upper)
        priority = direction.abs()
        stays = priority.amax(-1, keepdim=True) == 0
        return self._spend(corner, priority).addcmul_(point, stays.to(point.dtype))

    def pull_inside(self, point: Tensor) -> Tensor:
        # Keep the largest moves whole: scaling them all down would undo a sparse attack.
        point = point.clamp(self.lower, self.upper)
        return self._spend(point, point.abs())

    def _spend(self, moves: Tensor, priority: Tensor) -> Tensor:
        """Grant ``moves`` in order of priority until ``eps`` is used up."""
        priority = priority * moves.sign().abs_()
        width = moves.shape[-1]
        # Few coordinates use up a usual budget, and topk is far cheaper than a full sort.
        count = min(64, width) if self.may_wait else width
        while True:
            ranked, columns = priority.topk(count, dim=-1)
            chosen = moves.gather(-1, columns)
            spent = chosen.abs().cumsum(-1)
            if count == width or ((spent[..., -1:] >= self.eps) | (ranked[..., -1:] == 0)).all():
                break
            count = min(4 * count, width)
        left = (self.eps - torch.nn.functional.pad(spent[..., :-1], (1, 0))).clamp_min(0)
        return torch.zeros_like(moves).scatter_(-1, columns, chosen.clamp(-left, left))


REGIONS: dict[str, type[Region]] = {kind.name: kind for kind in (LinfRegion, L2Region, L1Region)}
