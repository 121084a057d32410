"""Weights that stand in for the model's own: their moving average, and their perturbation."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fw_plugins.core import distributed
from fw_plugins.errors import DivergedError
from fw_plugins.optim.balls import L2Ball

# The decay after n updates is at most (1 + n) / (WARM_UP + n), or the average of a short run would
# mostly be its starting weights.
WARM_UP = 10

Weights = dict[str, Tensor]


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
