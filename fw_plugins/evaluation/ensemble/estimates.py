"""What the evidence says about how far a gap can be trusted, and about what a method will gain."""

import torch
from torch import Tensor

from fw_plugins.engine.jobs import Outcome
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.models.model import saturates_last
from fw_plugins.search.search import Jobs

# Fewer survivors than this have no typical shortfall.
FEWEST_TO_COMPARE = 10


def slack(evidence: Evidence, plan: Plan) -> Tensor:
    """Return how many times its gap each sample may be expected to gain, at the most.

    It follows the gap's record on the sample itself, and on all but the oddest twentieth of its
    chunk.
    """
    if evidence.traits.is_curved:
        return torch.full_like(evidence.margin, torch.inf)
    linear = evidence.linear
    own = ((evidence.reached - linear.margin) / linear.gap).nan_to_num(0, 0, 0).amax(1)
    usual = own.where(own > 0, torch.nan).nanquantile(0.95)
    return (plan.slack_headroom * own.fmax(usual)).clamp_min(plan.least_slack)


def closeness(evidence: Evidence) -> Tensor:
    """Return each target's steepness over its shortfall, which needs no gradient.

    A low margin alone rules out no target, since a steep one can make up a great deal.
    """
    own = evidence.linear.steepness
    usual = own.nanmedian(1, keepdim=True).values
    # A few moves can miss a steep target by chance, but the chunk's other samples will not.
    pooled = (own / usual).nan_to_num(torch.nan, torch.nan).square().nanmean(0).sqrt() * usual
    shortfall = -evidence.linear.clean
    return own.fmax(pooled) / shortfall.clamp_min(torch.finfo(own.dtype).tiny)


def likely_targets(evidence: Evidence, plan: Plan) -> Tensor:
    """Return the ``[samples, count]`` targets that the later methods aim at, the best first.

    Where the gaps are suspect, the random moves say which of many targets are worth it.
    """
    estimate = evidence.estimate
    highest = evidence.ranked(estimate, plan.likeliest_targets)
    close = closeness(evidence).scatter(1, highest, torch.inf)
    is_worthy = evidence.mask_of(evidence.ranked(close, plan.targets)) | ~evidence.suspect[:, None]
    return evidence.ranked(estimate.where(is_worthy, torch.nan), plan.targets)


def surprise(evidence: Evidence) -> Tensor:
    """Return the most by which any of a sample's targets has outdone its first gap."""
    linear = evidence.linear
    return (evidence.reached - linear.margin - linear.gap).nan_to_num(0, 0, 0).amax(1)


def record_promises(evidence: Evidence, jobs: Jobs, outcome: Outcome) -> None:
    """Record what the gap still promised to each job that it cut short. Others leave no promise."""
    promise = outcome.margins.gather(1, jobs.target)[:, 0].float() + outcome.measures.gap.float()
    is_open = (outcome.steps < jobs.search.steps) & (promise < 0)
    evidence.promised[jobs.sample, jobs.target[:, 0]] = promise.where(is_open, torch.nan)


def is_surprising(evidence: Evidence, plan: Plan) -> Tensor:
    """Return a mask of the samples that have gained clearly more than their gaps promised."""
    return surprise(evidence) > plan.telling_gain * evidence.linear.gap.nan_to_num(0).amax(1)


def unkept_promises(evidence: Evidence, share: float = torch.inf) -> Tensor:
    """Return a mask of the targets whose sound gradient promised a break that did not come.

    Args:
        evidence: What is known of the samples.
        share: Count only the targets that gained less than this share of their gap.
    """
    # A goal with several conditions may be out of reach though each of them alone is not.
    if evidence.traits.is_joint or evidence.traits.is_curved:
        return torch.zeros_like(evidence.attacked)
    linear = evidence.linear
    is_promised = evidence.attacked & (linear.margin + linear.gap > 0)
    fell_short = evidence.reached - linear.margin < share * linear.gap
    return is_promised & fell_short & _is_searched(evidence)[:, None]


def is_far_overestimated(evidence: Evidence, plan: Plan) -> Tensor:
    """Return a mask of the samples that were promised a break, and gained under half of the gap."""
    return unkept_promises(evidence, 1 / plan.least_slack).any(1)


def on_plateau(evidence: Evidence, plan: Plan) -> Tensor:
    """Return a mask of the samples whose margins have levelled off.

    That happens when one member of a committee is fooled and the rest are sure. Gains are zero on a
    plateau however near its edge is, so they cannot say where to stop.

    In a model that saturates after its last layer, one unkept promise shows a plateau. In any
    other, a few such samples show only a deep network's curvature. But where a third of the
    searched ones have missed one promise by far, or several clearly, all samples count.
    """
    own = unkept_promises(evidence).any(1) & saturates_last(evidence.obstacles)
    missed_several = unkept_promises(evidence, 1 - plan.telling_gain).sum(1) > 1
    signs = own | missed_several | is_far_overestimated(evidence, plan)
    return own | (~evidence.suspect & (signs.sum() > _is_searched(evidence).sum() / 3))


def _is_searched(evidence: Evidence) -> Tensor:
    return evidence.attacked.any(1) & (evidence.margin <= 0) & ~evidence.suspect


def typical_gain(evidence: Evidence, gains: Tensor) -> Tensor:
    """Return each sample's own gain, or that of the samples like it, whichever is more.

    So a chunk can only add to a sample's effort. The suspect samples are one kind, and the rest
    another.
    """
    suspect = evidence.suspect
    alike = _root_mean_square(gains[suspect]).where(suspect, _root_mean_square(gains[~suspect]))
    return gains.fmax(alike)


def pays(evidence: Evidence, plan: Plan, method: str, *, by_shortfall: bool = True) -> bool:
    """Return whether a method's first round found much that the plain gradient did not promise.

    Args:
        evidence: What is known of the samples.
        plan: The thresholds.
        method: The method's name.
        by_shortfall: Also count a gain that is large beside what the survivors lack. Saturated
            scores make every gap huge, so that no gain is large beside a gap.
    """
    gains = evidence.of(method).gain(0)
    if not (gains > 0).any():
        return False
    if (gains[evidence.no_gradient] > 0).any():
        return True
    gain, gap = _root_mean_square(gains), evidence.linear.gap
    promised = gap.where(gap > 0, torch.nan).nanmedian()
    # A shattered gradient promises far more than it delivers, and would dwarf any gain.
    delivered = (evidence.best_estimate - evidence.clean_margin)[evidence.unbroken].nanmedian()
    promised = promised.minimum((plan.least_slack * delivered).nan_to_num(torch.inf))
    if gain > plan.telling_gain * promised:
        return True
    shortfalls = -evidence.margin[evidence.unbroken]
    if not by_shortfall or len(shortfalls) < FEWEST_TO_COMPARE:
        return False
    return bool(gain > plan.telling_shortfall * shortfalls.median())


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().nanmean().sqrt().nan_to_num(0.0)
