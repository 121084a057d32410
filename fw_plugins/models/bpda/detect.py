"""Finding out which surrogates a model needs, by running it on a few inputs."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from fw_plugins.core.rows import pad
from fw_plugins.models.bpda.intercept import Relaxation, Surrogate, with_gradient_of
from fw_plugins.models.bpda.rules import BLOCKING, DISCRETE, Kind
from fw_plugins.models.bpda.stand_ins import fit_stand_in
from fw_plugins.models.isolation import full_precision, seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.outputs import is_affine
from fw_plugins.problem.goals import Output

# Float rounding alone turns fewer of a gradient's signs than this share.
TURNED_SIGNS = 0.01
# A hand-written backward pass is right if it is within this share of autograd's.
GRADIENT_ERROR = 0.02


class Inspection(Surrogate):
    """A surrogate that records what it meets.

    Attributes:
        met: The kinds of operation that lay between the inputs and the scores.
        head: The mean of the last layers' outputs, under the kind "head".
        takes_gradients: The model takes gradients of its own, which the surrogates change too.
        first_entry: The first tensor that the network took up.
        outside: What left torch, and the first tensor that the network took up after that.
    """

    def __init__(self, kinds: frozenset[Kind], inputs: Tensor) -> None:
        super().__init__(kinds, inputs.new_ones(len(inputs), dtype=torch.float32))
        self.met: set[Kind] = set()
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

    def _meet(self, kind: Kind, smooth: Tensor | None = None) -> None:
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


def obstacles(model: Model, inputs: Tensor) -> frozenset[Kind]:
    """Return the kinds of operation between the inputs and the scores whose surrogates work.

    Args:
        model: The model, which sees no other points than ``inputs``.
        inputs: A few allowed points. They should differ, and not all lie on the data's grid.
    """
    inputs = pad(inputs[: model.batch_size], 2)[: model.batch_size]
    every: frozenset[Kind] = frozenset(get_args(Kind)) - {"preprocessing"}
    found = _kinds_met(model, inputs, every)
    if "function" in found and not _functions_hide_something(model, inputs, found & BLOCKING):
        found = _kinds_met(model, inputs, every - {"function"})
    return found | {"preprocessing"} if _preprocessing_turns_the_gradient(model, inputs) else found


def relax(model: Model, kinds: frozenset[Kind], inputs: Tensor) -> Relaxation | None:
    """Measure a model's steps, and fit a stand-in to its preprocessing.

    Args:
        model: The model, which sees no other points than ``inputs``.
        kinds: Its obstacles.
        inputs: Some dozens of random allowed points. More of them locate the steps more exactly.

    Returns:
        What a ``Surrogate`` needs to relax the forward pass, or None if there is nothing to relax.
    """
    inputs = inputs[: model.batch_size].detach().requires_grad_()
    seen = Inspection(kinds & BLOCKING, inputs)
    with seeded(0, model.device), torch.enable_grad(), full_precision():
        output = model(inputs, seen)

    def on_host(tensor: Tensor) -> Tensor:
        return tensor[: len(inputs)].detach().float().cpu()

    stand_in, starts_at_exit = None, False
    if seen.outside is not None and seen.outside[1] is not seen.first_entry:
        left, returned = seen.outside
        if len(left) == len(returned):
            stand_in = fit_stand_in(on_host(left), on_host(returned), filters=True)
            starts_at_exit = stand_in is not None
    if stand_in is None and seen.first_entry is not None:
        # Steps that are written in torch have exact smooth forms, which no filter could beat.
        is_hidden = seen.outside or not (seen.first_entry.requires_grad and kinds & DISCRETE)
        stand_in = fit_stand_in(on_host(inputs), on_host(seen.first_entry), filters=bool(is_hidden))
    if stand_in is None and not kinds & DISCRETE:
        return None
    scales = {
        site: float(scale.float().nanmean()) for site, scale in seen.smoothing.measured.items()
    }
    are_counts = (
        model.traits.returns == "logits"
        and model.traits.columns > 1
        and bool((output.real >= 0).all())
    )
    return Relaxation(
        scales,
        None if stand_in is None else stand_in.to(model.device),
        starts_at_exit,
        counts=are_counts and bool((output.real == 0).any()),
    )


def _kinds_met(model: Model, inputs: Tensor, allowed: frozenset[Kind]) -> frozenset[Kind]:
    """Try all the allowed kinds at once. If the model then fails, leave one out at a time."""
    subsets = [allowed - {kind} for kind in sorted(allowed)]
    for kinds in (allowed, *subsets, allowed - {"detach", "function"}):
        seen = Inspection(kinds, inputs)
        outcome = _tried(model, inputs, seen)
        if isinstance(outcome, NoGradientError) and outcome.__cause__ is None and kinds == allowed:
            break  # nothing failed: there is just no way through
        if isinstance(outcome, Exception):
            continue
        logits = outcome[0].logits[:, -model.traits.columns :]
        if seen.head is not None and not is_affine(seen.head[: len(inputs)], logits):
            seen.met.add("head")
        # Smoothing the model's own gradients would make it another model.
        return frozenset(seen.met & (BLOCKING | {"head"}) if seen.takes_gradients else seen.met)
    return frozenset()


def _functions_hide_something(model: Model, inputs: Tensor, kinds: frozenset[Kind]) -> bool:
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


def _tried(
    model: Model, inputs: Tensor, surrogate: Surrogate | None
) -> tuple[Output, list[Tensor]] | Exception:
    """The model has answered before, so whatever it raises now is a surrogate's or autograd's."""
    try:
        with seeded(0, model.device):
            return model.gradients(inputs, lambda logits: logits[:, -1:], surrogate)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return error
