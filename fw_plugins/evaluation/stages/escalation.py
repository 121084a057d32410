"""Spending by what pays: each later search starts on a few samples, and goes as far as its gains.

Breaks are too rare to sample, so margins are compared. A sample is judged by its own gains, and
those of its chunk can only add to its effort.
"""

import zlib
from dataclasses import replace

import torch
from torch import Tensor

from fw_plugins.core.tensors import indices, select
from fw_plugins.evaluation.known import Found, Known, Round, put
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.methods import Method, gains, methods, pays, root_mean_square
from fw_plugins.evaluation.stages.pairs import closeness, slack, with_outcomes
from fw_plugins.problem.best import Best, Problem
from fw_plugins.problem.model import Model
from fw_plugins.problem.probing import obstacles
from fw_plugins.search.base import Jobs
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import FrankWolfe

# Under these surrogates a gradient has other units than the scores, and so its gap says nothing.
RESCALING = frozenset({"softmax", "head", "saturation"})


def inspection(known: Known, plan: Plan) -> Round | None:
    """Which surrogates apply. A model may branch, so the suspect samples are among those run."""
    if known.obstacles is not None:
        return None
    chosen = known.closest(known.suspect, 2) | known.closest(~known.suspect, 2)

    def look(model: Model, problem: Problem, best: Best) -> Found:
        examples = select(best.examples, indices(chosen))
        return {"obstacles": obstacles(model, torch.cat([examples, examples[:1] / 2]))}

    return Round(
        "pairs",
        look,
        lambda known, found: replace(known, obstacles=tuple(sorted(found["obstacles"]))),
    )


def escalation(known: Known, plan: Plan) -> Round | None:
    every = methods(known, plan)
    chosen = [method for method in every if not _is_superseded(known, plan, method, every)]
    for method in every:  # the surrogates are compared before any spreads
        if method.stage in ("surrogates", "restarts") and (found := _floor(known, plan, method)):
            return found
    for number in range(max(len(method.rounds) for method in every)):
        for method in (method for method in chosen if number < len(method.rounds)):
            found = _floor(known, plan, method) or _spread(known, plan, method, number)
            if found:
                return found
    return None


def _is_superseded(known: Known, plan: Plan, method: Method, every: list[Method]) -> bool:
    """By a later one that has its surrogates too, and has paid on top of them."""
    kinds, later = method.rounds[0][0].surrogates, every[every.index(method) + 1 :]
    return method.stage in ("surrogates", "restarts") and any(
        kinds < other.rounds[0][0].surrogates and pays(known, plan, other.name) for other in later
    )


def _floor(known: Known, plan: Plan, method: Method) -> Round | None:
    """The closest calls among the suspect samples, and among the others."""
    tried, wanted = known.flags(f"{method.name} 0 tried"), torch.zeros_like(known.standing)
    for alike in (known.suspect, ~known.suspect):
        count = plan.closest - int((tried & alike).sum())
        wanted |= known.closest(alike & method.floor & ~tried, count)
    return _round(known, plan, method, 0, wanted) if wanted.any() else None


def typical_gain(known: Known, plan: Plan, method: Method, number: int) -> Tensor:
    """What each sample may expect of a round."""
    own = gains(known, method.name, number).clamp_min(0)
    pooled = root_mean_square(own[known.suspect]).where(
        known.suspect, root_mean_square(own[~known.suspect])
    )
    if number == 0:
        # A gradient search may expect as much again as the pairs found beyond their gaps.
        surprise = (known.leads - known.lead - known.gap).nan_to_num(0, 0, 0).amax(1)
        earlier = surprise * (method.stage in ("surrogates", "restarts"))
    elif isinstance(method.rounds[0][0], FiniteDifferences) and number == 1:
        earlier = typical_gain(known, plan, method, 0)  # finer blocks gain more
    else:
        earlier = plan.carried_gain * typical_gain(known, plan, method, number - 1)
    return own.fmax(pooled).fmax(earlier)


