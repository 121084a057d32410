"""Contexts that leave the caller's model and random state as they were, after an error too."""

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Restore each module's own mode: ``model.train()`` would unfreeze a frozen BatchNorm."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def borrowed(model: nn.Module, *, keep_modes: bool = False) -> Iterator[None]:
    """Hold the model in eval mode, with frozen weights, spare buffers and autograd switched on."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(modes_restored(model))
        if not keep_modes:
            model.eval()
        for weight in model.parameters():
            # Frozen weights also stay out of autocast's cache, which the caller's step reuses.
            if weight.requires_grad:
                undo.callback(weight.requires_grad_, True)
                weight.requires_grad_(False)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed every global generator that a model may draw from. None draws from them as they are."""
    if seed is None:
        yield
        return
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def new_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def random_state(device: torch.device) -> bytes:
    """A value that changes whenever something draws from a global generator."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return pickle.dumps((random.getstate(), np.random.get_state(), [s.numpy() for s in states]))
