"""The stages of the minimum-norm search, which bring an example nearer to its sample."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices
from fw_plugins.evaluation.ensemble.estimates import closeness, slack
from fw_plugins.evaluation.ensemble.evidence import Evidence, highest_among
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Stage, once, run_jobs, run_side_by_side
from fw_plugins.evaluation.ensemble.surrogates import find_obstacles
from fw_plugins.evaluation.ensemble.targets import linearize, measure_random_moves
from fw_plugins.models.model import BLOCKING, FLOAT_NOISE, Obstacle
from fw_plugins.search.minimum_norm import FewestPixels, MinimumNorm
from fw_plugins.search.search import Jobs, Search, Start

# The radius search is expected to end within this share of the smallest distance.
TOLERANCE = 0.02


STAGE = "smallest perturbation"
# Restarts are tried on so many samples, and go to the others only if one of these comes nearer.
TRIED = 16
# The key that sets the choice of those samples apart from the searches' random numbers.
DRAW = -6


@dataclass(frozen=True)
class ShorteningRun:
    """The settings of one run of the minimum-norm search."""

    start: Start
    steps: int
    first_size: float
    smoothing: float = 0.0
    """The first width of the smoothed ReLUs, or 0 for the true gradient."""


FROM_CLEAN = ShorteningRun("clean", 6, 0.5)
BY_TARGET = ShorteningRun("clean", 10, 0.5)
FROM_EXAMPLE = ShorteningRun("best", 24, 1.0, smoothing=0.15)
POLISH = ShorteningRun("best", 12, 0.25)
# Each round of restarts, with the number of targets that it keeps. The ReLUs are smoothed widely,
# because the units that lead to the nearest example may be far from active at the clean input.
RESTARTS = (
    (9, ShorteningRun("clean", 20, 1.0, smoothing=0.5)),
    (5, ShorteningRun("vertex", 24, 0.5, smoothing=0.3)),
    (3, ShorteningRun("vertex", 36, 0.5, smoothing=0.15)),
    (2, ShorteningRun("vertex", 48, 1.0, smoothing=0.5)),
)


@once
def shorten_from_clean(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Find a first distance by a short search from the clean input."""
    yield from find_obstacles(evidence, plan)
    yield from run_jobs(STAGE, _jobs(evidence, plan, FROM_CLEAN, indices(evidence.unbroken)))


@once
def shorten_by_target(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Search towards each target that its gap cannot rule out within the distance found so far.

    The nearest target goes first, so that its example cuts the search for the others short.
    """
    yield from measure_random_moves(evidence, plan)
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
        jobs = _jobs(evidence, plan, BY_TARGET, samples, targets)
        yield from run_jobs(STAGE, replace(jobs, slack=allowed[samples]))
        evidence.attacked[samples, targets] = True


@once
def shorten_by_restarts(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Restart towards every likely target, and then for longer towards those that came nearest.

    On a rough model the gap at the clean input misranks the targets, and a short search ends in
    the first basin that it meets. A smooth model gains nothing, which a few samples show.
    """
    yield from measure_random_moves(evidence, plan)
    yield from find_obstacles(evidence, plan)
    tried = highest_among(derive(evidence.seeds, DRAW), evidence.unbroken, TRIED)
    yield from _restart(evidence, plan, 0, tried)
    if (evidence.of("restarts").gain(0) > TOLERANCE).any():
        for number in range(len(RESTARTS[: plan.rounds])):
            yield from _restart(evidence, plan, number, evidence.unbroken)


@once
def shorten_from_example(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Go on from the nearest example with smoothed ReLUs, which find a better basin."""
    yield from find_obstacles(evidence, plan)
    yield from run_jobs(STAGE, _jobs(evidence, plan, FROM_EXAMPLE, indices(evidence.unbroken)))


@once
def polish(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Finish the nearest example with short steps along the true gradient."""
    yield from find_obstacles(evidence, plan)
    yield from run_jobs(STAGE, _jobs(evidence, plan, POLISH, indices(evidence.unbroken)))


@once
def _linearize_every_target(evidence: Evidence, plan: Plan) -> Stage[None]:
    yield from linearize(evidence, plan, every_target=True)


def _restart(evidence: Evidence, plan: Plan, number: int, among: Tensor) -> Stage[None]:
    """Run one round of restarts, and record the share by which each sample came nearer."""
    record, distances = evidence.of("restarts"), evidence.distances
    assert distances is not None
    samples = indices(among & ~record.has_run(number))
    if len(samples) == 0:
        return
    count, budget = RESTARTS[number]
    nearness = -distances.by_target
    if number == 0:
        likeliest = evidence.ranked(evidence.reached, plan.likeliest_targets)
        nearness = closeness(evidence).scatter(1, likeliest, torch.inf)
    # A table has one job for each sample, so that the verifier measures every target's distance.
    tables = [
        (STAGE, _jobs(evidence, plan, budget, samples, targets, number))
        for targets in evidence.ranked(nearness, count)[samples].unbind(1)
    ]
    before = distances.nearest[samples]
    yield from run_side_by_side(tables)
    record.add_gains(number, samples, 1 - distances.nearest[samples] / before)


def _jobs(
    evidence: Evidence,
    plan: Plan,
    budget: ShorteningRun,
    samples: Tensor,
    targets: Tensor | None = None,
    number: int = 0,
) -> Jobs:
    """Return jobs of the minimum-norm search. ``number`` sets the seeds of a round apart."""
    # The other surrogates give a gradient other units than the scores.
    kinds: frozenset[Obstacle] = BLOCKING | {"relu"} if budget.smoothing else BLOCKING
    kinds &= frozenset(evidence.obstacles)
    traits = evidence.traits
    search: Search[Any]
    if traits.counts_pixels:
        search = FewestPixels(steps=budget.steps + plan.hull_steps, surrogates=kinds)
    else:
        search = MinimumNorm(
            steps=budget.steps,
            first_size=budget.first_size,
            momentum=plan.momentum,
            surrogates=kinds,
            noise=traits.noise,
            accepts_thin=traits.draws == 1 and traits.noise <= FLOAT_NOISE,
        )
    seeds = evidence.seeds_for(samples, number, -1 if targets is None else targets)
    jobs = Jobs.of(search, budget.start, samples, seeds, targets)
    if budget.smoothing:
        return replace(jobs, smoothing=torch.full_like(jobs.smoothing, budget.smoothing))
    return jobs
