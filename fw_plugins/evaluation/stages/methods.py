"""The later searches, and what each has gained so far. A new search is one more ``Method``."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.evaluation.known import Known
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.pairs import ascent
from fw_plugins.problem.backward import CUTS, Kind
from fw_plugins.search.base import Search, Start
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.rays import Rays
from fw_plugins.search.square import Square

# In the order in which they are tried.
SMOOTHINGS: tuple[Kind, ...] = ("softmax", "head", "saturation", "kink")
FEWEST_TO_COMPARE = 10


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    stage: str
    rounds: tuple[tuple[Search[Any], Start, int], ...]
    """For each round: the search, its start, and its jobs per sample."""
    floor: Tensor
    """The samples that it is tried on whatever its yield, or the closest calls among them."""
    takes_all: Tensor | None = None
    """Those that all get its first round."""
    audited_rounds: int = 1
    """Its part in the full effort."""
    kinds: frozenset[Kind] = frozenset()
    """The surrogates that it adds to those of the methods before it."""


def gains(known: Known, name: str, number: int) -> Tensor:
    """By how much a round outdid what was known or promised. NaN where it has not run."""
    return known.tables.get(f"{name} {number}", torch.full_like(known.margin, torch.nan))


def root_mean_square(values: Tensor) -> Tensor:
    return values.square().nanmean().sqrt().nan_to_num(0.0)


def pays(known: Known, plan: Plan, name: str) -> bool:
    """Whether a method finds much that the gradient did not promise."""
    first = gains(known, name, 0).clamp_min(0)
    gain, promised = root_mean_square(first), known.gap.where(known.gap > 0, torch.nan).nanmedian()
    deficits = -known.margin[known.standing]
    return bool(
        (first[known.blind] > 0).any()
        or gain > plan.telling_gain * promised
        or (len(deficits) >= FEWEST_TO_COMPARE and gain > plan.telling_deficit * deficits.median())
    )


def methods(known: Known, plan: Plan) -> list[Method]:
    every, shape = torch.ones_like(known.standing), torch.Size(known.shape)
    found = _with_gradients(known, plan)
    if known.has_gradient:
        search = ascent(known, plan, plan.reversal_steps, backwards=True)
        again = replace(search, steps=2 * search.steps), "vertex"
        rounds = (search, "clean", 1), *((*again, 2**n) for n in range(1, plan.rounds))
        found.append(Method("reversal", "reversal", rounds, ~known.blind))  # type: ignore[arg-type]

    draws = 1 if known.obeys_seeds else known.draws
    differences = [FiniteDifferences.over(shape, size // draws) for size in plan.difference_blocks]
    squares = [
        Square(steps=plan.square_steps << n, width=plan.square_width) for n in range(plan.rounds)
    ]
    rays = Rays(steps=plan.ray_steps // known.draws)
    unmoved = known.flat & (known.margin == known.clean_margin)
    return [
        *found,
        Method(
            "finite differences",
            "finite differences",
            tuple((search, "best", 1) for search in differences),
            known.suspect | (known.draws > 1),
            audited_rounds=0,
        ),
        Method("square", "square", tuple((search, "best", 1) for search in squares), every),
        Method(
            "rays",
            "rays",
            ((rays, "clean", 1),),
            unmoved | pays(known, plan, "reversal"),
            takes_all=unmoved,
            audited_rounds=0,
        ),
    ]


def _with_gradients(known: Known, plan: Plan) -> list[Method]:
    """A method for each surrogate that applies. Each keeps the earlier ones that have paid."""
    obstacles = frozenset(known.obstacles or ())
    additions = {"cuts": obstacles & CUTS} | {kind: obstacles & {kind} for kind in SMOOTHINGS}
    additions = {name: kinds for name, kinds in additions.items() if kinds}
    if "kink" not in obstacles and known.has_gradient:  # weakly smoothed, that is a plain restart
        additions = {"restarts": frozenset(), **additions}
    found: list[Method] = []
    kept: frozenset[Kind] = frozenset()
    for name, kinds in additions.items():
        first = ascent(known, plan, plan.restart_steps, surrogates=kept | kinds)
        later = replace(first, smoothing=plan.restart_smoothing)
        rounds = (first, "clean", 1), *((later, "vertex", 2**n) for n in range(1, plan.rounds))
        stage, every = "surrogates" if kept | kinds else "restarts", torch.ones_like(known.standing)
        is_last = name == [*additions][-1]
        found.append(
            Method(name, stage, rounds, every, known.suspect, 1 + is_last, kinds)  # type: ignore[arg-type]
        )
        # Two masks in a row hide the gradient until both are lifted.
        if pays(known, plan, name) or known.flags(f"{name} blind").any():
            kept |= kinds
    return found
