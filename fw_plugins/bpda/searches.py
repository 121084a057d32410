"""Frank-Wolfe searches that a relaxed model guides, while the real model judges every point.

``Crossings`` is for a model that rounds each input value, under a budget that all values share. A
value that moves without crossing a step gains nothing. So each value either stays or moves just
across a step, and choosing the crossings is a knapsack problem, which is solved greedily by gain
per cost (Dantzig, 1957).
"""

from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from fw_plugins.bpda.guide import Guide
from fw_plugins.bpda.staircase import Staircase
from fw_plugins.core.random import uniform
from fw_plugins.core.regions.region import update_momentum
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.models.model import Model
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.goals import Output
from fw_plugins.search.frank_wolfe import FrankWolfe, FrankWolfeMeasures, FrankWolfeState
from fw_plugins.search.search import State

# The steps' widths at the start and at the end of a run, as shares of a step. The first hides
# the steps almost wholly, and at the last the relaxed model nearly equals the real one.
FIRST_WIDTH, LAST_WIDTH = 0.3, 0.01
# The budget grows to its full size over this share of the steps, with a new gradient each time.
GROWING_SHARE = 0.5
# After the first item that does not fit, the knapsack is filled up this often with smaller ones.
REFILLS = 2


@dataclass(frozen=True)
class RelaxedState(FrankWolfeState):
    """The state of relaxed jobs.

    Attributes:
        relaxed_loss: The guide's loss at the latest point.
    """

    relaxed_loss: Tensor


@dataclass(frozen=True)
class RelaxedMeasures(FrankWolfeMeasures):
    """What relaxed jobs report.

    Attributes:
        relaxed_loss: The guide's loss at the last point. It says how close the job came even where
            the real scores are flat.
    """

    relaxed_loss: Tensor


@dataclass(frozen=True, kw_only=True)
class RelaxedFrankWolfe(FrankWolfe):
    """Frank-Wolfe on a guide whose steps sharpen during the run: graduated optimisation.

    Wide steps show which way to go, and narrow ones where the steps are, so that no budget stays
    on a value that does not cross one. A step costs three passes: two through the guide, and one
    through the real model, whose answer alone is reported.

    Attributes:
        guide: The relaxed model, or the user's surrogate.
        last_width: The steps' width at the end. Each job brings its first one.
        momentum: High by default, since the gradient of narrow steps changes from point to point.
    """

    guide: Guide
    last_width: float = LAST_WIDTH
    momentum: float = 0.75

    def start(self, state: State) -> RelaxedState:
        plain = super().start(state)
        shared = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return RelaxedState(**shared, relaxed_loss=per_job(-torch.inf, state.point))

    def passes_per_step(self, targets: int) -> int:
        return 3

    def strength(self, state: FrankWolfeState) -> Tensor:
        """Return each job's width, which falls geometrically from its first to the last."""
        progress = (state.step / (state.steps - 1).clamp_min(1)).clamp_max(1)
        return state.smoothing * torch.pow(self.last_width / state.smoothing, progress)

    def query(
        self, state: FrankWolfeState, model: Model, inputs: Tensor
    ) -> tuple[Output, list[Tensor]]:
        assert isinstance(state, RelaxedState)
        losses = partial(self.losses, state)
        relaxed, gradients = self.guide.gradients(inputs, losses, self.strength(state), state.goal)
        loss = losses(relaxed.logits)[:, 0].to(state.relaxed_loss.dtype)
        copy_where(~state.done, loss, state.relaxed_loss)
        with torch.no_grad():
            return model(inputs, goal=state.goal), gradients

    def _is_finished(
        self, state: FrankWolfeState, loss: Tensor, is_feasible: Tensor | None
    ) -> Tensor:
        """A small gap is no reason to rest here, since the steps are still sharpening."""
        finished = state.stopping.is_finished(state, loss)
        return finished if is_feasible is None else finished & is_feasible

    def measures(self, state: FrankWolfeState) -> RelaxedMeasures:
        assert isinstance(state, RelaxedState)
        return RelaxedMeasures(**vars(super().measures(state)), relaxed_loss=state.relaxed_loss)


