"""Where the passes go: the cap, the audit, and the cases that a policy could rule out too soon."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import Constraints, tasks
from fw_plugins.core.step_rules import Linear
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.jobs import Outcome, Submission, best_claims
from fw_plugins.evaluation.ensemble.audit import audit, sample_size
from fw_plugins.evaluation.ensemble.evidence import Evidence, ProblemTraits
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.schedule import schedule
from fw_plugins.evaluation.ensemble.surrogates import ensemble_methods
from fw_plugins.evaluation.ensemble.worst_case import WorstCase
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.runs import resume
from fw_plugins.search.frank_wolfe import FrankWolfe, FrankWolfeMeasures
from fw_plugins.search.local_search import LocalSearch
from fw_plugins.search.search import Jobs
from models import Counter, Fragile, Then, best_margin, count_correct, linear_problem

PLAN = Plan()


def evaluate(model, x, y, *threat, **settings):
    return fw_plugins.evaluate(model, (x, y), *threat, progress=False, **settings)


def network(count=24):
    """A random ReLU network, and its predictions as labels."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4)).requires_grad_(False)
    model[0].bias.copy_(-model[0].weight.sum(1) / 2)
    model[2].bias.zero_()
    x = torch.rand(count, 12)
    return model, x, model(x).argmax(1)


def assert_same(found, expected):
    assert torch.equal(found.adversarial, expected.adversarial)
    assert (found.broken_by, found.audits) == (expected.broken_by, expected.audits)
    assert found.findings == expected.findings


# The cap on the passes


@pytest.fixture(scope="module")
def uncapped():
    result = evaluate(*network(), 0.04)
    assert result.robust.any()
    assert result.broken.any()
    return result


@pytest.mark.parametrize(("most", "chunk_size"), [(3, None), (12, None), (30, 8)])
def test_a_result_that_is_cut_short_says_so_and_claims_no_bound(uncapped, most, chunk_size):
    model, x, y = network()
    result = evaluate(model, x, y, 0.04, max_passes=most, chunk_size=chunk_size)
    assert result.passes <= most * len(x) < uncapped.passes
    assert "max_passes cut the search short" in " ".join(result.findings)
    assert not result.is_reliable
    assert result.could_fall == result.robust_accuracy
    assert "No bound is known" in result.certainty
    assert count_correct(model, result.adversarial, y) == result.robust.sum()


def test_the_model_itself_sees_no_more_passes_than_the_cap_and_its_probing():
    model, x, y = network()
    least, capped = Counter(model), Counter(model)
    evaluate(least, x, y, 0.04, max_passes=1)
    evaluate(capped, x, y, 0.04, max_passes=21)
    assert 10 * len(x) < capped.passes - least.passes <= 20 * len(x)


@pytest.mark.parametrize("case", ["rounding", "curve", "regression", "segmentation"])
def test_every_kind_of_evaluation_keeps_to_the_cap(case):
    model, x, y = network(8)
    maps = Then(model, lambda logits: logits.view(-1, 2, 1, 2))
    model, y, eps, task = {
        "rounding": (Then(model, before=lambda v: (v * 255).round() / 255), y, 0.02, None),
        "curve": (model, y, [0.01, 0.02, 0.04], None),
        "regression": (model, model(x), 0.02, tasks.Regression(0.5)),
        "segmentation": (maps, maps(x).argmax(1), 0.02, tasks.Segmentation()),
    }[case]
    result = evaluate(model, x, y, eps, task=task, max_passes=40)
    assert result.passes <= 40 * len(x)
    assert "max_passes cut the search short" in " ".join(result.findings)


def test_a_small_cap_goes_to_the_samples_that_can_fall():
    model, x, y = linear_problem(2, count=40)
    result = evaluate(model, x, y, 0.01, max_passes=10)
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)
    assert 0 < result.robust_accuracy < 1
    assert not result.is_reliable


def test_a_generous_cap_changes_nothing(uncapped):
    result = evaluate(*network(), 0.04, max_passes=100_000)
    assert_same(result, uncapped)
    assert result.passes == uncapped.passes
    assert result.is_reliable


@pytest.mark.parametrize("most", [0, -5, 2.5, "many"])
def test_a_cap_that_is_no_count_is_refused(most):
    with pytest.raises(fw_plugins.InputError, match="max_passes"):
        evaluate(*network(), max_passes=most)


# A lost trial. Evidence made by hand goes in, and the test plays the engine and the verifier.


