"""Differentiable twins of the tensors that cannot carry a gradient: masks, integers and indices."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fw_plugins.bpda.choices import LOOKUPS, ON_CHOICES, Choice

Twin = Tensor | Choice

CASTS = ("to", "type", "type_as", "long", "int", "short", "char", "byte", "float", "double", "half")
_UNCHANGED = (*CASTS, "bool", "cpu", "cuda", "detach", "data", "dequantize", "as_tensor")


def leaves(arguments: Any) -> Iterator[Any]:
    """Yield what lies in nested arguments. It runs at every operation, where pytree is too slow."""
    for part in arguments.values() if isinstance(arguments, dict) else arguments:
        if isinstance(part, tuple | list | dict):
            yield from leaves(part)
        else:
            yield part


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return nested arguments or results with ``function`` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [map_tensors(function, part) for part in value]
        return getattr(value, "_make", type(value))(parts)
    return value


def _both(one: Tensor, other: Any) -> Tensor:
    """A mask of bits, as in ``pixels & 0xF0``, is passed straight through."""
    return one * other if isinstance(other, Tensor) and other.dtype != torch.uint8 else one


def _filled(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if not mask.is_floating_point():
        return x.masked_fill(mask, value)
    if isinstance(value, float) and math.isinf(value):  # as before a softmax
        return (
            x - math.copysign(1, value) * (1 - mask).clamp_min(torch.finfo(mask.dtype).tiny).log()
        )
    return _chosen(mask, value, x)


def _chosen(mask: Tensor, one: Any, other: Any) -> Tensor:
    if not mask.is_floating_point():
        return torch.where(mask, one, other)
    return torch.add(mask * one, (1 - mask) * other)


def _assigned(x: Tensor, index: Any, value: Any) -> Tensor:
    if isinstance(index, Tensor) and index.is_floating_point():
        return _filled(x, index, value)
    x = x.to(
        value.dtype if isinstance(value, Tensor) and value.requires_grad else x.dtype, copy=True
    )
    x[index] = value
    return x


_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "and iand logical_and bitwise_and": _both,
    "or ior logical_or bitwise_or": lambda a, b: a + b - a * b,
    "xor logical_xor": lambda a, b: a + b - 2 * a * b,
    "invert logical_not": lambda mask: 1 - mask,
    "lshift bitwise_left_shift": lambda x, bits: x * 2**bits,
    "where": _chosen,
    "masked_fill": _filled,
    "setitem": _assigned,
    "add_relu": lambda a, b, *_, **__: (a + b).relu(),
}
ON_FLOATS = {name: form for names, form in _ON_FLOATS.items() for name in names.split()}
"""What an operation on masks or integers means for their twins, where it differs for floats."""


class Twins:
    """The twins made during one forward pass, found by the identity of their real tensors."""

    def __init__(self) -> None:
        # The real tensor is kept alive, so that no other can take its id.
        self._pairs: dict[int, tuple[Tensor, Twin]] = {}

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def add(self, real: Tensor, twin: Twin) -> None:
        """Let ``twin`` stand for ``real`` from now on."""
        self._pairs[id(real)] = real, twin

    def of(self, tensor: Tensor) -> Twin:
        """Return the twin of ``tensor``, or the tensor itself if it has none."""
        return self._pairs.get(id(tensor), (tensor, tensor))[1]

    def value_of(self, tensor: Tensor) -> Tensor:
        """Return the twin as a float tensor, which for a choice is its expected value."""
        twin = self.of(tensor)
        return twin.mean() if isinstance(twin, Choice) else twin

    def any_in(self, arguments: Any) -> bool:
        """Return whether any tensor among the nested ``arguments`` has a twin."""
        return bool(self) and any(id(leaf) in self._pairs for leaf in leaves(arguments))

    def replace_floats(self, arguments: Any) -> Any:
        """Replace the float tensors by their twins, which can stand in for them anywhere."""
        return map_tensors(
            lambda real: self.of(real) if real.is_floating_point() else real, arguments
        )

    def follow_choice(
        self,
        name: str,
        func: Callable[..., Any],
        real: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Return the soft result of an operation on a choice, or None if it is not one."""

        def as_choice(tensor: Tensor) -> Twin:
            twin = self.of(tensor)
            is_number = (
                twin is not tensor and tensor.dtype != torch.bool and not tensor.is_quantized
            )
            return Choice.near(twin) if is_number and isinstance(twin, Tensor) else twin

        soft, options = map_tensors(self.of, (list(args), kwargs))
        if name in LOOKUPS:  # a rounded value serves as an index too
            at = LOOKUPS[name]
            soft[at : at + 1] = map_tensors(as_choice, list(args[at : at + 1]))
        if not any(isinstance(leaf, Choice) for leaf in leaves((soft, options))):
            return None
        if name in _UNCHANGED and isinstance(soft[0], Choice):
            return soft[0].mean() if real.is_floating_point() else soft[0]
        return ON_CHOICES[name](func, real, *soft, **options) if name in ON_CHOICES else None

    def follow(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Return the result of an operation on the twins' values."""
        soft, options = map_tensors(self.value_of, (list(args), kwargs))
        if name in _UNCHANGED:
            return soft[0]
        if name == "add" and isinstance(args[0], Tensor) and args[0].is_quantized:
            return torch.add(*soft[:2])
        if func is Tensor.where:
            soft[:2] = soft[1::-1]
        return ON_FLOATS.get(name, func)(*soft, **options)
