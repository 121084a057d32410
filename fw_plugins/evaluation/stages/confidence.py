"""Successes that no margin leads to: a fallback class for unsure samples, or a saturated tie."""

import torch

from fw_plugins.core.rows import indices
from fw_plugins.evaluation.known import Known, Round
from fw_plugins.evaluation.plan import Plan
from fw_plugins.models.bpda.rules import CUTS
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs


def confidence(known: Known, plan: Plan) -> Round | None:
    """Lower the label's own score, and raise that of the best class that would win a tie."""
    obstacles = frozenset(known.obstacles or ())
    has_dead_class = (known.gap == 0) & known.lead.isfinite()
    is_plain = known.returns_logits and not obstacles & {"threshold", "head"}
    samples = indices(known.standing & ~known.flags("confidence"))
    if len(samples) == 0 or (is_plain and not has_dead_class.any()):
        return None
    is_earlier = torch.arange(known.leads.shape[1], device="cpu") < known.labels[:, None]
    earlier = known.ranked(known.leads.where(is_earlier, torch.nan), 1)[samples, 0]
    targets = torch.cat([torch.full_like(earlier, -1), earlier])
    kinds = obstacles & CUTS if known.blind.any() else frozenset()
    search = FrankWolfe(steps=plan.confidence_steps, absolute=True, surrogates=kinds)
    jobs = Jobs.of(search, "clean", samples.repeat(2), known.seeds[samples].repeat(2), targets)
    return Round("restarts", jobs, lambda known, found: known.with_flags("confidence", samples))
