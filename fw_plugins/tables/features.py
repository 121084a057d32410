"""A table's features as numbers in a model's order, and settings that have a value per column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import as_tensor, require_choice, require_number
from fw_plugins.data.dataset import Scale, is_by_name
from fw_plugins.errors import InputError, listing, suggestion
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.wrapping import as_module, estimator_of
from fw_plugins.problem.threat import Numbers
from fw_plugins.tables.cells import Cells
from fw_plugins.tables.columns import EMPTY, Column, ColumnKind, to_frame
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tables.fitted import feature_names, fitted_categories, hidden_categories
from fw_plugins.tables.pipelines import are_numbers
from fw_plugins.tables.table import Table, find_column, name_key, read_table

Encoded = tuple[Column, NDArray[np.float64]]

KIND_WORDS = {"number": "any numbers", "whole": "whole numbers", "category": "categories"}
# A column of words with more categories than this is taken for ids, and is not made one-hot.
MOST_ONE_HOT = 100
# So many rows are run through a pipeline, to see which columns reach its encoders.
TRACED_ROWS = 8


class PerColumn(tuple[float, ...]):
    """A number for each column, in the model's order.

    Attributes:
        by_name: The same numbers by their columns' names.
        unmeasured: For ranges, the columns whose 0 says only that the evaluated rows are alike.
    """

    by_name: dict[str, float]
    unmeasured: tuple[str, ...] = ()

    @classmethod
    def of(cls, by_name: Mapping[str, float]) -> "PerColumn":
        """Return the values of ``by_name``, in its order."""
        values = cls(map(float, by_name.values()))
        values.by_name = dict(zip(by_name, values, strict=True))
        return values


@dataclass(frozen=True)
class ModelColumns:
    """What a model says of the columns that it takes.

    Attributes:
        names: Their names in its order. None if it takes them by position.
        categories: By position, the values that it knows for each column of categories.
        trained_on: The columns of its training data, if those are known.
        takes_cells: Whether it gets a table in the user's own types, as an estimator does. Any
            other model gets numbers, and no empty cell.
        is_new: Whether it is yet to be trained, so that words can be made one-hot for it.
        estimator: The fitted estimator, if it is one.
    """

    names: tuple[str, ...] | None = None
    categories: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    trained_on: tuple[Column, ...] = ()
    takes_cells: bool = False
    is_new: bool = False
    estimator: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, model: object) -> "ModelColumns":
        """Return what a fitted estimator or a ``LoadedModel`` says. Other models say nothing."""
        if (estimator := estimator_of(model)) is not None:
            names = tuple(feature_names(estimator) or ()) or None
            return cls(names, fitted_categories(estimator), takes_cells=True, estimator=estimator)
        if not isinstance(model, LoadedModel) or not model.columns:
            return cls()
        return cls(
            tuple(c.name if isinstance(c, Column) else str(c) for c in model.columns),
            trained_on=tuple(column for column in model.columns if isinstance(column, Column)),
        )

    @property
    def dtype(self) -> type:
        """The type of the inputs."""
        return np.float64 if self.takes_cells else np.float32


@dataclass(frozen=True, eq=False)
class Features:
    """The features of a table, as the inputs of one model.

    Attributes:
        x: The inputs, with a row for each of the table's.
        columns: The columns of ``x``.
        table: The table without its labels, in the user's own order and types.
        made_for: What the model said of its columns.
        kinds: The kinds that the user gave some of the columns.
    """

    x: Tensor
    columns: tuple[Column, ...]
    table: Table
    made_for: ModelColumns
    kinds: Mapping[str, ColumnKind]

    @classmethod
    def of(
        cls, table: Table, model: ModelColumns, kinds: Mapping[str, ColumnKind] | None = None
    ) -> "Features":
        """Take the model's columns from ``table`` by name, or all of them if it has no names.

        Args:
            table: The table without its labels.
            model: What the model says of its columns.
            kinds: How to take some of the columns, by name. The others go by their types.

        Raises:
            InputError: If a column is missing, or has a cell that the model cannot take.
        """
        kinds = {_known(table, "column_types", name): k for name, k in (kinds or {}).items()}
        for name, kind in kinds.items():
            require_choice(f"The type of {name!r}", kind, KIND_WORDS)
        encoded = _encode(table, model, kinds)
        if not encoded:
            raise InputError(f"{table.where} has no column beside the labels. Add the features.")
        if model.estimator is not None:
            encoded = _with_hidden_categories(table, model, kinds, encoded)
        trained_on = {name_key(column.name): column for column in model.trained_on}
        if not trained_on and table.training is not None:
            names = tuple(column.name for column, _ in encoded)
            rows = replace(table, cells=table.training, training=None)
            lenient = replace(model, names=names, takes_cells=True, estimator=None)
            trained_on = {name_key(c.name): c for c in cls.of(rows, lenient, kinds).columns}
        columns = tuple(
            _with_range(column, numbers, trained_on.get(name_key(column.name)), kinds)
            for column, numbers in encoded
        )
        values: NDArray[Any] = np.stack([numbers for _, numbers in encoded], 1).astype(model.dtype)
        return cls(torch.from_numpy(values), columns, table, model, kinds)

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
        return [column.name for column in self.columns if column.kind == "category"]

    @property
    def about(self) -> dict[str, str]:
        """What a report should say of the columns: which ones were taken as what."""
        groups = {
            f"columns of {words}": [_source(c) for c in self.columns if c.kind == kind]
            for kind, words in KIND_WORDS.items()
        }
        groups["columns with empty cells"] = [_source(c) for c in self.columns if c.has_empty]
        return {key: ", ".join(dict.fromkeys(names)) for key, names in groups.items() if names}

    def as_model_columns(self) -> ModelColumns:
        """Return what a model that is trained on these features would say of its columns."""
        return replace(
            self.made_for, names=tuple(self.names), trained_on=self.columns, is_new=False
        )

    def for_model(self, model: object) -> "Features":
        """Return the features for another model. One without names takes the present columns."""
        own, said = self.made_for, ModelColumns.of(model)
        if said.names is None:
            said = replace(said, names=own.names, trained_on=own.trained_on, is_new=own.is_new)
        return self if said == own else Features.of(self.table, said, self.kinds)

    def require_accepted_by(self, model: Any) -> None:
        """Try each column's first empty or unknown cell on ``model``, before any long work.

        Raises:
            InputError: If the model fails on such a row.
        """
        values = self.x.numpy()
        is_odd = np.stack(
            [np.isin(x, [EMPTY, *c.unknown]) for c, x in zip(self.columns, values.T, strict=True)],
            1,
        )
        for row in sorted({int(flags.argmax()) for flags in is_odd.T if flags.any()}):
            try:
                as_module(model, self.columns)(self.x[row : row + 1])
            except InputError:
                raise
            except (ValueError, TypeError, KeyError) as error:
                names = [name for name, flag in zip(self.names, is_odd[row], strict=True) if flag]
                reason = str(error).strip().partition("\n")[0]
                raise InputError(
                    f"The model fails on {self.table.place(row)}, which has an empty cell or an "
                    f"unknown category in {' and '.join(map(repr, names))} ({reason:.120}). "
                    "Mend or remove such rows, or give the pipeline a step that handles them."
                ) from None

    def bounds(self, bounds: Any) -> Any:
        """Return a pair of bounds with a value for each column, in the model's order."""
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            return bounds  # which the threat checks
        low, high = bounds
        return self.per_column("bounds", low, -np.inf), self.per_column("bounds", high, np.inf)

    def constraints(self, given: Constraints | Mapping[str, Any] | None) -> Constraints | None:
        """Return the user's constraints with what the columns imply, or None if nothing limits."""
        constraints = Constraints.of(given)
        is_plain = all(column.kind == "number" and not column.has_empty for column in self.columns)
        if constraints is None and is_plain:
            return None
        return (constraints or Constraints()).for_table(self.columns, self.x.numpy())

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
        values = PerColumn.of({n: 0.0 if n in frozen else widths[n] for n in self.names})
        is_trained = self.made_for.trained_on or self.table.training is not None
        if isinstance(scale, str) and scale == "range" and not is_trained:
            values.unmeasured = tuple(n for n in self.names if n not in frozen and not widths[n])
        return values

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
            given = {
                name if name in self.names else _known(self.table, setting, name): value
                for name, value in values.items()
            }
            for name, value in given.items():
                require_number(f"The {setting} of {name!r}", value)
            return PerColumn.of(
                {c.name: given.get(c.name, given.get(_source(c), default)) for c in self.columns}
            )
        array = as_tensor(setting, values)
        if array.ndim == 0 or array.shape[-1] == 1:
            return values  # type: ignore[no-any-return]
        sources = list(map(_source, self.columns))
        used = [name for name in self.table.cells if name in sources]
        order = used if array.shape[-1] == len(used) else self.table.names
        if array.shape[-1] != len(order) or not set(used) <= set(order):
            raise InputError(
                f"{setting} has {array.shape[-1]} values, but the model takes {len(used)} columns: "
                f"{listing(used)}. Give one for each, in this order or by name."
            )
        array = array[..., [order.index(name) for name in sources]]
        if array.ndim > 1:
            return array
        return PerColumn.of(dict(zip(self.names, array.tolist(), strict=True)))

    def _require_frozen(self, scale: Numbers) -> None:
        values = as_tensor("scale", scale).cpu()
        moves = values.reshape(-1, values.shape[-1]).any(0).expand(len(self.columns))
        for column, is_moved in zip(self.columns, moves.tolist(), strict=True):
            if is_moved and column.kind == "category":
                raise InputError(
                    f"The column {_source(column)!r} holds categories, with nothing between "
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
        table = read_table(Path(file), self.names).of_split("train")
        frozen = self.category_names
        names = {
            name: _known(table, "The model", name) for name in self.names if name not in frozen
        }
        cells = Cells.of(table, list(names.values()))
        ranges = {name: _range(cells[own].numbers()) for name, own in names.items()}
        return {name: high - low for name, (low, high) in ranges.items()}


def features_of(frame: Any, model: object) -> Features:
    """Return the features of a pandas table, as the inputs of ``model``."""
    return Features.of(Table.of(frame, "the table"), ModelColumns.of(model))


def _source(column: Column) -> str:
    """Return the name of the user's column that ``column`` is, or was made from."""
    return column.group or column.name


def _known(table: Table, setting: str, name: object) -> str:
    """Return the table's own name for a column that the user named in ``setting``."""
    names = list(table.cells)
    if (found := find_column(name, names)) is None:
        raise InputError(
            f"{setting} names the column {name!r}, which is no feature of {table.where}."
            f"{suggestion(str(name), names)} The features are {listing(table.names)}."
        )
    return found


def _encode(table: Table, model: ModelColumns, kinds: Mapping[str, ColumnKind]) -> list[Encoded]:
    """Return each of the model's columns with its numbers, in the model's order."""
    if model.names is not None:
        sources = _sources(table, model.names)
    else:
        sources = {name: name for name in table.names}
    cells = Cells.of(table, list(dict.fromkeys(sources.values())))
    if model.names is None and model.is_new and not model.takes_cells:
        sources = _with_one_hot(cells)
    encoded = {}
    for position, (name, source) in enumerate(sources.items()):
        if name == source:
            kind, known = kinds.get(name), model.categories.get(position)
            declared = cells[name].declared if kind in (None, "category") else ()
            if known is None and declared and (model.takes_cells or are_numbers(declared)):
                known = declared
            column, numbers = cells[name].as_column(kind, known)
            _require_taken(cells[name], column, numbers, model)
            encoded[name] = column, numbers
        elif name not in encoded:
            group = [other for other in sources if sources[other] == source]
            encoded |= dict(zip(group, cells[source].as_one_hot(group), strict=True))
    return [encoded[name] for name in sources]


def _with_hidden_categories(
    table: Table, model: ModelColumns, kinds: Mapping[str, ColumnKind], encoded: list[Encoded]
) -> list[Encoded]:
    """Encode the table again, with the categories that only a run of the estimator shows."""
    columns = [replace(column, group=None) for column, _ in encoded]
    rows = to_frame(columns, np.stack([numbers[:TRACED_ROWS] for _, numbers in encoded], 1))
    hidden = hidden_categories(model.estimator, rows.set_axis(model.names or rows.columns, axis=1))
    if found := {position: values for position, values in hidden.items() if values}:
        encoded = _encode(table, replace(model, categories={**found, **model.categories}), kinds)
    for position, (column, numbers) in enumerate(encoded):
        if hidden.get(position) == () and column.kind == "whole" and column.name not in kinds:
            encoded[position] = replace(column, is_guessed=True), numbers
    return encoded


def _sources(table: Table, wanted: Sequence[str]) -> dict[str, str]:
    """Return for each of the model's columns the table's column that it is, or is made from.

    A column such as job_A171 that the table lacks is a one-hot column of its column job.
    """
    names = list(table.cells)
    found = {name: find_column(name, names) for name in wanted}
    unused = [name for name in names if name not in found.values()]
    sources = {}
    for name, own in found.items():
        groups = [group for group in unused if name_key(name).startswith(f"{name_key(group)}_")]
        if own is None and not groups:
            raise InputError(
                f"The model was fitted on the column {name!r}, which {table.where} lacks."
                f"{suggestion(name, unused)} Add it to the table."
            )
        sources[own or name] = own or max(groups, key=len)
    return sources


def _with_one_hot(cells: Mapping[str, Cells]) -> dict[str, str]:
    """Return sources as ``pandas.get_dummies`` orders them: numbers first, then one-hot words."""
    sources = {name: name for name, column in cells.items() if not column.are_words}
    for name, column in cells.items():
        if name not in sources:
            one_hot = column.one_hot_names()
            if len(one_hot) > MOST_ONE_HOT:
                raise InputError(
                    f"The column {name!r} has {len(one_hot):,} different words, like ids. If it is "
                    f"no feature, add --ignore {name!r}, and otherwise encode it as numbers."
                )
            sources |= dict.fromkeys(one_hot, name)
    return sources


def _require_taken(
    cells: Cells, column: Column, numbers: NDArray[np.float64], model: ModelColumns
) -> None:
    """Refuse words and empty cells for a model that takes only numbers."""
    if model.takes_cells:
        return
    if cells.are_words:
        cells.refuse(
            ~cells.is_empty,
            "but the model takes only numbers. If the column is no feature, drop it or add "
            f"--ignore {column.name!r}. If the model takes it one-hot, name the model's columns as "
            "pandas.get_dummies does, in LoadedModel(network, columns=[...]).",
        )
    cells.refuse(numbers == EMPTY, "but the model takes no empty cell. Fill it or remove the row.")


def _range(numbers: NDArray[np.float64]) -> tuple[float, float]:
    filled = numbers[numbers != EMPTY]
    return (float(filled.min()), float(filled.max())) if len(filled) else (0.0, 0.0)


def _with_range(
    column: Column,
    numbers: NDArray[np.float64],
    trained: Column | None,
    kinds: Mapping[str, ColumnKind],
) -> Column:
    """Give ``column`` its range. What the training data showed counts before a few test rows."""
    if trained is None:
        low, high = _range(numbers)
        return replace(column, low=low, high=high)
    column = replace(column, low=trained.low, high=trained.high)
    if column.is_guessed and trained.categories and are_numbers([*trained.categories.values()]):
        categories = {**trained.categories, **(column.categories or {})}
        return replace(column, categories=categories, is_guessed=False)
    is_fractional = trained.kind == "whole" and (numbers != numbers.round()).any()
    if column.name in kinds or column.kind == "category" or is_fractional:
        return column
    return replace(column, kind=trained.kind, categories=trained.categories)
