"""The balls of the Linf, L2 and L1 norms, each cut by the data's bounds."""

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from fw_plugins.core.random import derive, uniform
from fw_plugins.core.regions.region import Region, random_share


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
        share = random_share(seed, point.dtype)
        keeping, choosing = (uniform(derive(seed, key), point.shape[-1]) for key in (1, 2))
        added = self.resized(share * self.eps / 2).farthest(block * choosing)
        return self.pull_inside(point * (keeping > share / 2) + added)
