"""Classification, the default task: the model chooses one class for each sample."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.checks import as_tensor, checked_labels, leading_classes, require_count
from fw_plugins.core.devices import HOST
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import CLASS_SCORES, Readout
from fw_plugins.problem.goals import (
    AvoidRejection,
    Goal,
    LeaveTop,
    Misclassify,
    PredictLabel,
    ReachClass,
)
from fw_plugins.tasks.base import Answers, Names, SampleColumns, Task, mark

# With fewer samples, an accuracy cannot be told from chance.
FEWEST_TO_JUDGE = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Classification(Task):
    """A sample is right while its label has the highest score.

    Args:
        targets: The class that the attacker must reach: one for all samples, or one for each.
        top_k: A sample is right while its label is among so many of the highest scores.
        reject: A class that means "rejected". Pushing a sample into it is no success.

    Raises:
        InputError: If ``top_k`` is combined with one of the others.
    """

    targets: Any = field(default=None, repr=False)
    top_k: int = 1
    reject: int | None = None

    name = "classification"
    label_kind = "class"

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        if self.reject is not None:
            require_count("reject", self.reject, 0)
        if self.top_k > 1 and self._is_restricted:
            raise InputError(
                "top_k goes with neither targets nor reject. Evaluate each on its own."
            )

    @property
    def _is_restricted(self) -> bool:
        """Whether some wrong classes are of no use to the attacker."""
        return self.targets is not None or self.reject is not None

    @property
    def is_plain(self) -> bool:
        return self.top_k == 1 and not self._is_restricted

    def readout(self, y: Any) -> Readout:
        return CLASS_SCORES

    def check(self, count: int | None, model: Model) -> None:
        classes = model.classes
        if self.top_k >= classes or (self.reject or 0) >= classes:
            raise InputError(f"The model has {classes} classes, so top_k and reject must be less.")
        if self.targets is None:
            return
        given = torch.atleast_1d(as_tensor("targets", self.targets))
        if len(given) not in (1, count):
            raise InputError(
                f"There are {len(given)} targets for {count or 'an unknown number of'} samples. "
                "Give one class, or data with a length and one class for each sample."
            )
        if given.dtype == torch.bool or given.ndim > 1:
            raise InputError("targets must be class indices: one, or one for each sample.")
        if self.reject in checked_labels(given, len(given), classes).tolist():
            raise InputError("A target is the reject class, which is no success. Choose another.")

    def labels(self, y: Any, count: int, model: Model) -> Tensor:
        given = as_tensor("y", y).to(HOST)
        with naming_other_task(given, model):
            return checked_labels(given, count, model.classes)

    def as_labels(self, y: Tensor, model: Model) -> Tensor:
        return y.argmax(1) if y.shape[1:] == (model.classes,) else y.flatten().long()

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        return model.predict(x).clamp_min(0)

    def hard_labels(self, y: Tensor, model: Model) -> Tensor:
        """Labels that were mixed, also half and half, stand for their leading class."""
        if y.shape[1:] != (model.classes,):
            return y
        try:
            return leading_classes(y, model.classes)
        except InputError:
            return y  # which ``labels`` then refuses, and with better advice

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        classes = model.classes
        if self.targets is not None:
            given = as_tensor("targets", self.targets).flatten().to(labels)
            chosen = given.expand_as(labels) if len(given) == 1 else given[first:][: len(labels)]
            return ReachClass(labels, classes, chosen=chosen.clone())
        if self.reject is not None:
            return AvoidRejection(labels, classes, reject=torch.full_like(labels, self.reject))
        if self.top_k > 1:
            return LeaveTop(labels, classes, k=self.top_k)
        return Misclassify(labels, classes)

    def clean_goal(self, labels: Tensor, model: Model) -> Goal | None:
        """A clean sample that is rejected, or wrong in any other way, is not right."""
        return Misclassify(labels, model.classes) if self._is_restricted else None

    def class_counts(self, answers: Answers) -> Tensor:
        labels, cases = answers.labels.cpu(), (answers.counted, answers.correct, answers.robust)
        return torch.stack(
            [labels[rows.cpu()].bincount(minlength=answers.classes) for rows in cases]
        )

    def findings(self, answers: Answers) -> list[str]:
        return near_chance(answers.labels, answers.clean, answers.classes)

    def reasons_to_fail(self, answers: Answers) -> list[str]:
        if _gives_one_class(answers.labels, answers.clean):
            return ["The model gives every sample the same class, which is no robustness."]
        return []

    def describe(self, names: Names) -> str:
        if self.targets is not None:
            chosen = as_tensor("targets", self.targets).long().unique().tolist()
            if len(chosen) == 1:
                return f"reach class {names(chosen[0])}"
            return "reach each sample's own target class"
        if self.reject is not None:
            return f"avoid the reject class {names(self.reject)}"
        return f"push the label out of the top {self.top_k}" if self.top_k > 1 else ""

    def answer_text(self, answer: Tensor, names: Names) -> str:
        return names(int(answer))

    def sample_columns(
        self, answers: Answers, names: Names, verdicts: SampleColumns, measures: SampleColumns
    ) -> SampleColumns:
        labels, attacked = answers.labels.tolist(), answers.attacked.tolist()
        return {
            "label": labels,
            "class": list(map(names, labels)),
            "prediction": answers.clean.tolist(),
            **verdicts,
            "adversarial_prediction": attacked,
            **measures,
            "adversarial_class": list(map(names, attacked)),
        }

    def words(self) -> list[str]:
        found = [f"top-{self.top_k}"] if self.top_k > 1 else []
        if self.targets is not None:
            given = as_tensor("targets", self.targets).long()
            is_one = given.numel() == 1
            found.append(
                f"towards class {int(given)}" if is_one else f"chosen targets {mark(given)}"
            )
        if self.reject is not None:
            found.append(f"class {self.reject} rejects")
        return found

    def record(self) -> dict[str, Any]:
        """A stored classifier's figures follow from its verdicts, whatever the settings were."""
        return {"name": self.name}


