"""One reading of all the data before any long work, to check it and to fingerprint it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.core import distributed
from fw_plugins.core.checks import checked_labels
from fw_plugins.core.devices import loading_options
from fw_plugins.data.chunks import chunks, count_of, counting_from
from fw_plugins.errors import InputTypeError, NoSamplesError
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import device_of
from fw_plugins.problem.threat import Threat
from fw_plugins.runs.fingerprints import Digest

KEPT_SAMPLES = 4


@dataclass(frozen=True)
class Inspection:
    samples: int
    fingerprint: str
    first: Tensor
    """A few of the inputs."""
    beginning: str | None
    """The fingerprint of the first ``begun`` samples alone, if there are that many."""


def inspect(
    threat: Threat,
    model: nn.Module,
    data: Any,
    *,
    seed: int,
    workers: int | None,
    progress: bool,
    batch_size: int | None = None,
    begun: int = 0,
) -> Inspection:
    if isinstance(data, Iterator):
        raise InputTypeError("A stored run reads its data twice. Pass a Dataset or a DataLoader.")
    digest, samples, first, classes = Digest(), 0, None, 0
    beginning = None
    loading = loading_options(device_of(model, torch.device("cpu")), workers)
    is_shown = progress and distributed.rank() == 0
    bar = tqdm(total=count_of(data), desc="check data", leave=False, disable=not is_shown or None)
    with bar:
        for chunk in chunks(data, None, seed=seed, **loading):
            with counting_from(chunk.first):
                threat.around(chunk.x, chunk.x.device, first=chunk.first)
                if first is None:
                    first, classes = (
                        chunk.x[:KEPT_SAMPLES].clone(),
                        count_classes(model, chunk.x, batch_size),
                    )
                    digest.add_text(str(tuple(chunk.x.shape[1:])))
                labels = [] if chunk.y is None else [checked_labels(chunk.y, len(chunk.x), classes)]
                if 0 < begun - samples <= len(chunk.x):
                    beginning = digest.copy()
                    for part in (chunk.x, *labels):
                        beginning.add_tensor(part[: begun - samples])
                for part in (chunk.x, *labels):
                    digest.add_tensor(part)
            samples += len(chunk.x)
            bar.update(len(chunk.x))
    if first is None:
        raise NoSamplesError
    return Inspection(samples, str(digest), first, None if beginning is None else str(beginning))


def count_classes(model: nn.Module, x: Tensor, batch_size: int | None = None) -> int:
    with eval_mode(model), seeded(0, device_of(model, x.device)):
        return probe(model, x, batch_size or KEPT_SAMPLES, pads=False).classes
