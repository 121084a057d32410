"""The search over radii: how much nearer each sample's example can come.

It follows the ensemble at the largest radius, for a curve or for the smallest perturbation. Two
kinds of sweep take turns, each with a radius for each sample. The minimum-norm search shortens the
examples. Then the ensemble attacks below them, and whatever breaks there is shortened again. So
where the minimum-norm search has no gradient, or a bad one, the ensemble does its work.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from fw_plugins.core.regions import NORM_TOLERANCE
from fw_plugins.core.regions.region import Region
from fw_plugins.core.rows import indices, select
from fw_plugins.engine.jobs import Submission
from fw_plugins.evaluation.distances.shortening import (
    STAGE,
    TOLERANCE,
    polish,
    shorten_by_restarts,
    shorten_by_target,
    shorten_from_clean,
    shorten_from_example,
)
from fw_plugins.evaluation.ensemble.evidence import DistanceRecord, Evidence
from fw_plugins.evaluation.ensemble.finding_counts import count_findings
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Policy, Stage, call
from fw_plugins.evaluation.ensemble.sweep import Ledger, Sweep, Work, first_evidence
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.models.model import BLOCKING, Model
from fw_plugins.problem.verifier import Problem, Verifier

# Restarts may stray this many times as far as the nearest example, and come back from there.
RESTART_REACH = 4.0


class Radii(ABC):
    """The radii of interest below the largest: those of a curve, or all of them."""

    is_exact: ClassVar[bool] = False
    """The distances themselves are wanted, and not only their place among some radii."""

    @abstractmethod
    def highest(self, broken_at: Tensor) -> Tensor:
        """The largest radius of interest below the one at which a sample was broken, or 0."""

    @abstractmethod
    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        """The next radius for samples that the ensemble has broken ``breaks`` times so far."""

    def count_below(self, broken_at: Tensor) -> Tensor:
        """How many of a curve's smaller radii lie below that one."""
        return torch.zeros_like(broken_at, dtype=torch.long)


@dataclass(frozen=True)
class Listed(Radii):
    """From the top down, since a sample that is unbroken at one radius is so at all below it."""

    radii: tuple[float, ...]

    def highest(self, broken_at: Tensor) -> Tensor:
        return broken_at.new_tensor([0, *self.radii])[self.count_below(broken_at)]

    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        return self.highest(broken_at)

    def count_below(self, broken_at: Tensor) -> Tensor:
        return (broken_at.new_tensor(self.radii) < broken_at[:, None]).sum(1)


@dataclass(frozen=True)
class Bisected(Radii):
    """Just below the example, then in growing strides while it still breaks, then by halves."""

    kind: type[Region]

    is_exact = True

    def highest(self, broken_at: Tensor) -> Tensor:
        return self.kind.rounded_down(broken_at * (1 - TOLERANCE))

    def next(self, broken_at: Tensor, robust_up_to: Tensor, breaks: Tensor) -> Tensor:
        stride = (TOLERANCE * 2.0 ** (breaks - 1).clamp_min(0)).clamp_max(0.5)
        halfway = (robust_up_to + broken_at) / 2
        radius = (broken_at * (1 - stride)).maximum(halfway).minimum(self.highest(broken_at))
        return self.kind.rounded_down(radius).maximum(robust_up_to + self.kind.radius_step)


@dataclass(kw_only=True)
class SweepRecord:
    """The sweep that is under way."""

    evidence: Evidence
    radius: Tensor | None = None
    """The radius at which the ensemble attacks each sample, or 0 for one that takes no part."""
    verifier: Verifier | None = None
    """The ensemble's verdicts at that radius. The minimum-norm search needs none of its own."""


@dataclass(kw_only=True)
class RadiusRecord:
    """What the search over radii has found so far, besides the nearest examples."""

    robust_up_to: Tensor
    """The largest radius at which the ensemble has failed on each sample, or 0."""
    breaks: Tensor
    """How often the ensemble has broken each sample below its nearest example."""
    suspect: Tensor
    """The samples whose gradient is suspect, or has led the minimum-norm search nowhere."""
    refined_at: Tensor
    """The distance at which each sample's example was last refined, or infinity."""
    finding_counts: dict[FindingKind, int] = field(default_factory=dict)
    sweep: SweepRecord | None = None
    attacks: int = 0
    """How often the ensemble has attacked below the examples."""
    finished: list[str] = field(default_factory=list)
    """The sweeps that have ended, which a resumed run skips."""

    @classmethod
    def before_any_search(cls, robust_up_to: Tensor, suspect: Tensor) -> "RadiusRecord":
        """Return the record for samples that are known to be unbroken at these radii."""
        breaks = torch.zeros_like(robust_up_to, dtype=torch.long)
        never = torch.full_like(robust_up_to, torch.inf, dtype=torch.float32)
        return cls(robust_up_to=robust_up_to, breaks=breaks, suspect=suspect, refined_at=never)


