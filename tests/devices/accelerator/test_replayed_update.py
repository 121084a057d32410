"""The update's passes are replayed only where that gives the weights of eager steps."""

import random

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.budgets import Fixed
from fw_plugins.training import recipes
from fw_plugins.training.backward import ReplayedBackward
from fw_plugins.training.keys import Recipe


class Network(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        torch.manual_seed(0), random.seed(0)
        self.first, self.norm, self.inner = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(8, 3)
        self.skips, self.gain = skips, 1.0

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        if not (self.skips and self.training and random.random() < 0.5):
            x = x + self.inner(x) * (self.gain if self.training else 1)
        return self.head(x)


def hooked(model):
    model.head.weight.register_hook(lambda gradient: 2 * gradient)


CASES = {
    "plain": ({}, None, None),
    "smoothed and clipped": (
        {"label_smoothing": 0.1, "max_grad_norm": 0.1, "average": 0.9},
        None,
        None,
    ),
    "trades in bf16": ({"objective": "trades", "precision": "bf16"}, None, None),
    "an attribute changes": ({}, lambda model: setattr(model, "gain", 3.0), None),
    "a layer is frozen": ({}, lambda model: model.first.requires_grad_(False), None),
    "a hook is added": ({}, hooked, "hooks"),
    "layers are skipped": ({}, lambda model: setattr(model, "skips", True), "random numbers"),
    "accumulated": ({"accumulate": 2}, None, "accumulated"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_weights_equal_those_of_eager_steps(device, monkeypatch, name):
    settings, change, reason = CASES[name]

    def trained():
        model = Network().to(device)
        optimizer = recipes.optimizer_of(Recipe(spectral_lr=0.05), model)
        options = {"eps": 0.05, "budget": Fixed(1), "lr_warmup": 1, **settings}
        trainer = fw_plugins.AdversarialTrainer(model, optimizer, **options)
        trainer.begin_epoch(8)
        for number in range(9):
            if number == 4 and change:
                change(model)
            trainer.step(torch.rand(6, 6), torch.arange(6) % 3)
        return {key: value.cpu() for key, value in model.state_dict().items()}, trainer

    found, trainer = trained()
    execution = trainer._backward.execution
    assert reason in execution.reason if reason else execution.replayed >= 3
    monkeypatch.setattr(ReplayedBackward, "run", lambda _, __, work, batch, ___: work(*batch))
    torch.testing.assert_close(found, trained()[0], rtol=1e-3, atol=1e-3)
