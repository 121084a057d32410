"""The reasons for doubt that a chunk's searches have turned up."""

from collections import Counter

from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.known import Known
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.methods import gains, methods, pays


def doubts(known: Known, plan: Plan) -> Counter[Doubt]:
    """Each with the number of samples that it concerns."""
    found: Counter[Doubt] = Counter()
    for method in methods(known, plan):
        gain = gains(known, method.name, 0)
        if not pays(known, plan, method.name):
            continue
        if method.name not in ("kink", "restarts", "square"):
            count = int(((gain > 0) & ~known.blind).sum())
            found["misleading gradient"] = max(found["misleading gradient"], count)
        elif known.draws == 1 and not known.suspect.all():
            found["rough"] = max(found["rough"], int((gain > 0).sum()))
        for kind in method.kinds - {"kink"}:
            found[kind] = int((gain > 0).sum())  # type: ignore[index]
    if known.suspect.all():
        found["misleading gradient"] = max(found["misleading gradient"], int(known.misled.sum()))
    found["zero gradient" if known.has_gradient else "no gradient"] = int(known.blind.sum())
    unmoved = known.flat & (known.margin == known.clean_margin)
    found["flat scores"] = int((unmoved & known.standing).sum())
    found["undefined"] = int((known.undefined & known.standing).sum())
    return +found
