"""Weights that stand in for the model's own: their moving average, and their perturbation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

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


class Average:
    """An exponential moving average of the weights, and of BatchNorm's statistics.

    ``AveragedModel`` would copy the module, which a preprocessing function or ART would not call.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self.values: list[Tensor] = []
        self.updates = 0

    @property
    def tensors(self) -> list[Tensor]:
        """The model's own tensors that are averaged."""
        found = *self.model.parameters(), *statistics_of(self.model)
        return [tensor for tensor in found if tensor.is_floating_point()]

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the model's weights."""
        now = [part.to(torch.promote_types(part.dtype, torch.float32)) for part in self.tensors]
        if self.values:
            decay = min(self.decay, (1 + self.updates) / (WARM_UP + self.updates))
            get_ema_multi_avg_fn(decay)(self.values, now, self.updates)
        else:
            self.values = [part.detach().clone() for part in now]
        self.updates += 1

    def forget(self) -> None:
        """Start the average afresh at the next update."""
        self.values = []
        self.updates = 0

    def apply(self) -> None:
        """Write the average into the model."""
        if self.values:
            overwrite(self.tensors, self.values)

    def state_dict(self) -> dict[str, Any]:
        """Return the average, with the model's own weights that it stands in for."""
        return {"values": self.values, "updates": self.updates, "own": self._own()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the average, and the model's own weights."""
        pairs = zip(state["values"], self.tensors, strict=False)
        self.values = [value.to(tensor.device, copy=True) for value, tensor in pairs]
        self.updates = state["updates"]
        overwrite(self.tensors, state["own"])

    def _own(self) -> list[Tensor]:
        return [tensor.detach() for tensor in self.tensors]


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
