"""A fingerprint of training data that shuffling and random augmentation leave as it is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from fw_plugins.data.chunks import in_memory, unpack
from fw_plugins.models.isolation import seeded
from fw_plugins.runs.fingerprints import Digest
from fw_plugins.training.batches import set_epoch
from fw_plugins.training.randomness import random_state, set_random_state

CPU = torch.device("cpu")
# Data that must be loaded is read up to this many bytes or samples, which takes seconds.
MOST_BYTES, MOST_SAMPLES = 2**27, 8192

Samples = Iterable[tuple[Any, Any]]


def contents_of(data: Any) -> dict[str, str]:
    """Digests of the samples and of the labels alone, each only if it comes out the same twice."""
    data = getattr(data, "underlying", data)  # an adapter's loader names the data behind it
    if (pair := in_memory(data)) is not None:
        return _digests(_unbatched([pair]), is_limited=False)
    dataset = data if isinstance(data, Dataset) else getattr(data, "dataset", None)
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        with suppress(LookupError, TypeError):  # a sampler of its own may index it in other ways
            return _of_indexed(dataset, data)
    if isinstance(data, Iterator):  # reading would use it up
        return {}
    if isinstance(data, Sequence):
        return _digests(_unbatched(data), is_limited=False)
    loader = DataLoader(data, 64) if isinstance(data, IterableDataset) else data
    set_epoch(loader, 0)
    state = random_state(CPU, loader)
    try:
        return _repeatable(lambda: _unbatched(loader))
    finally:
        set_random_state(state, CPU, loader)


def _of_indexed(dataset: Any, loader: Any) -> dict[str, str]:
    sampler = getattr(getattr(loader, "batch_sampler", loader), "sampler", None)
    chosen: Any = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    is_listed = isinstance(chosen, Sequence | np.ndarray | Tensor)
    rows = np.sort(np.asarray(chosen)) if is_listed else np.arange(len(dataset))
    if type(dataset) is TensorDataset:
        return {"samples": Digest.of([*dataset.tensors, torch.from_numpy(rows)])}
    rows = np.random.RandomState(0).permutation(rows)[:MOST_SAMPLES]
    # In a worker if the loader has any, since data sets open their files in the first that reads.
    reader: DataLoader[Any] = DataLoader(
        dataset,
        batch_sampler=[rows[:1].tolist()],
        collate_fn=partial(_read, dataset, rows),
        num_workers=min(1, getattr(loader, "num_workers", 0)),
        worker_init_fn=getattr(loader, "worker_init_fn", None),
        multiprocessing_context=getattr(loader, "multiprocessing_context", None),
        generator=torch.Generator(),
    )
    with seeded(0, CPU):
        [found] = reader
    return dict(found)


def _read(dataset: Any, rows: Iterable[Any], first: object) -> dict[str, str]:
    return _repeatable(lambda: _indexed(dataset, rows))


def _indexed(dataset: Any, rows: Iterable[Any]) -> Samples:
    for row in map(int, rows):
        item = dataset[row]
        yield item, (row, item[1:2] if isinstance(item, tuple | list) else None)


def _unbatched(batches: Iterable[Any]) -> Samples:
    for batch in batches:
        yield from zip(*(part.cpu() for part in unpack(batch)), strict=True)


def _repeatable(read: Callable[[], Samples]) -> dict[str, str]:
    """A seed fixes most augmentation, but not that which has a generator of its own."""
    readings = []
    for _ in range(2):
        with seeded(0, CPU):
            readings.append(_digests(read(), is_limited=True))
    return {part: digest for part, digest in readings[0].items() if digest == readings[1][part]}


def _digests(samples: Samples, *, is_limited: bool) -> dict[str, str]:
    """Sums over the samples, so that their order does not count."""
    totals, size = {"labels": 0, "samples": 0}, 0
    for count, (x, y) in enumerate(samples, 1):
        digest = Digest()
        for part, value in zip(totals, (y, x), strict=True):
            size += _add(digest, value)
            totals[part] += int(str(digest), 16)
        if is_limited and (size > MOST_BYTES or count == MOST_SAMPLES):
            break
    return {part: f"{total % 2**64:016x}" for part, total in totals.items()}


def _add(digest: Digest, value: Any) -> int:
    """Returns the number of bytes."""
    if isinstance(value, tuple | list | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return sum(_add(digest, item) for item in items)
    if not isinstance(value, Tensor):
        array = np.array(value, order="C")
        if array.dtype.kind not in "biuf":  # a path may move, and an object has no stable form
            return 0
        value = torch.from_numpy(array)
    digest.add_tensor(value)
    return int(value.nbytes)
