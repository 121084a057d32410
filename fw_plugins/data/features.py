"""A table's features as numbers in a model's order, and settings that have a value per column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import as_tensor, require_number
from fw_plugins.data.labels import as_name
from fw_plugins.data.tables import Table, find_column, read_table
from fw_plugins.errors import InputError
from fw_plugins.models.columns import feature_names, fitted_categories
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.numpy_models import estimator_of
from fw_plugins.models.pipelines import are_numbers, codes_of
from fw_plugins.problem.columns import Column
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import suggestion

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Scale = Numbers | Mapping[str, float] | str | None

# 1,234 may be a little over one, or over a thousand. So may 1.234, where commas are decimal.
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
DECIMAL_POINT = r"[-+]?\d*\.\d*(?:[eE][-+]?\d+)?"


class PerColumn(tuple[float, ...]):
    """A number for each column, in the model's order.

    Attributes:
        by_name: The same numbers by their columns' names.
    """

    by_name: dict[str, float]

    @classmethod
    def of(cls, by_name: Mapping[str, float]) -> "PerColumn":
        """Return the values of ``by_name``, in its order."""
        values = cls(map(float, by_name.values()))
        values.by_name = dict(zip(by_name, values, strict=True))
        return values


def is_by_name(values: object) -> bool:
    """Return whether ``values`` is a mapping, or a pandas series that is indexed by names."""
    is_series = hasattr(values, "iloc") and getattr(values, "ndim", None) == 1
    return isinstance(values, Mapping) or (is_series and values.index.dtype.kind not in "iu")  # type: ignore[attr-defined]


@dataclass(frozen=True)
class ModelColumns:
    """What a model says of the columns that it takes.

    Attributes:
        names: Their names in its order. None if it takes them by position.
        categories: By position, the values that it knows for each column of categories.
        ranges: By position, each column's smallest and largest value in the training data.
        dtype: The type in which it takes them.
    """

    names: tuple[str, ...] | None = None
    categories: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    ranges: tuple[tuple[float, float], ...] | None = None
    dtype: type = np.float32

    @classmethod
    def of(cls, model: object) -> "ModelColumns":
        """Return what a fitted classifier or a ``LoadedModel`` says. Other models say nothing."""
        if (estimator := estimator_of(model)) is not None:
            names = feature_names(estimator)
            categories = fitted_categories(estimator)
            return cls(tuple(names) if names else None, categories, dtype=np.float64)
        if not isinstance(model, LoadedModel) or not model.columns:
            return cls()
        ranges = tuple(model.columns.values()) if isinstance(model.columns, Mapping) else None
        return cls(tuple(model.columns), ranges=ranges)


@dataclass(frozen=True, eq=False)
class Features:
    """The features of a table, as the inputs of one model.

    Attributes:
        x: The inputs, with a row for each of the table's.
        columns: The columns of ``x``.
        table: The table without its labels, in the user's own order and types.
        made_for: What the model said of its columns.
    """

    x: Tensor
    columns: tuple[Column, ...]
    table: Table
    made_for: ModelColumns

    @classmethod
    def of(cls, table: Table, model: ModelColumns) -> "Features":
        """Take the model's columns from ``table`` by name, or all of them if it has no names.

        Raises:
            InputError: If a column is missing, or a cell is no number and no known category.
        """
        names = table.names if model.names is None else _matched(table, model.names)
        if not names:
            raise InputError(f"{table.where} has no column beside the labels. Add the features.")
        categories = {
            name: model.categories.get(position) or _own_categories(table.cells[name])
            for position, name in enumerate(names)
        }
        values = _numbers(table, categories, model.dtype)
        _require_finite(table, categories, values)
        if model.ranges is not None:
            ranges = list(model.ranges)
        elif table.training is not None:
            training = replace(table, cells=table.training)
            ranges = _ranges(_numbers(training, categories, model.dtype))
        else:
            ranges = _ranges(values)
        columns = tuple(
            Column(name, str(table.cells[name].dtype), low, high, _by_code(categories[name]))
            for name, (low, high) in zip(names, ranges, strict=True)
        )
        return cls(torch.from_numpy(values), columns, table, model)

    def row(self, index: int) -> Tensor:
        """Return the input in one row."""
        return self.x[index]

    @property
    def names(self) -> list[str]:
        """The names of the columns, in the model's order."""
        return [column.name for column in self.columns]

    @property
    def category_names(self) -> list[str]:
        """The names of the columns that hold categories."""
        return [column.name for column in self.columns if column.categories is not None]

    @property
    def about(self) -> dict[str, str]:
        """What a report should say of the columns."""
        about = {"features": ", ".join(self.names)}
        if self.category_names:
            about["categories, which stay as they are"] = ", ".join(self.category_names)
        return about

    def as_model_columns(self) -> ModelColumns:
        """Return what a model that is trained on these features would say of its columns."""
        ranges = tuple((column.low, column.high) for column in self.columns)
        return replace(self.made_for, names=tuple(self.names), ranges=ranges)

    def for_model(self, model: ModelColumns) -> "Features":
        """Return the features for another model. One without names takes the present columns."""
        if model.names is None:
            model = replace(model, names=self.made_for.names, ranges=self.made_for.ranges)
        return self if model == self.made_for else Features.of(self.table, model)

    def scale(self, scale: Scale) -> Numbers | None:
        """Return how far each column may move for a radius of 1. Categories do not move.

        Args:
            scale: One of these. None or a number, for all columns. Numbers in the order of the
                user's table. A mapping or a series by name, where other columns stay as they are.
                "range", for each column's range in the training data if that is known, and
                otherwise in this table. "range:FILE", for the ranges in that table.

        Raises:
            InputError: If the scale does not fit the columns, or would move a category.
        """
        frozen = self.category_names
        if isinstance(scale, str):
            widths = self._widths(scale)
        elif is_by_name(scale) or (scale is not None and np.ndim(scale) > 0):  # type: ignore[arg-type]
            values = self.per_column("scale", scale, 0.0)
            self._require_frozen(values)
            return values
        elif frozen:
            require_number("scale", 1.0 if scale is None else scale)
            widths = dict.fromkeys(self.names, 1.0 if scale is None else float(scale))  # type: ignore[arg-type]
        else:
            return scale  # type: ignore[return-value]
        return PerColumn.of({n: 0.0 if n in frozen else widths[n] for n in self.names})

    def per_column(self, setting: str, values: Any, default: float) -> Numbers:
        """Return the values of a setting in the model's order of the columns.

        Args:
            setting: The setting's name, for errors.
            values: A number, a mapping by name, or an array whose last axis follows the user's
                table, with or without the columns that the model does not take.
            default: The value of a column that a mapping leaves out.
        """
        if isinstance(values, PerColumn):
            values = values.by_name
        if is_by_name(values):
            given = {self._known(setting, name): value for name, value in values.items()}
            for name, value in given.items():
                require_number(f"The {setting} of {name!r}", value)
            return PerColumn.of({name: given.get(name, default) for name in self.names})
        array = as_tensor(setting, values)
        if array.ndim == 0 or array.shape[-1] == 1:
            return values  # type: ignore[no-any-return]
        used = [name for name in self.table.cells if name in self.names]
        order = used if array.shape[-1] == len(used) else self.table.names
        if array.shape[-1] != len(order) or not set(used) <= set(order):
            raise InputError(
                f"{setting} has {array.shape[-1]} values, but the model takes {len(used)} columns: "
                f"{', '.join(used):.200}. Give one for each, in this order or by name."
            )
        array = array[..., [order.index(name) for name in self.names]]
        if array.ndim > 1:
            return array
        return PerColumn.of(dict(zip(self.names, array.tolist(), strict=True)))

    def _known(self, setting: str, name: object) -> str:
        names = list(self.table.cells)
        if (found := find_column(name, names)) is None:
            raise InputError(
                f"{setting} names the column {name!r}, which is no feature of {self.table.where}."
                f"{suggestion(str(name), names)} The features are {', '.join(self.names):.200}."
            )
        return found

    def _require_frozen(self, scale: Numbers) -> None:
        values = as_tensor("scale", scale).cpu()
        moves = values.reshape(-1, values.shape[-1]).any(0).expand(len(self.columns))
        for column, is_moved in zip(self.columns, moves.tolist(), strict=True):
            if is_moved and column.categories is not None:
                raise InputError(
                    f"The column {column.name!r} holds categories, and there is nothing between "
                    "two of them. Give it the scale 0."
                )

    def _widths(self, scale: str) -> dict[str, float]:
        word, _, file = scale.partition(":")
        if word != "range":
            raise InputError(
                f'The scale is {scale!r}. Give numbers, numbers by column name, "range", or '
                '"range:FILE" for the ranges in a training table.'
            )
        if not file:
            return {column.name: column.high - column.low for column in self.columns}
        if not Path(file).exists():
            raise InputError(f"There is no table {file}. Give its path from the current folder.")
        names = [name for name in self.names if name not in self.category_names]
        table = read_table(Path(file), self.names).of_split("train")
        found = dict.fromkeys(_matched(table, names))
        values = _numbers(table, found, self.made_for.dtype)
        # A training table may have empty cells, but nothing else that is not a number.
        is_empty = (table.cells[list(found)].isna() | (table.cells[list(found)] == "")).to_numpy()
        _require_finite(table, found, np.where(is_empty & ~is_empty.all(0), 0, values))
        return {name: high - low for name, (low, high) in zip(names, _ranges(values), strict=True)}


