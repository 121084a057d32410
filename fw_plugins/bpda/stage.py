"""The stage that attacks a model through its relaxed form, or through the user's surrogate.

Votes and neighbours give flat scores, which rank neither targets nor samples. So this stage spends
by the guide's margins, and not by the real ones as the escalation does.
"""

import zlib
from dataclasses import dataclass, replace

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
from fw_plugins.evaluation.ensemble.evidence import Evidence, GuidedRecord, highest_among
from fw_plugins.evaluation.ensemble.methods import ascent
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Stage, call, run_jobs, run_side_by_side
from fw_plugins.evaluation.ensemble.surrogates import RELAXED, SURROGATE, WORTH_A_LOOK
from fw_plugins.models.model import BLOCKING, Model, Obstacle
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs

STAGE = "relaxed model"

# The random points on which the steps are measured.
FITTING_POINTS = 32
# The relaxed search takes over from plain BPDA if it adds this share to that one's gain.
TELLING_GAIN = 0.03
# A guide is trusted if the real model confirms at least this share of the successes it claims.
CONFIRMED_SHARE = 0.75


@dataclass(frozen=True)
class Attempt:
    """One more run on a target. Each is longer than the last, and goes to closer calls.

    Attributes:
        steps: The length of the run.
        targets: How many of a sample's targets may get it.
        reach: A target gets it if it lacks less than this multiple of what the runs have gained.
        widths: The first and the last width. Coarse steps need a sharp end, and many fine ones a
            soft end, so the attempts differ.
        search: The rank of its search among those that are worth running.
    """

    steps: int
    targets: int
    reach: float
    widths: tuple[float, float]
    search: int = 0


ATTEMPTS = (
    Attempt(steps=30, targets=9, reach=1.5, widths=(FIRST_WIDTH, LAST_WIDTH)),
    Attempt(steps=40, targets=2, reach=0.3, widths=(FIRST_WIDTH, 4 * LAST_WIDTH)),
    Attempt(steps=50, targets=2, reach=0.15, widths=(FIRST_WIDTH / 2, LAST_WIDTH / 2), search=1),
    Attempt(steps=100, targets=1, reach=0.1, widths=(FIRST_WIDTH, 2 * LAST_WIDTH)),
)


def follow_guide(evidence: Evidence, plan: Plan, name: str) -> Stage[None]:
    """Run one guide's attempts until no target is left within their reach."""
    record = evidence.guided.get(name)
    if not evidence.unbroken.any() or (
        record is not None and not _due(evidence, plan, record).any()
    ):
        return

    def fit(model: Model, problem: Problem, verifier: Verifier) -> list[RelaxedFrankWolfe]:
        return _searches(evidence, plan, _guide(evidence, name, model, problem), problem)

    # A guide cannot be saved, but a resumed run fits the same one again.
    searches = yield from call(STAGE, fit)
    if record is None:
        record = yield from _first_record(evidence, plan, name, searches)
        evidence.guided[name] = record
    # With other batches, a resumed run's fit may not find the staircase again.
    record.searches = [min(n, len(searches) - 1) for n in record.searches] if searches else []
    while (due := _due(evidence, plan, record)).any():
        yield from _attempt(evidence, name, record, [searches[n] for n in record.searches], due)
        evidence.has_working_surrogate = any(is_trusted(evidence, one) for one in evidence.guided)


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
    steps = ATTEMPTS[0].steps
    rule = ascent(evidence.traits, plan, steps).rule
    searches = [RelaxedFrankWolfe(steps=steps, rule=rule, guide=guide)]
    if guide.staircase is not None and problem.feasible.kind.power is not None:
        searches.append(Crossings(steps=steps, guide=guide.straightened()))
    if "relu" in evidence.obstacles:  # behind the steps, the network may be rough too
        kinds = guide.kinds | frozenset[Obstacle]({"relu"})
        searches += [replace(one, guide=replace(one.guide, kinds=kinds)) for one in searches]
    return searches


def _first_record(
    evidence: Evidence, plan: Plan, name: str, searches: list[RelaxedFrankWolfe]
) -> Stage[GuidedRecord]:
    """Rank the targets by the guide's clean margins, and find out which searches are worth it."""
    unknown = torch.full_like(evidence.reached, torch.nan)
    record = GuidedRecord(
        blurred=unknown.clone(),
        clean=unknown.clone(),
        reached=unknown,
        attempts=torch.zeros_like(evidence.reached, dtype=torch.long),
    )
    if not searches:
        return record
    guide, samples = searches[0].guide, indices(evidence.unbroken)

    def measure(model: Model, problem: Problem, verifier: Verifier) -> None:
        for batch in samples.split(model.batch_size):
            feasible, goal = problem.feasible.batch(batch), select(problem.goal, batch)
            inputs = feasible.inputs(torch.zeros_like(feasible.clean))
            for margins, width in ((record.blurred, FIRST_WIDTH), (record.clean, LAST_WIDTH)):
                margins[batch] = goal.margins(
                    guide.logits(inputs, width, goal).float().cpu()
                ).float()

    yield from call(STAGE, measure)
    # Under a choice the real margins are too coarse to compare, and a user's surrogate is wanted.
    # But a choice that only bends the scores, and leaves them a gradient, is cheaper to skip.
    only_bends = "head" in evidence.obstacles and not evidence.no_gradient.any()
    is_required = name == SURROGATE or ("choice" in guide.kinds and not only_bends)
    if is_required and not isinstance(searches[-1], Crossings):
        record.searches = list(range(len(searches)))
    else:
        record.searches = yield from _compare(evidence, plan, record, searches, is_required)
    return record


