"""The records that a result holds beside its verdicts: of its costs, its run and its samples."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.errors import listing
from fw_plugins.evaluation.result.words import ThreatRecord
from fw_plugins.version import __version__

# The number of broken samples whose clean inputs are kept, for the report's gallery.
SHOWN = 8
# The most sample numbers that the sentence lists.
MOST_LISTED = 10
STANDARD_ATTACKS = ("apgd-ce", "apgd-t", "fab-t", "square")


@dataclass(frozen=True)
class Cost:
    """What one stage cost, and what it achieved.

    Attributes:
        passes: The samples that it sent through the model, forward or backward.
        seconds: The time that it took.
        broken: The samples whose example it found.
    """

    passes: int = 0
    seconds: float = 0.0
    broken: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.passes + other.passes, self.seconds + other.seconds, self.broken + other.broken
        )


def add_costs(accounts: Sequence[dict[str, Cost]]) -> dict[str, Cost]:
    """Return each stage's total cost over several accounts."""
    total: dict[str, Cost] = {}
    for account in accounts:
        for stage, cost in account.items():
            total[stage] = total.get(stage, Cost()) + cost
    return total


@dataclass(frozen=True)
class ClassAccuracy:
    """The accuracy on the samples of one class.

    Attributes:
        label: The class's index among the model's outputs.
        name: Its name, or its index as text.
        samples: The number of samples that have this label.
        clean_accuracy: The share of them that the model gets right without an attack.
        robust_accuracy: The share of them that no attack broke.
    """

    label: int
    name: str
    samples: int
    clean_accuracy: float
    robust_accuracy: float


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What was run, in plain values. A run folder keeps it in ``run.json``.

    Attributes:
        threat: What the attacker was allowed.
        identity: The settings and fingerprints that the figures depend on. It is empty for the
            result of a host's attack class.
        about: The user's own words for the model and the data.
        class_names: Each class's name, by its label as text.
        columns: For a table, each column as ``Column.to_json`` gives it.
        versions: The releases of fw-plugins and torch that did the work.
        device: The name of the device that did the work.
    """

    threat: ThreatRecord
    identity: Mapping[str, Any] = field(default_factory=dict)
    about: Mapping[str, str] = field(default_factory=dict)
    class_names: Mapping[str, str] = field(default_factory=dict)
    columns: Sequence[Mapping[str, Any]] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    device: str = ""


def environment(device: torch.device) -> dict[str, Any]:
    """Return the ``versions`` and the ``device`` of a record, for work that begins now."""
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return {
        "versions": {"fw-plugins": __version__, "torch": str(torch.__version__)},
        "device": name(device) if name else device.type,
    }


class Shown(NamedTuple):
    """A broken sample for the report's gallery: its row, its clean input and its example."""

    row: int
    clean: Tensor
    example: Tensor


@dataclass(frozen=True)
class Source:
    """Where a result's samples came from.

    Attributes:
        names: Each sample's file, or its row in the data.
        digests: A digest of each sample's input and label. Runs of release 0.1 have none.
        shape: The shape of one input.
        shown: The first few broken samples.
        moves: For inputs that are rows of features, 1 where an example raised a feature, -1 where
            it lowered it, and 0 elsewhere. Runs before release 0.3 have none.
        places: For images, how many of the broken samples' examples changed each pixel.
    """

    names: tuple[str, ...] = ()
    digests: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    shown: tuple[Shown, ...] = ()
    moves: Tensor | None = None
    places: Tensor | None = None

    @staticmethod
    def join(parts: Sequence["Source"]) -> "Source":
        """Return the source of consecutive chunks, taken together."""
        names: list[str] = []
        shown: list[Shown] = []
        for part in parts:
            shown += [sample._replace(row=len(names) + sample.row) for sample in part.shown]
            names += part.names
        digests = tuple(digest for part in parts for digest in part.digests)
        moves = [part.moves for part in parts if part.moves is not None]
        places = [part.places for part in parts if part.places is not None]
        return replace(
            parts[0],
            names=tuple(names),
            digests=digests if len(digests) == len(names) else (),
            shown=tuple(shown[:SHOWN]),
            moves=torch.cat(moves) if len(moves) == len(parts) else None,
            places=torch.stack(places).sum(0) if len(places) == len(parts) else None,
        )


def digests_of(clean: Tensor, labels: Tensor) -> tuple[str, ...]:
    """Return a digest of each sample's input and label, by which two runs find shared samples."""
    rows = clean.detach().cpu().contiguous().view(-1).view(torch.uint8).view(len(clean), -1).numpy()
    return tuple(
        hashlib.sha256(row.tobytes() + str(label.tolist()).encode()).hexdigest()[:16]
        for row, label in zip(rows, labels.cpu(), strict=True)
    )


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
