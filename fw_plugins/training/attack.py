"""The training attack: exactly K Frank-Wolfe steps on the training's own objective.

It never waits for the device, and on a GPU a batch costs a handful of launches: the batch is
copied into fixed buffers, and the start, each step and the end are replayed as graphs. It has
no verdict to keep and no job to retire, so it shares the regions, the step and the executor with
the other attacks, but not their searches' bookkeeping.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.core.checks import checked_inputs
from fw_plugins.core.devices import PRECISIONS, upload
from fw_plugins.core.rows import assign, mapped, tensors
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.executors import Execution, Step
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import device_of
from fw_plugins.problem.feasible_set import FeasibleBatch, FloatGrid
from fw_plugins.problem.side_inputs import SideInputs
from fw_plugins.search.frank_wolfe import Distortion, frank_wolfe_step
from fw_plugins.training.batches import augmented, augmented_with_masks
from fw_plugins.training.budgets import Auto
from fw_plugins.training.history import Tally
from fw_plugins.training.losses import ClassTargets, Trades, check_labels, targets_of
from fw_plugins.training.radius import Reading
from fw_plugins.training.settings import TrainingSettings
from fw_plugins.training.starts import WarmStart, WarmStarts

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
        passes: The passes through the model.
        distortion: Each sample's. It is NaN outside a box, and without an attack.
        losses: ``[steps + 1, B]``: the objective at the start and after each step, if asked for.
    """

    examples: Tensor
    steps: int
    passes: int
    distortion: Tensor
    losses: Tensor | None = None


