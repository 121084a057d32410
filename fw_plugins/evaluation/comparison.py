"""The record of the real AutoAttack's run beside the ensemble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.errors import listing

# The most sample numbers that the sentence lists.
MOST_LISTED = 10
STANDARD_ATTACKS = ("apgd-ce", "apgd-t", "fab-t", "square")


@dataclass(frozen=True)
class AutoAttackComparison:
    """What AutoAttack and the ensemble each achieved alone on the first samples.

    Both ran at the largest radius. ``str()`` gives the comparison as sentences for a paper.

    Attributes:
        robust: For each compared sample, whether it is still right after AutoAttack alone.
        ours: The same after the ensemble alone, before AutoAttack's examples were counted.
        passes: AutoAttack's passes through the model, forward and backward.
        seconds: AutoAttack's time.
        our_passes: The ensemble's passes. Samples share their batches, so where only a part of a
            chunk is compared, this is the part's share of the chunk's cost.
        our_seconds: The ensemble's time, shared out in the same way.
        attacks: The attacks that AutoAttack consisted of. They are not the standard four if the
            model is randomised, has no gradient, or has fewer than four classes.
    """

    robust: Tensor
    ours: Tensor
    passes: int
    seconds: float
    our_passes: int
    our_seconds: float
    attacks: tuple[str, ...] = STANDARD_ATTACKS

    def __len__(self) -> int:
        return len(self.robust)

    @property
    def only_autoattack_broke(self) -> list[int]:
        """The positions of the samples that AutoAttack broke and the ensemble did not."""
        return indices(self.ours & ~self.robust).tolist()

    @property
    def only_we_broke(self) -> list[int]:
        """The positions of the samples that the ensemble broke and AutoAttack did not."""
        return indices(self.robust & ~self.ours).tolist()

    @classmethod
    def join(cls, parts: Sequence["AutoAttackComparison | None"]) -> "AutoAttackComparison | None":
        """Join the comparisons of consecutive chunks, or return None if no chunk has one."""
        known = [part for part in parts if part is not None]
        if not known:
            return None
        return cls(
            robust=torch.cat([part.robust for part in known]),
            ours=torch.cat([part.ours for part in known]),
            passes=sum(part.passes for part in known),
            seconds=sum(part.seconds for part in known),
            our_passes=sum(part.our_passes for part in known),
            our_seconds=sum(part.our_seconds for part in known),
            attacks=max((part.attacks for part in known), key=len),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that JSON can hold."""
        lists = {"robust": self.robust.tolist(), "ours": self.ours.tolist()}
        return vars(self) | lists | {"attacks": list(self.attacks)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "AutoAttackComparison":
        """Undo ``to_dict``."""
        fields = {**stored, "attacks": tuple(stored["attacks"])}
        for name in ("robust", "ours"):
            fields[name] = torch.tensor(stored[name], dtype=torch.bool, device="cpu")
        return cls(**fields)

    def __str__(self) -> str:
        theirs, ours = self.only_autoattack_broke, self.only_we_broke
        difference = "Both broke the same samples."
        if theirs or ours:
            difference = f"Only AutoAttack broke {_listed(theirs)}. Only we broke {_listed(ours)}."
        if theirs:
            difference += " AutoAttack's examples count in the robust accuracy."
        name = "AutoAttack"
        if self.attacks not in ((), STANDARD_ATTACKS):
            name += f" (as far as it applies: {', '.join(self.attacks)})"
        return (
            f"Of the first {len(self):,} sample{'s' * (len(self) != 1)}, {name} left "
            f"{int(self.robust.sum()):,} unbroken in {self.passes:,} passes "
            f"({self.seconds:,.1f} s), and fw-plugins left {int(self.ours.sum()):,} in "
            f"{self.our_passes:,} passes ({self.our_seconds:,.1f} s). {difference}"
        )


def _listed(samples: list[int]) -> str:
    if not samples:
        return "none"
    return f"sample{'s' * (len(samples) > 1)} {listing(samples, MOST_LISTED)}"
