"""Readouts: where in a model's output the scores lie, and the form in which a goal reads them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.outputs import ScoreKind, parts_of
from fw_plugins.problem.goals import Goal, Output

Outputs = Mapping[int, object]
"""What a model returned for batches of several sizes, by their size."""

# The names under which transformers' encoders return an embedding, the preferred one first.
EMBEDDINGS = ("image_embeds", "pooler_output")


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
