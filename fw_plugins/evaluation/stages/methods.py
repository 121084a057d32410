"""The later searches, and what each has gained so far. A new search is one more ``Method``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.step_rules import Linear
from fw_plugins.evaluation.known import Known
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.pairs import ascent
from fw_plugins.models.bpda.rules import CUTS, Kind
from fw_plugins.search.coordinates import Coordinates
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.rays import Rays
from fw_plugins.search.search import Search
from fw_plugins.search.square import Square

# In the order in which they are tried.
SMOOTHINGS: tuple[Kind, ...] = ("softmax", "head", "saturation", "preprocessing", "relu")
FEWEST_TO_COMPARE = 10


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    stage: str
    searches: Sequence[Search[Any]]
    """One for each round."""
    floor: Tensor
    """The closest calls among these samples meet it, whatever its yield."""
    continues: bool = False
    """It goes on from the best point. Otherwise it restarts, more often in each round."""
    takes_all: Tensor | None = None
    """Samples that all get its first round."""
    audited_rounds: int = 1
    """Its part in the full effort."""
    prior: Tensor | None = None
    """The gain to expect of its first round, before that has run."""
    lasting_prior: Tensor | None = None
    """The same, where a barren first round is no reason to give up."""
    kinds: frozenset[Kind] = frozenset()
    """The surrogates that it adds to those of the methods before it."""


def gains(known: Known, name: str, number: int) -> Tensor:
    """By how much a round outdid what was known or promised. NaN where it has not run."""
    found = known.tables.get(f"{name} {number}")
    return torch.full_like(known.margin, torch.nan) if found is None else found


def root_mean_square(values: Tensor) -> Tensor:
    return values.square().nanmean().sqrt().nan_to_num(0.0)


def pooled(known: Known, own: Tensor) -> Tensor:
    """Each sample's own gain, or that of the samples like it, whichever is more."""
    suspect = known.suspect
    return own.fmax(root_mean_square(own[suspect]).where(suspect, root_mean_square(own[~suspect])))


def surprise(known: Known) -> Tensor:
    """The most by which any of a sample's targets has outdone its first gap."""
    return (known.leads - known.lead - known.gap).nan_to_num(0, 0, 0).amax(1)


def is_surprising(known: Known, plan: Plan) -> Tensor:
    return surprise(known) > plan.telling_gain * known.gap.nan_to_num(0).amax(1)


def pays(known: Known, plan: Plan, name: str) -> bool:
    """Whether a method finds much that the gradient did not promise."""
    first = gains(known, name, 0)
    if not (first > 0).any():
        return False
    gain, promised = root_mean_square(first), known.gap.where(known.gap > 0, torch.nan).nanmedian()
    deficits = -known.margin[known.standing]
    # A shattered gradient promises far more than it delivers, and would dwarf any gain.
    delivered = (known.best_estimate - known.clean_margin)[known.standing].nanmedian()
    promised = promised.minimum((plan.least_slack * delivered).nan_to_num(torch.inf))
    # Saturated scores make every gap huge. That is no concern of the kinks.
    can_compare = len(deficits) >= FEWEST_TO_COMPARE and name != "relu"
    return bool(
        (first[known.blind] > 0).any()
        or gain > plan.telling_gain * promised
        or (can_compare and gain > plan.telling_deficit * deficits.median())
    )


def gradient_methods(known: Known, plan: Plan) -> list[Method]:
    """Restarts with each surrogate that applies. Each keeps the earlier ones that have paid."""
    obstacles = frozenset(known.obstacles or ())
    obstacles -= frozenset() if known.blind.any() else {"singularity"}
    # Skipping the preprocessing is the cruder way to a gradient, for where the others fail.
    if any(pays(known, plan, name) for name in ("cuts", "saturation")):
        obstacles -= {"preprocessing"}
    additions = {"cuts": obstacles & CUTS} | {kind: obstacles & {kind} for kind in SMOOTHINGS}
    additions = {name: kinds for name, kinds in additions.items() if kinds}
    # The plain gradient sets the mark for the others. Smoothed kinks fade into it, and need none.
    is_covered = [*additions] == ["relu"] and not known.flags("relu blind").any()
    if not is_covered and not known.blind[known.standing].all():
        additions = {"restarts": frozenset(), **additions}
    found: list[Method] = []
    kept: frozenset[Kind] = frozenset()
    for name, kinds in additions.items():
        # A defence that adapts to its input first looks at it outside autograd. That look counts.
        lifted = obstacles & {"detach"} if name == "head" else frozenset()
        search = ascent(known, plan, plan.restart_steps, surrogates=kept | kinds | lifted)
        found.append(
            Method(
                name,
                "surrogates" if search.surrogates else "restarts",
                [search] * len(plan.restarts[: plan.rounds]),
                torch.ones_like(known.standing),
                takes_all=known.suspect,
                audited_rounds=plan.audited_restart_rounds,
                prior=surprise(known),
                kinds=kinds,
            )
        )
        # Two masks in a row hide the gradient until both are lifted.
        if pays(known, plan, name) or known.flags(f"{name} blind").any():
            kept = search.surrogates
    return found


