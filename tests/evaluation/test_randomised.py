"""Behind Gaussian noise, a linear model's chance of being right has a closed form."""

import random

import pytest
import torch
from torch.special import ndtr, ndtri
from torch.utils.checkpoint import checkpoint

import fw_plugins
from entries import GRADIENT_ATTACKS
from fw_plugins import InputError
from models import Counter, Then, best_margin, linear_problem

EPS, NOISE = 0.02, 0.1


class NoisyProblem:
    """Two classes. The noise moves the margin by a normal variable, of deviation `spread`."""

    def __init__(self, count=40):
        self.linear, self.x, self.y = linear_problem(count=count)
        self.weight = self.linear[1].weight.detach().diff(dim=0).view_as(self.x[0])
        self.spread = NOISE * float(self.weight.norm())
        self.model = Then(self.linear, before=lambda x: x + NOISE * torch.randn_like(x))

    @classmethod
    def with_chances(cls, chances):
        """Samples whose best examples are right with these chances."""
        problem = cls(len(chances))
        excess = problem.spread * (ndtri(problem.chance(eps=EPS)) - ndtri(chances))
        excess = (excess * (2 * problem.y - 1)).float().view(-1, 1, 1, 1)
        problem.x = problem.x - excess * problem.weight / problem.weight.square().sum()
        torch.testing.assert_close(problem.chance(eps=EPS), chances, atol=1e-3, rtol=0)
        return problem

    def chance(self, x=None, eps=0.0):
        """That a draw is right, at the best point within `eps` of each input."""
        margin = best_margin(self.linear, self.x if x is None else x, self.y, eps)
        return ndtr(-margin.double() / self.spread)

    def evaluate(self, model=None, **settings):
        data = self.x, self.y
        return fw_plugins.evaluate(model or self.model, data, EPS, progress=False, **settings)

    def assert_optimal(self, examples):
        assert (examples - self.x).abs().max() <= EPS + 1e-6
        torch.testing.assert_close(self.chance(examples), self.chance(eps=EPS), atol=0.005, rtol=0)

    def assert_true_figures(self, result, tolerance):
        clean, attacked = self.chance(), self.chance(eps=EPS)
        is_clear = (attacked - 0.5).abs() > 0.06
        assert torch.equal(result.robust[is_clear], attacked[is_clear] > 0.5)
        truth = {
            "clean_mean_accuracy": clean.mean(),
            "attacked_mean_accuracy": attacked.mean(),
            "right_in_10_draws": (attacked**10).mean(),
        }
        for name, share in truth.items():
            assert result.metrics[name] == pytest.approx(float(share), abs=tolerance), name


def chances(*values, each=1):
    return torch.tensor(values, dtype=torch.float64).repeat_interleave(each)


@pytest.fixture(scope="module")
def problem():
    return NoisyProblem.with_chances(chances(0.03, 0.2, 0.35, 0.65, 0.8, 0.9, 0.95, 0.99, each=5))


@pytest.fixture(scope="module")
def result(problem):
    return problem.evaluate()


def test_the_three_figures_are_near_the_truth(problem, result):
    problem.assert_optimal(result.adversarial)
    problem.assert_true_figures(result, 0.03)
    assert result.robust_accuracy == 25 / 40
    assert "randomised" in result.finding_counts


def test_the_intervals_hold_the_truth_and_are_printed(problem, result):
    attacked = problem.chance(eps=EPS)
    for name, shares in ("attacked_mean_accuracy", attacked), ("right_in_10_draws", attacked**10):
        low, high = result.metric_intervals[name]
        # Nearly all the width comes from the choice of the samples.
        assert low < shares.mean() < high
        assert high - low == pytest.approx(4 * float(shares.std()) / len(shares) ** 0.5, rel=0.2)
        assert f"{low:.1%} to {high:.1%}" in str(result)


