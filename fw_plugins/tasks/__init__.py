"""Tasks: what a model's output means, and when it is right. Pass one as ``task=``."""

from collections.abc import Mapping
from typing import Any

from fw_plugins.errors import InputError
from fw_plugins.tasks.base import Task
from fw_plugins.tasks.classification import Classification
from fw_plugins.tasks.classification import task_of as task_of
from fw_plugins.tasks.margin import Margin
from fw_plugins.tasks.multi_label import MultiLabel
from fw_plugins.tasks.regression import Regression
from fw_plugins.tasks.segmentation import Segmentation
from fw_plugins.tasks.similarity import Similarity

__all__ = [
    "Classification",
    "Margin",
    "MultiLabel",
    "Regression",
    "Segmentation",
    "Similarity",
    "Task",
]

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Classification, MultiLabel, Regression, Similarity, Margin, Segmentation)
}


def from_record(record: Mapping[str, Any]) -> Task:
    """Return the task that a stored result was made for, as far as its figures need it.

    Args:
        record: What ``Task.record`` returned.

    Raises:
        InputError: If the record names an unknown task.
    """
    settings = dict(record)
    if (name := settings.pop("name")) not in TASKS:
        raise InputError(f"The run is of the unknown task {name!r}. Upgrade fw-plugins to read it.")
    return TASKS[name].restored(settings)
