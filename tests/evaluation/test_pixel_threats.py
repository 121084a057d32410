"""L0 and the patch through every way into an attack, against optima that are known."""

from itertools import cycle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fw_plugins
from entries import ENTRIES
from models import Fragile, Then, linear_problem
from pixel_sets import best_gain, best_margins, is_allowed
from reference import Case

THREATS = [("L0", 2), ("patch", 2), ("patch 1:3", 1)]
SHAPE = (2, 5, 6)


def problem(classes=3, count=16):
    """A linear model with images so far from its boundary that about half withstand the threats."""
    model, x, y = linear_problem(classes, SHAPE, count)
    rival_mean = model[1].weight.mean(0)
    towards = (model[1].weight[y] - rival_mean).detach().view_as(x).sign()
    return model, (x + towards * torch.linspace(0, 0.2, count).view(-1, 1, 1, 1)).clamp(0, 1), y


def optimum(model, x, y, norm, eps, mask=1):
    robust = best_margins(model, x, y, norm, eps, mask) < 0
    assert 0 < robust.sum() < len(x)
    return robust.tolist()


def evaluate(model, x, y, eps, **options):
    return fw_plugins.evaluate(model, (x, y), eps, **{"effort": "quick", **options}, progress=False)


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_the_ensemble_is_exact_on_a_linear_model(norm, eps):
    model, x, y = problem()
    result = evaluate(model, x, y, eps, norm=norm)
    assert result.robust.tolist() == optimum(model, x, y, norm, eps)
    closest = best_margins(model, x, y, norm, eps)[result.robust]
    np.testing.assert_allclose(result.margin[result.robust], closest, atol=1e-4)
    assert result.norm == norm


@pytest.mark.parametrize(("entry", "norm"), list(zip(ENTRIES, cycle(["L0", "patch"]))))
def test_every_entry_is_exact_between_two_classes(entry, norm):
    model, x, y = problem(classes=2)
    short = {"max_iter" if "art" in entry else "steps": 4} if "SFW" in entry else {}
    examples = ENTRIES[entry](model, x, y, 2, norm=norm, **short)
    assert (model(examples).argmax(1) == y).tolist() == optimum(model, x, y, norm, 2)
    assert all(is_allowed(*pair, norm, 2) for pair in zip(examples, x, strict=True))


@pytest.mark.parametrize("norm", ["L0", "patch"])
def test_a_mask_confines_the_changes(norm):
    model, x, y = problem()
    mask = torch.zeros(SHAPE[1:])
    mask[1:4, 2:] = 1
    result = evaluate(model, x, y, 2, norm=norm, scale=mask)
    assert result.robust.tolist() == optimum(model, x, y, norm, 2, mask)
    assert all(is_allowed(*pair, norm, 2, mask) for pair in zip(result.adversarial, x, strict=True))


@pytest.mark.parametrize("norm", ["L0", "patch"])
def test_distances_and_curves_are_exact_on_a_linear_model(norm):
    model, x, y = problem(classes=2, count=8)
    radii = range(1, 25 if norm == "L0" else 7)
    robust = np.stack([best_margins(model, x, y, norm, eps) < 0 for eps in radii])
    assert not robust[-1].any()
    found = fw_plugins.smallest_perturbation(model, (x, y), norm, "quick", progress=False)
    assert found.distance.tolist() == (robust.sum(0) + 1).tolist()
    if norm == "patch":
        curve = evaluate(model, x, y, [1, 2], norm=norm)
        assert curve.unbroken_radii.tolist() == robust[:2].sum(0).tolist()


def test_a_union_leaves_what_withstands_each_threat():
    model, x, y = problem()
    threats = {"patch 1:3": 1, "L0": 2}
    expected = np.all([optimum(model, x, y, *threat) for threat in threats.items()], 0)
    assert evaluate(model, x, y, threats).robust.tolist() == expected.tolist()


def test_a_target_is_reached_wherever_two_classes_allow_it():
    (model, x, y), norm = problem(classes=2), "L0"
    result = evaluate(model, x, y, 2, norm=norm, targets=1 - y)
    assert result.robust.tolist() == optimum(model, x, y, norm, 2)


def test_a_regression_is_exact_in_both_directions():
    model, x, _ = problem(classes=1)
    slope, values = model[1].weight.detach().view(SHAPE), model(x).detach()
    reach = np.array([max(best_gain(s, one, "patch", 2) for s in (slope, -slope)) for one in x])
    tolerance = float(np.median(reach))
    task = fw_plugins.tasks.Regression(tolerance=tolerance)
    result = evaluate(model, x, values, 2, norm="patch", task=task)
    assert result.robust.tolist() == (reach < tolerance).tolist()


