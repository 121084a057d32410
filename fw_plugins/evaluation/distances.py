"""The search over radii: how much nearer each sample's example can come.

It follows the ensemble at the largest radius, for a curve or for the smallest perturbation. Two
kinds of sweep take turns, each with a radius for each sample. The minimum-norm search shortens the
examples. Then the ensemble attacks below them, and whatever breaks there is shortened again. So
where the minimum-norm search has no gradient, or a bad one, the ensemble does its work.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.regions import NORM_TOLERANCE
from fw_plugins.core.rows import indices, select
from fw_plugins.engine.jobs import Outcome
from fw_plugins.evaluation.doubts import doubts
from fw_plugins.evaluation.estimates import slack
from fw_plugins.evaluation.evidence import Evidence, highest
from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.radii import Radii
from fw_plugins.evaluation.stage import Stage, call, once, run_jobs
from fw_plugins.evaluation.surrogate_methods import find_obstacles
from fw_plugins.evaluation.sweep import Ledger, Sweep, Work, first_evidence
from fw_plugins.evaluation.targets import linearize, measure_random_moves
from fw_plugins.models.bpda.rules import BLOCKING
from fw_plugins.models.model import FLOAT_NOISE, Model
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.minimum_norm import MinimumNorm
from fw_plugins.search.search import Jobs, Start

STAGE = "smallest perturbation"
# On so many samples the smoothed gradient competes with the plain one, and must win this share.
COMPARED, CLEAR_WIN = 16, 0.75
# The key that sets the choice of those samples apart from the searches' random numbers.
DRAW = -6

Policy = Callable[[Evidence, Plan], Stage[None]]


@dataclass(frozen=True)
class Budget:
    """The settings of one run of the minimum-norm search."""

    start: Start
    steps: int
    first_size: float


FROM_CLEAN = Budget("clean", 6, 0.5)
BY_TARGET = Budget("clean", 10, 0.5)
FROM_EXAMPLE = Budget("best", 20, 1.0)
POLISH = Budget("best", 12, 0.25)


@dataclass(kw_only=True)
class SweepRecord:
    """The sweep that is under way."""

    radius: Tensor
    """Each sample's radius in it, or 0 for a sample that takes no part."""
    evidence: Evidence
    verifier: Verifier | None = None
    """The ensemble's verdicts at that radius. The minimum-norm search needs none of its own."""


@dataclass(kw_only=True)
class RadiusRecord:
    """What the search over radii has found so far, besides the nearest examples."""

    robust_up_to: Tensor
    """The largest radius at which the ensemble has failed on each sample, or 0."""
    breaks: Tensor
    """How often the ensemble has broken each sample below its nearest example."""
    doubted: Tensor
    """The samples on which the minimum-norm search is not taken at its word, even for speed."""
    is_new: Tensor
    """The samples whose nearest example has not been refined yet."""
    is_rough: bool = False
    doubts: dict[Doubt, int] = field(default_factory=dict)
    sweep: SweepRecord | None = None
    finished: list[str] = field(default_factory=list)
    """The sweeps that have ended, which a resumed run skips."""

    @classmethod
    def before_any_search(cls, robust_up_to: Tensor, doubted: Tensor) -> "RadiusRecord":
        """Return the record for samples that are known to withstand these radii."""
        breaks = torch.zeros_like(robust_up_to, dtype=torch.long)
        is_new = torch.zeros_like(doubted)
        return cls(robust_up_to=robust_up_to, breaks=breaks, doubted=doubted, is_new=is_new)


def search_radii(search: "RadiusSearch") -> Work[None]:
    """Bring each sample's example as near as the radii of interest ask for."""
    if search.can_shorten:
        yield from search.shorten(shorten_from_clean, search.unsettled())
        yield from search.shorten(shorten_by_target, search.unsettled())
    while True:
        if search.can_shorten:
            yield from search.shorten(shorten_from_example, search.record.is_new)
            yield from search.shorten(polish, search.record.is_new)
        radius = search.radii_to_attack()
        if not radius.any():
            return
        yield from search.attack_below(radius)


