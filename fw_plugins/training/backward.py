"""The update's forward and backward pass, replayed as one graph where nothing stands against that.

The optimizer's own step stays eager. It takes a few launches for all the weights together, and in
a graph it would keep the learning rate that it was captured with.
"""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST
from fw_plugins.engine.executors import Execution, Executor, Step
from fw_plugins.models.isolation import random_state
from fw_plugins.models.model import Model
from fw_plugins.models.snapshot import HOOKS, Snapshot
from fw_plugins.models.wrapping import all_modules, weights_of
from fw_plugins.training.attack import KEPT_FORMS
from fw_plugins.training.update import overwrite

Backward = Callable[..., Tensor]
"""Takes a batch's tensors, leaves the gradients in the weights, and returns the loss."""


class ReplayedBackward:
    """The runner of the update's passes. A copy or a pickle of it is empty.

    Attributes:
        execution: How they have run so far, or None where the device has no graphs.
    """

    def __init__(self) -> None:
        self.execution: Execution | None = None
        self._executor: Executor | None = None
        self._seen: tuple[Hashable, Snapshot] | None = None
        self._steps: dict[Hashable, _BackwardStep] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReplayedBackward, ()

    def run(
        self, model: Model, backward: Backward, batch: Sequence[Tensor], why_eager: str | None
    ) -> Tensor:
        """Do what ``backward`` does on a batch.

        Args:
            model: The probed model, in the modes in which it is trained.
            backward: It does the same for as long as the model stays the same.
            batch: Its arguments.
            why_eager: Why no graph may be used, if the trainer knows of something.
        """
        if not hasattr(torch.get_device_module(model.device), "CUDAGraph"):
            return backward(*batch)
        reason = why_eager or _hidden_work(model)
        if reason is None:
            executor = self._executor_for(model)
            form = tuple((part.shape, part.dtype) for part in batch)
            if (step := self._steps.pop(form, None)) is not None:
                before = executor.execution
                loss = step.run(executor, batch)
                self._steps[form] = step
                self._count(executor.execution - before)
                return loss
            reason = executor.veto

        drawn = random_state(HOST)
        loss = backward(*batch)
        if reason is None:
            if random_state(HOST) != drawn:
                executor.veto = "the update draws random numbers on the host"
            elif any(w.grad is not None and w.grad.is_sparse for w in weights_of(model.module)):
                executor.veto = "some gradients are sparse"
            else:
                self._steps[form] = _BackwardStep(model, backward, batch, loss)
                self._steps = dict(list(self._steps.items())[-KEPT_FORMS:])
        self._count(Execution(str(model.device), eager=1, reason=reason))
        return loss

    def _count(self, more: Execution) -> None:
        self.execution = more if self.execution is None else self.execution + more

    def _executor_for(self, model: Model) -> Executor:
        """Return the executor, which is a new one if the model is not what the graphs saw."""
        weights = weights_of(model.module)
        for weight in weights:  # whose addresses would count as a change
            weight.grad = None
        key = (
            model,
            torch.is_autocast_enabled(model.device.type),
            *(w.requires_grad for w in weights),
        )
        now = Snapshot.of(model.module)
        if self._executor is not None and self._seen is not None:
            earlier_key, earlier = self._seen
            is_same = key == earlier_key and not now.changes_since(earlier)
            if is_same and now.keeps_tensors_of(earlier):
                return self._executor
        training = copy(model)  # in train mode, dropout draws random numbers
        training.traits = replace(model.traits, uses_random_numbers=True)
        self._executor, self._seen, self._steps = Executor(training), (key, now), {}
        return self._executor


def _hidden_work(model: Model) -> str | None:
    has_hooks = any(
        getattr(module, name, None) for module in all_modules(model.module) for name in HOOKS
    ) or any(w._backward_hooks or w._post_accumulate_grad_hooks for w in weights_of(model.module))
    return "a graph would not call the model's hooks" if has_hooks else None


class _BackwardStep:
    """The fixed memory for one form of batch. It is made after an eager pass on such a batch."""

    def __init__(self, model: Model, backward: Backward, batch: Sequence[Tensor], loss: Tensor):
        weights = weights_of(model.module)
        self._batch = [part.clone() for part in batch]
        self._weights = [weight for weight in weights if weight.grad is not None]
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]
        self._loss = loss.clone()
        # A GPU adds in no fixed order, so a replay is compared by the gradients' lengths.
        lengths = loss.new_zeros(len(self._weights))
        buffers = [b for part in all_modules(model.module) for b in part.buffers(recurse=False)]
        written = [*self._gradients, *(part.detach() for part in (*weights, *buffers))]
        function = partial(
            _record, backward, self._batch, self._weights, self._gradients, self._loss, lengths
        )
        self._step = Step(function, [*written, self._loss, lengths], [self._loss, lengths])

    def run(self, executor: Executor, batch: Sequence[Tensor]) -> Tensor:
        for buffer, part in zip(self._batch, batch, strict=True):
            buffer.copy_(part)
        executor.run(self._step, runs_ahead=1)
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        return self._loss.clone()


def _record(
    backward: Backward,
    batch: list[Tensor],
    weights: list[Tensor],
    gradients: list[Tensor],
    loss: Tensor,
    lengths: Tensor,
) -> None:
    loss.copy_(backward(*batch))
    overwrite(gradients, [torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
    for weight in weights:
        weight.grad = None
    lengths.copy_(torch.stack([length.float() for length in torch._foreach_norm(gradients)]))
