"""The methods that restart a gradient search: one plain, and one for each kind of surrogate.

A surrogate gives an operation a smooth backward pass (BPDA, Athalye et al., 2018).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins import bpda
from fw_plugins.core.devices import upload
from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.ensemble.estimates import pays, surprise
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.methods import applicable_methods, ascent, finishing_methods
from fw_plugins.evaluation.ensemble.places import place_methods
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.reach import MarginMethod
from fw_plugins.evaluation.ensemble.schedule import Method
from fw_plugins.evaluation.ensemble.stage import Stage, call, once
from fw_plugins.models.model import BLOCKING, DISCRETE, Model, Obstacle
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.blocks import random_direction
from fw_plugins.search.search import SMOOTHING

# The two guides of a relaxed search: the model with its steps relaxed, and the user's surrogate.
RELAXED, SURROGATE = "relaxed", "surrogate"


# A model with one of these has a step, or may hide one.
WORTH_A_LOOK: frozenset[Obstacle] = DISCRETE | {"detach", "function", "preprocessing"}


# Under these surrogates a gradient has other units than the scores, and so its gap says nothing.
RESCALING: frozenset[Obstacle] = frozenset({"preprocessing", "softmax", "head", "saturation"})
# A model may branch, so this many suspect samples and as many others are traced through it.
TRACED = 2


@dataclass(frozen=True)
class Entry:
    """One trial of surrogates."""

    name: str
    kinds: frozenset[Obstacle]
    """It is tried if the model has any of these, and adds those that the model has."""
    needs: frozenset[Obstacle] = frozenset()
    """Further kinds that it turns on, if the model has them."""
    lifts_mask: bool = True
    """If it pays, the model masks its gradient. Otherwise the model is only rough."""
    tries_every_target: bool = False
    unless_paying: tuple[str, ...] = ()
    """It is left out once one of these entries pays."""
    smoothing: float = SMOOTHING
    """The first width of its surrogates."""


PLAIN = Entry("restarts", frozenset(), lifts_mask=False)
# In the order in which they are tried.
ENTRIES = (
    Entry("cuts", BLOCKING),
    Entry("softmax", frozenset({"softmax"})),
    # A defence that adapts to its input first looks at it outside autograd, and that look counts.
    Entry("head", frozenset({"head"}), needs=frozenset({"detach"}), tries_every_target=True),
    Entry("saturation", frozenset({"saturation"})),
    # Skipping the preprocessing is the cruder way to a gradient, for where the others fail.
    Entry("preprocessing", frozenset({"preprocessing"}), unless_paying=("cuts", "saturation")),
    Entry("relu", frozenset({"relu"}), lifts_mask=False),
)
# A region with a budget can spend it all on a few features. That reaches units that are far from
# active, for any target, so on a rough model these are tried too.
WIDE = Entry(
    "wide relu", frozenset({"relu"}), lifts_mask=False, tries_every_target=True, smoothing=0.5
)


@once
def find_obstacles(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Record which of the model's operations have a surrogate gradient."""
    suspect = evidence.suspect
    samples = indices(evidence.closest(suspect, TRACED) | evidence.closest(~suspect, TRACED))

    def trace(model: Model, problem: Problem, verifier: Verifier) -> list[Obstacle]:
        other = _random_vertex(problem, samples[:1], evidence.seeds[samples[:1]])
        examples = upload(select(verifier.examples, samples), model.device)
        return sorted(bpda.obstacles(model, torch.cat([examples, other])))

    evidence.obstacles = yield from call("targeted", trace)


