"""An evaluation in a run folder, which resumes and grows. Each chunk is done once, by one rank.

One rule decides what is reused. A verified example is kept for as long as the model confirms it.
An "unbroken" holds only for the search that produced it: the same release, the same state of the
model, and at least the effort that is asked for. Everything else is searched again.
"""

import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from torch import nn

from fw_plugins.core import distributed
from fw_plugins.core.devices import loading_options
from fw_plugins.data.dataset import Chunk, Dataset, default_chunk_size
from fw_plugins.errors import InputError
from fw_plugins.evaluation.chunk_run import ChunkRun
from fw_plugins.evaluation.external import Member, name_of
from fw_plugins.evaluation.plan import Effort
from fw_plugins.evaluation.progress import ProgressBar
from fw_plugins.evaluation.reported import ReportedEnsemble
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.source import RunRecord, digests_of
from fw_plugins.evaluation.verdicts import BASELINES
from fw_plugins.models.model import Model
from fw_plugins.runs import fingerprint
from fw_plugins.runs.fingerprint import DataFingerprint
from fw_plugins.runs.folder import (
    GROWTH,
    RunFolder,
    answers,
    as_stored,
    chunk_length,
    chunk_numbers,
    environment,
)
from fw_plugins.runs.format import Manifest, StoredChunk, read_chunk
from fw_plugins.runs.model_state import state_fingerprint, value_fingerprint
from fw_plugins.runs.recheck import Recheck, first_answers

SECONDS_BETWEEN_SAVES = 60.0
EFFORTS = get_args(Effort)
# Why a stored "unbroken" does not hold, for each entry of a manifest's search that may differ.
OTHER_SEARCH = {
    "release": "another release of fw-plugins made it",
    "code": "another build of fw-plugins made it",
    "model": "the model's code or state has changed, or cannot be fingerprinted",
    "helpers": "a member or the surrogate has changed, or cannot be fingerprinted",
}


@contextmanager
def completed(
    folder: RunFolder,
    asked: ReportedEnsemble,
    module: nn.Module,
    data: Dataset,
    about: Mapping[str, str],
    workers: int | None,
) -> Iterator[None]:
    """Do the work that ``folder`` lacks, and own the folder while the caller writes the reports.

    Args:
        folder: The run folder, new or not.
        asked: The settings of this call. The folder keeps its own radii and baselines too.
        module: The model.
        data: The samples, which must begin with those of the folder.
        about: The user's words for the model and the data.
        workers: The processes that load images. None chooses by the device.

    Raises:
        InputError: If the folder holds a run that this one is no growth of.
    """
    ensemble = _with_stored_radii(asked, folder.identity)
    seen = fingerprint.data_fingerprint(
        ensemble.threat,
        module,
        data,
        seed=ensemble.seed,
        workers=workers,
        progress=ensemble.progress,
        batch_size=ensemble.batch_size,
        task=ensemble.task,
        begun=folder.identity.get("samples", 0),
    )
    with ensemble.probing(module, seen.first, seen.first_labels) as model:
        ensemble.check_counts(seen.samples, model, seen.first[0])
        wanted = _manifest(ensemble, module, model, data, seen, about)
        with folder.lock_or_begin(wanted) as stored:
            _require_growth(folder, stored, wanted, seen.beginning)
            folder.settle(stored)
            work = _Work(
                folder, stored, _continuing(stored, wanted), ensemble, model, data, workers
            )
            work.recheck_stored(seen)
            work.search()
            work.amend()
            yield


