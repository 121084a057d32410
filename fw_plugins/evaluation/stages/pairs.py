"""The cheap stages, which trust the gradient: each pair of sample and class that its gap allows."""

from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.core.step_rules import Linear, Shrinking
from fw_plugins.evaluation.known import Found, Known, Round, put
from fw_plugins.evaluation.plan import Plan
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.linear import Linearisation, Probes
from fw_plugins.search.search import Jobs


def ascent(known: Known, plan: Plan, steps: int, **options: Any) -> FrankWolfe:
    """A run from afar."""
    if known.norm == "L1":
        return FrankWolfe(
            steps=plan.l1_steps * steps, rule=Shrinking(), momentum=plan.momentum, **options
        )
    return FrankWolfe(steps=steps, rule=Linear(), momentum=plan.momentum, **options)


def _verified(known: Known, plan: Plan) -> Known:
    """A win at low precision that the verifier refused would put every search within reach."""
    if plan.precision is None or known.needed > 1:
        return known
    is_refused = (known.leads > 0) & known.standing[:, None]
    return replace(known, leads=known.margin[:, None].where(is_refused, known.leads))


def opening(known: Known, plan: Plan) -> Round | None:
    """A few steps on cross-entropy, which fell the easy samples."""
    samples = indices(known.standing & ~known.flags("opening"))
    if len(samples) == 0:
        return None

    def learn(known: Known, found: Found) -> Known:
        blind = put(known.blind, samples, found.get("blind", True))
        known = replace(_verified(known, plan), blind=blind, has_gradient=bool(found))
        return known.with_flags("opening", samples)

    search = FrankWolfe(
        steps=plan.opening_steps, loss="ce", momentum=plan.momentum, precision=plan.precision
    )
    allowed = torch.full_like(known.margin[samples], plan.opening_slack)
    jobs = Jobs.of(search, "clean", samples, known.seeds[samples], slack=allowed)
    return Round("opening", replace(jobs, claims_close_calls=known.needed > 1), learn)


def screening(known: Known, plan: Plan) -> Round | None:
    """Random moves, which show how every class responds, and later test the gradients."""
    samples = indices(known.standing & ~known.flags("screening"))
    if len(samples) == 0:
        return None
    has_many = known.leads.shape[1] - 1 > plan.targets

    def learn(known: Known, found: Found) -> Known:
        moved = found["moved"].float()
        steepness = (moved[..., 1:] - moved[..., :1]).square().mean(2).sqrt()
        return replace(
            known,
            moved=put(known.moved, samples, moved[..., :2]),
            steepness=put(known.steepness, samples, steepness.nan_to_num(0, 0, 0)),
        ).with_flags("screening", samples)

    search = Probes(width=1 + (plan.screening_moves if has_many else 1))
    jobs = Jobs.of(search, "clean", samples, known.seeds[samples])
    return Round("pairs", replace(jobs, claims_close_calls=False), learn)


def closeness(known: Known) -> Tensor:
    """Each class's steepness over what it lacks. A low logit alone rules out no class."""
    own = known.steepness
    usual = own.nanmedian(1, keepdim=True).values
    # A few moves can miss a steep class by chance, but the chunk's other samples will not.
    pooled = (own / usual).nan_to_num(torch.nan, torch.nan).square().nanmean(0).sqrt() * usual
    return own.fmax(pooled) / (-known.moved[..., 0]).clamp_min(torch.finfo(own.dtype).tiny)


def linearisation(known: Known, plan: Plan) -> Round | None:
    """A gradient for each likely target, and for further ones while any could be in reach."""
    if known.obstacles is not None:
        return None
    is_taken = ~known.gap.isnan()
    taken, close = is_taken.sum(1), closeness(known).nan_to_num(0.0)
    # The classes with gradients tell how steepness translates into a gap.
    rate = (known.gap / -known.lead / close).nan_to_num(0, 0, 0).amax(1)
    could_reach = close.masked_fill(is_taken, 0).amax(1) * rate * plan.screening_error > 1
    can_fall = (known.lead + known.gap > 0).any(1) & ~known.flags("pairs", known.gap).any(1)
    is_due = (taken == 0) | (could_reach & ~can_fall & (taken < plan.target_rounds * plan.targets))
    samples = indices(known.standing & ~known.blind & is_due & (taken < is_taken.shape[1] - 1))
    if len(samples) == 0:
        return None
    close = close.scatter(1, known.ranked(known.leads, plan.likeliest_targets), torch.inf)
    targets = known.ranked(close.masked_fill(is_taken, -1), plan.targets)[samples]
    place = samples[:, None], targets

    def learn(known: Known, found: Found) -> Known:
        if not found:
            return replace(known, blind=put(known.blind, samples, True))
        lead, gap = found["lead"].float(), found["gap"].float().nan_to_num(0, 0, 0)
        is_new = ~is_taken[place]
        return replace(
            known,
            lead=put(known.lead, place, lead),
            gap=put(known.gap, place, gap),
            expected=put(known.expected, place, (lead + gap).where(is_new, known.expected[place])),
            misled=put(known.misled, samples, _is_misled(known, plan, known.moved[place], found)),
        )

    jobs = Jobs.of(Linearisation(), "clean", samples, known.seeds[samples], targets)
    return Round("pairs", jobs, learn)


