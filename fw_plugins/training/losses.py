"""The loss that the update lowers: the user's own, the objective, or else the task's."""

import torch
from torch import Tensor, nn

from fw_plugins.training.attack import TrainingAttack
from fw_plugins.training.objectives import class_shares
from fw_plugins.training.settings import TrainingSettings
from fw_plugins.training.targets import targets_of


def update_loss(
    settings: TrainingSettings,
    attack: TrainingAttack,
    model: nn.Module,
    examples: Tensor,
    x: Tensor,
    y: Tensor,
) -> Tensor:
    """Return the loss of ``model`` on the examples of ``(x, y)``, per sample or as their mean."""
    reader = attack.reader_of(model)
    objective, targets = settings.checked_objective, targets_of(settings.task, reader, y)
    with reader.lowered(attack.precision), reader.autocast():
        if settings.loss is not None:
            return torch.as_tensor(settings.loss(reader.output(examples), y))
        # In one call, BatchNorm moves once, and DistributedDataParallel meets one graph.
        inputs = torch.cat([examples, x]) if settings.reads_clean else examples
        logits = reader(inputs, goal=targets.goal).logits
    if objective is None:
        return targets.mean_loss(logits)
    shares = class_shares(y, reader.classes)
    return objective(logits[: len(y)], logits[-len(y) :], shares)
