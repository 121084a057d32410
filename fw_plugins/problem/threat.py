"""The threat model: how far an attacker may move which inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import as_tensor, require_choice, require_count
from fw_plugins.core.regions import REGIONS, Norm
from fw_plugins.errors import InputError

Numbers = float | Sequence[float] | Tensor | NDArray[Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Threat:
    norm: Norm = "Linf"
    eps: Numbers = 8 / 255
    """One radius, one per sample, or for Linf any shape that broadcasts to the inputs."""
    bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0)
    """The valid range of the data, in eps's units."""
    normalization: tuple[Numbers, Numbers] | None = None
    """The per-channel ``(mean, std)`` already applied to the inputs. eps and bounds precede it."""
    levels: int | None = None
    """Keep examples on this many evenly spaced values between the bounds: 256 for 8-bit images."""
    scale: Numbers | None = None
    """A feature may move by eps times its scale, and 0 freezes it."""

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, REGIONS)
        eps = as_tensor("eps", self.eps)
        if eps.dtype == torch.bool or not ((eps >= 0) & eps.isfinite()).all():
            raise InputError(
                f"eps must be finite and not negative, but is {self.eps}. A usual value is 8/255."
            )
        low, high = self.limits()
        if not (low <= high).all():
            raise InputError(f"bounds must be (low, high) with low <= high, not {self.bounds}.")
        width = float((high - low).max())
        scale = (
            torch.ones((), device="cpu") if self.scale is None else as_tensor("scale", self.scale)
        )
        if not ((scale >= 0).all() and scale.isfinite().all() and scale.any()):
            raise InputError("scale must be finite and not negative, and above 0 for some feature.")
        if self.norm == "Linf" and (eps * float(scale.max()) > width).any():
            radius = float(eps.max())
            raise InputError(
                f"Linf eps={radius:g} is wider than the whole input range of {width:g}. "
                f"eps is in the inputs' units: did you mean {radius:g}/255?"
            )
        if (
            self.norm == "Linf"
            and width in (255, 256)
            and eps.numel() == 1
            and self.scale is None
            and (levels := in_255ths(float(eps)))
        ):
            raise InputError(
                f"eps={levels}/255 is next to nothing for inputs that range over {width:g}. "
                f"eps is in the inputs' units: did you mean {levels}?"
            )
        if self.normalization is not None:
            mean, std = pair("normalization", self.normalization)
            if not (mean.isfinite().all() and (std > 0).all()):
                raise InputError("normalization must be (mean, std), with every std above zero.")
        if self.levels is not None:
            require_count("levels", self.levels, 2)
            if width == torch.inf:
                raise InputError("levels are spaced between the bounds: give finite bounds too.")

    def scales(self) -> dict[str, Any]:
        """The bounds and the normalisation as plain, finite numbers, for a run's record."""
        given = {"bounds": self.bounds, "normalization": self.normalization}
        return {
            name: None
            if both is None
            else [part.nan_to_num().tolist() for part in pair(name, both)]
            for name, both in given.items()
        }

    def limits(self) -> tuple[Tensor, Tensor]:
        return pair("bounds", (-torch.inf, torch.inf) if self.bounds is None else self.bounds)


def in_255ths(eps: float) -> int | None:
    """8 for 8/255, but None for 0.2, which nobody writes as 51/255."""
    is_whole = abs(eps * 255 - round(eps * 255)) < 1e-5 and abs(eps - round(eps, 4)) > 1e-7
    return round(eps * 255) if is_whole else None


def pair(name: str, values: Any) -> tuple[Tensor, Tensor]:
    try:
        first, second = values
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair or None, but is {values!r}.") from None
    return as_tensor(name, first).cpu().double(), as_tensor(name, second).cpu().double()
