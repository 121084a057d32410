"""The named columns of a table of features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Column:
    """One column of a table, which is one feature of the inputs.

    Attributes:
        name: The column's name in the user's table.
        dtype: The pandas type that it has there, such as "int64" or "category".
        low: Its smallest value in the training rows, or if those are unknown, in the table.
        high: Its largest value there.
        categories: For a column of categories, the value that each number in the inputs stands
            for. Categories that are all numbers stand for themselves, and others are counted
            from 0. None for a column of quantities.
    """

    name: str
    dtype: str
    low: float
    high: float
    categories: Mapping[float, Any] | None = None
