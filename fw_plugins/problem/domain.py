"""A threat model applied to given inputs, which stay where they are until a batch is needed."""

from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.checks import as_tensor, broadcast
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.feasible_set import FeasibleSet, Space
from fw_plugins.problem.grids import FloatGrid, LevelGrid
from fw_plugins.problem.threat import Threat, pair

CHECK_BATCH = 256


class Domain:
    def __init__(
        self, threat: Threat, x: Tensor, device: torch.device, mask: Any = None, first: int = 0
    ) -> None:
        """``first`` is the position of ``x`` in the data, for a scale that differs by sample."""
        self.x, self.device, self.threat = x, device, threat
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.eps = self._radii(as_tensor("eps", threat.eps))
        self.mask = None if mask is None else self._movable(as_tensor("mask", mask))
        low, high = (self._per_feature("bounds", limit) for limit in threat.limits())
        slack, std = 0.0, None
        if threat.levels is not None:
            slack = 4 * torch.finfo(torch.float32).eps * float((high - low).max())
        # From here on the bounds are in the model's units.
        if threat.normalization is not None:
            mean, std = map(self._per_channel, pair("normalization", threat.normalization))
            low, high = (low - mean) / std, (high - mean) / std
        self.low, self.high = low, high
        if threat.scale is not None:  # one more unit between the model's inputs and eps
            std = (1 if std is None else std) / self._scales(
                as_tensor("scale", threat.scale), first
            )
        grid = LevelGrid(low, high, threat.levels - 1) if threat.levels else FloatGrid(x.dtype)
        self.space = Space(threat.norm, low, high, std, grid, slack, x.shape[1:], x.dtype)
        self._check_bounds()
        self._check_levels()

    def around(self, rows: slice = slice(None)) -> FeasibleSet:
        """The neighbourhood of the given samples, on the model's device."""
        mask = None if self.mask is None else self._batch(self.mask, rows)
        return self.space.around(self._batch(self.x, rows), self._batch(self.eps, rows), mask)

    def within_bounds(self, flat: Tensor) -> Tensor:
        # Normalising and undoing it leaves values a few roundings outside the bounds.
        error = 4 * max(torch.finfo(self.x.dtype).eps, torch.finfo(torch.float32).eps)
        allowance = error * torch.cat([self.low, self.high]).nan_to_num(0, 0, 0).abs().amax(0)
        return (flat >= self.low - allowance) & (flat <= self.high + allowance)

    def _batch(self, values: Tensor, rows: slice) -> Tensor:
        return values[rows].to(self.device, self.dtype, copy=True).flatten(1).contiguous()

    def _radii(self, eps: Tensor) -> Tensor:
        count = len(self.x)
        if eps.numel() == 1 or eps.shape == (count,):
            return eps.reshape(-1, 1).expand(count, 1)
        eps = broadcast("eps", eps, self.x.shape)
        if self.threat.norm == "Linf":
            return eps
        flat = eps.flatten(1)
        if (flat != flat[:, :1]).any():
            raise InputError(
                f"eps varies within a sample, which means nothing for the {self.threat.norm} norm. "
                "Give one eps per sample, or use Linf."
            )
        return flat[:, :1]

    def _movable(self, mask: Tensor) -> Tensor:
        if not ((mask == 0) | (mask == 1)).all():
            raise InputError(
                "The mask must hold only 0 (fixed) and 1 (may change). "
                "To scale the budget per feature, pass an array as eps."
            )
        return broadcast("mask", mask, self.x.shape)

    def _scales(self, scale: Tensor, first: int) -> Tensor:
        """Each feature's, with 1 for those that the mask now freezes."""
        if scale.ndim == 1 and self.x.ndim > 2 and len(scale) == self.x.shape[1]:
            scale = scale.view(-1, *[1] * (self.x.ndim - 2))
        rows = len(scale) if scale.ndim == self.x.ndim else 1
        each = broadcast("scale", scale.to(self.dtype), torch.Size((rows, *self.x.shape[1:])))
        largest = each.amax(0, keepdim=True)
        if ((each != largest) & (each != 0)).any():
            raise InputError(
                "scale may differ between samples only in which features are 0. "
                "Evaluate the samples of each scale separately."
            )
        if not each.all():
            own = each[first : first + len(self.x)] if rows > 1 else each
            is_free = broadcast("scale", own > 0, self.x.shape)
            self.mask = is_free if self.mask is None else self.mask * is_free.to(self.mask.device)
        return self._per_feature("scale", largest.where(largest > 0, 1))

    def _per_feature(self, name: str, value: Tensor) -> Tensor:
        shape = torch.Size((1, *self.x.shape[1:]))
        return broadcast(name, value.to(self.dtype), shape).flatten(1).to(self.device)

    def _per_channel(self, value: Tensor) -> Tensor:
        if value.ndim == 1:
            value = value.view(-1, *[1] * (self.x.ndim - 2))
        return self._per_feature("normalization", value)

    def _check_bounds(self) -> None:
        if len(self.x) == 0:
            return
        least, most = (extreme.flatten().to(self.low) for extreme in self.x.aminmax(dim=0))
        if not self.within_bounds(torch.stack([least, most])).all():
            raise InputError(
                f"The inputs range from {float(least.min()):.4g} to {float(most.max()):.4g}, "
                f"outside the bounds [{float(self.low.min()):.4g}, {float(self.high.max()):.4g}]. "
                "If they are normalised, declare it: normalization=(mean, std), "
                "--normalized true with --mean and --std, or set_normalization_used(mean, std) in "
                "torchattacks; in ART, pass raw inputs and give the classifier "
                "preprocessing=(mean, std). For data on another scale, set bounds, or clip_values "
                "in ART, and give eps on that scale."
            )

    def _check_levels(self) -> None:
        if self.threat.levels is None:
            return
        if self.x.dtype != self.dtype:
            raise InputTypeError(f"{self.x.dtype} is too coarse for levels. Pass float32 inputs.")
        for first in range(0, len(self.x), CHECK_BATCH):
            near = self.around(slice(first, first + CHECK_BATCH))
            rounded = self.space.grid.nearest(near.clean)
            allowed = near.region.eps * (1 if near.mask is None else near.mask)
            too_far = near.point(rounded).abs() > allowed + self.space.slack
            if too_far.any() or not near.admits(rounded).all():
                raise InputError(
                    f"Rounding the inputs to {self.threat.levels} levels already moves them "
                    "farther than eps or the mask allows. Round them first, or keep floats."
                )
