"""The update, which turns a loss into new weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_choice
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.models.isolation import modes_restored
from fw_plugins.optim.rates import PowerLR
from fw_plugins.training.history import Epoch
from fw_plugins.training.weights import TrainedWeights

Interval = Literal["epoch", "batch"]
PER_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, PowerLR)
# A collapse that the radius does not explain multiplies the learning rate by this.
RATE_CUT = 0.25
MISSING_CLOSURE = ("closure", "'nonetype' object is not callable")


@contextmanager
def in_training(model: nn.Module) -> Iterator[None]:
    """Hold the model in train mode, but for the parts that the user has frozen."""
    with modes_restored(model), torch.enable_grad():
        if not model.training:
            model.train()
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                weights = list(module.parameters())
                if weights and not any(weight.requires_grad for weight in weights):
                    module.eval()
        yield


def _needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer, or one that it wraps, needs a closure as LBFGS and SAM do."""
    try:
        signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        return True
    inner = (part for part in vars(optimizer).values() if isinstance(part, Optimizer))
    return hasattr(optimizer, "first_step") or any(map(_needs_closure, inner))


def _closure_refusal(optimizer: Optimizer) -> InputError:
    return InputError(
        f"The optimizer {type(optimizer).__name__} needs a closure that computes the loss again, "
        "but the trainer takes one gradient per update. Choose one such as SGD or AdamW, or build "
        "the trainer without an optimizer and call perturb() in your own loop."
    )


class Update:
    """The optimizer with all that surrounds its step: scaling, accumulation, clipping, scheduling.

    Attributes:
        updates: The number of optimizer steps so far.
        rate_factor: Multiplies the optimizer's learning rates. It is 1 until a collapse cuts it.
        warmth: Multiplies them too. It is below 1 during the warm-up.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: Any,
        interval: Interval | None,
        accumulate: int,
        max_grad_norm: float | None,
        scaler: torch.amp.GradScaler,
        trained: TrainedWeights,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise InputTypeError(f"optimizer must be a torch optimizer, but is {optimizer!r:.60}.")
        if _needs_closure(optimizer):
            raise _closure_refusal(optimizer)
        if scheduler is not None and not hasattr(scheduler, "step"):
            raise InputTypeError(f"scheduler must be a scheduler or None, not {scheduler!r:.60}.")
        inner = getattr(scheduler, "lr_scheduler", scheduler)  # timm wraps torch's
        self.plateau = inner if isinstance(inner, lr_scheduler.ReduceLROnPlateau) else None
        if interval is None:
            interval = "batch" if isinstance(scheduler, PER_BATCH) else "epoch"
        require_choice("scheduler_interval", interval, ("epoch", "batch"))
        if self.plateau is not None and interval == "batch":
            raise InputError("A plateau scheduler reads each epoch. Omit scheduler_interval.")
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise InputError("The scheduler drives another optimizer. Build it on the one in use.")
        self.optimizer, self.scheduler, self.interval = optimizer, scheduler, interval
        self.accumulate, self.max_grad_norm, self.scaler = accumulate, max_grad_norm, scaler
        self.updates = self._pending_batches = 0
        self.trained = trained
        self.rate_factor = self.warmth = 1.0
        self._pending_samples: Tensor | float = 0.0
        self._full_samples: Tensor | float = 0.0

    @property
    def weights(self) -> list[Tensor]:
        """The tensors that the optimizer moves."""
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    @property
    def learning_rate(self) -> float:
        """The rate in effect, for the first group of weights."""
        return self.rate_factor * self.warmth * float(self.optimizer.param_groups[0]["lr"])

    def cut_learning_rate(self) -> None:
        """Take smaller steps from now on. The optimizer's own rates stay the scheduler's."""
        self.rate_factor *= RATE_CUT

    def scaled(self, loss: Tensor) -> Tensor:
        """Return the loss times the loss scale, which is 1 unless the precision is fp16."""
        return self.scaler.scale(loss)

    def add(self, loss: Tensor, samples: int) -> Tensor:
        """Back-propagate one batch's mean loss, and return its mean over all the ranks."""
        if self._pending_batches == 0:
            self.optimizer.zero_grad()
        self.scaled(loss if self.accumulate == 1 else loss * samples).backward()
        value = loss.detach().float()
        count: Tensor | float = samples
        if distributed.is_joined():
            total, count = distributed.summed(
                torch.stack([value, torch.ones_like(value)]) * samples
            )
            value, count = total / count, count / distributed.count()
        if value.is_cpu and not math.isfinite(value):  # elsewhere a read would wait
            self._pending_batches = 0
            raise DivergedError
        earlier = self._pending_samples if self._pending_batches else 0
        self._pending_samples = earlier + count
        self._pending_batches += 1
        return value

    def finish_if_due(self) -> None:
        """Step the optimizer if enough batches have accumulated."""
        if self._pending_batches == self.accumulate:
            self._full_samples = self._pending_samples
            self.flush()

    def flush(self) -> None:
        """Step the optimizer on whatever has accumulated."""
        if self._pending_batches == 0:
            return
        if self.accumulate > 1:
            # The few samples left at an epoch's end must not move the weights as far as many do.
            samples = torch.as_tensor(self._pending_samples).clamp(min=self._full_samples / 2)
            for weight in self.weights:
                if weight.grad is not None:
                    weight.grad /= samples
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm)
        try:
            with self._rates_lowered():
                self.scaler.step(self.optimizer)
        except Exception as error:  # some declare the closure optional, and then insist on it
            if any(words in str(error).lower() for words in MISSING_CLOSURE):
                raise _closure_refusal(self.optimizer) from error
            raise
        self.scaler.update()
        self.updates, self._pending_batches = self.updates + 1, 0
        self.trained.update_average()
        if hasattr(self.scheduler, "step_update"):  # timm's
            self.scheduler.step_update(self.updates)
        elif self.scheduler is not None and self.interval == "batch":
            self.scheduler.step()

    @contextmanager
    def _rates_lowered(self) -> Iterator[None]:
        factor = self.rate_factor * self.warmth
        groups = self.optimizer.param_groups if factor != 1 else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * factor
        try:
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def end_epoch(self, record: Epoch) -> None:
        """Step a scheduler that counts epochs. One for plateaus reads the epoch's record."""
        self._full_samples = 0.0
        metric = []
        if self.plateau is not None:
            robust = record.robust_accuracy
            error = (record.loss or 0.0) if robust is None else 1 - robust
            metric = [error if self.plateau.mode == "min" else 1 / (1 + error)]
        if hasattr(self.scheduler, "step_update"):
            self.scheduler.step(record.epoch, *metric)
        elif self.scheduler is not None and self.interval == "epoch":
            self.scheduler.step(*metric)

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizer, the scheduler and the loss scale."""
        state = {name: part.state_dict() for name, part in self._parts().items()}
        state |= {"updates": self.updates, "rate_factor": self.rate_factor}
        # timm's own state omits how much of the patience is spent.
        if self.plateau is not None and self.plateau is not self.scheduler:
            state["plateau"] = self.plateau.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self.updates = state["updates"]
        self.rate_factor = state["rate_factor"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        if self.plateau is not None and "plateau" in state:
            self.plateau.load_state_dict(state["plateau"])
