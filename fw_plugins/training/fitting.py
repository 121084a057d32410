"""A whole training run: epochs, progress, and a folder to resume from."""

from collections.abc import Iterable, Mapping, Sized
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.data import chunks, in_memory, unpack
from fw_plugins.problem.checks import as_tensor, require_count
from fw_plugins.problem.isolation import seeded
from fw_plugins.runs import ranks, states
from fw_plugins.runs.store import claimed, write_json
from fw_plugins.training.randomness import random_state, set_random_state

if TYPE_CHECKING:
    from fw_plugins.training.trainer import AdversarialTrainer

LAST, BEST, HISTORY = "last.pt", "best.pt", "history.json"
OPTIMIZER_SETTINGS = ("lr", "momentum", "weight_decay", "radius")


def fit(
    trainer: "AdversarialTrainer",
    loader: Iterable[Any],
    epochs: int,
    validation: Any,
    out: str | Path | None,
    progress: bool,
    identity: Mapping[str, Any],
    about: Mapping[str, str],
) -> None:
    require_count("epochs", epochs)
    if isinstance(loader, Dataset) or in_memory(loader) is not None:
        raise InputTypeError(
            "fit takes batches. Pass DataLoader(dataset, batch_size, shuffle=True)."
        )
    if validation is not None:
        _check_validation(trainer, validation)
    folder = None if out is None else Path(out)
    trainer.history, trainer.best_weights = [], None
    identity = _identity(trainer, loader) | dict(identity)
    with (
        nullcontext() if folder is None else claimed(folder, identity, trainer.device, about=about)
    ):
        if folder is not None and (folder / LAST).exists():
            _resume(trainer, loader, folder)
            if progress and ranks.rank() == 0:
                tqdm.write(f"Loaded {folder}, with {len(trainer.history)} of {epochs} epochs done.")
        elif folder is not None:
            _save(trainer, loader, folder)
            states.load(folder / LAST)  # a state that cannot come back fails now
        for epoch in range(len(trainer.history), epochs):
            _train_epoch(trainer, loader, epoch, epochs, progress and ranks.rank() == 0)
            record = trainer.end_epoch(validation)
            if folder is not None:
                _save(trainer, loader, folder)
            if progress and ranks.rank() == 0:
                tqdm.write(str(record))


def _train_epoch(
    trainer: "AdversarialTrainer", loader: Any, epoch: int, epochs: int, progress: bool
) -> None:
    for name in ("sampler", "batch_sampler"):
        if hasattr(sampler := getattr(loader, name, None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
    try:
        batches = len(loader)
    except TypeError:
        batches = None
    trainer.begin_epoch(batches)
    title = f"epoch {epoch + 1}/{epochs}"
    with tqdm(loader, title, batches, leave=False, disable=not progress) as bar:
        for batch in bar:
            bar.set_postfix_str(f"loss {trainer.step(*unpack(batch)):.3f}", refresh=False)


def _check_validation(trainer: "AdversarialTrainer", validation: Any) -> None:
    if isinstance(validation, Iterable) and not hasattr(validation, "__len__"):
        raise InputTypeError(
            "The validation data is read every epoch. Pass a DataLoader or (x, y)."
        )
    with seeded(0, torch.device("cpu")):
        first = list(islice(chunks(validation, None), 1))
        if not first or first[0].y is None:
            raise InputError("The validation data holds no labelled samples. Check it.")
        trainer.attack_for(first[0].x, first[0].y)


def _identity(trainer: "AdversarialTrainer", loader: object) -> dict[str, Any]:
    assert trainer.update is not None
    threat, update = trainer.threat, trainer.update
    built, dataset = update.optimizer.defaults, getattr(loader, "dataset", None)
    return {
        "kind": "training",
        "norm": threat.norm,
        "eps": as_tensor("eps", threat.eps).unique().tolist()[-1],
        "budget": trainer.budget.name,
        **asdict(trainer.budget),
        "parameters": sum(weight.numel() for weight in trainer.network.parameters()),
        "optimizer": type(update.optimizer).__name__,
        "scheduler": update.scheduler and type(update.scheduler).__name__,
        "optimizer settings": {
            key: float(built[key]) for key in OPTIMIZER_SETTINGS if built.get(key)
        },
        "accumulate": update.accumulate,
        "max_grad_norm": update.max_grad_norm,
        "precision": trainer.precision,
        "samples": ranks.gather(len(dataset) if isinstance(dataset, Sized) else None)[0],
        **threat.scales(),
    }


def _save(trainer: "AdversarialTrainer", loader: object, folder: Path) -> None:
    """The best goes first: if the last is then lost, its epoch runs again to the same end."""
    random_states = ranks.gather(random_state(trainer.device, loader))
    if ranks.rank() == 0:
        best = trainer.best_epoch
        if best is not None and best is trainer.history[-1]:
            states.save(folder / BEST, {"model": trainer.best_weights, "epoch": asdict(best)})
        states.save(folder / LAST, trainer.state_dict() | {"random": random_states})
        _save_history(trainer, folder)
    ranks.gather(None)


def _save_history(trainer: "AdversarialTrainer", folder: Path) -> None:
    best = trainer.best_epoch
    epochs = [asdict(epoch) for epoch in trainer.history]
    write_json(folder / HISTORY, {"best_epoch": best and best.epoch, "epochs": epochs})


def _resume(trainer: "AdversarialTrainer", loader: object, folder: Path) -> None:
    state = states.load(folder / LAST)
    trainer.load_state_dict(state)
    if (folder / BEST).exists():
        trainer.best_weights = states.load(folder / BEST)["model"]
    if ranks.rank() < len(state["random"]):
        set_random_state(state["random"][ranks.rank()], trainer.device, loader)
    if ranks.rank() == 0:
        _save_history(trainer, folder)
