"""The guide of a relaxed search: a model whose gradients lead the way, but which judges nothing."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.transfers import upload
from fw_plugins.errors import InputError
from fw_plugins.models.bpda.detect import obstacles
from fw_plugins.models.bpda.intercept import Relaxation, Surrogate
from fw_plugins.models.bpda.rules import BLOCKING, Obstacle
from fw_plugins.models.bpda.staircase import Staircase
from fw_plugins.models.isolation import eval_mode
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.probe import SAMPLES, probe
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.goals import Goal, Output


@dataclass(frozen=True)
class Guide:
    """The model under attack with its steps relaxed, or a surrogate model that the user gave.

    Attributes:
        model: The model that runs.
        judge: The model under attack, which is charged with the passes.
        kinds: The kinds of operation that get their smooth forms.
        relaxation: What relaxes the forward pass, if the model has steps.
    """

    model: Model
    judge: Model
    kinds: frozenset[Obstacle]
    relaxation: Relaxation | None

    @property
    def staircase(self) -> Staircase | None:
        """The staircase that the model applies to each of its input's values, if there is one."""
        relaxation = self.relaxation
        if relaxation is None or relaxation.stand_in is None or relaxation.starts_at_exit:
            return None
        return relaxation.stand_in if isinstance(relaxation.stand_in, Staircase) else None

    def straightened(self) -> "Guide":
        """Return this guide with a hard staircase, whose gradient is the gain of a crossing."""
        assert self.relaxation is not None
        assert self.staircase is not None
        straight = copy.copy(self.staircase)
        straight.is_straight = True
        return replace(self, relaxation=replace(self.relaxation, stand_in=straight))

    def gradients(
        self, inputs: Tensor, losses: Callable[[Tensor], Tensor], width: Tensor, goal: Goal
    ) -> tuple[Output, list[Tensor]]:
        """Return the answer to one batch and the losses' gradients, at each row's ``width``."""
        before = self.model.passes
        found = self.model.gradients(inputs, losses, self._surrogate(width), goal)
        self._charge(before)
        return found

    def logits(self, inputs: Tensor, width: float, goal: Goal) -> Tensor:
        """Return the logits of one batch."""
        before = self.model.passes
        surrogate = self._surrogate(torch.full((len(inputs),), width, device=inputs.device))
        with torch.enable_grad():  # only what has a gradient is relaxed
            logits = self.model(inputs.detach().requires_grad_(), surrogate, goal).logits
        self._charge(before)
        return logits.detach()

    def _surrogate(self, width: Tensor) -> Surrogate | None:
        if not self.kinds and self.relaxation is None:
            return None
        return Surrogate(self.kinds, width, self.relaxation)

    def _charge(self, before: int) -> None:
        if self.model is not self.judge:
            self.judge.passes += self.model.passes - before


@contextmanager
def guided_by(model: Model, surrogate: UserModel | None, x: Tensor) -> Iterator[None]:
    """Probe the user's surrogate, and attach it to the model for the length of a block.

    Args:
        model: The model under attack.
        surrogate: Its differentiable imitation, or None.
        x: Some clean inputs.

    Raises:
        InputError: If the surrogate lies on another device, gives another number of scores, or
            has no gradient.
    """
    if surrogate is None:
        yield
        return
    module, sample = as_module(surrogate), upload(x[:SAMPLES], model.device)
    if (device := device_of(module, model.device)) != model.device:
        raise InputError(
            f"The surrogate is on {device}, but the model is on {model.device}. Move it there."
        )
    with eval_mode(module):
        imitation = probe(module, sample, model.batch_size, readout=model.readout)
        _check_surrogate(model, imitation, sample[: model.batch_size])
        model.surrogate = imitation
        try:
            yield
        finally:
            model.surrogate = None


def _check_surrogate(model: Model, imitation: Model, sample: Tensor) -> None:
    if imitation.classes != model.classes:
        raise InputError(
            f"The surrogate gives {imitation.classes} scores for a sample, but the model gives "
            f"{model.classes}. It must have the model's outputs, in the same order."
        )
    try:
        imitation.gradients(sample, lambda logits: logits[:, -1:])
    except NoGradientError as error:
        if not obstacles(imitation, sample) & BLOCKING:
            raise InputError(
                "The surrogate has no gradient with respect to its input, so it cannot guide a "
                "search. Write it in torch, without NumPy."
            ) from error
