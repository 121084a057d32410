"""The source ``robustbench:NAME``, for a model of the zoo with its leaderboard's settings."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from PIL import Image

from fw_integrations.robustbench_import import import_robustbench
from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError, suggestion
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.sources.leaderboard import Board
from fw_plugins.sources.requests import ModelRequest
from fw_plugins.sources.weights import read_checkpoint

__all__ = ["import_robustbench", "load"]

# The leaderboard's figures for these are at a slightly smaller radius than its own.
PUBLISHED_RADII = {
    ("cifar10", "Linf", "Zhang2019Theoretically"): 0.031,
    ("cifar10", "Linf", "Huang2020Self"): 0.031,
    ("cifar10", "Linf", "Cui2020Learnable_34_10"): 0.031,
    ("cifar10", "Linf", "Cui2020Learnable_34_20"): 0.031,
    ("cifar10", "Linf", "Zhang2020Geometry"): 0.031,
    ("cifar100", "Linf", "Cui2020Learnable_34_10_LBGAT0"): 0.031,
    ("cifar100", "Linf", "Cui2020Learnable_34_10_LBGAT6"): 0.031,
    ("cifar100", "Linf", "Cui2020Learnable_34_20_LBGAT6"): 0.031,
}

# The norm of each of RobustBench's threat models. That of common corruptions has none.
NORMS: dict[str, Norm] = {"Linf": "Linf", "L2": "L2"}
MAIN_THREAT = "Linf"

DRIVE = "https://drive.google.com/uc?id="

Entry = tuple[str, str, str]
"""A data set, a threat model and a name."""


def load(request: ModelRequest) -> LoadedModel:
    """Load the model that ``request`` names, with its data set, norm, eps and preprocessing."""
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
        network = _pretrained(robustbench, chosen, entries[chosen]["gdrive_id"], request.folder)
    else:
        network = entries[chosen]["model"]()
    enums = robustbench.model_zoo.enums
    transform = robustbench.data.get_preprocessing(
        enums.BenchmarkDataset(dataset), enums.ThreatModel(threat), name, None
    )
    side = transform(Image.new("RGB", (512, 512))).shape[-1] if dataset == "imagenet" else 32
    board = Board(dataset, threat)
    return LoadedModel(
        network,
        transform=transform if dataset == "imagenet" else None,
        shape=(3, side, side),
        data=dataset,
        norm=NORMS.get(threat, NORMS[MAIN_THREAT]),
        eps=board.eps if board.exists else None,
        published_eps=PUBLISHED_RADII.get(chosen),
    )


def _choose(request: ModelRequest, entries: list[Entry]) -> Entry:
    """Choose among the models of one name. ``DATASET/NORM/NAME`` picks one outright."""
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
        lambda entry: entry[1] == MAIN_THREAT,
        lambda entry: entry[0] == "cifar10" and request.data is None,
    )
    for prefers in preferences:
        found = [entry for entry in found if prefers(entry)] or found
    if len(found) > 1:
        forms = " or ".join(f"robustbench:{'/'.join(entry)}" for entry in found)
        raise InputError(f"RobustBench has several models named {name}. Write {forms}.")
    return found[0]


def _files(entry: Entry, folder: Path) -> list[Path]:
    """Return a model's weight files in ``folder``. The members of an ensemble have one each."""
    place = folder / entry[0] / entry[1]
    return [*place.glob(f"{entry[2]}.pt"), *place.glob(f"{entry[2]}.pt_m*.pt")]


def _pretrained(robustbench: Any, entry: Entry, drive_ids: Any, folder: Path) -> Any:
    dataset, threat, name = entry
    try:
        with redirect_stdout(sys.stderr):
            return robustbench.load_model(name, folder, dataset, threat)
    except Exception as error:  # gdown, requests, the hub and torch each have their own kinds
        for path in _files(entry, folder):
            read_checkpoint(path)
        raise InputError(
            f"RobustBench cannot load {name} ({' '.join(str(error).split())[:160]}). "
            f"{_remedy(folder / dataset / threat / f'{name}.pt', drive_ids)}"
        ) from None


def _remedy(path: Path, drive_ids: str | list[str] | None) -> str:
    if not drive_ids:
        return "Its weights are not on Google Drive: check the network, or give them as --weights."
    files = (
        {path: drive_ids}
        if isinstance(drive_ids, str)
        else {Path(f"{path}_m{number}.pt"): one for number, one in enumerate(drive_ids)}
    )
    missing = {file: one for file, one in files.items() if not file.exists()}
    steps = (f"{DRIVE}{one} to {file}" for file, one in (missing or files).items())
    start = "Set --model-dir, or download" if missing else "If the files are not its own, download"
    return f"{start} in a browser: {' and '.join(steps)}"
