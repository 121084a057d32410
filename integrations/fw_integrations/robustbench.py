"""``robustbench:NAME``, with the data set, norm, eps and preprocessing of its leaderboard."""

import base64
import hashlib
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image

from fw_plugins.errors import InputError
from fw_plugins.hosts import MissingHostError
from fw_plugins.settings.values import suggestion
from fw_plugins.sources.checkpoints import read_checkpoint
from fw_plugins.sources.loaded import LoadedModel, ModelRequest

RADII = {
    ("cifar10", "Linf"): 8 / 255,
    ("cifar10", "L2"): 0.5,
    ("cifar100", "Linf"): 8 / 255,
    ("imagenet", "Linf"): 4 / 255,
}
# The leaderboard's figures for these are at a slightly smaller radius than its own.
PUBLISHED_RADII = {
    ("cifar10", "Linf", "Zhang2019Theoretically"): 0.031,
    ("cifar10", "Linf", "Huang2020Self"): 0.031,
    ("cifar10", "Linf", "Cui2020Learnable_34_10"): 0.031,
    ("cifar10", "Linf", "Cui2020Learnable_34_20"): 0.031,
}

Entry = tuple[str, str, str]
"""A data set, a threat model and a name."""


@cache
def import_robustbench() -> Any:
    """RobustBench, which does not import as it is installed."""
    _require_own_files()
    stand_ins = {
        name: ModuleType(name) for name in ("autoattack", "autoattack.state", "pkg_resources")
    }
    vars(stand_ins["autoattack"]).update(AutoAttack=import_module("pyautoattack").AutoAttack)
    vars(stand_ins["autoattack.state"]).update(EvaluationState=None)
    vars(stand_ins["pkg_resources"]).update(resource_filename=_beside_module)
    added = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(added)
    try:
        return import_module("robustbench")
    finally:
        for name in added:
            del sys.modules[name]


def _beside_module(module: str, file: str) -> str:
    return str(Path(str(sys.modules[module].__file__)).parent / file)


def _require_own_files() -> None:
    """torchattacks installs an old copy of RobustBench under the same name."""
    try:
        installed = metadata.distribution("robustbench")
    except metadata.PackageNotFoundError:
        raise MissingHostError("robustbench") from None
    for file in installed.files or ():
        if file.parts[0] != "robustbench" or file.suffix != ".py" or file.hash is None:
            continue
        path = Path(file.locate())
        digest = hashlib.new(file.hash.mode, path.read_bytes() if path.exists() else b"").digest()
        if base64.urlsafe_b64encode(digest).decode().rstrip("=") != file.hash.value:
            raise InputError(
                "RobustBench's files were overwritten, as installing torchattacks does. Repair it: "
                f"{sys.executable} -m pip install --force-reinstall --no-deps "
                f"robustbench=={installed.version}"
            )


def load(request: ModelRequest) -> LoadedModel:
    robustbench = import_robustbench()
    entries = {
        (dataset.value, threat.value, name): entry
        for dataset, threats in robustbench.model_zoo.model_dicts.items()
        for threat, models in threats.items()
        for name, entry in models.items()
        if not threat.value.endswith("_3d")
    }
    dataset, threat, name = chosen = _choose(request, list(entries))
    if request.weights is None:
        network = _pretrained(robustbench, chosen, request.folder)
    else:
        network = entries[chosen]["model"]()
    enums = robustbench.model_zoo.enums
    transform = robustbench.data.get_preprocessing(
        enums.BenchmarkDataset(dataset), enums.ThreatModel(threat), name, None
    )
    side = transform(Image.new("RGB", (512, 512))).shape[-1] if dataset == "imagenet" else 32
    return LoadedModel(
        network,
        transform=transform if dataset == "imagenet" else None,
        shape=(3, side, side),
        data=dataset,
        norm="L2" if threat == "L2" else "Linf",
        eps=RADII.get((dataset, threat)),
        published_eps=PUBLISHED_RADII.get(chosen),
    )


def _choose(request: ModelRequest, entries: list[Entry]) -> Entry:
    """One name often stands for several models. ``DATASET/NORM/NAME`` picks one outright."""
    *qualifiers, name = request.name.split("/")
    found = [e for e in entries if e[2] == name and set(qualifiers) <= set(e[:2])]
    if not found:
        is_known = any(entry[2] == name for entry in entries)
        known = ("/".join(entry) if is_known else entry[2] for entry in entries)
        near = suggestion(request.name, known) or " Its leaderboard lists the names."
        raise InputError(f"RobustBench has no model {request.name!r}.{near}")
    preferences: tuple[Callable[[Entry], bool], ...] = (
        lambda entry: entry[0] == request.data,
        lambda entry: entry[1] == request.norm,
        lambda entry: bool(_files(entry, request.folder)),
        lambda entry: entry[1] == "Linf",
        lambda entry: entry[0] == "cifar10" and request.data is None,
    )
    for prefers in preferences:
        found = [entry for entry in found if prefers(entry)] or found
    if len(found) > 1:
        forms = " or ".join(f"robustbench:{'/'.join(entry)}" for entry in found)
        raise InputError(f"RobustBench has several models named {name}. Write {forms}.")
    return found[0]


def _files(entry: Entry, folder: Path) -> list[Path]:
    """The members of an ensemble have a file each."""
    place = folder / entry[0] / entry[1]
    return [*place.glob(f"{entry[2]}.pt"), *place.glob(f"{entry[2]}.pt_m*.pt")]


def _pretrained(robustbench: Any, entry: Entry, folder: Path) -> Any:
    dataset, threat, name = entry
    try:
        with redirect_stdout(sys.stderr):
            return robustbench.load_model(name, folder, dataset, threat)
    except Exception as error:  # gdown, requests, the hub and torch each have their own kinds
        for path in _files(entry, folder):
            read_checkpoint(path)
        raise InputError(
            f"RobustBench cannot load {name} ({' '.join(str(error).split())[:160]}). Download its "
            f"weights in a browser, to {folder / dataset / threat / name}.pt, or set --model-dir."
        ) from None
