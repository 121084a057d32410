"""How a run is measured: its validation, the record of each epoch, and the verdict at its end."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.core import distributed
from fw_plugins.core.devices import HOST
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Chunk
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.isolation import seeded
from fw_plugins.models.wrapping import device_of
from fw_plugins.problem.verifier import UndefinedOutputError
from fw_plugins.tasks import Task
from fw_plugins.training.settings import TrainingSettings


@dataclass(frozen=True)
class Accuracies:
    """The figures of one evaluation, as plain values.

    Attributes:
        clean: The clean accuracy.
        robust: The robust accuracy.
        samples: The number of samples.
        passes: The passes that the evaluation took.
        seconds: Its duration.
        findings: Its reasons to doubt the figures.
        clean_interval: The 95% interval of the clean accuracy, if it is known.
        robust_interval: That of the robust accuracy.
    """

    clean: float
    robust: float
    samples: int = 0
    passes: int = 0
    seconds: float = 0.0
    findings: tuple[str, ...] = ()
    clean_interval: tuple[float, float] | None = None
    robust_interval: tuple[float, float] | None = None

    @classmethod
    def of(cls, result: Evaluation) -> "Accuracies":
        """Return the figures of ``result``."""
        figures = result.clean_accuracy, result.robust_accuracy
        intervals = result.clean_interval, result.robust_interval
        cost = result.passes, result.seconds
        return cls(*figures, len(result), *cost, tuple(result.findings), *intervals)


@dataclass(frozen=True)
class BeforeAndAfter:
    """The trade that a run made: the model's accuracies before and after, on the same samples.

    Attributes:
        data: What the samples are, such as "test samples".
        before: The figures of the starting weights, or None if those had learned nothing.
        after: Those of the best epoch's weights.
    """

    data: str
    before: Accuracies | None
    after: Accuracies


@dataclass(frozen=True)
class Epoch:
    """The record of one epoch. Means are over all ranks, and what was not measured is None.

    Attributes:
        epoch: Its number, from 1.
        loss: The mean training loss.
        distortion: The attack's mean distortion, in Linf.
        attack_steps: The attack's mean number of steps.
        passes: The passes of the attack and the update.
        seconds: Its duration, without the validation.
        learning_rate: The learning rate at its end.
        clean_accuracy: The clean accuracy on the validation data.
        robust_accuracy: The robust accuracy there, at the full eps, under the quick ensemble.
        validation_passes: The passes that only measured the model: the validation's, and those
            that watched for a collapse.
        validation_seconds: The validation's duration.
        findings: The validation's reasons to doubt its figures.
        events: Each collapse that was noticed, and what was done about it.
        eps_share: The share of eps that its last batch was attacked with.
        is_constant: Whether the model ended it giving one answer to a whole batch.
    """

    epoch: int
    loss: float | None
    distortion: float | None
    attack_steps: float
    passes: int
    seconds: float
    learning_rate: float | None = None
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    validation_passes: int = 0
    validation_seconds: float = 0.0
    findings: tuple[str, ...] = ()
    events: tuple[str, ...] = ()
    eps_share: float = 1.0
    is_constant: bool = False

    @property
    def accuracies(self) -> Accuracies | None:
        """The accuracies on the validation data, if there was any."""
        if self.clean_accuracy is None or self.robust_accuracy is None:
            return None
        return Accuracies(self.clean_accuracy, self.robust_accuracy)

    def validated(self, found: Accuracies) -> "Epoch":
        """Return this record with the figures of its validation."""
        return replace(
            self,
            clean_accuracy=found.clean,
            robust_accuracy=found.robust,
            validation_passes=self.validation_passes + found.passes,
            validation_seconds=found.seconds,
            findings=found.findings,
        )

    def __str__(self) -> str:
        parts = [
            ("loss {:.3f}", self.loss),
            ("distortion {:.3f}", self.distortion),
            ("{:.1f} steps", self.attack_steps),
            ("at {} of eps", _percent(self.eps_share) if self.eps_share < 1 else None),
            ("clean {:.1%}", self.clean_accuracy),
            ("robust {:.1%}", self.robust_accuracy),
            ("{:.1f} s", self.seconds),
        ]
        shown = (form.format(value) for form, value in parts if value is not None)
        lines = [f"epoch {self.epoch}: {', '.join(shown)}", *self.events]
        if self.is_constant:
            lines.append("The model gives every input the same answer.")
        lines += [f"Finding: {finding.partition('. ')[0]}." for finding in self.findings]
        return "\n  ".join(lines)


def _percent(share: float) -> str:
    """Round down, so that a share below 1 never reads as 100%."""
    return f"{math.floor(100 * share + 1e-9)}%"


def best_of(epochs: Iterable[Epoch | None]) -> Epoch | None:
    """Return the validated epoch with the highest robust accuracy, or None if there is none.

    A constant answer is as robust as it is accurate, and useless, so it loses to any other model.
    """

    def merit(epoch: Epoch) -> tuple[float | None, ...]:
        loss = math.inf if epoch.loss is None else epoch.loss
        accuracies = epoch.robust_accuracy, epoch.clean_accuracy
        return not epoch.is_constant, *accuracies, -loss, epoch.epoch

    validated = (epoch for epoch in epochs if epoch and epoch.robust_accuracy is not None)
    return max(validated, key=merit, default=None)


def shortcomings(epoch: Epoch, before: Accuracies | None, after: Accuracies | None) -> list[str]:
    """Return a sentence for each way in which a run has failed, the gravest first.

    Args:
        epoch: The epoch whose weights are the run's result.
        before: The accuracies of the starting weights, if they were measured.
        after: Those of the result, on the same samples.
    """
    found = []
    if before is not None and after is not None and _is_worse(before, after):
        found.append(
            f"The model ended worse than it began: clean accuracy went from {before.clean:.1%} to "
            f"{after.clean:.1%}, and robust accuracy from {before.robust:.1%} to "
            f"{after.robust:.1%}. Lower the learning rate or eps, or train for longer."
        )
    if epoch.is_constant:
        found.append(
            "The model ended at a constant answer, whatever its input. Lower the learning rate or "
            "eps, or train for longer."
        )
    if epoch.eps_share < 1:
        found.append(
            f"Training ended short of eps, at {_percent(epoch.eps_share)} of it. Train for more "
            "epochs, or lower eps."
        )
    return found


def _is_worse(before: Accuracies, after: Accuracies) -> bool:
    if after.clean < before.clean / 2:  # no robustness is worth that
        return True
    if after.robust == before.robust:
        return after.clean < before.clean
    # An untrained model is about as robust as a constant answer, which is nothing to lose.
    return after.robust < before.robust and after.clean < 1.5 * before.clean


class Tally:
    """An epoch's running sums. Those that come from the device stay there until they are needed."""

    def __init__(self) -> None:
        self.passes = self.watch_passes = 0
        self.events: list[str] = []
        self.is_constant = False
        self._started = time.perf_counter()
        self._samples = self._steps = self._trained = 0
        self._eps_share = 1.0
        self._loss: Tensor | float = 0.0
        self._distortion: Tensor | float = 0.0
        self._is_flawed: Tensor | None = None

    def add_plain(self, samples: int) -> None:
        """Count a batch that met no attack."""
        self._samples += samples

    def add_attack(self, steps: int, passes: int, eps_share: float, distortion: Tensor) -> None:
        """Count an attacked batch, with each sample's distortion."""
        self._samples += len(distortion)
        self._steps += steps * len(distortion)
        self.passes += passes
        self._eps_share = eps_share
        self._distortion = self._distortion + distortion.sum()

    def add_update(self, loss: Tensor, samples: int) -> None:
        """Count a batch's mean loss."""
        self._trained += samples
        if isinstance(self._loss, Tensor):
            self._loss = self._loss.add(loss, alpha=samples)
        else:
            self._loss = loss * samples

    def add_flaw(self, is_flawed: Tensor) -> None:
        """Note whether a batch was unfit, without reading the flag."""
        self._is_flawed = is_flawed if self._is_flawed is None else is_flawed | self._is_flawed

    def require_sound(self) -> None:
        """Read the flags and the loss, which waits for the device.

        Raises:
            InputError: If a batch since the last call was unfit.
            DivergedError: If a loss was NaN or infinite.
        """
        is_flawed, self._is_flawed = self._is_flawed, None
        if is_flawed:
            raise InputError(
                "A recent batch held NaN, inputs outside the bounds, or a label that does not "
                "fit the model. Repair the data, or declare its bounds or normalization."
            )
        if not math.isfinite(self._loss):
            self._loss = 0.0
            raise DivergedError

    def record(self, epoch: int, device: torch.device) -> Epoch:
        """Return the record of the epoch with this number, summed over the ranks."""
        counts = [self._samples, self._steps, self._trained, self.passes, self.watch_passes]
        samples, steps, trained, passes, watch_passes = distributed.total(
            torch.tensor(counts, device=device)
        )
        if samples == 0:
            raise InputError(
                "The epoch held no samples. Check the data, and pass a DataLoader rather than an "
                "iterator, which is empty after one epoch."
            )
        sums = torch.tensor([float(self._loss), float(self._distortion)], device=device)
        loss, distortion = distributed.total(sums)
        return Epoch(
            epoch=epoch,
            loss=loss / trained if trained else None,
            distortion=distortion / samples if steps and math.isfinite(distortion) else None,
            attack_steps=steps / samples,
            passes=int(passes),
            seconds=time.perf_counter() - self._started,
            validation_passes=int(watch_passes),
            events=tuple(self.events),
            eps_share=self._eps_share,
            is_constant=self.is_constant,
        )


