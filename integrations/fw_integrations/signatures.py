"""What the constructors in both hosts share."""

from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from numbers import Integral
from typing import Any, ParamSpec

from fw_plugins.core.checks import require_flag
from fw_plugins.errors import InputTypeError
from fw_plugins.models.isolation import new_seed

P = ParamSpec("P")


def chosen_seed(seed: int | None) -> int:
    """Return the seed, or for None a new one from torch's global generator."""
    return new_seed() if seed is None else seed


def mistakable(
    name: str, other: str, where: Callable[[Mapping[str, Any]], bool]
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Refuse a whole number in the position of ``name``, where it could be meant as ``other``."""

    def decorate(constructor: Callable[P, None]) -> Callable[P, None]:
        @wraps(constructor)
        def checked(*positional: P.args, **named: P.kwargs) -> None:
            given = signature(constructor).bind(*positional, **named).arguments
            is_bare = name not in named and isinstance(given.get(name), Integral)
            if is_bare and other not in given and where(given):
                raise InputTypeError(
                    f"{given[name]} stands in the position of {name}, but could be meant as "
                    f"{other}. Pass it by its name."
                )
            constructor(*positional, **named)

        return checked

    return decorate


def verbosity(verbose: Any) -> bool:
    """Return the setting ``verbose`` as a flag. The hosts' own attacks take 0 and 1 for it too."""
    if not isinstance(verbose, Integral):
        require_flag("verbose", verbose)
    return bool(verbose)
