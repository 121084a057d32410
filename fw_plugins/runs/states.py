"""State on disk as plain values and tensors, which load without running any code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fw_plugins.errors import InputError
from fw_plugins.runs.store import FORMAT_VERSION, Stored, atomic, require_known_format


def plain(value: Any) -> Any:
    """Without NumPy's types, which a schedule written with np.interp leaves in the optimizer."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def save(path: Path, state: Mapping[str, Any]) -> None:
    with atomic(path) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **plain(state)}, file)
        except RuntimeError as error:  # torch's own error hides a full disk's
            raise error.__context__ or error from None


def load(path: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors and plain values. Restore it "
            "from a copy, and keep such objects out of the optimizer's and scheduler's state."
        ) from error
    require_known_format(path, state)
    return Stored(path, state)
