"""The checkpoints of a run of ``fit``: saved after each epoch, and never lost by resuming."""

import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fw_plugins.core import distributed
from fw_plugins.errors import InputError
from fw_plugins.runs import states
from fw_plugins.runs.store import read_json, write_json
from fw_plugins.training.randomness import random_state, set_random_state
from fw_plugins.training.stepping import BatchTrainer

LAST, BEST, HISTORY = "last.pt", "best.pt", "history.json"


@dataclass
class Checkpoints:
    folder: Path
    trainer: BatchTrainer
    loader: object
    setup: dict[str, Any]
    """Must agree with the stored one, in the keys that both have."""

    def open(self) -> None:
        """Resume, or begin. A refusal leaves the folder and the trainer as they were."""
        last, best = (self._load(name) for name in (LAST, BEST))
        done = 0 if last is None else len(last["history"])
        self._require_nothing_later(done, best, is_missing=last is None)
        distributed.gather(None)  # every rank has read before the first writes
        if last is None:
            self.trainer.forget_epochs()
            self.save()
            states.load(self.folder / LAST)  # a state that cannot come back fails now
            return
        self._require_same_setup(last.get("setup", {}))
        self.trainer.load_state_dict(last)
        self._take_best(best, last)
        if distributed.rank() < len(last["random"]):
            set_random_state(last["random"][distributed.rank()], self.trainer.device, self.loader)
        if distributed.rank() == 0:
            if best is None:
                self._save_best()
            self._save_history()

    def save(self) -> None:
        """The best goes first: if the last is then lost, its epoch runs again to the same end."""
        random = distributed.gather(random_state(self.trainer.device, self.loader))
        if distributed.rank() == 0:
            self._save_best()
            state = self.trainer.state_dict() | {"random": random, "setup": self.setup}
            states.save(self.folder / LAST, state)
            self._save_history()
        distributed.gather(None)

    def _load(self, name: str) -> dict[str, Any] | None:
        return states.load(self.folder / name) if (self.folder / name).exists() else None

    def _require_nothing_later(
        self, done: int, best: dict[str, Any] | None, *, is_missing: bool
    ) -> None:
        history = self.folder / HISTORY
        reached = len(read_json(history)["epochs"]) if history.exists() else 0
        if best is not None:  # a kill can leave it one epoch ahead
            reached = max(reached, best["epoch"]["epoch"] - (not is_missing))
        if reached > done:
            state = "is missing" if is_missing else f"ends at epoch {done}"
            raise InputError(
                f"The run in {self.folder} has reached epoch {reached}, but its {LAST} {state}, so "
                f"going on would overwrite its results. Restore {LAST}, or choose another folder."
            )

    def _require_same_setup(self, stored: dict[str, Any]) -> None:
        changed = [
            f"{key} was {stored[key]} and is now {value}"
            for key, value in self.setup.items()
            if stored.get(key, value) != value
        ]
        if changed:
            raise InputError(
                f"{self.folder} holds a different run: {'; '.join(changed[:3])}. "
                "Repeat that run's data and settings to resume it, or choose another folder."
            )
        self.setup = stored | self.setup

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
                    f"{self.folder / BEST} is missing. It is written again only by an epoch that "
                    f"beats epoch {trainer.best_epoch.epoch}.",
                    stacklevel=4,
                )

    def _save_best(self) -> None:
        best, weights = self.trainer.best_epoch, self.trainer.best_weights
        if best is not None and best is self.trainer.history[-1]:
            states.save(self.folder / BEST, {"model": weights, "epoch": asdict(best)})

    def _save_history(self) -> None:
        best, epochs = self.trainer.best_epoch, [asdict(epoch) for epoch in self.trainer.history]
        write_json(self.folder / HISTORY, {"best_epoch": best and best.epoch, "epochs": epochs})
