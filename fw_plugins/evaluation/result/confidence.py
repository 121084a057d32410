"""How sure a figure is: intervals for the choice of samples, and the bound from the audit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Audit:
    """The outcome of giving the full effort to some unbroken samples of one chunk, in one norm.

    Attributes:
        survivors: The samples that were unbroken and unproved when the audit began.
        sampled: Those of them that were drawn at random for the full effort.
        broken: Those of the drawn samples that the full effort broke.
        spared: The samples that remain unbroken without having met the full effort.
        erratic: Those that met it, but on a plateau or a rough surface, where other random starts
            could end otherwise.
        erratic_broken: The samples of that kind that the full effort broke.
    """

    survivors: int
    sampled: int
    broken: int
    spared: int
    erratic: int = 0
    erratic_broken: int = 0


def could_fall(audits: Sequence[Audit]) -> int:
    """Return a 95% upper bound on how many more samples the full effort would break."""
    # Each spared sample had at least the least chance of a draw.
    spared = [audit for audit in audits if audit.spared]
    chance = min((audit.sampled / audit.survivors for audit in spared if audit.sampled), default=0)
    missed = _most_missed(sum(audit.broken for audit in audits), chance) if chance else 0
    unsampled = sum(audit.spared for audit in spared if not audit.sampled)
    among_spared = min(missed + unsampled, sum(audit.spared for audit in spared))
    # Where random starts matter and just one of two runs breaks a sample, either is as likely to.
    missed = _most_missed(sum(audit.erratic_broken for audit in audits), 1 / 2)
    return among_spared + min(missed, sum(audit.erratic for audit in audits))


def _most_missed(found: int, chance: float) -> int:
    """Bound the number missed, if each was found with that chance. It is negative binomial."""
    from scipy.special import nbdtrik  # scipy.stats would take a second to import

    return 0 if chance == 1 else math.ceil(nbdtrik(CONFIDENCE, 1 + found, chance) - 1e-9)


def wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a share, which covers the choice of the samples alone."""
    if count == 0:
        return 0.0, 1.0
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    middle = (successes + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(successes * (count - successes) / count + z**2 / 4) / (count + z**2)
    return 0.0 if successes == 0 else middle - reach, 1.0 if successes == count else middle + reach


def share_interval(right: Tensor, parts: Tensor) -> tuple[float, float]:
    """Return a 95% interval for the share of all parts that are right, given each sample's counts.

    The pixels of one image are not independent, so the samples are the units of a ratio estimate.
    """
    if (parts <= 1).all():
        return wilson_interval(int(right.sum()), int(parts.sum()))
    from scipy.special import stdtrit

    right, parts = (counts.cpu().double()[parts.cpu() > 0] for counts in (right, parts))
    if len(parts) < 2:
        return 0.0, 1.0
    share = float(right.sum() / parts.sum())
    error = float((right - share * parts).std() / parts.mean()) / len(parts) ** 0.5
    reach = error * float(stdtrit(len(parts) - 1, (1 + CONFIDENCE) / 2))
    return max(share - reach, 0.0), min(share + reach, 1.0)


def mean_interval(shares: Tensor) -> tuple[float, float]:
    """Return a 95% interval for the mean of the samples' shares, each of which may be an estimate.

    One share of 0 and one of 1 join them, or shares that are all alike would leave no doubt.
    """
    from scipy.special import stdtrit

    padded = torch.cat([shares, shares.new_tensor([0, 1])])
    reach = (
        float(padded.std())
        / math.sqrt(len(padded))
        * float(stdtrit(len(padded) - 1, (1 + CONFIDENCE) / 2))
    )
    low, high = float(padded.mean()) - reach, float(padded.mean()) + reach
    return max(min(low, float(shares.mean())), 0.0), min(max(high, float(shares.mean())), 1.0)
