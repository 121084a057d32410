"""The files of a run folder: what each holds, and how it is written and read.

Every file is replaced whole or not at all, names its format, and loads without running any code.
"""

import json
import os
import pickle
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.confidence import Audit
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.records import (
    AutoAttackComparison,
    Cost,
    RunRecord,
    Shown,
    Source,
)
from fw_plugins.evaluation.result.words import ThreatRecord
from fw_plugins.runs.migrations import FORMAT_VERSION, Content, FileKind, migrated
from fw_plugins.tasks import from_record

PARTIAL = ".partial"


@dataclass(frozen=True, kw_only=True)
class Manifest(RunRecord):
    """The content of ``run.json``: a run's record, and what is needed to resume it.

    A change to ``identity`` is refused, a change to ``search`` has the unbroken samples searched
    again, and a change to anything else is ignored.

    Attributes:
        id: A random name, which each chunk repeats so that none is taken from another folder.
        search: What an "unbroken" depends on besides the identity: the release and its code, and
            the model's state.
        probe: Some of the model's answers at the first start.
        growth: What the run is growing into, until all the chunks of that are finished.
    """

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    search: Mapping[str, str] = field(default_factory=dict)
    probe: Mapping[str, Any] = field(default_factory=dict)
    growth: "Manifest | None" = None

    @property
    def record(self) -> RunRecord:
        """The part that a result keeps."""
        return RunRecord(**{part.name: getattr(self, part.name) for part in fields(RunRecord)})


@dataclass(frozen=True)
class StoredChunk:
    """The content of a chunk's file.

    Attributes:
        result: The verdicts on its samples.
        run: The ``id`` of the run that wrote it.
        number: Its place among the run's chunks.
        effort: The effort that its unbroken samples met.
        search: The search that produced it, as in ``Manifest``.
        state: For a chunk that is still being attacked, what the ensemble needs to go on.
    """

    result: Evaluation
    run: str
    number: int
    effort: str
    search: Mapping[str, str]
    state: dict[str, Any] | None = None


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing. After a kill or a full disk, it is as it was before, or complete."""
    unfinished = path.with_name(path.name + PARTIAL)
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # file names need not be Unicode


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON object that begins with today's ``format_version``."""
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, kind: FileKind) -> Content:
    """Return the content of a JSON file of the given kind, in today's format."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    return _in_todays_format(path, kind, content)


def plain(value: Any) -> Any:
    """Return ``value`` without NumPy's types, which ``torch.load`` would refuse as code."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def write_torch(path: Path, content: Mapping[str, Any]) -> None:
    """Write tensors and plain values with ``torch.save``, under today's ``format_version``."""
    with atomic(path) as file:
        try:
            torch.save({**plain(dict(content)), "format_version": FORMAT_VERSION}, file)
        except RuntimeError as error:  # torch's own error hides that of a full disk
            raise error.__context__ or error from None


def read_torch(path: Path, kind: FileKind) -> Content:
    """Return the content of a file from ``write_torch``, on the CPU and in today's format."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors and plain values. Restore it "
            "from a copy, and keep such objects out of the optimizer's and scheduler's state."
        ) from error
    return _in_todays_format(path, kind, content)


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Write ``run.json``."""
    write_json(path, asdict(manifest))


def read_manifest(path: Path) -> Manifest:
    """Return the content of ``run.json``."""

    def decoded(content: Content) -> Manifest:
        values = {part.name: content[part.name] for part in fields(Manifest)}
        values["threat"] = ThreatRecord(**content["threat"])
        values["growth"] = content["growth"] and decoded(content["growth"])
        return Manifest(**values)

    with entries_of(path):
        return decoded(read_json(path, "manifest"))


def write_chunk(path: Path, chunk: StoredChunk) -> None:
    """Write a finished chunk as safetensors, with its plain values as JSON in the metadata."""
    facts: Content = {"format_version": FORMAT_VERSION, **_encoded(chunk)}
    tensors = facts.pop("tensors")
    with atomic(path) as file:
        file.write(save(tensors, {"facts": json.dumps(facts)}))


