"""Stochastic Frank-Wolfe with momentum, on the chance that a randomised model's draw is wrong.

This is Algorithm 3 of the SFW paper in the setting that it was made for: one draw is enough for a
step, since the momentum averages the draws. A job never ends early, because one draw says little,
and its result is its last point.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.models.model import Model
from fw_plugins.problem.goals import Output, pick
from fw_plugins.search.frank_wolfe import FrankWolfeMeasures, frank_wolfe_step
from fw_plugins.search.search import Response, Search, State

# The step size is c / (c + t).
STEP_CONSTANT = 4.0
# The sigmoid's width, as a share of the margin's spread over the draws. Where the draws are all on
# one side, it is this share of the mean margin, so that they all still count.
SPREAD_SHARE, MEAN_SHARE = 0.5, 0.33


@dataclass(frozen=True)
class StochasticState(State):
    """The state of such jobs. Each mean is over all steps so far.

    Attributes:
        direction: The mean of the gradients.
        mean: That of the margin.
        variance: That of its squared deviation.
        chance: That of a draw being wrong.
        power: That of the gradient's squared length.
        gap: What the direction promised at the last step.
    """

    direction: Tensor
    mean: Tensor
    variance: Tensor
    chance: Tensor
    power: Tensor
    gap: Tensor


@dataclass(frozen=True)
class StochasticMeasures(FrankWolfeMeasures):
    """What such jobs report.

    Attributes:
        chance: The share of the draws that were wrong.
        spread: The margin's standard deviation over the draws.
        signal: The share of a gradient's squared length that all draws have in common.
    """

    chance: Tensor
    spread: Tensor
    signal: Tensor


@dataclass(frozen=True, kw_only=True)
class StochasticAscent(Search[StochasticState]):
    """The search. A job raises its target's margin, or without one the margin that decides.

    Attributes:
        follows_surrogate: Whether it asks the user's surrogate in the model's place.
    """

    follows_surrogate: bool = False
    calls: int | None = 1

    has_gradient = True

    @classmethod
    def of(cls, steps: int, draws: int, *, by_row: bool, **options: Any) -> "StochasticAscent":
        """Return the search with so many draws a step: as rows, if each row gets its own."""
        width, calls = (draws, 1) if by_row else (1, draws)
        return cls(steps=steps, width=width, calls=calls, **options)

    @property
    def ends_early(self) -> bool:
        return False

    def passes_per_step(self, targets: int) -> int:
        return 2 * self.width

    def start(self, state: State) -> StochasticState:
        zeros: dict[str, Any] = dict.fromkeys(
            ("mean", "variance", "chance", "power", "gap"), per_job(0, state.point)
        )
        direction = state.feasible.space.origin(len(state.point))
        return StochasticState(**state.shared(), direction=direction, **zeros)

    def propose(self, state: StochasticState) -> Tensor:
        return state.point.expand(self.width, -1, -1)

    def query(
        self, state: StochasticState, model: Model, inputs: Tensor
    ) -> tuple[Output, list[Tensor]]:
        if not self.follows_surrogate or (guide := model.surrogate) is None:
            return super().query(state, model, inputs)
        before = guide.passes
        found = super().query(state, guide, inputs)
        model.passes += guide.passes - before
        return found

    def _margins(self, state: StochasticState, logits: Tensor) -> Tensor:
        margins, target = state.goal.margins(logits), state.target[:, 0]
        return state.goal.combine(margins).where(target < 0, pick(margins, target.clamp_min(0)))

    def losses(self, state: StochasticState, logits: Tensor) -> Tensor:
        goal, logits = state.goal, logits.unflatten(0, (self.width, -1))
        margins = self._margins(state, logits)
        width = (SPREAD_SHARE * state.variance.sqrt()).maximum(MEAN_SHARE * state.mean.abs())
        width = width.where(state.step > 0, margins.detach().abs()).clamp_min(1e-12)
        scaled = margins / width
        if goal.needed == 1 and not goal.is_joint:  # any rival that is near may win a draw
            soft = (goal.margins(logits) / width[..., None]).logsumexp(-1)
            scaled = soft.where(state.target[:, 0] < 0, scaled)
        return (scaled.sigmoid() * width).reshape(-1, 1)

    def update(self, state: StochasticState, points: Tensor, response: Response) -> None:
        running, dtype = ~state.done, state.point.dtype
        gradient = response.gradients[0].view(points.shape).mean(0).nan_to_num(0.0, 1.0, -1.0)
        margins = self._margins(state, response.logits).to(dtype).nan_to_num(0, 0, 0)
        # A momentum that forgets sooner leaves more noise, and ends higher behind a purifier.
        weight = running / (state.step + 1).to(dtype)
        state.mean.lerp_(margins.mean(0), weight)
        state.variance.lerp_((margins - state.mean).square().mean(0), weight)
        state.chance.lerp_(response.fooled.to(dtype).mean(0), weight)
        state.power.lerp_(gradient.square().sum(1), weight)
        state.direction.lerp_(gradient, weight[:, None])

        size = STEP_CONSTANT / (STEP_CONSTANT + state.step) * running
        gap = frank_wolfe_step(
            state.feasible.region, state.point, state.direction, size.to(dtype)[:, None]
        )
        assert gap is not None
        copy_where(running, gap, state.gap)
        state.note_margins(response, state.done)
        state.best.copy_(state.point)
        state.margin.copy_(state.mean)
        state.count_step()

    def measures(self, state: StochasticState) -> StochasticMeasures:
        common = state.direction.square().sum(1).to(state.power.device)
        return StochasticMeasures(
            gap=state.gap,
            no_gradient=state.power == 0,
            distortion=torch.full_like(state.gap, torch.nan),
            chance=state.chance,
            spread=state.variance.sqrt(),
            signal=(common / state.power).nan_to_num(1.0),
        )
