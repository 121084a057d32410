"""The fingerprint of all that a model's answers depend on, besides its weights.

That can be a fitted tree, a threshold in a closure or a helper function. Where it differs or
cannot be read, no stored "unbroken" holds.
"""

import copyreg
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import BOOKKEEPING, weights_of
from fw_plugins.runs.identity import Digest

OWN_PACKAGES = ("fw_plugins", "fw_integrations")
PLAIN = bool | int | float | complex | str | bytes | None
_MODULE_BOOKKEEPING = BOOKKEEPING - {"_forward_hooks", "_forward_pre_hooks"}


def state_fingerprint(model: Model, x: Tensor) -> str | None:
    """Return a digest of all that a model's answers depend on, or None if a part cannot be read.

    It covers the torch operations that the model runs on ``x[:1]``, with their constants, and the
    objects that its code refers to. A value that changes with each call, such as a counter or a
    generator, is no part of the model.
    """
    try:
        before, after = (_one_call(model, x[:1]) for _ in range(2))
    except _UnreadableError:
        return None
    return Digest.of(
        f"{place}={part};" for place, part in before.items() if after.get(place) == part
    )


def value_fingerprint(value: object) -> str | None:
    """Return a digest of a setting such as a function or a table, or None if it cannot be read."""
    try:
        return Digest.of(f"{place}={part};" for place, part in _Contents(value).parts.items())
    except _UnreadableError:
        return None


def _one_call(model: Model, x: Tensor) -> dict[str, str]:
    x = x.to(model.device)
    # A compiled model would be compiled again for the recorder.
    eagerly = torch.compiler.set_stance("force_eager") if model.is_compiled else nullcontext()
    with eagerly, seeded(0, model.device), torch.no_grad(), _Operations() as operations:
        model.output(x.expand(model.traits.fewest_rows, *x.shape[1:]))
    contents = _Contents(model.module, skipped=weights_of(model.module))
    return contents.parts | {"operations": str(operations.digest)}


