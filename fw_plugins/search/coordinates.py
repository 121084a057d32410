"""Random search over a few features at a time, for scores that change in steps, as trees' do.

A feature must pass its threshold, and gains nothing beyond it. So of two points that score alike
the shorter is kept, which frees budget for the next threshold.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.regions import Region
from fw_plugins.search.search import Response, Search, State

# The shares of the trials that only shorten moves, and that forget the point at hand.
SHORTENING, FORGETTING = 0.25, 0.15
# In Linf, the share of the moves that stop short of eps.
INSIDE = 0.2


@dataclass(frozen=True, kw_only=True)
class Coordinates(Search[State]):
    def shared_part(self) -> "Coordinates":
        return replace(self, steps=0)

    def start(self, state: State) -> State:
        return state

    def propose(self, state: State) -> Tensor:
        region, point = state.near.region, state.point
        columns = torch.arange(self.width - 1, device=point.device)[:, None]
        seed = derive(derive(state.seed, state.step), columns)
        kind, count, share = uniform(derive(seed, 0), 3).to(point.dtype).split(1, -1)
        keys, is_shortening = uniform(derive(seed, 1), point.shape[-1]), kind < SHORTENING
        sizes = symmetric(derive(seed, 2), point.shape[-1]).to(point.dtype)
        keys = keys + torch.where(is_shortening, point == 0, region.lower == region.upper)
        # Mostly one feature or two, and now and then all.
        least = keys.amin(-1, keepdim=True)
        chosen = (keys <= least) | (keys < point.shape[-1] ** (count**2 - 1))
        shorter = point * sizes.clamp_min(0).sqrt().where(chosen, 1)
        kept = point * ~chosen * (kind < 1 - FORGETTING)
        moved = _moved(region, kept, sizes * chosen, share)
        return torch.cat([region.pull_inside(shorter.where(is_shortening, moved)), point[None]])

    def update(self, state: State, points: Tensor, answer: Response) -> None:
        margins = state.observe(points, answer)
        lengths = state.near.region.norm(points)[..., 0]
        if state.near.region.name == "Linf":  # no feature spends another's budget
            lengths = -points.abs().sum(-1)
        top = lengths.where(margins == margins.amax(0), torch.inf).argmin(0)
        state.point = points.gather(0, top[None, :, None].expand(1, *points.shape[1:]))[0]
        state.count_step(state.fooled)


def _moved(region: Region, kept: Tensor, direction: Tensor, share: Tensor) -> Tensor:
    """The new move gets the budget that is left, and at least a random share of it all."""
    if region.name == "Linf":
        return kept + region.eps * direction.where(share < INSIDE, direction.sign())
    power = 2 if region.name == "L2" else 1
    used = (region.norm(kept) / region.eps).nan_to_num(0) ** power
    given = (1 - used).maximum(share**4)
    kept = kept * ((1 - given) / used).nan_to_num(0).clamp_max(1) ** (1 / power)
    length = region.eps * given ** (1 / power)
    return kept + direction * (length / region.norm(direction).clamp_min(1e-12))
