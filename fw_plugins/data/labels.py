"""Class labels and their names: what a model calls its classes, and which one a label means."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from torch import Tensor

from fw_plugins.errors import InputError, suggestion
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.wrapping import estimator_of

# The usual names of a field of labels. Names in one group are equally likely.
LABEL_KEYS = (("label", "labels"), ("target", "targets", "class"), ("y",))
# Two lists of one length are the same classes if this share of the names agrees in place.
AGREEMENT = 0.9


def key_among(keys: Iterable[Any], groups: Iterable[tuple[str, ...]]) -> Any:
    """Return the key that is in the earliest of ``groups``, whatever its case, or else None.

    Raises:
        InputError: If two keys are in that group.
    """
    keys = list(keys)
    for group in groups:
        found = [key for key in keys if str(key).lower() in group]
        if len(found) > 1:
            raise InputError(f"The data has both {found[0]} and {found[1]}. Keep only one of them.")
        if found:
            return found[0]
    return None


@cache
def imagenet_ids() -> list[str]:
    """Return the WordNet ids of ILSVRC 2012, in the order of every ImageNet model's classes."""
    return (resources.files(__package__) / "imagenet_wordnet_ids.txt").read_text().split()


def as_name(label: Any) -> str:
    """Return a label as text. 1.0 becomes "1", since tables often store whole numbers as floats."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", str(label).strip())


def _simplified(name: str) -> str:
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=\w)", " ", name).strip().casefold()


class ClassNames:
    """The names of a model's classes, in the order of its outputs.

    A name is found whole or among synonyms such as "cab, taxi", and failing that, whatever its
    case and its underscores.

    Args:
        names: The name of each class. They may be numbers, as scikit-learn's -1 and 1.

    Attributes:
        names: The names as text.
        are_numbers: Whether the names are numbers, so that a label is never an index.
    """

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = list(map(as_name, names))
        self.are_numbers = not isinstance(names[0], str)
        self._tables: list[dict[str, list[int]]] = [{}, {}, {}, {}]
        for index, name in enumerate(self.names):
            synonyms = re.split(r",\s*", name)
            forms = [name], synonyms, [_simplified(name)], map(_simplified, synonyms)
            for table, words in zip(self._tables, forms, strict=True):
                for word in set(words):
                    table.setdefault(word, []).append(index)
        self._tables[0] |= self._aliases(names)

    def _aliases(self, names: Sequence[Any]) -> dict[str, list[int]]:
        """Return the other names that the classes go by: 0 and 1 for flags, and WordNet's ids."""
        if isinstance(names[0], bool):
            return {str(int(name)): [index] for index, name in enumerate(names)}
        ids = imagenet_ids()
        # Models that come from TensorFlow have one more class, for the background.
        for first in range(len(names) - len(ids) + 1) if len(names) <= len(ids) + 1 else ():
            if self.candidates("tench") == [first]:
                return {name: [index] for index, name in enumerate(ids, first)}
        return {}

    @classmethod
    def of(cls, model: object) -> "ClassNames | None":
        """Return the names that ``model`` has, or None if it knows its classes only by index."""
        id2label = getattr(getattr(model, "config", None), "id2label", None)
        if (estimator := estimator_of(model)) is not None:
            from fw_plugins.tables import classes_of

            return cls.unless_indices(classes_of(estimator))
        if isinstance(id2label, Mapping):
            return cls.unless_indices([str(id2label[index]) for index in sorted(id2label)])
        if isinstance(model, LoadedModel) and model.class_names is not None:
            return cls.unless_indices(list(model.class_names))
        return None

    @classmethod
    def unless_indices(cls, names: Sequence[Any]) -> "ClassNames | None":
        """Return ``names`` as ``ClassNames``, or None if each only repeats its index."""
        are_indices = all(as_name(name) in (str(n), f"LABEL_{n}") for n, name in enumerate(names))
        return None if are_indices else cls(names)

    @property
    def by_index(self) -> dict[int, str]:
        """The name of each class index."""
        return dict(enumerate(self.names))

    def candidates(self, name: str) -> list[int]:
        """Return the indices of the classes that ``name`` may mean."""
        forms = name, name, _simplified(name), _simplified(name)
        found = (table.get(form) for table, form in zip(self._tables, forms, strict=True))
        return next(filter(None, found), [])

    def index(self, name: str) -> int:
        """Return the index of the class ``name``.

        Raises:
            InputError: If no class has that name, or several have.
        """
        found = self.candidates(name)
        if len(found) > 1:
            raise InputError(
                f"The class {name!r} may be the model's class {found[0]} or {found[1]}. "
                "Label the data with the model's class indices."
            )
        if not found:
            shown = ", ".join(map(repr, self.names[:4])) + (", ..." if len(self.names) > 4 else "")
            raise InputError(
                f"The data has the class {name!r}, but the model's classes are {shown}."
                f"{suggestion(name, self.names)} Rename it, label the data with the model's class "
                "indices, or to ignore the model's names, add --class-order alphabetical."
            )
        return found[0]

    def agree_with(self, names: Sequence[str]) -> bool:
        """Return whether ``names`` are the same classes in the same order.

        A few names may differ: ImageNet has two cranes, which each list tells apart in its way.
        """
        found = [self.candidates(name) for name in names]
        return (
            len(names) == len(self.names)
            and all(place in indices for place, indices in enumerate(found) if indices)
            and sum(map(bool, found)) >= AGREEMENT * len(names)
        )

    def could_be_names(self, labels: Collection[Any]) -> bool:
        """Return whether each of ``labels`` is the name of a class."""
        return all(self.candidates(as_name(label)) for label in labels)

    def could_be_indices(self, labels: Collection[Any]) -> bool:
        """Return whether each of ``labels`` is the index of a class."""
        texts = map(as_name, labels)
        is_in_range = all(text.isdecimal() and int(text) < len(self.names) for text in texts)
        return is_in_range and not self.are_numbers

    def indices(
        self, y: Any, names: Mapping[int, str] | None = None, *, are_all: bool = False
    ) -> Any:
        """Return the class index of each label.

        The labels are either all names or all indices, never some of each. Text is read as names
        and numbers as indices, unless the labels as a whole can only be the other.

        Args:
            y: The labels. Rows of several numbers follow the model's outputs, and are kept.
            names: What each label stands for, if the data says so.
            are_all: Whether ``y`` holds all the data's labels, and is not only a batch.

        Raises:
            InputError: If a name is none of the model's.
        """
        values = np.asarray(y.cpu() if isinstance(y, Tensor) else y)
        if values.ndim > 1 and values.shape[1] > 1:
            return y
        if values.size == 0:
            return values.astype(np.int64)
        names = names or {}
        if self.agree_with([names.get(label, "") for label in range(len(names))]):
            return y
        labels = values.ravel().tolist()
        meanings = {label: names.get(label, label) for label in set(labels)}
        known = [*names.values(), *meanings.values()]
        if not self._are_indices(known, are_all=are_all or bool(names)):
            found = {label: self.index(as_name(name)) for label, name in meanings.items()}
        elif any(isinstance(name, str) for name in known):
            found = {label: int(as_name(name)) for label, name in meanings.items()}
        else:
            return y
        return np.array([found[label] for label in labels], np.int64).reshape(values.shape)

    def _are_indices(self, labels: Collection[Any], *, are_all: bool) -> bool:
        if self.are_numbers:
            return False
        if not any(isinstance(label, str) for label in labels):
            return not are_all or self.could_be_indices(labels) or not self.could_be_names(labels)
        if are_all:
            return self.could_be_indices(labels) and not self.could_be_names(labels)
        # One batch must not be read in another way than the next.
        return self.could_be_indices(labels) and not any(map(str.isdecimal, self.names))
