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
        empty_is_none: Whether the user's empty cells are None, which encoders tell from NaN.
        declared: For pandas' type ``category``, the type's own categories in its own order. For
            a one-hot column, the category of its group that has no column, if that is known.
        is_ordered: Whether that type is ordered.
        is_guessed: Only the evaluated rows say which categories it has, or whether it has any.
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
    empty_is_none: bool = False
    declared: tuple[Any, ...] = ()
    is_ordered: bool = False
    is_guessed: bool = False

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
        return vars(self) | {
            "categories": None if self.categories is None else _pairs(self.categories),
            "unknown": _pairs(self.unknown),
            "declared": list(map(_plain, self.declared)),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Column":
        """Return the column that ``to_json`` gave ``stored`` for."""
        converted: dict[str, Any] = {
            "categories": None if stored["categories"] is None else dict(stored["categories"]),
            "unknown": dict(stored["unknown"]),
            "declared": tuple(stored.get("declared", ())),
        }
        return cls(**{**stored, **converted})


def _pairs(values: Mapping[float, Any]) -> list[list[Any]]:
    return [[code, _plain(value)] for code, value in values.items()]


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if type(value) in (bool, int, float, str) else str(value)


def by_source(columns: Sequence[Column]) -> dict[str, list[int]]:
    """Return the positions in the inputs of each of the user's columns, one-hot or not."""
    positions: dict[str, list[int]] = {}
    for position, column in enumerate(columns):
        positions.setdefault(column.group or column.name, []).append(position)
    return positions


def word_of(group: Sequence[Column], numbers: Sequence[float]) -> str | None:
    """Return the word that one row of a one-hot group was made from. An empty cell is None."""
    for column, number in zip(group, numbers, strict=True):
        if number > 0.5:
            return column.name.removeprefix(f"{column.group}_")
    return None if group[0].has_empty else next(iter(group[0].declared), "(other)")


def to_frame(columns: Sequence[Column], x: NDArray[Any]) -> Any:
    """Return the inputs ``x`` as a pandas table, with ``columns`` in the user's own types.

    A column's type does not depend on the rows, since a pipeline may treat another type otherwise.
    One-hot columns that were made from words become words again.
    """
    import pandas as pd  # the columns come from one of its tables

    cells = {}
    for name, positions in by_source(columns).items():
        own, numbers = [columns[position] for position in positions], x[:, positions]
        if own[0].group is not None:
            cells[name] = pd.Series([word_of(own, row) for row in numbers.tolist()])
        elif own[0].categories is None:
            cells[name] = _quantities(own[0], numbers[:, 0])
        else:
            cells[name] = _categories(own[0], numbers[:, 0])
    return pd.DataFrame(cells)


def _quantities(column: Column, numbers: NDArray[Any]) -> Any:
    """Return 64-bit numbers, which hold any move that a narrower type could not."""
    import pandas as pd

    values = np.where(numbers == EMPTY, np.nan, numbers)
    is_integer = (
        column.kind == "whole" and "int" in column.dtype.lower() and not (values % 1 > 0).any()
    )
    if _is_nullable(column.dtype):
        return pd.array(values, "Float64").astype("Int64" if is_integer else "Float64")
    return values.astype(np.int64) if is_integer and not np.isnan(values).any() else values


def _categories(column: Column, numbers: NDArray[Any]) -> Any:
    import pandas as pd

    codes, places = np.unique(numbers, return_inverse=True)
    empty = None if column.empty_is_none else np.nan
    values = [empty if (cell := column.cell(code)) is None else cell for code in codes.tolist()]
    known = [*(column.categories or {}).values(), *column.unknown.values()]
    if column.dtype == "category":
        categories = list(dict.fromkeys([*column.declared, *known]))
        return pd.Series(pd.Categorical(values, categories, column.is_ordered).take(places))
    # pandas finds the type from all that the column may hold, as it does in a file.
    cells = pd.Series(
        [*values, *known, *[empty] * column.has_empty],
        dtype=object if column.dtype == "object" else None,
    )
    if _is_nullable(column.dtype):
        cells = cells.convert_dtypes()
    return cells.take(places).reset_index(drop=True)


def _is_nullable(dtype: str) -> bool:
    """Return whether a type's empty cell is ``pandas.NA``."""
    return dtype.startswith(("Int", "UInt", "Float", "boolean", "string")) or "pyarrow" in dtype
