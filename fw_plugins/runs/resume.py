"""An evaluation in a run folder, which resumes and grows. Each chunk is done once, by one rank.

One rule serves more samples, more radii, more effort and a changed search: keep the verified
examples, and search what is open. An "unbroken" holds only for the search that produced it: the
same release, the same state of the model, and at least the effort that is asked for.
"""

import re
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from inspect import isroutine
from typing import get_args

from torch import nn

from fw_plugins.core import distributed
from fw_plugins.core.devices import loading_options
from fw_plugins.data.dataset import Chunk, Dataset, default_chunk_size
from fw_plugins.engine.engine import Engine
from fw_plugins.errors import InputError
from fw_plugins.evaluation.chunk import ChunkRun
from fw_plugins.evaluation.ensemble.outside import Member, name_of
from fw_plugins.evaluation.ensemble.plan import Effort
from fw_plugins.evaluation.result.evaluation import BASELINES
from fw_plugins.evaluation.result.records import digests_of
from fw_plugins.evaluation.run import ProgressBar, probed, run_chunks
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.model import Model
from fw_plugins.runs.folder import GROWTH, RunFolder, answers, chunk_length, chunk_numbers
from fw_plugins.runs.format import Manifest, StoredChunk, read_chunk
from fw_plugins.runs.identity import (
    DataFingerprint,
    Digest,
    as_stored,
    code_fingerprint,
    data_fingerprint,
    require_same,
    search_fingerprint,
    weights_fingerprint,
)
from fw_plugins.runs.model_state import state_fingerprint, value_fingerprint
from fw_plugins.runs.recheck import Recheck, first_answers
from fw_plugins.settings.values import settings_of
from fw_plugins.version import __version__

SECONDS_BETWEEN_SAVES = 60.0
EFFORTS = get_args(Effort)
# The entries of an identity that say what a radius means.
BALL = ("norm", "levels", "other norms", "threat", "bounds", "normalization")

# The parts of a threat or a task that the identity names. Any other gets a fingerprint.
NAMED = (*BALL, "eps", "scale", "constraints", "targets", "top_k", "reject")
# Why a stored "unbroken" does not hold, for each entry of a manifest's search that may differ.
OTHER_SEARCH = {
    "release": "another release of fw-plugins made it",
    "code": "another build of fw-plugins made it",
    "model": "the model's code or state has changed, or cannot be fingerprinted",
    "columns": "the table's columns are now read otherwise",
    "helpers": "max_passes, draws, precision, a member or the surrogate has changed or is unknown",
}


