"""A meta tensor has no values, so a step that reads the device in any way fails here."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fw_plugins import steps
from fw_plugins.core.rows import mapped, tensors
from fw_plugins.core.step_rules import Shrinking
from fw_plugins.models.probe import probe
from fw_plugins.problem.feasible_set import Space
from fw_plugins.problem.goals import AvoidRejection, Goal, LeaveTop, ReachClass
from fw_plugins.problem.grids import FloatGrid, LevelGrid
from fw_plugins.problem.verifier import Problem
from fw_plugins.search.coordinates import Coordinates
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.linear import Linearisation, Probes
from fw_plugins.search.minimum_norm import MinimumNorm
from fw_plugins.search.rays import Rays
from fw_plugins.search.search import Jobs, State, take_step
from fw_plugins.search.square import Square

ROWS, SHAPE, CLASSES = 3, torch.Size((1, 6, 6)), 4
SEARCHES = {
    "plain": FrankWolfe(steps=4, momentum=0.25),
    "training": FrankWolfe(steps=4, rule=steps.Harmonic(), stops=False, distortion=True),
    "halving": FrankWolfe(steps=4, rule=steps.Halving(), loss="dlr"),
    "shrinking": FrankWolfe(steps=6, rule=Shrinking()),
    "surrogates": FrankWolfe(steps=4, surrogates=frozenset({"relu", "rounding", "softmax"})),
    "linearisation": Linearisation(),
    "minimum norm": MinimumNorm(steps=6, momentum=0.25, noise=1e-5, accepts_thin=True),
    "probes": Probes(width=3),
    "square": Square(steps=4, width=4),
    "rays": Rays(steps=4),
    "coordinates": Coordinates(steps=4, width=4),
    "differences": FiniteDifferences.over(SHAPE, 16),
}


class RunsOnApple(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        assert operation.overloadpacket.__name__ != "mode"
        assert not any(
            getattr(part, "dtype", None) == torch.float64 for part in tree_leaves(result)
        )
        return result


def step_on_meta(search, norm="Linf", goal=Goal, levels=False):
    layers = nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, CLASSES)
    model = probe(nn.Sequential(*layers, nn.Softmax(1)), torch.rand(ROWS, *SHAPE), 256)
    model.module.to("meta")
    model.device = torch.device("meta")
    with model.device:
        low, high = torch.zeros(1, 36), torch.ones(1, 36)
        grid = LevelGrid(low, high, 255) if levels else FloatGrid(torch.float32)
        space = Space(norm, low, high, None, grid, 0.0, SHAPE, torch.float32)
        near = space.around(torch.rand(ROWS, 36), torch.ones(ROWS, 1))
        problem = Problem(near, goal(torch.zeros(ROWS, dtype=torch.long)))
    rows = torch.arange(ROWS)
    jobs = Jobs.of(search, "clean", rows, rows, torch.ones(ROWS, 2, dtype=torch.long))
    with RunsOnApple():
        state = search.start(State.at(torch.zeros_like(near.clean), problem, jobs, CLASSES))
        before = mapped(torch.clone, state)
        take_step(search, state, model)
    assert model.calls
    assert [(t.shape, t.dtype) for t in tensors(state)] == [
        (t.shape, t.dtype) for t in tensors(before)
    ]
    assert all(len(tensor) == ROWS and tensor.is_meta for tensor in tensors(state))


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
@pytest.mark.parametrize("name", SEARCHES)
def test_a_step_keeps_its_shapes_and_reads_nothing(name, norm):
    step_on_meta(SEARCHES[name], norm)


def test_so_does_one_on_levels_or_with_another_goal():
    step_on_meta(SEARCHES["plain"], "L2", levels=True)
    for goal in (
        lambda y: ReachClass(y, chosen=y + 1),
        lambda y: AvoidRejection(y, reject=y + 2),
        lambda y: LeaveTop(y, k=2),
    ):
        step_on_meta(SEARCHES["plain"], goal=goal)


@pytest.mark.parametrize("read", ["tolist", "cpu", "numpy", "item"])
def test_each_kind_of_read_would_fail(read):
    with pytest.raises((RuntimeError, TypeError)):
        getattr(torch.zeros(1, device="meta"), read)()
