"""A finished chunk as one safetensors file."""

import json
from collections import Counter
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result import Audit, Cost, Evaluation
from fw_plugins.evaluation.source import SHOWN, Source
from fw_plugins.runs.store import FORMAT_VERSION, atomic, read_manifest, require_known_format

CHUNKS = "chunks"
UNSTORED = ("proved", "counted", "execution", "autoattack")


def chunk_path(folder: Path, number: int) -> Path:
    return folder / CHUNKS / f"{number:06}.safetensors"


def write_chunk(
    path: Path, run: str | None, result: Evaluation, clean: Tensor, names: list[str]
) -> None:
    write_result(path, run, result.with_inputs(clean, names, {}))


def write_result(path: Path, run: str | None, result: Evaluation) -> None:
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    source = values.pop("source")
    for name in UNSTORED:
        del values[name]
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    tensors["shown"] = result.labels.new_tensor([row for row, _, _ in source.shown])
    inputs = [clean[None] for _, clean, _ in source.shown]
    tensors["shown_clean"] = torch.cat([result.adversarial[:0], *inputs])
    facts = {name: value for name, value in values.items() if name not in tensors} | {
        "format_version": FORMAT_VERSION,
        "stages": {name: astuple(cost) for name, cost in result.stages.items()},
        "audits": [astuple(audit) for audit in result.audits],
        "held_against": [(*key, count) for key, count in result.held_against.items()],
        "effort": read_manifest(path.parents[1])["identity"]["effort"],
        "names": source.names,
        "digests": source.digests,
        "run": run and f"{run} {path.stem}",
    }
    on_cpu = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic(path) as file:
        file.write(save(on_cpu, {"facts": json.dumps(facts)}))


@dataclass(frozen=True)
class StoredChunk:
    result: Evaluation
    names: list[str]
    has_the_effort: bool
    is_current: bool
    """It has all the samples, the radii and the effort that the run has grown to."""


def read_chunk(path: Path, *, examples: bool, shown: int = 0) -> StoredChunk:
    try:
        with safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()["facts"])
            require_known_format(path, facts)
            run = (manifest := read_manifest(path.parents[1])).get("id")
            if facts.get("run") != (run and f"{run} {path.stem}"):
                raise InputError(
                    f"{path} belongs to another run, or to other samples. Delete it, and repeat "
                    "the run's command."
                )
            names = [
                f.name
                for f in fields(Evaluation)
                if f.name
                not in (*facts, "adversarial", "audits", "held_against", "source", "variant")
                and f.name not in UNSTORED
            ]
            tensors = {name: file.get_tensor(name).clone() for name in names}
            stored = file.get_slice("adversarial")
            tensors["adversarial"] = stored[:] if examples else torch.zeros(len(facts["names"]), 0)
            shape = tuple(stored.get_shape()[1:])
            pictures = [
                (row, file.get_slice("shown_clean")[index].clone(), stored[row].clone())
                for index, row in enumerate(file.get_tensor("shown").tolist()[:shown])
            ]
    except SafetensorError:
        raise InputError(f"{path} is damaged. Delete it, and repeat the run's command.") from None
    survivors = int((tensors["withstood"] == len(facts["radii"])).sum())
    unaudited = [(survivors, 0, 0, survivors)]
    result = Evaluation(
        norm=facts["norm"],
        radii=tuple(facts["radii"]),
        classes=facts["classes"],
        broken_by=tuple(facts["broken_by"]),
        stages={name: Cost(*cost) for name, cost in facts["stages"].items()},
        doubts=Counter(facts["doubts"]),
        audits=tuple(Audit(*audit) for audit in facts.get("audits", unaudited)),
        held_against={(name, eps): count for name, eps, count in facts.get("held_against", ())},
        source=Source(
            tuple(facts["names"]), tuple(facts.get("digests", ())), shape, tuple(pictures), manifest
        ),
        variant=facts.get("variant", ""),
        **tensors,
    )
    identity = manifest["identity"]
    size = min(
        identity["chunk_size"], identity["samples"] - int(path.stem) * identity["chunk_size"]
    )
    effort = facts.get("effort") or manifest.get("first_effort", identity["effort"])
    has_the_effort = effort == identity["effort"]
    is_current = has_the_effort and (len(result), facts["radii"]) == (size, identity["eps"])
    return StoredChunk(result, facts["names"], has_the_effort, is_current)


def is_finished(path: Path) -> bool:
    return path.exists() and read_chunk(path, examples=False).is_current


def finished_chunks(folder: Path) -> list[Path]:
    """All of a run's chunks. A part of them would give a figure for other data."""
    manifest: dict[str, Any] = read_manifest(folder)
    if manifest["identity"]["kind"] != "evaluation":
        raise InputError(f"{folder} holds a training run. Give the folder of an evaluation.")
    count = -(-manifest["identity"]["samples"] // manifest["identity"]["chunk_size"])
    paths = [chunk_path(folder, number) for number in range(count)]
    if (done := sum(map(is_finished, paths))) < count:
        raise InputError(f"{folder} holds {done} of {count} chunks. Repeat its command to finish.")
    return paths


def load_evaluation(folder: str | Path, *, examples: bool = True) -> Evaluation:
    """A finished run. Without ``examples``, ``adversarial`` is empty to save memory."""
    parts, wanted = [], SHOWN
    for path in finished_chunks(Path(folder)):
        parts.append(read_chunk(path, examples=examples, shown=wanted).result)
        wanted -= len(parts[-1].source.shown)
    return Evaluation.join(parts)
