"""Which surrogate gradients apply to a model."""

from typing import get_args

import torch
from torch import Tensor

from fw_plugins.core.rows import pad
from fw_plugins.models.bpda.intercept import Surrogate
from fw_plugins.models.bpda.rules import CUTS, Kind
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model, NoGradientError, Output
from fw_plugins.models.outputs import is_affine

# Rounding alone turns fewer of a gradient's signs than this share.
TURNED_SIGNS = 0.01


def obstacles(model: Model, inputs: Tensor) -> frozenset[Kind]:
    """The kinds of operation between these inputs and the scores whose surrogates work."""
    inputs = pad(inputs[: model.batch_size], 2)[: model.batch_size]
    found = _operations(model, inputs)
    return found | {"preprocessing"} if _preprocessing_turns_the_gradient(model, inputs) else found


def _operations(model: Model, inputs: Tensor) -> frozenset[Kind]:
    every: frozenset[Kind] = frozenset(get_args(Kind)) - {"preprocessing"}
    for kinds in (every, *(every - {kind} for kind in sorted(every))):
        for recomputes in dict.fromkeys((model.recomputes, True)):
            surrogate = _surrogate(kinds, inputs)
            before, model.recomputes = model.recomputes, recomputes
            outcome = _tried(model, inputs, surrogate)
            if isinstance(outcome, Exception):
                model.recomputes = before
                is_cut_off = isinstance(outcome, NoGradientError) and outcome.__cause__ is None
                if is_cut_off and kinds == every:
                    return frozenset()  # nothing failed: there is just no way through
                continue
            head, logits = surrogate.head, outcome[0].logits[:, -model.columns :]
            is_bent = head is not None and not is_affine(head[: len(inputs)], logits)
            met: frozenset[Kind] = frozenset(surrogate.met | ({"head"} if is_bent else set()))
            # Smoothing the model's own gradients would make it another model.
            allowed: frozenset[Kind] = CUTS | {"head"}
            return met & allowed if surrogate.saw_gradients else met
    return frozenset()


def _preprocessing_turns_the_gradient(model: Model, inputs: Tensor) -> bool:
    """A normalisation only scales it."""
    surrogate = _surrogate(frozenset({"preprocessing"}), inputs)
    skipping = _tried(model, inputs, surrogate)
    if isinstance(skipping, Exception) or not surrogate.met:
        return False
    if isinstance(plain := _tried(model, inputs, None), Exception):
        return True
    turned = plain[1][0].nan_to_num().sign() != skipping[1][0].nan_to_num().sign()
    return bool(turned.float().mean() > TURNED_SIGNS)


def _surrogate(kinds: frozenset[Kind], inputs: Tensor) -> Surrogate:
    return Surrogate(kinds, inputs.new_ones(len(inputs), dtype=torch.float32))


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
