"""Every search's step can be replayed, and gives what it gives on a CPU."""

import pytest
import torch
from torch import nn

from fw_plugins.core.regions import REGIONS
from fw_plugins.core.step_rules import Halving, Harmonic, Shrinking
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.jobs import Submission
from fw_plugins.problem.goals import AvoidRejection, LeaveTop, Misclassify, ReachClass
from fw_plugins.problem.objectives import Loss, Reversed
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import AllSteps, FrankWolfe
from fw_plugins.search.label_only import Pruning, Rays
from fw_plugins.search.linear import Linearisation, Probes
from fw_plugins.search.minimum_norm import FewestPixels, MinimumNorm
from fw_plugins.search.random_search import Coordinates, Square
from fw_plugins.search.search import Jobs

SHAPE, CLASSES = torch.Size((1, 6, 6)), 4
PLAIN = FrankWolfe(steps=4, momentum=0.25)
SEARCHES = {
    "plain": (PLAIN, "Linf"),
    "in L2": (PLAIN, "L2"),
    "reversed": (FrankWolfe(steps=4, objective=Reversed()), "Linf"),
    "all steps": (FrankWolfe(steps=4, rule=Harmonic(), stopping=AllSteps()), "Linf"),
    "halving": (FrankWolfe(steps=6, rule=Halving(), objective=Loss("dlr")), "Linf"),
    "shrinking": (FrankWolfe(steps=4, rule=Shrinking()), "L1"),
    "surrogates": (FrankWolfe(steps=4, surrogates=frozenset({"relu", "softmax"})), "Linf"),
    "linearisation": (Linearisation(), "Linf"),
    "random moves": (Probes(width=2), "L2"),
    "minimum norm": (MinimumNorm(steps=6, momentum=0.25, noise=1e-5, accepts_thin=True), "Linf"),
    "square": (Square(steps=4, width=4), "L2"),
    "rays": (Rays(steps=4), "Linf"),
    "coordinates": (Coordinates(steps=4, width=4), "Linf"),
    "differences": (FiniteDifferences.over(SHAPE, 16), "Linf"),
    **{
        f"{name} in {norm}": (search, norm)
        for norm in ("L0", "patch")
        for name, search in {
            "hull": FrankWolfe(steps=9),
            "fewest pixels": FewestPixels(steps=5),
            "square": Square(steps=3, width=4),
            "pruning": Pruning(steps=4),
            "differences": FiniteDifferences.over(SHAPE, 16),
        }.items()
    },
}


def outcome_on(device, search, norm, goal=Misclassify, levels=None):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, CLASSES), nn.Softmax(1)
    model, x = nn.Sequential(*layers), torch.randint(256, (6, *SHAPE)) / 255
    labels, rows = model(x).argmax(1), torch.arange(len(x))
    targets = (labels[:, None] + torch.tensor([1, 2])) % CLASSES
    feasible = Threat(
        norm=norm, eps=2 if REGIONS[norm].radius_step else 0.02, levels=levels
    ).around(x, device)
    problem = Problem(feasible, goal(labels, CLASSES))
    submission = Submission(
        Jobs.of(search, "clean", rows, rows, targets), problem, Verifier.empty(problem)
    )
    with EngineCache().engine_for(model.to(device), x, 2 * search.width) as engine:
        return engine.run(submission).outcome, engine.execution


def assert_as_on_a_cpu(device, *arguments, **options):
    expected, _ = outcome_on(torch.device("cpu"), *arguments, **options)
    found, execution = outcome_on(device, *arguments, **options)
    assert (execution.eager, execution.reason) == (1, None)
    assert execution.replayed
    assert torch.equal(found.steps, expected.steps)
    torch.testing.assert_close(found.margins, expected.margins, atol=1e-4, rtol=0)
    if expected.measures is not None:
        both = vars(found.measures), vars(expected.measures)
        torch.testing.assert_close(*both, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", SEARCHES)
def test_each_search(device, name):
    assert_as_on_a_cpu(device, *SEARCHES[name])


def test_on_levels(device):
    assert_as_on_a_cpu(device, PLAIN, "L2", levels=256)


@pytest.mark.parametrize(
    "goal",
    [
        lambda y, classes: ReachClass(y, classes, chosen=(y + 1) % classes),
        lambda y, classes: AvoidRejection(y, classes, reject=(y + 3) % classes),
        lambda y, classes: LeaveTop(y, classes, k=2),
    ],
)
def test_each_joint_goal(device, goal):
    assert_as_on_a_cpu(device, PLAIN, "Linf", goal)


@pytest.mark.parametrize(("norm", "radii"), [("L2", (0.5, 3, 15)), ("L1", (1, 12, 400, 9000))])
def test_the_oracles_that_never_wait_gain_what_the_exact_ones_do(device, norm, radii):
    generator = torch.Generator().manual_seed(0)
    x = (1.2 * torch.rand(len(radii), 3072, generator=generator) - 0.1).clamp(0, 1)
    slope, eps = (
        torch.randn(x.shape, generator=generator) ** 3,
        torch.tensor(radii)[:, None].float(),
    )
    exact = REGIONS[norm].within(eps, -x, 1 - x)
    region = REGIONS[norm].within(*(part.to(device) for part in (eps, -x, 1 - x)))
    vertex = region.farthest(slope.to(device)).cpu()
    assert exact.contains(vertex).all()
    assert ((x + vertex >= 0) & (x + vertex <= 1)).all()
    gains = [(point * slope).sum(1) for point in (vertex, exact.farthest(slope))]
    torch.testing.assert_close(*gains, rtol=1e-4, atol=0)
