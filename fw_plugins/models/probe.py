"""A few calls that show how a model answers, and refuse one that cannot be judged."""

import re
import zlib
from collections.abc import Sequence
from copy import deepcopy
from itertools import product

import torch
from torch import Tensor, nn

from fw_plugins.core.rows import pad
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.isolation import full_precision, random_state, seeded
from fw_plugins.models.model import FLOAT_NOISE, TF32_NOISE, Model
from fw_plugins.models.outputs import (
    Reading,
    Tap,
    are_probabilities,
    are_shares,
    find_scores,
    is_affine,
    parts_of,
    rises_with,
)
from fw_plugins.models.wrapping import all_modules, state_of

SAMPLES = 4
# A model that draws random numbers gets this many chances to show it in its output.
DRAWS = 16
FAR_AWAY = ((100, 1), (-100, -1))
# Dynamic int8 layers scale by the whole batch, which shifts logits by up to this share.
BATCH_NOISE = 0.05
_MISFITS = (RuntimeError, AssertionError, ValueError, IndexError)


class StatefulModelError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The model keeps state from one call to the next, so its answer for a sample depends "
            "on what it saw before. Reset that state at the start of its forward pass."
        )


def probe(module: nn.Module, x: Tensor, batch_size: int, *, pads: bool = True) -> Model:
    """``module`` must be ``eval_mode``. Without ``pads``, a batch is padded only if it must be."""
    model = Model(module, x, batch_size, pads=pads)
    model.mixes_samples = any(map(_uses_batch_statistics, all_modules(module)))
    model.pads &= not model.mixes_samples
    sample = pad(x[:SAMPLES].detach().to(model.device), 2)[:batch_size]
    with torch.no_grad(), full_precision():
        scores = _find_scores(model, sample)
        model.columns = scores.shape[1]
        if are_shares(scores).all():
            _read_shares(model, sample)
        elif model.columns > 1 and are_probabilities(scores.exp()).all() and not model.is_compiled:
            model.returns = "logs"
        if model.returns == "logits" and model.columns > 1 and not model.is_compiled:
            _read_warped(model, sample)
        before = random_state(model.device)
        first = model(sample).logits
        has_drawn = random_state(model.device) != before
        # Without a draw, a slight difference comes from the order of a device's sums.
        noise = FLOAT_NOISE if has_drawn else max(TF32_NOISE, model.noise)
        model.randomised = any(
            _differ(model(sample).logits, first, noise) for _ in range(DRAWS if has_drawn else 1)
        )
        if model.randomised:
            model.obeys_seeds = not _differ(
                _seeded(model, sample), _seeded(model, sample), FLOAT_NOISE
            )
        model.mixes_samples |= model.obeys_seeds and _depends_on_the_batch(model, sample)
        convolves = any(isinstance(part, nn.Conv2d) for part in module.modules())
        if convolves and sample.ndim == 4 and not model.randomised:
            _try_channels_last(model, sample, first)
    model.probing_passes = model.passes
    return model


def _uses_batch_statistics(module: nn.Module) -> bool:
    is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_norm and (module.training or module.running_mean is None)


