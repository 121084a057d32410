"""A sweep carries out what the stages ask for, on one chunk within one feasible set."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.regions.pixels import PixelRegion
from fw_plugins.core.rows import concatenate, indices, select
from fw_plugins.engine.jobs import Outcome, Submission, best_claims
from fw_plugins.evaluation.ensemble.evidence import Evidence, ProblemTraits
from fw_plugins.evaluation.ensemble.stage import Call, Stage
from fw_plugins.evaluation.result.records import Cost
from fw_plugins.models.isolation import reseed
from fw_plugins.models.model import Model
from fw_plugins.problem.feasible_set import FloatGrid
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs

T = TypeVar("T")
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
    limit: float = math.inf
    """The most passes of all stages together."""
    is_cut_short: bool = False
    """Whether a stage has asked for more than that, after which nothing more runs."""
    first_broken_by: dict[int, str] = field(default_factory=dict)
    """For the samples whose example has since been replaced, the stage that found the first."""

    @property
    def passes(self) -> int:
        """The passes of all stages."""
        return sum(cost.passes for cost in self.costs.values())

    @property
    def passes_left(self) -> float:
        """What the limit still allows."""
        return 0 if self.is_cut_short else self.limit - self.passes

    def charge(self, stage: str, cost: Cost) -> None:
        """Add to a stage's cost. A stage that never calls the model stays out of the account."""
        if cost.passes:
            self.costs[stage] = self.costs.get(stage, Cost()) + cost

    def add(self, stage: str, other: "Ledger") -> None:
        """Charge a stage with all of another account."""
        self.charge(stage, sum(other.costs.values(), Cost()))
        self.is_cut_short |= other.is_cut_short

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

    def run(self, stage: Stage[None]) -> Work[None]:
        """Carry out each request of a stage, as far as the limit on the passes allows."""
        answer: Any = None
        while not self.ledger.is_cut_short:
            try:
                request = stage.send(answer)
            except StopIteration:
                return
            if self.ledger.passes_left <= 0:
                self.ledger.is_cut_short = True
                return
            if isinstance(request, Call):
                yield []  # a call may take long, so this is a chance to save
            if self.model.randomised or isinstance(request, Call):
                # So that a resumed run draws the same numbers.
                reseed(int(derive(self.evidence.seeds[0], self.ledger.rounds)), self.model.device)
            if isinstance(request, Call):
                answer = self._call(request)
            else:
                answer = yield from self._within_limit(request.tables)
            self.ledger.rounds += 1

    def _call(self, request: Call) -> Any:
        before = self.verifier.broken
        try:
            with self.ledger.charging(self.booked_as(request.name), self.model):
                return request.function(self.model, self.problem, self.verifier)
        finally:  # a call that runs out of memory is repeated, and its examples so far stay
            self.ledger.credit(request.name, indices(self.verifier.broken & ~before))
            self.update_evidence()

    def _within_limit(self, tables: list[tuple[str, Jobs]]) -> Work[list[Outcome | None]]:
        """Run a round whole, or where it might pass the limit, the likeliest jobs first.

        Most jobs end early, so after each part there may be room for more.
        """
        draws = self.model.draws
        costs = torch.cat(
            [
                torch.full_like(jobs.slack, jobs.most_passes * (jobs.search.calls or draws))
                for _, jobs in tables
            ]
        )
        if costs.sum() <= self.ledger.passes_left:
            return (yield from self._round(tables))
        samples = torch.cat([jobs.sample for _, jobs in tables])
        waiting = (costs * -self.evidence.best_estimate[samples].clamp_max(0)).argsort(stable=True)
        done: list[list[tuple[Tensor, Outcome | None]]] = [[] for _ in tables]
        while len(waiting):
            count = int((costs[waiting].cumsum(0) <= self.ledger.passes_left).sum())
            if count == 0:
                self.ledger.is_cut_short = True
                return []
            is_due = torch.zeros_like(costs, dtype=torch.bool).index_fill(0, waiting[:count], True)
            rows, waiting = (
                list(map(indices, is_due.split([len(jobs) for _, jobs in tables]))),
                waiting[count:],
            )
            parts = {
                n: (name, select(jobs, rows[n]))
                for n, (name, jobs) in enumerate(tables)
                if len(rows[n])
            }
            for n, outcome in zip(parts, (yield from self._round([*parts.values()])), strict=True):
                done[n].append((rows[n], outcome))
        return [_in_order(parts) for parts in done]

    def _round(self, tables: list[tuple[str, Jobs]]) -> Work[list[Outcome | None]]:
        """Run tables side by side. A job whose win the verifier refuses runs again, exactly."""
        outcomes = yield from self._submit(tables)
        again = [
            (name, replace(select(jobs, rows), search=replace(jobs.search, is_exact=True)))
            for (name, jobs), outcome in zip(tables, outcomes, strict=True)
            if outcome is not None and self.model.search_error and not jobs.search.is_exact
            if len(rows := indices(outcome.fooled & ~self.verifier.broken[jobs.sample]))
        ]
        if (
            again
            and sum(len(jobs) * jobs.most_passes for _, jobs in again) <= self.ledger.passes_left
        ):
            yield from self._submit(again)
        return outcomes

    def _submit(self, tables: list[tuple[str, Jobs]]) -> Work[list[Outcome | None]]:
        names = [self.booked_as(name) for name, _ in tables]
        submissions = [Submission(jobs, self.problem, self.verifier) for _, jobs in tables]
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
        if self.model.search_error and self.evidence.traits.needed == 1:
            # A win that rounding made would put every method in reach.
            reached = self.evidence.reached
            is_refused = (reached > 0) & self.evidence.unbroken[:, None]
            self.evidence.reached = self.evidence.margin[:, None].where(is_refused, reached)


def _in_order(parts: list[tuple[Tensor, Outcome | None]]) -> Outcome | None:
    """Join the outcomes of some rows each of one table."""
    outcomes = [outcome for _, outcome in parts if outcome is not None]
    if not parts or len(outcomes) < len(parts):
        return None
    return select(concatenate(outcomes), torch.cat([rows for rows, _ in parts]).argsort())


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
        search_error=float(goal.blur(model.search_error).max()),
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
