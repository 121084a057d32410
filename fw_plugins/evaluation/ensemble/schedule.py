"""Spending by what pays: each method starts on a few samples, and goes as far as its gains reach.

Breaks are too rare to sample, so methods are judged by their gain: how far they raise a margin
beyond what was known or promised.
"""

import zlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.core.random import uniform
from fw_plugins.core.rows import indices
from fw_plugins.engine.jobs import Outcome
from fw_plugins.evaluation.ensemble.estimates import likely_targets, slack, typical_gain
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.methods import Method, applicable_methods
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Stage, run_side_by_side
from fw_plugins.evaluation.ensemble.surrogates import gradient_methods
from fw_plugins.evaluation.ensemble.targets import record_promises
from fw_plugins.search.finite_differences import DifferencesMeasures
from fw_plugins.search.search import Jobs

# The shortfall at a margin of minus infinity, as the logarithm of a probability of 0 gives.
LARGEST_SHORTFALL = 1e6


@dataclass(frozen=True)
class Trial:
    """One round of one method, on some samples."""

    method: Method
    number: int
    wanted: Tensor
    """A mask of samples, or a ``[samples, K]`` mask of targets."""


def escalate(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Run the dearer methods, round by round, until none has a sample left within its reach."""
    while evidence.unbroken.any():
        gradients = gradient_methods(evidence, plan)
        trials = _surrogate_trial(evidence, plan, gradients) or _trials(evidence, plan, gradients)
        if not trials:
            return
        tables = [(trial.method.stage, _jobs(evidence, plan, trial)) for trial in trials]
        before = evidence.best_estimate.clamp(-LARGEST_SHORTFALL, 0)
        outcomes = yield from run_side_by_side(tables)
        for trial, (_, jobs), outcome in zip(trials, tables, outcomes, strict=True):
            _record(evidence, trial, jobs, outcome, before)


def worth_running(margin: Tensor, reach: Tensor) -> Tensor:
    """Return a mask of the margins that lack less than a method may hope to gain."""
    return margin.clamp_min(-LARGEST_SHORTFALL) > -reach


def reaches(evidence: Evidence, plan: Plan, method: Method) -> list[Tensor]:
    """Return, for each of a method's rounds, the shortfall that each sample may hope to make up.

    That is a multiple of the typical gain. Gains are taken to have an exponential tail, so a
    round that costs twice as much is worth it over a reach that is shorter by a fixed amount.

    One price per pass for every method would be simpler, and misses breaks on rough models. The
    special cases are there for these reasons:

    - A method that goes on from the best point gains in jumps, after rounds that gain nothing, so
      it carries most of its hope on. A restart that gains nothing is nearly the last word, and
      carrying as much would only add cost.
    - The priors let a sample's own roughness speak for it. Without them, a hard sample that is
      evaluated alone has no neighbour whose gain would keep the method going.
    - The longer reach of those methods keeps such a sample in their last and dearest rounds.
    """
    record = evidence.of(method.name)
    carried = plan.carried_continuing if method.continues else plan.carried_restarting
    multiple = plan.continuing_reach if method.continues else plan.reach
    expected = method.lasting_prior
    if expected is None:
        expected = torch.zeros_like(evidence.margin)
    found = []
    for number in range(len(method.searches)):
        expected = expected.fmax(typical_gain(evidence, record.gain(number)))
        hoped = expected if number or method.prior is None else expected.fmax(method.prior)
        found.append(multiple * (1 - plan.reach_per_round * number) * hoped)
        expected = carried * expected
    return found


def _surrogate_trial(evidence: Evidence, plan: Plan, gradients: list[Method]) -> list[Trial]:
    """Return the next trial of a surrogate, if one is due.

    They run one at a time. One that pays spreads before the next is tried, which then shows only
    what it adds.
    """
    for method in gradients:
        wanted = _closest_calls(evidence, plan, method)
        if wanted.any() and method.tries_every_target and evidence.traits.needed == 1:
            wanted = wanted[:, None] & evidence.mask_of(likely_targets(evidence, plan))
        if not wanted.any() and method.pays:
            wanted = _in_reach(evidence, method, 0, reaches(evidence, plan, method)[0])
        if wanted.any():
            return [Trial(method, 0, wanted)]
    return []


def _trials(evidence: Evidence, plan: Plan, gradients: list[Method]) -> list[Trial]:
    """Return every method's next round. They run side by side, which keeps the batches full."""
    trials: list[Trial] = []
    is_waiting = torch.zeros_like(evidence.unbroken)
    for method in applicable_methods(evidence, plan, gradients):
        if trials and not method.has_gradient and evidence.unchecked_or_suspect.any():
            break  # on such samples it can be dear, and so waits to be judged by what it adds
        reach = reaches(evidence, plan, method)
        # A sample is in one of a method's rounds at a time, so that each can build on the last.
        is_busy = is_waiting
        for number in range(len(reach)):
            in_reach = _in_reach(evidence, method, number, reach[number]) & ~is_busy
            is_busy = is_busy | in_reach
            if number == 0 and method in gradients:  # the others start from what this finds
                is_waiting = in_reach
            wanted = in_reach | _audited(evidence, method, number)
            if number == 0:
                wanted |= _closest_calls(evidence, plan, method)
            if wanted.any():
                trials.append(Trial(method, number, wanted))
        further = _further_targets(evidence, plan, method, reach[0])
        if further.any():
            trials.append(Trial(method, 0, further))
    return trials


def _closest_calls(evidence: Evidence, plan: Plan, method: Method) -> Tensor:
    """Return the samples on which a method's gain is still to be measured, whatever it yields."""
    tried, suspect = evidence.of(method.name).has_run(0), evidence.suspect
    wanted = torch.zeros_like(tried)
    for alike in (suspect, ~suspect):
        if (count := (method.closest or plan.closest) - int((tried & alike).sum())) > 0:
            wanted |= evidence.closest(alike & method.tried_on & ~tried, count)
    return wanted


def _in_reach(evidence: Evidence, method: Method, number: int, reach: Tensor) -> Tensor:
    """Return the samples that are due for one of a method's rounds."""
    record = evidence.of(method.name)
    is_due = worth_running(evidence.best_estimate, reach)
    if number > 0:
        is_due &= record.has_run(number - 1)
    elif method.required_for is not None:
        is_due |= method.required_for
    return evidence.unbroken & is_due & ~record.has_run(number)


def _audited(evidence: Evidence, method: Method, number: int) -> Tensor:
    """Return the samples that get one of a method's rounds as a part of the full effort."""
    is_due = evidence.full_effort & (number < method.audited_rounds)
    return evidence.unbroken & is_due & ~evidence.of(method.name).has_run(number)


def _further_targets(evidence: Evidence, plan: Plan, method: Method, reach: Tensor) -> Tensor:
    """Return the other targets in reach. They wait for each sample's best, which may spare them."""
    aimed = evidence.of(method.name).aimed
    required = torch.zeros_like(evidence.unbroken)
    is_open = aimed.any(1)
    if method.required_for is not None:
        required = method.required_for | evidence.full_effort
        is_open |= evidence.full_effort
    is_open &= evidence.unbroken
    if not (method.aims_at_one and evidence.traits.needed == 1 and is_open.any()):
        return torch.zeros_like(aimed)
    is_due = worth_running(evidence.estimate, reach[:, None]) | required[:, None]
    if method.trusts_first_gap:
        linear = evidence.linear
        is_far = linear.margin + _later_slack(evidence, plan)[:, None] * linear.gap < 0
        is_due &= ~is_far | evidence.suspect[:, None]
    targets = likely_targets(evidence, plan)
    runs_now = evidence.mask_of(targets[:, :1]) & ~aimed.any(1, keepdim=True)
    return is_open[:, None] & evidence.mask_of(targets) & is_due & ~aimed & ~runs_now


def _later_slack(evidence: Evidence, plan: Plan) -> Tensor:
    return slack(evidence, plan).clamp_min(plan.later_slack)


def _jobs(evidence: Evidence, plan: Plan, trial: Trial) -> Jobs:
    method, number, allowed = trial.method, trial.number, None
    restarts = method.restarts or plan.restarts
    if trial.wanted.ndim == 2:
        samples, targets = trial.wanted.nonzero().unbind(1)
        turn = targets
        if method.stops_by_gap:
            allowed = _later_slack(evidence, plan)[samples]
    else:
        count = 1 if method.continues else restarts.counts[number]
        samples = indices(trial.wanted).repeat_interleave(count)
        turn = count + torch.arange(len(samples), device="cpu") % count
        targets = _targets_by_turn(evidence, plan, trial, samples, turn)
    search = method.searches[number]
    seeds = evidence.seeds_for(samples, zlib.crc32(method.name.encode()), number, turn)
    if method.continues:
        jobs = Jobs.of(search, "best", samples, seeds, targets, allowed)
        return replace(jobs, smoothing=0 * jobs.smoothing)
    if number == 0:
        jobs = Jobs.of(search, "clean", samples, seeds, targets, allowed)
        return replace(jobs, smoothing=torch.full_like(jobs.smoothing, method.smoothing))
    least, most = restarts.smoothing  # no one width suits every model
    smoothing = least * (most / least) ** uniform(seeds + 1, 1)[:, 0]
    return replace(Jobs.of(search, "vertex", samples, seeds, targets, allowed), smoothing=smoothing)


def _targets_by_turn(
    evidence: Evidence, plan: Plan, trial: Trial, samples: Tensor, turn: Tensor
) -> Tensor:
    if not trial.method.has_targets:
        return torch.full_like(samples, -1)
    ranked = likely_targets(evidence, plan)
    if not trial.method.has_gradient:
        return ranked[samples]
    if evidence.subset is not None:
        return evidence.subset[samples]
    # Turns 1, 2, 3, 4, ... go to the targets ranked 0, 1, 0, 2, ...: each half as often.
    rank = (turn & -turn).log2().round().long() % ranked.shape[1]
    targets = ranked[samples, rank]
    if trial.number == 0 and trial.method.required_for is not None:
        # Surrogates are compared on one target, or a better target would pass for their gain.
        first = evidence.first_target[samples]
        return first.where(first >= 0, targets)
    return targets


def _record(
    evidence: Evidence, trial: Trial, jobs: Jobs, outcome: Outcome | None, before: Tensor
) -> None:
    """Write down a trial's outcome. ``before`` is each sample's best estimate before the round."""
    method, samples = trial.method, jobs.sample
    record = evidence.of(method.name)
    if method.aims_at_one and jobs.start == "clean":
        record.aimed[samples, jobs.target[:, 0]] = True
        record.no_gradient[
            samples if outcome is None else samples[outcome.measures.no_gradient]
        ] = True
        if method.required_for is not None and trial.wanted.ndim == 1:
            evidence.first_target[samples] = jobs.target[:, 0]
        if outcome is not None and method.leaves_promise and evidence.traits.needed == 1:
            record_promises(evidence, jobs, outcome)
    if outcome is None:
        record.add_gains(trial.number, samples, torch.zeros_like(before[samples]))
        return
    if isinstance(outcome.measures, DifferencesMeasures):
        evidence.flat[samples] = outcome.measures.flat
    margin, mark = outcome.margin.float(), before[samples]
    if evidence.traits.draws > 1:  # a job's best is its luckiest draw, so the verifier must agree
        margin = margin.minimum(evidence.margin[samples])
    if not method.continues:  # restarts that ran side by side share one gain
        mark = mark.maximum(evidence.restart_margin[samples].clamp_max(0))
        evidence.restart_margin.scatter_reduce_(0, samples, margin, "amax")
    # A job stops at a break, short of what it could gain, so a break counts double.
    record.add_gains(trial.number, samples, (margin - mark).where(~outcome.fooled, -2 * mark))
