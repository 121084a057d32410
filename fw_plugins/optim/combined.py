"""Several optimizers behind one, so that a scheduler, a loss scale or a checkpoint serves all."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer


class Combined(Optimizer):
    """An optimizer that holds the groups and the state of its parts, and steps each in turn.

    Args:
        parts: Optimizers of different weights.
    """

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts, self.defaults = parts, dict(parts[0].defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = iter(self.param_groups)
        for part in self.parts:
            # Loading a state replaces both.
            part.state, part.param_groups = self.state, [*islice(groups, len(part.param_groups))]
            part.step()
        return loss
