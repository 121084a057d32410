"""The precision in which a model computes, and torch's switches for it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import backends

from fw_plugins.models.isolation import change


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute without TF32, which keeps ten bits of each factor, and is cuDNN's default.

    Afterwards each switch is as it was, also in whether it follows the one above it.
    """
    with ExitStack() as undo:
        if hasattr(backends, "fp32_precision"):
            _lower_switches(device, undo)
        else:  # before torch 2.9
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            change(backends.cudnn, "allow_tf32", False, undo)
        yield


def may_round(device: torch.device) -> bool:
    """Return whether torch's switches let this device compute float32 in a lower precision."""
    if not hasattr(backends, "fp32_precision"):
        return device.type == "cuda"
    return any(owner.fp32_precision not in ("none", "ieee") for owner in _switches(device))


def _switches(device: torch.device) -> list[Any]:
    """Return the owners of a device's ``fp32_precision``, each after the one that it follows."""
    owners: Any = backends
    if device.type == "cpu":
        return [owners.mkldnn.matmul, owners.mkldnn.conv, owners.mkldnn.rnn]
    return [owners.cudnn, owners.cuda.matmul, owners.cudnn.conv, owners.cudnn.rnn]


def _lower_switches(device: torch.device, undo: ExitStack) -> None:
    """Go from the top down. A switch that has not followed was set, and can be set back."""
    owners: Any = backends
    if not may_round(device):
        return
    change(owners, "fp32_precision", "ieee", undo)
    # torch refuses to read an older switch that disagrees with the newer ones, so those that can
    # stand for the newer ones go along.
    if device.type != "cpu":
        cudnn = owners.cudnn
        with suppress(RuntimeError):
            if cudnn.conv.fp32_precision == "tf32" and cudnn.allow_tf32:
                change(cudnn, "allow_tf32", False, undo)
        with suppress(RuntimeError):
            if torch.get_float32_matmul_precision() == "high":
                change(owners.cuda.matmul, "allow_tf32", False, undo)
    for owner in _switches(device):
        if owner.fp32_precision != "ieee":
            change(owner, "fp32_precision", "ieee", undo)
