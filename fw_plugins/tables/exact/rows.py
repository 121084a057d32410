"""The inputs that a threat allows around one sample, as an integer program.

A column enters it as a choice among intervals, as a move of any length, or as both. The budget, the
categories and the rules are rows over those variables. The program may allow a hair too much, but
never too little, so its infeasibility is a proof. What it yields is checked against the real set.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from fw_plugins.core.regions import NORM_TOLERANCE
from fw_plugins.core.rows import select
from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.tables.exact.programs import SLACK, Array, IntegerProgram, Term, UndecidedError
from fw_plugins.tables.space import TableBatch, TableSpace

# The most times that one program is solved and then refined.
MOST_SOLUTIONS = 30
# A move's square begins as the maximum of this many of its tangents.
TANGENTS = 9
# A whole number that may move farther is relaxed to any number, and rounded afterwards. Otherwise
# one step of it would weigh less than the solver's tolerance.
MOST_WHOLE_STEPS = 10_000
# Where the budget has room, an example goes this share of its move beyond its thresholds, so that
# it is still one after it has been rounded or written as text.
OVERSHOOT = 1e-4


def is_expressible(feasible: FeasibleBatch) -> bool:
    """Return whether a region is a box, or has a budget that is a sum over the columns."""
    if feasible.region.power == 0:  # in an image, it counts pixels with all their channels
        return len(feasible.space.shape) == 1
    return feasible.region.is_box or feasible.region.power in (1, 2)


class AllowedRows:
    """The feasible set of one sample, as arrays with an entry for each column.

    Attributes:
        origin: The clean sample, as the model sees it.
        floor: Each column's lowest value.
        ceiling: Its highest.
        holds_integers: Whether it holds a quantity in whole numbers.
        is_category: Whether it holds a category's code, or belongs to a one-hot group.
        is_in_rule: Whether a rule names it, or another column of its group.
        limits: The table's constraints, or None.
        power: The budget is a limit on the sum of ``move ** power``. None for a box.
    """

    def __init__(self, feasible: FeasibleBatch) -> None:
        self.feasible, space = feasible, feasible.space
        origin = feasible.inputs(torch.zeros_like(feasible.clean)).flatten(1).to(feasible.clean)
        self.origin, self.floor, self.ceiling = (
            as_array(part[0]) for part in (origin, feasible.floor, feasible.ceiling)
        )
        self.limits = space.limits if isinstance(space, TableSpace) else None
        nowhere = np.zeros(len(self.origin), bool)
        self.holds_integers = nowhere if self.limits is None else self.limits.holds_integers
        self.is_category = nowhere if self.limits is None else self.limits.is_category
        self.is_in_rule = as_array(space.is_in_rule) if isinstance(space, TableSpace) else nowhere
        self.power = feasible.region.power
        radius = float(feasible.region.radius)
        # On a grid, a whole number of steps is within eps, whatever floats make of it.
        if space.slack:
            radius += space.slack + radius * NORM_TOLERANCE / 2
        elif self.holds_integers.any():
            radius *= 1 + 8 * torch.finfo(feasible.clean.dtype).eps
        self._budget = Fraction(radius) ** max(self.power or 1, 1)

    @property
    def movable(self) -> Array:
        """The columns that can change."""
        return np.flatnonzero(self.floor < self.ceiling)

    def categories(self, column: int) -> Array:
        """Return the values that a column of categories may take, in rising order."""
        assert isinstance(self.feasible.space, TableSpace)
        codes = np.union1d(as_array(self.feasible.space.codes[column]), self.origin[column])
        return np.asarray(codes[(codes >= self.floor[column]) & (codes <= self.ceiling[column])])

    def tensor(self, rows: Array) -> Tensor:
        """Return one row or several as inputs."""
        return torch.from_numpy(np.atleast_2d(rows)).to(self.feasible.clean)

    def changed(self, row: Array, column: int, value: float) -> Array:
        """Return a row with one value changed. A one-hot group's 1 moves along."""
        row = row.copy()
        for group in () if self.limits is None else self.limits.groups:
            if column in group:
                row[group] = np.minimum(row[group], 0)  # which keeps an empty cell
        row[column] = value
        return row

    def moves(self, rows: Array) -> Array:
        """Return how far each value of some rows lies from the sample's, in the units of eps."""
        moves = as_array(self.feasible.point(self.tensor(rows)).abs())
        is_free = self.is_category & (self.power != 0)
        return np.where(is_free | (np.atleast_2d(rows) == self.origin), 0, moves)

    def moves_in(self, column: int, values: Array) -> Array:
        """Return the ``moves`` to some values of one column."""
        rows = np.tile(self.origin, (len(values), 1))
        rows[:, column] = values
        return self.moves(rows)[:, column]

    def shares(self, moves: Array) -> Array:
        """Return the share of the budget that each move takes, up to rounding."""
        if self.power is None:
            return np.zeros(moves.shape)
        costs = np.where(moves > 0, moves.astype(float) ** self.power, 0)
        return np.asarray(costs / max(float(self._budget), np.finfo(np.float32).tiny)).clip(max=2)

    def is_within_budget(self, row: Array) -> bool:
        """Return whether a row is within the budget, in exact arithmetic.

        At a round radius an example often costs exactly the budget, and a near miss one bit more.
        """
        moves = self.moves(row)[0]
        moves = moves[moves > 0]
        if self.power is None or (len(moves) < 2 and self.power):  # the column's bounds see to it
            return True
        return sum(Fraction(move) ** self.power for move in moves.tolist()) <= self._budget

    def allows(self, row: Array) -> bool:
        """Return whether a row is in the set."""
        return bool(self.feasible.admits(self.tensor(row))) and self.is_within_budget(row)

    def spread_out(self, count: int, seed: int) -> Array:
        """Return allowed rows from all over the set, on which to test a reading of the model.

        They are about ``count`` each of corners, random points, single moves to a bound, and
        changes of category. A single move or a category is left out only if there are more.
        """
        feasible, random = self.feasible, np.random.default_rng(seed)
        many = select(feasible, torch.zeros(count, dtype=torch.long, device="cpu"))
        noise = self.tensor(random.normal(size=(count, len(self.origin))))
        corners = many.region.farthest(noise)
        shares = self.tensor(random.random(noise.shape))
        rows = [
            as_array(many.inputs(p, exact=True).flatten(1)) for p in (corners, corners * shares)
        ]
        changes = [
            (column, value)
            for column in self.movable.tolist()
            for value in (
                self.categories(column)
                if self.is_category[column]
                else (self.floor[column], self.ceiling[column])
            )
        ]
        moved = np.where(self.is_category, self.origin, rows[1])
        for base, number in zip(moved, random.permutation(len(changes)), strict=False):
            rows.append(
                np.array([self.changed(one, *changes[number]) for one in (self.origin, base)])
            )
        found = np.unique(
            np.concatenate([self.origin[None], *rows]).astype(self.origin.dtype), axis=0
        )
        return np.asarray(found[as_array(feasible.admits(self.tensor(found)))])

    def rules(self) -> Iterator[tuple[Array, float, float]]:
        """Yield the coefficients of each rule that applies, and the range of their sum's change."""
        if self.limits is None or not isinstance(self.feasible.space, TableSpace):
            return
        excesses = as_array(self.feasible.space.excess(self.feasible.clean)[0][0])
        rules = zip(self.limits.rules, self.limits.coefficients, excesses, strict=True)
        for rule, coefficients, excess in rules:
            if excess > -np.inf and coefficients[self.movable].any():
                room = rule.limit - float(coefficients @ self.origin.astype(float))
                broken_by = max(float(excess), 0.0)
                least = room - broken_by if rule.is_equality else -np.inf
                yield coefficients, least, room + broken_by


