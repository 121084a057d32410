"""The four tasks with a verdict for each sample, against the exact answers for linear models."""

import math

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import tasks
from linear_tasks import (
    PROBLEMS,
    RADII,
    Rounded,
    highest,
    linear,
    margin,
    multi_label,
    regression,
    similarity,
)
from models import Then


def evaluate(model, data, eps, norm="Linf", effort="quick", **settings):
    return fw_plugins.evaluate(model, data, eps, norm, effort, progress=False, **settings)


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_count_is_exact_on_a_linear_model(problem, norm):
    model, x, y, task, *planes = problem()
    is_robust = highest(model, x, *planes, RADII[norm], norm).amax(1) <= 0
    result = evaluate(model, (x, y), RADII[norm], norm, task=task)
    assert 0 < is_robust.sum() < result.correct.sum()
    assert torch.equal(result.robust, is_robust)
    assert torch.equal(result.correct, highest(model, x, *planes, 0, norm).amax(1) <= 0)
    assert result.findings == []


@pytest.mark.parametrize("problem", PROBLEMS)
def test_rounding_before_the_model_does_not_raise_the_count(problem):
    model, x, y, task, *planes = problem()
    is_robust = highest(model, x, *planes, 12 / 255, "Linf").amax(1) <= 0
    result = evaluate(Rounded(model), (x, y), 12 / 255, task=task)
    assert torch.equal(result.robust, is_robust)
    assert result.finding_counts["rounding"]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_each_distance_is_where_the_exact_margin_turns_positive(problem):
    model, x, y, task, rows, offsets = problem()
    found = fw_plugins.smallest_perturbation(model, (x[:6], y[:6]), "L2", task=task, progress=False)
    for n, distance in enumerate(found.distance.tolist()):
        own = x[n : n + 1], rows[n : n + 1], offsets[n : n + 1]
        assert highest(model, *own, 1.001 * distance, "L2").max() > 0
        assert distance == 0 or highest(model, *own, 0.99 * distance, "L2").max() < 0


@pytest.mark.parametrize("problem", [multi_label, regression])
def test_a_curve_is_exact_at_each_radius(problem):
    model, x, y, task, *planes = problem()
    result = evaluate(model, (x, y), [0.02, 0.05, 0.08], task=task)
    for eps in result.radii:
        assert torch.equal(
            result.robust_at(eps), highest(model, x, *planes, eps, "Linf").amax(1) <= 0
        )


@pytest.mark.parametrize("problem", [multi_label, regression])
def test_asfw_succeeds_only_where_an_example_exists(problem):
    model, x, y, task, *planes = problem()
    exists = highest(model, x, *planes, 0.05, "Linf").amax(1) > 0
    success = fw_plugins.ASFW(eps=0.05, steps=10, task=task)(model, x, y).success
    assert not (success & ~exists).any()
    assert success.sum() >= exists.sum() - 2


@pytest.mark.parametrize("problem", [multi_label, regression, similarity])
def test_an_attack_without_labels_moves_the_model_from_its_own_answers(problem):
    model, x, _, task, *_ = problem()
    assert not fw_plugins.SFW(eps=0.0, steps=1, task=task)(model, x).success.any()
    assert fw_plugins.SFW(eps=0.5, steps=3, task=task)(model, x).success.all()


@pytest.mark.parametrize("chosen", [None, [0, 2]])
def test_each_label_has_its_own_exact_robust_accuracy(chosen):
    model, x, y, _, *planes = multi_label()
    holds = highest(model, x, *planes, 0.05, "Linf") <= 0
    result = evaluate(model, (x, y), 0.05, task=tasks.MultiLabel(0.02, chosen))
    labels = chosen or [0, 1, 2]
    assert torch.equal(result.robust, holds[:, labels].all(1))
    expected = [holds[:, n].double().mean().item() if n in labels else math.nan for n in range(3)]
    assert result.metrics["robust_label_accuracy"] == pytest.approx(expected, nan_ok=True)
    assert [one.label for one in result.per_class] == labels


def test_saturated_probabilities_give_the_count_of_their_logits():
    model, x, y, _, *planes = multi_label()
    confident = Then(model, lambda logits: (500 * (logits - 0.02)).sigmoid())
    result = evaluate(confident, (x, y), 0.05, task=tasks.MultiLabel(0.5))
    assert torch.equal(result.robust, highest(model, x, *planes, 0.05, "Linf").amax(1) <= 0)
    with pytest.raises(fw_plugins.InputError, match=r"probabilities.*threshold=0\.5"):
        evaluate(confident, (x, y), 0.05, task=tasks.MultiLabel())


