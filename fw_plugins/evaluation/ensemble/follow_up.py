"""What a task's metrics need searched once the ensemble has settled each sample's verdict.

The ensemble leaves a sample at its first example. That shows neither which of its other labels
could be made wrong, nor how large its error could get.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.ensemble.finding_counts import count_findings
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Policy
from fw_plugins.evaluation.ensemble.sweep import Ledger, Sweep, Work, first_evidence
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.models.model import Model
from fw_plugins.problem.goals import Goal, SeparateMargins
from fw_plugins.problem.verifier import Problem, Verifier

# The pairs of sample and margin that are attacked together hold about so many input values.
VALUES_AT_ONCE, MOST_PAIRS = 2**25, 4096


@dataclass(kw_only=True)
class FollowUpRecord:
    """What a follow-up has found so far under one norm.

    Attributes:
        predictions: The worst verified answer for each sample, or for each of its margins.
        is_due: The pairs of sample and margin that are still to be attacked, once they are known.
        finding_counts: The number of samples to which each kind of finding applies.
    """

    predictions: Tensor
    is_due: Tensor | None = None
    finding_counts: dict[FindingKind, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class FollowUp:
    """The follow-up on one chunk, within one feasible set.

    Its sweeps are not saved while they run, so a resumed run repeats the last one.

    Attributes:
        verifier: The ensemble's verdicts.
        is_right: Flags for the samples that are right without an attack.
    """

    model: Model
    problem: Problem
    verifier: Verifier
    is_right: Tensor
    ledger: Ledger
    record: FollowUpRecord
    plan: Plan
    seeds: Tensor

    def attack_each_margin(self, ensemble: Policy) -> Work[None]:
        """Run the ensemble on each margin that is not yet wrong, of each sample that is.

        The margins of an unbroken sample have all met the ensemble already.
        """
        goal, record, verifier = self.problem.goal, self.record, self.verifier
        assert isinstance(goal, SeparateMargins)
        if record.is_due is None:
            is_wrong = (verifier.prediction != goal.labels) & verifier.broken[:, None]
            record.predictions = verifier.prediction.where(is_wrong, record.predictions)
            is_held = record.predictions == goal.labels
            record.is_due = is_held & goal.counts & verifier.broken[:, None]
        size = min(max(VALUES_AT_ONCE // self.problem.feasible.shape.numel(), 1), MOST_PAIRS)
        plan = self.plan
        if plan.audited_bound != 0:
            # An audit bounds only the figure for whole samples, and Square must earn its rounds.
            plan = replace(plan.without_audit(), carried_roughness=0.0)
        while record.is_due.any() and not self.ledger.is_cut_short:
            samples, margins = record.is_due.nonzero()[:size].unbind(1)
            pairs = select(self.problem, samples)
            alone = torch.nn.functional.one_hot(margins, goal.margin_count).bool()
            pairs = replace(pairs, goal=replace(select(goal, samples), counts=alone))
            sweep = self._sweep(pairs, derive(self.seeds[samples], margins))
            yield from sweep.run(ensemble(sweep.evidence, plan))

            found = indices(sweep.verifier.broken)
            place = samples[found], margins[found]
            record.predictions[place] = sweep.verifier.prediction[found, margins[found]]
            record.is_due[samples, margins] = False
            most = len(samples.unique())
            seen = {kind: min(n, most) for kind, n in count_findings(sweep.evidence, plan).items()}
            record.finding_counts = dict(Counter(record.finding_counts) | Counter(seen))
            self.ledger.add("each label", sweep.ledger)

    def find_worst_cases(self, worst_case: Policy, goal: Goal) -> Work[None]:
        """Raise a goal's margin as far as it goes. The predictions must be the model's outputs."""
        problem, record, verifier = self.problem, self.record, self.verifier
        sweep = self._sweep(replace(problem, goal=_NeverMet.of(goal)), self.seeds)
        yield from sweep.run(worst_case(sweep.evidence, self.plan))
        found, before = sweep.verifier, verifier.broken
        samples = indices(self.is_right & (problem.goal.margin(found.prediction) > verifier.margin))
        earlier = verifier.prediction.clone()
        with sweep.ledger.charging("worst case", self.model):
            verifier.verify_inputs(self.model, problem, samples, select(found.examples, samples))
        for predictions in (earlier, found.prediction):
            is_worse = goal.margin(predictions) > goal.margin(record.predictions)
            if not goal.margin_decides:  # then a wrong answer is worse than any right one
                is_wrong, was_wrong = goal.met(predictions), goal.met(record.predictions)
                is_worse = is_worse.where(is_wrong == was_wrong, is_wrong)
            record.predictions[is_worse] = predictions[is_worse]
        self.ledger.credit("worst case", indices(verifier.broken & ~before))
        self.ledger.add("worst case", sweep.ledger)

    def _sweep(self, problem: Problem, seeds: Tensor) -> Sweep:
        """Return a sweep with a verifier and an account of its own, from the clean inputs."""
        verifier = Verifier.empty(problem)
        ledger = Ledger(broken_by=[None] * len(problem), limit=self.ledger.passes_left)
        with ledger.charging("clean", self.model):
            verifier.verify_clean(self.model, problem)
        evidence = first_evidence(self.model, problem, seeds, ~verifier.broken, verifier.margin)
        return Sweep(self.model, problem, verifier, evidence, ledger)


@dataclass(frozen=True)
class _NeverMet(Goal):
    """Another goal's margins, with no success at which a search would stop."""

    inner: Goal

    @classmethod
    def of(cls, goal: Goal) -> "_NeverMet":
        return cls(goal.labels, goal, side_inputs=goal.side_inputs)

    @property
    def margin_count(self) -> int:
        return self.inner.margin_count

    @property
    def candidates(self) -> Tensor:
        return self.inner.candidates

    def margins(self, logits: Tensor) -> Tensor:
        return self.inner.margins(logits)

    def met(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores[..., 0], dtype=torch.bool)

    def blank_predictions(self) -> Tensor:
        return self.inner.blank_predictions()

    def is_defined(self, scores: Tensor) -> Tensor:
        return self.inner.is_defined(scores)

    def predict(self, scores: Tensor) -> Tensor:
        return self.inner.predict(scores)

    def vote(self, predictions: Tensor) -> Tensor:
        return self.inner.vote(predictions)
