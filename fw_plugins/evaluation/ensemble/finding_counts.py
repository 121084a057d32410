"""Counts the findings that the evidence gives. ``findings`` puts them into words."""

from collections import Counter

import torch
from torch import Tensor

from fw_plugins.evaluation.ensemble.estimates import is_surprising
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.methods import RESTORING, applicable_methods
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.surrogates import gradient_methods, seen_through
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.models.model import DISCRETE

# A margin that a short move changes by less than this share has not responded to it.
UNCHANGED = 1e-6


def count_findings(evidence: Evidence, plan: Plan) -> Counter[FindingKind]:
    """Return each kind of finding, with the number of samples that it concerns."""
    found: Counter[FindingKind] = Counter()
    traits, all_suspect = evidence.traits, bool(evidence.suspect.all())
    # Balancing several targets is slow on a linear model too, and noise looks like roughness.
    can_be_rough = traits.needed == 1 or bool(is_surprising(evidence, plan).any())
    can_be_rough = can_be_rough and traits.draws == 1 and not (all_suspect or traits.is_curved)
    gradients = gradient_methods(evidence, plan)
    for method in [*gradients, *applicable_methods(evidence, plan, gradients)]:
        if not (method.pays and method.finding) or (method.finding == "rough" and not can_be_rough):
            continue
        gained = evidence.of(method.name).gain(0) > 0
        for kind in method.adds:
            found[kind] = int(gained.sum())
        if method.finding != "rough":  # a missing gradient has a finding of its own
            gained &= ~evidence.no_gradient
        found[method.finding] = max(found[method.finding], int(gained.sum()))
    found |= Counter[FindingKind](seen_through(evidence))
    if all_suspect:
        mismatches = int(evidence.gradient_mismatch.sum())
        found["misleading gradient"] = max(found["misleading gradient"], mismatches)
    missing: FindingKind = "zero gradient" if evidence.has_gradient else "no gradient"
    found[missing] = int(evidence.no_gradient.sum())
    if not evidence.has_working_surrogate:
        found["flat scores"] = int((evidence.unmoved & evidence.unbroken).sum())
        if not any(method.pays and method.adds & RESTORING for method in gradients):
            found["stepped scores"] = int((_is_stepped(evidence) & ~evidence.unmoved).sum())
    found["undefined"] = int((evidence.undefined & evidence.unbroken).sum())
    if evidence.unsolved is not None:
        found[f"unsolved: {evidence.unsolved}"] = int(evidence.unbroken.sum())
    return +found


def _is_stepped(evidence: Evidence) -> Tensor:
    """Return the survivors whose scores have no gradient because they change in steps.

    Inside torch the steps can be seen. Outside it, they show where a short move leaves most of
    the margins as they were, which a model that is merely cut off from autograd does not do.
    """
    survivors = evidence.unbroken & evidence.no_gradient & ~evidence.responsive
    if DISCRETE.intersection(evidence.obstacles):
        return survivors
    moved = (evidence.linear.clean + evidence.linear.moved[..., 0]).nan_to_num(-torch.inf)
    moved = moved.topk(evidence.traits.needed).values[:, -1]
    is_unchanged = torch.isclose(moved, evidence.clean_margin, rtol=UNCHANGED, atol=0)
    is_usual = bool(is_unchanged[survivors].float().mean() > 0.5)
    return survivors & (is_usual and not evidence.traits.has_grid)
