"""One chunk on its way through the stages."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices
from fw_plugins.data.chunks import Chunk, counting_from
from fw_plugins.engine.jobs import Task, best_claims
from fw_plugins.evaluation.aim import Aim
from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.known import Found, Known, Round
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.result import Audit, Cost, Evaluation
from fw_plugins.evaluation.stages import Stage
from fw_plugins.evaluation.stages.audit import outcome
from fw_plugins.evaluation.stages.doubts import doubts
from fw_plugins.models.isolation import reseed
from fw_plugins.models.model import Model
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.verifier import Problem, Verifier, goal_of
from fw_plugins.search.search import Jobs


class Group:
    """Its state changes only when a round ends, and so can be saved at any look at the device."""

    def __init__(
        self,
        chunk: Chunk,
        domains: Sequence[Domain],
        aim: Aim,
        model: Model,
        plan: Plan,
        stages: Sequence[Stage],
        seed: int,
    ) -> None:
        """``domains`` has one entry for each norm of a union."""
        self.chunk, self.domains, self.aim = chunk, domains, aim
        self.model, self.plan, self.stages = model, plan, stages
        self.audits: tuple[Audit, ...] = ()
        self.costs: dict[str, Cost] = {}
        self.doubts = Counter[Doubt]()
        if model.randomised:
            self.doubts["randomised"] = len(chunk.x)
        if model.returns == "warped":  # the search follows the last layer instead
            self.doubts["head"] = len(chunk.x)
        self.broken_by: list[str | None] = [None] * len(chunk.x)
        self.norms_done = self.rounds = self.stage = 0
        self.pending: list[Round] = []
        self.tasks: list[Task] = []
        positions = torch.arange(chunk.first, chunk.first + len(chunk.x), device="cpu")
        self._seeds = derive(derive(torch.full_like(positions, int(seed) % 2**32), 0), positions)

    def _begin(self) -> None:
        passes = self.model.passes
        plain = goal_of(self.model, self.chunk.x, self.chunk.y, targeted=False)
        self.problem = Problem(self.domain.around(), self.aim.goal(plain.labels, self.chunk.first))
        self.best = Verifier.empty(self.problem)
        self._charge("clean", Cost(self.model.passes - passes))
        with self._booked("clean"):
            # A clean sample that is rejected, or wrong in any other way, is not right.
            is_stricter = self.problem.goal.is_joint and self.aim.top_k == 1
            self.best.verify_clean(
                self.model, replace(self.problem, goal=plain) if is_stricter else self.problem
            )
            if is_stricter:
                self.best.start_over(self.model, self.problem)
        self.prediction, self.withstood = self.best.prediction.clone(), -self.best.success.long()
        self.known = Known.at_first(self.model, self.problem, self.best, self._seeds)

    @property
    def has_begun(self) -> bool:
        return self.rounds > 0

    @property
    def is_done(self) -> bool:
        return self.norms_done == len(self.domains)

    @property
    def domain(self) -> Domain:
        return self.domains[min(self.norms_done, len(self.domains) - 1)]

    @property
    def survivors(self) -> Tensor:
        """At the largest radius. A job's success counts even before the verifier has seen it."""
        standing = ~self.best.success
        for task in self.tasks:
            standing[task.samples[task.ranks.isposinf()]] = False
        return standing

    def share_done(self, of_radius: float) -> float:
        return (self.norms_done + of_radius) / len(self.domains)

    def advance(self) -> None:
        """End the rounds at hand, and ask the stages for the next. Their jobs become ``tasks``."""
        self._reseed()
        if not self.has_begun:
            with counting_from(self.chunk.first):
                self._begin()
            self.rounds = 1
        elif self.pending:
            self._end()
        self.tasks, self.pending, self.rounds = [], self._next(), self.rounds + 1
        self._reseed()
        jobs = (pending.work for pending in self.pending if isinstance(pending.work, Jobs))
        self.tasks = [Task(table, self.problem, self.best) for table in jobs]
        if not self.pending:
            self._end_sweep()

    def _reseed(self) -> None:
        """For a randomised model and for members, so that a resumed run draws the same numbers."""
        if self.model.randomised or any(callable(pending.work) for pending in self.pending):
            reseed(int(derive(self._seeds[0], self.rounds)), self.model.device)

    def _next(self) -> list[Round]:
        if self.known.standing.any() and self.domain.eps.any():
            for number, stage in enumerate(self.stages):
                if found := stage(self.known, self.plan):
                    self.stage = number
                    return found if isinstance(found, list) else [found]
        return []

    def _end(self) -> None:
        first, known = self.pending[0], self.known
        found: list[Found] = [{}] * len(self.pending)
        with self._booked(first.stage) as finders:
            if callable(first.work):
                found = [first.work(self.model, self.problem, self.best)]
            elif self.tasks:
                samples, points, owners = best_claims(self.tasks)
                self._offer(samples, points)
                stages = (self.pending[owner].stage for owner in owners.tolist())
                finders.update(zip(samples.tolist(), stages, strict=True))
                found = [{} if task.error else task.found for task in self.tasks]
        for pending, task in zip(self.pending, self.tasks, strict=False):
            self._charge(pending.stage, Cost(task.passes, task.seconds))
            known = known if task.error else known.seeing(task.jobs.sample, task.found)
        known = self._updated(known)
        for pending, seen in zip(self.pending, found, strict=True):
            known = pending.learn(known, seen)
        self.known, self.pending = known, []

    def _offer(self, samples: Tensor, points: Tensor) -> None:
        self.best.verify(self.model, self.problem, samples, points)

    def _updated(self, known: Known) -> Known:
        return known.after(self.best)

    def _end_sweep(self) -> None:
        self.doubts |= doubts(self.known, self.plan)
        self.audits += (outcome(self.known) if self.domain.eps.any() else Audit(0, 0, 0, 0),)
        self.norms_done += 1
        if self.norms_done == len(self.domains):
            self.withstood = self.withstood + ~self.best.success
            return
        self.problem = replace(self.problem, near=self.domain.around())
        with self._booked("clean"):
            self.best.start_over(self.model, self.problem)
        self.known = Known.at_first(self.model, self.problem, self.best, self._seeds)

    @contextmanager
    def _booked(self, stage: str) -> Iterator[dict[int, str]]:
        """Yields a place to name other stages as the finders of some samples' examples."""
        fallen, passes, began = self.best.success, self.model.passes, time.perf_counter()
        finders: dict[int, str] = {}
        yield finders
        self._charge(stage, Cost(self.model.passes - passes, time.perf_counter() - began))
        for sample in indices(self.best.success & ~fallen).tolist():
            self.broken_by[sample] = finder = finders.get(sample, stage)
            self._charge(finder, Cost(broken=1))

    def _charge(self, stage: str, cost: Cost) -> None:
        if cost.passes or cost.broken:
            self.costs[stage] = self.costs.get(stage, Cost()) + cost

    def state(self) -> dict[str, Any]:
        """Plain values and tensors. The round at hand follows from them."""
        kept = ("norms_done", "broken_by", "prediction", "withstood")
        return {name: getattr(self, name) for name in kept} | {
            "rounds": self.rounds - bool(self.pending),
            "best": vars(self.best),
            "known": {field.name: getattr(self.known, field.name) for field in fields(Known)},
            "costs": {name: astuple(cost) for name, cost in self.costs.items()},
            "doubts": dict(self.doubts),
            "audits": [astuple(audit) for audit in self.audits],
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("norms_done", "rounds", "broken_by", "prediction", "withstood"):
            setattr(self, name, state[name])
        self.known, self.doubts = Known(**state["known"]), Counter(state["doubts"])
        self.costs = {name: Cost(*cost) for name, cost in state["costs"].items()}
        self.audits = tuple(Audit(*audit) for audit in state["audits"])
        goal = self.aim.goal(self.known.labels.to(self.model.device), self.chunk.first)
        self.problem = Problem(self.domain.around(), goal)
        examples = state["best"]["examples"].to(self.model.device)
        self.best = Verifier(**state["best"] | {"examples": examples})

    def result(self, radii: tuple[float, ...]) -> Evaluation:
        best, device = self.best, self.chunk.x.device
        return Evaluation(
            norm=self.known.norm,
            radii=radii,
            classes=self.model.classes,
            labels=self.known.labels.to(device),
            prediction=self.prediction.to(device),
            withstood=self.withstood.to(device),
            broken_by=tuple(self.broken_by),
            adversarial=best.examples.to(device),
            adversarial_prediction=best.prediction.to(device),
            margin=best.margin.to(device),
            distance=best.distance.to(device),
            stages=self.costs,
            doubts=self.doubts,
            audits=self.audits,
        )
