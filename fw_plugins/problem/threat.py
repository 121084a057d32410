"""The threat model: how far an attacker may move which inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import (
    as_tensor,
    broadcast,
    require_count,
    require_finite,
)
from fw_plugins.core.devices import HOST
from fw_plugins.core.regions import Norm, Region, region_named
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.feasible_set import FeasibleSet, Space

if TYPE_CHECKING:
    from fw_plugins.tables import Column, Constraints, Limits


Numbers = float | Sequence[float] | Tensor | NDArray[Any]

# Samples are checked against the levels in batches of about this many values.
CHECKED_VALUES = 2**22


@dataclass(frozen=True, kw_only=True, eq=False)
class Threat:
    """What the user allows an attacker to do. It is checked once, when it is made.

    Args:
        norm: The name of the region in which a perturbation must lie.
        eps: Its radius: one number, one for each sample, or for a box any shape that broadcasts
            to the inputs.
        bounds: The valid range of the data, in the units of eps, or None.
        normalization: The ``(mean, std)`` of each channel that was already applied to the
            inputs. eps and the bounds refer to the data before that.
        levels: Keep examples on this many evenly spaced values between the bounds: 256 for 8-bit
            images.
        scale: A feature may move by eps times its scale, and 0 freezes it.
        constraints: For the rows of a table, what else must hold.

    Raises:
        InputError: If a setting is out of range, or is likely to be in the wrong units.
    """

    norm: Norm = "Linf"
    eps: Numbers = 8 / 255
    bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0)
    normalization: tuple[Numbers, Numbers] | None = None
    levels: int | None = None
    scale: Numbers | None = None
    constraints: "Constraints | None" = None

    def __post_init__(self) -> None:
        kind = self.kind  # which checks the name
        eps = as_tensor("eps", self.eps)
        if eps.dtype == torch.bool or not ((eps >= 0) & eps.isfinite()).all():
            raise InputError(
                f"eps must be finite and not negative, but is {self.eps}. A usual value is 8/255."
            )
        low, high = self.limits()
        if not (low <= high).all():
            raise InputError(f"bounds must be (low, high) with low <= high, not {self.bounds}.")
        width = float((high - low).max())
        scale = as_tensor("scale", 1.0 if self.scale is None else self.scale)
        if self.constraints is not None:
            from fw_plugins.tables import Constraints

            object.__setattr__(self, "constraints", Constraints.of(self.constraints))
        can_move = scale.any() or self.constraints is not None  # or else `require_room` says more
        if not ((scale >= 0).all() and scale.isfinite().all() and can_move):
            raise InputError("scale must be finite and not negative, and above 0 for some feature.")
        if self.constraints is None:  # otherwise once their bounds can be placed, in `around`
            kind.require_settings(eps, width)
        elif self.normalization is not None or self.levels is not None:
            raise InputError(
                "A table's constraints are in the units of its own columns. Leave out "
                "normalization and levels, and let the model standardise its inputs itself."
            )
        if kind.is_box:
            self._require_plausible_units(eps, float(scale.max()), width)
        if self.normalization is not None:
            mean, std = pair("normalization", self.normalization)
            if not (mean.isfinite().all() and (std > 0).all()):
                raise InputError("normalization must be (mean, std), with every std above zero.")
        if self.levels is not None:
            require_count("levels", self.levels, 2)
            if width == torch.inf:
                raise InputError("levels are spaced between the bounds: give finite bounds too.")

    def _require_plausible_units(self, eps: Tensor, scale: float, width: float) -> None:
        """Catch 8 for 8/255, and 8/255 for 8."""
        if (eps * scale > width).any():
            radius = float(eps.max())
            raise InputError(
                f"{self.norm} eps={radius:g} is wider than the whole input range of {width:g}. "
                f"eps is in the inputs' units: did you mean {radius:g}/255?"
            )
        is_in_bytes = width in (255, 256) and eps.numel() == 1 and self.scale is None
        if is_in_bytes and (levels := in_255ths(float(eps))):
            raise InputError(
                f"eps={levels}/255 is next to nothing for inputs that range over {width:g}. "
                f"eps is in the inputs' units: did you mean {levels}?"
            )

    @property
    def kind(self) -> type[Region]:
        """The geometry that ``norm`` names."""
        return region_named(self.norm)

    def around(
        self, x: Tensor, device: torch.device, mask: Any = None, first: int = 0
    ) -> FeasibleSet:
        """Return the feasible set around the samples ``x``, which stay where they are.

        Args:
            x: The clean inputs.
            device: The model's device.
            mask: It broadcasts to ``x``, and is 0 where a value must not change.
            first: The position of ``x`` in the data, for a scale that differs by sample.

        Raises:
            InputError: If a setting does not fit the shape of ``x``, or ``x`` is not feasible.
        """
        self.kind.require_shape(x.shape[1:])
        eps = self._radii(x)
        movable = None if mask is None else _checked_mask(mask, x)
        low, high = (_per_feature("bounds", limit, x) for limit in self.limits())
        limits = None if self.constraints is None else self.constraints.limits(_width_of_rows(x))
        std = None
        if self.normalization is not None:
            mean, std = (
                _per_channel(part, x) for part in pair("normalization", self.normalization)
            )
            low, high = (low - mean) / std, (high - mean) / std
        if self.scale is not None:  # one more unit between the model's inputs and eps
            scale, is_free = self._scale_of_features(x, first, limits)
            std = (1 if std is None else std) / scale
            if is_free is not None:
                movable = is_free if movable is None else movable * is_free.to(movable.device)
        space = Space(self.kind, x.shape[1:], x.dtype, low, high, std, self.levels, device)
        if limits is not None:
            from fw_plugins.tables import constrained_space

            return FeasibleSet(constrained_space(self, space, limits, x, movable), x, eps, movable)
        feasible = FeasibleSet(space, x, eps, movable)
        _require_within_bounds(feasible)
        if self.levels is not None:
            _require_near_levels(feasible, self.levels)
        return feasible

    @property
    def columns(self) -> tuple["Column", ...]:
        """What a table says of its columns, if it has any that are more than plain numbers."""
        return () if self.constraints is None else self.constraints.columns

    def require_room(self) -> None:
        """Refuse a radius above 0 within which no column of a table can change."""
        if self.columns and as_tensor("eps", self.eps).any():
            from fw_plugins.tables import require_free_columns

            require_free_columns(self)

    def _radii(self, x: Tensor) -> Tensor:
        eps = as_tensor("eps", self.eps)
        if eps.numel() == 1 or eps.shape == (len(x),):
            return eps.reshape(-1, 1).expand(len(x), 1)
        eps = broadcast("eps", eps, x.shape)
        if self.kind.is_box:
            return eps
        flat = eps.flatten(1)
        if (flat != flat[:, :1]).any():
            raise InputError(
                f"eps varies within a sample, which means nothing for the {self.norm} norm. "
                "Give one eps per sample, or use Linf."
            )
        return flat[:, :1]

    def _scale_of_features(
        self, x: Tensor, first: int, limits: "Limits | None"
    ) -> tuple[Tensor, Tensor | None]:
        """Return each feature's scale, with 1 in place of 0, and a mask if any is 0."""
        scale = as_tensor("scale", self.scale).to(HOST, _working_type(x))
        if scale.ndim == 1 and x.ndim > 2 and len(scale) == x.shape[1]:
            scale = scale.view(-1, *[1] * (x.ndim - 2))
        rows = len(scale) if scale.ndim == x.ndim else 1
        each = broadcast("scale", scale, torch.Size((rows, *x.shape[1:])))
        if limits is not None:  # categories have no scale, but a budget of their own
            each = each.masked_fill(torch.from_numpy(limits.is_category), 1)
        largest = each.amax(0, keepdim=True)
        if ((each != largest) & (each != 0)).any():
            raise InputError(
                "scale may differ between samples only in which features are 0. "
                "Evaluate the samples of each scale separately."
            )
        own = each[first : first + len(x)] if rows > 1 else each
        is_free = None if each.all() else broadcast("scale", own > 0, x.shape)
        return _per_feature("scale", largest.where(largest > 0, 1), x), is_free

    def scales(self) -> dict[str, Any]:
        """Return the bounds and the normalisation as plain, finite numbers, for a run's record."""
        given = {"bounds": self.bounds, "normalization": self.normalization}
        return {
            name: None
            if both is None
            else [part.nan_to_num().tolist() for part in pair(name, both)]
            for name, both in given.items()
        }

    def limits(self) -> tuple[Tensor, Tensor]:
        """Return the bounds as tensors, which are infinite if there are none."""
        return pair("bounds", (-torch.inf, torch.inf) if self.bounds is None else self.bounds)


