"""The named columns of a table of features, and the way from the inputs back to their cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

ColumnKind = Literal["number", "whole", "category"]

# The number that stands for an empty cell in the inputs, which are thus always finite. Every float
# type that tables use holds it exactly, and no attack comes near it.
EMPTY = -(2.0**100)
# Fewer rows than this could look whole, or one-hot, by chance.
FEWEST_TO_TELL_TYPES = 10


@dataclass(frozen=True)
class Column:
    """One column of a table, which is one feature of the inputs.

    Attributes:
        name: The column's name in the user's table.
        kind: Whether it holds any numbers, whole numbers or categories.
        dtype: Its pandas type, such as "int64" or "category".
        low: Its smallest value in the training rows, or if those are unknown, in the table.
        high: Its largest value there.
        categories: For categories, the value that each number in the inputs stands for. They are
            those that the model was fitted on, or else those in the data. Categories that are all
            numbers stand for themselves, and others are counted from 0.
        unknown: Likewise, the values in the data that the model was not fitted on.
        group: For a one-hot column that was made from a column of categories, that column's name.
            At most one column of a group is 1.
        has_empty: Whether some cell is empty, and so is ``EMPTY`` in the inputs.
    """

    name: str
    kind: ColumnKind = "number"
    dtype: str = "float64"
    low: float = 0.0
    high: float = 0.0
    categories: Mapping[float, Any] | None = None
    unknown: Mapping[float, Any] = field(default_factory=dict)
    group: str | None = None
    has_empty: bool = False

    def cell(self, number: float) -> Any:
        """Return what ``number`` stands for in this column. An empty cell is None."""
        if number == EMPTY:
            return None
        if self.categories is None:
            return int(number) if self.kind == "whole" and float(number).is_integer() else number
        values = {**self.categories, **self.unknown}
        are_numbers = all(isinstance(value, Real) for value in values.values())
        return values.get(number, number if are_numbers else None)

    def to_json(self) -> dict[str, Any]:
        """Return the column as plain values, for a checkpoint or a run's record."""
        categories = None if self.categories is None else _pairs(self.categories)
        return vars(self) | {"categories": categories, "unknown": _pairs(self.unknown)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Column":
        """Return the column that ``to_json`` gave ``stored`` for."""
        categories = None if stored["categories"] is None else dict(stored["categories"])
        return cls(**{**stored, "categories": categories, "unknown": dict(stored["unknown"])})


def _pairs(values: Mapping[float, Any]) -> list[list[Any]]:
    plain = (bool, int, float, str)
    return [[code, value if type(value) in plain else str(value)] for code, value in values.items()]


def to_frame(columns: Sequence[Column], x: NDArray[Any]) -> Any:
    """Return the inputs ``x`` as a pandas table, with ``columns`` in the user's own types."""
    import pandas as pd  # the columns come from one of its tables

    cells = {
        column.name: _cells(column, numbers) for column, numbers in zip(columns, x.T, strict=True)
    }
    return pd.DataFrame(cells)


def _cells(column: Column, numbers: NDArray[Any]) -> Any:
    import pandas as pd

    if column.categories is None:
        is_whole = column.kind == "whole" and (numbers == numbers.round()).all()
        if is_whole and "int" in column.dtype.lower() and (numbers != EMPTY).all():
            return numbers.astype(np.int64)
        return np.where(numbers == EMPTY, np.nan, numbers)
    codes, places = np.unique(numbers, return_inverse=True)
    values = [np.nan if (cell := column.cell(code)) is None else cell for code in codes.tolist()]
    if column.dtype == "category":
        known = [*column.categories.values(), *column.unknown.values()]
        return pd.Categorical(values, known).take(places)
    # pandas finds the type from the values, as it does in a file.
    return pd.Series(values, dtype=object if column.dtype == "object" else None).array.take(places)
