"""Warm starts: a sample's attack goes on from where it ended an epoch before."""

import pytest
import torch
from torch.optim import SGD

from fw_plugins import AdversarialTrainer
from fw_plugins.budgets import Auto
from models import digits_problem, distance

WARM = Auto(1, warm_start=True)


def starts_and_ends(epochs, **settings):
    """For the last epoch's batch, where its attack began, and every epoch's examples."""
    model, seen, examples = digits_problem(12)[0], [], []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    trainer = AdversarialTrainer(model, eps=0.1, eps_ramp=0, **{"budget": WARM, **settings})
    for x, y in epochs:
        trainer.begin_epoch(1)
        examples.append(trainer.perturb(x, y))
    return [inputs.detach() for inputs in seen if inputs.requires_grad][-1], examples, trainer


def test_each_sample_goes_on_from_its_own_example_in_any_order_and_batch():
    _, x, y = digits_problem(12)
    start, (first, second), _ = starts_and_ends([(x[:8], y[:8]), (x[3:].flip(0), y[3:].flip(0))])
    torch.testing.assert_close(start[4:], first[3:].flip(0), rtol=0, atol=0.1 / 126)
    assert distance(second, x[3:].flip(0)).max() <= 0.1 + 1e-6
    assert distance(second[4:], start[4:]).max() <= 0.1 + 1e-6  # half way to a vertex
    moves = (start[:4] - x[8:].flip(0))[(x[8:].flip(0) - 0.5).abs() < 0.4]
    torch.testing.assert_close(moves.abs(), torch.full_like(moves, 0.1))  # the new ones: a vertex


@pytest.mark.parametrize("cold", [{"budget": Auto(1)}, {"budget": "fixed"}])
def test_other_budgets_keep_nothing(cold):
    _, x, y = digits_problem(12)
    assert starts_and_ends([(x, y)], **cold)[2].state_dict()["starts"]["moves"] is None


def test_samples_that_never_recur_are_not_kept_for_long():
    _, x, y = digits_problem(12)
    trainer = starts_and_ends([(x * share, y) for share in (1, 0.9, 0.8)])[2]
    assert trainer.state_dict()["starts"]["moves"] is None


def test_a_resumed_run_has_the_same_starts(tmp_path):
    _, x, y = digits_problem(12)

    def fitted(out, epochs):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        trainer = AdversarialTrainer(model, SGD(model.parameters(), 0.1), eps=0.1, budget=WARM)
        trainer.fit([(x[:6], y[:6]), (x[6:], y[6:])], epochs, out=out, progress=False)
        return model.state_dict()

    fitted(tmp_path, 1)
    torch.testing.assert_close(fitted(tmp_path, 2), fitted(None, 2), rtol=0, atol=0)
