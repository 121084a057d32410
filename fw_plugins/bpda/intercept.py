"""Running a model with surrogates in place of chosen operations, by intercepting its torch calls.

By default the forward pass keeps its values, and only the backward pass changes. That is BPDA
(Athalye et al., 2018). With a ``Relaxation``, steps and choices become smooth in both passes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fw_plugins.bpda.choices import Choice
from fw_plugins.bpda.rules import RULES, truncated
from fw_plugins.bpda.smoothing import Site, Smoothing, StandIn
from fw_plugins.bpda.twins import CASTS, Twin, Twins, leaves, map_tensors
from fw_plugins.core.rows import pad
from fw_plugins.models.model import BLOCKING, DISCRETE, Obstacle
from fw_plugins.models.outputs import LAYERS, log_probabilities, operation_name

# The operations by which values leave torch, and those at which the network takes them up.
EXITS = ("numpy", "array", "tolist")
ENTRIES = (*LAYERS, "interpolate", "grid_sample", "pad", "adaptive_avg_pool2d", "matmul", "cdist")
# The operations that can give a model's logits.
HEADS = (*LAYERS, "matmul", "mm", "addmm", "einsum")
# The operations whose slope is infinite somewhere.
SINGULAR = ("sqrt", "pow", "log", "norm", "vector_norm", "std", "acos", "asin", "atan2")
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
# What a smooth form raises for arguments that it has no meaning for, such as a float index.
_MISFITS = (RuntimeError, TypeError, IndexError, AttributeError, ValueError)


@dataclass(frozen=True, eq=False)
class Relaxation:
    """What it takes to relax one model's forward pass. ``detect.relax`` measures it.

    Attributes:
        scales: The scale of the values at each of the model's steps.
        stand_in: A differentiable imitation of the model's preprocessing, if one predicts it.
        starts_at_exit: The stand-in's input is what left torch, and not the model's input.
        counts: The scores are counts, such as votes, whose logarithms guide a search better.
    """

    scales: Mapping[Site, float]
    stand_in: StandIn | None = None
    starts_at_exit: bool = False
    counts: bool = False


class _GradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, smooth: Tensor, real: list[Tensor]) -> Tensor:
        with torch._C.DisableTorchFunction():  # a surrogate must not look inside this one
            return real[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SmoothedReLU(torch.autograd.Function):
    """A ReLU whose slope is a sigmoid. Deep networks have many, so it takes few operations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: Tensor, in_place: bool) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
        ctx.scaled = x / length.mul_(strength).clamp_min_(torch.finfo(x.dtype).tiny)
        if in_place:
            ctx.mark_dirty(x)
        return x.relu_() if in_place else x.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        steepness = ctx.scaled[0].numel() ** 0.5  # which makes the length a root mean square
        return torch.ops.aten.softplus_backward(gradient, ctx.scaled, steepness, 20), None, None


def with_gradient_of(smooth: Tensor, real: Tensor) -> Tensor:
    """Return exactly the values of ``real``, with the gradient of ``smooth``."""
    joined: Tensor = _GradientOf.apply(smooth.to(real.dtype).expand_as(real), [real])
    return joined


@cache
def _watched(kinds: frozenset[Obstacle]) -> set[str]:
    """Return the operations that these kinds concern. Others matter only if they meet a twin."""
    others: dict[Obstacle, tuple[str, ...]] = {
        "rounding": CASTS,
        "detach": ("detach", "data", "requires_grad", *ENTRIES),
        "preprocessing": ENTRIES,
        "singularity": SINGULAR,
        "head": HEADS,
    }
    names = {name for name, rules in RULES.items() if any(rule.kind in kinds for rule in rules)}
    return names.union(EXITS, *(others.get(kind, ()) for kind in kinds))


