"""A search that reads only the predicted class, after Chen and Gu's RayS.

It turns a ray of signs so that the ray meets the decision boundary ever sooner. Scores that are
flat, or bent to mislead, make no difference to it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.search.blocks import patchwork, random_blocks
from fw_plugins.search.search import Response, Search, State

# In multiples of eps.
LONGEST_RAY = 128.0
# The shares by which one query tries to shorten a ray.
LEAST_STRIDE, MOST_STRIDE = 1e-3, 0.25


@dataclass
class Ray(State):
    """``point`` holds the signs, and ``near`` reaches as far as the longest ray."""

    unit: Tensor
    length: Tensor
    stride: Tensor


@dataclass(frozen=True, kw_only=True)
class Rays(Search[Ray]):
    def start(self, state: State) -> Ray:
        region = state.near.region
        state.point = patchwork(state.near.space.shape, state.seed).sign().to(state.point.dtype)
        state.near = state.near.widened(LONGEST_RAY)
        length = torch.full_like(state.point[:, :1], LONGEST_RAY)
        unit, stride = region.eps / region.norm(state.point), torch.full_like(length, LEAST_STRIDE)
        return Ray(**state.shared(), unit=unit, length=length, stride=stride)

    def propose(self, state: Ray) -> Tensor:
        region, (signs, length) = state.near.region, self._trial(state)
        return (signs * state.unit * length).clamp(region.lower, region.upper)[None]

    def update(self, state: Ray, points: Tensor, answer: Response) -> None:
        (signs, length), hit = self._trial(state), answer.fooled[0, :, None]
        state.observe(points, answer, length[:, 0] <= 1)
        state.point = signs.where(hit | (state.length == LONGEST_RAY), state.point)
        state.length = length.where(hit, state.length)
        stride = torch.where(hit, state.stride * 3, state.stride / 3)
        state.stride = stride.clamp(LEAST_STRIDE, MOST_STRIDE)
        state.count_step(state.fooled)

    def _trial(self, state: Ray) -> tuple[Tensor, Tensor]:
        """After a hit, run down the same ray in longer strides. Turn it only once that fails."""
        blocks = random_blocks(state.near.space.shape, derive(state.seed, state.step))
        signs = (state.point + 2 * blocks * (state.stride <= LEAST_STRIDE)).sign()
        return signs, (state.length * (1 - state.stride)).clamp_min(1)
