"""The cheap stages, which trust the gradient and attack only what a gap puts in reach."""

from dataclasses import replace
from itertools import combinations, islice

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices
from fw_plugins.evaluation.ensemble.estimates import (
    closeness,
    likely_targets,
    record_promises,
    slack,
)
from fw_plugins.evaluation.ensemble.evidence import Evidence, highest_among
from fw_plugins.evaluation.ensemble.methods import ascent, opening_search
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Stage, once, run_jobs
from fw_plugins.models.model import Obstacle
from fw_plugins.problem.goals import pick
from fw_plugins.problem.objectives import FarSide
from fw_plugins.search.linear import Linearisation, Probes
from fw_plugins.search.search import Jobs

# The key that sets the choice of the tested samples apart from the searches' random numbers.
FORECAST_DRAW = -6


@once
def break_easy_samples(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Take a few steps on the goal's own loss, which also show where there is no gradient."""
    samples = indices(evidence.unbroken)
    allowed = torch.full_like(evidence.margin[samples], plan.opening_slack)
    jobs = Jobs.of(opening_search(plan), "clean", samples, evidence.seeds[samples], slack=allowed)
    jobs = replace(jobs, claims_close_calls=evidence.traits.needed > 1)
    outcome = yield from run_jobs("cross-entropy", jobs)
    evidence.has_gradient = outcome is not None
    evidence.no_gradient[samples] = True if outcome is None else outcome.measures.no_gradient


def measure_random_moves(evidence: Evidence, plan: Plan, among: Tensor) -> Stage[None]:
    """Record how each margin responds to random moves, which rank targets and test gradients."""
    linear = evidence.linear
    if not len(samples := indices(among & evidence.unbroken & linear.steepness.isnan().all(1))):
        return
    search = Probes(width=2 + (plan.screening_moves if _has_many(evidence, plan) else 1))
    jobs = Jobs.of(search, "clean", samples, evidence.seeds[samples])
    outcome = yield from run_jobs("targeted", replace(jobs, claims_close_calls=False))
    assert outcome is not None
    margins = outcome.measures.moved.float()
    moved = margins[..., 1:] - margins[..., :1]
    linear.clean[samples], linear.moved[samples] = margins[..., 0], moved[..., :2]
    linear.steepness[samples] = moved[..., 1:].square().mean(2).sqrt().nan_to_num(0, 0, 0)


def _has_many(evidence: Evidence, plan: Plan) -> bool:
    return int(evidence.candidates.sum(1).max()) > plan.targets


def check_forecasts(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Find the gradients that do not foretell what small moves do.

    That takes passes at full precision. So it is done for a few samples, for those whose vertex has
    gained far from what its gap promised, and for all only once one has failed.
    """
    linear = evidence.linear
    promise = (linear.margin + linear.gap).nan_to_num(-torch.inf).amax(1) - evidence.clean_margin
    kept = (evidence.margin - evidence.clean_margin) / promise
    is_odd = ~((kept - 1).abs() < plan.vertex_error) | evidence.no_gradient
    missing = plan.forecasts_tested - int((~linear.steepness.isnan().all(1)).sum())
    few = highest_among(derive(evidence.seeds, FORECAST_DRAW), evidence.unbroken, missing)
    for among in (few | is_odd, None):
        if among is None and not evidence.gradient_mismatch.any():
            return
        yield from measure_random_moves(
            evidence, plan, evidence.unbroken if among is None else among
        )
        evidence.gradient_mismatch = _misses_forecast(evidence, plan)


@once
def attack_targets_in_reach(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Attack each sample's most promising target, and then all that their gaps cannot rule out."""
    while True:
        yield from linearize(evidence, plan)
        wanted = _targets_in_reach(evidence, plan)
        if not wanted.any():
            return
        samples, targets = wanted.nonzero().unbind(1)
        search = ascent(evidence.traits, plan, plan.pair_steps)
        allowed = slack(evidence, plan)[samples]
        jobs = Jobs.of(search, "clean", samples, evidence.seeds[samples], targets, allowed)
        outcome = yield from run_jobs("targeted", jobs)
        evidence.attacked |= wanted
        if outcome is not None:
            record_promises(evidence, jobs, outcome)


def attack_far_side(
    evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle] = frozenset()
) -> Stage[None]:
    """Attack each target once more, for the peak that a curved margin has behind the sample."""
    if not evidence.traits.is_curved:
        return
    record = evidence.of(" ".join(["far side", *sorted(kinds)]))
    wanted = evidence.attacked | evidence.mask_of(likely_targets(evidence, plan))
    samples, targets = (wanted & evidence.unbroken[:, None] & ~record.aimed).nonzero().unbind(1)
    if len(samples):
        search = ascent(
            evidence.traits, plan, plan.pair_steps, objective=FarSide(), surrogates=kinds
        )
        jobs = Jobs.of(search, "clean", samples, evidence.seeds[samples], targets)
        yield from run_jobs("targeted", jobs)
        record.aimed[samples, targets] = True


def linearize(evidence: Evidence, plan: Plan, *, every_target: bool = False) -> Stage[None]:
    """Take a gradient for each likely target, and for further ones while any could be in reach.

    Args:
        evidence: What is known of the samples. It gains their margins and gaps.
        plan: The budgets.
        every_target: Go on with a sample even though one target promises to break it already.
    """
    linear = evidence.linear
    if _has_many(evidence, plan):
        yield from measure_random_moves(evidence, plan, evidence.unbroken)
    while len(samples := indices(_needs_gradients(evidence, plan, every_target=every_target))):
        is_taken = ~linear.gap.isnan()
        highest = evidence.ranked(evidence.reached, plan.likeliest_targets)
        close = closeness(evidence).nan_to_num(0.0).scatter(1, highest, torch.inf)
        targets = evidence.ranked(close.masked_fill(is_taken, -1), plan.targets)[samples]
        jobs = Jobs.of(Linearisation(), "clean", samples, evidence.seeds[samples], targets)
        before = evidence.margin[samples]
        outcome = yield from run_jobs("targeted", jobs)
        if outcome is None:
            evidence.no_gradient[samples] = True
            continue
        place = samples[:, None], targets
        margin, gap = (
            outcome.measures.margin.float(),
            outcome.measures.gap.float().nan_to_num(0, 0, 0),
        )
        linear.margin[place], linear.gap[place] = margin, gap
        evidence.promised[place] = evidence.promised[place].where(is_taken[place], margin + gap)
        linear.forecast[place] = outcome.measures.forecast.float()
        if evidence.traits.needed == 1:  # the verifier has tried the most promising target's vertex
            best = samples, pick(targets, (margin + gap).nan_to_num(-torch.inf).argmax(1))
            tried = evidence.margin[samples].where(evidence.margin[samples] > before, -torch.inf)
            evidence.reached[best] = evidence.reached[best].maximum(tried)
    yield from check_forecasts(evidence, plan)


@once
def attack_sets_of_targets(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Attack each set of targets that can all succeed alone, if the goal needs several at once."""
    needed = evidence.traits.needed
    if needed == 1:
        return
    ranked = evidence.ranked(evidence.estimate, plan.targets)
    # By their weakest member, so that the likeliest sets come first.
    lasts = range(needed - 1, ranked.shape[1])
    sets = ((*rest, last) for last in lasts for rest in combinations(range(last), needed - 1))
    targets = ranked[:, torch.tensor(list(islice(sets, plan.subsets)), device="cpu")]
    weakest = evidence.estimate.gather(1, targets.flatten(1)).view_as(targets).amin(2)
    samples, choices = ((weakest > 0) & evidence.unbroken[:, None]).nonzero().unbind(1)
    margins = torch.full_like(weakest, -torch.inf)
    if len(samples):
        search = ascent(evidence.traits, plan, plan.restart_steps)
        seeds, allowed = evidence.seeds[samples], slack(evidence, plan)[samples]
        jobs = Jobs.of(search, "clean", samples, seeds, targets[samples, choices], allowed)
        outcome = yield from run_jobs("targeted", jobs)
        margins[samples, choices] = 0.0 if outcome is None else outcome.margin.float()
    evidence.subset = targets.take_along_dim(margins.argmax(1)[:, None, None], 1)[:, 0]


def _needs_gradients(evidence: Evidence, plan: Plan, *, every_target: bool) -> Tensor:
    linear = evidence.linear
    is_taken = ~linear.gap.isnan()
    taken, close = is_taken.sum(1), closeness(evidence).nan_to_num(0.0)
    # The targets with gradients tell how steepness translates into a gap.
    rate = (linear.gap / -linear.margin / close).nan_to_num(0, 0, 0).amax(1)
    could_reach = close.masked_fill(is_taken, 0).amax(1) * rate * plan.screening_error > 1
    if not every_target:  # a target that promises a break is attacked first
        could_reach &= evidence.attacked.any(1) | ~(linear.margin + linear.gap > 0).any(1)
    has_more = (evidence.candidates & ~is_taken).any(1)
    return evidence.unbroken & ~evidence.no_gradient & has_more & ((taken == 0) | could_reach)


def _targets_in_reach(evidence: Evidence, plan: Plan) -> Tensor:
    """Return each sample's best target, or once those have run, all the others in reach."""
    linear = evidence.linear
    is_open = evidence.unbroken[:, None] & ~evidence.attacked & linear.margin.isfinite()
    best = evidence.mask_of(evidence.ranked(linear.margin + linear.gap, 1))
    is_open &= linear.margin + slack(evidence, plan)[:, None] * linear.gap > 0
    first = is_open & best & ~evidence.attacked.any(1, keepdim=True)
    return first if first.any() else is_open


def _misses_forecast(evidence: Evidence, plan: Plan) -> Tensor:
    """Return a mask of the samples whose gradients missed the effect of both random moves.

    A rough model misses only the long move, and one that rounds finely only the short one.
    """
    linear, traits = evidence.linear, evidence.traits
    is_measured = (linear.moved + linear.forecast).isfinite()  # not a score that is masked out
    measured, forecast = (one.where(is_measured, 0) for one in (linear.moved, linear.forecast))
    error = (measured - forecast).square().sum(1)
    size = (measured.square() + forecast.square()).sum(1)
    scale = (linear.margin.abs() + linear.gap).nan_to_num(0, 0, 0).amax(1, keepdim=True)
    noise = is_measured.sum(1) * (traits.noise / 8 * scale).square()
    return torch.all(error > plan.forecast_error * size + noise, 1) & traits.tests_forecasts
