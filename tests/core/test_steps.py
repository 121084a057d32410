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
    assert [rule.size_at(step, 4) for step in range(4)] == pytest.approx(sizes)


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
    stepper = steps.Halving(0.5, first=1.0).start(100, torch.zeros(3))
    best, history = torch.full((3,), -torch.inf), {}
    for step in range(42):
        value = torch.tensor([step, step % 2, step if step else 1000.0])
        best = best.maximum(value)
        history[step] = stepper.advance(torch.full((3,), step), value, best)

    assert history[0][0].tolist() == [1, 1, 1]
    assert history[21][0].tolist() == [0.5, 0.5, 0.5]
    assert [step for step, (_, stalled) in history.items() if stalled.any()] == [22, 41]
    assert history[22][1].tolist() == [False, True, True]
    # Condition (ii) does not fire twice running.
    assert history[41][0].tolist() == [0.5, 0.125, 0.25]