@once
def shorten_from_clean(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Find a first distance by a short search from the clean input."""
    yield from find_obstacles(evidence, plan)
    yield from _shorten(evidence, plan, FROM_CLEAN, indices(evidence.unbroken))


@once
def shorten_by_target(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Search towards each target that its gap cannot rule out within the distance found so far.

    The nearest target goes first, so that its example cuts the search for the others short.
    """
    yield from measure_random_moves(evidence, plan)
    yield from _linearize_every_target(evidence, plan)
    yield from find_obstacles(evidence, plan)
    yield from _try_smoothing(evidence, plan)
    linear = evidence.linear
    while True:
        allowed = slack(evidence, plan)
        is_open = (linear.margin + allowed[:, None] * linear.gap > 0) | evidence.suspect[:, None]
        is_open &= linear.margin.isfinite() & evidence.unbroken[:, None] & ~evidence.attacked
        if not is_open.any():
            return
        nearest = evidence.ranked((linear.gap / -linear.margin).where(is_open, torch.nan), 1)
        samples = indices(is_open.any(1))
        aim = nearest[samples, 0], allowed[samples]
        yield from _shorten(evidence, plan, BY_TARGET, samples, aim, smooths=_is_rough(evidence))
        evidence.attacked[samples, aim[0]] = True


@once
def shorten_from_example(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Go on from the nearest example with smoothed ReLUs, which find a better basin."""
    yield from find_obstacles(evidence, plan)
    yield from _shorten(evidence, plan, FROM_EXAMPLE, indices(evidence.unbroken), smooths=True)


@once
def polish(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Finish the nearest example with short steps along the true gradient."""
    yield from find_obstacles(evidence, plan)
    yield from _shorten(evidence, plan, POLISH, indices(evidence.unbroken))


@once
def _linearize_every_target(evidence: Evidence, plan: Plan) -> Stage[None]:
    yield from linearize(evidence, plan, every_target=True)


@once
def _try_smoothing(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Repeat the first search with smoothed ReLUs, which help only on rough models."""
    if "relu" in evidence.obstacles:
        samples = indices(highest(derive(evidence.seeds, DRAW), evidence.unbroken, COMPARED))
        outcome = yield from _shorten(evidence, plan, FROM_CLEAN, samples, smooths=True)
        if outcome is not None:
            evidence.of("smoothed").add_gains(0, samples, outcome.fooled.float())


def _is_rough(evidence: Evidence) -> bool:
    return bool(evidence.of("smoothed").gain(0).nanmean() > CLEAR_WIN)


def _shorten(
    evidence: Evidence,
    plan: Plan,
    budget: Budget,
    samples: Tensor,
    aim: tuple[Tensor, Tensor] | tuple[()] = (),
    *,
    smooths: bool = False,
) -> Stage[Outcome | None]:
    """Run the minimum-norm search. ``aim`` gives each job a target, and the slack for its gap."""
    # The other surrogates give a gradient other units than the scores.
    kinds = BLOCKING | {"relu"} if smooths else BLOCKING
    traits = evidence.traits
    search = MinimumNorm(
        steps=budget.steps,
        first_size=budget.first_size,
        momentum=plan.momentum,
        surrogates=kinds & frozenset(evidence.obstacles),
        noise=traits.noise,
        accepts_thin=traits.draws == 1 and traits.noise <= FLOAT_NOISE,
    )
    jobs = Jobs.of(search, budget.start, samples, evidence.seeds[samples], *aim)
    return (yield from run_jobs(STAGE, jobs))


@dataclass(kw_only=True)
class RadiusSearch:
    """The sweeps of the search over radii, for one chunk."""

    model: Model
    problem: Problem
    """The samples within the largest radius."""
    nearest: Verifier
    """Each sample's nearest example."""
    ledger: Ledger
    record: RadiusRecord
    radii: Radii
    plan: Plan
    policy: Policy
    """The ensemble, which attacks below the examples."""
    seeds: Tensor
    clean_margin: Tensor
    one_radius_at_a_time: bool = False
    """An outside attack in the ensemble knows only one radius for all samples."""

    @property
    def can_shorten(self) -> bool:
        """Whether the minimum-norm search applies. It follows one margin alone."""
        return not self.problem.goal.is_joint

    def unsettled(self) -> Tensor:
        """Return a mask of the samples for which a nearer example would change the answer."""
        # In the widest ball the ensemble may miss what lies near, so for distances all take part.
        return self._has_room() | self.radii.is_exact

    def radii_to_attack(self) -> Tensor:
        """Return the radius at which the ensemble meets each sample next, or 0."""
        record = self.record
        if record.sweep is not None:
            return record.sweep.radius
        is_due = self._has_room()
        if self.radii.is_exact and self.can_shorten and not self.plan.checks_distances:
            is_due &= record.doubted
        radius = self.radii.next(self._broken_at(), record.robust_up_to, record.breaks)
        radius = radius.where(is_due, 0.0)
        return radius * (radius == radius.max()) if self.one_radius_at_a_time else radius

    def shorten(self, stage: Policy, samples: Tensor) -> Work[None]:
        """Run a stage of the minimum-norm search on a mask of samples, as far as their examples."""
        record = self.record
        if stage.__name__ in record.finished:
            return
        if record.sweep is None:
            largest = self.problem.feasible.eps.flatten(1).amax(1).cpu().double()
            radius = self.nearest.distance.double().where(self.nearest.broken, largest) * samples
            record.sweep = SweepRecord(radius=radius, evidence=self._first_evidence(radius))
        radius, evidence = record.sweep.radius, record.sweep.evidence
        if evidence.unbroken.any():
            problem = _within(self.problem, radius)
            sweep = _Shortening(self.model, problem, self.nearest, evidence, self.ledger, radius)
            yield from sweep.run(stage(evidence, self.plan))
        record.doubted |= evidence.suspect & evidence.unbroken
        if stage is shorten_by_target:
            record.is_rough |= _is_rough(evidence) or bool(evidence.suspect.all())
            led_nowhere = [finder != STAGE for finder in self.ledger.broken_by]
            record.doubted |= torch.tensor(led_nowhere, device="cpu")
            # A curve needs no fine distances, since the ensemble decides at each of its radii.
            record.is_new = self._has_room() & self.radii.is_exact
        record.finished.append(stage.__name__)
        self._end_sweep()

    def attack_below(self, radius: Tensor) -> Work[None]:
        """Run the ensemble at a radius for each sample, from its nearest example pulled inside."""
        record, problem = self.record, _within(self.problem, radius)
        if record.sweep is None:
            evidence = self._first_evidence(radius)
            # A radius of less than one level of a grid leaves nothing to search.
            for samples in indices(evidence.unbroken).split(self.model.batch_size):
                batch = problem.feasible.batch(samples)
                evidence.unbroken[samples] = (batch.floor < batch.ceiling).any(1).cpu()
            verifier = replace(Verifier.empty(problem), margin=self.clean_margin.clone())
            record.sweep = SweepRecord(radius=radius, evidence=evidence, verifier=verifier)
        evidence, plan = record.sweep.evidence, self._plan_below()
        below = record.sweep.verifier
        assert below is not None
        sweep = Sweep(self.model, problem, below, evidence, self.ledger)
        yield from sweep.run(self._pull_examples_inside(evidence))
        yield from sweep.run(self.policy(evidence, plan))

        broken = below.broken
        found = doubts(evidence, plan)
        if BLOCKING.intersection(evidence.obstacles) and STAGE in self.ledger.broken_by:
            # The surrogates led to these examples. Just short of a step they can gain nothing more.
            del found["stepped scores"]
        record.doubts = dict(Counter(record.doubts) | found)
        record.robust_up_to = radius.where((radius > 0) & ~broken, record.robust_up_to)
        record.breaks += broken
        record.doubted |= broken | evidence.suspect
        _keep_nearer(self.nearest, below)
        self._end_sweep()
        # The minimum-norm search needs every draw to agree, so it cannot better a majority.
        record.is_new = broken & self._has_room() & (not self.model.randomised)
        record.finished = [shorten_from_clean.__name__, shorten_by_target.__name__]

    def _pull_examples_inside(self, evidence: Evidence) -> Stage[None]:
        def verify(model: Model, problem: Problem, verifier: Verifier) -> None:
            for samples in indices(evidence.unbroken).split(model.batch_size):
                points = self.nearest.points(problem.feasible.batch(samples), samples)
                verifier.verify(model, problem, samples, points)

        if evidence.unbroken.any() and not evidence.finished:
            yield from call(STAGE, verify)
            evidence.finished.append("pull_examples_inside")

    def _plan_below(self) -> Plan:
        # Here every call is close, and so any gain would seem large beside the shortfalls.
        plan = replace(self.plan, telling_shortfall=torch.inf)
        if plan.audited_share == 1:
            return plan
        plan = plan.without_audit()  # an audit bounds only the figure at the largest radius
        if self.radii.is_exact or not self.record.is_rough:  # Square must earn its rounds
            return replace(plan, carried_roughness=0.0)
        return plan

    def _first_evidence(self, radius: Tensor) -> Evidence:
        return first_evidence(self.model, self.problem, self.seeds, radius > 0, self.clean_margin)

    def _end_sweep(self) -> None:
        record = self.record
        # An example within a radius at which the ensemble failed shows that failure to be wrong.
        record.robust_up_to = record.robust_up_to.where(
            record.robust_up_to < self._broken_at(), 0.0
        )
        record.sweep = None

    def _broken_at(self) -> Tensor:
        return broken_at(self.nearest, self.problem.feasible.space.slack)

    def _has_room(self) -> Tensor:
        """Return the broken samples with an untried radius of interest below their example."""
        highest_below = self.radii.highest(self._broken_at())
        return self.nearest.broken & (highest_below > self.record.robust_up_to)


def broken_at(verifier: Verifier, rounding: float) -> Tensor:
    """Return the least radius within which each example is admitted, or else infinity."""
    distance = verifier.distance.double() - rounding
    return (distance / (1 + 1.1 * NORM_TOLERANCE)).where(verifier.broken, torch.inf)


@dataclass
class _Shortening(Sweep):
    """A sweep that keeps the nearest example, and whose balls shrink to what it has found."""

    radius: Tensor

    def booked_as(self, name: str) -> str:
        return STAGE

    def verify(self, samples: Tensor, points: Tensor) -> Tensor:
        found = Verifier.empty(self.problem)
        found.verify(self.model, self.problem, samples, points)
        is_nearer = _keep_nearer(self.verifier, found)
        self.radius[is_nearer] = self.verifier.distance[is_nearer].double()
        self.problem = _within(self.problem, self.radius)
        return is_nearer[samples]

    def update_evidence(self) -> None:
        """Leave every sample under attack, since an example does not end this search."""


def _within(problem: Problem, radius: Tensor) -> Problem:
    return replace(problem, feasible=problem.feasible.with_radius(radius))


def _keep_nearer(nearest: Verifier, found: Verifier) -> Tensor:
    """Take over the examples that are nearer than those known, and return a mask of them."""
    is_nearer = found.broken & (~nearest.broken | (found.distance < nearest.distance))
    nearest.adopt(indices(is_nearer), select(found, indices(is_nearer)))
    return is_nearer
