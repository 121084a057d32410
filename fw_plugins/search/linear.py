"""Two measurements at the clean input: what the gradients promise, and what the model does."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot

from fw_plugins.core.random import derive, symmetric
from fw_plugins.core.rows import copy_where
from fw_plugins.search.search import Response, Search, State

# The short move, as a share of the long one. Hardly a ReLU switches along it.
SHORT = 1 / 128


def _random_moves(state: State, count: int) -> Tensor:
    """Return ``[count, B, D]``: a short random move, the same at full length, then others."""
    region = state.feasible.region
    keys = torch.arange(count - 1, device=state.seed.device)[:, None]
    noise = symmetric(derive(state.seed, keys), state.point.shape[1])
    # Where only some pixels may move, the sizes of the noise choose them.
    moves = region.random_move(noise)
    return torch.cat([SHORT * moves[:1], moves])


@dataclass(frozen=True)
class MeasuredState(State):
    """The state of a search of one step, which fills in a table of ``values``."""

    values: Tensor


@dataclass(frozen=True)
class LinearMeasures:
    """What ``Linearisation`` reports for each job and each of its R targets.

    Attributes:
        margin: ``[jobs, R]``, at the clean input.
        gap: What the gradient promises to add to it, at the best vertex.
        forecast: ``[jobs, R, 2]``: what it promises along the first two of ``Probes``.
    """

    margin: Tensor
    gap: Tensor
    forecast: Tensor


@dataclass(frozen=True, kw_only=True)
class Linearisation(Search[MeasuredState]):
    """A linear model of each target's margin, for one forward pass and a backward pass each."""

    steps: int = 1

    has_gradient = True

    def start(self, state: State) -> MeasuredState:
        values = state.margin.new_zeros(*state.target.shape, 4)
        return MeasuredState(**state.shared(), values=values)

    def passes_per_step(self, targets: int) -> int:
        return 1 + targets

    def propose(self, state: MeasuredState) -> Tensor:
        return state.point[None]

    def losses(self, state: MeasuredState, logits: Tensor) -> Tensor:
        return state.goal.margins(logits).gather(1, state.target)

    def update(self, state: MeasuredState, points: Tensor, response: Response) -> None:
        feasible, gradients = state.feasible, torch.stack(response.gradients).nan_to_num_(0, 0, 0)
        vertices = feasible.region.vertex(gradients, state.point.expand_as(gradients))
        moves = [feasible.point(feasible.inputs(move)) for move in _random_moves(state, 2)]
        gains = [vecdot(move, gradients).T for move in (vertices, *moves)]
        margin = response.margins[0].gather(1, state.target).to(points.dtype)
        found = torch.stack([margin, *gains], 2)
        copy_where(~state.done, found, state.values)
        # The job claims its most promising vertex, which the verifier then tries.
        promise, best = (margin + gains[0]).nan_to_num(-torch.inf).max(1)
        copy_where(~state.done, vertices.take_along_dim(best[None, :, None], 0)[0], state.best)
        copy_where(~state.done, promise.to(state.margin.dtype), state.margin)
        state.count_step()

    def measures(self, state: MeasuredState) -> LinearMeasures:
        return LinearMeasures(state.values[..., 0], state.values[..., 1], state.values[..., 2:])


@dataclass(frozen=True)
class MovedMargins:
    """What ``Probes`` reports.

    Attributes:
        moved: ``[jobs, K, width]``: every margin at each of the points.
    """

    moved: Tensor


@dataclass(frozen=True, kw_only=True)
class Probes(Search[MeasuredState]):
    """Every margin at ``width`` points: the clean input, a short random move, and long ones."""

    steps: int = 1
    is_exact: bool = True

    def start(self, state: State) -> MeasuredState:
        values = state.margins[..., None].expand(-1, -1, self.width)
        return MeasuredState(**state.shared(), values=values)

    def propose(self, state: MeasuredState) -> Tensor:
        return torch.cat([state.point[None], _random_moves(state, self.width - 1)])

    def update(self, state: MeasuredState, points: Tensor, response: Response) -> None:
        state.observe(points, response)
        copy_where(~state.done, response.margins.permute(1, 2, 0).to(points.dtype), state.values)
        state.count_step()

    def measures(self, state: MeasuredState) -> MovedMargins:
        return MovedMargins(state.values)
