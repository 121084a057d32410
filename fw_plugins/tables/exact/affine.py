"""Finds out whether a torch model is linear, and if so, its weights.

No answer of a model can show that it is linear, since it may bend anywhere. So the operations of a
call are read: if only affine ones touch its input, and no value leaves torch to steer the code,
then every call runs those same operations.

Some ways of copying a tensor run no operation, such as ``nn.Parameter(x)`` or a list of its
entries. Such a copy would pass for a constant, so the constants must be the same for other inputs.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fw_plugins.core.devices import HOST
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import parts_of

COPIES = ("clone", "_to_copy", "alias", "detach")

# These are affine in all their arguments together.
SUMS = (
    *(*COPIES, "add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack", "select", "slice"),
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute"),
)

# These are affine in one argument while the others are constant, and the last two in their first.
PRODUCTS = ("mul", "mm", "mv", "addmm")

QUOTIENTS = ("div", "native_batch_norm")

# By what the model returns, the last operation, which leaves the order of the classes as it is.
HEADS = {"logits": (), "values": (), "shares": ("_softmax", "sigmoid"), "logs": ("_log_softmax",)}

# The ways out of torch that run no operation.
EXITS = ("numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__")


def linear_weights(model: Model, x: Tensor) -> Tensor | None:
    """Return the ``[D, C]`` weights of a linear model in float64, or None for any other model.

    A last softmax, or the sigmoid of a single score, is left out.

    Args:
        model: The model.
        x: A few of its inputs, which differ in every column that may move.
    """
    traits = model.traits
    if model.is_compiled or traits.uses_random_numbers or traits.mixes_samples:
        return None
    inputs = torch.cat([x[:1]] * traits.fewest_rows)
    if (tape := _recorded(model, inputs)) is None or traits.returns not in HEADS:
        return None
    scores = tape.scores
    if heads := HEADS[traits.returns]:
        operation, arguments, _, result = tape.steps.pop()
        is_single = traits.columns == 1
        if result is not scores or _name(operation) not in heads:
            return None
        if is_single != (_name(operation) == "sigmoid"):  # several sigmoids can tie at 1
            return None
        scores = arguments[0]
    if not all(tape.is_affine(*step) for step in tape.steps):
        return None
    for row in x[1:].split(1):
        other = _recorded(model, row.expand_as(inputs))
        if other is None or not other.has_constants_of(tape):
            return None
    weights: Tensor = torch.autograd.functional.jacobian(
        lambda rows: tape.replay(rows, scores).reshape(len(rows), -1)[0], _in_float64(inputs)
    )
    return weights[:, 0].flatten(1).T


def _recorded(model: Model, inputs: Tensor) -> "_Tape | None":
    """Return the tape of one call, or None if it does not lead from the inputs to the scores."""
    with torch.no_grad(), model.lowered(None):
        handed = model.handed_over(inputs)
        with _Exits() as exits, _Tape(handed) as tape:
            returned = model.module(handed)
    tape.scores = parts_of(returned).get(model.traits.key)
    return tape if tape.follows(tape.scores) and not exits.any else None


class _Tape(TorchDispatchMode):
    """Records the operations that depend on an input, with their arguments and results."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs = inputs
        self.steps: list[tuple[Any, Any, Any, Any]] = []
        self.scores: Any = None
        self._constants: list[object] = []
        self._followed = {id(inputs)}  # the steps keep the tensors alive, and so their ids apart

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._constants.append(func)
        for part in tree_leaves((args, kwargs)):
            if not self.follows(part):
                self._constants.append(part.clone() if isinstance(part, Tensor) else part)
        results = func(*args, **(kwargs or {}))
        if any(map(self.follows, tree_leaves((args, kwargs)))):
            parts = [part for part in tree_leaves(results) if isinstance(part, Tensor)]
            self.steps.append((func, args, kwargs or {}, parts[0] if parts else None))
            self._followed.update(map(id, parts[:1]))
        return results

    def follows(self, value: object) -> bool:
        """Return whether a value depends on the input."""
        return id(value) in self._followed

    def has_constants_of(self, other: "_Tape") -> bool:
        """Return whether another call ran the same operations, on the same constants."""

        def is_same(one: Any, peer: Any) -> bool:
            if isinstance(one, Tensor) and isinstance(peer, Tensor):
                return one.equal(peer)
            return type(one) is type(peer) and bool(one == peer)

        pairs = zip_longest(self._constants, other._constants)
        return all(is_same(*pair) for pair in pairs)

    def is_affine(self, operation: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """Return whether a step is affine in the input, and rounds no more than float32 does."""
        name, count = _name(operation), sum(map(self.follows, tree_leaves((args, kwargs))))
        if getattr(result, "dtype", None) not in (torch.float32, torch.float64):
            return False
        if operation._schema.is_mutable and not self.follows(args[0]):
            return False
        if name in QUOTIENTS:
            is_training = name == "native_batch_norm" and args[5]
            is_plain = not is_training and not kwargs.get("rounding_mode")
            return count == 1 and self.follows(args[0]) and is_plain
        return name in SUMS or (name in PRODUCTS and count == 1)

    def replay(self, inputs: Tensor, wanted: object) -> Tensor:
        """Return one of the results for other inputs. The model's own backward pass has no part."""
        values = {id(self.inputs): inputs.clone()}

        def now(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if self.follows(tensor) else _in_float64(tensor)

        for operation, args, kwargs, result in self.steps:
            args, kwargs = tree_map_only(Tensor, now, (args, kwargs))
            if _name(operation) in COPIES:
                is_view = _name(operation) in ("alias", "detach")
                values[id(result)] = args[0] if is_view else args[0].clone()
            else:
                values[id(result)] = tree_leaves(operation(*args, **kwargs))[0]
        return values[id(wanted)]


class _Exits(TorchFunctionMode):
    """Notices whether any tensor's values are read outside torch."""

    any = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.any |= getattr(func, "__name__", "") in EXITS
        return func(*args, **(kwargs or {}))


def _name(operation: Any) -> str:
    return str(operation.overloadpacket.__name__).removesuffix("_")


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(HOST).double()
