"""What the attacker wants, as the user says it."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.checks import as_tensor, checked_labels, require_count
from fw_plugins.errors import InputError
from fw_plugins.problem.goals import AvoidRejection, Goal, LeaveTop, Misclassify, ReachClass


@dataclass(frozen=True, kw_only=True, eq=False)
class Aim:
    targets: Any = field(default=None, repr=False)
    """The class that the attacker must reach: one for all samples, or one for each."""
    top_k: int = 1
    """A sample is right while its label is among so many of the highest scores."""
    reject: int | None = None
    """Pushing a sample into this class is no success."""

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        if self.reject is not None:
            require_count("reject", self.reject, 0)
        if self.top_k > 1 and (self.targets is not None or self.reject is not None):
            raise InputError(
                "top_k goes with neither targets nor reject. Evaluate each on its own."
            )

    @property
    def is_plain(self) -> bool:
        return self.targets is None and self.top_k == 1 and self.reject is None

    def check(self, count: int | None, classes: int) -> None:
        if self.top_k >= classes or (self.reject or 0) >= classes:
            raise InputError(f"The model has {classes} classes, so top_k and reject must be less.")
        if self.targets is None:
            return
        given = torch.atleast_1d(as_tensor("targets", self.targets))
        if len(given) not in (1, count):
            raise InputError(
                f"There are {len(given)} targets for {count or 'an unknown number of'} samples. "
                "Give one class, or data with a length and one class for each sample."
            )
        if given.dtype == torch.bool or given.ndim > 1:
            raise InputError("targets must be class indices: one, or one for each sample.")
        if (
            checked_labels(given, len(given), classes)
            == (-1 if self.reject is None else self.reject)
        ).any():
            raise InputError("A target is the reject class, which is no success. Choose another.")

    def goal(self, labels: Tensor, classes: int, first: int) -> Goal:
        """For the samples from position ``first`` on."""
        if self.targets is not None:
            given = as_tensor("targets", self.targets).flatten().to(labels)
            chosen = given.expand_as(labels) if len(given) == 1 else given[first:][: len(labels)]
            return ReachClass(labels, classes, chosen=chosen.clone())
        if self.reject is not None:
            return AvoidRejection(labels, classes, reject=torch.full_like(labels, self.reject))
        return (
            Misclassify(labels, classes)
            if self.top_k == 1
            else LeaveTop(labels, classes, k=self.top_k)
        )

    def words(self) -> list[str]:
        found = [f"top-{self.top_k}"] * (self.top_k > 1)
        if self.targets is not None:
            given = as_tensor("targets", self.targets).long()
            is_one = given.numel() == 1
            found.append(
                f"towards class {int(given)}" if is_one else f"chosen targets {mark(given)}"
            )
        return found + [f"class {self.reject} rejects"] * (self.reject is not None)


def mark(values: Tensor) -> str:
    """Enough to tell one table of targets or scales from another."""
    return f"#{zlib.crc32(repr(values.tolist()).encode()):08x}"
