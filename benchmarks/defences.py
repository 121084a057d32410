"""False defences. Each hides a model's gradient or scores, and makes it no more robust."""

import torch
from torch import nn


class Defended(nn.Module):
    def __init__(self, model, defence):
        super().__init__()
        self.model, self.defence = model, defence

    def forward(self, x):
        return self.defence(self.model, x)


def rounded(model, x):
    return model((x * 63).round() / 63)


def detached(model, x):
    return model(x.detach())


def half_detached(model, x):
    hidden = torch.arange(x.shape[-1], device=x.device) % 2 == 0
    return model(x.detach().where(hidden, x))


def reversed_gradient(model, x):
    return model(2 * x.detach() - x)


def decoy_gradient(model, x):
    decoy = model(x.flip(-2))
    return model(x).detach() + decoy - decoy.detach()


def shattered_gradient(model, x):
    return model(x + 1e-3 * torch.sin(3e4 * x + 1))


def vanishing_gradient(model, x):
    """A staircase of steep sigmoids, flat at every 8-bit level."""
    level = 255 * x
    return model((level.floor() + torch.sigmoid(60 * (level - level.floor() - 0.5))) / 255)


def nan_gradient(model, x):
    return model(x + (0 * x).sqrt())


class _HandWrittenRounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 255).round() / 255

    @staticmethod
    def backward(ctx, gradient):
        return 0 * gradient


def hand_written(model, x):
    return model(_HandWrittenRounding.apply(x))


def input_noise(model, x):
    return model(x + 0.01 * torch.randn_like(x))


def noisy_rounding(model, x):
    return model((x * 63 + torch.rand_like(x)).floor() / 63)


def bent_scores(model, x):
    """The winner's lead falls wherever it should rise, and jumps to make up for it."""
    logits = model(x)
    top = logits.topk(2, dim=1)
    lead = top.values[:, :1] - top.values[:, 1:]
    bent = 2 * lead.floor() + 1 - lead + 0.01
    return logits.scatter_add(1, top.indices[:, :1], bent - lead)


def top_score_only(model, x):
    shares = model(x).softmax(1)
    return shares * (shares == shares.amax(1, keepdim=True))


def anti_adversary(model, x):
    """A step away from the boundary before the answer, after Alfarra et al. (2022)."""
    with torch.enable_grad():
        move = torch.zeros_like(x, requires_grad=True)
        top = model(x.detach() + move).log_softmax(1).amax(1)
        (slope,) = torch.autograd.grad(top.sum(), move)
    return model(x + 0.03 * slope.sign())


def labels_only(model, x):
    logits = model(x)
    return (logits == logits.amax(1, keepdim=True)).float()


DEFENCES = {
    defence.__name__: defence
    for defence in (
        detached,
        half_detached,
        reversed_gradient,
        decoy_gradient,
        shattered_gradient,
        vanishing_gradient,
        nan_gradient,
        hand_written,
        input_noise,
        noisy_rounding,
        bent_scores,
        top_score_only,
        anti_adversary,
        labels_only,
    )
}
