"""The engine cache: what probing found, the buffers and the graphs, kept between calls.

All of that holds only while the model stays the same, and two checks notice if it does not. A
snapshot of its Python side shows swapped layers, modes, attributes and moved tensors. One forward
pass on a few samples shows whatever else could change its answers.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fw_plugins.core.devices import HOST, SearchPrecision, upload
from fw_plugins.core.random import derive
from fw_plugins.core.rows import pad
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.executors import (
    ATTEMPTS,
    FEWEST_RUNS,
    FEWEST_RUNS_IN_ONE_CALL,
    Execution,
    Executor,
    Step,
)
from fw_plugins.models.isolation import eval_mode, tensors_restored
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import CLASS_SCORES, Readout
from fw_plugins.models.precision import full_precision
from fw_plugins.models.probe import SAMPLES, differ, probe
from fw_plugins.models.snapshot import Path, Snapshot
from fw_plugins.models.speed import speed_up
from fw_plugins.models.wrapping import device_of
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.side_inputs import SideInputs

# After so many calls in a row that each outdated the graphs, none are captured for a while.
MOST_RECAPTURES = 2
KEEPS_CHANGING = "the model keeps changing, or replacing its tensors, between calls"


class ReferencePass:
    """A forward pass on a few fixed samples, which tells whether the model is still the same.

    Where it has a graph, that graph reads the weights as they are now, and the rest of the model
    as it was. So it differs from an eager pass exactly if all other graphs are outdated too.
    Without a graph the old answer is all there is, and moved weights count as a change.
    """

    def __init__(self, executor: Executor, sample: Tensor) -> None:
        self.model = executor.model
        self.sample = upload(pad(sample, 2)[: self.model.batch_size], self.model.device).clone()
        self.answer = self._eager().clone()
        # Without a cycle, the graph is freed as soon as its owner is.
        record = partial(ReferencePass._record, weakref.proxy(self))
        self._step = Step(record, [self.answer], [self.answer])
        for _ in range(ATTEMPTS + self.model.is_compiled):
            if (
                executor.may_capture
                and executor.fewest_runs <= FEWEST_RUNS
                and not self._step.graph
            ):
                executor.run(self._step, runs_ahead=FEWEST_RUNS)
        self._executor = executor

    def has_changed(self) -> bool:
        """Return whether the model now answers differently, which takes one wait."""
        if self._step.graph is not None:
            self._executor.run(self._step)
        return differ(self._eager(), self.answer, 10 * self.model.exact_noise)

    def _record(self) -> None:
        self.answer.copy_(self._eager())

    def _eager(self) -> Tensor:
        # These few rows need no padding, unless a new shape would be compiled.
        pads, self.model.pads = self.model.pads, self.model.pads and self.model.is_compiled
        try:
            with torch.no_grad(), full_precision(self.model.device):
                return self.model(self.sample).real
        finally:
            self.model.pads = pads


@dataclass
class _Entry:
    """An engine, and the model that it was made for.

    Attributes:
        settings: What the caller asked for.
        snapshot: The model when it was probed.
    """

    engine: Engine
    settings: Hashable
    snapshot: Snapshot
    reference: ReferencePass | None = None

    def is_outdated(
        self, settings: Hashable, now: Snapshot, ignored: set[Path], *, may_wait: bool
    ) -> bool:
        """Return whether the model must be probed again. If only its graphs must go, drop them."""
        if settings != self.settings or now.changes_since(self.snapshot, ignored):
            return True
        if not all(map(now.keeps_tensors_of, self.engine.executor.captured)):
            self.engine.release()
            self.engine = Engine(self.engine.model, self.engine.executor.fewest_runs)
            self.reference = None
        return may_wait and (self.reference is None or self.reference.has_changed())


class _Backoff:
    """A count of the calls whose graphs were outdated at once, and a growing pause after many."""

    def __init__(self) -> None:
        self.wasted = self.pause = 0

    def note(self, *, had_graphs: bool, kept_them: bool) -> None:
        self.pause = max(self.pause - 1, 0)
        if had_graphs:
            self.wasted = 0 if kept_them else self.wasted + 1
            self.pause = 2**self.wasted if self.wasted > MOST_RECAPTURES else 0


class EngineCache:
    """The engine that an attack, an evaluation or a trainer used last, for its next call.

    A copy or a pickle of a cache is empty.

    Args:
        pads: Whether batches may be padded to a few sizes.
        reason: Why no graph may be used, if the owner knows of something.
        fewest_runs: A step gets a graph if it is expected to run so often.

    Attributes:
        execution: How the steps of the last call ran, or None before the first.
    """

    # Without a __dict__, a snapshot that comes upon a cache does not look inside.
    __slots__ = (
        "_backoff",
        "_entry",
        "_in_use",
        "_written",
        "execution",
        "fewest_runs",
        "pads",
        "reason",
    )

    def __init__(
        self, *, pads: bool = True, reason: str | None = None, fewest_runs: int = FEWEST_RUNS
    ) -> None:
        self.pads, self.reason, self.fewest_runs = pads, reason, fewest_runs
        self.execution: Execution | None = None
        self._entry: _Entry | None = None
        self._in_use: list[Engine] = []
        self._backoff = _Backoff()
        self._written: set[Path] = set()
        """The attributes that the model's own calls change, such as counters."""

    @property
    def engine(self) -> Engine:
        """The engine that ``engine_for`` has yielded, inside its ``with`` block."""
        return self._in_use[-1]

    def release(self) -> None:
        """Forget the model, and free its graphs and their memory now."""
        if self._entry is not None:
            self._entry.engine.release()
        self._entry = None

    def let_go_of_module(self) -> None:
        """Keep the graphs, but not the module itself alive. The next call brings it again."""
        if self._entry is not None:
            self._entry.engine.model.module = nn.Identity()

    def __reduce__(self) -> tuple[Callable[[], "EngineCache"], tuple[()]]:
        return partial(EngineCache, pads=self.pads, reason=self.reason), ()

    @contextmanager
    def engine_for(
        self,
        module: nn.Module,
        x: Tensor | FeasibleSet,
        batch_size: int | None,
        *,
        readout: Readout = CLASS_SCORES,
        keep_modes: bool = False,
        randomised: bool = False,
        may_wait: bool = True,
        precision: SearchPrecision | None = None,
        compiles: bool = False,
        side_inputs: SideInputs | None = None,
    ) -> Iterator[Engine]:
        """Hold the model in eval mode, and yield an engine for it whose counts start at zero.

        Args:
            module: The user's model.
            x: Inputs that probing may show it. From a feasible set, it can add to too few.
            batch_size: The most rows in one call, or None for the default.
            readout: How to read the model's output, which the task says.
            keep_modes: Leave the model in its own train or eval modes.
            randomised: Treat the model as randomised, whatever probing finds.
            may_wait: Whether to take the reference pass, which waits for the device.
            precision: That of the searches. None leaves it to an owner that verifies nothing.
            compiles: Whether the searches get the model under ``torch.compile``.
            side_inputs: The model's further arguments for ``x``.
        """
        # While it is in use the entry is out of the cache, so an error leaves nothing half done.
        entry, self._entry = self._entry, None
        inputs = x.x if isinstance(x, FeasibleSet) else x
        device = device_of(module, inputs.device)
        settings = (
            batch_size,
            readout,
            randomised,
            inputs.shape[1:],
            inputs.dtype,
            device,
            precision,
            compiles,
            side_inputs and side_inputs.form,
        )
        with ExitStack() as stack:
            stack.enter_context(eval_mode(module, keep_modes=keep_modes, restores_tensors=False))
            now = Snapshot.of(module)
            entry = self._if_current(entry, module, settings, now, may_wait=may_wait)
            if entry is None:
                with tensors_restored(module):
                    model = probe(
                        module,
                        _samples(x),
                        batch_size,
                        pads=self.pads,
                        readout=readout,
                        side_inputs=side_inputs,
                    )
                    if precision is not None:
                        speed_up(model, _samples(x), precision, compiles=compiles)
                if randomised:
                    model.traits = replace(
                        model.traits, randomised=True, uses_random_numbers=True, draws_on_host=True
                    )
                entry = _Entry(Engine(model, self.fewest_runs), settings, now)

            engine, model = entry.engine, entry.engine.model
            engine.executor.veto = self.reason or (KEEPS_CHANGING if self._backoff.pause else None)
            if model.traits.writes_tensors:
                stack.enter_context(tensors_restored(module))
            if may_wait and entry.reference is None and _is_repeatable(model):
                entry.reference = ReferencePass(engine.executor, inputs[:SAMPLES].detach())
            model.probing_passes = model.passes
            engine.executor.replayed = engine.executor.eager = 0
            self._in_use.append(engine)
            stack.callback(self._in_use.pop)
            try:
                yield engine
            except BaseException:
                engine.release()
                raise
            self.execution = engine.execution
            if entry.snapshot is now:
                self._written |= Snapshot.of(module).changes_since(now)
        self._entry = entry

    def _if_current(
        self,
        entry: _Entry | None,
        module: nn.Module,
        settings: Hashable,
        now: Snapshot,
        *,
        may_wait: bool,
    ) -> _Entry | None:
        if entry is None:
            return None
        engine, model = entry.engine, entry.engine.model
        model.module = module  # which may be a new wrapper of the same model
        model.calls = model.passes = 0
        is_outdated = entry.is_outdated(settings, now, self._written, may_wait=may_wait)
        kept_them = entry.engine is engine and not is_outdated
        self._backoff.note(had_graphs=bool(engine.executor.captured), kept_them=kept_them)
        if is_outdated:
            entry.engine.release()
        return None if is_outdated else entry


