"""Random numbers as a function of a seed per row, so that no row depends on its neighbours."""

import torch
from torch import Tensor

WORD = 2**32 - 1
# Odd, and small enough that a product with 32 bits fits a signed 64-bit integer.
MULTIPLIER = 0x45D9F3B


def derive(seed: Tensor, key: Tensor | int) -> Tensor:
    """Return an unrelated seed for each key."""
    value = (seed * MULTIPLIER + key + 1).bitwise_and_(WORD)
    for _ in range(2):
        value = value.bitwise_xor_(value >> 16).mul_(MULTIPLIER).bitwise_and_(WORD)
    return value.bitwise_xor_(value >> 16)


def uniform(seed: Tensor, count: int) -> Tensor:
    """Return ``[*seed.shape, count]`` numbers between 0 and 1."""
    bits = derive(seed[..., None], torch.arange(count, device=seed.device)) >> 9
    return bits.float().add_(0.5).div_(2**23)


def symmetric(seed: Tensor, count: int) -> Tensor:
    """Return such numbers between -1 and 1. None of them is zero."""
    return uniform(seed, count).mul_(2).sub_(1)
