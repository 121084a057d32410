"""What the loop remembers about each row, and what it hands back."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Solution:
    """Per row: the point found, and what the path to it showed."""

    point: Tensor
    value: Tensor
    """The highest value seen."""
    gap: Tensor
    """The Frank-Wolfe gap at the last gradient taken."""
    distortion: Tensor
    """1 where the gradient's signs never changed, less where they did, 0 where it was zero."""
    blind: Tensor
    """The gradient was not finite at some step, or zero at every step."""


@dataclass
class Iterate:
    """The rows still running. ``rows`` holds their positions in the original batch."""

    rows: Tensor
    point: Tensor
    direction: Tensor
    gap: Tensor
    best_point: Tensor
    best_direction: Tensor
    best_value: Tensor
    mixed_signs: Tensor
    mixed_support: Tensor
    not_finite: Tensor

    @classmethod
    def at(cls, start: Tensor) -> "Iterate":
        count = len(start)
        return cls(
            rows=torch.arange(count, device=start.device),
            point=start.clone(),
            direction=torch.zeros_like(start),
            gap=start.new_zeros(count),
            best_point=start.clone(),
            best_direction=torch.zeros_like(start),
            best_value=start.new_full((count,), -torch.inf),
            mixed_signs=torch.zeros_like(start),
            mixed_support=torch.zeros_like(start),
            not_finite=start.new_zeros(count, dtype=torch.bool),
        )

    def absorb(self, gradient: Tensor, momentum: float, step: int) -> None:
        """``m <- beta m + (1 - beta) g``, rescaled to a mean so that the gap keeps its units."""
        self.not_finite |= ~gradient.sum(1).isfinite()
        gradient = gradient.nan_to_num(0.0, 1.0, -1.0)
        self.direction.lerp_(gradient, (1 - momentum) / (1 - momentum ** (step + 1)))

    def remember_best(self, value: Tensor, success: Tensor) -> None:
        better = (value > self.best_value) | success
        self.best_value = torch.where(better, value, self.best_value)
        _copy_rows(self.best_point, self.point, better)
        _copy_rows(self.best_direction, self.direction, better)

    def rewind(self, rows: Tensor) -> None:
        _copy_rows(self.point, self.best_point, rows)
        _copy_rows(self.direction, self.best_direction, rows)

    def mix(self, vertex: Tensor, size: Tensor) -> None:
        """``x <- x + gamma (v - x)``, and the same mix of signs for the distortion."""
        weight = size[:, None]
        self.point.lerp_(vertex, weight)
        signs = self.direction.sign()
        self.mixed_signs.lerp_(signs, weight)
        self.mixed_support.lerp_(signs.abs_(), weight)

    def solution(self, *, best: bool) -> Solution:
        support = self.mixed_support.norm(dim=1)
        return Solution(
            point=self.best_point if best else self.point,
            value=self.best_value,
            gap=self.gap,
            distortion=(self.mixed_signs.norm(dim=1) / support).nan_to_num(0.0),
            blind=self.not_finite | (support == 0),
        )


def _copy_rows(into: Tensor, source: Tensor, rows: Tensor) -> None:
    # Exact at weights 0 and 1; faster than where(), and unlike a mask index it never waits.
    into.lerp_(source, rows[:, None].to(into.dtype))
