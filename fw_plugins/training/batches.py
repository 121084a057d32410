"""An epoch's batches, from any loader."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.data.chunks import unpack
from fw_plugins.training import devices

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Rows:
    """Batches of tensors, taken on the device that holds them."""

    x: Tensor
    y: Tensor
    batch_sampler: Any

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Batch]:
        for rows in map(torch.tensor, self.batch_sampler):
            x, y = (part[rows.to(part.device, non_blocking=True)] for part in (self.x, self.y))
            yield x, y


def set_epoch(loader: object, epoch: int) -> None:
    for name in ("sampler", "batch_sampler"):
        sampler: Any = getattr(loader, name, None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def batch_count(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def merge_last_batch(loader: Iterable[Any], count: int | None) -> Iterator[Batch]:
    """The loader's batches, but a short last one is evened out with the one before it.

    A step on a few samples, and BatchNorm's statistics of them, can undo the epoch.
    """
    held: list[Batch] = []
    for number, (x, y) in enumerate(map(_unpacked, loader)):
        if count is not None and number < count - 2:
            yield x, y
            continue
        held.append((x.clone(), y.clone()))  # the loader may reuse its buffers
        if len(held) > 2:
            yield held.pop(0)
    if len(held) == 2 and _is_remnant(*held):
        x, y = (torch.cat(parts) for parts in zip(*held, strict=True))
        pieces = min(2, len(x) // 2)  # BatchNorm cannot train on one sample
        held = list(zip(x.tensor_split(pieces), y.tensor_split(pieces), strict=True))
    yield from held


def _unpacked(batch: Any) -> Batch:
    """Checking the values would wait for a device. There, the trainer checks them without."""
    match batch:
        case [Tensor() as x, Tensor() as y, *_] if not devices.is_free_to_read(x):
            if x.is_floating_point() and x.ndim > 1 and y.shape[:1] == x.shape[:1]:
                return x, y
    return unpack(batch)


def _is_remnant(before: Batch, last: Batch) -> bool:
    fits = all(one.shape[1:] == other.shape[1:] for one, other in zip(before, last, strict=True))
    return fits and (2 * len(last[0]) < len(before[0]) or len(last[0]) == 1 < len(before[0]))