def search_radii(search: "RadiusSearch") -> Work[None]:
    """Bring each sample's example as near as the radii of interest ask for."""
    if search.can_shorten:
        yield from search.shorten(shorten_from_clean, search.unsettled())
        # On a smooth model's curve, the ensemble tries the other targets for less.
        if search.radii.is_exact or not search.is_smooth:
            yield from search.shorten(shorten_by_target, search.unsettled())
    # A curve needs no fine distances, since the ensemble decides at each of its radii.
    if search.can_shorten and search.radii.is_exact:
        yield from search.refine("first")
        if not search.model.randomised:
            yield from search.shorten(shorten_by_restarts, search.unsettled(), RESTART_REACH)
            yield from search.refine("restarted")
    while True:
        yield from search.refine(f"below {search.record.attacks}")
        radius = search.radii_to_attack()
        if not radius.any():
            return
        yield from search.attack_below(radius)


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
    attack: Callable[[Sweep, Plan], Work[None]]
    """Runs the ensemble, which attacks below the examples."""
    seeds: Tensor
    clean_margin: Tensor
    is_smooth: bool = False
    """The ensemble has found nothing at the largest radius that puts the gradient in doubt."""
    one_radius_at_a_time: bool = False
    """An outside attack in the ensemble knows only one radius for all samples."""

    @property
    def can_shorten(self) -> bool:
        """Whether the minimum-norm search applies. It follows one margin to its zero."""
        return self.problem.goal.margin_decides and not self.problem.goal.is_joint

    def unsettled(self) -> Tensor:
        """Return a mask of the samples for which a nearer example would change the answer."""
        # In the widest ball the ensemble may miss what lies near, so for distances all take part.
        return self._has_room() | (self.nearest.open & self.radii.is_exact)

    def radii_to_attack(self) -> Tensor:
        """Return the radius at which the ensemble meets each sample next, or 0."""
        record = self.record
        if record.sweep is not None and record.sweep.radius is not None:
            return record.sweep.radius
        is_due = self._has_room()
        if self.radii.is_exact and self.can_shorten and not self.plan.checks_distances:
            is_due &= record.suspect | (record.breaks > 0)
        radius = self.radii.next(self._broken_at(), record.robust_up_to, record.breaks)
        radius = radius.where(is_due, 0.0)
        return radius * (radius == radius.max()) if self.one_radius_at_a_time else radius

    def shorten(
        self, stage: Policy, samples: Tensor, reach: float = 1.0, occasion: str = ""
    ) -> Work[None]:
        """Run a stage of the minimum-norm search, unless it has run before.

        Args:
            stage: The stage.
            samples: A mask of the samples to run it on.
            reach: Each sample's ball reaches this many times as far as its nearest example.
            occasion: What tells this run of the stage from any other.
        """
        record, name = self.record, f"{stage.__name__} {occasion}"
        if name in record.finished:
            return
        if record.sweep is None:
            evidence = self._first_evidence(samples)
            unknown = torch.full_like(evidence.reached, torch.inf)
            evidence.distances = DistanceRecord(nearest=_distances(self.nearest), by_target=unknown)
            record.sweep = SweepRecord(evidence=evidence)
        evidence = record.sweep.evidence
        if evidence.unbroken.any():
            sweep = _Shortening(
                self.model, self.problem, self.nearest, evidence, self.ledger, self.problem, reach
            )
            sweep.update_evidence()
            yield from sweep.run(stage(evidence, self.plan))
        record.suspect |= evidence.suspect & evidence.unbroken
        if stage is shorten_by_target:
            led_nowhere = [finder != STAGE for finder in self.ledger.broken_by]
            record.suspect |= torch.tensor(led_nowhere, device="cpu") & evidence.unbroken
        record.finished.append(name)
        self._end_sweep()

    def refine(self, occasion: str) -> Work[None]:
        """Shorten the examples that have come nearer since they were last refined.

        Args:
            occasion: The name under which a resumed run knows that this has been done.
        """
        record = self.record
        if occasion in record.finished or not self.can_shorten:
            return
        for stage in (shorten_from_example, polish):
            is_due = self._has_room() & (_distances(self.nearest) < record.refined_at)
            if self.model.randomised:  # the search needs every draw to agree, and not only most
                is_due &= record.breaks == 0
            if not self.radii.is_exact:
                is_due &= record.breaks > 0
            yield from self.shorten(stage, is_due, occasion=occasion)
        record.refined_at = _distances(self.nearest)
        record.finished.append(occasion)

    def attack_below(self, radius: Tensor) -> Work[None]:
        """Run the ensemble at a radius for each sample, from its nearest example pulled inside."""
        record, problem = self.record, _within(self.problem, radius)
        if record.sweep is None:
            evidence = self._first_evidence(radius > 0)
            # A radius of less than one level of a grid leaves nothing to search.
            for samples in indices(evidence.unbroken).split(self.model.batch_size):
                batch = problem.feasible.batch(samples)
                evidence.unbroken[samples] = (batch.floor < batch.ceiling).any(1).cpu()
            verifier = replace(
                Verifier.empty(problem, self.nearest.most_draws), margin=self.clean_margin.clone()
            )
            record.sweep = SweepRecord(radius=radius, evidence=evidence, verifier=verifier)
        evidence, plan = record.sweep.evidence, self._plan_below()
        below = record.sweep.verifier
        assert below is not None
        sweep = Sweep(self.model, problem, below, evidence, self.ledger)
        if not self.model.randomised:  # whose verdicts are taken once, when its search has ended
            yield from sweep.run(self._pull_examples_inside(evidence))
        yield from self.attack(sweep, plan)

        broken = below.broken
        found = count_findings(evidence, plan)
        if BLOCKING.intersection(evidence.obstacles) and STAGE in self.ledger.broken_by:
            # The surrogates led to these examples. Just short of a step they can gain nothing more.
            del found["stepped scores"]
        record.finding_counts = dict(Counter(record.finding_counts) | found)
        record.robust_up_to = radius.where((radius > 0) & ~broken, record.robust_up_to)
        record.breaks += broken
        record.suspect |= evidence.suspect & (radius > 0)
        _keep_nearer(self.nearest, below)
        self._end_sweep()
        record.attacks += 1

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
        if plan.audited_bound == 0:
            return plan
        plan = plan.without_audit()  # an audit bounds only the figure at the largest radius
        if not self.radii.is_exact:
            # On a smooth model, later rounds would add a hair's breadth at most.
            return replace(plan, rounds=1, local_searches=()) if self.is_smooth else plan
        # Just below a distance every method would go to its last round, for a hair's breadth.
        # That is worth it only where the minimum-norm search, which tries every target, has failed.
        suspect = self.record.suspect[self._has_room()].float().mean()
        if self.can_shorten and suspect < 1 / 3:
            plan = replace(plan, rounds=1, targets=plan.likeliest_targets)
        return replace(plan, carried_roughness=0.0)

    def _first_evidence(self, samples: Tensor) -> Evidence:
        return first_evidence(self.model, self.problem, self.seeds, samples, self.clean_margin)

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
    """A sweep that keeps the nearest example, and whose balls shrink with what it finds."""

    widest: Problem
    reach: float

    def booked_as(self, name: str) -> str:
        return STAGE

    def verify_claims(self, names: list[str], submissions: list[Submission]) -> None:
        assert self.evidence.distances is not None
        by_target = self.evidence.distances.by_target
        for submission in submissions:
            rows, found = indices(submission.ranks.isposinf()), Verifier.empty(self.problem)
            with self.ledger.charging(STAGE, self.model):
                points = select(submission.points, rows)
                found.verify(self.model, self.problem, submission.samples[rows], points)
            self.ledger.credit(STAGE, indices(_keep_nearer(self.verifier, found)))
            samples, targets = submission.jobs.sample, submission.jobs.target[:, 0]
            place = samples[targets >= 0], targets[targets >= 0]
            by_target[place] = by_target[place].minimum(_distances(found)[place[0]])

    def update_evidence(self) -> None:
        """Shrink the balls. Every sample stays under attack, since an example ends nothing here."""
        assert self.evidence.distances is not None
        self.evidence.distances.nearest = nearest = _distances(self.verifier)
        largest = self.widest.feasible.eps.flatten(1).amax(1).cpu().double()
        radius = (self.reach * nearest.double()).minimum(largest) * self.evidence.unbroken
        self.problem = _within(self.widest, radius)


def _distances(verifier: Verifier) -> Tensor:
    return verifier.distance.where(verifier.broken, torch.inf)


def _within(problem: Problem, radius: Tensor) -> Problem:
    return replace(problem, feasible=problem.feasible.with_radius(radius))


def _keep_nearer(nearest: Verifier, found: Verifier) -> Tensor:
    """Take over the examples that are nearer than those known, and return a mask of them."""
    is_nearer = found.broken & (~nearest.broken | (found.distance < nearest.distance))
    nearest.adopt(indices(is_nearer), select(found, indices(is_nearer)))
    return is_nearer
