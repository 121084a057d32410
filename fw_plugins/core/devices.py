"""Devices: where to compute, in what precision, how much at once, and copies with few waits."""

import os
from typing import Any, Literal

import torch
from torch import Tensor

from fw_plugins.core.checks import require_count
from fw_plugins.errors import InputError

Precision = Literal["model", "bf16", "fp16"]
SearchPrecision = Literal["auto", "model", "bf16", "fp16"]
PRECISIONS: dict[str, torch.dtype | None] = {
    "model": None,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

# (input values per batch, most samples per batch). A CPU gains nothing beyond its caches.
CPU_BATCH, ACCELERATOR_BATCH = (2**21, 128), (2**24, 2048)
# For a model outside torch, a call on a few rows of a table costs about as much as one on many.
TABLE_ROWS = 4096
# A batch may take this share of the free memory. A row needs what its backward pass keeps, twice
# for the gradients and a graph's own pool, and about so many copies of itself in the searches.
MEMORY_SHARE, WORKSPACE, SEARCH_COPIES = 0.5, 2, 60
# Batches that take more bytes than this are hardly faster, and crowd out the user's other work.
MOST_MEMORY = 2**34
LOADING_WORKERS = 4
HOST = torch.device("cpu")


def chosen_device(name: str | None) -> torch.device:
    """Return the named device. The default is a CUDA GPU if there is one: this rank's own."""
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
    """Return a DataLoader's options. A GPU is fed ahead, while a CPU needs its cores itself."""
    if workers is None:
        workers = 0 if device.type == "cpu" else min(LOADING_WORKERS, os.cpu_count() or 1)
    require_count("workers", workers, 0)
    return {"num_workers": workers, "pin_memory": device.type == "cuda"}


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that new tensors can take on an accelerator, or None if it does not say."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return None
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return int(backend.mem_get_info(device)[0] + cached)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether torch could not allocate a tensor. On a CPU it has no error type for that."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def default_batch_size(
    sample: Tensor,
    device: torch.device,
    *,
    in_torch: bool = True,
    memory: tuple[int, int] | None = None,
) -> int:
    """Return a power of two: 128 CIFAR or 8 ImageNet images on a CPU, and up to 2,048 on a GPU.

    Args:
        sample: One input.
        device: The model's.
        in_torch: Whether the model is made of torch's layers.
        memory: The free bytes, and those that the model keeps for one row's backward pass.
    """
    values, most = CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH
    if not in_torch and sample.ndim == 1:
        most = TABLE_ROWS
    fitting = values // max(sample.numel(), 1)
    if memory is not None:
        free, kept = memory
        row = WORKSPACE * kept + SEARCH_COPIES * sample.numel() * max(sample.element_size(), 4)
        fitting = int(min(MEMORY_SHARE * free, MOST_MEMORY) / row)
    return min(1 << (max(fitting, 1).bit_length() - 1), most)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on ``device``. The host does not wait for a copy that it sends."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    # The copy may run later, so it reads from memory that the caller cannot change meanwhile.
    staged = torch.empty(
        tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=device.type == "cuda"
    )
    return staged.copy_(tensor).to(device, non_blocking=device.type != "mps")


def download(*tensors: Tensor) -> list[Tensor]:
    """Return tensors of one device on the host, for the price of a single wait."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    parts = [as_bytes(tensor).flatten() for tensor in tensors]
    copies = torch.cat(parts).to(HOST).split([len(part) for part in parts])
    return [
        copy.clone().view(tensor.dtype).view(tensor.shape)
        for copy, tensor in zip(copies, tensors, strict=True)
    ]


def as_bytes(tensor: Tensor) -> Tensor:
    """Return ``[rows, bytes]``: the memory of each of the tensor's rows."""
    # Through one axis, since a last axis of length 1 may have any stride.
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).view(len(tensor), -1)
