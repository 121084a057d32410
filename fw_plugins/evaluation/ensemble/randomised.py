"""The attack on a randomised model, which searches on some draws and is judged on others.

Voting on one candidate after another would end with a lucky vote. So the searches keep a verifier
of their own, and only each sample's final example meets the real one.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Policy, Stage, run_jobs, run_side_by_side
from fw_plugins.evaluation.ensemble.surrogates import find_obstacles
from fw_plugins.evaluation.ensemble.sweep import Ledger, Sweep, Work
from fw_plugins.models.model import DISCRETE, Obstacle
from fw_plugins.problem.draws import FIRST_DRAWS
from fw_plugins.problem.verifier import Verifier
from fw_plugins.search.search import Jobs, Start
from fw_plugins.search.stochastic import StochasticAscent, StochasticMeasures

STAGE = "stochastic search"


def attack_randomised(sweep: Sweep, plan: Plan, ensemble: Policy) -> Work[None]:
    """Search the samples of a sweep, and judge their examples on fresh draws.

    It is not saved while it runs, so a resumed run repeats it.

    Args:
        sweep: Its evidence says which samples to attack. They may be wrong in most draws already.
        plan: The budgets.
        ensemble: It takes over where the draws hardly differ, or the gradient leads nowhere.
    """
    model, problem, verifier = sweep.model, sweep.problem, sweep.verifier
    samples = indices(sweep.evidence.unbroken)
    if len(samples) == 0:
        return
    evidence, before = copy.deepcopy(sweep.evidence), verifier.broken
    limit = sweep.ledger.passes_left - len(samples) * min(FIRST_DRAWS, verifier.most_draws)
    ledger = Ledger(broken_by=[None] * len(problem), limit=limit, rounds=sweep.ledger.rounds)
    searching = Sweep(model, problem, Verifier.empty(problem, plan.search_votes), evidence, ledger)
    yield from searching.run(_search(searching, plan, ensemble, samples))

    with ledger.charging("judgement", model):
        samples = samples[searching.verifier.margin[samples] > -torch.inf]
        verifier.forget(samples)
        verifier.verify_inputs(
            model, problem, samples, select(searching.verifier.examples, samples)
        )
    for stage, cost in ledger.costs.items():
        sweep.ledger.charge(stage, cost)
    sweep.ledger.rounds, sweep.ledger.is_cut_short = ledger.rounds, ledger.is_cut_short
    sweep.ledger.credit(STAGE, indices(verifier.broken & ~before))
    vars(sweep.evidence).update(vars(evidence), unbroken=sweep.evidence.unbroken)
    sweep.update_evidence()


def _search(sweep: Sweep, plan: Plan, ensemble: Policy, samples: Tensor) -> Stage[None]:
    evidence, verifier = sweep.evidence, sweep.verifier
    kinds = frozenset[Obstacle]()

    def jobs_of(steps: int, draws: int, start: Start, rows: Tensor, **options: Any) -> Jobs:
        by_row, targets = sweep.model.traits.draws_by_row, options.pop("targets", None)
        search = StochasticAscent.of(steps, draws, by_row=by_row, surrogates=kinds, **options)
        return Jobs.of(search, start, rows, evidence.seeds[rows], targets)

    yield from find_obstacles(evidence, plan)
    kinds = frozenset(evidence.obstacles) & (DISCRETE | {"detach", "function"})
    outcome = yield from run_jobs(STAGE, jobs_of(plan.stochastic_steps, 1, "clean", samples))
    if outcome is None:
        evidence.has_gradient = False
        evidence.no_gradient[samples] = True
        yield from ensemble(evidence, plan)
        return

    # The draws grow only where the gradient is noisy, and some draws may still go either way.
    found: StochasticMeasures = outcome.measures
    is_open = (found.chance - 0.5).abs() < 0.5 - plan.settled_chance
    wanted = (plan.least_signal / found.signal).log2().ceil().clamp_max(math.log2(plan.most_draws))
    tables = [
        (
            STAGE,
            jobs_of(plan.further_steps, 2**level, "best", rows, earlier_steps=plan.further_steps),
        )
        for level in range(1, int(math.log2(plan.most_draws)) + 1)
        if len(rows := samples[is_open & (wanted == level)])
    ]
    if tables:
        verifier.forget(torch.cat([jobs.sample for _, jobs in tables]))
        yield from run_side_by_side(tables)
        evidence.unbroken[samples] = verifier.open[samples]

    gains = (evidence.margin - evidence.clean_margin)[samples]
    is_masked = not gains.median() > 0 or found.no_gradient.any()
    if (
        is_masked
        or found.spread.median() < plan.faint_noise * gains.median()
        or evidence.traits.counts_pixels
    ):
        yield from ensemble(evidence, plan)
    elif evidence.traits.needed == 1 and evidence.candidates.sum(1).max() > 1:
        # The search has followed the nearest rival, and a steeper one may get further.
        ranked = evidence.ranked(evidence.reached, plan.likeliest_targets)
        behind = evidence.reached.gather(1, ranked[:, :1]) - evidence.reached.gather(
            1, ranked[:, 1:]
        )
        reach = torch.zeros_like(evidence.margin).index_put((samples,), gains)[:, None]
        is_due = evidence.unbroken[:, None] & (behind - evidence.margin[:, None] < reach)
        rows, ranks = is_due.nonzero().unbind(1)
        if len(rows):
            jobs = jobs_of(plan.further_steps, 1, "clean", rows, targets=ranked[rows, 1 + ranks])
            yield from run_jobs(STAGE, jobs)
