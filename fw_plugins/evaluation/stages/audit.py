"""How sure the figure is: a random sample of the survivors gets the full effort."""

import math
from dataclasses import replace

from fw_plugins.core.random import derive
from fw_plugins.evaluation.known import Known, Round, highest
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.result import Audit


def audit(known: Known, plan: Plan) -> Round | None:
    """Choose the sample, which the escalation then serves. If any of it falls, choose everyone."""
    if "survivors" not in known.tables:
        count = max(plan.audited, math.ceil(plan.audited_share * int(known.standing.sum())))
        audited = highest(derive(known.seeds, -4), known.standing, count)
        decided = replace(known, audited=audited).with_table("survivors", known.standing)
    elif (known.audited & ~known.standing).any() and "full effort" not in known.tables:
        decided = known.with_table("full effort", known.standing)
    else:
        return None
    return Round("audit", None, lambda known, found: decided)


def outcome(known: Known) -> Audit:
    spared = known.standing & ~known.gets_full_effort
    counts = known.flags("survivors"), known.audited, known.audited & ~known.standing, spared
    return Audit(*(int(flags.sum()) for flags in counts))
