"""What a result keeps of its data and its settings, so that it can be shown, saved and compared."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

# The number of broken samples whose clean inputs are kept, for the report's gallery.
SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What was run, in plain values. A run folder keeps it in ``run.json``.

    Attributes:
        identity: The settings and fingerprints that the figures depend on.
        about: The user's own words for the model and the data.
        class_names: Each class's name, by its label as text.
        eps_texts: Radii as they were typed, such as "1/10", by the ``repr`` of their value.
        goal_words: What the attacker must achieve, if not just any wrong answer.
        scale_words: How far each feature may move, if the features have scales.
        scales: For a table, each column's scale by its name.
        columns: For a table, each column as ``Column.to_json`` gives it.
        versions: The releases of fw-plugins and torch that did the work.
        device: The name of the device that did the work.
    """

    identity: Mapping[str, Any] = field(default_factory=dict)
    about: Mapping[str, str] = field(default_factory=dict)
    class_names: Mapping[str, str] = field(default_factory=dict)
    eps_texts: Mapping[str, str] = field(default_factory=dict)
    goal_words: str = ""
    scale_words: str = ""
    scales: Mapping[str, float] = field(default_factory=dict)
    columns: Sequence[Mapping[str, Any]] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    device: str = ""

    # The fields that no figure depends on, and that a later start may therefore change.
    WORDS: ClassVar = ("about", "class_names", "eps_texts", "goal_words", "columns")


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
        setup: The run's settings. It is empty for the result of a host's attack class.
    """

    names: tuple[str, ...] = ()
    digests: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    shown: tuple[Shown, ...] = ()
    moves: Tensor | None = None
    places: Tensor | None = None
    setup: RunRecord = field(default_factory=RunRecord)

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


def moves_of(clean: Tensor, examples: Tensor) -> Tensor | None:
    """Return ``Source.moves`` for these samples."""
    if clean.ndim != 2:
        return None
    return (examples.cpu() - clean.cpu()).sign().to(torch.int8)


def places_of(clean: Tensor, examples: Tensor, broken: Tensor) -> Tensor | None:
    """Return ``Source.places`` for these samples."""
    if not is_image(clean.shape[1:]):
        return None
    is_changed = (examples.to(clean.device) != clean).any(1).cpu()
    return is_changed[broken.cpu()].sum(0)


def is_image(shape: Sequence[int]) -> bool:
    """Return whether one input of this shape is a grey or colour image."""
    return len(shape) == 3 and shape[0] in (1, 3)
