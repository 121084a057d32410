"""A linear model with two side inputs, whose distances are known in closed form."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

SIGNS = {"as is": 1.0, "negate": -1.0}


class Masked(nn.Module):
    """Adds up the tokens that the mask keeps. The prompt "negate" swaps the two classes."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, tokens, attention_mask, prompt=None):
        scores = ((tokens - 0.5) * attention_mask[..., None]).sum(1) @ self.weight
        if prompt is None:
            return scores
        return scores * torch.tensor([SIGNS[word] for word in prompt]).to(scores)[:, None]


class Case(NamedTuple):
    model: Masked
    x: Tensor
    y: Tensor
    side: dict
    lead: Tensor
    slope: Tensor

    @property
    def distance(self):
        """In Linf. The bounds are out of reach."""
        return self.lead / self.slope

    def best_margin(self, eps):
        return eps * self.slope - self.lead


def masked_problem(count=12, prompts=True):
    """Every sample has a mask of its own, and the model's prediction as its label."""
    generator = torch.Generator().manual_seed(0)
    model = Masked(torch.randn(4, 2, generator=generator))
    x = 0.3 + 0.4 * torch.rand(count, 6, 4, generator=generator)
    bits = 1 + torch.randperm(63, generator=generator)[:count, None]
    side = {"attention_mask": bits >> torch.arange(6) & 1}
    if prompts:
        side["prompt"] = [list(SIGNS)[i] for i in torch.randint(2, (count,), generator=generator)]
    with torch.no_grad():
        scores = model(x, **side)
        slope = side["attention_mask"].sum(1) * model.weight.diff().abs().sum()
    return Case(model, x, scores.argmax(1), side, scores.diff()[:, 0].abs(), slope)
