"""Every random generator that a training run draws from, for its checkpoint."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def _generators(loader: object) -> list[torch.Generator]:
    holders = loader, getattr(loader, "batch_sampler", None)
    owners = loader, *(getattr(holder, "sampler", None) for holder in holders)
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def random_state(device: torch.device, loader: object) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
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
