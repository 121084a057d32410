"""What each epoch records."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.core import distributed
from fw_plugins.errors import InputError


@dataclass(frozen=True)
class Epoch:
    """Means are over the samples of all ranks. What was not measured is None."""

    epoch: int
    loss: float | None
    distortion: float | None
    """Linf only."""
    attack_steps: float
    passes: int
    seconds: float
    """Passes and seconds are the training's own, without the validation's."""
    learning_rate: float | None = None
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    validation_passes: int = 0
    validation_seconds: float = 0.0
    findings: tuple[str, ...] = ()
    events: tuple[str, ...] = ()
    """Each catastrophic overfitting that was caught, and what was done about it."""

    def __str__(self) -> str:
        parts = [
            ("loss {:.3f}", self.loss),
            ("distortion {:.3f}", self.distortion),
            ("{:.1f} steps", self.attack_steps),
            ("clean {:.1%}", self.clean_accuracy),
            ("robust {:.1%}", self.robust_accuracy),
            ("{:.1f} s", self.seconds),
        ]
        shown = (form.format(value) for form, value in parts if value is not None)
        doubts = (f"\n  Finding: {finding.partition('. ')[0]}." for finding in self.findings)
        events = (f"\n  {event}" for event in self.events)
        return f"epoch {self.epoch}: {', '.join(shown)}{''.join(events)}{''.join(doubts)}"


def best_of(epochs: Iterable[Epoch | None]) -> Epoch | None:
    """By robust accuracy. A model that has collapsed to one class loses a tie on the rest."""

    def merit(epoch: Epoch) -> tuple[float | None, ...]:
        loss = math.inf if epoch.loss is None else epoch.loss
        return epoch.robust_accuracy, epoch.clean_accuracy, -loss, epoch.epoch

    validated = (epoch for epoch in epochs if epoch and epoch.robust_accuracy is not None)
    return max(validated, key=merit, default=None)


class Tally:
    """An epoch's running sums. The loss and the distortion stay on the device."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.samples = self.steps = self.trained = self.passes = 0
        self.events: list[str] = []
        self.loss: Tensor | float = 0.0
        self.distortion: Tensor | float = 0.0

    def add_attack(self, steps: int, distortion: Tensor) -> None:
        self.samples += len(distortion)
        self.steps += steps * len(distortion)
        self.passes += 2 * steps * len(distortion)
        self.distortion = self.distortion + distortion.sum()

    def add_update(self, loss: Tensor, samples: int) -> None:
        self.trained += samples
        self.loss = self.loss + loss * samples

    def record(self, epoch: int, norm: str, device: torch.device) -> Epoch:
        counts = torch.tensor([self.samples, self.steps, self.trained, self.passes], device=device)
        samples, steps, trained, passes = distributed.total(counts)
        if samples == 0:
            raise InputError(
                "The epoch held no samples. Check the data, and pass a DataLoader rather than an "
                "iterator, which is empty after one epoch."
            )
        sums = torch.tensor([float(self.loss), float(self.distortion)], device=device)
        loss, distortion = distributed.total(sums)
        return Epoch(
            epoch=epoch,
            loss=loss / trained if trained else None,
            distortion=distortion / samples if norm == "Linf" and steps else None,
            attack_steps=steps / samples,
            passes=int(passes),
            seconds=time.perf_counter() - self.started,
            events=tuple(self.events),
        )
