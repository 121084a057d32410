"""When training may read a value, and how it sums one over the ranks without reading it."""

import torch
from torch import Tensor

from fw_plugins.core import distributed


def is_free_to_read(tensor: Tensor) -> bool:
    """Anywhere else, the host would wait for all the work that it has queued."""
    return tensor.is_cpu


def summed(values: Tensor) -> Tensor:
    if distributed.is_joined():
        torch.distributed.all_reduce(values)
    return values
