"""The geometry of L0 and the patch, against enumeration."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fw_plugins.errors import InputError
from fw_plugins.problem.threat import Threat
from fw_plugins.search.blocks import random_blocks
from pixel_sets import best_gain, is_allowed

NORMS = ["L0", "patch", "patch 1:2", "patch 3:2"]
shapes = st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(1, 6))


def around(norm, shape, seed):
    """Four images with the radii 0 to 3, values on the bounds, and a mask."""
    torch.manual_seed(seed)
    x = (torch.rand(4, *shape) * 1.4 - 0.2).clamp(0, 1)
    mask = torch.rand(shape) > 0.2
    batch = Threat(norm=norm, eps=torch.arange(4)).around(x, x.device, mask).batch()
    return batch, x, mask


@given(st.sampled_from(NORMS), shapes, st.integers(0, 999))
def test_the_oracle_gains_as_much_as_the_best_set_of_pixels(norm, shape, seed):
    batch, x, mask = around(norm, shape, seed)
    slope = torch.randn_like(x) * (torch.rand_like(x) > 0.2)
    gains = (batch.region.farthest(slope.flatten(1)) * slope.flatten(1)).sum(1)
    expected = [best_gain(slope[eps], x[eps], norm, eps, mask) for eps in (1, 2, 3)]
    assert gains.tolist() == pytest.approx([0, *expected], abs=1e-4)


@given(st.sampled_from(NORMS), shapes, st.integers(0, 999))
def test_every_point_offered_is_a_member_and_stays_as_it_is(norm, shape, seed):
    batch, x, mask = around(norm, shape, seed)
    region, seeds, noise = batch.region, seed + torch.arange(4), torch.randn_like(batch.clean)
    start = region.random_point(seeds)
    for point in (
        start,
        region.pull_inside(noise),
        region.vertex(noise, start),
        region.random_change(start, random_blocks(x.shape[1:], seeds), seeds),
        region.add_move(start, noise.clamp(-1, 1) * (start == 0), torch.rand(4, 1)),
    ):
        assert region.contains(point).all()
        assert torch.equal(region.pull_inside(point), point)
        for eps, example in enumerate(batch.inputs(point)):
            assert is_allowed(example, x[eps], norm, eps, mask)
    assert torch.equal(region.vertex(0 * noise, start), start)


@given(st.sampled_from(NORMS), shapes, st.integers(0, 999))
def test_membership_counts_even_the_least_change(norm, shape, seed):
    batch, x, mask = around(norm, shape, seed)
    nudged = x.nextafter(torch.full_like(x, 0.5)).where(mask & (torch.rand_like(x) < 0.15), x)
    expected = [is_allowed(nudged[eps], x[eps], norm, eps) for eps in range(4)]
    assert batch.admits(nudged).tolist() == expected


@pytest.mark.parametrize("norm", ["L0", "patch"])
def test_a_pixel_has_all_its_channels_on_either_axis(norm):
    for shape, axis in (((3, 6, 5), 0), ((6, 5, 3), 2), ((8, 6, 5), 0)):
        x = torch.full((1, *shape), 0.5)
        batch = Threat(norm=norm, eps=1).around(x, x.device).batch()
        example = batch.inputs(batch.region.farthest(torch.rand_like(batch.clean) + 1))
        assert (example != x).sum() == shape[axis]
        assert is_allowed(example[0], x[0], norm, 1, channel_axis=axis)


@pytest.mark.parametrize(
    ("settings", "shape", "remedy"),
    [
        ({"norm": "L0"}, (3, 5, 5), "whole number"),
        ({"norm": "patch", "eps": 2.5}, (3, 5, 5), "whole number"),
        ({"norm": "L0", "eps": 2, "bounds": None}, (7,), "Give bounds"),
        ({"norm": "patch", "eps": 2}, (7,), 'use norm="L0"'),
        ({"norm": "patch 2x5", "eps": 2}, (3, 5, 5), '"patch 2:5" and eps=2'),
        ({"norm": "L0 2:5", "eps": 2}, (3, 5, 5), "must be one of"),
    ],
)
def test_a_threat_without_meaning_is_refused(settings, shape, remedy):
    with pytest.raises(InputError, match=remedy):
        Threat(**settings).around(torch.zeros(1, *shape), torch.device("cpu"))
