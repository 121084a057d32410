"""The smallest perturbation: Frank-Wolfe steps, and Newton's rule on each job's own radius.

The linear model of the loss peaks at the oracle's vertex, and that peak grows with the radius at
a known rate. So each step also moves the radius to where the step will just reach the goal.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from fw_plugins.core.regions import Region
from fw_plugins.core.rows import copy_where
from fw_plugins.problem.goals import pick
from fw_plugins.search.search import Response, Search, State

DUAL = {"Linf": 1, "L2": 2, "L1": torch.inf}
# A step aims this share of the radius beyond the boundary, and a job ends with less to gain.
OVERSHOOT = 3e-4
# The last steps change only the radius, so that they end just beyond the boundary.
LANDING_STEPS = 2


@dataclass
class Radial(State):
    """``near`` is the largest ball to search, and ``best`` the nearest success."""

    distance: Tensor
    """Of ``best``, or infinity."""
    direction: Tensor
    extra: Tensor
    """The lead that has proved too thin to be a success, as on a randomised model."""


@dataclass(frozen=True, kw_only=True)
class MinimumNorm(Search[Radial]):
    """Reaches each job's target class, or without one, any success."""

    momentum: float = 0.0
    first_size: float = 1.0
    noise: float = 0.0
    """A lead below this share of the logits may not survive the verifier."""
    accepts_thin: bool = False
    """Try a tenth of that lead, where all of it would add much to a small distance."""

    has_gradient = True

    def start(self, state: State) -> Radial:
        return Radial(
            **state.shared(),
            distance=torch.full_like(state.margin, torch.inf),
            direction=torch.zeros_like(state.point),
            extra=torch.zeros_like(state.margin),
        )

    def propose(self, state: Radial) -> Tensor:
        return state.point[None]

    def losses(self, state: Radial, logits: Tensor) -> Tensor:
        target = state.target[:, 0]
        lead = pick(state.goal.leads(logits), target.clamp_min(0))
        return state.goal.margin(logits).where(target < 0, lead)[:, None]

    def update(self, state: Radial, points: Tensor, answer: Response) -> None:
        running, widest = ~state.done, state.near.region
        radius = widest.norm(state.point)[:, 0]
        loss = self.losses(state, answer.logits[0])[:, 0].to(radius.dtype)
        weight = (1 - self.momentum) / (1 - self.momentum ** (state.step + 1).to(radius.dtype))
        gradient = state.direction.lerp_(answer.gradients[0].nan_to_num(0, 0, 0), weight[:, None])
        gained = vecdot(state.point, gradient)
        noise = self.noise * answer.logits[0].amax(-1).abs().to(radius.dtype)
        if self.accepts_thin:
            noise = noise.minimum((OVERSHOOT * gained / 2).fmax(noise / 10))
        fooled = self._keep_nearest(state, answer, noise)
        state.extra = (2 * loss).where((loss > 0) & ~fooled, state.extra)

        vertex = _ball(widest, radius).vertex(gradient, state.point)
        gap, rate = vecdot(vertex - state.point, gradient), _rate(widest, gradient, vertex, radius)
        size = self.first_size * (1 - state.step / (state.steps - 1 - LANDING_STEPS)).clamp_min(0)
        size = size.to(radius.dtype).masked_fill(radius == 0, 1.0)

        # What is left of the old point is stretched with the ball, as far as the bounds allow.
        aim = (OVERSHOOT * gained).fmax(1.5 * noise).fmax(state.extra)
        lack = aim - loss - size * gap
        is_free = (state.point > widest.lower) & (state.point < widest.upper)
        stretch = vecdot(state.point * is_free, gradient).where(lack > 0, gained) / radius
        slope = stretch.nan_to_num(0, 0, 0).clamp_min(0).lerp(rate, size)
        ceiling = state.distance.minimum(widest.eps[:, 0])
        trust = 1.1 + size  # on a rough model the slope may be far off
        wanted = (radius + (lack / slope).nan_to_num(0.0)).maximum(radius / trust)
        wanted = wanted.minimum((radius * trust).where(radius > 0, ceiling)).minimum(ceiling)

        ball = _ball(widest, wanted)
        point = state.point * (wanted / radius).nan_to_num(0, 0, 0)[:, None]
        point = point.clamp_(ball.lower, ball.upper)
        copy_where(running, point.lerp_(ball.vertex(gradient, point), size[:, None]), state.point)

        promise = gap + rate * (ceiling - radius)
        is_hopeless = (loss + state.slack * promise < 0) & ~state.fooled & (state.step > 0)
        is_settled = fooled & (loss > 0) & (loss + gap < 2 * aim) & (state.step > 1)
        is_stuck = (rate == 0) & (radius == 0)
        state.count_step(is_hopeless | is_settled | is_stuck)

    def _keep_nearest(self, state: Radial, answer: Response, noise: Tensor) -> Tensor:
        near, running = state.near, ~state.done
        margin = answer.margin[0].to(noise.dtype)
        fooled = answer.fooled[0] | ((margin > noise) & self.accepts_thin)
        distance = near.region.norm(near.point(near.inputs(state.point)))[:, 0]
        nearer = fooled & running & (distance < state.distance)
        copy_where(nearer, state.point, state.best)
        state.distance = distance.where(nearer, state.distance)
        state.margin, state.fooled = margin.where(nearer, state.margin), state.fooled | nearer
        leads = state.goal.leads(answer.logits[0]).to(margin.dtype)
        state.leads = state.leads.fmax(leads.where(running[:, None], -torch.inf))
        state.undefined = state.undefined | (answer.undefined[0] & running)
        return fooled


def _ball(widest: Region, radius: Tensor) -> Region:
    return widest.within(radius[:, None], widest.lower, widest.upper)


def _rate(widest: Region, gradient: Tensor, vertex: Tensor, radius: Tensor) -> Tensor:
    """The gradient's dual norm over the coordinates that the bounds leave free."""
    room = widest.upper.where(gradient > 0, -widest.lower)
    is_free = (vertex.abs() < room) | (room >= widest.eps)  # the widest ball's side is no bound
    rate: Tensor = vector_norm(gradient * is_free, DUAL[widest.name], dim=1)
    if widest.name == "L2":  # the free coordinates get all that the radius gains
        rate = rate * (radius / vector_norm(vertex * is_free, dim=1)).nan_to_num(1.0, 1.0)
    return rate
