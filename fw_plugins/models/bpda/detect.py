"""Finding out which surrogates a model needs, by running it on a few inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from fw_plugins.core.devices import is_out_of_memory
from fw_plugins.core.rows import pad
from fw_plugins.models.bpda.filters import Identity, fit_filter
from fw_plugins.models.bpda.intercept import ENTRIES, Relaxation, Surrogate, with_gradient_of
from fw_plugins.models.bpda.rules import BLOCKING, DISCRETE, Obstacle
from fw_plugins.models.bpda.smoothing import Site
from fw_plugins.models.bpda.staircase import Staircase
from fw_plugins.models.bpda.stand_in import Shapes, StandIn
from fw_plugins.models.isolation import full_precision, seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.outputs import is_affine
from fw_plugins.problem.goals import Output

# Float rounding alone turns fewer of a gradient's signs than this share.
TURNED_SIGNS = 0.01
# A hand-written backward pass is right if it is within this share of autograd's.
GRADIENT_ERROR = 0.02
TRIAL_WIDTH = 0.3


class Inspection(Surrogate):
    """A surrogate that records what it meets.

    Attributes:
        met: The kinds of operation that lay between the inputs and the scores.
        head: The mean of the last layers' outputs, under the kind "head".
        takes_gradients: The model takes gradients of its own, which the surrogates change too.
        first_entry: The first tensor that the network took up.
        outside: What left torch, and the first tensor that the network took up after that.
    """

    def __init__(self, kinds: frozenset[Obstacle], inputs: Tensor) -> None:
        super().__init__(kinds, inputs.new_ones(len(inputs), dtype=torch.float32))
        self._watched = self._watched | {*ENTRIES}
        self.met: set[Obstacle] = set()
        self.head: Tensor | None = None
        self.takes_gradients = False
        self.first_entry: Tensor | None = None
        self.outside: tuple[Tensor, Tensor] | None = None

    def finish(self, logits: Tensor) -> Tensor:
        """Let the gradient take both ways: around the model's head, and through it."""
        if not self._heads:
            return logits
        self.head = torch.stack(self._heads).mean(0)
        return with_gradient_of(self.head + logits, logits)

    def _meet(self, kind: Obstacle, smooth: Tensor | None = None) -> None:
        # A step counts only if the scores depend on it, unlike a check of the input's range.
        if kind in DISCRETE and smooth is not None and smooth.requires_grad:
            smooth.register_hook(lambda _: self.met.add(kind))
        else:
            self.met.add(kind)

    def _enter(self, tensor: Tensor) -> None:
        if self.first_entry is None:
            self.first_entry = tensor
        if self.outside is None and self._exit is not None:
            self.outside = self._exit, tensor

    def _own_backward(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super()._own_backward(func, args, kwargs)
        self.takes_gradients = True
        if self._has_adapted:
            self.met.add("head")
        return result


def obstacles(model: Model, inputs: Tensor) -> frozenset[Obstacle]:
    """Return the kinds of operation between the inputs and the scores whose surrogates work.

    Args:
        model: The model, which sees no other points than ``inputs``.
        inputs: A few allowed points. They should differ, and not all lie on the data's grid.
    """
    inputs = pad(inputs[: model.batch_size], 2)[: model.batch_size]
    every: frozenset[Obstacle] = frozenset(get_args(Obstacle)) - {"preprocessing"}
    found = _kinds_met(model, inputs, every)
    if "function" in found and not _functions_hide_something(model, inputs, found & BLOCKING):
        found = _kinds_met(model, inputs, every - {"function"})
    return found | {"preprocessing"} if _preprocessing_turns_the_gradient(model, inputs) else found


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
    outcome = _tried(model, few, Inspection(kinds & BLOCKING, few))
    if isinstance(outcome, Exception) and not _is_cut_off(outcome):
        return None
    relaxation = _measured(model, kinds, inputs)
    if relaxation is None:
        return None
    relaxed = Surrogate(kinds & BLOCKING, few.new_full((len(few),), TRIAL_WIDTH), relaxation)
    return None if isinstance(_tried(model, few, relaxed), Exception) else relaxation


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
    with seeded(0, model.device), torch.enable_grad(), full_precision():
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


def _kinds_met(model: Model, inputs: Tensor, allowed: frozenset[Obstacle]) -> frozenset[Obstacle]:
    """Try all the allowed kinds at once. If the model then fails, leave one out at a time."""
    subsets = [allowed - {kind} for kind in sorted(allowed)]
    for kinds in (allowed, *subsets, allowed - {"detach", "function"}):
        seen = Inspection(kinds, inputs)
        outcome = _tried(model, inputs, seen)
        if _is_cut_off(outcome) and kinds == allowed:
            break
        if isinstance(outcome, Exception):
            continue
        logits = outcome[0].logits[:, -model.traits.columns :]
        if seen.head is not None and not is_affine(seen.head[: len(inputs)], logits):
            seen.met.add("head")
        # Smoothing the model's own gradients would make it another model.
        return frozenset(seen.met & (BLOCKING | {"head"}) if seen.takes_gradients else seen.met)
    return frozenset()


def _functions_hide_something(model: Model, inputs: Tensor, kinds: frozenset[Obstacle]) -> bool:
    """Return whether an ``autograd.Function`` holds an obstacle, or has a wrong backward pass."""
    inside, outside = Inspection(kinds, inputs), Inspection(kinds - {"function"}, inputs)
    true, written = _tried(model, inputs, inside), _tried(model, inputs, outside)
    if isinstance(true, Exception) or isinstance(written, Exception):
        return isinstance(written, Exception)
    if inside.met - outside.met - {"function", "singularity"}:
        return True
    error = (true[1][0] - written[1][0]).norm()
    return not bool(error <= GRADIENT_ERROR * true[1][0].norm())


def _preprocessing_turns_the_gradient(model: Model, inputs: Tensor) -> bool:
    """Return whether skipping the preprocessing changes more than the gradient's scale."""
    seen = Inspection(frozenset({"preprocessing"}), inputs)
    skipping = _tried(model, inputs, seen)
    if isinstance(skipping, Exception) or not seen.met:
        return False
    if isinstance(plain := _tried(model, inputs, None), Exception):
        return True
    turned = plain[1][0].nan_to_num().sign() != skipping[1][0].nan_to_num().sign()
    return bool(turned.float().mean() > TURNED_SIGNS)


def _is_cut_off(outcome: object) -> bool:
    """Return whether nothing failed, and there is just no way from the scores to the inputs."""
    return isinstance(outcome, NoGradientError) and outcome.__cause__ is None


def _tried(
    model: Model, inputs: Tensor, surrogate: Surrogate | None
) -> tuple[Output, list[Tensor]] | Exception:
    """The model has answered before, so whatever it raises now is a surrogate's or autograd's."""
    try:
        with seeded(0, model.device):
            return model.gradients(inputs, lambda logits: logits[:, -1:], surrogate)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return error
