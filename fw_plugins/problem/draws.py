"""The verdict on one input of a randomised model: whether most of its draws are wrong.

It is a sequential test. The draws double until their share of wrong answers is clearly on one side
of a half, so only the close calls take many.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST
from fw_plugins.core.rows import select
from fw_plugins.problem.goals import Goal

# The draws of the first look, and by default the most. Each look has an odd number, so none ties.
FIRST_DRAWS, MOST_DRAWS = 63, 1023
# The chance that the test stops early on the wrong side, over all its looks.
ERROR = 0.01


class Answered(NamedTuple):
    """What a model answered to some inputs, with a row for each, on the host.

    Attributes:
        fooled: The share of the draws that met the goal.
        draws: Their number.
        margin: Their mean margin.
        prediction: The usual answer among the draws that agree with the verdict.
        is_defined: No draw was NaN or infinite.
    """

    fooled: Tensor
    draws: Tensor
    margin: Tensor
    prediction: Tensor
    is_defined: Tensor

    @classmethod
    def of(cls, goal: Goal, logits: Tensor, scores: Tensor) -> "Answered":
        """Return the tally of ``[draws, N, C]`` outputs."""
        met = goal.met(scores)
        fooled = met.float().mean(0)
        return cls(
            fooled,
            torch.full_like(fooled, len(scores)),
            goal.margin(logits).mean(0).float(),
            _prediction(goal, scores, met == (fooled > 0.5)),
            goal.is_defined(scores).all(0),
        )


def _prediction(goal: Goal, scores: Tensor, agrees: Tensor) -> Tensor:
    """Return the vote of the draws that are flagged. The others repeat some of those."""
    if len(scores) > 1:
        turns = torch.arange(len(scores), device=HOST)[:, None] % agrees.sum(0).clamp_min(1)
        order = (~agrees).argsort(dim=0, stable=True).gather(0, turns)
        scores = scores.take_along_dim(order[..., None], 0)
    return goal.vote(goal.predict(scores))


def sequential_tally(
    draw: Callable[[Tensor, int], tuple[Tensor, Tensor]], goal: Goal, most_draws: int
) -> Answered:
    """Return the tally of as many draws for each of a goal's samples as its verdict needs.

    Args:
        draw: Returns the logits and the scores of so many new draws for some of the samples.
        goal: The samples' goal.
        most_draws: After so many, the majority decides, however close it is.
    """
    most_draws -= 1 - most_draws % 2
    count, rows = min(FIRST_DRAWS, most_draws), torch.arange(len(goal.labels), device=HOST)
    looks = max(math.ceil(math.log2((most_draws + 1) / (count + 1))), 1)
    deviations = NormalDist().inv_cdf(1 - ERROR / looks)
    tally = Answered.of(goal, *draw(rows, count))
    while count < most_draws:
        rows = rows[(tally.fooled[rows] - 0.5).abs() < deviations / (2 * math.sqrt(count))]
        if len(rows) == 0:
            break
        more, own = min(count + 1, most_draws - count), select(goal, rows)
        logits, scores = draw(rows, more)
        new, count = Answered.of(own, logits, scores), count + more
        for total, part in (tally.fooled, new.fooled), (tally.margin, new.margin):
            total[rows] += (part - total[rows]).nan_to_num(0) * more / count
        tally.draws[rows] = count
        tally.is_defined[rows] &= new.is_defined
        agrees = own.met(scores) == (tally.fooled[rows] > 0.5)
        tally.prediction[rows] = _prediction(own, scores, agrees)
    return tally
