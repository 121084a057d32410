"""Regions: the geometry of a threat. This is the only code that knows a norm.

A region is a norm ball around zero, cut by a box. It holds one such set for each row of a
``[B, D]`` batch of perturbations. Points may also be ``[W, B, D]``: several for each set.

To add a norm, subclass ``Region`` with a ``name``, a ``norm`` and a ``vertex``. The other methods
have defaults that hold for any norm.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn.functional import pad

from fw_plugins.core.random import derive, uniform

Norm = str
"""The name of a region: "Linf", "L2" or "L1"."""

R = TypeVar("R", bound="Region")

REGIONS: dict[Norm, type["Region"]] = {}
"""Every kind of region, by its name. A subclass enters itself."""

# Room for the rounding in a float32 sum over a large image.
NORM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Region(ABC):
    """The points whose norm is at most ``eps``, and that lie between ``lower`` and ``upper``.

    Attributes:
        eps: ``[B, 1]``, the radius of each row.
        lower: ``[B, D]``, never above zero.
        upper: ``[B, D]``, never below zero.
    """

    eps: Tensor
    lower: Tensor
    upper: Tensor

    name: ClassVar[Norm]
    limit_in_words: ClassVar[str] = "the change may measure at most {eps}"
    """What the region allows. ``{value}`` stands for "pixel" or "feature"."""
    power: ClassVar[int | None] = None
    """The ``p`` of a region whose budget is ``sum(|move| ** p) <= eps ** p``."""
    is_box: ClassVar[bool] = False
    """No coordinate spends another's budget, and so each may have a radius of its own."""
    is_smooth: ClassVar[bool] = False
    """The vertex moves smoothly with the direction, so a tiny gap means that a search rests."""
    is_sparse: ClassVar[bool] = False
    """A vertex moves only a few coordinates."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            REGIONS[cls.name] = cls

    @abstractmethod
    def norm(self, point: Tensor) -> Tensor:
        """Return each point's length, ``[..., B, 1]``."""

    @abstractmethod
    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        """Return the member ``v`` that maximises ``<v, direction>``: the linear oracle.

        The result is a new tensor. Where the direction is zero, it equals ``point``.
        """

    @classmethod
    def reach(cls, eps: Tensor) -> Tensor:
        """Return how far a single coordinate can move within the radius ``eps``."""
        return eps

    @classmethod
    def within(cls: type[R], eps: Tensor, lower: Tensor, upper: Tensor) -> R:
        """Cut a ball by a box that holds zero. Sides may be infinite; a mask sets both to zero."""
        reach = cls.reach(eps)
        return cls(eps, lower.maximum(-reach), upper.minimum(reach))

    @classmethod
    def covering_radius(cls, widths: Tensor) -> float:
        """Return the radius that reaches all over a box with these ``[1, D]`` side lengths."""
        return float(cls(widths[:, :1], -widths, widths).norm(widths))

    @property
    def radius(self) -> Tensor:
        """``[B, 1]``, also where each coordinate has its own ``eps``."""
        return self.eps if self.eps.shape[-1] == 1 else self.eps.amax(-1, keepdim=True)

    @property
    def may_wait(self) -> bool:
        """Whether a loop may read values to stop early. That suits a CPU, and stalls a GPU."""
        return self.eps.is_cpu

    def resized(self: R, eps: Tensor) -> R:
        """Return the part of the region that lies within a smaller radius."""
        return self.within(eps, self.lower, self.upper)

    def contains(self, point: Tensor, slack: float = 0.0) -> Tensor:
        """Return whether each point lies in the ball, give or take rounding and ``slack``.

        The box is not tested here. A feasible set tests it on the model's own inputs, exactly.
        """
        limit = self.radius * (1 + NORM_TOLERANCE)
        return (self.norm(point) <= (limit + slack if slack else limit))[..., 0]

    def pull_inside(self, point: Tensor) -> Tensor:
        """Return a member close to ``point``, which may come from a larger region."""
        point = point.clamp(self.lower, self.upper)
        length = self.norm(point)
        return point * torch.where(length > self.radius, self.radius / length, 1.0)

    def farthest(self, direction: Tensor) -> Tensor:
        """Return the oracle's vertex as seen from the centre."""
        return self.vertex(direction, torch.zeros_like(direction))

    def along(self, direction: Tensor) -> Tensor:
        """Return the member that lies at the distance eps along ``direction``, cut by the box."""
        return (direction * (self.eps / self.norm(direction))).clamp_(self.lower, self.upper)

    def unit_step(self, direction: Tensor) -> Tensor:
        """Return the move of length 1 that projected gradient ascent takes along ``direction``."""
        return (direction / self.norm(direction)).nan_to_num(0, 0, 0)

    def growth_rate(self, direction: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
        """Return how fast the peak of ``<v, direction>`` grows with the radius, ``[B]``.

        Args:
            direction: The linear function.
            vertex: Where it peaks within ``radius``.
            radius: ``[B]``, at most this region's own.
        """
        free = direction * self._can_grow(direction, vertex)
        endless = torch.full_like(free, torch.inf)
        unit_ball = self.within(torch.ones_like(radius[:, None]), -endless, endless)
        return vecdot(unit_ball.farthest(free), free)  # type: ignore[no-any-return]

    def _can_grow(self, direction: Tensor, vertex: Tensor) -> Tensor:
        """Flag the coordinates that the data's bounds leave free. The ball's side is no bound."""
        room = self.upper.where(direction > 0, -self.lower)
        return (vertex.abs() < room) | (room >= self.reach(self.eps))

    def random_point(self, seed: Tensor) -> Tensor:
        """Return a member for each of the ``[B]`` seeds."""
        shares = uniform(seed, self.lower.shape[1]).to(self.lower)
        return self.pull_inside(self.lower.lerp(self.upper, shares))

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        """Return a member that differs from ``point`` mainly on a block, as Square tries them.

        Args:
            point: A member.
            block: +1 or -1 on the block's coordinates, and elsewhere 0.
            seed: One for each point.
        """
        length = _random_share(seed, point.dtype) * self.eps
        return self.pull_inside(point + block * (length / self.norm(block)))

    def add_move(self, point: Tensor, direction: Tensor, share: Tensor) -> Tensor:
        """Return ``point`` with a move along ``direction``, on coordinates where it is zero.

        The move gets the budget that is left, and at least a part of it all that grows with
        ``share``, a random number from 0 to 1. The result may still need ``pull_inside``.
        """
        power = self.power or 2
        used = (self.norm(point) / self.eps).nan_to_num(0) ** power
        given = (1 - used).maximum(share**4)
        point = point * ((1 - given) / used).nan_to_num(0).clamp_max(1) ** (1 / power)
        length = self.eps * given ** (1 / power)
        return point + direction * (length / self.norm(direction).clamp_min(1e-12))


def _random_share(seed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a share between 1/20 and 1 for each seed, even on a log scale."""
    share: Tensor = 20.0 ** -uniform(derive(seed, 0), 1).to(dtype)
    return share


class LinfRegion(Region):
    """Every coordinate may move by ``eps``, which may also be ``[B, D]``: a radius for each."""

    name = "Linf"
    limit_in_words = "each {value} may change by at most {eps}"
    is_box = True

    # The share of the random moves that stop short of eps, since a model need not be monotone.
    SHORT_MOVES = 0.2

    def norm(self, point: Tensor) -> Tensor:
        return point.abs().amax(-1, keepdim=True)

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        # A move longer than the box lands on its corner, and a zero sign does not move.
        signs = direction.sign()
        moved = torch.addcmul(point, signs, self.eps, value=3, out=signs)
        return moved.clamp_(self.lower, self.upper)

    def pull_inside(self, point: Tensor) -> Tensor:
        return point.clamp(self.lower, self.upper)

    def unit_step(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def growth_rate(self, direction: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
        rate: Tensor = vector_norm(direction * self._can_grow(direction, vertex), 1, dim=1)
        return rate

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        # Where the block already leans this way, turn it over: the query would teach nothing.
        unchanged = (self.vertex(block, point) - point).abs_().amax(-1, keepdim=True) == 0
        return self.vertex(block * (1 - 2 * unchanged.to(point.dtype)), point)

    def add_move(self, point: Tensor, direction: Tensor, share: Tensor) -> Tensor:
        return point + self.eps * direction.where(share < self.SHORT_MOVES, direction.sign())


class L2Region(Region):
    """The perturbation's Euclidean length is at most ``eps``."""

    name = "L2"
    limit_in_words = "the change may have a Euclidean length of at most {eps}"
    power = 2
    is_smooth = True

    # A device cannot stop early. Images need 2 to 5 rounds, and every round gives a member.
    DEVICE_ROUNDS = 8

    def norm(self, point: Tensor) -> Tensor:
        return point.square().sum(-1, keepdim=True).sqrt()

    def vertex(self, direction: Tensor, point: Tensor) -> Tensor:
        """Return ``clamp(scale * direction)``, with the scale that makes its norm ``eps``."""
        peak = direction.amax(-1, keepdim=True).maximum(-direction.amin(-1, keepdim=True))
        direction = direction / peak.clamp_min(torch.finfo(direction.dtype).tiny)
        return self._scaled_to_eps(direction).addcmul_(point, (peak == 0).to(point.dtype))

    def _scaled_to_eps(self, direction: Tensor) -> Tensor:
        """Find the scale by Newton's method.

        The squared norm is concave and piecewise linear in ``scale ** 2``, so the method climbs
        to the exact answer from below, without sorting.
        """
        limits = torch.finfo(direction.dtype)
        budget = self.eps.square()
        scale = self.eps / self.norm(direction).clamp_min(limits.tiny**0.5)
        wanted, vertex, squares = (torch.empty_like(direction) for _ in range(3))
        unclamped = torch.ones_like(scale)
        for _ in range(direction.shape[-1] + 1 if self.may_wait else self.DEVICE_ROUNDS):
            torch.clamp(torch.mul(direction, scale, out=wanted), self.lower, self.upper, out=vertex)
            unspent = budget - torch.mul(vertex, vertex, out=squares).sum(-1, keepdim=True)
            is_short = unspent > 32 * limits.eps * budget
            if self.may_wait and not (is_short & (unclamped > 0)).any():
                break
            unclamped = squares.mul_(wanted.eq_(vertex)).sum(-1, keepdim=True)
            is_short &= unclamped > 0
            growth = ((unspent + unclamped).sqrt() / unclamped.sqrt()).where(is_short, 1.0)
            scale = (scale * growth).clamp_max(limits.max)
        return vertex

    def growth_rate(self, direction: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
        is_free = self._can_grow(direction, vertex)
        # The free coordinates get all that the radius gains.
        leverage = (radius / vector_norm(vertex * is_free, dim=1)).nan_to_num(1.0, 1.0)
        rate: Tensor = vector_norm(direction * is_free, 2, dim=1) * leverage
        return rate


class L1Region(Region):
    """The changes to all coordinates add up to at most ``eps``."""

    name = "L1"
    limit_in_words = "the changes to all {value}s may add up to at most {eps}"
    power = 1
    is_sparse = True

    # A device bisects the priorities between 1 and this share of the highest, on a log scale.
    LEAST_PRIORITY, DEVICE_ROUNDS = 1e-12, 20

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
        spend = self._spend_in_order if self.may_wait else self._spend_above_threshold
        return spend(moves, priority)

    def _spend_in_order(self, moves: Tensor, priority: Tensor) -> Tensor:
        width = moves.shape[-1]
        count = min(64, width)  # few coordinates use up a usual budget, and topk is cheap
        while True:
            ranked, columns = priority.topk(count, dim=-1)
            chosen = moves.gather(-1, columns)
            spent = chosen.abs().cumsum(-1)
            if count == width or ((spent[..., -1:] >= self.eps) | (ranked[..., -1:] == 0)).all():
                break
            count = min(4 * count, width)
        left = (self.eps - pad(spent[..., :-1], (1, 0))).clamp_min(0)
        return torch.zeros_like(moves).scatter_(-1, columns, chosen.clamp(-left, left))

    def _spend_above_threshold(self, moves: Tensor, priority: Tensor) -> Tensor:
        """Bisect for the priority at which the budget runs out. Moves that tie there share it."""
        sizes, threshold = moves.abs(), priority.amax(-1, keepdim=True)
        ratio = self.LEAST_PRIORITY
        for _ in range(self.DEVICE_ROUNDS):
            ratio **= 0.5
            lower = threshold * ratio
            fits = (sizes * (priority > lower)).sum(-1, keepdim=True) <= self.eps
            threshold = lower.where(fits, threshold)
        is_granted = priority > threshold
        is_tied = (priority > threshold * ratio**2) & ~is_granted
        left = self.eps - (sizes * is_granted).sum(-1, keepdim=True)
        share = (left / (sizes * is_tied).sum(-1, keepdim=True)).nan_to_num(0.0).clamp(0, 1)
        return moves * (is_granted + share * is_tied)

    def growth_rate(self, direction: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
        return (direction * self._can_grow(direction, vertex)).abs().amax(1)

    def random_change(self, point: Tensor, block: Tensor, seed: Tensor) -> Tensor:
        """Move budget from a few coordinates in use to a few of the block's."""
        share = _random_share(seed, point.dtype)
        keeping, choosing = (uniform(derive(seed, key), point.shape[-1]) for key in (1, 2))
        added = self.resized(share * self.eps / 2).farthest(block * choosing)
        return self.pull_inside(point * (keeping > share / 2) + added)
