"""A command may need its data in several forms, and still reads each file only once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_read: ContextVar[dict[Hashable, Any]] = ContextVar("read")


@contextmanager
def reading_once() -> Iterator[None]:
    token = _read.set({})
    try:
        yield
    finally:
        _read.reset(token)


def once(key: Hashable, read: Callable[[], T]) -> T:
    """Inside ``reading_once``, what was read under ``key`` is kept. Leave it unchanged."""
    known: dict[Hashable, T] = _read.get({})
    if key not in known:
        known[key] = read()
    return known[key]
