"""Each sample's distance to its nearest example, and the radii that span a model's curve."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fw_plugins.core.checks import require_choice, require_number
from fw_plugins.core.regions import NORM_TOLERANCE, Norm
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds, Chunk, Dataset
from fw_plugins.errors import InputError, InputTypeError, NoSamplesError
from fw_plugins.evaluation.costs import Cost
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.findings import FindingKind
from fw_plugins.evaluation.radii import Bisected, Radii, WholeBisected
from fw_plugins.evaluation.wording import radius_text
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.tasks import Task, task_of

# Without bounds, a value may move this many times the largest in its chunk.
UNBOUNDED_REACH = 100
# eps="auto" gives at most so many radii, up to where this share of the first samples is broken.
MOST_RADII, BROKEN_SHARE, FIRST_SAMPLES = 12, 0.9, 32


@dataclass(frozen=True, repr=False)
class SmallestPerturbation:
    """The nearest verified example of each sample. Tensors have one row per sample.

    Attributes:
        norm: The norm in which the distances are measured.
        max_eps: The radius at which the search ended, or None if it went as far as the bounds.
        distance: The distance to the example. It is 0 for a sample that is wrong already, and
            infinity if no example was found. The true distance is never larger.
        adversarial: The example, or else the clean input.
        broken_by: The stage that found each example, or None.
        stages: Each stage's cost.
        finding_counts: The number of samples to which each kind of finding applies.
        findings: The reasons to doubt the distances, as sentences.
    """

    norm: str
    max_eps: float | None
    distance: Tensor
    adversarial: Tensor
    broken_by: tuple[str | None, ...]
    stages: dict[str, Cost]
    finding_counts: Counter[FindingKind]
    findings: list[str]

    def __len__(self) -> int:
        return len(self.distance)

    @property
    def passes(self) -> int:
        """The number of times that one sample went through the model, forward or backward."""
        return sum(cost.passes for cost in self.stages.values())

    def robust_accuracy_at(self, eps: float) -> float:
        """Return the share of all samples whose distance is above a radius.

        Args:
            eps: The radius.

        Raises:
            InputError: If it is negative, or lies beyond ``max_eps``.
        """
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
            finding_counts=found.finding_counts,
            findings=found.findings,
        )

    def _below(self) -> Radii:
        return WholeBisected() if self.threat.kind.is_whole else Bisected()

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
    task: Task | None = None,
    max_eps: float | None = None,
    bounds: Bounds = "data",
    normalization: tuple[Numbers, Numbers] | None = None,
    levels: int | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> SmallestPerturbation:
    """Find how far each sample is from a wrong answer.

    A minimum-norm search with Frank-Wolfe steps shortens each example, and the ensemble then
    attacks just below it. The unchanged model verifies every example.

    Args:
        model: A torch module, a fitted scikit-learn classifier or a function.
        data: A pair ``(x, y)``, a data set or a loader.
        norm: The norm in which to measure.
        effort: "standard" lets the ensemble attack below every distance, and "quick" only below
            those where the gradient is in doubt. "thorough" also gives each the full effort.
        seed: The seed of every random choice.
        task: What the output means, from ``fw_plugins.tasks``. None is a classifier.
        max_eps: The largest radius to search. None goes as far as the bounds allow.
        bounds: The valid range ``(low, high)`` of the inputs, or None for no bounds. "data" means
            none for a table, and 0 to 1 for anything else.
        normalization: The per-channel ``(mean, std)`` that the inputs have had applied already.
            Distances and bounds are in the units from before it.
        levels: Keep examples on this many evenly spaced values, such as 256 for 8-bit images.
        batch_size: The number of inputs in one model call. None chooses it.
        chunk_size: The number of samples in one unit of work. None chooses it.
        progress: Whether to show a progress bar.

    Returns:
        The distances and the examples.

    Raises:
        InputError: If a setting is not valid, or the data has no labels or does not fit the model.
    """
    task = task_of(task)
    dataset = as_dataset(data, model, normalization=normalization, task=task)
    dataset.require_labels()
    search = DistanceSearch.of(
        eps=0.0,
        norm=norm,
        effort=effort,
        seed=seed,
        task=task,
        max_eps=max_eps,
        bounds=dataset.bounds(bounds),
        scale=dataset.scale(None),
        constraints=dataset.constraints(),
        normalization=normalization,
        levels=levels,
        batch_size=batch_size,
        chunk_size=chunk_size,
        progress=progress,
    )
    return search.solve(model, dataset)


def auto_radii(model: UserModel, data: Dataset, settings: Mapping[str, Any]) -> list[float]:
    """Return round radii that span a model's curve, for ``eps="auto"``.

    Args:
        model: The model.
        data: The data, of which the first few samples are searched for their distances.
        settings: The evaluation's flat settings.
    """
    if not data.is_repeatable:
        raise InputTypeError('eps="auto" reads the data twice. Pass a Dataset or a DataLoader.')
    names = {field.name for kind in (DistanceSearch, Threat) for field in fields(kind)}
    names -= {"members", "progress", "effort"}
    shared = {name: value for name, value in settings.items() if name in names}
    search = DistanceSearch.of(**shared, eps=0.0, effort="quick")
    if (first := next(data.chunks(FIRST_SAMPLES, seed=search.seed), None)) is None:
        raise NoSamplesError
    distance = search.solve(model, (first.x, first.y)).distance.cpu()
    found = distance[(distance > 0) & distance.isfinite()]
    if len(found) == 0:
        raise InputError(
            f'eps="auto" has nothing to go by: of the first {len(distance)} samples, '
            f"{int((distance == 0).sum())} are misclassified already, and no other could be made "
            "to fail. Check the model and the labels, or give eps as a number."
        )
    reach, (low, high) = float(found.quantile(BROKEN_SHARE)), search.threat.limits()
    width = float((high - low).max()) if search.threat.kind.is_box else math.inf
    # Images count in levels, unless the distances are smaller than that.
    counts_levels = search.threat.levels or (width == 1 and first.x.ndim == 4 and reach > 4 / 255)
    if width < math.inf and counts_levels:
        intervals = (search.threat.levels or 256) - 1
        step = max(_round_up(reach / width * intervals / MOST_RADII), 1) * width
    else:
        intervals, step = 1, _round_up(reach / MOST_RADII)
        step = max(step, 1) if search.threat.kind.is_whole else step
    counts = range(1, math.ceil(reach * intervals / step) + 1)
    return sorted({min(float(f"{count * step:.12g}") / intervals, width) for count in counts})


def _round_up(value: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= value)
