"""The real AutoAttack (Croce and Hein), through pyautoattack, on the samples still standing."""

import torch
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.evaluation.contest import Contest
from fw_plugins.evaluation.members import offer_examples
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.isolation import new_seed
from fw_plugins.problem.wrapping import Wrapped

# The targeted DLR loss compares the top four classes.
FEWEST_DLR_CLASSES = 4


def unit_radius(domain: Domain) -> float:
    """eps for inputs rescaled to [0, 1], which is all that AutoAttack knows."""
    low, high = domain.threat.limits()
    width = high - low
    radii = domain.eps.double().cpu() / width.max()
    if (
        domain.x.ndim != 4
        or domain.mask is not None
        or not 0 < width.min() == width.max() < torch.inf
        or radii.min() != radii.max()
    ):
        raise InputError(
            'effort="reference" runs AutoAttack, which needs images of shape (N, C, H, W), one eps '
            'for all, one pair of finite bounds, and no mask. Use effort="standard" here.'
        )
    return float(radii.max())


def run_autoattack(contest: Contest) -> None:
    from pyautoattack import AutoAttack  # slow to import, and rarely needed

    task, domain = contest.task, contest.task.domain
    low = domain.low.view(domain.x.shape[1:])
    width = domain.high.view_as(low) - low

    def logits_of(unit: Tensor) -> Tensor:
        logits = task.classifier(low + unit * width)
        if logits.requires_grad:
            logits.register_hook(count)
        return logits

    def count(gradient: Tensor) -> None:
        task.classifier.passes += len(gradient)

    attack = AutoAttack(
        Wrapped(logits_of),
        norm=domain.threat.norm,
        eps=unit_radius(domain),
        seed=new_seed(),
        version="rand" if task.classifier.randomised else "standard",
        device=domain.device,
    )
    classes = task.classifier.classes
    for member in (attack.apgd_targeted, attack.fab):
        member.n_target_classes = min(member.n_target_classes, classes - 1)
    if classes < FEWEST_DLR_CLASSES:
        attack.attacks_to_run = [
            a for a in attack.attacks_to_run if a not in ("apgd-t", "apgd-dlr")
        ]
    if not contest.has_gradient:
        attack.attacks_to_run = ["square"]

    def run_batch(samples: Tensor, member: str) -> None:
        attack.attacks_to_run = [member]
        clean = domain.around(samples).clean.view(-1, *low.shape)
        unit = ((clean - low) / width).clamp(0, 1).float()
        found, _ = attack.run_standard_evaluation(unit, task.labels[samples], batch_size=len(unit))
        offer_examples(contest, samples, low + found * width)

    with contest.stage("autoattack"):
        for member in list(attack.attacks_to_run):
            for samples in task.batches(contest.standing()):
                contest.piece(run_batch, samples, member)
