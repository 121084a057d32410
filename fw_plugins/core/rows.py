"""Row operations on records: dataclasses, also nested, whose tensors have one row per problem."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record")


def tensors(record: Any) -> Iterator[Tensor]:
    if isinstance(record, Tensor):
        yield record
    elif is_dataclass(record):
        for value in vars(record).values():
            yield from tensors(value)


def mapped(function: Callable[..., Tensor], record: Record, *others: Record) -> Record:
    """A copy of ``record``, with ``function`` applied to each tensor and its counterparts."""
    if isinstance(record, Tensor):
        return function(record, *others)  # type: ignore[return-value]
    if not is_dataclass(record):
        return record
    changed = copy.copy(record)
    for name, value in vars(record).items():
        vars(changed)[name] = mapped(function, value, *(getattr(other, name) for other in others))
    return changed


def select(record: Record, rows: Tensor) -> Record:
    return mapped(lambda tensor: tensor.index_select(0, rows.to(tensor.device)), record)


def concatenate(records: Sequence[Record]) -> Record:
    return mapped(lambda *parts: torch.cat(parts), *records)


def overwrite(record: Record, rows: Tensor, source: Record) -> None:
    for tensor, values in zip(tensors(record), tensors(source), strict=True):
        tensor.index_copy_(0, rows, values)


def copy_where(chosen: Tensor, source: Tensor, into: Tensor) -> None:
    """Exact for finite values, faster than where(), and unlike a mask index it reads nothing."""
    into.lerp_(source, chosen[:, None].to(into.dtype))


def indices(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]


def pad(rows: Tensor, count: int) -> Tensor:
    """Repeat the first row until there are ``count``."""
    if len(rows) >= count:
        return rows
    return torch.cat([rows, rows[:1].detach().expand(count - len(rows), *rows.shape[1:])])
