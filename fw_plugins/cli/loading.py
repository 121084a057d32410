"""The model, the data, the task and the threat that a command's settings name."""

import copy
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from fw_plugins.cli.settings import (
    CheckAttack,
    Diagnose,
    Evaluate,
    Leaderboard,
    Sources,
    TaskSettings,
    Train,
)
from fw_plugins.core import distributed
from fw_plugins.data.dataset import Dataset, Scale
from fw_plugins.errors import InputError
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.settings.reading import flags_of
from fw_plugins.settings.values import number, numbers
from fw_plugins.sources.data import load_data
from fw_plugins.sources.models import imported, load_model
from fw_plugins.sources.readers import NAMES, Split
from fw_plugins.sources.samples import IndexedDataset
from fw_plugins.tasks import TASKS, Classification, Task


def require(name: str, value: Any, example: str) -> Any:
    """Return the ``value`` of the flag ``name``, or ask for it with an ``example``."""
    if value is None:
        raise InputError(f"--{name} is missing. Add it, such as --{name} {example}.")
    return value


def model_of(
    settings: Evaluate | Train | Diagnose | CheckAttack | Leaderboard,
    classes: int | None = None,
    task: Any = None,
) -> LoadedModel:
    """Load the model that ``settings`` name. The other arguments are ``load_model``'s."""
    spec = require("model", settings.model, "timm:resnet18.a1_in1k")
    with distributed.in_turn():
        model = load_model(
            spec,
            settings.weights,
            weights_key=settings.weights_key,
            model_dir=settings.model_dir,
            mean=settings.mean,
            std=settings.std,
            size=settings.size,
            preprocessing=settings.preprocessing,
            classes=classes,
            data=settings.data,
            norm=settings.norm,
            task=task,
        )
    if isinstance(settings, Train) and next(model.parameters(), None) is None:
        raise InputError(f"{spec} has no weights that torch can train. Name a torch module.")
    return model


def data_of(
    settings: Sources,
    model: LoadedModel | None,
    split: Split = "test",
    like: IndexedDataset | None = None,
    task: Any = None,
) -> IndexedDataset:
    """Load the data that ``settings`` name. The other arguments are those of ``load_data``."""
    spec = require("data", settings.data or getattr(model, "data", None), "cifar10")
    data = load_data(
        spec,
        model,
        split=split,
        n=settings.n,
        size=settings.size,
        data_dir=settings.data_dir,
        class_order=settings.class_order,
        white=settings.white,
        label=settings.label,
        ignore=settings.ignore or (),
        images=settings.images,
        masks=settings.masks,
        column_types=_by_name("column-types", settings.column_types or {}),
        task=task,
        like=like,
    )
    if not settings.normalized or model is None:
        return data
    if model.normalize is None or spec in NAMES or data.files or data.columns:
        raise InputError("--normalized needs an .npz file, and the --mean and --std that it had.")
    return data.mapped(copy.deepcopy(model.normalize).cpu().undo)


def bounds_of(settings: Sources, data: Dataset) -> Any:
    """Return the bounds that ``settings`` give, or else the usual ones for ``data``."""
    if settings.bounds is None:
        return data.bounds()
    if len(settings.bounds) != 2:
        raise InputError("bounds needs two numbers, such as --bounds 0,255 or --bounds=-1,1.")
    return settings.bounds[0], settings.bounds[1]


def threat_of(
    settings: Evaluate | Diagnose | CheckAttack, model: LoadedModel, data: Dataset
) -> dict[str, Any]:
    """Return the eps, the norm and the bounds. A benchmark's eps holds only in its own norm."""
    norm = settings.norm or model.norm
    own = model.eps if norm == model.norm else None
    eps = require("eps", own if settings.eps is None else settings.eps, "8/255")
    return {"eps": eps, "norm": norm, "bounds": bounds_of(settings, data)}