def survivors(count, obstacles=()):
    """Sample n lacks (n + 1) / 10 on its one target, and has no gap left."""
    margins = -torch.arange(1.0, count + 1)[:, None] / 10
    every = torch.ones_like(margins, dtype=torch.bool)
    evidence = Evidence.before_any_search(
        ProblemTraits(shape=[1, 4, 4]), torch.arange(count), every, every[:, 0], margins[:, 0]
    )
    evidence.linear.margin, evidence.reached = margins.clone(), margins.clone()
    evidence.linear.gap[:], evidence.obstacles = 0.01, list(obstacles)
    return evidence


def drive(stage, evidence, gain=lambda jobs: 0.0):
    """Return all the jobs that a stage asks for, if each gains what `gain` says."""
    asked, answer = [], None
    while True:
        try:
            tables = [jobs for _, jobs in stage.send(answer).tables]
        except StopIteration:
            return asked
        asked, answer = asked + tables, []
        for jobs in tables:
            margin, none = evidence.margin[jobs.sample] + gain(jobs), torch.zeros(len(jobs))
            measures = FrankWolfeMeasures(none, none.bool(), none)
            steps, reached = torch.ones_like(jobs.sample), evidence.reached[jobs.sample]
            answer.append(Outcome(margin, margin > 0, reached, none.bool(), steps, measures))
        for jobs, outcome in zip(tables, answer, strict=True):
            evidence.margin.scatter_reduce_(0, jobs.sample, outcome.margin, "amax")
        evidence.unbroken &= evidence.margin <= 0


def met(asked, is_method):
    return {sample for jobs in asked if is_method(jobs.search) for sample in jobs.sample.tolist()}


METHODS = {
    "softmax": lambda search: "softmax" in search.surrogates,
    "saturation": lambda search: "saturation" in search.surrogates,
    "long ascent": lambda search: search.steps == PLAN.long_steps,
}


def after_lost_trials():
    evidence = survivors(60, ["softmax", "saturation"])
    return evidence, drive(schedule(evidence, PLAN, ensemble_methods), evidence)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_that_lost_its_trial_still_meets_the_audits_samples(method):
    evidence, trials = after_lost_trials()
    tried = met(trials, METHODS[method])
    assert tried <= set(range(PLAN.closest))
    assert (0 in tried) == (method != "long ascent")  # whose trial is the audit
    audited = met(drive(audit(evidence, PLAN), evidence), METHODS[method])
    assert set() < audited == set(evidence.audit.drawn.nonzero()[:, 0].tolist()) - tried


@pytest.mark.parametrize("method", METHODS)
def test_a_method_that_lost_its_trial_spreads_once_it_breaks_an_audited_sample(method):
    evidence, _ = after_lost_trials()
    can_fall = torch.arange(60) >= 30

    def gain(jobs):
        return 99.0 * can_fall[jobs.sample] * METHODS[method](jobs.search)

    drive(audit(evidence, PLAN), evidence, gain)
    assert (can_fall & ~evidence.audit.drawn).any()
    assert torch.equal(evidence.unbroken, ~can_fall)


def test_no_gap_cuts_the_audits_long_run_short():
    evidence, _ = after_lost_trials()
    asked = drive(audit(evidence, PLAN), evidence)
    slacks = torch.cat([jobs.slack for jobs in asked if METHODS["long ascent"](jobs.search)])
    assert slacks.isinf().all()


@pytest.mark.parametrize(("gain", "reached"), [(0.0, PLAN.for_figures.tried), (0.01, 20)])
def test_in_a_worst_case_a_surrogate_goes_to_all_samples_only_if_its_trial_gains(gain, reached):
    model, x, _ = network()
    evidence = survivors(20, ["softmax"])
    evidence.finished.append("find_obstacles")
    with EngineCache().engine_for(model, x, None) as engine:
        policy = WorstCase.of(tasks.Segmentation(), engine.model, ())
    is_method = METHODS["softmax"]
    asked = drive(policy(evidence, PLAN), evidence, lambda jobs: gain * is_method(jobs.search))
    assert len(met(asked, is_method)) == reached


# The audit's size, and the seed


