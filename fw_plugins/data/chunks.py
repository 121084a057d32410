"""Any source of labelled samples, as a stream of numbered chunks of equal size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fw_plugins.core.checks import as_tensor, checked_inputs
from fw_plugins.data.batches import Reader, collate, require_one_shape
from fw_plugins.data.labels import is_hugging_face
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import new_seed, seeded

LOADER_BATCH = 64
# Inputs up to this size, 3 x 64 x 64, are small: their chunks are larger.
SMALL_INPUT = 12_288
SMALL_CHUNK, LARGE_CHUNK = 512, 128
PLAIN = Reader()


@dataclass(frozen=True)
class Chunk:
    number: int
    first: int
    """The position of its first sample in the data."""
    x: Tensor
    y: Tensor | None


@dataclass(frozen=True)
class Fitted:
    """Data with the reader that brings it to a model's terms."""

    source: Any
    reader: Reader
    class_names: dict[int, str]
    about: dict[str, str]
    name: Callable[[int], str] | None


def _opened(data: Any) -> tuple[Any, Reader]:
    return (data.source, data.reader) if isinstance(data, Fitted) else (data, PLAIN)


def _is_indexed(data: Any) -> bool:
    is_dataset = isinstance(data, Dataset) or (is_hugging_face(data) and hasattr(data, "features"))
    return is_dataset and not isinstance(data, IterableDataset)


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
    data = _opened(data)[0]
    source = data.sampler if isinstance(data, DataLoader) else data
    return len(source) if isinstance(source, Sized) and not isinstance(data, list) else None


def sample_shape(data: Any) -> torch.Size | None:
    """The number of samples and the shape of one, if the data can be read twice."""
    source = _opened(data)[0]
    source = source.dataset if isinstance(source, DataLoader) else source
    if not (_is_indexed(source) or isinstance(source, tuple | list)):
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
    elif _is_indexed(_opened(data)[0]):
        yield from _indexed_chunks(_Samples(*_opened(data)), size, wanted, loading)
    else:
        batches = _batches(*_opened(data))
        yield from (chunk for chunk in _streamed_chunks(batches, size) if wanted(chunk.number))


def _batches(data: Any, reader: Reader) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(data, DataLoader) and data.drop_last:
        raise InputError("The DataLoader would drop its last samples. Set drop_last=False.")
    if isinstance(data, IterableDataset):
        data = DataLoader(_Stream(data, reader), LOADER_BATCH, collate_fn=collate)
    is_whole = isinstance(data, Tensor | np.ndarray | str | Mapping) or hasattr(data, "columns")
    if is_whole or not isinstance(data, Iterable):
        raise InputTypeError(
            f"The data must be a pair (x, y), a Dataset or a DataLoader, but is a "
            f"{type(data).__name__}. For a path, a table or a set of splits, use load_data."
        )
    return (unpack(batch, reader) for batch in data)


def unpack(batch: Any, reader: Reader = PLAIN) -> tuple[Tensor, Tensor]:
    x, y = reader.batch(batch)
    if (pair := in_memory((x, y))) is None or pair[1] is None:
        raise InputTypeError(
            f"Each batch must begin with inputs and labels, but one is {batch!r:.60}. "
            "Give the inputs as one tensor or array, or as a list of PIL images."
        )
    return pair[0], pair[1]


@dataclass
class _Samples(Dataset[Any]):
    source: Any
    reader: Reader

    def __getitem__(self, index: int) -> Any:
        return self.reader.sample(self.source[index])


@dataclass
class _Stream(IterableDataset[Any]):
    source: Any
    reader: Reader

    def __iter__(self) -> Iterator[Any]:
        return map(self.reader.sample, self.source)


def _indexed_chunks(
    data: _Samples, size: int | None, wanted: Callable[[int], bool], loading: dict[str, Any]
) -> Iterator[Chunk]:
    if (count := len(data.source)) == 0:
        return
    [batch] = DataLoader(data, sampler=[0], collate_fn=collate)
    sample = unpack(batch, data.reader)[0]
    size = size or default_chunk_size(sample)
    loading = loading if sample.is_cpu else {}  # a GPU's tensors can be neither pinned nor forked
    firsts = [first for first in range(0, count, size) if wanted(first // size)]
    rows = [range(first, min(first + size, count)) for first in firsts]
    loader = DataLoader(data, batch_sampler=rows, collate_fn=collate, **loading)  # type: ignore[arg-type]
    for first, batch in zip(firsts, loader, strict=True):
        yield Chunk(first // size, first, *unpack(batch, data.reader))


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
