"""The smooth forms of the operations that hide or roughen a gradient.

A rule is a function of a ``Smoothing`` and of the operation's own arguments. It returns the smooth
result, or None where it does not apply. A new surrogate is one more function under ``@rule``.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fw_plugins.bpda.choices import Choice, ranking
from fw_plugins.bpda.smoothing import Smoothing, root_mean_square, soft_step
from fw_plugins.models.model import Obstacle

# In a window of a max pooling, an entry this many widths below the largest still gets a share.
EXPONENT_LIMIT = 60.0
# At the usual strength, this brings the logits of a confident softmax down to a spread near 1.
SOFTMAX_HEAT = 5.0

SmoothForm = Callable[..., Tensor | Choice | None]
F = TypeVar("F", bound=SmoothForm)


@dataclass(frozen=True)
class SmoothingRule:
    """The smooth form of an operation, and the kind under which it is switched on."""

    kind: Obstacle
    smooth: SmoothForm


RULES: dict[str, list[SmoothingRule]] = defaultdict(list)
"""The rules by the operation's name. ``max`` has two: for its values and for its indices."""


def rule(kind: Obstacle, *names: str) -> Callable[[F], F]:
    """Return a decorator that makes a function the rule for the operations of these names."""

    def register(smooth: F) -> F:
        for name in names:
            RULES[name].append(SmoothingRule(kind, smooth))
        return smooth

    return register


@rule("rounding", "round")
def _round(smoothing: Smoothing, x: Tensor, decimals: int = 0) -> Tensor:
    return smoothing.rounded(x * 10.0**decimals) / 10.0**decimals


@rule("rounding", "floor")
def _floor(smoothing: Smoothing, x: Tensor) -> Tensor:
    return smoothing.rounded(x, -0.5)


@rule("rounding", "ceil")
def _ceil(smoothing: Smoothing, x: Tensor) -> Tensor:
    return smoothing.rounded(x, 0.5)


@rule("rounding", "trunc", "fix")
def truncated(smoothing: Smoothing, x: Tensor) -> Tensor:
    """Round towards zero, as a cast to whole numbers does too."""
    sign = 1 - 2 * (x < 0).to(x.dtype)
    return sign * _floor(smoothing, sign * x)


@rule("rounding", "frac")
def _fraction(smoothing: Smoothing, x: Tensor) -> Tensor:
    return x - truncated(smoothing, x)


