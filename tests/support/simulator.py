"""A simulated accelerator, for machines without one. Importing it registers the device for good.

Its tensors compute on the CPU but obey a GPU's rules: mixing them with host tensors fails, and so
does ``numpy()``. ``counts`` holds what a GPU would be charged for: launches, waits, copies each
way, captures and replays. ``torch.get_device_module(DEVICE)`` has the graph and stream calls of
``torch.cuda``. A graph records operations, and repeats them on the same memory. Products round as
in TF32 and half precision, and autocast covers the common ones. ``clock`` estimates an H100's
seconds, for comparing designs. Streams only keep track of which is current.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import ClassVar

import torch
from torch.utils import _pytree as tree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

import prices

aten = torch.ops.aten


class _Stream:
    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _charge("waits", "synchronize")


@contextmanager
def _on_stream(stream):
    before, _Backend.current = _Backend.current, stream
    try:
        yield
    finally:
        _Backend.current = before


@contextmanager
def _capturing(graph, pool=None, stream=None, **_):
    """As in CUDA, a capture that fails does not return to the caller's stream."""
    before, _Backend.current = _Backend.current, stream
    graph.stream = stream
    with graph.capture():
        yield
    _Backend.current = before


class _Backend(_DummyBackendModule):
    sync_debug_mode = 0
    Stream, current = _Stream, _Stream()
    current_stream = staticmethod(lambda device=None: _Backend.current)
    device, stream = nullcontext, staticmethod(_on_stream)
    CUDAGraph = staticmethod(lambda *_, **__: Graph())
    graph = staticmethod(_capturing)
    graph_pool_handle = empty_cache = staticmethod(lambda: None)
    is_current_stream_capturing = staticmethod(lambda: Graph.capturing is not None)
    get_sync_debug_mode = staticmethod(lambda: _Backend.sync_debug_mode)
    set_sync_debug_mode = staticmethod(lambda mode: setattr(_Backend, "sync_debug_mode", mode))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    manual_seed = staticmethod(lambda seed: torch.default_generator.manual_seed(seed))
    synchronize = staticmethod(lambda device=None: _charge("waits", "synchronize"))


_setup_privateuseone_for_python_backend("sim", _Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("sim", 0)
counts = Counter()
listeners = []
"""Each is called with the kind of a cost and the operation's name."""


class Clock:
    """The host launches work, and the device does it in order. Python's own time is not in it."""

    is_running = False
    """Pricing each operation is slow, so the device's time counts only once this is set."""

    def __init__(self):
        self.host = self.device = 0.0
        self.busy = Counter()
        """The device's seconds, by operation."""

    clear = __init__

    @property
    def seconds(self):
        return max(self.host, self.device)

    def run(self, work):
        self.device = self.seconds + work.total()
        self.busy.update(work)


clock = Clock()
PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
SIZE_FROM_VALUES = {
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "repeat_interleave",
}
FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "_unsafe_view",
    "lift_fresh",
}


class Graph:
    """Capturing changes nothing and may not wait. A replay is one launch, and runs no Python."""

    capturing = None
    has_failed = False
    """As in CUDA, the generator cannot draw between a failed capture and the next whole one."""
    alive: ClassVar = weakref.WeakSet()

    def __init__(self):
        Graph.alive.add(self)
        self.operations, self._overwritten, self._work, self._is_spoilt = [], [], Counter(), False
        self._holders = {}
        """How many tensors hold each memory that the graph made. A replay frees it likewise."""

    def __del__(self):
        if Graph.capturing and self.operations:
            Graph.capturing._is_spoilt = True

    @contextmanager
    def capture(self):
        _charge("captures", "graph")
        Graph.capturing, Graph.has_failed = self, True
        try:
            yield
            Graph.has_failed = False
        finally:
            Graph.capturing = None
            while self._overwritten:
                torch.Tensor.copy_(*self._overwritten.pop())
        if self._is_spoilt:
            raise RuntimeError("another graph was freed while this one was being captured")

    def pool(self):
        return None

    def replay(self):
        _charge("launches", "graph"), _charge("replays", "graph")
        clock.run(self._work)
        for operation, args, kwargs, outputs in self.operations:
            fresh = operation(*args, **kwargs)
            for (kept, size), new in zip(outputs, _tensors(fresh), strict=False):
                if kept.untyped_storage().nbytes() < size:
                    kept.untyped_storage().resize_(size)
                kept.data.copy_(new)

    def _record(self, operation, compute, args, kwargs):
        given = (
            dict(
                zip((argument.name for argument in operation._schema.arguments), args, strict=False)
            )
            | kwargs
        )
        for argument in operation._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = (
                    tensor
                    for tensor in _tensors(given.get(argument.name))
                    if tensor.untyped_storage() not in self._holders
                )
                self._overwritten += [(tensor.data, tensor.clone()) for tensor in written]
        result = compute(*args, **kwargs)
        made = (
            [] if any(value.alias_info for value in operation._schema.returns) else _tensors(result)
        )
        self._holders |= {tensor.untyped_storage(): 0 for tensor in made}
        self.operations.append(
            (
                compute,
                args,
                kwargs,
                [(tensor, tensor.untyped_storage().nbytes()) for tensor in made],
            )
        )
        return result

    def _hold(self, tensor):
        if (storage := tensor.host.untyped_storage()) in self._holders:
            self._holders[storage] += 1
            weakref.finalize(tensor, Graph._let_go, weakref.ref(self), storage)

    @staticmethod
    def _let_go(graph, storage):
        if (self := graph()) is Graph.capturing is not None:
            self._holders[storage] -= 1
            if self._holders[storage] == 0:
                storage.resize_(0)
                self.operations.append((storage.resize_, (0,), {}, []))


