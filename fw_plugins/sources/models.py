"""``load_model``, which builds the model that a name, a file or a function stands for."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from torch import nn

from fw_plugins.core.checks import require_choice, require_count
from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError, suggestion
from fw_plugins.models.isolation import set_mode
from fw_plugins.models.loaded import LoadedModel, Normalize
from fw_plugins.models.wrapping import as_module, estimator_of
from fw_plugins.settings.values import require_plausible
from fw_plugins.sources.leaderboard import PREPROCESSINGS
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.programs import format_of
from fw_plugins.sources.requests import ModelRequest, label_kind_of, model_sources
from fw_plugins.sources.weights import Checkpoint
from fw_plugins.tables.columns import Column

PICKLES = (".pkl", ".pickle", ".joblib", ".sav")


def load_model(
    spec: str | Path,
    weights: str | Path | None = None,
    *,
    weights_key: str | None = None,
    model_dir: str | Path = "models",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: int | None = None,
    preprocessing: str | None = None,
    classes: int | None = None,
    data: str | None = None,
    norm: Norm | None = None,
    task: Any = None,
) -> LoadedModel:
    """Build a model and load its weights.

    Args:
        spec: ``timm:NAME``, ``hf:NAME``, ``robustbench:NAME`` or ``program:FILE``; an .onnx file
            or the folder of a ``transformers`` model; or a function that builds the model, as
            ``file.py:callable`` or ``module:callable``.
        weights: A safetensors file or a checkpoint, to use in place of the model's own weights.
            One of ``fw-plugins train`` brings the mean, std, size and preprocessing of its run.
        weights_key: Chooses among a checkpoint's sets of weights, such as "ema".
        model_dir: Where RobustBench's weights lie, or are downloaded to.
        mean: The mean for each channel, to normalise with in place of the model's own.
        std: The standard deviation that goes with ``mean``.
        size: The side of the images that the model will get, if it is not its own.
        preprocessing: One of RobustBench's ways to resize and crop, such as "Res256Crop224", to
            use in place of the model's own.
        classes: The number of classes for a new head on a hub's model, before training.
        data: Chooses by data set among RobustBench's models of one name.
        norm: Chooses among them by norm.
        task: One of ``fw_plugins.tasks``. A hub's model gets the head for it, or for
            ``Similarity`` none.

    Returns:
        The model in eval mode and on the CPU, with any normalisation inside it.

    Raises:
        InputError: If the model cannot be found, the weights do not fit it, or loading a file
            would run code in it.
    """
    if preprocessing is not None:
        require_choice("preprocessing", preprocessing, PREPROCESSINGS)
        if size is not None:
            raise InputError(f"{preprocessing} sets the images' size itself. Leave out --size.")
    if (mean is None) != (std is None):
        raise InputError("mean and std need each other. Give both or neither.")
    if weights is None and weights_key is not None:
        raise InputError("weights_key chooses within a file. Give that file as --weights.")
    for setting, count in {"size": size, "classes": classes}.items():
        if count is not None:
            require_count(setting, count)
            require_plausible(setting, count)
    stored = None if weights is None else Checkpoint.read(Path(weights), weights_key)
    trained = {} if stored is None else stored.schema.get("preprocessing", {})
    if mean is None:
        mean, std = trained.get("mean"), trained.get("std")
    is_trained_size = size is None and preprocessing is None
    if is_trained_size:
        size, preprocessing = trained.get("size"), trained.get("preprocessing")
    sources = model_sources()
    source, _, name = _with_source(str(spec)).partition(":")
    if source in sources and name:
        own = None if stored is None else stored.largest
        request = ModelRequest(
            name, own, Path(model_dir), classes, size, data, norm, label_kind_of(task)
        )
        model: LoadedModel = sources[source].load()(request)
    else:
        model = _build(str(spec), list(sources))
    if stored is not None:
        stored.load_into(model)
        _take_names(model, stored.schema)
    if is_trained_size and size is not None:
        resizing = Preprocessing.of(model, size)
        model.transform, model.shape = resizing.transform, (resizing.channels or 3, size, size)
    if preprocessing is not None:
        model.transform, side = PREPROCESSINGS[preprocessing]
        model.shape = (3, side, side)
        model.transform_at = None
    if mean is not None and std is not None:
        model.normalize = Normalize(mean, std)
    set_mode(model, False)
    return model


def _take_names(model: LoadedModel, schema: Mapping[str, Any]) -> None:
    """Give ``model`` the classes and columns of its training data, from ``Dataset.schema``."""
    if schema.get("class_names"):
        model.class_names = schema["class_names"]
    if schema.get("columns"):
        model.columns = [Column.from_json(column) for column in schema["columns"]]


def _with_source(spec: str) -> str:
    """Add the source to a bare path, which is enough for the formats that hold no code."""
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
    """Return what ``module:name`` or ``file.py:name`` stands for, or suggest ``sources``."""
    place, _, name = spec.rpartition(":")
    module = _import(place, sources)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = (known for known in dir(module) if not known.startswith("_"))
        raise InputError(f"{place} has no {name!r}.{suggestion(name, public)}") from None


def _build(spec: str, sources: list[str]) -> LoadedModel:
    """Call the user's function that ``spec`` names, unless it names a model already."""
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
    return LoadedModel(build if isinstance(build, nn.Module) else as_module(build))


def _import(place: str, sources: Sequence[str]) -> ModuleType:
    """Import a module or a file, which like a script may import its neighbours."""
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
