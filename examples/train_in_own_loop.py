"""Adversarial training inside a loop of your own."""

import torch
from digits import network, test_set, train_set
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins

model = network()
loader = DataLoader(TensorDataset(*train_set()), 64, shuffle=True)
trainer = fw_plugins.AdversarialTrainer(model, torch.optim.Adam(model.parameters(), 0.01), eps=0.1)

for _ in range(8):
    trainer.begin_epoch(len(loader))
    for x, y in loader:
        trainer.step(x, y)
    print(trainer.end_epoch())

print(fw_plugins.evaluate(model, test_set(), eps=0.1))
