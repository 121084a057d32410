"""How a model's output is read.

A ``Tap`` finds the logits inside the model that can guide a search, given the kind of scores that
it returns. A ``Readout`` says where in the output the scores lie, and gives them the form in which
a goal reads them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.goals import Goal, Output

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
Outputs = Mapping[int, object]
"""What a model returned for batches of several sizes, by their size."""

# The names under which transformers' encoders return an embedding, the preferred one first.
EMBEDDINGS = ("image_embeds", "pooler_output")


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


class InconsistentOutputError(InputError):
    """A sample's output changes its shape with the batch, which no other batch size mends."""


class BatchFacts(NamedTuple):
    """The batch behind an output: its size, its device, and its goal if that is known."""

    size: int
    device: torch.device
    goal: Goal | None = None


@dataclass(frozen=True)
class Readout(ABC):
    """A way to read a model's output. A task chooses one, and equal ones share a probed model."""

    needs_goal: ClassVar[bool] = False
    """It reads the output together with the samples' labels."""

    @abstractmethod
    def find(self, outputs: Outputs, device: torch.device) -> Hashable:
        """Return the key of the part that holds the scores, for a model on ``device``.

        Raises:
            InputTypeError: If no part fits, or several do.
        """

    def scores(self, returned: object, key: Hashable, rows: BatchFacts) -> Tensor:
        """Return the scores in what the model returned, with a row for each input."""
        scores: Tensor = parts_of(returned)[key]
        return scores

    def count(self, shape: tuple[int, ...]) -> int:
        """Return the number of classes or outputs, given the shape of one sample's scores."""
        return math.prod(shape)

    def may_be_sigmoids(self, shape: tuple[int, ...]) -> bool:
        """Return whether scores from 0 to 1 would each be a probability of its own."""
        return False

    def finish(
        self, output: Output, shape: tuple[int, ...], reading: ScoreKind, goal: Goal | None
    ) -> Output:
        """Return the flat scores in the form that the goal reads."""
        return output


@dataclass(frozen=True)
class ClassScores(Readout):
    """A score for each class. A single score stands for two classes."""

    def find(self, outputs: Outputs, device: torch.device) -> Hashable:
        count = max(outputs)
        parts, keys = parts_of(outputs[count]), keys_where(outputs, is_vector)
        keys = [key for key in keys if parts[key].numel() > count] or keys
        if len(keys) == 1 and keys[0] in EMBEDDINGS:
            raise InputTypeError(
                f"The model returns an embedding ({keys[0]}), and no class scores. Pass "
                "task=tasks.Similarity(threshold), or give the model a head."
            )
        advice = "Wrap the model so that it returns one float tensor of shape (samples, classes). "
        if any(parts[key].ndim > 2 for key in keys_where(outputs, is_by_sample)) and not keys:
            advice += "For class scores at each pixel, pass task=tasks.Segmentation(). "
        advice += "For any other output, pass task=tasks.Margin(function)."
        return only_key(keys, outputs, "the logits", advice)

    def count(self, shape: tuple[int, ...]) -> int:
        return max(math.prod(shape), 2)

    def finish(
        self, output: Output, shape: tuple[int, ...], reading: ScoreKind, goal: Goal | None
    ) -> Output:
        return with_two_classes(output, reading) if math.prod(shape) == 1 else output


@dataclass(frozen=True)
class Values(Readout):
    """Numbers of any shape, which are taken as they are: predicted values, or an embedding."""

    def find(self, outputs: Outputs, device: torch.device) -> Hashable:
        keys = keys_where(outputs, is_by_sample)
        named: list[Hashable] = [key for key in EMBEDDINGS if key in keys]
        advice = "Wrap the model so that it returns one float tensor with a row for each sample."
        return only_key(named[:1] or keys, outputs, "the values", advice)


@dataclass(frozen=True)
class LabelScores(Values):
    """A logit or a probability for each of several labels."""

    def may_be_sigmoids(self, shape: tuple[int, ...]) -> bool:
        return True


CLASS_SCORES = ClassScores()


def with_two_classes(output: Output, reading: ScoreKind) -> Output:
    """Return a single score as those of two classes. Class 0 gets the threshold, and wins ties."""
    threshold = 0.5 if reading in ("shares", "sigmoids") else 0.0
    return Output(pad(output.logits, (1, 0)), pad(output.real, (1, 0), value=threshold))


def keys_where(outputs: Outputs, fits: Callable[[Any, int], bool]) -> list[Hashable]:
    """Return the keys of the parts that fit, given the batch's size, in all of the outputs."""
    parts = {count: parts_of(output) for count, output in outputs.items()}
    return [key for key in parts[max(parts)] if all(fits(parts[n].get(key), n) for n in parts)]


def is_by_sample(part: object, count: int) -> bool:
    """Return whether a part of an output holds floats, with a row for each of the samples."""
    if not (isinstance(part, Tensor) and part.is_floating_point()):
        return False
    is_squeezed = part.ndim <= 1 and count == 1
    return is_squeezed or (part.ndim > 0 and len(part) == count)


def is_vector(part: Any, count: int) -> bool:
    """Return whether each of those rows has just one axis."""
    return is_by_sample(part, count) and part.numel() == part.shape[:2].numel()


def only_key(keys: list[Hashable], outputs: Outputs, wanted: str, advice: str) -> Hashable:
    """Return the only one of the ``keys``, or refuse the output and give the ``advice``."""
    if len(keys) == 1:
        return keys[0]
    count = max(outputs)
    problem = "several tensors that could be" if keys else "nothing that can be"
    seen = ", ".join(
        f"{part.dtype} {tuple(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
        for part in parts_of(outputs[count]).values()
    )
    raise InputTypeError(
        f"The model's output holds {problem} {wanted} of {count} samples: {seen}. {advice}"
    )