def _spread(known: Known, plan: Plan, method: Method, number: int) -> Round | None:
    reach = (plan.reach - plan.reach_per_round * number) * typical_gain(known, plan, method, number)
    is_near = known.estimate > -reach[:, None]
    is_due = is_near.any(1) | (known.margin > -reach)
    is_full = known.audited | known.flags("full effort")
    takes_all = is_full & (number < method.audited_rounds)
    if number == 0 and method.takes_all is not None:
        takes_all = takes_all | method.takes_all
    if number > 0:
        is_due &= known.flags(f"{method.name} {number - 1} tried")
    wanted = known.standing & (is_due | takes_all) & ~known.flags(f"{method.name} {number} tried")
    if wanted.any():
        return _round(known, plan, method, number, wanted)
    if number > 0 or not isinstance(method.rounds[0][0], FrankWolfe):
        return None
    # Only now the other targets, which a sample that has just fallen no longer needs.
    aimed = known.flags(f"{method.name} targets", known.leads)
    is_target = torch.zeros_like(aimed).scatter(1, _targets(known, plan), True)
    is_open = is_target & ~aimed & (known.standing & aimed.any(1))[:, None]
    pairs = is_open & (is_near | (takes_all & (method.name != "reversal"))[:, None])
    return _round(known, plan, method, 0, pairs) if pairs.any() else None


def _targets(known: Known, plan: Plan) -> Tensor:
    """Best first. Without gaps, the screening says which of many classes are worth a search."""
    close = closeness(known).scatter(
        1, known.ranked(known.estimate, plan.likeliest_targets), torch.inf
    )
    worthy = torch.zeros_like(close, dtype=torch.bool).scatter(
        1, known.ranked(close, plan.targets), True
    )
    is_usable = worthy | ~known.suspect[:, None]
    return known.ranked(known.estimate.masked_fill(~is_usable, torch.nan), plan.targets)


def _round(known: Known, plan: Plan, method: Method, number: int, wanted: Tensor) -> Round:
    """``wanted`` flags samples, or pairs of sample and target."""
    (search, start, count), name = method.rounds[number], f"{method.name} {number}"
    ranked, allowed = _targets(known, plan), None
    if wanted.ndim == 2:
        samples, targets = wanted.nonzero().unbind(1)
        turn = targets
        if isinstance(search, FrankWolfe) and not (
            search.surrogates & RESCALING or search.backwards
        ):
            allowed = slack(known, plan).clamp_min(plan.later_slack)[samples]
    else:
        samples = indices(wanted).repeat_interleave(count)
        turn = count + torch.arange(len(samples), device="cpu") % count
        # Turns 1, 2, 3, 4, ... go to the targets ranked 0, 1, 0, 2, ...: each half as often.
        rank = (turn & -turn).log2().round().long() % ranked.shape[1]
        targets = ranked[samples, rank] if search.has_gradient else ranked[samples]
    seeds = known.seeds_for(samples, zlib.crc32(name.encode()), turn)
    jobs, before = Jobs.of(search, start, samples, seeds, targets, allowed), known

    def learn(known: Known, found: Found) -> Known:
        known = known.with_flags(f"{name} tried", samples)
        if search.has_gradient and number == 0:
            aimed = known.flags(f"{method.name} targets", known.leads)
            known = known.with_table(f"{method.name} targets", put(aimed, (samples, targets), True))
        if not found:
            return known.with_flags(f"{method.name} blind", samples)
        if "flat" in found:
            known = replace(known, flat=put(known.flat, samples, found["flat"]))
        if isinstance(search, FrankWolfe) and not search.backwards:
            known = known.with_flags(f"{method.name} blind", samples[found["blind"]])
            known = with_outcomes(known, jobs, found) if number == 0 else known
        gain = gains(known, method.name, number).fmax(_gain(before, known, samples))
        return known.with_table(name, gain)

    return Round(method.stage, jobs, learn)


def _gain(before: Known, after: Known, samples: Tensor) -> Tensor:
    """A search stops at a break, short of what it could have gained. So a break counts double."""
    estimate = before.estimate.amax(1).fmax(before.margin).clamp_max(0)
    gain = (after.margin - estimate).where(after.standing, -2 * estimate).nan_to_num(0, 0, 0)
    return put(torch.full_like(gain, torch.nan), samples, gain[samples])
