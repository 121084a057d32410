"""Losses on logits. Each rises as class ``label`` loses; a targeted attack negates them."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

LossName = Literal["ce", "margin", "dlr"]
Loss = Callable[[Tensor, Tensor], Tensor]


def leads(logits: Tensor, labels: Tensor) -> Tensor:
    """Each class's lead over the label, with the label's own at minus infinity."""
    return (logits - logits.gather(1, labels[:, None])).scatter(1, labels[:, None], -torch.inf)


def cross_entropy_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy is the softplus of this: the same ascent direction, but no underflow."""
    return leads(logits, labels).logsumexp(1)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    return leads(logits, labels).amax(1)


def dlr(logits: Tensor, labels: Tensor, *, targeted: bool = False) -> Tensor:
    """Croce and Hein's scale-free margin. With too few classes for its scale, the margin."""
    ranks = 4 if targeted else 3
    if logits.shape[1] < ranks:
        return margin(logits, labels)
    top = logits.topk(ranks, dim=1).values
    return margin(logits, labels) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


LOSSES: dict[str, Loss] = {"ce": cross_entropy_odds, "margin": margin, "dlr": dlr}


def attack_loss(name: LossName, targeted: bool) -> Loss:
    """The function that an attack maximises."""
    if not targeted:
        return LOSSES[name]
    if name == "dlr":
        return lambda logits, targets: -dlr(logits, targets, targeted=True)
    return lambda logits, targets: -LOSSES[name](logits, targets)