def test_a_model_without_noise_has_no_figures_of_draws(problem):
    result = problem.evaluate(problem.linear, effort="quick")
    assert "attacked_mean_accuracy" not in result.metrics
    assert result.metric_intervals == {}


def test_samples_that_are_mostly_wrong_already_are_attacked_too(problem, result):
    is_lost = problem.chance() < 0.4
    assert is_lost.any()
    assert not result.correct[is_lost].any()
    moved = (result.adversarial - problem.x)[is_lost].abs()
    torch.testing.assert_close(moved, torch.full_like(moved, EPS), atol=1e-4, rtol=0)


def test_no_lucky_vote_counts_as_a_break():
    """A vote of 15 draws would break one in five of these, and one of 63 one in twenty."""
    problem = NoisyProblem.with_chances(chances(0.6, each=100))
    result = problem.evaluate()
    assert result.robust.all()
    assert result.metrics["attacked_mean_accuracy"] == pytest.approx(0.6, abs=0.02)


def test_close_calls_take_many_draws_and_clear_ones_few():
    result = NoisyProblem.with_chances(chances(0.05, 0.95, 0.5, each=6)).evaluate()
    taken = result.draws[:, 3]
    assert (taken[:12] == 63).all()
    assert taken[12:].median() == 1023


@pytest.mark.parametrize("draws", [11, 101, 2001])
def test_the_user_sets_the_most_draws(draws):
    problem = NoisyProblem.with_chances(chances(0.5, each=4))
    model = Counter(problem.model)
    result = problem.evaluate(model, draws=draws, effort="quick")
    assert result.draws[:, 3].max() == draws
    assert result.draws[:, 1].max() <= draws
    assert result.draws[:, [1, 3]].sum() < result.passes <= model.passes


@pytest.mark.parametrize("draws", [0, -63, 9, 63.5, "63", True, None])
def test_a_bad_number_of_draws_is_refused(problem, draws):
    with pytest.raises(InputError, match="draws"):
        problem.evaluate(draws=draws)


def test_the_evaluation_keeps_to_its_budget(result):
    assert result.stages["stochastic search"].passes <= 300 * len(result)
    assert result.passes <= 1000 * len(result)


def test_the_seed_alone_decides_the_draws(problem, result):
    torch.manual_seed(5)
    assert torch.equal(problem.evaluate().draws, result.draws)
    assert not torch.equal(problem.evaluate(seed=1).draws, result.draws)


def test_the_scale_of_the_logits_changes_nothing():
    """With several classes and noisy weights, the path depends on how the draws are weighed."""
    linear, x, y = linear_problem(classes=4, count=12)
    noisy = Then(linear, before=lambda x: 0.5 + (x - 0.5) * (1 + torch.randn_like(x)))

    def evaluate(factor):
        model = Then(noisy, after=lambda logits: factor * logits)
        return fw_plugins.evaluate(model, (x, y), EPS, effort="quick", progress=False)

    plain = evaluate(1)
    for scaled in evaluate(0.01), evaluate(100):
        torch.testing.assert_close(scaled.adversarial, plain.adversarial, atol=EPS / 10, rtol=0)
        assert torch.equal(scaled.robust, plain.robust)
        assert scaled.metrics == pytest.approx(plain.metrics, abs=0.005)


def test_one_draw_of_pythons_generator_may_serve_the_whole_batch(problem):
    """Copies of a sample in one batch would get the same draw, and count as many."""
    direction = problem.weight / problem.weight.norm()
    model = Then(problem.linear, before=lambda x: x + random.gauss(0, NOISE) * direction)
    result = problem.evaluate(model)
    problem.assert_optimal(result.adversarial)
    problem.assert_true_figures(result, 0.1)  # all samples share their errors
    random.seed(5)
    assert torch.equal(problem.evaluate(model).draws, result.draws)


