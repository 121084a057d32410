"""Contexts that leave the caller's model and random state as they were, after an error too."""

import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import nn

from fw_plugins.core.devices import HOST
from fw_plugins.errors import InputError
from fw_plugins.models.wrapping import all_modules, device_of

# What the argument of an overridden ``train`` is called, where it has no default to show its type.
MODE_NAMES = ("mode", "training", "train", "is_train", "is_training", "flag")


def set_mode(model: nn.Module, training: bool) -> None:
    """Do as ``model.train(training)`` does, but call no ``train`` that has another meaning."""
    if all(_sets_mode(type(module).train) for module in model.modules()):
        with suppress(NotImplementedError):  # an exported program has no modes
            model.train(training)
        return
    model.training = training
    for child in model.children():
        set_mode(child, training)


@cache
def _sets_mode(train: Callable[..., Any]) -> bool:
    """In some toolkits, such as YOLO's, ``train`` starts a training job."""
    _, *parameters = signature(train).parameters.values()
    if not parameters:
        return False
    first, *others = parameters
    is_flag = isinstance(first.default, bool) or first.annotation in (bool, "bool")
    needs_more = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in others)
    is_mode = is_flag or first.kind is first.VAR_POSITIONAL or first.name in MODE_NAMES
    return is_mode and not needs_more


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Set modes through ``train()``, where layers fold weights or drop caches. Parents first."""
    for module, training in modes.items():
        if getattr(module, "training", training) != training:  # frozen TorchScript has no mode
            set_mode(module, training)


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Restore each module's own mode: ``model.train()`` alone would unfreeze a frozen BatchNorm."""
    modes = {module: getattr(module, "training", False) for module in all_modules(model)}
    try:
        yield list(modes)
    finally:
        set_modes(modes)


@contextmanager
def eval_mode(
    model: nn.Module, *, keep_modes: bool = False, restores_tensors: bool = True
) -> Iterator[None]:
    """Hold the model in eval mode, with autograd on and the caller's autocast off.

    Weights keep their ``requires_grad``, on which some forward and backward passes rely, and
    afterwards have the gradients that they had before.

    Args:
        model: The user's model.
        keep_modes: Leave each module in its own train or eval mode.
        restores_tensors: Also undo what calls write to weights and buffers, which takes a copy
            of them all.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for kind in {"cpu", "cuda", device_of(model, HOST).type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                undo.callback(torch.set_autocast_enabled, kind, True)
                torch.set_autocast_enabled(kind, False)
        # Autocast would keep weights that were cast without a graph for the caller's next step.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        modules = undo.enter_context(modes_restored(model))
        if not keep_modes:
            set_modes(dict.fromkeys(modules, False))
        for module in modules:
            _prepare_for_autograd(module, undo)
        if restores_tensors:
            undo.enter_context(tensors_restored(model))
        yield


def _prepare_for_autograd(module: nn.Module, undo: ExitStack) -> None:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is None:
            continue
        if nn.parameter.is_lazy(tensor):
            raise InputError(
                "A lazy layer of the model has no weights yet. Load them, or call it once."
            )
        is_weight = name in module._parameters
        if tensor.is_inference():  # which autograd refuses to keep
            twin = tensor.detach().clone()
            change(module, name, nn.Parameter(twin, False) if is_weight else twin, undo)
        elif is_weight:
            change(tensor, "grad", None, undo)


@contextmanager
def tensors_restored(model: nn.Module) -> Iterator[None]:
    """Undo whatever the model's calls write to its weights and buffers."""
    with ExitStack() as undo:
        for module in all_modules(model):
            buffers = dict(module.named_buffers(recurse=False))
            weights = list(module.parameters(recurse=False))
            # The caller's pending backward pass may hold a buffer, so the model gets a copy.
            for name, buffer in buffers.items():
                change(module, name, buffer.clone(), undo)
            for weight in weights:
                undo.callback(weight.data.copy_, weight.detach().clone())
            if buffers or weights:
                undo.callback(_forget_with_tensors, module, dict(vars(module)), _versions(module))
        yield


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    own = (*module.buffers(recurse=False), *module.parameters(recurse=False))
    return [(id(tensor), tensor._version) for tensor in own]


def _forget_with_tensors(
    module: nn.Module, attributes: dict[str, Any], versions: list[tuple[int, int]]
) -> None:
    """A cache's length, or a flag that says "initialised", must go back with what it describes."""
    if _versions(module) != versions:
        vars(module).update(attributes)


def change(owner: object, name: str, value: object, undo: ExitStack) -> None:
    """Set an attribute until ``undo`` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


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
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Seed the global generators. Call it inside ``seeded``, which restores the caller's state."""
    seed = int(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def new_seed() -> int:
    """Return a seed drawn from torch's global generator."""
    return int(torch.randint(2**31, (), device="cpu"))


def random_state(device: torch.device) -> bytes:
    """Return a value that changes whenever something draws from a global generator."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return pickle.dumps((random.getstate(), np.random.get_state(), [s.numpy() for s in states]))
