"""The search for the smallest perturbation in L0, and for the smallest patch.

It takes Frank-Wolfe steps in the hull, and every second step rounds to a member that is smaller
than any example so far. The size falls after a success and rises after a failure, as it does in
the Fast Minimum-Norm attack (Pintor et al., 2021).
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fw_plugins.core.regions import PixelRegion
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.problem.objectives import TargetMargin
from fw_plugins.search.hull import HULL_SIZE, SHRINKING_SHARE, WIDEST, Mixture, unrounded
from fw_plugins.search.search import Response, Search, State

# The factors on the size after a member that succeeds, and after one that fails.
SHRINKING, GROWTH = 0.6, 1.15


@dataclass(frozen=True)
class FewestPixelsState(State):
    """The state of such jobs. ``feasible`` is the widest region, and ``best`` the nearest success.

    Attributes:
        distance: That of ``best``, or infinity.
        size: The eps of the next member.
        mixture: The point in the hull.
    """

    distance: Tensor
    size: Tensor
    mixture: Mixture


@dataclass(frozen=True, kw_only=True)
class FewestPixels(Search[FewestPixelsState]):
    """A search for the smallest member that reaches each job's target, or any success."""

    has_gradient = True

    def start(self, state: State) -> FewestPixelsState:
        return FewestPixelsState(
            **state.shared(),
            distance=per_job(torch.inf, state.point),
            size=per_job(torch.inf, state.point),
            mixture=Mixture.empty(state),
        )

    def propose(self, state: FewestPixelsState) -> Tensor:
        return state.point[None]

    def inputs(self, state: FewestPixelsState, points: Tensor) -> Tensor:
        return unrounded(state.feasible).inputs(points)

    def losses(self, state: FewestPixelsState, logits: Tensor) -> Tensor:
        return TargetMargin().values(state, logits)[:, None]

    def update(self, state: FewestPixelsState, points: Tensor, response: Response) -> None:
        widest, mixture = cast(PixelRegion, state.feasible.region), state.mixture
        was_member = state.step % 2 == 0
        distance = widest.norm(state.point)[:, 0]
        fooled = response.fooled[0] & was_member & ~state.done
        is_nearer = fooled & (distance < state.distance)
        copy_where(is_nearer, state.point, state.best)
        copy_where(is_nearer, distance, state.distance)
        copy_where(is_nearer, response.margin[0].to(distance.dtype), state.margin)
        state.fooled.logical_or_(is_nearer)
        state.note_margins(response, ignored=state.done | ~was_member)

        size = (SHRINKING * distance).where(fooled, GROWTH * state.size)
        size = size.minimum(widest.eps[:, 0]).minimum(state.distance - 1).clamp_min(1)
        copy_where(was_member, size, state.size)
        region = widest.resized(state.size.round()[:, None])

        mixture.observe(response.gradients[0].nan_to_num(0, 0, 0))
        progress = (state.step / state.steps).to(distance.dtype)[:, None]
        width = WIDEST ** (1 - progress / SHRINKING_SHARE).clamp_min(0)
        mixture.step(region, width, HULL_SIZE * (1 - progress / 2))
        mixture.spread(state, state.step == 0)
        point = mixture.point.where(was_member[:, None], mixture.rounded(region))
        copy_where(~state.done, point, state.point)
        state.count_step(state.distance <= 1)
