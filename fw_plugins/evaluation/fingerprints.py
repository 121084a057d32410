"""What tells one model or data set from another, so that two runs are never mixed."""

import hashlib
import inspect
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add_text(self, text: str) -> None:
        self._hash.update(text.encode())

    def add_tensor(self, tensor: Tensor) -> None:
        flat = tensor.detach().cpu().contiguous().view(-1)
        self._hash.update(flat.view(torch.uint8).numpy().data)

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def weights_fingerprint(model: nn.Module) -> str:
    digest = Digest()
    for tensor in chain(model.parameters(), model.buffers()):
        digest.add_tensor(tensor)
    return str(digest)


def code_fingerprint(model: nn.Module) -> str:
    """Each layer's type, and the forward pass of those that the user wrote."""
    digest = Digest()
    sources: dict[Any, str] = {}
    for module in model.modules():
        kind = type(module)
        if kind.__module__.startswith(("fw_plugins.", "torch._dynamo")):
            continue
        if kind not in sources:
            sources[kind] = kind.__name__
            if not kind.__module__.startswith(("torch.", "torchvision.", "timm.", "robustbench.")):
                with suppress(OSError, TypeError):  # typed into a console
                    sources[kind] += inspect.getsource(kind.forward)
        digest.add_text(sources[kind])
    return str(digest)
