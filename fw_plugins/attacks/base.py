"""The settings and the call that SFW and ASFW share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fw_plugins import bpda
from fw_plugins.attacks.run import AttackResult, AttackRun, GradientWarning
from fw_plugins.core.checks import (
    as_inputs,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from fw_plugins.core.devices import HOST, SearchPrecision, default_batch_size, upload
from fw_plugins.core.regions import Norm
from fw_plugins.core.rows import concatenate, indices, mapped, select
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import BLOCKING, Model, NoGradientError
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.goals import LOSSES, LossName
from fw_plugins.problem.side_inputs import GivenSideInputs, SideInputs
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.verifier import Problem
from fw_plugins.search.stochastic import StochasticAscent
from fw_plugins.tasks.base import Task
from fw_plugins.tasks.classification import TowardsLabels, task_of

if TYPE_CHECKING:
    from fw_plugins.tables import Constraints


# So many batches of samples are attacked together. The slots stay full as their jobs retire.
BATCHES_AT_ONCE = 8
# A search on a randomised model sees at least so many draws, however few its steps are.
FEWEST_DRAWS = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class Attack(ABC):
    """A Frank-Wolfe attack. Call it with a model and a batch.

    It keeps what it has learned of the model between calls, so use one object for many batches.
    ``SFW`` and ``ASFW`` describe the settings.
    """

    norm: Norm = "Linf"
    eps: Numbers = 8 / 255
    bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0)
    normalization: tuple[Numbers, Numbers] | None = None
    levels: int | None = None
    scale: Numbers | None = None
    constraints: "Constraints | None" = None
    steps: int
    momentum: float
    seed: int | None
    loss: LossName = "ce"
    targeted: bool = False
    task: Task | None = None
    n_restarts: int = 1
    eot_iter: int = 1
    eot_growth: float = 1.0
    eot_every: int = 10
    batch_size: int | None = None
    precision: SearchPrecision = "auto"
    progress: bool = False
    keep_modes: bool = False
    _cache: EngineCache = field(default_factory=EngineCache, init=False, repr=False)

    def __post_init__(self) -> None:
        _ = self.threat  # which checks its settings
        require_choice("loss", self.loss, LOSSES)
        for name in ("steps", "n_restarts", "eot_iter", "eot_every"):
            require_count(name, getattr(self, name))
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)
        require_choice("precision", self.precision, get_args(SearchPrecision))
        if self.seed is not None:
            require_count("seed", self.seed, 0)
        for name in ("targeted", "progress", "keep_modes"):
            require_flag(name, getattr(self, name))
        _ = self._task  # which checks its settings
        for name in ("momentum", "eot_growth"):
            require_number(name, getattr(self, name))
        if not 0 <= self.momentum < 1:
            raise InputError(f"momentum must be at least 0 and below 1, but is {self.momentum}.")
        if not self.eot_growth >= 1:
            raise InputError(f"eot_growth must be at least 1, but is {self.eot_growth}.")

    @cached_property
    def threat(self) -> Threat:
        """What the attacker may do."""
        return Threat(
            norm=self.norm,
            eps=self.eps,
            bounds=self.bounds,
            normalization=self.normalization,
            levels=self.levels,
            scale=self.scale,
            constraints=self.constraints,
        )

    @cached_property
    def _task(self) -> Task:
        task = task_of(self.task)
        if self.targeted and not task.is_plain:
            raise InputError(
                "targeted=True is for plain classifiers. Say what the attacker wants in the task's "
                "own settings, and leave targeted out."
            )
        if self.loss == "dlr" and not task.has_classes:
            raise InputError(
                'The loss "dlr" compares classes. For this task, use "ce" or "margin".'
            )
        return TowardsLabels() if self.targeted else task

    @property
    def execution(self) -> Execution | None:
        """How the steps of the last call ran, or None before the first."""
        return self._cache.execution

    @abstractmethod
    def _search(self, run: AttackRun, samples: Tensor) -> None:
        """Attack these samples of the run."""

    def __call__(
        self,
        model: UserModel,
        x: Any,
        y: Any = None,
        *,
        mask: Any = None,
        side_inputs: GivenSideInputs | None = None,
    ) -> AttackResult:
        """Attack a batch.

        Args:
            model: A torch module, or a function from inputs to scores.
            x: The clean inputs, as a tensor or an array of any size, on any device.
            y: Their labels, or for a targeted attack the targets. None takes the model's own
                predictions.
            mask: It broadcasts to ``x``, and is 0 where a value must not change.
            side_inputs: The model's further arguments by name, each with a row for each sample.

        Returns:
            An example for each input, and what the verifier found of it.

        Raises:
            InputError: If the inputs, the labels or the model do not fit, or it has no gradient.

        Warns:
            GradientWarning: If some samples held only because their gradient was zero.
        """
        return self.call_with(self._cache, model, x, y, mask=mask, side_inputs=side_inputs)

    def call_with(
        self,
        cache: EngineCache,
        model: UserModel,
        x: Any,
        y: Any = None,
        *,
        mask: Any = None,
        side_inputs: GivenSideInputs | None = None,
    ) -> AttackResult:
        """Attack a batch with the cache of an owner that builds a new attack for every call."""
        module, inputs = as_module(model, self.threat.columns), as_inputs(x)
        device, side = device_of(module, inputs.device), SideInputs.of(side_inputs, len(inputs))
        y = None if y is None else self._task.encoded(y)
        with torch.inference_mode(False), seeded(self.seed, device):
            feasible = self.threat.around(inputs, device, mask)
            if len(inputs) == 0 and (y is None or y.numel() == 0):
                return _nothing(inputs, device)
            with cache.engine_for(
                module,
                feasible,
                self.batch_size,
                readout=self._task.readout(y),
                keep_modes=self.keep_modes,
                randomised=self.eot_iter > 1,
                precision=self.precision,
                side_inputs=side,
            ) as engine:
                result = self._attack_all(engine, feasible, y, side)
            if result.untested.any():
                warnings.warn(
                    f"{int(result.untested.sum())} of {len(inputs)} samples withstood the attack, "
                    "but the model's own gradient for them was zero or not finite, so they met at "
                    "most a surrogate. That is gradient masking, not robustness: test it with "
                    "evaluate.",
                    GradientWarning,
                    stacklevel=3,
                )
            return mapped(lambda part: upload(part, inputs.device), result)

    def _attack_all(
        self, engine: Engine, feasible: FeasibleSet, y: Tensor | None, side: SideInputs | None
    ) -> AttackResult:
        model, count = engine.model, len(feasible)
        if model.traits.mixes_samples:  # even batches, so that none has the statistics of a few
            model.batch_size = -(
                -count
                // -(-count // (self.batch_size or default_batch_size(feasible.x[0], model.device)))
            )
        labels = None if y is None else self._labels(y.to(HOST), model)
        with model.beside(side):
            goal = self._task.goal_for(model, feasible.x, labels)
        problem = Problem(feasible, replace(goal, side_inputs=side))
        size, steps = BATCHES_AT_ONCE * model.batch_size, self.steps * self.n_restarts
        name, parts = type(self).__name__, []
        with tqdm(total=count, desc=name, disable=not self.progress, unit_scale=True) as bar:
            for first in range(0, count, size):
                end = min(first + size, count)

                def show(taken: float, end: int = end) -> None:
                    bar.update(min(taken / steps, end - bar.n))

                part = mapped(lambda rows: rows[first:end], problem)  # noqa: B023
                found = self._solve(engine, part, show)
                examples = found.adversarial.to(feasible.x.device)
                parts.append(replace(found, adversarial=examples))
                show(torch.inf)
        return replace(concatenate(parts), execution=engine.execution)

    def _labels(self, y: Tensor, model: Model) -> Tensor:
        """Return the labels in a form that the task takes."""
        return y

    def solve(self, model: Model, problem: Problem) -> AttackResult:
        """Attack a problem under its own threat and goal, as a member of the ensemble."""
        return self._solve(Engine(model), problem, lambda steps: None)

    def _solve(
        self, engine: Engine, problem: Problem, on_steps: Callable[[int], object]
    ) -> AttackResult:
        """Samples that have no gradient to follow are attacked again, with a surrogate."""
        model = engine.model
        run = AttackRun(engine, problem, lambda step: self._draws(step, model.draws), on_steps)
        failure, search = None, self._search
        if model.randomised and self._may_choose_draws and problem.feasible.kind.is_convex:
            search = self._search_randomised
        try:
            search(run, problem.samples)
        except NoGradientError as error:
            failure, run.no_gradient[:] = error, True
        untested = indices(run.no_gradient & ~run.verifier.broken)
        if len(untested) == 0:
            return run.result()
        examples = upload(select(run.verifier.examples, untested[:4]), model.device)
        # Whoever cuts the graph on purpose is told so, since only the ensemble checks such a guess.
        kinds = bpda.obstacles(model, examples) - {"detach", "relu"}
        if failure is not None and not kinds & BLOCKING:
            raise failure
        if kinds:
            run.surrogates = kinds & BLOCKING or kinds - {"preprocessing"} or kinds
            with run.restart():
                search(run, problem.samples if model.traits.mixes_samples else untested)
        return run.result()

    @property
    def _may_choose_draws(self) -> bool:
        """Whether the user has left the draws to us, and the randomness is not that of training."""
        return self.eot_iter == 1 and self.eot_growth == 1 and not self.keep_modes

    def _search_randomised(self, run: AttackRun, samples: Tensor) -> None:
        """Raise the chance that a draw is wrong, in one run: the best of several is luck."""
        steps = self.steps * self.n_restarts
        draws, by_row = -(-FEWEST_DRAWS // steps), run.model.traits.draws_by_row
        run.search(StochasticAscent.of(steps, draws, by_row=by_row), "clean", samples)

    def _draws(self, step: int, default: int) -> int:
        first = default if self.eot_iter == 1 else self.eot_iter
        return round(first * self.eot_growth ** (step // self.eot_every))


def _nothing(inputs: Tensor, device: torch.device) -> AttackResult:
    flags, scores = inputs.new_zeros(0, dtype=torch.bool), inputs.new_zeros(0, dtype=torch.float32)
    execution = Execution(str(device))
    return AttackResult(inputs.clone(), flags, scores, scores, scores, scores, flags, execution)
