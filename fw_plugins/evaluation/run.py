"""The run of an evaluation over all the chunks of the data, whose jobs share one engine."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins import bpda
from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import HOST, loading_options
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Chunk, InMemoryDataset, counting_from, require_one_shape
from fw_plugins.engine.cache import EngineCache, cache_for
from fw_plugins.engine.engine import Engine
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.evaluation.chunk import ChunkRun
from fw_plugins.evaluation.ensemble.outside import autoattack_radius
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.records import RunRecord
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.isolation import seeded
from fw_plugins.models.wrapping import UserModel, as_module, device_of, further_arguments
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.side_inputs import GivenSideInputs, SideInputs
from fw_plugins.problem.threat import Threat

# The chunks in flight hold about this many batches of samples, but are never more than the second.
BATCHES_IN_FLIGHT, MOST_IN_FLIGHT = 4, 8
# Without bounds, a value may move this many times the largest in its chunk.
UNBOUNDED_REACH = 100
WITH_TOTAL = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
WITHOUT_TOTAL = "{desc}: {n:,.0f} samples [{elapsed}{postfix}]"


def run_in_memory(
    settings: EvaluationSettings,
    model: UserModel,
    data: Any,
    *,
    mask: Any = None,
    side_inputs: GivenSideInputs | None = None,
    cache: EngineCache | None = None,
) -> Evaluation:
    """Evaluate a model, and return the result.

    Args:
        settings: What to evaluate, and how.
        model: The user's model.
        data: The samples. A mask, or an eps that varies, needs them as a pair ``(x, y)``.
        mask: It broadcasts to the inputs, and is 0 where a value must not change.
        side_inputs: The model's further arguments, unless the data holds them.
        cache: What is kept of the model from one call to the next, if anything.
    """
    threat, task = settings.threat, settings.task
    module, whole = as_module(model, threat.columns), None
    dataset = as_dataset(
        data, task=task, side_inputs=side_inputs, side_names=further_arguments(model)
    )
    if isinstance(dataset, InMemoryDataset):
        # All of it is at hand, so all of it is checked before any is attacked.
        # `require_fit` has better words for a misfit scale, but constraints need to know it.
        scale = None if threat.constraints is None else threat.scale
        whole = replace(threat, scale=scale).around(dataset.x, HOST, mask)
        if len(whole) == 0:
            return _empty_result(settings, whole.x)
    progress = ProgressBar(dataset.count, shown=settings.progress)
    with progress.bar:
        loading = loading_options(device_of(module, HOST), workers=0)
        chunks = dataset.chunks(settings.chunk_size, seed=settings.seed, **loading)
        if (first := next(chunks, None)) is None:
            raise NoSamplesError
        with probed(settings, module, first, cache) as engine:
            if isinstance(dataset, InMemoryDataset) and dataset.y is not None:
                task.labels(dataset.y, len(dataset.y), engine.model)
            settings.require_fit(engine.model, first.x, dataset.count)
            results, chunks = {}, chain([first], chunks)
            for chunk, result in run_chunks(settings, engine, chunks, progress, whole=whole):
                results[chunk.number] = result
    return Evaluation.join([results[number] for number in sorted(results)])


@contextmanager
def probed(
    settings: EvaluationSettings,
    module: nn.Module,
    first: Chunk,
    cache: EngineCache | None = None,
) -> Iterator[Engine]:
    """Probe a module on the first samples, and yield its engine while it is held in eval mode."""
    x, side_inputs = first.x, SideInputs.of(first.side_inputs, len(first.x))
    if side_inputs and (settings.members or settings.autoattack or settings.effort == "reference"):
        raise InputError(
            "Members and AutoAttack know no side inputs, and would pair them with the wrong rows. "
            'Leave them out, and use effort="thorough" for a longer search.'
        )
    with ExitStack() as held:
        held.enter_context(seeded(settings.seed, device_of(module, x.device)))
        using = (cache or held.enter_context(cache_for(module))).engine_for(
            module,
            x,
            settings.batch_size,
            readout=settings.task.readout(first.y),
            side_inputs=side_inputs,
            keep_modes=settings.keep_modes,
            precision=settings.precision,
            compiles=settings.compile,
        )
        engine = held.enter_context(using)
        model, surrogate = engine.model, settings.surrogate
        if model.traits.mixes_samples and model.batch_size > 1:
            raise InputError(
                "The model's answer for a sample depends on the rest of its batch, so no "
                "example can be verified. Give BatchNorm running statistics and eval mode, or "
                "set batch_size=1 if the model is meant to see one sample at a time."
            )
        with nullcontext() if surrogate is None else bpda.guided_by(model, surrogate, x):
            yield engine


def run_chunks(
    settings: EvaluationSettings,
    engine: Engine,
    chunks: Iterator[Chunk],
    progress: "ProgressBar",
    *,
    whole: FeasibleSet | None = None,
    restore: Callable[[ChunkRun], object] = lambda run: None,
    save: Callable[[list[ChunkRun]], object] = lambda runs: None,
) -> Iterator[tuple[Chunk, Evaluation]]:
    """Yield each chunk with its result as it ends. But for rounding, none depends on another.

    Args:
        settings: What to evaluate, and how.
        engine: The engine that ``probed`` yields.
        chunks: The chunks, which are taken up only when there is room.
        progress: The progress bar.
        whole: The threat applied to all the data, if a mask or eps differs between samples.
        restore: Gives a run that is about to begin whatever is stored of its chunk.
        save: Called with the runs that are under way, whenever their states are whole.
    """
    if (first := next(chunks, None)) is None:
        return
    model, chunks, reported = engine.model, chain([first], chunks), engine.execution
    # One at a time keeps a resumed run the same to the last bit. A randomised model needs that
    # for its draws, and a CPU gains nothing from fuller calls.
    at_once = min(max(BATCHES_IN_FLIGHT * model.batch_size // len(first.x), 2), MOST_IN_FLIGHT)
    if model.randomised or (model.device.type == "cpu" and settings.batch_size is None):
        at_once = 1
    runs: list[ChunkRun] = []
    while True:
        for chunk in islice(chunks, at_once - len(runs)):
            require_one_shape([chunk.x.shape[1:], first.x.shape[1:]])
            feasible_sets = _feasible_sets(settings, chunk, model.device, whole)
            runs.append(ChunkRun(chunk, feasible_sets, model, settings, progress.total))
            restore(runs[-1])
        if not runs:
            return
        ready = [run for run in runs if all(submission.is_done for submission in run.submissions)]
        for run in ready:
            try:
                run.advance()
            except RuntimeError as error:  # in a call outside the engine, which recovers by itself
                model.recover_from(error)
                run.repeat_round()
            engine.submit(*run.submissions)
        if not ready:
            engine.advance()
        for run in [run for run in runs if run.is_done]:
            runs.remove(run)
            # The chunks share their steps, so each reports those since the last.
            execution, reported = engine.execution - reported, engine.execution
            yield run.chunk, replace(run.result(), execution=execution)
            progress.finish(run)
        save(runs)
        progress.show(runs)


def _feasible_sets(
    settings: EvaluationSettings, chunk: Chunk, device: torch.device, whole: FeasibleSet | None
) -> list[FeasibleSet]:
    """Return a chunk's feasible set under each norm, at the largest radius."""
    rows, found = slice(chunk.first, chunk.first + len(chunk.x)), []
    mask = None if whole is None or whole.mask is None else whole.mask[rows]
    with counting_from(chunk.first):
        for threat in settings.union():
            eps, limit = threat.eps, settings.max_eps
            if settings.finds_distances:
                eps = _widest_radius(threat, chunk.x) if limit is None else limit
            elif whole is not None and as_tensor("eps", eps).numel() > 1:
                eps = whole.eps[rows, 0] if whole.eps.shape[1:] == (1,) else whole.eps[rows]
            found.append(replace(threat, eps=eps).around(chunk.x, device, mask, chunk.first))
    if settings.effort == "reference":
        autoattack_radius(found[-1])
    return found


