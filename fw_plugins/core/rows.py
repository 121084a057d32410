"""Operations on records: dataclasses, also nested, whose tensors all have one row per sample."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from fw_plugins.core.transfers import upload

Record = TypeVar("Record")


@cache
def _declared_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def _field_names(record: Any) -> list[str]:
    return _declared_names(record.__class__)


def tensors(record: Any) -> Iterator[Tensor]:
    """Yield the record's tensors, in the order of its fields."""
    if isinstance(record, Tensor):
        yield record
    elif is_dataclass(record):
        for name in _field_names(record):
            yield from tensors(getattr(record, name))


def mapped(function: Callable[..., Tensor], record: Record, *others: Record) -> Record:
    """Return a copy of ``record``, with ``function`` applied to each tensor and its peers."""
    if isinstance(record, Tensor):
        return function(record, *others)  # type: ignore[return-value]
    if not is_dataclass(record):
        return record
    changed = object.__new__(type(record))  # without its checks, and without what it has cached
    for name in _field_names(record):
        values = (getattr(one, name) for one in (record, *others))
        object.__setattr__(changed, name, mapped(function, *values))
    return changed


def layout(record: Any) -> Hashable:
    """Return a key that is equal for records that differ only in their rows."""
    if isinstance(record, Tensor):
        return record.shape[1:], record.dtype
    if is_dataclass(record):
        values = (getattr(record, name) for name in _field_names(record))
        return type(record).__qualname__, *map(layout, values)
    key: Hashable = record
    return key


def select(record: Record, rows: Tensor) -> Record:
    """Return the given rows of every tensor. Each tensor stays on its device."""
    rows_on = cache(lambda device: upload(rows, device))
    return mapped(lambda tensor: tensor.index_select(0, rows_on(tensor.device)), record)


def concatenate(records: Sequence[Record]) -> Record:
    """Return one record with the rows of all. A single record is returned as it is."""
    return records[0] if len(records) == 1 else mapped(lambda *parts: torch.cat(parts), *records)


def assign(record: Record, source: Record) -> None:
    """Copy every tensor of ``source`` into its counterpart in ``record``, in place."""
    for tensor, values in zip(tensors(record), tensors(source), strict=True):
        if tensor is not values:
            tensor.copy_(values)


def copy_where(chosen: Tensor, source: Tensor, into: Tensor) -> None:
    """Copy the rows that ``chosen`` flags, in place, and without waiting for a device."""
    if into.is_cpu and into.ndim == 2:  # often few rows change, and a CPU can skip the others
        rows = indices(chosen)
        if len(rows) == len(into):
            into.copy_(source)
        elif len(rows):
            into.index_copy_(0, rows, source.index_select(0, rows))
    else:
        torch.where(chosen.view(-1, *[1] * (into.ndim - 1)), source, into, out=into)


def indices(flags: Tensor) -> Tensor:
    """Return the positions of the flags that are set."""
    return flags.nonzero()[:, 0]


def pad(rows: Tensor, count: int) -> Tensor:
    """Repeat the first row until there are ``count``."""
    if len(rows) >= count:
        return rows
    return torch.cat([rows, rows[:1].detach().expand(count - len(rows), *rows.shape[1:])])
