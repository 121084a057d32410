"""One run's examples, scored on another model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.data.dataset import fitted
from fw_plugins.errors import InputError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.result import wilson_interval
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.runs.revisit import Run, beside, opened, parts_of


@dataclass(frozen=True, repr=False)
class Transfer:
    """Tensors have one row per sample of the run."""

    labels: Tensor
    broken: Tensor
    """Where the example made the run's own model fail."""
    adversarial_prediction: Tensor
    prediction: Tensor | None
    """For the clean input, if the data was given."""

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
        return float(self._flags()["accuracy on the examples"].double().mean())

    @property
    def clean_accuracy(self) -> float | None:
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
    run: Run, model: UserModel, data: Any = None, *, batch_size: int | None = None
) -> Transfer:
    """Score the examples of a result or a run folder. The run's ``data`` adds clean accuracy."""
    result, module = opened(run), as_module(model)
    data = None if data is None else fitted(data, model)
    pairs = ((part, None) for part in parts_of(run)) if data is None else beside(run, data)
    on_examples, on_clean = [], []
    for part, chunk in pairs:
        with Ensemble(batch_size=batch_size).probing(module, part.adversarial) as other:
            if other.classes != result.classes:
                raise InputError(
                    f"The model has {other.classes} classes, but the run's had {result.classes}. "
                    "Transfer needs a model with the same classes."
                )
            on_examples += _predictions(other, part.adversarial)
            on_clean += [] if chunk is None else _predictions(other, chunk.x)
    broken, clean = result.correct & ~result.robust, torch.cat(on_clean) if on_clean else None
    return Transfer(result.labels.cpu(), broken.cpu(), torch.cat(on_examples), clean)


def _predictions(model: Model, inputs: Tensor) -> list[Tensor]:
    batches = (batch.to(model.device) for batch in inputs.split(model.batch_size))
    return [model.predict(batch) for batch in batches]
