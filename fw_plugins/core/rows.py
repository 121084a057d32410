"""Records: dataclasses, also nested, whose tensors all have one row per sample.

The functions here select, join and change them. ``Buffers`` keeps a record's rows at fixed
addresses, which a few large operations fill and read.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, as_bytes, upload

Record = TypeVar("Record")
# Every type's values can be read at a multiple of this many bytes.
ALIGNMENT = 8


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


class Buffers(Generic[Record]):
    """The rows of a record, in fixed memory on a device.

    The record's tensors lie in a few blocks, each of shape ``[fields, rows, ...]``. The fields
    that arrive on the device share a block if they have one shape and type. Those that arrive on
    the host are all packed into one block of bytes, which takes one copy each way.

    Args:
        records: Records of one form, whose rows the buffers begin with.
        device: Where the rows lie.
    """

    def __init__(self, records: Sequence[Record], device: torch.device) -> None:
        self.device, fields = device, list(tensors(records[0]))
        self._form = mapped(lambda field: field.new_empty(0, *field.shape[1:]), records[0])
        groups: dict[Hashable, list[int]] = {}
        for number, field in enumerate(fields):
            if field.device.type == device.type:
                groups.setdefault((field.shape[1:], field.dtype), []).append(number)
        self._stacked = list(groups.values())
        packed = [n for n, field in enumerate(fields) if field.device.type != device.type]
        # The widest types come first, which keeps each field aligned.
        self._packed = sorted(packed, key=lambda n: -fields[n].element_size())
        self.blocks = self._blocks_of(records)
        self._views: dict[int, Record] = {}

    @property
    def capacity(self) -> int:
        """The number of rows."""
        return self.blocks[0].shape[1]

    def rows(self, count: int) -> Record:
        """Return the first ``count`` rows, as a record of views."""
        if count not in self._views:
            self._views[count] = self._record_of([block[:, :count] for block in self.blocks])
        return self._views[count]

    def read(self, count: int) -> Record:
        """Return those rows with the packed fields copied to the host, which takes one wait."""
        if not self._packed:
            return self.rows(count)
        *stacked, packed = (block[:, :count] for block in self.blocks)
        return self._record_of([*stacked, packed.to(HOST)])

    def select(self, rows: Tensor) -> Record:
        """Return a copy of the given rows."""
        index = upload(rows, self.device)
        return self._record_of([block.index_select(1, index) for block in self.blocks])

    def write(self, rows: list[int], records: Sequence[Record]) -> None:
        """Copy the rows of some records, one after the other, into the given rows."""
        self._overwrite(self._index(rows), self._blocks_of(records))

    def move_rows(self, sources: list[int], targets: list[int]) -> None:
        """Copy some rows over others."""
        source, target = self._index([sources, targets])
        self._overwrite(target, [block.index_select(1, source) for block in self.blocks])

    def enlarge(self, capacity: int) -> None:
        """Move to larger blocks. The first row fills the new ones, so that none is invalid."""
        added, self._views = capacity - self.capacity, {}
        self.blocks = [
            torch.cat([block, block[:, :1].expand(-1, added, *block.shape[2:])], 1)
            for block in self.blocks
        ]

    def _overwrite(self, rows: Tensor, blocks: list[Tensor]) -> None:
        for own, new in zip(self.blocks, blocks, strict=True):
            own.index_copy_(1, rows, new)

    def _index(self, rows: list[int] | list[list[int]]) -> Tensor:
        return upload(torch.tensor(rows, dtype=torch.long, device=HOST), self.device)

    def _blocks_of(self, records: Sequence[Record]) -> list[Tensor]:
        """Return new blocks that hold the records' rows, for one operation each."""
        parts = [list(tensors(record)) for record in records]
        blocks = [
            torch.cat([fields[n] for n in group for fields in parts]).unflatten(0, (len(group), -1))
            for group in self._stacked
        ]
        if self._packed:
            rows = [torch.cat([as_bytes(fields[n]) for n in self._packed], 1) for fields in parts]
            packed = torch.nn.functional.pad(torch.cat(rows), (0, -rows[0].shape[1] % ALIGNMENT))
            blocks.append(upload(packed[None], self.device))
        return blocks

    def _record_of(self, blocks: list[Tensor]) -> Record:
        fields, offset = list(tensors(self._form)), 0
        for group, block in zip(self._stacked, blocks, strict=False):
            for position, number in enumerate(group):
                fields[number] = block[position]
        for number in self._packed:
            form = fields[number]
            size = form.shape[1:].numel() * form.element_size()
            values = blocks[-1][0, :, offset : offset + size].view(form.dtype)
            fields[number], offset = values.view(len(values), *form.shape[1:]), offset + size
        remaining = iter(fields)
        return mapped(lambda _: next(remaining), self._form)
