"""The dearer searches, each as a method that says when it applies and what to expect of it.

The policy reads a method's properties and never its name, so a new search is one more entry here.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.core.step_rules import Halving, Linear, Shrinking
from fw_plugins.evaluation.ensemble.estimates import (
    is_far_overestimated,
    is_surprising,
    pays,
    surprise,
    typical_gain,
)
from fw_plugins.evaluation.ensemble.evidence import Evidence, ProblemTraits
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.reach import MarginMethod
from fw_plugins.models.model import BLOCKING, Obstacle
from fw_plugins.problem.objectives import Loss, OwnScore, Reversed
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.label_only import Pruning, Rays
from fw_plugins.search.local_search import LocalSearch
from fw_plugins.search.random_search import Coordinates, Square
from fw_plugins.search.search import Jobs

# These surrogates give a gradient where the model has none.
RESTORING = BLOCKING | {"preprocessing"}
# These operations go flat for large or small inputs.
SATURATING: frozenset[Obstacle] = frozenset({"softmax", "saturation", "relu"})


def opening_search(plan: Plan) -> FrankWolfe:
    """Return the few steps on cross-entropy with which the ensemble begins."""
    return FrankWolfe(
        steps=plan.opening_steps,
        objective=Loss("ce"),
        momentum=plan.momentum,
    )


def ascent(traits: ProblemTraits, plan: Plan, steps: int, **options: Any) -> FrankWolfe:
    """Return a Frank-Wolfe search that can cross the whole region, with a falling step size."""
    if traits.counts_pixels:
        return FrankWolfe(steps=steps + plan.hull_steps, **options)
    if traits.is_sparse:  # at eps, the oracle would keep choosing the same few features
        steps *= plan.sparse_steps
        return FrankWolfe(steps=steps, rule=Shrinking(), momentum=plan.momentum, **options)
    return FrankWolfe(steps=steps, rule=Linear(), momentum=plan.momentum, **options)


def applicable_methods(
    evidence: Evidence, plan: Plan, gradients: list[MarginMethod]
) -> list[MarginMethod]:
    """Return the best of the ``gradients``, and then the other methods that apply, cheapest first.

    Args:
        evidence: What is known of the samples.
        plan: The budgets.
        gradients: The restarts with the plain gradient and with each surrogate.
    """
    best = _best_gradient(evidence, gradients)
    kinds = frozenset[Obstacle]() if best is None else best.searches[0].surrogates
    roughness = _roughness(evidence, gradients)
    is_unmasked = evidence.has_working_surrogate or any(one.pays and one.adds for one in gradients)
    methods = [
        best,
        _untargeted(evidence, plan, kinds),
        _polish(evidence, plan, kinds, roughness),
        _long_ascent(evidence, plan, kinds),
        _rows(evidence, plan),
        _reversal(evidence, plan, kinds),
        _finite_differences(evidence, plan, is_unmasked=is_unmasked),
        _square(evidence, plan, gradients, roughness),
        _coordinates(evidence, plan),
        _rays(evidence, plan, is_unmasked=is_unmasked),
    ]
    return [method for method in methods if method is not None]


def finishing_methods(
    evidence: Evidence, plan: Plan, gradients: list[MarginMethod]
) -> list[MarginMethod]:
    """Return the methods for the closest calls that all the others have left, in their order."""
    best = _best_gradient(evidence, gradients)
    kinds = frozenset[Obstacle]() if best is None else best.searches[0].surrogates
    methods = (
        _local_search(evidence, plan, kinds, _roughness(evidence, gradients)),
        _exact_finish(evidence, plan, kinds),
    )
    return [method for method in methods if method is not None]


def _roughness(evidence: Evidence, gradients: list[MarginMethod]) -> Tensor:
    """Return what restarts gain without lifting any mask, which tells how rough the model is."""
    gauges = [method for method in gradients if method.finding == "rough"]
    if not gauges:
        return torch.zeros_like(evidence.margin)
    return typical_gain(evidence, evidence.of(gauges[-1].name).gain(0))


def unmasking_surrogates(evidence: Evidence, gradients: list[MarginMethod]) -> frozenset[Obstacle]:
    """Return the surrogates of the best of the ``gradients``, but for mere smoothing."""
    best = _best_gradient(evidence, gradients)
    return frozenset() if best is None else best.searches[0].surrogates - {"relu"}


def full_asfw_jobs(evidence: Evidence, plan: Plan, gradients: list[MarginMethod]) -> Jobs | None:
    """Return a full run of ASFW on cross-entropy for each survivor whose gap cannot be trusted.

    It is the counterpart of APGD (Croce and Hein, 2020), and no gap cuts it short. A gap is not
    trusted on a plateau, where it has promised far too much, for a suspect gradient, or where a
    surrogate shows that the model saturates. A surrogate that pays and keeps the scores' units has
    a sound gap of its own.
    """
    unmasking = [one for one in gradients if one.pays and one.finding != "rough"]
    is_restored = evidence.has_working_surrogate or (bool(unmasking) and unmasking[-1].stops_by_gap)
    saturates = any(method.adds & SATURATING for method in unmasking)
    is_masked = (evidence.suspect | saturates) & (not is_restored)
    is_misleading = evidence.plateau | is_masked | is_far_overestimated(evidence, plan)
    samples = indices(evidence.unbroken & is_misleading)
    kinds = frozenset[Obstacle]()
    if unmasking and evidence.no_gradient.any():
        kinds = unmasking[-1].searches[0].surrogates & RESTORING
    if len(samples) == 0 or not (evidence.has_gradient or kinds):
        return None
    rule = Shrinking() if evidence.traits.is_sparse else Halving(first=1.0)
    search = FrankWolfe(
        steps=plan.asfw_steps,
        rule=rule,
        objective=Loss("ce"),
        momentum=plan.momentum,
        surrogates=kinds,
    )
    return Jobs.of(search, "clean", samples, evidence.seeds[samples])


def absolute_score_jobs(evidence: Evidence, plan: Plan) -> Jobs | None:
    """Return jobs for the successes that no margin leads to, or None if there can be none.

    Such are a fallback answer for unsure samples, and a tie between saturated scores. One job
    lowers the score of the right answer, and one raises that of the best rival that wins a tie.
    """
    traits, linear, obstacles = evidence.traits, evidence.linear, frozenset(evidence.obstacles)
    has_dead_target = bool(((linear.gap == 0) & linear.margin.isfinite()).any())
    is_plain = traits.returns_logits and not obstacles & {"threshold", "choice", "head"}
    if traits.wins_ties is None or (is_plain and not has_dead_target):
        return None
    samples = indices(evidence.unbroken)
    rivals = evidence.ranked(evidence.reached.where(traits.wins_ties, torch.nan), 1)[samples, 0]
    targets = torch.cat([torch.full_like(rivals, -1), rivals])
    kinds = obstacles & BLOCKING if evidence.no_gradient.any() else frozenset()
    search = FrankWolfe(steps=plan.absolute_score_steps, objective=OwnScore(), surrogates=kinds)
    return Jobs.of(search, "clean", samples.repeat(2), evidence.seeds[samples].repeat(2), targets)


def _best_gradient(evidence: Evidence, gradients: list[MarginMethod]) -> MarginMethod | None:
    """Return the last method that pays, or else the plainest that has a gradient."""
    paying = [method for method in gradients if method.pays]
    working = [method for method in gradients if not evidence.of(method.name).no_gradient.any()]
    plainest = [method for method in working if method.finding == "rough"]
    ranking = paying or plainest or working or gradients
    return ranking[-1] if ranking else None


def _untargeted(evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle]) -> MarginMethod | None:
    """Restarts on cross-entropy with all that saturates softened, which lead off a plateau.

    A committee can be beaten by fooling each member with another class, which no one target shows.
    """
    if not evidence.plateau.any():
        return None
    kinds = (kinds & BLOCKING) | (SATURATING & frozenset(evidence.obstacles))
    search = ascent(
        evidence.traits, plan, plan.plateau_steps, objective=Loss("ce"), surrogates=kinds
    )
    return MarginMethod(
        name="untargeted",
        stage="surrogate gradient" if kinds else "random restarts",
        searches=[search] * len(plan.plateau_restarts.counts[: plan.rounds]),
        restarts=plan.plateau_restarts,
        applies=evidence.plateau,
        trial_size=plan.closest,
        reach=plan.reach,
        required_for=evidence.plateau,
        audited_rounds=plan.audited_restart_rounds,
        has_targets=False,
        pays=pays(evidence, plan, "untargeted"),
        finding="rough",
    )


def _polish(
    evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle], roughness: Tensor
) -> MarginMethod | None:
    """Short steps onwards from the best point, where a rough model still has a little to give."""
    if not (evidence.has_gradient or kinds & RESTORING):
        return None
    # These jobs do not smooth the ReLUs. Naming the kind lets them share the restarts' batches.
    kinds &= RESTORING | {"relu"}
    searches = [
        FrankWolfe(steps=steps, rule=Linear(size), momentum=plan.momentum, surrogates=kinds)
        for steps, size in plan.polishes[: plan.rounds]
    ]
    return MarginMethod(
        name="polish",
        stage="random restarts",
        searches=searches,
        applies=torch.ones_like(evidence.unbroken),
        reach=plan.continuing_reach,
        audited_rounds=0,
        continues=True,
        smoothing=0.0,
        prior=plan.carried_roughness * roughness,
        pays=pays(evidence, plan, "polish"),
        finding="rough",
    )


def _long_ascent(evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle]) -> MarginMethod | None:
    """A long run on the margin in short steps, which no gap cuts short.

    It settles on a ridge that longer steps keep crossing, and follows a slope that bends quickly.
    """
    if not (plan.long_steps and (evidence.has_gradient or kinds & RESTORING)):
        return None
    rounds = [(plan.long_steps, plan.long_step_size, plan.long_momentum)]
    if evidence.has_working_surrogate:  # long steps jump between the pieces of a model with steps
        rounds.append((plan.asfw_steps, 1.0, plan.momentum))
    elif pays(evidence, plan, "long ascent") or evidence.plateau.any():
        # The gradient turns quickly, and its mean over many steps leads further.
        rounds.append((plan.asfw_steps, plan.long_step_size, plan.longer_momentum))
    searches = [
        FrankWolfe(steps=steps, rule=Linear(size), momentum=momentum, surrogates=kinds & RESTORING)
        for steps, size, momentum in rounds
    ]
    return MarginMethod(
        name="long ascent",
        stage="long search",
        searches=searches,
        restarts=plan.restarts,
        applies=torch.ones_like(evidence.unbroken),
        # An audit measures its gain anyway, and a trial ahead of that would only add to the wait.
        trial_size=plan.closest_to_cross_check if plan.audited_bound is None else 0,
        reach=plan.reach,
        continues=True,
        smoothing=0.0,
        pays=pays(evidence, plan, "long ascent", by_shortfall=False),
        finding="rough",
    )


def _local_search(
    evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle], roughness: Tensor
) -> MarginMethod | None:
    """Iterated local search, which finishes the closest calls. It is too dear for a trial.

    It expects what the long ascent has gained, or a share of what restarts have. Where the model
    is rough, its gains come in jumps, and rounds without any say little.
    """
    if not plan.local_searches or not evidence.has_gradient or evidence.traits.counts_pixels:
        return None
    kinds = (kinds & RESTORING) | (frozenset(evidence.obstacles) & {"relu"})
    record = evidence.of("long ascent")
    is_rough = evidence.has_working_surrogate or pays(evidence, plan, "relu", by_shortfall=False)
    is_rough |= plan.audited_bound == 0  # thorough effort takes no model for smooth
    rounds = plan.local_searches if is_rough else plan.local_searches[:-1]
    hope = typical_gain(evidence, record.gain(0)).fmax(plan.carried_roughness * roughness)
    return MarginMethod(
        name="local search",
        stage="long search",
        searches=[LocalSearch(steps=steps, surrogates=kinds) for steps, _ in rounds],
        restarts=replace(plan.restarts, counts=tuple(count for _, count in rounds)),
        applies=record.has_run(0),
        audited_rounds=0,
        reach=plan.local_reach + plan.audited_local_reach * evidence.full_effort,
        continues=True,
        carried=None if is_rough else plan.carried_restarting,
        prior=hope * record.has_run(0),
        lasting_prior=hope * record.has_run(0) * is_rough,
        finding=None,
    )


def _exact_finish(
    evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle]
) -> MarginMethod | None:
    """Short steps at full precision, for the samples that lack less than rounding hides."""
    if not (evidence.traits.search_error and evidence.has_gradient):
        return None
    search = FrankWolfe(
        steps=plan.finishing_steps,
        rule=Linear(plan.finishing_step_size),
        momentum=plan.long_momentum,
        surrogates=kinds & RESTORING,
        is_exact=True,
    )
    return MarginMethod(
        name="exact finish",
        stage="long search",
        searches=[search],
        applies=torch.zeros_like(evidence.unbroken),
        required_for=evidence.margin > -evidence.traits.search_error,
        reach=plan.reach,
        continues=True,
        smoothing=0.0,
    )


def _rows(evidence: Evidence, plan: Plan) -> MarginMethod | None:
    """Random allowed rows of a table, for the changes that pay only together."""
    if not evidence.traits.has_ties:
        return None
    from fw_plugins.tables import RowMoves

    every = torch.ones_like(evidence.unbroken)
    return MarginMethod(
        name="rows",
        stage="table search",
        searches=[
            RowMoves(steps=steps, width=width) for steps, width in plan.row_moves[: plan.rounds]
        ],
        applies=every,
        required_for=every,
        reach=plan.continuing_reach,
        has_targets=False,
        continues=True,
        finding=None,
    )


def _reversal(evidence: Evidence, plan: Plan, kinds: frozenset[Obstacle]) -> MarginMethod | None:
    """Steps against the gradient. Where they pay, a defence has turned it round."""
    if not evidence.has_gradient:
        return None
    is_reversed = pays(evidence, plan, "reversal")
    steps = plan.restart_steps if is_reversed else plan.reversal_steps
    search = ascent(evidence.traits, plan, steps, objective=Reversed(), surrogates=kinds & {"relu"})
    return MarginMethod(
        name="reversal",
        stage="reversed gradient",
        searches=[search] * len(plan.restarts.counts[: plan.rounds]),
        applies=~evidence.no_gradient,
        trial_size=plan.closest,
        reach=plan.reach,
        required_for=torch.ones_like(evidence.unbroken) if is_reversed else None,
        pays=is_reversed,
        stops_by_gap=False,
        leaves_promise=False,
    )


def _finite_differences(
    evidence: Evidence, plan: Plan, *, is_unmasked: bool
) -> MarginMethod | None:
    """A gradient that is measured across the whole ball, for where autograd's is in doubt."""
    if evidence.has_working_surrogate and "choice" in evidence.obstacles:
        return None  # the scores of a choice are flat, and the surrogate has a gradient
    traits, is_paying = evidence.traits, pays(evidence, plan, "differences")
    # Where both ends of a difference get the same random numbers, one draw is enough.
    draws = 1 if traits.obeys_seeds else traits.draws
    shape, sizes = torch.Size(traits.shape), plan.difference_blocks
    is_cross_check = evidence.has_working_surrogate or not evidence.suspect.any()
    if is_cross_check and not is_paying:
        sizes = sizes[:1]  # it has only confirmed a gradient that was not in doubt
    return MarginMethod(
        name="differences",
        stage="finite differences",
        searches=[FiniteDifferences.over(shape, size // draws) for size in sizes],
        applies=evidence.unchecked_or_suspect | is_paying,
        trial_size=plan.closest_to_cross_check if is_unmasked else plan.closest,
        reach=plan.continuing_reach,
        continues=True,
        pays=is_paying,
    )


def _square(
    evidence: Evidence, plan: Plan, gradients: list[MarginMethod], roughness: Tensor
) -> MarginMethod:
    """Random search from the best point, which finds the narrow peaks of a rough model.

    Its gains come late and in jumps. So on a rough sample it keeps its prior through rounds without
    gain, until the chunk has spent many queries.
    """
    record, findings = evidence.of("square"), {one.finding for one in gradients if one.pays}
    is_paying, rounds = pays(evidence, plan, "square"), plan.rounds
    is_rough = is_surprising(evidence, plan) | ("rough" in findings)
    is_in_doubt = bool(evidence.unchecked_or_suspect.any())
    is_mostly_rough = (is_rough | evidence.plateau)[evidence.unbroken].float().mean() > 0.5
    if evidence.has_working_surrogate:
        rounds = 1
    elif evidence.traits.counts_pixels and not is_in_doubt:
        rounds = min(rounds, plan.pixel_square_rounds)
    elif not (findings or is_paying or is_in_doubt or is_mostly_rough):
        rounds = min(rounds, plan.smooth_square_rounds)
    searches = [Square(steps=steps, width=width) for steps, width in plan.squares[:rounds]]
    queries = sum(
        int(record.has_run(number).sum()) * search.steps * search.width
        for number, search in enumerate(searches)
    )
    prior = hope = plan.carried_roughness * roughness * ~evidence.suspect
    if "misleading gradient" not in findings:  # no mask explains what outdid the gaps
        hope = prior.fmax(plan.carried_roughness * surprise(evidence) * ~evidence.suspect)
    return MarginMethod(
        name="square",
        stage="square search",
        searches=searches,
        applies=torch.ones_like(evidence.unbroken),
        trial_size=plan.closest,
        reach=plan.continuing_reach,
        continues=True,
        prior=prior * is_rough,
        lasting_prior=hope * is_rough * plan.prior_queries / (plan.prior_queries + queries),
        pays=is_paying,
        finding="rough",
    )


def _coordinates(evidence: Evidence, plan: Plan) -> MarginMethod | None:
    """Random moves of a few features, for a table whose model has no gradient."""
    if evidence.has_gradient or len(evidence.traits.shape) > 1:
        return None
    budgets, every = plan.coordinates[: plan.rounds], torch.ones_like(evidence.unbroken)
    return MarginMethod(
        name="coordinates",
        stage="coordinate search",
        searches=[Coordinates(steps=steps, width=width) for steps, width in budgets],
        applies=every,
        trial_size=plan.closest,
        reach=plan.continuing_reach,
        required_for=~evidence.responsive,  # the table search has followed the others' slopes
        continues=True,
        pays=pays(evidence, plan, "coordinates"),
    )


def _rays(evidence: Evidence, plan: Plan, *, is_unmasked: bool) -> MarginMethod | None:
    """A search that reads only the decision, for scores that are flat or made to mislead.

    Flat scores show no gain to measure, so every such sample gets it. Where all that were measured
    are flat, so are the rest, unless a surrogate has found a way through.
    """
    if evidence.has_working_surrogate:
        return None
    is_flat, measured = evidence.unmoved, evidence.of("differences").has_run(0)
    if not is_unmasked and measured.any() and evidence.flat[measured].all():
        is_flat = is_flat | (evidence.no_gradient & (evidence.margin == evidence.clean_margin))
    search = Pruning if evidence.traits.counts_pixels else Rays
    return MarginMethod(
        name="rays",
        stage="label-only search",
        searches=[search(steps=plan.ray_steps // evidence.traits.draws)],
        applies=is_flat | pays(evidence, plan, "reversal"),
        required_for=is_flat,
        trial_size=plan.closest,
        reach=plan.reach,
        pays=pays(evidence, plan, "rays"),
    )
