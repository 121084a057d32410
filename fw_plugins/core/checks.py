"""Checks on what users pass in. Each error names the cause and the remedy."""

import sys
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fw_plugins.errors import InputError, InputTypeError


def as_tensor(name: str, value: Any) -> Tensor:
    """Return a detached tensor, which may share memory with ``value``: never write to it."""
    if isinstance(value, Tensor):
        return value.detach()
    try:
        # Torch takes neither negative strides nor read-only memory.
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputTypeError(
            f"{name} must be a number, or a tensor or array of numbers, but is {value!r:.60}."
        ) from error


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}, but is {value!r}.")


def require_flag(name: str, value: object) -> None:
    """Refuse anything but True or False."""
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, but is {value!r:.60}.")


def require_number(name: str, value: object, least: float = -torch.inf) -> None:
    """Refuse anything but one real number, which may be NumPy's or a tensor's."""
    if isinstance(value, Tensor | np.ndarray) and value.shape in ((), (1,)):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"{name} must be a number, but is {value!r:.60}.")
    if isinstance(value, Integral) and abs(int(value)) > sys.float_info.max:
        raise InputError(f"{name} is beyond 1e308, the largest number. Give a smaller one.")
    if not float(value) >= least:
        raise InputError(f"{name} must be a number, at least {least:g}, but is {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything but one of the ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def checked_inputs(x: Any) -> Tensor:
    """Return a batch of finite floats as a tensor."""
    inputs = as_inputs(x)
    require_finite(inputs)
    return inputs


def as_inputs(x: Any) -> Tensor:
    """Return a batch of floats as a tensor, without waiting for a device to read its values."""
    inputs = as_tensor("x", x)
    if not inputs.is_floating_point():
        raise InputTypeError(
            f"The inputs are {inputs.dtype}, but an attack needs floats. "
            "Convert them, and divide 8-bit images by 255 if the model takes [0, 1]."
        )
    if inputs.ndim < 2:
        raise InputError(
            f"The inputs have shape {tuple(inputs.shape)}, but need (samples, features, ...). "
            "Pass a single sample as x[None]."
        )
    return inputs


def require_finite(inputs: Tensor) -> None:
    """Refuse a batch that holds NaN or infinity."""
    if inputs.numel() and not torch.stack(inputs.aminmax()).isfinite().all():
        first = int((~inputs.isfinite()).flatten(1).any(1).nonzero()[0])
        raise InputError(
            f"The inputs hold NaN or infinity, first in sample {first}. Repair or drop it."
        )


def checked_labels(y: Any, count: int, classes: int) -> Tensor:
    """Return class indices, from ``(N,)`` or ``(N, 1)`` indices or (smoothed) one-hot rows."""
    labels = as_tensor("y", y)
    if labels.ndim == 0:
        labels = labels[None]
    if len(labels) != count:
        raise InputError(f"There are {count} inputs but {len(labels)} labels. Pass one per input.")
    if labels.shape[1:] == (classes,):
        indices = leading_classes(labels, classes)
        is_top = labels.float() >= labels.float().amax(1, keepdim=True) - 1e-6
        if (tied := is_top.sum(1) > 1).any():
            raise InputError(
                f"The label of sample {int(tied.nonzero()[0])} marks several classes equally, so "
                "no prediction is the right one. Pass one class per sample."
            )
        return indices
    if labels.shape[1:] not in ((), (1,)):
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}, but the model has {classes} classes. "
            f"Pass class indices, or one-hot rows of length {classes}."
        )
    labels = labels.reshape(count)
    indices = labels.long()
    wrong = (indices < 0) | (indices >= classes)
    if labels.is_floating_point():
        wrong |= indices != labels
    if wrong.any():
        first = int(wrong.nonzero()[0])
        raise InputError(
            f"Sample {first} has the label {labels[first].item()}, but the model's classes are "
            f"0 to {classes - 1}. Map the labels to the model's classes, or drop such samples."
        )
    return indices


def leading_classes(labels: Tensor, classes: int) -> Tensor:
    """Return the likeliest class of each soft label, and labels of another form as they are."""
    if classes == 2 and labels.is_floating_point() and labels.shape[1:] in ((), (1,)):
        labels = torch.stack([1 - labels.flatten(), labels.flatten()], 1)
    if labels.shape[1:] != (classes,):
        return labels
    shares = labels.float()
    is_sound = (shares >= 0).all(1) & ((shares.sum(1) - 1).abs() < 0.01)
    if not is_sound.all():
        first = int((~is_sound).nonzero()[0])
        raise InputError(
            f"One-hot and soft labels must add up to 1, with no part negative, but those of sample "
            f"{first} add up to {shares[first].sum():.3g}, from {shares[first].min():.3g} up. "
            "Mark one class in every row, or pass indices."
        )
    return shares.argmax(1)


def broadcast(name: str, value: Tensor, shape: torch.Size) -> Tensor:
    """Return a setting expanded to the inputs' shape."""
    try:
        return value.expand(shape)
    except RuntimeError:
        raise InputError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast to the inputs' "
            f"{tuple(shape)}. Give it size 1 along each axis where it does not vary."
        ) from None
