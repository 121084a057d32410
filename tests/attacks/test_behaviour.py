"""What the attacks spend, and what they promise besides strength."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from fw_plugins import ASFW, SFW
from fw_plugins.models.probe import probe
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from models import Counter, Then, best_margin, digits_problem, distance, linear_problem


def test_sfw_takes_every_step_for_every_sample_the_misclassified_too():
    model, x, y = linear_problem()
    counter = Counter(model)
    result = SFW(eps=0.1, steps=7)(counter, x, 1 - y)
    assert counter.backwards == [len(x)] * 7
    assert (result.distance > 0.099).all()
    assert result.distortion.tolist() == pytest.approx([1] * len(x))


def test_asfw_spends_nothing_on_finished_samples():
    model, x, y = linear_problem()
    labels = torch.cat([1 - y[:4], y[4:]])
    counter = Counter(model)
    result = ASFW(eps=0.02, steps=20)(counter, x, labels)
    survivors = int((~result.success).sum())
    assert 0 < survivors < len(x) - 4
    assert counter.backwards == [len(x) - 4] * 2 + [survivors] * 18
    assert torch.equal(result.adversarial[:4], x[:4])


@pytest.mark.parametrize("norm", ["Linf", "L1"])
@pytest.mark.parametrize("steps", [1, 2, 4, 5, 6, 10, 33, 100])
def test_asfw_takes_exactly_the_steps_asked_for(norm, steps):
    model, x, y = linear_problem(count=2)
    counter = Counter(model)
    ASFW(norm=norm, eps=1e-4, steps=steps)(counter, x, y)
    assert counter.backwards == [2] * steps


@pytest.mark.parametrize("kind", [SFW, ASFW])
def test_a_large_input_goes_in_batches_with_the_same_outcome(kind, capsys):
    model, x, y = digits_problem()
    counter = Counter(model)
    batched = kind(eps=0.1, steps=10, batch_size=16, progress=True)(counter, x, y)
    assert "100%" in capsys.readouterr().err
    whole = kind(eps=0.1, steps=10)(model, x, y)
    assert capsys.readouterr().err == ""
    assert max(counter.forwards) <= 16
    assert torch.equal(batched.success, whole.success)


@pytest.mark.parametrize("kind", [SFW, ASFW])
def test_restarts_escape_a_local_maximum(kind):
    def two_hills(x):
        return torch.maximum(-1 - (x - 0.55).abs(), 1 - 20 * (x - 0.2))

    x, y = torch.full((8, 1), 0.5), torch.zeros(8)
    attack = kind(eps=0.3, steps=20, seed=0)
    assert not attack(two_hills, x, y).success.any()
    assert dataclasses.replace(attack, n_restarts=40)(two_hills, x, y).success.all()


def test_the_eot_sample_is_constant_or_grows():
    model, x, y = linear_problem(count=2)
    for growth, draws in [(1, 6 * 2), (2, 2 * (2 + 4 + 8))]:
        counter = Counter(model)
        ASFW(eps=1e-4, steps=6, eot_iter=2, eot_growth=growth, eot_every=2)(counter, x, y)
        assert len(counter.backwards) == draws


def test_the_papers_first_step_size_is_reachable():
    model, x, y = linear_problem()
    result = ASFW(eps=0.01, steps=1, step_size=0.02)(model, x, y)
    assert result.distance.tolist() == pytest.approx([0.01 * 0.02] * len(x), rel=1e-3)


def test_asfw_jumps_off_a_flat_spot():
    def dead_zone(x):
        return 10 * ((x - 0.5).abs() - 0.01).relu().sum(1) - 3

    assert ASFW(eps=0.1)(dead_zone, torch.full((6, 4), 0.5), torch.zeros(6)).success.all()


def test_without_labels_the_predictions_serve():
    model, x, y = linear_problem()
    assert torch.equal(ASFW(eps=0.02)(model, x).success, best_margin(model, x, y, 0.02) > 0)
    with pytest.raises(ValueError, match="needs targets"):
        ASFW(targeted=True)(model, x)


def test_the_verifier_refuses_examples_that_break_a_rule():
    always_wrong = Then(nn.Identity(), lambda x: 2 / (x[:, 1] != 0.45))
    x, mask = torch.tensor([[0.95, 0.5, 0.5]]).repeat(7, 1), torch.tensor([1, 1, 0])
    feasible = Threat(norm="L2", eps=0.1).around(x, x.device, mask)
    problem = Problem(feasible, Misclassify(torch.zeros(7, dtype=torch.long), 3))
    examples = torch.tensor(
        [
            [0.99, 0.55, 0.5],  # allowed
            [0.87, 0.58, 0.5],  # too far
            [1.01, 0.50, 0.5],  # out of bounds
            [0.95, 0.50, 0.51],  # masked
            [torch.nan, 0.5, 0.5],
            [0.95, 0.45, 0.5],  # the model returns infinity
            [0.95, 0.50, 0.5],  # allowed
        ]
    )
    best = Verifier.empty(problem)
    best.verify_inputs(probe(always_wrong, x, 8), problem, problem.samples, examples)
    assert best.broken.tolist() == [True, False, False, False, False, False, True]


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_large_features_stay_within_eps_despite_their_coarse_floats(norm):
    model, x, y = linear_problem(shape=(8,))
    result = SFW(norm=norm, eps=0.1, bounds=None)(lambda v: model(v - 1e5), x + 1e5, y)
    moved = distance(result.adversarial, x + 1e5, norm)
    assert 0.08 < moved.min() <= moved.max() <= 0.1


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.09), ("L2", 0.5), ("L1", 1.5)])
def test_8_bit_examples_are_within_eps_and_judged_after_rounding(norm, eps):
    model, x, y = digits_problem()
    result = ASFW(norm=norm, eps=eps, levels=256, steps=20)(model, x, y)
    stored = (result.adversarial * 255).round().to(torch.uint8) / 255
    assert torch.equal(stored, result.adversarial)
    assert distance(stored, x, norm).max() <= eps * 1.00002
    assert torch.equal(result.success, model(stored).argmax(1) != y)
    assert result.success.sum() >= ASFW(norm=norm, eps=eps * 0.9)(model, x, y).success.sum()


def test_a_radius_of_whole_levels_is_used_in_full():
    model, x, y = linear_problem()
    x = (x * 255).round() / 255
    moved = SFW(eps=1 / 255, levels=256)(model, x, y).adversarial - x
    assert ((moved * 255).round().abs() == 1).all()


def test_rounding_that_cannot_stay_within_eps_is_refused():
    model, x, y = linear_problem()
    with pytest.raises(ValueError, match="already moves them"):
        SFW(eps=1e-4, levels=256)(model, x, y)


@pytest.mark.parametrize(
    ("settings", "mask", "message"),
    [
        ({"norm": "L3"}, None, "'Linf', 'L2', 'L1'"),
        ({"steps": 0}, None, "at least 1"),
        ({"loss": "hinge"}, None, "'ce', 'margin', 'dlr'"),
        ({"momentum": 1}, None, "below 1"),
        ({"step_size": 2}, None, "mixing weights"),
        ({"bounds": (1, 0)}, None, "low <= high"),
        ({"normalization": (0.5, 0)}, None, "above zero"),
        ({"eps": "8/255"}, None, "must be a number"),
        ({"eps": [0.1] * 5}, None, "does not broadcast"),
        ({"norm": "L2", "eps": [0.1, 0.2, 0.3, 0.4]}, None, "one eps per sample"),
        ({}, torch.ones(5), "does not broadcast"),
        ({}, torch.full((4,), 0.5), "only 0"),
    ],
)
def test_bad_settings_are_refused_before_the_model_runs(settings, mask, message):
    model, x, y = linear_problem()
    counter = Counter(model)
    with pytest.raises((ValueError, TypeError), match=message):
        ASFW(**settings)(counter, x, y, mask=mask)
    assert counter.forwards == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
@pytest.mark.parametrize("inputs_on", ["cpu", "cuda"])
def test_on_a_gpu(inputs_on, norm):
    model, x, y = linear_problem()
    expected = best_margin(model, x, y, 0.05, norm) > 0
    state = torch.cuda.get_rng_state()
    result = ASFW(norm=norm, eps=0.05, n_restarts=2)(model.cuda(), x.to(inputs_on), y)
    assert result.adversarial.device.type == inputs_on
    assert torch.equal(result.success.cpu(), expected)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("kind", [SFW, ASFW])
@pytest.mark.parametrize("draw", [torch.rand, np.random.rand], ids=["torch", "numpy"])
def test_one_lucky_draw_is_no_success(kind, draw):
    model, x, y = linear_problem()

    def sometimes_flipped(logits):
        return logits * torch.as_tensor(draw(len(logits)) - 0.15).sign()[:, None]

    assert not kind(eps=1e-4, steps=4, seed=0)(Then(model, sometimes_flipped), x, y).success.any()
