"""The data's classes among the model's, by name."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from fw_plugins.data.batches import LABEL_KEYS, key_among
from fw_plugins.errors import InputError
from fw_plugins.models.numpy_models import estimator_of
from fw_plugins.settings.values import suggestion

# Two lists of one length are the same classes if this share of the names agrees in place.
AGREEMENT = 0.9


@cache
def imagenet_ids() -> list[str]:
    """The WordNet ids of ILSVRC 2012, in the order of every ImageNet model's classes."""
    return (resources.files(__package__) / "imagenet_wordnet_ids.txt").read_text().split()


def as_name(label: Any) -> str:
    """1.0 is 1, since a table's whole numbers are often stored as floats."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", str(label).strip())


def model_names(model: object) -> list[Any] | None:
    """None if the model knows its classes only by index. scikit-learn's may be -1 and 1."""
    if (estimator := estimator_of(model)) is not None:
        names = np.asarray(estimator.classes_).tolist()
    elif isinstance(known := getattr(getattr(model, "config", None), "id2label", None), Mapping):
        names = [str(known[index]) for index in sorted(known)]
    else:
        names = list(getattr(model, "class_names", None) or ()) if is_loaded(model) else []
    is_indexed = all(as_name(name) in (str(n), f"LABEL_{n}") for n, name in enumerate(names))
    return None if is_indexed else names


def is_loaded(model: object) -> bool:
    """Whether it is a ``LoadedModel``, which lies in a layer above this one."""
    return hasattr(model, "input_of")


def is_hugging_face(data: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def dataset_of(data: Any) -> Any:
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    return data


def data_names(data: Any) -> dict[int, str]:
    """What each of the data's labels stands for, if it says."""
    data = dataset_of(data)
    if is_hugging_face(data):
        features = getattr(data, "features", None) or {}
        names = getattr(features.get(key_among(features, LABEL_KEYS)), "names", ())
    elif getattr(data, "target_transform", None) is None:
        names = getattr(data, "class_names", getattr(data, "classes", ()))
    else:
        return {}
    if isinstance(names, dict):
        return names
    if not isinstance(names, list | tuple):
        return {}
    # torchvision's ImageNet has a tuple of synonyms for each class.
    return dict(enumerate(", ".join(n) if isinstance(n, tuple) else str(n) for n in names))


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+|(?<=[^\W\d])-(?=\w)", " ", name).strip().casefold()


class Classes:
    """Finds a name whole or among synonyms such as "cab, taxi", and then whatever its case."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = list(map(as_name, names))
        self.are_numbers = not isinstance(names[0], str)
        """A label that is a number is then a name too, and no index."""
        self._tables: list[dict[str, list[int]]] = [{}, {}, {}, {}]
        for index, name in enumerate(self.names):
            synonyms = re.split(r",\s*", name)
            forms = [name], synonyms, [_plain(name)], map(_plain, synonyms)
            for table, words in zip(self._tables, forms, strict=True):
                for word in set(words):
                    table.setdefault(word, []).append(index)
        if len(names) == len(imagenet_ids()) and self.candidates("tench") == [0]:
            self._tables[0] |= {name: [index] for index, name in enumerate(imagenet_ids())}

    def candidates(self, name: str) -> list[int]:
        forms = name, name, _plain(name), _plain(name)
        found = (table.get(form) for table, form in zip(self._tables, forms, strict=True))
        return next(filter(None, found), [])

    def are(self, names: Sequence[str]) -> bool:
        """In the same order. ImageNet has two cranes, which each list tells apart in its way."""
        found = [self.candidates(name) for name in names]
        return (
            len(names) == len(self.names)
            and all(place in indices for place, indices in enumerate(found) if indices)
            and sum(map(bool, found)) >= AGREEMENT * len(names)
        )

    def of_labels(self, names: Mapping[int, str], y: Any) -> Any:
        """The classes of the labels ``y``, which are names, or numbers that ``names`` explains."""
        values = np.asarray(y.cpu() if hasattr(y, "cpu") else y)
        if values.ndim > 1 and values.shape[1] > 1:  # one-hot rows follow the model's outputs
            return y
        if self.are([names.get(label, "") for label in range(len(names))]):
            return y
        labels = values.ravel().tolist()
        found = {label: self._of_label(names.get(label, label)) for label in set(labels)}
        return np.array([found[label] for label in labels]).reshape(values.shape)

    def _of_label(self, label: Any) -> Any:
        name = as_name(label)
        if self.are_numbers:
            return self.index(name)
        if not isinstance(label, str):
            return label
        return int(name) if name.isdecimal() and not self.candidates(name) else self.index(name)

    def index(self, name: str) -> int:
        found = self.candidates(name)
        if len(found) > 1:
            raise InputError(
                f"The class {name!r} may be the model's class {found[0]} or {found[1]}. "
                "Label the data with the model's class indices."
            )
        if not found:
            shown = ", ".join(map(repr, self.names[:4])) + ", ..." * (len(self.names) > 4)
            raise InputError(
                f"The data has the class {name!r}, but the model's classes are {shown}."
                f"{suggestion(name, self.names)} Rename it, or label the data with the model's "
                "class indices."
            )
        return found[0]
