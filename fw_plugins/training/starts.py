"""Warm starts: each sample's attack begins where its attack of the epoch before ended.

Perturbations transfer between epochs, so the steps of successive epochs add up (Zheng et al.,
"Efficient Adversarial Training with Transferable Adversarial Examples", 2020). A loader does not
say which samples a batch holds, so a sample is known by a hash of its values. One that the loader
changes at random is never recognised, and starts at a random vertex.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, upload

# A sample's hash reads about this many of its values.
HASHED_VALUES = 1024
# Perturbations are kept in one byte for each value, up to this size for an epoch.
MOST_BYTES = 2**28
LEVELS = 127


@dataclass(frozen=True)
class WarmStart:
    """Where the attack on a batch begins.

    Attributes:
        is_known: ``[B, 1]``: whether the sample has been attacked before.
        moves: ``[B, D]``: its last perturbation if so, in units of eps.
    """

    is_known: Tensor
    moves: Tensor


class WarmStarts:
    """The last epoch's perturbations, and this epoch's so far. Only ``end_epoch`` waits.

    Attributes:
        is_useful: False once a whole epoch has shown no sample of the one before.
    """

    def __init__(self) -> None:
        self.is_useful = True
        self._keys: Tensor | None = None
        """In ascending order."""
        self._moves: Tensor | None = None
        self._new: list[tuple[Tensor, Tensor]] = []
        self._new_bytes = 0
        self._known: list[Tensor] = []
        self._batch_keys = torch.empty(0)
        self._factors: Tensor | None = None

    def _keys_of(self, x: Tensor) -> Tensor:
        """Return a hash of each sample, which does not depend on the rest of the batch."""
        flat = x.flatten(1)
        bits = flat[:, :: max(flat.shape[1] // HASHED_VALUES, 1)].float().view(torch.int32)
        factors = self._factors
        if factors is None or (factors.shape, factors.device) != (bits.shape[1:], bits.device):
            generator = torch.Generator().manual_seed(0)
            drawn = torch.randint(2**62, bits.shape[1:], generator=generator, device=HOST)
            factors = self._factors = upload(drawn, bits.device)
        return (bits * factors).sum(1)

    def start(self, x: Tensor) -> WarmStart | None:
        """Return where the attack on a batch begins, or None if no epoch is over yet."""
        keys = self._batch_keys = self._keys_of(x)
        if self._keys is None or self._moves is None or self._moves.shape[1] != x[0].numel():
            return None
        self._keys, self._moves = upload(self._keys, keys.device), upload(self._moves, keys.device)
        rows = torch.searchsorted(self._keys[:-1], keys)
        is_known = self._keys.index_select(0, rows) == keys
        self._known.append(is_known)
        return WarmStart(is_known[:, None], self._moves.index_select(0, rows) / LEVELS)

    def keep(self, moves: Tensor) -> None:
        """Keep that batch's ``[B, D]`` perturbations, in units of eps, for the next epoch."""
        if self._new and self._new[0][1].shape[1] != moves.shape[1]:
            return
        if self._new_bytes + moves.numel() <= MOST_BYTES:
            self._new.append((self._batch_keys, (moves * LEVELS).to(torch.int8)))
            self._new_bytes += moves.numel()

    def end_epoch(self) -> None:
        """Let this epoch's perturbations take the place of the last one's."""
        known, self._known = self._known, []
        if known and not torch.cat(known).any():
            self.load_state_dict({"keys": None, "moves": None, "is_useful": False})
        if self._new:
            self._moves = None  # to make room
            keys, moves = (torch.cat(parts) for parts in zip(*self._new, strict=True))
            self._new, self._new_bytes = [], 0
            self._keys, order = keys.sort(stable=True)
            self._moves = moves.index_select(0, order)

    def state_dict(self) -> dict[str, Any]:
        """Return the last whole epoch's perturbations."""
        return {"keys": self._keys, "moves": self._moves, "is_useful": self.is_useful}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self._keys, self._moves = state["keys"], state["moves"]
        self.is_useful = state["is_useful"]
        self._new, self._new_bytes, self._known = [], 0, []
