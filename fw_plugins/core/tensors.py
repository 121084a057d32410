"""Row operations on dataclasses whose fields are tensors with one row per problem."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")


def _tensors(record: "DataclassInstance") -> dict[str, Tensor]:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def select(record: Record, rows: Tensor) -> Record:
    """A copy that holds the rows at the given indices."""
    return replace(record, **{k: v.index_select(0, rows) for k, v in _tensors(record).items()})


def concatenate(records: Sequence[Record]) -> Record:
    names = _tensors(records[0])
    return replace(records[0], **{k: torch.cat([getattr(r, k) for r in records]) for k in names})


def batches(rows: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Split evenly, so that no batch is left with a few stragglers."""
    return rows.tensor_split(-(-len(rows) // batch_size)) if len(rows) else ()
