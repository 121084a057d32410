"""Blocks of neighbouring features in an input of any shape: squares, in an image."""

import math

import torch
from torch import Tensor

# An axis this short holds channels, which are not each other's neighbours.
MOST_CHANNELS = 4
# A random block covers between these shares of the positions, evenly on a log scale.
SMALLEST_SHARE, LARGEST_SHARE = 1 / 2000, 1 / 8
PATCHES = 192


def _extents(shape: torch.Size) -> list[int]:
    return [size for size in shape if size > MOST_CHANNELS]


def _along(axis: int, values: Tensor, shape: torch.Size) -> Tensor:
    """``[B, n]`` values, viewed so that they vary along one axis of ``[B, *shape]``."""
    return values.view(len(values), *(-1 if index == axis else 1 for index in range(len(shape))))


def random_blocks(shape: torch.Size, like: Tensor) -> Tensor:
    """Shaped as ``like``, ``[B, D]``: per row one block, +1 or -1 in each channel, else 0."""
    count, extents = len(like), _extents(shape)
    smallest = min(max(1 / math.prod(extents), SMALLEST_SHARE), LARGEST_SHARE)
    share = like.new_empty(count, 1).uniform_(math.log(smallest), math.log(LARGEST_SHARE)).exp()
    channels = [size if size <= MOST_CHANNELS else 1 for size in shape]
    blocks = like.new_empty(count, *channels).normal_().sign()
    for axis, size in enumerate(shape):
        if size > MOST_CHANNELS:
            side = (size * share ** (1 / len(extents))).round().clamp_min(1)
            # A block may overhang the edge, or the edge would hardly ever be tried.
            offset = torch.arange(size, device=like.device) - (
                (torch.rand_like(side) * (size + side - 1)).floor() - side + 1
            )
            blocks = blocks * _along(axis, (offset >= 0) & (offset < side), shape)
    return blocks.flatten(1)


def partition(shape: torch.Size, most: int, device: torch.device) -> tuple[Tensor, int]:
    """Cut the input into about ``most`` blocks, or fewer. Returns each feature's, and the count."""
    extents = _extents(shape)
    coarsening = min(most / shape.numel(), 1) ** (1 / max(len(extents), 1))
    labels, count = torch.zeros(1, *shape, dtype=torch.long, device=device), 1
    for axis, size in enumerate(shape):
        cuts = size if size <= MOST_CHANNELS else max(round(size * coarsening), 1)
        position = torch.arange(size, device=device)[None] * cuts // size
        labels, count = labels * cuts + _along(axis, position, shape), count * cuts
    return labels.flatten(), count


def patchwork(shape: torch.Size, like: Tensor, patches: int = PATCHES) -> Tensor:
    """Shaped as ``like``: noise that is constant on each block of a partition."""
    labels, count = partition(shape, patches, like.device)
    return like.new_empty(len(like), count).normal_().index_select(1, labels)