@pytest.mark.parametrize("run", [400, 10_000])
@pytest.mark.parametrize("chunks", [4, 20])
def test_the_audits_size_follows_the_run_but_for_rounding_in_each_chunk(run, chunks):
    plan, size = replace(PLAN, run_samples=run), run // chunks
    whole = sample_size(run // 2, run, plan)
    assert whole <= chunks * sample_size(size // 2, size, plan) < whole + chunks


def test_a_run_in_two_chunks_audits_as_many_samples_as_in_one():
    problem = linear_problem(2, count=80)
    whole, split = (evaluate(*problem, 0.005, chunk_size=size) for size in (80, 40))
    drawn, in_chunks = (sum(one.sampled for one in result.audits) for result in (whole, split))
    assert len(split.audits) == 2
    assert 0 < drawn <= in_chunks < drawn + 2
    assert torch.equal(split.robust, best_margin(*problem, 0.005) <= 0)


def test_the_seed_fixes_the_result_across_a_resumption(tmp_path, monkeypatch, without_pages):
    model, x, y = network(6)
    settings = {"eps": 0.04, "seed": 5, "progress": False}
    whole, stopped, resumed = Fragile(model), Fragile(model), Fragile(model)
    expected = fw_plugins.run_evaluation(whole, (x, y), tmp_path / "whole", **settings)
    stopped.stop_at = int(0.8 * len(whole.forwards))
    with monkeypatch.context() as patch:
        patch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
        with pytest.raises(KeyboardInterrupt):
            fw_plugins.run_evaluation(stopped, (x, y), tmp_path / "stopped", **settings)
    assert list(tmp_path.glob("stopped/*/*.state"))
    found = fw_plugins.run_evaluation(resumed, (x, y), tmp_path / "stopped", **settings)
    assert_same(found, expected)
    assert found.passes == expected.passes
    assert len(resumed.backwards) < len(whole.backwards)  # only the round under way is repeated


# Answers that are known without the product


def median(values):
    """Halfway between the middle two, so that none of the values lies on it."""
    return float(values.quantile(0.5))


def test_a_regression_with_96_outputs_meets_its_closed_form():
    torch.manual_seed(3)
    model, x = nn.Linear(48, 96).requires_grad_(False), 0.1 + 0.8 * torch.rand(10, 48)
    y = model(x) + 0.008 * torch.randn(10, 96)
    worst = ((model(x) - y).abs() + 0.04 * model.weight.abs().sum(1)).amax(1)
    tolerance = median(worst)
    result = evaluate(model, x, y, 0.04, task=tasks.Regression(tolerance))
    assert torch.equal(result.robust, worst <= tolerance)


def test_300_labels_meet_their_closed_form():
    torch.manual_seed(4)
    model, x = nn.Linear(48, 300).requires_grad_(False), 0.45 + 0.1 * torch.rand(4, 48)
    # All the labels are about as far from flipping, so that their margins alone rank them badly.
    model.bias.copy_(torch.randn(300).sign() * 0.3 - model.weight.sum(1) / 2)
    radii = (model(x).abs() / model.weight.abs().sum(1)).amin(1)
    eps = median(radii)
    result = evaluate(model, x, (model(x) > 0).long(), eps, task=tasks.MultiLabel())
    assert torch.equal(result.robust, radii > eps)


def test_a_category_and_a_number_that_pay_only_together_are_changed_together():
    def logits(rows):
        """The third category lowers the lead, unless the number goes against its present slope."""
        number, third = rows[:, 0], rows[:, 3]
        lead = -1.5 + 0.4 * number + third * (-1 - 4.4 * number)
        return torch.stack([torch.zeros_like(lead), lead], 1)

    numbers = torch.tensor([-0.15, -0.05, 0.0, 0.1, 0.3, 0.5])
    x = torch.cat([numbers[:, None], torch.eye(3)[[0, 1] * 3]], 1)
    limits = Constraints(one_hot={"kind": [1, 2, 3]}, category_changes=1)
    y = torch.zeros(len(x)).long()
    result = evaluate(logits, x, y, 0.8, effort="quick", bounds=None, constraints=limits)
    assert torch.equal(result.robust, -2.5 - 4 * (numbers - 0.8) < 0)
    assert result.robust.sum() == 2


def test_under_a_sum_rule_every_row_falls_that_a_grid_breaks():
    torch.manual_seed(2)
    count, eps = 4, 0.7
    layers = nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 2)
    model = nn.Sequential(*layers).requires_grad_(False)
    model[0].weight.mul_(5)

    def with_sum(parts):
        return torch.cat([parts, parts.sum(1, keepdim=True)], 1)

    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(2))
    kinds = torch.cat([torch.eye(3)[pairs[:, 0]], torch.eye(2)[pairs[:, 1]]], 1)
    numbers = with_sum(2 * torch.rand(count, 2) - 1)
    x = torch.cat([numbers, kinds[torch.randint(6, (count,))]], 1)
    moves = with_sum(torch.cartesian_prod(*[torch.linspace(-eps, eps, 21)] * 2))
    moved = numbers[:, None] + moves[moves.norm(dim=1) < 0.999 * eps]
    grid = torch.cat([torch.cat([moved, kind.expand(*moved.shape[:2], 5)], 2) for kind in kinds], 1)
    best = model(grid).diff()[..., 0].amax(1)
    model[4].bias[1] -= (middle := median(best))
    limits = Constraints(
        one_hot={"a": [3, 4, 5], "b": [6, 7]}, category_changes=2, rules=["x2 == x0 + x1"]
    )

    y = torch.zeros(count).long()
    result = evaluate(model, x, y, eps, "L2", "quick", bounds=None, constraints=limits)
    assert not result.robust[best > middle].any()
    examples = result.adversarial
    torch.testing.assert_close(examples[:, :3], with_sum(examples[:, :2]), atol=1e-4, rtol=0)


