"""The update, which turns a loss into new weights, and averages or perturbs them."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_choice
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.models.isolation import modes_restored, set_mode
from fw_plugins.optim.balls import L2Ball
from fw_plugins.optim.schedules import PowerLR
from fw_plugins.training.history import Epoch

# The decay after n updates is at most (1 + n) / (WARM_UP + n), or the average of a short run would
# mostly be its starting weights.
WARM_UP = 10

Weights = dict[str, Tensor]
Interval = Literal["epoch", "batch"]
PER_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR, PowerLR)
# A collapse that the radius does not explain multiplies the learning rate by this.
RATE_CUT = 0.25
MISSING_CLOSURE = ("closure", "'nonetype' object is not callable")


def copied(model: nn.Module) -> Weights:
    """Return a copy of the model's state dict on the CPU."""
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


@torch.no_grad()
def overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    """Copy each of ``values`` into its tensor."""
    # One _foreach_copy_ into mixed dtypes is wrong on CUDA in some releases of torch.
    for dtype in {tensor.dtype for tensor in tensors}:
        rows = [row for row, tensor in enumerate(tensors) if tensor.dtype == dtype]
        torch._foreach_copy_(
            [tensors[row] for row in rows], [values[row].to(tensors[row]) for row in rows]
        )


@contextmanager
def restored(tensors: list[Tensor]) -> Iterator[None]:
    """Give the tensors their present values back on leaving."""
    kept = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        overwrite(tensors, kept)


def statistics_of(model: nn.Module) -> list[Tensor]:
    """Return the running statistics of the model's normalisation layers."""
    layers = (part for part in model.modules() if isinstance(part, nn.modules.batchnorm._NormBase))
    return [buffer for layer in layers for buffer in layer.buffers()]


class TrainedWeights:
    """A model's weights, with an exponential moving average of them and of BatchNorm's statistics.

    ``AveragedModel`` would copy the module, which a preprocessing function or ART would not call.

    Args:
        model: The model.
        decay: The average's decay, or None to keep no average.
    """

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self.model, self.decay = model, decay
        self._average: list[Tensor] = []
        self._updates = 0

    @property
    def _tensors(self) -> list[Tensor]:
        """The model's own tensors that are averaged."""
        found = () if self.decay is None else (*self.model.parameters(), *statistics_of(self.model))
        return [tensor for tensor in found if tensor.is_floating_point()]

    def require_finite(self) -> None:
        """Raise a ``DivergedError`` if a weight is NaN or infinite."""
        if not torch.stack([weight.isfinite().all() for weight in self.model.parameters()]).all():
            raise DivergedError

    def synchronise(self) -> None:
        """Give all ranks the first one's BatchNorm statistics, which each has gathered alone."""
        if distributed.is_joined():
            for buffer in (*self.model.buffers(), *self._average):
                torch.distributed.broadcast(buffer, 0)

    @torch.no_grad()
    def update_average(self) -> None:
        """Move the average towards the model's weights."""
        if self.decay is None:
            return
        now = [part.to(torch.promote_types(part.dtype, torch.float32)) for part in self._tensors]
        if self._average:
            decay = min(self.decay, (1 + self._updates) / (WARM_UP + self._updates))
            get_ema_multi_avg_fn(decay)(self._average, now, self._updates)
        else:
            self._average = [part.detach().clone() for part in now]
        self._updates += 1

    def forget_average(self) -> None:
        """Start the average afresh at the next update."""
        self._average = []
        self._updates = 0

    def apply_average(self) -> None:
        """Write the average into the model, if there is one."""
        if self._average:
            overwrite(self._tensors, self._average)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Hold the average in the model, if there is one."""
        with restored(self._tensors):
            self.apply_average()
            yield

    def state_dict(self, *, shows_average: bool = False) -> dict[str, Any]:
        """Return the weights. With ``shows_average``, whatever loads "model" gets the average."""
        state: dict[str, Any] = {"model": self.model.state_dict()}
        if self.decay is None:
            return state
        if shows_average:
            with self.averaged():
                state = copy.deepcopy(state)
        own = [tensor.detach() for tensor in self._tensors]
        return state | {"average": {"values": self._average, "updates": self._updates, "own": own}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the model's own weights, and the average."""
        self.model.load_state_dict(state["model"])
        if self.decay is not None and "average" in state:
            average = state["average"]
            pairs = zip(average["values"], self._tensors, strict=False)
            self._average = [value.to(tensor.device, copy=True) for value, tensor in pairs]
            self._updates = average["updates"]
            overwrite(self._tensors, average["own"])


@contextmanager
def perturbed(model: nn.Module, loss: Callable[[], Tensor], size: float) -> Iterator[None]:
    """Hold the weights one Frank-Wolfe step up ``loss``: weight perturbation (Wu et al., 2020).

    Each matrix or kernel has an L2 ball around it, whose radius is ``size`` times its length.
    """
    weights: list[Tensor] = [w for w in model.parameters() if w.requires_grad and w.ndim > 1]
    with restored(statistics_of(model)):  # which the update's own pass is about to move
        gradients = torch.autograd.grad(loss(), weights, materialize_grads=True) if weights else ()
    with restored(weights):
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                vertex = torch.zeros_like(weight)
                # The oracle minimises. A gradient may have overflowed under a loss scale.
                L2Ball().mix([vertex], [-gradient.to_dense().nan_to_num(0, 0, 0)], 1.0, 1.0)
                weight.addcmul_(vertex, weight.norm(), value=size)
        yield


@contextmanager
def in_training(model: nn.Module) -> Iterator[None]:
    """Hold the model in train mode, but for the parts that the user has frozen."""
    with modes_restored(model), torch.enable_grad():
        if not model.training:
            set_mode(model, True)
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

    def backward(self, loss_of: Callable[..., Tensor], *batch: Tensor) -> Tensor:
        """Back-propagate one batch's mean loss, and return it."""
        loss = loss_of(*batch)
        if self._pending_batches == 0:
            self.optimizer.zero_grad()
        self.scaled(loss if self.accumulate == 1 else loss * len(batch[0])).backward()
        return loss.detach().float()

    def add(self, value: Tensor, samples: int) -> Tensor:
        """Count a batch whose gradients are in place, and return its loss over all the ranks."""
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
