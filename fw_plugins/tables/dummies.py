"""Finds the one-hot groups that ``pandas.get_dummies`` has made, such as job_clerk and job_cook."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fw_plugins.tables.columns import EMPTY, FEWEST_TO_TELL_TYPES, Column

# Separate flags that are never 1 together pass for a group with a chance of e to the minus this.
LEAST_EXPECTED_OVERLAP = 3.0


def dummy_groups(
    columns: Sequence[Column], among: Sequence[int], rows: NDArray[Any]
) -> dict[str, list[int]]:
    """Return the columns that share a prefix, and of which no row has more than a single 1.

    Args:
        columns: A table's columns.
        among: The positions of those that may belong to a group.
        rows: The table's rows, as numbers.
    """
    left = [n for n in among if has_single_one(rows[:, [n]]).all()]
    names = [columns[n].name for n in left]
    prefixes = {name[:end] for name in names for end, sign in enumerate(name) if sign == "_"}
    found = {
        prefix: [n for n in left if columns[n].name.startswith(f"{prefix}_")] for prefix in prefixes
    }
    found = {
        p: own for p, own in found.items() if len(own) > 1 and has_single_one(rows[:, own]).all()
    }

    def rank(prefix: str) -> tuple[bool, int, int, str]:
        """Rank the smallest full group first, and then the largest: job_part_a is of job too."""
        is_full = bool((rows[:, found[prefix]] == 1).any(1).all())
        return not is_full, 0 if is_full else -len(found[prefix]), -len(prefix), prefix

    groups: dict[str, list[int]] = {}
    for prefix in sorted(found, key=rank):
        own = [n for n in found[prefix] if not any(n in other for other in groups.values())]
        if len(own) > 1:
            groups[prefix] = own
    return groups


def lone_dummies(
    columns: Sequence[Column],
    among: Sequence[int],
    rows: NDArray[Any],
    groups: Mapping[str, Sequence[str]],
) -> list[int]:
    """Return the columns of numbers outside the ``groups`` that may be one dummy, such as sex_m."""
    grouped = {name for names in groups.values() for name in names}
    return [
        n
        for n in among
        if columns[n].kind != "category"
        and "_" in columns[n].name
        and columns[n].name not in grouped
        if has_single_one(rows[:, [n]]).all()
    ]


def has_single_one(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """Flag the rows that hold at most one 1, and otherwise only zeros and empty cells."""
    return np.asarray(np.isin(rows, (0, 1, EMPTY)).all(1) & ((rows == 1).sum(1) <= 1))


def shows_one_category(rows: NDArray[Any]) -> bool:
    """Return whether so many rows without a second 1 can hardly be those of separate flags."""
    is_one = rows == 1
    if is_one.any(1).all():  # here the doubt is whether one more category has no column
        return len(rows) >= FEWEST_TO_TELL_TYPES
    shares = is_one.mean(0)
    overlap = len(rows) * (shares.sum() ** 2 - (shares**2).sum()) / 2
    return bool(overlap >= LEAST_EXPECTED_OVERLAP)
