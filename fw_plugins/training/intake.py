"""A batch's way to the attack: it is checked, moved to the device, augmented and labelled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import PRECISIONS
from fw_plugins.errors import InputError
from fw_plugins.training import devices
from fw_plugins.training.attack import TrainingAttack
from fw_plugins.training.augmentation import augmented, augmented_with_masks
from fw_plugins.training.history import Tally
from fw_plugins.training.references import References, blank_labels
from fw_plugins.training.settings import TrainingSettings
from fw_plugins.training.validation import with_references

# A check of a whole data set shows the model this many of its samples.
PROBED_SAMPLES = 8


class Intake:
    """Prepares the trainer's batches, and keeps the attack that suits their form.

    Args:
        settings: The trainer's settings.
        predictor: Returns the model as an attacker meets it.

    Attributes:
        attack: The attack of the last batch, or None before the first.
        references: The embeddings that serve as labels, for a task that needs none.
        is_review_due: Whether the next batch looks for changes in how the model answers.
    """

    def __init__(self, settings: TrainingSettings, predictor: Callable[[], nn.Module]) -> None:
        self.settings, self._predictor = settings, predictor
        self.attack: TrainingAttack | None = None
        self.references = References()
        self.is_review_due = False
        self._checked_labels: tuple[torch.Size, torch.dtype] | None = None

    def change(self, settings: TrainingSettings) -> None:
        """Use other settings from the next batch on."""
        self.settings, self.attack = settings, None

    def attack_for(self, x: Tensor, y: Tensor) -> TrainingAttack:
        """Return the attack for this batch. It is built anew only if the inputs' form changes."""
        if x.numel() == 0:
            raise InputError("The batch is empty. Skip it.")
        if self.attack is None or not self.attack.suits(x):
            settings = self.settings
            self.attack = TrainingAttack(
                self._predictor(),
                settings.threat,
                settings.task,
                x,
                y,
                PRECISIONS[settings.precision],
                settings.step_budget,
                settings.checked_objective,
            )
            self._checked_labels = None
        elif self.is_review_due:
            self.attack.review(x)
        self.is_review_due = False
        form = y.shape[1:], y.dtype
        if form != self._checked_labels or y.shape[:1] != x.shape[:1]:
            self.attack.check(x, y)
            self._checked_labels = form
        return self.attack

    def check(self, x: Tensor, y: Tensor) -> None:
        """Check any number of samples against the model and the threat."""
        self.attack_for(x[:PROBED_SAMPLES], y[:PROBED_SAMPLES]).check(x, y)

    def prepare(
        self, x: Any, y: Any, tally: Tally, *, owns_weights: bool
    ) -> tuple[TrainingAttack, Tensor, Tensor]:
        """Return a batch's attack, and its inputs and labels on the model's device.

        A flawed batch is refused at once if the trainer ``owns_weights`` and the check makes no
        device wait. Otherwise the flaw goes to ``tally``, which reports it later.
        """
        task, augment = self.settings.task, self.settings.augment
        x, needs_labels = as_tensor("x", x), not task.trains_without_labels
        given = x, as_tensor("y", y) if needs_labels else blank_labels(x)
        attack = self.attack_for(*given)
        space = attack.feasible.space
        x, y = (part.to(space.device, non_blocking=True) for part in given)
        is_flawed = attack.is_flawed(x, y)
        if not (owns_weights and devices.is_free_to_read(is_flawed)):
            tally.add_flaw(is_flawed)
        elif is_flawed:
            attack.check(*given)
        if augment != "none" and task.label_kind == "mask":
            x, y = augmented_with_masks(x, y, augment)
        elif augment != "none":  # whose zeros may lie outside the bounds
            flat = augmented(x, augment).flatten(1).clamp(space.low, space.high)
            x = flat.to(x.dtype).view(x.shape)
        return attack, x, y if needs_labels else self.references(attack, x)

    def labelled(self, data: Any) -> Any:
        """Return data to evaluate on, with references as its labels if the task takes those."""
        if not self.settings.task.trains_without_labels:
            return data

        def embed(x: Tensor) -> Tensor:
            first = x[:PROBED_SAMPLES]
            return self.references(self.attack_for(first, blank_labels(first)), x)

        return with_references(data, self.settings.task, embed)
