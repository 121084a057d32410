"""A whole training run: epochs, validation and progress."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count, require_flag
from fw_plugins.data.chunks import chunks, in_memory
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import seeded
from fw_plugins.runs.store import lock
from fw_plugins.training import devices
from fw_plugins.training.batches import batch_count, merge_last_batch, set_epoch
from fw_plugins.training.budgets import BUDGETS, default_budget
from fw_plugins.training.checkpoints import Checkpoints
from fw_plugins.training.extra import ExtraData, checked_extra
from fw_plugins.training.history import Epoch
from fw_plugins.training.identity import identity_of, setup_of
from fw_plugins.training.stepping import BatchTrainer

# Off a CPU, the loss is read for the progress bar, and checked, once in this many batches.
BATCHES_BETWEEN_LOOKS = 50


class AdversarialTrainer(BatchTrainer):
    """Use ``fit``, or ``step`` in your own loop, or ``perturb`` if you update the weights too.

    The attack raises ``objective`` and the update lowers it. ``loss(output, y)`` is for the update
    alone, and gets the model's output and the labels as they are. ``preprocess`` runs ahead of the
    model, inside the attack. The threat's settings are described in ``Threat``.
    """

    def fit(
        self,
        loader: Iterable[Any],
        epochs: int,
        *,
        validation: Any = None,
        extra_data: Any = None,
        extra_share: float | None = None,
        out: str | Path | None = None,
        progress: bool = True,
        identity: Mapping[str, Any] | None = None,
        about: Mapping[str, str] | None = None,
    ) -> list[Epoch]:
        """Train for ``epochs``, less those that the folder ``out`` already holds.

        ``validation`` is held-out data in any form that ``evaluate`` takes. Draws from
        ``extra_data`` join each batch, and make up ``extra_share`` of it. ``identity`` adds to the
        settings that must not change when the run resumes, and ``about`` to its report.
        """
        self._require_update()
        require_count("epochs", epochs)
        require_flag("progress", progress)
        if not isinstance(out, str | PathLike | None):
            raise InputTypeError(f"out must be a folder's path or None, but is {out!r:.60}.")
        if self._is_budget_default and self.budget.name != (name := default_budget(out)):
            self.budget, self._is_budget_default = BUDGETS[name](), True
        self._check_data(loader, validation)
        extra = checked_extra(extra_data, extra_share, getattr(loader, "num_workers", 0))
        if extra is not None and isinstance(extra.data, tuple):
            self.attack_for(*(part[:2] for part in extra.data)).check(*extra.data)
        progress, checkpoints = progress and distributed.rank() == 0, None
        with ExitStack() as held:
            for callback in self.callbacks:
                callback.on_fit_start(self, validation)
                held.callback(callback.on_fit_end, self)
            if out is None:
                self.forget_epochs()
            else:
                identity = identity_of(self, loader, extra, identity or {})
                held.enter_context(lock(Path(out), identity, self.device, about=about or {}))
                setup = setup_of(self, loader, validation, extra, has_data="data" in identity)
                checkpoints = Checkpoints(Path(out), self, loader, setup)
                checkpoints.open()
                if progress and self.history:
                    tqdm.write(f"Loaded {out}, with {len(self.history)} of {epochs} epochs done.")
            for epoch in range(len(self.history), epochs):
                if any(distributed.gather(any(c.should_stop(self) for c in self.callbacks))):
                    if progress:
                        tqdm.write(f"Stopped early, after epoch {epoch}.")
                    break
                self._train_epoch(loader, extra, epoch, f"epoch {epoch + 1}/{epochs}", progress)
                record = self.end_epoch(validation)
                if checkpoints is not None:
                    checkpoints.save()
                if progress:
                    tqdm.write(str(record))
            if self._average is not None:
                self._average.apply()
        return self.history

    def _train_epoch(
        self, loader: Any, extra: ExtraData | None, epoch: int, title: str, progress: bool
    ) -> None:
        set_epoch(loader, epoch)
        count = batch_count(loader)
        self.begin_epoch(count)
        batches = merge_last_batch(loader, count)
        batches = batches if extra is None else extra.mixed_into(batches)
        with tqdm(batches, title, count, leave=False, disable=not progress) as bar:
            for x, y in bar:
                loss = self._step(x, y)
                if devices.is_free_to_read(loss) or self.batches % BATCHES_BETWEEN_LOOKS == 0:
                    self._require_sound_batches()
                    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)

    def _check_data(self, loader: Any, validation: Any) -> None:
        if isinstance(loader, Dataset) or in_memory(loader) is not None:
            raise InputTypeError(
                "fit takes batches. Pass DataLoader(dataset, batch_size, shuffle=True)."
            )
        if validation is None:
            return
        if isinstance(validation, Iterable) and not hasattr(validation, "__len__"):
            raise InputTypeError(
                "The validation data is read every epoch. Pass a DataLoader or (x, y)."
            )
        with seeded(0, torch.device("cpu")):
            first = list(islice(chunks(validation, None), 1))
            if not first or first[0].y is None:
                raise InputError("The validation data holds no labelled samples. Check it.")
            attack = self.attack_for(first[0].x, first[0].y)
            attack.check(first[0].x, first[0].y)  # a soft label may do for training alone
