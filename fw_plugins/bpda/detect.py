"""Finding out which surrogates a model needs, by running it on a few inputs."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from fw_plugins.bpda.intercept import ENTRIES, Surrogate, with_gradient_of
from fw_plugins.core.devices import is_out_of_memory
from fw_plugins.core.rows import pad
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import BLOCKING, DISCRETE, Model, NoGradientError, Obstacle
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
        self._watched, self._only_smooths = self._watched | {*ENTRIES}, False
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


def _kinds_met(model: Model, inputs: Tensor, allowed: frozenset[Obstacle]) -> frozenset[Obstacle]:
    """Try all the allowed kinds at once. If the model then fails, leave one out at a time."""
    subsets = [allowed - {kind} for kind in sorted(allowed)]
    for kinds in (allowed, *subsets, allowed - {"detach", "function"}):
        seen = Inspection(kinds, inputs)
        outcome = tried(model, inputs, seen)
        if is_cut_off(outcome) and kinds == allowed:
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
    true, written = tried(model, inputs, inside), tried(model, inputs, outside)
    if isinstance(true, Exception) or isinstance(written, Exception):
        return isinstance(written, Exception)
    if inside.met - outside.met - {"function", "singularity"}:
        return True
    error = (true[1][0] - written[1][0]).norm()
    return not bool(error <= GRADIENT_ERROR * true[1][0].norm())


def _preprocessing_turns_the_gradient(model: Model, inputs: Tensor) -> bool:
    """Return whether skipping the preprocessing changes more than the gradient's scale."""
    seen = Inspection(frozenset({"preprocessing"}), inputs)
    skipping = tried(model, inputs, seen)
    if isinstance(skipping, Exception) or not seen.met:
        return False
    if isinstance(plain := tried(model, inputs, None), Exception):
        return True
    turned = plain[1][0].nan_to_num().sign() != skipping[1][0].nan_to_num().sign()
    return bool(turned.float().mean() > TURNED_SIGNS)


def is_cut_off(outcome: object) -> bool:
    """Return whether nothing failed, and there is just no way from the scores to the inputs."""
    return isinstance(outcome, NoGradientError) and outcome.__cause__ is None


def tried(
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
