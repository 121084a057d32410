"""The integer program for one sample of a tree ensemble (Kantchelian, Tygar and Joseph, 2016).

Each input column is cut into cells: intervals of values that no tree tells apart. Their ends are
found by bisection, through the pipeline's own steps. So they are exact to the last bit, whatever
the steps round, and however the library compares a value with a threshold.

The program chooses a cell for each column and a leaf for each tree. Its rows say that each leaf
agrees with the cells, and that the leaves add up to a wrong prediction.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.tables.exact.programs import SLACK, Array, UndecidedError
from fw_plugins.tables.exact.rows import AllowedRows, RowProgram
from fw_plugins.tables.pipelines import PipelineSteps
from fw_plugins.tables.space import TableSpace
from fw_plugins.tables.trees import Forest

# A round of the bisection cuts each interval into this many parts.
PARTS = 8
# The rows that go through the pipeline's steps at once.
ROWS_AT_ONCE = 4096
# A sample with more leaves in reach, beyond the one of each tree, is left to the searches.
MOST_LEAVES = 6000
# Floats add multiples of this number without any error.
QUANTUM = 2.0**-10


@dataclass(frozen=True)
class Intervals:
    """The cells of one column, in rising order.

    Attributes:
        low: Each cell's first value.
        high: Each cell's last value.
        features: For each tested feature that comes from this column, its value in each cell.
    """

    low: Array
    high: Array
    features: dict[int, Array]

    def index(self, value: float) -> int:
        """Return the cell that holds a value."""
        return int(np.searchsorted(self.low, value, side="right")) - 1


def find_cells(
    forest: Forest,
    preprocessing: PipelineSteps,
    feasible: FeasibleBatch,
    features_of: Callable[[Array], Array],
) -> dict[int, Intervals]:
    """Find the cells that some sample can reach, in each column that a tree tests.

    Args:
        forest: The trees.
        preprocessing: The steps before them.
        feasible: The inputs that the attacker may choose. No step sees a value outside its bounds.
        features_of: Maps flat inputs to the values that the trees compare.
    """
    tested: dict[int, list[int]] = {}
    for feature in forest.cuts:
        tested.setdefault(preprocessing.features[feature].column, []).append(feature)
    floor, ceiling = as_array(feasible.floor), as_array(feasible.ceiling)

    def evaluate(values: Mapping[int, Array]) -> dict[int, Array]:
        """Return each column's tested features at its values, as ``[values, features]``."""
        rows = pack(values, floor[0])
        parts: dict[int, list[Array]] = {column: [] for column in values}
        for first in range(0, len(rows), ROWS_AT_ONCE):
            features = features_of(rows[first : first + ROWS_AT_ONCE])
            for column in values:
                parts[column].append(features[:, tested[column]])
        return {column: np.concatenate(parts[column])[: values[column].size] for column in values}

    def signature(column: int, values: Array, features: Array) -> Array:
        """Return whole numbers that are equal at two values only if one cell holds them both."""
        knots = np.array([*preprocessing.knots.get(column, ())])
        knots = np.union1d(knots, knots.astype(values.dtype))
        numbers = [np.searchsorted(knots, values.ravel(), side) for side in ("left", "right")]
        for feature, own in zip(tested[column], features.T, strict=True):
            numbers.append(np.where(np.isnan(own), -1, np.searchsorted(forest.cuts[feature], own)))
        return np.stack(numbers, 1).reshape(*values.shape, -1)

    intervals = {column: _union(floor[:, column], ceiling[:, column]) for column in tested}
    if isinstance(space := feasible.space, TableSpace):  # each category is a cell of its own
        for column in (column for column in tested if space.limits.is_category[column]):
            codes = np.r_[as_array(space.codes[column]), as_array(feasible.clean[:, column])]
            intervals[column] = _union(codes, codes)
    lows = {column: [both[:, 0]] for column, both in intervals.items()}
    highs = {column: [both[:, 1]] for column, both in intervals.items()}
    while intervals := {c: both[both[:, 0] < both[:, 1]] for c, both in intervals.items()}:
        intervals = {column: both for column, both in intervals.items() if len(both)}
        points = _subdivide(intervals, feasible)
        for column, features in evaluate(points).items():
            values, ends = points[column], intervals.pop(column)
            signatures = signature(column, values, features)
            parent, step = (signatures[:, 1:] != signatures[:, :-1]).any(2).nonzero()
            parts = np.stack([values[parent, step], values[parent, step + 1]], 1)
            are_neighbours = (parts == ends[parent]).all(1)
            highs[column].append(parts[are_neighbours, 0])
            lows[column].append(parts[are_neighbours, 1])
            intervals[column] = parts[~are_neighbours]

    low = {column: np.sort(np.concatenate(parts)) for column, parts in lows.items()}
    return {
        column: Intervals(
            low[column],
            np.sort(np.concatenate(highs[column])),
            dict(zip(tested[column], features.T, strict=True)),
        )
        for column, features in evaluate(low).items()
    }


