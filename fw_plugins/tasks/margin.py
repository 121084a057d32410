"""The user's own margins, for any model that the other tasks do not describe."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import HOST, is_out_of_memory, upload
from fw_plugins.core.rows import layout
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import BatchFacts, InconsistentOutputError, Outputs, Readout
from fw_plugins.problem.goals import Goal
from fw_plugins.problem.side_inputs import content_digest
from fw_plugins.tasks.base import Answers, Metrics, Names, SampleColumns, Task

MarginFunction = Callable[[Any, Any], Tensor]
# The numbers that stand for other labels lie from here upwards, beyond any label of the user's own.
KEY_OFFSET = 2**62


@dataclass(frozen=True)
class RaiseMargin(Goal):
    """One of the user's margins must become positive, or the user's verdict must say "wrong".

    The readout has computed them all. A row of scores holds the margins, then the verdict if there
    is one, and then any metrics.

    Attributes:
        count: The number of margins.
        has_verdict: Whether a verdict follows them.
        columns: The length of a row.
    """

    count: int
    has_verdict: bool
    columns: int

    is_curved = True  # nothing says that they are not

    @property
    def margin_count(self) -> int:
        return self.count

    @property
    def margin_decides(self) -> bool:
        return not self.has_verdict

    def margins(self, logits: Tensor) -> Tensor:
        return logits[..., : self.count]

    def met(self, scores: Tensor) -> Tensor:
        return scores[..., self.count] > 0 if self.has_verdict else super().met(scores)

    def predict(self, scores: Tensor) -> Tensor:
        """Return the highest margin, or the whole row if it holds more than margins."""
        return (scores.amax(-1) if self.columns == self.count else scores).float()

    def blank_predictions(self) -> Tensor:
        return self.predict(self.labels.new_zeros(len(self.labels), self.columns))

    def vote(self, predictions: Tensor) -> Tensor:
        return predictions.median(0).values

    def is_defined(self, scores: Tensor) -> Tensor:
        return ~self.margins(scores).isnan().any(-1)

    def magnitude(self, logits: Tensor) -> Tensor:
        return self.margins(logits).nan_to_num(0, 0, 0).abs().amax(-1)

    def blur(self, error: float) -> Tensor:
        """A verdict does not say how close it was."""
        return super().blur(0.0 if self.has_verdict else error)


@dataclass(frozen=True)
class UserMargins(Readout):
    """The user's function of the whole output. It runs where the model runs, as a part of it.

    Attributes:
        function: The function.
        others: The verdict and the metrics, whose values follow the margins in a row of scores.
        form: The shape and the type of a label.
        example: One sample's label, which stands in where a call only probes the model.
        objects: The labels that are no numbers, by the numbers that stand for them.
    """

    function: MarginFunction
    others: tuple[MarginFunction, ...]
    form: Hashable
    example: Tensor | None = field(compare=False)
    objects: Mapping[int, Any] = field(compare=False)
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
        columns = [margins.reshape(rows.size, -1)]
        for function in self.others:
            with torch.no_grad():
                values = as_tensor(
                    "What is_wrong or a metric returns", function(returned, self._labels(rows))
                )
            if values.numel() != rows.size:
                raise InputError(
                    f"is_wrong or a metric returns {values.numel()} values for {rows.size} "
                    "samples. Return one for each sample."
                )
            columns.append(values.reshape(-1, 1).to(margins))
        return torch.cat(columns, 1) if self.others else columns[0]

    def count(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) - len(self.others)

    def _labels(self, rows: BatchFacts) -> Any:
        labels = self._encoded_labels(rows)
        return (
            [deepcopy(self.objects[key]) for key in labels.tolist()]
            if self.objects and labels is not None
            else labels
        )

    def _encoded_labels(self, rows: BatchFacts) -> Tensor | None:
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
    """A sample is right while none of the user's own margins is positive, or by the user's verdict.

    A prediction is the highest margin. With a verdict or metrics, it is all the margins and then
    their values. Training lowers the softplus of the margins' soft maximum, which for those of a
    classifier is the cross-entropy.

    Args:
        function: ``function(output, y)`` returns ``[B]`` or ``[B, K]`` margins, in torch's
            operations. ``output`` is whatever the model returns, and ``y`` holds the same samples'
            labels: numbers as a tensor on the model's device, and any others, such as words or
            lists of boxes, as a list. Give each way to fail a margin of its own, since each is
            searched apart. Minus infinity leaves one out.
        is_wrong: ``is_wrong(output, y)`` returns a flag for each sample. It then decides alone.
            The margins only guide, and every sample gets a long search.
        measures: By name, functions like it that return a number for each sample, such as a word
            error rate. The metrics are their means: ``clean_NAME``, and ``attacked_NAME`` at each
            sample's highest margin, among its wrong answers if it has any.

    Raises:
        InputError: If one of the functions cannot be called.
    """

    function: MarginFunction
    is_wrong: MarginFunction | None = None
    measures: Mapping[str, MarginFunction] | None = None

    name = "margin"
    label_kind = "values"

    def __post_init__(self) -> None:
        if not isinstance(self.measures, Mapping | None):
            raise InputTypeError('Margin takes its measures by name, as in {"wer": function}.')
        for function in (self.function, *self._others):
            if not callable(function):
                raise InputTypeError(
                    f"Margin takes functions (output, y), but got {function!r:.60}."
                )
        self._set("_objects", {})

    @property
    def _others(self) -> tuple[MarginFunction, ...]:
        verdict = () if self.is_wrong is None else (self.is_wrong,)
        return (*verdict, *(self.measures or {}).values())

    @property
    def margin_decides(self) -> bool:
        return self.is_wrong is None

    @property
    def follow_up(self) -> Literal["worst case"] | None:
        return "worst case" if self.measures else None

    def encoded(self, y: Any) -> Tensor:
        """A label that is no number travels as a digest of itself, and is looked up again."""
        objects: dict[int, Any] = vars(self)["_objects"]
        are_numbers = isinstance(y, Tensor) or all(
            isinstance(leaf, Real | np.bool_)
            for leaf in tree_leaves(y.tolist() if hasattr(y, "tolist") else y)
        )
        if isinstance(y, Tensor) or (are_numbers and not objects):
            with suppress(InputError):  # unless the rows differ in length
                return as_tensor("y", y)
        keys = [KEY_OFFSET + int.from_bytes(content_digest(label)[:7], "big") for label in y]
        objects.update(zip(keys, y, strict=True))
        return torch.tensor(keys, dtype=torch.long, device=HOST)

    def readout(self, y: Any) -> Readout:
        example = None if y is None else torch.atleast_1d(self.encoded(y))[:1].clone()
        return UserMargins(
            self.function,
            self._others,
            (id(self), layout(example)),
            example,
            vars(self)["_objects"],
        )

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        return y

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        """Without labels the function gets None for them."""
        return torch.zeros(len(x), device=HOST)

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        return RaiseMargin(labels, model.classes, not self.margin_decides, model.traits.columns)

    def metrics(self, answers: Answers) -> Metrics:
        found: Metrics = {}
        for column, name in enumerate(self.measures or {}, -len(self.measures or {})):
            for kind, rows in ("clean", answers.clean), ("attacked", answers.worst):
                if rows is not None:
                    found[f"{kind}_{name}"] = float(rows[:, column].mean())
        return found

    def sample_columns(
        self, answers: Answers, names: Names, verdicts: SampleColumns, measures: SampleColumns
    ) -> SampleColumns:
        columns = super().sample_columns(answers, names, verdicts, measures)
        labels, objects = answers.labels, vars(self)["_objects"]
        if labels.dtype == torch.long and (labels >= KEY_OFFSET).any():  # a folder keeps no objects
            columns["label"] = [f"{objects.get(key, '')!s:.200}" for key in labels.tolist()]
        return columns

    def describe(self, names: Names) -> str:
        return (
            "raise one of the given margins above 0"
            if self.margin_decides
            else "make the answer wrong, by the given verdict"
        )

    def record(self) -> dict[str, Any]:
        settings = {"is_wrong": not self.margin_decides, "measures": list(self.measures or ())}
        return {"name": self.name} | {name: value for name, value in settings.items() if value}

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> Task:
        measures = dict.fromkeys(settings.get("measures", ()), _not_stored)
        return cls(_not_stored, _not_stored if settings.get("is_wrong") else None, measures)


def _not_stored(output: object, y: object) -> NoReturn:
    raise InputError("A run folder keeps no code. Pass tasks.Margin(function) again.")
