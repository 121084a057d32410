"""The processes of a ``torchrun`` job. Each function also serves a process that runs alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fw_plugins.errors import InputError

T = TypeVar("T")

# One rank may meet hard samples and finish long after the others.
PATIENCE = timedelta(days=1)


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if is_joined() else 0


def count() -> int:
    return dist.get_world_size() if is_joined() else 1


def total(values: Tensor) -> list[float]:
    """A vector's sum over the ranks, read back from the device."""
    if is_joined():
        values = values.cpu() if dist.get_backend() == "gloo" else values
        dist.all_reduce(values)
    return values.tolist()


def gather(value: T) -> list[T]:
    """Every rank's value. It also makes the ranks wait for each other."""
    values: list[Any] = [value] * count()
    if is_joined():
        dist.all_gather_object(values, value)
    return values


def require_equal(identity: object) -> None:
    if any(other != identity for other in gather(identity)):
        raise InputError("The ranks have different models, data or settings. Make them equal.")


@contextmanager
def in_turn() -> Iterator[None]:
    """The first rank goes ahead, so that only it downloads."""
    if rank() > 0:
        gather(None)
    try:
        yield
    finally:
        if rank() == 0:
            gather(None)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other ranks, if ``torchrun`` started this process and nobody has yet."""
    if is_joined() or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Not every build has NCCL, and gloo can carry a GPU's tensors too.
    is_nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("nccl" if is_nccl else "gloo", timeout=PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def summed(values: Tensor) -> Tensor:
    """Sum a tensor over the ranks, in place and without reading it."""
    if is_joined():
        torch.distributed.all_reduce(values)
    return values
