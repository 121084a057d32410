"""The searches for the smallest perturbation.

In a ball, Frank-Wolfe steps go with Newton's rule on the radius. The linear model of the loss peaks
at the oracle's vertex, and that peak grows with the radius at a known rate. So each step also moves
the job's radius to where the step will just reach the goal.

In L0 and for a patch, the steps are taken in the hull, and every second one rounds to a member that
is smaller than any example so far. The size falls after a success and rises after a failure, as it
does in the Fast Minimum-Norm attack (Pintor et al., 2021).
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.linalg import vecdot

from fw_plugins.core.regions import PixelRegion
from fw_plugins.core.regions.region import update_momentum
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.problem.objectives import TargetMargin
from fw_plugins.search.hull import HULL_SIZE, SHRINKING_SHARE, WIDEST, Mixture, unrounded
from fw_plugins.search.search import Response, Search, State

# A step aims this share of the radius beyond the boundary, and a job ends with less to gain.
OVERSHOOT = 3e-4
# The last steps change only the radius, so that they end just beyond the boundary.
LANDING_STEPS = 2
# The factors on the size after a member that succeeds, and after one that fails.
SHRINKING, GROWTH = 0.6, 1.15


@dataclass(frozen=True)
class MinimumNormState(State):
    """The state of such jobs. ``feasible`` is the widest ball, and ``best`` the nearest success.

    Attributes:
        distance: That of ``best``, or infinity.
        direction: The running mean of the gradients.
        thin_margin: Twice a margin that was too thin to be a success, as on a randomised model.
    """

    distance: Tensor
    direction: Tensor
    thin_margin: Tensor


@dataclass(frozen=True, kw_only=True)
class MinimumNorm(Search[MinimumNormState]):
    """A search for the nearest point that reaches each job's target, or without one any success.

    Attributes:
        momentum: The weight of the earlier gradients in the direction.
        first_size: The size of the first Frank-Wolfe step. It falls to zero over the run.
        noise: A margin below this share of the logits may not survive the verifier.
        accepts_thin: Try a tenth of that margin, where all of it would add much to the distance.
    """

    momentum: float = 0.0
    first_size: float = 1.0
    noise: float = 0.0
    accepts_thin: bool = False

    has_gradient = True

    def start(self, state: State) -> MinimumNormState:
        return MinimumNormState(
            **state.shared(),
            distance=per_job(torch.inf, state.point),
            direction=torch.zeros_like(state.point),
            thin_margin=per_job(0, state.point),
        )

    def propose(self, state: MinimumNormState) -> Tensor:
        return state.point[None]

    def losses(self, state: MinimumNormState, logits: Tensor) -> Tensor:
        return TargetMargin().values(state, logits)[:, None]

    def update(self, state: MinimumNormState, points: Tensor, response: Response) -> None:
        running, widest, gradient = ~state.done, state.feasible.region, state.direction
        radius = widest.norm(state.point)[:, 0]
        loss = self.losses(state, response.logits[0])[:, 0].to(radius.dtype)
        newest = response.gradients[0].nan_to_num(0, 0, 0)
        update_momentum(gradient, newest, self.momentum, state.step)
        gained = vecdot(state.point, gradient)
        noise = self.noise * state.goal.magnitude(response.logits[0]).to(radius.dtype)
        if self.accepts_thin:
            noise = noise.minimum((OVERSHOOT * gained / 2).fmax(noise / 10))
        fooled = self._keep_nearest(state, response, noise)
        copy_where((loss > 0) & ~fooled, 2 * loss, state.thin_margin)

        # What a Frank-Wolfe step at the present radius would still lack.
        vertex = widest.resized(radius[:, None]).vertex(gradient, state.point)
        gap = vecdot(vertex - state.point, gradient)
        rate = widest.growth_rate(gradient, vertex, radius)
        size = self.first_size * (1 - state.step / (state.steps - 1 - LANDING_STEPS)).clamp_min(0)
        size = size.to(radius.dtype).masked_fill(radius == 0, 1.0)
        aim = (OVERSHOOT * gained).fmax(1.5 * noise).fmax(state.thin_margin)
        lack = aim - loss - size * gap

        # Newton's rule. The old point is stretched with the ball, as far as the bounds allow.
        is_free = (state.point > widest.lower) & (state.point < widest.upper)
        stretch = vecdot(state.point * is_free, gradient).where(lack > 0, gained) / radius
        slope = stretch.nan_to_num(0, 0, 0).clamp_min(0).lerp(rate, size)
        ceiling = state.distance.minimum(widest.eps[:, 0])
        trust = 1.1 + size  # on a rough model the slope may be far off
        wanted = (radius + (lack / slope).nan_to_num(0.0)).maximum(radius / trust)
        wanted = wanted.minimum((radius * trust).where(radius > 0, ceiling)).minimum(ceiling)

        # The Frank-Wolfe step, at the new radius.
        ball = widest.resized(wanted[:, None])
        point = state.point * (wanted / radius).nan_to_num(0, 0, 0)[:, None]
        point = point.clamp_(ball.lower, ball.upper)
        copy_where(running, point.lerp_(ball.vertex(gradient, point), size[:, None]), state.point)

        promise = gap + rate * (ceiling - radius)
        is_hopeless = (loss + state.slack * promise < 0) & ~state.fooled & (state.step > 0)
        is_settled = fooled & (loss > 0) & (loss + gap < 2 * aim) & (state.step > 1)
        is_stuck = (rate == 0) & (radius == 0)
        state.count_step(is_hopeless | is_settled | is_stuck)

    def _keep_nearest(self, state: MinimumNormState, response: Response, noise: Tensor) -> Tensor:
        """Keep the point if it is the nearest success so far. Return whether it is a success."""
        feasible, margin = state.feasible, response.margin[0].to(noise.dtype)
        fooled = response.fooled[0] | (margin > noise) if self.accepts_thin else response.fooled[0]
        distance = feasible.region.norm(feasible.point(feasible.inputs(state.point)))[:, 0]
        is_nearer = fooled & ~state.done & (distance < state.distance)
        copy_where(is_nearer, state.point, state.best)
        copy_where(is_nearer, distance, state.distance)
        copy_where(is_nearer, margin, state.margin)
        state.fooled.logical_or_(is_nearer)
        state.note_margins(response, ignored=state.done)
        return fooled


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