class TrainingAttack:
    """The attack of a trainer. It learns the model and the form of the inputs from one batch.

    Args:
        module: The model, as an attacker meets it.
        settings: The trainer's settings.
        x: A batch of inputs.
        y: Their labels.
        side: The model's further arguments for them.

    Attributes:
        model: The probed model.
        feasible: The feasible set around the first sample, which says what all batches share.
        execution: How the steps of all batches so far have run.
        why_eager: Why the settings allow no graph, if they do not.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: TrainingSettings,
        x: Tensor,
        y: Tensor,
        side: SideInputs | None = None,
    ) -> None:
        threat, task, budget = settings.threat, settings.task, settings.step_budget
        objective = settings.checked_objective
        self.module, self.settings, self.task = module, settings, task
        self._readout = task.readout(y)
        self.precision = PRECISIONS[settings.precision]
        self.device = device_of(module, x.device)
        self.feasible = threat.around(checked_inputs(x)[:1].clone(), self.device)
        self._limits = [upload(b, self.device) for b in self.feasible.space.tolerated_bounds()]
        # A distance from the clean embedding is flat at the clean point, whatever the budget.
        is_random = budget.starts_at_random or task.trains_without_labels
        # From the clean point, the first step also finds the clean logits.
        self.starts_at_random = is_random and not settings.reads_clean
        is_asked = isinstance(budget, Auto) and budget.warm_start
        self.may_start_warm = is_asked and self.starts_at_random and threat.kind.is_box
        reason = None
        if objective is not None and type(objective.function) is not Trades:
            reason = "a graph would freeze what the objective reads from Python, such as a schedule"
        if side is not None:
            reason = "each batch has side inputs of its own"
        self._side, self.why_eager = mapped(lambda part: upload(part, self.device), side), reason
        self._cache, self._batch_size = EngineCache(pads=False, reason=reason), len(x)
        self._engine: Engine | None = None

        self._buffers: dict[object, _BatchBuffers] = {}
        self._checked_labels: tuple[torch.Size, torch.dtype] | None = None
        self.execution = Execution(str(self.device))
        self.review(x)
        task.check(None, self.model)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_engine": None, "_buffers": {}}  # a graph cannot be copied

    def review(self, x: Tensor) -> None:
        """Probe the model again if its answers have changed. This waits, so do it once an epoch."""
        # A resumed run probes at other moments, which must not move the run's random draws.
        with (
            seeded(0, self.device),
            self._engine_for(x, may_wait=True) as engine,
        ):
            self.model = engine.model

    @contextmanager
    def _engine_for(self, x: Tensor, *, may_wait: bool) -> Iterator[Engine]:
        options: dict[str, Any] = {"readout": self._readout, "side_inputs": self._side}
        if self.settings.compile:
            options |= {"precision": "model", "compiles": True}
        with self._cache.engine_for(
            self.module, x, self._batch_size, may_wait=may_wait, **options
        ) as engine:
            # Training keeps its rows in order, so every call can take the batch's side inputs.
            engine.model.side_inputs = self._side
            engine.model.pads = False
            yield engine

    def take_side_inputs(self, side: SideInputs | None) -> None:
        """Take the side inputs of the next batch."""
        self.model.side_inputs = self._side = mapped(lambda part: upload(part, self.device), side)

    def reader_of(self, module: nn.Module) -> Model:
        """Return a reader for the update's pass through ``module``, which wraps the same model."""
        reader = self.model.in_any_mode(module)
        # In a layout that is not the weights' own, each of their gradients would be copied.
        reader.layout = torch.contiguous_format
        return reader

    def suits(self, x: Tensor, side: SideInputs | None) -> bool:
        """Return whether the batch has the form, and the model the device, that were learned."""
        is_alike = (x.shape[1:], x.dtype) == (self.feasible.shape, self.feasible.x.dtype)
        is_alike &= (side and side.form) == (self._side and self._side.form)
        return is_alike and device_of(self.module, self.device) == self.device

    def check(self, x: Tensor, y: Tensor) -> None:
        """Refuse a batch that is not feasible, or whose labels do not fit the model."""
        self.settings.threat.around(checked_inputs(x), x.device)
        check_labels(self.task, self.model, y, len(x))

    def prepare(
        self, x: Tensor, y: Tensor, tally: Tally, *, owns_weights: bool
    ) -> tuple[Tensor, Tensor]:
        """Return a batch on the model's device, checked and augmented.

        A flawed batch is refused at once if the trainer ``owns_weights`` on a CPU. Otherwise
        the flaw goes to ``tally``, which reports it later.
        """
        given, space, augment = (x, y), self.feasible.space, self.settings.augment
        form = y.shape[1:], y.dtype
        if form != self._checked_labels or y.shape[:1] != x.shape[:1]:
            self.check(x, y)
            self._checked_labels = form
        x, y = (part.to(self.device, non_blocking=True) for part in given)
        # The gist of ``check``, as a flag that stays on the device.
        flat = x.flatten(1)
        is_flawed = (flat.clamp(*self._limits) != flat).any()
        if not self.task.trains_without_labels:
            is_flawed = is_flawed | targets_of(self.task, self.model, y).is_flawed()
        if not (owns_weights and is_flawed.is_cpu):
            tally.add_flaw(is_flawed)
        elif is_flawed:
            self.check(*given)
        if augment != "none" and self.task.label_kind == "mask":
            x, y = augmented_with_masks(x, y, augment)
        elif augment != "none":  # whose zeros may lie outside the bounds
            flat = augmented(x, augment).flatten(1).clamp(space.low, space.high)
            x = flat.to(x.dtype).view(x.shape)
        return x, y

    def read(self, x: Tensor, examples: Tensor, y: Tensor) -> Reading:
        """Return how the model's outputs vary with the labels, with and without the attack."""
        model, targets = self.model, targets_of(self.task, self.model, y)
        with (
            eval_mode(self.module, restores_tensors=model.traits.writes_tensors),
            torch.no_grad(),
            model.lowered(self.precision),
            seeded(0, self.device),  # so that watching leaves the run's random draws as they are
        ):
            clean = model(x, goal=targets.goal)
            attacked = clean if examples is x else model(examples, goal=targets.goal)
        return targets.read(clean, attacked)

    def __call__(
        self,
        x: Tensor,
        y: Tensor,
        steps: int,
        *,
        scale: float = 1.0,
        measures: bool = False,
        starts: WarmStarts | None = None,
    ) -> Attacked:
        """Attack a batch on the model's device.

        Args:
            x: The inputs.
            y: Their labels, in any form.
            steps: How many steps to take.
            scale: The share of eps to use.
            measures: Also return the loss after each step, for one more forward pass.
            starts: The samples' earlier perturbations, to start from and to add these to.
        """
        with self._engine_for(x, may_wait=False) as engine:
            self.model, run = engine.model, engine.executor.run
            buffers = self._buffers_for(engine, x, y)
            start = None if starts is None else starts.start(x)
            buffers.load(x, y, scale, start)
            passes_before = self.model.passes
            run(buffers.start)
            losses = []
            for _ in range(steps):
                run(buffers.step)
                if measures:
                    losses.append(buffers.loss.clone())
            run(buffers.finish)
            examples = buffers.examples.clone()
            if measures:
                losses.append(buffers.loss_at(examples))
                if start is not None:  # what earlier epochs have found counts as gained
                    losses[0] = buffers.loss_at(x).where(start.is_known[:, 0], losses[0])
            if starts is not None:
                starts.keep(buffers.moves)
            self.execution += engine.execution
            history = torch.stack(losses) if measures else None
            passes = self.model.passes - passes_before
            return Attacked(examples, steps, passes, buffers.distortion.clone(), history)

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


