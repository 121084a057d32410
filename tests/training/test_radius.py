"""The radius that follows the model, and the watch for a collapse."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

from fw_plugins import AdversarialTrainer, FindingWarning
from fw_plugins.budgets import Auto
from fw_plugins.training.history import Accuracies, Epoch, best_of, shortcomings
from fw_plugins.training.radius import FIRST_SHARE, Reading
from models import distance

# The two classes lie 0.2 to either side of the middle, so no model is robust beyond that.
Y = torch.arange(64) % 2
X = (0.3 + 0.4 * Y)[:, None].expand(-1, 4).contiguous()


class Slope(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(float(slope)))

    def forward(self, x):
        lead = self.slope * (x.mean(1) - 0.5)
        return torch.stack([torch.full_like(lead, 2), 2 + lead], 1)


def trainer_of(slope, eps, lr=0.0, **settings):
    model = Slope(slope)
    settings = {"budget": Auto(2, check_every=5), **settings}
    return AdversarialTrainer(model, SGD(model.parameters(), lr), eps=eps, **settings)


def radii(trainer, batches, epoch=20):
    trainer.begin_epoch(epoch)
    return [float(distance(trainer.perturb(X, Y), X).max()) for _ in range(batches)]


def test_a_reading_gives_the_textbook_values_whatever_the_scale_and_bias_of_the_logits():
    targets, answers = torch.eye(2)[[0, 0, 0, 0, 1, 1]], torch.eye(2)[[0, 0, 0, 1, 1, 1]]
    clean, bias = 100 * targets, torch.tensor([7.0, -30.0])
    reading = Reading.of(targets, answers, clean + bias, clean / 4 - bias)
    assert reading.skill == pytest.approx(3 / 4 + 2 / 2 - 1)  # Youden's J
    assert reading.surviving_share == pytest.approx(1 / 4)


def test_a_trained_model_begins_at_eps():
    assert radii(trainer_of(10, 0.1), 2) == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("explicit", [{"eps_ramp": 0}, {"budget": "adapt-e"}, {"budget": "fixed"}])
def test_explicit_settings_keep_the_full_radius(explicit):
    assert radii(trainer_of(-1, 0.1, **explicit), 2) == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("settings", [{}, {"budget": "fixed", "eps_ramp": "auto"}])
def test_the_radius_waits_until_the_model_learns_and_then_rises_to_eps(settings):
    trainer = trainer_of(-1, 0.1, **settings)
    assert radii(trainer, 4) == pytest.approx([0.1 * FIRST_SHARE] * 4, abs=1e-6)
    trainer.model.slope.data.fill_(1)
    later = radii(trainer, 40)
    assert later == sorted(later)
    assert later[3] < 0.05
    assert later[-1] == pytest.approx(0.1)


def test_a_radius_that_no_model_withstands_is_not_reached_and_the_run_says_so():
    trainer = trainer_of(-0.01, 0.3, lr=1.0)
    with pytest.warns(FindingWarning, match="^Training ended short of eps, at 6"):
        history = trainer.fit([(X, Y)] * 20, 3, progress=False)
    assert history[-1].eps_share * 0.3 < 0.2 + 1e-6
    assert trainer.model.slope > 0


@pytest.mark.parametrize(
    ("ruined", "words"), [(0, "The model gave one answer"), (-5, "Clean accuracy collapsed")]
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_collapse_is_undone_and_training_goes_on_more_gently(ruined, words, is_resumed):
    trainer = trainer_of(10, 0.1)
    trainer.begin_epoch(12)
    trainer.step(X, Y)
    trainer.model.slope.data.fill_(ruined)
    if is_resumed:
        state, trainer = trainer.state_dict(), trainer_of(10, 0.1)
        trainer.load_state_dict(state)
    for _ in range(10):
        trainer.step(X, Y)
    epoch = trainer.end_epoch()
    [event] = epoch.events
    assert event.startswith(f"{words} at batch 10.")
    assert event.endswith("The weights are back at those of epoch 1, batch 1.")
    assert trainer.model.slope == 10
    assert epoch.eps_share < 0.6


def test_a_dip_that_the_model_recovers_from_is_no_collapse():
    trainer = trainer_of(10, 0.1)
    for slope in [10] + [-5] * 12 + [10] * 10:
        trainer.model.slope.data.fill_(slope)
        trainer.step(X, Y)
    epoch = trainer.end_epoch()
    assert (epoch.events, epoch.eps_share) == ((), 1)


def test_a_collapse_that_the_radius_does_not_explain_lowers_the_rate():
    """At this rate, weight decay alone turns the slope negative."""
    model = Slope(10)
    optimizer = SGD(model.parameters(), 1.0, weight_decay=1.0)
    trainer = AdversarialTrainer(model, optimizer, eps=0.1, loss=lambda output, y: 0 * output.sum())
    with pytest.warns(FindingWarning, match="short of eps"):
        [epoch] = trainer.fit([(X, Y)] * 30, 1, progress=False)
    assert "at 0.25 times the learning rate" in epoch.events[-1]
    assert (epoch.learning_rate, optimizer.param_groups[0]["lr"]) == (0.25, 1.0)
    assert model.slope > 0


def test_with_an_explicit_setting_a_collapse_is_reported_and_left_alone():
    trainer = trainer_of(10, 0.1, eps_ramp=0)
    trainer.begin_epoch(24)
    trainer.step(X, Y)
    trainer.model.slope.data.fill_(0)
    for _ in range(20):
        trainer.step(X, Y)
    epoch = trainer.end_epoch()
    assert (len(epoch.events), epoch.is_constant, epoch.eps_share) == (1, True, 1)
    assert trainer.model.slope == 0
    with pytest.warns(FindingWarning, match="constant answer"):
        trainer_of(0, 0.1, budget="fixed").fit([(X, Y)], 1, progress=False)


def test_data_sorted_by_class_raises_no_alarm_and_trains_at_eps():
    batches = [(X[label == Y], Y[label == Y]) for label in (0, 1)] * 3
    [epoch] = trainer_of(0, 0.1).fit(batches, 1, progress=False)
    assert (epoch.events, epoch.is_constant, epoch.eps_share) == ((), False, 1)


@pytest.mark.parametrize(
    ("before", "after", "is_worse"),
    [
        ((0.94, 0.0), (0.33, 0.33), True),
        ((0.8, 0.5), (0.85, 0.4), True),
        ((0.9, 0.0), (0.7, 0.0), True),
        ((0.94, 0.0), (0.62, 0.31), False),
        ((0.1, 0.1), (0.6, 0.08), False),
    ],
)
def test_a_run_that_ends_worse_than_it_began_is_called_so(before, after, is_worse):
    found = shortcomings(Epoch(1, 1.0, None, 1, 0, 0), Accuracies(*before), Accuracies(*after))
    assert ["worse than it began" in sentence for sentence in found] == [True][:is_worse]


def test_a_constant_answer_is_never_the_best_epoch():
    constant = Epoch(1, 0.6, None, 1, 0, 0, None, 0.7, 0.7, is_constant=True)
    useful = Epoch(2, 0.5, None, 1, 0, 0, None, 0.9, 0.6)
    assert best_of([constant, useful]) is useful
