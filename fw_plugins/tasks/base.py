"""The task: what a model's output means. It gives the goal of an attack, and its metrics."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import HOST
from fw_plugins.errors import InputError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import Readout
from fw_plugins.problem.goals import Goal
from fw_plugins.problem.objectives import Objective, TargetMargin

Metrics = dict[str, float | list[float]]

LabelKind = Literal["class", "mask", "values", "embedding"]
"""What a task takes as a sample's label. Only classes are matched to a model's by name."""
Names = Callable[[int], str]
"""A function from the index of a class, a label or an output to its name."""
SampleColumns = dict[str, list[Any]]
"""Columns of plain values by name, with a row for each sample."""

# More values than this are not spelled out in a sentence or a cell.
MOST_LISTED = 6


@dataclass(frozen=True)
class Answers:
    """What an evaluation has seen of a model, with a row for each sample.

    Attributes:
        labels: The right answers.
        clean: The model's predictions for the clean inputs.
        attacked: Those for the examples, or for the closest calls.
        worst: Those that the task's ``follow_up`` found, or None if it has not run.
        classes: The number of the model's classes or outputs.
        counted: Flags for the samples that the figures include.
        correct: Flags for those of them that are right without an attack.
        robust: Flags for those that no attack broke.
    """

    labels: Tensor
    clean: Tensor
    attacked: Tensor
    worst: Tensor | None
    classes: int
    counted: Tensor
    correct: Tensor
    robust: Tensor


@dataclass(frozen=True)
class WorstCaseObjectives:
    """What the search for a sample's worst case maximises.

    Attributes:
        ascent: The objective of its Frank-Wolfe runs.
        jumps: An objective for full steps onwards from the best point, if any is worth them.
        jump_count: The number of those steps.
        momentum: The weight of the earlier gradients in an ascent.
        under_budget: An objective for sharing out a budget in L1, if the margin has many terms.
    """

    ascent: Objective
    jumps: Objective | None = None
    jump_count: int = 0
    momentum: float = 0.25
    under_budget: Objective | None = None


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """The base of the tasks. A subclass says how to read the output and the labels."""

    name: ClassVar[str]
    """What the commands and the run folders call it."""
    label_kind: ClassVar[LabelKind]
    """How a file's labels are read."""
    is_graded: ClassVar[bool] = False
    """A sample is right in part, so the figure is a share of its parts and not of the samples."""
    trains_without_labels: ClassVar[bool] = False
    """Training takes a frozen copy's answers for the labels."""
    unbroken_status: ClassVar[str] = "robust"
    """What a table of samples calls one that no attack broke."""
    left_out: ClassVar[str] = "whose label is the attacker's target"
    """Which samples the figures do not count, in words that follow "samples"."""
    none_counted: ClassVar[str] = (
        "Every sample's label is the attacker's target, so there is nothing to attack. "
        "Choose another target, or give samples of other classes."
    )
    """The message if that is all of them."""

    @property
    def has_classes(self) -> bool:
        """Whether each sample's label is one class."""
        return self.label_kind == "class"

    @property
    def margin_decides(self) -> bool:
        """Whether a sample is wrong where a margin is positive. If not, the margins only guide."""
        return True

    @property
    def is_plain(self) -> bool:
        """Whether any wrong class is a success, which is all that outside attacks know."""
        return False

    @property
    def follow_up(self) -> Literal["each margin", "worst case"] | None:
        """What the metrics need searched besides one example for each sample."""
        return None

    # The model and the labels

    @abstractmethod
    def readout(self, y: Any) -> Readout:
        """Return how to read the model's output, given any batch of labels or None."""

    def check(self, count: int | None, model: Model) -> None:  # noqa: B027
        """Raise an ``InputError`` if the settings do not fit the model or the number of samples."""

    def encoded(self, y: Any) -> Tensor:
        """Return a batch's labels as a tensor."""
        return as_tensor("y", y)

    def labels(self, y: Any, count: int, model: Model) -> Tensor:
        """Return the labels of ``count`` samples on the host, in the form that the goal takes.

        Raises:
            InputError: If they do not fit the model, or are not finite.
        """
        given = torch.atleast_1d(self.encoded(y)).to(HOST)
        if len(given) != count:
            raise InputError(
                f"There are {count} inputs but {len(given)} labels. Pass one per input."
            )
        if given.is_floating_point():
            refuse_first(~given.isfinite(), given, "is not finite. Repair or drop the sample")
        self._check_labels(given, model)
        return self.as_labels(given, model)

    def _check_labels(self, y: Tensor, model: Model) -> None:  # noqa: B027
        """Refuse finite labels that do not fit the model."""

    @abstractmethod
    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        """Return sound labels in the goal's form, on their own device and without waiting."""

    @abstractmethod
    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        """Return the labels by which the model's answers for ``x`` are right."""

    # The goal

    @abstractmethod
    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        """Return the attacker's goal for the samples from position ``first`` on."""

    def clean_goal(self, labels: Tensor, model: Model) -> Goal | None:
        """Return the goal that judges the clean inputs, if it is not the attacker's."""
        return None

    def training_goal(self, labels: Tensor, model: Model) -> Goal:
        """Return the goal whose ``training_loss`` a trainer lowers. It depends on no label."""
        return self.goal(labels, model)

    def worst_case_objectives(self, model: Model) -> WorstCaseObjectives:
        """Return what leads to a sample's worst case, if the task is graded or follows that up."""
        return WorstCaseObjectives(TargetMargin())

    def worst_case_goal(self, goal: Goal) -> Goal:
        """Return the goal whose margin is highest where the task's metrics are worst."""
        return goal

    def labels_for(self, model: Model, x: Tensor, y: Any) -> Tensor:
        """Return a checked copy of ``y``, or without it the model's own answers."""
        labels = self.own_labels(model, x) if y is None else self.labels(y, len(x), model)
        return labels.clone()

    def hard_labels(self, y: Tensor, model: Model) -> Tensor:
        """Return the labels to attack, given a training loop's, which may be mixed."""
        return y

    def goal_for(self, model: Model, x: Tensor, y: Any) -> Goal:
        """Return the goal for a whole batch, once the settings and the labels are checked."""
        self.check(len(x), model)
        return self.goal(self.labels_for(model, x, y), model)

    # The results

    def metrics(self, answers: Answers) -> Metrics:
        """Return the task's own figures, besides the accuracies."""
        return {}

    def class_counts(self, answers: Answers) -> Tensor | None:
        """Return ``[3, C]``: each class's cases, and the right ones before and under attack.

        It is None for a task without such figures.
        """
        return None

    def grades(self, labels: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return how many parts of each sample are right, and how many it has, if it is graded."""
        raise NotImplementedError

    def tally(
        self, answers: Answers, is_right: Tensor, predictions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return how many parts of each sample are right, and how many count in a figure.

        Unless the task is graded, a sample is one part, and ``is_right`` is the verdict on it.
        """
        return is_right.long(), answers.counted.long()

    def findings(self, answers: Answers) -> list[str]:
        """Return the reasons to doubt the figure that the clean answers give, as sentences."""
        return []

    def reasons_to_fail(self, answers: Answers) -> list[str]:
        """Return why the model passes no gate, whatever its figure is, as sentences."""
        labels, clean = self.parts_with_labels(answers)
        if len(labels.unique(dim=0)) > 1 and len(clean.unique(dim=0)) == 1:
            return ["The model gives the same answer everywhere, which is no robustness."]
        return []

    def parts_with_labels(self, answers: Answers) -> tuple[Tensor, Tensor]:
        """Return the labels and the clean answers, with a row for each part that counts."""
        return answers.labels, answers.clean

    @abstractmethod
    def describe(self, names: Names) -> str:
        """Return words that follow "the attacker must", or none if any wrong class will do."""

    def answer_text(self, answer: Tensor, names: Names) -> str:
        """Return one sample's label or prediction, for a cell of a table."""
        if answer.numel() > MOST_LISTED:
            return f"{answer.numel():,} values"
        return " ".join(f"{value:.6g}" for value in answer.flatten().tolist())

    def caption(self, label: Tensor, prediction: Tensor, names: Names) -> str:
        """Return one sample's prediction, for the caption of its picture."""
        return self.answer_text(prediction, names)

    def sample_columns(
        self, answers: Answers, names: Names, verdicts: SampleColumns, measures: SampleColumns
    ) -> SampleColumns:
        """Return the task's answers as columns, with the other columns in their places."""
        shown = {
            "label": answers.labels,
            "prediction": answers.clean,
            "adversarial_prediction": answers.attacked,
        }
        texts = {
            name: [self.answer_text(row, names) for row in rows.cpu()]
            for name, rows in shown.items()
        }
        return texts | verdicts | measures

    def words(self) -> list[str]:
        """Return what tells this task's figures from those of any other."""
        settings = self.record()
        return [f"{settings.pop('name')} {mark_of(repr(settings))}"]

    def record(self) -> dict[str, Any]:
        """Return the name and the settings as JSON values, which ``from_record`` reads."""
        return {"name": self.name, **{one.name: getattr(self, one.name) for one in fields(self)}}

    @classmethod
    def restored(cls, settings: Mapping[str, Any]) -> "Task":
        """Return the task with the settings of a record."""
        return cls(**settings)

    def _set(self, name: str, value: object) -> None:
        """Replace a setting by its checked form."""
        object.__setattr__(self, name, value)


def mark(values: Tensor) -> str:
    """Return a short text that tells one table of targets or scales from another."""
    return mark_of(repr(values.tolist()))


def mark_of(text: str) -> str:
    """Return a short checksum of a text."""
    return f"#{zlib.crc32(text.encode()):08x}"


def plain_numbers(name: str, value: Any) -> float | tuple[float, ...]:
    """Return a setting that is one number, or one for each output, as plain floats."""
    given = as_tensor(name, value)
    if given.dtype == torch.bool or given.numel() == 0 or given.isnan().any():
        raise InputError(f"{name} must be a number, or one for each output, but is {value!r:.60}.")
    return float(given) if given.ndim == 0 else tuple(given.double().flatten().tolist())


def for_each_output(name: str, value: Any, outputs: int) -> list[Any]:
    """Return a setting's value for each of the model's outputs."""
    values = list(value) if isinstance(value, tuple) else [value]
    if len(values) not in (1, outputs):
        raise InputError(
            f"{name} has {len(values)} values, but the model has {outputs} outputs. Give one "
            "value, or one for each output."
        )
    return values * (outputs // len(values))


def rows_of(values: list[Any], labels: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the same row of ``values`` for each sample."""
    return torch.tensor(values, dtype=dtype, device=labels.device).expand(len(labels), -1)


def float_type(model: Model) -> torch.dtype:
    """Return the type in which the model's output is compared with a number."""
    return torch.promote_types(model.traits.output_dtype, torch.float32)


def require_one_per_output(y: Tensor, model: Model, remedy: str) -> None:
    """Refuse labels that are not shaped like the output, or like that output flattened."""
    shape = model.traits.shape
    forms = [[size for size in form if size != 1] for form in (shape, [model.traits.columns])]
    if [size for size in y.shape[1:] if size != 1] not in forms:
        raise InputError(
            f"The labels have shape {tuple(y.shape)}, but the model's output has shape "
            f"{(len(y), *shape)}. {remedy}"
        )


def refuse_first(is_wrong: Tensor, y: Tensor, complaint: str) -> None:
    """Raise an ``InputError`` about the first of the labels that ``is_wrong`` flags, if any."""
    if is_wrong.any():
        place = tuple(is_wrong.nonzero()[0].tolist())
        raise InputError(f"Sample {place[0]} has the label {y[place].item()}, which {complaint}.")


def own_output(model: Model, x: Tensor) -> Tensor:
    """Return the model's real output for ``x`` on the host, averaged over its draws."""
    return model.verdicts(x).real.to(HOST, float_type(model)).mean(0)
