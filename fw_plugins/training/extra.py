"""Extra data, such as generated or pseudo-labelled images, at a fixed share of each batch."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_number
from fw_plugins.data.chunks import in_memory, unpack
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import new_seed
from fw_plugins.training.attack import class_shares
from fw_plugins.training.batches import Batch, Rows

DEFAULT_SHARE = 0.5
ENDLESS = 2**62


@dataclass(frozen=True)
class ExtraData:
    data: Any
    """A Dataset, or tensors ``(x, y)``."""
    share: float
    workers: int

    def mixed_into(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        draws = None
        for x, y in batches:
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
            yield torch.cat([x, more_x.to(x, non_blocking=True)]), _joined(y, more_y)

    def _draws(self, size: int) -> Iterator[Batch]:
        """With replacement. The seed is drawn, so a checkpoint's random state covers it."""
        generator = torch.Generator().manual_seed(new_seed() + distributed.rank())
        is_pair = isinstance(self.data, tuple)
        rows = range(len(self.data[0] if is_pair else self.data))
        sampler = BatchSampler(RandomSampler(rows, True, ENDLESS, generator), size, False)
        if is_pair:
            return iter(Rows(self.data[0], self.data[1], sampler))
        return map(unpack, DataLoader(self.data, batch_sampler=sampler, num_workers=self.workers))


def _joined(y: Tensor, more: Tensor) -> Tensor:
    """Pseudo-labels may be soft where the true ones are not."""
    parts = [y, more.to(y.device, non_blocking=True)]
    if y.shape[1:] != more.shape[1:]:
        classes = max(part[0].numel() for part in parts)
        parts = [class_shares(part, classes) if classes > 1 else part.flatten() for part in parts]
    return torch.cat(parts)


def checked_share(share: float | None) -> float:
    share = DEFAULT_SHARE if share is None else share
    require_number("extra_share", share)
    if not 0 < share < 1:
        raise InputError(f"extra_share must lie between 0 and 1, but is {share}. Try 0.5.")
    return float(share)


def checked_extra(data: Any, share: float | None, workers: int) -> ExtraData | None:
    if data is None:
        if share is not None:
            raise InputError("extra_share needs extra_data. Give that too, or neither.")
        return None
    pair = in_memory(data)
    is_indexed = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if not ((is_indexed and isinstance(data, Sized)) if pair is None else pair[1] is not None):
        raise InputTypeError(
            "extra_data is drawn from at random. Pass a labelled Dataset with a length, or (x, y)."
        )
    if len(data if pair is None else pair[0]) == 0:
        raise InputError("extra_data holds no samples. Check its path and any filter on it.")
    return ExtraData(pair or data, checked_share(share), workers)
