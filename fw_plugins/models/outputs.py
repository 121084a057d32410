"""What kind of scores a model returns, and which logits inside it can guide a search."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ScoreKind = Literal["logits", "shares", "logs", "warped", "either", "values", "sigmoids"]
"""What a model returns.

A classifier returns logits, probabilities ("shares"), their logarithms, a rising function of its
logits such as tanh, or in training, logits in one mode and probabilities in the other. Any other
model returns "values" that are taken as they are, or a probability of its own for each output.
"""
UNTAPPED: tuple[ScoreKind, ...] = ("logits", "values")

LAYERS = ("linear", "conv1d", "conv2d", "conv3d")
SUMS = frozenset({*LAYERS, "matmul", "mm", "mv", "addmm", "einsum", "sum", "mean"})
# Operations after which a sum is still an unbounded, linear function of what was summed.
AFFINE = frozenset(
    {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "getitem", "view"}
    | {"reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach", "to", "float"}
)
AFFINE_ERROR = 1e-4


def parts_of(output: object) -> Mapping[Hashable, Any]:
    """Return the parts of a tensor, tuple, dict or named output that could be the scores."""
    if isinstance(output, Mapping):
        named = {key: value for key, value in output.items() if str(key).startswith("logits")}
        return {"logits": output["logits"]} if "logits" in output else named or output
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    return dict(enumerate(output if isinstance(output, tuple | list) else [output]))


def are_shares(scores: Tensor) -> Tensor:
    """Flag the rows whose scores all lie between 0 and 1."""
    return ((scores >= 0) & (scores <= 1)).all(1, keepdim=True)


def are_probabilities(scores: Tensor) -> Tensor:
    """Flag the rows whose scores also add up to 1."""
    slack = max(1e-3, 4 * torch.finfo(scores.dtype).eps)
    return are_shares(scores) & ((scores.float().sum(1, keepdim=True) - 1).abs() <= slack)


def log_probabilities(scores: Tensor) -> Tensor:
    """Return logarithms that stay finite at zero."""
    return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


def widened(scores: Tensor) -> Tensor:
    """Return the scores in at least single precision."""
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def operation_name(function: Callable[..., Any]) -> str:
    """Return one name for an operation, be it a function, method, operator or overload."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    return name.partition(".")[0].removeprefix("__").removesuffix("__")


class Tap(TorchFunctionMode):
    """A context that catches the logits, ``values`` in all, in a model that returns other scores.

    A confident softmax or tanh rounds to its limits, and no logarithm brings its gradient back.
    And only the sigmoid itself tells a single probability from a single logit.
    """

    caught: Tensor | None = None
    is_sigmoid = False

    def __init__(self, reading: ScoreKind, values: int) -> None:
        super().__init__()
        self.reading, self.values = reading, values

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), operation_name(func)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        if not (args and is_float and result.numel() == self.values):
            return result
        if self.reading == "warped":
            self.caught = result.clone() if name in LAYERS else self.caught
        elif name in ("softmax", "sigmoid", "log_softmax"):
            self.caught, self.is_sigmoid = args[0].clone(), name == "sigmoid"
            return result.clone()  # which the model may then change in place
        return result

    def logits(self, scores: Tensor) -> Tensor:
        """Return the caught logits in the rows that they explain, and elsewhere the scores' own."""
        limits, wide = torch.finfo(scores.dtype), widened(scores)
        logits = wide
        if self.reading in ("shares", "either", "sigmoids"):
            logs = log_probabilities(wide)
            if self.reading == "sigmoids" or scores.shape[1] == 1:
                logs = logs - log_probabilities(1 - wide)
            find = are_probabilities if self.reading == "either" else are_shares
            logits = logs.where(find(scores), wide)
        if self.caught is None:
            return logits
        inner = self.caught.reshape(scores.shape).to(wide)
        if self.reading == "warped":
            return inner.where(rises_with(inner, wide), logits)
        again = inner.sigmoid() if self.is_sigmoid else inner.softmax(1)
        slack = max(1e-4, 2 * limits.eps, 2 * torch.finfo(self.caught.dtype).eps)
        shares = wide.exp() if self.reading == "logs" else wide
        explained = torch.isclose(again, shares, slack, limits.tiny).all(1, keepdim=True)
        return inner.where(explained, logits)


class LastOperations(TorchFunctionMode):
    """A context that notes how a model's forward pass ends."""

    are_linear = False
    """The last sum was followed by nothing that could bound it."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), operation_name(func)
        if isinstance(result, Tensor) and result.is_floating_point() and name not in AFFINE:
            self.are_linear = name in SUMS
        return result


def rises_with(inner: Tensor, scores: Tensor) -> Tensor:
    """Flag the rows in which ``scores`` have the order of ``inner``."""
    return (scores.gather(1, inner.argsort(1)).diff() >= 0).all(1, keepdim=True)


def is_affine(inner: Tensor, scores: Tensor) -> bool:
    """Return whether ``scores`` are ``inner`` times a factor, plus offsets by row and by class."""
    one, other = (part.detach().float().nan_to_num(0, 0, 0).cpu() for part in (inner, scores))
    finite = scores.isfinite().all(0).cpu()
    one, other = one[:, finite], other[:, finite]
    one, other = (part - part.mean(1, True) * (part.shape[1] > 1) for part in (one, other))
    one, other = ((part - part.mean(0)).flatten() for part in (one, other))
    return bool(torch.cosine_similarity(one, other, 0, 1e-30) > 1 - AFFINE_ERROR)
