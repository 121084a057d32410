"""The Frank-Wolfe loop, maximising a batch of independent problems."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fw_plugins.core.iterate import Iterate, Solution
from fw_plugins.core.regions import Region
from fw_plugins.core.steps import StepRule
from fw_plugins.core.tensors import concatenate, select


@dataclass(frozen=True)
class Observation:
    """The objective at one point per row. ``success`` marks points that need no improving."""

    value: Tensor
    success: Tensor
    gradient: Tensor | None


class Objective(Protocol):
    def __call__(self, point: Tensor, rows: Tensor, step: int, *, gradient: bool) -> Observation:
        """Evaluate the problems numbered ``rows``, each at its row of ``point``."""


StopRule = Callable[[int, Observation, Iterate, Tensor], Tensor]
"""Given the step, the observation, the state and the oracle's vertex: which rows are finished?"""


def stop_on_success(step: int, seen: Observation, state: Iterate, vertex: Tensor) -> Tensor:
    """Also stops a row that has no slope to start on, since it would never move."""
    return seen.success | ~state.has_slope


def frank_wolfe(
    objective: Objective,
    region: Region,
    start: Tensor,
    *,
    steps: int,
    rule: StepRule,
    momentum: float = 0.0,
    stop: StopRule | None = None,
    distortion: bool = False,
) -> Solution:
    """Take up to ``steps`` gradients from ``start``.

    Without ``stop``, every row takes every step and its last iterate is returned. With it,
    finished rows leave the batch and each row's best iterate is returned.
    """
    best = stop is not None
    state = Iterate.at(start, best=best, rewinds=rule.rewinds, distortion=distortion)
    stepper = rule.start(steps, state.best_value)
    gap = torch.zeros_like(state.best_value)
    finished: list[Iterate] = []

    for step in range(steps):
        seen = objective(state.point, state.rows, step, gradient=True)
        assert seen.gradient is not None
        state.absorb(seen.gradient, momentum, step)
        state.remember_best(seen.value, seen.success)

        size, stalled = stepper.advance(step, seen.value, state.best_value)
        if stalled is not None:
            state.rewind(stalled)

        vertex = region.vertex(state.direction, state.point)
        done = None if stop is None else stop(step, seen, state, vertex)
        retiring = done is not None and bool(done.any())
        if retiring or step == steps - 1:
            gap.index_copy_(0, state.rows, state.gap(vertex))
        state.mix(vertex, size)

        if done is not None and retiring:
            running = (~done).nonzero()[:, 0]
            finished.append(select(state, done.nonzero()[:, 0]))
            state, region = select(state, running), select(region, running)
            stepper.keep(running)
            if len(running) == 0:
                break

    if best and len(state.rows):
        seen = objective(state.point, state.rows, steps, gradient=False)
        state.remember_best(seen.value, seen.success)
    if finished:
        state = concatenate([*finished, state])
        state = select(state, state.rows.argsort())
    return state.solution(gap, best=best)
