"""Probing: a few calls that show how a model answers, and refuse one that cannot be judged.

The model sees only inputs that the user gave or that the threat allows.
"""

import pickle
import random
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fw_plugins.core.devices import HOST, default_batch_size, free_memory, is_out_of_memory, upload
from fw_plugins.core.rows import mapped, pad
from fw_plugins.errors import InputError, InputTypeError, OtherTaskError
from fw_plugins.models.isolation import random_state, seeded
from fw_plugins.models.model import FLOAT_NOISE, TF32_NOISE, Model
from fw_plugins.models.outputs import (
    CLASS_SCORES,
    BatchFacts,
    ClassScores,
    InconsistentOutputError,
    LastOperations,
    Readout,
    ScoreKind,
    Tap,
    are_probabilities,
    are_shares,
    is_affine,
    parts_of,
    rises_with,
)
from fw_plugins.models.precision import full_precision
from fw_plugins.models.wrapping import Wrapped, all_modules, state_of, weights_of
from fw_plugins.problem.side_inputs import SideInputs

SAMPLES = 4
# A model that draws random numbers gets this many chances to show it in its output.
DRAWS = 16

# Dynamic int8 layers scale by the whole batch, which shifts logits by up to this share.
BATCH_NOISE = 0.05
# The errors with which a model refuses a batch of the wrong size or type.
MISFITS = (RuntimeError, AssertionError, ValueError, IndexError, TypeError)
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class StatefulModelError(InputError):
    """The model's answer depends on its earlier inputs."""

    def __init__(self) -> None:
        super().__init__(
            "The model keeps state from one call to the next, so its answer for a sample depends "
            "on what it saw before. Reset that state at the start of its forward pass."
        )


def probe(
    module: nn.Module,
    x: Tensor,
    batch_size: int | None,
    *,
    pads: bool = True,
    readout: Readout = CLASS_SCORES,
    side_inputs: SideInputs | None = None,
) -> Model:
    """Return the module as a ``Model``, with its traits. Call this inside ``eval_mode``.

    Args:
        module: The user's model.
        x: Inputs that it may be shown. The first few are.
        batch_size: The most rows in one call. None chooses by the device and its free memory.
        pads: Whether batches may be padded to a few sizes, and not only where they must be.
        readout: How to read its output, which the task says.
        side_inputs: Its further arguments, for the first of the inputs or for all.

    Raises:
        InputError: If the model does not take the inputs, gives no such output, or keeps state.
    """
    model = Model(module, x, batch_size or 1, readout, pads=pads)
    # Every probe gets the first sample's, so that only the inputs tell its rows apart.
    model.side_inputs = mapped(lambda part: upload(part[:1].clone(), model.device), side_inputs)
    in_torch = bool(weights_of(module))
    model.batch_size = batch_size or default_batch_size(x[0], model.device, in_torch=in_torch)
    _note(model, mixes_samples=any(map(_uses_batch_statistics, all_modules(module))))
    suggested = (getattr(part, "suggested_task", None) for part in all_modules(module))
    _note(model, suggested_task=next(filter(None, suggested), None))
    model.pads &= not model.traits.mixes_samples
    sample = pad(upload(x[:SAMPLES].detach(), model.device), 2)[: model.batch_size]
    # Every call has the same few rows, so padding would only waste passes.
    pads, model.pads = model.pads, model.pads and model.is_compiled
    with torch.no_grad():  # a model that sets cuDNN's flags itself must first do so in peace
        scores = _find_scores(model, sample, is_batch_size_given=batch_size is not None)
    with torch.no_grad(), full_precision(model.device):
        _note(model, returns=_reading(model, scores, sample, x))
        first = _find_randomness(model, sample)
        if model.traits.obeys_seeds and len(sample) > 1:
            _find_batch_effects(model, sample)
            _refuse_positions(model, sample, len(x))
        if _gains_from_channels_last(module) and sample.ndim == 4 and not model.randomised:
            _try_channels_last(model, sample, first)
    if batch_size is None and in_torch and model.traits.fewest_rows <= 2:
        _fit_batch_to_memory(model, sample)
    model.pads, model.probing_passes = pads, model.passes
    return model


def _note(model: Model, **traits: Any) -> None:
    model.traits = replace(model.traits, **traits)


def _uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_norm and (module.training or module.running_mean is None)


