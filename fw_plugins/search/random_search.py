"""Random searches, which read scores and need no gradient.

``Square`` changes blocks, after Andriushchenko et al. (2020), for any shape of input.

The coordinate search changes a few features at a time, for scores that change in steps, as trees'
do. A feature must pass its threshold, and gains nothing beyond it. So of two points that score
alike the shorter is kept, which frees budget for the next threshold.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.rows import copy_where
from fw_plugins.search.blocks import random_blocks
from fw_plugins.search.search import Response, Search, State

# The shares of the trials that only shorten moves, and that forget the point at hand.
SHORTENING, FORGETTING = 0.25, 0.15


@dataclass(frozen=True, kw_only=True)
class Square(Search[State]):
    """A search whose every step scores a point, and ``width - 1`` random changes to it.

    The next point has all the changes that helped, so little is lost by trying them side by side.
    Where the region is not convex, two changes need not fit together, and it has only the best.
    """

    def shared_part(self) -> "Square":
        return replace(self, steps=0)

    def start(self, state: State) -> State:
        return state

    def propose(self, state: State) -> Tensor:
        trials = torch.arange(self.width - 1, device=state.seed.device)[:, None]
        seed = derive(derive(state.seed, state.step), trials)
        blocks = random_blocks(state.feasible.space.shape, seed).to(state.point.dtype)
        changed = state.feasible.region.random_change(state.point.expand_as(blocks), blocks, seed)
        return torch.cat([state.point[None], changed])

    def update(self, state: State, points: Tensor, response: Response) -> None:
        best_before = state.margin.clone()
        margins = state.observe(points, response)
        region = state.feasible.region
        # A change that makes no difference is kept too, which crosses a plateau.
        if region.is_convex:
            helped = (margins[1:] >= margins[0])[..., None]
            merged = state.point + ((points[1:] - state.point) * helped).sum(0)
            state.point.copy_(region.pull_inside(merged))
        else:
            top = margins.roll(-1, 0).argmax(0).add_(1).remainder_(self.width)
            state.point.copy_(points.take_along_dim(top[None, :, None], 0)[0])
        copy_where(margins.amax(0) < best_before, state.best, state.point)
        state.count_step(state.fooled)


@dataclass(frozen=True, kw_only=True)
class Coordinates(Search[State]):
    """A search whose every step scores a point and ``width - 1`` trials, and keeps the best."""

    def shared_part(self) -> "Coordinates":
        return replace(self, steps=0)

    def start(self, state: State) -> State:
        return state

    def propose(self, state: State) -> Tensor:
        region, point, features = state.feasible.region, state.point, state.point.shape[-1]
        trials = torch.arange(self.width - 1, device=point.device)[:, None]
        seed = derive(derive(state.seed, state.step), trials)
        kind, count, share = uniform(derive(seed, 0), 3).to(point.dtype).split(1, -1)
        is_shortening = kind < SHORTENING
        sizes = symmetric(derive(seed, 2), features).to(point.dtype)

        # A trial takes the features with the lowest keys: mostly one or two, now and then all.
        is_useless = torch.where(is_shortening, point == 0, region.lower == region.upper)
        keys = uniform(derive(seed, 1), features) + is_useless
        chosen = (keys <= keys.amin(-1, keepdim=True)) | (keys < features ** (count**2 - 1))

        shorter = point * sizes.clamp_min(0).sqrt().where(chosen, 1)
        kept = point * ~chosen * (kind < 1 - FORGETTING)
        moved = region.add_move(kept, sizes * chosen, share)
        return torch.cat([region.pull_inside(shorter.where(is_shortening, moved)), point[None]])

    def update(self, state: State, points: Tensor, response: Response) -> None:
        margins, region = state.observe(points, response), state.feasible.region
        # In a box no feature spends another's budget, so there the longer moves are preferred.
        lengths = -points.abs().sum(-1) if region.is_box else region.norm(points)[..., 0]
        top = lengths.where(margins == margins.amax(0), torch.inf).argmin(0)
        state.point.copy_(points.gather(0, top[None, :, None].expand(1, *points.shape[1:]))[0])
        state.count_step(state.fooled)
