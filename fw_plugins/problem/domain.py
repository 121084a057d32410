"""A threat model applied to given inputs, which stay where they are until a batch is needed."""

from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.regions import REGIONS
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.checks import as_tensor, broadcast
from fw_plugins.problem.grids import FloatGrid, Grid, LevelGrid
from fw_plugins.problem.neighbourhood import Neighbourhood
from fw_plugins.problem.threat import Threat, pair

CHECK_BATCH = 256


class Domain:
    def __init__(self, threat: Threat, x: Tensor, device: torch.device, mask: Any = None) -> None:
        self.x, self.device, self.threat = x, device, threat
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.eps = self._radii(as_tensor("eps", threat.eps))
        self.mask = None if mask is None else self._movable(as_tensor("mask", mask))
        low, high = (self._per_feature("bounds", limit) for limit in threat.limits())
        # From here on the bounds are in the model's units.
        self.low, self.high, self.std = low, high, None
        if threat.normalization is not None:
            mean, self.std = map(self._per_channel, pair("normalization", threat.normalization))
            self.low, self.high = (low - mean) / self.std, (high - mean) / self.std

        self.grid: Grid = FloatGrid(x.dtype)
        self.slack = 0.0
        if threat.levels is not None:
            self.grid = LevelGrid(self.low, self.high, threat.levels - 1)
            self.slack = 4 * torch.finfo(torch.float32).eps * float((high - low).max())
        self._check_bounds()
        self._check_levels()

    def around(self, rows: Tensor, widen: float = 1.0) -> Neighbourhood:
        """The neighbourhood of the given samples on the model's device, at ``widen`` times eps."""
        mask = None if self.mask is None else self._batch(self.mask, rows)
        return self.surround(self._batch(self.x, rows), self._batch(self.eps, rows) * widen, mask)

    def surround(self, clean: Tensor, eps: Tensor, mask: Tensor | None = None) -> Neighbourhood:
        """The neighbourhood of any flat inputs of this domain's form."""
        reach = eps if self.std is None else eps / self.std
        if mask is not None:
            reach = reach * mask
        floor = self.grid.farthest(clean, (clean - reach).maximum(self.low).minimum(clean), reach)
        ceiling = self.grid.farthest(
            clean, (clean + reach).minimum(self.high).maximum(clean), reach
        )
        lower, upper = (floor - clean).clamp_max_(0), (ceiling - clean).clamp_min_(0)
        if self.std is not None:
            lower, upper = lower * self.std, upper * self.std
        return Neighbourhood(
            region=REGIONS[self.threat.norm].within(eps, lower, upper),
            clean=clean,
            floor=floor,
            ceiling=ceiling,
            std=self.std,
            grid=self.grid,
            slack=self.slack,
            shape=self.x.shape[1:],
            dtype=self.x.dtype,
        )

    def within_bounds(self, flat: Tensor) -> Tensor:
        # Normalising and undoing it leaves values a few roundings outside the bounds.
        error = 4 * max(torch.finfo(self.x.dtype).eps, torch.finfo(torch.float32).eps)
        allowance = error * torch.cat([self.low, self.high]).nan_to_num(0, 0, 0).abs().amax(0)
        return (flat >= self.low - allowance) & (flat <= self.high + allowance)

    def _batch(self, values: Tensor, rows: Tensor) -> Tensor:
        return values.index_select(0, rows.to(values.device)).to(self.device, self.dtype).flatten(1)

    def _radii(self, eps: Tensor) -> Tensor:
        count = len(self.x)
        if eps.numel() == 1 or eps.shape == (count,):
            return eps.to(self.x.device, self.dtype).reshape(-1, 1).expand(count, 1)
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
        for rows in torch.arange(len(self.x), device=self.x.device).split(CHECK_BATCH):
            near = self.around(rows)
            rounded = self.grid.nearest(near.clean)
            allowed = near.region.eps * (1 if self.mask is None else self._batch(self.mask, rows))
            too_far = near.point(rounded).abs() > allowed + self.slack
            if too_far.any() or not near.admits(rounded).all():
                raise InputError(
                    f"Rounding the inputs to {self.threat.levels} levels already moves them "
                    "farther than eps or the mask allows. Round them first, or keep floats."
                )