def _differ(logits: Tensor, expected: Tensor, share: float) -> bool:
    allowed = share * float(expected.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(logits, expected, rtol=0, atol=allowed, equal_nan=True)


def _find_scores(model: Model, sample: Tensor) -> Tensor:
    """Some models take no single sample, and some only the batch size that they were built for.

    Inputs are cast to the weights' type only if the model refuses them as they are.
    """
    errors: list[Exception] = []
    fewest = dict.fromkeys((1, min(2, model.batch_size), model.batch_size))
    for dtype, rows in product(dict.fromkeys((model.dtype, model.weight_dtype)), fewest):
        model.dtype, model.fewest_rows = dtype, rows
        try:
            _refuse_state(model, sample)
            sizes = {model.padded(count) for count in (1, len(sample))}
            outputs = {size: model.output(pad(sample[:size], size)) for size in sorted(sizes)}
            model.key, size = find_scores(outputs), max(sizes)
            scores: Tensor = parts_of(outputs[size])[model.key].reshape(size, -1)
            return scores
        except (*_MISFITS, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError | StatefulModelError):
                raise
            errors.append(error)
    raise _named(errors[-len(fewest) :][len(fewest) > 1], sample)


def _named(error: Exception, sample: Tensor) -> Exception:
    reason = str(error).partition("\n")[0]
    if isinstance(error, InputError):
        return error
    if isinstance(error, TypeError) and "missing" in reason:
        return InputTypeError(
            f"The model needs more than one input ({reason}). Pass a function that supplies the "
            "other arguments, such as lambda x: model(x, other)."
        )
    if re.search(r"shape|size|channel|dimension|height|width", str(error), re.IGNORECASE):
        return InputError(
            f"The model fails on inputs of shape {tuple(sample.shape[1:])}: {reason}. Give it the "
            "size and the channels that it was built for, and if it takes only one batch size, "
            "set batch_size to that."
        )
    return error


def _tapped(model: Model, sample: Tensor, reading: Reading) -> tuple[Tensor, Tensor | None]:
    inputs = pad(sample, model.padded(len(sample)))
    with Tap(reading, len(inputs) * model.columns) as tap:
        scores = parts_of(model.output(inputs))[model.key].reshape(len(inputs), -1)
    return scores, None if tap.caught is None else tap.caught.reshape(scores.shape)


def _read_warped(model: Model, sample: Tensor) -> None:
    """A head such as tanh or exp keeps the classes' order, but spoils what a gradient promises."""
    scores, inner = _tapped(model, torch.cat([sample[1:], sample[:1] / 2]), "warped")
    if inner is None:
        return
    if rises_with(inner.view(1, -1), scores.reshape(1, -1)) and not is_affine(inner, scores):
        model.returns = "warped"


def _read_shares(model: Model, sample: Tensor) -> None:
    """Scores from 0 to 1 may be probabilities, or small logits."""
    scores, inner = _tapped(model, sample, "shares")
    if inner is not None or (model.columns > 1 and are_probabilities(scores).all()):
        model.returns = "shares"
    elif model.columns == 1:
        # Far from the data, a logit leaves [0, 1] and a probability does not.
        far = (model(scale * sample + shift).logits for scale, shift in FAR_AWAY)
        if all(are_shares(logits).all() for logits in far):
            raise InputError(
                "The model returns one score from 0 to 1, which read as a logit would always mean "
                "class 1. Return the logit itself, or both classes' probabilities."
            )


def _seeded(model: Model, inputs: Tensor) -> Tensor:
    with seeded(0, model.device):
        return model(inputs).real.float()


def _depends_on_the_batch(model: Model, sample: Tensor) -> bool:
    if len(sample) < 2:
        return False
    alike, mixed = (
        sample[:1].expand_as(sample),
        torch.cat([sample[:1], sample[2:], sample[1:2] / 2]),
    )
    one, other = _seeded(model, mixed)[:1], _seeded(model, alike)[:1]
    model.batch_noise = 2 * BATCH_NOISE * _differ(one, other, 10 * model.exact_noise)
    return _differ(one, other, BATCH_NOISE)


def _try_channels_last(model: Model, sample: Tensor, expected: Tensor) -> None:
    """Convolutions are faster in this layout, but a model that calls view() refuses it."""
    model.layout = torch.channels_last
    if _differ(model(sample).logits, expected, 10 * model.noise):
        model.layout = torch.contiguous_format


def _refuse_state(model: Model, sample: Tensor) -> None:
    """A model whose tensors change in a call, and then its answer, remembers its earlier inputs."""
    modules = all_modules(model.module)
    attributes = {module: dict(vars(module)) for module in modules}
    kept = (value for values in attributes.values() for value in values.values())
    optimizers = {o: deepcopy(o.state_dict()) for o in kept if isinstance(o, torch.optim.Optimizer)}
    before = _checksums(state_of(model.module))

    def answer() -> list[Tensor]:
        with seeded(0, model.device):
            parts = parts_of(model.output(pad(sample, model.padded(len(sample))))).values()
        return [p.clone() for p in parts if isinstance(p, Tensor) and p.is_floating_point()]

    first = answer()
    if before == _checksums(state_of(model.module)):
        return
    weights = [weight for module in modules for weight in module.parameters(False)]
    learned = _checksums(weights)
    differs = any(_differ(*pair, FLOAT_NOISE) for pair in zip(answer(), first, strict=True))
    if differs or learned != _checksums(weights):
        for module, values in attributes.items():
            vars(module).update(values)
        for optimizer, state in optimizers.items():
            optimizer.load_state_dict(state)
        raise StatefulModelError


def _checksums(state: Sequence[Tensor]) -> list[int]:
    dense = (p for p in state if p.layout == torch.strided and not (p.is_quantized or p.is_meta))
    return [zlib.crc32(part.detach().float().cpu().numpy().tobytes()) for part in dense]
