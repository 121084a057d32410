"""What results and reports say about classes. Nothing else in them is particular to classifiers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fw_plugins.errors import InputError, InputTypeError

GivenClassNames = Sequence[str] | Mapping[int, str]

# With fewer samples, an accuracy cannot be told from chance.
FEWEST_TO_JUDGE = 10


@dataclass(frozen=True)
class ClassAccuracy:
    """The accuracy on the samples of one class.

    Attributes:
        label: The class's index among the model's outputs.
        name: Its name, or its index as text.
        samples: The number of samples that have this label.
        clean_accuracy: The share of them that the model gets right without an attack.
        robust_accuracy: The share of them that no attack broke.
    """

    label: int
    name: str
    samples: int
    clean_accuracy: float
    robust_accuracy: float


def accuracy_per_class(
    labels: Tensor, correct: Tensor, robust: Tensor, names: Mapping[str, str]
) -> list[ClassAccuracy]:
    """Return the accuracies of each class that occurs in ``labels``, in the order of the labels."""
    found = []
    for label in labels.unique().tolist():
        own = labels == label
        count = int(own.sum())
        clean, unbroken = int(correct[own].sum()), int(robust[own].sum())
        name = names.get(str(label), str(label))
        found.append(ClassAccuracy(label, name, count, clean / count, unbroken / count))
    return found


def gives_one_class(labels: Tensor, prediction: Tensor) -> bool:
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
    if gives_one_class(labels, prediction):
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


def names_by_label(names: Any) -> dict[str, str]:
    """Return class names as ``run.json`` holds them, from a list or from a dict by label."""
    if isinstance(names, str | set) or not isinstance(names, Collection):
        raise InputTypeError(
            f"class_names is {names!r:.60}. Pass a list of names in the order of the model's "
            "outputs, or a dict from label to name."
        )
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {str(label): str(name) for label, name in pairs}


def require_names_for(classes: int, names: GivenClassNames) -> None:
    """Raise an ``InputError`` unless ``names`` fits a model with so many classes."""
    count = len(names_by_label(names))
    if not isinstance(names, Mapping):
        if count != classes:
            raise InputError(
                f"class_names has {count} names, but the model has {classes} classes. Give one "
                "for each, or a dict from label to name."
            )
    elif not all(isinstance(label, Integral) and 0 <= label < classes for label in names):
        raise InputError(
            f"The keys of class_names must be labels from 0 to {classes - 1}, and its values the "
            f"names, but it is {names!r:.60}."
        )
