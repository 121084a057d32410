"""Cuts each input column into cells: intervals of values that no tree tells apart.

The cells' ends are found by bisection, through the pipeline's own steps. So they are exact to the
last bit, whatever the steps round, and however the library compares a value with a threshold.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.tables.exact.programs import Array
from fw_plugins.tables.pipelines import PipelineSteps
from fw_plugins.tables.space import TableSpace
from fw_plugins.tables.trees import Forest

# A round of the bisection cuts each interval into this many parts.
PARTS = 8
# The rows that go through the pipeline's steps at once.
ROWS_AT_ONCE = 4096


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
