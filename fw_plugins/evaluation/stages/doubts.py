"""The reasons for doubt that a chunk's searches have turned up."""

from collections import Counter

from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.known import Known
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.methods import (
    gains,
    gradient_methods,
    is_surprising,
    methods,
    pays,
)


def doubts(known: Known, plan: Plan) -> Counter[Doubt]:
    """Each with the number of samples that it concerns."""
    found: Counter[Doubt] = Counter()
    gradients = gradient_methods(known, plan)
    # Balancing several classes is slow on a linear model too.
    can_be_rough = known.needed == 1 or bool(is_surprising(known, plan).any())
    for method in {m.name: m for m in [*gradients, *methods(known, plan, gradients)]}.values():
        gain = gains(known, method.name, 0)
        if not pays(known, plan, method.name):
            continue
        if method.name not in ("relu", "restarts", "polish", "square"):
            count = int(((gain > 0) & ~known.blind).sum())
            found["misleading gradient"] = max(found["misleading gradient"], count)
        elif can_be_rough and known.draws == 1 and not known.suspect.all():
            found["rough"] = max(found["rough"], int((gain > 0).sum()))
        for kind in method.kinds - {"relu"}:
            found[kind] = int((gain > 0).sum())
    if known.suspect.all():
        found["misleading gradient"] = max(found["misleading gradient"], int(known.misled.sum()))
    found["zero gradient" if known.has_gradient else "no gradient"] = int(known.blind.sum())
    found["flat scores"] = int((known.unmoved & known.standing).sum())
    found["undefined"] = int((known.undefined & known.standing).sum())
    return +found
