"""The model, the data and the threat that a command's settings name."""

import copy
from typing import Any

import numpy as np

from fw_plugins.core import distributed
from fw_plugins.data.dataset import bounds_for
from fw_plugins.data.named import NAMES, Split, load_data
from fw_plugins.data.samples import Samples
from fw_plugins.errors import InputError
from fw_plugins.loading.loaded import LoadedModel
from fw_plugins.loading.models import load_model
from fw_plugins.settings.commands import Diagnose, Evaluate, Leaderboard, Sources, Train
from fw_plugins.settings.values import numbers


def require(name: str, value: Any, example: str) -> Any:
    if value is None:
        raise InputError(f"--{name} is missing. Add it, such as --{name} {example}.")
    return value


def model_of(
    settings: Evaluate | Train | Diagnose | Leaderboard, classes: int | None = None
) -> LoadedModel:
    names = ("weights_key", "model_dir", "mean", "std", "size", "data", "norm")
    spec = require("model", settings.model, "timm:resnet18.a1_in1k")
    with distributed.in_turn():
        options = {name: getattr(settings, name) for name in names}
        model = load_model(spec, settings.weights, classes=classes, **options)
    if isinstance(settings, Train) and next(model.parameters(), None) is None:
        raise InputError(f"{spec} has no weights that torch can train. Name a torch module.")
    return model


def data_of(settings: Sources, model: LoadedModel | None, split: Split = "test") -> Samples:
    spec = require("data", settings.data or getattr(model, "data", None), "cifar10")
    names = ("n", "size", "data_dir", "class_order", "white", "label", "images")
    options = {name: getattr(settings, name) for name in names}
    data = load_data(spec, model, split=split, ignore=settings.ignore or (), **options)
    if not settings.normalized or model is None:
        return data
    if model.normalize is None or spec in NAMES or data.files:
        raise InputError("--normalized needs an .npz file, and the --mean and --std that it had.")
    return data.mapped(copy.deepcopy(model.normalize).cpu().undo)


def bounds_of(settings: Sources, data: Samples) -> Any:
    if settings.bounds is None:
        return bounds_for(data, "data")
    if len(settings.bounds) != 2:
        raise InputError("bounds needs two numbers, such as --bounds 0,255 or --bounds=-1,1.")
    return settings.bounds[0], settings.bounds[1]


def threat_of(settings: Evaluate | Diagnose, model: LoadedModel, data: Samples) -> dict[str, Any]:
    """A leaderboard's eps holds only in its own norm."""
    norm = settings.norm or model.norm
    own = model.eps if norm == model.norm else None
    eps = require("eps", own if settings.eps is None else settings.eps, "8/255")
    return {"eps": eps, "norm": norm, "bounds": bounds_of(settings, data)}


def table_of(name: str, written: str | None) -> Any:
    """Numbers with commas, or those of an .npy file."""
    if written is None or (name, written) == ("scale", "range"):
        return written
    if not written.lower().endswith(".npy"):
        return np.array(numbers(written)).squeeze()
    try:
        return np.load(written, allow_pickle=False)
    except (ValueError, EOFError):
        raise InputError(
            f"--{name} {written} is no array of plain numbers. Save it again with numpy.save."
        ) from None


def about(settings: Sources, model: LoadedModel, data: Samples) -> dict[str, str]:
    return source_flags(settings, model) | model.about | data.about


def source_flags(settings: Sources, model: LoadedModel) -> dict[str, str]:
    names = {
        "model": settings.model,
        "weights": settings.weights,
        "weights-key": settings.weights_key,
        "class-order": settings.class_order,
        "data": settings.data or model.data,
    }
    names |= {
        key: getattr(settings, key) for key in ("size", "mean", "std", "white", "label", "ignore")
    }
    return {key: _as_flag(value) for key, value in names.items() if value is not None}


def _as_flag(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def say(*words: object) -> None:
    if distributed.rank() == 0:
        print(*words, flush=True)
