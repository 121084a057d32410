"""Blocks of neighbouring features in an input of any shape: squares, in an image."""

import math

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, upload
from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.regions.pixels import MOST_CHANNELS

# A random block covers between these shares of the positions, evenly on a log scale.
SHARES = 1 / 2000, 1 / 8
PATCHES = 64


def _extents(shape: torch.Size) -> list[int]:
    return [size for size in shape if size > MOST_CHANNELS]


def _along(axis: int, values: Tensor, shape: torch.Size) -> Tensor:
    """View ``[B, n]`` values so that they vary along one axis of ``[B, *shape]``."""
    return values.view(len(values), *(-1 if index == axis else 1 for index in range(len(shape))))


def random_blocks(shape: torch.Size, seed: Tensor, shares: tuple[float, float] = SHARES) -> Tensor:
    """Return ``[*seed.shape, D]``: one block for each seed, +1 or -1 by channel, else 0."""
    extents = _extents(shape)
    channels = [size if size <= MOST_CHANNELS else 1 for size in shape]
    draws = uniform(seed.flatten(), 1 + len(shape) + math.prod(channels))
    share, places, signs = draws.split([1, len(shape), math.prod(channels)], 1)
    smallest = min(max(1 / math.prod(extents), shares[0]), shares[1])
    share = smallest * (shares[1] / smallest) ** share
    blocks = (signs - 0.5).sign().view(-1, *channels)
    for axis, size in enumerate(shape):
        if size > MOST_CHANNELS:
            side = (size * share ** (1 / len(extents))).round().clamp_min(1)
            # A block may overhang the edge, or the edge would hardly ever be tried.
            first = (places[:, axis, None] * (size + side - 1)).floor() - side + 1
            offset = torch.arange(size, device=seed.device) - first
            blocks = blocks * _along(axis, (offset >= 0) & (offset < side), shape)
    return torch.reshape(blocks, (*seed.shape, -1))


def cuts(shape: torch.Size, most: int) -> list[int]:
    """Return the parts along each axis that cut an input into at most about ``most`` blocks."""
    coarsening = min(most / shape.numel(), 1) ** (1 / max(len(_extents(shape)), 1))
    return [size if size <= MOST_CHANNELS else max(round(size * coarsening), 1) for size in shape]


def partition(shape: torch.Size, most: int, device: torch.device) -> Tensor:
    """Return the number of each feature's block."""
    labels = torch.zeros(1, *shape, dtype=torch.long, device=device)
    for axis, (size, parts) in enumerate(zip(shape, cuts(shape, most), strict=True)):
        position = torch.arange(size, device=device)[None] * parts // size
        labels = labels * parts + _along(axis, position, shape)
    return labels.flatten()


def patchwork(shape: torch.Size, seed: Tensor, device: torch.device) -> Tensor:
    """Return ``[B, D]`` noise that is constant on each block of a coarse partition."""
    noise = symmetric(seed, math.prod(cuts(shape, PATCHES)))
    return upload(noise, device).index_select(1, upload(partition(shape, PATCHES, HOST), device))


def random_direction(shape: torch.Size, seed: Tensor, device: torch.device) -> Tensor:
    """Return fine noise for half the seeds, which lie on the host, and a patchwork for the rest."""
    is_fine = upload(derive(seed, -2)[:, None] % 2 == 0, device)
    fine = symmetric(upload(seed, device), shape.numel())
    return fine.where(is_fine, patchwork(shape, seed, device))
