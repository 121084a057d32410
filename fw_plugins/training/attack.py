"""The training attack: exactly K Frank-Wolfe steps on the training's own objective.

It never waits for the device, and on a GPU a batch costs a handful of launches: the batch is
copied into fixed buffers, and the start, each step and the end are replayed as graphs.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import checked_inputs, checked_labels, leading_classes
from fw_plugins.core.rows import assign, copy_where, mapped, tensors
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.core.transfers import HOST, upload
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.executors import Execution, Step
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import device_of
from fw_plugins.problem import objectives
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.objectives import Aimed
from fw_plugins.problem.threat import Threat
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs, State, take_step
from fw_plugins.search.stopping import AllSteps
from fw_plugins.training.budgets import Budget
from fw_plugins.training.objectives import Objective, Trades, class_shares, cross_entropy

# A divergence from the clean logits is flat at the clean point. This much cross-entropy with the
# predicted class chooses the first vertex there, since the oracle ignores scale. It is too little
# to weigh on the second.
TIE_BREAK = 1e-3
# Buffers are kept for so many forms of batch: the usual one, and a short last one.
KEPT_FORMS = 2


@dataclass(frozen=True)
class Attacked:
    """The outcome of the attack on one batch.

    Attributes:
        examples: The last iterate.
        steps: The number of steps taken.
        distortion: Each sample's. It is NaN outside a box, and without an attack.
        losses: ``[steps + 1, B]``: the objective at the start and after each step, if asked for.
    """

    examples: Tensor
    steps: int
    distortion: Tensor
    losses: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class SoftLabels(Misclassify):
    """The goal of training, whose labels may be smoothed or mixed.

    Attributes:
        shares: ``[B, classes]``, with rows that add up to 1.
    """

    shares: Tensor


@dataclass(frozen=True)
class TrainingLoss(objectives.Objective):
    """The loss that the update lowers, as the objective that the attack raises.

    Attributes:
        function: The user's objective, or None for cross-entropy.
        clean_logits: The first step fills them in.
        last_value: The loss at the last point that the model has seen.
    """

    function: Objective | None
    clean_logits: Tensor
    last_value: Tensor

    def loss(self, jobs: Aimed, logits: Tensor) -> Tensor:
        """Return each sample's loss, as the update would compute it."""
        shares = cast(SoftLabels, jobs.goal).shares
        if self.function is None:
            return cross_entropy(logits, shares)
        is_first = (jobs.step == 0)[:, None]
        clean_logits = logits.detach().where(is_first, self.clean_logits.to(logits.dtype))
        return self.function(logits, clean_logits, shares)

    def values(self, jobs: Aimed, logits: Tensor) -> Tensor:
        goal, loss = cast(SoftLabels, jobs.goal), self.loss(jobs, logits)
        if self.function is None:  # for a hard label, in the form whose gradient cannot underflow
            return goal.loss("ce", logits).where(goal.shares.amax(1) == 1, loss)
        if self.function.reads_clean:
            doubt = Misclassify(logits.argmax(1), goal.classes).loss("ce", logits)
            return loss + TIE_BREAK * (jobs.step == 0) * doubt
        return loss

    def advance(self, jobs: Aimed, logits: Tensor, step_size: Tensor, gap: Tensor) -> None:
        copy_where(jobs.step == 0, logits.to(self.clean_logits.dtype), self.clean_logits)
        self.last_value.copy_(self.loss(jobs, logits).detach())


