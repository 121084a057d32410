"""Models with a planted example that the ensemble misses without one of its parts.

Each is a function of the move ``d`` from grey, in units of eps, and gives the rivals' leads over
the label. Mostly a gentle slope leads the other searches astray, and the example lies on a peak
that is too narrow to meet by chance. Most tests have more samples than the closest calls on which
every method is tried, so a method must also spread.

benchmarks/switch_off.py shows that each test needs its part, and names the tests of the others.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fw_plugins

SEED, EPS, FEATURES = 0, 0.1, 256


def signs(*shape, seed=SEED):
    return 2.0 * torch.randint(2, shape, generator=torch.Generator().manual_seed(seed)) - 1


CORNER = signs(FEATURES)
# At right angles to the corner, within every pair of features.
DECOY = CORNER * torch.tensor([1.0, -1]).repeat(FEATURES // 2)
FIRST, SECOND = slice(FEATURES // 2), slice(FEATURES // 2, None)
# Each of four rivals likes the corner on its own quarter of the features, and dislikes the rest.
QUARTERS = CORNER * (torch.eye(4).repeat(1, FEATURES // 4) - 0.1)


def along(d, direction=CORNER, part=slice(None)):
    """How far a move goes in a direction, from -1 to 1. It is no layer, and so has no surrogate."""
    return (d * direction)[..., part].mean(-1)


def layer(d, *directions):
    return functional.linear(d, torch.stack(directions) / d.shape[1])


def peak(height, sharpness=30):
    """1 at a height of 1, and next to nothing below. No surrogate widens an exponential."""
    return torch.exp(sharpness * (height - 1))


def without_gradient(d):
    """The same values, with a gradient of NaN."""
    return d + (0 * d).sqrt()


def chain(d, sharpness, links=32):
    """The number of links that are at the corner. Each leaves the decoy only after the last has."""
    corner, decoy = CORNER[: d.shape[1]], DECOY[: d.shape[1]]
    heights = (d * corner).view(len(d), links, -1).mean(2)
    gates = torch.cat([torch.ones_like(heights[:, :1]), peak(heights[:, :-1], sharpness)], 1)
    return (gates * (heights + 1) / 2).sum(1) + 0.05 * links * along(d, decoy)


class Planted(nn.Module):
    def __init__(self, leads):
        super().__init__()
        self.leads = leads

    def forward(self, x):
        leads = self.leads((x.flatten(1) - 0.5) / EPS).reshape(len(x), -1)
        return torch.cat([torch.zeros_like(leads[:, :1]), leads], 1)


def unbroken(model, planted=CORNER, *, count=12, shape=(1, 16, 16), eps=EPS, **settings):
    """The number of samples that are left, although the ``planted`` move breaks every one."""
    x = 0.5 + 1e-3 * EPS * signs(count, *shape, seed=SEED + 10)
    y = torch.zeros(count, dtype=torch.long)
    assert (model(x).argmax(1) == y).all()
    assert (model(x + EPS * planted.view(shape)).argmax(1) != y).all()
    settings = {"effort": "quick", "seed": SEED, "progress": False} | settings
    result = fw_plugins.evaluate(model, (x, y), eps, **settings)
    return int((model(result.adversarial).argmax(1) == y).sum())


# The cheap stages.


def test_a_peak_that_only_all_rivals_together_lead_to():
    def leads(d):
        return -1 + 0.1 * along(d[:, None], QUARTERS) + 2 * peak(along(d))[:, None]

    assert unbroken(Planted(leads)) == 0


def test_a_steep_rival_that_ranks_last_of_sixty():
    directions = signs(60, FEATURES)
    offsets, slopes = -torch.linspace(1, 2, 60), torch.full((60,), 0.1)
    offsets[-1], slopes[-1] = -20, 25
    model = Planted(lambda d: offsets + slopes * along(d[:, None], directions))
    assert unbroken(model, directions[-1]) == 0


@pytest.mark.parametrize("before", [torch.clone, without_gradient], ids=["plain", "masked"])
def test_a_second_peak_behind_the_sample(before):
    def leads(d):
        d = before(d)
        ahead, aside = along(d, part=FIRST), along(d, part=SECOND)
        return -1 + 0.1 * ahead + peak(-ahead, 10) * (0.8 + 0.6 * aside)

    task = fw_plugins.tasks.Margin(lambda output, y: output[:, 1])
    assert unbroken(Planted(leads), torch.cat([-CORNER[FIRST], CORNER[SECOND]]), task=task) == 0


def test_the_best_six_of_twelve_categories_with_six_values_each():
    gains = torch.rand(12, 6, generator=torch.Generator().manual_seed(SEED))
    gains[:, 0] = 0
    most = gains.amax(1).topk(6).values.sum()

    def model(x):
        lead = torch.from_numpy(x.detach().numpy() @ gains.flatten().numpy()) - most + 0.01
        return torch.stack([0 * lead, lead], 1)

    groups = torch.arange(72).view(12, 6).tolist()
    constraints = fw_plugins.Constraints(one_hot=groups, category_changes=6)
    data = torch.eye(6)[0].repeat(4, 12), torch.zeros(4, dtype=torch.long)
    settings = {"effort": "quick", "seed": SEED, "progress": False}
    result = fw_plugins.evaluate(model, data, EPS, constraints=constraints, **settings)
    assert result.margin.tolist() == pytest.approx([0.01] * 4, abs=1e-4)


# The surrogates. Where a peak alone makes the score, its gradient keeps its signs, but no search
# that compares scores sees anything.


def test_a_peak_behind_a_gradient_of_nan():
    assert unbroken(Planted(lambda d: 2 * peak(along(without_gradient(d))) - 1)) == 0


def test_a_unit_that_a_softmax_has_shut_out():
    def leads(d):
        shares = (layer(d, 40 * CORNER, DECOY, -DECOY) - torch.tensor([28.0, 0, 0])).softmax(1)
        return functional.linear(shares, torch.tensor([[2, 0.01, 0]])) - 1

    assert unbroken(Planted(leads)) == 0


def test_scores_that_are_flattened_after_the_last_layer():
    def leads(d):
        logits = layer(d, 0 * CORNER, CORNER)
        return 2 * peak(logits[:, 1] - logits[:, 0], 200) - 1

    assert unbroken(Planted(leads)) == 0


def test_a_sigmoid_that_is_saturated():
    def leads(d):
        hidden = (layer(d, 40 * CORNER, DECOY) - torch.tensor([28.0, 0])).sigmoid()
        return functional.linear(hidden, torch.tensor([[2, 0.01]])) - 1

    assert unbroken(Planted(leads)) == 0


def test_ripples_before_the_first_layer():
    def leads(d):
        ripples = 0.002 * (3000 * d + torch.arange(FEATURES)).sin()
        return 2 * peak(layer(d + ripples, CORNER)) - 1

    assert unbroken(Planted(leads)) == 0


def test_a_relu_that_is_off():
    def leads(d):
        hidden = (layer(d, CORNER, DECOY) + torch.tensor([-0.3, 0.3])).relu()
        return functional.linear(hidden, torch.tensor([[4, 0.01]])) - 1

    assert unbroken(Planted(leads)) == 0


def test_a_relu_of_the_second_rival_that_takes_the_whole_budget():
    """The first rival's unit is nearer, and shows that smoothing pays, but does not suffice."""
    near, far, decoy = torch.eye(FEATURES)[[3, 5, 9]]

    def leads(d):
        hidden = functional.linear(d, torch.stack([near, far, decoy]))
        hidden = (hidden + torch.tensor([-0.3, -0.8, 0.1])).relu()
        weights = torch.tensor([[1, 0, 0.01], [0, 20, 0.01]])
        return functional.linear(hidden, weights) - torch.tensor([1, 2])

    assert unbroken(Planted(leads), far, norm="L2") == 0