def pack(values: Mapping[int, Array], filling: Array) -> Array:
    """Return rows that list each column's values from the top, and are ``filling`` elsewhere."""
    rows = np.tile(filling, (max((own.size for own in values.values()), default=0), 1))
    for column, own in values.items():
        rows[: own.size, column] = own.ravel()
    return rows


def _union(low: Array, high: Array) -> Array:
    """Merge intervals into disjoint ones, ``[intervals, 2]``."""
    order = np.argsort(low)
    low, high = low[order], np.maximum.accumulate(high[order])
    is_apart = low[1:] > high[:-1]
    return np.stack([low[np.r_[True, is_apart]], high[np.r_[is_apart, True]]], 1)


def _subdivide(intervals: Mapping[int, Array], feasible: FeasibleBatch) -> dict[int, Array]:
    """Return allowed values in each interval, in rising order and with both its ends.

    Even steps in the floats' own order end the bisection in a few rounds, also near zero. The plain
    midpoint ensures progress on a coarse grid.
    """
    inner = {}
    for column, both in intervals.items():
        first, last = _ordinals(both).T[:, :, None]
        step = np.maximum(last // PARTS - first // PARTS - 1, 1)
        ordinals = np.minimum(first + step * np.arange(1, PARTS, dtype=first.dtype), last)
        inner[column] = np.c_[_ordinals(ordinals).view(both.dtype), (both / 2).sum(1)]
    rows = torch.from_numpy(pack(inner, as_array(feasible.floor[0]))).to(feasible.floor)
    allowed = as_array(feasible.space.grid.nearest(rows))
    points = {}
    for column, both in intervals.items():
        own = allowed[: inner[column].size, column].reshape(inner[column].shape)
        points[column] = np.sort(np.c_[both, own.clip(both[:, :1], both[:, 1:])], 1)
    return points


def _ordinals(values: Array) -> Array:
    """Return whole numbers in the floats' order. Applied to those, return the floats' bits."""
    bits = values.view(f"i{values.itemsize}")
    return np.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


class Splits(dict[tuple[int, int], tuple[int, int]]):
    """Maps a tree's number and a node to a column, and to the set of its cells that go left.

    A set of cells is an integer with a bit for each.
    """

    def __init__(
        self, forest: Forest, preprocessing: PipelineSteps, cells: dict[int, Intervals]
    ) -> None:
        self.forest, self.preprocessing, self.cells = forest, preprocessing, cells

    def __missing__(self, key: tuple[int, int]) -> tuple[int, int]:
        tree, node = self.forest.trees[key[0]], key[1]
        feature = tree.feature[node]
        column = self.preprocessing.features[feature].column
        self[key] = column, _bits(tree.goes_left(node, self.cells[column].features[feature]))
        return self[key]


@dataclass(frozen=True)
class _Reach:
    """The consecutive cells of one column that lie within one sample's bounds.

    Attributes:
        first: The number of the first. All else counts from there.
        allowed: The set of those that the sample may move to.
        home: The cell of its own value.
        low: Each one's first value within the bounds.
        high: Its last.
        shares: The share of the budget that it takes to get there.
    """

    first: int
    allowed: int
    home: int
    low: Array
    high: Array
    shares: Array


class ReachableLeaves:
    """The leaves that one sample can reach, and the program that chooses among them.

    Args:
        splits: The trees' tests, as sets of cells.
        allowed: The sample's feasible set.
        start: The scores that the leaves are added to.

    Raises:
        UndecidedError: Too many leaves are within reach.
    """

    def __init__(self, splits: Splits, allowed: AllowedRows, start: Array) -> None:
        self.splits, self.allowed, self.start = splits, allowed, start
        self.forest = splits.forest
        self._reach = _reach_of(splits.cells, allowed)
        self._leaves: list[Array] = []
        # Each split with both sides in reach: its column, its cells on the left, and the leaves.
        self._forks: list[tuple[int, int, range, range]] = []
        self._trees = [self._walk(number, 0, {}, 0.0) for number in range(len(self.forest.trees))]
        self._scores = np.array(self._leaves)
        self._starts = [leaves.start for leaves in self._trees]

    @property
    def highest(self) -> Array:
        """A bound on each class's score, which lets every tree give its best leaf."""
        return np.asarray(self.start + np.maximum.reduceat(self._scores, self._starts).sum(0))

    def scores(self, rows: Array) -> tuple[Array, float]:
        """Return the scores that the cells of some rows give, and a bound on their error."""
        values = np.zeros((len(rows), len(self.splits.preprocessing.features)))
        for column, cells in self.splits.cells.items():
            places = np.searchsorted(cells.low, rows[:, column], side="right") - 1
            for feature, own in cells.features.items():
                values[:, feature] = own[places]
        return self.start + self.forest.sums(values), self.forest.score_error

    def examples(self, weights: Array) -> Iterator[tuple[Array, bool]]:
        """Yield allowed rows at which all of ``weights @ scores`` may be positive, and if clearly.

        Ask for a further one only if the model has refuted the last. When they run out, no such
        row exists.

        Raises:
            UndecidedError: A limit was met before that was shown.
        """
        gains = weights @ self._scores.T
        size = np.abs(gains).max() or 1.0
        error = self.forest.score_error + SLACK * size
        least = -(weights @ self.start) - error
        if not self.forest.is_boosted and not (self._scores % QUANTUM).any():
            # Votes tie often, and here exactly. The lower class then wins.
            least = np.where(weights.argmax(1) < weights.argmin(1), -QUANTUM, QUANTUM) / 2
        if (np.maximum.reduceat(gains, self._starts, 1).sum(1) < least).any():
            return

        program, leaves = self._program(), np.arange(len(self._scores))
        for own, bound in zip(gains, least, strict=True):
            program.add_row((leaves, own / size), least=bound / size)
        for candidate in program.candidates((leaves, gains.sum(0) / size), best=False):
            if candidate.values is None:
                yield candidate.row, False
                continue
            reached = leaves[candidate.values[leaves] > 0.5]
            yield candidate.row, (gains[:, reached].sum(1) + weights @ self.start).min() > error
            # The model would answer alike wherever each tree gives the same scores.
            same = np.repeat(self._scores[reached], list(map(len, self._trees)), 0)
            program.add_row((leaves[(self._scores == same).all(1)], 1), most=len(self._trees) - 1)

    def _walk(self, number: int, node: int, path: dict[int, int], spent: float) -> range:
        """Collect the leaves within reach below a node, and return their numbers.

        ``path`` holds the cells to which the splits above have narrowed some columns. ``spent`` is
        the least share of the budget that this takes.
        """
        tree, first = self.forest.trees[number], len(self._leaves)
        while tree.left[node] >= 0:
            column, left = self.splits[number, node]
            left >>= self._reach[column].first
            cells = path.get(column) or self._reach[column].allowed
            if not cells & ~left or not cells & left:
                node = tree.left[node] if cells & left else tree.right[node]
                continue
            others, reached = spent - self._least_share(column, cells), []
            for child, part in (tree.left[node], cells & left), (tree.right[node], cells & ~left):
                narrowed, cost = path | {column: part}, others + self._least_share(column, part)
                if cost <= 1 + SLACK and self._changes_few_categories(column, narrowed):
                    reached.append(self._walk(number, child, narrowed, cost))
            if len(reached) == 2:
                self._forks.append((column, left, reached[0], reached[1]))
            return range(first, len(self._leaves))
        if first >= MOST_LEAVES + number:
            raise UndecidedError
        self._leaves.append(tree.scores[node])
        return range(first, first + 1)

    def _least_share(self, column: int, cells: int) -> float:
        """Return the share of the budget that the cheapest of some cells takes."""
        reach = self._reach[column]
        if cells >> reach.home & 1:
            return 0.0
        above, below = cells >> reach.home << reach.home, cells & (1 << reach.home) - 1
        nearest = (above & -above, below)  # the lowest bit of the one, the highest of the other
        return float(min(reach.shares[bits.bit_length() - 1] for bits in nearest if bits))

    def _changes_few_categories(self, column: int, path: dict[int, int]) -> bool:
        """Return whether a path that has just narrowed ``column`` leaves enough of them alone."""
        limits = self.allowed.limits
        if limits is None or not limits.is_category[column]:
            return True
        changed = (own for own, cells in path.items() if not cells >> self._reach[own].home & 1)
        categories = {limits.category_of(own) for own in changed if limits.is_category[own]}
        return len(categories) <= limits.category_changes

    def _program(self) -> RowProgram:
        """Return the rows that hold for any goal. The leaves are the first variables."""
        program = RowProgram(self.allowed)
        program.add_variables(len(self._scores), whole=False)
        for leaves in self._trees:
            program.add_row((leaves, 1), least=1, most=1)

        tests: dict[int, dict[int, Array]] = {}
        for column, left, *_ in self._forks:
            if left not in tests.setdefault(column, {}):
                tests[column][left] = _flags(left, len(self._reach[column].low))
        goes_left = {}
        for column, own in tests.items():
            reach, flags = self._reach[column], np.array(list(own.values()))
            if self.allowed.is_category[column]:
                firsts = np.flatnonzero(_flags(reach.allowed, len(reach.low)))
                if not self.allowed.is_in_rule[column]:  # one stands for all that no test parts
                    unlike = np.unique(flags[:, firsts], axis=1, return_index=True)[1]
                    firsts = np.union1d(firsts[unlike], [reach.home])
                lasts = firsts
            else:  # neighbouring cells that none of these tests tells apart become one
                changes = np.flatnonzero((flags[:, 1:] != flags[:, :-1]).any(0))
                firsts, lasts = np.r_[0, changes + 1], np.r_[changes, len(reach.low) - 1]
            variables = program.add_choice(column, reach.low[firsts], reach.high[lasts]).variables
            for left, is_left in zip(own, flags[:, firsts], strict=True):
                goes_left[column, left] = test = program.add_variables(1)
                program.add_row((variables[is_left], 1), (test, -1), least=0, most=0)

        for column, left, left_leaves, right_leaves in self._forks:
            program.add_row((left_leaves, 1), (goes_left[column, left], -1), most=0)
            program.add_row((right_leaves, 1), (goes_left[column, left], 1), most=1)
        program.close()
        return program


def _reach_of(cells: dict[int, Intervals], allowed: AllowedRows) -> dict[int, _Reach]:
    spans = {
        column: slice(own.index(allowed.floor[column]), own.index(allowed.ceiling[column]) + 1)
        for column, own in cells.items()
    }
    lows = {c: np.maximum(own.low[spans[c]], allowed.floor[c]) for c, own in cells.items()}
    highs = {c: np.minimum(own.high[spans[c]], allowed.ceiling[c]) for c, own in cells.items()}
    nearest = {column: allowed.origin[column].clip(lows[column], highs[column]) for column in cells}
    shares = allowed.shares(allowed.moves(pack(nearest, allowed.origin)))
    reach = {}
    for column, low in lows.items():
        first, is_allowed = spans[column].start, np.ones(len(low), bool)
        if allowed.is_category[column]:
            is_allowed = np.isin(low, allowed.categories(column))
        home = cells[column].index(allowed.origin[column]) - first
        reach[column] = _Reach(
            first, _bits(is_allowed), home, low, highs[column], shares[:, column]
        )
    return reach


def _bits(flags: Array) -> int:
    """Return an array of flags as an integer's lowest bits."""
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _flags(bits: int, count: int) -> Array:
    """Undo ``_bits``."""
    packed = (bits & (1 << count) - 1).to_bytes(count // 8 + 1, "little")
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little") > 0
