"""Architectures for the command line to name."""

import os
import signal

import torch
from torch import nn


class Mortal(nn.Sequential):
    """Kills its process on the call that KILL_AT names."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if str(self.calls) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)


def digits():
    return Mortal(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def stateful():
    hidden = [nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)]
    return Mortal(nn.Flatten(), *hidden, nn.Linear(32, 10))


def colours():
    """Says which channel is brightest."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def faulty():
    raise RuntimeError("a fault in the user's own code")


class Cliff(nn.Module):
    """Says class 0 for dark images, and NaN for all others."""

    def forward(self, x):
        lead = (0.65 - x.flatten(1).mean(1, keepdim=True)).sqrt()
        return torch.cat([lead, -lead], 1)
