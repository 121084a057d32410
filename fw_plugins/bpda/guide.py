"""The guide of a relaxed search: a model whose gradients lead the way, but which judges nothing."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.bpda.detect import TRIAL_WIDTH, Inspection, is_cut_off, obstacles, tried
from fw_plugins.bpda.filters import Identity, fit_filter
from fw_plugins.bpda.intercept import Relaxation, Surrogate
from fw_plugins.bpda.smoothing import Shapes, Site, StandIn
from fw_plugins.bpda.staircase import Staircase
from fw_plugins.core.devices import upload
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.model import BLOCKING, DISCRETE, Model, NoGradientError, Obstacle
from fw_plugins.models.precision import full_precision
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
def guided_by(model: Model, surrogate: UserModel, x: Tensor) -> Iterator[None]:
    """Probe the user's surrogate, and attach it to the model for the length of a block.

    Args:
        model: The model under attack.
        surrogate: Its differentiable imitation.
        x: Some clean inputs.

    Raises:
        InputError: If the surrogate lies on another device, gives another number of scores, or
            has no gradient.
    """
    module, sample = as_module(surrogate), upload(x[:SAMPLES], model.device)
    if (device := device_of(module, model.device)) != model.device:
        raise InputError(
            f"The surrogate is on {device}, but the model is on {model.device}. Move it there."
        )
    with eval_mode(module):
        imitation = probe(
            module, sample, model.batch_size, readout=model.readout, side_inputs=model.side_inputs
        )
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


def relax(model: Model, kinds: frozenset[Obstacle], inputs: Tensor) -> Relaxation | None:
    """Measure a model's steps, and fit a stand-in to its preprocessing.

    Args:
        model: The model, which sees no other points than ``inputs``.
        kinds: Its obstacles.
        inputs: Some dozens of random allowed points. More of them locate the steps more exactly.

    Returns:
        What a ``Surrogate`` needs to relax the forward pass, or None if there is nothing to relax
        or the model fails when relaxed, as one that checks its own values may.
    """
    few = inputs[: min(2, model.batch_size)]
    outcome = tried(model, few, Inspection(kinds & BLOCKING, few))
    if isinstance(outcome, Exception) and not is_cut_off(outcome):
        return None
    relaxation = _measured(model, kinds, inputs)
    if relaxation is None:
        return None
    relaxed = Surrogate(kinds & BLOCKING, few.new_full((len(few),), TRIAL_WIDTH), relaxation)
    return None if isinstance(tried(model, few, relaxed), Exception) else relaxation


def _measured(model: Model, kinds: frozenset[Obstacle], inputs: Tensor) -> Relaxation | None:
    passes = [_inspected(model, kinds, batch) for batch in inputs.split(model.batch_size)]
    first = passes[0]
    stand_in = _stand_in([one.around_exit for one in passes], filters=True)
    starts_at_exit = stand_in is not None
    if stand_in is None:
        # Steps that are written in torch have exact smooth forms, which no filter could beat.
        filters = first.is_hidden or not kinds & DISCRETE
        stand_in = _stand_in([one.around_entry for one in passes], filters=filters)
    if stand_in is None and not kinds & DISCRETE:
        return None
    scores = torch.cat([one.scores for one in passes])
    are_counts = model.traits.returns == "logits" and model.traits.columns > 1 and scores.min() == 0
    stand_in = None if stand_in is None else stand_in.to(model.device)
    return Relaxation(first.scales, stand_in, starts_at_exit, bool(are_counts))


@dataclass(frozen=True)
class _Pass:
    """What one forward pass showed, on the host.

    Attributes:
        scores: The model's answers.
        scales: The scale at each of its steps.
        around_entry: Its inputs, and the first tensor that its network took up.
        around_exit: What left torch from inside the network, and what came back.
        is_hidden: Some of its preprocessing could not be followed.
    """

    scores: Tensor
    scales: dict[Site, float]
    around_entry: tuple[Tensor, Tensor] | None
    around_exit: tuple[Tensor, Tensor] | None
    is_hidden: bool


def _inspected(model: Model, kinds: frozenset[Obstacle], inputs: Tensor) -> _Pass:
    seen = Inspection(kinds & BLOCKING, inputs)
    with seeded(0, model.device), torch.enable_grad(), full_precision(model.device):
        output = model(inputs.detach().requires_grad_(), seen)

    def on_host(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        return before[: len(inputs)].detach().float().cpu(), after[
            : len(inputs)
        ].detach().float().cpu()

    entry, outside = seen.first_entry, seen.outside
    is_inner = (
        outside is not None
        and outside[1] is not entry
        and outside[0].shape[:1] == outside[1].shape[:1]
    )
    return _Pass(
        scores=output.real.cpu(),
        scales={site: float(scale.nanmean()) for site, scale in seen.smoothing.measured.items()},
        around_entry=None if entry is None else on_host(inputs, entry),
        around_exit=on_host(*outside) if outside is not None and is_inner else None,
        is_hidden=outside is not None or (entry is not None and not entry.requires_grad),
    )


def _stand_in(pairs: list[tuple[Tensor, Tensor] | None], *, filters: bool) -> StandIn | None:
    """Return the stand-in that predicts a step's outputs best, or None if the identity does."""
    if pairs[0] is None:
        return None
    sizes = [part.shape[1:] for part in pairs[0]]
    alike = [pair for pair in pairs if pair and [part.shape[1:] for part in pair] == sizes]
    inputs, outputs = (torch.cat(parts) for parts in zip(*alike, strict=True))
    if min(inputs.ndim, outputs.ndim) < 2:
        return None
    orders = (False, True) if inputs.ndim == 4 else (False,)
    layouts = [Shapes(sizes[0], sizes[1], channels_last) for channels_last in orders]
    for shapes in layouts:
        if (staircase := Staircase.fit(shapes, inputs, outputs)) is not None:
            return staircase
    for shapes in layouts if filters else ():
        if (best := fit_filter(shapes, inputs, outputs)) is not None:
            # The surrogate's own identity would mix up the axes of channels that lie last.
            is_needed = shapes.channels_last or not isinstance(best.inner, Identity)
            return best if is_needed else None
    return None
