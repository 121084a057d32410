"""One attack in progress on a group of samples: its searches, and what they have found."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.attacks.result import AttackResult
from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, select
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.jobs import Task
from fw_plugins.models.bpda.rules import Kind
from fw_plugins.models.isolation import new_seed
from fw_plugins.models.model import Model
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs, Start


class Run:
    def __init__(self, model: Model, problem: Problem, draws: Callable[[int], int]) -> None:
        self.model, self.problem, self.draws = model, problem, draws
        self.engine, self.best = Engine(model), Verifier.empty(problem)
        self.latest = replace(self.best, examples=self.best.examples.clone())
        """Each sample's latest search. A restart goes on from its own best, not from another's."""
        self.gap = torch.full_like(self.best.margin, torch.nan)
        self.distortion = self.gap.clone()
        self.blind = torch.zeros_like(self.best.undefined)
        self.surrogates: frozenset[Kind] = frozenset()
        self._bar: Any = None
        self._steps, self._left = 1, float(len(problem))

    def watch(self, bar: Any, steps: int) -> None:
        """Move ``bar`` by one for every ``steps`` steps of a sample."""
        self._bar, self._steps = bar, steps

    def climb(self, search: FrankWolfe, start: Start, samples: Tensor, steps_done: int = 0) -> None:
        """Run one search, and put its best and its last point before the verifier."""
        if len(samples) == 0:
            return
        search, best = replace(search, surrogates=self.surrogates), self.best
        seed = new_seed() if start in ("vertex", "uniform") else 0
        task = Task(
            Jobs.of(search, start, samples, derive(samples, seed)), self.problem, self.latest
        )
        self.engine.draws = lambda step: self.draws(steps_done + step)
        left = self._left
        found = self.engine.run(
            task, lambda: self._show(left - task.finished * search.steps / self._steps)
        ).found

        before = best.margin[samples]
        points = task.points if search.stops else found["last"].to(self.model.device)
        self.latest.examples[samples] = select(self.problem.near, samples).inputs(points)
        best.verify(self.model, self.problem, samples, points)
        if search.stops:
            rows = indices(~best.success[samples] & (found["step"] == search.steps))
            last = select(found["last"], rows).to(self.model.device)
            is_kept = best.verify(self.model, self.problem, samples[rows], last)
            self.latest.examples[samples[rows][is_kept]] = best.examples[samples[rows][is_kept]]
        kept = (best.margin[samples] > before) | self.gap[samples].isnan() | (start == "best")
        self.gap[samples[kept]] = found["gap"][kept].float()
        if search.distortion:
            self.distortion[samples[kept]] = found["distortion"][kept].float()
        self.blind[samples] |= found["blind"] | found["undefined"] | best.undefined[samples]

    def result(self) -> AttackResult:
        self._show(0.0)
        best = self.best
        untested = self.blind & ~best.success
        return AttackResult(
            best.examples,
            best.success,
            best.margin,
            best.distance,
            self.gap,
            self.distortion,
            untested,
        )

    def _show(self, left: float) -> None:
        left = max(left, 0.0)
        if self._bar is not None:
            self._bar.update(min(self._left - left, self._bar.total - self._bar.n))
        self._left = left
