"""Where to compute, in what precision, and how much at once."""

import os
from typing import Any, Literal

import torch
from torch import Tensor

from fw_plugins.core.checks import require_count
from fw_plugins.errors import InputError

Precision = Literal["model", "bf16", "fp16"]
PRECISIONS: dict[str, torch.dtype | None] = {
    "model": None,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

# (input values per batch, most samples per batch). A CPU gains nothing beyond its caches.
CPU_BATCH, ACCELERATOR_BATCH = (2**21, 128), (2**24, 512)
# For a model outside torch, a call on a few rows of a table costs about as much as one on many.
TABLE_ROWS = 4096
LOADING_WORKERS = 4


def chosen_device(name: str | None) -> torch.device:
    """By default a CUDA GPU if there is one: under ``torchrun``, this rank's."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device == torch.device("cuda"):
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"The device {name!r} cannot be used ({reason}). Try cpu.") from None
    return device


def loading_options(device: torch.device, workers: int | None = None) -> dict[str, Any]:
    """For a DataLoader. A GPU is fed ahead from pinned memory, while a CPU needs its cores."""
    if workers is None:
        workers = 0 if device.type == "cpu" else min(LOADING_WORKERS, os.cpu_count() or 1)
    require_count("workers", workers, 0)
    return {"num_workers": workers, "pin_memory": device.type == "cuda"}


def default_batch_size(sample: Tensor, device: torch.device, *, in_torch: bool = True) -> int:
    """A power of two: 128 CIFAR or 8 ImageNet images on a CPU, 512 or 64 on a GPU."""
    values, most = CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH
    most = most if in_torch or sample.ndim > 1 else TABLE_ROWS
    fitting = max(values // max(sample.numel(), 1), 1)
    return min(1 << (fitting.bit_length() - 1), most)
