"""Helpers that keep the host from waiting for the device during training."""

import torch
from torch import Tensor

from fw_plugins.core import distributed


def is_free_to_read(tensor: Tensor) -> bool:
    """Return whether the tensor is on the CPU. Elsewhere, a read waits for all queued work."""
    return tensor.is_cpu


def summed(values: Tensor) -> Tensor:
    """Sum a tensor over the ranks, in place and without reading it."""
    if distributed.is_joined():
        torch.distributed.all_reduce(values)
    return values
