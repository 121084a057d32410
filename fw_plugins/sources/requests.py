"""Model sources, which are the entry points that turn ``SOURCE:NAME`` into a model."""

from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from torch import Tensor

from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError
from fw_plugins.tasks.base import LabelKind

ENTRY_POINT_GROUP = "fw_plugins.models"


@dataclass(frozen=True)
class ModelRequest:
    """What a model source is asked for. A source is a function from this to a ``LoadedModel``.

    Attributes:
        name: What follows the source's name and the colon.
        weights: The user's own weights, if any. They are loaded afterwards, so the source need
            not fetch any, but it may size the head by them.
        folder: Where the source may keep the files that it downloads.
        classes: The number of classes of the data that the model is about to be trained on.
        size: The side of the images, if the user chose one.
        data: The name of the data, which may choose among models of one name.
        norm: The norm, which may do so too.
        label_kind: What the model is to predict, which may choose its head.
    """

    name: str
    weights: dict[str, Tensor] | None
    folder: Path
    classes: int | None
    size: int | None
    data: str | None
    norm: Norm | None
    label_kind: LabelKind = "class"


def model_sources() -> dict[str, EntryPoint]:
    """Return the installed model sources by name."""
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def label_kind_of(task: object) -> LabelKind:
    """Return the kind of label that ``task`` takes. Without a task, a model is a classifier."""
    if task is None:
        return "class"
    if not hasattr(task, "label_kind"):
        raise InputError(f"task is {task!r:.60}. Pass one of fw_plugins.tasks, or None.")
    kind: LabelKind = task.label_kind
    return kind
