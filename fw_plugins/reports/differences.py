"""The difference in accuracy between two models, on the samples that both were given."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from scipy.stats import binomtest, norm
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.confidence import CONFIDENCE
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.reports.summaries import radius_key
from fw_plugins.runs.examples import ResultOrFolder, opened


@dataclass(frozen=True)
class Difference:
    """The first model's accuracy minus the second's, at one radius.

    Attributes:
        eps: The radius, or None for clean accuracy.
        samples: The number of samples that both runs have.
        only_first: Those on which only the first model holds.
        only_second: Those on which only the second model holds.
    """

    eps: float | None
    samples: int
    only_first: int
    only_second: int

    @property
    def difference(self) -> float:
        """The difference, as a share of the samples."""
        return (self.only_first - self.only_second) / self.samples

    @property
    def interval(self) -> tuple[float, float]:
        """Bonett and Price's 95% interval: Wald's, with one more sample of each discordant kind."""
        count = self.samples + 2
        first, second = (self.only_first + 1) / count, (self.only_second + 1) / count
        half = float(norm.isf((1 - CONFIDENCE) / 2)) * math.sqrt(
            (first + second - (first - second) ** 2) / count
        )
        return max(first - second - half, -1.0), min(first - second + half, 1.0)

    @property
    def p_value(self) -> float:
        """The p-value of McNemar's exact test, two-sided."""
        discordant = self.only_first + self.only_second
        return float(binomtest(self.only_first, discordant).pvalue) if discordant else 1.0


def paired_differences(first: ResultOrFolder, second: ResultOrFolder) -> list[Difference]:
    """Compare two models on the samples that both runs have, in any order.

    Args:
        first: A result or a run folder.
        second: Another.

    Returns:
        The difference in clean accuracy, and then that at each radius of both runs, if their
        threats are otherwise the same.

    Raises:
        InputError: If the runs share no samples, or their figures are shares of pixels.
    """
    results = opened(first), opened(second)
    if any(result.task.is_graded for result in results):
        raise InputError(
            "The paired test counts samples, but these figures are shares of pixels. Compare each "
            "image's robust_accuracy in result.table()."
        )
    if not (found := differences(*results)):
        raise InputError("The two runs share no samples. Evaluate both on the same data.")
    return found


def differences(first: Evaluation, second: Evaluation) -> list[Difference]:
    """Return what ``paired_differences`` does, or nothing if it would refuse."""
    if first.task.is_graded or second.task.is_graded:
        return []
    ours, theirs = _shared_rows(first, second)
    places = {radius_key(eps): index + 1 for index, eps in enumerate(second.radii)}
    steps: list[tuple[float | None, int, int]] = [(None, 0, 0)]
    for index, eps in enumerate(first.radii):
        if first.record.threat.key == second.record.threat.key and radius_key(eps) in places:
            steps.append((eps, index + 1, places[radius_key(eps)]))
    return [
        _difference(
            eps, first.unbroken_radii[ours].cpu() >= a, second.unbroken_radii[theirs].cpu() >= b
        )
        for eps, a, b in steps
        if ours
    ]


def _difference(eps: float | None, first: Tensor, second: Tensor) -> Difference:
    return Difference(eps, len(first), int((first & ~second).sum()), int((second & ~first).sum()))


def _shared_rows(first: Evaluation, second: Evaluation) -> tuple[list[int], list[int]]:
    """Return the rows of the shared samples, by content or else by what the runs record."""
    counted = first.counted.tolist(), second.counted.tolist()
    for keys in (_by_content, _by_position, _by_file):
        ours, theirs = _numbered(keys(first)), _numbered(keys(second))
        if shared := [key for key in ours if key in theirs]:
            shared = [key for key in shared if counted[0][ours[key]] and counted[1][theirs[key]]]
            return [ours[key] for key in shared], [theirs[key] for key in shared]
    return [], []


def _by_content(result: Evaluation) -> Iterable[Hashable]:
    return result.source.digests


def _by_position(result: Evaluation) -> Iterable[Hashable]:
    data = result.record.identity.get("data")
    return [data] * len(result) if data else ()


def _by_file(result: Evaluation) -> Iterable[Hashable]:
    """Return each sample's file, since two models may resize the same image differently."""
    data, names = result.record.about.get("data"), result.source.names
    if data is None or all(map(str.isdigit, names)):
        return ()
    return [(data, *pair) for pair in zip(names, map(str, result.labels.tolist()), strict=True)]


def _numbered(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    """Return each key's row. Equal samples are paired in their order."""
    seen = Counter[Hashable]()
    rows: dict[Hashable, int] = {}
    for row, key in enumerate(keys):
        seen[key] += 1
        rows[key, seen[key]] = row
    return rows
