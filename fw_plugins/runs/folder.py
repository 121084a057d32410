"""A run folder, which keeps the identity and the finished work of an evaluation or a training run.

::

    run.json    the identity, and the growth that is under way
    chunks/     an evaluation's finished chunks, and the states of those being attacked
    growth/     the chunks of that growth, which replace the others once all are finished
    last.pt, best.pt, history.json    a training run's checkpoints and epochs
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fw_plugins.core import distributed
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.records import SHOWN
from fw_plugins.runs import format
from fw_plugins.runs.format import PARTIAL, Manifest, StoredChunk
from fw_plugins.runs.identity import Digest, as_stored

MANIFEST, HISTORY, LOCK = "run.json", "history.json", ".lock"
CHUNKS, GROWTH = "chunks", "growth"


class RunFolder:
    """The folder of one run. One process owns it at a time, and no file is ever half written.

    Args:
        path: The folder, which need not exist yet.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)

    # Identity

    @property
    def exists(self) -> bool:
        """Whether a run has begun in the folder."""
        return (self.path / MANIFEST).is_file()

    @property
    def identity(self) -> dict[str, Any]:
        """The settings and fingerprints of the run, or nothing if none has begun."""
        return dict(self.manifest().identity) if self.exists else {}

    def manifest(self) -> Manifest:
        """Return the content of ``run.json``, in today's format.

        Raises:
            InputError: If the folder holds no run, or that file is damaged or too new.
        """
        if not self.exists:
            raise InputError(
                f"{self.path} is not a run folder. Give the path that was passed as --out."
            )
        return format.read_manifest(self.path / MANIFEST)

    def save_manifest(self, manifest: Manifest) -> None:
        """Replace ``run.json``. All ranks must call this, and the first one writes."""
        if distributed.rank() == 0:
            format.write_manifest(self.path / MANIFEST, manifest)
        distributed.gather(None)

    @contextmanager
    def lock(self, first: Manifest) -> Iterator[Manifest]:
        """Own the folder, and yield its manifest. An empty folder gets ``first`` as its own.

        Raises:
            InputError: If the folder holds other files, or is in use.
        """
        distributed.require_equal(as_stored(first.identity))
        with ExitStack() as held:
            outcome: Manifest | Exception = first
            if distributed.rank() == 0:
                try:
                    outcome = self._locked(first, held)
                except (OSError, ValueError) as error:  # the other ranks must stop too
                    outcome = error
            outcome = distributed.gather(outcome)[0]
            if isinstance(outcome, Exception):
                raise outcome
            if not all(distributed.gather(self.exists)):
                raise InputError(
                    f"Some ranks cannot see {self.path}. Put it on a disk that all share."
                )
            yield outcome

    def _locked(self, first: Manifest, held: ExitStack) -> Manifest:
        if not self.exists:
            self._require_empty()
        try:
            held.enter_context(FileLock(self.path / LOCK, timeout=0))
        except Timeout:
            raise InputError(
                f"Another process is using {self.path}. Wait for it to end, or choose another "
                "folder."
            ) from None
        if not self.exists:
            format.write_manifest(self.path / MANIFEST, first)
        return self.manifest()

    def _require_empty(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if {path.name for path in self.path.iterdir()} - {LOCK, MANIFEST + PARTIAL}:
            raise InputError(
                f"{self.path} already holds other files. Choose a new or empty folder."
            )

    # An evaluation's chunks

    def load_evaluation(self, *, examples: bool) -> Evaluation:
        """Return the finished evaluation. Without ``examples``, ``adversarial`` has no columns."""
        return Evaluation.join(list(self.results(examples=examples)))

    def results(self, *, examples: bool) -> Iterator[Evaluation]:
        """Yield the result of each chunk of the finished evaluation.

        Raises:
            InputError: If a chunk is unfinished, since the rest would give a figure for other data.
        """
        manifest = self.manifest()
        if manifest.identity["kind"] != "evaluation":
            raise InputError(f"{self.path} holds a training run. Give the folder of an evaluation.")
        paths = [self.finished_chunk(manifest, number) for number in chunk_numbers(manifest)]
        finished = [path for path in paths if path is not None]
        if len(finished) < len(paths):
            raise InputError(
                f"{self.path} holds {len(finished)} of {len(paths)} chunks. Repeat its command to "
                "finish."
            )
        wanted = SHOWN
        for path in finished:
            result = format.read_chunk(
                path, manifest.record, examples=examples, shown=wanted
            ).result
            wanted -= len(result.source.shown)
            yield result

    def stored_chunks(self, manifest: Manifest, number: int) -> list[tuple[Path, StoredChunk]]:
        """Return each finished version of a chunk without its examples, the latest first.

        Raises:
            InputError: If one was copied from another folder, or from another place in this one.
        """
        found = []
        for path in (self._chunk_path(place, number) for place in (GROWTH, CHUNKS)):
            if path.exists():
                chunk = format.read_chunk(path, manifest.record, examples=False)
                if (chunk.run, chunk.number) != (manifest.id, number):
                    raise InputError(
                        f"{path} belongs to another run, or to other samples. Delete it, and "
                        "repeat the run's command."
                    )
                found.append((path, chunk))
        return found

    def finished_chunk(self, manifest: Manifest, number: int) -> Path | None:
        """Return the file that answers ``manifest`` for a chunk, or None if there is none yet."""
        versions = self.stored_chunks(manifest, number)
        return next((path for path, chunk in versions if answers(chunk, manifest, number)), None)

    def save_chunk(
        self, manifest: Manifest, number: int, result: Evaluation, *, is_growth: bool = False
    ) -> None:
        """Keep a finished chunk. That of a growth waits beside the chunk that it will replace."""
        path = self.finished_chunk(manifest, number)  # to which only comparisons were added
        path = path or self._chunk_path(GROWTH if is_growth else CHUNKS, number)
        path.parent.mkdir(exist_ok=True)
        format.write_chunk(path, _stamped(result, manifest, number))

    def save_state(
        self, manifest: Manifest, number: int, so_far: Evaluation, state: dict[str, Any]
    ) -> None:
        """Keep the verdicts so far and the ensemble's state, for a chunk that is being attacked."""
        (self.path / CHUNKS).mkdir(exist_ok=True)
        chunk = replace(_stamped(so_far, manifest, number), state=state)
        format.write_state(self._state_path(number), chunk)

    def load_state(self, manifest: Manifest, number: int) -> StoredChunk | None:
        """Return what ``save_state`` kept. It holds little work, so a damaged one is dropped."""
        with suppress(InputError):
            chunk = format.read_state(self._state_path(number), manifest.record)
            return chunk if (chunk.run, chunk.number) == (manifest.id, number) else None
        return None

    def drop_state(self, number: int) -> None:
        """Delete what ``save_state`` kept, once the search that it belongs to has ended."""
        self._state_path(number).unlink(missing_ok=True)

    def settle(self, manifest: Manifest) -> None:
        """Move the chunks of a finished growth into place. A kill at any point loses nothing."""
        if distributed.rank() == 0 and manifest.growth is None and (self.path / GROWTH).exists():
            (self.path / CHUNKS).mkdir(exist_ok=True)
            for number in chunk_numbers(manifest):
                if (path := self.finished_chunk(manifest, number)) is not None:
                    path.replace(self._chunk_path(CHUNKS, number))
            shutil.rmtree(self.path / GROWTH)
        distributed.gather(None)

    def save_evaluation(self, result: Evaluation) -> None:
        """Write a result from memory as a run of one chunk. One rank may do so alone.

        Raises:
            InputError: If the folder holds anything but this same result.
        """
        own = Digest.of([result.labels, result.unbroken_radii, result.adversarial, result.margin])
        if not (self.exists and self.manifest().id == own):
            self._require_empty()
        identity = {**result.record.identity, "chunk_size": len(result)}
        manifest = Manifest(**vars(replace(result.record, identity=identity)), id=own)
        format.write_manifest(self.path / MANIFEST, manifest)
        self.save_chunk(manifest, 0, result)

    def _chunk_path(self, place: str, number: int) -> Path:
        return self.path / place / f"{number:06}.safetensors"

    def _state_path(self, number: int) -> Path:
        return self._chunk_path(CHUNKS, number).with_suffix(".state")

    # A training run's checkpoints

    def save_checkpoint(self, name: str, state: Mapping[str, Any]) -> None:
        """Write tensors and plain values to the file ``name``."""
        format.write_torch(self.path / name, state)

    def load_checkpoint(self, name: str) -> dict[str, Any] | None:
        """Return the checkpoint ``name`` in today's format, or None if there is none."""
        path = self.path / name
        return format.read_torch(path, "checkpoint") if path.exists() else None

    def save_history(self, history: Mapping[str, Any]) -> None:
        """Write the record of the epochs."""
        format.write_json(self.path / HISTORY, history)

    def load_history(self) -> dict[str, Any] | None:
        """Return the record of the epochs in today's format, or None if there is none."""
        path = self.path / HISTORY
        return format.read_json(path, "history") if path.exists() else None


def chunk_numbers(manifest: Manifest) -> range:
    """Return the numbers of an evaluation's chunks."""
    return range(-(-manifest.identity["samples"] // manifest.identity["chunk_size"]))


def chunk_length(manifest: Manifest, number: int) -> int:
    """Return the number of samples in a chunk. The last one may be short."""
    size, samples = manifest.identity["chunk_size"], manifest.identity["samples"]
    return int(min(size, samples - number * size))


def answers(chunk: StoredChunk, manifest: Manifest, number: int) -> bool:
    """Return whether a chunk has the samples, radii, effort and search that ``manifest`` names."""
    return (
        len(chunk.result) == chunk_length(manifest, number)
        and list(chunk.result.radii) == manifest.identity["eps"]
        and chunk.effort == manifest.identity["effort"]
        and chunk.search == manifest.search
    )


def _stamped(result: Evaluation, manifest: Manifest, number: int) -> StoredChunk:
    return StoredChunk(result, manifest.id, number, manifest.identity["effort"], manifest.search)
