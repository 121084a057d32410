"""Two measurements at the clean input: what the gradients promise, and what the model does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.core.random import derive, symmetric
from fw_plugins.search.search import Response, Search, State

# The short move, as a share of the long one. Hardly a ReLU switches along it.
SHORT = 1 / 128


def _moves(state: State, count: int) -> Tensor:
    """``[count, B, D]``: a short random move, the same at full length, and further long ones."""
    region = state.near.region
    keys = torch.arange(-1, count - 1, device=state.seed.device).clamp_min(0)[:, None]
    signs = symmetric(derive(state.seed, keys[1:]), state.point.shape[1]).sign_().to(state.point)
    moves = (signs * (region.eps / region.norm(signs))).clamp_(region.lower, region.upper)
    return torch.cat([SHORT * moves[:1], moves])


@dataclass
class Measured(State):
    values: Tensor


@dataclass(frozen=True, kw_only=True)
class Linearisation(Search[Measured]):
    """One forward pass, and a backward pass for each target."""

    steps: int = 1
    is_exact = True
    has_gradient = True

    def start(self, state: State) -> Measured:
        return Measured(**state.shared(), values=state.point.new_zeros(*state.target.shape, 4))

    def propose(self, state: Measured) -> Tensor:
        return state.point[None]

    def losses(self, state: Measured, logits: Tensor) -> Tensor:
        return state.goal.leads(logits).gather(1, state.target)

    def update(self, state: Measured, points: Tensor, answer: Response) -> None:
        moves = [state.near.point(state.near.inputs(move)) for move in _moves(state, 2)]
        columns = []
        for gradient in answer.gradients:
            ends = state.near.region.vertex(gradient.nan_to_num_(0, 0, 0), state.point), *moves
            columns.append(torch.stack([torch.linalg.vecdot(end, gradient) for end in ends], 1))
        lead = self.losses(state, answer.logits[0])[..., None].to(points.dtype)
        found = torch.cat([lead, torch.stack(columns, 1)], 2)
        state.values = state.values.where(state.done[:, None, None], found)
        state.count_step(state.done)

    def measures(self, state: Measured) -> dict[str, Tensor]:
        """Each target's lead and gap, and the forecast of its change along ``Probes``' moves."""
        values = state.values
        return {"lead": values[..., 0], "gap": values[..., 1], "forecast": values[..., 2:]}


@dataclass(frozen=True, kw_only=True)
class Probes(Search[Measured]):
    """Every class's lead after ``width`` random moves."""

    steps: int = 1
    is_exact = True

    def start(self, state: State) -> Measured:
        return Measured(**state.shared(), values=state.leads[..., None].repeat(1, 1, self.width))

    def propose(self, state: Measured) -> Tensor:
        return _moves(state, self.width)

    def update(self, state: Measured, points: Tensor, answer: Response) -> None:
        state.observe(points, answer)
        found = state.goal.leads(answer.logits).permute(1, 2, 0).to(points.dtype)
        state.values = state.values.where(state.done[:, None, None], found)
        state.count_step(state.done)

    def measures(self, state: Measured) -> dict[str, Tensor]:
        return {"moved": state.values}