def _manifest(
    ensemble: ReportedEnsemble,
    module: nn.Module,
    model: Model,
    data: Dataset,
    seen: DataFingerprint,
    about: Mapping[str, str],
) -> Manifest:
    """Return the manifest that a new folder would get."""
    setup = ensemble.setup(data, seen.samples, about)
    others = {name: _fingerprint(value) for name, value in ensemble.other_settings().items()}
    identity = {
        "kind": "evaluation",
        "model weights": fingerprint.weights_fingerprint(module),
        "model code": fingerprint.code_fingerprint(module),
        "samples": seen.samples,
        "data": seen.digest,
        **setup.identity,
        "members": [_member_words(member) for member in ensemble.members],
        "other settings": others or None,
        "chunk_size": ensemble.chunk_size or default_chunk_size(seen.first[0]),
    }
    facts = environment(model.device)
    search = {
        "release": facts["versions"]["fw-plugins"],
        "code": fingerprint.search_fingerprint(),
        "model": state_fingerprint(model, seen.first) or _unknown(),
        "helpers": _fingerprint(ensemble.helpers()),
    }
    return Manifest(
        **vars(replace(setup, identity=as_stored(identity), **facts)),
        search=distributed.gather(search)[0],
        probe=first_answers(model, seen.first),
    )


def _fingerprint(value: object) -> str:
    return value_fingerprint(value) or distributed.gather(_unknown())[0]


def _unknown() -> str:
    """Return a fingerprint that equals no other, for something that has none."""
    return f"unknown {uuid.uuid4().hex}"


def _member_words(member: Member) -> str:
    """Return a member's name, with those of its settings that are plain values."""
    settings = [
        f"{name}={value}"
        for name, value in getattr(member, "__dict__", {}).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    ]
    return f"{name_of(member)}({', '.join(settings)})"


def _with_stored_radii(asked: ReportedEnsemble, stored: Mapping[str, Any]) -> ReportedEnsemble:
    """Return the settings with the folder's radii too, unless the run will be refused anyway."""
    is_same_ball = all(
        stored.get(key) == value
        for key, value in as_stored(asked.identity()).items()
        if key not in ("eps", "effort")
    )
    if asked.other_norms or not is_same_ball:
        return asked
    return asked.with_radii(sorted({*stored["eps"], *asked.radii}))


def _require_growth(
    folder: RunFolder, stored: Manifest, wanted: Manifest, beginning: str | None
) -> None:
    """Refuse a run that differs from the stored one by more than samples, radii or effort.

    ``beginning`` is the digest of as many of the samples as the stored run has.
    """
    old, new = stored.identity, dict(wanted.identity)
    if old["kind"] != "evaluation" or "data" not in old:
        held = "a saved result" if old["kind"] == "evaluation" else "a training run"
        raise InputError(f"{folder.path} holds {held}, so no evaluation resumes. Choose another.")
    if new["other norms"] and (old.get("other norms"), old["eps"]) != (
        new["other norms"],
        new["eps"],
    ):
        raise InputError(
            f"{folder.path} holds a run with other norms or radii. A union of norms can grow by "
            "samples and by effort, but its radii are fixed. Choose another folder."
        )
    if beginning is not None:
        new |= {"samples": old["samples"], "data": beginning}
    if set(old["eps"]) <= set(new["eps"]):
        new["eps"] = old["eps"]
    # The effort of another search counts for nothing, so any effort adds to it.
    if _covers(new["effort"], old["effort"]) or stored.search != wanted.search:
        new["effort"] = old["effort"]
    folder.require_identity(old, new)


def _covers(effort: str | None, other: str) -> bool:
    return effort in EFFORTS[EFFORTS.index(other) :]


def _continuing(stored: Manifest, wanted: Manifest) -> Manifest:
    """Return ``wanted`` under the folder's id, and with the words that earlier starts gave."""
    return replace(
        wanted,
        id=stored.id,
        about={**stored.about, **wanted.about},
        class_names=wanted.class_names or stored.class_names,
        eps_texts={**stored.eps_texts, **wanted.eps_texts},
    )


