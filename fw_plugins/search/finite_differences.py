"""A Frank-Wolfe step without autograd: gradients measured across the whole width of the ball.

Rounding, clipping and other masks hide the derivative, but not the change over a step of eps.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.regions import PixelRegion, Region
from fw_plugins.search.blocks import cuts, partition
from fw_plugins.search.hull import unrounded
from fw_plugins.search.search import Response, Search, State

STEP_SIZES = (1.0, 0.7, 0.4, 0.2)
WIDTH = 64


@dataclass(frozen=True)
class DifferencesState(State):
    """The state of such jobs. A measurement may leave the ball, so ``feasible`` is wider.

    Attributes:
        ball: The threat's own region.
        gradients: ``[B, blocks, R]``: the change in each target's margin, per unit of each block.
        widths: The distance between the two ends of each measurement of this step.
    """

    ball: Region
    gradients: Tensor
    widths: Tensor


@dataclass(frozen=True)
class DifferencesMeasures:
    """What ``FiniteDifferences`` reports.

    Attributes:
        flat: No measurement changed any margin.
    """

    flat: Tensor


@dataclass(frozen=True, kw_only=True)
class FiniteDifferences(Search[DifferencesState]):
    """Central differences over blocks of features. The last step tries the vertices they give.

    Two passes for each block serve all the targets at once.

    Attributes:
        blocks: About how many blocks the input is cut into.
    """

    blocks: int
    is_exact: bool = True  # rounding would drown the change of a single block

    is_paired = True

    @classmethod
    def over(cls, shape: torch.Size, blocks: int) -> "FiniteDifferences":
        """Return the search with as many steps as inputs of this shape need."""
        steps = -(-2 * math.prod(cuts(shape, blocks)) // WIDTH)
        return cls(steps=steps + 1, width=WIDTH, blocks=blocks)

    def start(self, state: State) -> DifferencesState:
        count, half = len(state.point), self.width // 2
        limits_pixels = isinstance(state.feasible.region, PixelRegion)
        wide = unrounded(state.feasible) if limits_pixels else state.feasible.widened(2.0)
        return DifferencesState(
            **replace(state, feasible=wide).shared(),
            ball=state.feasible.region,
            gradients=state.point.new_zeros(count, self.steps * half, state.target.shape[1]),
            widths=state.margin.new_zeros(count, half),
        )

    def propose(self, state: DifferencesState) -> Tensor:
        point, wide, half = state.point, state.feasible.region, self.width // 2
        labels = partition(state.feasible.space.shape, self.blocks, point.device)
        blocks = (labels == self._measured(state).T[..., None]).to(point.dtype)
        if isinstance(wide, PixelRegion):  # a pixel that moves goes all the way
            move = blocks * (wide.upper - wide.lower)
        else:
            move = blocks * (state.ball.eps / wide.norm(blocks).clamp_min(1))
        ends = torch.cat([(point + move).minimum(wide.upper), (point - move).maximum(wide.lower)])
        state.widths.copy_((ends[:half] - ends[half:]).sum(2).T)
        is_last = state.step == self.steps - 1
        if wide.may_wait and not is_last.any():
            return ends

        directions = state.gradients.index_select(1, labels).permute(2, 0, 1)
        vertices = state.ball.vertex(directions, point.expand_as(directions))
        tried = torch.cat([point.lerp(vertices, size) for size in STEP_SIZES])
        if not state.ball.is_convex:
            tried = state.ball.pull_inside(tried)
        tried = tried.repeat(-(-self.width // len(tried)), 1, 1)[: self.width]
        return tried.where(is_last[:, None], ends)

    def update(self, state: DifferencesState, points: Tensor, response: Response) -> None:
        is_last = state.step >= self.steps - 1
        state.observe(points, response, is_last)
        margins = response.margins.gather(2, state.target.expand(self.width, -1, -1))
        up, down = margins.transpose(0, 1).to(points.dtype).chunk(2, 1)
        slopes = ((up - down) / state.widths[..., None]).nan_to_num(0, 0, 0)
        slopes = slopes.masked_fill(is_last[:, None, None], 0)
        state.gradients.scatter_(1, self._measured(state)[..., None].expand_as(slopes), slopes)
        state.count_step()

    def _measured(self, state: DifferencesState) -> Tensor:
        """Return ``[B, width / 2]``: the blocks of each job's current step."""
        half = self.width // 2
        first = state.step.clamp_max(self.steps - 1)[:, None] * half
        return first + torch.arange(half, device=first.device)

    def measures(self, state: DifferencesState) -> DifferencesMeasures:
        return DifferencesMeasures(flat=~state.gradients.flatten(1).any(1))