def in_255ths(eps: float) -> int | None:
    """Return 8 for 8/255, but None for 0.2, which nobody writes as 51/255."""
    is_whole = abs(eps * 255 - round(eps * 255)) < 1e-5 and abs(eps - round(eps, 4)) > 1e-7
    return round(eps * 255) if is_whole else None


def pair(name: str, values: Any) -> tuple[Tensor, Tensor]:
    """Return a setting that has two parts as two float64 tensors on the host."""
    try:
        first, second = values
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair or None, but is {values!r}.") from None
    return as_tensor(name, first).cpu().double(), as_tensor(name, second).cpu().double()


def _width_of_rows(x: Tensor) -> int:
    if x.ndim != 2:
        raise InputError(
            f"constraints are for the rows of a table, but the inputs have shape {tuple(x.shape)}. "
            "For images, use scale or a mask."
        )
    return x.shape[1]


def _working_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _per_feature(name: str, value: Tensor, x: Tensor) -> Tensor:
    shape = torch.Size((1, *x.shape[1:]))
    return broadcast(name, value.to(_working_type(x)), shape).flatten(1)


def _per_channel(value: Tensor, x: Tensor) -> Tensor:
    if value.ndim == 1:
        value = value.view(-1, *[1] * (x.ndim - 2))
    return _per_feature("normalization", value, x)


