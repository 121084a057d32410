"""Buffers: a record's rows at fixed addresses, which a few large operations fill and read."""

from collections.abc import Hashable, Sequence
from typing import Generic

import torch
from torch import Tensor
from torch.nn.functional import pad

from fw_plugins.core.rows import Record, mapped, tensors
from fw_plugins.core.transfers import HOST, as_bytes, upload

# Every type's values can be read at a multiple of this many bytes.
ALIGNMENT = 8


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
            packed = pad(torch.cat(rows), (0, -rows[0].shape[1] % ALIGNMENT))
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
