"""Side inputs follow their rows on a device too, where a replayed step must not keep old ones."""

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.budgets import Fixed
from masked import masked_problem

EPS = 0.03
KINDS = pytest.mark.parametrize("prompts", [False, True], ids=["a tensor", "and a list"])


def batches(case, home):
    for rows in slice(4), slice(4, 8), slice(8, 12):
        side = {name: own[rows] for name, own in case.side.items()}
        side["attention_mask"] = side["attention_mask"].to(home)
        yield rows, case.x[rows].to(home), case.y[rows].to(home), side


@KINDS
def test_an_evaluation_is_exact(device, home, prompts):
    case = masked_problem(prompts=prompts)
    side = case.side | {"attention_mask": case.side["attention_mask"].to(home)}
    data, settings = (case.x.to(home), case.y.to(home)), {"effort": "quick", "progress": False}
    result = fw_plugins.evaluate(
        case.model.to(device), data, EPS, side_inputs=side, chunk_size=6, **settings
    )
    assert torch.equal(result.robust.cpu(), case.distance > EPS)


@KINDS
def test_an_attack_reaches_the_optimum_of_each_batch(device, prompts):
    case, attack = masked_problem(prompts=prompts), fw_plugins.SFW(eps=EPS, steps=8)
    model = case.model.to(device)
    for rows, x, y, side in batches(case, device):
        result = attack(model, x, y, side_inputs=side)
        expected = case.best_margin(EPS)[rows]
        torch.testing.assert_close(result.margin.cpu(), expected, atol=1e-4, rtol=0)
    assert bool(result.execution.replayed) != prompts


@KINDS
def test_a_training_step_has_the_exact_loss_of_each_batch(device, prompts):
    case = masked_problem(prompts=prompts)
    optimizer = torch.optim.SGD(case.model.to(device).parameters(), 0.0)
    trainer = fw_plugins.AdversarialTrainer(case.model, optimizer, eps=EPS, budget=Fixed(2))
    for rows, x, y, side in 2 * list(batches(case, "cpu")):
        expected = nn.functional.softplus(case.best_margin(EPS)[rows]).mean()
        assert trainer.step(x, y, side_inputs=side) == pytest.approx(float(expected), abs=1e-4)