def differ(logits: Tensor, expected: Tensor, share: float) -> bool:
    """Return whether two answers differ by more than a share of the largest score."""
    if logits.shape != expected.shape:
        return True
    logits, expected = torch.stack([logits, expected]).to(HOST)
    allowed = share * float(expected.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(logits, expected, rtol=0, atol=allowed, equal_nan=True)


def _find_scores(model: Model, sample: Tensor, *, is_batch_size_given: bool) -> Tensor:
    """Find the batches that the model takes, and its scores, which are returned on the host.

    Some models take no single sample, and some only the batch size that they were built for.
    Inputs are cast to the weights' type only if the model refuses them as they are.
    """
    errors: list[Exception] = []
    fewest = dict.fromkeys((1, min(2, model.batch_size), model.batch_size))
    for dtype, rows in product(dict.fromkeys((sample.dtype, model.weight_dtype)), fewest):
        _note(model, dtype=dtype, fewest_rows=rows)
        try:
            _refuse_state(model, sample)
            sizes = sorted({model.padded(count) for count in (1, len(sample))})
            outputs = {size: model.output(pad(sample[:size], size)) for size in sizes}
            key = model.readout.find(outputs, model.device)
            scores = model.readout.scores(
                outputs[sizes[-1]], key, BatchFacts(sizes[-1], model.device)
            )
            is_squeezed = sizes[-1] == 1 and scores.shape[:1] != (1,)
            shape = scores.shape if is_squeezed else scores.shape[1:]
            _note(model, key=key, shape=tuple(shape), output_dtype=scores.dtype)
            return scores.reshape(sizes[-1], -1).to(HOST)
        except MISFITS as error:
            if is_out_of_memory(error) or isinstance(
                error, StatefulModelError | InconsistentOutputError
            ):
                raise
            # Only a model that is built for one batch size could mend an output that is unfit.
            if isinstance(error, InputError) and rows > 1 and not is_batch_size_given:
                raise
            errors.append(error)
    # The error for two rows tells most: one row and a full batch may fail for their size alone.
    raise _explained(errors[-len(fewest) :][len(fewest) > 1], sample)


def _explained(error: Exception, sample: Tensor) -> Exception:
    reason = str(error).partition("\n")[0]
    if isinstance(error, InputError):
        return error
    if isinstance(error, TypeError) and "missing" in reason:
        return InputTypeError(
            f"The model needs more than one input ({reason}). Pass those with a row for each "
            "sample as side_inputs={'name': rows}, and bind any others with functools.partial. "
            "diagnose and check_attack take no side inputs."
        )
    if isinstance(error, TypeError) and "keyword argument" in reason:
        return InputTypeError(f"The model takes no such side input ({reason}). Name its arguments.")
    if re.search(r"shape|size|channel|dimension|height|width", str(error), re.IGNORECASE):
        return InputError(
            f"The model fails on inputs of shape {tuple(sample.shape[1:])}: {reason}. Give it the "
            "size and the channels that it was built for, and if it takes only one batch size, "
            "set batch_size to that. Pass anything else that has a row for each sample, such as a "
            "mask, as side_inputs."
        )
    return error


def _reading(model: Model, scores: Tensor, sample: Tensor, x: Tensor) -> ScoreKind:
    """Return what the scores are. The readout says what they could be."""
    if isinstance(model.readout, ClassScores):
        return _class_reading(model, scores, sample, x)
    if not (model.readout.may_be_sigmoids(model.traits.shape) and are_shares(scores).all()):
        return "values"
    has_sigmoid = _tapped(model, sample, "sigmoids")[1] is not None
    return "sigmoids" if has_sigmoid or _stay_shares(model, sample, x) else "values"


def _class_reading(model: Model, scores: Tensor, sample: Tensor, x: Tensor) -> ScoreKind:
    """Tell logits from probabilities, from their logarithms, and from warped logits."""
    if model.traits.suggested_task is not None:
        raise OtherTaskError(model.traits.suggested_task)
    has_several = scores.shape[1] > 1
    can_look_inside = has_several and not model.is_compiled
    if are_shares(scores).all():  # these may also be small logits
        if has_several and are_probabilities(scores).all():
            return "shares"
        if _tapped(model, sample, "shares")[1] is not None:
            return "shares"
        if not has_several and _stay_shares(model, sample, x):
            raise InputError(
                "The model returns one score from 0 to 1, which read as a logit would always mean "
                "class 1. Return the logit itself, or both classes' probabilities. If the score is "
                "a value to predict, pass task=tasks.Regression(tolerance)."
            )
    elif can_look_inside and are_probabilities(scores.exp()).all():
        return "logs"
    return "warped" if can_look_inside and _is_warped(model, sample) else "logits"


def _tapped(model: Model, sample: Tensor, reading: ScoreKind) -> tuple[Tensor, Tensor | None]:
    """Return the scores, and the logits that a ``Tap`` catches inside the model, on the host."""
    inputs = pad(sample, model.padded(len(sample)))
    with Tap(reading, len(inputs) * model.traits.columns) as tap:
        returned = model.output(inputs)
    scores = parts_of(returned)[model.traits.key].reshape(len(inputs), -1).to(HOST)
    return scores, None if tap.caught is None else tap.caught.reshape(scores.shape).to(HOST)


def _is_warped(model: Model, sample: Tensor) -> bool:
    """A head such as tanh or exp keeps the classes' order, but spoils what a gradient promises."""
    scores, inner = _tapped(model, sample, "warped")
    if inner is None or (inner == inner[0]).all():  # a single answer shows no curve
        return False
    is_monotone = bool(rises_with(inner.reshape(1, -1), scores.reshape(1, -1)))
    return is_monotone and not is_affine(inner, scores)


def _stay_shares(model: Model, sample: Tensor, x: Tensor) -> bool:
    """Return whether the scores of all inputs lie from 0 to 1, and no linear layer gives them."""
    inputs = pad(sample, model.padded(len(sample)))
    with LastOperations() as operations:
        model.output(inputs)
    if operations.are_linear:
        return False
    return all(are_shares(model.scores(batch).real).all() for batch in x.split(model.batch_size))


def _find_randomness(model: Model, sample: Tensor) -> Tensor:
    """Note whether the model is randomised and how, and return its first answer."""
    before = random_state(model.device)
    first = model(sample).logits
    has_drawn = random_state(model.device) != before
    # Without a draw, a slight difference comes from the order of a device's sums.
    noise, tries = (FLOAT_NOISE, DRAWS) if has_drawn else (max(TF32_NOISE, model.exact_noise), 1)
    randomised = any(differ(model(sample).logits, first, noise) for _ in range(tries))
    _note(
        model,
        randomised=randomised,
        uses_random_numbers=has_drawn or randomised,
        draws_on_host=has_drawn or randomised,
    )
    if randomised:
        is_repeatable = not differ(_seeded(model, sample), _seeded(model, sample), FLOAT_NOISE)
        outside = pickle.dumps((random.getstate(), np.random.get_state()))
        watch = None if model.is_compiled else _HostDraws()  # type: ignore[no-untyped-call]
        with watch or nullcontext():
            copies = model(sample[:1].expand_as(sample)).logits
        is_outside = outside != pickle.dumps((random.getstate(), np.random.get_state()))
        _note(
            model,
            obeys_seeds=is_repeatable,
            draws_by_row=not is_outside and differ(copies, copies[:1].expand_as(copies), noise),
            draws_on_host=is_outside or not is_repeatable or watch is None or watch.any,
        )
    return first


class _HostDraws(TorchDispatchMode):
    """Notices whether torch draws any random numbers on the host."""

    any = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.any |= any(part.is_cpu for part in tree_leaves(result) if isinstance(part, Tensor))
        return result


def _seeded(model: Model, inputs: Tensor) -> Tensor:
    with seeded(0, model.device):
        return model(inputs).real[:, -model.traits.columns :].float()


def _find_batch_effects(model: Model, sample: Tensor) -> None:
    """Compare the first sample's scores among the other samples and among copies of itself."""
    mixed, alike = _seeded(model, sample)[:1], _seeded(model, sample[:1].expand_as(sample))[:1]
    if differ(mixed, alike, 10 * model.exact_noise):
        _note(model, batch_noise=2 * BATCH_NOISE)
        if differ(mixed, alike, BATCH_NOISE):
            _note(model, mixes_samples=True)


def _refuse_positions(model: Model, sample: Tensor, count: int) -> None:
    """Refuse a model that answers copies of one sample differently, by their rows in the batch."""
    if model.traits.uses_random_numbers or model.traits.batch_noise:
        return
    # A closure's rows may begin with many that are alike.
    may_hold_rows = isinstance(model.module, Wrapped) or any(
        len(part) == count
        for part in state_of(model.module)
        if part.ndim and not isinstance(part, nn.Parameter)
    )
    size = min(count, model.batch_size) if may_hold_rows else 0
    if (size := max(size, model.traits.fewest_rows)) < 2:
        return
    copies = model(sample[:1].expand(size, *sample.shape[1:])).logits
    if differ(copies, copies[:1].expand_as(copies), max(100 * FLOAT_NOISE, 10 * model.exact_noise)):
        raise InputError(
            "The model's answer depends on a sample's position in its batch, as it does if a "
            "closure holds a mask with a row for each sample. We reorder the rows, so pass such "
            "arguments as side_inputs={'name': rows}, which follow their samples."
        )


def _gains_from_channels_last(module: nn.Module) -> bool:
    """Return whether the model is deep enough for that layout, which slows work on its input."""
    kinds = nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d
    return sum(isinstance(part, kinds) for part in module.modules()) > 2


def _try_channels_last(model: Model, sample: Tensor, expected: Tensor) -> None:
    """Convolutions are faster in this layout, but some models refuse it or misread it."""
    model.layout = torch.channels_last
    with suppress(RuntimeError):
        if not differ(
            model(sample).logits,
            expected,
            10 * max(model.exact_noise, TF32_NOISE * (model.device.type != "cpu")),
        ):
            return
    model.layout = torch.contiguous_format


def _fit_batch_to_memory(model: Model, sample: Tensor) -> None:
    """Measure what a backward pass keeps for each row, and choose a batch size that fits."""
    if (free := free_memory(model.device)) is None:
        return
    weights = {weight.data_ptr() for weight in weights_of(model.module)}
    saved: dict[int, int] = {}

    def note_size(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            saved[tensor.data_ptr()] = tensor.numel() * tensor.element_size()
        return tensor.detach()

    # A model that autograd cannot follow saves nothing, and its inputs alone count.
    with suppress(RuntimeError), torch.autograd.graph.saved_tensors_hooks(note_size, torch.clone):
        model(sample.clone().requires_grad_())
    row_bytes = sum(saved.values()) // model.padded(len(sample))
    model.batch_size = default_batch_size(sample[0], model.device, memory=(free, row_bytes))


def _refuse_state(model: Model, sample: Tensor) -> None:
    """Refuse a model whose tensors change in a call, and then its answer: it has a memory."""
    modules = all_modules(model.module)
    attributes = {module: dict(vars(module)) for module in modules}
    kept = (value for values in attributes.values() for value in values.values())
    optimizers = {o: deepcopy(o.state_dict()) for o in kept if isinstance(o, torch.optim.Optimizer)}

    def answer() -> list[Tensor]:
        with seeded(0, model.device):
            parts = parts_of(model.output(pad(sample, model.padded(len(sample))))).values()
        return [p.clone() for p in parts if isinstance(p, Tensor) and p.is_floating_point()]

    versions, before = _versions(model.module), _checksums(state_of(model.module))
    first = answer()
    has_changed = before != _checksums(state_of(model.module))
    _note(model, writes_tensors=has_changed or versions != _versions(model.module))
    if not has_changed:
        return
    weights = [weight for module in modules for weight in module.parameters(False)]
    learned = _checksums(weights)
    differs = any(differ(*pair, FLOAT_NOISE) for pair in zip(answer(), first, strict=True))
    if differs or learned != _checksums(weights):
        for module, values in attributes.items():
            vars(module).update(values)
        for optimizer, state in optimizers.items():
            optimizer.load_state_dict(state)
        raise StatefulModelError


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    return [(id(part), part._version) for part in weights_of(module) if not part.is_inference()]


def _checksums(state: Sequence[Tensor]) -> list[int]:
    """Return the sum of each tensor's bits. Each device adds up its own, and is read once."""
    sums: dict[torch.device, list[Tensor]] = {}
    for part in state:
        is_dense = part.layout == torch.strided and not (part.is_quantized or part.is_meta)
        if is_dense and not part.is_complex():
            bits = part.detach().view(INTEGERS_BY_SIZE[part.element_size()])
            sums.setdefault(part.device, []).append(bits.sum())
    return [total for totals in sums.values() for total in torch.stack(totals).tolist()]