@dataclass(frozen=True, kw_only=True, eq=False)
class TowardsLabels(Classification):
    """The task of an attack with ``targeted=True``, whose labels are the classes to reach."""

    @property
    def is_plain(self) -> bool:
        return False

    def own_labels(self, model: Model, x: Tensor) -> Tensor:
        raise InputError("A targeted attack needs targets: pass them as the labels.")

    def goal(self, labels: Tensor, model: Model, first: int = 0) -> Goal:
        return PredictLabel(labels, model.classes)


def task_of(task: Task | None, **aim: Any) -> Task:
    """Return the task that a user's arguments stand for.

    Args:
        task: The argument ``task``. None stands for a classifier.
        **aim: The arguments ``targets``, ``top_k`` and ``reject``, which are for classifiers.

    Raises:
        InputError: If ``task`` is no task, or comes together with one of those.
    """
    classification = Classification(**aim)
    if task is None:
        return classification
    if not isinstance(task, Task):
        raise InputTypeError(
            "task must be an object from fw_plugins.tasks, such as tasks.MultiLabel() or "
            f"tasks.Regression(tolerance=0.5), but is {task!r:.60}."
        )
    if not classification.is_plain:
        raise InputError(
            "targets, top_k and reject are for classifiers, and do not go with task=. Say what the "
            "attacker wants in the task's own settings."
        )
    return task


def _gives_one_class(labels: Tensor, prediction: Tensor) -> bool:
    """Return whether the model predicts the same class for samples of several classes."""
    return len(torch.unique(prediction)) == 1 < len(torch.unique(labels))


def near_chance(labels: Tensor, prediction: Tensor, classes: int) -> list[str]:
    """Return a finding if the model guesses or always gives one class, and else no finding.

    Such a model may keep its answers under attack without being of any use.
    """
    if len(labels) < FEWEST_TO_JUDGE:
        return []
    advice = "Check the weights, the normalisation and the order of the classes."
    accuracy, chance = float((prediction == labels).float().mean()), 1 / classes
    if _gives_one_class(labels, prediction):
        return [
            f"The model gives every sample the same class, whatever its label. Its clean accuracy "
            f"of {accuracy:.1%} is chance, so robust accuracy says little. {advice}"
        ]
    noise = math.sqrt(chance * (1 - chance) / len(labels))
    if accuracy > chance + min(chance / 2, 0.05) + 2 * noise:
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, near chance, so robust accuracy says little. {advice}"
    ]


@contextmanager
def naming_other_task(y: Tensor, model: Model) -> Iterator[None]:
    """Add to any refusal of the labels ``y`` the name of the task that would fit them."""
    try:
        yield
    except InputError as error:
        if advice := other_task_advice(y, model.traits.columns):
            raise InputError(f"{error} {advice}") from None
        raise


def other_task_advice(y: Tensor, outputs: int) -> str:
    """Return a sentence that names the task for labels that are no classes, if one fits them."""
    if y.ndim == 0 or y.numel() == 0:
        return ""
    is_whole = not y.is_floating_point() or bool((y == y.round()).all())
    if y.ndim > 2 and is_whole:
        return "For masks, pass task=tasks.Segmentation()."
    if y[0].numel() != outputs:
        return "" if is_whole else "For values to predict, pass task=tasks.Regression(tolerance)."
    if outputs == 1:
        return "If the model predicts a value, pass task=tasks.Regression(tolerance)."
    if bool(((y == 0) | (y == 1)).all()):
        return "For any number of labels on a sample, pass task=tasks.MultiLabel()."
    return (
        "For values to predict, pass task=tasks.Regression(tolerance), and for embeddings to "
        "match, task=tasks.Similarity(threshold)."
    )
