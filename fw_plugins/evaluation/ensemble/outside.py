"""Attacks with a loop of their own: the user's members, FGSM, PGD-20 and the real AutoAttack.

None of them is believed. One function runs them all, and the verifier judges their examples as it
judges ours.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fw_plugins.attacks.base import Attack
from fw_plugins.core.checks import as_tensor
from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.regions import REGIONS, LinfRegion
from fw_plugins.core.rows import pad, select
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.result.records import STANDARD_ATTACKS
from fw_plugins.models.isolation import new_seed
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.outputs import parts_of
from fw_plugins.models.wrapping import Wrapped
from fw_plugins.problem.feasible_set import FeasibleBatch, FeasibleSet
from fw_plugins.problem.goals import Goal
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier

Member = Attack | Callable[[Tensor, Tensor], Any]
"""One of our attacks, or ``(x, y) -> examples``, as every attack of torchattacks is."""

OutsideAttack = Callable[[Model, Problem, Tensor], Tensor]
"""A function that returns an example for each of a batch of the problem's samples, by number."""

AUTOATTACK = "autoattack"
PGD_STEPS = 20
PGD_STEP_SIZE = 1 / 4  # of eps: 2/255 at 8/255
RANDOMISED_ATTACKS = ("apgd-ce", "apgd-dlr")
# The DLR losses compare the top four classes.
FEWEST_DLR_CLASSES = 4


def run_outside(
    attack: OutsideAttack, model: Model, problem: Problem, verifier: Verifier, samples: Tensor
) -> None:
    """Run an attack on some of a problem's samples, a batch at a time, and verify its examples."""
    for batch in samples.split(model.batch_size) if len(samples) else ():
        verify_examples(model, problem, verifier, batch, attack(model, problem, batch))


def verify_examples(
    model: Model, problem: Problem, verifier: Verifier, samples: Tensor, examples: Tensor
) -> None:
    """Verify examples as they are. One beyond the threat is first pulled inside."""
    feasible = problem.feasible.batch(samples)
    given = examples.flatten(1).to(feasible.clean)
    point = feasible.region.pull_inside(feasible.point(given).nan_to_num(0, 0, 0))
    pulled = feasible.inputs(point, exact=True).flatten(1).to(given)
    is_allowed = feasible.admits(given) & (feasible.space.grid.nearest(given) == given).all(1)
    verifier.verify_inputs(model, problem, samples, given.where(is_allowed[:, None], pulled))


# The user's members


def name_of(member: Member) -> str:
    """Return the name under which a member's costs are listed."""
    return getattr(member, "__name__", type(member).__name__)


def check_members(members: Any, threat: Threat, *, is_plain_ball: bool) -> None:
    """Refuse a member that attacks under another threat, since its failures would say nothing.

    Args:
        members: What the user gave as members.
        threat: The evaluation's threat.
        is_plain_ball: Whether the evaluation is for any wrong class within that ball alone.

    Raises:
        InputError: A member is not callable, or its attributes show another threat.
    """
    if not isinstance(members, list | tuple) or not all(map(callable, members)):
        raise InputTypeError(
            "members must be a list of attacks, each callable as attack(x, y). For an ART attack, "
            "pass lambda x, y: attack.generate(x.cpu().numpy(), y.cpu().numpy())."
        )
    for member in members:
        if isinstance(member, Attack):  # ours are handed the evaluation's own problem
            continue
        if not is_plain_ball and hasattr(member, "eps"):
            raise InputError(
                f"The member {name_of(member)} knows only a plain ball, and not this threat. "
                "Use fw_plugins.ASFW, which takes the evaluation's own."
            )
        _require_same_threat(member, threat)


def _require_same_threat(member: Any, threat: Threat) -> None:
    eps = float(as_tensor("eps", threat.eps).max())
    if (difference := _difference(member, threat, eps)) is not None:
        raise InputError(
            f"The member {name_of(member)} has {difference}, but the evaluation is untargeted, "
            f"with norm {threat.norm} and eps={eps:g}. Build the member with the evaluation's "
            "settings."
        )
    for part in getattr(member, "attacks", ()):  # a MultiAttack
        _require_same_threat(part, threat)


