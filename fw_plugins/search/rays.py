"""A search that reads only the model's decision, after RayS (Chen and Gu, 2020).

It turns a ray of signs so that the ray meets the decision boundary ever sooner. Scores that are
flat, or bent to mislead, make no difference to it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.search.blocks import patchwork, random_blocks
from fw_plugins.search.search import Response, Search, State

# In multiples of eps.
LONGEST_RAY = 128.0
# The shares by which one query tries to shorten a ray.
LEAST_STRIDE, MOST_STRIDE = 1e-3, 0.25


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
