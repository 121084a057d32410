import math
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fw_plugins import ASFW, steps
from fw_plugins.core.rows import mapped
from fw_plugins.problem.goals import Misclassify
from fw_plugins.problem.threat import Threat
from fw_plugins.search.frank_wolfe import AllSteps, FrankWolfe, GapRule
from fw_plugins.search.search import Jobs, Response, State

ROWS, WIDTH, EPS = 5, 30, 0.3
GOAL = Misclassify(torch.zeros(ROWS, dtype=torch.long), 2)


def near(norm="Linf"):
    x = torch.zeros(ROWS, WIDTH, dtype=torch.float64)
    return Threat(norm=norm, eps=EPS, bounds=None).around(x, x.device).batch()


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
        margins = GOAL.margins(logits)
        return Response(logits, margins, value[None], fooled, torch.zeros_like(fooled), [gradient])


def wavy(seed, **options):
    phase = noise(seed)
    return Recorded(lambda p, rows: torch.sin(9 * p + p.roll(1, 1) + phase[rows]).sum(1), **options)


def solve(objective, norm="Linf", rule=steps.Harmonic(), stopping=AllSteps(), **options):  # noqa: B008
    search = FrankWolfe(rule=rule, stopping=stopping, observes_distortion=True, **options)
    batch, rows = near(norm), torch.arange(ROWS)
    jobs = Jobs.of(search, "clean", rows, rows)
    state = search.start(State.at(torch.zeros_like(batch.clean), batch, GOAL, jobs))
    state = mapped(lambda field: field.contiguous().clone(), state)
    while not state.done.all():
        points = search.propose(state)
        search.update(state, points, objective(points))
    return SimpleNamespace(**vars(state) | vars(search.measures(state)))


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
    assert solution.no_gradient.tolist() == [True, False, False, False, False]


def test_momentum_follows_algorithm_3():
    objective = wavy(1)
    solution = solve(objective, steps=6, rule=steps.Constant(0.4), momentum=0.7)
    point = average = torch.zeros_like(solution.point)
    for gradient in objective.gradients:
        average = 0.7 * average + 0.3 * gradient
        point = point + 0.4 * (EPS * average.sign() - point)
    torch.testing.assert_close(solution.point, point)


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_on_a_concave_problem_the_gap_bounds_the_shortfall_and_vanishes(norm):
    peak = ball(norm).pull_inside(noise(2)) / 2
    gaps = []
    for count in (5, 400):
        objective = Recorded(lambda p, rows: -(p - peak).square().sum(1))
        gaps.append(solve(objective, norm, steps=count).gap)
        assert (gaps[-1] >= -objective.values[-1]).all()
        assert all(ball(norm).contains(point).all() for point in objective.points)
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
    options = {"steps": 20, "rule": steps.Halving(0.1), "momentum": 0.5, "stopping": GapRule()}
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


def algorithm_4(loss, eps, count, size, rho, beta):
    """The SFW paper's Algorithm 4 in an Linf ball, for one sample. Yields each point."""
    checkpoints = [0, *apgd_checkpoints(count)]
    x, direction, values = torch.zeros(WIDTH, dtype=torch.float64), 0, []
    best, best_then, halved_then = (-math.inf, None, None), None, False
    for k in range(count):
        yield x
        value, gradient = float(loss(x)), torch.func.grad(loss)(x)
        direction = direction + (gradient - direction) * (1 - beta) / (1 - beta ** (k + 1))
        values.append((value, values[-1][2] if k else math.inf, value))
        if value > best[0]:
            best = value, x, direction
        if k in checkpoints[1:]:
            since = values[checkpoints[checkpoints.index(k) - 1] + 1 :]
            oscillates = sum(now > before for now, before, _ in since) < rho * len(since)
            stagnates = not halved_then and best[0] == best_then
            if halved_then := oscillates or stagnates:
                size, (reached, x, direction) = size / 2, best
                values[-1] = (*values[-1][:2], reached)
        if k in checkpoints:
            best_then = best[0]
        x = x + size * (eps * direction.sign() - x)


def apgd_checkpoints(count):
    shares = [Fraction(0), Fraction(22, 100)]
    while shares[-1] < 1:
        shares.append(
            shares[-1] + max(shares[-1] - shares[-2] - Fraction(3, 100), Fraction(6, 100))
        )
    return sorted({math.ceil(share * count) for share in shares[1:-1]})


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(5, 60), st.floats(0.1, 1), st.sampled_from([0, 0.25, 0.9]))
def test_asfw_follows_algorithm_4_at_every_step(seed, count, size, momentum):
    phase, visited = noise(seed)[0], []

    def loss(point):
        return torch.sin(9 * point + point.roll(1, -1) + phase).sum(-1) - 2 * WIDTH

    def model(inputs):
        if inputs.requires_grad:
            visited.append(inputs[0].detach().clone())
        return torch.stack([torch.zeros_like(inputs[:, 0]), loss(inputs)], 1)

    options = {"steps": count, "step_size": size, "momentum": momentum, "margin_share": 0}
    ASFW(eps=EPS, bounds=None, **options)(model, 0 * phase[None], torch.tensor([0]))
    expected = list(algorithm_4(loss, EPS, count, size, 0.75, momentum))
    torch.testing.assert_close(torch.stack(visited), torch.stack(expected))
