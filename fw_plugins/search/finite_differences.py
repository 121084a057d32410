"""A Frank-Wolfe step without autograd: gradients measured across the whole width of the ball.

Rounding, clipping and other masks hide the derivative, but not the change over a step of eps.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.core.regions import Region
from fw_plugins.search.blocks import cuts, partition
from fw_plugins.search.search import Response, Search, State

STEP_SIZES = (1.0, 0.7, 0.4, 0.2)
WIDTH = 64


@dataclass
class Differences(State):
    """A measurement may leave the ball, so ``near`` is twice as wide as ``ball``."""

    ball: Region
    gradients: Tensor
    """``[B, blocks, R]``: the change in each target's lead, per unit of each block."""
    widths: Tensor


@dataclass(frozen=True, kw_only=True)
class FiniteDifferences(Search[Differences]):
    """Two passes per block serve all the targets at once. The last step tries their vertices."""

    blocks: int
    is_paired = True

    @classmethod
    def over(cls, shape: torch.Size, blocks: int) -> "FiniteDifferences":
        steps = -(-2 * math.prod(cuts(shape, blocks)) // WIDTH)
        return cls(steps=steps + 1, width=WIDTH, blocks=blocks)

    def start(self, state: State) -> Differences:
        ball, state.near = state.near.region, state.near.widened(2.0)
        count, half = len(state.point), self.width // 2
        gradients = state.point.new_zeros(count, self.steps * half, state.target.shape[1])
        widths = state.point.new_zeros(count, half)
        return Differences(**state.shared(), ball=ball, gradients=gradients, widths=widths)

    def propose(self, state: Differences) -> Tensor:
        point, wide, half = state.point, state.near.region, self.width // 2
        labels = partition(state.near.space.shape, self.blocks, point.device)
        blocks = (labels == self._measured(state).T[..., None]).to(point.dtype)
        move = blocks * (state.ball.eps / wide.norm(blocks).clamp_min(1))
        ends = torch.cat([(point + move).minimum(wide.upper), (point - move).maximum(wide.lower)])
        state.widths = (ends[:half] - ends[half:]).sum(2).T.contiguous()
        is_last = state.step == self.steps - 1
        if wide.may_wait and not is_last.any():
            return ends

        directions = state.gradients.index_select(1, labels).permute(2, 0, 1)
        vertices = state.ball.vertex(directions, point.expand_as(directions))
        tried = torch.cat([point.lerp(vertices, size) for size in STEP_SIZES])
        tried = tried.repeat(-(-self.width // len(tried)), 1, 1)[: self.width]
        return tried.where(is_last[:, None], ends)

    def update(self, state: Differences, points: Tensor, answer: Response) -> None:
        is_last = state.step >= self.steps - 1
        state.observe(points, answer, is_last)
        leads = state.goal.leads(answer.logits).gather(2, state.target.expand(self.width, -1, -1))
        up, down = leads.transpose(0, 1).to(points.dtype).chunk(2, 1)
        found = ((up - down) / state.widths[..., None]).nan_to_num(0, 0, 0) * ~is_last[
            :, None, None
        ]
        state.gradients.scatter_(1, self._measured(state)[..., None].expand_as(found), found)
        state.count_step(state.done)

    def _measured(self, state: Differences) -> Tensor:
        """``[B, width / 2]``: the blocks of each job's current step."""
        half = self.width // 2
        first = state.step.clamp_max(self.steps - 1)[:, None] * half
        return first + torch.arange(half, device=first.device)

    def measures(self, state: Differences) -> dict[str, Tensor]:
        return {"flat": ~state.gradients.flatten(1).any(1)}
