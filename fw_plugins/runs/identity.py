"""A run's identity: the fingerprints that tell one model, data set or search from another.

A model's weights and its layers' code identify it, and a folder refuses any other. All else that
its answers can depend on has a fingerprint of its own, in ``model_state``. Folders store these
digests, so how one is taken is part of their format.
"""

import copy
import hashlib
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.core import distributed
from fw_plugins.core.devices import loading_options
from fw_plugins.data.dataset import Chunk, Dataset, counting_from
from fw_plugins.errors import InputError, InputTypeError, NoSamplesError
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import all_modules, device_of, weights_of
from fw_plugins.problem.side_inputs import SideInputs, content_digest

KEPT_SAMPLES = 4


class Digest:
    """A running SHA-256 of texts and tensors. ``str()`` gives its first 16 hexadecimal digits."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    @classmethod
    def of(cls, parts: Iterable[Tensor | str]) -> str:
        """Return the digest of some tensors and texts."""
        digest = cls()
        for part in parts:
            if isinstance(part, str):
                digest.add_text(part)
            else:
                digest.add_tensor(part)
        return str(digest)

    def copy(self) -> "Digest":
        """Return a digest that goes on from here independently."""
        twin = Digest()
        twin._hash = self._hash.copy()
        return twin

    def add_text(self, text: str) -> None:
        """Add a text."""
        self._hash.update(text.encode(errors="backslashreplace"))

    def add_tensor(self, tensor: Tensor) -> None:
        """Add a tensor's values, wherever it lies."""
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        flat = tensor.detach().cpu().contiguous().view(-1)
        self._hash.update(flat.view(torch.uint8).numpy().data)

    def __str__(self) -> str:
        return self._hash.hexdigest()[:16]


def require_same(folder: Path, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    """Refuse to go on with the run in ``folder``, if a value of ``asked`` is not the stored one."""
    changed = [
        f"{name} was different then"
        if re.search("[0-9a-f]{16}", str(value))  # two digests would say no more
        else f"{name} was {stored.get(name)} and is now {value}"
        for name, value in asked.items()
        if stored.get(name) != value
    ]
    if changed:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(changed[:3])}. "
            "Repeat that run's data and settings to resume it, or choose another folder."
        )


def as_stored(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Return an identity as it comes back from JSON, which has lists in place of tuples."""
    return dict(json.loads(json.dumps(identity)))


@cache
def search_fingerprint() -> str:
    """Return a digest of this package's source, so that every change to the search is noticed."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return Digest.of(path.read_text("utf-8") for path in files)


# The model


def weights_fingerprint(model: nn.Module) -> str:
    """Return a digest of a model's parameters and buffers."""
    return Digest.of(weights_of(model))


def code_fingerprint(model: nn.Module) -> str:
    """Return a digest of each layer's type, and of each forward pass that the user wrote."""
    digest = Digest()
    sources: dict[type[nn.Module], str] = {}
    for module in all_modules(model):
        kind = type(module)
        if kind.__module__.startswith(("fw_plugins.", "torch._dynamo")):
            digest.add_text(getattr(module, "file_digest", ""))
            continue
        if kind not in sources:
            sources[kind] = kind.__name__
            if not kind.__module__.startswith(("torch.", "torchvision.", "timm.", "robustbench.")):
                with suppress(OSError, TypeError):  # typed into a console
                    sources[kind] += inspect.getsource(kind.forward)
        digest.add_text(sources[kind])
    return str(digest)


# The data


@dataclass(frozen=True)
class DataFingerprint:
    """What one reading of all the data found.

    Attributes:
        samples: The number of samples.
        digest: The digest of all inputs and labels.
        first: The first few samples.
        beginning: The digest of the first ``begun`` samples alone, if there are that many.
    """

    samples: int
    digest: str
    first: Chunk
    beginning: str | None


def data_fingerprint(
    settings: EvaluationSettings,
    model: nn.Module,
    data: Dataset,
    *,
    workers: int | None,
    begun: int = 0,
) -> DataFingerprint:
    """Read all the data once before any long work, to check it and to take its digest.

    Args:
        settings: Their threat must admit the inputs, and their task the labels.
        model: The model that the labels must fit.
        data: The labelled samples.
        workers: The processes that load images. None chooses by the device.
        begun: The number of samples that a stored run has, if the data may have grown.

    Raises:
        InputError: If the data is empty, can be read only once, or holds a bad input or label.
    """
    if not data.is_repeatable:
        raise InputTypeError("A stored run reads its data twice. Pass a Dataset or a DataLoader.")
    digest, samples, task = Digest(), 0, settings.task
    first = beginning = None
    loading = loading_options(device_of(model, torch.device("cpu")), workers)
    is_shown = settings.progress and distributed.rank() == 0
    bar = tqdm(total=data.count, desc="check data", leave=False, disable=not is_shown or None)
    with bar:
        for chunk in data.chunks(seed=settings.seed, **loading):
            with counting_from(chunk.first):
                settings.threat.around(chunk.x, chunk.x.device, first=chunk.first)
                if first is None:
                    first = _first_samples(chunk)
                    side = SideInputs.of(first.side_inputs, len(first.x))
                    size, readout = settings.batch_size or KEPT_SAMPLES, task.readout(chunk.y)
                    with eval_mode(model), seeded(0, device_of(model, chunk.x.device)):
                        probed = probe(
                            model, chunk.x, size, pads=False, readout=readout, side_inputs=side
                        )
                    digest.add_text(str(tuple(chunk.x.shape[1:])))
                parts = [chunk.x]
                if chunk.y is not None:
                    parts.append(task.labels(chunk.y, len(chunk.x), probed))
            parts += map(_rows_as_tensor, chunk.side_inputs.values())
            if 0 < begun - samples <= len(chunk.x):
                beginning = digest.copy()
                for part in parts:
                    beginning.add_tensor(part[: begun - samples])
            for part in parts:
                digest.add_tensor(part)
            samples += len(chunk.x)
            bar.update(len(chunk.x))
    if first is None:
        raise NoSamplesError
    return DataFingerprint(
        samples, str(digest), first, None if beginning is None else str(beginning)
    )


def _first_samples(chunk: Chunk) -> Chunk:
    rows = slice(KEPT_SAMPLES)
    side = {name: copy.copy(own[rows]) for name, own in chunk.side_inputs.items()}
    return Chunk(
        0, 0, chunk.x[rows].clone(), None if chunk.y is None else chunk.y[rows].clone(), side
    )


def _rows_as_tensor(rows: Any) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    return torch.tensor(
        [list(content_digest(row)) for row in rows], dtype=torch.uint8, device="cpu"
    )
