"""Chooses how the searches run a model: in half precision and compiled, wherever that agrees.

Neither ever gives a verdict. What they may be off by is measured here, so that a search goes on
until its margin clears that.
"""

import math
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from fw_plugins import bpda
from fw_plugins.core.devices import PRECISIONS, SearchPrecision, download, is_out_of_memory, upload
from fw_plugins.core.rows import pad
from fw_plugins.errors import first_line
from fw_plugins.models.isolation import change, seeded
from fw_plugins.models.model import TF32_NOISE, Model, NoGradientError
from fw_plugins.models.outputs import UNTAPPED
from fw_plugins.models.precision import may_round
from fw_plugins.models.wrapping import weights_of

CHECKED_SAMPLES = 8
# A margin's error is taken to be this multiple of the largest error in those samples' scores.
ERROR_MULTIPLE = 2.0
# A fast form agrees if no score is off by this share of their spread, and if for most samples the
# two gradients have this cosine.
SCORE_ERROR, GRADIENT_COSINE = 0.02, 0.95
# Each size of batch is compiled without a gradient, with one, and with smoothed ReLUs.
MOST_COMPILATIONS = 32


class _Answer(NamedTuple):
    """A few samples' scores and their gradients, on the host. Without autograd those are zeros."""

    scores: Tensor
    gradients: Tensor

    def error(self, exact: "_Answer") -> float:
        errors = (self.scores - exact.scores).where(exact.scores.isfinite(), 0)
        return float(errors.abs().nan_to_num(torch.inf, torch.inf).max())

    def disagreement(self, exact: "_Answer") -> str | None:
        """Return in words how it departs from the exact answer, or None if it agrees."""
        scores = exact.scores.nan_to_num(0, 0, 0)
        if not self.error(exact) <= SCORE_ERROR * float((scores - scores.mean()).abs().max()):
            return "its scores differ"
        has_gradient = exact.gradients.nan_to_num(0, 0, 0).any(1)
        cosines = torch.cosine_similarity(self.gradients, exact.gradients, 1, 1e-30).nan_to_num(-1)
        is_turned = has_gradient.any() and cosines[has_gradient].median() < GRADIENT_COSINE
        return "its gradients differ" if is_turned else None


def speed_up(model: Model, x: Tensor, precision: SearchPrecision, *, compiles: bool) -> None:
    """Set a probed model's precision for the searches, and compile it if that is wanted.

    Args:
        model: The model. Call this inside ``eval_mode``.
        x: Inputs that it may be shown. The first few are.
        precision: "auto" tries fp16 on an accelerator, if the model's weights are float32.
        compiles: Whether to try ``torch.compile``.
    """
    device, dtype = model.device, PRECISIONS.get(precision)
    is_single = bool(weights_of(model.module)) and model.weight_dtype == torch.float32
    is_checkable = model.traits.obeys_seeds and torch.amp.is_autocast_available(device.type)
    if precision == "auto" and device.type != "cpu" and is_single and is_checkable:
        dtype = torch.float16
    if dtype is None and not compiles and not may_round(device):
        return
    sample = pad(upload(x[:CHECKED_SAMPLES].detach(), device), 2)[: model.batch_size]
    exact = _answer(model, sample, is_exact=True)
    if may_round(device):
        # cuDNN may take TF32 only for larger batches, so it is never assumed to be absent.
        least = TF32_NOISE / ERROR_MULTIPLE**2 * float(exact.scores.nan_to_num(0, 0, 0).abs().max())
        model.search_error = model.own_error = least
    if dtype is not None:
        model.search_dtype, name = dtype, "fp16" if dtype == torch.float16 else "bf16"
        half = _answer(model, sample, is_exact=False)
        fault = half.disagreement(exact)
        if not math.isfinite(half.error(exact)) or (fault and precision == "auto"):
            model.give_up_half_precision(f"{fault} in {name}")
        else:
            model.search_error = max(ERROR_MULTIPLE * half.error(exact), model.own_error)
            model.remarks["precision"] = f"the searches ran in {name}"
    if compiles:
        _compile(model, sample, exact)


def _compile(model: Model, sample: Tensor, exact: _Answer) -> None:
    if model.is_compiled:
        return
    if model.traits.returns not in UNTAPPED or model.traits.uses_random_numbers:
        model.give_up_compiling("it draws random numbers, or its logits lie inside it")
        return
    compiled = torch.compile(bpda.smoothed_call, dynamic=False)
    limits = {"recompile_limit": MOST_COMPILATIONS}
    model.compiled = torch._dynamo.config.patch(limits)(compiled)
    pads, model.pads = model.pads, not model.traits.mixes_samples
    model.remarks["compile"] = "they ran on the compiled model"
    try:
        fault = _answer(model, sample, is_exact=False).disagreement(exact)
    except Exception as error:  # its backward pass is compiled only now
        if is_out_of_memory(error):
            raise
        fault = f"that failed ({first_line(error)})"
    if fault:
        model.give_up_compiling(fault)
    if model.compiled is None:
        model.pads = pads


def _answer(model: Model, sample: Tensor, *, is_exact: bool) -> _Answer:
    with ExitStack() as undo:
        change(model, "pads", model.pads and (model.is_compiled or bool(model.compiled)), undo)
        undo.enter_context(seeded(0, model.device))
        undo.enter_context(model.searching(is_exact=is_exact, may_compile=True))
        try:
            output, [gradient] = model.gradients(sample, lambda logits: logits[:, -1:])
        except NoGradientError:
            output, gradient = model.scores(sample), torch.zeros_like(sample)
    return _Answer(*download(output.logits.float(), gradient.flatten(1).float()))
