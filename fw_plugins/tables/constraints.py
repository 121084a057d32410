"""What an attacker may do to the row of a table, beyond staying within eps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fw_plugins.core.checks import require_count
from fw_plugins.data.labels import as_name
from fw_plugins.errors import InputError, InputTypeError, listing, suggestion
from fw_plugins.tables.cells import FLAGS
from fw_plugins.tables.columns import EMPTY, Column
from fw_plugins.tables.dummies import dummy_groups, has_single_one, lone_dummies, shows_one_category
from fw_plugins.tables.pipelines import are_numbers
from fw_plugins.tables.rules import LinearRule, parse_rules

Name = str | int
"""A column's name, or for inputs without names its position."""

NAME_LISTS = ("frozen", "only_rise", "only_fall", "drop_first", "whole", "names")


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """Limits that keep a changed row one that could exist.

    A table brings some along: a category does not change, a column of whole numbers stays whole,
    and an empty cell stays empty. Arrays and tensors are continuous, unless ``whole`` or
    ``one_hot`` says otherwise. Their columns are named by ``names``, or else x0, x1 and so on.

    Args:
        frozen: The columns that must not change.
        only_rise: The columns that must not fall.
        only_fall: The columns that must not rise.
        bounds: ``(low, high)`` by a column's name. Either may be None.
        category_changes: How many of a row's categories may change. That does not count towards
            eps, except in L0, where a changed category is a changed column.
        rules: Linear rules between columns, such as ``"amount <= 500 * months"``. A row that
            already breaks one is reported, and may not break it further. A rule does not apply to
            a row in which one of its cells is empty.
        one_hot: By a name for each group, the columns of which exactly one is 1. A group is one
            category. In a table, groups that are named as ``get_dummies`` names them are found.
        drop_first: The one-hot groups that lack a column for one category, which is then all 0.
            A table's are found.
        whole: Further columns that hold whole numbers.
        categories: By a column's name, all the values that it may take, which makes it a column
            of categories. Give them where neither the model nor the column's type does.
        names: The names of the columns of an array or a tensor.
        columns: What a table says of its columns. ``evaluate`` and the commands fill this in.

    Raises:
        InputError: If a setting has the wrong form, or a rule is not linear.
    """

    frozen: Sequence[Name] = ()
    only_rise: Sequence[Name] = ()
    only_fall: Sequence[Name] = ()
    bounds: Mapping[Name, tuple[float | None, float | None]] = field(default_factory=dict)
    category_changes: int = 0
    rules: Sequence[str] = ()
    one_hot: Mapping[str, Sequence[Name]] = field(default_factory=dict)
    drop_first: Sequence[str] = ()
    whole: Sequence[Name] = ()
    names: Sequence[str] = ()
    categories: Mapping[Name, Sequence[Any]] = field(default_factory=dict, repr=False)
    columns: tuple[Column, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for setting in (*NAME_LISTS, "rules"):
            object.__setattr__(self, setting, _listed(setting, getattr(self, setting)))
        require_count("category_changes", self.category_changes, 0)
        for text in self.rules:
            parse_rules(str(text))
        if not isinstance(self.bounds, Mapping):
            raise InputTypeError('The constraints\' bounds must be like {"age": (18, None)}.')
        bounds = {name: _interval(name, both) for name, both in self.bounds.items()}
        object.__setattr__(self, "bounds", bounds)
        groups: Any = self.one_hot
        if not isinstance(groups, Mapping):  # plain lists of columns
            groups = {f"group {number}": group for number, group in enumerate(groups, 1)}
        groups = {str(name): _listed("one_hot", group) for name, group in groups.items()}
        object.__setattr__(self, "one_hot", groups)
        is_listed = isinstance(self.categories, Mapping) and all(
            np.ndim(values) == 1 and len(values) for values in self.categories.values()
        )
        if not is_listed:
            raise InputTypeError('The constraints\' categories must be like {"zone": [1, 2, 3]}.')

    @classmethod
    def of(cls, given: "Constraints | Mapping[str, Any] | None") -> "Constraints | None":
        """Return constraints as they are, or made from a mapping, as a config file has them.

        Args:
            given: The constraints, their settings by name, or None.

        Returns:
            The constraints, or None.
        """
        if given is None or isinstance(given, Constraints):
            return given
        if not isinstance(given, Mapping):
            raise InputTypeError(
                f"constraints must be fw_plugins.Constraints(...), but is a {type(given).__name__}."
            )
        known = [part.name for part in fields(cls) if part.name != "columns"]
        for name in given:
            if name not in known:
                hint = suggestion(str(name), known) or f" They have {', '.join(known)}."
                raise InputError(f"The constraints have no setting {name!r}.{hint}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def for_table(self, columns: Sequence[Column], rows: NDArray[Any]) -> "Constraints":
        """Return the constraints for a table.

        Args:
            columns: The table's columns.
            rows: Its rows as numbers, in which the one-hot groups are looked for.

        Returns:
            The constraints with the columns, and with the groups that were found.
        """
        columns = [_with_categories(one, self.categories.get(one.name)) for one in columns]
        # The other settings may name groups that are still to be found.
        declared = Constraints(columns=tuple(columns), one_hot=self.one_hot).limits(len(columns))
        taken = {column for group in declared.groups for column in group}
        named_columns = {*map(str, self.whole), *map(str, self.categories)}
        free = [
            n for n, one in enumerate(columns) if n not in taken and one.name not in named_columns
        ]
        groups = {}
        for name, group in dummy_groups(columns, free, rows).items():
            is_certain = shows_one_category(rows[:, group])
            # Flags are categories either way, but numbers in a group could no longer move.
            if is_certain or all(columns[n].kind == "category" for n in group):
                groups[name] = [columns[n].name for n in group]
            for n in () if is_certain else group:
                columns[n] = replace(columns[n], is_guessed=True)
        for n in lone_dummies(columns, free, rows, groups):
            columns[n] = replace(columns[n], is_guessed=True)
        named = replace(self, columns=tuple(columns), names=(), one_hot=groups | dict(self.one_hot))
        limits = named.limits(len(columns))
        dropped = [
            limits.name_of(group[0])
            for group in limits.groups
            if (rows[:, group] == 0).all(1).any()
            and not (columns[group[0]].group and columns[group[0]].has_empty)
        ]
        return replace(named, drop_first=tuple(dict.fromkeys([*self.drop_first, *dropped])))

    def limits(self, width: int) -> "Limits":
        """Return the constraints by position, for rows of ``width`` columns.

        Args:
            width: The number of columns.

        Returns:
            The constraints as arrays.

        Raises:
            InputError: If a name is unknown, or a setting makes no sense for its column.
        """
        return Limits(self, width)

    def describe(self) -> str:
        """Return in plain words what the user has set, or nothing."""
        lists = {"frozen": "frozen", "only_rise": "may only rise", "only_fall": "may only fall"}
        words = [
            f"{', '.join(map(str, getattr(self, setting)))} {verb}"
            for setting, verb in lists.items()
            if getattr(self, setting)
        ]
        words += [f"{name} from {low:g} to {high:g}" for name, (low, high) in self.bounds.items()]
        words += [f"{name} is one of {listing(values)}" for name, values in self.categories.items()]
        if count := self.category_changes:
            words.append(f"{count} {'category' if count == 1 else 'categories'} may change")
        return "; ".join([*words, *self.rules])

    def reading(self) -> tuple[Any, ...]:
        """Return what the columns are taken to be, without what merely depends on the rows."""
        kinds = [(one.name, one.kind, one.categories, one.is_guessed) for one in self.columns]
        return kinds, self.one_hot, self.drop_first, self.whole, self.names, self.categories


class Limits:
    """``Constraints`` by position. Arrays have an entry for each column, or a row for each rule.

    Attributes:
        names: The columns' names.
        low: The lowest value that each may take.
        high: The highest.
        can_rise: Whether each may rise.
        can_fall: Whether each may fall.
        holds_integers: Whether it holds a quantity in whole numbers.
        is_category: Whether it holds a category's code, or belongs to a one-hot group.
        codes: For each column that holds a code, the codes that it may change to.
        groups: The columns of each one-hot group.
        can_be_zero: For each group, whether all 0 is one of its categories.
        category_changes: How many codes and groups may change in a row.
        rules: The rules, each with a single comparison.
        coefficients: Their weights.
        guessed: The columns whose changes of category only the evaluated rows decide.
    """

    def __init__(self, constraints: Constraints, width: int) -> None:
        columns = constraints.columns
        self.names = [column.name for column in columns] or list(map(str, constraints.names))
        self.names = self.names or [f"x{position}" for position in range(width)]
        if len(self.names) != width:
            raise InputError(
                f"The constraints name {len(self.names)} columns, but a sample has {width}."
            )
        self._groups: dict[str, list[int]] = {}
        for position, column in enumerate(columns):
            if column.group is not None:
                self._groups.setdefault(column.group, []).append(position)
        for name, group in constraints.one_hot.items():
            self._groups[name] = self._positions("one_hot", group)
        self.groups = list(self._groups.values())
        self._positions("drop_first", constraints.drop_first)
        self.can_be_zero = [name in constraints.drop_first for name in self._groups]
        grouped = [position for group in self.groups for position in group]
        if len(grouped) != len(set(grouped)):
            raise InputError("A column is in two one-hot groups. Leave it out of one.")
        self.codes = {
            position: sorted(column.categories)
            for position, column in enumerate(columns)
            if column.categories is not None and position not in grouped
        }
        for listed, values in constraints.categories.items():
            [position] = self._positions("categories", [listed])
            if not columns:  # a table's columns hold them already
                self.codes[position] = sorted(_codes(listed, values))
        self._words = {
            position
            for position in self.codes
            if columns and not are_numbers([*(columns[position].categories or {}).values()])
        }
        self.is_category = self._flags([*self.codes, *grouped])
        whole = [position for position, column in enumerate(columns) if column.kind == "whole"]
        whole += self._positions("whole", constraints.whole)
        self.holds_integers = self._flags(whole) & ~self.is_category
        self.category_changes = constraints.category_changes
        if self.category_changes and not self.is_category.any():
            raise InputError(
                "category_changes is set, but no column holds categories. Give such a column "
                "pandas' type category, or name it in column_types, in categories or in one_hot."
            )

        frozen = self._flags(self._positions("frozen", constraints.frozen))
        is_guessed = self._flags([n for n, column in enumerate(columns) if column.is_guessed])
        is_guessed &= ~frozen & ~self._flags(self._positions("whole", constraints.whole))
        guessed = np.flatnonzero(is_guessed & (self.category_changes > 0)).tolist()
        self.guessed = [self.names[position] for position in guessed]
        frozen |= self.is_category & (self.category_changes == 0)
        self.can_rise = ~frozen & ~self._flags(self._ordered("only_fall", constraints.only_fall))
        self.can_fall = ~frozen & ~self._flags(self._ordered("only_rise", constraints.only_rise))
        self.low, self.high = np.full(width, -np.inf), np.full(width, np.inf)
        for bounded, (low, high) in constraints.bounds.items():
            [position] = self._ordered("bounds", [bounded])
            self.low[position], self.high[position] = low, high

        self.rules = [rule for text in constraints.rules for rule in parse_rules(text)]
        self.coefficients = np.zeros((len(self.rules), width))
        for number, rule in enumerate(self.rules):
            positions = self._ordered(f"rule {rule.text!r}", list(rule.coefficients))
            np.add.at(self.coefficients[number], positions, list(rule.coefficients.values()))
            self.rules[number] = self._not_strict_if_whole(rule, self.coefficients[number])

    @property
    def is_free(self) -> NDArray[np.bool_]:
        """Whether each column may change at all."""
        return self.can_rise | self.can_fall

    @property
    def changes_categories(self) -> bool:
        """Whether any category is free to change."""
        return bool((self.is_category & (self.can_rise | self.can_fall)).any())

    def category_of(self, position: int) -> int:
        """Return a number that two columns share only if they belong to one category."""
        return next((group[0] for group in self.groups if position in group), position)

    def name_of(self, position: int) -> str:
        """Return a column's name, or for a one-hot column its group's."""
        named = (name for name, group in self._groups.items() if position in group)
        return next(named, self.names[position])

    def require_rows(self, rows: NDArray[Any], low: NDArray[Any], high: NDArray[Any]) -> None:
        """Refuse clean rows that are not of the kind, or within the bounds, that was declared."""
        is_given = rows != EMPTY
        faults = {
            "is no whole number": self.holds_integers & (rows != rows.round()),
            "lies outside its bounds": (rows < low) | (rows > high),
        }
        for fault, flags in faults.items():
            for row, column in np.argwhere(flags & is_given)[:1]:
                raise InputError(
                    f"Row {row} has {rows[row, column]:g} in the column {self.names[column]!r}, "
                    f"which {fault}. "
                    "Correct the bounds or the constraints, or remove the row."
                )
        for name, group in self._groups.items():
            for row in np.flatnonzero(~has_single_one(rows[:, group]))[:1]:
                raise InputError(
                    f"Row {row} has more than a single 1 in the one-hot group {name!r}. Name only "
                    "the columns that were made from one category."
                )

    def _flags(self, positions: Sequence[int]) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.names)), positions)

    def _positions(self, setting: str, names: Sequence[Name]) -> list[int]:
        """Return the columns that some names stand for. A group's name stands for all of its."""
        positions = []
        for name in names:
            if str(name) in self.names:
                positions.append(self.names.index(str(name)))
            elif name in self._groups:
                positions += self._groups[str(name)]
            elif isinstance(name, Integral) and f"x{name}" in self.names:
                positions.append(self.names.index(f"x{name}"))
            else:
                known = [*self._groups, *self.names]
                hint = suggestion(str(name), known) or f" It takes {listing(known)}."
                raise InputError(
                    f"The constraints' {setting} names {name!r}, but the model takes no such "
                    f"column.{hint}"
                )
        return positions

    def _ordered(self, setting: str, names: Sequence[Name]) -> list[int]:
        """Return the positions of columns whose values must be numbers."""
        for name in names:
            positions = self._positions(setting, [name])
            if len(positions) > 1 or positions[0] in self._words:
                raise InputError(
                    f"The constraints' {setting} names {name!r}, whose categories are no numbers "
                    "and so have no order. Freeze it, or let it count towards category_changes."
                )
        return self._positions(setting, names)

    def _not_strict_if_whole(self, rule: LinearRule, coefficients: NDArray[Any]) -> LinearRule:
        """Between whole numbers, "below 3" is "at most 2", which a solver can hold exactly."""
        is_whole = not (coefficients % 1).any() and all(
            (self.holds_integers[column] or self.is_category[column])
            and not any(code % 1 for code in self.codes.get(column, ()))
            for column in np.flatnonzero(coefficients).tolist()
        )
        if rule.is_strict and is_whole:
            return replace(rule, limit=math.ceil(rule.limit) - 1, is_strict=False)
        return rule