def _matched(table: Table, wanted: Sequence[str]) -> list[str]:
    """Return the table's own name for each of the columns ``wanted``."""
    names = list(table.cells)
    found = []
    for name in wanted:
        if (column := find_column(name, names)) is None:
            raise InputError(
                f"The model was fitted on the column {name!r}, which {table.where} lacks."
                f"{suggestion(name, names)} Add it to the table."
            )
        found.append(column)
    return found


def _own_categories(cells: "Series") -> tuple[Any, ...] | None:
    """Return the values of a ``category`` column of numbers, which any model can take."""
    is_category = str(cells.dtype) == "category" and cells.cat.categories.dtype.kind in "iuf"
    return tuple(cells.cat.categories.tolist()) if is_category else None


def _by_code(categories: Sequence[Any] | None) -> dict[float, Any] | None:
    return None if categories is None else dict(zip(codes_of(categories), categories, strict=True))


Categories = Mapping[str, Sequence[Any] | None]
"""For the name of each column that is wanted, its categories, or None if it holds quantities."""


def _are_words(categories: Sequence[Any] | None) -> bool:
    return categories is not None and not are_numbers(categories)


def _numbers(table: Table, columns: Categories, dtype: type) -> NDArray[Any]:
    """Return the numbers in ``columns``, with NaN for a cell that gives none."""
    import pandas as pd

    quantities = table.cells[[name for name in columns if not _are_words(columns[name])]]
    if table.delimiter is not None and not quantities.empty:
        quantities = _with_decimal_points(quantities, table)
    values: NDArray[Any] = np.empty((len(table.cells), len(columns)), dtype)
    for position, (name, categories) in enumerate(columns.items()):
        if categories is not None and _are_words(categories):
            codes = dict(zip(map(as_name, categories), codes_of(categories), strict=True))
            numbers = table.cells[name].astype(object).map(as_name).map(codes)
        elif quantities[name].dtype.kind in "biuf":
            numbers = quantities[name]
        else:
            text = quantities[name].astype(str).str.lower().replace({"true": "1", "false": "0"})
            numbers = text.where(pd.to_numeric(text, errors="coerce").notna()).astype(float)
        with np.errstate(over="ignore"):
            values[:, position] = numbers.to_numpy(np.float64, na_value=np.nan)
    return values


