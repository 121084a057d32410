"""Each stage alone: evidence made by hand goes in, and the jobs that it asks for are checked."""

from dataclasses import replace

import pytest
import torch

from fw_plugins.engine.jobs import Outcome
from fw_plugins.evaluation.ensemble.audit import audit, audit_counts, sample_size
from fw_plugins.evaluation.ensemble.estimates import on_plateau
from fw_plugins.evaluation.ensemble.evidence import AuditRecord, Evidence, ProblemTraits
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.policy import run_asfw_where_gap_fails
from fw_plugins.evaluation.ensemble.schedule import schedule
from fw_plugins.evaluation.ensemble.surrogates import ensemble_methods
from fw_plugins.evaluation.ensemble.targets import attack_targets_in_reach, break_easy_samples
from fw_plugins.evaluation.result.confidence import Audit, could_fall
from fw_plugins.search.frank_wolfe import FrankWolfeMeasures
from fw_plugins.search.random_search import Square

PLAN = Plan()


def linearized(margins, gaps):
    """Evidence about samples whose margins and gaps have all been measured."""
    margins = torch.as_tensor(margins, dtype=torch.float32)
    every = torch.ones_like(margins, dtype=torch.bool)
    evidence = Evidence.before_any_search(
        ProblemTraits(shape=[1, 4, 4]),
        torch.arange(len(margins)),
        every,
        every[:, 0],
        margins.amax(1),
    )
    evidence.linear.margin = margins.clone()
    evidence.linear.gap = torch.as_tensor(gaps, dtype=torch.float32).expand_as(margins).clone()
    evidence.linear.moved[:], evidence.linear.steepness[:] = margins[..., None], 1.0
    evidence.reached = margins.clone()
    return evidence


def spread_out(count=40):
    """Sample n lacks (n + 1) / 10 on its one target, and has no gap left."""
    return linearized(-torch.arange(1.0, count + 1)[:, None] / 10, 0.01)


def drive(stage, evidence, gain=lambda name, jobs: 0.0):
    """Play the engine and the verifier: each job gains what `gain` says. Returns all the jobs."""
    asked, answer = [], None
    while True:
        try:
            tables = stage.send(answer).tables
        except StopIteration:
            return asked
        asked += tables
        answer = [outcome_of(evidence, jobs, gain(name, jobs)) for name, jobs in tables]
        for (_, jobs), outcome in zip(tables, answer, strict=True):
            evidence.margin.scatter_reduce_(0, jobs.sample, outcome.margin, "amax")
        evidence.unbroken &= evidence.margin <= 0


def outcome_of(evidence, jobs, gain):
    margin, none = evidence.margin[jobs.sample] + gain, torch.zeros(len(jobs))
    measures = FrankWolfeMeasures(none, none.bool(), none) if jobs.search.has_gradient else None
    steps = torch.full_like(jobs.sample, jobs.search.steps)
    return Outcome(margin, margin > 0, evidence.reached[jobs.sample], none.bool(), steps, measures)


def escalate(evidence, plan):
    return schedule(evidence, plan, ensemble_methods)


def samples_of(asked, stage):
    return {sample for name, jobs in asked if name == stage for sample in jobs.sample.tolist()}


def test_the_best_target_goes_first_and_then_only_those_that_their_gaps_allow():
    evidence = linearized([[-1.0, -1.5, -9.0], [-8.0, -7.0, -9.0]], 0.9)
    asked = drive(attack_targets_in_reach(evidence, PLAN), evidence)
    pairs = [torch.stack([jobs.sample, jobs.target[:, 0]], 1).tolist() for _, jobs in asked]
    assert pairs == [[[0, 0]], [[0, 1]]]


def test_a_target_that_cannot_count_is_never_ranked():
    evidence = linearized([[-1.0, -2.0, -3.0]] * 2, 1.0)
    evidence.candidates = torch.tensor([[False, True, True], [False, False, True]])
    assert evidence.ranked(evidence.reached, 9).tolist() == [[1, 2], [2, 2]]


def test_a_stage_that_has_ended_is_skipped_on_resuming():
    evidence = spread_out(3)
    assert len(drive(break_easy_samples(evidence, PLAN), evidence)) == 1
    assert drive(break_easy_samples(evidence, PLAN), evidence) == []


def test_methods_that_gain_nothing_meet_only_the_closest_calls():
    evidence = spread_out()
    asked = drive(escalate(evidence, PLAN), evidence)
    assert {name for name, _ in asked} == {
        "random restarts",
        "reversed gradient",
        "square search",
    }
    assert all(set(jobs.sample.tolist()) <= set(range(PLAN.closest)) for _, jobs in asked)