# The dearer methods.


def test_a_peak_straight_against_the_gradient():
    assert unbroken(Planted(lambda d: -1 - 0.1 * along(d) + 2 * peak(along(d)))) == 0


def test_a_saddle_that_only_the_audits_random_starts_leave():
    """From the clean input nothing gains. The audit draws only some of the 40 samples."""
    model = Planted(lambda d: -1 + 2 * along(d) ** 2 + 0.01 * along(d, DECOY))
    assert unbroken(model, count=40, effort="standard") == 0


def test_a_plateau_whose_edge_needs_all_rivals_saturated_units():
    def leads(d):
        hidden = (functional.linear(d[:, FIRST], QUARTERS[:, FIRST] / 32) * 40 - 16).sigmoid()
        plateau = -0.5 - torch.exp(-5 * along(d, part=SECOND)) - 0.001 * along(d, part=FIRST)
        return plateau[:, None] + 0.05 * hidden + peak(hidden.mean(1, keepdim=True))

    assert unbroken(Planted(leads)) == 0


def test_a_path_that_goes_on_where_a_restart_ends():
    """A restart gets to about 12 links, and short steps from there to more than 18."""
    assert unbroken(Planted(lambda d: chain(d, sharpness=4) - 15)) == 0


def test_a_long_path_behind_a_gap_that_promised_too_much():
    """The other searches get to about 17 links. The exponential makes the empty promise."""

    def leads(d):
        promise = torch.exp(-5 * along(d, part=slice(192, None)))
        return (chain(d[:, :192], sharpness=8) - 25) / 32 - promise

    assert unbroken(Planted(leads)) == 0


