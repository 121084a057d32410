"""The stage that attacks a model through its relaxed form, or through the user's surrogate.

Votes and neighbours give flat scores, which rank neither targets nor samples. So this stage spends
by the guide's margins, and not by the real ones as the ensemble does.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fw_plugins.bpda.detect import obstacles
from fw_plugins.bpda.guide import Guide, relax
from fw_plugins.bpda.searches import (
    FIRST_WIDTH,
    LAST_WIDTH,
    Crossings,
    RelaxedFrankWolfe,
    points_at_steps,
)
from fw_plugins.core.devices import upload
from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.ensemble.evidence import Evidence, GuidedRecord
from fw_plugins.evaluation.ensemble.methods import ascent
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.schedule import Method, Run, schedule
from fw_plugins.evaluation.ensemble.stage import Stage, call
from fw_plugins.evaluation.ensemble.surrogates import RELAXED, SURROGATE, WORTH_A_LOOK
from fw_plugins.models.model import BLOCKING, Model, Obstacle
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs, Search

STAGE = "relaxed model"

# The random points on which the steps are measured.
FITTING_POINTS = 32
# A guide is trusted if the real model confirms at least this share of the successes it claims.
CONFIRMED_SHARE = 0.75


def follow_guide(evidence: Evidence, plan: Plan, name: str) -> Stage[None]:
    """Run one guide's attempts until no target is left within their reach."""
    record = evidence.guided.get(name)
    if not evidence.unbroken.any():
        return
    is_tried = record is not None and evidence.of(name).has_run(0).any()
    if record is not None and is_tried and not _due(evidence, plan, name)[1].any():
        return

    def fit(model: Model, problem: Problem, verifier: Verifier) -> list[RelaxedFrankWolfe]:
        searches = _searches(evidence, plan, _guide(evidence, name, model, problem), problem)
        if record is None:
            evidence.guided[name] = _first_record(evidence, name, searches, model, problem)
        return searches

    if record is None or record.has_gradient:
        # A guide cannot be saved, but a resumed run fits the same one again.
        searches = yield from call(STAGE, fit)
        if searches:
            yield from schedule(evidence, plan, partial(_methods, name, searches))


def _methods(
    name: str, searches: list[RelaxedFrankWolfe], evidence: Evidence, plan: Plan
) -> Iterator[list[Method]]:
    """Yield a trial of each search beside plain BPDA, and then the attempts."""
    every, record = torch.ones_like(evidence.unbroken), evidence.guided[name]
    kinds = BLOCKING & set(evidence.obstacles)
    rivals = [*searches, ascent(evidence.traits, plan, plan.restart_steps, surrogates=kinds)]
    names = [f"{name} {number}" for number in range(len(rivals))]
    if not record.has_won or isinstance(searches[-1], Crossings):
        yield [
            _Trial(
                name=own,
                stage=STAGE,
                searches=[one],
                applies=every,
                trial_size=plan.closest,
                guide=name,
            )
            for own, one in zip(names, rivals, strict=True)
        ]
        *gains, plain = (float(evidence.of(own).gain(0).nansum()) for own in names)
        says_nothing = plain <= 0 or not evidence.unbroken[evidence.of(names[0]).has_run(0)].any()
        order = sorted(range(len(searches)), key=lambda number: -gains[number])
        record.has_won |= says_nothing or max(gains) > (1 + plan.relaxed_gain) * plain
        searches = [searches[number] for number in order]
    yield [_Attempts(name=name, stage=STAGE, searches=searches, applies=every)]


@dataclass(frozen=True, kw_only=True, eq=False)
class _Trial(Method):
    """One search on the safest samples, since a job that succeeds stops short of its gain."""

    guide: str

    def trial_order(self, evidence: Evidence) -> Tensor:
        return -evidence.guided[self.guide].clean.amax(1)

    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        return [torch.zeros_like(self.applies)]

    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        samples = indices(wanted)
        targets = evidence.ranked(evidence.guided[self.guide].blurred, 1)[samples, 0]
        return [_jobs(evidence, self.searches[0], samples, targets, evidence.seeds[samples])]

    def gains(self, evidence: Evidence, run: Run, before: Tensor) -> Tensor:
        clean = evidence.clean_margin[run.jobs.sample]
        return (clean if run.outcome is None else run.outcome.margin.clamp_max(0)) - clean


