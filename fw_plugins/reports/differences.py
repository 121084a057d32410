"""Is one model better than another? Judged on the samples that both were given."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result import Z_95, Evaluation
from fw_plugins.reports.summaries import radius_key
from fw_plugins.runs.revisit import Run, opened


@dataclass(frozen=True)
class Difference:
    """The first model's accuracy minus the second's."""

    eps: float | None
    """None for clean accuracy."""
    samples: int
    only_first: int
    only_second: int
    """The samples on which that model alone holds."""

    @property
    def difference(self) -> float:
        return (self.only_first - self.only_second) / self.samples

    @property
    def interval(self) -> tuple[float, float]:
        """95%, by Bonett and Price: Wald's, with one more sample of each discordant kind."""
        count = self.samples + 2
        first, second = (self.only_first + 1) / count, (self.only_second + 1) / count
        half = Z_95 * math.sqrt((first + second - (first - second) ** 2) / count)
        return max(first - second - half, -1.0), min(first - second + half, 1.0)

    @property
    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        from scipy.stats import binomtest  # slow to import

        discordant = self.only_first + self.only_second
        return float(binomtest(self.only_first, discordant).pvalue) if discordant else 1.0


def paired_differences(first: Run, second: Run) -> list[Difference]:
    """For two results or run folders: clean, and then at each radius that both have."""
    if not (found := differences(opened(first), opened(second))):
        raise InputError("The two runs share no samples. Evaluate both on the same data.")
    return found


def differences(first: Evaluation, second: Evaluation) -> list[Difference]:
    ours, theirs = _shared_rows(first, second)
    places = {radius_key(eps): index + 1 for index, eps in enumerate(second.radii)}
    steps: list[tuple[float | None, int, int]] = [(None, 0, 0)]
    for index, eps in enumerate(first.radii):
        if first.threat == second.threat and radius_key(eps) in places:
            steps.append((eps, index + 1, places[radius_key(eps)]))
    return [
        _difference(eps, first.withstood[ours].cpu() >= a, second.withstood[theirs].cpu() >= b)
        for eps, a, b in steps
        if ours
    ]


def _difference(eps: float | None, first: Tensor, second: Tensor) -> Difference:
    return Difference(eps, len(first), int((first & ~second).sum()), int((second & ~first).sum()))


def _shared_rows(first: Evaluation, second: Evaluation) -> tuple[list[int], list[int]]:
    """By content, or else by what the two runs record of their data."""
    for keys in (_by_content, _by_position, _by_file):
        ours, theirs = _numbered(keys(first)), _numbered(keys(second))
        if shared := [key for key in ours if key in theirs]:
            return [ours[key] for key in shared], [theirs[key] for key in shared]
    return [], []


def _by_content(result: Evaluation) -> Iterable[Hashable]:
    return result.source.digests


def _by_position(result: Evaluation) -> Iterable[Hashable]:
    data = result.source.record.get("identity", {}).get("data")
    return [data] * len(result) if data else ()


def _by_file(result: Evaluation) -> Iterable[Hashable]:
    """Each model may resize the same images in its own way."""
    data, names = result.source.record.get("about", {}).get("data"), result.source.names
    if data is None or all(map(str.isdigit, names)):
        return ()
    return [(data, *pair) for pair in zip(names, result.labels.tolist(), strict=True)]


def _numbered(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    """Each key's row. Equal samples are paired in their order."""
    seen = Counter[Hashable]()
    rows: dict[Hashable, int] = {}
    for row, key in enumerate(keys):
        seen[key] += 1
        rows[key, seen[key]] = row
    return rows
