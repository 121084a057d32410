"""Every budget and threshold of the ensemble. An effort is a plan."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from fw_plugins.problem.goals import Goal

Effort = Literal["quick", "standard", "thorough", "reference"]


@dataclass(frozen=True, kw_only=True)
class Restarts:
    """How a method restarts: first from the clean input, and then from random vertices."""

    counts: tuple[int, ...]
    """The number of restarts for a sample in each round, which run side by side."""
    smoothing: tuple[float, float]
    """The range from which a random restart draws the first width of its surrogates."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The numbers that the stages go by.

    Gains and margins are in the model's own units, so no threshold is a number of logits.
    """

    # The cheap stages.
    precision: torch.dtype | None = None
    """The precision of their model calls. None is the model's own."""
    momentum: float = 0.25
    opening_steps: int = 3
    opening_slack: float = 4.0
    """A sample that lacks this many times its gap skips the rest of the opening steps."""
    pair_steps: int = 10
    """The steps for one pair of sample and target."""
    sparse_steps: int = 3
    """A sparse region gets this many times the steps, since most are spent in wider ones."""
    hull_steps: int = 18
    """A region that limits which pixels change gets this many more, for the same reason."""

    # Which targets are tried.
    targets: int = 9
    """The number of targets whose gradients one round takes for a sample."""
    likeliest_targets: int = 3
    """So many of them are chosen by their margins alone."""
    screening_moves: int = 8
    """With more targets than that, this many random moves show how steep each is."""
    screening_error: float = 1.5
    """A target is spared its gradient if it stays out of reach even when this much steeper."""
    target_rounds: int = 4
    subsets: int = 128
    """For a goal that needs several targets at once, the most sets to try on a sample."""

    # How far a gap is trusted.
    least_slack: float = 2.0
    """A job ends once ``margin + slack * gap < 0``. The slack is at least this."""
    slack_headroom: float = 1.5
    """It is also at least this multiple of the most by which a gap has been outdone."""
    later_slack: float = 4.0
    """The least slack of the dearer methods, on all but a sample's best target."""
    forecast_error: float = 0.12
    """A gradient is suspect if it misses this share of both a short and a long move's effect."""

    # How far a method spreads.
    rounds: int = 6
    """The most rounds of each method. Every round costs about twice the one before."""
    randomised_rounds: int = 3
    closest: int = 6
    """So many of the closest calls meet every method, whatever it yields."""
    closest_to_cross_check: int = 3
    """Once a surrogate pays, only so many meet finite differences, the dearest to try. At least
    so many meet a patch in every place."""
    place_share: float = 0.3
    """At least this share of the survivors meet a patch in every place. With 0, none does."""
    reach: float = 6.0
    """A method goes to the samples that lack less than this many of its typical gains. For gains
    with an exponential tail, that misses 1 break in 5,000."""
    continuing_reach: float = 12.0
    """The same for a method that goes on from the best point, whose rounds add up."""
    place_reach: float = 3.0
    """The same for trying every place of a patch, which costs as much as all the restarts."""
    reach_per_round: float = 1 / 12
    """Twice the cost needs twice the chance, which with that tail takes this share of the reach."""
    carried_restarting: float = 0.15
    """A round without gain does not rule out a jump, so the next still expects this share."""
    carried_continuing: float = 0.7
    """The same for a method that goes on from the best point."""
    carried_roughness: float = 0.12
    """The methods that go on from the best point expect this share of what restarts gained."""
    prior_queries: int = 4000
    """On a rough sample Square keeps that hope, until about so many queries have told otherwise."""
    telling_gain: float = 0.1
    """A method pays if it gains this share of what the gaps promised."""
    telling_shortfall: float = 0.25
    """It also pays if it gains this share of what the survivors lack."""

    # Each method's rounds.
    restart_steps: int = 16
    restarts: Restarts = Restarts(counts=(1, 2, 8), smoothing=(0.05, 0.4))
    plateau_restarts: Restarts = Restarts(counts=(1, 4, 8), smoothing=(0.03, 0.1))
    """Leaving a plateau is a matter of the start, and wide surrogates make all starts end alike."""
    polishes: tuple[tuple[int, float], ...] = ((16, 0.25),) * 3
    """Each round's steps and first step size."""
    plateau_steps: int = 32
    asfw_steps: int = 100
    absolute_score_steps: int = 5
    reversal_steps: int = 5
    squares: tuple[tuple[int, int], ...] = ((3, 16), (8, 16), (8, 32), (16, 32), (32, 32), (64, 32))
    """Each round's steps, and its queries in one step."""
    pixel_square_rounds: int = 2
    """Where pixels are counted, later rounds gain less than restarts with a sound gradient do."""
    smooth_square_rounds: int = 4
    """Where nothing has outdone the plain gradient, even the closest call gets only so many."""
    coordinates: tuple[tuple[int, int], ...] = ((64, 64), (64, 128))
    difference_blocks: tuple[int, ...] = (192, 3072, 3072, 3072)
    ray_steps: int = 4000

    # The audit.
    audited: int = 8
    audited_share: float = 0.05
    """A random sample of a chunk's survivors gets the full effort: the larger of these two."""
    audited_bound: float | None = 0.05
    """The first chunk may be all the data, so enough is drawn to bound ``could_fall`` by this."""
    most_audited_for_bound: int = 24
    """That takes no more samples than this, which bound it by an eighth of the robust accuracy."""
    audited_restart_rounds: int = 2
    checks_distances: bool = True
    """The ensemble attacks below every smallest perturbation, and not only the suspect ones."""

    def without_audit(self) -> "Plan":
        """Return this plan with no sample drawn for the full effort."""
        return replace(self, audited=0, audited_share=0.0, audited_bound=None)


PLANS: dict[str, Plan] = {
    "quick": Plan(rounds=1, ray_steps=500, place_share=0.0, checks_distances=False).without_audit(),
    "standard": Plan(),
    "thorough": Plan(audited_share=1.0),
    "reference": Plan(),
}


def plan_for(
    effort: Effort, precision: torch.dtype | None, goal: Goal, *, randomised: bool
) -> Plan:
    """Return an effort's plan, adapted to the goal and to a model that is randomised."""
    plan = replace(PLANS[effort], precision=precision)
    if randomised:
        plan = replace(plan, rounds=min(plan.rounds, plan.randomised_rounds))
    if goal.is_joint:  # balancing several conditions takes longer than raising one
        polishes = (64, 0.25), (128, 0.06), (128, 0.06)
        plan = replace(plan, restart_steps=64, polishes=polishes)
    return replace(plan, targets=plan.targets + goal.needed - 1)
