"""The real AutoAttack (Croce and Hein), through pyautoattack, on the samples still standing."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.evaluation.members import verify_outside
from fw_plugins.models.isolation import new_seed
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.wrapping import Wrapped
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.verifier import Problem, Verifier

# The DLR losses compare the top four classes.
FEWEST_DLR_CLASSES = 4


def unit_radius(near: FeasibleBatch) -> float:
    """eps for inputs rescaled to [0, 1], which is all that AutoAttack knows."""
    space, eps = near.space, near.region.eps
    width = (space.high - space.low) * (1 if space.std is None else space.std)
    if (
        len(space.shape) != 3
        or near.mask is not None
        or not 0 < 0.9999 * width.max() <= width.min() < torch.inf
        or eps.min() != eps.max()
    ):
        raise InputError(
            'effort="reference" runs AutoAttack, which needs images of shape (N, C, H, W), one eps '
            'for all, one pair of finite bounds, and no mask. Use effort="standard" here.'
        )
    return float(eps.max() / width.max())


def run_autoattack(model: Model, problem: Problem, verifier: Verifier, samples: Tensor) -> None:
    """Run each of AutoAttack's attacks, in its standard version or that for randomness."""
    names = (
        ["apgd-ce", "apgd-dlr"] if model.randomised else ["apgd-ce", "apgd-t", "fab-t", "square"]
    )
    if model.classes < FEWEST_DLR_CLASSES:
        names = [name for name in names if name not in ("apgd-t", "apgd-dlr")]
    for name in names:
        if len(samples := samples[~verifier.broken[samples]]):
            verify_outside(partial(_attack, name), model, problem, verifier, samples)


def _attack(name: str, model: Model, problem: Problem) -> Tensor:
    from pyautoattack import AutoAttack  # slow to import, and rarely needed

    space = problem.feasible.batch().space
    low, width = space.low.view(space.shape), (space.high - space.low).view(space.shape)

    def logits_of(unit: Tensor) -> Tensor:
        logits = model(low + unit * width).logits.float()
        if logits.requires_grad:
            logits.register_hook(count)
        return logits

    def count(gradient: Tensor) -> None:
        model.passes += len(gradient)

    attack = AutoAttack(
        Wrapped(logits_of),
        norm=space.kind.name,
        eps=unit_radius(problem.feasible.batch()),
        seed=new_seed(),
        version="rand" if model.randomised else "standard",
        device=model.device,
    )
    for member in (attack.apgd_targeted, attack.fab):
        member.n_target_classes = min(member.n_target_classes, model.classes - 1)
    attack.attacks_to_run = [name]
    clean = problem.feasible.batch().clean.view(-1, *space.shape)
    found = unit = ((clean - low) / width).clamp(0, 1).float()
    with suppress(NoGradientError):
        if name != "square":
            model.gradients(clean[:1], lambda logits: logits[:, -1:])
        found, _ = attack.run_standard_evaluation(
            unit, problem.goal.labels.to(unit.device), batch_size=len(unit)
        )
    return low + found * width
