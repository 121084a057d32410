"""The state of a chunk under evaluation, and its form as plain values that can be saved."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.evaluation.distances.radii import RadiusRecord, SweepRecord
from fw_plugins.evaluation.ensemble.evidence import (
    AuditRecord,
    DistanceRecord,
    Evidence,
    GuidedRecord,
    LinearRecord,
    MethodRecord,
    ProblemTraits,
)
from fw_plugins.evaluation.ensemble.follow_up import FollowUpRecord
from fw_plugins.evaluation.ensemble.randomised import StochasticRecord
from fw_plugins.evaluation.ensemble.sweep import Ledger
from fw_plugins.evaluation.result.confidence import Audit
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.evaluation.result.records import AutoAttackComparison, Cost
from fw_plugins.problem.verifier import Verifier
from fw_plugins.search.stochastic import StochasticMeasures


@dataclass(kw_only=True)
class ChunkState:
    """All that a chunk's run must save to go on where it was."""

    labels: Tensor
    prediction: Tensor
    """The model's answer for each clean input."""
    correct: Tensor
    clean_margin: Tensor
    draws: Tensor
    """As in the result."""
    verifier: Verifier
    ledger: Ledger
    robust_up_to: Tensor
    """The largest radius at which an earlier run left each sample unbroken, or 0."""
    proved: Tensor
    """The samples that have been proved under every norm so far."""
    finding_counts: dict[FindingKind, int]
    audits: list[Audit] = field(default_factory=list)
    norms_done: int = 0
    evidence: Evidence | None = None
    """The evidence of the sweep at the largest radius that is under way."""
    stochastic: StochasticRecord | None = None
    follow_up: FollowUpRecord | None = None
    follow_ups_done: int = 0
    distances: RadiusRecord | None = None
    is_searched: bool = False
    """Whether our own search has ended, so that only the comparisons are left."""
    autoattack: AutoAttackComparison | None = None
    baseline_counts: dict[tuple[str, float], int] = field(default_factory=dict)
    """How many samples each baseline has left unbroken at each radius."""


# Every kind of record that a state can hold. Loading builds no other class.
RECORDS: tuple[type, ...] = (
    Audit,
    AuditRecord,
    AutoAttackComparison,
    ChunkState,
    Cost,
    DistanceRecord,
    Evidence,
    FollowUpRecord,
    GuidedRecord,
    Ledger,
    LinearRecord,
    MethodRecord,
    RadiusRecord,
    SweepRecord,
    StochasticMeasures,
    StochasticRecord,
    ProblemTraits,
    Verifier,
)


def to_plain(value: Any) -> Any:
    """Return a record as dictionaries, lists and tensors. Each record names its class."""
    if is_dataclass(value):
        parts = {part.name: to_plain(getattr(value, part.name)) for part in fields(value)}
        return {"record": type(value).__name__, "fields": parts}
    if isinstance(value, dict):
        return {"items": [[key, to_plain(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    return value


def from_plain(value: Any, device: torch.device) -> Any:
    """Undo ``to_plain``. The verifiers' examples go back to ``device``."""
    if isinstance(value, list):
        return [from_plain(item, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {key: from_plain(item, device) for key, item in value["items"]}
    kind = {kind.__name__: kind for kind in RECORDS}[value["record"]]
    parts = {name: from_plain(item, device) for name, item in value["fields"].items()}
    if kind is Verifier:
        parts["examples"] = parts["examples"].to(device)
    return kind(**parts)
