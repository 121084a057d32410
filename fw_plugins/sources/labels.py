"""A source's raw labels, and their conversion to what a task takes: classes, masks or values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import as_tensor, checked_labels
from fw_plugins.data.labels import ClassNames
from fw_plugins.errors import InputError
from fw_plugins.sources.classes import ClassMatcher
from fw_plugins.sources.hugging_face import MASK_KEYS
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset
from fw_plugins.tables.cells import Cells
from fw_plugins.tables.features import ModelColumns
from fw_plugins.tables.table import LABELS, Table, find_column, label_column
from fw_plugins.tasks.base import LabelKind


class RawLabels(NamedTuple):
    """The labels as a source holds them.

    Attributes:
        values: An array, or the cells of one column, or a tensor of several columns' numbers.
        names: What the numbers or the columns stand for, if the source says.
    """

    values: NDArray[Any] | list[Any] | Tensor
    names: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class LabelReader:
    """Finds one task's labels among a table's columns, and converts those of any source.

    Attributes:
        where: The source's name, for errors.
        kind: What the task takes as a label.
        named: The columns of labels that the user named.
        classes: Matches the source's classes to the model's.
        outputs: The names of the model's outputs, if it has any. Columns of values are matched to
            them.
        features: What the model says of its columns, which are therefore not the labels.
        preprocessing: Brings a mask to its image's size.
    """

    where: str
    kind: LabelKind
    named: list[str]
    classes: ClassMatcher
    outputs: Sequence[str]
    features: ModelColumns
    preprocessing: Preprocessing

    @property
    def has_one_column(self) -> bool:
        """Whether a table holds each label in one cell."""
        return self.kind in ("class", "mask")

    def only_column(self) -> str | None:
        """Return the one column that the user named, if any."""
        if len(self.named) > 1:
            raise InputError(
                f"--label names {len(self.named)} columns. Name one, or add a --task that takes "
                "several, such as multi-label or regression."
            )
        return next(iter(self.named), None)

    def header_names(self) -> Sequence[str]:
        """Return names of which the header of a CSV file has at least one."""
        if self.has_one_column:
            return self.named or (MASK_KEYS if self.kind == "mask" else LABELS)
        named = [part.strip() for label in self.named for part in (*label.split(","), label)]
        return named or [*LABELS, *self.outputs]

    def columns(self, names: Sequence[str]) -> list[str]:
        """Return the columns that the user named, or else the model's outputs or the usual one."""
        wanted: Sequence[str | None] = self.named
        if self.has_one_column:
            usual = next((name for name in names if name.lower() in MASK_KEYS), "mask")
            wanted = [self.only_column() or (usual if self.kind == "mask" else None)]
        elif len(self.named) == 1 and self.named[0] not in names:  # as a command's flag gives them
            wanted = [label.strip() for label in self.named[0].split(",")]
        elif not wanted and all(find_column(name, names) for name in self.outputs):
            wanted = self.outputs
        taken = self.features.names or ()
        columns = [label_column(self.where, names, label, taken) for label in wanted or [None]]
        if len(set(columns)) < len(columns):
            raise InputError("--label names a column twice. Name each one once.")
        return columns

    def in_table(self, table: Table, columns: list[str]) -> RawLabels:
        """Return the labels in these columns of a table."""
        if self.has_one_column:
            return RawLabels(table.labels(columns[0]))
        return RawLabels(_values(table, columns), columns)

    def converted(self, data: IndexedDataset, raw: RawLabels) -> IndexedDataset:
        """Give the inputs ``data`` their labels, in the form that the task takes."""
        convert = {"class": self.as_classes, "mask": self._as_masks}.get(self.kind, self._as_values)
        return convert(data, raw)

    def as_classes(self, data: IndexedDataset, raw: RawLabels) -> IndexedDataset:
        """Do ``converted`` for labels that are names, numbers or one-hot rows."""
        classes, names = self.classes, list(raw.names or ())
        if isinstance(raw.values, list):
            if raw.names is None:
                return classes.match_column(data, raw.values)
            return classes.match_indices(replace(data, labels=raw.values), names)
        y: Any = np.atleast_1d(raw.values)
        if y.ndim > 2:
            raise InputError(
                f"The labels have shape {y.shape}, so they are no classes. For masks, add --task "
                "segmentation."
            )
        if y.dtype.kind == "f" and y.size == len(data) and (y % 1 != 0).any():
            raise InputError("The labels are not whole numbers. For values, add --task regression.")
        if y.dtype.kind in "US" and y.size == len(data):
            return classes.match_column(data, y.astype(str).ravel().tolist())
        if y.ndim == 2 and y.shape[1] > 1:
            y = checked_labels(y, len(data), y.shape[1])
            if not names and classes.names is not None:  # one-hot rows follow the model's outputs
                names = classes.names.names
        elif classes.names is None or y.size != len(data):
            y = checked_labels(y, len(data), 2**31)
        data = classes.match_indices(replace(data, labels=y.ravel().tolist()), names)
        labels = checked_labels(np.array(data.labels), len(data), 2**31)
        return replace(data, labels=labels.tolist())

    def _as_masks(self, data: IndexedDataset, raw: RawLabels) -> IndexedDataset:
        y = np.atleast_1d(raw.values)
        if y.ndim == 4 and 1 in (y.shape[1], y.shape[3]):
            y = y[:, 0] if y.shape[1] == 1 else y[..., 0]
        kind = y.dtype.kind
        if y.ndim != 3 or kind not in "biuf" or (kind == "f" and (y % 1 != 0).any()):
            raise InputError(
                f"The labels are {y.dtype} of shape {y.shape}, but masks are whole numbers of "
                "shape (samples, height, width). Save each pixel's class index."
            )
        resize = Preprocessing() if self.preprocessing.array_sizes else self.preprocessing
        names = dict(enumerate(raw.names or ()))
        return replace(data, labels=_Masks(y, resize), class_names=names)

    def _as_values(self, data: IndexedDataset, raw: RawLabels) -> IndexedDataset:
        """Named columns are put in the order of the model's outputs."""
        names = list(raw.names or ())
        labels: Any = raw.values
        if not isinstance(labels, Tensor):
            labels = as_tensor("y", np.atleast_1d(labels))
            labels = labels.float() if labels.dtype == torch.float64 else labels
        if names and not self.features.takes_cells:
            labels = labels.float()
        if not names or labels.shape[1:] != (len(names),):  # such as one column of lists
            return replace(data, labels=labels)
        if len(self.outputs) > 1:
            indices = list(map(ClassNames(self.outputs).index, names))
            if missing := [n for index, n in enumerate(self.outputs) if index not in indices]:
                raise InputError(
                    f"The model also has the output {missing[0]!r}. Add its column to --label."
                )
            labels, names = labels[:, np.argsort(indices)], list(self.outputs)
        return replace(data, labels=labels, class_names=dict(enumerate(names)))


def _values(table: Table, columns: list[str]) -> Tensor:
    """Return the numbers in ``columns`` as rows. One column may hold a list in each cell."""
    first = table.cells[columns[0]]
    if len(columns) == 1 and isinstance(first.iloc[0], list | np.ndarray):
        if len(set(map(np.shape, first))) > 1:
            raise InputError(
                f"The lists in the column {columns[0]!r} of {table.where} vary in length. Give "
                "each sample one number for each of the model's outputs."
            )
        return torch.tensor(np.stack(first.tolist()), dtype=torch.float32)
    numbers = []
    for cells in Cells.of(table, columns).values():
        cells.refuse(cells.is_empty, "so a label is missing. Fill it in, or remove the row.")
        cells.refuse(
            ~cells.is_empty & cells.are_words,
            "but this task's labels are numbers. Give each label a column of 0 and 1, or values.",
        )
        numbers.append(cells.numbers())
    return torch.from_numpy(np.stack(numbers, 1))


@dataclass(frozen=True)
class _Masks(Sequence[Tensor]):
    """The masks in an array, which are widened to int64 only as they are read."""

    array: NDArray[Any]
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: Any) -> Any:
        return self.preprocessing.mask(torch.from_numpy(self.array[row].astype(np.int64)))