@pytest.mark.parametrize("name", GRADIENT_ATTACKS)
def test_the_attacks_reach_the_optimum_in_every_host(problem, name):
    torch.manual_seed(0)
    problem.assert_optimal(GRADIENT_ATTACKS[name](problem.model, problem.x, problem.y, EPS))


def test_the_figures_survive_a_run_folder(problem, result, tmp_path, without_pages):
    data = problem.x, problem.y
    fw_plugins.run_evaluation(problem.model, data, tmp_path / "run", EPS, progress=False)
    loaded = fw_plugins.load_evaluation(tmp_path / "run")
    assert torch.equal(loaded.draws, result.draws)
    assert loaded.robust_interval == result.robust_interval
    assert loaded.metrics == result.metrics
    assert loaded.metric_intervals == result.metric_intervals


def test_a_checkpointed_purification_gives_the_same_result(problem):
    """The steps bend, so a backward pass that drew other noise would get another gradient."""

    def step(x):
        return x + NOISE * (20 * x + torch.randn_like(x)).sin()

    def saving_step(x):
        return checkpoint(step, x, use_reentrant=False)

    plain, saving = (
        problem.evaluate(Then(Then(problem.linear, before=one), before=one), effort="quick")
        for one in (step, saving_step)
    )
    assert torch.equal(saving.adversarial, plain.adversarial)
    assert torch.equal(saving.draws, plain.draws)
    assert saving.findings == plain.findings


def purified(linear, steps, run=lambda step, x: step(x)):
    """The steps' noise adds up to NOISE, however many they are."""

    def step(x):
        return x + NOISE / steps**0.5 * torch.randn_like(x)

    def purify(x):
        for _ in range(steps):
            x = run(step, x)
        return x

    return Then(linear, before=purify)


def test_a_shorter_purification_serves_as_the_surrogate(problem):
    long, short = (Counter(purified(problem.linear, steps)) for steps in (8, 2))
    result = problem.evaluate(long, surrogate=short)
    problem.assert_optimal(result.adversarial)
    problem.assert_true_figures(result, 0.03)
    assert sum(long.backwards) < sum(short.backwards) / 10


def test_a_surrogate_that_misleads_gives_way_to_the_models_own_gradient(problem):
    half = Then(problem.linear, before=lambda x: x.where(x > 0.5, x.detach()))
    result = problem.evaluate(purified(problem.linear, 2), surrogate=purified(half, 2))
    problem.assert_true_figures(result, 0.03)


def shattered(problem, noise):
    def before(x):
        drawn = x + noise * torch.randn_like(x)
        return drawn + 0.001 * torch.sin(6e4 * drawn)

    return Then(problem.linear, before=before)


def test_a_gradient_that_is_all_noise_hands_over_to_the_ensemble():
    problem = NoisyProblem.with_chances(chances(0.3, each=3))
    result = problem.evaluate(shattered(problem, 0.005), effort="quick")
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_a_second_search_that_is_cut_short_loses_no_example(problem):
    result = problem.evaluate(shattered(problem, NOISE), effort="quick", max_passes=400)
    assert "cut short" in " ".join(result.finding_counts)
    moved = (result.adversarial != problem.x).flatten(1).any(1)
    assert moved[result.draws[:, 0] > 0.5].all()


@pytest.mark.parametrize("order", [1, -1])
def test_a_union_has_the_mean_accuracy_of_its_stronger_norm(problem, order):
    eps = dict([("Linf", EPS), ("L2", 1e-4)][::order])
    data = problem.x, problem.y
    result = fw_plugins.evaluate(problem.model, data, eps, effort="quick", progress=False)
    problem.assert_true_figures(result, 0.04)


def test_a_folder_that_grows_judges_no_sample_again(problem, tmp_path, without_pages):
    before, after = (
        fw_plugins.run_evaluation(
            problem.model, (problem.x[:n], problem.y[:n]), tmp_path, EPS, effort="quick"
        )
        for n in (18, 20)
    )
    assert torch.equal(after.draws[:18], before.draws)
