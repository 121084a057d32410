"""Smooth stand-ins for the operations that hide or roughen a gradient.

Only a stand-in's gradient is used. Each takes ``blur``, which gives a tensor's smoothing width,
and then the operation's own arguments.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Kind = Literal[
    "rounding",
    "threshold",
    "choice",
    "detach",
    "function",
    "int8",
    "singularity",
    "preprocessing",
    "saturation",
    "softmax",
    "relu",
    "head",
]
DISCRETE: frozenset[Kind] = frozenset({"rounding", "threshold", "choice"})
"""The kinds of operation that make the scores a step function of the input."""
BLOCKING: frozenset[Kind] = DISCRETE | {"detach", "function", "int8", "singularity"}
"""The kinds that leave no gradient at all. The others only weaken or roughen it."""
CUTS = BLOCKING
Blur = Callable[[Tensor], Tensor]
StandIn = Callable[..., Tensor | None]

# A step has no gradient of its own to return to, and so keeps at least this width.
LEAST_STEP_WIDTH = 0.05
# In a window of a max pooling, an entry this many widths below the largest still gets a share.
EXPONENT_LIMIT = 60.0
# At the usual strength, this brings the logits of a confident softmax down to a spread near 1.
SOFTMAX_HEAT = 5.0


def spread(x: Tensor) -> Tensor:
    """The root mean square of each row, shaped to broadcast."""
    axes = tuple(range(1, x.ndim))
    size = (
        torch.linalg.vector_norm(x.detach(), dim=axes, keepdim=True) if axes else x.detach().abs()
    )
    return torch.nan_to_num(size / x.shape[1:].numel() ** 0.5, 1, 1) + torch.finfo(x.dtype).tiny


def identity(blur: Blur, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def division(blur: Blur, x: Tensor, by: Any) -> Tensor:
    return torch.div(x, by)


def remainder(blur: Blur, x: Tensor, by: Any) -> Tensor:
    return 0 * x


def rounded_division(blur: Blur, x: Tensor, by: Any, rounding_mode: Any = None) -> Tensor | None:
    return x / by if rounding_mode else None


def step(blur: Blur, x: Tensor, *_: Any) -> Tensor:
    return (x / blur(x).maximum(LEAST_STEP_WIDTH * spread(x))).sigmoid()


def sign(blur: Blur, x: Tensor) -> Tensor:
    return 2 * step(blur, x)


def above(blur: Blur, x: Tensor, other: Any) -> Tensor:
    return step(blur, x - other)


def below(blur: Blur, x: Tensor, other: Any) -> Tensor:
    return step(blur, other - x)


def unsaturated(function: Callable[[Tensor], Tensor]) -> StandIn:
    return lambda blur, x: function(x / spread(x).clamp_min(1))


def rectifier(blur: Blur, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x * (x.detach() / blur(x)).sigmoid_()


def leaky_rectifier(blur: Blur, x: Tensor, negative_slope: float = 0.01, **_: Any) -> Tensor:
    return negative_slope * x + (1 - negative_slope) * rectifier(blur, x)


def clipped_rectifier(
    blur: Blur, x: Tensor, min_val: float = 0.0, max_val: float = 6.0, **_: Any
) -> Tensor:
    value, width = x.detach(), blur(x)
    return x * (((value - min_val) / width).sigmoid() - ((value - max_val) / width).sigmoid())


def maximum(
    blur: Blur, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    if isinstance(other := options.get("other", dim), Tensor):
        return other + rectifier(blur, x - other)
    if not isinstance(dim, int):
        return None
    return (x * (x.detach() / blur(x)).softmax(dim)).sum(dim, keepdim)


def max_pool(
    blur: Blur,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Tensor:
    """A window's mean, weighted by the softmax of its entries."""

    def pool(values: Tensor) -> Tensor:
        return functional.avg_pool2d(values, kernel_size, stride or kernel_size, padding, ceil_mode)

    value = x.detach()
    value = value - value.amax((-2, -1), keepdim=True)
    width = blur(x).maximum(value.amin((-2, -1), keepdim=True) / -EXPONENT_LIMIT)
    weights = (value / width).exp_()
    return pool(x * weights) / pool(weights).clamp_min(torch.finfo(x.dtype).tiny)


def softened(blur: Blur, x: Tensor, dim: int = -1, *_: Any, **__: Any) -> Tensor:
    return (x / (1 + SOFTMAX_HEAT * blur(x))).softmax(dim)


def _float_twin(layer: Callable[..., Tensor], *, rectified: bool) -> StandIn:
    def stand_in(blur: Blur, x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor | None:
        if not isinstance(packed, torch.ScriptObject):
            return None
        packed_layer: Any = packed
        weight, bias = packed_layer.unpack()
        names = () if layer is functional.linear else ("stride", "padding", "dilation", "groups")
        y = layer(x, weight.dequantize(), bias, *(getattr(packed, name)() for name in names))
        return y.relu() if rectified else y

    return stand_in


def _named(kind: Kind, names: str, stand_in: StandIn) -> dict[str, tuple[Kind, StandIn]]:
    return dict.fromkeys(names.split(), (kind, stand_in))


STAND_INS = {
    **_named("rounding", "round floor ceil trunc fix", identity),
    **_named("rounding", "floordiv floor_divide", division),
    **_named("rounding", "remainder mod fmod", remainder),
    **_named("rounding", "div divide", rounded_division),
    **_named("threshold", "sign sgn", sign),
    **_named("threshold", "heaviside", step),
    **_named("threshold", "gt ge greater greater_equal", above),
    **_named("threshold", "lt le less less_equal", below),
    **_named("detach", "detach data", identity),
    **_named("int8", "quantize_per_tensor quantize_per_channel", identity),
    **_named("int8", "linear linear_dynamic", _float_twin(functional.linear, rectified=False)),
    **_named(
        "int8", "linear_relu linear_relu_dynamic", _float_twin(functional.linear, rectified=True)
    ),
    **_named("int8", "conv2d", _float_twin(functional.conv2d, rectified=False)),
    **_named("int8", "conv2d_relu", _float_twin(functional.conv2d, rectified=True)),
    **_named("saturation", "sigmoid hardsigmoid", unsaturated(torch.sigmoid)),
    **_named("saturation", "tanh", unsaturated(torch.tanh)),
    **_named("saturation", "clamp clip clamp_min clamp_max", identity),
    **_named("softmax", "softmax", softened),
    **_named("relu", "relu", rectifier),
    **_named("relu", "leaky_relu", leaky_rectifier),
    **_named("relu", "relu6 hardtanh", clipped_rectifier),
    **_named("relu", "max amax maximum", maximum),
    **_named("relu", "max_pool2d", max_pool),
}