def _checked_mask(mask: Any, x: Tensor) -> Tensor:
    flags = as_tensor("mask", mask)
    if not ((flags == 0) | (flags == 1)).all():
        raise InputError(
            "The mask must hold only 0 (fixed) and 1 (may change). "
            "To scale the budget per feature, pass an array as eps."
        )
    return broadcast("mask", flags, x.shape)


def _require_within_bounds(feasible: FeasibleSet) -> None:
    if len(feasible) == 0:
        return
    extremes = torch.stack(feasible.x.aminmax(dim=0)).flatten(1).to(HOST)
    if not extremes.isfinite().all():
        require_finite(feasible.x)
    lowest, highest = feasible.space.tolerated_bounds()
    if not ((extremes >= lowest) & (extremes <= highest)).all():
        low, high = feasible.space.bounds
        raise InputError(
            f"The inputs range from {float(extremes.min()):.4g} to {float(extremes.max()):.4g}, "
            f"outside the bounds [{float(low.min()):.4g}, {float(high.max()):.4g}]. "
            "If they are normalised, declare it: normalization=(mean, std), "
            "--normalized true with --mean and --std, or set_normalization_used(mean, std) in "
            "torchattacks; in ART, pass raw inputs and give the classifier "
            "preprocessing=(mean, std). For data on another scale, set bounds, or clip_values "
            "in ART, and give eps on that scale."
        )


def _require_near_levels(feasible: FeasibleSet, levels: int) -> None:
    x, space = feasible.x, feasible.space
    if x.dtype != _working_type(x):
        raise InputTypeError(f"{x.dtype} is too coarse for levels. Pass float32 inputs.")
    size = max(CHECKED_VALUES // space.shape.numel(), 1)
    for samples in torch.arange(len(x), device=HOST).split(size) if len(x) else ():
        batch = feasible.batch(samples)
        rounded = space.grid.nearest(batch.clean)
        allowed = space.kind.reach(batch.region.eps)
        if batch.mask is not None:
            allowed = allowed.where(batch.mask > 0, 0.0)
        if not space.kind.is_convex:  # every change counts, so they must be on the levels already
            allowed = torch.zeros_like(allowed)
        is_too_far = batch.point(rounded).abs() > allowed + space.slack
        if is_too_far.any() or (space.kind.is_convex and not batch.admits(rounded).all()):
            raise InputError(
                f"Rounding the inputs to {levels} levels already moves them "
                "farther than eps or the mask allows. Round them first, or keep floats."
            )