class Surrogate(TorchFunctionMode):
    """A way to run a model in which chosen kinds of operation have smooth forms.

    It reads nothing back from the device, so a step that uses it can be replayed as a graph.

    Args:
        kinds: The kinds of operation to replace.
        strength: ``[B]``. Each row's smoothing width, as a share of the scale of the values.
        relaxation: With it, steps and choices are smooth in the forward pass too. The output is
            then no longer the model's own, and may only guide a search.
    """

    def __init__(
        self, kinds: frozenset[Obstacle], strength: Tensor, relaxation: Relaxation | None = None
    ) -> None:
        super().__init__()
        self.kinds, self.strength, self.relaxation = kinds, strength, relaxation
        self._watched = _watched(kinds) if relaxation is None else _watched(kinds) | {*ENTRIES}
        # Only these kinds give gradients to new tensors, and so change what other operations save.
        self._reconnects = bool(kinds & BLOCKING)
        self._only_smooths = kinds == {"relu"} and relaxation is None

    @contextmanager
    def around(self, inputs: Tensor, columns: int, *, is_compiled: bool) -> Iterator[None]:
        """Intercept one forward pass.

        Args:
            inputs: The batch, which requires a gradient.
            columns: How many scores the model gives for each row.
            is_compiled: The model is compiled, and must run eagerly for now.
        """
        scales = self.relaxation.scales if self.relaxation else None
        self.smoothing = Smoothing(pad(self.strength, len(inputs)), scales)
        self._inputs, self._scores_shape = inputs, (len(inputs), columns)
        self._twins, self._heads = Twins(), list[Tensor]()
        self._exit: Tensor | None = None
        self._has_entered = self._has_adapted = self._has_stood_in = False
        with torch.compiler.set_stance("force_eager") if is_compiled else nullcontext(), self:
            yield
        inputs.grad = None  # the model's own backward pass may have left one

    def traced(self, scores: Tensor) -> Tensor:
        """Return the model's output with its history, even if an ``autograd.Function`` gave it."""
        twins, self._twins = self._twins, Twins()
        return twins.value_of(scores)

    def finish(self, logits: Tensor) -> Tensor:
        """Return the logits that guide the search, from those that the model gave.

        The kind "head" skips all that follows the last layer, or each member's last layer.
        """
        if self._heads:
            return with_gradient_of(torch.stack(self._heads).mean(0), logits)
        return log_probabilities(logits) if self.relaxation and self.relaxation.counts else logits

    def _meet(self, kind: Obstacle, smooth: Tensor | None = None) -> None:
        """Called for each operation that is replaced, with its smooth result if it has one."""

    def _enter(self, tensor: Tensor) -> None:
        """Called for each tensor that an operation of ``ENTRIES`` takes up."""

    def _is_batch(self, x: Tensor) -> bool:
        """Return whether a tensor has a gradient, and a row of several values for each input."""
        has_rows = x.ndim > 1 and len(x) == len(self._inputs)
        return has_rows and x.requires_grad and torch.is_grad_enabled() and not self._twins

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = operation_name(func)
        is_watched = self._reconnects or self._twins or name.removesuffix("_") in self._watched
        if not (is_watched or func in _BACKWARD_PASSES):
            return func(*args, **(kwargs or {}))
        if name in ("relu", "relu_") and self._only_smooths and args and self._is_batch(args[0]):
            strength = self.smoothing.strength.view(-1, *[1] * (args[0].ndim - 1))
            in_place = name == "relu_" or bool((kwargs or {}).get("inplace") or any(args[1:]))
            return _SmoothedReLU.apply(args[0], strength, in_place)
        kwargs = dict(kwargs or {})
        args = (kwargs.pop("input"),) if not args and "input" in kwargs else args
        # A model that has adapted to its input needs no_grad for its optimizer.
        if name == "_set_grad_enabled" and "detach" in self.kinds and not self._has_adapted:
            self._meet("detach")
            return None
        if not args:
            return func(*args, **kwargs)
        if name == "set":
            return self._set_attribute(func, *args)
        if self._twins:
            args, kwargs = self._twins.replace_floats((args, kwargs))
        if func in _BACKWARD_PASSES:
            return self._own_backward(func, args, kwargs)
        with _without_checkpoints() if self._reconnects else nullcontext():
            if torch.is_grad_enabled():
                return self._apply(name, func, args, kwargs)
            return self._without_autograd(name, func, args, kwargs)

    def _set_attribute(self, func: Any, tensor: Tensor, value: Any) -> None:
        """Follow ``x.data = ...``, and allow ``x.requires_grad = ...`` on what is not a leaf."""
        attribute = getattr(func.__self__, "__name__", "")
        if attribute == "requires_grad" and not tensor.is_leaf:
            return tensor.retain_grad()
        if attribute == "data" and value.requires_grad and not tensor.is_leaf:
            return self._twins.add(tensor, value)
        func(tensor, value)
        return None

    def _own_backward(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Let the model take a gradient. If it has answered, later answers only confirm that."""
        self._has_adapted = bool(self._heads) and "detach" in self.kinds
        # It would free a graph that our backward pass also needs.
        return func(*args, **kwargs | {"retain_graph": True})

    def _without_autograd(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Look inside an ``autograd.Function``, by recording its operations after all.

        The function gets each result without its history, which it would overwrite. The result
        with its history becomes the twin, and so takes the place of the function's output.
        """
        is_open = "function" in self.kinds and not self._has_adapted
        if not (is_open and (_require_grad(args) or self._twins.any_in(args))):
            return func(*args, **kwargs)

        def hidden(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            self._meet("function")
            self._twins.add(real := tensor.detach(), tensor)
            return real

        with torch.enable_grad():
            return map_tensors(hidden, self._apply(name, func, args, kwargs))

    def _apply(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        in_place = name.endswith("_") or name in ("setitem", "iand", "ior") or kwargs.get("inplace")
        name, first = name.removesuffix("_"), args[0]
        has_twin = self._twins.any_in((args, kwargs))
        if not (has_twin or name in self._watched):
            return func(*args, **kwargs)
        if isinstance(first, Tensor):
            if name in EXITS:
                return func(self._leaving(first), *args[1:], **kwargs)
            if name in ("detach", "data", "requires_grad") and first.requires_grad:
                return self._still_attached(name, func, args, kwargs)
            if first.is_floating_point():
                args = self._prepared(name, first), *args[1:]
        if not (has_twin or _require_grad((args, kwargs))):
            return func(*args, **kwargs)
        if in_place and isinstance(first, Tensor):
            return self._in_place(name, func, args, kwargs)
        real = func(*args, **kwargs)
        result = self._joined(name, func, args, kwargs, real)
        if name in HEADS and "head" in self.kinds and not self._has_adapted:
            self._keep_if_head(result)
        return result

    def _leaving(self, tensor: Tensor) -> Tensor:
        """Remember what leaves torch, so that what comes back can be tied to it."""
        twin = self._twins.of(tensor)
        if isinstance(twin, Tensor) and twin.requires_grad:
            self._exit = twin
        return tensor.detach()

    def _still_attached(
        self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        tensor = args[0]
        if "detach" not in self.kinds or self._has_adapted or tensor.is_leaf:
            return func(*args, **kwargs)
        if name != "requires_grad":
            self._meet("detach")
            return tensor.view_as(tensor)
        if func is not Tensor.requires_grad_:
            return True
        tensor.retain_grad()  # the model takes it for a leaf
        return tensor

    def _prepared(self, name: str, tensor: Tensor) -> Tensor:
        """Return what an operation gets in place of its first argument."""
        if name in SINGULAR and tensor.requires_grad and "singularity" in self.kinds:
            self._meet("singularity")
            tensor = tensor.clone()
            tensor.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        elif name in ENTRIES and tensor.shape[:1] == self._inputs.shape[:1]:
            self._enter(tensor)
            imitation = self._stand_in_for(tensor)
            return self._reconnected(tensor) if imitation is None else imitation
        return tensor

    def _stand_in_for(self, tensor: Tensor) -> Tensor | None:
        if self.relaxation is None or self.relaxation.stand_in is None or self._has_stood_in:
            return None
        stand_in = self.relaxation.stand_in
        source = self._exit if self.relaxation.starts_at_exit else self._inputs
        if source is None or tensor.shape[1:] != stand_in.shapes.output:
            return None
        if source.shape[1:] != stand_in.shapes.input:
            return None
        imitation: Tensor = stand_in(source.float(), self.smoothing).to(tensor.dtype)
        if not stand_in.is_stepped:  # its gradient is all that it adds
            imitation = with_gradient_of(imitation, tensor)
        self._has_stood_in = self._has_entered = True
        self._twins.add(tensor, imitation)
        return imitation

    def _reconnected(self, tensor: Tensor) -> Tensor:
        """Give a layer's input the identity's gradient, if it is an earlier tensor changed."""
        inputs, has_entered = self._inputs, self._has_entered
        is_cut = not tensor.requires_grad and "detach" in self.kinds
        if tensor.numel() == inputs.numel():
            self._has_entered = True
            # A filter or an autoencoder has layers too, and gives the input's shape back.
            if "preprocessing" in self.kinds and (tensor.shape == inputs.shape or not has_entered):
                self._meet("preprocessing")
                return with_gradient_of(inputs.reshape(tensor.shape), tensor)
        source = inputs if tensor.numel() == inputs.numel() else self._exit
        if not is_cut or source is None or tensor.numel() % source.numel():
            return tensor
        self._meet("detach")
        # An encoding, such as a thermometer's, makes several channels of each.
        copies = source.repeat_interleave(tensor.numel() // source.numel(), 1)
        return with_gradient_of(copies.reshape(tensor.shape), tensor)

    def _keep_if_head(self, result: Tensor) -> None:
        if (
            result.requires_grad
            and result.ndim
            and (len(result), result[0].numel()) == self._scores_shape
        ):
            self._heads.append(result.reshape(self._scores_shape).clone())

    def _in_place(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Work on copies, and write the joined result back."""
        target, real = args[0], args[0].clone()
        func(real, *args[1:], **kwargs)
        before = target.clone()
        if (twin := self._twins.of(target)) is not target:
            self._twins.add(before, twin if isinstance(twin, Choice) else twin.clone())
        out_of_place = getattr(Tensor, name, func) if func.__name__.endswith("_") else func
        result = self._joined(name, out_of_place, (before, *args[1:]), kwargs, real)
        target.copy_(result)
        if (twin := self._twins.of(result)) is not result:
            self._twins.add(target, twin)
        return None if name == "setitem" else target

    def _joined(
        self,
        name: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        real: Any,
    ) -> Any:
        """Return the operation's real result, with its smooth forms tied to it."""
        if not isinstance(real, Tensor | tuple):
            return real
        with suppress(*_MISFITS), _without_checkpoints():
            smooth, relaxes = self._smooth(name, func, args, kwargs, real)
            if isinstance(real, Tensor):
                return self._tie(real, smooth, relaxes=relaxes)
            if isinstance(smooth, tuple):
                pairs = zip(real, smooth, strict=True)
                return type(real)([self._tie(*pair, relaxes=relaxes) for pair in pairs])
        return real

    def _smooth(
        self,
        name: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        real: Any,
    ) -> tuple[Any, bool]:
        """Return the smooth form of a result, and whether its values can replace the real ones."""
        has_twin = self._twins.any_in((args, kwargs))
        if (
            has_twin
            and (soft := self._twins.follow_choice(name, func, real, args, kwargs)) is not None
        ):
            if isinstance(soft, Tensor):
                self._meet("choice", soft)
            return soft, True
        if name in CASTS and not has_twin and "rounding" in self.kinds:
            if real.is_floating_point() or real.dtype == torch.bool or not args[0].requires_grad:
                return None, False
            self._meet("rounding", whole := truncated(self.smoothing, args[0]))
            return whole, True
        by_rules = self._by_rules(name, args, kwargs)
        if isinstance(real, tuple) and by_rules:  # values and indices
            return (by_rules.get("relu"), by_rules.get("choice")), False
        for kind, smooth in by_rules.items():
            return smooth, kind in DISCRETE
        return self._twins.follow(name, func, args, kwargs) if has_twin else None, True

    def _by_rules(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> dict[Obstacle, Twin]:
        found: dict[Obstacle, Twin] = {}
        for rule in RULES.get(name, ()):
            if rule.kind not in self.kinds:
                continue
            values, options = map_tensors(self._twins.value_of, (args, kwargs))
            if (smooth := rule.smooth(self.smoothing, *values, **options)) is not None:
                found[rule.kind] = smooth
                if isinstance(smooth, Tensor):
                    self._meet(rule.kind, smooth)
        return found

    def _tie(self, real: Tensor, smooth: Any, *, relaxes: bool) -> Tensor:
        if isinstance(smooth, Choice):
            self._twins.add(real, smooth)
        elif isinstance(smooth, Tensor) and smooth.requires_grad and smooth.shape == real.shape:
            keeps_values = self.relaxation is None or not relaxes
            if real.is_floating_point():
                return with_gradient_of(smooth, real) if keeps_values else smooth.to(real.dtype)
            if real.is_quantized:
                smooth = with_gradient_of(smooth, real.dequantize())
            elif keeps_values:
                smooth = with_gradient_of(smooth, real.to(smooth.dtype))
            self._twins.add(real, smooth)
        return real


def _require_grad(arguments: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(arguments))


def _without_checkpoints() -> AbstractContextManager[object]:
    """Keep what the backward pass needs, since a checkpoint would recompute it without surrogates.

    The innermost hooks win. The transforms of ``torch.func`` allow none.
    """
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved)
