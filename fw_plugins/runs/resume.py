"""The ensemble over a run folder: each chunk is done once, by one rank, and kept."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from fw_plugins import __version__
from fw_plugins.errors import InputError
from fw_plugins.evaluation.data import Chunk, chunks, default_chunk_size
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.group import Group
from fw_plugins.evaluation.progress import Progress
from fw_plugins.evaluation.reference import unit_radius
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.problem.devices import loading_options
from fw_plugins.problem.domain import Domain
from fw_plugins.runs import ranks, states
from fw_plugins.runs.chunks import CHUNKS, chunk_path, read_chunk, write_chunk
from fw_plugins.runs.fingerprints import code_fingerprint, member_fingerprint, weights_fingerprint
from fw_plugins.runs.inspection import Inspection, inspect
from fw_plugins.runs.recheck import OtherAnswersError, Recheck, first_answers
from fw_plugins.runs.store import claimed

SECONDS_BETWEEN_SAVES = 60.0


class _Folder:
    """Keeps finished chunks, and now and then the state of those in flight."""

    def __init__(self, path: Path, run: str | None, recheck: Recheck, data: Any) -> None:
        self.path, self.run, self.recheck = path, run, recheck
        self.name = name if callable(name := getattr(data, "name", None)) else str
        self._saved_at = time.monotonic()

    def restore(self, group: Group) -> None:
        """A state is scratch: if it is damaged or another release's, its chunk starts afresh."""
        stored: dict[str, Any] = {}
        with suppress(InputError):
            stored = states.load(self._state_path(group.chunk))
        if stored.get("owner") == self._owner(group.chunk):
            group.restore(stored["group"])
            if not self.recheck.agrees(group.chunk.x, group.result(())):
                raise OtherAnswersError(self.path)

    def save(self, groups: list[Group]) -> None:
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
        return [self.run, chunk.number, __version__]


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
        **{
            name: getattr(ensemble, name)
            for name in ("norm", "effort", "seed", "levels", "precision")
        },
        **ensemble.scales(),
        "members": [member_fingerprint(member) for member in ensemble.members],
        "chunk_size": chunk_size,
    }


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
    seen = inspect(ensemble, module, data, workers=workers, **options)
    if ensemble.effort == "reference":
        unit_radius(Domain(ensemble, seen.first, seen.first.device).around())
    size = ensemble.chunk_size or default_chunk_size(seen.first[0])
    identity = _identity(ensemble, module, seen, size)
    names = getattr(data, "class_names", dict(enumerate(getattr(data, "classes", ()))))
    with ensemble.probing(module, seen.first) as model:
        answers, loading = first_answers(model, seen.first), loading_options(model.device, workers)
        details = {
            "id": uuid.uuid4().hex,
            "about": dict(about),
            "class_names": names,
            "probe": answers,
        }

        def own_share(numbers: list[int]) -> Iterator[Chunk]:
            wanted = set(numbers[ranks.rank() :: ranks.count()]).__contains__
            return chunks(data, size, wanted, ensemble.seed, **loading)

        with claimed(folder, identity, model.device, **details) as manifest:
            (folder / CHUNKS).mkdir(exist_ok=True)
            numbers = range(-(-seen.samples // size))
            done = ranks.gather([n for n in numbers if chunk_path(folder, n).exists()])[0]
            recheck = Recheck(model, manifest["probe"], answers)
            is_same = recheck.agrees_at_first() and all(
                recheck.agrees(
                    chunk.x, read_chunk(chunk_path(folder, chunk.number), examples=True).result
                )
                for chunk in own_share(done)
            )
            if not all(ranks.gather(is_same)):
                raise OtherAnswersError(folder)
            progress = Progress(
                seen.samples,
                shown=ensemble.progress and ranks.rank() == 0,
                done=sum(min(size, seen.samples - n * size) for n in done),
                weight=ranks.count(),
            )
            with progress.bar:
                missing = own_share(sorted(set(numbers) - set(done)))
                ensemble.run(
                    model, missing, _Folder(folder, manifest.get("id"), recheck, data), progress
                )
            ranks.gather(None)
            yield
