"""The ensemble's settings, and its run over all the chunks of the data."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from fw_plugins import bpda
from fw_plugins.core.checks import (
    as_tensor,
    require_choice,
    require_count,
    require_flag,
)
from fw_plugins.core.devices import PRECISIONS, Precision, loading_options
from fw_plugins.core.regions import Norm, order_of
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Chunk, InMemoryDataset, counting_from, require_one_shape
from fw_plugins.engine.cache import EngineCache
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.evaluation.chunk_run import ChunkRun, Setup
from fw_plugins.evaluation.driver import drive
from fw_plugins.evaluation.external import (
    Member,
    autoattack_radius,
    check_members,
    name_of,
    run_autoattack,
    run_member,
)
from fw_plugins.evaluation.plan import PLANS, Effort
from fw_plugins.evaluation.policy import OutsideAttack, ensemble
from fw_plugins.evaluation.progress import ProgressBar
from fw_plugins.evaluation.radii import Listed, Radii
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.wording import radius_text
from fw_plugins.evaluation.worst_case import FOR_FIGURES, FOR_METRICS, WorstCase
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.tasks import Classification, Task, task_of
from fw_plugins.tasks.base import mark

# The chunks in flight hold about this many batches of samples, but are never more than the second.
BATCHES_IN_FLIGHT, MOST_IN_FLIGHT = 4, 8
TINY_RADIUS = 1e-15

E = TypeVar("E", bound="Ensemble")


class Keeper(Protocol):
    """A place that keeps chunks while they run, and their results when they are done."""

    def restore(self, run: ChunkRun) -> None:
        """Give a run that is about to begin whatever is stored of its chunk."""

    def save(self, runs: list[ChunkRun]) -> None:
        """Take the chance to store the states of the runs that are under way."""

    def finish(self, chunk: Chunk, result: Evaluation) -> None:
        """Keep the result of a chunk."""


class _InMemory(dict[int, Evaluation]):
    """A keeper that holds the results by their chunks' numbers, and saves no states."""

    def restore(self, run: ChunkRun) -> None:
        pass

    def save(self, runs: list[ChunkRun]) -> None:
        pass

    def finish(self, chunk: Chunk, result: Evaluation) -> None:
        self[chunk.number] = result


