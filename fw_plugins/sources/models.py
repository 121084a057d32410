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

from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError
from fw_plugins.problem.checks import require_count
from fw_plugins.settings.reading import suggestion
from fw_plugins.settings.values import require_plausible
from fw_plugins.sources.loaded import LoadedModel, ModelRequest, Normalize
from fw_plugins.sources.weights import Checkpoint

ENTRY_POINT_GROUP = "fw_plugins.models"


def model_sources() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def load_model(
    spec: str,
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

    ``weights_key`` chooses among a checkpoint's sets of weights. ``classes`` gives a timm model a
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
    source, _, name = spec.partition(":")
    if source in sources and name:
        own = None if stored is None else stored.largest
        request = ModelRequest(name, own, Path(model_dir), classes, size, data, norm)
        model: LoadedModel = sources[source].load()(request)
    else:
        model = _call(spec, list(sources))
    if stored is not None:
        stored.load_into(model.network)
    if mean is not None and std is not None:
        model.normalize = Normalize(mean, std)
    return model.eval()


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
    if not isinstance(build, nn.Module):
        try:
            inspect.signature(build).bind()
        except TypeError as error:
            raise InputError(
                f"{spec} cannot be called without arguments ({error}). "
                "Name a function that builds the model."
            ) from None
        build = build()
    if not isinstance(build, nn.Module):
        raise InputError(f"{spec} returned a {type(build).__name__}. Return a torch.nn.Module.")
    return build if isinstance(build, LoadedModel) else LoadedModel(build)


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
