"""One chunk on its way through the radii and the stages."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from typing import Any

import torch

from fw_plugins.core.noise import derive
from fw_plugins.core.tensors import indices
from fw_plugins.evaluation.data import Chunk, counting_from
from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.known import Found, Known, Round
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.result import Audit, Cost, Evaluation
from fw_plugins.evaluation.stages import Stage
from fw_plugins.evaluation.stages.audit import outcome
from fw_plugins.evaluation.stages.doubts import doubts
from fw_plugins.problem.best import Best, Problem, goal_of
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.goal import Goal
from fw_plugins.problem.isolation import reseed
from fw_plugins.problem.model import Model
from fw_plugins.search.base import Jobs
from fw_plugins.search.task import Task


class Group:
    """Its state changes only when a round ends, and so can be saved at any look at the device."""

    def __init__(
        self,
        chunk: Chunk,
        domains: Sequence[Domain],
        model: Model,
        plan: Plan,
        stages: Sequence[Stage],
        seed: int,
    ) -> None:
        self.chunk, self.domains, self.model, self.plan, self.stages = (
            chunk,
            domains,
            model,
            plan,
            stages,
        )
        self.costs: dict[str, Cost] = {}
        self.doubts: Counter[Doubt] = Counter(
            {"randomised": len(chunk.x)} if model.randomised else {}
        )
        self.broken_by: list[str | None] = [None] * len(chunk.x)
        self.radius = self.rounds = self.stage = 0
        self.round: Round | None = None
        self.task: Task | None = None
        positions = torch.arange(chunk.first, chunk.first + len(chunk.x), device="cpu")
        self._seeds = derive(derive(torch.full_like(positions, int(seed) % 2**32), 0), positions)

    def _begin(self) -> None:
        passes = self.model.passes
        goal = goal_of(self.model, self.chunk.x, self.chunk.y, targeted=False)
        self.problem = Problem(self.domains[0].around(), goal)
        self.best = Best.empty(self.problem)
        with self._booked("clean", self.model.passes - passes):
            self.best.offer_clean(self.model, self.problem)
        self.prediction, self.withstood = self.best.prediction.clone(), -self.best.success.long()
        self.known = Known.at_first(self.model, self.problem, self.best, self._seeds)

    @property
    def has_begun(self) -> bool:
        return self.rounds > 0

    @property
    def is_done(self) -> bool:
        return self.radius == len(self.domains)

    def advance(self) -> None:
        """End the round at hand. Then do what needs no engine, or leave a ``task`` for it."""
        self._reseed()
        if not self.has_begun:
            with counting_from(self.chunk.first):
                self._begin()
            self.rounds = 1
        elif self.round is not None:
            self._end(self.round)
        self.round, self.task, self.rounds = self._next(), None, self.rounds + 1
        self._reseed()
        if self.round is None:
            self._next_radius()
        elif isinstance(self.round.work, Jobs):
            self.task = Task(self.round.work, self.problem, self.best)

    def _reseed(self) -> None:
        """For a randomised model and for members, so that a resumed run draws the same numbers."""
        if self.model.randomised or (self.round is not None and callable(self.round.work)):
            reseed(int(derive(self._seeds[0], self.rounds)), self.model.device)

    def _next(self) -> Round | None:
        if self.known.standing.any() and self.domains[self.radius].eps.any():
            for number, stage in enumerate(self.stages):
                if found := stage(self.known, self.plan):
                    self.stage = number
                    return found
        return None

    def _end(self, ended: Round) -> None:
        found: Found = {}
        known, task = self.known, self.task
        if callable(ended.work):
            with self._booked(ended.stage):
                found = ended.work(self.model, self.problem, self.best)
        elif task is not None:
            with self._booked(ended.stage, task.passes, task.seconds):
                if task.error is None:
                    self.best.offer(self.model, self.problem, *task.claims())
                    found, known = task.found, known.seeing(task.jobs.sample, task.found)
        self.known, self.round = ended.learn(known.after(self.best), found), None

    def _next_radius(self) -> None:
        """An example holds at every larger radius, so the best points carry over."""
        self.doubts |= doubts(self.known, self.plan)
        self.withstood = self.withstood + self.known.standing
        self.radius += 1
        if not self.is_done:
            self.problem = replace(self.problem, near=self.domains[self.radius].around())
            fresh = Known.at_first(self.model, self.problem, self.best, self._seeds)
            self.known = replace(fresh, clean_margin=self.known.clean_margin)

    @contextmanager
    def _booked(self, stage: str, passes: int = 0, seconds: float = 0.0) -> Iterator[None]:
        fallen, before, began = self.best.success, self.model.passes, time.perf_counter()
        yield
        broken = indices(self.best.success & ~fallen).tolist()
        for sample in broken:
            self.broken_by[sample] = stage
        cost = Cost(
            passes + self.model.passes - before, seconds + time.perf_counter() - began, len(broken)
        )
        self.costs[stage] = self.costs.get(stage, Cost()) + cost

    def state(self) -> dict[str, Any]:
        """Plain values and tensors. The round at hand follows from them."""
        kept = ("radius", "broken_by", "prediction", "withstood")
        return {name: getattr(self, name) for name in kept} | {
            "rounds": self.rounds - (self.round is not None),
            "best": vars(self.best),
            "known": vars(self.known),
            "costs": {name: astuple(cost) for name, cost in self.costs.items()},
            "doubts": dict(self.doubts),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name in ("radius", "rounds", "broken_by", "prediction", "withstood"):
            setattr(self, name, state[name])
        self.known, self.doubts = Known(**state["known"]), Counter(state["doubts"])
        self.costs = {name: Cost(*cost) for name, cost in state["costs"].items()}
        near = self.domains[self.radius].around()
        self.problem = Problem(near, Goal(self.known.labels.to(self.model.device)))
        examples = state["best"]["examples"].to(self.model.device)
        self.best = Best(**state["best"] | {"examples": examples})

    def result(self, radii: tuple[float, ...]) -> Evaluation:
        best, device = self.best, self.chunk.x.device
        is_searched = bool(self.domains[-1].eps.any())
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
            audits=(outcome(self.known) if is_searched else Audit(0, 0, 0, 0),),
        )
