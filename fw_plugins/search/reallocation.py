"""Frank-Wolfe's counterpart for a sum of many saturating terms under a budget in L1.

The oracle spends the whole budget on a few values, far beyond where their terms stop rising. Here
each value moves in proportion to its gradient, and all pay the same toll for what they use. So the
budget ends up where it gains most, as it does in a greedy knapsack.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot

from fw_plugins.core.regions.region import update_momentum
from fw_plugins.core.rows import copy_where
from fw_plugins.search.frank_wolfe import FrankWolfe, FrankWolfeState

# Rounds of the bisection for the toll.
TOLL_ROUNDS = 24


@dataclass(frozen=True, kw_only=True)
class Reallocation(FrankWolfe):
    """Projected ascent in L1. The rule's step size is the step's length, as a share of eps."""

    def step(
        self, state: FrankWolfeState, loss: Tensor, gradient: Tensor, running: Tensor
    ) -> tuple[Tensor, Tensor]:
        region, point = state.feasible.region, state.point
        update_momentum(state.direction, gradient, self.momentum, state.step)
        self._check_direction(state, running)
        size = state.rule.advance(state, loss) * running
        room = torch.where(state.direction > 0, region.upper - point, point - region.lower)
        direction = state.direction * (room > 0)
        moved = (
            point
            + (size[:, None] * region.eps / region.norm(direction)).nan_to_num(0, 0, 0) * direction
        )

        def after(toll: Tensor) -> Tensor:
            shrunk = moved.sign() * (moved.abs() - toll).clamp_min(0)
            return shrunk.clamp(region.lower, region.upper)

        high = moved.abs().amax(1, keepdim=True)
        low = torch.zeros_like(high)
        for _ in range(TOLL_ROUNDS):
            middle = (low + high) / 2
            fits = region.norm(after(middle)) <= region.eps
            low, high = low.where(fits, middle), middle.where(fits, high)
        gap = vecdot(region.vertex(state.direction, point) - point, state.direction)
        copy_where(running, after(high), point)
        return size, gap
