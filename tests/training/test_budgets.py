import pytest

from fw_plugins.budgets import AdaptE, AdaptP, Fixed, Halving
from fw_plugins.training.budgets import StepSchedule


def steps_taken(budget, distortions, batches=10, samples=500):
    """Each epoch's steps per batch, given the distortion that it reads."""
    schedule, epochs = StepSchedule(budget.steps), []
    for distortion in distortions:
        schedule.begin_epoch(batches)
        epochs.append([])
        for _ in range(batches):
            is_check = schedule.is_check(budget)
            epochs[-1].append(budget.check_steps if is_check else schedule.steps)
            if is_check:
                schedule.read(budget, distortion * samples, samples)
            schedule.advance(checked=is_check)
    return epochs


def test_fixed_never_changes():
    assert steps_taken(Fixed(4), [1.0, 0.0]) == [[4] * 10] * 2


def test_adapt_e_warms_up_saves_and_gets_its_steps_back():
    saving = [10] * 3 + [3] * 7
    assert steps_taken(AdaptE(), [0.99, 0.93, 0.91, 0.95]) == [[10] * 10, saving, [10] * 10, saving]


def test_adapt_p_checks_three_times():
    assert steps_taken(AdaptP(), [1.0, 1.0])[1] == [10, 3, 3, 10, 3, 3, 10, 3, 3, 3]


def test_halving_stays_between_1_and_15():
    epochs = steps_taken(Halving(), [0.8] + [0.95] * 5 + [0.8] * 2)
    assert [epoch[-1] for epoch in epochs] == [15, 7, 3, 1, 1, 1, 3, 5]
    assert all(epoch[:2] == [2, 2] for epoch in epochs)


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_data_shorter_than_the_window_still_adapts(batches):
    epochs = steps_taken(AdaptE(), [1.0] * 4 + [0.5] * 3, batches)
    assert any(3 in epoch for epoch in epochs[:4])
    assert epochs[-1] == [10] * batches
