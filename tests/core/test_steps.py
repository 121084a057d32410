from types import SimpleNamespace

import pytest
import torch

from fw_plugins import steps
from fw_plugins.core.step_rules import checkpoints


@pytest.mark.parametrize(
    ("rule", "sizes"),
    [
        (steps.Constant(0.3), [0.3, 0.3, 0.3, 0.3]),
        (steps.Power(), [1, 1 / 2, 1 / 3, 1 / 4]),
        (steps.Power(0.5), [1, 2**-0.5, 3**-0.5, 1 / 2]),
        (steps.Stepwise(0.8, 0.5, every=2), [0.8, 0.8, 0.4, 0.4]),
        (steps.Harmonic(), [1, 2 / 3, 2 / 4, 2 / 5]),
        (steps.Linear(), [1, 0.75, 0.5, 0.25]),
    ],
)
def test_schedules(rule, sizes):
    point = torch.zeros(4, 1)
    found = rule.start(4, point).advance(SimpleNamespace(step=torch.arange(4)), point[:, 0])
    assert found.tolist() == pytest.approx(sizes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: steps.Constant(0),
        lambda: steps.Constant(1.5),
        lambda: steps.Harmonic(0.5),
        lambda: steps.Stepwise(1, 0.5, 0),
        lambda: steps.Halving(first=2),
    ],
)
def test_sizes_that_would_leave_the_region_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_checkpoints_are_those_of_apgd():
    assert checkpoints(100) == [22, 41, 57, 70, 80, 87, 93, 99]
    assert checkpoints(10) == [3, 5, 6, 7, 8, 9, 10]


def test_halving_conditions():
    # Rising; oscillating (i); rising, but below an earlier best (ii).
    point, done = torch.zeros(3, 1), torch.zeros(3, dtype=torch.bool)
    rule, sizes, returned = steps.Halving(0.5, first=1.0).start(100, point.clone()), {}, {}
    for step in range(42):
        here = torch.full((3, 1), float(step))
        jobs = SimpleNamespace(step=torch.full((3,), step), done=done, point=here, direction=point)
        loss = torch.tensor([step, step % 2, step if step else 1000.0])
        sizes[step], returned[step] = rule.advance(jobs, loss).tolist(), here[:, 0].tolist()

    assert sizes[0] == [1, 1, 1]
    assert sizes[21] == [0.5, 0.5, 0.5]
    assert [step for step, points in returned.items() if points != [step] * 3] == [22, 41]
    assert returned[22] == [22, 1, 0]
    # Condition (ii) does not fire twice running.
    assert sizes[41] == [0.5, 0.125, 0.25]