@dataclass(frozen=True)
class _UncheckedGrid(FloatGrid):
    """A grid that lets a limit lie one rounding beyond eps, which is too little to train on."""

    def farthest(self, origin: Tensor, limit: Tensor, reach: Tensor) -> Tensor:
        return limit


class _BatchBuffers:
    """The fixed memory for one form of batch, and the three steps that work on it.

    Attributes:
        loss: Each sample's training loss at the last point that the model has seen.
        examples: The inputs at the last iterate.
        moves: That iterate in units of eps, if the attack can start from it.
        distortion: Each sample's distortion, or NaN outside a box.
    """

    def __init__(self, attack: TrainingAttack, model: Model, x: Tensor, y: Tensor) -> None:
        self._model, self._precision = model, attack.precision
        self._budget = attack.settings.step_budget
        self._objective = attack.settings.checked_objective
        self._space = copy.copy(attack.feasible.space)
        is_box = self._space.kind.is_box
        # On a CPU, exact limits cost as much as a step.
        if is_box and x.element_size() >= 4 and isinstance(self._space.grid, FloatGrid):
            self._space.grid = _UncheckedGrid(x.dtype)
        self._may_start_warm = attack.may_start_warm
        first = attack.feasible.batch()
        self._threat_eps = first.region.eps
        self._mask = None if first.mask is None else first.mask.expand(len(x), -1)

        # What ``load`` fills in.
        self._x = x.flatten(1).to(self._threat_eps, copy=True)
        self._y = y.clone()
        self._targets = targets_of(attack.task, model, self._y)
        self._eps = self._threat_eps.repeat(len(x), 1)
        self._scale = 1.0
        self._noise = torch.zeros_like(self._x) if attack.starts_at_random else None
        self._is_warm = torch.zeros_like(self._x[:, :1], dtype=torch.bool)
        self._has_warm_rows = False

        # What the steps change.
        self._feasible = mapped(lambda field: field.contiguous().clone(), self._around())
        self._point = torch.zeros_like(self._x)
        self._direction = torch.zeros_like(self._x)
        self._count = self._x.new_zeros(len(x), 1)
        self._clean_logits = self._x.new_zeros(len(x), model.classes)
        self._signs = Distortion(self._point.clone(), self._point.clone()) if is_box else None
        self.loss = self._x.new_zeros(len(x))
        self.examples = x.clone(memory_format=torch.contiguous_format)
        self.moves = torch.zeros_like(self._x)
        self.distortion = torch.full_like(self.loss, torch.nan)

        iterate = [self._point, self._direction, self._count, *tensors(self._signs)]
        started = [*iterate, *tensors(self._feasible)]
        stepped = [*iterate, self._clean_logits, self.loss]
        finished = [self.examples, self.moves, self.distortion]
        self.start = Step(self._start, started, started)
        self.step = Step(self._step, stepped, stepped)
        self.finish = Step(self._finish, finished, finished)

    def load(self, x: Tensor, y: Tensor, scale: float, start: WarmStart | None) -> None:
        """Copy a batch in, and draw what a graph would only repeat."""
        self._x.view(x.shape).copy_(x)
        self._y.copy_(y)
        if scale != self._scale:
            torch.mul(self._threat_eps.expand_as(self._eps), scale, out=self._eps)
            self._scale = scale
        if self._noise is not None:
            self._noise.uniform_(-0.5, 0.5)
            if start is not None:
                torch.where(
                    start.is_known, start.moves.to(self._noise), self._noise, out=self._noise
                )
                self._is_warm.copy_(start.is_known)
            elif self._has_warm_rows:
                self._is_warm.zero_()
            self._has_warm_rows = start is not None

    def _around(self) -> FeasibleBatch:
        return self._space.around(self._x, self._eps, self._mask)

    def _start(self) -> None:
        if self._x.is_cpu:  # where no graph needs the addresses to stay
            self._feasible = self._around()
        else:
            assign(self._feasible, self._around())
        region = self._feasible.region
        if self._noise is None:
            self._point.zero_()
        elif self._may_start_warm:
            directions = self._noise.where(self._is_warm, self._noise.sign())
            self._point.copy_(region.pull_inside(directions * self._eps))
        else:
            self._point.copy_(region.farthest(self._noise))
        # A first step has size 1, which would throw a warm start away. So that goes half way.
        self._count.copy_(self._is_warm * self._budget.c)
        for mean in (self._direction, *tensors(self._signs)):
            mean.zero_()

    def _step(self) -> None:
        """Take step k of Algorithm 1 in Tsiligkaridis and Roberts (2021)."""
        feasible, point, budget = self._feasible, self._point, self._budget
        with self._model.training_pass(self._precision):
            inputs, goal = feasible.inputs(point), self._targets.goal
            _, [gradient] = self._model.gradients(inputs, self._ascended, goal=goal)
        direction = feasible.pull_back(gradient).nan_to_num(0.0, 1.0, -1.0)
        direction, step_size = feasible.region.steer(
            self._direction,
            direction,
            budget.attack_momentum,
            self._count[:, 0],
            budget.c / (budget.c + self._count),
        )
        frank_wolfe_step(feasible.region, point, direction, step_size, measures_gap=False)
        if self._signs is not None:
            self._signs.observe(direction, step_size)
        self._count.add_(1)

    def _finish(self) -> None:
        self.examples.copy_(self._feasible.inputs(self._point))
        if self._may_start_warm:
            torch.div(self._point, self._eps.clamp_min(1e-30), out=self.moves)
        if self._signs is not None:
            self.distortion.copy_(self._signs.value())

    def loss_at(self, inputs: Tensor) -> Tensor:
        """Return each sample's training loss at ``inputs``, for one forward pass."""
        with self._model.lowered(self._precision), torch.no_grad():
            self._ascended(self._model(inputs, goal=self._targets.goal).logits)
        return self.loss.clone()

    def _ascended(self, logits: Tensor) -> Tensor:
        """Return the ``[B, 1]`` values that the attack raises, and note the training loss."""
        targets, objective = self._targets, self._objective
        if objective is None or not isinstance(targets, ClassTargets):
            values, loss = targets.attack_losses(logits)
        else:
            is_first = self._count == 0
            clean_logits = logits.detach().where(is_first, self._clean_logits.to(logits.dtype))
            self._clean_logits.copy_(clean_logits)
            values = loss = objective(logits, clean_logits, targets.shares)
            if objective.reads_clean:
                values = loss + TIE_BREAK * is_first[:, 0] * targets.doubt(logits)
        self.loss.copy_(loss.detach())
        return values[:, None]
