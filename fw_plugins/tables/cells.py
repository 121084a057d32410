"""The cells of a table's column as numbers, and which kind of column they make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fw_plugins.data.labels import as_name
from fw_plugins.errors import InputError, listing
from fw_plugins.tables.columns import EMPTY, FEWEST_TO_TELL_TYPES, Column, ColumnKind
from fw_plugins.tables.pipelines import are_numbers, codes_of
from fw_plugins.tables.table import Table, name_key

if TYPE_CHECKING:
    from pandas import Series

# What pandas reads as an empty cell, so that a model fitted on the same file has seen it as one.
EMPTY_TEXTS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
FLAGS = {"false": False, "true": True}
# 1,234 may be a little over one, or over a thousand. So may 1.234, where commas are decimal.
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
DECIMAL_POINT = r"[-+]?\d*\.\d*(?:[eE][-+]?\d+)?"
LIKE_A_NUMBER = r"[-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?"
# Spreadsheets put these in a number. Taken for a word, an amount could never be attacked.
NUMBER_FORMATTING = "[$€£¥%' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"


@dataclass(frozen=True, eq=False)
class Cells:
    """One column of a table, read but not yet put in a model's terms.

    Attributes:
        table: The table.
        name: The column's name.
        values: The cells, with any decimal commas made points.
        is_empty: A mask of the empty cells.
    """

    table: Table
    name: str
    values: "Series"
    is_empty: NDArray[np.bool_]

    @classmethod
    def of(cls, table: Table, names: Sequence[str]) -> dict[str, "Cells"]:
        """Read the columns ``names`` of ``table``, with one decimal mark for all."""
        columns = {}
        for name in names:
            values = table.cells[name]
            is_empty = values.isin(EMPTY_TEXTS) if table.delimiter else values.isna()
            columns[name] = cls(table, name, values, is_empty.to_numpy())
        quantities = [name for name in names if not columns[name].are_words]
        if table.delimiter and quantities and _has_decimal_commas(table, quantities):
            for name in quantities:
                columns[name] = replace(
                    columns[name], values=table.cells[name].str.replace(",", ".")
                )
        return columns

    @property
    def filled(self) -> "Series":
        """The cells that are not empty."""
        return self.values[~self.is_empty]

    @property
    def are_flags(self) -> bool:
        """Whether the cells are all true or false."""
        if self.values.dtype.kind in "biuf":
            return bool(self.values.dtype.kind == "b")
        texts = {str(value).lower() for value in self.filled.unique()}
        return bool(texts) and texts <= set(FLAGS)

    @property
    def are_words(self) -> bool:
        """Whether most cells are not numbers. A few words among numbers are mistakes."""
        if self.values.dtype.kind in "biuf" or self.are_flags:
            return False
        bare = self.filled.astype(str).str.strip().str.replace(NUMBER_FORMATTING, "", regex=True)
        is_number = bare.str.fullmatch(LIKE_A_NUMBER)
        return bool(2 * is_number.sum() < len(is_number))

    @property
    def declared(self) -> tuple[Any, ...]:
        """The categories of pandas' type ``category``, also those that no row has."""
        return tuple(self.values.cat.categories.tolist()) if self.values.dtype == "category" else ()

    @property
    def are_integers(self) -> bool:
        """Whether the column's type is one of whole numbers. Round floats may be so by chance.

        Text has no type, and people write a round float without a point. So it takes several
        cells that are written as whole numbers other than zero, and none that is not.
        """
        import pandas as pd

        if (kind := pd.api.types.infer_dtype(self.filled)) != "string":
            return bool(kind == "integer")
        is_written_whole = self.filled.str.fullmatch(r"[-+]?\d+").all()
        return bool(
            is_written_whole and self.filled.str.contains("[1-9]").sum() >= FEWEST_TO_TELL_TYPES
        )

    def numbers(self) -> NDArray[np.float64]:
        """Return the cells as numbers, with ``EMPTY`` for an empty one.

        Raises:
            InputError: If a cell holds anything else.
        """
        import pandas as pd

        values = self.values
        if values.dtype.kind not in "biuf":
            text = values.astype(str).str.lower().replace({"true": "1", "false": "0"})
            values = text.where(pd.to_numeric(text, errors="coerce").notna()).astype(float)
        numbers = np.where(self.is_empty, EMPTY, values.to_numpy(np.float64, na_value=np.nan))
        self.refuse(
            ~self.is_empty & ~(np.abs(numbers) < -EMPTY),
            "which is no finite number. Write it like 1234.5, remove the row, or if the column is "
            f"no feature, drop it or add --ignore {self.name!r}.",
        )
        return numbers

    def refuse(self, is_wrong: NDArray[np.bool_], reason: str) -> None:
        """Raise an ``InputError`` that names the first wrong cell, if there is one."""
        if is_wrong.any():
            row = int(is_wrong.argmax())
            cell = self.table.cells[self.name].tolist()[row]
            raise InputError(
                f"The column {self.name!r} has {cell!r:.40} in {self.table.place(row)}, {reason}"
            )

    def as_column(
        self, kind: ColumnKind | None, fitted: Sequence[Any] | None
    ) -> tuple[Column, NDArray[np.float64]]:
        """Return the column, without its range, and its numbers.

        Args:
            kind: The kind that the user gave it, if any.
            fitted: The categories that the model was fitted on, or else those of the column's type.
        """
        are_words = self.are_words or (kind == "category" and self._are_formatted())
        if (are_words and fitted is None) or (fitted and not are_numbers(fitted)):
            if kind not in (None, "category"):
                raise InputError(f"The column {self.name!r} holds words, so it cannot be {kind!r}.")
            return self._as_words(fitted)
        numbers = self.numbers()
        filled = numbers[~self.is_empty]
        is_whole = filled == filled.round()
        is_category = fitted is not None or self.are_flags or bool(self.declared)
        if kind is None:
            quantity: ColumnKind = "whole" if self.are_integers else "number"
            kind = "category" if is_category else quantity
        elif kind == "whole":
            self.refuse(numbers != numbers.round(), "which is not whole. Give it the type number.")
        elif kind == "number" and fitted is not None:
            raise InputError(f"The model takes {self.name!r} as categories, so it is no number.")
        column = self._column(kind, self.is_empty)
        if kind != "category":
            return column, numbers
        own_type = bool if self.are_flags else int if is_whole.all() else float
        own_type = float if "float" in column.dtype.lower() else own_type
        seen = {number: own_type(number) for number in np.unique(filled).tolist()}
        if fitted is None:
            flags = {0.0: False, 1.0: True}
            known_values = flags if self.are_flags else seen
            return replace(column, categories=known_values, is_guessed=not self.are_flags), numbers
        known = (float(value) for value in fitted if value == value)  # not NaN
        categories = {n: own_type(n) if own_type(n) == n else n for n in known}
        unknown = {number: value for number, value in seen.items() if number not in categories}
        return replace(column, categories=categories, unknown=unknown), numbers

    def _as_words(self, fitted: Sequence[Any] | None) -> tuple[Column, NDArray[np.float64]]:
        import pandas as pd

        names = self.values.astype(object).map(as_name)
        known = list(fitted) if fitted else sorted(self.filled.unique(), key=str)
        codes = codes_of(known) if fitted else map(float, range(len(known)))
        categories = {c: value for c, value in zip(codes, known, strict=True) if not pd.isna(value)}
        by_name = {as_name(value): code for code, value in categories.items()}
        is_known = names.isin(list(by_name)).to_numpy()
        is_empty = self.is_empty & ~(is_known & bool(self.table.delimiter))  # "None" may be a word
        others = self.values[~is_known & ~is_empty].unique()
        unknown = {float(code): value for code, value in enumerate(others, len(known))}
        by_name |= {as_name(value): code for code, value in unknown.items()}
        # Spacing is all that tells some categories apart, so an exact match comes first.
        exact = self.values.astype(object).map({value: c for c, value in categories.items()})
        numbers = exact.astype(float).fillna(names.map(by_name).astype(float))
        column = replace(self._column("category", is_empty), categories=categories, unknown=unknown)
        column = replace(column, is_guessed=not fitted)
        return column, np.where(is_empty, EMPTY, numbers.to_numpy())

    def _are_formatted(self) -> bool:
        return bool(self.filled.astype(str).str.strip().str.contains(NUMBER_FORMATTING).any())

    def _column(self, kind: ColumnKind, is_empty: NDArray[np.bool_]) -> Column:
        """Return the column with all that it takes to give its cells back in their own type."""
        return Column(
            self.name,
            kind,
            self._dtype(),
            has_empty=bool(is_empty.any()),
            empty_is_none=any(cell is None for cell in self.values[is_empty][:1]),
            declared=self.declared,
            is_ordered=bool(getattr(self.values.dtype, "ordered", False)),
        )

    def _dtype(self) -> str:
        """Return the column's pandas type, or for a text file the type that pandas would read."""
        if self.table.delimiter is None:
            return str(self.values.dtype)
        if self.are_words:
            return "str"
        if self.are_flags:
            return "bool"
        return "int64" if self.values.str.fullmatch(r"[-+]?\d+").all() else "float64"

    def one_hot_names(self) -> list[str]:
        """Return the names that ``pandas.get_dummies`` gives this column's one-hot columns."""
        return [f"{self.name}_{as_name(value)}" for value in sorted(self.filled.unique(), key=str)]

    def as_one_hot(self, names: Sequence[str]) -> list[tuple[Column, NDArray[np.float64]]]:
        """Return the one-hot columns ``names``, which are like those of ``one_hot_names``.

        One category may have no column, as ``drop_first`` leaves it.

        Raises:
            InputError: If more than one has none, or all have.
        """
        own = (f"{self.name}_{as_name(value)}" for value in self.values.tolist())
        keys = np.array([name_key(name) for name in own])
        is_hot = np.stack([keys == name_key(name) for name in names])
        is_left = ~is_hot.any(0) & ~self.is_empty
        if is_left.all() or len(set(keys[is_left])) > 1:
            self.refuse(
                is_left,
                f"for which the model has no column among {listing(names)}. Mend the rows, "
                "or add the model's own columns to the table.",
            )
        column = Column(
            "",
            "category",
            "bool",
            categories={0.0: False, 1.0: True},
            group=self.name,
            # Beside a dropped category, the model takes an empty cell for that category.
            has_empty=bool(self.is_empty.any() and not is_left.any()),
            declared=tuple(map(as_name, self.values[is_left][:1])),
        )
        return [
            (replace(column, name=name), row.astype(np.float64))
            for name, row in zip(names, is_hot, strict=True)
        ]


def _has_decimal_commas(table: Table, names: list[str]) -> bool:
    """Return whether commas are decimal. One number that has only one reading decides for all."""
    cells = table.cells[names].stack()
    is_open = cells.str.fullmatch(GROUPED)
    has_comma = cells.str.fullmatch(DECIMAL_COMMA)
    has_point = cells.str.fullmatch(DECIMAL_POINT)
    if (has_comma & ~is_open).any():
        doubtful = cells[has_point]
    elif has_comma.any() or table.delimiter != ";" or (has_point & ~is_open).any():
        doubtful = cells[has_comma]
    else:  # semicolons are the custom where points group thousands
        doubtful = cells[has_point]
    if len(doubtful):
        line, column = doubtful.index[0]
        raise InputError(
            f"{doubtful.iloc[0]!r}, in line {line} and column {column!r} of {table.where}, may "
            "have a decimal mark or a thousands separator. Save the table with commas between the "
            "cells, and with numbers like 1234.5."
        )
    return bool(has_comma.any())
