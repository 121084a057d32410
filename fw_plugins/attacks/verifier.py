"""The one judge of every example, whichever attack made it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.attacks.task import Task, votes_needed
from fw_plugins.problem.losses import attack_loss
from fw_plugins.problem.neighbourhood import Neighbourhood


@dataclass(frozen=True)
class Verdict:
    fooled: Tensor
    """The share of the model's draws that the example fools: 0 or 1 unless it is randomised."""
    margin: Tensor
    """How far the attacker's class leads. Minus infinity for an example that is not allowed."""
    distance: Tensor
    prediction: Tensor
    undefined: Tensor
    """The model answered with NaN or infinity."""

    @property
    def success(self) -> Tensor:
        return self.fooled > 0.5


@torch.no_grad()
def verify(task: Task, samples: Tensor, near: Neighbourhood, examples: Tensor) -> Verdict:
    """Check the norm, the bounds, the mask, that all is finite, and a fresh prediction."""
    labels = task.labels[samples]
    margin_of = attack_loss("margin", task.targeted)
    predictions, margins, defined = [], [], []
    for _ in range(votes_needed(task.classifier)):
        with task.classifier.lowered(None):
            logits = task.logits(examples)
        predictions.append(logits.argmax(1))
        margins.append(margin_of(logits, labels))
        # amax passes NaN on, and allows the -inf of a class that is ruled out.
        defined.append(logits.amax(1).isfinite())
    undefined = ~torch.stack(defined).all(0)
    valid = near.admits(examples) & ~undefined
    votes = torch.stack(predictions)
    return Verdict(
        fooled=((votes == labels) == task.targeted).float().mean(0) * valid,
        margin=torch.stack(margins).mean(0).float().where(valid, -torch.inf),
        distance=near.region.norm(near.point(examples))[:, 0].float(),
        prediction=votes[0] if len(votes) == 1 else votes.mode(0).values,
        undefined=undefined,
    )
