"""The validation of a model during training, by the quick ensemble on held-out data."""

from typing import Any

from torch import Tensor, nn

from fw_plugins.core import distributed
from fw_plugins.core.transfers import HOST
from fw_plugins.data.convert import as_dataset
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.isolation import seeded
from fw_plugins.models.wrapping import device_of
from fw_plugins.problem.verifier import UndefinedOutputError
from fw_plugins.tasks import Task
from fw_plugins.training.history import Accuracies
from fw_plugins.training.settings import TrainingSettings


def first_batch(validation: Any, task: Task) -> tuple[Tensor, Tensor]:
    """Return the first samples of the validation data, to check before any training.

    Raises:
        InputError: If the data can be read only once, or holds no labelled samples.
    """
    held_out = as_dataset(validation, task=task)
    if not held_out.is_repeatable:
        raise InputTypeError(
            "The validation data is read every epoch. Pass a DataLoader or (x, y)."
        )
    first = next(held_out.chunks(), None)
    if first is None or first.y is None:
        raise InputError("The validation data holds no labelled samples. Check it.")
    return first.x, first.y


def validated(model: nn.Module, settings: TrainingSettings, validation: Any) -> Accuracies:
    """Run the quick ensemble on the first rank, and return its figures on every rank.

    Raises:
        DivergedError: If the model's output is NaN or infinite.
    """
    found = None
    if distributed.rank() == 0:
        quick = EvaluationSettings(threat=settings.threat, task=settings.task, effort="quick")
        try:
            # A loader that shuffles must not move the run's random draws.
            with seeded(0, device_of(model, HOST)):
                found = Accuracies.of(run_in_memory(quick, model, validation))
        except UndefinedOutputError as error:
            raise DivergedError from error
    found = distributed.gather(found)[0]
    assert found is not None
    return found
