"""The Frank-Wolfe step, which SFW, ASFW, the ensemble and adversarial training all take.

With a schedule of step sizes it is Algorithm 3 of *Stochastic Frank Wolfe for Constrained
Nonconvex Optimization* (the SFW paper), and with ``Halving`` it is Algorithm 4.

A stopping rule ends a job before its last step. The gap, ``<v - x, gradient>``, is what a linear
model of the loss says is left to gain. If the loss stays negative even with a multiple of the gap
added, the job cannot succeed.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from fw_plugins.core.regions import PixelRegion
from fw_plugins.core.regions.region import Region, update_momentum
from fw_plugins.core.rows import assign, copy_where
from fw_plugins.core.step_rules import Linear, RuleState, StepRule, at_step, per_job, per_step
from fw_plugins.models.model import Obstacle
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.objectives import Objective, TargetMargin
from fw_plugins.search.hull import Hull, unrounded
from fw_plugins.search.search import Response, Search, State

# A smoothed gradient soon sees nothing left, while the true one may add this share of its gain.
UNSEEN_SHARE = 0.1
# In a smooth region, a gap below this share of the loss puts the vertex at the point itself.
RESTING_GAP = 1e-3


class JobProgress(Protocol):
    """A batch of jobs, as far as a stopping rule needs to know them."""

    @property
    def step(self) -> Tensor: ...
    @property
    def done(self) -> Tensor: ...
    @property
    def fooled(self) -> Tensor: ...
    @property
    def slack(self) -> Tensor: ...
    @property
    def gap(self) -> Tensor: ...
    @property
    def has_gradient(self) -> Tensor: ...


@dataclass(frozen=True)
class StoppingRule:
    """The base of the rules. One that remembers earlier steps has a row for each job."""

    ends_early: ClassVar[bool] = True

    def start(self, point: Tensor, surrogates: frozenset[Obstacle]) -> "StoppingRule":
        """Return the rule for jobs that begin at these points, with these surrogates."""
        return self

    def promised_gain(self, jobs: JobProgress, loss: Tensor, gap: Tensor) -> Tensor:
        """Return what is left to gain, given this step's gap. ``jobs.gap`` is the last one's."""
        return gap

    def is_finished(self, jobs: JobProgress, loss: Tensor) -> Tensor:
        """Flag the jobs that have succeeded, cannot move, or cannot succeed."""
        # A single mean of a randomised model's gradients may cancel, so the first step is spared.
        is_stuck = ~jobs.has_gradient & (jobs.step > 0)
        return jobs.fooled | is_stuck | self._is_hopeless(jobs, loss)

    def _is_hopeless(self, jobs: JobProgress, loss: Tensor) -> Tensor:
        return (torch.addcmul(loss, jobs.slack, jobs.gap) < 0) & (jobs.slack < torch.inf)


@dataclass(frozen=True)
class AllSteps(StoppingRule):
    """Every job takes every step, as in PGD. Its last point is its result."""

    ends_early = False


@dataclass(frozen=True)
class GapRule(StoppingRule):
    """A job ends once it has succeeded, or its gap says that it cannot."""

    def start(self, point: Tensor, surrogates: frozenset[Obstacle]) -> StoppingRule:
        if "relu" not in surrogates:
            return self
        zeros = per_job(0, point)
        return DampedGapRule(first_loss=zeros, first_gain=zeros, scale=zeros + 1)


@dataclass(frozen=True)
class DampedGapRule(StoppingRule):
    """The gap rule for smoothed ReLUs, each layer of which shortens the gradient.

    Such a gap promises too little, so it is scaled by how far the first step outdid it.
    """

    first_loss: Tensor
    first_gain: Tensor
    scale: Tensor

    def promised_gain(self, jobs: JobProgress, loss: Tensor, gap: Tensor) -> Tensor:
        copy_where(jobs.step == 0, loss, self.first_loss)
        gain, is_due = (loss - self.first_loss).nan_to_num(0, 0, 0), (jobs.step == 1) & ~jobs.done
        copy_where(is_due, gain, self.first_gain)
        copy_where(is_due, (gain / jobs.gap).nan_to_num(1, 1, 1).clamp_min(1), self.scale)
        return (self.scale * gap).maximum(UNSEEN_SHARE * self.first_gain)

    def _is_hopeless(self, jobs: JobProgress, loss: Tensor) -> Tensor:
        return super()._is_hopeless(jobs, loss) & (jobs.step > 0)  # once the scale is known


@dataclass(frozen=True)
class RegionSchedule:
    """A region that is wider than the threat's at first, and shrinks to it as a rule says.

    Attributes:
        final: The threat's own feasible inputs.
        radii: ``[B, steps]``, in multiples of eps.
    """

    final: FeasibleBatch
    radii: Tensor

    def is_final(self, state: State) -> Tensor:
        """Flag the jobs whose points are feasible for the threat."""
        return at_step(self.radii, state.step) == 1

    def advance(self, state: State, running: Tensor) -> None:
        """Give each job the region of its next step, and pull its point inside."""
        assign(state.feasible, self.final.widened(at_step(self.radii, state.step)[:, None]))
        copy_where(running, state.feasible.region.pull_inside(state.point), state.point)


@dataclass(frozen=True)
class Distortion:
    """An observer of how steady the gradient's signs are (Tsiligkaridis and Roberts, 2021).

    Attributes:
        signs: The direction's signs, mixed as the vertices are.
        support: Their absolute values, mixed in the same way.
    """

    signs: Tensor
    support: Tensor

    def observe(self, direction: Tensor, step_size: Tensor) -> None:
        """Mix in one step's signs."""
        signs = direction.sign()
        self.signs.lerp_(signs, step_size)
        self.support.lerp_(signs.abs_(), step_size)

    def value(self) -> Tensor:
        """Return 1 where no sign ever changed, and less the more they did."""
        ratio: Tensor = vector_norm(self.signs, dim=1) / vector_norm(self.support, dim=1)
        return ratio.nan_to_num(0.0)


