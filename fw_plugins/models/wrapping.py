"""Turning any callable into a module, and finding every module and tensor that it uses."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import entry_points
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fw_plugins.errors import InputError, InputTypeError

if TYPE_CHECKING:
    from fw_plugins.tables import Column


UserModel = Callable[..., object]

# How many containers, functions and objects may lie between a module and one that it calls.
DEEPEST = 4
PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
# The attributes that every module has.
BOOKKEEPING = frozenset(vars(nn.Module()))

_MISFITS = (TypeError, AttributeError, ValueError, RuntimeError, AssertionError)


class Wrapped(nn.Module):
    """A function as a module. ``owner`` is the module behind it, where that is known."""

    def __init__(self, function: UserModel, owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner
        self.training = getattr(owner, "training", False)

    def forward(self, inputs: Tensor, **side_inputs: Any) -> object:
        return self.function(inputs, **side_inputs)


class NumpyModel(nn.Module):
    """The base of the module that calls a fitted scikit-learn model, which is its ``estimator``."""

    estimator: Any


def as_module(model: UserModel, columns: Sequence["Column"] = ()) -> nn.Module:
    """Return a torch module, an estimator of scikit-learn or ART, or a function as a module.

    A classifier is handed tables in the types of ``columns``, if there are any.
    """
    if is_art_estimator(model):
        [point] = entry_points(group="fw_plugins.estimators", name="art")
        module: nn.Module = point.load()(model)
        return module
    estimator = estimator_of(model)
    if estimator is not None and (columns or not isinstance(model, nn.Module)):
        from fw_plugins.tables import Estimator

        if not (columns and hasattr(model, "network")):
            return Estimator(estimator, columns)
        model = copy.copy(model)  # a loaded model, which stays as it is
        vars(model)["_modules"] = vars(model)["_modules"] | {
            "network": Estimator(estimator, columns)
        }
    if isinstance(model, nn.Module):
        return unwrapped(model)
    if not callable(model):
        raise InputTypeError(
            "The model must be a torch module, a fitted scikit-learn model or a function, but "
            f"is a {type(model).__name__}. If you have a state dict, load it into its architecture "
            "first."
        )
    owners = list(dict.fromkeys(_modules_in(model, DEEPEST)))
    model = ArrayFunction(model, uses_torch=bool(owners))
    return unwrapped(Wrapped(model, owners[0] if len(owners) == 1 else nn.ModuleList(owners)))


# Stands for ``**kwargs`` among the names of a model's arguments.
ANY_NAME = "**"


def further_arguments(model: object) -> tuple[str, ...]:
    """Return the names of the arguments that a model takes beside its input."""
    for inner in ("network", "module", "_orig_mod"):  # which pass their arguments on
        if isinstance(model, nn.Module) and inner in model._modules and _passes_on(model):
            return further_arguments(getattr(model, inner))
    with suppress(TypeError, ValueError):
        _, *others = inspect.signature(getattr(model, "forward", model)).parameters.values()  # type: ignore[arg-type]
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        takes_any = any(one.kind is one.VAR_KEYWORD for one in others) and not (
            isinstance(model, nn.Module) and _passes_on(model)
        )
        return (*(one.name for one in others if one.kind in kinds), *[ANY_NAME] * takes_any)
    return ()


def _passes_on(model: nn.Module) -> bool:
    return type(model).__module__.startswith(("fw_plugins.", "torch."))


def is_art_estimator(model: object) -> bool:
    """Return whether a model is one of ART's estimators, without importing ART."""
    return any(kind.__module__.startswith("art.estimators") for kind in type(model).__mro__)


def estimator_of(model: object) -> Any:
    """Return the fitted scikit-learn model that ``model`` is, holds or is a method of, or None."""
    model = getattr(model, "network", model) if isinstance(model, nn.Module) else model
    if isinstance(model, NumpyModel):
        return model.estimator
    model = getattr(model, "__self__", model)
    regresses = hasattr(model, "predict") and hasattr(model, "n_features_in_")
    is_fitted = hasattr(model, "get_params") and (hasattr(model, "classes_") or regresses)
    return model if is_fitted else None


def as_array(x: Tensor) -> NDArray[Any]:
    """Return a tensor's values as an array on the host."""
    return x.detach().cpu().contiguous().numpy()


