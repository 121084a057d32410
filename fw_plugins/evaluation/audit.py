"""Trying a dearer search on a few samples, and widening it as far as its gains could matter.

Breaks are too rare to sample, so the audit compares margins. Everything is measured on the model
at hand, in that model's own units.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.evaluation.contest import Contest

Search = Callable[[Tensor], object]

# A sample is in reach if its deficit is below this many root-mean-square gains. For gains with an
# exponential tail that misses 1 in 5,000, and for rare jumps it shrinks as they get rarer.
REACH = 6.0
# A search that costs twice as much needs twice the chance, which with that tail is this much less.
REACH_PER_DOUBLING = 0.5
# A few barren rounds do not rule out a rare jump, so the next search keeps this share of the reach.
# It covers a quarter of the samples at twice the cost, and so all later ones cost as much as one.
LEAST_SHRINKAGE = 0.25


@dataclass(frozen=True)
class Trial:
    samples: Tensor
    gains: Tensor
    """How far the search raised each sample's margin."""
    least_gain: float = 0.0

    @property
    def typical_gain(self) -> float:
        return max(float(self.gains.square().mean().sqrt().nan_to_num(0.0)), self.least_gain)


def probes(contest: Contest, closest: int, at_random: int) -> Tensor:
    """The closest calls, and some of the samples that look safe."""
    standing = contest.standing()
    rest = standing[closest:]
    return torch.cat(
        [standing[:closest], rest[torch.randperm(len(rest), device="cpu")[:at_random]]]
    )


def in_reach(contest: Contest, trial: Trial, doublings: int) -> Tensor:
    standing = contest.standing()
    reach = (REACH - REACH_PER_DOUBLING * doublings) * trial.typical_gain
    return standing[contest.ledger.margin[standing] > -reach]


def widen(
    contest: Contest, search: Search, wave: Tensor, doublings: int = 0, after: Trial | None = None
) -> Trial:
    """Search ``wave``, then whatever its gains put in reach, until nothing new is."""
    least_gain = 0.0 if after is None else after.typical_gain * LEAST_SHRINKAGE
    trial = Trial(wave[:0], contest.ledger.margin[:0], least_gain)
    while len(wave):
        before = contest.ledger.margin[wave]
        search(wave)
        gains = (contest.ledger.margin[wave] - before).nan_to_num(0, 0, 0)
        trial = Trial(torch.cat([trial.samples, wave]), torch.cat([trial.gains, gains]), least_gain)
        wave = in_reach(contest, trial, doublings)
        # At most tripling, so that one odd gain among the first few does not decide for all.
        wave = wave[~torch.isin(wave, trial.samples)][: 2 * len(trial.samples)]
    return trial
