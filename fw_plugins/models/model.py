"""The model: the one place where a user's model is called, and its passes are counted."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from fw_plugins.core.devices import HOST, is_out_of_memory, upload
from fw_plugins.core.rows import concatenate, mapped, pad
from fw_plugins.errors import InputError, first_line
from fw_plugins.models.isolation import change
from fw_plugins.models.outputs import (
    UNTAPPED,
    BatchFacts,
    Readout,
    ScoreKind,
    Tap,
    is_by_sample,
    only_key,
    parts_of,
)
from fw_plugins.models.precision import full_precision
from fw_plugins.models.wrapping import all_modules, device_of
from fw_plugins.problem.goals import Goal, Output, majority
from fw_plugins.problem.side_inputs import SideInputs

if TYPE_CHECKING:
    from fw_plugins.bpda import Surrogate


Obstacle = Literal[
    "rounding",
    "threshold",
    "choice",
    "detach",
    "function",
    "int8",
    "singularity",
    "preprocessing",
    "saturation",
    "softmax",
    "relu",
    "head",
]
"""A family of operations whose surrogates are switched on together. See docs/defences.md."""

DISCRETE: frozenset[Obstacle] = frozenset({"rounding", "threshold", "choice"})
"""The kinds of operation that make the scores a step function of the input."""

BLOCKING: frozenset[Obstacle] = DISCRETE | {"detach", "function", "int8", "singularity"}
"""The kinds that leave no gradient at all. The others only weaken or roughen it."""


# The fewest draws over which a randomised model's gradient is averaged, unless the user chooses.
RANDOMISED_DRAWS = 10
# The draws that vote on a randomised model's own answer, where no verdict is taken from it.
VOTES = 41

# Padded batches have the full size, or that halved up to this many times.
SIZE_HALVINGS = 6
# Gradients in fp16 are taken of this multiple of the loss, or the small ones would underflow.
LOSS_SCALE = 256.0
# The shares by which logits shift with the batch, in float32 and in TF32.
FLOAT_NOISE, TF32_NOISE = 1e-5, 5e-3
# How to read a model in train mode, given what it returns in eval mode.
IN_ANY_MODE: dict[ScoreKind, ScoreKind] = {
    **dict.fromkeys(("logits", "logs", "warped"), "logits"),
    **dict.fromkeys(("shares", "either"), "either"),
    "values": "values",
    "sigmoids": "sigmoids",
}


class NoGradientError(InputError):
    """The model's output has no gradient with respect to its input."""

    def __init__(self) -> None:
        super().__init__(
            "The model's output has no gradient with respect to its input, so a gradient attack "
            "would report it as robust without having tested it. Remove any detach(), no_grad() or "
            "NumPy step from its forward pass, or use evaluate, which needs no gradient."
        )


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What probing found out about a model.

    Attributes:
        dtype: The type in which it takes its inputs.
        fewest_rows: The smallest batch that it takes.
        key: Where the scores lie in its output.
        shape: The shape of one sample's scores.
        output_dtype: Their type.
        returns: What those scores are.
        uses_random_numbers: It draws some, whether or not its answer shows it.
        randomised: Its answer differs from call to call.
        obeys_seeds: Its random numbers, if any, come from the global generators.
        draws_by_row: Each row of a batch gets random numbers of its own.
        draws_on_host: Some of them come from the host, so that a graph would repeat them.
        mixes_samples: A sample's scores depend on the rest of its batch.
        batch_noise: The share by which the rest of the batch may move them nonetheless.
        writes_tensors: A call changes its weights or buffers.
        suggested_task: The task that it says it was fitted for, if that is no classification.
    """

    dtype: torch.dtype
    fewest_rows: int = 1
    key: Hashable = 0
    shape: tuple[int, ...] = (0,)
    output_dtype: torch.dtype = torch.float32
    returns: ScoreKind = "logits"
    uses_random_numbers: bool = False
    randomised: bool = False
    obeys_seeds: bool = True
    draws_by_row: bool = False
    draws_on_host: bool = False
    mixes_samples: bool = False
    batch_noise: float = 0.0
    writes_tensors: bool = False
    suggested_task: str | None = None

    @property
    def columns(self) -> int:
        """How many scores the model gives a sample."""
        return math.prod(self.shape)


class Model:
    """A user's model behind one call. ``probe`` makes one, and finds its traits.

    Args:
        module: The user's model, as a module.
        x: Some of its inputs.
        batch_size: The most rows in one call.
        readout: How its output is read.
        pads: Whether batches may be padded to a few sizes.

    Attributes:
        calls: How often the module was called.
        passes: How many samples went through it, forward or backward.
        probing_passes: Those of them that probing took.
        surrogate: The user's differentiable imitation of the model, while one is in use.
        side_inputs: The further arguments for a call without a goal, repeated to fit its rows.
        search_dtype: The half precision in which the searches run, if any.
        search_error: By how much the searches' precision may move a difference of two scores.
        own_error: The same for the user's own settings, under which a GPU may use TF32.
        compiled: The module under ``torch.compile``, for the searches, if that is wanted and works.
        remarks: Sentences on how the searches run, where that is not as they would on a CPU.
    """

    def __init__(
        self, module: nn.Module, x: Tensor, batch_size: int, readout: Readout, *, pads: bool
    ) -> None:
        self.module, self.batch_size, self.readout = module, batch_size, readout
        self.traits = Traits(dtype=x.dtype)
        self.device = device_of(module, x.device)
        dtypes = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
        self.weight_dtype = dtypes.pop() if len(dtypes) == 1 else x.dtype
        self.is_compiled = any(map(_is_compiled, all_modules(module)))
        # A new shape is dear on a GPU and in a compiled model, so those get only a few.
        self.pads = pads and (self.is_compiled or self.device.type != "cpu")
        self.layout = torch.contiguous_format
        self.calls = self.passes = self.probing_passes = 0
        self.surrogate: Model | None = None
        self.side_inputs: SideInputs | None = None
        self._autocast: torch.dtype | None = None
        self._may_train = self._may_compile = False
        self.search_dtype: torch.dtype | None = None
        self.search_error = self.own_error = 0.0
        self.compiled: Callable[[nn.Module, Tensor, Tensor | None], object] | None = None
        self.remarks: dict[str, str] = {}
        self._needs_plain_rnn = False
        # By the kinds of surrogate in use: the hand-written backward passes that autograd meets.
        self._custom_nodes: dict[frozenset[str], set[str]] = {}
        self._differentiable: set[frozenset[str]] = set()

    @property
    def classes(self) -> int:
        """The number of classes, or for a model without any, of its outputs."""
        return self.readout.count(self.traits.shape)

    @property
    def randomised(self) -> bool:
        """Whether the answer differs from call to call."""
        return self.traits.randomised

    @property
    def draws(self) -> int:
        """Over how many calls a gradient is averaged."""
        return RANDOMISED_DRAWS if self.randomised else 1

    @property
    def exact_noise(self) -> float:
        """The share by which rounding moves the logits at full precision."""
        dtypes = self.traits.dtype, self.weight_dtype
        return max(FLOAT_NOISE, *(torch.finfo(dtype).eps for dtype in dtypes))

    def in_any_mode(self, module: nn.Module) -> "Model":
        """Return a reader for a wrapper of the same model, whose head may differ in train mode."""
        twin = copy.copy(self)
        twin.module, twin._may_train = module, True
        twin.traits = replace(self.traits, returns=IN_ANY_MODE[self.traits.returns])
        return twin

    def padded(self, count: int) -> int:
        """Return the number of rows in a call on ``count`` samples."""
        least = min(2, self.batch_size)  # a size of 1 would be compiled apart from all others
        halvings = range(0, SIZE_HALVINGS + 1, 1 if self.compiled is None else 2)
        sizes = [max(self.batch_size >> n, least) for n in halvings if self.pads]
        size = min((size for size in sizes if size >= count), default=count)
        return max(size, self.traits.fewest_rows)

    def recover_from(self, error: Exception) -> None:
        """Halve the batch size if the error says that memory ran out, and otherwise raise it."""
        if not is_out_of_memory(error) or self.batch_size // 2 < self.traits.fewest_rows:
            raise error
        self.batch_size //= 2

    def autocast(self) -> AbstractContextManager[object]:
        """Return the context in which the module runs."""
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

    @contextmanager
    def searching(self, *, is_exact: bool, may_compile: bool) -> Iterator[None]:
        """Run the model as the searches do: as fast as agrees with it, or at full precision."""
        with ExitStack() as undo:
            undo.enter_context(self.lowered(None if is_exact else self.search_dtype))
            if is_exact:
                undo.enter_context(full_precision(self.device))
            # A second precision would be compiled anew, for a few steps.
            may_compile &= not (is_exact and self.search_error)
            change(self, "_may_compile", may_compile, undo)
            yield

    @contextmanager
    def training_pass(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Run the model as training does: under autocast to ``dtype``, and compiled if it is."""
        with self.lowered(dtype), ExitStack() as undo:
            change(self, "_may_compile", True, undo)
            yield

    def give_up_half_precision(self, reason: str) -> None:
        """Let the searches run at the model's own precision from now on."""
        self.search_dtype, self.search_error = None, self.own_error
        self.remarks["precision"] = f"the searches kept the model's own precision, because {reason}"

    def give_up_compiling(self, reason: str) -> None:
        """Let the searches run on the plain model from now on."""
        self.compiled = None
        self.remarks["compile"] = f"the model was not compiled, because {reason}"

    def _compiled_answer(self, inputs: Tensor, surrogate: "Surrogate | None") -> object:
        """Return what the compiled model returns, or None if this call is the plain model's."""
        only_smooths = surrogate is None or (
            surrogate.kinds == {"relu"} and not surrogate.relaxation
        )
        if not (self._may_compile and only_smooths and self.compiled):
            return None
        try:
            return self.compiled(
                self.module,
                inputs,
                None if surrogate is None else pad(surrogate.strength, len(inputs)),
            )
        except Exception as error:  # the plain model has answered, so the compiler is at fault
            if is_out_of_memory(error):
                raise
            self.give_up_compiling(f"that failed ({first_line(error)})")
            return None

    def output(self, inputs: Tensor) -> object:
        """Return whatever the module returns."""
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # which the model may switch
            handed, side = self.handed_over(inputs), self._side_arguments(None, len(inputs))
            returned = None if side else self._compiled_answer(handed, None)
            return self.module(handed, **side) if returned is None else returned

    def handed_over(self, inputs: Tensor) -> Tensor:
        """Count a call, and return a copy of the inputs: some models change them in place."""
        self.calls += 1
        self.passes += len(inputs)
        inputs = inputs.to(self.traits.dtype, copy=True, memory_format=self.layout)
        if self.is_compiled and self.pads:
            torch._dynamo.maybe_mark_dynamic(inputs, 0)
        return inputs

    def __call__(
        self, inputs: Tensor, surrogate: "Surrogate | None" = None, goal: Goal | None = None
    ) -> Output:
        """Return the answer to one batch.

        Args:
            inputs: The batch.
            surrogate: Stand-ins for the gradients of some operations.
            goal: The goal of these samples, without which the answer serves only to compare one
                call with another. If the batch holds W points of each sample, ``[W * B, ...]``,
                it has B rows.
        """
        traits, padded = self.traits, pad(inputs, self.padded(len(inputs)))
        rows = BatchFacts(
            len(padded), self.device, self._goal_by_row(goal, len(inputs), len(padded))
        )
        handed, tap = self.handed_over(padded), Tap(traits.returns, len(padded) * traits.columns)
        has_autograd = torch.is_grad_enabled()
        try:
            # The model may switch autograd on or off, and not back.
            with self.autocast(), torch.set_grad_enabled(has_autograd), ExitStack() as modes:
                if self._needs_plain_rnn:
                    change(torch.backends.cudnn, "enabled", False, modes)
                side = self._side_arguments(rows.goal, len(padded))
                returned = None if side else self._compiled_answer(handed, surrogate)
                if returned is not None:
                    surrogate = None
                else:
                    if surrogate is not None:
                        around = surrogate.around(
                            padded, traits.columns, is_compiled=self.is_compiled
                        )
                        modes.enter_context(around)
                    if traits.returns not in UNTAPPED:
                        modes.enter_context(tap)
                    returned = self.module(handed, **side)
                scores = self.readout.scores(returned, self._key_in(returned, len(padded)), rows)
        except RuntimeError as error:
            if self.layout == torch.contiguous_format or "view" not in str(error):
                raise
            self.layout = torch.contiguous_format  # some branch of the model calls view()
            return self(inputs, surrogate, goal)
        if surrogate is not None:
            scores = surrogate.traced(scores)
        scores = scores.reshape(len(padded), -1)
        logits = tap.logits(scores)
        if surrogate is not None:
            logits = surrogate.finish(logits)
        output = Output(logits if has_autograd else logits.detach(), scores.detach())
        output = mapped(lambda part: part[: len(inputs)].to(self.device), output)
        return self.readout.finish(output, traits.shape, traits.returns, rows.goal)

    def _goal_by_row(self, goal: Goal | None, count: int, padded: int) -> Goal | None:
        """Return the goal on the device with a row for each input, if a call needs it."""
        if goal is None or not self._needs_goal:
            return None
        samples = len(goal.labels)
        assert count % samples == 0
        return mapped(
            lambda part: pad(_repeated(upload(part, self.device), count // samples), padded), goal
        )

    @property
    def _needs_goal(self) -> bool:
        return self.readout.needs_goal or self.side_inputs is not None

    def _side_arguments(self, goal: Goal | None, count: int) -> dict[str, Any]:
        """Return the side inputs for a call of ``count`` rows: the goal's, if it has any."""
        if goal is not None and goal.side_inputs is not None:
            return goal.side_inputs.arguments()
        if self.side_inputs is None:
            return {}
        times = -(-count // len(self.side_inputs.values))
        return mapped(
            lambda part: _repeated(upload(part, self.device), times)[:count], self.side_inputs
        ).arguments()

    @contextmanager
    def beside(self, side_inputs: SideInputs | None) -> Iterator[None]:
        """Give these side inputs to the calls that have no goal."""
        with ExitStack() as undo:
            change(self, "side_inputs", side_inputs, undo)
            yield

    def _key_in(self, returned: object, count: int) -> Hashable:
        """Return where the scores lie. In train mode, a model may add those of auxiliary heads."""
        key, parts = self.traits.key, parts_of(returned) if self._may_train else {}
        if key is None or not self._may_train:
            return key
        size = count * self.traits.columns
        fitting = [
            n for n, part in parts.items() if is_by_sample(part, count) and part.numel() == size
        ]
        if key in fitting:
            return key
        main = [name for name in fitting if "aux" not in str(name)]
        advice = "Have it return in train mode what it returns in eval mode, or pass loss=."
        return only_key(main[:1], {count: returned}, "the scores", advice)

    @torch.no_grad()
    def scores(self, inputs: Tensor, goal: Goal | None = None) -> Output:
        """Return the answer to any number of samples, wherever they lie, without gradients."""
        while True:
            try:
                firsts = range(0, max(len(inputs), 1), self.batch_size)
                return concatenate([self._answer_from(first, inputs, goal) for first in firsts])
            except RuntimeError as error:
                if min(len(inputs), self.batch_size) == 1:
                    raise
                self.recover_from(error)

    def _answer_from(self, first: int, inputs: Tensor, goal: Goal | None) -> Output:
        rows = slice(first, first + self.batch_size)
        own_goal = mapped(lambda part: part[rows], goal) if self._needs_goal else None
        side = self.side_inputs
        is_of_inputs = side is not None and len(side.values) == len(inputs)
        with self.beside(mapped(lambda part: part[rows], side) if is_of_inputs else side):
            return self(upload(inputs[rows], self.device), goal=own_goal)

    def verdicts(
        self, inputs: Tensor, goal: Goal | None = None, *, is_exact: bool = True, votes: int = VOTES
    ) -> Output:
        """Return ``[votes, N, C]`` answers, at full precision or at the user's own settings."""
        with self.lowered(None), full_precision(self.device) if is_exact else nullcontext():
            # Each vote is a call of its own, since the rows of one call may share their draw.
            drawn = [self.scores(inputs, goal) for _ in range(votes if self.randomised else 1)]
        return concatenate([mapped(lambda part: part[None], vote) for vote in drawn])

    def predict(self, inputs: Tensor) -> Tensor:
        """Return a classifier's classes on the host, or -1 where its scores are not finite."""
        top, classes = self.verdicts(inputs).real.to(HOST).max(-1)
        return majority(classes.where(top.isfinite(), -1))

    def gradients(
        self,
        inputs: Tensor,
        losses: Callable[[Tensor], Tensor],
        surrogate: "Surrogate | None" = None,
        goal: Goal | None = None,
    ) -> tuple[Output, list[Tensor]]:
        """Return the answer to one batch, and the gradient of each of several losses.

        Args:
            inputs: The batch.
            losses: A function from its logits to ``[B, R]`` losses.
            surrogate: Stand-ins for the gradients of some operations.
            goal: The goal of these samples.

        Raises:
            NoGradientError: If autograd does not lead from the losses back to the inputs.
        """
        try:
            return self._gradients(inputs, losses, surrogate, goal)
        except NoGradientError as error:
            # cuDNN has no backward pass for a recurrent layer in eval mode, scripted or not.
            if self._needs_plain_rnn or "cudnn RNN" not in str(error.__cause__):
                raise
            self._needs_plain_rnn = True
            return self._gradients(inputs, losses, surrogate, goal)

    def _gradients(
        self,
        inputs: Tensor,
        losses: Callable[[Tensor], Tensor],
        surrogate: "Surrogate | None",
        goal: Goal | None,
    ) -> tuple[Output, list[Tensor]]:
        inputs, gradients = inputs.detach().requires_grad_(), []
        scale = LOSS_SCALE if self._autocast == torch.float16 else None
        kinds = frozenset() if surrogate is None else surrogate.kinds
        with self._first_try(kinds):
            output = self(inputs, surrogate, goal)
            loss = losses(output.logits)
            if kinds not in self._custom_nodes:
                self._custom_nodes[kinds] = _custom_nodes(loss)
            nodes, columns = self._custom_nodes[kinds], loss.shape[1]
            # A re-entrant checkpoint refuses a backward pass that skips the weights.
            only = None if "CheckpointFunctionBackward" in nodes else [inputs]
            for column in range(columns):
                # A backward pass that is hand-written or compiled may destroy what was saved.
                if column and nodes:
                    loss = losses(self(inputs, surrogate, goal).logits)
                if loss.requires_grad:
                    total = (loss if columns == 1 else loss[:, column]).sum()
                    total = total if scale is None else total * scale
                    total.backward(inputs=only, retain_graph=not nodes and column < columns - 1)
                    self.passes += self.padded(len(inputs))
                if inputs.grad is None and kinds not in self._differentiable:
                    raise NoGradientError
                gradients.append(torch.zeros_like(inputs) if inputs.grad is None else inputs.grad)
                inputs.grad = None
        gradients = gradients if scale is None else [one.div_(scale) for one in gradients]
        return replace(output, logits=output.logits.detach()), gradients

    @contextmanager
    def _first_try(self, kinds: frozenset[str]) -> Iterator[None]:
        """The forward pass works without autograd, so a failure at the first try is autograd's."""
        try:
            yield
        except RuntimeError as error:
            if kinds in self._differentiable or is_out_of_memory(error):
                raise
            raise NoGradientError from error
        self._differentiable.add(kinds)


def _repeated(rows: Tensor, times: int) -> Tensor:
    return rows if times == 1 else rows.expand(times, *rows.shape).flatten(0, 1)


def _is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def _custom_nodes(loss: Tensor) -> set[str]:
    """Return the names of the ``autograd.Function`` nodes that lead to ``loss``."""
    seen, queue = set(), [loss.grad_fn]
    for node in queue:
        if node is not None and node not in seen:
            seen.add(node)
            queue += [earlier for earlier, _ in node.next_functions]
    return {n.name() for n in seen if isinstance(n, torch.autograd.function.BackwardCFunction)}


def saturates_last(kinds: Collection[Obstacle]) -> bool:
    """Return whether a model with these operations may saturate after its last layer."""
    return "head" in kinds and ("softmax" in kinds or "saturation" in kinds)