@rule("rounding", "floordiv", "floor_divide")
def _floor_division(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    return _floor(smoothing, x / other)


@rule("rounding", "rshift", "bitwise_right_shift")
def _right_shift(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    return _floor(smoothing, x / 2**other)


@rule("rounding", "remainder", "mod")
def _remainder(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    return torch.sub(x, other * _floor(smoothing, x / other))


@rule("rounding", "fmod")
def _truncated_remainder(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    return torch.sub(x, other * truncated(smoothing, x / other))


@rule("rounding", "div", "divide")
def _division(
    smoothing: Smoothing, x: Tensor, other: Any, rounding_mode: Any = None
) -> Tensor | None:
    if rounding_mode is None:
        return None
    return (_floor if rounding_mode == "floor" else truncated)(smoothing, x / other)


@rule("rounding", "fake_quantize_per_tensor_affine")
def _fake_quantize(
    smoothing: Smoothing, x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    levels = (smoothing.rounded(x / scale) + zero_point).clamp(quant_min, quant_max)
    return torch.mul(levels - zero_point, scale)


@rule("rounding", "bucketize")
def _bucketize(smoothing: Smoothing, x: Tensor, boundaries: Tensor, **_: Any) -> Tensor:
    """Count the boundaries below ``x``, with a sigmoid for the nearest one."""
    if len(boundaries) == 1:
        return step(smoothing, x - boundaries)
    nearest = torch.bucketize(x.detach().contiguous(), (boundaries[:-1] + boundaries[1:]) / 2)
    spacing = boundaries.diff()
    sides = torch.cat([spacing[:1], spacing, spacing[-1:]])
    offset = x - boundaries[nearest]
    offset = offset / sides[nearest + (offset > 0)]
    return nearest + soft_step(offset, smoothing.step_strength(x))


@rule("rounding", "searchsorted")
def _searchsorted(smoothing: Smoothing, boundaries: Tensor, x: Tensor, **_: Any) -> Tensor | None:
    return _bucketize(smoothing, x, boundaries) if boundaries.ndim == 1 else None


@rule("threshold", "heaviside")
def step(smoothing: Smoothing, x: Tensor, *_: Any) -> Tensor:
    """Return the smooth form of ``x > 0``."""
    return (x / smoothing.step_width(x, root_mean_square(x))).sigmoid()


@rule("threshold", "sign", "sgn")
def _sign(smoothing: Smoothing, x: Tensor) -> Tensor:
    return 2 * step(smoothing, x) - 1


@rule("threshold", "signbit")
def _is_negative(smoothing: Smoothing, x: Tensor) -> Tensor:
    return step(smoothing, -x)


@rule("threshold", "gt", "ge", "greater", "greater_equal")
def _above(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    return step(smoothing, x - other)


@rule("threshold", "lt", "le", "less", "less_equal")
def _below(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    return step(smoothing, other - x)


@rule("threshold", "threshold")
def _threshold(smoothing: Smoothing, x: Tensor, threshold: float, value: float, **_: Any) -> Tensor:
    return value + step(smoothing, x - threshold) * (x - value)


@rule("threshold", "hardshrink")
def _hard_shrink(smoothing: Smoothing, x: Tensor, lambd: float = 0.5) -> Tensor:
    return x * step(smoothing, x.abs() - lambd)


@rule("choice", "eq")
def _equal(smoothing: Smoothing, x: Tensor, other: Any) -> Tensor:
    """As in ``scores == scores.amax()``, which is a spelling of ``argmax``."""
    distance = torch.sub(x, other).abs()
    return (-distance / smoothing.step_width(distance, root_mean_square(distance))).exp()


@rule("choice", "topk")
def _top(
    smoothing: Smoothing, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any
) -> Choice:
    return ranking(smoothing, x, k, dim, largest=largest)


@rule("choice", "sort", "argsort")
def _order(
    smoothing: Smoothing, x: Tensor, dim: int = -1, descending: bool = False, **_: Any
) -> Choice:
    return ranking(smoothing, x, x.shape[dim], dim, largest=descending)


@rule("choice", "argmax", "max")
def _largest(
    smoothing: Smoothing, x: Tensor, dim: Any = None, keepdim: bool = False
) -> Choice | None:
    if isinstance(dim, Tensor) or (dim is None and x.ndim > 1):
        return None
    return ranking(smoothing, x, 1, dim or 0, largest=True, keepdim=keepdim)


@rule("choice", "argmin", "min")
def _smallest(smoothing: Smoothing, x: Tensor, *args: Any, **kwargs: Any) -> Choice | None:
    return _largest(smoothing, -x, *args, **kwargs)


@rule("int8", "quantize_per_tensor", "quantize_per_channel")
@rule("saturation", "clamp", "clip", "clamp_min", "clamp_max")
def _identity(smoothing: Smoothing, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def _in_floats(layer: Callable[..., Tensor], *, rectified: bool) -> SmoothForm:
    """Return the rule for an int8 layer: the same layer with its weights unpacked."""

    def smooth(smoothing: Smoothing, x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor | None:
        if not isinstance(packed, torch.ScriptObject):
            return None
        packed_layer: Any = packed
        weight, bias = packed_layer.unpack()
        names = () if layer is functional.linear else ("stride", "padding", "dilation", "groups")
        y = layer(x, weight.dequantize(), bias, *(getattr(packed, name)() for name in names))
        return y.relu() if rectified else y

    return smooth


rule("int8", "linear", "linear_dynamic")(_in_floats(functional.linear, rectified=False))
rule("int8", "linear_relu", "linear_relu_dynamic")(_in_floats(functional.linear, rectified=True))
rule("int8", "conv2d")(_in_floats(functional.conv2d, rectified=False))
rule("int8", "conv2d_relu")(_in_floats(functional.conv2d, rectified=True))


@rule("saturation", "sigmoid", "hardsigmoid")
def _sigmoid(smoothing: Smoothing, x: Tensor) -> Tensor:
    return (x / root_mean_square(x).clamp_min(1)).sigmoid()


@rule("saturation", "tanh")
def _tanh(smoothing: Smoothing, x: Tensor) -> Tensor:
    return (x / root_mean_square(x).clamp_min(1)).tanh()


@rule("softmax", "softmax")
def _softmax(smoothing: Smoothing, x: Tensor, dim: int = -1, *_: Any, **__: Any) -> Tensor:
    return (x / (1 + SOFTMAX_HEAT * smoothing.width(x))).softmax(dim)


class _Slope(torch.autograd.Function):
    """The gradient of ``x * slope`` without its values, which nobody reads for these rules."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.slope, None


@rule("relu", "relu")
def _relu(smoothing: Smoothing, x: Tensor, *_: Any, **__: Any) -> Tensor:
    smooth: Tensor = _Slope.apply(x, (x.detach() / smoothing.width(x)).sigmoid_())
    return smooth


@rule("relu", "leaky_relu")
def _leaky_relu(smoothing: Smoothing, x: Tensor, negative_slope: float = 0.01, **_: Any) -> Tensor:
    return negative_slope * x + (1 - negative_slope) * _relu(smoothing, x)


@rule("relu", "relu6", "hardtanh")
def _clipped_relu(
    smoothing: Smoothing, x: Tensor, min_val: float = 0.0, max_val: float = 6.0, **_: Any
) -> Tensor:
    value, width = x.detach(), smoothing.width(x)
    return x * (((value - min_val) / width).sigmoid() - ((value - max_val) / width).sigmoid())


@rule("relu", "max", "amax", "maximum")
def _maximum(
    smoothing: Smoothing, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    if isinstance(other := options.get("other", dim), Tensor):
        return other + _relu(smoothing, x - other)
    if not isinstance(dim, int):
        return None
    return (x * (x.detach() / smoothing.width(x)).softmax(dim)).sum(dim, keepdim)


@rule("relu", "max_pool2d")
def _max_pool(
    smoothing: Smoothing,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Tensor:
    """Take each window's mean, weighted by the softmax of its entries."""

    def pool(values: Tensor) -> Tensor:
        return functional.avg_pool2d(values, kernel_size, stride or kernel_size, padding, ceil_mode)

    value = x.detach()
    value = value - value.amax((-2, -1), keepdim=True)
    width = smoothing.width(x).maximum(value.amin((-2, -1), keepdim=True) / -EXPONENT_LIMIT)
    weights = (value / width).exp_()
    return pool(x * weights) / pool(weights).clamp_min(torch.finfo(x.dtype).tiny)
