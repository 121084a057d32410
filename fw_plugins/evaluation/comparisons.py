"""The attacks that a paper sets beside its figure: the real AutoAttack, FGSM and PGD-20.

Each runs alone, once our own search has ended. Their examples can only lower the figure.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST
from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, select
from fw_plugins.data.dataset import Chunk
from fw_plugins.evaluation.ensemble.outside import (
    AUTOATTACK,
    OutsideAttack,
    autoattack_examples,
    autoattack_members,
    fgsm_examples,
    pgd_examples,
    run_outside,
)
from fw_plugins.evaluation.result.evaluation import BASELINES
from fw_plugins.evaluation.result.records import AutoAttackComparison, Cost
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.evaluation.state import ChunkState
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model
from fw_plugins.problem.verifier import Problem, Verifier


@dataclass(kw_only=True)
class Comparisons:
    """The comparisons on one chunk.

    Attributes:
        settings: They say which comparisons are wanted.
        model: The model.
        chunk: The samples.
        problem: The same samples, within the largest radius.
        state: What has been found so far. It takes the comparisons and their examples.
        unbroken_radii: Gives the number of the radii below each of a verifier's examples.
    """

    settings: EvaluationSettings
    model: Model
    chunk: Chunk
    problem: Problem
    state: ChunkState
    unbroken_radii: Callable[[Verifier], Tensor]

    def run_autoattack(self) -> None:
        """Run the real AutoAttack alone, on those of the data's first samples that lack it."""
        settings, model, problem, state = self.settings, self.model, self.problem, self.state
        rows = slice(len(state.autoattack or ()), max(settings.autoattack - self.chunk.first, 0))
        samples, correct = problem.samples[rows], state.correct[rows]
        if len(samples) == 0:
            return
        others = (*BASELINES, AUTOATTACK)
        is_theirs = torch.tensor([stage in others for stage in state.ledger.broken_by], device=HOST)
        is_left = state.correct & (~state.verifier.broken | is_theirs)
        costs = state.ledger.costs
        ours = sum((cost for name, cost in costs.items() if name not in others), Cost())
        before, share = costs.get(AUTOATTACK, Cost()), len(samples) / len(problem)
        names: tuple[str, ...] = ()
        if correct.any():
            with state.ledger.charging(AUTOATTACK, model):
                names = autoattack_members(model, self.chunk.x)
        attack = partial(autoattack_examples, names=names, seed=settings.seed, as_published=True)
        found = self._run_alone(AUTOATTACK, attack, problem, samples[correct], settings.seed)
        after = costs.get(AUTOATTACK, Cost())
        comparison = AutoAttackComparison(
            robust=correct & ~found.broken[rows],
            ours=is_left[rows],
            passes=after.passes - before.passes,
            seconds=after.seconds - before.seconds,
            our_passes=round(ours.passes * share),
            our_seconds=ours.seconds * share,
            attacks=names,
        )
        state.autoattack = AutoAttackComparison.join([state.autoattack, comparison])

    def run_baselines(self) -> None:
        """Run FGSM and PGD-20 alone, at each radius that lacks them."""
        if not self.settings.baselines:
            return
        state = self.state
        positions = self.chunk.first + torch.arange(len(self.chunk.x), device=HOST)
        seeds = derive(torch.full_like(positions, int(self.settings.seed) % 2**32), positions)
        attacks: list[OutsideAttack] = [fgsm_examples, partial(pgd_examples, seeds)]
        for eps in self.settings.radii:
            radius = torch.full_like(state.robust_up_to, eps)
            problem = replace(self.problem, feasible=self.problem.feasible.with_radius(radius))
            samples = indices(state.correct & (eps > 0))
            for name, attack in zip(BASELINES, attacks, strict=True):
                if (name, eps) not in state.baseline_counts:
                    found = self._run_alone(name, attack, problem, samples, int(seeds[0]))
                    state.baseline_counts[name, eps] = int((state.correct & ~found.broken).sum())

    def _run_alone(
        self, name: str, attack: OutsideAttack, problem: Problem, samples: Tensor, seed: int
    ) -> Verifier:
        """Return an attack's own verdicts. Its examples count too, where they lower the figure."""
        model, state, found = self.model, self.state, Verifier.empty(problem)
        with state.ledger.charging(name, model), seeded(seed, model.device), model.lowered(None):
            run_outside(attack, model, problem, found, samples)
        rows = indices(self.unbroken_radii(found) < self.unbroken_radii(state.verifier))
        state.verifier.adopt(rows, select(found, rows))
        state.ledger.credit(name, rows)
        return found
