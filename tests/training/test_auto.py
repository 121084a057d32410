"""The budget that measures what each step adds, and its watch for catastrophic overfitting."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

import fw_plugins
from fw_plugins import AdversarialTrainer, InputError
from fw_plugins.budgets import AdaptE, Auto, Fixed
from fw_plugins.steps import Harmonic
from fw_plugins.training.budgets import StepSchedule
from models import Counter, best_margin, digits_problem, linear_problem

X, Y = torch.full((16, 64), 0.5), torch.zeros(16, dtype=torch.long)


class Coupled(nn.Module):
    """Near the first step's vertex, and only there, turning the first feature back pays."""

    def __init__(self):
        super().__init__()
        self.coupling = nn.Parameter(torch.tensor(0.0))

    def forward(self, x):
        moves = 2 * x - 1
        lead = moves.mean(1)  # which one step raises to 1
        lead = lead + self.coupling * (10 * moves[:, 1:].mean(1) - 9).relu() * (1 - moves[:, 0])
        return torch.stack([torch.zeros_like(lead), lead], 1)


def coupled_trainer(is_spectral=False):
    model = Coupled()
    optimizer = SGD(model.parameters(), 0)
    if is_spectral:
        optimizer = fw_plugins.optim.SFW(model.parameters(), 0, norm="spectral", radius=20)
    return AdversarialTrainer(model, optimizer, eps=0.5, budget=Auto(4, 0.9, 3))


def read(schedule, *gains):
    return schedule.read_losses(Auto(4), torch.tensor([[0.0] * 16, *gains]) + 2)


@pytest.mark.parametrize(
    ("gains", "steps"),
    [
        ([0.95, 1, 1, 1], 1),
        ([0.5, 0.84, 0.86, 1], 3),
        ([0.5, 1, 0.5, 0.5], 2),
        ([0, 0, 0, 0], 4),
        ([-2, -1, -1, -1], 4),
    ],
)
def test_the_fewest_steps_that_reach_the_share_are_chosen(gains, steps):
    schedule = StepSchedule(4)
    assert not read(schedule, *([gain] * 16 for gain in gains)).has_collapsed
    assert schedule.steps == steps


@pytest.mark.parametrize(
    ("missed", "collapses"), [([50.0] + [1.0] * 15, False), ([4.0] * 16, True)]
)
def test_one_odd_sample_is_no_collapse(missed, collapses):
    schedule = StepSchedule(4)
    read(schedule, *[[1.0] * 16] * 4)
    assert read(schedule, [1.0] * 16, missed, missed, missed).has_collapsed == collapses


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.05), ("L2", 0.2), ("L1", 0.25)])
def test_by_default_a_linear_model_gets_one_step_in_every_norm(norm, eps):
    model, x, y = linear_problem()
    counter = Counter(model)
    trainer = AdversarialTrainer(counter, eps=eps, norm=norm)
    examples = [trainer.perturb(x, y) for _ in range(16)]
    assert len(counter.backwards) == 10 + 4 + 10 + 9 + 10
    assert trainer.end_epoch().passes == 2 * sum(counter.backwards) + 3 * len(x)  # three checks
    expected = best_margin(model, x, y, eps, norm)
    torch.testing.assert_close(best_margin(model, examples[1], y, 0), expected)


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("is_spectral", [False, True])
def test_a_collapse_raises_the_steps_and_restores_the_weights_within_the_epoch(
    is_resumed, is_spectral
):
    trainer = coupled_trainer(is_spectral)
    trainer.step(X, Y)
    assert trainer.step_schedule.steps == 1
    trainer.model.coupling.data.fill_(10)
    if is_resumed:
        state, trainer = trainer.state_dict(), coupled_trainer(is_spectral)
        trainer.load_state_dict(state)
    couplings = []
    for _ in range(30):
        trainer.step(X, Y)
        couplings.append(trainer.model.coupling.item())
    assert couplings == [10, 10] + [0] * 28
    assert trainer.step_schedule.steps == 2
    [event] = trainer.end_epoch().events
    assert event.startswith("Catastrophic overfitting at batch 4: FW(1) gained")
    assert event.endswith("The weights are back at those of epoch 1, batch 1.")


def test_perturb_raises_the_steps_but_leaves_the_weights_to_their_owner():
    trainer = coupled_trainer()
    trainer.perturb(X, Y)
    trainer.model.coupling.data.fill_(10)
    for _ in range(3):
        trainer.perturb(X, Y)
    assert trainer.model.coupling.item() == 10
    assert trainer.step_schedule.steps > 1
    assert "Catastrophic overfitting" in str(trainer.end_epoch())


def test_checks_begin_close_together():
    schedule, checks = StepSchedule(4), []
    for batch in range(120):
        if schedule.is_check(Auto(4)):
            read(schedule, *[[1.0] * 16] * 4)
            checks.append(batch)
        schedule.advance(checked=False)
    assert checks == [0, 5, 15, 35, 75, 115]


def test_auto_starts_at_a_random_vertex():
    model, x, y = linear_problem()
    trainer, seen = AdversarialTrainer(model, eps=0.1, budget=Auto(1), eps_ramp=0), []
    model.register_forward_pre_hook(lambda model, inputs: seen.append(inputs[0]))
    trainer.perturb(x, y)
    [start] = [inputs.detach() - x for inputs in seen if inputs.requires_grad]
    torch.testing.assert_close(start.abs(), torch.full_like(x, 0.1))
    assert 0.4 < (start > 0).float().mean() < 0.6


def test_the_report_names_a_collapse(tmp_path):
    class Spoil(fw_plugins.callbacks.Callback):
        def on_batch_end(self, trainer, batch):
            trainer.model.coupling.data.fill_(10 * (batch.number < 4))

    trainer = coupled_trainer()
    trainer.callbacks.append(Spoil())
    trainer.fit([(X, Y)] * 4, 1, out=tmp_path, progress=False)
    fw_plugins.write_report(tmp_path)
    assert "Catastrophic overfitting" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(("budget", "c"), [(Fixed(4), 2), (AdaptE(4), 2), (Fixed(4, c=5), 5)])
def test_the_papers_budgets_take_the_papers_steps(budget, c):
    model, x, y = digits_problem(16)
    expected = fw_plugins.SFW(eps=0.2, steps=4, step_rule=Harmonic(c))(model, x, y).adversarial
    examples = AdversarialTrainer(model, eps=0.2, budget=budget).perturb(x, y)
    torch.testing.assert_close(examples, expected)


def test_with_no_budget_named_a_folder_keeps_its_own(tmp_path):
    model = Coupled()
    optimizer = SGD(model.parameters(), 0)
    AdversarialTrainer(model, optimizer, budget="fixed").fit([(X, Y)], 1, out=tmp_path)
    trainer = AdversarialTrainer(model, optimizer)
    trainer.fit([(X, Y)], 2, out=tmp_path)
    assert trainer.budget == Fixed()
    trainer.fit([(X, Y)], 1)
    assert trainer.budget == Auto()


@pytest.mark.parametrize("wrong", [{"gain_share": 90}, {"check_every": 0}, {"c": 0.5}])
def test_mistakes_are_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        Auto(**wrong)