def _difference(member: Any, threat: Threat, eps: float) -> str | None:
    """Return in words how a member's attributes depart from the threat, or None."""
    own_eps, norm = getattr(member, "eps", None), threat.norm
    if own_eps is not None and not math.isclose(as_tensor("eps", own_eps).max(), eps, rel_tol=1e-5):
        return f"eps={own_eps}"
    if is_torchattacks(member) and own_eps:  # without a norm, it has one in its name, or is Linf
        norm = next((name for name in REGIONS if name in name_of(member)), LinfRegion.name)
    if getattr(member, "norm", norm) != threat.norm:
        return "another norm"
    if getattr(member, "targeted", False):
        return "targets"
    if not is_torchattacks(member):
        return None
    if bool(member.normalization_used) != (threat.normalization is not None):
        return "another normalization"
    low, high = threat.limits()
    if not hasattr(member, "bounds") and ((low != 0).any() or (high != 1).any()):
        return "the bounds 0 and 1"
    return None


def is_torchattacks(attack: object) -> bool:
    """Return whether an attack is one of torchattacks', which this package never imports."""
    return hasattr(attack, "normalization_used")


def member_examples(member: Member, model: Model, problem: Problem, samples: Tensor) -> Tensor:
    """Return the examples of one of the user's attacks. The model counts its passes too."""
    if isinstance(member, Attack):
        return replace(member, targeted=False).solve(model, select(problem, samples)).adversarial
    feasible = problem.feasible.batch(samples)
    x = feasible.inputs(torch.zeros_like(feasible.clean))
    with _counting_passes(model):
        returned = member(x, problem.goal.labels[samples].to(model.device))
    return checked_examples(name_of(member), returned, x)


def checked_examples(name: str, returned: Any, x: Tensor) -> Tensor:
    """Return what an outside attack has returned for ``x``, as a tensor of the same shape."""
    found = as_tensor(f"The result of {name}", returned).detach()
    if found.shape != x.shape:
        raise InputError(
            f"The attack {name} returned shape {tuple(found.shape)} for inputs of shape "
            f"{tuple(x.shape)}. It must return one example per input."
        )
    return found


