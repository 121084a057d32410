"""Spending by what pays: each later search starts on a few samples, and goes as far as its gains.

Breaks are too rare to sample, so margins are compared. A sample is judged by its own gains, and
those of its chunk can only add to its effort.
"""

import zlib
from dataclasses import replace

import torch
from torch import Tensor

from fw_plugins.core.random import uniform
from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.known import Found, Known, Round, put
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.methods import (
    Method,
    gains,
    gradient_methods,
    methods,
    pays,
    pooled,
)
from fw_plugins.evaluation.stages.pairs import closeness, slack, with_outcomes
from fw_plugins.models.bpda.detect import obstacles
from fw_plugins.models.model import Model
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs, Start

# Under these surrogates a gradient has other units than the scores, and so its gap says nothing.
RESCALING = frozenset({"preprocessing", "softmax", "head", "saturation"})
# Stands for a margin of minus infinity, as the logarithm of a probability of 0 gives.
FAR = 1e6


def inspection(known: Known, plan: Plan) -> Round | None:
    """Which surrogates apply. A model may branch, so the suspect samples are among those run."""
    if known.obstacles is not None:
        return None
    chosen = known.closest(known.suspect, 2) | known.closest(~known.suspect, 2)

    def look(model: Model, problem: Problem, best: Verifier) -> Found:
        examples = select(best.examples, indices(chosen))
        return {"kinds": sorted(obstacles(model, torch.cat([examples, examples[:1] / 2])))}

    return Round(
        "pairs", look, lambda known, found: replace(known, obstacles=tuple(found["kinds"]))
    )


def escalation(known: Known, plan: Plan) -> list[Round]:
    """First the surrogates, one by one. Then every search's next round, side by side."""
    gradients = gradient_methods(known, plan)
    for method in gradients:
        # One that pays spreads before the next is tried, which then shows only what it adds.
        wanted = _floor(known, plan, method)
        if method.name == "head" and known.needed == 1:  # bent scores may hide the nearest class
            wanted = wanted[:, None] & _flagged(known, _targets(known, plan))
        if not wanted.any() and pays(known, plan, method.name):
            wanted = _due(known, method, 0, _reach(known, plan, method)[0])
        if wanted.any():
            return [_round(known, plan, method, 0, wanted)]

    rounds: list[Round] = []
    is_waiting = torch.zeros_like(known.standing)
    for method in methods(known, plan, gradients):
        if rounds and not method.searches[0].has_gradient and known.is_doubted.any():
            break  # on such samples it can be dear, and so is judged by what it adds
        reach, is_busy = _reach(known, plan, method), is_waiting
        for number in range(len(reach)):
            wanted = _due(known, method, number, reach[number]) & ~is_busy
            is_busy = is_busy | wanted
            if number == 0 and method in gradients:  # the others start from what this finds
                is_waiting = wanted
            wanted = wanted | _audited(known, method, number)
            wanted = wanted | _floor(known, plan, method) if number == 0 else wanted
            if wanted.any():
                rounds.append(_round(known, plan, method, number, wanted))
        if (pairs := _other_targets(known, plan, method, reach[0])).any():
            rounds.append(_round(known, plan, method, 0, pairs))
    return rounds


def _floor(known: Known, plan: Plan, method: Method) -> Tensor:
    """The closest calls among the suspect samples, and among the others."""
    tried, wanted = ~gains(known, method.name, 0).isnan(), torch.zeros_like(known.standing)
    for alike in (known.suspect, ~known.suspect):
        if (count := plan.closest - int((tried & alike).sum())) > 0:
            wanted |= known.closest(alike & method.floor & ~tried, count)
    return wanted


def _reach(known: Known, plan: Plan, method: Method) -> list[Tensor]:
    """For each round, the deficit that each sample may hope to make up."""
    carried = plan.carried_continuing if method.continues else plan.carried_restarting
    expected = (
        torch.zeros_like(known.margin) if method.lasting_prior is None else method.lasting_prior
    )
    reaches = []
    for number in range(len(method.searches)):
        expected = expected.fmax(pooled(known, gains(known, method.name, number)))
        multiple = plan.continuing_reach if method.continues else plan.reach
        hoped = expected if number or method.prior is None else expected.fmax(method.prior)
        reaches.append(multiple * (1 - plan.reach_per_round * number) * hoped)
        expected = carried * expected
    return reaches


def _due(known: Known, method: Method, number: int, reach: Tensor) -> Tensor:
    is_due = known.best_estimate.clamp_min(-FAR) > -reach
    if number > 0:
        is_due &= ~gains(known, method.name, number - 1).isnan()
    elif method.takes_all is not None:
        is_due |= method.takes_all
    return known.standing & is_due & gains(known, method.name, number).isnan()


def _audited(known: Known, method: Method, number: int) -> Tensor:
    is_due = known.gets_full_effort & (number < method.audited_rounds)
    return known.standing & is_due & gains(known, method.name, number).isnan()


