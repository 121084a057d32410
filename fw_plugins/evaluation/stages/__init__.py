"""The stages, from the cheapest to the dearest. Each goes from what is known to the next jobs."""

from collections.abc import Callable

from fw_plugins.evaluation.known import Known, Round
from fw_plugins.evaluation.plan import Plan
from fw_plugins.evaluation.stages.audit import audit
from fw_plugins.evaluation.stages.confidence import confidence
from fw_plugins.evaluation.stages.escalation import escalation, inspection
from fw_plugins.evaluation.stages.pairs import linearisation, opening, pairs, screening, subsets

Stage = Callable[[Known, Plan], Round | list[Round] | None]
"""The jobs in a list of rounds run side by side."""

# After every round, the first of these that has something to do goes next.
STAGES: tuple[Stage, ...] = (
    opening,
    screening,
    linearisation,
    pairs,
    subsets,
    inspection,
    escalation,
    confidence,
    audit,
)