def attack_through_guides(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Follow the user's surrogate if there is one, and then the relaxed model if it has steps."""
    if evidence.traits.has_surrogate:
        yield from bpda.follow_guide(evidence, plan, SURROGATE)
    if WORTH_A_LOOK & set(evidence.obstacles):
        yield from bpda.follow_guide(evidence, plan, RELAXED)


def seen_through(evidence: Evidence) -> dict[Obstacle, int]:
    """Return the obstacles that the relaxed model got past, each with the samples it attacked."""
    if RELAXED not in evidence.guided or not bpda.is_trusted(evidence, RELAXED):
        return {}
    present = frozenset(evidence.obstacles)
    count = int(evidence.guided[RELAXED].attempts.any(1).sum())
    return dict.fromkeys(sorted(present & WORTH_A_LOOK & BLOCKING or present & WORTH_A_LOOK), count)


def gradient_methods(evidence: Evidence, plan: Plan) -> list[MarginMethod]:
    """Return the restarts with each surrogate that applies. Each keeps the earlier that paid."""
    present = frozenset(evidence.obstacles)
    if not evidence.no_gradient.any():
        present -= {"singularity"}
    methods: list[MarginMethod] = []
    kept = frozenset[Obstacle]()
    for entry in _entries(evidence, plan, present):
        kinds = kept | (present & (entry.kinds | entry.needs))
        search = ascent(evidence.traits, plan, plan.restart_steps, surrogates=kinds)
        method = MarginMethod(
            name=entry.name,
            stage="surrogate gradient" if kinds else "random restarts",
            searches=[search] * len(plan.restarts.counts[: plan.rounds]),
            applies=torch.ones_like(evidence.unbroken),
            trial_size=plan.closest,
            reach=plan.reach,
            required_for=evidence.suspect,
            audited_rounds=plan.audited_restart_rounds,
            prior=surprise(evidence),
            # Smoothed ReLUs gain a little on every network, which close calls would make look much.
            pays=pays(evidence, plan, entry.name, by_shortfall="relu" not in entry.kinds),
            finding="misleading gradient" if entry.lifts_mask else "rough",
            adds=present & entry.kinds if entry.lifts_mask else frozenset(),
            tries_every_target=entry.tries_every_target,
            stops_by_gap=not kinds & RESCALING,
            # Smoothed ReLUs shorten the gradient, so the plain gap tells sooner what is in reach.
            trusts_first_gap=kinds == {"relu"} and entry is not WIDE,
            smoothing=entry.smoothing,
        )
        methods.append(method)
        # Two masks in a row hide the gradient until both are lifted.
        if method.pays or evidence.of(entry.name).no_gradient.any():
            kept = kinds
    return methods


def ensemble_methods(evidence: Evidence, plan: Plan) -> Iterator[Sequence[Method]]:
    """Yield the ensemble's dearer methods, in the groups in which they run."""
    gradients = gradient_methods(evidence, plan)
    methods = applicable_methods(evidence, plan, gradients)
    # The surrogates are tried one at a time. One that pays spreads before the next is tried, which
    # then shows only what it adds. Whatever goes on from the best point waits for them.
    for one in gradients:
        spreads = one.pays or one in methods
        required_for = one.required_for if spreads else None
        first = replace(one, searches=one.searches[:1], audited_rounds=1, aims_further=False)
        yield [replace(first, spreads=spreads, required_for=required_for)]

    if evidence.unchecked_or_suspect.any():  # a search without gradients can be dear on those
        yield [one for one in methods if one.has_gradient]
        yield from ([one] for one in methods if not one.has_gradient)
    else:
        yield methods
    yield place_methods(evidence, plan)
    yield from ([one] for one in finishing_methods(evidence, plan, gradients))


def _entries(evidence: Evidence, plan: Plan, present: frozenset[Obstacle]) -> list[Entry]:
    entries = [
        entry
        for entry in ENTRIES
        if entry.kinds & present
        and not any(pays(evidence, plan, other) for other in entry.unless_paying)
    ]
    if evidence.traits.has_budget and pays(evidence, plan, "relu", by_shortfall=False):
        entries.append(WIDE)
    # The plain gradient sets the mark for the others. Smoothed ReLUs fade into it, and need none.
    only_smooths = bool(entries) and not any(
        entry.lifts_mask or evidence.of(entry.name).no_gradient.any() for entry in entries
    )
    if only_smooths or evidence.no_gradient[evidence.unbroken].all():
        return entries
    return [PLAIN, *entries]


def _random_vertex(problem: Problem, samples: Tensor, seeds: Tensor) -> Tensor:
    near = problem.feasible.batch(samples)
    direction = random_direction(near.space.shape, seeds, near.space.device).to(near.clean)
    return near.inputs(near.region.farthest(direction), exact=True)