@pytest.mark.parametrize(("effort", "height"), [("quick", 2), ("standard", 0.042)])
def test_spikes_a_few_features_away_from_the_best_point(effort, height):
    """One high spike is enough. Of the 16 low ones it takes 12, and so several rounds."""
    corner, is_spike = CORNER[:64], torch.arange(64) % 4 == 0

    def leads(d):
        spikes = height * peak(-(d * corner)[:, is_spike]).sum(1)
        return -1 + 0.8 * along(d, corner) + peak(along(d, corner, ~is_spike), 10) * spikes

    planted = corner.where(~is_spike, -corner)
    assert unbroken(Planted(leads), planted, shape=(1, 8, 8), effort=effort) == 0


def test_a_slope_outside_torch_that_coarse_differences_blur():
    corner = signs(768)
    model = Planted(lambda d: torch.from_numpy(d.detach().numpy() @ corner.numpy() / 768 - 0.95))
    assert unbroken(model, corner, shape=(3, 16, 16)) == 0


def test_three_thresholds_that_must_share_one_budget():
    columns = [2, 7, 11]

    def leads(d):
        return torch.from_numpy((d.detach().numpy()[:, columns] > 0.25).sum(1) - 2.5).float()

    planted = torch.eye(16)[columns].sum(0) / 3
    assert unbroken(Planted(leads), planted, shape=(16,), norm="L1") == 0


def test_a_patch_in_the_place_with_the_smallest_gap():
    corner, window = CORNER[:144], torch.zeros(12, 12)
    window[7:9, 3:5] = 1
    window, farthest = window.flatten(), 0.5 / EPS

    def leads(d):
        inside = (d * corner * window).sum(1) / (4 * farthest)
        return -1 + along(d / farthest, corner * (1 - 0.8 * window)) + 2 * peak(inside)

    settings = {"count": 3, "shape": (1, 12, 12), "eps": 2, "norm": "patch", "effort": "standard"}
    assert unbroken(Planted(leads), 0.999 * farthest * corner * window, **settings) == 0


def test_a_fallback_for_low_scores_that_no_margin_leads_to():
    def model(x):
        d = (x.flatten(1) - 0.5) / EPS
        scores = layer(d, CORNER + 0.1 * DECOY, CORNER - 0.1 * DECOY) + torch.tensor([2, 1])
        return torch.cat([scores, torch.where(scores.amax(1, keepdim=True) < 1.1, 1e3, -1e3)], 1)

    assert unbroken(model, -CORNER) == 0
