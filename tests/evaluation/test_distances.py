"""The smallest perturbations, and the curves that come from them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins
from defences import DEFENCES, Defended
from entries import ART_NORMS, art_classifier
from fw_integrations.art import FrankWolfeMinimumNorm
from fw_integrations.torchattacks import FWMinimumNorm
from models import DUAL, ORDER, Counter, Then, digits_problem, distance, linear_problem

NORMS = pytest.mark.parametrize("norm", ORDER)


def nearest(model, x, y, norm="Linf", **settings):
    settings = {"effort": "quick", "progress": False, **settings}
    return fw_plugins.smallest_perturbation(model, (x, y), norm, **settings)


@torch.no_grad()
def closed_form(model, x, y, norm="Linf"):
    weight, logits = model[1].weight, model(x)
    steepness = (weight[None] - weight[y][:, None]).norm(DUAL[norm], dim=2)
    return ((logits.gather(1, y[:, None]) - logits) / steepness).nan_to_num(torch.inf).amin(1)


def within_bounds(slope, lack, x, norm):
    """The least move within [0, 1] that gains ``lack``: an LP, or for L2 its optimality rule."""
    room, slope = np.where(slope > 0, 1 - x, x), np.abs(slope)
    if slope @ room <= lack:
        return np.inf
    if norm == "L2":
        scale = brentq(lambda scale: slope @ np.minimum(scale * slope, room) - lack, 0, 1e9)
        return np.linalg.norm(np.minimum(scale * slope, room))
    bounds, ones = [(0, side) for side in room], np.ones_like(x)
    if norm == "L1":
        return linprog(ones, [-slope], [-lack], bounds=bounds).fun
    rows = np.vstack([[*-slope, 0], np.c_[np.diag(ones), -ones]])
    return linprog([*0 * x, 1], rows, [-lack, *0 * x], bounds=[*bounds, (0, None)]).fun


def assert_verified(found, model, x, y, norm="Linf"):
    assert (model(found.adversarial).argmax(1) != y).all()
    torch.testing.assert_close(distance(found.adversarial, x, norm).float(), found.distance)


@NORMS
def test_a_linear_model_gives_the_closed_form(norm):
    model, x, y = linear_problem({"Linf": 100, "L2": 30, "L1": 2}[norm])
    found = nearest(model, x, y, norm, bounds=None)
    exact = closed_form(model, x, y, norm)  # float32 resolves a distance to about 1e-7
    torch.testing.assert_close(found.distance, exact, rtol=1e-3, atol=3e-7)
    assert_verified(found, model, x, y, norm)
    assert found.findings == []


@NORMS
def test_with_the_bounds_in_reach_it_gives_the_solvers_answer(norm):
    model, x, _ = linear_problem(4, count=6)
    x = (10 * x - 4.5).clamp(0.02, 0.98)
    logits, weight = model(x).detach().double(), model[1].weight.detach().double()
    y = logits.argmax(1)
    expected = [
        min(
            within_bounds((weight[t] - weight[own]).numpy(), float(z[own] - z[t]), row, norm)
            for t in range(4)
            if t != own
        )
        for row, z, own in zip(x.flatten(1).double().numpy(), logits, y, strict=True)
    ]
    found = nearest(model, x, y, norm)
    np.testing.assert_allclose(found.distance, expected, rtol=1e-3)
    assert (found.distance > 1.05 * closed_form(model, x, y, norm)).any()
    assert 0 <= found.adversarial.min() <= found.adversarial.max() <= 1


def test_the_class_with_the_lowest_score_may_be_the_nearest():
    model, x, _ = linear_problem(50, count=8)
    x = 0.5 + (x - 0.5) / 100
    model[1].weight.data[7] *= 60
    model[1].bias.data = torch.zeros(50).index_fill(0, torch.tensor(0), 5.0)
    model[1].bias.data -= 0.5 * model[1].weight.data.sum(1) + 20 * (torch.arange(50) == 7)
    y = model(x).argmax(1)
    assert (model(x).argmin(1) == 7).all()
    found = nearest(model, x, y)
    assert (model(found.adversarial).argmax(1) == 7).all()
    torch.testing.assert_close(found.distance, closed_form(model, x, y), rtol=1e-3, atol=0)


def test_zero_if_wrong_and_infinite_if_out_of_reach():
    model, x, y = linear_problem(3)
    exact = closed_form(model, x, y)
    y[0], exact[0], limit = (y[0] + 1) % 3, 0, 1.01 * float(exact.median())
    loader = DataLoader(TensorDataset(x, y), 5)
    found = fw_plugins.smallest_perturbation(model, loader, max_eps=limit, progress=False)
    expected = exact.where(exact <= limit, torch.inf)
    torch.testing.assert_close(found.distance, expected, rtol=1e-3, atol=0)
    unchanged = found.distance.isinf() | (found.distance == 0)
    assert torch.equal(found.adversarial[unchanged], x[unchanged])
    for eps in (0, limit / 2, limit):
        assert found.robust_accuracy_at(eps) == pytest.approx(float((exact > eps).float().mean()))
    assert "no example was found" in repr(found)
    with pytest.raises(ValueError, match="larger max_eps"):
        found.robust_accuracy_at(2 * limit)
    assert len(nearest(model, x[:0], y[:0])) == 0


@pytest.mark.parametrize("defence", ["detached", "reversed_gradient"])
def test_a_false_defence_gains_no_distance_and_is_named(defence):
    model, x, y = linear_problem(3, count=1)
    exact, found = closed_form(model, x, y), nearest(Defended(model, DEFENCES[defence]), x, y)
    assert (found.distance <= 1.05 * exact).all()
    assert found.findings


def test_rounding_is_seen_through_and_levels_are_kept():
    model, x, _ = linear_problem(3, count=1)
    x = (255 * x).round() / 255
    y = model(x).argmax(1)
    levels = (255 * closed_form(model, x, y)).ceil()
    rounding = Then(model, before=lambda inputs: (255 * inputs).round() / 255)
    found = nearest(rounding, x, y)
    torch.testing.assert_close(255 * found.distance, levels - 0.5, rtol=0.025, atol=0)
    found = nearest(model, x, y, levels=256, effort="standard")
    torch.testing.assert_close(255 * found.distance, levels)
    assert found.findings == []


def test_a_curve_is_exact_and_keeps_the_example_of_the_smallest_radius():
    norm = "L2"
    model, x, y = linear_problem(10, count=60)
    x = 0.5 + (x - 0.5) / 4
    y = model(x).argmax(1)
    exact = closed_form(model, x, y, norm)
    radii = (float(exact.quantile(0.8)) * torch.linspace(0, 1.01, 9)).tolist()
    result = fw_plugins.evaluate(model, (x, y), radii, norm, progress=False)
    assert torch.equal(result.unbroken_radii, (exact[:, None] > torch.tensor(radii)).sum(1))
    broken = ~result.robust
    assert (model(result.adversarial).argmax(1) != y)[broken].all()
    moved = distance(result.adversarial, x, norm)[broken]
    assert (moved <= torch.tensor(radii)[result.unbroken_radii[broken]] * 1.0001).all()
    assert sum(cost.broken for cost in result.stages.values()) == broken.sum()
    assert result.stages["smallest perturbation"].passes > 0


@pytest.mark.parametrize("defence", ["reversed_gradient", "input_noise"])
def test_a_false_defence_lifts_no_point_of_a_curve(defence):
    model, x, y = linear_problem(3, count=1)
    radii = [share * float(closed_form(model, x, y)) for share in (1.2, 2, 4)]
    defended = Defended(model, DEFENCES[defence])
    result = fw_plugins.evaluate(defended, (x, y), radii, effort="quick", progress=False)
    assert (result.clean_accuracy, max(result.curve.values())) == (1, 0)
    assert result.findings


def test_both_hosts():
    norm = "L2"
    model, x, y = linear_problem(3, count=8)
    x = 0.5 + (x - 0.5) / 4
    y = model(x).argmax(1)
    exact = closed_form(model, x, y, norm).double()
    attack = FWMinimumNorm(
        Then(model, before=lambda inputs: inputs * 0.2 + 0.4), norm=norm, effort="quick"
    )
    attack.set_normalization_used([0.4] * 3, [0.2] * 3)
    examples = attack((x - 0.4) / 0.2, y) * 0.2 + 0.4
    torch.testing.assert_close(distance(examples, x, norm), exact, rtol=1e-3, atol=1e-6)

    scaled = Then(model, before=lambda inputs: inputs / 255)
    classifier = art_classifier(scaled, x.shape[1:], 3, clip_values=(0, 255))
    attack, mask = (
        FrankWolfeMinimumNorm(classifier, ART_NORMS[norm], effort="quick"),
        np.ones((3, 4, 4)),
    )
    examples = attack.generate(255 * x.numpy()) / 255
    torch.testing.assert_close(distance(examples, x, norm), exact, rtol=1e-3, atol=1e-6)
    mask[0] = 0
    found = attack.run(255 * x.numpy(), y.numpy(), mask=mask)
    assert torch.equal(found.adversarial[:, 0], 255 * x[:, 0])
    assert found.distance.isfinite().all()


def test_auto_spans_the_curve_in_round_steps(command):
    model, x, y = digits_problem(10)
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", x=x, y=y)
    flags = "evaluate --model networks:digits --weights weights.pt --data data.npz --eps auto"
    assert command(*flags.split(), "--effort", "quick", "--out", "run")[0] == 0
    curve = json.loads(Path("run/report.json").read_text())["curve"]
    assert 5 <= len(curve) <= 12
    assert curve[0]["robust_accuracy"] >= 0.8
    assert curve[-1]["robust_accuracy"] <= 0.2
    assert all(point["eps"] == round(255 * point["eps"]) / 255 for point in curve)
    code, _, error = command(*flags.split(), "--fail-under", "0.5")
    assert (code, "fixed radius" in error) == (2, True)


def test_mistakes_are_named_before_any_attack():
    model, x, y = linear_problem(3)
    counter = Counter(model)
    for settings, cause in [
        ({"norm": "L3"}, "norm must be"),
        ({"max_eps": -1}, "max_eps must be"),
        ({"max_eps": 8}, "8/255"),
        ({"effort": "reference"}, "effort must be"),
        ({"bounds": (0, 0.5)}, "outside the bounds"),
    ]:
        with pytest.raises(ValueError, match=cause):
            nearest(counter, x, y, **settings)
    with pytest.raises(ValueError, match="needs labels"):
        nearest(counter, x, None)
    with pytest.raises(ValueError, match="misclassified already"):
        fw_plugins.evaluate(counter, (x, (y + 1) % 3), "auto")
    assert counter.backwards == []


def test_a_class_behind_inactive_units_may_be_the_nearest():
    """Class 2 has no gradient at the clean input, and wins once feature 0 has risen by 0.11."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.ReLU(), torch.nn.Linear(2, 3))
    model[0].weight.data, model[0].bias.data = torch.eye(8)[:2], torch.tensor([-0.6, 0.0])
    model[2].weight.data = torch.tensor([[0.0, 0.0], [0.0, 4.0], [200.0, 0.0]])
    model[2].bias.data = torch.tensor([0.0, -3.2, -2.0])
    found = nearest(model, torch.full((1, 8), 0.5), torch.tensor([0]), "L2")
    assert model(found.adversarial).argmax(1) == 2
    assert float(found.distance) == pytest.approx(0.11, rel=0.02)