@contextmanager
def completed(
    folder: RunFolder,
    asked: EvaluationSettings,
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
    settings, stored_identity = asked, folder.identity
    # The folder keeps its own radii, unless the run will be refused anyway.
    named = as_stored(asked.identity())
    is_same_ball = all(stored_identity.get(key) == named[key] for key in BALL)
    if is_same_ball and stored_identity["kind"] == "evaluation" and not asked.other_norms:
        settings = asked.with_radii(sorted({*stored_identity["eps"], *asked.radii}))
    if asked.chunk_size is None and "data" in stored_identity:  # whatever its release's default was
        settings = replace(settings, chunk_size=stored_identity.get("chunk_size"))
    begun = stored_identity.get("samples", 0)
    seen = data_fingerprint(settings, module, data, workers=workers, begun=begun)
    with probed(settings, module, seen.first) as engine:
        settings.require_fit(engine.model, seen.first.x, seen.samples)
        wanted = _manifest(settings, module, engine.model, data, seen, about)
        with folder.lock(wanted) as stored:
            _require_growth(folder, stored, wanted, seen.beginning)
            folder.settle(stored)
            # It goes on under the folder's id, and with the words that earlier starts gave.
            eps_texts = {**stored.threat.eps_texts, **wanted.threat.eps_texts}
            wanted = replace(
                wanted,
                id=stored.id,
                about={**stored.about, **wanted.about},
                class_names=wanted.class_names or stored.class_names,
                threat=replace(wanted.threat, eps_texts=eps_texts),
            )
            work = _Work(folder, stored, wanted, settings, engine, data, workers)
            work.recheck_stored(seen)
            work.search()
            work.compare()
            yield


def _manifest(
    settings: EvaluationSettings,
    module: nn.Module,
    model: Model,
    data: Dataset,
    seen: DataFingerprint,
    about: Mapping[str, str],
) -> Manifest:
    """Return the manifest that a new folder would get."""
    # What cannot be fingerprinted equals nothing else.
    unknown = distributed.gather(f"unknown {uuid.uuid4().hex}")[0]
    record = settings.record(data, seen.samples, about, model.device)
    others = {
        part.name: value_fingerprint(getattr(owner, part.name)) or unknown
        for owner in (settings.threat, settings.task)
        for part in fields(owner)
        if part.name not in NAMED and getattr(owner, part.name) is not part.default
    }
    identity = {
        "kind": "evaluation",
        "model weights": weights_fingerprint(module),
        "model code": code_fingerprint(module),
        "samples": seen.samples,
        "data": seen.digest,
        **record.identity,
        "members": [_member_words(member) for member in settings.members],
        "other settings": others or None,
        "chunk_size": settings.chunk_size or default_chunk_size(seen.first.x[0]),
    }
    helpers = [getattr(settings, name) for name in settings_of(settings, on_change="search again")]
    constraints = settings.threat.constraints
    search = {
        "release": __version__,
        "code": search_fingerprint(),
        "model": state_fingerprint(model, seen.first.x) or unknown,
        "columns": Digest.of([repr(constraints and constraints.reading())]),
        "helpers": value_fingerprint([*helpers, *filter(isroutine, settings.members)]) or unknown,
    }
    return Manifest(
        **vars(replace(record, identity=as_stored(identity))),
        search=distributed.gather(search)[0],
        probe=first_answers(model, seen.first.x),
    )


def _member_words(member: Member) -> str:
    """Return a member's name, with those of its settings that are plain values."""
    settings = [
        f"{name}={value}"
        for name, value in getattr(member, "__dict__", {}).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    ]
    return f"{name_of(member)}({', '.join(settings)})"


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
    if _as_attacks(old.get("members")) == _as_attacks(new["members"]):
        new["members"] = old.get("members")
    # The effort of another search counts for nothing, so any effort adds to it.
    if _covers(new["effort"], old["effort"]) or stored.search != wanted.search:
        new["effort"] = old["effort"]
    searched_again = settings_of(EvaluationSettings, on_change="search again")
    require_same(folder.path, old, {name: new[name] for name in new if name not in searched_again})


def _as_attacks(members: list[str] | None) -> list[str]:
    """Return the members' words without the settings that only say how they run."""
    return [re.sub(r", (batch_size|precision)=\w+", "", words) for words in members or ()]


def _covers(effort: str, other: str) -> bool:
    return effort in EFFORTS[EFFORTS.index(other) :]


@dataclass
class _Work:
    """The steps from what a folder holds to what is wanted."""

    folder: RunFolder
    stored: Manifest
    wanted: Manifest
    settings: EvaluationSettings
    engine: Engine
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
        first = seen.first.x[: self.stored.identity["samples"]]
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
                earlier = read_chunk(path, self.stored.record, examples=True)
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
        folder, stored, wanted, settings = self.folder, self.stored, self.wanted, self.settings
        if self.is_growth:
            causes = [
                why
                for key, why in OTHER_SEARCH.items()
                if stored.search.get(key) != wanted.search[key]
            ]
            if causes and distributed.rank() == 0:
                warnings.warn(
                    f"The run in {folder.path} keeps its examples, but its other samples are "
                    f"searched again, because {causes[0]}.",
                    stacklevel=2,
                )
            folder.save_manifest(replace(stored, growth=wanted))

        numbers = chunk_numbers(wanted)
        done = distributed.gather([n for n in numbers if folder.finished_chunk(wanted, n)])[0]
        progress = ProgressBar(
            wanted.identity["samples"],
            shown=settings.progress and distributed.rank() == 0,
            done=sum(chunk_length(wanted, number) for number in done),
            weight=distributed.count(),
        )
        chunks = self._own_share(sorted({*numbers} - {*done}))
        # The comparisons may take hours, so the folder has its figure before they begin.
        alone = replace(settings, baselines=False, autoattack=0)
        with progress.bar:
            for chunk, result in run_chunks(
                alone, self.engine, chunks, progress, restore=self.restore, save=self.save
            ):
                folder.save_chunk(wanted, chunk.number, result, is_growth=self.is_growth)
                folder.drop_state(chunk.number)
        distributed.gather(None)

        if not self.is_growth:  # only the words are new
            kept = ("versions", "device", "probe", "growth")
            wanted = replace(wanted, **{name: getattr(stored, name) for name in kept})
        folder.save_manifest(wanted)
        folder.settle(wanted)

    def compare(self) -> None:
        """Add the baselines and AutoAttack to the finished chunks that lack them."""
        folder, wanted, settings = self.folder, self.wanted, self.settings
        results, size = list(folder.results(examples=False)), wanted.identity["chunk_size"]
        if any(name in result.stages for result in results for name in BASELINES):
            settings = replace(settings, baselines=True)
        lacking = [
            number
            for number, result in enumerate(results)
            if (settings.baselines and len(result.baselines) < len(BASELINES))
            or len(result.autoattack or ()) < min(settings.autoattack - number * size, len(result))
        ]

        def take_up(run: ChunkRun) -> None:
            path = folder.finished_chunk(wanted, run.chunk.number)
            assert path is not None
            run.add_comparisons_to(read_chunk(path, wanted.record, examples=True).result)

        chunks, hidden = (
            self._own_share(distributed.gather(lacking)[0]),
            ProgressBar(None, shown=False),
        )
        for chunk, result in run_chunks(settings, self.engine, chunks, hidden, restore=take_up):
            execution = results[chunk.number].execution
            folder.save_chunk(wanted, chunk.number, replace(result, execution=execution))
        distributed.gather(None)

    def restore(self, run: ChunkRun) -> None:
        """Give a chunk that is about to be attacked the latest that the folder holds of it."""
        folder, wanted, number = self.folder, self.wanted, run.chunk.number
        earlier = folder.load_state(wanted, number)
        if earlier and not (
            self._fits(run.chunk, earlier) and self._is_repeated(run.chunk, earlier)
        ):
            earlier = None
        if earlier is not None and earlier.state is not None and answers(earlier, wanted, number):
            run.restore(earlier.state)
            return
        is_finished = earlier is None
        if earlier is None:
            versions = folder.stored_chunks(wanted, number)
            # The chunks of a stopped growth wait for its own command.
            paths = [path for path, _ in versions if self.is_growth or path.parent.name != GROWTH]
            if not paths:
                return
            earlier = read_chunk(paths[0], wanted.record, examples=True)
        result = earlier.result
        # AutoAttack's own verdicts depend on the model and the radius, but not on our search.
        is_same_model = earlier.search.get("model") == wanted.search["model"]
        if not is_same_model or result.radii[-1] != self.settings.radii[-1]:
            result = replace(result, autoattack=None)
        is_same = earlier.search == wanted.search and _covers(earlier.effort, self.settings.effort)
        run.start_from(result, is_same_search=is_finished and is_same)

    def save(self, runs: Iterable[ChunkRun]) -> None:
        """Keep the chunks that are being attacked, if a minute has passed."""
        if time.monotonic() - self._saved_at < SECONDS_BETWEEN_SAVES:
            return
        for run in runs:
            if run.has_begun:
                self.folder.save_state(self.wanted, run.chunk.number, run.result(), run.state())
        self._saved_at = time.monotonic()

    @property
    def _recheck(self) -> Recheck:
        return Recheck(self.engine.model, self.settings.task, self.stored.probe)

    def _own_share(self, numbers: list[int]) -> Iterator[Chunk]:
        """Read this rank's share of the chunks with these numbers."""
        own = set(numbers[distributed.rank() :: distributed.count()])
        if not own:
            return iter(())
        loading = loading_options(self.engine.model.device, self.workers)
        size = self.wanted.identity["chunk_size"]
        return self.data.chunks(size, own.__contains__, self.settings.seed, **loading)

    def _fits(self, chunk: Chunk, earlier: StoredChunk) -> bool:
        """Return whether work that may come from another growth is on these samples and radii."""
        result = earlier.result
        if len(result) > len(chunk.x) or not set(result.radii) <= set(self.settings.radii):
            return False
        rows = slice(len(result))
        labels = self.settings.task.labels(chunk.y, len(chunk.x), self.engine.model)
        digests = digests_of(chunk.x[rows], labels[rows])
        return result.source.digests in ((), digests)

    def _is_repeated(self, chunk: Chunk, earlier: StoredChunk) -> bool:
        return self._recheck.repeats(chunk, earlier.result, margins=self._is_this_code(earlier))

    def _is_this_code(self, stored: Manifest | StoredChunk) -> bool:
        """Return whether this code stored it. Other code may read other margins from a model."""
        return stored.search.get("code") == self.wanted.search["code"]