@dataclass(frozen=True, kw_only=True, eq=False)
class Ensemble:
    """The evaluation ensemble with its settings. Calling it on a model and data runs it."""

    threat: Threat = field(default_factory=Threat)
    """What the attacker may change, at the largest radius."""
    smaller_eps: Sequence[float] = ()
    """More radii, in rising order, for a curve."""
    other_norms: Sequence[tuple[Norm, float]] = ()
    """With their radii. A sample is robust only if it withstands these too."""
    task: Task = field(default_factory=Classification)
    """What the model's output means, and what the attacker wants."""
    effort: Effort = "standard"
    seed: int = 0
    members: Sequence[Member] = ()
    """More attacks, for the samples that are left."""
    surrogate: UserModel | None = None
    """A differentiable imitation of the model, which guides a search and judges nothing."""
    batch_size: int | None = None
    """None chooses by device and input size. It halves when a GPU runs out of memory."""
    chunk_size: int | None = None
    """Samples per separately seeded and audited unit of work. None chooses by input size."""
    precision: Precision = "model"
    """For the first, cheap stages. Close calls and every verdict use the model's own."""
    progress: bool = False
    keep_modes: bool = False
    cache: EngineCache = field(default_factory=EngineCache, repr=False)
    """What is kept of the model from one call to the next."""

    def __post_init__(self) -> None:
        require_choice("effort", self.effort, PLANS)
        require_choice("precision", self.precision, PRECISIONS)
        require_count("seed", self.seed, 0)
        for name in ("progress", "keep_modes"):
            require_flag(name, getattr(self, name))
        for name in ("batch_size", "chunk_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        # A threat checks its own radius.
        for eps in self.smaller_eps:
            replace(self.threat, eps=eps)
        self._union()
        check_members(self.members, self.threat, self.variant)
        if self.effort == "reference" and not self.task.is_plain:
            raise InputError(
                'AutoAttack knows no targets, top_k, reject or task. Use effort="thorough".'
            )
        if self.task.is_graded and (self.other_norms or self._below() is not None):
            raise InputError(
                f"In {self.task.name}, no one radius breaks a sample: each radius and norm has a "
                "worst case of its own. Call evaluate once for each, with a folder for each."
            )

    @classmethod
    def of(cls: type[E], **settings: Any) -> E:
        """Build an ensemble from flat settings, among which are its threat's and a classifier's."""

        def take(kind: type) -> dict[str, Any]:
            return {
                one.name: settings.pop(one.name) for one in fields(kind) if one.name in settings
            }

        task = task_of(settings.pop("task", None), **take(Classification))
        return cls(threat=Threat(**take(Threat)), task=task, **settings)

    @classmethod
    def over(cls: type[E], eps: Numbers | Mapping[Norm, float], **settings: Any) -> E:
        """Build an ensemble for a figure, a curve or a union of norms.

        Args:
            eps: One radius, a list of radii in any order, or a radius for each of several norms.
            **settings: The other settings, as for ``of``.
        """
        if isinstance(eps, Mapping):
            if not eps or any(as_tensor("eps", radius).ndim for radius in eps.values()):
                raise InputError(
                    'A union takes one radius for each norm, as {"Linf": 0.03, "L2": 1}.'
                )
            names = sorted(eps, key=lambda name: (order_of(name), name))
            *others, (norm, eps) = [(name, float(eps[name])) for name in names]
            settings |= {"norm": norm, "other_norms": tuple(others)}
        radii = as_tensor("eps", eps)
        if radii.ndim > 1 or radii.numel() == 0:
            raise InputError(f"eps must be a number or a list of numbers, but is {eps!r:.60}.")
        *smaller, largest = radii.unique().tolist()
        return cls.of(eps=largest, smaller_eps=tuple(smaller), **settings)

    @property
    def radii(self) -> tuple[float, ...]:
        """The radii of the result, in rising order."""
        return (*self.smaller_eps, float(as_tensor("eps", self.threat.eps).max()))

    @property
    def variant(self) -> str:
        """What sets this threat apart from a plain ball, in words that go before its norm."""
        words, scale = self.task.words(), self.threat.scale
        words += [] if scale is None else [f"scale {mark(as_tensor('scale', scale))}"]
        if limits := self.threat.constraints and self.threat.constraints.describe():
            words.append(f"constraints #{zlib.crc32(limits.encode()):08x}")
        union = "".join(f"{norm} {radius_text(eps)} and " for norm, eps in self.other_norms)
        return "".join(f"{word}, " for word in words) + union

    def check_counts(self, samples: int | None, model: Model, sample: Tensor) -> None:
        """Refuse settings that do not fit the number of samples or of the model's outputs."""
        self.task.check(samples, model)
        scale = as_tensor("scale", 1.0 if self.threat.scale is None else self.threat.scale)
        if scale.ndim > sample.ndim and len(scale) not in (1, samples):
            raise InputError(f"scale has {len(scale)} rows. Give it one, or one for each sample.")

    def __call__(self, model: UserModel, data: Any, *, mask: Any = None) -> Evaluation:
        """Evaluate a model. A mask, or an eps that varies, needs the data as a pair ``(x, y)``."""
        module = as_module(model, self.threat.columns)
        dataset, whole = as_dataset(data, task=self.task), None
        if isinstance(dataset, InMemoryDataset):
            # All of it is at hand, so all of it is checked before any is attacked.
            # `check_counts` has better words for a misfit scale, but constraints need to know it.
            scale = None if self.threat.constraints is None else self.threat.scale
            whole = replace(self.threat, scale=scale).around(dataset.x, torch.device("cpu"), mask)
            if len(whole) == 0:
                return self._empty(whole.x)
        loading = loading_options(device_of(module, torch.device("cpu")), workers=0)
        kept, progress = _InMemory(), ProgressBar(dataset.count, shown=self.progress)
        with progress.bar:
            stream = dataset.chunks(self.chunk_size, seed=self.seed, **loading)
            if (first := next(stream, None)) is None:
                raise NoSamplesError
            with self.probing(module, first.x, first.y) as probed:
                if isinstance(dataset, InMemoryDataset) and dataset.y is not None:
                    self.task.labels(dataset.y, len(dataset.y), probed)
                self.check_counts(dataset.count, probed, first.x[0])
                self.run(probed, chain([first], stream), kept, progress, whole)
        return Evaluation.join([kept[number] for number in sorted(kept)])

    @contextmanager
    def probing(self, module: nn.Module, x: Tensor, y: Tensor | None = None) -> Iterator[Model]:
        """Probe a module on the first inputs and labels, and hold it in eval mode meanwhile."""
        device = device_of(module, x.device)
        using = self.cache.engine_for(
            module, x, self.batch_size, readout=self.task.readout(y), keep_modes=self.keep_modes
        )
        with seeded(self.seed, device), using as engine:
            model = engine.model
            if model.traits.mixes_samples and model.batch_size > 1:
                raise InputError(
                    "The model's answer for a sample depends on the rest of its batch, so no "
                    "example can be verified. Give BatchNorm running statistics and eval mode, or "
                    "set batch_size=1 if the model is meant to see one sample at a time."
                )
            surrogate = self.surrogate
            with nullcontext() if surrogate is None else bpda.guided_by(model, surrogate, x):
                yield model

    def run(
        self,
        model: Model,
        stream: Iterator[Chunk],
        keeper: Keeper,
        progress: ProgressBar,
        whole: FeasibleSet | None = None,
    ) -> None:
        """Evaluate a stream of chunks. Apart from rounding, no result depends on another chunk.

        Args:
            model: The model that ``probing`` holds.
            stream: The chunks.
            keeper: The place for their states and their results.
            progress: The progress bar.
            whole: The threat applied to all the data, if a mask or eps differs between samples.
        """
        if (first := next(stream, None)) is None:
            return
        setup, first_shape = self._setup(model), first.x.shape[1:]
        engine = self.cache.engine
        reported = engine.execution

        def run_of(chunk: Chunk) -> ChunkRun:
            require_one_shape([chunk.x.shape[1:], first_shape])
            with counting_from(chunk.first):
                feasible_sets = [
                    self._feasible_set(threat, model, chunk, whole) for threat in self._union()
                ]
            if self.effort == "reference":
                autoattack_radius(feasible_sets[-1])
            run = ChunkRun(chunk, feasible_sets, setup)
            keeper.restore(run)
            return run

        def on_look(runs: list[ChunkRun]) -> None:
            keeper.save(runs)
            progress.show(runs)

        def on_done(run: ChunkRun) -> None:
            nonlocal reported  # the chunks share their steps, so each reports those since the last
            execution, reported = engine.execution - reported, engine.execution
            result = replace(run.result(), variant=self.variant, execution=execution)
            keeper.finish(run.chunk, self._amended(result, model, run.chunk))
            progress.finish(run)

        runs = map(run_of, chain([first], stream))
        drive(engine, runs, self._in_flight(model, len(first.x)), on_look, on_done)

    def _setup(self, model: Model) -> Setup:
        outside: list[tuple[str, OutsideAttack]] = [
            (name_of(member), partial(run_member, member)) for member in self.members
        ]
        if self.effort == "reference":
            outside.append(("autoattack", run_autoattack))
        objectives = self.task.worst_case_objectives(model)
        budgets = FOR_FIGURES if self.task.is_graded else FOR_METRICS
        budget = budgets["standard" if self.effort == "reference" else self.effort]
        # The ensemble has run the outside attacks already, unless the task is graded.
        worst_case = WorstCase(objectives, budget, outside if self.task.is_graded else ())
        return Setup(
            model=model,
            task=self.task,
            effort=self.effort,
            precision=PRECISIONS[self.precision],
            ensemble=partial(ensemble, outside=outside),
            worst_case=worst_case,
            seed=self.seed,
            radii=self.radii,
            below=self._below(),
            one_radius_at_a_time=self.effort == "reference",
        )

    def _amended(self, result: Evaluation, model: Model, chunk: Chunk) -> Evaluation:
        """Let a subclass add to a chunk's result while its inputs are still at hand."""
        return result

    def _in_flight(self, model: Model, chunk_size: int) -> int:
        """Return how many chunks run together.

        One at a time keeps a resumed run the same to the last bit. A randomised model needs that
        for its draws, and a CPU gains nothing from fuller calls.
        """
        if model.randomised or (model.device.type == "cpu" and self.batch_size is None):
            return 1
        return min(max(BATCHES_IN_FLIGHT * model.batch_size // chunk_size, 2), MOST_IN_FLIGHT)

    def _below(self) -> Radii | None:
        """Return the radii of interest below the largest, if there are any."""
        # The search passes over a radius of 0, at which a category may still change.
        least = TINY_RADIUS if getattr(self.threat.constraints, "category_changes", 0) else 0.0
        radii = tuple(max(eps, least) for eps in self.smaller_eps)
        return Listed(radii) if radii else None

    def _union(self) -> list[Threat]:
        """Return each threat that a robust sample must withstand."""
        others = [replace(self.threat, norm=norm, eps=eps) for norm, eps in self.other_norms]
        return [*others, self.threat]

    def _feasible_set(
        self, threat: Threat, model: Model, chunk: Chunk, whole: FeasibleSet | None
    ) -> FeasibleSet:
        mask, rows = None, slice(chunk.first, chunk.first + len(chunk.x))
        if whole is not None:
            mask = None if whole.mask is None else whole.mask[rows]
            if as_tensor("eps", threat.eps).numel() > 1:
                eps = whole.eps[rows, 0] if whole.eps.shape[1:] == (1,) else whole.eps[rows]
                threat = replace(threat, eps=eps)
        return threat.around(chunk.x, model.device, mask, chunk.first)

    def _empty(self, x: Tensor) -> Evaluation:
        labels, scores = x.new_zeros(0, dtype=torch.long), x.new_zeros(0, dtype=torch.float32)
        return Evaluation(
            norm=self.threat.norm,
            radii=self.radii,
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
            task=self.task,
            proved=labels.bool(),
            counted=labels.bool(),
            worst_prediction=scores.new_zeros(0, 0),
        )
