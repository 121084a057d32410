"""An epoch's batches from any loader: evened out, joined by extra data, and augmented."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_number
from fw_plugins.data.batches import BatchReader, Parts, is_pair, joined, rows_of_batch, unpack
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import new_seed
from fw_plugins.training.losses import class_shares

DEFAULT_SHARE = 0.5
ENDLESS = 2**62

Pair = tuple[Tensor, Tensor]
Augment = Literal["none", "crop", "crop-flip"]


@dataclass(frozen=True)
class TensorBatches:
    """A loader that takes batches from tensors, on the device that holds them."""

    x: Tensor
    y: Tensor
    batch_sampler: Any

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Pair]:
        for rows in map(torch.tensor, self.batch_sampler):
            x, y = (part[rows.to(part.device, non_blocking=True)] for part in (self.x, self.y))
            yield x, y


def require_batches(loader: object) -> None:
    """Refuse samples that are not yet in batches."""
    if isinstance(loader, Dataset) or is_pair(loader):
        raise InputTypeError(
            "fit takes batches. Pass DataLoader(dataset, batch_size, shuffle=True)."
        )


def set_epoch(loader: object, epoch: int) -> None:
    """Tell the loader's samplers the epoch, on which a distributed shuffle depends."""
    for name in ("sampler", "batch_sampler"):
        sampler: Any = getattr(loader, name, None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def batch_count(loader: Any) -> int | None:
    """Return the number of batches in an epoch, or None if the loader does not know it."""
    try:
        return len(loader)
    except TypeError:
        return None


def merge_last_batch(
    loader: Iterable[Any], count: int | None, reader: BatchReader
) -> Iterator[Parts]:
    """Yield the loader's batches, with a short last one evened out with the one before it.

    A step on a few samples, and BatchNorm's statistics of them, can undo the epoch.
    """
    held: list[Parts] = []
    for number, batch in enumerate(_unpacked(batch, reader) for batch in loader):
        if count is not None and number < count - 2:
            yield batch
            continue
        held.append(tree_map_only(Tensor, torch.clone, batch))  # the loader may reuse its buffers
        if len(held) > 2:
            yield held.pop(0)
    if len(held) == 2 and _is_remnant(held[0][:2], held[1][:2]):
        held, size = [whole := joined(held)], len(whole[0])
        if size > 3:  # BatchNorm cannot train on one sample
            half = -(-size // 2)
            held = [rows_of_batch(whole, rows) for rows in (slice(half), slice(half, None))]
    yield from held


def _unpacked(batch: Any, reader: BatchReader) -> Parts:
    """Return a batch's parts. The trainer checks their values, without waiting."""
    match batch:
        case [Tensor() as x, Tensor() as y, *rest] if not (rest and isinstance(rest[0], Mapping)):
            if x.is_floating_point() and x.ndim > 1 and y.shape[:1] == x.shape[:1]:
                return x, y, {}
    return reader.whole_batch(batch)


def _is_remnant(before: Pair, last: Pair) -> bool:
    fits = all(one.shape[1:] == other.shape[1:] for one, other in zip(before, last, strict=True))
    return fits and (2 * len(last[0]) < len(before[0]) or len(last[0]) == 1 < len(before[0]))


@dataclass(frozen=True)
class ExtraData:
    """Samples that join each batch, such as generated or pseudo-labelled images.

    Attributes:
        data: A Dataset, or tensors ``(x, y)``.
        share: Their share of the joined batch.
        workers: The processes that load a Dataset.
    """

    data: Any
    share: float
    workers: int

    def mixed_into(self, batches: Iterable[Parts]) -> Iterator[Parts]:
        """Yield each batch with random draws of the extra data added."""
        draws = None
        for x, y, side_inputs in batches:
            if side_inputs:
                raise InputError(
                    "extra_data has no side inputs. Add its samples to the loader instead."
                )
            count = max(round(len(x) * self.share / (1 - self.share)), 1)
            draws = draws or self._draws(count)
            more = [next(draws)]
            while sum(len(inputs) for inputs, _ in more) < count:
                more.append(next(draws))
            more_x, more_y = (torch.cat(parts)[:count] for parts in zip(*more, strict=True))
            if (more_x.shape[1:], more_x.is_floating_point()) != (x.shape[1:], True):
                raise InputError(
                    f"The extra inputs are {more_x.dtype} of shape {tuple(more_x.shape[1:])}, and "
                    f"the others {x.dtype} of shape {tuple(x.shape[1:])}. Make them alike."
                )
            yield torch.cat([x, more_x.to(x, non_blocking=True)]), _joined(y, more_y), {}

    def _draws(self, size: int) -> Iterator[Pair]:
        """Draw with replacement. The seed is drawn too, so a checkpoint's state covers it."""
        generator = torch.Generator().manual_seed(new_seed() + distributed.rank())
        is_held = isinstance(self.data, tuple)
        rows = range(len(self.data[0] if is_held else self.data))
        sampler = BatchSampler(RandomSampler(rows, True, ENDLESS, generator), size, False)
        if is_held:
            return iter(TensorBatches(self.data[0], self.data[1], sampler))
        return map(unpack, DataLoader(self.data, batch_sampler=sampler, num_workers=self.workers))


def _joined(y: Tensor, more: Tensor) -> Tensor:
    """Concatenate labels, of which pseudo-labels may be soft where the true ones are not."""
    parts = [y, more.to(y.device, non_blocking=True)]
    if y.shape[1:] != more.shape[1:] and max(y.ndim, more.ndim) <= 2:
        classes = max(part[0].numel() for part in parts)
        parts = [class_shares(part, classes) if classes > 1 else part.flatten() for part in parts]
    return torch.cat(parts)


def checked_share(share: float | None) -> float:
    """Return the extra data's share of a batch, or refuse it."""
    share = DEFAULT_SHARE if share is None else share
    require_number("extra_share", share)
    if not 0 < share < 1:
        raise InputError(f"extra_share must lie between 0 and 1, but is {share}. Try 0.5.")
    return float(share)


def checked_extra(data: Any, share: float | None, workers: int) -> ExtraData | None:
    """Return the extra data that ``fit`` was given, or refuse it."""
    if data is None:
        if share is not None:
            raise InputError("extra_share needs extra_data. Give that too, or neither.")
        return None
    is_indexed = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_pair(data) and data[1] is not None:
        data = unpack(data)
        count = len(data[0])
    elif is_indexed and isinstance(data, Sized):
        count = len(data)
    else:
        raise InputTypeError(
            "extra_data is drawn from at random. Pass a labelled Dataset with a length, or (x, y)."
        )
    if count == 0:
        raise InputError("extra_data holds no samples. Check its path and any filter on it.")
    return ExtraData(data, checked_share(share), workers)


def augmented(x: Tensor, augment: Augment) -> Tensor:
    """Return the images, each shifted by up to an eighth of its shorter side, padded with zeros."""
    margin, places = _drawn_places(x, augment)
    return _moved(x, margin, places)


def augmented_with_masks(x: Tensor, masks: Tensor, augment: Augment) -> tuple[Tensor, Tensor]:
    """Return the images and their masks, moved alike. Both repeat their edges to fill the gap."""
    if masks.shape[-2:] != x.shape[-2:]:
        raise InputError(
            f"augment moves each mask with its image, but the masks have shape "
            f"{tuple(masks.shape[1:])} and the images {tuple(x.shape[1:])}. Omit it."
        )
    margin, places = _drawn_places(x, augment)
    layers = masks.reshape(len(x), -1, *x.shape[-2:]).float()
    moved = _moved(layers, margin, places, "replicate").to(masks.dtype).view(masks.shape)
    return _moved(x, margin, places, "replicate"), moved


def _drawn_places(x: Tensor, augment: Augment) -> tuple[int, Tensor]:
    """Return the padding, and for each new pixel its place in the padded image."""
    if x.ndim != 4:
        raise InputError(
            f"augment needs images, but the inputs have shape {tuple(x.shape[1:])}. Omit it."
        )
    count, _, height, width = x.shape
    margin = min(height, width) // 8
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=x.device)
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    if augment == "crop-flip":
        columns = columns.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1))
    return margin, (rows[:, :, None] * (width + 2 * margin) + columns[:, None]).view(count, 1, -1)


def _moved(x: Tensor, margin: int, places: Tensor, mode: str = "constant") -> Tensor:
    padded = torch.nn.functional.pad(x, [margin] * 4, mode).flatten(2)
    return padded.gather(2, places.expand(-1, x.shape[1], -1)).view(x.shape)
