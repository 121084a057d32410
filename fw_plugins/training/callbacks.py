"""Your own code at each batch and epoch, and two callbacks that most runs want."""

from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.hosts import require_host
from fw_plugins.training.history import Epoch, best_of

if TYPE_CHECKING:
    from fw_plugins.training.stepping import BatchTrainer


@dataclass(frozen=True)
class Batch:
    """The tensors are on the model's device, so reading one makes the host wait."""

    number: int
    """From 1, over the whole run."""
    loss: Tensor
    attack_steps: int
    examples: Tensor
    distortion: Tensor
    """Each sample's. NaN outside Linf."""


class Callback:
    """Override any of these. Every rank calls them."""

    def on_fit_start(self, trainer: "BatchTrainer", validation: Any) -> None: ...

    def on_batch_end(self, trainer: "BatchTrainer", batch: Batch) -> None: ...

    def on_epoch_end(self, trainer: "BatchTrainer", epoch: Epoch) -> None: ...

    def should_stop(self, trainer: "BatchTrainer") -> bool:
        """Asked before each epoch of ``fit``, which ends once any rank says yes."""
        return False

    def on_fit_end(self, trainer: "BatchTrainer") -> None:
        """Also after an error."""


def checked_callbacks(callbacks: Any) -> list[Callback]:
    if not (
        isinstance(callbacks, list | tuple) and all(isinstance(c, Callback) for c in callbacks)
    ):
        raise InputTypeError(
            f"callbacks must be a list of fw_plugins.callbacks.Callback, but is {callbacks!r:.60}."
        )
    return list(callbacks)


class EarlyStopping(Callback):
    """Stops once ``patience`` epochs have followed the best one, and any ramp of eps."""

    def __init__(self, patience: int = 5) -> None:
        require_count("patience", patience)
        self.patience = patience

    def on_fit_start(self, trainer: "BatchTrainer", validation: Any) -> None:
        if validation is None:
            raise InputError("Early stopping watches the validation data. Give some, or drop it.")

    def should_stop(self, trainer: "BatchTrainer") -> bool:
        # An epoch that only ties in accuracy is no progress, however its training loss has fallen.
        best, history = best_of(trainer.history), trainer.history
        if best is None:
            return False
        first = next(epoch for epoch in history if epoch.robust_accuracy == best.robust_accuracy)
        return len(history) - max(first.epoch, trainer.eps_ramp) >= self.patience


class TensorBoard(Callback):
    """Writes each epoch's record, and the loss and attack steps of one batch in ``every``."""

    def __init__(self, folder: str | PathLike[str], every: int = 50) -> None:
        require_host("tensorboard", "tensorboard")
        require_count("every", every)
        if not isinstance(folder, str | PathLike) or Path(folder).is_file():
            raise InputError(f"TensorBoard needs a folder's path, but got {folder!r:.60}.")
        self.folder, self.every = Path(folder), every
        self._writer: Any = None

    def on_batch_end(self, trainer: "BatchTrainer", batch: Batch) -> None:
        if distributed.rank() > 0:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides what a killed run wrote after its last checkpoint.
            self._writer = SummaryWriter(self.folder, purge_step=batch.number)
        if batch.number % self.every == 0:
            self._writer.add_scalar("batch/loss", batch.loss, batch.number)
            self._writer.add_scalar("batch/attack_steps", batch.attack_steps, batch.number)

    def on_epoch_end(self, trainer: "BatchTrainer", epoch: Epoch) -> None:
        if self._writer is None:
            return
        for name, value in asdict(epoch).items():
            if isinstance(value, int | float):
                self._writer.add_scalar(f"epoch/{name}", value, trainer.batches)
        if epoch.events:
            self._writer.add_text("events", "\n\n".join(epoch.events), trainer.batches)
        self._writer.flush()

    def on_fit_end(self, trainer: "BatchTrainer") -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