def _other_targets(known: Known, plan: Plan, method: Method, reach: Tensor) -> Tensor:
    """They come after each sample's closest target, which often spares them."""
    aimed = known.flags(f"{method.name} targets", known.leads)
    is_full = known.gets_full_effort & (method.takes_all is not None)
    is_open = known.standing & (aimed.any(1) | is_full)
    is_aimed = method.searches[0].has_gradient and not method.continues and known.needed == 1
    if not (is_aimed and is_open.any()):
        return torch.zeros_like(aimed)
    is_due = known.estimate.clamp_min(-FAR) > -reach[:, None]
    if method.takes_all is not None:
        is_due |= (method.takes_all | is_full)[:, None]
    if method.searches[0].surrogates == {"relu"}:  # a sound gap tells sooner than a damped one
        is_far = known.lead + _later_slack(known, plan)[:, None] * known.gap < 0
        is_due &= ~is_far | known.suspect[:, None]
    targets = _targets(known, plan)
    aimed = aimed.scatter(1, targets[:, :1], aimed.gather(1, targets[:, :1]) | ~aimed.any(1, True))
    return is_open[:, None] & _flagged(known, targets) & is_due & ~aimed


def _later_slack(known: Known, plan: Plan) -> Tensor:
    return slack(known, plan).clamp_min(plan.later_slack)


def _flagged(known: Known, classes: Tensor) -> Tensor:
    return torch.zeros_like(known.leads, dtype=torch.bool).scatter(1, classes, True)


def _targets(known: Known, plan: Plan) -> Tensor:
    """Best first. Without sound gaps, the screening says which of many classes are worth it."""
    estimate = known.estimate
    close = closeness(known).scatter(1, known.ranked(estimate, plan.likeliest_targets), torch.inf)
    is_worthy = _flagged(known, known.ranked(close, plan.targets))
    return known.ranked(
        estimate.where(is_worthy | ~known.suspect[:, None], torch.nan), plan.targets
    )


def _jobs(known: Known, plan: Plan, method: Method, number: int, wanted: Tensor) -> Jobs:
    """``wanted`` flags samples, or pairs of sample and target."""
    search, allowed = method.searches[number], None
    if wanted.ndim == 2:
        samples, targets = wanted.nonzero().unbind(1)
        turn = targets
        if isinstance(search, FrankWolfe) and not (
            search.surrogates & RESCALING or search.backwards
        ):
            allowed = _later_slack(known, plan)[samples]
    else:
        count = 1 if method.continues else plan.restarts[number]
        samples, ranked = indices(wanted).repeat_interleave(count), _targets(known, plan)
        turn = count + torch.arange(len(samples), device="cpu") % count
        # Turns 1, 2, 3, 4, ... go to the targets ranked 0, 1, 0, 2, ...: each half as often.
        rank = (turn & -turn).log2().round().long() % ranked.shape[1]
        targets = ranked[samples, rank] if search.has_gradient else ranked[samples]
        if number == 0 and method.takes_all is not None and search.has_gradient:
            # Surrogates are compared on one target, or a better target would pass for their gain.
            first = known.tables.get("first target", torch.full_like(known.labels, -1))[samples]
            targets = first.where(first >= 0, targets)
        if known.needed > 1 and search.has_gradient:
            targets = known.tables["subset"][samples]
    seeds = known.seeds_for(samples, zlib.crc32(method.name.encode()), number, turn)
    start: Start = "best" if method.continues else "vertex" if number else "clean"
    jobs = Jobs.of(search, start, samples, seeds, targets, allowed)
    if start == "best":
        return replace(jobs, smoothing=0 * jobs.smoothing)
    if start == "vertex":  # no one width suits every model
        least, most = plan.restart_smoothing
        return replace(jobs, smoothing=least * (most / least) ** uniform(seeds + 1, 1)[:, 0])
    return jobs


def _round(known: Known, plan: Plan, method: Method, number: int, wanted: Tensor) -> Round:
    jobs = _jobs(known, plan, method, number, wanted)
    samples, search = jobs.sample, jobs.search
    before = known.best_estimate[samples].clamp(-FAR, 0)

    def learn(known: Known, found: Found) -> Known:
        if search.has_gradient and jobs.start == "clean":
            aimed = known.flags(f"{method.name} targets", known.leads)
            aimed = put(aimed, (samples, jobs.target[:, 0]), True)
            known = known.with_table(f"{method.name} targets", aimed)
            if method.takes_all is not None and wanted.ndim == 1:
                first = known.tables.get("first target", torch.full_like(known.labels, -1))
                known = known.with_table("first target", put(first, samples, jobs.target[:, 0]))
            if found and method.name != "reversal" and known.needed == 1:
                known = with_outcomes(known, jobs, found)
            known = known.with_flags(
                f"{method.name} blind", samples[found.get("blind", slice(None))]
            )
        if "flat" in found:
            known = replace(known, flat=put(known.flat, samples, found["flat"]))
        gain = torch.zeros_like(before)
        if found:  # a job stops at a break, short of what it could gain, so a break counts double
            margin, mark = found["margin"].float(), before
            if not method.continues:  # restarts that ran side by side share one gain
                reached = known.tables.get("restarts' best", known.clean_margin)
                mark = before.maximum(reached[samples].clamp_max(0))
                reached = reached.scatter_reduce(0, samples, margin, "amax")
                known = known.with_table("restarts' best", reached)
            gain = (margin - mark).where(~found["fooled"], -2 * mark)
        table = gains(known, method.name, number)
        table = put(table, samples, table[samples].nan_to_num(0))
        table.scatter_reduce_(0, samples, gain.nan_to_num(0, 0, 0), "amax")
        return known.with_table(f"{method.name} {number}", table)

    return Round(method.stage, jobs, learn)