@pytest.mark.parametrize(("stage", "reached"), [("random restarts", 14), ("square search", 29)])
def test_a_method_spreads_as_far_as_its_gains_reach(stage, reached):
    """Gains of about 0.25 reach 6 times as far, or 12 times for a method whose rounds add up."""
    evidence = spread_out(100)
    asked = drive(escalate(evidence, PLAN), evidence, lambda name, jobs: 0.25 * (name == stage))
    assert set(range(reached)) <= samples_of(asked, stage) <= set(range(3 * reached))


def test_square_outlasts_rounds_without_gain_where_the_gaps_were_outdone():
    def rounds(surprise):
        evidence = spread_out(1)
        evidence.linear.margin -= surprise
        asked = drive(escalate(evidence, PLAN), evidence)
        return sum(isinstance(jobs.search, Square) for _, jobs in asked)

    assert rounds(0.0) == 1
    assert rounds(3.0) >= 4


def test_a_plateau_is_a_promise_of_a_break_that_was_not_kept():
    margins = [[-10.0, -11.0]] * 9
    gaps = [[12.0, 12.0], [30.0, 1.0], [10.5, 1.0], *[[8.0, 8.0]] * 6]
    evidence = linearized(margins, gaps)
    evidence.attacked[:], evidence.reached[:], evidence.margin[:] = True, -0.7, -0.7
    assert not on_plateau(evidence, PLAN).any()
    ((_, jobs),) = drive(run_asfw_where_gap_fails(evidence, PLAN), evidence)
    assert jobs.sample.tolist() == [1]  # it gained less than half of its gap
    committee = replace(evidence, obstacles=["head", "softmax"])
    assert on_plateau(committee, PLAN).tolist() == [True] * 3 + [False] * 6
    evidence.linear.gap[:4] = 12.0  # more than a third
    assert on_plateau(evidence, PLAN).all()


def test_every_survivor_with_an_untrusted_gap_gets_a_full_run_of_asfw():
    evidence = spread_out()
    assert drive(run_asfw_where_gap_fails(evidence, PLAN), evidence) == []
    evidence = spread_out()
    evidence.plateau[[20, 21]], evidence.gradient_mismatch[39] = True, True
    evidence.unbroken[21] = False
    ((_, jobs),) = drive(run_asfw_where_gap_fails(evidence, PLAN), evidence)
    assert (jobs.sample.tolist(), jobs.search.steps) == ([20, 39], 100)
    assert jobs.slack.isinf().all()


def test_on_a_plateau_the_bound_allows_for_other_random_starts():
    evidence = spread_out(40)
    evidence.plateau[:] = True
    drive(audit(evidence, PLAN), evidence)
    counts = audit_counts(evidence)
    assert (counts.spared, counts.erratic) == (0, 40)
    # That five breaks all fall to a second run, and none to ours, has a chance of 1 in 32.
    assert could_fall([counts]) == 4
    assert could_fall([replace(counts, erratic=2)]) == 2


def test_the_audit_reaches_samples_that_look_safe_and_one_break_widens_it():
    evidence = spread_out(200)
    asked = drive(audit(evidence, PLAN), evidence)
    drawn = evidence.audit.drawn.nonzero()[:, 0].tolist()
    assert samples_of(asked, "square search") == {*drawn, *range(PLAN.closest)}
    assert audit_counts(evidence) == Audit(200, len(drawn), 0, 200 - len(drawn))

    def one_falls(name, jobs):
        return torch.where((jobs.sample == drawn[-1]) & (name == "reversed gradient"), 99.0, 0.0)

    evidence = spread_out(200)
    drive(audit(evidence, replace(PLAN, reach=0.0)), evidence, one_falls)
    assert audit_counts(evidence) == Audit(200, len(drawn), 1, 0)


def test_a_close_call_that_breaks_in_the_audit_widens_it_to_its_likes():
    evidence = spread_out(200)
    drawn = torch.arange(200) % 20 == 9  # the first of them lacks 1.0
    evidence.audit = AuditRecord(
        survivors=evidence.unbroken.clone(), drawn=drawn, shortfall=-evidence.best_estimate
    )
    evidence.full_effort |= drawn

    def breaks(name, jobs):
        return torch.where((jobs.sample == 9) & (name == "reversed gradient"), 1.01, 0.0)

    drive(audit(evidence, PLAN), evidence, breaks)
    assert torch.equal(evidence.full_effort, drawn | (torch.arange(200) < 10 * PLAN.reach))


@pytest.mark.parametrize(
    ("samples", "survivors", "points"), [(30, 20, 5), (100, 50, 5), (200, 80, 5), (200, 160, 10)]
)
def test_a_small_set_gets_a_bound_that_can_be_quoted(samples, survivors, points):
    drawn = sample_size(survivors, samples, PLAN)
    assert could_fall([Audit(survivors, drawn, 0, survivors - drawn)]) <= points / 100 * samples
