"""Linear models for each task, with the exact answers from a linear program or a closed form."""

import math

import numpy as np
import torch
from scipy.optimize import linprog
from torch import nn

from fw_plugins import tasks

RADII = {"Linf": 0.05, "L2": 0.15, "L1": 0.3}
FEATURES = 12


class Rounded(nn.Module):
    """A model behind rounding to 8 bits, whose gradient is zero everywhere."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model((x * 255).round() / 255)


def linear(outputs, count=24, seed=0):
    """Return a linear model, and 8-bit inputs of which many lie on the bounds."""
    torch.manual_seed(seed)
    model = nn.Linear(FEATURES, outputs).requires_grad_(False)
    model.bias.copy_(-model.weight.sum(1) / 2)
    return model, ((1.4 * torch.rand(count, FEATURES) - 0.2).clamp(0, 1) * 255).round() / 255


def most_gain(weights, x, eps, norm):
    """Return the most that ``weights @ change`` can be, within the ball and the unit box."""
    size, room = weights.abs().double(), torch.where(weights > 0, 1 - x, x).double()
    if norm == "Linf":
        return float(size @ room.clamp_max(eps))
    if norm == "L1":
        limits = [(0, limit) for limit in room.tolist()]
        return -linprog(-size.numpy(), np.ones((1, len(x))), [eps], bounds=limits).fun
    low, high = 0.0, 1e6  # the change is a multiple of the weights, cut off at the box
    for _ in range(60):
        middle = (low + high) / 2
        is_inside = (middle * size).minimum(room).norm() <= eps
        low, high = (middle, high) if is_inside else (low, middle)
    return float(size @ (low * size).minimum(room))


def highest(model, x, rows, offsets, eps, norm):
    """Return the ``[N, K]`` highest values of ``rows[n, k] @ model(x) + offsets[n, k]``."""
    clean = (rows @ model(x)[..., None])[..., 0] + offsets
    gains = [
        [most_gain(row @ model.weight, sample, eps, norm) for row in own] if eps else [0] * len(own)
        for own, sample in zip(rows, x, strict=True)
    ]
    return clean + torch.tensor(gains)


def multi_label():
    """Each of these returns a model, inputs, labels, a task, and the half-planes that are wrong."""
    model, x = linear(3)
    y = model(x) > 0.02
    y[:3, 0] ^= True
    signs = 1 - 2 * y.float()
    return model, x, y.long(), tasks.MultiLabel(0.02), signs.diag_embed(), -0.02 * signs


def regression():
    model, x = linear(2)
    y, tolerance = model(x) + 0.04 * torch.randn(len(x), 2), torch.tensor([0.12, 0.15])
    rows = torch.cat([torch.eye(2), -torch.eye(2)]).expand(len(x), -1, -1)
    offsets = torch.cat([-y - tolerance, y - tolerance], 1)
    return model, x, y, tasks.Regression(tolerance), rows, offsets


def similarity():
    """In a plane, what lies outside a cone is two half-planes. Half the references are exact."""
    model, x = linear(2)
    y, angle = model(x), math.acos(0.93)
    y[::2] += 0.02 * torch.randn(len(x) // 2, 2)
    normals = torch.atan2(y[:, 1:], y[:, :1]) + (angle + math.pi / 2) * torch.tensor([1, -1])
    rows = torch.stack([normals.cos(), normals.sin()], 2)
    return model, x, y, tasks.Similarity(0.93), rows, torch.zeros(len(x), 2)


def margin():
    """One margin with two sides."""
    model, x = linear(2)
    y = model(x).sum(1) + 0.01 * torch.randn(len(x))
    task = tasks.Margin(lambda output, y: (output.sum(1) - y).abs() - 0.1095)
    rows = torch.tensor([[1.0, 1.0], [-1.0, -1.0]]).expand(len(x), -1, -1)
    return model, x, y, task, rows, torch.stack([-y - 0.1095, y - 0.1095], 1)


PROBLEMS = [multi_label, regression, similarity, margin]
