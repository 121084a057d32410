"""A user's model, seen as a function from inputs to logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain

import torch
from torch import Tensor, nn

from fw_plugins.attacks.isolation import random_state
from fw_plugins.attacks.outputs import (
    SquashTap,
    find_scores,
    log_probabilities,
    looks_like_probabilities,
)

Model = Callable[[Tensor], object]

PROBE_SAMPLES = 4
# A model that draws random numbers gets this many chances to show it in its output.
PROBE_DRAWS = 16


class Wrapped(nn.Module):
    """A function as a module. ``owner`` is the module behind it, whose state needs guarding."""

    def __init__(self, function: Model, owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, inputs: Tensor) -> object:
        return self.function(inputs)


def as_module(model: Model) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not callable(model):
        raise TypeError(
            f"The model must be a torch module or a function, but is a {type(model).__name__}. "
            "If you have a state dict, load it into its architecture first."
        )
    owner = getattr(model, "__self__", None)
    return Wrapped(model, owner if isinstance(owner, nn.Module) else None)


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


class Classifier:
    """Looks at a few samples once to learn how the model answers, and counts its passes."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.model = model
        self.device = device_of(model, x.device)
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else x.dtype
        self.passes = 0
        self.mixes_samples = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
            for module in model.modules()
        )
        self._layout = torch.contiguous_format
        self._autocast: torch.dtype | None = None
        self._read: Callable[[Tensor], Tensor] = self._scores
        with torch.no_grad():
            self._probe(x[:PROBE_SAMPLES].detach().to(self.device))

    def __call__(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext():
            logits = self._read(inputs)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if logits.shape[1] == 1:
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

    @contextmanager
    def lowered(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Run the model under autocast to ``dtype``, or with None at its own precision."""
        before, self._autocast = self._autocast, dtype
        try:
            yield
        finally:
            self._autocast = before

    def _scores(self, inputs: Tensor) -> Tensor:
        self.passes += len(inputs)
        # A copy, because some models change their input in place.
        copy = inputs.to(self.dtype, copy=True, memory_format=self._layout)
        return find_scores(self.model(copy), len(inputs))

    def _tapped_scores(self, inputs: Tensor) -> Tensor:
        with SquashTap() as tap:
            scores = self._scores(inputs)
        assert tap.logits is not None
        logits: Tensor = tap.logits
        return logits.reshape(scores.shape)

    def _log_scores(self, inputs: Tensor) -> Tensor:
        scores = self._scores(inputs)
        return log_probabilities(scores.to(torch.promote_types(scores.dtype, torch.float32)))

    def _probe(self, sample: Tensor) -> None:
        before = random_state(self.device)
        scores = self._scores(sample)
        draws = 1 if random_state(self.device) == before else PROBE_DRAWS
        self.classes = max(scores.shape[1], 2)

        if ((scores >= 0) & (scores <= 1)).all():
            with SquashTap() as tap:
                again = self._scores(sample)
            if tap.explains(again):
                self._read = self._tapped_scores
            elif scores.shape[1] > 1 and looks_like_probabilities(scores):
                self._read = self._log_scores

        first = scores if self._read == self._scores else self._read(sample)
        noise = 1e-5 * float(first.nan_to_num(0, 0, 0).abs().max())
        self.randomised = any(
            not torch.allclose(self._read(sample), first, rtol=0, atol=noise, equal_nan=True)
            for _ in range(draws)
        )
        convolves = any(isinstance(module, nn.Conv2d) for module in self.model.modules())
        if convolves and sample.ndim == 4 and not self.randomised:
            self._try_channels_last(sample, first, 10 * noise)

    def _try_channels_last(self, sample: Tensor, expected: Tensor, noise: float) -> None:
        """Convolutions are faster in this layout, but a model that calls view() refuses it."""
        self._layout = torch.channels_last
        with suppress(RuntimeError):
            if torch.allclose(self._read(sample), expected, rtol=0, atol=noise):
                return
        self._layout = torch.contiguous_format
