"""The searches that try a patch in every place.

A patch is far from linear, so the best place can rank low by its gap. It ranks high by the model's
own answer to that place's vertex, which costs one forward pass.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fw_plugins.core.regions.patch import PatchRegion
from fw_plugins.core.rows import copy_where
from fw_plugins.models.model import Model
from fw_plugins.problem.goals import Output
from fw_plugins.problem.objectives import TargetMargin
from fw_plugins.search.search import Response, Search, State, scores_of


@dataclass(frozen=True)
class SurveyState(State):
    """The state of a survey.

    Attributes:
        corner: The bound that the clean input's gradient points to, for each value.
        places: ``[B, places]``, in the order of their gaps.
        answers: The margin at each of those places' vertices.
    """

    corner: Tensor
    places: Tensor
    answers: Tensor


@dataclass(frozen=True)
class SurveyMeasures:
    """What a survey reports.

    Attributes:
        places: ``[jobs, places]``, those with the best answers first.
    """

    places: Tensor


@dataclass(frozen=True, kw_only=True)
class PlaceSurvey(Search[SurveyState]):
    """Puts the vertex of ``width`` places to the model in each step, those with wide gaps first."""

    has_gradient = True

    def start(self, state: State) -> SurveyState:
        answers = torch.full_like(state.point[:, :1], -torch.inf).expand(
            -1, self.steps * self.width
        )
        places = torch.zeros_like(answers, dtype=torch.long)
        return SurveyState(**state.shared(), corner=state.point, places=places, answers=answers)

    def propose(self, state: SurveyState) -> Tensor:
        """The first step has no gradient yet, and so asks about the clean input alone."""
        region = cast(PatchRegion, state.feasible.region)
        places = state.places.gather(1, self._turns(state))
        return torch.stack([state.corner * region.by_value(region.window(p)) for p in places.T])

    def losses(self, state: SurveyState, logits: Tensor) -> Tensor:
        return TargetMargin().values(state, logits)[:, None]

    def query(
        self, state: SurveyState, model: Model, inputs: Tensor
    ) -> tuple[Output, list[Tensor]]:
        _, gradients = super().query(state, model, state.feasible.inputs(state.point))
        return scores_of(model, inputs, state.goal), gradients

    def update(self, state: SurveyState, points: Tensor, response: Response) -> None:
        region, is_first = cast(PatchRegion, state.feasible.region), state.step == 0
        margins = state.observe(points, response)
        direction = response.gradients[0].nan_to_num(0.0, 1.0, -1.0)
        gaps = region.window_sums(region.gains(direction))
        # The steps may have room for more places than there are. Some then come up twice.
        turns, count = self._turns(state), gaps.isfinite().sum(1, keepdim=True).clamp_min(1)
        margins = margins.T.to(state.answers.dtype).where(turns < count, -torch.inf)
        copy_where(~is_first & ~state.done, state.answers.scatter(1, turns, margins), state.answers)
        every = torch.arange(state.places.shape[1], device=turns.device) % count
        copy_where(is_first, gaps.argsort(1, descending=True).gather(1, every), state.places)
        copy_where(is_first, region.corner(direction, state.point), state.corner)
        state.count_step(state.fooled)

    def _turns(self, state: SurveyState) -> Tensor:
        first = (state.step - 1).clamp(0, self.steps - 1)[:, None] * self.width
        return first + torch.arange(self.width, device=first.device)

    def measures(self, state: SurveyState) -> SurveyMeasures:
        return SurveyMeasures(state.places.gather(1, state.answers.argsort(1, descending=True)))


@dataclass(frozen=True, kw_only=True)
class AtPlace(Search[State]):
    """Frank-Wolfe at one place, where the region is a box. A job's seed is the place's number."""

    has_gradient = True

    def start(self, state: State) -> State:
        return state

    def propose(self, state: State) -> Tensor:
        return state.point[None]

    def losses(self, state: State, logits: Tensor) -> Tensor:
        return TargetMargin().values(state, logits)[:, None]

    def update(self, state: State, points: Tensor, response: Response) -> None:
        region = cast(PatchRegion, state.feasible.region)
        state.observe(points, response)
        corner = region.corner(response.gradients[0].nan_to_num(0.0, 1.0, -1.0), state.point)
        size = (2 / (2 + state.step) * ~state.done).to(corner.dtype)[:, None]
        state.point.lerp_(corner * region.by_value(region.window(state.seed)), size)
        state.count_step(state.fooled)
