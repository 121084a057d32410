"""Random search over blocks (Andriushchenko et al.'s Square), from any start, for any shape."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive, uniform
from fw_plugins.core.regions import Region
from fw_plugins.core.rows import copy_where
from fw_plugins.search.blocks import random_blocks
from fw_plugins.search.search import Response, Search, State


@dataclass(frozen=True, kw_only=True)
class Square(Search[State]):
    """Each step scores a point, and ``width - 1`` random changes to it.

    The next point has all the changes that helped, so little is lost by trying them side by side.
    """

    def shared_part(self) -> "Square":
        return replace(self, steps=0)

    def start(self, state: State) -> State:
        return state

    def propose(self, state: State) -> Tensor:
        columns = torch.arange(self.width - 1, device=state.seed.device)[:, None]
        seed = derive(derive(state.seed, state.step), columns)
        blocks = random_blocks(state.near.space.shape, seed).to(state.point.dtype)
        changed = _changed(state.near.region, state.point.expand_as(blocks), blocks, seed)
        return torch.cat([state.point[None], changed])

    def update(self, state: State, points: Tensor, answer: Response) -> None:
        before = state.margin
        margins = state.observe(points, answer)
        # A change that makes no difference is kept too, which crosses a plateau.
        helped = (margins[1:] >= margins[0])[..., None]
        merged = state.point + ((points[1:] - state.point) * helped).sum(0)
        state.point = state.near.region.pull_inside(merged)
        copy_where(margins.amax(0) < before, state.best, state.point)
        state.count_step(state.fooled)


def _changed(region: Region, point: Tensor, blocks: Tensor, seed: Tensor) -> Tensor:
    if region.name == "Linf":
        # Where the block already leans this way, turn it over: the query would teach nothing.
        unchanged = (region.vertex(blocks, point) - point).abs_().amax(-1, keepdim=True) == 0
        return region.vertex(blocks * (1 - 2 * unchanged.to(point.dtype)), point)
    share = 20.0 ** -uniform(derive(seed, 0), 1).to(point.dtype)
    if region.name == "L2":
        return region.pull_inside(point + blocks * (share * region.eps / region.norm(blocks)))
    # In L1, budget moves from a few features in use to a few of the block's.
    keeping, choosing = (uniform(derive(seed, key), point.shape[-1]) for key in (1, 2))
    smaller = type(region).within(share * region.eps / 2, region.lower, region.upper)
    return region.pull_inside(point * (keeping > share / 2) + smaller.farthest(blocks * choosing))
