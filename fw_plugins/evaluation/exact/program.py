"""The integer program for one sample of a tree ensemble (Kantchelian, Tygar and Joseph, 2016).

It chooses a cell for each column and a leaf for each tree. Its rows say that each leaf agrees with
the cells, that the cells are within the budget, and that the leaves add up to a wrong prediction.
A further rule of the threat is a further row over the cells' variables.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_matrix

from fw_plugins.evaluation.exact.cells import Array, Cells
from fw_plugins.models.pipelines import Preprocessing
from fw_plugins.models.trees import Forest

# No limit is a time, so that a run repeats. A sample beyond one is left to the searches.
MOST_LEAVES = 6000
MOST_BRANCHES = 500
MOST_SOLUTIONS = 30
# Each inequality is relaxed by this share, ten times the solver's tolerance, so that its rounding
# can admit a false example, which is then excluded, but never lose a true one.
SLACK = 1e-5
# Floats add multiples of this number without any error.
QUANTUM = 2.0**-10
MILP_INFEASIBLE = 2


class UndecidedError(Exception):
    """The program has met one of its limits."""


class IntegerProgram:
    """Linear rows over variables that lie between 0 and 1."""

    def __init__(self) -> None:
        self.is_whole: list[bool] = []
        self.rows: list[tuple[Array, Array, float, float]] = []

    def copy(self) -> "IntegerProgram":
        """Return a program to which rows can be added without changing this one."""
        twin = IntegerProgram()
        twin.is_whole, twin.rows = self.is_whole.copy(), self.rows.copy()
        return twin

    def add_variables(self, count: int, *, whole: bool = True) -> Array:
        """Add variables, and return their numbers."""
        self.is_whole += [whole] * count
        return np.arange(len(self.is_whole) - count, len(self.is_whole))

    def add_row(
        self, *terms: tuple[Any, Any], least: float = -np.inf, most: float = np.inf
    ) -> None:
        """Bound a sum. Each term is some variables, with a coefficient for all or for each."""
        variables = np.concatenate([own for own, _ in terms]).astype(int)
        factors = np.concatenate([np.full(len(own), factor, float) for own, factor in terms])
        self.rows.append((variables, factors, least, most))

    def solve(self, gains: Array, *, best: bool) -> Array | None:
        """Return which variables are 1 in a solution, or None if there is provably none.

        Args:
            gains: The objective to maximise, over the first variables.
            best: Go on to the best solution, instead of stopping at the first.

        Raises:
            UndecidedError: The solver has neither a solution nor a proof.
        """
        variables, factors, least, most = zip(*self.rows, strict=True)
        starts = np.cumsum([0, *map(len, variables)])
        shape = len(self.rows), len(self.is_whole)
        matrix = csr_matrix((np.concatenate(factors), np.concatenate(variables), starts), shape)
        result = milp(
            -np.pad(gains, (0, shape[1] - len(gains))),
            integrality=self.is_whole,
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(matrix, least, most),
            options={"node_limit": MOST_BRANCHES, "mip_rel_gap": 0.0 if best else np.inf},
        )
        if result.x is not None:
            return np.asarray(result.x > 0.5)
        if result.status == MILP_INFEASIBLE:
            return None
        raise UndecidedError


class Splits(dict[tuple[int, int], tuple[int, int]]):
    """Maps a tree's number and a node to a column, and to the set of its cells that go left.

    A set of cells is an integer with a bit for each.
    """

    def __init__(
        self, forest: Forest, preprocessing: Preprocessing, cells: dict[int, Cells]
    ) -> None:
        self.forest, self.preprocessing, self.cells = forest, preprocessing, cells

    def __missing__(self, key: tuple[int, int]) -> tuple[int, int]:
        tree, node = self.forest.trees[key[0]], key[1]
        feature = tree.feature[node]
        column = self.preprocessing.features[feature].column
        left = tree.goes_left(node, self.cells[column].features[feature])
        self[key] = column, int.from_bytes(np.packbits(left, bitorder="little").tobytes(), "little")
        return self[key]


@dataclass(frozen=True)
class Choices:
    """The consecutive cells that one sample can reach in one column.

    Attributes:
        first: The number of the first cell.
        home: The position among them of the clean value's cell.
        values: In each cell, the value that is nearest to the clean one.
        moves: How far each of those values is from it, in eps's units.
    """

    first: int
    home: int
    values: Array
    moves: Array


@dataclass(frozen=True)
class Budget:
    """A limit on the sum of ``move ** power`` over the columns that change."""

    power: int
    total: Fraction

    def shares(self, moves: Array) -> Array:
        """Return the share of the budget that each move takes, up to rounding."""
        costs = np.where(moves > 0, moves.astype(float) ** self.power, 0)
        return np.minimum(costs / float(self.total or 1), 1)

    def allows(self, moves: Iterable[float]) -> bool:
        """Return whether the moves are within the budget, in exact arithmetic.

        At a round radius an example often costs exactly the budget, and a near miss one bit more.
        """
        costs = [Fraction(float(move)) ** self.power for move in moves if move > 0]
        return len(costs) < 2 or sum(costs) <= self.total  # one move is within its column's bounds


@dataclass(frozen=True)
class Solution:
    """A point within the budget at which the prediction is wrong, or too close to call.

    Attributes:
        choices: For each column that changes, the position among its ``Choices``.
        is_clear: The wrong class leads by more than any rounding.
    """

    choices: dict[int, int]
    is_clear: bool


class TreeProgram:
    """The leaves that one sample can reach, and the program that chooses among them.

    Args:
        splits: The trees' tests, as sets of cells.
        choices: The reachable cells of each tested column.
        budget: The limit that the columns share, or None if each may move on its own.

    Raises:
        UndecidedError: Too many leaves are within reach.
    """

    def __init__(self, splits: Splits, choices: dict[int, Choices], budget: Budget | None) -> None:
        self.splits, self.choices, self.budget = splits, choices, budget
        self.forest = splits.forest
        self._shares = {c: budget.shares(own.moves) for c, own in choices.items() if budget}
        self._leaves: list[Array] = []
        # Each split with both sides in reach: its column, its cells on the left, and the leaves.
        self._forks: list[tuple[int, int, range, range]] = []
        self.trees = [self._walk(number, 0, {}, 0.0) for number in range(len(self.forest.trees))]
        self.scores = np.array(self._leaves)
        self._starts = [leaves.start for leaves in self.trees]

    @property
    def best_scores(self) -> Array:
        """For each class, the sum of each tree's best leaf within reach."""
        return np.asarray(np.maximum.reduceat(self.scores, self._starts).sum(0))

    def solutions(self, weights: Array, start: Array) -> Iterator[Solution]:
        """Yield points at which each row of ``weights @ (start + leaves)`` may be positive.

        Ask for a further one only if the model has refuted the last. When they run out, no such
        point exists.

        Raises:
            UndecidedError: A limit was met before that was shown.
        """
        gains = weights @ self.scores.T
        scale = np.abs(gains).max() or 1.0
        error = self.forest.score_error + SLACK * scale
        least = -(weights @ start) - error
        if not self.forest.is_boosted and not (self.scores % QUANTUM).any():
            # Votes tie often, and here exactly. The lower class then wins.
            least = np.where(weights.argmax(1) < weights.argmin(1), -QUANTUM, QUANTUM) / 2
        if (np.maximum.reduceat(gains, self._starts, 1).sum(1) < least).any():
            return

        program = self._program[0].copy()
        for own, bound in zip(gains, least, strict=True):
            program.add_row((range(len(own)), own / scale), least=bound / scale)
        is_close = False
        for _ in range(MOST_SOLUTIONS):
            if (chosen := program.solve(gains.sum(0) / scale, best=is_close)) is None:
                return
            picked = {
                column: int(positions[chosen[variables].argmax()])
                for column, (variables, positions) in self._program[1].items()
            }
            picked = {c: own for c, own in picked.items() if own != self.choices[c].home}
            moves = [self.choices[column].moves[own] for column, own in picked.items()]
            if self.budget is not None and not self.budget.allows(moves):
                self._exclude_moves(program, moves)
                continue
            reached = np.flatnonzero(chosen[: len(self.scores)])
            yield Solution(picked, (gains[:, reached].sum(1) + weights @ start).min() > error)
            self._exclude_scores(program, reached)
            is_close = True
        raise UndecidedError

    def _walk(self, number: int, node: int, path: dict[int, int], spent: float) -> range:
        """Collect the leaves within reach below a node, and return their numbers.

        ``path`` holds the cells to which the splits above have narrowed some columns, counted from
        the first reachable one. ``spent`` is the least share of the budget that this takes.
        """
        tree, first = self.forest.trees[number], len(self._leaves)
        while tree.left[node] >= 0:
            column, left = self.splits[number, node]
            choices = self.choices[column]
            left >>= choices.first
            cells = path.get(column) or (1 << len(choices.values)) - 1
            if not cells & ~left or not cells & left:
                node = tree.left[node] if cells & left else tree.right[node]
                continue
            others = spent - self._least_share(column, cells)
            sides = [
                (child, path | {column: part}, others + self._least_share(column, part))
                for child, part in (
                    (tree.left[node], cells & left),
                    (tree.right[node], cells & ~left),
                )
            ]
            reached = [self._walk(number, *side) for side in sides if side[2] <= 1 + SLACK]
            if len(reached) == 2:
                self._forks.append((column, left, reached[0], reached[1]))
            return range(first, len(self._leaves))
        if first >= MOST_LEAVES + number:  # each tree has one leaf that costs the program nothing
            raise UndecidedError
        self._leaves.append(tree.scores[node])
        return range(first, first + 1)

    def _least_share(self, column: int, cells: int) -> float:
        """Return the share of the budget that the cheapest of some cells takes."""
        home = self.choices[column].home
        if self.budget is None or cells >> home & 1:
            return 0.0
        above, below = cells >> home << home, cells & (1 << home) - 1
        nearest = (above & -above, below)  # the lowest bit of the one, the highest of the other
        return float(min(self._shares[column][bits.bit_length() - 1] for bits in nearest if bits))

    @cached_property
    def _program(self) -> tuple[IntegerProgram, dict[int, tuple[Array, Array]]]:
        """The rows that hold for any goal, and each column's variables with their choices."""
        program = IntegerProgram()
        program.add_variables(len(self.scores), whole=False)
        for leaves in self.trees:
            program.add_row((leaves, 1), least=1, most=1)

        tests: dict[int, dict[int, Array]] = {}
        for column, left, *_ in self._forks:
            if left not in tests.setdefault(column, {}):
                tests[column][left] = _flags(left, len(self.choices[column].values))
        columns, goes_left = {}, {}
        for column, own in tests.items():
            flags = np.array(list(own.values()))
            positions = _nearest_of_each_run(flags, self.choices[column].home)
            variables = program.add_variables(len(positions))
            program.add_row((variables, 1), least=1, most=1)
            columns[column] = variables, positions
            for left, is_left in zip(own, flags[:, positions], strict=True):
                goes_left[column, left] = test = program.add_variables(1)
                program.add_row((variables[is_left], 1), (test, -1), least=0, most=0)

        for column, left, left_leaves, right_leaves in self._forks:
            program.add_row((left_leaves, 1), (goes_left[column, left], -1), most=0)
            program.add_row((right_leaves, 1), (goes_left[column, left], 1), most=1)
        if self.budget is not None and columns:
            terms = [(own, self._shares[c][positions]) for c, (own, positions) in columns.items()]
            program.add_row(*terms, most=1 + SLACK)
        return program, columns

    def _exclude_moves(self, program: IntegerProgram, moves: Sequence[float]) -> None:
        """Exclude moves that are a hair beyond the budget, and all as long in any other columns.

        For some length among them, a solution must have fewer moves that are at least that long.
        """
        columns = self._program[1]
        variables = np.concatenate([own for own, _ in columns.values()])
        lengths = np.concatenate([self.choices[c].moves[own] for c, (_, own) in columns.items()])
        levels = sorted({move for move in moves if move > 0})
        has_fewer = program.add_variables(len(levels))
        program.add_row((has_fewer, 1), least=1)
        for level, flag in zip(levels, has_fewer, strict=True):
            count = sum(move >= level for move in moves)
            terms = (variables[lengths >= level], 1), ([flag], len(columns))
            program.add_row(*terms, most=count - 1 + len(columns))

    def _exclude_scores(self, program: IntegerProgram, reached: Array) -> None:
        """Exclude every point at which each tree gives the same scores as at these leaves."""
        own = np.repeat(self.scores[reached], [len(leaves) for leaves in self.trees], 0)
        alike = np.flatnonzero((self.scores == own).all(1))
        program.add_row((alike, 1), most=len(self.trees) - 1)


def _flags(bits: int, count: int) -> Array:
    """Return an integer's lowest bits, as an array."""
    packed = (bits & (1 << count) - 1).to_bytes(count // 8 + 1, "little")
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little") > 0


def _nearest_of_each_run(flags: Array, home: int) -> Array:
    """Of neighbouring cells that no test in ``flags`` tells apart, keep the nearest to ``home``."""
    changes = np.flatnonzero((flags[:, 1:] != flags[:, :-1]).any(0))
    return np.asarray(np.clip(home, np.r_[0, changes + 1], np.r_[changes, flags.shape[1] - 1]))
