"""The ensemble over a run folder: each chunk is done once, by one rank, and kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.attacks.checks import as_tensor, checked_labels
from fw_plugins.attacks.classifier import Classifier, device_of
from fw_plugins.attacks.domain import Domain
from fw_plugins.attacks.isolation import borrowed, seeded
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.data import chunks, count_of, counting_from, default_chunk_size
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.fingerprints import Digest, code_fingerprint, weights_fingerprint
from fw_plugins.evaluation.journal import Journal
from fw_plugins.evaluation.members import name_of
from fw_plugins.evaluation.reference import unit_radius
from fw_plugins.evaluation.stored import CHUNKS, chunk_path, write_chunk
from fw_plugins.runtime import ranks
from fw_plugins.runtime.devices import loading_options
from fw_plugins.runtime.store import claimed

# Another device may shift the logits by this share. More than that is another model.
PROBE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Inspection:
    """What one reading of all the data shows, before any long work."""

    samples: int
    chunk_size: int
    fingerprint: str
    probe: list[float]
    """Some logits, which tell a model that behaves differently with the same weights and code."""


def inspect(ensemble: Ensemble, model: nn.Module, data: Any, workers: int | None) -> Inspection:
    if isinstance(data, Iterator):
        raise InputTypeError("A stored run reads its data twice. Pass a Dataset or a DataLoader.")
    digest, samples, first = Digest(), 0, None
    device = device_of(model, torch.device("cpu"))
    bar = tqdm(total=count_of(data), desc="check data", leave=False, disable=not _shows(ensemble))
    with bar, seeded(ensemble.seed, torch.device("cpu")):
        for chunk in chunks(data, ensemble.chunk_size, **loading_options(device, workers)):
            with counting_from(chunk.first):
                domain = Domain(ensemble, chunk.x, chunk.x.device)
                if first is None:
                    first = _probe(model, domain), default_chunk_size(chunk.x[0])
                    digest.add_text(str(chunk.x.shape[1:]))
                if ensemble.effort == "reference":
                    unit_radius(domain)
                digest.add_tensor(chunk.x)
                if chunk.y is not None:
                    digest.add_tensor(checked_labels(chunk.y, len(chunk.x), first[0].shape[1]))
            samples += len(chunk.x)
            bar.update(len(chunk.x))
    if first is None:
        raise InputError("The data holds no samples. Check its path and any filter on it.")
    probe = first[0][:, :16].nan_to_num(0, 0, 0).flatten().tolist()
    return Inspection(samples, ensemble.chunk_size or first[1], str(digest), probe)


def _probe(model: nn.Module, domain: Domain) -> Tensor:
    x = domain.x[:4]
    with borrowed(model), torch.no_grad(), seeded(0, device_of(model, x.device)):
        classifier = Classifier(model, x)
        logits = classifier(x.to(classifier.device))
    return logits[:0] if classifier.randomised else logits


def _shows(ensemble: Ensemble) -> bool:
    return ensemble.progress and ranks.rank() == 0


def _identity(ensemble: Ensemble, model: nn.Module, seen: Inspection) -> dict[str, Any]:
    def listed(pair: Any) -> Any:
        return pair and [as_tensor("pair", part).double().nan_to_num().tolist() for part in pair]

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
        "bounds": listed(ensemble.bounds),
        "normalization": listed(ensemble.normalization),
        "members": [name_of(member) for member in ensemble.members],
        "chunk_size": seen.chunk_size,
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
    seen = inspect(ensemble, model, data, workers)
    device = device_of(model, torch.device("cpu"))
    details = {
        "about": dict(about),
        "class_names": getattr(data, "class_names", dict(enumerate(getattr(data, "classes", ())))),
        "probe": seen.probe,
    }
    with claimed(folder, _identity(ensemble, model, seen), device, **details) as manifest:
        _require_same_answers(folder, manifest["probe"], seen.probe)
        (folder / CHUNKS).mkdir(exist_ok=True)
        numbers = range(-(-seen.samples // seen.chunk_size))
        missing = ranks.gather([n for n in numbers if not chunk_path(folder, n).exists()])[0]
        mine = set(missing[ranks.rank() :: ranks.count()])
        sizes = {n: min(seen.chunk_size, seen.samples - n * seen.chunk_size) for n in missing}
        bar = tqdm(
            initial=seen.samples - sum(sizes.values()),
            total=seen.samples,
            desc="evaluate",
            unit="sample",
            disable=not _shows(ensemble),
        )
        loading, name = loading_options(device, workers), getattr(data, "name", None)
        with bar, seeded(ensemble.seed, torch.device("cpu")):  # a loader may shuffle
            for chunk in chunks(data, seen.chunk_size, mine.__contains__, **loading):
                path = chunk_path(folder, chunk.number)
                journal = Journal(path.with_suffix(".journal"))
                result = ensemble.run_chunk(model, chunk, bar.set_postfix_str, journal=journal)
                rows = range(chunk.first, chunk.first + len(result))
                write_chunk(path, result, chunk.x, list(map(name if callable(name) else str, rows)))
                journal.path.unlink(missing_ok=True)
                bar.update(min(len(result) * ranks.count(), seen.samples - bar.n))
        ranks.gather(None)
        yield


def _require_same_answers(folder: Path, stored: list[float], now: list[float]) -> None:
    allowed = PROBE_TOLERANCE * max(map(abs, stored), default=0.0)
    if len(stored) != len(now) or any(
        abs(a - b) > allowed for a, b in zip(stored, now, strict=True)
    ):
        raise InputError(
            f"{folder} holds a different run: the model now gives other answers. "
            "Restore that model to resume the run, or choose another folder."
        )
