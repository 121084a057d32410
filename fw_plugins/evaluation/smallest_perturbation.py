"""How far is each sample from being misclassified?"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fw_plugins.core.checks import require_choice, require_number
from fw_plugins.core.regions import NORM_TOLERANCE, Norm
from fw_plugins.data.chunks import Chunk, require_labelled
from fw_plugins.data.dataset import Bounds, bounds_for, fitted
from fw_plugins.errors import InputError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.findings import Doubt
from fw_plugins.evaluation.radii import Bisected, Radii
from fw_plugins.evaluation.result import Cost, radius_text
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.threat import Numbers, Threat

# Without bounds, a value may move this many times the largest in its chunk.
UNBOUNDED_REACH = 100


@dataclass(frozen=True, repr=False)
class SmallestPerturbation:
    """Tensors have one row per sample."""

    norm: str
    max_eps: float | None
    distance: Tensor
    """Of the nearest verified example: 0 if already wrong, and infinity if none was found."""
    adversarial: Tensor
    """That example, or else the clean input."""
    broken_by: tuple[str | None, ...]
    stages: dict[str, Cost]
    doubts: Counter[Doubt]
    findings: list[str]

    def __len__(self) -> int:
        return len(self.distance)

    @property
    def passes(self) -> int:
        return sum(cost.passes for cost in self.stages.values())

    def robust_accuracy_at(self, eps: float) -> float:
        require_number("eps", eps, 0)
        if self.max_eps is not None and eps > self.max_eps:
            raise InputError(
                f"The search ended at max_eps={self.max_eps:g}, and says nothing about "
                f"eps={eps:g}. Repeat it with a larger max_eps."
            )
        return float((self.distance > float(eps) * (1 + NORM_TOLERANCE)).float().mean())

    def __repr__(self) -> str:
        correct = self.distance[self.distance > 0]
        lines = [f"{len(self):,} samples, {len(correct):,} classified correctly"]
        if len(correct):
            lines.append(f"their median {self.norm} distance: {float(correct.median()):.4g}")
        if missing := int(correct.isinf().sum()):
            within = "" if self.max_eps is None else f" within {radius_text(self.max_eps)}"
            lines.append(f"no example was found for {missing:,}{within}")
        return "\n".join(lines + [f"\nFinding: {finding}" for finding in self.findings])


@dataclass(frozen=True, kw_only=True, eq=False)
class DistanceSearch(Ensemble):
    """The ensemble, followed by the search over radii for each sample's nearest example."""

    max_eps: float | None = None
    """The largest radius, in place of the threat's. None searches as far as the bounds allow."""

    def __post_init__(self) -> None:
        require_choice("effort", self.effort, ("quick", "standard", "thorough"))
        super().__post_init__()
        if self.max_eps is not None:
            require_number("max_eps", self.max_eps, 0)
            replace(self.threat, eps=self.max_eps)  # a threat checks its own radius

    def solve(self, model: UserModel, data: Any, *, mask: Any = None) -> SmallestPerturbation:
        """Return each sample's nearest example."""
        found = self(model, data, mask=mask)
        return SmallestPerturbation(
            norm=self.threat.norm,
            max_eps=self.max_eps,
            distance=found.distance.masked_fill(found.robust, torch.inf),
            adversarial=found.adversarial,
            broken_by=found.broken_by,
            stages=found.stages,
            doubts=found.doubts,
            findings=found.findings,
        )

    def _below(self) -> Radii:
        return Bisected()

    def _feasible_set(
        self, threat: Threat, model: Model, chunk: Chunk, whole: FeasibleSet | None
    ) -> FeasibleSet:
        eps = _widest_radius(threat, chunk.x) if self.max_eps is None else self.max_eps
        return super()._feasible_set(replace(threat, eps=eps), model, chunk, whole)


def _widest_radius(threat: Threat, x: Tensor) -> float:
    """Return a radius that holds every input within the bounds."""
    low, high = threat.limits()
    if (width := float((high - low).max())) == torch.inf:
        width = UNBOUNDED_REACH * (float(x.abs().max()) or 1.0)
    return threat.kind.covering_radius(low.new_full((1, x[0].numel()), width))


def smallest_perturbation(
    model: UserModel,
    data: Any,
    norm: Norm = "Linf",
    effort: Literal["quick", "standard", "thorough"] = "standard",
    seed: int = 0,
    *,
    max_eps: float | None = None,
    bounds: Bounds = "data",
    normalization: tuple[Numbers, Numbers] | None = None,
    levels: int | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> SmallestPerturbation:
    """Each sample's nearest verified example, for a pair ``(x, y)``, a Dataset or a DataLoader.

    It goes as far as ``max_eps``, or else the bounds. The other settings are ``evaluate``'s.
    """
    require_labelled(data)
    data = fitted(data, model, normalization)
    search = DistanceSearch.of(
        eps=0.0,
        norm=norm,
        effort=effort,
        seed=seed,
        max_eps=max_eps,
        bounds=bounds_for(data, bounds),
        normalization=normalization,
        levels=levels,
        batch_size=batch_size,
        chunk_size=chunk_size,
        progress=progress,
    )
    return search.solve(model, data)
