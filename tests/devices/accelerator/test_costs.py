"""What a GPU would be charged for: launches, waits and memory."""

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.budgets import Fixed
from models import Counter, Then, best_margin, linear_problem


def cost(simulator, work, *arguments, **options):
    simulator.counts.clear()
    work(*arguments, **options)
    return simulator.counts.copy()


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("kind", [fw_plugins.SFW, fw_plugins.ASFW])
def test_from_its_second_batch_an_attack_only_replays(device, simulator, kind, norm):
    model, x, y = (part.to(device) for part in linear_problem(10, count=16))
    attack = kind(norm=norm, eps=0.003, steps=10)
    attack(model, x[:8], y[:8])
    counts = cost(simulator, attack, model, x[8:], y[8:])
    assert attack.execution.eager == counts["captures"] == 0
    assert counts["launches"] < 400
    assert counts["waits"] <= 10 + 3 * (norm != "Linf")  # rounding may leave a ball, but no box


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.06), ("L1", 0.15)])
def test_a_training_batch_adds_few_launches_and_no_wait(device, simulator, norm, eps):
    model, x, y = (part.to(device) for part in linear_problem(10, count=4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=True)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=eps, norm=norm, budget=Fixed(2))

    def plain():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    _, short, long = (
        cost(simulator, trainer.fit, [(x, y)] * count, 1, progress=False) for count in (4, 2, 4)
    )
    assert long["waits"] == short["waits"]
    assert (long["launches"] - short["launches"]) / 2 <= cost(simulator, plain)["launches"] + 40


@pytest.mark.parametrize("norm", ["L2", "L1"])
def test_no_step_sorts(device, simulator, norm):
    model, x, y = linear_problem(count=4)
    names = set()
    simulator.listeners.append(lambda kind, name: names.add(name))
    fw_plugins.SFW(norm=norm, eps=0.1, steps=2)(model.to(device), x, y)
    simulator.listeners.pop()
    assert names
    assert not names & {"sort", "argsort", "topk"}


def test_the_default_batch_follows_the_free_memory_and_the_cost_of_a_row(device, monkeypatch):
    def largest_batch(width, free):
        backend = torch.get_device_module(device)
        monkeypatch.setattr(backend, "mem_get_info", lambda _: (free, free), raising=False)
        for name in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(backend, name, lambda _: 0, raising=False)
        model = Counter(nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2)))
        x = torch.rand(300, 4)
        fw_plugins.evaluate(model.to(device), (x, torch.zeros(300).long()), 0.0, progress=False)
        return max(model.forwards)

    assert largest_batch(1000, 2**21) == 2 * largest_batch(2000, 2**21) == 64
    assert largest_batch(2000, 2**23) == 128


def test_out_of_memory_the_batch_halves_and_the_work_goes_on(device):
    model, x, y = linear_problem(count=40)
    can_fall = best_margin(model, x, y, 0.01) > 0

    def limited(inputs):
        if len(inputs) > (8 if inputs.requires_grad else 16):
            raise torch.OutOfMemoryError("out of memory")
        return inputs

    model = Then(model.to(device), before=limited)
    attacked = fw_plugins.ASFW(eps=0.01, steps=6)(model, x, y)
    result = fw_plugins.evaluate(model, (x, y), 0.01, effort="quick", progress=False)
    assert torch.equal(attacked.success, can_fall)
    assert torch.equal(~result.robust, can_fall)