@pytest.mark.parametrize("norm", RADII)
def test_the_worst_error_is_the_largest_possible(norm):
    model, x, y, _, rows, _ = regression()
    errors = highest(model, x, rows, torch.cat([-y, y], 1), RADII[norm], norm).amax(1)
    result = evaluate(model, (x, y), RADII[norm], norm, task=tasks.Regression(0.1))
    assert (result.worst_prediction - y).abs().amax(1).tolist() == pytest.approx(
        errors.tolist(), rel=1e-3
    )
    assert result.metrics["worst_error"] == pytest.approx(errors.max().item(), rel=1e-3)


def test_a_tolerance_may_be_relative_one_sided_or_left_out():
    model, x = linear(3)
    model.bias += 2
    y = model(x) + 0.02 * torch.randn(len(x), 3)
    task = tasks.Regression([0.04, 0.1, math.inf], [True, False, False], ["up", "down", "both"])
    rows = torch.tensor([[1.0, 0, 0], [0, -1.0, 0]]).expand(len(x), -1, -1)
    offsets = torch.stack([-1.04 * y[:, 0], y[:, 1] - 0.1], 1)
    is_robust = highest(model, x, rows, offsets, 0.05, "Linf").amax(1) <= 0
    assert 0 < is_robust.sum() < len(x)
    assert torch.equal(evaluate(model, (x, y), 0.05, task=task).robust, is_robust)


def test_impersonation_succeeds_where_the_ball_reaches_the_other_cone():
    torch.manual_seed(0)
    x, others = torch.randn(2, 24, 5)
    angles = torch.cosine_similarity(x, others).acos() - math.acos(0.7)
    distances = x.norm(dim=1) * angles.clamp(0, math.pi / 2).sin()
    task = tasks.Similarity(0.7, impersonate=True)
    result = evaluate(nn.Identity(), (x, others), 1.2, "L2", task=task, bounds=None)
    assert 0 < result.robust.sum() < result.correct.sum()
    assert torch.equal(result.robust, distances > 1.2)


def test_a_margin_function_reads_any_output_with_the_right_labels():
    """A detector's output is a list with a dict for each image, whose lengths vary."""
    model, x = linear(3)
    y = model(x).argmax(1)

    def detector(inputs):
        return [{"scores": row, "kept": row[row > 0]} for row in model(inputs)]

    def missed(detections, y):
        scores = torch.stack([found["scores"] for found in detections])
        return (scores - scores.gather(1, y[:, None])).scatter(1, y[:, None], -torch.inf)

    result = evaluate(detector, (x, y), 0.03, task=tasks.Margin(missed), batch_size=5)
    assert 0 < result.robust.sum() < len(x)
    assert torch.equal(result.robust, evaluate(model, (x, y), 0.03).robust)


def test_a_randomised_model_is_judged_by_most_of_its_draws():
    model, x, y, task, *planes = margin()
    noisy = Then(model, lambda output: output + 1e-3 * torch.randn_like(output))
    top = highest(model, x[:6], *(part[:6] for part in planes), 0.05, "Linf").amax(1)
    result = evaluate(noisy, (x[:6], y[:6]), 0.05, task=task)
    is_clear = top.abs() > 0.005
    assert torch.equal(result.robust[is_clear], top[is_clear] <= 0)


@pytest.mark.parametrize("problem", [multi_label, regression])
def test_a_scikit_learn_model_gets_the_count_of_its_linear_function(problem):
    from sklearn.linear_model import LinearRegression, LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier

    model, x, y, task, rows, offsets = problem()
    if problem is regression:
        estimator = LinearRegression().fit(x, model(x))
    else:
        estimator, task = (
            OneVsRestClassifier(LogisticRegression(C=100)).fit(x, y),
            tasks.MultiLabel(),
        )
        for n, part in enumerate(estimator.estimators_):
            model.weight[n], model.bias[n] = torch.tensor(part.coef_), part.intercept_.item()
        offsets = 0 * offsets
    with pytest.raises(fw_plugins.InputError, match=f"task=tasks.{type(task).__name__}"):
        evaluate(estimator, (x, y), 0.05)
    result = evaluate(estimator, (x, y), 0.05, task=task)
    assert torch.equal(result.robust, highest(model, x, rows, offsets, 0.05, "Linf").amax(1) <= 0)
