"""What tells one model or data set from another, so that two runs are never mixed."""

import hashlib
import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.evaluation.external import Member, name_of
from fw_plugins.models.wrapping import all_modules, weights_of


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> str:
        digest = cls()
        for tensor in tensors:
            digest.add_tensor(tensor)
        return str(digest)

    def copy(self) -> "Digest":
        twin = Digest()
        twin._hash = self._hash.copy()
        return twin

    def add_text(self, text: str) -> None:
        self._hash.update(text.encode())

    def add_tensor(self, tensor: Tensor) -> None:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        flat = tensor.detach().cpu().contiguous().view(-1)
        self._hash.update(flat.view(torch.uint8).numpy().data)

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def weights_fingerprint(model: nn.Module) -> str:
    return Digest.of(weights_of(model))


def code_fingerprint(model: nn.Module) -> str:
    """Each layer's type, and the forward pass of those that the user wrote."""
    digest = Digest()
    sources: dict[Any, str] = {}
    for module in all_modules(model):
        kind = type(module)
        if kind.__module__.startswith(("fw_plugins.", "torch._dynamo")):
            digest.add_text(getattr(module, "file_digest", ""))
            continue
        if kind not in sources:
            sources[kind] = kind.__name__
            if not kind.__module__.startswith(("torch.", "torchvision.", "timm.", "robustbench.")):
                with suppress(OSError, TypeError):  # typed into a console
                    sources[kind] += inspect.getsource(kind.forward)
        digest.add_text(sources[kind])
    return str(digest)


def member_fingerprint(member: Member) -> str:
    """Its name, and those of its settings that are plain values."""
    settings = getattr(member, "__dict__", {}).items()
    plain = {name: value for name, value in settings if isinstance(value, int | float | str)}
    shown = (f"{name}={value}" for name, value in plain.items() if not name.startswith("_"))
    return f"{name_of(member)}({', '.join(shown)})"
