"""Random search over blocks (Andriushchenko et al.'s Square), from any start, for any shape."""

import torch
from torch import Tensor

from fw_plugins.core.regions import Region
from fw_plugins.evaluation.contest import Contest
from fw_plugins.problem.neighbourhood import Neighbourhood
from fw_plugins.search.blocks import random_blocks

# Rows that have succeeded leave after this many queries, since looking makes a GPU wait.
QUERIES_PER_LOOK = 20


def square(
    contest: Contest, samples: Tensor, near: Neighbourhood, start: Tensor, queries: int
) -> Tensor:
    """Keep each random change that does not lower the margin. Returns the points."""
    point = start.clone()
    margin = contest.query(samples, near, point).amax(1)
    for done in range(0, queries, QUERIES_PER_LOOK):
        rows = (margin <= 0).nonzero()[:, 0]
        if len(rows) == 0:
            break
        who, here, best, best_margin = samples[rows], near[rows], point[rows], margin[rows]
        for _ in range(min(QUERIES_PER_LOOK, queries - done)):
            proposal = _propose(here.region, best, random_blocks(near.shape, best))
            seen = contest.query(who, here, proposal).amax(1)
            best.lerp_(proposal, (seen >= best_margin)[:, None].to(best.dtype))
            best_margin = best_margin.maximum(seen)
        point[rows], margin[rows] = best, best_margin
    contest.offer(samples, near, point, margin)
    return point


def _propose(region: Region, point: Tensor, blocks: Tensor) -> Tensor:
    if region.name == "Linf":
        # Where the block already leans this way, turn it over: the query would teach nothing.
        moved = region.vertex(blocks, point)
        unchanged = (moved - point).abs_().amax(1, keepdim=True) == 0
        return region.vertex(blocks * (1 - 2 * unchanged.to(point.dtype)), point)
    share = 20.0 ** -torch.rand_like(region.eps)
    if region.name == "L2":
        return region.pull_inside(point + blocks * (share * region.eps / region.norm(blocks)))
    # In L1, budget moves from a few features in use to a few of the block's.
    origin = torch.zeros_like(point)
    smaller = type(region).within(share * region.eps / 2, region.lower, region.upper)
    kept = point * (torch.rand_like(point) > share / 2)
    return region.pull_inside(kept + smaller.vertex(blocks * torch.rand_like(point), origin))