@dataclass(frozen=True)
class IntervalVariables:
    """A variable for each of a column's intervals, of which one is 1.

    Attributes:
        variables: The variables.
        low: Each interval's first value.
        high: Its last.
        nearest: Its value that is nearest to the sample's.
        moves: How far that is, in the units of eps.
    """

    variables: Array
    low: Array
    high: Array
    nearest: Array
    moves: Array


@dataclass(frozen=True)
class Candidate:
    """An allowed row that a program has led to.

    Attributes:
        row: The row.
        values: The variables' values, if the row is a solution. None if it is only near one.
    """

    row: Array
    values: Array | None


class RowProgram(IntegerProgram):
    """The program of one sample. A model adds its columns and its rows, and then calls ``close``.

    Attributes:
        allowed: The sample's feasible set.
        choices: The columns that are a choice among intervals.
    """

    def __init__(self, allowed: AllowedRows) -> None:
        super().__init__()
        self.allowed = allowed
        self.choices: dict[int, IntervalVariables] = {}
        # A column's value is the sample's, plus its move's variable times a unit.
        self._moves: dict[int, tuple[Array, float]] = {}
        # For a move under a budget: the variable of its share, and the move that takes all of it.
        self._costs: dict[int, tuple[Array, float]] = {}
        # The columns that move only because a rule may need them to.
        self._incidental: list[int] = []

    def add_choice(self, column: int, low: Array, high: Array) -> IntervalVariables:
        """Let a column lie in one of some intervals."""
        variables = self.add_variables(len(low))
        self.add_row((variables, 1), least=1, most=1)
        nearest = self.allowed.origin[column].clip(low, high)
        moves = self.allowed.moves_in(column, nearest)
        self.choices[column] = IntervalVariables(variables, low, high, nearest, moves)
        return self.choices[column]

    def add_move(self, column: int) -> Term:
        """Let a quantity take any of its values, and return the term that is its change."""
        allowed = self.allowed
        ends = np.array([allowed.floor[column], allowed.ceiling[column]])
        changes = ends.astype(float) - float(allowed.origin[column])
        longest = float(np.abs(changes).max())
        is_whole = bool(allowed.holds_integers[column]) and longest <= MOST_WHOLE_STEPS
        unit = 1.0 if is_whole else longest
        low, high = changes / unit
        move = self.add_variables(1, low, high, whole=is_whole)
        self._moves[column] = move, unit
        if allowed.power == 0:
            is_changed = self.add_variables(1)
            self.add_row((move, 1), (is_changed, -high), most=0)
            self.add_row((move, 1), (is_changed, -low), least=0)
            self._costs[column] = is_changed, float(allowed.shares(np.ones(1))[0])
        elif allowed.power is not None:
            share = float(allowed.shares(allowed.moves_in(column, ends)).max())
            self._costs[column] = self.add_variables(1, whole=False), share
            for point in np.linspace(low, high, TANGENTS if allowed.power == 2 else 2):
                self._add_tangent(column, point)
        return move, unit

    def _add_tangent(self, column: int, point: float) -> None:
        """Keep a move's cost, which is 1 at its longest, above the tangent at ``point``."""
        move, power = self._moves[column][0], self.allowed.power or 1
        low, high, _ = self._variables[move[0]]
        longest = max(-low, high)
        size = abs(point) / longest
        slope = np.sign(point) * power * size ** (power - 1) / longest
        self.add_row((move, slope), (self._costs[column][0], -1), most=(power - 1) * size**power)

    def close(self) -> None:
        """Add the rows of the threat, and the variables that only they need."""
        allowed = self.allowed
        rules = list(allowed.rules())
        for column in allowed.movable.tolist():
            if any(coefficients[column] for coefficients, *_ in rules):
                self._require_value(column)
        if isinstance(allowed.feasible, TableBatch):
            self._add_categories(allowed.feasible)
        for coefficients, least, most in rules:
            columns = [column for column in allowed.movable if coefficients[column]]
            terms = [self._change(column, coefficients[column]) for column in columns]
            size = max(float(np.abs(factors).max()) for _, factors in terms)
            self.add_row(
                *((variables, factors / size) for variables, factors in terms),
                least=least / size,
                most=most / size,
                tightening=SLACK if least == -np.inf else 0.0,
            )
        if allowed.power is not None:
            chosen = (own for column, own in self.choices.items() if column not in self._costs)
            terms = [(own.variables, allowed.shares(own.moves)) for own in chosen]
            if terms := [*terms, *self._costs.values()]:
                self.add_row(*terms, most=1 + SLACK, tightening=2 * SLACK * bool(allowed.power))

    def _require_value(self, column: int) -> None:
        """Make sure that the column's very value is in the program, and not just its interval."""
        choice = self.choices.get(column)
        if self.allowed.is_category[column] and choice is None:
            self.add_choice(column, *[self.allowed.categories(column)] * 2)
        if self.allowed.is_category[column] or column in self._moves:
            return
        if choice is not None and (choice.low == choice.high).all():
            return
        move, unit = self.add_move(column)
        self._incidental.append(column)
        if choice is not None:
            origin = float(self.allowed.origin[column])
            self.add_row((move, 1), (choice.variables, (origin - choice.low) / unit), least=0)
            self.add_row((move, 1), (choice.variables, (origin - choice.high) / unit), most=0)
            if self.allowed.power == 0:  # however near the next interval is, it is a change
                is_away = choice.nearest != self.allowed.origin[column]
                self.add_row((choice.variables[is_away], 1), (self._costs[column][0], -1), most=0)

    def _change(self, column: int, factor: float = 1.0) -> Term:
        """Return the term that is a column's change, times a factor."""
        if column in self._moves:
            return self._moves[column][0], factor * self._moves[column][1]
        choice = self.choices[column]
        return choice.variables, factor * (choice.nearest - float(self.allowed.origin[column]))

    def _add_categories(self, feasible: TableBatch) -> None:
        limits, origin = feasible.space.limits, self.allowed.origin
        for group, can_be_zero in zip(limits.groups, limits.can_be_zero, strict=True):
            if any(column in self.choices for column in group):
                for column in group:
                    self._require_value(column)
                ones = int((origin[group] == 1).sum())
                least, most = (-ones, 1 - ones) if can_be_zero else (0, 0)
                self.add_row(*map(self._change, group), least=least, most=most)
        marks = as_array(feasible.marks_a_change[0])
        changes = [
            (choice.variables[choice.nearest != origin[column]], 1)
            for column, choice in self.choices.items()
            if marks[column]
        ]
        if changes:
            self.add_row(*changes, most=limits.category_changes)

    def candidates(self, objective: Term, *, best: bool = True) -> Iterator[Candidate]:
        """Yield allowed rows. They run out only if the program provably has no solution.

        After a solution, add a row that excludes it before asking for more.

        Args:
            objective: What to maximise.
            best: Begin with the best solution, and not with the first that turns up.

        Raises:
            UndecidedError: A limit was met.
        """
        for _ in range(MOST_SOLUTIONS):
            if (values := self.solve(objective, best=best)) is None:
                return
            row = self._row(values)
            if self.allowed.allows(row):
                yield Candidate(self._polished(row, values), values)
                best = True
            elif not self._moves and not self.allowed.is_within_budget(row):
                self._exclude_moves(self.allowed.moves(row)[0])
            elif self.allowed.power == 2 and self._refine_squares(values):
                yield from self._shortened(row)
            else:  # on the edge of a rule or of the budget, and rounded to the wrong side
                if (values := self.solve(objective, tight=True)) is not None:
                    yield from self._shortened(self._row(values))
                break
        raise UndecidedError

    def _row(self, values: Array) -> Array:
        allowed, row = self.allowed, self.allowed.origin.copy()
        low, high = self._intervals(values)
        for column, (move, unit) in self._moves.items():
            steps = float(values[move[0]])
            is_changed = allowed.power != 0 or values[self._costs[column][0][0]] > 0.5
            change = round(steps * unit) if allowed.holds_integers[column] else steps * unit
            row[column] = float(row[column]) + change * is_changed
        return np.asarray(
            as_array(allowed.feasible.space.grid.nearest(allowed.tensor(row)))[0].clip(low, high)
        )

    def _intervals(self, values: Array) -> tuple[Array, Array]:
        """Return the range of values that a solution leaves to each column."""
        low, high = self.allowed.floor.copy(), self.allowed.ceiling.copy()
        for column, choice in self.choices.items():
            chosen = values[choice.variables].argmax()
            low[column], high[column] = choice.low[chosen], choice.high[chosen]
        return low, high

    def _polished(self, row: Array, values: Array) -> Array:
        """Undo the moves that nothing needs, and go a little beyond the thresholds."""
        allowed, (low, high) = self.allowed, self._intervals(values)
        for column in self._incidental:
            shorter = row.copy()
            shorter[column] = allowed.origin[column].clip(low[column], high[column])
            row = shorter if allowed.allows(shorter) else row
        farther = allowed.tensor(row + OVERSHOOT * (row - allowed.origin))
        beyond = as_array(allowed.feasible.space.grid.nearest(farther))[0].clip(low, high)
        beyond = np.where(np.isin(np.arange(len(row)), list(self.choices)), beyond, row)
        return beyond if allowed.allows(beyond) else row

    def _shortened(self, row: Array) -> Iterator[Candidate]:
        """Yield the row, with its quantities' moves shortened until it is within the budget."""
        allowed = self.allowed
        if allowed.power and not allowed.is_within_budget(row):
            share = (allowed.shares(allowed.moves(row)).sum() + SLACK) ** (-1 / allowed.power)
            changes = share * (row - allowed.origin)
            changes = np.where(allowed.holds_integers, np.trunc(changes), changes)
            row = np.where(allowed.is_category, row, allowed.origin + changes).astype(row.dtype)
        if allowed.allows(row):
            yield Candidate(row, None)

    def _refine_squares(self, values: Array) -> bool:
        """Add a tangent wherever a solution has underpaid a move, and return whether it had."""
        is_refined = False
        for column, (move, _) in self._moves.items():
            low, high, _ = self._variables[move[0]]
            point = float(values[move[0]])
            if (point / max(-low, high)) ** 2 > values[self._costs[column][0][0]] + SLACK / 5:
                self._add_tangent(column, point)
                is_refined = True
        return is_refined

    def _exclude_moves(self, moves: Array) -> None:
        """Exclude moves that are a hair beyond the budget, and all as long in any other columns.

        For some length among them, a solution must have fewer moves that are at least that long.
        """
        variables = np.concatenate([choice.variables for choice in self.choices.values()])
        lengths = np.concatenate([choice.moves for choice in self.choices.values()])
        levels, columns = np.unique(moves[moves > 0]), len(self.choices)
        has_fewer = self.add_variables(len(levels))
        self.add_row((has_fewer, 1), least=1)
        for level, flag in zip(levels, has_fewer, strict=True):
            terms = (variables[lengths >= level], 1), ([flag], columns)
            self.add_row(*terms, most=int((moves >= level).sum()) - 1 + columns)
