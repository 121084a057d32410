"""A random search among a table's allowed rows, for the changes that pay only together.

A gradient does not show what a move would gain under another category, and nor does a sum of single
changes. A rule of equality allows no single move at all.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.search.search import Response, Search, State
from fw_plugins.tables.space import TableBatch

# The shares of the trials that forget the row at hand, change a category, and go to a corner.
FRESH, CHANGING, CORNER = 0.4, 0.5, 0.5
# The shortest move of a trial that stays near, as a share of the way to a corner.
SHORTEST = 0.01


@dataclass(frozen=True)
class MovesState(State):
    """The state of such jobs.

    Attributes:
        repair: ``[B, rules, D]``: the least move that takes 1 off each equality's sum.
    """

    repair: Tensor


@dataclass(frozen=True, kw_only=True)
class RowMoves(Search[MovesState]):
    """Each step scores ``width`` rows, in which numbers and categories change at once."""

    def start(self, state: State) -> MovesState:
        feasible = cast(TableBatch, state.feasible)
        is_free = (feasible.floor < feasible.ceiling) & ~feasible.space.is_category
        weights = _equalities(feasible) * is_free[..., None]
        repair = torch.linalg.pinv(weights.cpu()).to(weights) if weights.numel() else weights.mT
        return MovesState(**state.shared(), repair=repair)

    def propose(self, state: MovesState) -> Tensor:
        feasible, point = cast(TableBatch, state.feasible), state.point
        space, region, width = feasible.space, feasible.region, point.shape[1]
        trials = torch.arange(self.width, device=point.device)[:, None]
        seed = derive(derive(state.seed, state.step), trials)
        fresh, corner, length = uniform(derive(seed, 0), 3).to(point.dtype).split(1, -1)
        is_fresh = (fresh < FRESH) | (state.step == 0)[:, None]
        kept = point * ~is_fresh
        noise = symmetric(derive(seed, 1), width).to(point.dtype) * ~space.is_category
        far = region.farthest(noise).where(corner < CORNER, region.along(noise).nan_to_num(0))
        near = kept + SHORTEST**length * noise.abs() * far
        moved = region.pull_inside(far.where(is_fresh, near) * ~space.is_category)
        for turn in range(min(space.limits.category_changes, len(space.category_columns))):
            kept = self._with_category(
                feasible, kept, derive(seed, 2 + turn), is_fresh | (turn == 0)
            )
        moved = kept.where(space.is_category, moved)
        excess = moved @ _equalities(feasible)
        moved = moved - (excess[..., None] * state.repair).sum(-2)
        # The rounding keeps all else, but the categories may be too many, or may break a rule.
        rows = feasible.inputs(moved).view_as(moved)
        is_allowed = torch.stack([feasible.admits(own) for own in rows])
        return torch.where(is_allowed[..., None], moved, point)

    def _with_category(
        self, feasible: TableBatch, point: Tensor, seed: Tensor, may_change: Tensor
    ) -> Tensor:
        """Return the points, of which some have another value in one column of categories."""
        space, clean = feasible.space, feasible.clean
        changes, which, value, undoes = uniform(seed, 4).unbind(-1)
        column = space.category_columns[(which * len(space.category_columns)).long()]
        code = space.codes[column, (value * space.code_counts[column]).long()]
        is_chosen = torch.arange(clean.shape[1], device=clean.device) == column[..., None]
        peers = space.groups.spread(space.groups.sums(is_chosen.to(clean.dtype))) > 0
        # A group's 1 goes to the column, or where that is a category too, now and then to none.
        may_empty = space.groups.spread(space.groups.can_be_zero) > 0
        hot = (is_chosen & ~(may_empty & (value[..., None] < 0.25))).to(clean.dtype)
        wanted = (hot.where(peers, code[..., None]) - clean).where(peers | is_chosen, point)
        # Now and then another column goes back, to make room for this change.
        is_freed = (
            uniform(derive(seed, 1), clean.shape[1]) < undoes[..., None] ** 4
        ) & ~space.groups.is_member
        wanted = wanted * ~((is_freed | (undoes[..., None] > 0.9)) & ~peers & ~is_chosen)
        return wanted.where(may_change & (changes[..., None] < CHANGING), point)

    def update(self, state: MovesState, points: Tensor, response: Response) -> None:
        state.observe(points, response)
        state.point.copy_(state.best)
        state.count_step(state.fooled)


def _equalities(feasible: TableBatch) -> Tensor:
    """Return ``[D, rules]``: what a point adds to each equality's sum. Other rules have zeros."""
    space = feasible.space
    weights = (space.coefficients * space.is_equality).to(feasible.clean.dtype)
    return weights if space.std is None else weights / space.std.T