@dataclass(frozen=True, kw_only=True)
class Crossings(RelaxedFrankWolfe):
    """Chooses at each step the crossings that gain most within the budget.

    Every step decides anew on each value's outermost crossing and on its next one, so a crossing
    that has stopped paying is given up for a better one. The region must have a ``power``, and
    the guide a straight staircase, whose gradient is the gain of a crossing.
    """

    def step(
        self, state: FrankWolfeState, loss: Tensor, gradient: Tensor, running: Tensor
    ) -> tuple[Tensor, Tensor]:
        staircase, feasible = self.guide.staircase, state.feasible
        assert staircase is not None
        update_momentum(state.direction, gradient, self.momentum, state.step)
        self._check_direction(state, running)

        def move_to(level: Tensor) -> Tensor:
            return feasible.point(staircase.nearest_on(level, feasible.clean))

        home = staircase.level_of(feasible.clean)
        level = staircase.level_of(feasible.inputs(state.point).flatten(1))
        outward, wanted = (level - home).sign(), state.direction.sign().long()
        inner = level - outward
        inner_cost, cost, next_cost = (
            _cost(feasible, move_to(one)) for one in (inner, level, level + wanted)
        )
        keeping = (cost - inner_cost).where(wanted * outward > 0, torch.inf)
        advancing = (next_cost - cost).where((wanted != 0) & (wanted * outward >= 0), torch.inf)

        share = ((state.step + 1) / (GROWING_SHARE * state.steps)).clamp_max(1)[:, None]
        whole = _budget(feasible)
        budget = (share * whole).maximum(cost.sum(1, keepdim=True)).minimum(whole)
        taken = knapsack(
            state.direction.abs().repeat(1, 2),
            torch.cat([keeping, advancing], 1),
            budget - inner_cost.sum(1, keepdim=True),
        )
        crossed = taken.view(len(taken), 2, -1).sum(1)
        point = feasible.region.pull_inside(move_to(inner + wanted * crossed))
        gap = torch.linalg.vecdot(point - state.point, state.direction)
        copy_where(running, point, state.point)
        return running / (state.step + 1.0), gap


def knapsack(gain: Tensor, cost: Tensor, budget: Tensor) -> Tensor:
    """Return a mask of the items to take: those with the most gain per cost that fit.

    Args:
        gain: ``[B, items]``, not negative.
        cost: The same shape. Infinity or NaN rules an item out.
        budget: ``[B, 1]``.
    """
    cost = cost.nan_to_num(torch.inf, torch.inf).clamp_min(torch.finfo(cost.dtype).tiny ** 0.5)
    order = (gain / cost).argsort(dim=1, descending=True, stable=True)
    cost = cost.gather(1, order)
    taken = torch.zeros_like(cost, dtype=torch.bool)
    for _ in range(1 + REFILLS):
        left = budget - cost.where(taken, 0).sum(1, keepdim=True)
        fits = ~taken & (cost <= left)
        taken = taken | (fits & (cost.where(fits, 0).cumsum(1) <= left))
    return torch.zeros_like(taken).scatter(1, order, taken)


def points_at_steps(staircase: Staircase, feasible: FeasibleBatch, seed: Tensor) -> Tensor:
    """Return feasible points with many values where a step may be, to locate the steps exactly."""
    shares = uniform(seed, feasible.clean.shape[1]).to(feasible.clean)
    move = feasible.point(staircase.within_nearest_step(feasible.clean, shares))
    taken = knapsack(torch.ones_like(move), _cost(feasible, move), _budget(feasible))
    return feasible.region.pull_inside(move.where(taken, 0))


def _cost(feasible: FeasibleBatch, move: Tensor) -> Tensor:
    """Return what each coordinate's move takes of the budget, or infinity outside the box."""
    region = feasible.region
    assert region.power is not None
    is_allowed = (region.lower <= move) & (move <= region.upper)
    return move.abs().pow(region.power).where(is_allowed, torch.inf)


def _budget(feasible: FeasibleBatch) -> Tensor:
    assert feasible.region.power is not None
    return feasible.region.radius.pow(feasible.region.power)
