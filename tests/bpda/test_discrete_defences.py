"""The ensemble on each kind of discrete defence, against answers from solvers and closed forms."""

from itertools import combinations

import numpy as np
import pytest
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.preprocessor import FeatureSqueezing, JpegCompression
from scipy.optimize import LinearConstraint, linprog, milp
from torch import nn
from torch.nn import functional

import fw_plugins
from entries import art_classifier
from fw_integrations.art import FrankWolfeAutoAttack
from fw_plugins.bpda.searches import knapsack
from models import Then, best_margin, digits_problem, distance, linear_problem


def evaluate(model, x, eps, norm="Linf", **settings):
    y = model(x).argmax(1)
    return fw_plugins.evaluate(model, (x, y), eps, norm, effort="quick", progress=False, **settings)


def assert_exact(result, optimum, tolerance):
    """``optimum`` is the best margin that each sample can reach."""
    assert (optimum > tolerance).sum() > 2 < (optimum < 0).sum()
    assert not result.robust[optimum > tolerance].any()
    assert result.robust[optimum < 0].all()


def in_numpy(v):
    return torch.from_numpy(np.where(v.detach().numpy() >= 0.5, 1, 0)).float()


@pytest.mark.parametrize(
    ("step", "norm", "power", "eps"), [(torch.round, "L2", 2, 0.05), (in_numpy, "L1", 1, 0.08)]
)
def test_a_binarised_linear_model_is_a_knapsack_problem(step, norm, power, eps):
    model, x, _ = linear_problem(count=16)
    defended = Then(model.requires_grad_(False), before=step)
    weight, optimum = model[1].weight, []
    for values, logits in zip(x.flatten(1), defended(x), strict=True):
        label = int(logits.argmax())
        gain = (weight[1 - label] - weight[label]) * (1 - 2 * values.round())
        budget = LinearConstraint((values - 0.5).abs().pow(power).numpy(), ub=eps**power)
        best = milp(-gain.numpy(), constraints=budget, integrality=1, bounds=(0, 1))
        optimum.append(-best.fun - float(logits.max() - logits.min()))
    assert_exact(evaluate(defended, x, eps, norm), torch.tensor(optimum), 0.3)


def test_the_knapsack_fills_what_the_best_items_leave():
    gain, cost = torch.tensor([[9.0, 8, 1, 1, 5]]), torch.tensor([[3.0, 4, 1, 2, torch.inf]])
    assert knapsack(gain, cost, torch.tensor([[4.5]])).tolist() == [
        [True, False, True, False, False]
    ]


def weakest_at_best(slopes, offsets, x, eps):
    """The most that the least of some linear functions reaches in the box around ``x``."""
    limits = [(value - eps, value + eps) for value in x.tolist()] + [(None, None)]
    rows = torch.cat([-slopes, torch.ones(len(slopes), 1)], 1)
    return -linprog([0] * len(x) + [-1], rows.numpy(), offsets.numpy(), bounds=limits).fun


def test_a_hard_vote_falls_where_any_two_members_can_be_fooled_together():
    members = [linear_problem(seed=seed)[0].requires_grad_(False) for seed in range(3)]
    x, eps = linear_problem(count=16)[1], 0.012

    def vote(v):
        return sum(functional.one_hot(member(v).argmax(1), 2) for member in members).float()

    optimum = []
    for values, label in zip(x.flatten(1), vote(x).argmax(1), strict=True):
        slopes = torch.stack([one[1].weight[1 - label] - one[1].weight[label] for one in members])
        offsets = torch.stack([one[1].bias[1 - label] - one[1].bias[label] for one in members])
        pairs = map(list, combinations(range(3), 2))
        optimum.append(max(weakest_at_best(slopes[p], offsets[p], values, eps) for p in pairs))
    result = evaluate(Then(nn.Identity(), vote), x, eps)
    assert_exact(result, torch.tensor(optimum), 0.05)
    assert "choice" in result.finding_counts
    assert result.passes < 1000 * len(x)


def test_a_nearest_neighbour_falls_where_a_point_of_another_class_can_be_nearest():
    x, eps = linear_problem(count=22)[1].flatten(1), 0.008
    x, bank, labels = x[:14], x[14:], torch.arange(8) % 2

    def nearest(v):
        return functional.one_hot(labels[torch.cdist(v, bank).argmin(1)], 2).float()

    optimum = []
    for values, label in zip(x, nearest(x).argmax(1), strict=True):
        own, others = bank[labels == label], bank[labels != label]
        leads = [(2 * (one - own), own.square().sum(1) - one.square().sum()) for one in others]
        optimum.append(max(weakest_at_best(*lead, values, eps) for lead in leads))
    assert_exact(evaluate(Then(nn.Identity(), nearest), x, eps), torch.tensor(optimum), 0.01)


@pytest.mark.filterwarnings("ignore::fw_plugins.FindingWarning")
@pytest.mark.parametrize(
    "defence",
    [
        JpegCompression((0, 1), channels_first=True),
        FeatureSqueezing((0, 1), bit_depth=2),
    ],
    ids=["JPEG", "squeezing"],
)
def test_arts_preprocessors_leave_no_more_than_under_arts_own_pgd(defence):
    model, x, y = digits_problem(12)
    x, y = x.numpy(), y.numpy()
    model = Then(model, before=torch.Tensor.float)  # ART's squeezing gives float64
    classifier = art_classifier(model, x.shape[1:], preprocessing_defences=defence)
    pgd = ProjectedGradientDescent(classifier, np.inf, 0.1, 0.025, max_iter=10, verbose=False)
    withstands = classifier.predict(pgd.generate(x, y)).argmax(1) == y
    result = FrankWolfeAutoAttack(classifier, eps=0.1, effort="quick").run(x, y)
    assert withstands[result.robust].all()


def labels_in_numpy(model):
    weight, bias = model[1].weight.detach().numpy(), model[1].bias.detach().numpy()

    def answer(v):
        logits = v.detach().flatten(1).numpy() @ weight.T + bias
        return torch.eye(len(bias))[logits.argmax(1)]

    return Then(nn.Identity(), answer)


def test_a_users_surrogate_guides_the_search_on_a_model_that_gives_only_labels():
    model, x, y = linear_problem(4, count=20)
    result = evaluate(labels_in_numpy(model), x, 0.02, surrogate=model)
    assert torch.equal(result.robust, best_margin(model, x, y, 0.02) <= 0)
    assert result.stages["relaxed model"].broken > 0.8 * (~result.robust).sum()
    assert "flat scores" not in result.finding_counts


def test_a_surrogate_that_is_fooled_decides_nothing():
    model, x, y = linear_problem(4, count=20)
    result = evaluate(model, x, 0.01, surrogate=lambda v: -model(v))
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [(linear_problem(3)[0], "3 scores"), (labels_in_numpy(linear_problem(4)[0]), "no gradient")],
)
def test_a_surrogate_that_cannot_guide_is_refused(surrogate, message):
    model, x, _ = linear_problem(4)
    with pytest.raises(fw_plugins.InputError, match=message):
        evaluate(model, x, 0.01, surrogate=surrogate)


def test_the_steps_are_measured_and_searched_on_allowed_points_only():
    model, x, _ = linear_problem(count=4)
    seen = []

    def rounded(v):
        seen.append(v.detach().clone())
        return v.round()

    result = evaluate(Then(model, before=rounded), x, 0.05, "L2")
    assert "relaxed model" in result.stages
    nearest = torch.stack([distance(torch.cat(seen), one, "L2") for one in x]).amin(0)
    assert nearest.max() < 0.05001
