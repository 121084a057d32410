"""Small models whose answers are known without running an attack."""

import copy
from functools import cache

import torch
from torch import nn

ORDER = {"Linf": torch.inf, "L2": 2, "L1": 1}
DUAL = {"Linf": 1, "L2": 2, "L1": torch.inf}


class Then(nn.Module):
    """A model between two functions."""

    def __init__(self, model, after=None, before=None):
        super().__init__()
        self.model, self.after, self.before = model, after, before

    def forward(self, x):
        output = self.model(self.before(x) if self.before else x)
        return self.after(output) if self.after else output


class Counter(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.forwards, self.backwards = model, [], []

    def forward(self, x):
        logits = self.model(x)
        self.forwards.append(len(x))
        if logits.requires_grad:
            logits.register_hook(lambda gradient: self.backwards.append(len(gradient)))
        return logits

    @property
    def passes(self):
        return sum(self.forwards) + sum(self.backwards)


class Fragile(Counter):
    stop_at = None

    def forward(self, x):
        if len(self.forwards) == self.stop_at:
            raise KeyboardInterrupt
        return super().forward(x)


def linear_problem(classes=2, shape=(3, 4, 4), count=24, seed=0):
    """A linear model, inputs at least 0.3 from the bounds, and its predictions as labels."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.Size(shape).numel()
    layer = nn.Linear(features, classes)
    layer.weight.data = torch.randn(classes, features, generator=generator)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    model = nn.Sequential(nn.Flatten(), layer).eval()
    x = 0.3 + 0.4 * torch.rand(count, *shape, generator=generator)
    return model, x, model(x).argmax(1)


@torch.no_grad()
def best_margin(model, x, y, eps, norm="Linf"):
    """The closed-form optimum for `linear_problem`, while the bounds are out of reach."""
    weight, logits = model[1].weight, model(x)
    reach = (weight[None] - weight[y][:, None]).norm(DUAL[norm], dim=2)
    leads = (
        logits
        - logits.gather(1, y[:, None])
        + torch.as_tensor(eps, device=x.device).reshape(-1, 1) * reach
    )
    return leads.scatter(1, y[:, None], -torch.inf).amax(1)


def distance(examples, x, norm="Linf"):
    moved = torch.as_tensor(examples).double() - torch.as_tensor(x).double()
    return moved.flatten(1).norm(ORDER[norm], dim=1)


@cache
def _digits():
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    y = torch.tensor(digits.target)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[200:]), y[200:]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval(), x[:200], y[:200]


def digits_problem(count=60):
    """A trained ReLU network, and held-out digits."""
    model, x, y = _digits()
    return copy.deepcopy(model), x[:count].clone(), y[:count].clone()


@torch.no_grad()
def count_correct(model, examples, y):
    return int((model(torch.as_tensor(examples)).argmax(1) == y).sum())
