import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, linprog, minimize

from fw_plugins.core.regions import REGIONS

problems = st.tuples(st.integers(0, 2**32 - 1), st.integers(1, 12), st.floats(0.01, 3))


def make(norm, seed, width, eps, rows=1):
    """Some coordinates lie on a bound, some are masked, and some have no gradient."""
    rng = np.random.default_rng(seed)
    shape = (rows, width)
    x = rng.uniform(-0.2, 1.2, shape).clip(0, 1)
    free = rng.random(shape) > 0.15
    direction = rng.normal(size=shape) * (rng.random(shape) > 0.15)
    sides = torch.tensor(-x * free), torch.tensor((1 - x) * free)
    region = REGIONS[norm].within(torch.full((rows, 1), eps, dtype=torch.float64), *sides)
    return region, torch.tensor(direction), list(zip(sides[0][0], sides[1][0], strict=True))


def is_member(region, point):
    is_in_box = ((region.lower <= point) & (point <= region.upper)).all(1)
    order = {"Linf": np.inf, "L2": 2, "L1": 1}[region.name]
    return is_in_box & (point.norm(order, dim=1) <= region.eps[:, 0] * (1 + 1e-9))


def gain(region, direction):
    vertex = region.vertex(direction, torch.zeros_like(direction))
    assert is_member(region, vertex).all()
    return float((vertex * direction).sum())


@given(problems)
def test_linf_oracle_matches_a_linear_program(problem):
    region, direction, box = make("Linf", *problem)
    identity = np.eye(len(box))
    limits = np.full(2 * len(box), problem[2])
    best = linprog(-direction[0].numpy(), np.vstack([identity, -identity]), limits, bounds=box)
    assert gain(region, direction) == pytest.approx(-best.fun, abs=1e-7)


def l1_optimum(direction, box, eps):
    cost = np.concatenate([-direction, direction])
    rooms = [(0, high) for _, high in box] + [(0, -low) for low, _ in box]
    return -linprog(cost, np.ones((1, len(cost))), [eps], bounds=rooms).fun


@given(problems)
def test_l1_oracle_matches_a_linear_program(problem):
    region, direction, box = make("L1", *problem)
    expected = l1_optimum(direction[0].numpy(), box, problem[2])
    assert gain(region, direction) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("eps", [5.0, 60.0, 200.0, 5000.0])
def test_l1_oracle_on_budgets_that_reach_many_coordinates(eps):
    region, direction, box = make("L1", 0, 1000, eps)
    assert gain(region, direction) == pytest.approx(l1_optimum(direction[0].numpy(), box, eps))


@given(problems)
def test_l2_oracle_matches_slsqp(problem):
    region, direction, box = make("L2", *problem)
    slope, eps = direction[0].numpy(), problem[2]
    best = minimize(
        lambda v: -slope @ v,
        np.zeros_like(slope),
        jac=lambda v: -slope,
        bounds=box,
        constraints={"type": "ineq", "fun": lambda v: eps**2 - v @ v, "jac": lambda v: -2 * v},
        method="SLSQP",
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert gain(region, direction) == pytest.approx(-best.fun, abs=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_l2_oracle_in_float32_on_a_gradient_of_wide_range(scale):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(1, 5000, generator=generator)
    slope = torch.randn(1, 5000, generator=generator) ** 7 / 1e4
    region = REGIONS["L2"].within(torch.tensor([[20.0]]), -x, 1 - x)

    def reached(log_scale):
        return (slope.double() * np.exp(log_scale)).clamp(-x, 1 - x)

    expected = reached(brentq(lambda log_scale: float(reached(log_scale).norm()) - 20, -30, 60))
    found = region.vertex(slope * scale, torch.zeros_like(x))
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
@given(problem=problems)
def test_rows_are_independent_and_every_point_offered_is_a_member(norm, problem):
    region, direction, _ = make(norm, *problem, rows=4)
    start = region.pull_inside(torch.rand_like(region.lower) - 0.5)
    together = region.vertex(direction, start)
    alone = type(region)(region.eps[:1], region.lower[:1], region.upper[:1])
    torch.testing.assert_close(together[:1], alone.vertex(direction[:1], start[:1]))
    for point in (
        start,
        together,
        region.farthest(torch.randn_like(region.lower)),
        region.pull_inside(9 * direction),
    ):
        assert is_member(region, point).all()
        assert region.contains(point).all()


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_a_zero_direction_stays_put(norm):
    region, direction, _ = make(norm, 0, 10, 0.5, rows=3)
    point = region.pull_inside(torch.rand_like(region.lower) - 0.5)
    assert torch.equal(region.vertex(torch.zeros_like(direction), point), point)


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_membership_refuses_outsiders(norm):
    region = REGIONS[norm].within(torch.ones(4, 1), torch.zeros(4, 2), torch.full((4, 2), 9.0))
    points = torch.tensor([[0.5, 0.5], [1.01, 0], [0, -1.01], [torch.nan, 0]])
    assert region.contains(points).tolist() == [True, False, False, False]
