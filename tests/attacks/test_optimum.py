"""The attacks against answers known without them."""

import pytest
import torch
from pyautoattack.autopgd_base import APGDAttack

from fw_plugins import ASFW, SFW, steps
from fw_plugins.problem.goals import Misclassify
from models import DUAL, best_margin, count_correct, digits_problem, distance, linear_problem

RADII = {"Linf": 0.02, "L2": 0.1, "L1": 0.25}


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("loss", ["ce", "margin", "dlr"])
@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("kind", [SFW, ASFW])
def test_closed_form_optimum_of_a_linear_model(kind, targeted, loss, norm):
    model, x, y = linear_problem()
    attack = kind(norm=norm, eps=RADII[norm], loss=loss, targeted=targeted, steps=24)
    result = attack(model, x, 1 - y if targeted else y)

    optimum = best_margin(model, x, y, RADII[norm], norm)
    assert 0 < (optimum > 0).sum() < len(x)
    assert torch.equal(result.success, optimum > 0)
    finished = ~result.success if kind is ASFW else torch.ones_like(result.success)
    torch.testing.assert_close(result.margin[finished], optimum[finished], atol=1e-4, rtol=0)
    assert (result.gap[finished].abs() < 1e-4).all()
    torch.testing.assert_close(result.distance, distance(result.adversarial, x, norm).float())


@pytest.mark.parametrize("norm", RADII)
def test_each_sample_has_its_own_eps(norm):
    model, x, y = linear_problem()
    eps = torch.linspace(0, RADII[norm], len(x))
    result = SFW(norm=norm, eps=eps, batch_size=7)(model, x, y)
    torch.testing.assert_close(
        result.margin, best_margin(model, x, y, eps, norm), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("norm", RADII)
def test_the_optimum_under_a_mask(norm):
    model, x, y = linear_problem()
    mask = torch.eye(4)
    result = SFW(norm=norm, eps=RADII[norm], random_start=True)(model, x, y, mask=mask)

    slope = (model[1].weight[1] - model[1].weight[0]).detach().view(3, 4, 4) * mask
    optimum = best_margin(model, x, y, 0.0) + RADII[norm] * slope.flatten().norm(DUAL[norm])
    torch.testing.assert_close(result.margin, optimum, atol=1e-4, rtol=0)
    assert torch.equal(result.adversarial * (1 - mask), x * (1 - mask))


@pytest.mark.parametrize("norm", RADII)
def test_declared_normalisation_measures_eps_before_it(norm):
    model, x, y = linear_problem()
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.1, 0.2, 0.4])

    def raw(inputs):
        return inputs * std.view(3, 1, 1) + mean.view(3, 1, 1)

    attack = SFW(norm=norm, eps=RADII[norm], normalization=(mean, std))
    result = attack(lambda v: model(raw(v)), (x - mean.view(3, 1, 1)) / std.view(3, 1, 1), y)
    optimum = best_margin(model, x, y, RADII[norm], norm)
    torch.testing.assert_close(result.margin, optimum, atol=1e-4, rtol=0)
    assert distance(raw(result.adversarial), x, norm).max() <= RADII[norm] * 1.0001


@pytest.mark.parametrize(
    "rule",
    [
        steps.Constant(0.5),
        steps.Power(0.5),
        steps.Stepwise(1, 0.5, 3),
        steps.Halving(),
        steps.Linear(),
    ],
)
def test_every_step_rule_converges_with_momentum(rule):
    model, x, y = linear_problem()
    result = SFW(eps=0.02, steps=20, step_rule=rule, momentum=0.9)(model, x, y)
    torch.testing.assert_close(result.margin, best_margin(model, x, y, 0.02), atol=2e-2, rtol=0)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.1), ("L2", 0.5), ("L1", 1.5)])
def test_asfw_is_as_strong_as_apgd_on_a_relu_network(norm, eps):
    model, x, y = digits_problem(200)
    with torch.random.fork_rng(devices=[]):
        theirs = APGDAttack(model, norm=norm, eps=eps, use_largereps=norm == "L1").perturb(x, y)
    result = ASFW(norm=norm, eps=eps)(model, x, y)
    assert 0 < count_correct(model, result.adversarial, y) <= count_correct(model, theirs, y)
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != y)
    assert distance(result.adversarial, x, norm).max() <= eps * 1.00002
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1


@pytest.mark.parametrize("classes", [3, 4, 10])
@pytest.mark.parametrize("loss", ["ce", "margin", "dlr"])
def test_targets_are_reached_among_many_classes(loss, classes):
    model, x, _ = linear_problem(classes)
    targets = model(x).argmin(1)
    result = ASFW(eps=0.25, loss=loss, targeted=True, margin_share=0)(model, x, targets)
    assert result.success.all()
    assert torch.equal(model(result.adversarial).argmax(1), targets)


def test_losses_agree_with_their_definitions():
    model, x, y = linear_problem(5)
    logits, labels = model(x), y.roll(1)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(Misclassify(labels, 5).loss("ce", logits).exp().log1p(), expected)
    torch.testing.assert_close(
        Misclassify(labels, 5).loss("dlr", logits),
        APGDAttack(model, eps=1).dlr_loss(logits, labels),
    )