@dataclass(frozen=True, kw_only=True, eq=False)
class _Attempts(Method):
    """The plan's attempts, target by target. Its searches stand in the order of their trial."""

    def score(self, evidence: Evidence) -> Tensor:
        return evidence.best_estimate.clamp_max(0)

    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        return []

    def further_targets(self, evidence: Evidence, plan: Plan) -> tuple[int, Tensor]:
        return _due(evidence, plan, self.name)

    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        (samples, targets), attempt = wanted.nonzero(as_tuple=True), plan.attempts[number]
        search = self.searches[attempt.search % len(self.searches)]
        assert isinstance(search, RelaxedFrankWolfe)
        search = replace(search, steps=attempt.steps, last_width=attempt.widths[1])
        seeds = evidence.seeds_for(samples, zlib.crc32(self.name.encode()), number, targets)
        jobs = _jobs(evidence, search, samples, targets, seeds, attempt.widths[0])
        return [replace(jobs, start="uniform") if number else jobs]

    def gains(self, evidence: Evidence, run: Run, before: Tensor) -> Tensor:
        record, outcome, samples = evidence.guided[self.name], run.outcome, run.jobs.sample
        place, is_first = run.wanted.nonzero(as_tuple=True), not record.attempts.any()
        record.attempts[place] += 1
        if outcome is None or (is_first and outcome.measures.no_gradient.all()):
            record.has_gradient = False
        else:
            loss = outcome.measures.relaxed_loss.float()
            record.reached[place] = record.reached[place].fmax(loss)
            record.confirmed += int(outcome.fooled.sum())
            record.refuted += int(((loss > 0) & evidence.unbroken[samples]).sum())
            # After a lost trial it meets only what the other methods have left, so a break tells.
            record.has_won |= bool(outcome.fooled.any())
        evidence.has_working_surrogate = any(is_trusted(evidence, one) for one in evidence.guided)
        return super().gains(evidence, run, before)


def _first_record(
    evidence: Evidence, name: str, searches: list[RelaxedFrankWolfe], model: Model, problem: Problem
) -> GuidedRecord:
    """Measure the guide's clean margins, which rank the targets."""
    unknown = torch.full_like(evidence.reached, torch.nan)
    record = GuidedRecord(
        blurred=unknown.clone(),
        clean=unknown.clone(),
        reached=unknown,
        attempts=torch.zeros_like(evidence.reached, dtype=torch.long),
        has_gradient=bool(searches),
    )
    if not searches:
        return record
    guide = searches[0].guide
    for batch in indices(evidence.unbroken).split(model.batch_size):
        feasible, goal = problem.feasible.batch(batch), select(problem.goal, batch)
        inputs = feasible.inputs(torch.zeros_like(feasible.clean))
        for margins, width in ((record.blurred, FIRST_WIDTH), (record.clean, LAST_WIDTH)):
            margins[batch] = goal.margins(guide.logits(inputs, width, goal).float().cpu()).float()
    # Under a choice the real margins are too coarse to compare, and a user's surrogate is wanted.
    # But a choice that only bends the scores, and leaves them a gradient, must win its trial.
    only_bends = "head" in evidence.obstacles and not evidence.no_gradient.any()
    record.has_won = name == SURROGATE or ("choice" in guide.kinds and not only_bends)
    return record