def _require_finite(table: Table, columns: Categories, values: NDArray[Any]) -> None:
    for (name, categories), is_finite in zip(columns.items(), np.isfinite(values).T, strict=True):
        if is_finite.all():
            continue
        row = int(is_finite.argmin())
        cell = f"The column {name!r} has {table.cells[name].tolist()[row]!r:.40}"
        if categories is not None and _are_words(categories):
            raise InputError(
                f"{cell} in {table.place(row)}, which is none of the categories that the model was "
                f"fitted on: {', '.join(map(str, categories)):.160}. Mend or remove the row."
            )
        raise InputError(
            f"{cell} in {table.place(row)}, which is no finite number. Write it like 1234.5, "
            f"remove the row, or if the column is no feature, drop it or add --ignore {name!r}."
        )


def _ranges(values: NDArray[Any]) -> list[tuple[float, float]]:
    """Return each column's smallest and largest number, or zeros if it has none."""
    finite = (column[np.isfinite(column)] for column in values.T)
    return [(float(part.min()), float(part.max())) if len(part) else (0.0, 0.0) for part in finite]


def _with_decimal_points(text: "DataFrame", table: Table) -> "DataFrame":
    """Turn decimal commas into points. One number that has only one reading decides for all."""
    cells = text.stack()
    is_open = cells.str.fullmatch(GROUPED)
    has_comma = cells.str.fullmatch(DECIMAL_COMMA)
    has_point = cells.str.fullmatch(DECIMAL_POINT)
    if (has_comma & ~is_open).any():
        doubtful = cells[has_point]
    elif has_comma.any() or table.delimiter != ";" or (has_point & ~is_open).any():
        doubtful = cells[has_comma]
    else:  # semicolons are the custom where points group thousands
        doubtful = cells[has_point]
    for (line, column), value in doubtful.items():
        raise InputError(
            f"{value!r}, in line {line} and column {column!r} of {table.where}, may have a decimal "
            "mark or a thousands separator. Save the table with commas between the cells, and "
            "with numbers like 1234.5."
        )
    return text.apply(lambda column: column.str.replace(",", ".")) if has_comma.any() else text
