"""The attack on a randomised model, which searches on some draws and is judged on others.

Voting on one candidate after another would end with a lucky vote. So the searches keep a verifier
of their own, and only each sample's final example meets the real one.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Policy, Stage, once, run_jobs, run_side_by_side
from fw_plugins.evaluation.ensemble.surrogates import find_obstacles
from fw_plugins.evaluation.ensemble.sweep import Ledger, Sweep, Work
from fw_plugins.models.isolation import reseed
from fw_plugins.models.model import DISCRETE
from fw_plugins.problem.draws import FIRST_DRAWS
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs, Start
from fw_plugins.search.stochastic import StochasticAscent, StochasticMeasures

STAGE = "stochastic search"
# The key that sets the judgement's draws apart from those of the searches.
JUDGEMENT_DRAW = -9


@dataclass
class StochasticRecord:
    """What the searches on a randomised model have found so far.

    Attributes:
        verifier: Their own, which chooses among their candidates by a few draws.
        samples: The samples that they attack. Those may be wrong in most draws already.
        measures: What the first search has measured on each, or None without a gradient.
        needs_ensemble: Whether the ensemble goes on from there. None until that is known.
    """

    verifier: Verifier
    samples: Tensor
    measures: StochasticMeasures | None = None
    needs_ensemble: bool | None = None

    @classmethod
    def of(cls, problem: Problem, evidence: Evidence, plan: Plan) -> "StochasticRecord":
        """Return the record before any search."""
        return cls(Verifier.empty(problem, plan.search_votes), indices(evidence.unbroken))


def attack_randomised(
    sweep: Sweep, plan: Plan, record: StochasticRecord, ensemble: Policy, *, has_outside: bool
) -> Work[None]:
    """Search the samples of a record, and judge their examples on fresh draws.

    Args:
        sweep: The sweep with the real verifier.
        plan: The budgets.
        record: Started again on a saved one, the attack goes on where it was.
        ensemble: It takes over where the draws hardly differ, or the gradient leads nowhere.
        has_outside: Whether it runs in any case, since the user has added attacks to it.
    """
    model, problem, verifier, account = sweep.model, sweep.problem, sweep.verifier, sweep.ledger
    if len(record.samples) == 0:
        return
    reserved = len(record.samples) * min(FIRST_DRAWS, verifier.most_draws)
    # The costs are shared, but only the judgement may credit a break.
    ledger = Ledger([None] * len(problem), account.costs, account.rounds, account.limit - reserved)
    searching = Sweep(model, problem, record.verifier, sweep.evidence, ledger)
    search = _Search(record, model.traits.draws_by_row)
    for submissions in searching.run(search(sweep.evidence, plan, ensemble, has_outside)):
        account.rounds = ledger.rounds
        yield submissions
    account.rounds = ledger.rounds
    yield []  # a chance to save

    reseed(int(derive(sweep.evidence.seeds[0], JUDGEMENT_DRAW)), model.device)
    is_searched = record.verifier.margin > -torch.inf
    is_searched[record.samples] |= record.measures is not None  # if a second search was cut short
    found = indices(is_searched)
    judged = Verifier.empty(problem, verifier.most_draws)
    with account.charging("judgement", model):
        judged.verify_inputs(model, problem, found, select(record.verifier.examples, found))
    before = verifier.broken
    # An earlier break, as under another norm, gives way only to a stronger one.
    is_kept = (judged.margin > -torch.inf) & (~before | (judged.fooled > verifier.fooled))
    found = indices(is_kept)
    verifier.adopt(found, select(judged, found))
    verifier.undefined.logical_or_(judged.undefined)
    account.credit(STAGE, indices(verifier.broken & ~before))
    account.is_cut_short |= ledger.is_cut_short
    sweep.evidence.unbroken[record.samples] = True
    sweep.update_evidence()


@dataclass
class _Search:
    """The stages that search. ``by_row`` says whether each row of a batch has its own draw."""

    record: StochasticRecord
    by_row: bool

    def __call__(
        self, evidence: Evidence, plan: Plan, ensemble: Policy, has_outside: bool
    ) -> Stage[None]:
        yield from find_obstacles(evidence, plan)
        yield from once(self.take_single_draws)(evidence, plan)
        yield from once(self.grow_draws)(evidence, plan)
        yield from once(self.try_own_gradient)(evidence, plan)
        if self.record.needs_ensemble is None:
            self.record.needs_ensemble = has_outside or self._falls_short(evidence, plan)
        if self.record.needs_ensemble:
            yield from ensemble(evidence, plan)
        else:
            yield from once(self.try_other_targets)(evidence, plan)

    def _jobs(
        self,
        evidence: Evidence,
        start: Start,
        rows: Tensor,
        targets: Tensor | None = None,
        **options: Any,
    ) -> Jobs:
        kinds = frozenset(evidence.obstacles) & (DISCRETE | {"detach", "function"})
        if options.setdefault("follows_surrogate", evidence.traits.has_surrogate):
            search = StochasticAscent.of(by_row=False, **options)
        else:
            search = StochasticAscent.of(by_row=self.by_row, surrogates=kinds, **options)
        return Jobs.of(search, start, rows, evidence.seeds[rows], targets)

    def _gains(self, evidence: Evidence) -> Tensor:
        return evidence.margin - evidence.clean_margin

    def take_single_draws(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Search every sample with one draw for a step."""
        samples = self.record.samples
        jobs = self._jobs(evidence, "clean", samples, steps=plan.stochastic_steps, draws=1)
        if (outcome := (yield from run_jobs(STAGE, jobs))) is not None:
            self.record.measures = outcome.measures
        elif not evidence.traits.has_surrogate:
            evidence.has_gradient = False
            evidence.no_gradient[samples] = True

    def grow_draws(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Search again with more draws where the mean gradient was noise, and some are right."""
        if (found := self.record.measures) is None:
            return
        is_open = found.chance < 1 - plan.settled_chance
        most = int(math.log2(plan.most_draws))
        steps = plan.stochastic_steps
        doublings = (plan.least_signal / (steps * found.signal)).log2().ceil().clamp_max(most)
        tables = [
            (STAGE, self._jobs(evidence, "clean", rows, steps=steps, draws=2**level))
            for level in range(1, most + 1)
            if len(rows := self.record.samples[is_open & (doublings == level)])
        ]
        if tables:
            samples, verifier = torch.cat([jobs.sample for _, jobs in tables]), self.record.verifier
            verifier.forget(samples)
            yield from run_side_by_side(tables)
            evidence.unbroken[samples] = verifier.open[samples]

    def try_own_gradient(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """After a surrogate, follow the model itself on a few samples, and on all if that pays."""
        if not evidence.traits.has_surrogate or self.record.measures is None:
            return
        options: dict[str, Any] = {
            "steps": plan.stochastic_steps,
            "draws": 1,
            "follows_surrogate": False,
        }
        tried = indices(evidence.closest(evidence.unbroken, plan.closest_to_cross_check))
        before = self._gains(evidence)[tried].mean()
        outcome = yield from run_jobs(STAGE, self._jobs(evidence, "clean", tried, None, **options))
        if (
            outcome is not None
            and self._gains(evidence)[tried].mean() > (1 + plan.telling_gain) * before
        ):
            rest = self._jobs(evidence, "clean", self.record.samples, None, **options)
            yield from run_jobs(STAGE, rest)

    def _falls_short(self, evidence: Evidence, plan: Plan) -> bool:
        """Return whether the gradient leads nowhere, or the draws hardly differ."""
        if (found := self.record.measures) is None or evidence.traits.counts_pixels:
            return True
        gain = self._gains(evidence)[self.record.samples].median()
        is_noise = plan.stochastic_steps * found.signal.median() < plan.least_signal
        is_masked = is_noise or not gain > 0 or found.no_gradient.any()
        return bool(is_masked or found.spread.median() < plan.faint_noise * gain)

    def try_other_targets(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """The search has followed the nearest rival, and a steeper one may get further."""
        if evidence.traits.needed > 1 or evidence.candidates.sum(1).max() <= 1:
            return
        ranked = evidence.ranked(evidence.reached, plan.likeliest_targets)
        reached = evidence.reached.gather(1, ranked)
        shortfall = reached[:, :1] - reached[:, 1:] - evidence.margin[:, None]
        is_due = evidence.unbroken[:, None] & (shortfall < self._gains(evidence)[:, None])
        rows, ranks = is_due.nonzero().unbind(1)
        if len(rows):
            targets = ranked[rows, 1 + ranks]
            jobs = self._jobs(evidence, "clean", rows, targets, steps=plan.further_steps, draws=1)
            yield from run_jobs(STAGE, jobs)
