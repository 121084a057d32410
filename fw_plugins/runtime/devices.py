"""Where to compute, in what precision, and how much at once."""

from typing import Literal

import torch
from torch import Tensor

Precision = Literal["model", "bf16", "fp16"]
PRECISIONS: dict[str, torch.dtype | None] = {
    "model": None,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

# (input values per batch, most samples per batch). A CPU gains nothing beyond its caches.
CPU_BATCH, ACCELERATOR_BATCH = (2**21, 128), (2**24, 512)


def default_batch_size(sample: Tensor, device: torch.device) -> int:
    """A power of two: 128 CIFAR or 8 ImageNet images on a CPU, 512 or 64 on a GPU."""
    values, most = CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH
    fitting = max(values // max(sample.numel(), 1), 1)
    return min(1 << (fitting.bit_length() - 1), most)
