"""What a result keeps of its data and its settings, so that it can be shown, saved and compared."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fw_plugins.errors import InputError, InputTypeError

# The broken samples whose clean inputs are kept, for the report's gallery.
SHOWN = 8

ClassNames = Sequence[str] | Mapping[int, str]


class Source(NamedTuple):
    names: tuple[str, ...] = ()
    """Each sample's file, or its row in the data."""
    digests: tuple[str, ...] = ()
    """Of each sample's input and label. Runs of release 0.1 have none."""
    shape: tuple[int, ...] = ()
    shown: tuple[tuple[int, Tensor, Tensor], ...] = ()
    """The first broken samples: each one's row, its clean input and its example."""
    record: Mapping[str, Any] = {}
    """As in ``run.json``."""

    @staticmethod
    def join(parts: Sequence["Source"]) -> "Source":
        names: list[str] = []
        shown: list[tuple[int, Tensor, Tensor]] = []
        for part in parts:
            shown += [(len(names) + row, *pair) for row, *pair in part.shown]  # type: ignore[misc]
            names += part.names
        digests = tuple(digest for part in parts for digest in part.digests)
        return parts[0]._replace(
            names=tuple(names),
            digests=digests if len(digests) == len(names) else (),
            shown=tuple(shown[:SHOWN]),
        )


def digests_of(clean: Tensor, labels: Tensor) -> tuple[str, ...]:
    rows = clean.detach().cpu().contiguous().view(-1).view(torch.uint8).view(len(clean), -1).numpy()
    return tuple(
        hashlib.sha256(row.tobytes() + str(label).encode()).hexdigest()[:16]
        for row, label in zip(rows, labels.tolist(), strict=True)
    )


def is_image(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def by_label(names: Any) -> dict[str, str]:
    """Class names as ``run.json`` holds them."""
    if isinstance(names, str | set) or not isinstance(names, Collection):
        raise InputTypeError(
            f"class_names is {names!r:.60}. Pass a list of names in the order of the model's "
            "outputs, or a dict from label to name."
        )
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    return {str(label): str(name) for label, name in pairs}


def require_names_for(classes: int, names: ClassNames) -> None:
    count = len(by_label(names))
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
