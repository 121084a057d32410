"""Each sample's distance to its nearest example, and the radii that span a model's curve."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fw_plugins.core.checks import require_number
from fw_plugins.core.regions import NORM_TOLERANCE, Norm
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds, Dataset
from fw_plugins.errors import InputError, InputTypeError, NoSamplesError
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.evaluation.result.records import Cost
from fw_plugins.evaluation.result.words import radius_text
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.side_inputs import GivenSideInputs
from fw_plugins.problem.threat import Numbers
from fw_plugins.tasks import Task, task_of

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
    side_inputs: GivenSideInputs | None = None,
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
        side_inputs: The model's further arguments by name, each with a row for each sample.
        batch_size: The number of inputs in one model call. None chooses it.
        chunk_size: The number of samples in one unit of work. None chooses it.
        progress: Whether to show a progress bar.

    Returns:
        The distances and the examples.

    Raises:
        InputError: If a setting is not valid, or the data has no labels or does not fit the model.
    """
    task = task_of(task)
    dataset = as_dataset(
        data, model, normalization=normalization, task=task, side_inputs=side_inputs
    )
    dataset.require_labels()
    settings = EvaluationSettings.of(
        finds_distances=True,
        eps=0.0,
        norm=norm,
        effort=effort,
        seed=seed,
        task=task,
        max_eps=max_eps,
        bounds=dataset.bounds(bounds, model),
        scale=dataset.scale(None),
        constraints=dataset.constraints(),
        normalization=normalization,
        levels=levels,
        batch_size=batch_size,
        chunk_size=chunk_size,
        progress=progress,
    )
    return nearest_examples(settings, model, dataset)


def nearest_examples(
    settings: EvaluationSettings, model: UserModel, data: Any, **options: Any
) -> SmallestPerturbation:
    """Run settings that find distances. The options are those of ``run_in_memory``."""
    found = run_in_memory(settings, model, data, **options)
    return SmallestPerturbation(
        norm=settings.threat.norm,
        max_eps=settings.max_eps,
        distance=found.distance.masked_fill(found.robust, torch.inf),
        adversarial=found.adversarial,
        broken_by=found.broken_by,
        stages=found.stages,
        finding_counts=found.finding_counts,
        findings=found.findings,
    )


def auto_radii(model: UserModel, data: Dataset, settings: EvaluationSettings) -> list[float]:
    """Return round radii that span a model's curve, for ``eps="auto"``.

    Args:
        model: The model.
        data: The data, of which the first few samples are searched for their distances.
        settings: The evaluation's settings, at any radius.
    """
    if not data.is_repeatable:
        raise InputTypeError('eps="auto" reads the data twice. Pass a Dataset or a DataLoader.')
    search = replace(settings, finds_distances=True, effort="quick", members=(), progress=False)
    search = replace(search, baselines=False, autoattack=0)
    if (first := next(data.chunks(FIRST_SAMPLES, seed=search.seed), None)) is None:
        raise NoSamplesError
    nearest = nearest_examples(search, model, (first.x, first.y), side_inputs=first.side_inputs)
    distance = nearest.distance.cpu()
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
        intervals, step = 1, max(_round_up(reach / MOST_RADII), search.threat.kind.radius_step)
    counts = range(1, math.ceil(reach * intervals / step) + 1)
    return sorted({min(float(f"{count * step:.12g}") / intervals, width) for count in counts})


def _round_up(value: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= value)