def _compare(
    evidence: Evidence,
    plan: Plan,
    record: GuidedRecord,
    searches: list[RelaxedFrankWolfe],
    is_required: bool,
) -> Stage[list[int]]:
    """Return the numbers of the searches that beat plain BPDA, which costs less, the best first.

    They run on the safest samples, since a job that succeeds stops short of what it could gain.
    """
    samples = indices(highest_among(-record.clean.amax(1), evidence.unbroken, plan.closest))
    targets = evidence.ranked(record.blurred, 1)[samples, 0]
    plain = ascent(
        evidence.traits, plan, plan.restart_steps, surrogates=BLOCKING & set(evidence.obstacles)
    )
    tables = [
        _jobs(evidence, search, samples, targets, evidence.seeds[samples]) for search in searches
    ]
    tables.append(replace(tables[0], search=plain))
    outcomes = yield from run_side_by_side([(STAGE, jobs) for jobs in tables])
    clean = evidence.clean_margin[samples]
    margins = [clean if outcome is None else outcome.margin.clamp_max(0) for outcome in outcomes]
    *gains, plain_gain = (float((margin - clean).nan_to_num(0, 0, 0).sum()) for margin in margins)
    order = sorted(range(len(searches)), key=lambda number: -gains[number])
    says_nothing = plain_gain <= 0 or not evidence.unbroken[samples].any()
    if is_required or says_nothing:
        return order
    return [number for number in order if gains[number] > (1 + TELLING_GAIN) * plain_gain]


def _due(evidence: Evidence, plan: Plan, record: GuidedRecord) -> Tensor:
    """Return the ``[samples, K]`` mask of the targets that get their next attempt now."""
    is_new = record.attempts == 0
    is_open = (evidence.unbroken & ~record.clean.isnan().all(1) & bool(record.searches))[:, None]
    count = ATTEMPTS[0].targets if evidence.traits.needed == 1 else 1
    likeliest = evidence.ranked(record.blurred, count)

    def among_first(number: int) -> Tensor:
        return is_open & is_new & evidence.mask_of(likeliest[:, :number])

    # The best targets go first, since a break spares the others.
    for due in (among_first(1), among_first(plan.likeliest_targets)):
        if due.any():
            return due
    own = (record.reached - record.clean).nan_to_num(0, 0, 0).amax(1)
    gain = own.fmax(own[is_open[:, 0]].nanmedian())[:, None]
    is_audited = evidence.full_effort[:, None]
    due = among_first(count) & ((-record.clean < ATTEMPTS[0].reach * gain) | is_audited)
    for number, attempt in enumerate(ATTEMPTS[1 : plan.rounds], 1):
        if due.any():
            break
        is_closest = evidence.mask_of(evidence.ranked(record.reached, attempt.targets))
        is_in_reach = (-record.reached < attempt.reach * gain) | (is_audited & (number == 1))
        due = is_open & (record.attempts == number) & is_closest & is_in_reach
    return due


def _attempt(
    evidence: Evidence,
    name: str,
    record: GuidedRecord,
    searches: list[RelaxedFrankWolfe],
    due: Tensor,
) -> Stage[None]:
    """Run the next attempt on some targets, which have all had the same number."""
    samples, targets = place = due.nonzero(as_tuple=True)
    number = int(record.attempts[place][0])
    attempt = ATTEMPTS[number]
    first, last = attempt.widths
    search = replace(searches[attempt.search % len(searches)], steps=attempt.steps, last_width=last)
    seeds = evidence.seeds_for(samples, zlib.crc32(name.encode()), number, targets)
    jobs = _jobs(evidence, search, samples, targets, seeds)
    if number:
        jobs = replace(jobs, start="uniform", smoothing=torch.full_like(jobs.smoothing, first))
    outcome = yield from run_jobs(STAGE, jobs)
    is_first = not record.attempts.any()
    record.attempts[place] += 1
    if outcome is None or (is_first and outcome.measures.no_gradient.all()):
        record.searches = []
        return
    loss = outcome.measures.relaxed_loss.float()
    record.reached[place] = record.reached[place].fmax(loss)
    record.confirmed += int(outcome.fooled.sum())
    record.refuted += int(((loss > 0) & evidence.unbroken[samples]).sum())


def _jobs(
    evidence: Evidence, search: RelaxedFrankWolfe, samples: Tensor, targets: Tensor, seeds: Tensor
) -> Jobs:
    # A goal that needs several targets at once has its own margin for that.
    jobs = Jobs.of(
        search, "clean", samples, seeds, targets if evidence.traits.needed == 1 else None
    )
    return replace(jobs, smoothing=torch.full_like(jobs.smoothing, FIRST_WIDTH))


def is_trusted(evidence: Evidence, name: str) -> bool:
    """Return whether a guide leads somewhere, and the real model bears its claims out.

    The relaxed model is the real one at heart, so it need only raise its own margins. A user's
    surrogate might be anything, and must have led to a real example.
    """
    if (record := evidence.guided.get(name)) is None or not record.searches:
        return False
    is_moving = name == RELAXED and bool((record.reached > record.clean).any())
    is_honest = record.confirmed >= CONFIRMED_SHARE * (record.confirmed + record.refuted)
    return is_honest and (is_moving or record.confirmed > 0)
