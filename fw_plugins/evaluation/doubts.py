"""The reasons to doubt a figure that the evidence gives. ``findings`` puts them into words."""

from collections import Counter

from fw_plugins.evaluation.estimates import is_surprising
from fw_plugins.evaluation.evidence import Evidence
from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.methods import applicable_methods
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.relaxation import seen_through
from fw_plugins.evaluation.surrogate_methods import gradient_methods


def doubts(evidence: Evidence, plan: Plan) -> Counter[Doubt]:
    """Return each reason for doubt, with the number of samples that it concerns."""
    found: Counter[Doubt] = Counter()
    traits, all_suspect = evidence.traits, bool(evidence.suspect.all())
    # Balancing several targets is slow on a linear model too, and noise looks like roughness.
    can_be_rough = traits.needed == 1 or bool(is_surprising(evidence, plan).any())
    can_be_rough = can_be_rough and traits.draws == 1 and not all_suspect
    gradients = gradient_methods(evidence, plan)
    for method in [*gradients, *applicable_methods(evidence, plan, gradients)]:
        if not method.pays or (method.finding == "rough" and not can_be_rough):
            continue
        gained = evidence.of(method.name).gain(0) > 0
        for kind in method.adds:
            found[kind] = int(gained.sum())
        if method.finding != "rough":  # a missing gradient has a finding of its own
            gained &= ~evidence.no_gradient
        found[method.finding] = max(found[method.finding], int(gained.sum()))
    found |= Counter[Doubt](seen_through(evidence))
    if all_suspect:
        mismatches = int(evidence.gradient_mismatch.sum())
        found["misleading gradient"] = max(found["misleading gradient"], mismatches)
    missing: Doubt = "zero gradient" if evidence.has_gradient else "no gradient"
    found[missing] = int(evidence.no_gradient.sum())
    found["flat scores"] = int((evidence.unmoved & evidence.unbroken).sum())
    found["undefined"] = int((evidence.undefined & evidence.unbroken).sum())
    if evidence.unsolved is not None:
        found[f"unsolved: {evidence.unsolved}"] = int(evidence.unbroken.sum())
    return +found
