"""Weight files, read without running any code in them."""

import argparse
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fw_plugins.errors import InputError

# Where training scripts keep the weights inside a checkpoint, the likeliest first.
NESTS = ("state_dict", "model_state_dict", "model", "net", "model_state", "weights")
# What DataParallel, torch.compile and a Lightning module put before each name.
PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
# Plain data that training scripts leave beside the weights: their flags, and NumPy's numbers.
INERT: list[Any] = [argparse.Namespace, np.dtype, np.float64().__reduce__()[0]]
INERT += [type(np.dtype(name)) for name in ("float64", "float32", "int64")]


def read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of the weights.")
    with path.open("rb") as file:
        head = file.read(64)
    is_safetensors = head[8:9] == b"{"
    if not is_safetensors and head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(
            f"{path} is an HTML page, not weights: a download failed. "
            "Delete it, and download the file again, in a browser if need be."
        )
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not weights. Run git lfs pull.")
    try:
        if is_safetensors:
            return load_file(path)
        with torch.serialization.safe_globals(INERT):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
    ) as error:
        if "Unsupported global" in str(error) or "TorchScript" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run any code. "
                "Save only the weights: torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(
            f"{path} is truncated, damaged or not a weights file. Download or copy it again."
        ) from None


def read_weights(path: Path) -> dict[str, Tensor]:
    content = read_checkpoint(path)
    while isinstance(content, Mapping) and not _is_state_dict(content):
        inner = [key for key, value in content.items() if _is_state_dict(value)]
        named = [key for key in NESTS if isinstance(content.get(key), Mapping)]
        if not named and len(inner) > 1:
            raise InputError(
                f"{path} holds several sets of weights: {', '.join(map(str, inner))}. "
                "Save the one that you mean to a file of its own."
            )
        if len(inner) > 1:
            warnings.warn(f"{path} holds {', '.join(inner)}. Using {named[0]}.", stacklevel=2)
        content = content[(named or inner)[0]] if named or inner else None
    if not _is_state_dict(content):
        raise InputError(f"{path} holds no state dict. Save model.state_dict() to it.")
    return dict(content)


def _is_state_dict(content: object) -> bool:
    values = list(content.values()) if isinstance(content, Mapping) else []
    return bool(values) and all(isinstance(value, Tensor) for value in values)


def load_weights(network: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    """Every weight must find its place, or the figures would be those of another model."""
    expected = network.state_dict()
    weights = {name.replace("._orig_mod.", "."): value for name, value in weights.items()}
    while not weights.keys() & expected.keys():
        prefix = next((p for p in PREFIXES if all(name.startswith(p) for name in weights)), None)
        if prefix is None:
            break
        weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        reasons = "; ".join(line.strip()[:160] for line in str(error).splitlines()[1:3])
        raise InputError(
            f"The weights in {path} do not fit the model ({reasons}). "
            "Name the architecture that they were trained in."
        ) from None
