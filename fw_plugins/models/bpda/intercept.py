"""Surrogate gradients: the forward pass stays, and chosen operations get a smooth backward.

This is BPDA (Athalye et al., 2018), applied by intercepting the model's calls of torch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fw_plugins.core.rows import pad
from fw_plugins.models.bpda.rules import STAND_INS, Kind, spread, step
from fw_plugins.models.outputs import LAYERS, operation_name

# For a tensor whose first axis is not the batch.
FALLBACK_STRENGTH = 0.1
CASTS = ("to", "type", "type_as", "long", "int", "short", "char", "byte", "float", "double", "half")
# Where an input that has left autograd is picked up again, and what can give a model's logits.
RETURNS = (*LAYERS, "interpolate", "grid_sample", "pad", "adaptive_avg_pool2d", "matmul")
HEADS = (*LAYERS, "matmul", "mm", "addmm", "einsum")
SINGULAR = ("sqrt", "pow", "log", "norm", "vector_norm", "std", "acos", "asin", "atan2")
# What an operation on masks or on int8 values means for their float twins.
ON_TWINS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys((*CASTS, "dequantize"), lambda x, *_, **__: x),
    "and": lambda a, b: a * b if isinstance(b, Tensor) and b.dtype != torch.uint8 else a,
    "or": lambda a, b: a + b - a * b,
    "invert": lambda mask: 1 - mask,
    "where": lambda mask, a, b: b + mask * (a - b),
    "masked_fill": lambda x, mask, value: x + mask * (value - x),
    "add_relu": lambda a, b, *_, **__: (a + b).relu(),
}


class _GradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, real: list[Tensor]) -> Tensor:
        return real[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def with_gradient_of(stand_in: Tensor, real: Tensor) -> Tensor:
    """The values of ``real``, exactly."""
    joined: Tensor = _GradientOf.apply(stand_in.to(real.dtype).expand_as(real), [real])
    return joined


@cache
def _watched(kinds: frozenset[Kind]) -> set[str]:
    """All other operations pass straight through, unless they meet a twin."""
    others: dict[Kind, tuple[str, ...]] = {
        "rounding": CASTS,
        "threshold": ("topk", "scatter"),
        "detach": (*RETURNS, "numpy", "array"),
        "singularity": SINGULAR,
        "preprocessing": RETURNS,
        "head": HEADS,
    }
    names = {name for name, (kind, _) in STAND_INS.items() if kind in kinds}
    return names.union(*(others.get(kind, ()) for kind in kinds))


class Surrogate(TorchFunctionMode):
    """``strength`` is each row's smoothing width, as a share of a tensor's root mean square."""

    def __init__(self, kinds: frozenset[Kind], strength: Tensor) -> None:
        super().__init__()
        self.kinds, self.strength = kinds, strength
        self._watched = _watched(kinds)
        self.met: set[Kind] = set()
        """The kinds of operation that lay in the gradient's way."""
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        """For a tensor that cannot carry a gradient, a float tensor that does."""
        self._selections: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._heads: list[Tensor] = []
        self.saw_gradients = False
        """The model takes gradients of its own, which the stand-ins change too."""
        self._has_entered = False
        self._has_adapted = False
        """The model has taken a gradient of its first answer, which later ones only confirm."""
        self.head: Tensor | None = None

    @contextmanager
    def around(
        self, inputs: Tensor, columns: int, *, is_compiled: bool, recomputes: bool
    ) -> Iterator[None]:
        self._inputs, self._scores = inputs, (len(inputs), columns)
        self._keeps_all, self._has_adapted, self._has_entered = recomputes, False, False
        self.strength, self._heads = pad(self.strength, len(inputs)), []
        with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(), self:
            yield
        self._twins, self._selections = {}, {}

    def finish(self, logits: Tensor) -> Tensor:
        """The kind "head" skips all that follows the last layer, or each member's last layer."""
        if not self._heads:
            return logits
        self.head = torch.stack(self._heads).mean(0)
        return with_gradient_of(self.head, logits)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        args = (kwargs.pop("input"),) if not args and "input" in kwargs else args
        if not self._keeps_all:
            return self._intercept(func, args, kwargs)
        # The innermost hooks win, so a checkpoint is left with nothing to recompute.
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved):
            return self._intercept(func, args, kwargs)

    def _intercept(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        name = operation_name(func)
        # A model that adapts needs no_grad for its optimizer.
        if name == "_set_grad_enabled" and "detach" in self.kinds and not self._has_adapted:
            self.met.add("detach")
            return None
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            self._has_adapted = bool(self._heads) and "detach" in self.kinds
            self.met |= {"head"} if self._has_adapted else set()
            self.saw_gradients = True
            # The model's own backward pass would free a graph that ours also needs.
            return func(*args, **kwargs | {"retain_graph": True})
        if not args or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if not self._twins and name.removesuffix("_") not in self._watched:
            return func(*args, **kwargs)
        args = self._prepared(name, args)
        in_place = name.endswith("_") or bool(kwargs.get("inplace"))
        name = name.removesuffix("_")
        stand_in = self._stand_in(name, func, args, kwargs, in_place)
        if stand_in is None:
            result = func(*args, **kwargs)
            self._note(name, args, kwargs, result)
            return result
        if in_place and args[0].is_floating_point():
            real = func(args[0].detach().clone(), *args[1:], **kwargs)
            return args[0].copy_(with_gradient_of(stand_in, real))
        result = func(*args, **kwargs)
        if isinstance(result, tuple):  # values and indices
            return type(result)((with_gradient_of(stand_in, result[0]), *result[1:]))
        if not isinstance(result, Tensor) or stand_in.shape != result.shape:
            return result
        if result.is_floating_point() and name not in ("detach", "data"):
            result = with_gradient_of(stand_in, result)
            self._note(name, args, kwargs, result)
            return result
        if result.is_quantized:
            stand_in = with_gradient_of(stand_in, result.dequantize())
        self._twins[id(result)] = result, stand_in
        return result

    def _prepared(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        first = args[0]
        if not (isinstance(first, Tensor) and first.is_floating_point()):
            return args
        if name in ("numpy", "array"):
            first = first.detach()
        elif name in SINGULAR and first.requires_grad and self._uses("singularity"):
            first = first.clone()
            first.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        elif name in RETURNS and self._counts_as_input(first):
            first = with_gradient_of(self._inputs.reshape(first.shape), first)
        return first, *args[1:]

    def _counts_as_input(self, tensor: Tensor) -> bool:
        """Whether a layer is handed the input in some changed form, as after JPEG."""
        inputs = self._inputs
        if (tensor.shape[:1], tensor.numel()) != (inputs.shape[:1], inputs.numel()):
            return False
        # A filter or an autoencoder has layers too, and gives the input's shape back.
        is_entry, self._has_entered = tensor.shape == inputs.shape or not self._has_entered, True
        is_cut = not self._twin(tensor).requires_grad and self._uses("detach")
        return (is_entry and self._uses("preprocessing")) or is_cut

    def _stand_in(
        self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], in_place: bool
    ) -> Tensor | None:
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        has_twin = any(id(tensor) in self._twins for tensor in given)
        if name == "scatter" and len(args) == 4 and id(args[2]) in self._selections:
            _, values, mask = self._selections[id(args[2])]
            is_values = isinstance(args[3], Tensor) and args[3].requires_grad
            base = args[0].to(mask.dtype, copy=True)
            filling = values if is_values else torch.as_tensor(args[3]).float().mean()
            return torch.add(base, mask * (filling - base))
        if not has_twin and not any(tensor.requires_grad for tensor in given):
            return None
        twins, options = list(args), kwargs
        if has_twin:
            twins, options = tree_map_only(Tensor, self._twin, (twins, options))
        if in_place:
            if not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
                return None
            twins[0] = twins[0].clone()
        # An operation that means nothing on floats, such as indexing, has no stand-in.
        with suppress(RuntimeError, TypeError, IndexError, AttributeError, ValueError):
            kind, smooth = STAND_INS.get(name, (None, None))
            if (
                smooth
                and kind in self.kinds
                and (found := smooth(self._blur, *twins, **options)) is not None
            ):
                self.met.add(kind)
                return found
            if name in CASTS and not has_twin:
                is_cut = not func(args[0].new_zeros(1), *args[1:], **kwargs).is_floating_point()
                return args[0] if is_cut and self._uses("rounding") else None
            if has_twin:
                if name == "add" and args[0].is_quantized:
                    return torch.add(*twins[:2])
                if func is Tensor.where:
                    twins[:2] = twins[1::-1]
                found = ON_TWINS.get(name, func)(*twins, **options)
                return found if isinstance(found, Tensor) and found.requires_grad else None
        return None

    def _note(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if name == "topk" and self._twin(args[0]).requires_grad and "threshold" in self.kinds:
            values, dim = self._twin(args[0]), kwargs.get("dim", args[2] if args[2:] else -1)
            mask = step(self._blur, values - result[0].detach().amin(dim, keepdim=True))
            self._selections[id(result[1])] = result[1], values, mask
            self.met.add("threshold")
        is_layer = name in HEADS and "head" in self.kinds and result.requires_grad
        if is_layer and (len(result), result[0].numel()) == self._scores and not self._has_adapted:
            self._heads.append(result.reshape(self._scores).clone())

    def _uses(self, kind: Kind) -> bool:
        self.met |= {kind} & self.kinds
        return kind in self.kinds

    def _twin(self, tensor: Tensor) -> Tensor:
        return self._twins.get(id(tensor), (tensor, tensor))[1]

    def _blur(self, x: Tensor) -> Tensor:
        size = spread(x)
        has_rows = x.ndim > 0 and len(x) == len(self.strength)
        strength = self.strength.view_as(size).to(x.dtype) if has_rows else FALLBACK_STRENGTH
        return (strength * size).clamp_min(torch.finfo(x.dtype).tiny)
