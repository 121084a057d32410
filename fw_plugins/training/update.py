"""From a loss to new weights: loss scaling, accumulation, clipping and the scheduler."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from fw_plugins.errors import DivergedError, InputError
from fw_plugins.problem.checks import require_choice, require_count
from fw_plugins.problem.isolation import modes_restored
from fw_plugins.runs import ranks
from fw_plugins.training.history import Epoch

Interval = Literal["epoch", "batch"]
PER_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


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
        require_count("accumulate", accumulate)
        interval = interval or ("batch" if isinstance(scheduler, PER_BATCH) else "epoch")
        require_choice("scheduler_interval", interval, ("epoch", "batch"))
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise InputError("The scheduler drives another optimizer. Build it on the one in use.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InputError(f"max_grad_norm must be above 0, or None, but is {max_grad_norm}.")
        self.optimizer, self.scheduler, self.interval = optimizer, scheduler, interval
        self.accumulate, self.max_grad_norm, self.scaler = accumulate, max_grad_norm, scaler
        self.updates = self._pending_batches = 0
        self._pending_samples = 0.0

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def add(self, loss: Tensor, samples: int) -> float:
        """Back-propagate one batch's mean loss, and update once enough batches are in."""
        if self._pending_batches == 0:
            self.optimizer.zero_grad()
        self.scaler.scale(loss if self.accumulate == 1 else loss * samples).backward()
        # The step's one wait for the device, placed where the backward pass is already queued.
        value = loss.detach().float()
        value_sum, all_samples = ranks.total(torch.stack([value, torch.ones_like(value)]) * samples)
        if not math.isfinite(value_sum):
            self._pending_batches, self._pending_samples = 0, 0.0
            raise DivergedError
        self._pending_batches += 1
        self._pending_samples += all_samples / ranks.count()
        if self._pending_batches == self.accumulate:
            self.flush()
        return value_sum / all_samples

    def flush(self) -> None:
        if self._pending_batches == 0:
            return
        if self.accumulate > 1:
            for weight in self.weights:
                if weight.grad is not None:
                    weight.grad /= self._pending_samples
        if self.max_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.updates, self._pending_batches, self._pending_samples = self.updates + 1, 0, 0.0
        if hasattr(self.scheduler, "step_update"):  # timm's
            self.scheduler.step_update(self.updates)
        elif self.scheduler is not None and self.interval == "batch":
            self.scheduler.step()

    def end_epoch(self, record: Epoch) -> None:
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            robust = record.robust_accuracy
            error = (record.loss or 0.0) if robust is None else 1 - robust
            self.scheduler.step(error if self.scheduler.mode == "min" else 1 / (1 + error))
        elif hasattr(self.scheduler, "step_update"):
            self.scheduler.step(record.epoch)
        elif self.scheduler is not None and self.interval == "epoch":
            self.scheduler.step()

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates} | {k: v.state_dict() for k, v in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