@contextmanager
def _counting_passes(model: Model) -> Iterator[None]:
    """Count the passes of an attack that holds its own reference to the module."""
    module: nn.Module = model.module
    if isinstance(module, Wrapped) and module.owner is not None:
        module = module.owner

    def on_forward(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        model.passes += len(inputs[0])
        _count_backward(model, output)

    if isinstance(module, torch.jit.ScriptModule):  # takes no hooks
        yield
        return
    with module.register_forward_hook(on_forward):
        yield


def _count_backward(model: Model, output: object) -> None:
    def count(gradient: Tensor) -> None:
        model.passes += len(gradient)

    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(count)


# The baselines


def fgsm_examples(model: Model, problem: Problem, samples: Tensor) -> Tensor:
    """Return the examples of FGSM (Goodfellow et al., 2015): one step of length eps."""
    feasible = problem.feasible.batch(samples)
    start = torch.zeros_like(feasible.clean)
    return _ascend(model, feasible, select(problem.goal, samples), start, steps=1, size=1)


def pgd_examples(seeds: Tensor, model: Model, problem: Problem, samples: Tensor) -> Tensor:
    """Return the last points of PGD (Madry et al., 2018), from a random start, with no tricks."""
    feasible, seeds = problem.feasible.batch(samples), seeds[samples].to(model.device)
    region = feasible.region
    start = symmetric(seeds, feasible.clean.shape[1]).to(feasible.clean)
    if not region.is_box:
        start = region.unit_step(start) * uniform(derive(seeds, 0), 1).to(start)
    start = region.pull_inside(start * region.eps)
    return _ascend(model, feasible, select(problem.goal, samples), start, PGD_STEPS, PGD_STEP_SIZE)


def _ascend(
    model: Model, feasible: FeasibleBatch, goal: Goal, point: Tensor, steps: int, size: float
) -> Tensor:
    """Return the inputs after projected steps up the cross-entropy, of ``size`` times eps."""
    labels = goal.labels.to(model.device)
    for _ in range(steps):
        with suppress(NoGradientError):
            _, (gradient,) = model.gradients(
                feasible.inputs(point),
                lambda logits: cross_entropy(logits, labels, reduction="none")[:, None],
                goal=goal,
            )
            direction = feasible.pull_back(gradient).nan_to_num(0, 0, 0)
            point = feasible.region.projected_step(point, direction, size)
    return feasible.inputs(point, exact=True)


# AutoAttack


def autoattack_radius(feasible: FeasibleSet) -> float:
    """Return eps for inputs rescaled to [0, 1], which is all that AutoAttack knows.

    Raises:
        InputError: AutoAttack cannot attack these inputs under this threat.
    """
    widths, kind = feasible.space.widths, feasible.kind
    if (
        len(feasible.shape) != 3
        or not (kind.is_box or kind.power in (1, 2))
        or feasible.mask is not None
        or not 0 < 0.9999 * widths.max() <= widths.min() < torch.inf
        or feasible.eps.min() != feasible.eps.max()
    ):
        raise InputError(
            "AutoAttack needs images of shape (N, C, H, W), a ball with one eps for all, one pair "
            'of finite bounds, and no mask. Use effort="standard" here, without autoattack.'
        )
    return float(feasible.eps.max()) / float(widths.max())


def autoattack_members(model: Model, x: Tensor) -> tuple[str, ...]:
    """Return the attacks of AutoAttack that can run on a model, which ``x`` are inputs of."""
    try:
        model.gradients(x[:1].to(model.device), lambda logits: logits[:, -1:])
    except NoGradientError:
        return ("square",)
    names = RANDOMISED_ATTACKS if model.randomised else STANDARD_ATTACKS
    if model.classes < FEWEST_DLR_CLASSES:
        return tuple(name for name in names if name not in ("apgd-t", "apgd-dlr"))
    return names


def autoattack_examples(
    model: Model,
    problem: Problem,
    samples: Tensor,
    *,
    names: Sequence[str] | None = None,
    seed: int | None = None,
    as_published: bool = False,
) -> Tensor:
    """Return the examples of the reference AutoAttack (Croce and Hein, 2020).

    It is pyautoattack's standard version, or for a randomised model its version "rand". It reseeds
    the global generators, so call it inside ``seeded``.

    Args:
        model: The model, which counts AutoAttack's passes too.
        problem: The samples and their feasible set. The goal must be any wrong class.
        samples: The samples to attack, all at one radius.
        names: The attacks to run. By default, those of ``autoattack_members``.
        seed: AutoAttack's seed. None draws one.
        as_published: Show it the scores as the model returns them, which is all that it sees
            elsewhere. Otherwise it gets the logits that guide our own searches.
    """
    from pyautoattack import AutoAttack  # slow to import, and rarely needed

    feasible, space = select(problem.feasible, samples), problem.feasible.space
    low, width = space.low.view(space.shape), (space.high - space.low).view(space.shape)

    def scores_of(unit: Tensor) -> Tensor:
        inputs = low + unit * width
        scores: Tensor
        if as_published and model.traits.columns > 1:
            output = model.output(pad(inputs, model.padded(len(inputs))))
            scores = parts_of(output)[model.traits.key].reshape(-1, model.traits.columns)[
                : len(inputs)
            ]
        else:
            scores = model(inputs).logits
        _count_backward(model, scores)
        return scores.float()

    attack = AutoAttack(
        Wrapped(scores_of),
        norm=feasible.kind.name,
        eps=autoattack_radius(feasible),
        seed=new_seed() if seed is None else seed,
        version="rand" if model.randomised else "standard",
        device=model.device,
    )
    attack.attacks_to_run = list(names or autoattack_members(model, feasible.x))
    for targeted in (attack.apgd_targeted, attack.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, model.classes - 1)
    clean = problem.feasible.batch(samples).clean.view(-1, *space.shape)
    unit = ((clean - low) / width).clamp(0, 1).float()
    labels = problem.goal.labels[samples].to(model.device)
    found: Tensor = attack.run_standard_evaluation(unit, labels, batch_size=len(unit))[0]
    return low + found * width