def _listed(setting: str, names: Any) -> tuple[Any, ...]:
    """Return a list of names or rules as a tuple. A single one may stand alone."""
    try:
        listed = (names,) if isinstance(names, str | Integral) else tuple(names)
    except TypeError:
        listed = (None,)
    if not all(isinstance(name, str | Integral) for name in listed):
        raise InputTypeError(f"The constraints' {setting} must be a list of texts: {names!r:.80}.")
    return listed


def _interval(name: Name, both: Any) -> tuple[float, float]:
    try:
        low, high = both
        low, high = (
            float(-math.inf if low is None else low),
            float(math.inf if high is None else high),
        )
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not low <= high:
        raise InputError(
            f"The bounds of {name!r} must be (low, high) with low <= high, but are {both!r:.80}. "
            "None leaves a side open."
        )
    return low, high


def _codes(name: Name, values: Sequence[Any]) -> list[float]:
    """Return the categories of a column of numbers. A config file gives them as text."""
    try:
        return [float(FLAGS.get(str(value).lower(), value)) for value in values]
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"The column {name!r} holds numbers, but its categories are {listing(values)}. "
            "List numbers."
        ) from None


def _with_categories(column: Column, values: Sequence[Any] | None) -> Column:
    """Return a table's column with the categories that the user has listed, if any."""
    if values is None:
        return column
    seen = {**(column.categories or {}), **column.unknown}
    if are_numbers([*seen.values()]):
        own_type = int if "int" in column.dtype.lower() else float
        listed = {code: seen.get(code, own_type(code)) for code in _codes(column.name, values)}
    else:  # words are numbered, and those in the rows keep their numbers
        codes = {as_name(word): code for code, word in seen.items()}
        new = itertools.count(max(seen) + 1)
        listed = {codes.get(as_name(word), next(new)): word for word in values}
        listed = {code: seen.get(code, word) for code, word in listed.items()}
    unknown = {code: value for code, value in seen.items() if code not in listed}
    return replace(column, kind="category", categories=listed, unknown=unknown, is_guessed=False)