def methods(known: Known, plan: Plan, gradients: list[Method]) -> list[Method]:
    """The best of the ``gradients``, and then the other searches."""
    every = torch.ones_like(known.standing)
    paying = [method for method in gradients if pays(known, plan, method.name)]
    sighted = [method for method in gradients if not known.flags(f"{method.name} blind").any()]
    plainest = [method for method in sighted if method.name in ("restarts", "relu")]
    found = (paying or plainest or sighted or gradients)[-1:]
    # What the smoothed kinks, or else plain restarts, found tells how rough the model is.
    gauges = [method.name for method in gradients if method.name in ("restarts", "relu")][-1:]
    roughness = pooled(known, gains(known, gauges[0] if gauges else "", 0))

    # With no smoothing, kinks are plain again, and these jobs can share the restarts' calls.
    lifting = CUTS | {"preprocessing"}
    kinds = found[0].searches[0].surrogates & (lifting | {"relu"}) if found else frozenset()
    if known.has_gradient or kinds & lifting:
        longer = [
            FrankWolfe(steps=steps, rule=Linear(size), momentum=plan.momentum, surrogates=kinds)
            for steps, size in plan.polishes[: plan.rounds]
        ]
        prior = plan.carried_roughness * roughness
        found.append(Method("polish", "restarts", longer, ~every, True, None, 0, prior))
    if known.has_gradient:
        # Where going against the gradient pays, it becomes the way to go for every pair.
        is_way = pays(known, plan, "reversal")
        steps = plan.restart_steps if is_way else plan.reversal_steps
        search = ascent(known, plan, steps, backwards=True, surrogates=kinds - lifting)
        searches, takes_all = (
            [search] * len(plan.restarts[: plan.rounds]),
            every if is_way else None,
        )
        found.append(Method("reversal", "reversal", searches, ~known.blind, takes_all=takes_all))

    shape, draws = torch.Size(known.shape), 1 if known.obeys_seeds else known.draws
    differences = [FiniteDifferences.over(shape, size // draws) for size in plan.difference_blocks]
    doubted = known.is_doubted | pays(known, plan, "differences")
    found.append(Method("differences", "finite differences", differences, doubted, True, None, 0))

    squares = [Square(steps=steps, width=width) for steps, width in plan.squares[: plan.rounds]]
    prior = plan.carried_roughness * roughness * ~known.suspect
    is_rough = is_surprising(known, plan) | any(method.name in gauges for method in paying)
    tried = [int((~gains(known, "square", n).isnan()).sum()) for n in range(len(squares))]
    queries = sum(count * one.steps * one.width for count, one in zip(tried, squares, strict=True))
    is_explained = any(method.name not in gauges for method in paying)
    hope = prior.fmax(
        plan.carried_roughness * surprise(known) * (not is_explained) * ~known.suspect
    )
    lasting = hope * is_rough * plan.prior_queries / (plan.prior_queries + queries)
    found.append(
        Method("square", "square", squares, every, True, prior=prior, lasting_prior=lasting)
    )

    if not known.has_gradient and len(shape) == 1:
        moves = [Coordinates(steps=n, width=w) for n, w in plan.coordinates[: plan.rounds]]
        found.append(Method("coordinates", "coordinates", moves, every, True, every))

    rays, unmoved = Rays(steps=plan.ray_steps // known.draws), known.unmoved
    misleading = unmoved | pays(known, plan, "reversal")
    return [*found, Method("rays", "rays", [rays], misleading, takes_all=unmoved, audited_rounds=0)]
