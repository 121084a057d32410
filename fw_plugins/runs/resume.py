"""The ensemble over a run folder: each chunk is done once, by one rank, and kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.errors import InputError
from fw_plugins.evaluation.data import chunks, default_chunk_size
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.journal import Journal
from fw_plugins.evaluation.reference import unit_radius
from fw_plugins.problem.devices import loading_options
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.isolation import borrowed, seeded
from fw_plugins.problem.model import Classifier
from fw_plugins.problem.wrapping import device_of
from fw_plugins.runs import ranks
from fw_plugins.runs.chunks import CHUNKS, chunk_path, write_chunk
from fw_plugins.runs.fingerprints import (
    code_fingerprint,
    member_fingerprint,
    weights_fingerprint,
)
from fw_plugins.runs.inspection import Inspection, inspect
from fw_plugins.runs.store import claimed

# The shares by which the logits may shift on the same kind of device, and on another.
SAME_DEVICE_TOLERANCE, OTHER_DEVICE_TOLERANCE = 0.002, 0.02


def _probe(model: nn.Module, x: Tensor) -> dict[str, Any]:
    """Some logits, which tell a model that behaves differently with the same weights and code."""
    device, draws = device_of(model, x.device), []
    with borrowed(model), torch.no_grad(), seeded(0, device):
        classifier = Classifier(model, x)
        for _ in range(2):
            with seeded(0, device):
                draws.append(classifier(x.to(device))[:, :16].nan_to_num(0, 0, 0).flatten())
    repeats = not classifier.randomised or torch.allclose(draws[0], draws[1])
    logits = draws[0].tolist() if repeats else []
    return {"logits": logits, "device": device.type, "randomised": classifier.randomised}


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
    model: nn.Module,
    data: Any,
    folder: Path,
    about: Mapping[str, Any],
    workers: int | None,
) -> Iterator[None]:
    """Do the chunks that ``folder`` lacks, and hold on to it while the caller reports."""
    seen = inspect(
        ensemble, model, data, seed=ensemble.seed, workers=workers, progress=ensemble.progress
    )
    if ensemble.effort == "reference":
        unit_radius(Domain(ensemble, seen.first, seen.first.device))
    chunk_size = ensemble.chunk_size or default_chunk_size(seen.first[0])
    probe = _probe(model, seen.first)
    device = device_of(model, torch.device("cpu"))
    details = {
        "about": dict(about),
        "class_names": getattr(data, "class_names", dict(enumerate(getattr(data, "classes", ())))),
        "probe": probe,
    }
    with claimed(
        folder, _identity(ensemble, model, seen, chunk_size), device, **details
    ) as manifest:
        _require_same_answers(folder, manifest["probe"], probe)
        (folder / CHUNKS).mkdir(exist_ok=True)
        numbers = range(-(-seen.samples // chunk_size))
        missing = ranks.gather([n for n in numbers if not chunk_path(folder, n).exists()])[0]
        mine = set(missing[ranks.rank() :: ranks.count()])
        sizes = {n: min(chunk_size, seen.samples - n * chunk_size) for n in missing}
        bar = tqdm(
            initial=seen.samples - sum(sizes.values()),
            total=seen.samples,
            desc="evaluate",
            unit="sample",
            disable=not ensemble.progress or ranks.rank() > 0,
        )
        loading, name = loading_options(device, workers), getattr(data, "name", None)
        with bar, seeded(ensemble.seed, torch.device("cpu")):  # a loader may shuffle
            for chunk in chunks(data, chunk_size, mine.__contains__, **loading):
                path = chunk_path(folder, chunk.number)
                journal = Journal(path.with_suffix(".journal"))
                result = ensemble.run_chunk(model, chunk, bar.set_postfix_str, journal=journal)
                rows = range(chunk.first, chunk.first + len(result))
                write_chunk(path, result, chunk.x, list(map(name if callable(name) else str, rows)))
                journal.path.unlink(missing_ok=True)
                bar.update(min(len(result) * ranks.count(), seen.samples - bar.n))
        ranks.gather(None)
        yield


def _require_same_answers(folder: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    is_same_device = stored["device"] == now["device"]
    if stored["randomised"] and now["randomised"] and not is_same_device:
        return  # each kind of device has its own random numbers
    before, after = stored["logits"], now["logits"]
    share = SAME_DEVICE_TOLERANCE if is_same_device else OTHER_DEVICE_TOLERANCE
    allowed = share * max(map(abs, before), default=0.0)
    if len(before) != len(after) or any(
        abs(a - b) > allowed for a, b in zip(before, after, strict=True)
    ):
        raise InputError(
            f"{folder} holds a different run: the model now gives other answers. "
            "Restore that model to resume the run, or choose another folder."
        )