def _due(evidence: Evidence, plan: Plan, name: str) -> tuple[int, Tensor]:
    """Return the next attempt's number, and the ``[samples, K]`` mask of the targets that get it.

    A guide that has lost its trial still meets the audit's samples and the closest calls.
    """
    record = evidence.guided[name]
    is_open = evidence.unbroken & ~record.clean.isnan().all(1) & record.has_gradient
    count = plan.attempts[0].targets if evidence.traits.needed == 1 else 1
    if not record.has_won:
        closest = evidence.closest(is_open, plan.closest) & (evidence.audit is not None)
        is_open &= evidence.full_effort | closest
        count = min(count, plan.likeliest_targets)
    likeliest = evidence.ranked(record.blurred, count)

    def among_first(number: int) -> Tensor:
        return is_open[:, None] & (record.attempts == 0) & evidence.mask_of(likeliest[:, :number])

    # The best targets go first, since a break spares the others.
    for due in (among_first(1), among_first(plan.likeliest_targets)):
        if due.any():
            return 0, due
    own = (record.reached - record.clean).nan_to_num(0, 0, 0).amax(1)
    gain, is_audited = own.fmax(own[is_open].nanmedian())[:, None], evidence.full_effort[:, None]
    due = among_first(count) & ((-record.clean < plan.attempts[0].reach * gain) | is_audited)
    for number, attempt in enumerate(plan.attempts[1 : plan.rounds] if record.has_won else (), 1):
        if due.any():
            return number - 1, due
        is_closest = evidence.mask_of(evidence.ranked(record.reached, attempt.targets))
        is_in_reach = (-record.reached < attempt.reach * gain) | (is_audited & (number == 1))
        if any(later.search for later in plan.attempts[number:]):
            # Another search may rank the targets otherwise, so the likeliest waits for it too.
            first = evidence.mask_of(likeliest[:, :1]) & is_in_reach.any(1, keepdim=True)
            is_closest, is_in_reach = is_closest | first, is_in_reach | first
        due = is_open[:, None] & (record.attempts == number) & is_closest & is_in_reach
    return int(record.attempts[due].max()) if due.any() else 0, due


def _jobs(
    evidence: Evidence,
    search: Search[Any],
    samples: Tensor,
    targets: Tensor,
    seeds: Tensor,
    width: float = FIRST_WIDTH,
) -> Jobs:
    # A goal that needs several targets at once has its own margin for that.
    jobs = Jobs.of(
        search, "clean", samples, seeds, targets if evidence.traits.needed == 1 else None
    )
    return replace(jobs, smoothing=torch.full_like(jobs.smoothing, width))


def _guide(evidence: Evidence, name: str, model: Model, problem: Problem) -> Guide | None:
    """Measure a model's steps on random allowed points, and return it relaxed."""
    rows = torch.arange(FITTING_POINTS, device="cpu")
    samples = rows % len(problem)
    feasible = problem.feasible.batch(samples)
    seeds = upload(derive(evidence.seeds[samples], rows), model.device)
    inputs = feasible.inputs(feasible.region.random_point(seeds), exact=True)
    source, kinds = model, frozenset(evidence.obstacles)
    if name == SURROGATE:
        assert model.surrogate is not None
        source, kinds = model.surrogate, obstacles(model.surrogate, inputs[:4])
    relaxation = relax(source, kinds, inputs) if kinds & WORTH_A_LOOK else None
    guide = Guide(source, model, kinds & BLOCKING, relaxation)
    if guide.staircase is not None and feasible.region.power is not None:
        closer = feasible.inputs(points_at_steps(guide.staircase, feasible, seeds), exact=True)
        guide = replace(guide, relaxation=relax(source, kinds, torch.cat([closer, inputs])))
    return None if guide.relaxation is None and name == RELAXED else guide


def _searches(
    evidence: Evidence, plan: Plan, guide: Guide | None, problem: Problem
) -> list[RelaxedFrankWolfe]:
    """Return the searches that can follow a guide in this region."""
    if guide is None:
        return []
    steps = plan.attempts[0].steps
    rule = ascent(evidence.traits, plan, steps).rule
    searches = [RelaxedFrankWolfe(steps=steps, rule=rule, guide=guide)]
    if guide.staircase is not None and problem.feasible.kind.power is not None:
        searches.append(Crossings(steps=steps, guide=guide.straightened()))
    if "relu" in evidence.obstacles:  # behind the steps, the network may be rough too
        kinds = guide.kinds | frozenset[Obstacle]({"relu"})
        searches += [replace(one, guide=replace(one.guide, kinds=kinds)) for one in searches]
    return searches


def is_trusted(evidence: Evidence, name: str) -> bool:
    """Return whether a guide leads somewhere, and the real model bears its claims out.

    The relaxed model is the real one at heart, so it need only raise its own margins. A user's
    surrogate might be anything, and must have led to a real example.
    """
    if (record := evidence.guided.get(name)) is None or not (
        record.has_won and record.has_gradient
    ):
        return False
    is_moving = name == RELAXED and bool((record.reached > record.clean).any())
    is_honest = record.confirmed >= CONFIRMED_SHARE * (record.confirmed + record.refuted)
    return is_honest and (is_moving or record.confirmed > 0)
