"""The audit: a random sample of the survivors gets the full effort, however safe it looks."""

import math

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.evaluation.ensemble.evidence import AuditRecord, Evidence, highest_among
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.schedule import schedule
from fw_plugins.evaluation.ensemble.stage import Stage, once
from fw_plugins.evaluation.ensemble.surrogates import attack_through_guides, ensemble_methods
from fw_plugins.evaluation.result.confidence import Audit

# The key that sets the audit's random numbers apart from those of the searches.
DRAW = -4
# The chance with which ``could_fall`` may be too small.
RISK = 0.05


@once
def audit(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Give the full effort to a random sample of the survivors, and to more if one breaks."""
    if evidence.audit is None:
        survivors = evidence.unbroken.clone()
        count = sample_size(int(survivors.sum()), len(survivors), plan)
        drawn = highest_among(derive(evidence.seeds, DRAW), survivors, count)
        evidence.audit = AuditRecord(
            survivors=survivors, drawn=drawn, shortfall=-evidence.best_estimate
        )
        # On a plateau no gain can say who is safe. An effort without an audit spares them too.
        evidence.full_effort |= drawn | (evidence.plateau & (count > 0))
    while True:
        yield from attack_through_guides(evidence, plan)
        yield from schedule(evidence, plan, ensemble_methods)
        further = _put_in_doubt(evidence, evidence.audit, plan) & ~evidence.full_effort
        if not further.any():
            return
        evidence.full_effort |= further


def _put_in_doubt(evidence: Evidence, record: AuditRecord, plan: Plan) -> Tensor:
    """Return the survivors that need the full effort too, given the breaks since the draw.

    A close call that breaks speaks only for those that lack a few times as much. Any other break
    shows that the estimates cannot be trusted, and speaks for all.
    """
    if not (record.drawn & ~evidence.unbroken).any():
        return torch.zeros_like(evidence.unbroken)
    broken = record.survivors & ~evidence.unbroken
    reach = plan.reach * record.shortfall[broken].max()
    were_close_calls = 0 < reach < record.shortfall[record.survivors].median()
    if were_close_calls and not (evidence.suspect | evidence.plateau).any():
        return evidence.unbroken & ~(record.shortfall > reach)
    return evidence.unbroken


def sample_size(survivors: int, samples: int, plan: Plan) -> int:
    """Return how many of the ``survivors`` among a chunk's ``samples`` the audit draws.

    If each is drawn with the chance p and none breaks, m more could break only with the chance
    ``(1 - p) ** m``. So the bound is a number of samples of the whole run, and the larger the run,
    the smaller is the share that each of its chunks needs to draw.
    """
    if plan.audited_bound is None or plan.audited_bound == 0:
        return 0 if plan.audited_bound is None else survivors
    run = max(plan.run_samples, samples)
    growth = math.sqrt(max(run / plan.audited_run, 1))
    chance = 1 - math.pow(RISK, 1 / (math.floor(plan.audited_bound * run / growth) + 1))
    fewest, most = (count * growth * samples / run for count in plan.audited)
    return math.ceil(max(min(chance * survivors, most), fewest))


def audit_counts(evidence: Evidence, *, is_rough: bool = False) -> Audit:
    """Return the counts from which ``could_fall`` follows.

    Args:
        evidence: What is known of the samples.
        is_rough: Whether the loss surface was found rough, so that random starts matter.
    """
    spared = int((evidence.unbroken & ~evidence.full_effort).sum())
    if (record := evidence.audit) is None:
        return Audit(survivors=spared, sampled=0, broken=0, spared=spared)
    erratic = (evidence.plateau | is_rough) & record.survivors & evidence.full_effort
    return Audit(
        survivors=int(record.survivors.sum()),
        sampled=int(record.drawn.sum()),
        broken=int((record.drawn & ~evidence.unbroken).sum()),
        spared=spared,
        erratic=int((erratic & evidence.unbroken).sum()),
        erratic_broken=int((erratic & ~evidence.unbroken).sum()),
    )
