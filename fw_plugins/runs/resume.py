"""The ensemble over a run folder: each chunk is done once, by one rank, and kept."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from fw_plugins.core import distributed
from fw_plugins.core.devices import loading_options
from fw_plugins.data.chunks import Chunk, chunks, default_chunk_size
from fw_plugins.errors import InputError
from fw_plugins.evaluation.chunk_run import ChunkRun
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.external import autoattack_radius
from fw_plugins.evaluation.progress import Progress
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.runs import states
from fw_plugins.runs.chunks import CHUNKS, chunk_path, is_finished, read_chunk, write_chunk
from fw_plugins.runs.fingerprints import code_fingerprint, member_fingerprint, weights_fingerprint
from fw_plugins.runs.growth import before_growth, stored_identity
from fw_plugins.runs.inspection import Inspection, inspect
from fw_plugins.runs.recheck import OtherAnswersError, Recheck, first_answers
from fw_plugins.runs.store import MANIFEST, lock, write_json
from fw_plugins.version import __version__

SECONDS_BETWEEN_SAVES = 60.0


class _Folder:
    """Keeps finished chunks, and now and then the state of those in flight."""

    def __init__(self, path: Path, manifest: dict[str, Any], recheck: Recheck, data: Any) -> None:
        self.path, self.run, self.recheck = path, manifest.get("id"), recheck
        self.identity = manifest["identity"]
        self.name = name if callable(name := getattr(data, "name", None)) else str
        self._saved_at = time.monotonic()

    def restore(self, group: ChunkRun) -> None:
        """A state is scratch: if it is damaged or another release's, its chunk starts afresh."""
        if (path := chunk_path(self.path, group.chunk.number)).exists():  # the run has grown
            earlier = read_chunk(path, examples=True)
            group.start_from(earlier.result, trusted=earlier.has_the_effort)
        stored: dict[str, Any] = {}
        with suppress(InputError):
            stored = states.load(self._state_path(group.chunk))
        if stored.get("owner") == self._owner(group.chunk):
            group.restore(stored["group"])
            if not self.recheck.agrees(group.chunk, group.result()):
                raise OtherAnswersError(self.path)

    def save(self, groups: list[ChunkRun]) -> None:
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            for group in (group for group in groups if group.has_begun):
                state = {"owner": self._owner(group.chunk), "group": group.state()}
                states.save(self._state_path(group.chunk), state)
            self._saved_at = time.monotonic()

    def finish(self, chunk: Chunk, result: Evaluation) -> None:
        names = [self.name(chunk.first + row) for row in range(len(result))]
        write_chunk(chunk_path(self.path, chunk.number), self.run, result, chunk.x, names)
        self._state_path(chunk).unlink(missing_ok=True)

    def _state_path(self, chunk: Chunk) -> Path:
        return chunk_path(self.path, chunk.number).with_suffix(".state")

    def _owner(self, chunk: Chunk) -> list[Any]:
        extent = len(chunk.x), list(self.identity["eps"]), self.identity["effort"]
        return [self.run, chunk.number, __version__, *extent]


def _identity(
    ensemble: Ensemble, model: nn.Module, seen: Inspection, chunk_size: int
) -> dict[str, Any]:
    return {
        "kind": "evaluation",
        "model weights": weights_fingerprint(model),
        "model code": code_fingerprint(model),
        "samples": seen.samples,
        "data": seen.fingerprint,
        "eps": ensemble.radii,
        "norm": ensemble.threat.norm,
        "levels": ensemble.threat.levels,
        **{name: getattr(ensemble, name) for name in ("effort", "seed", "precision")},
        "other norms": ensemble.other_norms or None,
        "threat": ensemble.variant or None,
        **ensemble.threat.scales(),
        "members": [member_fingerprint(member) for member in ensemble.members],
        "chunk_size": chunk_size,
    }


def _grown(
    folder: Path, manifest: dict[str, Any], identity: dict[str, Any], details: dict[str, Any]
) -> dict[str, Any]:
    """From here on the folder asks for more, and each chunk stays until its successor is whole."""
    distributed.require_equal(identity)
    old, new = manifest["identity"], json.loads(json.dumps(identity))
    if any(old.get(key) != value for key, value in new.items()):
        # Chunks of release 0.1 do not name their effort.
        manifest = {"first_effort": old["effort"], **manifest, "identity": new}
        manifest |= {"probe": details["probe"], "about": {**manifest["about"], **details["about"]}}
        if distributed.rank() == 0:
            write_json(folder / MANIFEST, manifest)
    distributed.gather(None)
    return manifest


@contextmanager
def completed(
    ensemble: Ensemble,
    module: nn.Module,
    data: Any,
    folder: Path,
    about: Mapping[str, Any],
    workers: int | None,
) -> Iterator[None]:
    """Do the chunks that ``folder`` lacks, and hold on to it while the caller reports."""
    options = {name: getattr(ensemble, name) for name in ("seed", "progress", "batch_size")}
    stored = stored_identity(folder)
    begun = stored.get("samples", 0)
    seen = inspect(ensemble.threat, module, data, workers=workers, begun=begun, **options)
    if ensemble.effort == "reference":
        autoattack_radius(ensemble.threat.around(seen.first, seen.first.device))
    size = ensemble.chunk_size or default_chunk_size(seen.first[0])
    identity = _identity(ensemble, module, seen, size)
    names = getattr(data, "class_names", dict(enumerate(getattr(data, "classes", ()))))
    with ensemble.probing(module, seen.first) as model:
        ensemble.check_counts(seen.samples, model.classes, seen.first[0])
        answers, loading = first_answers(model, seen.first), loading_options(model.device, workers)
        details = {
            "id": uuid.uuid4().hex,
            "about": dict(about),
            "class_names": names,
            "probe": answers,
        }

        def own_share(numbers: list[int]) -> Iterator[Chunk]:
            wanted = set(numbers[distributed.rank() :: distributed.count()]).__contains__
            return chunks(data, size, wanted, ensemble.seed, **loading)

        before = before_growth(identity, stored, seen.beginning)
        with lock(folder, before, model.device, **details) as manifest:
            (folder / CHUNKS).mkdir(exist_ok=True)
            numbers = range(-(-seen.samples // size))
            kept = distributed.gather([n for n in numbers if chunk_path(folder, n).exists()])[0]
            recheck = Recheck(
                model,
                ensemble.aim,
                manifest["probe"],
                first_answers(model, seen.first[: before["samples"]]),
            )
            is_same = recheck.agrees_at_first() and all(
                recheck.agrees(chunk, result)
                for chunk in own_share(kept)
                for result in [read_chunk(chunk_path(folder, chunk.number), examples=True).result]
            )
            if not all(distributed.gather(is_same)):
                raise OtherAnswersError(folder)
            manifest = _grown(folder, manifest, identity, details)
            done = distributed.gather([n for n in kept if is_finished(chunk_path(folder, n))])[0]
            progress = Progress(
                seen.samples,
                shown=ensemble.progress and distributed.rank() == 0,
                done=sum(min(size, seen.samples - n * size) for n in done),
                weight=distributed.count(),
            )
            with progress.bar:
                missing = own_share(sorted(set(numbers) - set(done)))
                ensemble.run(model, missing, _Folder(folder, manifest, recheck, data), progress)
            distributed.gather(None)
            yield
