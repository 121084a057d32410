"""Raising the weakest of several conditions, by the exponential method of multipliers.

The plain minimum would swing from one condition to the next, and stall short of the optimum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# Conditions within this many steps' gain of the weakest share its weight.
SOFTNESS = 2.0
# How fast the multipliers follow the weights, and the least from which one can come back.
RATE, LEAST_WEIGHT = 0.3, 1e-3


@dataclass
class Balance:
    log_multipliers: Tensor
    largest_gap: Tensor
    temperature: Tensor

    @classmethod
    def over(cls, conditions: Tensor) -> "Balance":
        zeros = torch.zeros_like(conditions)
        return cls(zeros, zeros[:, 0].clone(), zeros[:, 0].clone())

    def weakest(self, conditions: Tensor) -> Tensor:
        """A weighted mean. It is never below the minimum, so its gap still rules a job out."""
        values = conditions.detach()
        return (self._weights(values) * conditions.where(values.isfinite(), 0)).sum(1)

    def advance(self, conditions: Tensor, size: Tensor, gap: Tensor) -> None:
        self.largest_gap = self.largest_gap.maximum(gap)
        self.temperature = SOFTNESS * size * self.largest_gap
        weights = self._weights(conditions).clamp_min(LEAST_WEIGHT)
        self.log_multipliers = self.log_multipliers.lerp(weights.log().to(size.dtype), RATE)

    def _weights(self, values: Tensor) -> Tensor:
        behind = (values - values.amin(1, keepdim=True)) / self.temperature[:, None].clamp_min(
            1e-20
        )
        return (self.log_multipliers - behind).softmax(1)
