"""No class is ruled out by its rank, no sample by its crowd, and the doubt left is stated."""

import pytest
import torch
from scipy.stats import hypergeom

import fw_plugins
from fw_plugins.evaluation.ensemble.plan import PLANS, Plan
from fw_plugins.evaluation.result.confidence import Audit, could_fall
from models import Then, best_margin, linear_problem
from reference import Case


def evaluate(model, x, y, eps, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, progress=False, **settings)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.06), ("L1", 0.15)])
@pytest.mark.parametrize(("classes", "count"), [(30, 60), (1000, 60), (1000, 1)])
def test_classes_whose_steepness_has_a_heavy_tail(classes, count, norm, eps):
    """The steepest classes get the lowest logits, so that they rank last at every clean input."""
    model, x, _ = linear_problem(classes, count=count)
    layer, generator = model[1], torch.Generator().manual_seed(classes)
    steepness = torch.randn(classes, generator=generator).mul(1.5).exp().clamp_min(1)
    x = 0.5 + (x - 0.5) / 20
    layer.weight.data *= steepness[:, None]
    layer.bias.data = -0.5 * layer.weight.data.sum(1) - 0.45 * steepness
    layer.bias.data[0] = layer.bias.data[0] + 3
    y = model(x).argmax(1)
    result = evaluate(model, x, y, eps, norm=norm, effort="quick")
    assert torch.equal(result.robust, best_margin(model, x, y, eps, norm) <= 0)


@pytest.mark.parametrize("classes", [5, 100])
@pytest.mark.parametrize(
    "head",
    [
        lambda z: (z / 2).tanh(),
        lambda z: z**3,
        lambda z: (3 * z).exp(),
        lambda z: z / (1 + z.abs()),
    ],
    ids=["tanh", "cube", "exp", "softsign"],
)
def test_a_head_that_saturates_or_explodes(head, classes):
    model, x, y = linear_problem(classes, count=60)
    result = evaluate(Then(model, head), x, y, 0.01, effort="quick")
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)


@pytest.mark.parametrize(
    "mask",
    [
        lambda v: (v * 4000).round() / 4000,
        lambda v: 2 * v.detach() - v,
        lambda v: v + 1e-4 * (1e6 * v).sin(),
    ],
    ids=["zero", "reversed", "shattered"],
)
def test_ten_masked_samples_among_smooth_ones(mask):
    model, x, _ = linear_problem(4, count=200)
    x[:10, 0, 0, 0] = 0.9
    y = model(x).argmax(1)
    partly = Then(model, before=lambda v: mask(v).where(v[:, :1, :1, :1].detach() > 0.8, v))
    optimum = best_margin(model, x, y, 0.03)
    assert (optimum[:10] > 0.01).sum() >= 3
    assert not evaluate(partly, x, y, 0.03).robust[optimum > 0.01].any()


def test_a_hard_image_of_a_rough_model_falls_on_its_own(shared):
    case = Case.load("mnist_fast")
    assert not evaluate(case.model, case.x[392:393], case.y[392:393], case.eps).robust.any()


@pytest.mark.parametrize(("survivors", "sampled"), [(81, 8), (300, 15), (20, 8)])
def test_the_bound_covers_what_a_sample_could_have_missed(survivors, sampled):
    bound = could_fall([Audit(survivors, sampled, 0, survivors - sampled)])
    assert hypergeom.pmf(0, survivors, bound + 1, sampled) < 0.05
    assert hypergeom.pmf(0, survivors, bound // 2, sampled) > 0.05


def test_the_full_effort_leaves_no_doubt_and_the_quick_one_claims_nothing():
    model, x, y = linear_problem(4, count=100)
    quick, standard, thorough = (
        evaluate(model, x, y, 0.005, effort=effort) for effort in ("quick", "standard", "thorough")
    )
    assert (
        quick.could_fall == quick.robust_accuracy > standard.could_fall > thorough.could_fall == 0
    )
    assert quick.passes < standard.passes < thorough.passes
    assert "thorough" in str(standard)


def test_one_audited_break_gives_every_survivor_the_full_effort(monkeypatch):
    """Every sample has a trap that no gradient shows, and that the closest calls lack."""
    monkeypatch.setitem(PLANS, "standard", Plan(ray_steps=100))
    model, x, y = linear_problem(2, count=60)
    is_far = best_margin(model, x, y, 0.002) < best_margin(model, x, y, 0.002).quantile(0.7)

    away = (model[1].weight[y] - model[1].weight[1 - y]).sign()

    def trapped(v):
        nearest = torch.cdist(v.detach().flatten(1), x.flatten(1)).argmin(1)
        against = ((v - x[nearest]).flatten(1) * away[nearest]).mean(1).detach()
        return model(v) * (1 - 2.0 * ((against > 0.0019) & is_far[nearest]))[:, None]

    result = evaluate(trapped, x, y, 0.002)
    assert not result.robust[is_far].any()
    assert result.could_fall == 0