def _widest_radius(threat: Threat, x: Tensor) -> float:
    """Return a radius that holds every input within the bounds."""
    low, high = threat.limits()
    if (width := float((high - low).max())) == torch.inf:
        width = UNBOUNDED_REACH * (float(x.abs().max()) or 1.0)
    return threat.kind.covering_radius(low.new_full((1, x[0].numel()), width))


def _empty_result(settings: EvaluationSettings, x: Tensor) -> Evaluation:
    labels, scores = x.new_zeros(0, dtype=torch.long), x.new_zeros(0, dtype=torch.float32)
    return Evaluation(
        norm=settings.threat.norm,
        radii=settings.radii,
        classes=2,
        labels=labels,
        prediction=labels,
        unbroken_radii=labels,
        broken_by=(),
        adversarial=x.clone(),
        adversarial_prediction=labels,
        margin=scores,
        distance=scores,
        stages={},
        finding_counts=Counter(),
        audits=(),
        record=RunRecord(threat=settings.threat_record()),
        task=settings.task,
        proved=labels.bool(),
        counted=labels.bool(),
        worst_prediction=scores.new_zeros(0, 0),
        draws=scores.new_zeros(0, 0),
    )


class ProgressBar:
    """A tqdm bar over the samples of an evaluation.

    Args:
        total: The number of samples, or None if the data does not say.
        shown: Whether the bar is drawn.
        done: The samples that an earlier start has finished.
        weight: The number of ranks that each do as much work as this one.
    """

    def __init__(self, total: int | None, *, shown: bool, done: int = 0, weight: int = 1) -> None:
        self.bar = tqdm(
            total=total,
            initial=done,
            desc="evaluate",
            bar_format=WITH_TOTAL if total else WITHOUT_TOTAL,
            disable=not shown,
            smoothing=0,
            miniters=0,
        )
        self.total, self._weight, self._done_before = total, weight, done
        self._samples = self._unbroken = 0

    def finish(self, run: ChunkRun) -> None:
        """Count a chunk as finished."""
        self._samples += len(run.survivors)
        self._unbroken += int(run.survivors.sum())

    def show(self, runs: Iterable[ChunkRun]) -> None:
        """Redraw the bar, given the chunks that are being attacked."""
        if self.bar.disable:
            return
        samples, unbroken, done = self._samples, self._unbroken, float(self._samples)
        for run in runs:
            if run.has_begun:
                survivors = run.survivors
                samples += len(survivors)
                unbroken += int(survivors.sum())
                done += len(survivors) * run.share_done
        figure = f"robust at most {unbroken / max(samples, 1):.1%} of {samples:,}"
        self.bar.set_postfix_str(figure, refresh=False)
        done = min(self._done_before + self._weight * done, self.bar.total or float("inf"))
        self.bar.update(max(done - self.bar.n, 0))
