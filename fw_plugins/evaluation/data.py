"""Any source of labelled samples, as a stream of numbered chunks of equal size."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.problem.checks import as_tensor, checked_inputs
from fw_plugins.problem.isolation import new_seed, seeded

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


def require_labelled(data: Any) -> None:
    if isinstance(data, Tensor | np.ndarray):  # or the labels would be read as radii
        raise InputTypeError("The inputs and labels go together: evaluate(model, (x, y), eps).")
    if isinstance(data, tuple | list) and len(data) == 2 and data[1] is None:
        raise InputError(
            "Accuracy needs labels, but they are None. Pass the true ones, or to see how stable "
            "the model's answers are, its own predictions."
        )


def count_of(data: Any) -> int | None:
    if (pair := in_memory(data)) is not None:
        return len(pair[0])
    source = data.sampler if isinstance(data, DataLoader) else data
    return len(source) if isinstance(source, Sized) and not isinstance(data, list) else None


def sample_shape(data: Any) -> torch.Size | None:
    """The number of samples and the shape of one, if the data can be read twice."""
    source = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(source, IterableDataset) or not isinstance(source, Dataset | tuple | list):
        return None
    first = next(chunks(data, 1), None)
    return None if first is None else torch.Size([count_of(data) or 0, *first.x.shape[1:]])


def chunks(
    data: Any,
    size: int | None,
    wanted: Callable[[int], bool] = lambda number: True,
    seed: int = 0,
    **loading: Any,
) -> Iterator[Chunk]:
    """Chunks that are not ``wanted`` are not even read, where the source allows it.

    A loader may shuffle. It gets random numbers of its own, whatever is drawn between its chunks.
    """
    stream, cpu = _chunks(data, size, wanted, loading), torch.device("cpu")
    while True:
        with seeded(seed, cpu):
            chunk, seed = next(stream, None), new_seed()
        if chunk is None:
            return
        yield chunk


def _chunks(
    data: Any, size: int | None, wanted: Callable[[int], bool], loading: dict[str, Any]
) -> Iterator[Chunk]:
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
        data = DataLoader(_CopiedStream(data), LOADER_BATCH, collate_fn=_collate)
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


def _copy(sample: Any) -> Any:
    """A data set may return the same buffer for every sample."""
    return tree_map_only(np.ndarray, np.copy, tree_map_only(Tensor, torch.clone, sample))


@dataclass
class _Copied(Dataset[Any]):
    source: Any

    def __getitem__(self, index: int) -> Any:
        return _copy(self.source[index])

    def __len__(self) -> int:
        return len(self.source)


@dataclass
class _CopiedStream(IterableDataset[Any]):
    source: Any

    def __iter__(self) -> Iterator[Any]:
        return map(_copy, self.source)


def _collate(samples: list[Any]) -> Any:
    pairs = [sample for sample in samples if isinstance(sample, tuple | list)]
    require_one_shape(pair[0].shape for pair in pairs if hasattr(pair[0], "shape"))
    return default_collate(samples)


def require_one_shape(shapes: Iterable[Any]) -> None:
    if len(found := list(dict.fromkeys(map(tuple, shapes)))) > 1:
        raise InputError(
            f"The inputs vary in size, from shape {found[0]} to {found[1]}, so they fit in no "
            "batch. Resize or crop them to one size in the data set."
        )


def _indexed_chunks(
    data: Any, size: int | None, wanted: Callable[[int], bool], loading: dict[str, Any]
) -> Iterator[Chunk]:
    if len(data) == 0:
        return
    data = _Copied(data)
    sample = unpack(next(iter(DataLoader(data))))[0]
    size = size or default_chunk_size(sample)
    loading = loading if sample.is_cpu else {}  # a GPU's tensors can be neither pinned nor forked
    firsts = [first for first in range(0, len(data), size) if wanted(first // size)]
    rows = [range(first, min(first + size, len(data))) for first in firsts]
    loader = DataLoader(data, batch_sampler=rows, collate_fn=_collate, **loading)  # type: ignore[arg-type]
    for first, batch in zip(firsts, loader, strict=True):
        yield Chunk(first // size, first, *unpack(batch))


def _streamed_chunks(batches: Iterator[tuple[Tensor, Tensor]], size: int | None) -> Iterator[Chunk]:
    xs: list[Tensor] = []
    ys: list[Tensor] = []
    number = 0
    for batch in chain(batches, [None]):
        if batch is not None:
            xs.append(batch[0].clone())  # a loader may reuse its buffers
            ys.append(batch[1].clone())
            require_one_shape(x.shape[1:] for x in xs)
            size = size or default_chunk_size(batch[0][:1])
        while size and sum(map(len, xs)) >= (1 if batch is None else size):
            x, y = torch.cat(xs), torch.cat(ys)
            yield Chunk(number, number * size, x[:size], y[:size])
            xs, ys, number = [x[size:]], [y[size:]], number + 1
