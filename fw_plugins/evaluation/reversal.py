"""Going against the gradient, which pays where a defence bends the scores or turns it round.

Bent scores agree with their own gradient over a short step, and so mislead Square and secants too.
"""

from functools import partial

import torch
from torch import Tensor

from fw_plugins.evaluation import audit
from fw_plugins.evaluation.contest import RIVALS, Contest
from fw_plugins.evaluation.pairs import ascend, legs_for

STEPS = 10
# A gradient misleads if going against it does better on this share of the samples.
TELLING_SHARE = 0.25


def reversal(contest: Contest) -> bool:
    """Try a few samples. If that pays, which is returned, go on with all of them."""
    with contest.stage("reversal"):
        trial = audit.widen(contest, partial(_reverse, contest), audit.probes(contest, 4, 4))
        pays = bool((trial.gains > 0).float().mean() >= TELLING_SHARE)
        for rank in range(min(RIVALS, contest.task.classifier.classes - 1) if pays else 0):
            _reverse(contest, contest.standing(), rank)
            _reverse(contest, contest.standing(), at_random=True)
    return pays


def _reverse(
    contest: Contest, samples: Tensor, rank: int | None = None, at_random: bool = False
) -> None:
    """On the lead of the rival with that ``rank``, or else on the margin."""

    def descend(pool: Tensor) -> None:
        near = contest.task.domain.around(pool)
        start = near.region.random_vertex() if at_random else torch.zeros_like(near.clean)
        rivals = None if rank is None else contest.rivals(pool)[:, rank]
        ascend(contest, pool, near, start, legs_for(contest, STEPS, 1.0), rivals, backwards=True)

    for pool in contest.task.pools(samples):
        contest.piece(descend, pool)
