"""Copies between the host and a device, with as few waits for the device as possible."""

import torch
from torch import Tensor

HOST = torch.device("cpu")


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