@dataclass(frozen=True)
class FrankWolfeState(State):
    """The state of Frank-Wolfe jobs.

    Attributes:
        direction: The running mean of the gradients.
        gap: What is left to gain, by the last step's linear model.
        has_gradient: The direction was not zero at some step.
        not_finite: It held NaN or infinity at some step.
        hull: The jobs' course in a region that limits which pixels change, or else None.
    """

    objective: Objective
    rule: RuleState
    stopping: StoppingRule
    direction: Tensor
    gap: Tensor
    has_gradient: Tensor
    not_finite: Tensor
    regions: RegionSchedule | None
    distortion: Distortion | None
    hull: Hull | None


@dataclass(frozen=True)
class FrankWolfeMeasures:
    """What Frank-Wolfe jobs report.

    Attributes:
        gap: What was left to gain at the last step.
        no_gradient: The gradient was zero at every step, or not finite at some.
        distortion: How steady its signs were, or NaN if that was not observed.
    """

    gap: Tensor
    no_gradient: Tensor
    distortion: Tensor


@dataclass(frozen=True, kw_only=True)
class FrankWolfe(Search[FrankWolfeState]):
    """Frank-Wolfe ascent: each step moves towards the vertex that the gradient points at.

    In L0 and for a patch, a ``Hull`` takes the place of the rule and the momentum.

    Attributes:
        objective: What to maximise.
        rule: How far to move.
        stopping: When a job ends early.
        momentum: The weight of the earlier gradients in the direction.
        observes_distortion: Whether to measure how steady the gradient's signs are.
    """

    objective: Objective = field(default_factory=TargetMargin)
    rule: StepRule = field(default_factory=Linear)
    stopping: StoppingRule = field(default_factory=GapRule)
    momentum: float = 0.0
    observes_distortion: bool = False

    has_gradient = True

    @property
    def ends_early(self) -> bool:
        return self.stopping.ends_early

    def shared_part(self) -> "FrankWolfe":
        shared = replace(self, objective=self.objective.shared_part())
        return replace(shared, steps=0, rule=Linear()) if type(self.rule) is Linear else shared

    def start(self, state: State) -> FrankWolfeState:
        point, zeros, regions = state.point, state.feasible.space.origin(len(state.point)), None
        hull = Hull.start(state) if isinstance(state.feasible.region, PixelRegion) else None
        if hull is None and (radii := self.rule.radii(self.steps)):
            regions = RegionSchedule(state.feasible, per_step(radii, point))
            state = replace(state, feasible=state.feasible.widened(radii[0]))
        return FrankWolfeState(
            **state.shared(),
            objective=self.objective.start(state, point.dtype),
            rule=self.rule.start(self.steps, point),
            stopping=self.stopping.start(point, self.surrogates),
            direction=zeros,
            gap=per_job(0, point),
            has_gradient=torch.zeros_like(state.done),
            not_finite=torch.zeros_like(state.done),
            regions=regions,
            distortion=Distortion(zeros, zeros) if self.observes_distortion else None,
            hull=hull,
        )

    def propose(self, state: FrankWolfeState) -> Tensor:
        return state.point[None]

    def inputs(self, state: FrankWolfeState, points: Tensor) -> Tensor:
        if state.hull is None:
            return state.feasible.inputs(points)
        return unrounded(state.feasible).inputs(points)

    def losses(self, state: FrankWolfeState, logits: Tensor) -> Tensor:
        return state.objective.values(state, logits)[:, None]

    def update(self, state: FrankWolfeState, points: Tensor, response: Response) -> None:
        logits, running = response.logits[0], ~state.done
        loss = self.losses(state, logits)[:, 0].to(state.gap.dtype)
        if state.hull is not None:
            self._update_in_hull(state, state.hull, points, response, loss)
            return
        is_feasible = None if state.regions is None else state.regions.is_final(state)
        if self.ends_early:
            state.observe(points, response, is_feasible)

        step_size, gap = self.step(state, loss, response.gradients[0], running)

        gap = state.stopping.promised_gain(state, loss, gap)
        copy_where(running, gap, state.gap)
        state.objective.advance(state, logits, step_size, gap)
        if state.distortion is not None:
            state.distortion.observe(state.direction, step_size[:, None])
        state.count_step(self._is_finished(state, loss, is_feasible) if self.ends_early else None)
        if state.regions is not None:
            state.regions.advance(state, running)

    def step(
        self, state: FrankWolfeState, loss: Tensor, gradient: Tensor, running: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take one Frank-Wolfe step for each running job, and return its size and its gap."""
        update_momentum(state.direction, gradient, self.momentum, state.step)
        self._check_direction(state, running)
        step_size = state.rule.advance(state, loss) * running  # it may return to the best point
        gap = frank_wolfe_step(
            state.feasible.region, state.point, state.direction, step_size[:, None]
        )
        assert gap is not None
        return step_size, gap

    def _update_in_hull(
        self, state: FrankWolfeState, hull: Hull, points: Tensor, response: Response, loss: Tensor
    ) -> None:
        running, merit = ~state.done, loss
        if self.ends_early:
            state.observe(points, response, hull.is_member)
            # An objective may change from step to step, so members are compared by their margins.
            aimed = response.margins[0].gather(1, state.target.clamp_min(0)).amin(1)
            merit = response.margin[0].where(state.target[:, 0] < 0, aimed).to(loss.dtype)
        # The gap at a member says little, and nor does that at the hull's first, random point.
        may_give_up = ~hull.is_member & (state.step > 2)
        state.direction.copy_(response.gradients[0])
        self._check_direction(state, running)

        step_size, gap = hull.advance(state, state.direction, merit)

        state.objective.advance(state, response.logits[0], step_size, gap)
        if state.distortion is not None:
            state.distortion.observe(state.direction, (step_size * running)[:, None])
        copy_where(running, gap, state.gap)
        finished = state.fooled | (may_give_up & state.stopping.is_finished(state, loss))
        # The gap that a job reports counts from its best member.
        copy_where(running, (merit + gap - hull.leader.merit).clamp_min(0), state.gap)
        state.count_step(finished if self.ends_early else None)

    def _check_direction(self, state: FrankWolfeState, running: Tensor) -> None:
        length = vector_norm(state.direction, dim=1)
        is_finite = length < torch.inf
        state.has_gradient.logical_or_((length > 0) & running)
        state.not_finite.logical_or_(running & ~is_finite)
        if not (state.feasible.region.may_wait and is_finite.all()):
            state.direction.nan_to_num_(0.0, 1.0, -1.0)

    def _is_finished(
        self, state: FrankWolfeState, loss: Tensor, is_feasible: Tensor | None
    ) -> Tensor:
        finished = state.stopping.is_finished(state, loss)
        if state.feasible.region.is_smooth:
            is_resting = (state.gap < RESTING_GAP * loss.abs()) & state.has_gradient
            # While the surrogates still smooth, the gradient will change under the job's feet.
            finished |= is_resting & (self.strength(state) == 0) if self.surrogates else is_resting
        return finished if is_feasible is None else finished & is_feasible

    def measures(self, state: FrankWolfeState) -> FrankWolfeMeasures:
        unobserved = torch.full_like(state.gap, torch.nan)
        return FrankWolfeMeasures(
            gap=state.gap,
            no_gradient=state.not_finite | ~state.has_gradient,
            distortion=unobserved if state.distortion is None else state.distortion.value(),
        )


def frank_wolfe_step(
    region: Region, point: Tensor, direction: Tensor, size: Tensor, *, measures_gap: bool = True
) -> Tensor | None:
    """Move each point towards the oracle's vertex, in place: ``x <- x + gamma (v - x)``.

    Args:
        region: Where the points may lie.
        point: ``[B, D]``, the points x.
        direction: The gradient or its running mean, for which v is the best member.
        size: ``[B, 1]``, the step size gamma.
        measures_gap: Whether to return the gap, ``<v - x, direction>``. Without it the step is
            one operation on the device, and not three.
    """
    vertex = region.vertex(direction, point)
    if not measures_gap:
        point.lerp_(vertex, size)
        return None
    move = vertex.sub_(point)
    point.addcmul_(move, size)
    gap: Tensor = vecdot(move, direction)
    return gap
