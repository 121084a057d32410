"""Callbacks, which run your own code during training, and two that most runs want."""

from dataclasses import asdict, dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.hosts import require_host
from fw_plugins.training.history import Epoch, best_of


@dataclass(frozen=True)
class Batch:
    """The record of one training batch. Reading one of its tensors waits for the device.

    Attributes:
        number: The batch's number in the whole run, from 1.
        loss: Its mean loss.
        attack_steps: The steps that its attack took.
        examples: The adversarial examples that it trained on.
        distortion: Each sample's distortion, or NaN outside Linf.
    """

    number: int
    loss: Tensor
    attack_steps: int
    examples: Tensor
    distortion: Tensor


class Callback:
    """The base class for code that runs during training. Override any of its methods.

    Every rank calls them, and each gets the ``AdversarialTrainer`` as ``trainer``.
    """

    def on_fit_start(self, trainer: Any, validation: Any) -> None:
        """Run as ``fit`` begins, with its validation data or None."""

    def on_batch_end(self, trainer: Any, batch: Batch) -> None:
        """Run after each batch's update, with its record."""

    def on_epoch_end(self, trainer: Any, epoch: Epoch) -> None:
        """Run after each epoch's validation, with its record."""

    def should_stop(self, trainer: Any) -> bool:
        """Return whether ``fit`` should end. It asks before each epoch, and any rank can end it."""
        return False

    def on_fit_end(self, trainer: Any) -> None:
        """Run as ``fit`` ends, after an error too."""


def checked_callbacks(callbacks: Any) -> list[Callback]:
    """Return the callbacks as a new list, or refuse them."""
    if not (
        isinstance(callbacks, list | tuple) and all(isinstance(c, Callback) for c in callbacks)
    ):
        raise InputTypeError(
            f"callbacks must be a list of fw_plugins.callbacks.Callback, but is {callbacks!r:.60}."
        )
    return list(callbacks)


class EarlyStopping(Callback):
    """A callback that ends ``fit`` once robust accuracy on the validation data has stopped rising.

    Args:
        patience: The epochs to wait after the best one, and after the radius last rose.
    """

    def __init__(self, patience: int = 5) -> None:
        require_count("patience", patience)
        self.patience = patience

    def on_fit_start(self, trainer: Any, validation: Any) -> None:
        if validation is None:
            raise InputError("Early stopping watches the validation data. Give some, or drop it.")

    def should_stop(self, trainer: Any) -> bool:
        # An epoch that only ties in accuracy is no progress, however its training loss has fallen.
        best, history = best_of(trainer.history), trainer.history
        if best is None:
            return False
        first = next(epoch for epoch in history if epoch.robust_accuracy == best.robust_accuracy)
        rises = [new.epoch for old, new in pairwise(history) if new.eps_share > old.eps_share]
        return bool(len(history) - max(first.epoch, *rises, 0) >= self.patience)


class TensorBoard(Callback):
    """A callback that writes each epoch's record as TensorBoard events.

    Args:
        folder: Where the event files go.
        every: The loss and the attack steps of one batch in so many are written too.
    """

    def __init__(self, folder: str | PathLike[str], every: int = 50) -> None:
        require_host("tensorboard", "tensorboard")
        require_count("every", every)
        if not isinstance(folder, str | PathLike) or Path(folder).is_file():
            raise InputError(f"TensorBoard needs a folder's path, but got {folder!r:.60}.")
        self.folder, self.every = Path(folder), every
        self._writer: Any = None

    def on_batch_end(self, trainer: Any, batch: Batch) -> None:
        if distributed.rank() > 0:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run wrote after its last checkpoint.
            self._writer = SummaryWriter(self.folder, purge_step=batch.number)
        if batch.number % self.every == 0:
            self._writer.add_scalar("batch/loss", batch.loss, batch.number)
            self._writer.add_scalar("batch/attack_steps", batch.attack_steps, batch.number)

    def on_epoch_end(self, trainer: Any, epoch: Epoch) -> None:
        if self._writer is None:
            return
        for name, value in asdict(epoch).items():
            if isinstance(value, int | float):
                self._writer.add_scalar(f"epoch/{name}", value, trainer.batches)
        if epoch.events:
            self._writer.add_text("events", "\n\n".join(epoch.events), trainer.batches)
        self._writer.flush()

    def on_fit_end(self, trainer: Any) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