class ArrayFunction:
    """A user's function of tensors or of arrays, as one of tensors. Its first call shows which.

    Args:
        function: Maps a batch of samples to their scores.
        uses_torch: The function is known to call a torch module, and so takes tensors.
    """

    def __init__(self, function: Callable[..., object], *, uses_torch: bool) -> None:
        self.function = function
        self._prepare: Callable[[Tensor], Any] | None = _unchanged if uses_torch else None

    def __call__(self, x: Tensor, **side: Any) -> object:
        if self._prepare is as_array:
            side = tree_map_only(Tensor, as_array, side)
        output = (
            self.function(self._prepare(x), **side) if self._prepare else self._first_call(x, side)
        )
        if not _has_arrays(output):
            return output
        return tree_map_only(np.ndarray, lambda part: _as_scores(part, x.device), output)

    def _first_call(self, x: Tensor, side: dict[str, Any]) -> object:
        """NumPy takes tensors too, but methods such as ``std`` then mean something else."""
        with _Conversions() as seen, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "__array_", DeprecationWarning)
            try:
                output = self.function(x.clone(), **side)
            except _MISFITS:
                if self._takes_arrays(x, side):
                    return self(x, **side)
                raise
        if (seen.any or _has_arrays(output)) and self._takes_arrays(x, side):
            return self(x, **side)
        self._prepare = Tensor.detach if _has_arrays(output) else _unchanged
        return output

    def _takes_arrays(self, x: Tensor, side: dict[str, Any]) -> bool:
        with suppress(*_MISFITS):
            if _has_arrays(
                self.function(as_array(x).copy(), **tree_map_only(Tensor, as_array, side))
            ):
                self._prepare = as_array
        return self._prepare is as_array


class _Conversions(TorchFunctionMode):
    """Notices whether NumPy turns any tensor into an array."""

    any = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.any |= getattr(func, "__name__", "") == "__array__"
        return func(*args, **(kwargs or {}))


def _unchanged(x: Tensor) -> Tensor:
    return x


def _has_arrays(output: object) -> bool:
    return any(isinstance(part, np.ndarray) for part in tree_leaves(output))


def _as_scores(part: NDArray[Any], device: torch.device) -> Tensor:
    if part.dtype.kind not in "biuf":
        raise InputTypeError(
            f"The function returns an array of {part.dtype}. Return scores, as numbers."
        )
    return torch.tensor(np.ascontiguousarray(part), device=device)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return all modules, parents first. That includes those in plain lists and closures."""
    found = dict.fromkeys(model.modules())
    for module in (queue := list(found)):
        if isinstance(module, Wrapped | torch.jit.ScriptModule | torch.fx.GraphModule):
            continue
        attributes = vars(module)
        kept = [attributes[name] for name in attributes if name not in BOOKKEEPING]
        kept = [value for value in kept if not is_plain(value)]
        for hidden in _modules_in(kept, DEEPEST):
            new = [] if hidden in found else [m for m in hidden.modules() if m not in found]
            found.update(dict.fromkeys(new))
            queue += new
    return list(found)


def is_plain(value: object) -> bool:
    """Return whether a value is a number, text, None or a tuple of those."""
    if isinstance(value, tuple):
        return PLAIN.issuperset(map(type, value))
    return type(value) in PLAIN


def _modules_in(value: object, depth: int) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif depth and not isinstance(value, int | float | str | Tensor | type | ModuleType | None):
        for part in reachable_from(value):
            yield from _modules_in(part, depth - 1)


def reachable_from(value: object) -> list[object]:
    """Return the values that a container holds, or that a function or a callable object reads."""
    if isinstance(value, list | tuple | Mapping):
        return list(value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a variable that is not yet set
            scope = inspect.getclosurevars(value)
            named = [*scope.nonlocals.values(), *(v for _, v in sorted(scope.globals.items()))]
            return [*named, *(value.__defaults__ or ())]
    return list(getattr(value, "__dict__", {}).values()) if callable(value) else []


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model outside DistributedDataParallel, which would wait for the other ranks."""
    if isinstance(inner := getattr(model, "_orig_mod", model), DistributedDataParallel):
        model = inner.module
    if any(isinstance(part, DistributedDataParallel) for part in model.modules()):
        raise InputError(
            "A part of the model is a DistributedDataParallel, which would wait for the other "
            "ranks during an attack. Wrap the whole model in it, or pass the bare module."
        )
    return model


def weights_of(model: nn.Module) -> list[Tensor]:
    """Return all parameters, and then all buffers."""
    modules = all_modules(model)
    parameters = (weight for module in modules for weight in module.parameters(False))
    buffers = (buffer for module in modules for buffer in module.buffers(False))
    return list(dict.fromkeys(chain(parameters, buffers)))


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    """Return the device of the model's first weight, or ``default`` if it has none."""
    for weight in chain(model.parameters(), model.buffers()):
        return weight.device
    return next((weight.device for weight in weights_of(model)), default)


def input_channels(model: object) -> int | None:
    """Return 1 or 3, if the first convolution takes grey or colour images."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    first = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return first.in_channels if first and first.in_channels in (1, 3) else None


def state_of(model: nn.Module) -> list[Tensor]:
    """Return the weights, and the tensors that modules keep as plain attributes."""
    kept = [value for module in all_modules(model) for value in vars(module).values()]
    kept += [part for value in kept if isinstance(value, list | tuple) for part in value]
    return [*weights_of(model), *(value for value in kept if isinstance(value, Tensor))]