def first_chunk(validation: Any, task: Task, side_names: Sequence[str]) -> Chunk:
    """Return the first samples of the validation data, to check before any training.

    Raises:
        InputError: If the data can be read only once, or holds no labelled samples.
    """
    held_out = as_dataset(validation, task=task, side_names=side_names)
    if not held_out.is_repeatable:
        raise InputTypeError(
            "The validation data is read every epoch. Pass a DataLoader or (x, y)."
        )
    first = next(held_out.chunks(), None)
    if first is None or first.y is None:
        raise InputError("The validation data holds no labelled samples. Check it.")
    return first


def validated(model: nn.Module, settings: TrainingSettings, validation: Any) -> Accuracies:
    """Run the quick ensemble on the first rank, and return its figures on every rank.

    Raises:
        DivergedError: If the model's output is NaN or infinite.
    """
    found = None
    if distributed.rank() == 0:
        quick = EvaluationSettings(threat=settings.threat, task=settings.task, effort="quick")
        try:
            # A loader that shuffles must not move the run's random draws.
            with seeded(0, device_of(model, HOST)):
                found = Accuracies.of(run_in_memory(quick, model, validation))
        except UndefinedOutputError as error:
            raise DivergedError from error
    found = distributed.gather(found)[0]
    assert found is not None
    return found
