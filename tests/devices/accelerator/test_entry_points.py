"""Each public entry point gives the right answer on a device, wherever the data lies."""

import copy

import pytest
import torch
from torch import nn

import fw_plugins
from defences import DEFENCES, Defended
from fw_plugins.budgets import Fixed
from models import DUAL, best_margin, distance, linear_problem

THREATS = pytest.mark.parametrize(
    ("norm", "eps", "home"),
    [
        ("Linf", 0.01, "host"),
        ("Linf", 0.01, "device"),
        ("L2", 0.06, "host"),
        ("L1", 0.15, "device"),
    ],
    indirect=["home"],
)
QUIET = {"progress": False}


@THREATS
def test_the_attacks_reach_the_optimum_with_replayed_steps(device, home, norm, eps):
    model, x, y = linear_problem()
    expected = best_margin(model, x, y, eps, norm)
    model.to(device)
    for attack in (
        fw_plugins.SFW(norm=norm, eps=eps),
        fw_plugins.ASFW(norm=norm, eps=eps, steps=12),
    ):
        result = attack(model, x.to(home), y.to(home))
        assert result.adversarial.device == result.margin.device == home
        assert torch.equal(result.success.cpu(), expected > 0)
        torch.testing.assert_close(result.margin.cpu(), expected, atol=1e-4, rtol=0)
        assert distance(result.adversarial.cpu(), x, norm).max() <= eps * 1.0001
        assert result.execution.replayed >= result.execution.eager
        assert result.execution == attack.execution


@THREATS
def test_evaluate_is_exact_and_says_that_it_replayed(device, home, norm, eps):
    model, x, y = linear_problem(5, count=40)
    can_fall = best_margin(model, x, y, eps, norm) > 0
    data = x.to(home), y.to(home)
    result = fw_plugins.evaluate(model.to(device), data, eps, norm, effort="quick", **QUIET)
    assert result.adversarial.device == home
    assert torch.equal(~result.robust.cpu(), can_fall)
    assert (result.execution.device, result.execution.reason) == (str(device), None)
    assert result.execution.replayed


def test_the_smallest_perturbation_and_the_diagnosis(device, home):
    model, x, y = linear_problem(count=8)
    weight = model[1].weight.detach()
    exact = -best_margin(model, x, y, 0) / (weight[0] - weight[1]).norm(DUAL["Linf"])
    data = x.to(home), y.to(home)
    found = fw_plugins.smallest_perturbation(model.to(device), data, effort="quick", **QUIET)
    torch.testing.assert_close(found.distance.cpu(), exact, rtol=2e-2, atol=1e-4)
    diagnosis = fw_plugins.diagnose(model, data, 0.01, queries=10, **QUIET)
    assert diagnosis.accuracy["untargeted, margin"] == (exact > 0.01).float().mean()


def test_a_run_grows(device, home, tmp_path):
    model, x, y = linear_problem(5, count=20)
    expected = best_margin(model, x, y, 0.01) <= 0
    model.to(device)
    for count in (10, 20):
        data = x[:count].to(home), y[:count].to(home)
        result = fw_plugins.run_evaluation(model, data, tmp_path, 0.01, effort="quick", **QUIET)
    assert torch.equal(result.robust.cpu(), expected)


@pytest.mark.parametrize("defence", ["detached", "reversed_gradient"])
def test_false_defences_fall(device, defence):
    model, x, y = linear_problem(3, count=8)
    can_fall = best_margin(model, x, y, 0.025) > 0
    defended = Defended(model, DEFENCES[defence]).to(device)
    result = fw_plugins.evaluate(defended, (x, y), 0.03, effort="quick", **QUIET)
    assert can_fall.any()
    assert not result.robust[can_fall].any()


def test_a_randomised_model_is_never_replayed(device):
    model, x, y = linear_problem(count=4)
    noisy = Defended(model, DEFENCES["input_noise"]).to(device)
    result = fw_plugins.SFW(eps=0.2, steps=3, eot_iter=2)(noisy, x, y)
    assert result.success.all()
    assert "random numbers" in str(result.execution)


def test_large_samples_stay_on_the_host_until_their_batch(device, monkeypatch):
    monkeypatch.setattr("fw_plugins.problem.feasible_set.RESIDENT_VALUES", 100)
    model, x, y = linear_problem(5, count=20)
    can_fall = best_margin(model, x, y, 0.01) > 0
    model.to(device)
    result = fw_plugins.evaluate(model, (x, y), 0.01, effort="quick", batch_size=8, **QUIET)
    assert torch.equal(~result.robust, can_fall)
    attacked = fw_plugins.ASFW(eps=0.01, steps=10, batch_size=8, n_restarts=2)(model, x, y)
    assert attacked.success.any()
    assert not (attacked.success & ~can_fall).any()


def test_torchattacks_with_normalised_inputs(device, home):
    from fw_integrations.torchattacks import ASFW, FWAutoAttack

    model, x, y = linear_problem()
    can_fall = best_margin(model, x, y, 0.01) > 0
    model.to(device)
    for attack in (
        ASFW(model, eps=0.005, steps=10),
        FWAutoAttack(model, eps=0.005, effort="quick"),
    ):
        attack.set_normalization_used([0.0] * 3, [0.5] * 3)
        for _ in range(2):
            examples = attack(x.to(home), y.to(home))
        assert torch.equal(model(examples).argmax(1).cpu() != y, can_fall)
        assert attack.execution.replayed


def test_art_with_its_preprocessing(device):
    from art.estimators.classification import PyTorchClassifier

    from fw_integrations.art import AutoStochasticFrankWolfe

    model, x, y = linear_problem()
    can_fall = best_margin(model, x, y, 0.01) > 0
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), (3, 4, 4), 2, clip_values=(0, 2), preprocessing=(0, 2)
    )
    model.to(device)
    attack = AutoStochasticFrankWolfe(classifier, eps=0.02, max_iter=10)
    result = attack.run(2 * x.numpy(), y.numpy())
    assert torch.equal(result.success, can_fall)
    assert result.execution.replayed


@pytest.mark.parametrize("settings", [{}, {"objective": "trades", "norm": "L2"}])
def test_training_equals_training_on_a_cpu(device, home, settings):
    linear, x, y = linear_problem(10, (1, 8, 8))
    first = nn.Sequential(nn.BatchNorm2d(1), *linear)
    batches = [(x[:10], y[:10]), (x[10:20], y[10:20])] * 2 + [(x[20:], y[20:])]

    def trained(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        options = {"eps": 0.05, "budget": Fixed(3), "eps_ramp": 1, **settings}
        trainer = fw_plugins.AdversarialTrainer(model.train(), optimizer, **options)
        trainer.fit(batches, 2, **QUIET)
        return {name: value.cpu() for name, value in model.state_dict().items()}, trainer

    expected, _ = trained(copy.deepcopy(first), batches)
    found, trainer = trained(first.to(device), [(a.to(home), b.to(home)) for a, b in batches])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    execution = trainer.execution
    assert execution.replayed > execution.eager