def test_segmentation_in_l1_flips_as_many_pixels_as_taking_the_cheapest_first():
    torch.manual_seed(5)
    model, x, eps = nn.Conv2d(1, 2, 1).requires_grad_(False), torch.rand(3, 1, 7, 7), 1.3
    model.weight.copy_(torch.tensor([-3.0, 3.0]).view(2, 1, 1, 1))
    model.bias.copy_(torch.tensor([1.2, -1.2]))  # the classes meet at 0.4
    costs = ((x - 0.4).abs() + 1e-3).flatten(1).sort(1).values
    left = (costs.cumsum(1) > eps).sum()
    result = evaluate(model, x, model(x).argmax(1), eps, "L1", task=tasks.Segmentation())
    assert round(result.robust_accuracy * x.numel()) <= left + 1
    assert (result.adversarial - x).abs().sum((1, 2, 3)).max() <= eps * (1 + 1e-5)


# The local search


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.1), ("L2", 0.3)])
def test_the_local_search_never_returns_a_worse_point_than_its_start(norm, eps):
    torch.manual_seed(0)
    first, last = nn.Linear(12, 32), nn.Linear(32, 2)
    last.bias.data[0] = 10  # so that no job ends early
    model = nn.Sequential(Then(first, lambda hidden: (30 * hidden).sin()), last)
    x, rows, y = torch.rand(16, 12), torch.arange(16), torch.zeros(16).long()
    problem = Problem(Threat(norm=norm, eps=eps).around(x, x.device), Misclassify(y, 2))

    def margins_after(search, start):
        submission = Submission(Jobs.of(search, start, rows, rows), problem, verifier)
        outcome = engine.run(submission).outcome
        verifier.verify(engine.model, problem, *best_claims([submission])[:2])
        torch.testing.assert_close(model(verifier.examples).diff()[:, 0], outcome.margin)
        return outcome.margin

    with EngineCache().engine_for(model, x, None) as engine:
        verifier = Verifier.empty(problem)
        start = margins_after(FrankWolfe(steps=20, rule=Linear(0.2)), "clean")
        end = margins_after(LocalSearch(steps=72), "best")
    assert (end >= start - 1e-4).all()
    assert (end > start + 0.01).any()


class Listener(nn.Module):
    """Tells three classes apart by a waveform's log power spectrogram."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.frames, self.head = nn.Conv1d(17, 8, 2), nn.Linear(8, 3)

    def forward(self, waves):
        spectrum = torch.stft(waves, 32, 16, window=self.window, return_complex=True)
        return self.head(self.frames((spectrum.abs() ** 2 + 1e-6).log()).relu().mean(2))


def margin_after_pgd(model, x, y, eps, steps=60):
    """The highest margin in one run of sign steps on it, whose size falls to zero."""
    change, best = torch.zeros_like(x), torch.full((len(x),), -torch.inf)
    for step in range(steps):
        logits = model(x + change.requires_grad_())
        leads = logits - logits.gather(1, y[:, None])
        margin = leads.scatter(1, y[:, None], -torch.inf).amax(1)
        (gradient,) = torch.autograd.grad(margin.sum(), change)
        change = change.detach() + 0.3 * eps * (1 - step / steps) * gradient.sign()
        change, best = change.clamp(-eps, eps), best.maximum(margin.detach())
    return best


def test_waveforms_fall_wherever_one_run_of_pgd_on_the_margin_breaks_them():
    torch.manual_seed(3)
    model, eps = Listener().requires_grad_(False), 0.004
    pitch = 0.6 + 0.3 * torch.rand(12, 1)
    x, y = (
        0.06 * torch.sin(pitch * torch.arange(256)) + 0.012 * torch.randn(12, 256),
        torch.zeros(12),
    )
    model.head.bias[0] += 10  # which leaves room for any gain
    margin = margin_after_pgd(model, x, y.long(), eps)
    model.head.bias[0] += (middle := float(margin.quantile(0.5)))
    result = evaluate(model, x, y.long(), eps, bounds=(-1, 1))
    assert result.clean_accuracy == 1
    assert not result.robust[margin > middle].any()
