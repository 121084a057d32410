"""Iterated local search (Lourenço, Martin and Stützle, 2003), with Frank-Wolfe as its local search.

A restart forgets all that a good point has got right. This search redraws one block of it, climbs
again, and keeps the better of the two. Climbs are too short to settle on a ridge, so the last part
of a job refines the best of them in ever shorter steps.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from fw_plugins.core.random import derive, symmetric
from fw_plugins.core.regions.region import update_momentum
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.search.blocks import random_blocks
from fw_plugins.search.frank_wolfe import FrankWolfe, FrankWolfeState, frank_wolfe_step
from fw_plugins.search.search import SMOOTHED_SHARE, State

CLIMB_STEPS, REFINING_SHARE = 30, 0.15
# The first step sizes of a climb and of the refinement. Both fall to zero along a parabola.
CLIMB_SIZE, REFINING_SIZE = 0.5, 0.1
# The shares of the input that a redrawn block may cover.
BLOCK_SHARES = 1 / 30, 1 / 3


@dataclass(frozen=True)
class LocalState(FrankWolfeState):
    """The state of such jobs.

    Attributes:
        incumbent: The best point of any climb. The job's start is none, since it is refined
            already, and no climb would beat it.
        incumbent_loss: The loss there.
    """

    incumbent: Tensor
    incumbent_loss: Tensor


@dataclass(frozen=True, kw_only=True)
class LocalSearch(FrankWolfe):
    """The search, for a convex region."""

    momentum: float = 0.6

    @staticmethod
    def _climbing_steps(state: State) -> Tensor:
        return ((1 - REFINING_SHARE) * state.steps).long() // CLIMB_STEPS * CLIMB_STEPS

    def start(self, state: State) -> LocalState:
        plain = super().start(state)
        shared = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return LocalState(
            **shared, incumbent=state.point, incumbent_loss=per_job(-torch.inf, state.point)
        )

    def strength(self, state: FrankWolfeState) -> Tensor:
        left = 1 - state.step % CLIMB_STEPS / (SMOOTHED_SHARE * CLIMB_STEPS)
        return state.smoothing * left.clamp_min(0) * (state.step < self._climbing_steps(state))

    def step(
        self, state: FrankWolfeState, loss: Tensor, gradient: Tensor, running: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(state, LocalState)
        region, climbing, taken = (
            state.feasible.region,
            self._climbing_steps(state),
            state.step % CLIMB_STEPS,
        )
        is_better = (loss > state.incumbent_loss) & (state.step >= CLIMB_STEPS // 2)
        copy_where(is_better, state.point, state.incumbent)
        copy_where(is_better, loss, state.incumbent_loss)

        update_momentum(state.direction, gradient, self.momentum, state.step)
        self._check_direction(state, running)
        climb = CLIMB_SIZE * (1 - taken / CLIMB_STEPS) ** 2
        refinement = REFINING_SIZE * ((state.steps - state.step) / (state.steps - climbing)) ** 2
        size = (climb.where(state.step < climbing, refinement) * running).to(state.point.dtype)
        gap = frank_wolfe_step(region, state.point, state.direction, size[:, None])
        assert gap is not None

        ends = (taken == CLIMB_STEPS - 1) & (state.step < climbing) & running
        if not region.may_wait or ends.any():
            copy_where(ends, self._redrawn(state, state.step + 1 < climbing), state.point)
            state.direction.mul_(~ends[:, None])
        return size, gap

    def _redrawn(self, state: LocalState, chosen: Tensor) -> Tensor:
        """Return the incumbents, with a new block in the chosen jobs."""
        seed, point = derive(state.seed, state.step), state.incumbent
        block = random_blocks(state.feasible.space.shape, seed, BLOCK_SHARES).to(point.dtype)
        signs = block * symmetric(derive(seed, 1), point.shape[1]).sign().to(point.dtype)
        return state.feasible.region.random_change(point, signs, seed).where(chosen[:, None], point)

    def _is_finished(
        self, state: FrankWolfeState, loss: Tensor, is_feasible: Tensor | None
    ) -> Tensor:
        """A small gap is no reason to rest, since the next climb begins elsewhere."""
        return state.stopping.is_finished(state, loss)
