"""Readers for values as people write them, such as 0.5, 1e-3, 8/255 and 40%."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import field, fields
from os import PathLike
from typing import Any, Literal, TypeVar

from fw_plugins.errors import InputError

T = TypeVar("T")

OnChange = Literal["refuse", "search again", "ignore"]
"""A folder refuses the run, or keeps its examples and searches the rest again, or goes on."""

# Beyond these a count is a slip, which would fill the memory or never end.
MOST = {"size": 4096, "workers": 256, "levels": 2**24, "seed": 2**63 - 1}
MOST |= dict.fromkeys(("n", "validation"), 10**12)
MOST_OF_ANY = 10**6
SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def setting(
    default: T,
    meaning: str,
    read: Callable[[Any], Any] | None = None,
    *,
    on_change: OnChange = "refuse",
    **tags: object,
) -> T:
    """Declare a setting, which gives it a flag, a key in a config, and a place in a run's identity.

    Args:
        default: Its value where none is given.
        meaning: Its help text.
        read: Turns what was written into its value, where the field's type is not enough.
        on_change: What a run folder does if the setting has changed since its last start.
        **tags: Further facts by which ``settings_of`` finds it.
    """
    return field(
        default=default, metadata={"help": meaning, "read": read, "on_change": on_change, **tags}
    )


def settings_of(kind: Any, **facts: object) -> list[str]:
    """Return the names of the settings of a dataclass that were declared with these facts."""
    return [
        one.name
        for one in fields(kind)
        if all(one.metadata.get(name) == value for name, value in facts.items())
    ]


def arguments_of(scope: Mapping[str, Any], *left_out: str) -> dict[str, Any]:
    """Return a function's arguments by name, given its ``locals()`` before it has set any.

    So a long signature, which users read, is the only place that lists them.
    """
    return {k: value for k, value in scope.items() if k not in ("self", "__class__", *left_out)}


def number(value: object) -> float:
    """Read a finite number, a fraction or a percentage."""
    written = str(value).strip()
    above, is_fraction, below = re.sub("%$", "/100", written).partition("/")
    try:
        result = float(above) / (float(below) if is_fraction else 1)
    except (ValueError, ZeroDivisionError):
        result = math.nan
    if not math.isfinite(result):
        raise InputError(f"{value!r} is not a number. Write it like 0.5, 1e-3 or 8/255.")
    return result


def numbers(value: object, read: Callable[[object], float] = number) -> tuple[float, ...]:
    """Read a list of numbers, or numbers with commas between them."""
    parts = value if isinstance(value, list | tuple) else str(value).strip("[]").split(",")
    return tuple(map(read, parts))


def names(value: object) -> tuple[str, ...]:
    """Read a list of names, or names with commas between them."""
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(text(part).strip() for part in parts)


class Typed(float):
    """A number that prints as it was typed."""

    text: str

    def __new__(cls, value: object) -> "Typed":
        self = super().__new__(cls, number(value))
        self.text = str(value).strip()
        return self

    def __str__(self) -> str:
        return self.text


def radii(value: object) -> tuple[float, ...]:
    """Read one or more radii, which remember how they were typed."""
    if re.fullmatch(r"0,\d+", written := str(value)):
        raise InputError(
            f"{written} may be one number or two. Write 0.{written[2:]}, or [0, {written[2:]}]."
        )
    return numbers(value, Typed)


def any_eps(value: object) -> tuple[float, ...] | dict[str, float] | str:
    """Read radii, auto, or a union such as Linf=8/255,L2=0.5."""
    if not (isinstance(value, dict) or "=" in str(value)):
        return "auto" if value == "auto" else radii(value)
    parts = [part.partition("=")[::2] for part in str(value).split(",")]
    pairs = list(value.items()) if isinstance(value, dict) else parts
    union: dict[str, float] = {str(norm).strip(): Typed(eps) for norm, eps in pairs}
    if len(union) < len(pairs):
        raise InputError(f"{value} names a norm twice. Give each one radius.")
    return union


def whole(value: object) -> int:
    """Read a whole number. It is always decimal, so 010 is ten."""
    with suppress(ValueError):
        return int(str(value))
    with suppress(ValueError):
        if (result := float(str(value))).is_integer() and not re.search(r"\.\d{3}$", str(value)):
            return int(result)
    raise InputError(f"{value!r} is not a whole number. Write it like 1000 or 1e3.")


def wholes(value: object) -> tuple[int, ...]:
    """Read a list of whole numbers, or such numbers with commas between them."""
    return tuple(map(int, numbers(value, whole)))


def switch(value: object) -> bool:
    """Read true or false, also as yes, no, on or off."""
    if str(value).lower() not in SWITCHES:
        raise InputError(f"{value!r} is neither true nor false.")
    return SWITCHES[str(value).lower()]


def text(value: object) -> str:
    """Read a text or a path."""
    if not isinstance(value, str | PathLike):
        raise InputError(f"{value!r} is not text. Put it in quotes.")
    return str(value)


def norm_name(value: object) -> str:
    """Read the name of a norm, in any letter case and also as ART writes it: inf, 2 or 1."""
    written = str(value).strip().lower()
    match = re.fullmatch(r"l?(inf|\d)", written)
    return f"L{match[1]}" if match else written


def text_or_mapping(value: object) -> str | dict[str, Any]:
    """Read a value that its command parses, once it knows the data: a text, list or mapping."""
    if isinstance(value, dict):
        return value
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def require_plausible(name: str, count: int) -> None:
    """Raise an ``InputError`` if a count is too large to have been meant."""
    if count > (most := MOST.get(name, MOST_OF_ANY)):
        raise InputError(f"{name} is {count:,}, which is too large. Give at most {most:,}.")


def share(value: object) -> float:
    """Read a share from 0 to 1, or a percentage."""
    if not 0 <= (result := number(value)) <= 1:
        raise InputError(f"{value} is not a share from 0 to 1. For a percentage, write {value}%.")
    return result