@dataclass
class _Work:
    """The steps from what a folder holds to what is wanted. It is the ensemble's ``Keeper``."""

    folder: RunFolder
    stored: Manifest
    wanted: Manifest
    ensemble: ReportedEnsemble
    model: Model
    data: Dataset
    workers: int | None
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def is_growth(self) -> bool:
        """Whether more is wanted than the stored manifest promises."""
        old, new = self.stored, self.wanted
        return old.search != new.search or any(
            old.identity[key] != new.identity[key] for key in ("samples", "eps", "effort")
        )

    def recheck_stored(self, seen: DataFingerprint) -> None:
        """Refuse a model that answers otherwise. Then drop what a stopped growth cannot give."""
        first = seen.first[: self.stored.identity["samples"]]
        is_same = not self._is_this_code(self.stored) or self._recheck.repeats_first_answers(first)
        numbers = [
            n for n in chunk_numbers(self.wanted) if self.folder.stored_chunks(self.stored, n)
        ]
        unusable = []
        for chunk in self._own_share(numbers):
            for path, _ in self.folder.stored_chunks(self.stored, chunk.number):
                is_of_growth = path.parent.name == GROWTH
                if is_of_growth and not self.is_growth:
                    continue  # it waits for its own command
                earlier = read_chunk(path, examples=True)
                if not is_of_growth:
                    is_same = is_same and self._is_repeated(chunk, earlier)
                elif not (self._fits(chunk, earlier) and self._is_repeated(chunk, earlier)):
                    unusable.append(path)
        if not all(distributed.gather(is_same)):
            raise InputError(
                f"{self.folder.path} holds a different run: the model now gives other answers. "
                "Restore that model to resume the run, or choose another folder."
            )
        for path in unusable:
            path.unlink()
        distributed.gather(None)

    def search(self) -> None:
        """Attack the chunks that are missing. The stored run stays readable until all are done."""
        if self.is_growth:
            self._warn_of_other_search()
            self.folder.save_manifest(replace(self.stored, growth=self.wanted))
        numbers = chunk_numbers(self.wanted)
        done = distributed.gather([n for n in numbers if self._finished(n)])[0]
        progress = ProgressBar(
            self.wanted.identity["samples"],
            shown=self.ensemble.progress and distributed.rank() == 0,
            done=sum(chunk_length(self.wanted, number) for number in done),
            weight=distributed.count(),
        )
        alone = replace(self.ensemble, baselines=False, autoattack=0)
        with progress.bar:
            alone.run(self.model, self._own_share(sorted({*numbers} - {*done})), self, progress)
        distributed.gather(None)
        final = self.wanted
        if not self.is_growth:  # only the words are new
            words = {name: getattr(final, name) for name in RunRecord.WORDS}
            final = replace(self.stored, **words)
        self.folder.save_manifest(final)
        self.folder.settle(final)

    def amend(self) -> None:
        """Add the baselines and AutoAttack to the finished chunks that lack them."""
        results = list(self.folder.results(examples=False))
        has_baselines = self.ensemble.baselines or any(
            name in part.stages for part in results for name in BASELINES
        )
        ensemble = replace(self.ensemble, baselines=has_baselines)
        size = self.wanted.identity["chunk_size"]
        lacking = [n for n, part in enumerate(results) if ensemble.would_amend(part, n * size)]
        for chunk in self._own_share(distributed.gather(lacking)[0]):
            path = self.folder.finished_chunk(self.wanted, chunk.number)
            assert path is not None
            result = read_chunk(path, examples=True).result
            result = self._with_inputs(ensemble.amend(result, self.model, chunk), chunk)
            self.folder.replace_chunk(self.wanted, chunk.number, result)
        distributed.gather(None)

    def restore(self, run: ChunkRun) -> None:
        """Give a chunk that is about to be attacked whatever the folder holds of it."""
        chunk = run.chunk
        state = self.folder.load_state(self.wanted, chunk.number)
        if state and not (self._fits(chunk, state) and self._is_repeated(chunk, state)):
            state = None
        can_go_on = state is not None and answers(state, self.wanted, chunk.number)
        versions = self.folder.stored_chunks(self.wanted, chunk.number)
        paths = [path for path, _ in versions if self.is_growth or path.parent.name != GROWTH]
        if state is not None and not can_go_on:
            run.start_from(state.result, trusted=False)
        elif paths:
            earlier = read_chunk(paths[0], examples=True)
            is_trusted = earlier.search == self.wanted.search and _covers(
                earlier.effort, self.wanted.identity["effort"]
            )
            run.start_from(earlier.result, trusted=is_trusted)
        if state is not None and state.state is not None and can_go_on:
            run.restore(state.state)

    def save(self, runs: Iterable[ChunkRun]) -> None:
        """Keep the chunks that are being attacked, if a minute has passed."""
        if time.monotonic() - self._saved_at < SECONDS_BETWEEN_SAVES:
            return
        for run in runs:
            if run.has_begun:
                so_far = self._with_inputs(run.result(), run.chunk)
                self.folder.save_state(self.wanted, run.chunk.number, so_far, run.state())
        self._saved_at = time.monotonic()

    def finish(self, chunk: Chunk, result: Evaluation) -> None:
        """Keep a finished chunk."""
        for _, earlier in self.folder.stored_chunks(self.wanted, chunk.number):
            # AutoAttack's own verdicts depend on the model, but not on our search.
            is_same = (earlier.search or {}).get("model") == (self.wanted.search or {})["model"]
            if is_same and earlier.result.radii[-1] == result.radii[-1]:
                result = replace(result, autoattack=result.autoattack or earlier.result.autoattack)
        result = self._with_inputs(result, chunk)
        self.folder.save_chunk(self.wanted, chunk.number, result, is_growth=self.is_growth)

    @property
    def _recheck(self) -> Recheck:
        assert self.stored.probe is not None
        return Recheck(self.model, self.ensemble.task, self.stored.probe)

    def _finished(self, number: int) -> bool:
        return self.folder.finished_chunk(self.wanted, number) is not None

    def _own_share(self, numbers: list[int]) -> Iterator[Chunk]:
        """Read this rank's share of the chunks with these numbers."""
        own = set(numbers[distributed.rank() :: distributed.count()])
        if not own:
            return iter(())
        loading = loading_options(self.model.device, self.workers)
        size = self.wanted.identity["chunk_size"]
        return self.data.chunks(size, own.__contains__, self.ensemble.seed, **loading)

    def _with_inputs(self, result: Evaluation, chunk: Chunk) -> Evaluation:
        names = [self.data.name(chunk.first + row) for row in range(len(result))]
        return result.with_inputs(chunk.x, names)

    def _fits(self, chunk: Chunk, earlier: StoredChunk) -> bool:
        """Return whether work that may come from another growth is on these samples and radii."""
        result = earlier.result
        if len(result) > len(chunk.x) or not set(result.radii) <= set(self.ensemble.radii):
            return False
        rows = slice(len(result))
        labels = self.ensemble.task.labels(chunk.y, len(chunk.x), self.model)
        digests = digests_of(chunk.x[rows], labels[rows])
        return result.source.digests in ((), digests)

    def _is_repeated(self, chunk: Chunk, earlier: StoredChunk) -> bool:
        return self._recheck.repeats(chunk, earlier.result, margins=self._is_this_code(earlier))

    def _is_this_code(self, stored: Manifest | StoredChunk) -> bool:
        """Return whether this code stored it. Other code may read other margins from a model."""
        return (stored.search or {}).get("code") == fingerprint.search_fingerprint()

    def _warn_of_other_search(self) -> None:
        old, new = self.stored.search or {}, self.wanted.search or {}
        causes = [words for key, words in OTHER_SEARCH.items() if old.get(key) != new[key]]
        if causes and distributed.rank() == 0:
            warnings.warn(
                f"The run in {self.folder.path} keeps its examples, but its other samples are "
                f"searched again, because {causes[0]}.",
                stacklevel=2,
            )
