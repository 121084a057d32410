"""The stages of the minimum-norm search, which bring an example nearer to its sample."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.evaluation.ensemble.estimates import closeness, slack
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.plan import Plan, ShorteningRun
from fw_plugins.evaluation.ensemble.schedule import Method, schedule
from fw_plugins.evaluation.ensemble.stage import Stage, once, run_jobs
from fw_plugins.evaluation.ensemble.surrogates import find_obstacles
from fw_plugins.evaluation.ensemble.targets import linearize, measure_random_moves
from fw_plugins.models.model import BLOCKING, FLOAT_NOISE, Obstacle
from fw_plugins.search.minimum_norm import FewestPixels, MinimumNorm
from fw_plugins.search.search import Jobs, Search

# The radius search is expected to end within this share of the smallest distance.
TOLERANCE = 0.02


STAGE = "smallest perturbation"


@once
def shorten_from_clean(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Find a first distance by a short search from the clean input."""
    yield from find_obstacles(evidence, plan)
    yield from run_jobs(STAGE, _jobs(evidence, plan, plan.from_clean, indices(evidence.unbroken)))


@once
def shorten_by_target(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Search towards each target that its gap cannot rule out within the distance found so far.

    The nearest target goes first, so that its example cuts the search for the others short.
    """
    yield from measure_random_moves(evidence, plan, evidence.unbroken)
    yield from _linearize_every_target(evidence, plan)
    yield from find_obstacles(evidence, plan)
    linear = evidence.linear
    while True:
        allowed = slack(evidence, plan)
        is_open = (linear.margin + allowed[:, None] * linear.gap > 0) | evidence.suspect[:, None]
        is_open &= linear.margin.isfinite() & evidence.unbroken[:, None] & ~evidence.attacked
        if not is_open.any():
            return
        samples = indices(is_open.any(1))
        nearness = (linear.gap / -linear.margin).where(is_open, torch.nan)
        targets = evidence.ranked(nearness, 1)[samples, 0]
        jobs = _jobs(evidence, plan, plan.by_target, samples, targets)
        yield from run_jobs(STAGE, replace(jobs, slack=allowed[samples]))
        evidence.attacked[samples, targets] = True


@once
def shorten_by_restarts(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Restart towards every likely target, and then for longer towards those that came nearest.

    On a rough model the gap at the clean input misranks the targets, and a short search ends in
    the first basin that it meets. A smooth model gains nothing, which a few samples show.
    """
    yield from measure_random_moves(evidence, plan, evidence.unbroken)
    yield from find_obstacles(evidence, plan)
    method = _Restarts(
        name="restarts",
        stage=STAGE,
        searches=[
            _search(evidence, plan, run) for _, run in plan.shortening_restarts[: plan.rounds]
        ],
        applies=evidence.unbroken,
        trial_size=plan.shortening_trial,
    )
    yield from schedule(evidence, plan, lambda evidence, plan: [[method]])


@once
def shorten_from_example(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Go on from the nearest example with smoothed ReLUs, which find a better basin."""
    yield from find_obstacles(evidence, plan)
    yield from run_jobs(STAGE, _jobs(evidence, plan, plan.from_example, indices(evidence.unbroken)))


@once
def polish(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Finish the nearest example with short steps along the true gradient."""
    yield from find_obstacles(evidence, plan)
    yield from run_jobs(STAGE, _jobs(evidence, plan, plan.last_polish, indices(evidence.unbroken)))


@once
def _linearize_every_target(evidence: Evidence, plan: Plan) -> Stage[None]:
    yield from linearize(evidence, plan, every_target=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Restarts(Method):
    """The restarts, whose gain is the share by which a sample has come nearer."""

    def score(self, evidence: Evidence) -> Tensor:
        assert evidence.distances is not None
        return -evidence.distances.nearest.log()

    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        record = evidence.of(self.name)
        first = self.applies & (record.gain(0) > TOLERANCE).any()
        return [first & (record.has_run(n - 1) if n else True) for n in range(len(self.searches))]

    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        assert evidence.distances is not None
        (count, budget), samples = plan.shortening_restarts[number], indices(wanted)
        nearness = -evidence.distances.by_target
        if number == 0:
            likeliest = evidence.ranked(evidence.reached, plan.likeliest_targets)
            nearness = closeness(evidence).scatter(1, likeliest, torch.inf)
        # A table has one job for each sample, so the verifier measures every target's distance.
        ranked = evidence.ranked(nearness, count)[samples].unbind(1)
        return [_jobs(evidence, plan, budget, samples, targets, number) for targets in ranked]


def _jobs(
    evidence: Evidence,
    plan: Plan,
    budget: ShorteningRun,
    samples: Tensor,
    targets: Tensor | None = None,
    number: int = 0,
) -> Jobs:
    """Return jobs of the minimum-norm search. ``number`` sets the seeds of a round apart."""
    search = _search(evidence, plan, budget)
    seeds = evidence.seeds_for(samples, number, -1 if targets is None else targets)
    jobs = Jobs.of(search, budget.start, samples, seeds, targets)
    if budget.smoothing:
        return replace(jobs, smoothing=torch.full_like(jobs.smoothing, budget.smoothing))
    return jobs


def _search(evidence: Evidence, plan: Plan, budget: ShorteningRun) -> Search[Any]:
    # The other surrogates give a gradient other units than the scores.
    kinds: frozenset[Obstacle] = BLOCKING | {"relu"} if budget.smoothing else BLOCKING
    kinds &= frozenset(evidence.obstacles)
    traits = evidence.traits
    if traits.counts_pixels:
        return FewestPixels(steps=budget.steps + plan.hull_steps, surrogates=kinds)
    is_exact = budget is plan.last_polish or not traits.search_error
    return MinimumNorm(
        steps=budget.steps,
        first_size=budget.first_size,
        momentum=plan.momentum,
        surrogates=kinds,
        noise=traits.noise,
        accepts_thin=is_exact and traits.draws == 1 and traits.noise <= FLOAT_NOISE,
        is_exact=is_exact,
    )