def _tensors(value):
    """Arguments and results nest only in lists and tuples, for which pytree is far slower."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, part) for part in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _on_host(tensor):
    return tensor.host if isinstance(tensor, OnDevice) else tensor


def _charge(kind, name):
    if Graph.capturing and kind != "launches":
        raise RuntimeError(f"{name} is not permitted while a graph is being captured")
    if kind == "waits" and _Backend.sync_debug_mode in (2, "error"):
        raise RuntimeError(f"{name} waits for the device")
    counts[kind] += 1
    if kind in ("waits", "captures"):
        clock.host = clock.seconds
    clock.host += {"launches": prices.LAUNCH, "waits": prices.WAIT, "captures": prices.CAPTURE}.get(
        kind, 0
    )
    for listener in listeners:
        listener(kind, name)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        self.host = values
        if Graph.capturing:
            Graph.capturing._hold(self)
        return self

    def __repr__(self, **_):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = isinstance(self, torch.nn.Parameter)
        return twin

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["host"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    tensors = _tensors((*args, *kwargs.values()))
    if (
        torch.Tag.nondeterministic_seeded in operation.tags
        and Graph.has_failed
        and not Graph.capturing
    ):
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    strangers = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    leaves = kwargs.get("device") is not None and kwargs["device"].type != "sim"
    if name == "copy_":
        leaves = not isinstance(args[0], OnDevice)
        if strangers:
            _charge("to host" if leaves else "to device", name)
            if leaves or not any(args[2:]):
                _charge("waits", name)
    elif name in INDEXING and isinstance(args[0], OnDevice):
        indices = [index for index in args[1] if index is not None]
        if any(not isinstance(value, OnDevice) and value.ndim for value in args[2:3]):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            _charge("waits", name)
    elif any(tensor.ndim for tensor in strangers) or (
        strangers and name.endswith("_") and args[0] is strangers[0]
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    elif name in ("_local_scalar_dense", "equal") or (leaves and name == "_to_copy"):
        _charge("to host", name), _charge("waits", name)
    elif name in SIZE_FROM_VALUES and kwargs.get("output_size") is None:
        _charge("waits", name)
    is_launch = not (operation.is_view or name in FREE or torch.Tag.inplace_view in operation.tags)
    if is_launch:
        _charge("launches", name)

    plain_args = _mapped(_on_host, args)
    plain_kwargs = {key: _mapped(_on_host, value) for key, value in kwargs.items()}
    if "device" in plain_kwargs:
        plain_kwargs["device"] = torch.device("cpu")
    unit = prices.precision_of(name, tensors) if name in PRODUCTS else None
    compute = partial(_product, operation, unit) if unit in ("half", "tf32") else operation
    if Graph.capturing and is_launch:
        result = Graph.capturing._record(operation, compute, plain_args, plain_kwargs)
    else:
        result = compute(*plain_args, **plain_kwargs)
    if is_launch:
        work = Counter(
            {
                f"{name} {unit}" if unit else name: prices.seconds_of(
                    operation, plain_args, plain_kwargs, result
                )
            }
            if clock.is_running
            else {}
        )
        Graph.capturing._work.update(work) if Graph.capturing else clock.run(work)
    if leaves:
        return result
    return return_and_correct_aliasing(operation, args, kwargs, _mapped(OnDevice, result))


def _product(operation, unit, *args, **kwargs):
    """Multiply as tensor cores do: factors in TF32 or half precision, and sums in float32."""

    def factor(tensor):
        is_rounded = unit == "tf32" and tensor.ndim > 1
        return (
            (tensor.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)
            if is_rounded
            else tensor.float()
        )

    result = operation(*tree.tree_map_only(torch.Tensor, factor, args), **kwargs)
    return tree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), result)


def _autocast(operation, *args, **kwargs):
    dtype = torch.get_autocast_dtype("sim")
    args, kwargs = tree.tree_map_only(
        OnDevice,
        lambda tensor: tensor.to(dtype) if tensor.dtype == torch.float32 else tensor,
        (args, kwargs),
    )
    with torch.autocast("sim", enabled=False):
        return operation(*args, **kwargs)


_casts, _others = (
    torch.library.Library(space, "IMPL", "AutocastPrivateUse1") for space in ("aten", "_")
)
_others.fallback(torch.library.fallthrough_kernel)
for _name in (
    "conv1d",
    "conv2d",
    "conv3d",
    "linear",
    "matmul",
    "mm",
    "addmm",
    "bmm",
    "scaled_dot_product_attention",
):
    _casts.impl(_name, partial(_autocast, getattr(aten, _name).default))

_kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")


def _empty(size, dtype=None, memory_format=None, **_):
    return OnDevice(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format))


def _copy_from(source, target, non_blocking=False):
    _run(aten.copy_.default, (target, source, non_blocking), {})
    return target


_kernels.impl("empty.memory_format", _empty)
_kernels.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: OnDevice(
        torch.empty_strided(size, stride, dtype=dtype, device="cpu")
    ),
)
_kernels.impl("_copy_from", _copy_from)
for _name in ("arange.start_step", "arange.start", "arange", "eye", "linspace", "randperm"):
    _factory = getattr(getattr(aten, _name.partition(".")[0]), _name.partition(".")[2] or "default")
    _kernels.impl(
        _name,
        lambda *args, _factory=_factory, **kwargs: OnDevice(
            _factory(*args, **kwargs | {"device": torch.device("cpu")})
        ),
    )


class _Generator(torch.Generator):
    """The device draws from the host's generator."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)


torch.Generator = _Generator
