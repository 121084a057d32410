"""From a loss to new weights: loss scaling, accumulation, clipping and the scheduler."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_choice, require_count, require_number
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.models.isolation import modes_restored
from fw_plugins.optim.rates import PowerLR
from fw_plugins.training import devices
from fw_plugins.training.history import Epoch
from fw_plugins.training.weights import Average

Interval = Literal["epoch", "batch"]
PER_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, PowerLR)
MISSING_CLOSURE = ("closure", "'nonetype' object is not callable")


@contextmanager
def in_training(model: nn.Module) -> Iterator[None]:
    """Train mode, but for the parts that the user has frozen."""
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
    """As LBFGS does, or SAM with its two half steps, or an optimizer that wraps such a one."""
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


def check_update(accumulate: int, max_grad_norm: float | None) -> None:
    require_count("accumulate", accumulate)
    if max_grad_norm is not None:
        require_number("max_grad_norm", max_grad_norm)
        if not max_grad_norm > 0:
            raise InputError(f"max_grad_norm must be above 0, or None, but is {max_grad_norm}.")


def require_share(name: str, value: Any, usual: float) -> None:
    if value is not None:
        require_number(name, value)
        if not 0 <= value < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {value}. Try {usual}.")


class Update:
    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: Any,
        interval: Interval | None,
        accumulate: int,
        max_grad_norm: float | None,
        scaler: torch.amp.GradScaler,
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
        self.average: Average | None = None
        self._pending_samples = self._full_samples = torch.zeros(())

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def scaled(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss)

    def add(self, loss: Tensor, samples: int) -> Tensor:
        """Back-propagate one batch's mean loss. Returns its mean over all the ranks."""
        if self._pending_batches == 0:
            self.optimizer.zero_grad()
        self.scaled(loss if self.accumulate == 1 else loss * samples).backward()
        value = loss.detach().float()
        total, count = devices.summed(torch.stack([value, torch.ones_like(value)]) * samples)
        if devices.is_free_to_read(total) and not total.isfinite():
            self._pending_batches = 0
            raise DivergedError
        earlier = self._pending_samples if self._pending_batches else 0
        self._pending_samples = earlier + count / distributed.count()
        self._pending_batches += 1
        return torch.div(total, count)

    def finish_if_due(self) -> None:
        if self._pending_batches == self.accumulate:
            self._full_samples = self._pending_samples
            self.flush()

    def flush(self) -> None:
        if self._pending_batches == 0:
            return
        if self.accumulate > 1:
            # The few samples left at an epoch's end must not move the weights as far as many do.
            samples = self._pending_samples.maximum(self._full_samples / 2)
            for weight in self.weights:
                if weight.grad is not None:
                    weight.grad /= samples
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm)
        try:
            self.scaler.step(self.optimizer)
        except Exception as error:  # some declare the closure optional, and then insist on it
            if any(words in str(error).lower() for words in MISSING_CLOSURE):
                raise _closure_refusal(self.optimizer) from error
            raise
        self.scaler.update()
        self.updates, self._pending_batches = self.updates + 1, 0
        if self.average is not None:
            self.average.update()
        if hasattr(self.scheduler, "step_update"):  # timm's
            self.scheduler.step_update(self.updates)
        elif self.scheduler is not None and self.interval == "batch":
            self.scheduler.step()

    def end_epoch(self, record: Epoch) -> None:
        self._full_samples, metric = torch.zeros(()), []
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
        state = {"updates": self.updates} | {k: v.state_dict() for k, v in self._parts().items()}
        # timm's own state omits how much of the patience is spent.
        if self.plateau is not None and self.plateau is not self.scheduler:
            state["plateau"] = self.plateau.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        if self.plateau is not None and "plateau" in state:
            self.plateau.load_state_dict(state["plateau"])