def _is_misled(known: Known, plan: Plan, moved: Tensor, found: Found) -> Tensor:
    """A rough model misses only the long move, and one that rounds finely only the short one."""
    lead, forecast = found["lead"].float()[..., None], found["forecast"].float()
    is_measured = (moved - lead).isfinite()  # not for a class that is masked out
    measured, forecast = (moved - lead).where(is_measured, 0), forecast.where(is_measured, 0)
    error = (measured - forecast).square().sum(1)
    size = (measured.square() + forecast.square()).sum(1)
    scale = (lead[..., 0].abs() + found["gap"].float()).nan_to_num(0, 0, 0).amax(1, keepdim=True)
    noise = lead.shape[1] * (known.noise / 8 * scale).square()
    return torch.all(error > plan.forecast_error * size + noise, 1) & (known.draws == 1)


def slack(known: Known, plan: Plan) -> Tensor:
    """The gap's track record, on each sample and on all but the oddest twentieth of its chunk."""
    own = ((known.leads - known.lead) / known.gap).nan_to_num(0, 0, 0).amax(1)
    usual = own.where(own > 0, torch.nan).nanquantile(0.95)
    return (plan.slack_headroom * own.fmax(usual)).clamp_min(plan.least_slack)


def pairs(known: Known, plan: Plan) -> Round | None:
    """Each sample's most promising target, and then every other that its gap cannot rule out."""
    if known.obstacles is not None:  # the later searches have taken over
        return None
    tried, allowed = known.flags("pairs", known.gap), slack(known, plan)
    is_open = known.standing[:, None] & ~tried & known.lead.isfinite()
    first = known.ranked(known.lead + known.gap, 1)
    wanted = is_open & torch.zeros_like(tried).scatter(1, first, ~tried.any(1, keepdim=True))
    if not wanted.any():
        wanted = is_open & (known.lead + allowed[:, None] * known.gap > 0)
    if not wanted.any():
        return None
    samples, targets = wanted.nonzero().unbind(1)
    search = ascent(known, plan, plan.pair_steps, precision=plan.precision)

    def learn(known: Known, found: Found) -> Known:
        known = _verified(known, plan).with_table("pairs", tried | wanted)
        return with_outcomes(known, jobs, found) if found else known

    jobs = Jobs.of(search, "clean", samples, known.seeds[samples], targets, allowed[samples])
    return Round("pairs", jobs, learn)


def subsets(known: Known, plan: Plan) -> Round | None:
    """For a top-k goal: each set of k targets that can all lead on their own."""
    if known.needed == 1 or "subset" in known.tables:
        return None
    ranked = known.ranked(known.estimate, plan.targets)
    # By their weakest member, so that the likeliest sets come first.
    lasts = range(known.needed - 1, ranked.shape[1])
    every = (
        (*rest, last) for last in lasts for rest in combinations(range(last), known.needed - 1)
    )
    sets = list(islice(every, plan.subsets))
    targets = ranked[:, torch.tensor(sets, device="cpu")]
    weakest = known.estimate.gather(1, targets.flatten(1)).view_as(targets).amin(2)
    samples, choices = ((weakest > 0) & known.standing[:, None]).nonzero().unbind(1)
    decided = known.with_table("subset", targets[:, 0])
    if len(samples) == 0:
        return Round("pairs", None, lambda known, found: decided)

    def learn(known: Known, found: Found) -> Known:
        margins = torch.full_like(weakest, -torch.inf)
        margins[samples, choices] = found["margin"].float() if found else 0.0
        best = margins.argmax(1)[:, None, None].expand(-1, 1, known.needed)
        return known.with_table("subset", targets.gather(1, best)[:, 0])

    search, allowed = ascent(known, plan, plan.restart_steps), slack(known, plan)[samples]
    jobs = Jobs.of(
        search, "clean", samples, known.seeds[samples], targets[samples, choices], allowed
    )
    return Round("pairs", jobs, learn)


def with_outcomes(known: Known, jobs: Jobs, found: Found) -> Known:
    """A job that its gap cut short leaves a promise, and one that went all the way leaves none."""
    place = jobs.sample, jobs.target[:, 0]
    reached = found["leads"].gather(1, jobs.target)[:, 0] + found["gap"]
    promise = reached.where(found["step"] < jobs.search.steps, torch.nan)
    return replace(
        known, expected=put(known.expected, place, promise.where(promise < 0, torch.nan))
    )
