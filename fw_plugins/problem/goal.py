"""What counts as success, and the losses that lead there.

Logits are ``[B, classes]``, or ``[W, B, classes]`` for several points per sample.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

LossName = Literal["ce", "margin", "dlr"]
LOSSES = get_args(LossName)


def pick(values: Tensor, classes: Tensor) -> Tensor:
    """Each row's value for its own class."""
    return values.gather(-1, classes.expand(values.shape[:-1])[..., None])[..., 0]


@dataclass(frozen=True)
class Goal:
    labels: Tensor
    """The classes to leave, or if ``targeted``, to reach."""
    targeted: bool = False

    def met(self, prediction: Tensor) -> Tensor:
        return (prediction == self.labels) == self.targeted

    def leads(self, logits: Tensor) -> Tensor:
        """Each class's lead over the label, with the label's own at minus infinity."""
        own = self.labels.expand(logits.shape[:-1])[..., None]
        return (logits - logits.gather(-1, own)).scatter(-1, own, -torch.inf)

    def margin(self, logits: Tensor) -> Tensor:
        """Positive where the goal is met."""
        return self.loss("margin", logits)

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        """The function that an attack maximises."""
        leads, ranks = self.leads(logits), 4 if self.targeted else 3
        # Cross-entropy is the softplus of the first: the same ascent direction, but no underflow.
        loss = leads.logsumexp(-1) if name == "ce" else leads.amax(-1)
        if name == "dlr" and logits.shape[-1] >= ranks:  # Croce and Hein's scale-free margin
            top = logits.topk(ranks).values
            loss = loss / (top[..., 0] - top[..., 2:].mean(-1) + 1e-12)
        return -loss if self.targeted else loss
