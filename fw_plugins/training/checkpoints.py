"""The checkpoints of a run of ``fit``, which are saved after each epoch and lost by no resume."""

import random
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from fw_plugins.core import distributed
from fw_plugins.errors import InputError
from fw_plugins.runs.folder import RunFolder
from fw_plugins.runs.identity import require_same
from fw_plugins.training.history import BeforeAndAfter, Epoch, shortcomings
from fw_plugins.training.update import Weights

LAST, BEST = "last.pt", "best.pt"


class Resumable(Protocol):
    """The part of the trainer that checkpoints read and restore."""

    history: list[Epoch]
    best_epoch: Epoch | None
    best_weights: Weights | None

    @property
    def device(self) -> torch.device: ...

    @property
    def comparison(self) -> BeforeAndAfter | None: ...

    def forget_epochs(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class Checkpoints:
    """The files ``last.pt``, ``best.pt`` and ``history.json`` of one run.

    Attributes:
        folder: The run's folder.
        trainer: The trainer whose state they hold.
        loader: The training data's loader, whose random generators they hold too.
        details: Those of the run's identity, which must agree with the stored ones.
        schema: The names of the data's columns and classes, which go beside the weights.
    """

    folder: RunFolder
    trainer: Resumable
    loader: object
    details: dict[str, Any]
    schema: Mapping[str, Any] | None

    def open(self) -> None:
        """Resume the run, or begin it. A refusal leaves the folder and the trainer as they were."""
        last, best = (self.folder.load_checkpoint(name) for name in (LAST, BEST))
        done = 0 if last is None else len(last["history"])
        self._require_nothing_later(done, best, is_missing=last is None)
        distributed.gather(None)  # every rank has read before the first writes
        if last is None:
            self.trainer.forget_epochs()
            self.save()
            self.folder.load_checkpoint(LAST)  # a state that cannot come back fails now
            return
        # What only one of the two starts could read is not compared.
        require_same(self.folder.path, self.details | last["setup"], self.details)
        self.details = last["setup"] | self.details
        self.trainer.load_state_dict(last)
        self._take_best(best, last)
        if distributed.rank() < len(last["random"]):
            set_training_random_state(
                last["random"][distributed.rank()], self.trainer.device, self.loader
            )
        if distributed.rank() == 0:
            if best is None:
                self._save_best()
            self._save_history()

    def save(self) -> None:
        """Save the best first: if the last is then lost, its epoch runs again to the same end."""
        generators = distributed.gather(training_random_state(self.trainer.device, self.loader))
        if distributed.rank() == 0:
            self._save_best()
            more = {"random": generators, "setup": self.details, "schema": self.schema}
            state = self.trainer.state_dict() | more
            self.folder.save_checkpoint(LAST, state)
            self._save_history()
        distributed.gather(None)

    def _require_nothing_later(
        self, done: int, best: dict[str, Any] | None, *, is_missing: bool
    ) -> None:
        history = self.folder.load_history()
        reached = 0 if history is None else len(history["epochs"])
        if best is not None:  # a kill can leave it one epoch ahead
            reached = max(reached, best["epoch"]["epoch"] - (not is_missing))
        if reached > done:
            state = "is missing" if is_missing else f"ends at epoch {done}"
            raise InputError(
                f"The run in {self.folder.path} has reached epoch {reached}, but its {LAST} "
                f"{state}, so going on would overwrite its results. Restore {LAST}, or choose "
                "another folder."
            )

    def _take_best(self, best: dict[str, Any] | None, last: dict[str, Any]) -> None:
        trainer = self.trainer
        trainer.best_weights = best and best["model"]
        if best is not None and best["epoch"]["epoch"] <= len(trainer.history):
            trainer.best_epoch = trainer.history[best["epoch"]["epoch"] - 1]
        elif best is None and trainer.best_epoch is not None:
            if trainer.best_epoch is trainer.history[-1]:
                trainer.best_weights = last["model"]
            else:
                warnings.warn(
                    f"{self.folder.path / BEST} is missing. It is written again only by an epoch "
                    f"that beats epoch {trainer.best_epoch.epoch}.",
                    stacklevel=4,
                )

    def _save_best(self) -> None:
        best, weights = self.trainer.best_epoch, self.trainer.best_weights
        if best is not None and best is self.trainer.history[-1]:
            state = {"model": weights, "epoch": asdict(best), "schema": self.schema}
            self.folder.save_checkpoint(BEST, state)

    def _save_history(self) -> None:
        trainer = self.trainer
        record = history_record(trainer.history, trainer.best_epoch, trainer.comparison)
        self.folder.save_history(record)


def history_record(
    epochs: list[Epoch], best: Epoch | None, comparison: BeforeAndAfter | None
) -> dict[str, Any]:
    """Return the content of ``history.json``, with the ways in which the run has failed so far."""
    faults = []
    if epochs:
        result = replace(best or epochs[-1], eps_share=epochs[-1].eps_share)
        figures = (comparison.before, comparison.after) if comparison else (None, None)
        faults = shortcomings(result, *figures)
    return {
        "shortcomings": faults,
        "best_epoch": None if best is None else best.epoch,
        "comparison": None if comparison is None else asdict(comparison),
        "epochs": [asdict(epoch) for epoch in epochs],
    }


def _generators(loader: object) -> list[torch.Generator]:
    holders = loader, getattr(loader, "batch_sampler", None)
    owners = loader, *(getattr(holder, "sampler", None) for holder in holders)
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def training_random_state(device: torch.device, loader: object) -> dict[str, Any]:
    """Return the state of every random generator that a training run draws from."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
        "loader": [generator.get_state() for generator in _generators(loader)],
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_training_random_state(
    state: Mapping[str, Any], device: torch.device, loader: object
) -> None:
    """Restore what ``random_state`` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for generator, stored in zip(_generators(loader), state["loader"], strict=False):
        generator.set_state(stored)
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
