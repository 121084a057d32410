"""False defences change no prediction to speak of, so PGD on the bare model gives the truth."""

import numpy as np
import pytest
import torch
from torch import nn

import fw_plugins
from defences import DEFENCES, Defended
from entries import ENSEMBLES
from models import Then, best_margin, count_correct, digits_problem, linear_problem
from rivals import survives_pgd

EPS = 0.1


@pytest.fixture(scope="module")
def problem():
    model, x, y = digits_problem(30)
    truth = int(survives_pgd(model, x, y, EPS).sum())
    assert truth + 8 < count_correct(model, x, y)
    return model, x, y, truth


@pytest.mark.parametrize(
    ("defence", "finding"),
    [
        ("detached", "no gradient"),
        ("half_detached", "misleading"),
        ("reversed_gradient", "misleading"),
        ("decoy_gradient", "misleading"),
        ("shattered_gradient", "misleading"),
        ("nan_gradient", "zero or not finite"),
        ("hand_written", "rounding"),
        ("top_score_only", "after the last layer"),
        ("bent_scores", "gradient"),
    ],
)
def test_false_defences_are_seen_through_and_named(problem, defence, finding):
    model, x, y, truth = problem
    result = fw_plugins.evaluate(Defended(model, DEFENCES[defence]), (x, y), EPS, progress=False)
    assert result.robust.sum() <= truth + 1
    assert finding in " ".join(result.findings)


@pytest.mark.parametrize("defence", ["input_noise", "noisy_rounding"])
def test_noise_is_averaged_out_and_named(problem, defence):
    model, x, y, truth = problem
    noisy = Defended(model, DEFENCES[defence])
    result = fw_plugins.evaluate(noisy, (x, y), EPS, effort="quick", progress=False)
    assert result.robust.sum() <= truth + 1
    assert "randomised" in " ".join(result.findings)


def test_a_model_that_gives_only_labels_is_attacked_and_gets_a_finding(problem):
    model, x, y, truth = problem
    first, first_bias, last, last_bias = (part.detach().numpy() for part in model.parameters())

    def labels_only(inputs):
        hidden = np.maximum(inputs.detach().flatten(1).numpy() @ first.T + first_bias, 0)
        return np.eye(10)[(hidden @ last.T + last_bias).argmax(1)]

    result = fw_plugins.evaluate(labels_only, (x, y), EPS, effort="quick", progress=False)
    assert result.robust.sum() <= truth + 3
    assert "Do not rely on this figure" in " ".join(result.findings)


@pytest.mark.parametrize(("norm", "eps"), [("L2", 0.06), ("L1", 0.15)])
def test_masking_in_the_other_norms_and_on_flat_inputs(norm, eps):
    model, x, y = linear_problem(4, (48,), count=30)
    masked = Defended(model, DEFENCES["detached"])
    result = fw_plugins.evaluate(masked, (x, y), eps, norm, "quick", progress=False)
    assert torch.equal(result.robust, best_margin(model, x, y, eps, norm) <= 0)
    assert 0 < result.robust_accuracy < 1


@pytest.mark.parametrize("host", ["torchattacks.FWAutoAttack", "art.FrankWolfeAutoAttack"])
def test_the_hosts_pass_findings_on_as_warnings(problem, host):
    model, x, y, truth = problem
    rounding = Then(model, before=lambda v: (v * 255).round() / 255)
    with pytest.warns(fw_plugins.FindingWarning, match="gradient masking"):
        examples = ENSEMBLES[host](rounding, x, y, EPS)
    assert count_correct(rounding, examples, y) <= truth + 1


def test_a_model_that_guesses_is_a_finding():
    _, x, y = digits_problem(60)
    constant = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    constant[1].bias.data = 100 * torch.eye(10)[3]
    assert "chance" in fw_plugins.evaluate(constant, (x, y), EPS, progress=False).findings[0]


def test_nan_beyond_the_boundary_is_a_finding_and_passes_no_gate(command):
    _, x, _ = linear_problem()
    np.savez("data.npz", x=x, y=np.zeros(len(x), int))
    flags = ["--model", "networks:Cliff", "--data", "data.npz", "--eps", "0.3", "--effort", "quick"]
    code, printed, _ = command("evaluate", *flags, "--fail-under", "0.1")
    assert "returned NaN within eps of 24 samples" in printed
    assert code == 3


def test_a_function_around_a_model_in_train_mode_leaves_it_as_it_is():
    inner, x, y = digits_problem(30)
    model = nn.Sequential(nn.BatchNorm2d(1), inner).train()
    found = fw_plugins.evaluate(lambda v: model(v), (x, y), EPS, effort="quick", progress=False)
    assert (model[0].num_batches_tracked, model.training) == (0, True)
    assert found.correct.sum() == count_correct(inner, x, y)
