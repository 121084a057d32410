"""What a stage is: a generator that asks for rounds of work, and is sent their outcomes.

A generator cannot be saved. So a stage writes to the evidence only once an outcome has come back,
and chooses its next round from the evidence alone. Started again on saved evidence, it goes on
where it was.

A sweep carries out what the stages ask for, on one chunk within one feasible set.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.regions.pixels import PixelRegion
from fw_plugins.core.rows import indices
from fw_plugins.engine.jobs import Outcome, Submission, best_claims
from fw_plugins.evaluation.ensemble.evidence import Evidence, ProblemTraits
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.result.records import Cost
from fw_plugins.models.isolation import reseed
from fw_plugins.models.model import Model
from fw_plugins.problem.feasible_set import FloatGrid
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs

T = TypeVar("T")


@dataclass(frozen=True)
class Round:
    """Tables of jobs that run side by side, each with the name that its cost is booked under."""

    tables: list[tuple[str, Jobs]]


@dataclass(frozen=True)
class Call:
    """Work with a loop of its own, such as a solver, and the name to book its cost under."""

    name: str
    function: Callable[[Model, Problem, Verifier], Any]


Stage = Generator[Round | Call, Any, T]

Policy = Callable[[Evidence, Plan], Stage[None]]
"""A sequence of stages, which attacks one chunk at one radius."""


def run_side_by_side(tables: list[tuple[str, Jobs]]) -> Stage[list[Outcome | None]]:
    """Run tables of jobs. The outcome of one that needs a gradient is None if there is none."""
    outcomes: list[Outcome | None] = yield Round(tables)
    return outcomes


def run_jobs(name: str, jobs: Jobs) -> Stage[Outcome | None]:
    """Run one table of jobs."""
    (outcome,) = yield from run_side_by_side([(name, jobs)])
    return outcome


def call(name: str, function: Callable[[Model, Problem, Verifier], T]) -> Stage[T]:
    """Hand the model, the problem and the verifier to a function, and return its result."""
    result: T = yield Call(name, function)
    return result


def once(stage: Callable[[Evidence, Plan], Stage[None]]) -> Callable[[Evidence, Plan], Stage[None]]:
    """Skip a stage if no sample is left, or if the evidence shows that it has ended before."""

    @wraps(stage)
    def unless_finished(evidence: Evidence, plan: Plan) -> Stage[None]:
        if evidence.unbroken.any() and stage.__name__ not in evidence.finished:
            yield from stage(evidence, plan)
            evidence.finished.append(stage.__name__)

    return unless_finished


Work = Generator[list[Submission], None, T]
"""A generator that hands jobs to the engine, and is resumed once they have ended.

Whenever it rests, its records are whole and may be saved.
"""


@dataclass
class Ledger:
    """A chunk's account, over all its sweeps."""

    broken_by: list[str | None]
    """The stage that found each sample's example."""
    costs: dict[str, Cost] = field(default_factory=dict)
    rounds: int = 0
    first_broken_by: dict[int, str] = field(default_factory=dict)
    """For the samples whose example has since been replaced, the stage that found the first."""

    def charge(self, stage: str, cost: Cost) -> None:
        """Add to a stage's cost. A stage that never calls the model stays out of the account."""
        if cost.passes:
            self.costs[stage] = self.costs.get(stage, Cost()) + cost

    @contextmanager
    def charging(self, stage: str, model: Model) -> Iterator[None]:
        """Charge a stage with the passes and the time of a block."""
        passes, began = model.passes, time.perf_counter()
        yield
        self.charge(stage, Cost(model.passes - passes, time.perf_counter() - began))

    def credit(self, stage: str, samples: Tensor) -> None:
        """Name the stage that found the examples of some samples."""
        for sample in samples.tolist():
            if (earlier := self.broken_by[sample]) is not None:
                self.first_broken_by.setdefault(sample, earlier)
            self.broken_by[sample] = stage


