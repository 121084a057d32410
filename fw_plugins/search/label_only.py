"""The searches that read only the model's decision, however flat or misleading its scores are.

``Rays`` turns a ray of signs so that it meets the decision boundary ever sooner, after RayS (Chen
and Gu, 2020).

``Pruning`` is for L0 and the patch. It replaces the whole input until the decision changes, and
then gives pixels back for as long as it stays changed, as the Pointwise attack does (Schott et al.,
2019). Between such trials it moves the changes around, which opens new ways to shrink them.
"""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from fw_plugins.core.random import derive, uniform
from fw_plugins.core.regions import PixelRegion
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.search.blocks import patchwork, random_blocks
from fw_plugins.search.hull import unrounded
from fw_plugins.search.search import Response, Search, State

# In multiples of eps.
LONGEST_RAY = 128.0
# The shares by which one query tries to shorten a ray.
LEAST_STRIDE, MOST_STRIDE = 1e-3, 0.25
# The share of the trials that move the changes, and the most that another may give back.
MOVES, MOST_PRUNED = 0.4, 0.5


@dataclass(frozen=True)
class RayState(State):
    """The state of such jobs. ``point`` holds the signs, and ``feasible`` the longest ray.

    Attributes:
        unit: How far a coordinate moves on a ray of length eps.
        length: The shortest length at which the ray has met the goal, in multiples of eps.
        stride: The share by which the next query tries to shorten it.
    """

    unit: Tensor
    length: Tensor
    stride: Tensor


@dataclass(frozen=True, kw_only=True)
class Rays(Search[RayState]):
    """The search along rays. Only a ray that is no longer than eps counts as an example."""

    def start(self, state: State) -> RayState:
        feasible, space = state.feasible, state.feasible.space
        signs = patchwork(space.shape, state.seed, space.device).sign().to(state.point.dtype)
        return RayState(
            **replace(state, point=signs, feasible=feasible.widened(LONGEST_RAY)).shared(),
            unit=feasible.region.eps / feasible.region.norm(signs),
            length=per_job(LONGEST_RAY, signs),
            stride=per_job(LEAST_STRIDE, signs),
        )

    def propose(self, state: RayState) -> Tensor:
        region, (signs, length) = state.feasible.region, self._trial(state)
        return (signs * state.unit * length[:, None]).clamp(region.lower, region.upper)[None]

    def update(self, state: RayState, points: Tensor, response: Response) -> None:
        (signs, length), hit = self._trial(state), response.fooled[0]
        state.observe(points, response, length <= 1)
        copy_where(hit | (state.length == LONGEST_RAY), signs, state.point)
        copy_where(hit, length, state.length)
        stride = torch.where(hit, state.stride * 3, state.stride / 3)
        state.stride.copy_(stride.clamp(LEAST_STRIDE, MOST_STRIDE))
        state.count_step(state.fooled)

    def _trial(self, state: RayState) -> tuple[Tensor, Tensor]:
        """After a hit, run down the same ray in longer strides. Turn it only once that fails."""
        blocks = random_blocks(state.feasible.space.shape, derive(state.seed, state.step))
        signs = (state.point + 2 * blocks * (state.stride <= LEAST_STRIDE)[:, None]).sign()
        return signs, (state.length * (1 - state.stride)).clamp_min(1)


@dataclass(frozen=True)
class PruningState(State):
    """The state of such jobs. ``point`` is the smallest change that met the goal, or zero.

    Attributes:
        region: The threat's own region. In ``feasible``, every pixel may change.
    """

    region: PixelRegion


@dataclass(frozen=True, kw_only=True)
class Pruning(Search[PruningState]):
    """The search that gives pixels back. Only a change within the threat counts as an example."""

    def start(self, state: State) -> PruningState:
        wide = replace(
            state, point=torch.zeros_like(state.point), feasible=unrounded(state.feasible)
        )
        return PruningState(**wide.shared(), region=cast(PixelRegion, state.feasible.region))

    def propose(self, state: PruningState) -> Tensor:
        region, point, seed = state.region, state.point, derive(state.seed, state.step)
        kind, share = uniform(derive(seed, 0), 2).to(point.dtype).split(1, -1)
        block = random_blocks(region.shape, derive(seed, 1)).to(point.dtype)
        size = region.norm(point)

        # Neighbours tend to matter alike, so the pixels of one block are the first to go.
        keys = uniform(derive(seed, 2), region.pixel_count).to(point.dtype)
        keeping = region.changed(point) * (1 + keys + ~region.changed(block))
        smaller = (size * (1 - MOST_PRUNED * share**3)).minimum(size - 1).maximum(region.eps)
        pruned = point * region.by_value(region.resized(smaller).select(keeping))
        moved = region.resized(size).random_change(point, block, derive(seed, 3))

        # Until the decision has changed, try noise that is ever more one-sided.
        noise = uniform(derive(seed, 4), point.shape[1]).to(point.dtype)
        anything = region.corner(share - noise + block, point)
        return anything.where(size == 0, moved.where(kind < MOVES, pruned))[None]

    def update(self, state: PruningState, points: Tensor, response: Response) -> None:
        state.observe(points, response, state.region.contains(points[0]))
        copy_where(response.fooled[0], points[0], state.point)
        state.count_step(state.fooled)
