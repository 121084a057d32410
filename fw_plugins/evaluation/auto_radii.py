"""``eps="auto"``: round radii that span the model's curve."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from fw_plugins.data.chunks import chunks
from fw_plugins.errors import InputError, InputTypeError, NoSamplesError
from fw_plugins.evaluation.smallest_perturbation import DistanceSearch
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.threat import Threat

# At most so many radii reach to where this share of the first samples has fallen.
SAMPLES, FALLEN_SHARE, MOST_RADII = 32, 0.9, 12


def auto_radii(model: UserModel, data: Any, settings: Mapping[str, Any]) -> list[float]:
    if isinstance(data, Iterator):
        raise InputTypeError('eps="auto" reads the data twice. Pass a Dataset or a DataLoader.')
    names = {field.name for kind in (DistanceSearch, Threat) for field in fields(kind)}
    names -= {"members", "progress", "effort"}
    shared = {name: value for name, value in settings.items() if name in names}
    search = DistanceSearch.of(**shared, eps=0.0, effort="quick")
    if (first := next(chunks(data, SAMPLES, seed=search.seed), None)) is None:
        raise NoSamplesError
    distance = search.solve(model, (first.x, first.y)).distance.cpu()
    found = distance[(distance > 0) & distance.isfinite()]
    if len(found) == 0:
        raise InputError(
            f'eps="auto" has nothing to go by: of the first {len(distance)} samples, '
            f"{int((distance == 0).sum())} are misclassified already, and no other could be made "
            "to fail. Check the model and the labels, or give eps as a number."
        )
    reach, (low, high) = float(found.quantile(FALLEN_SHARE)), search.threat.limits()
    width = float((high - low).max()) if search.threat.kind.is_box else math.inf
    # Images count in levels, unless the distances are smaller than that.
    counts_levels = search.threat.levels or (width == 1 and first.x.ndim == 4 and reach > 4 / 255)
    if width < math.inf and counts_levels:
        intervals = (search.threat.levels or 256) - 1
        step = max(_round_up(reach / width * intervals / MOST_RADII), 1) * width
    else:
        intervals, step = 1, _round_up(reach / MOST_RADII)
    counts = range(1, math.ceil(reach * intervals / step) + 1)
    return sorted({min(float(f"{count * step:.12g}") / intervals, width) for count in counts})


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= value)
