"""Every budget and threshold of the ensemble. An effort is a plan."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from fw_plugins.problem.goals import Goal, ReachClass

Effort = Literal["quick", "standard", "thorough", "reference"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Gains and margins are in the model's own units, so no threshold is a number of logits."""

    precision: torch.dtype | None = None
    """For the opening and the pairs."""
    momentum: float = 0.25
    opening_steps: int = 3
    opening_slack: float = 4.0
    """A sample that lacks this many times its gap goes straight on to the next stage."""
    pair_steps: int = 10
    l1_steps: int = 3
    """L1 gets this many times the steps, since most are spent in wider balls."""

    targets: int = 9
    """The target classes whose gradients one round takes for a sample."""
    likeliest_targets: int = 3
    """Those of them that go by their logits alone."""
    screening_moves: int = 8
    """With more classes than targets, this many random moves show how steep each class is."""
    screening_error: float = 1.5
    """A class is spared its gradient if it stays behind even when this much steeper."""
    target_rounds: int = 4
    subsets: int = 128
    """For a top-k goal, the most sets of k targets to try on a sample."""

    least_slack: float = 2.0
    """A pair is dropped once ``lead + slack * gap < 0``. The slack is at least this,"""
    slack_headroom: float = 1.5
    """and this multiple of the most by which the sample, or its chunk, has outdone a gap."""
    later_slack: float = 4.0
    """The same for the later searches, on all but a sample's closest target."""
    forecast_error: float = 0.12
    """A gradient is suspect if it misses this share of both a short and a long move's effect."""

    rounds: int = 6
    """At most, of each later search. Every round has twice the budget of the one before."""
    randomised_rounds: int = 3
    closest: int = 6
    """The floor: so many close calls meet every search, whatever its yield."""
    reach: float = 6.0
    """A search goes to the samples that are within this many of its typical gains of falling. For
    gains with an exponential tail, that misses 1 in 5,000."""
    continuing_reach: float = 12.0
    """The same for a search that goes on from the best point, whose rounds add up."""
    reach_per_round: float = 1 / 12
    """Twice the cost needs twice the chance, which with that tail takes this share of the reach."""
    carried_restarting: float = 0.15
    carried_continuing: float = 0.7
    """A barren round does not rule out a jump, so the next still expects this share of its gain."""
    carried_roughness: float = 0.12
    """The searches that go on expect this share of what the first restart gained."""
    prior_queries: int = 4000
    """On a rough sample Square keeps that hope, until about so many queries have told otherwise."""

    restart_steps: int = 16
    restarts: tuple[int, ...] = (1, 2, 8)
    """For a sample in each round, side by side."""
    restart_smoothing: tuple[float, float] = (0.05, 0.4)
    polishes: tuple[tuple[int, float], ...] = ((16, 0.25),) * 3
    """Each round's steps and first step size."""
    confidence_steps: int = 5
    reversal_steps: int = 5
    squares: tuple[tuple[int, int], ...] = ((3, 16), (8, 16), (8, 32), (16, 32), (32, 32), (64, 32))
    """Each round's steps and width."""
    coordinates: tuple[tuple[int, int], ...] = ((64, 64), (64, 128))
    difference_blocks: tuple[int, ...] = (192, 3072, 3072, 3072)
    ray_steps: int = 4000

    audited: int = 8
    audited_share: float = 0.05
    """A random sample of a chunk's survivors gets the full effort: the larger of the two."""
    audited_restart_rounds: int = 2

    telling_gain: float = 0.1
    telling_deficit: float = 0.25
    """A search is named in a finding if it adds this share of what the gaps promised, or of what
    the survivors lacked."""


PLANS: dict[str, Plan] = {
    "quick": Plan(rounds=1, ray_steps=500, audited=0, audited_share=0.0),
    "standard": Plan(),
    "thorough": Plan(audited_share=1.0),
    "reference": Plan(),
}


def plan_for(
    effort: Effort, precision: torch.dtype | None, goal: Goal, *, randomised: bool
) -> Plan:
    plan = replace(PLANS[effort], precision=precision)
    if randomised:
        plan = replace(plan, rounds=min(plan.rounds, plan.randomised_rounds))
    if goal.is_joint:  # balancing several conditions takes longer than raising one
        polishes = (64, 0.25), (128, 0.06), (128, 0.06)
        plan = replace(plan, restart_steps=64, polishes=polishes)
    if isinstance(goal, ReachClass):
        return replace(plan, targets=1, likeliest_targets=1)
    return replace(plan, targets=plan.targets + goal.needed - 1)