def test_an_interrupted_run_resumes_with_its_rectangle(tmp_path):
    model, x, y = problem()
    fragile = Fragile(model)
    settings = {"norm": "patch 1:3", "effort": "quick", "progress": False}
    fragile.stop_at = 30
    with pytest.raises(KeyboardInterrupt):
        fw_plugins.run_evaluation(fragile, (x, y), tmp_path, 1, **settings)
    fragile.stop_at = None
    fw_plugins.run_evaluation(fragile, (x, y), tmp_path, 1, **settings)
    stored = fw_plugins.load_evaluation(tmp_path)
    assert stored.norm == "patch 1:3"
    assert stored.robust.tolist() == optimum(model, x, y, "patch 1:3", 1)


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_training_meets_the_worst_case_of_a_linear_model(norm, eps):
    model, x, y = problem(classes=2)
    worst = np.logaddexp(0, best_margins(model, x, y, norm, eps)).mean()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, norm=norm, eps=eps)
    first, second = trainer.fit([(x, y)], epochs=2, progress=False)
    assert first.loss == pytest.approx(worst, rel=1e-4)
    assert second.loss < first.loss


class Outside(nn.Module):
    """A model that autograd cannot enter."""

    def __init__(self, model, answer):
        super().__init__()
        self.model, self.answer = model, answer

    def forward(self, x):
        return torch.from_numpy(self.answer(self.model(x).detach().numpy()))


DISGUISES = {
    "scores only": lambda model: Outside(model, lambda scores: scores),
    "labels only": lambda model: Outside(model, lambda z: np.eye(2, dtype="f")[z.argmax(1)]),
}


@pytest.mark.parametrize(
    ("disguise", "norm"), [("scores only", "L0"), ("scores only", "patch"), ("labels only", "L0")]
)
def test_a_model_without_gradients_hides_little(disguise, norm):
    model, x, y = problem(classes=2, count=8)
    result = evaluate(DISGUISES[disguise](model), x, y, 2, norm=norm)
    missed = int(result.robust.sum()) - sum(optimum(model, x, y, norm, 2))
    assert 0 <= missed <= (disguise == "labels only")


class Threshold(nn.Module):
    """Wrong once two neighbouring pixels are bright. Its gradient is zero below a tenth."""

    def forward(self, x):
        lit = (x[:, 0, 3, 2:4] - 0.1).relu().sum(1)
        return torch.stack([torch.full_like(lit, 1.5), lit], 1)


@pytest.mark.parametrize("norm", ["L0", "patch"])
def test_the_hull_finds_pixels_that_have_no_gradient_until_they_move(norm):
    x, y = torch.zeros(4, 1, 12, 12), torch.zeros(4, dtype=torch.long)
    assert fw_plugins.ASFW(norm=norm, eps=2, steps=40)(Threshold(), x, y).success.all()


@settings(max_examples=8)
@given(
    norm=st.sampled_from(["L0", "patch", "patch 2:3"]),
    eps=st.integers(1, 3),
    entry=st.sampled_from(["SFW", "ASFW", "evaluate"]),
    form=st.sampled_from(["plain", "levels", "double", "rounding model"]),
    seed=st.integers(0, 999),
)
def test_every_example_keeps_to_its_threat(norm, eps, entry, form, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(60, 3)).eval()
    x, mask = torch.randint(256, (3, *SHAPE)) / 255, torch.rand(SHAPE) > 0.2
    options = {"norm": norm, "scale": mask.float(), "seed": seed}
    options |= {} if entry == "evaluate" else {"steps": 1 + seed % 12}
    if form == "levels":
        options["levels"] = 256
    elif form == "double":
        model, x = model.double(), x.double()
    elif form == "rounding model" and entry == "evaluate":
        model = nn.Sequential(Then(nn.Identity(), lambda x: (4 * x).round() / 4), model).eval()
    examples = ENTRIES[entry](model, x, model(x).argmax(1), eps, **options)
    assert all(is_allowed(*pair, norm, eps, mask) for pair in zip(examples, x, strict=True))
    assert not torch.equal(examples, x)
    if form == "levels":
        torch.testing.assert_close(255 * examples, (255 * examples).round(), atol=1e-4, rtol=0)


def test_a_patch_is_found_in_a_place_that_its_gap_ranks_low(shared):
    """Of 900 places, just one breaks this image, and 423 have a larger gap."""
    case = Case.load("cifar_cnn", 1, first=46)
    result = evaluate(case.model, case.x, case.y, 3, norm="patch", effort="standard")
    assert not result.robust.any()
    assert (result.adversarial != case.x).any(1)[0].nonzero().amin(0).tolist() == [19, 13]
