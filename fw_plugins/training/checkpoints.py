"""Training state as plain values and tensors, which load without unpickling."""

import pickle
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fw_plugins.runtime.store import FORMAT_VERSION, atomic, require_known_format

LAST, BEST, HISTORY = "last.pt", "best.pt", "history.json"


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
        raise ValueError(
            f"{path} is damaged, or holds objects other than tensors and plain values. Restore it "
            "from a copy, and keep such objects out of the optimizer's and scheduler's state."
        ) from error
    require_known_format(path, state)
    return state


def _generators(loader: object) -> list[torch.Generator]:
    owners = loader, getattr(loader, "sampler", None)
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def random_state(device: torch.device, loader: object) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": plain(np.random.get_state()),
        "cpu": torch.get_rng_state(),
        "loader": [generator.get_state() for generator in _generators(loader)],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Any], device: torch.device, loader: object) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for generator, stored in zip(_generators(loader), state["loader"], strict=False):
        generator.set_state(stored)
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