class TrainingAttack:
    """The attack of a trainer. It learns the model and the form of the inputs from one batch.

    Args:
        module: The model, as an attacker meets it.
        threat: What the attacker may do.
        x: A batch of inputs.
        precision: The type of the model's autocast, or None for its own precision.
        budget: How many steps the attack takes, and of what size.
        objective: The training's loss, or None for cross-entropy.

    Attributes:
        model: The probed model.
        feasible: The feasible set around the first sample, which says what all batches share.
    """

    def __init__(
        self,
        module: nn.Module,
        threat: Threat,
        x: Tensor,
        precision: torch.dtype | None,
        budget: Budget,
        objective: Objective | None,
    ) -> None:
        self.module, self.threat, self.objective = module, threat, objective
        self.precision = precision
        self.device = device_of(module, x.device)
        self.feasible = threat.around(checked_inputs(x)[:1].clone(), self.device)
        self._limits = [upload(b, self.device) for b in self.feasible.space.tolerated_bounds()]
        # A shorter attack is the beginning of the longest, so one search and its graph serve all.
        self.search = FrankWolfe(
            steps=max(budget.steps, budget.check_steps),
            rule=Harmonic(budget.c),
            stopping=AllSteps(),
            momentum=budget.attack_momentum,
            observes_distortion=threat.kind.is_box,
            precision=precision,
        )
        # Otherwise the first step also finds the clean logits.
        reads_clean = objective is not None and objective.reads_clean
        self.starts_at_random = budget.starts_at_random and not reads_clean
        reason = None
        if objective is not None and type(objective.function) is not Trades:
            reason = "a graph would freeze what the objective reads from Python, such as a schedule"
        self._cache, self._batch_size = EngineCache(pads=False, reason=reason), len(x)
        self._engine: Engine | None = None
        self._buffers: dict[object, _BatchBuffers] = {}
        self._execution = Execution(str(self.device))
        self.review(x)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_engine": None, "_buffers": {}}  # a graph cannot be copied

    @property
    def execution(self) -> Execution:
        """How the steps of all batches so far have run."""
        return self._execution

    def review(self, x: Tensor) -> None:
        """Probe the model again if its answers have changed. This waits, so do it once an epoch."""
        with self._cache.engine_for(self.module, x, self._batch_size) as engine:
            self.model = engine.model

    def suits(self, x: Tensor) -> bool:
        """Return whether the batch has the form, and the model the device, that were learned."""
        is_alike = (x.shape[1:], x.dtype) == (self.feasible.shape, self.feasible.x.dtype)
        return is_alike and device_of(self.module, self.device) == self.device

    def check(self, x: Tensor, y: Tensor) -> None:
        """Refuse a batch that is not feasible, or whose labels are not the model's classes."""
        self.threat.around(checked_inputs(x), x.device)
        checked_labels(leading_classes(y, self.model.classes), len(x), self.model.classes)

    def is_flawed(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the gist of ``check``, as a flag that stays on the device."""
        flat, classes = x.flatten(1), self.model.classes
        if y.is_floating_point() or y.shape[1:] == (classes,):
            is_wrong = ~((class_shares(y, classes).sum(1) - 1).abs() < 0.01)
        else:
            is_wrong = y.clamp(0, classes - 1) != y
        return (flat.clamp(*self._limits) != flat).any() | is_wrong.any()

    def __call__(
        self, x: Tensor, y: Tensor, steps: int, *, scale: float = 1.0, measures: bool = False
    ) -> Attacked:
        """Attack a batch on the model's device.

        Args:
            x: The inputs.
            y: Their labels, in any form.
            steps: How many steps to take.
            scale: The share of eps to use.
            measures: Also return the loss after each step, for one more forward pass.
        """
        with self._cache.engine_for(self.module, x, self._batch_size, may_wait=False) as engine:
            self.model, run = engine.model, engine.executor.run
            buffers = self._buffers_for(engine, x, y)
            buffers.load(x, y, scale)
            run(buffers.start)
            losses = []
            for _ in range(steps):
                run(buffers.step)
                if measures:
                    losses.append(buffers.objective.last_value.clone())
            run(buffers.finish)
            examples = buffers.examples.clone()
            if measures:
                with self.model.lowered(self.search.precision), torch.no_grad():
                    losses.append(
                        buffers.objective.loss(buffers.state, self.model(examples).logits)
                    )
            self._execution += engine.execution
            history = torch.stack(losses) if measures else None
            return Attacked(examples, steps, buffers.distortion.clone(), history)

    def _buffers_for(self, engine: Engine, x: Tensor, y: Tensor) -> "_BatchBuffers":
        """The buffers hold graphs, so they last only as long as the engine does."""
        if engine is not self._engine:
            self._engine, self._buffers = engine, {}
        kept, form = self._buffers, (x.shape, y.shape, y.dtype)
        buffers = kept.pop(form, None) or _BatchBuffers(self, engine.model, x, y)
        kept[form] = buffers
        if len(kept) > KEPT_FORMS:
            del kept[next(iter(kept))]
        return buffers


class _BatchBuffers:
    """The fixed memory for one form of batch, and the three steps that work on it."""

    def __init__(self, attack: TrainingAttack, model: Model, x: Tensor, y: Tensor) -> None:
        feasible = attack.feasible
        self._space, self._classes = feasible.space, model.classes
        self._threat_eps = feasible.batch().region.eps
        self._mask = feasible.batch().mask
        if self._mask is not None:
            self._mask = self._mask.expand(len(x), -1)
        self._x, self._y = x.flatten(1).to(self._threat_eps, copy=True), y.clone()
        self._eps, self._scale = self._threat_eps.repeat(len(x), 1), 1.0
        self._noise = torch.zeros_like(self._x) if attack.starts_at_random else None

        logits = self._x.new_zeros(len(x), model.classes)
        objective = TrainingLoss(attack.objective, logits, logits[:, 0])
        search, rows = (
            replace(attack.search, objective=objective),
            torch.arange(len(x), device=HOST),
        )
        state = search.start(State.at(*self._first_parts(), Jobs.of(search, "clean", rows, rows)))
        self._initial = mapped(lambda field: upload(field, model.device), state)
        self.state = mapped(lambda field: field.contiguous().clone(), self._initial)
        self.objective = cast(TrainingLoss, self.state.objective)
        self.examples = x.clone(memory_format=torch.contiguous_format)
        self.distortion = torch.full_like(self.state.gap, torch.nan)

        fields, results = list(tensors(self.state)), [self.examples, self.distortion]
        self.start = Step(self._start, fields, fields)
        self.step = Step(partial(take_step, search, self.state, model), fields, fields)
        self.finish = Step(self._finish, results, results)

    def load(self, x: Tensor, y: Tensor, scale: float) -> None:
        """Copy a batch in, and draw what a graph would only repeat."""
        self._x.view(x.shape).copy_(x)
        self._y.copy_(y)
        if scale != self._scale:
            torch.mul(self._threat_eps.expand_as(self._eps), scale, out=self._eps)
            self._scale = scale
        if self._noise is not None:
            self._noise.uniform_()

    def _first_parts(self) -> tuple[Tensor, FeasibleBatch, SoftLabels]:
        batch = self._space.around(self._x, self._eps, self._mask)
        shares = class_shares(self._y, self._classes)
        goal = SoftLabels(shares.argmax(1), self._classes, shares=shares)
        if self._noise is None:
            return torch.zeros_like(self._x), batch, goal
        return batch.region.farthest(self._noise - 0.5), batch, goal

    def _start(self) -> None:
        point, batch, goal = self._first_parts()
        # No search here ends early, so its best point is never read.
        fresh = replace(self._initial, point=point, feasible=batch, goal=goal, best=self.state.best)
        assign(self.state, fresh)

    def _finish(self) -> None:
        self.examples.copy_(self.state.feasible.inputs(self.state.point))
        if self.state.distortion is not None:
            self.distortion.copy_(self.state.distortion.value())
