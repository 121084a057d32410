"""A user's model behind one call. Nothing else in a search touches it."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fw_plugins.core.rows import concatenate, pad
from fw_plugins.errors import InputError
from fw_plugins.models.bpda.intercept import Surrogate
from fw_plugins.models.isolation import full_precision
from fw_plugins.models.outputs import Reading, Tap, parts_of
from fw_plugins.models.wrapping import all_modules, device_of

# The fewest draws over which a randomised model's gradient is averaged, unless the user chooses.
RANDOMISED_DRAWS = 10
# The draws that vote on a randomised model's prediction. Odd, so that a majority exists.
VOTES = 41
# Padded batches have the full size, or that halved up to this many times.
SIZE_HALVINGS = 4
# The shares by which logits shift with the batch, in float32 and in TF32.
FLOAT_NOISE, TF32_NOISE = 1e-5, 5e-3


class NoGradientError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output has no gradient with respect to its input, so a gradient attack "
            "would report it as robust without having tested it. Remove any detach(), no_grad() or "
            "NumPy step from its forward pass, or use evaluate, which needs no gradient."
        )


@dataclass(frozen=True)
class Output:
    logits: Tensor
    """They guide the search, and may come from inside the model."""
    real: Tensor
    prediction: Tensor
    """From the ``real`` scores alone. -1 where that is NaN or infinite."""


class Model:
    """Counts its passes. ``probing.probed`` builds one, and finds out how the module answers."""

    key: Hashable
    """Where the scores lie in the output."""
    columns: int
    returns: Reading = "logits"
    layout = torch.contiguous_format
    fewest_rows = 1
    probing_passes = 0
    randomised = False
    obeys_seeds = True
    """Its random numbers, if any, come from the global generators."""
    batch_noise = 0.0
    """The share by which the rest of the batch may move a row's scores."""
    mixes_samples = False
    """A row's scores depend on the rest of its batch."""

    def __init__(self, module: nn.Module, x: Tensor, batch_size: int, *, pads: bool) -> None:
        self.module, self.batch_size = module, batch_size
        self.device = device_of(module, x.device)
        dtypes = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
        self.dtype = x.dtype
        self.weight_dtype = dtypes.pop() if len(dtypes) == 1 else x.dtype
        self.is_compiled = any(map(_is_compiled, all_modules(module)))
        self.pads = pads and (self.is_compiled or self.device.type != "cpu")
        """A new shape is dear on a GPU and in a compiled model, so those get only a few."""
        self.calls = self.passes = 0
        self._autocast: torch.dtype | None = None
        self._differentiable: set[frozenset[str]] = set()
        self._nodes: dict[frozenset[str], set[str]] = {}

    @property
    def classes(self) -> int:
        return max(self.columns, 2)

    @property
    def draws(self) -> int:
        return RANDOMISED_DRAWS if self.randomised else 1

    @property
    def votes(self) -> int:
        return VOTES if self.randomised else 1

    @property
    def exact_noise(self) -> float:
        """The share by which rounding moves the logits at full precision."""
        return max(FLOAT_NOISE, *(torch.finfo(d).eps for d in (self.dtype, self.weight_dtype)))

    @property
    def noise(self) -> float:
        """A lead below this share of the logits may not survive the verifier."""
        lowered = 0.0 if self._autocast is None else torch.finfo(self._autocast).eps
        return max(self.exact_noise, lowered, TF32_NOISE * (self.device.type == "cuda"))

    def in_any_mode(self, module: nn.Module) -> "Model":
        """The reading of a wrapper around the same model, whose head may differ in train mode."""
        twin = copy.copy(self)
        twin.module = module
        twin.returns = "either" if self.returns == "shares" else "logits"
        return twin

    def padded(self, count: int) -> int:
        # A size of 1 would be compiled apart from all others.
        least = min(2, self.batch_size)
        sizes = [max(self.batch_size >> n, least) for n in range(SIZE_HALVINGS + 1) if self.pads]
        size = min((size for size in sizes if size >= count), default=count)
        return max(size, self.fewest_rows)

    def autocast(self) -> AbstractContextManager[object]:
        if self._autocast is None:
            return nullcontext()
        return torch.autocast(self.device.type, self._autocast)

    @contextmanager
    def lowered(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Run the model under autocast to ``dtype``, or with None at its own precision."""
        before, self._autocast = self._autocast, dtype
        try:
            yield
        finally:
            self._autocast = before

    def output(self, inputs: Tensor) -> object:
        """Whatever the module returns."""
        return self.module(self._handed_over(inputs))

    def _handed_over(self, inputs: Tensor) -> Tensor:
        """A copy, because some models change their input in place."""
        self.calls, self.passes = self.calls + 1, self.passes + len(inputs)
        inputs = inputs.to(self.dtype, copy=True, memory_format=self.layout)
        if self.is_compiled and self.pads:
            torch._dynamo.maybe_mark_dynamic(inputs, 0)
        return inputs

    def __call__(self, inputs: Tensor, surrogate: Surrogate | None = None) -> Output:
        """For one batch."""
        count, inputs = len(inputs), pad(inputs, self.padded(len(inputs)))
        handed, tap = self._handed_over(inputs), Tap(self.returns, len(inputs) * self.columns)
        try:
            with self.autocast(), ExitStack() as modes:
                if surrogate is not None:
                    ways = {"is_compiled": self.is_compiled}
                    modes.enter_context(surrogate.around(inputs, self.columns, **ways))
                if self.returns != "logits":
                    modes.enter_context(tap)
                output = self.module(handed)
        except RuntimeError as error:
            if self.layout == torch.contiguous_format or isinstance(error, torch.OutOfMemoryError):
                raise
            self.layout = torch.contiguous_format  # some branch of the model calls view()
            return self(inputs[:count], surrogate)
        scores = parts_of(output)[self.key]
        scores = (scores if surrogate is None else surrogate.traced(scores)).reshape(
            len(inputs), -1
        )
        logits = tap.logits(scores)
        if surrogate is not None:
            logits = surrogate.finish(logits)
        logits, scores = logits[:count].to(self.device), scores[:count].detach().to(self.device)
        top, prediction = scores.max(1)  # passes NaN on, and allows a class to be minus infinity
        if self.columns == 1:
            prediction = (top > (0.5 if self.returns == "shares" else 0)).long()
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        return Output(logits, scores, prediction.where(top.isfinite(), -1))

    @torch.no_grad()
    def scores(self, inputs: Tensor) -> Output:
        """For any number of rows."""
        return concatenate(list(map(self, inputs.split(self.batch_size))))

    def verdicts(self, inputs: Tensor) -> list[Output]:
        """Each vote on the inputs, at full precision."""
        parts = inputs.split(self.batch_size)
        with torch.no_grad(), self.lowered(None), full_precision():
            answers = list(map(self, parts * self.votes))
        return [
            concatenate(answers[n : n + len(parts)]) for n in range(0, len(answers), len(parts))
        ]

    def gradients(
        self, inputs: Tensor, losses: Callable[[Tensor], Tensor], surrogate: Surrogate | None = None
    ) -> tuple[Output, list[Tensor]]:
        """For one batch, and ``losses`` from its logits to ``[B, R]``: each column's gradient."""
        inputs, gradients = inputs.detach().requires_grad_(), []
        kinds = frozenset() if surrogate is None else surrogate.kinds
        with self._first_try(kinds):
            scores = self(inputs, surrogate)
            loss = losses(scores.logits)
            if kinds not in self._nodes:
                self._nodes[kinds] = _custom_nodes(loss)
            # A backward pass written by hand or compiled may destroy what the forward pass saved.
            is_shared = not self._nodes[kinds]
            # A re-entrant checkpoint refuses a backward pass that skips the weights.
            only = None if "CheckpointFunctionBackward" in self._nodes[kinds] else [inputs]
            for column in range(loss.shape[1]):
                if column and not is_shared:
                    loss = losses(self(inputs, surrogate).logits)
                if loss.requires_grad:
                    keeps = is_shared and column < loss.shape[1] - 1
                    loss[:, column].sum().backward(inputs=only, retain_graph=keeps)
                    self.passes += self.padded(len(inputs))
                if inputs.grad is None and kinds not in self._differentiable:
                    raise NoGradientError
                gradients.append(torch.zeros_like(inputs) if inputs.grad is None else inputs.grad)
                inputs.grad = None
        return replace(scores, logits=scores.logits.detach()), gradients

    @contextmanager
    def _first_try(self, kinds: frozenset[str]) -> Iterator[None]:
        """The forward pass works without autograd, so a failure at the first try is autograd's."""
        try:
            yield
        except RuntimeError as error:
            if kinds in self._differentiable or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NoGradientError from error
        self._differentiable.add(kinds)


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def _custom_nodes(loss: Tensor) -> set[str]:
    """The names of the ``autograd.Function`` nodes that lead to ``loss``."""
    seen, queue = set(), [loss.grad_fn]
    for node in queue:
        if node is not None and node not in seen:
            seen.add(node)
            queue += [earlier for earlier, _ in node.next_functions]
    return {n.name() for n in seen if isinstance(n, torch.autograd.function.BackwardCFunction)}


def majority(verdicts: list[Output]) -> Tensor:
    """The most frequent prediction."""
    votes = torch.stack([verdict.prediction for verdict in verdicts])
    return votes.gather(0, (votes[:, None] == votes).sum(0).argmax(0, keepdim=True))[0]