@dataclass
class Sweep:
    """Runs a stage's jobs and calls, has their examples verified, and keeps the evidence true."""

    model: Model
    problem: Problem
    verifier: Verifier
    evidence: Evidence
    ledger: Ledger

    def run(self, stage: Stage[T]) -> Work[T]:
        """Carry out each request of a stage, and return the stage's result."""
        answer: Any = None
        while True:
            try:
                request = stage.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            if isinstance(request, Call):
                yield []  # a call may take long, so this is a chance to save
            if self.model.randomised or isinstance(request, Call):
                # So that a resumed run draws the same numbers.
                reseed(int(derive(self.evidence.seeds[0], self.ledger.rounds)), self.model.device)
            if isinstance(request, Call):
                answer = self._call(request)
            else:
                answer = yield from self._round(request)
            self.ledger.rounds += 1

    def _call(self, request: Call) -> Any:
        before = self.verifier.broken
        try:
            with self.ledger.charging(self.booked_as(request.name), self.model):
                return request.function(self.model, self.problem, self.verifier)
        finally:  # a call that runs out of memory is repeated, and its examples so far stay
            self.ledger.credit(request.name, indices(self.verifier.broken & ~before))
            self.update_evidence()

    def _round(self, request: Round) -> Work[list[Outcome | None]]:
        names = [self.booked_as(name) for name, _ in request.tables]
        submissions = [Submission(jobs, self.problem, self.verifier) for _, jobs in request.tables]
        yield submissions
        self.verify_claims(names, submissions)
        outcomes = [None if submission.error else submission.outcome for submission in submissions]
        for name, submission, outcome in zip(names, submissions, outcomes, strict=True):
            self.ledger.charge(name, Cost(submission.passes, submission.seconds))
            if outcome is not None:
                self.evidence.add_margins(
                    submission.jobs.sample, outcome.margins, outcome.undefined
                )
        self.update_evidence()
        return outcomes

    def booked_as(self, name: str) -> str:
        """Return the stage to charge for work that was asked for under ``name``."""
        return name

    def verify_claims(self, names: list[str], submissions: list[Submission]) -> None:
        """Hand the verifier each sample's best point, and credit the stages that broke some."""
        samples, points, owners = best_claims(submissions)
        before = self.verifier.broken[samples]
        with self.ledger.charging(names[0], self.model):
            self.verifier.verify(self.model, self.problem, samples, points)
        is_new = self.verifier.broken[samples] & ~before
        for number, name in enumerate(names):
            self.ledger.credit(name, samples[is_new & (owners == number)])

    def update_evidence(self) -> None:
        """Copy the verifier's verdicts, so that the stages leave settled samples alone."""
        self.evidence.unbroken &= self.verifier.open
        self.evidence.margin = self.verifier.margin.clone()
        self.evidence.undefined |= self.verifier.undefined


def first_evidence(
    model: Model, problem: Problem, seeds: Tensor, unbroken: Tensor, clean_margin: Tensor
) -> Evidence:
    """Return the evidence with which a sweep over the ``unbroken`` samples begins."""
    goal, space = problem.goal, problem.feasible.space
    traits = ProblemTraits(
        shape=list(space.shape),
        is_sparse=space.kind.is_sparse,
        has_budget=bool(space.kind.power),
        counts_pixels=issubclass(space.kind, PixelRegion),
        has_places=space.kind.has_places,
        has_ties=space.has_ties,
        draws=model.draws,
        obeys_seeds=model.traits.obeys_seeds,
        noise=model.exact_noise,
        returns_logits=model.traits.returns == "logits",
        has_surrogate=model.surrogate is not None,
        needed=goal.needed,
        is_joint=goal.is_joint,
        has_grid=space.grid != FloatGrid(space.low.dtype),
        is_curved=goal.is_curved,
        has_kink=goal.has_kink,
        wins_ties=goal.wins_ties if goal.has_own_scores else None,
    )
    return Evidence.before_any_search(traits, seeds, goal.candidates, unbroken, clean_margin)