_KEPT: WeakKeyDictionary[nn.Module, EngineCache] = WeakKeyDictionary()


@contextmanager
def cache_for(module: nn.Module) -> Iterator[EngineCache]:
    """Yield a cache for one call that has no object of its own to keep it in.

    Only the last module's graphs are kept. They are freed when the module is deleted, or when the
    next call has another.
    """
    cache = _KEPT.pop(module, None) or EngineCache(fewest_runs=FEWEST_RUNS_IN_ONE_CALL)
    while _KEPT:
        _KEPT.popitem()[1].release()
    yield cache
    if cache.execution is not None and cache.execution.replayed:
        cache.let_go_of_module()
        _KEPT[module] = cache
        weakref.finalize(module, cache.release)
    else:
        cache.release()


def _is_repeatable(model: Model) -> bool:
    """Other models are probed in every call, since a reference pass could tell nothing."""
    return not (model.traits.uses_random_numbers or model.traits.writes_tensors)


def _samples(x: Tensor | FeasibleSet) -> Tensor:
    """Return the inputs. If they are too few to probe with, add feasible ones around the first."""
    if not isinstance(x, FeasibleSet):
        return x
    missing = SAMPLES - len(x)
    if missing <= 0:
        return x.x
    first = torch.zeros(missing, dtype=torch.long, device=HOST)
    batch, seeds = x.batch(first), derive(first, torch.arange(missing, device=HOST))
    nearby = batch.inputs(batch.region.random_point(upload(seeds, x.space.device)))
    return torch.cat([upload(x.x, x.space.device), nearby])
