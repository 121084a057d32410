"""An attack in progress on a group of samples: its searches, and what they have found."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, select
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.executors import Execution
from fw_plugins.engine.jobs import Submission
from fw_plugins.models.isolation import new_seed
from fw_plugins.models.model import Obstacle
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import FrankWolfeMeasures
from fw_plugins.search.search import Jobs, Search, Start


class GradientWarning(UserWarning):
    """Some samples survived an attack that had no usable gradient, so they were not tested."""


@dataclass(frozen=True)
class AttackResult:
    """The result of ``SFW`` or ``ASFW``. Each tensor has a row per sample, on the inputs' device.

    Attributes:
        adversarial: The examples, shaped and typed like the inputs. All lie within the threat.
        success: The verifier found the model wrong on the example, or giving the target. In
            segmentation that takes every labelled pixel.
        margin: How far the attacker's class leads, in logits, or else the task's margin. It is
            negative where the model holds. In segmentation it is minus the share of right pixels.
        distance: The norm of the perturbation.
        gap: The last Frank-Wolfe gap: what a linear model says is left to gain. It is NaN for a
            sample that was never attacked.
        distortion: How steady the gradient's signs were, from 0 to 1. It is NaN for ASFW, whose
            path doubles back.
        untested: The sample held, but its gradient was zero or not finite, so that proves nothing.
        execution: The device, and how many steps were replayed as graphs or why none was.
    """

    adversarial: Tensor
    success: Tensor
    margin: Tensor
    distance: Tensor
    gap: Tensor
    distortion: Tensor
    untested: Tensor
    execution: Execution


class AttackRun:
    """The Frank-Wolfe searches of one attack on one problem.

    Args:
        engine: It runs the searches.
        problem: The samples.
        draws: A function from the attack's step to the calls of the model that are averaged.
        on_steps: It is told the steps of every job that ends, for a progress bar.

    Attributes:
        verifier: The verdicts of the restart at hand, or after it those of the whole attack.
        gap: Each sample's gap, from the search that found its example.
        distortion: The same for the distortion.
        no_gradient: Some search found no usable gradient for the sample.
        surrogates: The kinds of surrogate that further searches use.
    """

    def __init__(
        self,
        engine: Engine,
        problem: Problem,
        draws: Callable[[int], int] | None = None,
        on_steps: Callable[[int], object] = lambda steps: None,
    ) -> None:
        self.engine, self.model, self.problem = engine, engine.model, problem
        self.verifier = Verifier.empty(problem)
        self.gap = torch.full_like(self.verifier.margin, torch.nan)
        self.distortion = self.gap.clone()
        self.no_gradient = torch.zeros_like(self.verifier.undefined)
        self.surrogates: frozenset[Obstacle] = frozenset()
        self._draws, self._on_steps = draws or (lambda step: self.model.draws), on_steps

    @contextmanager
    def restart(self) -> Iterator[None]:
        """Let some searches go on from their own best points, and then keep whichever is better."""
        earlier, gap, distortion = self.verifier, self.gap.clone(), self.distortion.clone()
        self.verifier = Verifier.empty(self.problem)
        yield
        is_better = earlier.merge(self.verifier) | gap.isnan()
        self.verifier = earlier
        self.gap = self.gap.where(is_better, gap)
        self.distortion = self.distortion.where(is_better, distortion)

    def search(
        self, search: Search[Any], start: Start, samples: Tensor, first_step: int = 0
    ) -> None:
        """Run one search on the samples, and put what it finds before the verifier."""
        if len(samples) == 0:
            return
        search = replace(search, surrogates=self.surrogates)
        seed = new_seed() if start in ("vertex", "uniform") else 0
        jobs = Jobs.of(search, start, samples, derive(samples, seed))
        submission = self._run(
            Submission(jobs, self.problem, self.verifier, keeps_last=True), first_step
        )
        outcome = submission.outcome

        candidates, points = samples, submission.last
        if search.ends_early:
            # The model has not seen the last point of a job that took all its steps.
            unseen = indices(~outcome.fooled & (outcome.steps == search.steps))
            candidates = torch.cat([submission.samples, samples[unseen]])
            points = torch.cat([submission.points, select(submission.last, unseen)])
        self.verifier.verify(self.model, self.problem, candidates, points)

        measures: FrankWolfeMeasures = outcome.measures
        self.gap[samples] = measures.gap.float()
        self.distortion[samples] = measures.distortion.float()
        is_undefined = outcome.undefined | self.verifier.undefined[samples]
        self.no_gradient[samples] |= measures.no_gradient | is_undefined

    def _run(self, submission: Submission, first_step: int) -> Submission:
        reported = 0

        def report() -> None:
            nonlocal reported
            self._on_steps(max(submission.finished - reported, 0) * submission.jobs.search.steps)
            reported = submission.finished

        usual, self.engine.draws = self.engine.draws, lambda step: self._draws(first_step + step)
        try:
            return self.engine.run(submission, report)
        finally:
            self.engine.draws = usual

    def result(self) -> AttackResult:
        """Return what was found. All but the examples lies on the host."""
        verifier = self.verifier
        return AttackResult(
            adversarial=verifier.examples,
            success=verifier.broken,
            margin=verifier.margin,
            distance=verifier.distance,
            gap=self.gap,
            distortion=self.distortion,
            untested=self.no_gradient & ~verifier.broken,
            execution=self.engine.execution,
        )
