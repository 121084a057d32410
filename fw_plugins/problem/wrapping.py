"""Any callable as a module, so that the modules behind it can be guarded."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fw_plugins.errors import InputError, InputTypeError

Model = Callable[[Tensor], object]


class Wrapped(nn.Module):
    """A function as a module. ``owner`` is the module behind it, whose state needs guarding."""

    def __init__(self, function: Model, owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, inputs: Tensor) -> object:
        return self.function(inputs)


def as_module(model: Model) -> nn.Module:
    if isinstance(model, nn.Module):
        return unwrapped(model)
    if not callable(model):
        raise InputTypeError(
            f"The model must be a torch module or a function, but is a {type(model).__name__}. "
            "If you have a state dict, load it into its architecture first."
        )
    owners = _modules_behind(model)
    return unwrapped(Wrapped(model, owners[0] if len(owners) == 1 else nn.ModuleList(owners)))


def _modules_behind(function: Model) -> list[nn.Module]:
    """``lambda x: model(x)`` needs its model in eval mode, as the model itself would be."""
    named = [getattr(function, "__self__", None), *getattr(function, "__dict__", {}).values()]
    if isinstance(function, partial):
        named += [function.func, *function.args, *function.keywords.values()]
    with suppress(TypeError, ValueError):  # not written in Python
        scope = inspect.getclosurevars(function)
        named += [*scope.nonlocals.values(), *(v for _, v in sorted(scope.globals.items()))]
    return list(dict.fromkeys(value for value in named if isinstance(value, nn.Module)))


def unwrapped(model: nn.Module) -> nn.Module:
    """Outside DistributedDataParallel, whose forward pass waits for all the other ranks."""
    if isinstance(inner := getattr(model, "_orig_mod", model), DistributedDataParallel):
        model = inner.module
    if any(isinstance(part, DistributedDataParallel) for part in model.modules()):
        raise InputError(
            "A part of the model is a DistributedDataParallel, which would wait for the other "
            "ranks during an attack. Wrap the whole model in it, or pass the bare module."
        )
    return model


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)
