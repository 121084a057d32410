"""A finished result, from memory or from its folder, read again one chunk at a time."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

import torch

from fw_plugins.core.checks import checked_labels
from fw_plugins.data.dataset import Chunk, Dataset
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.source import digests_of
from fw_plugins.runs.folder import RunFolder

ResultOrFolder = Evaluation | str | Path
"""A result in memory, or its folder."""


def opened(run: ResultOrFolder) -> Evaluation:
    """Return a run's result. A folder's examples stay on disk."""
    return run if isinstance(run, Evaluation) else RunFolder(run).load_evaluation(examples=False)


def require_examples(result: Evaluation) -> None:
    """Raise an ``InputError`` unless a result holds its examples and its settings."""
    if not result.adversarial.numel() or not result.source.setup.identity:
        raise InputError(
            "This result holds no examples. run_evaluation leaves them on disk: use its folder, "
            "or load_evaluation(folder)."
        )


def stored_parts(run: ResultOrFolder) -> Iterator[Evaluation]:
    """Yield a run's result with its examples, in parts that fit in memory."""
    if isinstance(run, Evaluation):
        require_examples(run)
        return iter([run])
    return RunFolder(run).results(examples=True)


def with_data(run: ResultOrFolder, data: Dataset) -> Iterator[tuple[Evaluation, Chunk]]:
    """Yield each part of a run's result with the samples that it was made from.

    Raises:
        InputError: If the data is not that of the run.
    """
    parts = stored_parts(run)
    first = next(parts)
    identity = first.source.setup.identity
    other = InputError(
        f"The data is not that of the run, which had {identity['samples']:,} samples of shape "
        f"{first.source.shape}. Give the same samples in the same order, preprocessed alike."
    )
    if data.count not in (None, identity["samples"]):
        raise other
    chunks = data.chunks(len(first), seed=identity["seed"])
    for part, chunk in zip_longest(chain([first], parts), chunks):
        if part is None or chunk is None or not _is_made_from(part, chunk):
            raise other
        yield part, chunk


def _is_made_from(part: Evaluation, chunk: Chunk) -> bool:
    if chunk.y is None or chunk.x.shape != part.adversarial.shape:
        return False
    labels = checked_labels(chunk.y, len(part), part.classes).cpu()
    is_same = torch.equal(labels, part.labels.cpu())
    return is_same and part.source.digests in ((), digests_of(chunk.x, labels))
