"""A user's model, seen as a function from inputs to logits."""

import copy
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Literal

import torch
from torch import Tensor, nn

from fw_plugins.errors import InputError
from fw_plugins.problem.isolation import random_state
from fw_plugins.problem.outputs import (
    SquashTap,
    find_scores,
    log_probabilities,
    looks_like_probabilities,
)
from fw_plugins.problem.wrapping import device_of

PROBE_SAMPLES = 4
# A model that draws random numbers gets this many chances to show it in its output.
PROBE_DRAWS = 16
FAR_AWAY = ((100, 1), (-100, -1))
# The fewest draws over which a randomised model's gradient is averaged, unless the user chooses.
RANDOMISED_DRAWS = 10
# Padded batches have the full size, or that halved up to this many times.
SIZE_HALVINGS = 4


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


@contextmanager
def _misfit_named(x: Tensor) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if not re.search(r"shape|size|channel|dimension|height|width", str(error), re.IGNORECASE):
            raise
        reason = str(error).splitlines()[0]
        raise InputError(
            f"The model fails on inputs of shape {tuple(x.shape[1:])}: {reason}. "
            "Give it the size and the channels that it was built for."
        ) from error


class Classifier:
    """Looks at a few samples once to learn how the model answers, and counts its passes.

    Given the ``batch_size``, it pads smaller batches to a few sizes wherever a new shape is dear:
    on a GPU, and in a compiled model.
    """

    def __init__(self, model: nn.Module, x: Tensor, batch_size: int | None = None) -> None:
        self.model = model
        self.device: torch.device = device_of(model, x.device)
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else x.dtype
        self.passes = 0
        self.mixes_samples = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
            for module in model.modules()
        )
        self.is_compiled = any(map(_is_compiled, model.modules()))
        self.sizes: list[int] = []
        if (
            batch_size
            and not self.mixes_samples
            and (self.is_compiled or self.device.type != "cpu")
        ):
            # A size of 1 would be compiled apart from all others.
            self.sizes = [max(batch_size >> halvings, 2) for halvings in range(SIZE_HALVINGS + 1)]
        self._layout = torch.contiguous_format
        self._autocast: torch.dtype | None = None
        self._squash: Literal["none", "tapped", "probabilities"] = "none"
        with torch.no_grad(), _misfit_named(x):
            self._probe(x[:PROBE_SAMPLES].detach().to(self.device))

    def __call__(self, inputs: Tensor) -> Tensor:
        with self.autocast():
            logits = self._read(inputs)
        logits = logits.to(self.device, torch.promote_types(logits.dtype, torch.float32))
        if logits.shape[1] == 1:
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

    @property
    def draws(self) -> int:
        return RANDOMISED_DRAWS if self.randomised else 1

    @property
    def returns_probabilities(self) -> bool:
        return self._squash != "none"

    def through(self, model: nn.Module) -> "Classifier":
        """The same reading of a wrapper around the same model."""
        twin = copy.copy(self)
        twin.model = model
        return twin

    def padded(self, count: int) -> int:
        return min((size for size in self.sizes if size >= count), default=count)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext()

    @contextmanager
    def lowered(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Run the model under autocast to ``dtype``, or with None at its own precision."""
        before, self._autocast = self._autocast, dtype
        try:
            yield
        finally:
            self._autocast = before

    def output(self, inputs: Tensor) -> object:
        """Whatever the model returns."""
        self.passes += len(inputs)
        # A copy, because some models change their input in place.
        inputs = inputs.to(self.dtype, copy=True, memory_format=self._layout)
        if self.is_compiled and self.sizes:
            torch._dynamo.maybe_mark_dynamic(inputs, 0)
        return self.model(inputs)

    def _scores(self, inputs: Tensor) -> Tensor:
        count, size = len(inputs), self.padded(len(inputs))
        if size == count:
            return find_scores(self.output(inputs), size)
        padding = inputs[:1].detach().expand(size - count, *inputs.shape[1:])
        return find_scores(self.output(torch.cat([inputs, padding])), size)[:count]

    def _read(self, inputs: Tensor) -> Tensor:
        if self._squash == "tapped":
            tap = SquashTap(self.padded(len(inputs)))
            with tap:
                scores = self._scores(inputs)
            return tap.logits_of(scores)
        scores = self._scores(inputs)
        if self._squash == "none":
            return scores
        return log_probabilities(scores.to(torch.promote_types(scores.dtype, torch.float32)))

    def _probe(self, sample: Tensor) -> None:
        before = random_state(self.device)
        scores = self._scores(sample)
        draws = 1 if random_state(self.device) == before else PROBE_DRAWS
        self.classes = max(scores.shape[1], 2)

        if ((scores >= 0) & (scores <= 1)).all():
            with SquashTap(self.padded(len(sample))) as tap:
                again = self._scores(sample)
            if tap.explains(again):
                self._squash = "tapped"
            elif scores.shape[1] > 1 and looks_like_probabilities(scores):
                self._squash = "probabilities"
            elif scores.shape[1] == 1:
                self._require_logit(sample)

        first = scores if self._squash == "none" else self._read(sample)
        noise = 1e-5 * float(first.nan_to_num(0, 0, 0).abs().max())
        self.randomised = any(
            not torch.allclose(self._read(sample), first, rtol=0, atol=noise, equal_nan=True)
            for _ in range(draws)
        )
        convolves = any(isinstance(module, nn.Conv2d) for module in self.model.modules())
        if convolves and sample.ndim == 4 and not self.randomised:
            # cuDNN rounds to TF32, and differently in each layout.
            self._try_channels_last(sample, first, (10 if sample.is_cpu else 1000) * noise)

    def _require_logit(self, sample: Tensor) -> None:
        """Far from the data, a logit leaves [0, 1] and a probability does not."""
        far = torch.cat([self._scores(scale * sample + shift) for scale, shift in FAR_AWAY])
        if not ((far < 0) | (far > 1)).any():
            raise InputError(
                "The model returns one score from 0 to 1, which read as a logit would always mean "
                "class 1. Return the logit itself, or both classes' probabilities."
            )

    def _try_channels_last(self, sample: Tensor, expected: Tensor, noise: float) -> None:
        """Convolutions are faster in this layout, but a model that calls view() refuses it."""
        self._layout = torch.channels_last
        with suppress(RuntimeError):
            if torch.allclose(self._read(sample), expected, rtol=0, atol=noise):
                return
        self._layout = torch.contiguous_format
