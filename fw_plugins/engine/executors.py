"""The executor: it runs a step eagerly, or replays it as a graph, and says which it did.

A graph costs one launch in place of hundreds, but repeats exactly what it saw when it was
captured. So no graph is used before it has given the eager step's answer.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.devices import download, is_out_of_memory
from fw_plugins.errors import first_line
from fw_plugins.models.model import Model
from fw_plugins.models.snapshot import Snapshot

# A step must be expected to run this often to get a graph. A capture costs as much as five eager
# steps of a ResNet, but an attack or a trainer uses its graphs again for each batch.
FEWEST_RUNS, FEWEST_RUNS_IN_ONE_CALL = 3, 6
# The first attempt may fail only because the model sets something up, such as a cache.
ATTEMPTS = 2
# A GPU adds in no fixed order, which turns the sign of a few tiny gradients. So a replay may
# differ from the eager step by this much, in all but this share of a tensor's values.
TOLERANCE, ODD_SHARE = 1e-3, 0.01


@dataclass(frozen=True)
class Execution:
    """How the steps of a search ran.

    Attributes:
        device: The model's device.
        replayed: The number of steps that were replayed as graphs, at one launch each.
        eager: The number that ran operation by operation.
        reason: What kept steps from being replayed, or None if nothing did.
        remark: Whether the searches ran in half precision or compiled, or why they did not.
    """

    device: str
    replayed: int = 0
    eager: int = 0
    reason: str | None = None
    remark: str | None = None

    def __add__(self, other: "Execution") -> "Execution":
        devices = dict.fromkeys([*self.device.split(", "), *other.device.split(", ")])
        replayed, eager = self.replayed + other.replayed, self.eager + other.eager
        return Execution(
            ", ".join(devices),
            replayed,
            eager,
            self.reason or other.reason,
            other.remark or self.remark,
        )

    def __sub__(self, earlier: "Execution") -> "Execution":
        return replace(
            self, replayed=self.replayed - earlier.replayed, eager=self.eager - earlier.eager
        )

    def __str__(self) -> str:
        return self._steps_in_words() + (f"; {self.remark}" if self.remark else "")

    def _steps_in_words(self) -> str:
        steps = self.replayed + self.eager
        if steps == 0:
            return f"on {self.device}, no search had to run"
        if self.replayed:
            text = f"on {self.device}, {self.replayed:,} of {steps:,} steps were replayed as graphs"
            return f"{text}; the others not, because {self.reason}" if self.reason else text
        reason = self.reason or "no step came up often enough to be worth a graph"
        return f"on {self.device}, all {steps:,} steps ran eagerly, because {reason}"


@dataclass(eq=False)
class Step:
    """A function that changes fixed buffers in place, and its graph once it has one.

    Attributes:
        function: It takes no arguments, and reads nothing from Python that could change.
        blocks: The memory that it writes to.
        fields: The same memory as typed tensors, for comparing two results.
    """

    function: Callable[[], None]
    blocks: Sequence[Tensor]
    fields: Sequence[Tensor]
    graph: Any = None
    calls: int = 0
    passes: int = 0
    runs: int = 0
    attempts: int = 0


class Executor:
    """The runner of the steps that call one model.

    Args:
        model: The model.
        fewest_runs: A step gets a graph if it is expected to run so often.

    Attributes:
        veto: Why no graph may be captured, if the owner knows of something.
        captured: The model at each capture. Its graphs hold only while these tensors stay in place.
    """

    def __init__(self, model: Model, fewest_runs: int = FEWEST_RUNS) -> None:
        self.fewest_runs = fewest_runs
        self.model, self._backend = model, torch.get_device_module(model.device)
        self.replayed = self.eager = 0
        self.veto: str | None = None
        self.captured: list[Snapshot] = []
        self._obstacle: str | None = None
        self._failure: str | None = None
        """Why the last step that could not be captured could not."""
        if not hasattr(self._backend, "CUDAGraph"):
            self._obstacle = f"the {model.device.type.upper()} has no graphs"
        elif model.traits.draws_on_host:
            self._obstacle = (
                "the model draws random numbers on the host, which a graph would repeat"
            )
        self._stream: Any = None
        self._first_graph: Any = None
        """All graphs share its memory pool, which lasts only as long as some graph of it does."""

    @property
    def may_capture(self) -> bool:
        """Whether a step that comes up often will get a graph."""
        return self._obstacle is None and self.veto is None

    @property
    def execution(self) -> Execution:
        """The steps so far."""
        reason = self._obstacle or self.veto or self._failure
        return Execution(
            str(self.model.device),
            self.replayed,
            self.eager,
            reason,
            "; ".join(self.model.remarks.values()) or None,
        )

    def run(self, step: Step, runs_ahead: int = 0) -> None:
        """Take a step, which is expected to run ``runs_ahead`` more times."""
        step.runs += 1
        if step.graph is not None and self._obstacle is None:
            self._replay(step)
            self.replayed += 1
            return
        self.eager += 1
        is_worthwhile = step.runs + runs_ahead >= self.fewest_runs
        # A compiled model's first step compiles it, which waits for the device.
        is_ready = step.runs > 1 or not (self.model.is_compiled or self.model.compiled)
        if self.may_capture and is_worthwhile and is_ready and step.attempts < ATTEMPTS:
            self._run_and_capture(step)
        else:
            step.function()

    def _replay(self, step: Step) -> None:
        with self._backend.device(self.model.device):
            step.graph.replay()
        self.model.calls += step.calls
        self.model.passes += step.passes

    def _run_and_capture(self, step: Step) -> None:
        """Take the step eagerly, and keep a graph of it if that gives the same result."""
        step.attempts += 1
        before, rewind = [block.clone() for block in step.blocks], self._generator_now()
        try:
            with self._own_stream(), self._without_waiting(), self._stance(step):
                step.function()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            _copy(before, step.blocks)
            step.function()  # which raises the error again, unless waiting was the cause
            self._note_failure(step, f"a step waits for the device ({first_line(error)})")
            return

        # The capture sees other values than the replay, so a graph that kept any of them fails.
        after, go_on = [block.clone() for block in step.blocks], self._generator_now()
        try:
            self._capture(step)
        except Exception as error:
            self._end_failed_capture()
            self._note_failure(step, f"capturing a step failed ({first_line(error)})")
        else:
            _copy(before, step.blocks)
            rewind()
            self._replay(step)
            if not _agrees(step, after):
                step.graph = None
                self._obstacle = "a replayed step gave another result than the eager one"
        _copy(after, step.blocks)
        go_on()

    def _capture(self, step: Step) -> None:
        model, graph = self.model, self._backend.CUDAGraph()
        calls, passes = model.calls, model.passes
        # Graphs can share their memory, since all their results go to fixed buffers.
        pool = None if self._first_graph is None else self._first_graph.pool()
        # Before the capture, which may itself replace tensors that the model keeps.
        snapshot = Snapshot.of(model.module)
        capturing = self._backend.graph(
            graph, pool, stream=self._stream, capture_error_mode="thread_local"
        )
        try:
            with self._own_stream(), self._stance(step), _without_collector(), capturing:
                step.function()
        finally:  # capturing computes nothing
            step.calls, step.passes = model.calls - calls, model.passes - passes
            model.calls, model.passes = calls, passes
        step.graph, self._first_graph = graph, self._first_graph or graph
        self.captured.append(snapshot)

    def _generator_now(self) -> Callable[[], None]:
        """Return a function that resets the device's generator, so a replay draws the same."""
        if not self.model.traits.uses_random_numbers:
            return lambda: None
        device = self.model.device
        return partial(self._backend.set_rng_state, self._backend.get_rng_state(device), device)

    def _end_failed_capture(self) -> None:
        """The device's generator is still set up for a capture, and only a whole one ends that."""
        marker = torch.zeros(1, device=self.model.device)
        with suppress(RuntimeError), self._own_stream(), _without_collector():
            graph = self._backend.CUDAGraph()
            with self._backend.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                marker.add_(1)

    def release(self) -> None:
        """Let go of the graphs' common memory, which lasts while any step still holds a graph."""
        self._first_graph, self.captured = None, []

    def _note_failure(self, step: Step, reason: str) -> None:
        if step.attempts == ATTEMPTS:
            self._failure = reason
            if not self.captured:  # then the model is the cause, and other steps would fail alike
                self._obstacle = reason

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Work on a stream of the model's device, and return to the caller's, after errors too."""
        backend, device = self._backend, self.model.device
        with backend.device(device):
            stream = self._stream = self._stream or backend.Stream(device)
            caller = backend.current_stream(device)
            stream.wait_stream(caller)
            try:
                with backend.stream(stream):
                    yield
            finally:
                caller.wait_stream(stream)

    @contextmanager
    def _without_waiting(self) -> Iterator[None]:
        """Make any wait an error. During a capture, it would leave the device in a worse state."""
        mode = self._backend.get_sync_debug_mode()
        with warnings.catch_warnings():  # torch calls the mode a prototype
            warnings.simplefilter("ignore")
            self._backend.set_sync_debug_mode("error")
        try:
            yield
        finally:
            self._backend.set_sync_debug_mode(mode)

    def _stance(self, step: Step) -> Any:
        """If a compiled model resists, as one with its own graphs does, take its plain layers."""
        resists = self.model.is_compiled and step.attempts == ATTEMPTS
        return torch.compiler.set_stance("force_eager") if resists else nullcontext()


@contextmanager
def _without_collector() -> Iterator[None]:
    """Hold off Python's collector. If it freed an old graph, the capture would fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    # One at a time: _foreach_copy_ is wrong for mixed types in some releases (pytorch#173531).
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def _agrees(step: Step, expected: list[Tensor]) -> bool:
    """Return whether the step's buffers hold what is expected, up to a GPU's own noise."""
    pairs = zip(step.blocks, expected, strict=True)
    if not torch.stack([(block != other).any() for block, other in pairs]).any():
        return True
    found = download(*step.fields)
    _copy(expected, step.blocks)
    for ours, eager in zip(found, download(*step.fields), strict=True):
        ours, eager = ours.double(), eager.double()
        allowed = TOLERANCE * float(eager.nan_to_num(0, 0, 0).abs().max())
        is_close = torch.isclose(ours, eager, rtol=0, atol=allowed, equal_nan=True)
        if (~is_close).sum() > ODD_SHARE * is_close.numel():
            return False
    return True
