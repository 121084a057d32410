"""Any source of labelled samples, as a stream of numbered chunks of equal size."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.checks import as_tensor, checked_inputs

LOADER_BATCH = 64
# Inputs up to this size, 3 x 64 x 64, are small: their chunks are larger.
SMALL_INPUT = 12_288
SMALL_CHUNK, LARGE_CHUNK = 512, 128


@dataclass(frozen=True)
class Chunk:
    number: int
    first: int
    """The position of its first sample in the data."""
    x: Tensor
    y: Tensor | None


def default_chunk_size(sample: Tensor) -> int:
    return SMALL_CHUNK if sample.numel() <= SMALL_INPUT else LARGE_CHUNK


@contextmanager
def counting_from(first: int) -> Iterator[None]:
    """An error about a chunk's samples says where the chunk begins."""
    try:
        yield
    except InputError as error:
        if first == 0:
            raise
        raise InputError(f"Counting from sample {first}: {error}") from error


def in_memory(data: Any) -> tuple[Tensor, Tensor | None] | None:
    """``data`` as tensors, if it is a pair ``(x, y)``."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return None
    if not isinstance(data[0], Tensor | np.ndarray):
        return None
    x, y = checked_inputs(data[0]), None if data[1] is None else as_tensor("y", data[1])
    if y is not None:
        y = torch.atleast_1d(y)
        if len(y) != len(x):
            raise InputError(f"There are {len(x)} inputs but {len(y)} labels. Pass one per input.")
    return x, y


def count_of(data: Any) -> int | None:
    if (pair := in_memory(data)) is not None:
        return len(pair[0])
    source = data.sampler if isinstance(data, DataLoader) else data
    return len(source) if isinstance(source, Sized) and not isinstance(data, list) else None


def chunks(
    data: Any, size: int | None, wanted: Callable[[int], bool] = lambda number: True, **loading: Any
) -> Iterator[Chunk]:
    """Chunks that are not ``wanted`` are not even read, where the source allows it."""
    if (pair := in_memory(data)) is not None:
        x, y = pair
        size = size or default_chunk_size(x[:1])
        for number, first in enumerate(range(0, len(x), size)):
            if wanted(number):
                rows = slice(first, first + size)
                yield Chunk(number, first, x[rows], None if y is None else y[rows])
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        yield from _indexed_chunks(data, size, wanted, loading)
    else:
        yield from (
            chunk for chunk in _streamed_chunks(batches_of(data), size) if wanted(chunk.number)
        )


def batches_of(data: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(data, DataLoader) and data.drop_last:
        raise InputError("The DataLoader would drop its last samples. Set drop_last=False.")
    if isinstance(data, IterableDataset):
        data = DataLoader(data, LOADER_BATCH)
    if isinstance(data, Tensor | np.ndarray | str) or not isinstance(data, Iterable):
        raise InputTypeError(
            f"The data must be a pair (x, y), a Dataset or a DataLoader, but is a "
            f"{type(data).__name__}."
        )
    return map(unpack, data)


def unpack(batch: Any) -> tuple[Tensor, Tensor]:
    pair = in_memory(batch[:2]) if isinstance(batch, tuple | list) else None
    if pair is None or pair[1] is None:
        raise InputTypeError(
            f"Each batch must begin with inputs and labels, but one is {batch!r:.60}. "
            "Have the data set return (tensor, label), or give the loader such a collate_fn."
        )
    return pair[0], pair[1]


def _indexed_chunks(
    data: Any, size: int | None, wanted: Callable[[int], bool], loading: dict[str, Any]
) -> Iterator[Chunk]:
    if len(data) == 0:
        return
    sample = unpack(next(iter(DataLoader(data))))[0]
    size = size or default_chunk_size(sample)
    loading = loading if sample.is_cpu else {}  # a GPU's tensors can be neither pinned nor forked
    firsts = [first for first in range(0, len(data), size) if wanted(first // size)]
    rows = [range(first, min(first + size, len(data))) for first in firsts]
    loader = DataLoader(data, batch_sampler=rows, **loading)  # type: ignore[arg-type]
    for first, batch in zip(firsts, loader, strict=True):
        yield Chunk(first // size, first, *unpack(batch))


def _streamed_chunks(batches: Iterator[tuple[Tensor, Tensor]], size: int | None) -> Iterator[Chunk]:
    xs: list[Tensor] = []
    ys: list[Tensor] = []
    number = 0
    for batch in chain(batches, [None]):
        if batch is not None:
            xs.append(batch[0])
            ys.append(batch[1])
            size = size or default_chunk_size(batch[0][:1])
        while size and sum(map(len, xs)) >= (1 if batch is None else size):
            x, y = torch.cat(xs), torch.cat(ys)
            yield Chunk(number, number * size, x[:size], y[:size])
            xs, ys, number = [x[size:]], [y[size:]], number + 1
