"""The ensemble against answers from elsewhere, on models small enough to need no reference data."""

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.core.regions import REGIONS, Region
from models import best_margin, digits_problem, linear_problem
from rivals import survives_pgd


def evaluate(model, x, y, eps, *arguments, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, *arguments, progress=False, **settings)


def test_a_network_keeps_no_sample_that_pgd_breaks_and_costs_far_less():
    model, x, y = digits_problem(200)
    result = evaluate(model, x, y, 0.1)
    assert not (result.robust & ~survives_pgd(model, x, y, 0.1)).any()
    assert result.passes < 100 * len(x)  # that PGD takes 1,640 for each


class Committee(nn.Module):
    """The log of three sure members' mean probabilities, whose margins level off at log(1/2)."""

    def __init__(self, generator):
        super().__init__()
        self.weights = nn.Parameter(20 * torch.randn(3, 48, 10, generator=generator))

    def forward(self, x):
        logits = (x - 0.5) @ self.weights + 25 * torch.eye(10)[0]
        return logits.softmax(2).mean(0).clamp_min(1e-30).log()


def test_a_plateau_is_noticed_and_crossed():
    generator = torch.Generator().manual_seed(0)
    model, x = Committee(generator), 0.5 + 0.02 * torch.randn(20, 48, generator=generator)
    y = torch.zeros(20, dtype=torch.long)
    result = evaluate(model, x, y, 0.025, effort="quick")
    assert 0 < result.robust.sum() <= survives_pgd(model, x, y, 0.025).sum() < result.correct.sum()
    assert result.stages["full ASFW"].passes >= 200 * result.robust.sum()


def test_steps_that_nothing_sees_through_leave_no_bound():
    model, x, y = linear_problem(3, count=6)
    weight, bias = (part.detach().numpy() for part in model[1].parameters())

    def scores(inputs):
        return inputs.reshape(len(inputs), -1) @ weight.T + bias

    smooth = evaluate(lambda v: scores(v.detach().numpy()), x, y, 0.004, effort="quick")
    stepped = evaluate(
        lambda v: (50 * scores(v.detach().numpy())).round(), x, y, 0.004, effort="quick"
    )
    assert "stepped scores" not in smooth.finding_counts
    assert (
        stepped.finding_counts["stepped scores"] + stepped.finding_counts["flat scores"]
        == stepped.robust.sum()
        > 0
    )


@pytest.mark.parametrize(("norm", "levels"), [("Linf", (2, 4, 8, 16)), ("L2", (8, 16, 32))])
def test_a_curve_on_levels_is_no_higher_than_its_radii_one_by_one(norm, levels):
    model, x, _ = linear_problem(6, (12,), count=150)
    x = (255 * x).round() / 255
    y, radii = model(x).argmax(1), [count / 255 for count in levels]
    result = evaluate(model, x, y, radii, norm, "quick", levels=256)
    for index, eps in enumerate(radii):
        if norm == "Linf":
            assert torch.equal(result.unbroken_radii > index, best_margin(model, x, y, eps) <= 0)
        else:
            alone = evaluate(model, x, y, eps, norm, "quick", levels=256)
            assert result.curve[eps] <= alone.robust_accuracy


def test_a_new_region_needs_only_its_norm_and_its_oracle():
    axes = torch.linspace(0.5, 2, 48)

    class Ellipsoid(Region):
        name = "ellipsoid"

        @classmethod
        def reach(cls, eps):
            return eps * axes.max()

        def norm(self, point):
            return (point / axes).norm(dim=-1, keepdim=True)

        def vertex(self, direction, point):
            tip = direction * axes**2
            return (tip * self.eps / self.norm(tip)).where(self.norm(tip) > 0, point)

    model, x, y = linear_problem(4, count=40)
    try:
        result = evaluate(model, x, y, 0.05, "ellipsoid")
    finally:
        del REGIONS["ellipsoid"]
    logits, weight = model(x), model[1].weight
    reach = ((weight - weight[y][:, None]) * axes).norm(dim=2)
    exact = (logits - logits.gather(1, y[:, None]) + 0.05 * reach).amax(1) <= 0
    assert torch.equal(result.robust, exact)
    assert 0 < exact.sum() < len(x)
