"""Other attacks as members of the ensemble. The verifier judges their examples too."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fw_plugins.attacks.base import Attack
from fw_plugins.core.checks import as_tensor
from fw_plugins.core.rows import select
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import Wrapped
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier

Member = Attack | Callable[[Tensor, Tensor], Any]
"""One of our attacks, or ``(x, y) -> examples``, as every torchattacks attack is."""


def check_members(members: Any, threat: Threat, variant: str) -> None:
    if not isinstance(members, list | tuple) or not all(map(callable, members)):
        raise InputTypeError(
            "members must be a list of attacks, each callable as attack(x, y). For an ART attack, "
            "pass lambda x, y: attack.generate(x.cpu().numpy(), y.cpu().numpy())."
        )
    for member in members:
        if not isinstance(member, Attack):  # ours are handed the evaluation's own problem
            if variant and hasattr(member, "eps"):
                raise InputError(
                    f"The member {name_of(member)} knows only a plain ball, and not this threat. "
                    "Use fw_plugins.ASFW, which takes the evaluation's own."
                )
            _require_same_threat(member, threat)


def _require_same_threat(member: Any, threat: Threat) -> None:
    """As far as its attributes tell. Under another threat, its failures would prove nothing."""
    name, eps = name_of(member), float(as_tensor("eps", threat.eps).max())
    own_eps, is_torchattacks = getattr(member, "eps", None), hasattr(member, "normalization_used")
    # An attack of torchattacks that has an eps and no norm is Linf, unless its name says L2.
    implied = ("L2" if "L2" in name else "Linf") if is_torchattacks and own_eps else threat.norm
    low, high = threat.limits()
    differences = {
        f"eps={own_eps}": own_eps is not None
        and not math.isclose(float(as_tensor("eps", own_eps).max()), eps, rel_tol=1e-5),
        "another norm": getattr(member, "norm", implied) != threat.norm,
        "targets": getattr(member, "targeted", False),
        "another normalization": is_torchattacks
        and bool(member.normalization_used) != (threat.normalization is not None),
        "the bounds 0 and 1": is_torchattacks
        and not hasattr(member, "bounds")
        and bool((low != 0).any() or (high != 1).any()),
    }
    for difference in (words for words, differs in differences.items() if differs):
        raise InputError(
            f"The member {name} has {difference}, but the evaluation is untargeted, with norm "
            f"{threat.norm} and eps={eps:g}. Build the member with the evaluation's settings."
        )
    for part in getattr(member, "attacks", ()):  # a MultiAttack
        _require_same_threat(part, threat)


def name_of(member: Member) -> str:
    return getattr(member, "__name__", type(member).__name__)


def verify_outside(
    attack: Callable[[Model, Problem], Tensor],
    model: Model,
    problem: Problem,
    verifier: Verifier,
    samples: Tensor,
) -> None:
    """Run an attack with a loop of its own, which returns an example for each row."""
    near = (part := select(problem, samples)).feasible.batch()
    # An example beyond the threat is pulled inside, and counts only if it still works.
    points = near.region.pull_inside(near.point(attack(model, part)).nan_to_num(0, 0, 0))
    verifier.verify(model, problem, samples, points)


def run_member(
    member: Member, model: Model, problem: Problem, verifier: Verifier, samples: Tensor
) -> None:
    name = name_of(member)

    def attack(model: Model, problem: Problem) -> Tensor:
        if isinstance(member, Attack):
            return replace(member, targeted=False).solve(model, problem).adversarial
        near = problem.feasible.batch()
        x = near.inputs(torch.zeros_like(near.clean))
        with _counted(model):
            found = as_tensor(f"The result of {name}", member(x, problem.goal.labels.to(x.device)))
        if found.shape != x.shape:
            raise InputError(
                f"The member {name} returned shape {tuple(found.shape)} for inputs of shape "
                f"{tuple(x.shape)}. It must return one example per input."
            )
        return found

    verify_outside(attack, model, problem, verifier, samples)


@contextmanager
def _counted(model: Model) -> Iterator[None]:
    """Count the passes of an attack that holds its own reference to the module."""
    module: nn.Module = model.module
    if isinstance(module, Wrapped) and module.owner is not None:
        module = module.owner

    def count(tensor: Tensor) -> None:
        model.passes += len(tensor)

    def on_forward(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        count(inputs[0])
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(count)

    if isinstance(module, torch.jit.ScriptModule):  # takes no hooks
        yield
        return
    with module.register_forward_hook(on_forward):
        yield
