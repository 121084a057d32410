"""Buffers: a record's rows at fixed addresses, which a few large operations fill and read."""

import copy
from collections.abc import Hashable
from typing import Generic

import torch
from torch import Tensor

from fw_plugins.core.rows import Record, mapped, tensors
from fw_plugins.core.transfers import HOST, as_bytes, upload

# Every type's values can be read at a multiple of this many bytes.
ALIGNMENT = 8


class Buffers(Generic[Record]):
    """Room on a device for ``capacity`` rows of a record.

    The record's tensors lie in a few blocks, each of shape ``[fields, capacity, ...]``. The fields
    that arrive on the device share a block if they have one shape and type. Those that arrive on
    the host are all packed into one block of bytes, which takes one copy each way.

    Args:
        first: A record of the right form. Its first row fills all rows, so that none is invalid.
        capacity: The number of rows.
        device: Where they lie.
    """

    def __init__(self, first: Record, capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        fields = list(tensors(first))
        self._form = mapped(lambda field: field.new_empty(0, *field.shape[1:]), first)
        groups: dict[Hashable, list[int]] = {}
        for number, field in enumerate(fields):
            if field.device.type == device.type:
                groups.setdefault((field.shape[1:], field.dtype), []).append(number)
        self._stacked = list(groups.values())
        packed = [n for n, field in enumerate(fields) if field.device.type != device.type]
        # The widest types come first, which keeps each field aligned.
        self._packed = sorted(packed, key=lambda n: -fields[n].element_size())
        self.blocks = [
            block.expand(-1, capacity, *block.shape[2:]).clone(
                memory_format=torch.contiguous_format
            )
            for block in self._blocks_of(mapped(lambda field: field[:1], first))
        ]
        self._views: dict[int, Record] = {}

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

    def write(self, rows: list[int], record: Record) -> None:
        """Copy a record into the given rows."""
        self._overwrite(rows, self._blocks_of(record))

    def move_rows(self, sources: list[int], targets: list[int]) -> None:
        """Copy some rows over others."""
        index = self._index(sources)
        self._overwrite(targets, [block.index_select(1, index) for block in self.blocks])

    def enlarged(self, capacity: int) -> "Buffers[Record]":
        """Return new buffers that begin with these rows."""
        larger, added = copy.copy(self), capacity - self.capacity
        larger.capacity, larger._views = capacity, {}
        larger.blocks = [
            torch.cat([block, block[:, :1].expand(-1, added, *block.shape[2:])], 1)
            for block in self.blocks
        ]
        return larger

    def _overwrite(self, rows: list[int], blocks: list[Tensor]) -> None:
        first, count = rows[0], len(rows)
        is_range = rows == list(range(first, first + count))
        index = None if is_range else self._index(rows)
        for own, new in zip(self.blocks, blocks, strict=True):
            if index is None:
                own[:, first : first + count].copy_(new)
            else:
                own.index_copy_(1, index, new)

    def _index(self, rows: list[int]) -> Tensor:
        return upload(torch.tensor(rows, dtype=torch.long, device=HOST), self.device)

    def _blocks_of(self, record: Record) -> list[Tensor]:
        fields = list(tensors(record))
        blocks = [
            torch.stack([fields[n] for n in group]) if len(group) > 1 else fields[group[0]][None]
            for group in self._stacked
        ]
        if self._packed:
            packed = torch.cat([as_bytes(fields[n]) for n in self._packed], 1)
            packed = torch.nn.functional.pad(packed, (0, -packed.shape[1] % ALIGNMENT))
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
