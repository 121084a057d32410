"""A finished result beside its data again, one chunk at a time."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fw_plugins.core import distributed
from fw_plugins.core.checks import checked_labels
from fw_plugins.data.chunks import Chunk, chunks, count_of
from fw_plugins.errors import InputError
from fw_plugins.evaluation.baselines import with_baselines
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.result import BASELINES, Evaluation
from fw_plugins.evaluation.source import digests_of
from fw_plugins.runs.chunks import finished_chunks, load_evaluation, read_chunk, write_chunk
from fw_plugins.runs.store import read_manifest

Run = Evaluation | str | Path
"""A result in memory, or its folder."""


def opened(run: Run) -> Evaluation:
    """A folder's examples stay on disk."""
    return run if isinstance(run, Evaluation) else load_evaluation(run, examples=False)


def require_examples(result: Evaluation) -> None:
    if not result.adversarial.numel() or not result.source.record:
        raise InputError(
            "This result holds no examples. run_evaluation leaves them on disk: use its folder, "
            "or load_evaluation(folder)."
        )


def parts_of(run: Run) -> Iterator[Evaluation]:
    if isinstance(run, Evaluation):
        require_examples(run)
        return iter([run])
    return (read_chunk(path, examples=True).result for path in finished_chunks(Path(run)))


def beside(run: Run, data: Any) -> Iterator[tuple[Evaluation, Chunk]]:
    parts = parts_of(run)
    first = next(parts)
    identity = first.source.record["identity"]
    other = InputError(
        f"The data is not that of the run, which had {identity['samples']:,} samples of shape "
        f"{first.source.shape}. Give the same samples in the same order, preprocessed alike."
    )
    if count_of(data) not in (None, identity["samples"]):
        raise other
    stream = chunks(data, len(first), seed=identity["seed"])
    for part, chunk in zip_longest(chain([first], parts), stream):
        if part is None or chunk is None or not _made_from(part, chunk):
            raise other
        yield part, chunk


def _made_from(part: Evaluation, chunk: Chunk) -> bool:
    if chunk.y is None or chunk.x.shape != part.adversarial.shape:
        return False
    labels, digests = checked_labels(chunk.y, len(part), part.classes).cpu(), part.source.digests
    is_same = torch.equal(labels, part.labels.cpu())
    return is_same and (not digests or digests == digests_of(chunk.x, labels))


def add_baselines(ensemble: Ensemble, module: nn.Module, data: Any, folder: Path) -> None:
    """To the chunks that were finished without them. The caller holds the folder."""
    paths, manifest = finished_chunks(folder), read_manifest(folder)
    lacking = {
        number
        for number in range(distributed.rank(), len(paths), distributed.count())
        if len(read_chunk(paths[number], examples=False).result.baselines) < len(BASELINES)
    }
    size = manifest["identity"]["chunk_size"]
    for chunk in chunks(data, size, lacking.__contains__, ensemble.seed) if lacking else ():
        stored = read_chunk(paths[chunk.number], examples=True)
        with ensemble.probing(module, chunk.x) as model:
            result = with_baselines(stored.result, ensemble, model, chunk)
        write_chunk(paths[chunk.number], manifest.get("id"), result, chunk.x, stored.names)
    distributed.gather(None)