def read_chunk(path: Path, record: RunRecord, *, examples: bool, shown: int = 0) -> StoredChunk:
    """Return a finished chunk.

    Args:
        path: Its file.
        record: That of its run.
        examples: Whether to read ``adversarial``, which else has no columns.
        shown: The most samples to read for the report's gallery.
    """
    try:
        with safe_open(path, "pt") as file, entries_of(path):
            names = set(file.keys())
            inputs = {name: file.get_slice(name) for name in ("adversarial", "shown_clean")}
            tensors = {name: file.get_tensor(name).clone() for name in names - inputs.keys()}
            content = json.loads((file.metadata() or {})["facts"]) | {"tensors": tensors}
            content = _in_todays_format(path, "chunk", content)
            count, *shape = inputs["adversarial"].get_shape()
            adversarial = inputs["adversarial"][:].clone() if examples else torch.zeros(count, 0)
            content["tensors"]["adversarial"] = adversarial
            gallery = tuple(
                Shown(row, inputs["shown_clean"][place].clone(), inputs["adversarial"][row].clone())
                for place, row in enumerate(tensors["shown"].tolist()[:shown])
            )
            return _decoded(content, record, tuple(shape), gallery)
    except SafetensorError:
        raise InputError(f"{path} is damaged. Delete it, and repeat the run's command.") from None


def write_state(path: Path, chunk: StoredChunk) -> None:
    """Write a chunk that is still being attacked: its verdicts so far, and the ensemble's state."""
    write_torch(path, _encoded(chunk) | {"state": chunk.state})


def read_state(path: Path, record: RunRecord) -> StoredChunk:
    """Return a chunk that is still being attacked."""
    content = read_torch(path, "state")
    with entries_of(path):
        return _decoded(content, record, tuple(content["tensors"]["adversarial"].shape[1:]), ())


@contextmanager
def entries_of(path: Path) -> Iterator[None]:
    """Blame ``path`` for an entry that is missing while its content is being read."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. Restore it from a copy.") from None


def _in_todays_format(path: Path, kind: FileKind, content: object) -> Content:
    if not isinstance(content, Mapping) or "format_version" not in content:
        raise InputError(f"{path} was not written by fw-plugins. Choose another folder.")
    with entries_of(path):
        return migrated(kind, content, path)


def _encoded(chunk: StoredChunk) -> Content:
    result, source = chunk.result, chunk.result.source
    tensors = {name: tensor.cpu() for name, tensor in result.tensors().items()}
    tensors["shown"] = torch.tensor(
        [one.row for one in source.shown], dtype=torch.long, device="cpu"
    )
    for name, tensor in {"moves": source.moves, "places": source.places}.items():
        if tensor is not None:
            tensors[name] = tensor
    tensors["shown_clean"] = torch.cat(
        [tensors["adversarial"][:0], *(one.clean[None].cpu() for one in source.shown)]
    )
    return {
        "run": chunk.run,
        "number": chunk.number,
        "effort": chunk.effort,
        "search": dict(chunk.search),
        "norm": result.norm,
        "radii": result.radii,
        "classes": result.classes,
        "task": result.task.record(),
        "broken_by": result.broken_by,
        "stages": {name: astuple(cost) for name, cost in result.stages.items()},
        "doubts": dict(result.finding_counts),
        "audits": [astuple(audit) for audit in result.audits],
        "held_against": [(*key, count) for key, count in result.baseline_counts.items()],
        "execution": None if result.execution is None else asdict(result.execution),
        "autoattack": None if result.autoattack is None else result.autoattack.to_dict(),
        "names": source.names,
        "digests": source.digests,
        # safetensors takes neither views nor tensors that share memory.
        "tensors": {name: tensor.contiguous().clone() for name, tensor in tensors.items()},
    }


def _decoded(
    content: Content, record: RunRecord, shape: tuple[int, ...], shown: tuple[Shown, ...]
) -> StoredChunk:
    tensors = content["tensors"]
    result = Evaluation(
        norm=content["norm"],
        record=record,
        radii=tuple(content["radii"]),
        classes=content["classes"],
        task=from_record(content["task"]),
        broken_by=tuple(content["broken_by"]),
        stages={name: Cost(*cost) for name, cost in content["stages"].items()},
        finding_counts=Counter(content["doubts"]),
        audits=tuple(Audit(*audit) for audit in content["audits"]),
        baseline_counts={(name, eps): count for name, eps, count in content["held_against"]},
        execution=content["execution"] and Execution(**content["execution"]),
        autoattack=content["autoattack"] and AutoAttackComparison.from_dict(content["autoattack"]),
        source=Source(
            tuple(content["names"]),
            tuple(content["digests"]),
            shape,
            shown,
            tensors.get("moves"),
            tensors.get("places"),
        ),
        **{part.name: tensors[part.name] for part in fields(Evaluation) if part.type is Tensor},
    )
    owner = content["run"], content["number"]
    return StoredChunk(result, *owner, content["effort"], content["search"], content.get("state"))