class _Operations(TorchFunctionMode):
    """Records the name and the plain arguments of each torch operation."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = Digest()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        constants = [
            part for part in tree_leaves((args, kwargs)) if isinstance(part, PLAIN | slice)
        ]
        self.digest.add_text(f"{getattr(func, '__name__', '')}{constants}")
        return func(*args, **(kwargs or {}))


class _UnreadableError(Exception):
    """An object keeps its state where Python cannot see it, as an ONNX session or a socket does."""


class _Contents:
    """A digest of each value that can be reached from an object, by the path that leads to it.

    Other objects are read as pickle would store them, but nothing is ever unpickled. Code that the
    user wrote is read too, with the globals and attributes that it names.
    """

    def __init__(self, root: object, skipped: Iterable[Tensor] = ()) -> None:
        self.parts: dict[str, str] = {}
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, object] = {id(tensor): tensor for tensor in skipped}
        try:
            self._read(root, "")
        except Exception as error:  # each library refuses to be read with an error of its own
            raise _UnreadableError from error

    def _read(self, value: Any, place: str) -> None:
        if _is_plain(value):
            self.parts[place] = Digest.of([repr(value)])
        elif isinstance(value, np.ndarray | np.generic):
            self._read_array(np.asarray(value), place)
        elif isinstance(value, set | frozenset):  # whose order differs between processes
            self.parts[place] = Digest.of(sorted(str(_Contents(item).parts) for item in value))
        elif isinstance(
            value, ModuleType | BuiltinFunctionType | torch.dtype | torch.qscheme | np.ufunc
        ):
            self.parts[place] = getattr(value, "__name__", str(value))
            if not isinstance(owner := getattr(value, "__self__", None), ModuleType | None):
                self._read(owner, f"{place}.self")
        elif id(value) not in self._seen and not isinstance(value, torch.device):
            self._seen[id(value)] = value
            self._read_object(value, place)

    def _read_array(self, array: Any, place: str) -> None:
        if array.dtype.names:  # the padding between a record's fields holds arbitrary bytes
            for name in array.dtype.names:
                self._read_array(array[name], f"{place}.{name}")
        elif array.dtype.hasobject:
            self._read(array.tolist(), place)
        else:
            self.parts[place] = f"{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"

    def _read_object(self, value: Any, place: str) -> None:
        if isinstance(value, Tensor):
            self.parts[place] = Digest.of([str(tuple(value.shape)), value])
        elif isinstance(value, list | tuple):
            self._read_all(enumerate(value), place)
        elif isinstance(value, Mapping):
            for number, (key, item) in enumerate(value.items()):
                self._read(key, f"{place}.key{number}")
                self._read(item, f"{place}.{number}")
        elif isinstance(value, MethodType):
            self._read_all([("function", value.__func__), ("self", value.__self__)], place)
        elif isinstance(value, FunctionType):
            self._read_function(value, place)
        elif isinstance(value, type):
            self.parts[place] = value.__qualname__
            for kind in filter(_is_users, value.__mro__):
                for name, attribute in vars(kind).items():
                    if name == "__call__" or not name.startswith(("__", "_abc_")):
                        self._read(_function_of(attribute), f"{place}.{kind.__name__}.{name}")
        elif isinstance(value, nn.Module):
            self._read_module(value, place)
        else:
            self._read_reduced(value, place)

    def _read_all(self, named: Iterable[tuple[object, object]], place: str) -> None:
        for name, value in named:
            self._read(value, f"{place}.{name}")

    def _read_function(self, function: FunctionType, place: str) -> None:
        if hasattr(function, "_torchdynamo_orig_callable"):  # without the compiler's caches
            self._read(function._torchdynamo_orig_callable, place)
            return
        self.parts[place] = function.__qualname__
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that is not yet set
                cells.append(cell.cell_contents)
        self._read_all(enumerate(cell for cell in cells if not isinstance(cell, type)), place)
        if not _is_users(function):
            return
        codes = list(_with_nested(function.__code__))
        constants = [part for code in codes for part in code.co_consts if not inspect.iscode(part)]
        self._read([code.co_code for code in codes], f"{place}.code")
        self._read(
            [constants, function.__defaults__, function.__kwdefaults__], f"{place}.constants"
        )
        names = sorted({name for code in codes for name in code.co_names})
        self._read(names, f"{place}.names")
        scopes = [function.__globals__]
        for scope in scopes:  # and the user's other files, as in helpers.tree
            for name in names:
                if isinstance(found := scope.get(name), ModuleType) and _is_users(found):
                    scopes += [] if any(vars(found) is one for one in scopes) else [vars(found)]
                elif name in scope:
                    self._read(found, f"{place}.{scope.get('__name__')}.{name}")

    def _read_module(self, module: nn.Module, place: str) -> None:
        """Read a layer, with its weights and what its forward pass refers to."""
        if digest := getattr(module, "file_digest", ""):
            self.parts[place] = digest
            return
        if isinstance(module, torch.fx.GraphModule):  # whose graph and guards cannot be pickled
            held = [value for part in module.modules() for value in vars(part).values()]
            constants = [value for value in held if isinstance(value, Tensor)]
            self._read([module.code, *module.parameters(), *module.buffers(), *constants], place)
            return
        self._read_all(module.named_children(), place)
        if hasattr(module, "_orig_mod"):  # which torch.compile wraps
            return
        self._read_all(module.named_parameters(recurse=False), place)
        self._read_all(module.named_buffers(recurse=False), place)
        if isinstance(module, torch.jit.ScriptModule):  # its operations bypass the recorder
            code, named = module.code_with_constants if hasattr(module, "forward") else ("", None)
            self._read([code, named and named.const_mapping], f"{place}.code")
            return
        if ".quantized" in type(module).__module__:  # whose weights are no parameters
            self._read(module.state_dict(), f"{place}.state")
        methods = _methods_behind_forward(type(module))
        self._read_all(((name, one) for name, one in methods.items() if _is_users(one)), place)
        names = {name for one in methods.values() for name in _names_in(one)}
        names |= {"forward", "_forward_hooks", "_forward_pre_hooks"}
        for name in sorted(names - _MODULE_BOOKKEEPING):
            value = vars(module).get(name, _class_constant(module, name))
            if name.endswith("_hooks") and isinstance(value, Mapping):
                value = list(value.values())  # their keys count all hooks of the process
            # Switches and counters matter only through the operations that they lead to.
            if not all(isinstance(part, int | None) for part in tree_leaves(value)):
                self._read(value, f"{place}.{name}")

    def _read_reduced(self, value: object, place: str) -> None:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        self._read(type(value), f"{place}.type")
        if isinstance(reduced, str):
            self.parts[place] = reduced
        else:
            parts = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
            self._read(parts, place)


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(isinstance(item, PLAIN) for item in value)  # type: ignore[attr-defined]
    return isinstance(value, PLAIN | bytearray)


def _is_users(code: Any) -> bool:
    """Return whether a function, class or Python module is the user's own, and not a library's."""
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__ or ""
    if name.partition(".")[0] in (*OWN_PACKAGES, *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _function_of(attribute: object) -> object:
    """Return the function behind a property, a static method or a class method."""
    if isinstance(attribute, property):
        return attribute.fget
    return getattr(attribute, "__func__", attribute)


def _class_constant(module: nn.Module, name: str) -> object:
    found = inspect.getattr_static(type(module), name, None)
    return None if hasattr(found, "__get__") else found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _with_nested(constant)


def _names_in(function: FunctionType) -> list[str]:
    codes = _with_nested(inspect.unwrap(function).__code__)
    return [name for code in codes for name in code.co_names]


def _methods_behind_forward(kind: type[nn.Module]) -> dict[str, FunctionType]:
    """Return the methods that ``forward`` can reach by name.

    Only the attributes that these name are read, so a layer's trainer or logger is left alone.
    """
    methods: dict[str, FunctionType] = {}
    names = ["forward", "__call__"]
    for name in names:
        for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            method = _function_of(vars(owner).get(name))
            if isinstance(method, FunctionType):
                methods[f"{owner.__name__}.{name}"] = method
                names += [new for new in dict.fromkeys(_names_in(method)) if new not in names]
    return methods
