"""Side inputs: a model's further arguments, which follow their samples and are never changed."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import HOST
from fw_plugins.core.rows import layout
from fw_plugins.errors import InputError, InputTypeError

GivenSideInputs = Mapping[str, Any]
"""As the user gives them: by name, a tensor, an array or a list with a row for each sample."""


@dataclass(frozen=True)
class SideInputs:
    """One side input and the rest, as a record with a row for each sample.

    Attributes:
        name: The argument's name.
        values: Its rows, or for a list their positions in ``items``.
        items: Returns the list's item at a position. None for a tensor.
        rest: The further side inputs.
    """

    name: str
    values: Tensor
    items: Callable[[int], Any] | None = None
    rest: "SideInputs | None" = None

    @classmethod
    def of(cls, given: GivenSideInputs | None, count: int) -> "SideInputs | None":
        """Return the record for ``count`` samples, on the host, or None if none is given."""
        record = None
        for name, rows in reversed(checked_side_inputs(given, count).items()):
            if isinstance(rows, Tensor):
                record = cls(name, rows.to(HOST), None, record)
            else:
                record = cls(name, torch.arange(count, device=HOST), rows.__getitem__, record)
        return record

    @property
    def form(self) -> Hashable:
        """What other samples' side inputs for the same model have in common with these."""
        return self.name, layout(self.values), self.items is None, self.rest and self.rest.form

    def arguments(self) -> dict[str, Any]:
        """Return the arguments for the model. They are copies, which it may change."""
        own = (
            self.values.clone()
            if self.items is None
            else [deepcopy(self.items(row)) for row in self.values.tolist()]
        )
        return {self.name: own} | ({} if self.rest is None else self.rest.arguments())


def checked_side_inputs(
    given: GivenSideInputs | None, count: int | None
) -> dict[str, Tensor | list[Any]]:
    """Return side inputs as tensors and lists.

    Raises:
        InputError: If they have no names, or one lacks a row for each of ``count`` samples.
    """
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputTypeError(
            "side_inputs must name the model's arguments, as in {'attention_mask': mask}."
        )
    checked: dict[str, Tensor | list[Any]] = {}
    for name, rows in given.items():
        is_array = isinstance(rows, Tensor) or (
            isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"
        )
        has_rows = rows.ndim > 0 if is_array else isinstance(rows, list | tuple | np.ndarray)
        if not has_rows or count not in (None, len(rows)):
            raise InputError(
                f"The side input {name!r} needs a row for each of the {count} samples, but "
                f"{f'has {len(rows)}' if has_rows else f'is {rows!r:.40}'}. Bind an argument "
                "that is the same for all samples with functools.partial."
            )
        checked[name] = as_tensor(name, rows) if is_array else list(rows)
    return checked


def content_digest(value: object) -> bytes:
    """Return a digest of a label or a side input of any form, which is the same in any process."""
    leaves, form = tree_flatten(value)
    digest = hashlib.sha256(str(form).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            leaf = (
                leaf.shape,
                leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes(),
            )
        digest.update(
            repr(leaf).encode() if isinstance(leaf, str | Real | tuple) else cloudpickle.dumps(leaf)
        )
    return digest.digest()
