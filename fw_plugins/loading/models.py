"""From ``SOURCE:NAME``, ``module:callable`` or ``file.py:callable`` to a model."""

import inspect
import sys
from collections.abc import Sequence
from functools import reduce
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from torch import nn

from fw_plugins.core.checks import require_count
from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError
from fw_plugins.loading.loaded import LoadedModel, ModelRequest, Normalize
from fw_plugins.loading.programs import format_of
from fw_plugins.loading.weights import Checkpoint
from fw_plugins.models.numpy_models import estimator_of
from fw_plugins.models.wrapping import as_module
from fw_plugins.settings.values import require_plausible, suggestion

ENTRY_POINT_GROUP = "fw_plugins.models"
PICKLES = (".pkl", ".pickle", ".joblib", ".sav")


def model_sources() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def load_model(
    spec: str | Path,
    weights: str | Path | None = None,
    *,
    weights_key: str | None = None,
    model_dir: str | Path = "models",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: int | None = None,
    classes: int | None = None,
    data: str | None = None,
    norm: Norm | None = None,
) -> LoadedModel:
    """The model in eval mode, on the CPU, with any normalisation inside it.

    ``weights_key`` chooses among a checkpoint's sets of weights. ``classes`` gives a hub's model a
    new head. ``data`` and ``norm`` choose among RobustBench's models of one name.
    """
    if (mean is None) != (std is None):
        raise InputError("mean and std need each other. Give both or neither.")
    if weights is None and weights_key is not None:
        raise InputError("weights_key chooses within a file. Give that file as --weights.")
    for setting, count in {"size": size, "classes": classes}.items():
        if count is not None:
            require_count(setting, count)
            require_plausible(setting, count)
    stored = None if weights is None else Checkpoint.read(Path(weights), weights_key)
    sources = model_sources()
    source, _, name = _with_source(str(spec)).partition(":")
    if source in sources and name:
        own = None if stored is None else stored.largest
        request = ModelRequest(name, own, Path(model_dir), classes, size, data, norm)
        model: LoadedModel = sources[source].load()(request)
    else:
        model = _call(str(spec), list(sources))
    if stored is not None:
        stored.load_into(model.network)
    if mean is not None and std is not None:
        model.normalize = Normalize(mean, std)
    return model.eval()


def _with_source(spec: str) -> str:
    """A path alone is enough for the formats that hold no code."""
    path = Path(spec)
    if (path / "config.json").is_file():
        return f"hf:{spec}"
    if not path.is_file():
        return spec
    if path.suffix.lower() == ".onnx":
        return f"onnx:{spec}"
    if kind := format_of(path):
        raise InputError(
            f"{spec} is a {kind} file, and loading one can run any code. If you trust it, name it "
            f"as a program: program:{spec}"
        )
    if path.suffix.lower() in PICKLES:
        raise InputError(
            f"{spec} is a pickle, and loading one can run any code. If you trust it, load it in a "
            "function of yours that returns the classifier, and name that as model.py:build."
        )
    return spec


def imported(spec: str, sources: Sequence[str] = ()) -> Any:
    """What ``module:name`` or ``file.py:name`` stands for."""
    place, _, name = spec.rpartition(":")
    module = _import(place, sources)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = (known for known in dir(module) if not known.startswith("_"))
        raise InputError(f"{place} has no {name!r}.{suggestion(name, public)}") from None


def _call(spec: str, sources: list[str]) -> LoadedModel:
    place, _, name = spec.rpartition(":")  # the last colon: a Windows path has its own
    if not place or not name:
        forms = ", ".join(f"{source}:NAME" for source in sources)
        raise InputError(
            f"{spec!r} names no model. Write {forms}, module:callable or file.py:callable, "
            "and pass any weights file as --weights."
        )
    build = imported(spec, sources)
    if callable(build) and not isinstance(build, nn.Module):
        try:
            inspect.signature(build).bind()
        except TypeError as error:
            raise InputError(
                f"{spec} cannot be called without arguments ({error}). "
                "Name a function that builds the model."
            ) from None
        build = build()
    if not callable(build) and estimator_of(build) is None:
        raise InputError(
            f"{spec} gave a {type(build).__name__}. Return a torch.nn.Module, a fitted "
            "scikit-learn classifier, or a function from inputs to scores."
        )
    if isinstance(build, LoadedModel):
        return build
    if isinstance(build, nn.Module):
        return LoadedModel(build)
    return LoadedModel(as_module(build))


def _import(place: str, sources: Sequence[str]) -> ModuleType:
    """As a script would be run: it may import its neighbours."""
    path = Path(place)
    is_file = path.suffix == ".py"
    sys.path.append(str(path.resolve().parent if is_file else Path.cwd()))
    if is_file:
        found = spec_from_file_location(f"fw_plugins_model_{path.stem}", path)
        if not path.is_file() or found is None or found.loader is None:
            raise InputError(f"There is no file {place}. Give its path from the current folder.")
        module = sys.modules[found.name] = module_from_spec(found)
        cloudpickle.register_pickle_by_value(module)  # no other process can import that name
        try:
            found.loader.exec_module(module)
        except (ImportError, SyntaxError) as error:
            raise InputError(
                f"{place} cannot be imported ({error}). Mend it, or if it belongs to a package, "
                "name it as package.module:callable."
            ) from error
        return module
    try:
        return import_module(place)
    except (ModuleNotFoundError, TypeError) as error:
        others = f", and the model sources are {', '.join(sources)}" if sources else ""
        raise InputError(
            f"{place!r} cannot be imported ({error}){others}."
            f"{suggestion(place, sources) or ' A file must end in .py.'}"
        ) from None
