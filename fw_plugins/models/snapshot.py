"""A snapshot of what a model is in Python, to notice between two calls that it has changed.

Taking one reads nothing from a device. The values of the weights are no part of it: they may move
freely, since every call and every graph reads them from where they lie.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType, ModuleType

import numpy as np
from torch import Tensor, nn

from fw_plugins.models.wrapping import BOOKKEEPING, DEEPEST, all_modules, is_plain, reachable_from

Path = tuple[Hashable, ...]
"""A module's number, the name of one of its attributes, and the keys that lead on from there."""

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# A longer container or array is data, such as a vocabulary, and only its size is noted.
MOST_ITEMS, MOST_ARRAY_VALUES = 64, 4096


@dataclass
class Snapshot:
    """A model's modules, modes, hooks and attributes, and the tensors that it holds.

    Attributes:
        values: All that probing and graphs take for granted, by where it was found.
        tensors: Every tensor. Holding them keeps alive the memory that a graph reads.
        addresses: Where each tensor lay.
    """

    values: dict[Path, object] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)
    addresses: dict[Path, Hashable] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> "Snapshot":
        """Return the model's snapshot."""
        snapshot, modules = cls(), all_modules(model)
        for number, module in enumerate(modules):
            snapshot._add_module(number, module)
        for kind in dict.fromkeys(map(type, modules)):
            if not _is_torch(kind):  # a user's class may read its own attributes, or globals
                for name, value in vars(kind).items():
                    if name == "forward" or is_plain(value):
                        snapshot._add((kind, name), value, 2)
        return snapshot

    def changes_since(self, earlier: "Snapshot", ignored: Collection[Path] = ()) -> set[Path]:
        """Return the places whose values differ, but for those in or below ``ignored``."""
        changed = {path for path, _ in self.values.items() ^ earlier.values.items()}
        return {
            path
            for path in changed
            if not any(path[:length] in ignored for length in range(1, len(path) + 1))
        }

    def keeps_tensors_of(self, earlier: "Snapshot") -> bool:
        """Return whether every tensor of the earlier snapshot is still in its place."""
        return earlier.addresses.items() <= self.addresses.items()

    def _add_module(self, number: int, module: nn.Module) -> None:
        self.values[(number,)] = type(module), getattr(module, "training", False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                self.values[number, name] = tensor.shape, tensor.dtype, tensor.device
                self._add((number, name), tensor, 0)
                self._add((number, name, "grad"), tensor.grad if tensor.is_leaf else None, 0)
        for name, value in vars(module).items():
            if name not in BOOKKEEPING:
                self._add((number, name), value, DEEPEST)
            elif name in HOOKS and value:
                self._add((number, name), list(value.values()), DEEPEST)

    def _add(self, path: Path, value: object, depth: int) -> None:
        if is_plain(value):
            if value is not None:
                self.values[path] = value
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            self.addresses[path] = _address(value)
        elif isinstance(value, np.ndarray | np.generic):
            self.values[path] = value.tobytes() if value.size <= MOST_ARRAY_VALUES else value.size
        elif isinstance(value, type | ModuleType):
            self.values[path] = value
        elif isinstance(value, nn.Module) or depth == 0:
            self.values[path] = type(value)
        else:
            self.values[path], parts = _contents(value)
            for key, part in parts:
                self._add((*path, key), part, depth - 1)


def _contents(value: object) -> tuple[object, list[tuple[Hashable, object]]]:
    """Return what a container, a function or another object is, and the values in it."""
    if isinstance(value, list | tuple | Mapping):
        if len(value) > MOST_ITEMS:
            return len(value), []
        return len(value), list(value.items() if isinstance(value, Mapping) else enumerate(value))
    if isinstance(value, FunctionType):
        return value.__code__, [] if _is_torch(value) else list(enumerate(reachable_from(value)))
    if isinstance(value, partial | MethodType):
        return type(value), list(enumerate(reachable_from(value)))
    attributes = getattr(value, "__dict__", None)
    if attributes is None:  # such as a dtype or a built-in function
        return getattr(value, "__name__", None) or (type(value), id(value)), []
    # Of an object that is no function, such as a configuration, only the plain values count.
    is_function = callable(value)
    return type(value), [
        (name, part)
        for name, part in attributes.items()
        if is_function or is_plain(part) or isinstance(part, Tensor)
    ]


def _address(tensor: Tensor) -> Hashable:
    """A graph reads a device's tensor where it lies, and keeps a host tensor's old value."""
    if tensor.is_cpu:
        return id(tensor), None if tensor.is_inference() else tensor._version
    return id(tensor) if tensor.is_sparse else (tensor.data_ptr(), tensor.shape, tensor.stride())


def _is_torch(definition: type | FunctionType) -> bool:
    return (definition.__module__ or "").startswith("torch.")
