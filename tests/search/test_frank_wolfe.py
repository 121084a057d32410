import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fw_plugins import steps
from fw_plugins.core.regions import REGIONS
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.goals import Goal
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs, Response, State

ROWS, WIDTH, EPS = 5, 30, 0.3


def near(norm="Linf"):
    x = torch.zeros(ROWS, WIDTH, dtype=torch.float64)
    return Domain(Threat(norm=norm, eps=EPS, bounds=None), x, x.device).around()


def ball(norm="Linf"):
    return near(norm).region


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(ROWS, WIDTH, generator=generator, dtype=torch.float64)


class Recorded:
    def __init__(self, function, goal=torch.inf):
        self.function, self.goal = function, goal
        self.points, self.values, self.gradients = [], [], []

    def __call__(self, points):
        """The function as the lead of class 1."""
        point = points[0].clone().requires_grad_()
        value = self.function(point, slice(None))
        (gradient,) = torch.autograd.grad(value.sum(), point)
        self.points.append(point.detach())
        self.values.append(value := value.detach())
        self.gradients.append(gradient)
        logits, fooled = torch.stack([0 * value, value], 1)[None], (value > self.goal)[None]
        return Response(logits, value[None], fooled, torch.zeros_like(fooled), [gradient])


def wavy(seed, **options):
    phase = noise(seed)
    return Recorded(lambda p, rows: torch.sin(9 * p + p.roll(1, 1) + phase[rows]).sum(1), **options)


def solve(objective, norm="Linf", rule=steps.Harmonic(), stops=False, **options):
    search, rows = (
        FrankWolfe(rule=rule, stops=stops, distortion=True, **options),
        torch.arange(ROWS),
    )
    problem, jobs = Problem(near(norm), Goal(0 * rows)), Jobs.of(search, "clean", rows, rows)
    state = search.start(State.at(torch.zeros_like(problem.near.clean), problem, jobs, 2))
    while not state.done.all():
        points = search.propose(state)
        search.update(state, points, objective(points))
    return SimpleNamespace(**vars(state) | search.measures(state))


@given(st.integers(0, 999), st.integers(1, 12), st.floats(1, 5))
def test_proposition_1_and_theorem_1(seed, count, c):
    objective = wavy(seed)
    solution = solve(objective, steps=count, rule=steps.Harmonic(c))
    assert len(objective.points) == count

    sizes = [c / (c + k) for k in range(count)]
    weights = [size * math.prod(1 - s for s in sizes[k + 1 :]) for k, size in enumerate(sizes)]
    signs = [gradient.sign() for gradient in objective.gradients]
    assert sum(weights) == pytest.approx(1)
    mixed = sum(weight * sign for weight, sign in zip(weights, signs, strict=True))
    torch.testing.assert_close(solution.point, EPS * mixed)

    squared = torch.ones(ROWS, dtype=torch.float64)
    for j in range(count):
        for k in range(j):
            squared -= 2 * weights[k] * weights[j] * (1 - (signs[k] * signs[j]).mean(1))
    torch.testing.assert_close(solution.distortion, squared.sqrt())
    torch.testing.assert_close(solution.distortion, solution.point.norm(dim=1) / EPS / WIDTH**0.5)


def test_two_step_distortion_counts_the_flipped_signs():
    objective = wavy(0)
    solution = solve(objective, steps=2)
    flipped = (objective.gradients[0].sign() != objective.gradients[1].sign()).double().mean(1)
    assert (flipped > 0).all()
    torch.testing.assert_close(solution.distortion**2, 1 - 8 / 9 * flipped)


def test_distortion_ignores_zero_coordinates_and_reads_no_gradient_as_zero():
    slope = noise(0) * (noise(1) > 0)
    slope[0] = 0
    solution = solve(Recorded(lambda p, rows: (p * slope).sum(1)), steps=4)
    assert solution.distortion.tolist() == pytest.approx([0, 1, 1, 1, 1])
    assert solution.blind.tolist() == [True, False, False, False, False]


def test_momentum_follows_algorithm_3():
    objective = wavy(1)
    solution = solve(objective, steps=6, rule=steps.Constant(0.4), momentum=0.7)
    point = average = torch.zeros_like(solution.point)
    for gradient in objective.gradients:
        average = 0.7 * average + 0.3 * gradient
        point = point + 0.4 * (EPS * average.sign() - point)
    torch.testing.assert_close(solution.point, point)


@pytest.mark.parametrize("norm", REGIONS)
def test_on_a_concave_problem_the_gap_bounds_the_shortfall_and_vanishes(norm):
    peak = ball(norm).pull_inside(noise(2)) / 2
    gaps = []
    for count in (5, 400):
        objective = Recorded(lambda p, rows: -(p - peak).square().sum(1))
        gaps.append(solve(objective, norm, steps=count).gap)
        assert (gaps[-1] >= -objective.values[-1]).all()
        assert all(ball(norm).contains(point * (1 - 1e-12)).all() for point in objective.points)
    assert (gaps[1] < gaps[0] / 10).all()


def test_a_stalled_row_returns_to_its_best_point_with_that_points_gradient():
    objective = wavy(3)
    solve(objective, steps=10, rule=steps.Halving(1.0, rho=1.0))
    values = torch.stack(objective.values[:4])
    stalled = (values.diff(dim=0) <= 0).any(0).nonzero()[:, 0]
    assert len(stalled)
    for row in stalled:
        best = int(values[:, row].argmax())
        point, gradient = objective.points[best][row], objective.gradients[best][row]
        torch.testing.assert_close(objective.points[4][row], (point + EPS * gradient.sign()) / 2)


def test_finished_rows_stay_as_they_are_and_the_others_do_not_notice():
    options = {"steps": 20, "rule": steps.Halving(0.1), "momentum": 0.5, "stops": True}
    whole = solve(wavy(4), **options)
    goal = float(whole.margin.median())
    objective = wavy(4, goal=goal)
    thinned = solve(objective, **options)

    unfinished = whole.margin <= goal
    first_success = (torch.stack(objective.values) > goal).int().argmax(0)
    assert torch.equal(thinned.step, (first_success + 1).where(~unfinished, 20))
    assert (thinned.margin[~unfinished] > goal).all()
    torch.testing.assert_close(thinned.best[unfinished], whole.best[unfinished])
    torch.testing.assert_close(thinned.gap[unfinished], whole.gap[unfinished])
    torch.testing.assert_close(objective.function(thinned.best, slice(None)), thinned.margin)
