"""The data and the network that the examples share. Neither needs a download."""

import torch
from torch import nn
from torch.utils.data import default_collate

import fw_plugins


def train_set():
    return default_collate(list(fw_plugins.load_data("digits", split="train")))


def test_set():
    return default_collate(list(fw_plugins.load_data("digits")))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def trained_network():
    model, (x, y) = network(), train_set()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def accuracy(model, x, y):
    return float((model(torch.as_tensor(x)).argmax(1) == y).float().mean())
