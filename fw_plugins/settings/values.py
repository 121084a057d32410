"""Numbers as people write them: 0.5, 1e-3, 8/255, 40%."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any, TypeVar

from fw_plugins.errors import InputError

T = TypeVar("T")


def setting(default: T, meaning: str, read: Callable[[Any], Any] | None = None) -> T:
    """A dataclass field with its help text, and a reader where its type alone is not enough."""
    return field(default=default, metadata={"help": meaning, "read": read})


def number(value: object) -> float:
    text = str(value).strip()
    above, is_fraction, below = (text[:-1] + "/100" if text[-1:] == "%" else text).partition("/")
    try:
        result = float(above) / (float(below) if is_fraction else 1)
    except (ValueError, ZeroDivisionError):
        result = math.nan
    if not math.isfinite(result):
        raise InputError(f"{value!r} is not a number. Write it like 0.5, 1e-3 or 8/255.")
    return result


def numbers(value: object) -> tuple[float, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    return tuple(map(number, parts))


def share(value: object) -> float:
    if not 0 <= (result := number(value)) <= 1:
        raise InputError(f"{value} is not a share from 0 to 1. For a percentage, write {value}%.")
    return result
