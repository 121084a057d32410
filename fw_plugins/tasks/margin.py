"""The user's own margins, for any model that the other tasks do not describe."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import HOST, is_out_of_memory, upload
from fw_plugins.core.rows import layout
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import BatchFacts, InconsistentOutputError, Outputs, Readout
from fw_plugins.problem.goals import Goal
from fw_plugins.tasks.base import Names, Task

MarginFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class RaiseMargin(Goal):
    """One of the user's margins must become positive. The readout has already computed them.

    Attributes:
        count: The number of margins.
    """

    count: int

    is_curved = True  # nothing says that they are not

    @property
    def margin_count(self) -> int:
        return self.count

    def margins(self, logits: Tensor) -> Tensor:
        return logits

    def predict(self, scores: Tensor) -> Tensor:
        """Return the highest margin."""
        return scores.amax(-1).float()

    def blank_predictions(self) -> Tensor:
        return self.labels.new_zeros(len(self.labels), dtype=torch.float32)

    def vote(self, predictions: Tensor) -> Tensor:
        return predictions.median(0).values

    def is_defined(self, scores: Tensor) -> Tensor:
        return ~scores.isnan().any(-1)

    def magnitude(self, logits: Tensor) -> Tensor:
        return logits.nan_to_num(0, 0, 0).abs().amax(-1)


@dataclass(frozen=True)
class UserMargins(Readout):
    """The user's function of the whole output. It runs where the model runs, as a part of it.

    Attributes:
        function: The function.
        form: The shape and the type of a label.
        example: One sample's label, which stands in where a call only probes the model.
    """

    function: MarginFunction
    form: Hashable
    example: Tensor | None = field(compare=False)
    _examples: dict[torch.device, Tensor] = field(default_factory=dict, compare=False)

    needs_goal = True

    def find(self, outputs: Outputs, device: torch.device) -> Hashable:
        shapes = set()
        for count, returned in outputs.items():
            try:
                margins = self.scores(returned, None, BatchFacts(count, device))
            except Exception as error:
                if isinstance(error, InputError) or is_out_of_memory(error):
                    raise
                raise InputError(
                    f"The margin function fails on a batch of {count}: {error!r:.200}. It is "
                    "called as function(output, y), with a row of y for each row of the output."
                ) from error
            shapes.add(margins.shape[1:])
        if len(shapes) > 1:
            raise InconsistentOutputError(
                "The number of margins changes with the size of the batch. Return [B] or [B, K] "
                "margins, and keep the samples apart."
            )
        return None

    def scores(self, returned: object, key: Hashable, rows: BatchFacts) -> Tensor:
        margins = self.function(returned, self._labels(rows))
        is_float = isinstance(margins, Tensor) and margins.is_floating_point()
        if is_float and margins.ndim == 0 and rows.size == 1:  # squeeze() on a single sample
            margins = margins[None]
        if not (is_float and margins.shape[:1] == (rows.size,) and margins.numel()):
            seen = f"{margins.dtype} {tuple(margins.shape)}" if isinstance(margins, Tensor) else ""
            raise InputTypeError(
                f"The margin function returns {seen or type(margins).__name__} for {rows.size} "
                "samples. Return a float tensor [B] or [B, K], which is positive where the model "
                "is wrong and rises as it gets worse."
            )
        return margins.reshape(rows.size, -1)

    def _labels(self, rows: BatchFacts) -> Tensor | None:
        """Return a copy, which the function may change."""
        if self.example is None:
            return None
        if rows.goal is not None:
            return rows.goal.labels.clone()
        if rows.device not in self._examples:
            self._examples[rows.device] = upload(self.example, rows.device)
        return self._examples[rows.device].expand(rows.size, *self.example.shape[1:]).clone()


@dataclass(frozen=True, eq=False)
class Margin(Task):
    """A sample is right while none of the user's own margins is positive.

    A prediction is the highest margin. Training lowers the softplus of their soft maximum, which
    for the margins of a classifier is the cross-entropy.

    Args:
        function: ``function(output, y)`` returns ``[B]`` or ``[B, K]`` margins, in torch's
            operations. ``output`` is whatever the model returns, and ``y`` holds the same samples'
            labels, in any shape, on the model's device. Give each way to fail a margin of its own,
            since each is searched apart. Minus infinity leaves one out.

    Raises:
        InputError: If ``function`` cannot be called.
    """

    function: MarginFunction

    name = "margin"
    label_kind = "values"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputTypeError(
                f"Margin takes a function(output, y) -> margins, but got {self.function!r:.60}."
            )

    def readout(self, y: Any) -> Readout:
        if y is None:
            return UserMargins(self.function, None, None)
        example = torch.atleast_1d(as_tensor("y", y))[:1].clone()
        return UserMargins(self.function, layout(example), example)

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        return y

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        """Without labels the function gets None for them."""
        return torch.zeros(len(x), device=HOST)

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        return RaiseMargin(labels, model.classes)

    def describe(self, names: Names) -> str:
        return "raise one of the given margins above 0"

    def record(self) -> dict[str, Any]:
        return {"name": self.name}

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> Task:
        return cls(_not_stored)


def _not_stored(output: object, y: object) -> NoReturn:
    raise InputError("A run folder keeps no code. Pass tasks.Margin(function) again.")
