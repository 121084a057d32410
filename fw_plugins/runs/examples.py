"""A finished run's examples: read again one chunk at a time, and scored on another model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.checks import checked_labels
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Chunk, Dataset
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.confidence import wilson_interval
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.records import digests_of
from fw_plugins.evaluation.run import probed
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.runs.folder import RunFolder

ResultOrFolder = Evaluation | str | Path
"""A result in memory, or its folder."""


def opened(run: ResultOrFolder) -> Evaluation:
    """Return a run's result. A folder's examples stay on disk."""
    return run if isinstance(run, Evaluation) else RunFolder(run).load_evaluation(examples=False)


def stored_parts(run: ResultOrFolder) -> Iterator[Evaluation]:
    """Yield a run's result with its examples, in parts that fit in memory."""
    if isinstance(run, Evaluation):
        run.require_examples()
        return iter([run])
    return RunFolder(run).results(examples=True)


def with_data(run: ResultOrFolder, data: Dataset) -> Iterator[tuple[Evaluation, Chunk]]:
    """Yield each part of a run's result with the samples that it was made from.

    Raises:
        InputError: If the data is not that of the run.
    """
    parts = stored_parts(run)
    first = next(parts)
    identity = first.record.identity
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


@dataclass(frozen=True, repr=False)
class Transfer:
    """A second model's answers to a run's examples. Tensors have one row per sample of the run.

    Attributes:
        labels: The true classes.
        broken: Whether the example made the run's own model fail.
        adversarial_prediction: The second model's class for the example.
        prediction: Its class for the clean input, if the data was given.
    """

    labels: Tensor
    broken: Tensor
    adversarial_prediction: Tensor
    prediction: Tensor | None

    def _flags(self) -> dict[str, Tensor]:
        right = self.adversarial_prediction == self.labels
        fooled = ~right & (self.adversarial_prediction >= 0)  # NaN is no prediction
        if self.prediction is None:
            return {"accuracy on the examples": right, "success rate": fooled[self.broken]}
        correct = self.prediction == self.labels
        return {
            "clean accuracy": correct,
            "accuracy on the examples": right,
            "success rate": fooled[self.broken & correct],
        }

    @property
    def accuracy(self) -> float:
        """The second model's accuracy on the examples."""
        return float(self._flags()["accuracy on the examples"].double().mean())

    @property
    def clean_accuracy(self) -> float | None:
        """Its accuracy on the clean inputs, or None if the data was not given."""
        correct = self._flags().get("clean accuracy")
        return None if correct is None else float(correct.double().mean())

    @property
    def success_rate(self) -> float:
        """The share of the successful examples that also fool this model.

        Given the data, only those count whose clean input it gets right.
        """
        return float(self._flags()["success rate"].double().mean())

    def __repr__(self) -> str:
        lines = [f"{'':<26}{'share':>8}{'of':>8}   95% interval"]
        for name, flags in self._flags().items():
            if len(flags):
                low, high = wilson_interval(int(flags.sum()), len(flags))
                share = float(flags.double().mean())
                lines.append(f"{name:<26}{share:8.2%}{len(flags):8,}   {low:.1%} to {high:.1%}")
        return "\n".join([*lines, "This is no robust accuracy: a direct attack is stronger."])


def transfer(
    run: ResultOrFolder, model: UserModel, data: Any = None, *, batch_size: int | None = None
) -> Transfer:
    """Score a run's examples on another model, without attacking it.

    Args:
        run: A result with its examples, or a run folder.
        model: A model with the same inputs and classes as that of the run.
        data: The run's data. It adds the clean accuracy, and limits the success rate to the samples
            that ``model`` gets right.
        batch_size: The samples in one call of the model. None chooses it by the device.

    Returns:
        The model's answers, with its accuracy and the examples' success rate.

    Raises:
        InputError: If the model has other classes, or the data is not that of the run.
    """
    result = opened(run)
    if not result.task.has_classes:
        raise InputError(
            f"Transfer is scored only for classifiers, but the run's task is {result.task.name}. "
            "Take the examples from load_evaluation(folder).adversarial."
        )
    data = None if data is None else as_dataset(data, model)
    module = as_module(model, () if data is None else data.columns)
    pairs = ((part, None) for part in stored_parts(run)) if data is None else with_data(run, data)
    on_examples, on_clean = [], []
    for part, chunk in pairs:
        examples = Chunk(0, 0, part.adversarial, None, {} if chunk is None else chunk.side_inputs)
        with probed(EvaluationSettings(batch_size=batch_size), module, examples) as engine:
            other = engine.model
            if other.classes != result.classes:
                raise InputError(
                    f"The model has {other.classes} classes, but the run's had {result.classes}. "
                    "Transfer needs a model with the same classes."
                )
            on_examples.append(other.predict(part.adversarial))
            on_clean += [] if chunk is None else [other.predict(chunk.x)]
    clean = torch.cat(on_clean) if on_clean else None
    return Transfer(result.labels.cpu(), result.broken.cpu(), torch.cat(on_examples), clean)
