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
    """The rows still running. ``rows`` holds their positions in the original batch.

    A pass over a ``[B, D]`` tensor costs about 1% of a small model's gradient, so the fields
    that a run has no use for are None.
    """

    rows: Tensor
    point: Tensor
    direction: Tensor
    best_value: Tensor
    has_slope: Tensor
    not_finite: Tensor
    best_point: Tensor | None
    best_direction: Tensor | None
    signs: Tensor | None
    """``[B, 2, D]``: the direction's signs and their absolute values, mixed as the vertices are."""

    @classmethod
    def at(cls, start: Tensor, *, best: bool, rewinds: bool, distortion: bool) -> "Iterate":
        count, width = start.shape
        return cls(
            rows=torch.arange(count, device=start.device),
            point=start.clone(),
            direction=torch.zeros_like(start),
            best_value=start.new_full((count,), -torch.inf),
            has_slope=start.new_zeros(count, dtype=torch.bool),
            not_finite=start.new_zeros(count, dtype=torch.bool),
            best_point=start.clone() if best or rewinds else None,
            best_direction=torch.zeros_like(start) if rewinds else None,
            signs=start.new_zeros(count, 2, width) if distortion else None,
        )

    def absorb(self, gradient: Tensor, momentum: float, step: int) -> None:
        """``m <- beta m + (1 - beta) g``, rescaled to a mean so that the gap keeps its units."""
        self.direction.lerp_(gradient, (1 - momentum) / (1 - momentum ** (step + 1)))
        length = torch.linalg.vector_norm(self.direction, dim=1)
        self.has_slope |= length > 0
        self.not_finite |= ~length.isfinite()
        self.direction.nan_to_num_(0.0, 1.0, -1.0)

    def remember_best(self, value: Tensor, success: Tensor) -> None:
        better = (value > self.best_value) | success
        self.best_value = torch.where(better, value, self.best_value)
        _copy_rows(self.best_point, self.point, better)
        _copy_rows(self.best_direction, self.direction, better)

    def rewind(self, rows: Tensor) -> None:
        _copy_rows(self.point, self.best_point, rows)
        _copy_rows(self.direction, self.best_direction, rows)

    def gap(self, vertex: Tensor) -> Tensor:
        return (vertex - self.point).mul_(self.direction).sum(1)

    def mix(self, vertex: Tensor, size: Tensor) -> None:
        """``x <- x + gamma (v - x)``."""
        weight = size[:, None]
        self.point.lerp_(vertex, weight)
        if self.signs is not None:
            signs = self.direction.sign()
            self.signs[:, 0].lerp_(signs, weight)
            self.signs[:, 1].lerp_(signs.abs_(), weight)

    def solution(self, gap: Tensor, *, best: bool) -> Solution:
        distortion = torch.full_like(gap, torch.nan)
        if self.signs is not None:
            mixed, support = self.signs.square().sum(2).sqrt().unbind(1)
            distortion = (mixed / support).nan_to_num(0.0)
        point = self.best_point if best and self.best_point is not None else self.point
        return Solution(point, self.best_value, gap, distortion, self.not_finite | ~self.has_slope)


def _copy_rows(into: Tensor | None, source: Tensor | None, rows: Tensor) -> None:
    if into is not None and source is not None:
        # Exact at weights 0 and 1; faster than where(), and unlike a mask index it never waits.
        into.lerp_(source, rows[:, None].to(into.dtype))