def scale_of(written: str | Mapping[str, Any] | None) -> Scale:
    """Return ``--scale`` as ``Dataset.scale`` takes it.

    Args:
        written: Numbers with commas, an .npy file, pairs like ``months=3,amount=500``, ``range``,
            ``range:FILE``, or a config file's mapping from column to number.
    """
    if isinstance(written, str) and written.partition(":")[0] == "range":
        return written
    if isinstance(written, str) and ("=" not in written or written.lower().endswith(".npy")):
        return table_of("scale", written)  # type: ignore[no-any-return]
    if written is None:
        return None
    return {name: number(value) for name, value in _by_name("scale", written).items()}


def _by_name(flag: str, written: str | Mapping[str, Any]) -> dict[str, Any]:
    """Return the pairs in ``a=1,b=2``, or in a config file's mapping."""
    if isinstance(written, Mapping):
        return {str(name): value for name, value in written.items()}
    values = {}
    for pair in written.split(","):
        name, _, value = (part.strip() for part in pair.rpartition("="))
        if not name or name in values:
            raise InputError(f"--{flag} has {pair!r}. Name each column once, as in name=value.")
        values[name] = value
    return values


def table_of(name: str, written: str | None) -> Any:
    """Return the numbers of the flag ``name``, which are written with commas or in an .npy file."""
    if written is None:
        return None
    if not written.lower().endswith(".npy"):
        return np.array(numbers(written)).squeeze()
    try:
        return np.load(written, allow_pickle=False)
    except (ValueError, EOFError):
        raise InputError(
            f"--{name} {written} is no array of plain numbers. Save it again with numpy.save."
        ) from None


def about(settings: Sources, model: LoadedModel, data: Dataset) -> dict[str, str]:
    """Return what a report should say of the model and the data."""
    return source_flags(settings, model) | model.about | data.about


def source_flags(settings: Sources, model: LoadedModel) -> dict[str, str]:
    """Return the flags that name the model and the data, as another command would take them."""
    flags = {
        "model": settings.model,
        "weights": settings.weights,
        "weights-key": settings.weights_key,
        "class-order": settings.class_order,
        "data": settings.data or model.data,
        "size": settings.size,
        "preprocessing": settings.preprocessing,
        "mean": settings.mean,
        "std": settings.std,
        "white": settings.white,
        "label": settings.label,
        "ignore": settings.ignore,
        "column-types": settings.column_types,
    }
    return {flag: _as_text(value) for flag, value in flags.items() if value is not None}


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={item}" for name, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def say(*words: object) -> None:
    """Print ``words`` once, however many processes run the command."""
    if distributed.rank() == 0:
        print(*words, flush=True)


def named_task(
    settings: TaskSettings, threshold: tuple[float, ...] | None, threshold_flag: str = "--threshold"
) -> Task | None:
    """Return the task of ``--task``, built from the flags that are named like its settings.

    Args:
        settings: The command's settings.
        threshold: The task's threshold.
        threshold_flag: Its flag, since ``train`` has a ``--threshold`` of its own.

    Returns:
        The task, or None for a classifier.

    Raises:
        InputError: If the task lacks a flag that it needs, or has no use for one that is given.
    """
    written = {one.name: getattr(settings, one.name) for one in fields(TaskSettings)}
    flags = {name: flags_of(name)[0] for name in written} | {"threshold": threshold_flag}
    written["threshold"] = threshold
    kind = TASKS[written.pop("task")]
    given = {name: _unwrapped(value) for name, value in written.items() if value is not None}
    taken = {one.name: one for one in fields(kind)}
    for name in given:
        if name not in taken:
            owners = [task.name for task in TASKS.values() if name in task.__dataclass_fields__]
            raise InputError(
                f"{flags[name]} has no meaning for {kind.name}. Remove it, or add "
                f"--task {' or '.join(owners)}."
            )
    for name, one in taken.items():
        if one.default is MISSING and name not in given:
            raise InputError(f"--task {kind.name} needs {flags[name]}. Add it.")
    if "function" in given:
        given["function"] = imported(given["function"])
    return None if kind is Classification else kind(**given)


def _unwrapped(value: Any) -> Any:
    """Return a list of one value as that value, which then holds for every output."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value
