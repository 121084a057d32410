"""Random search over blocks, after Square (Andriushchenko et al., 2020), for any shape of input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import copy_where
from fw_plugins.search.blocks import random_blocks
from fw_plugins.search.search import Response, Search, State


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
