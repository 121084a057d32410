"""One round on a close call: a restart, then Square from the best point, then Frank-Wolfe again.

Square steps over the ridges that stop a gradient, and the gradient then settles every feature at
once. On rough models the two in turn find more than either does with the same passes.
"""

import torch
from torch import Tensor

from fw_plugins.attacks.run import Leg
from fw_plugins.core.steps import Linear
from fw_plugins.evaluation.contest import Contest
from fw_plugins.evaluation.pairs import MOMENTUM, ascend, legs_for
from fw_plugins.evaluation.square import square
from fw_plugins.problem.neighbourhood import Neighbourhood
from fw_plugins.search.blocks import patchwork

RESTART_STEPS, SQUARE_QUERIES, POLISH_STEPS = 20, 60, 10
# With fewer close calls than this, their rounds run side by side to fill the batch.
FEWEST_ROWS = 32


def play_rounds(contest: Contest, samples: Tensor, rounds: range) -> None:
    while rounds and len(samples := contest.standing(samples)):
        abreast = rounds[: max(FEWEST_ROWS // len(samples), 1)]
        rounds = rounds[len(abreast) :]
        numbers = torch.tensor(abreast, device=samples.device).repeat(len(samples))
        rows = samples.repeat_interleave(len(abreast))
        for pool in contest.task.pools(torch.arange(len(rows), device=rows.device)):
            contest.piece(_play, contest, rows[pool], numbers[pool])


def _play(contest: Contest, samples: Tensor, numbers: Tensor) -> None:
    near = contest.task.domain.around(samples)
    if contest.has_gradient:
        with contest.stage("restarts"):
            _restart(contest, samples, near, numbers)

    rows = (~contest.ledger.success[samples]).nonzero()[:, 0]
    if len(rows) == 0:
        return
    samples, near = samples[rows], near[rows]
    with contest.stage("square"):
        best = contest.ledger.best_point(samples, near)
        point = square(contest, samples, near, best, SQUARE_QUERIES)
    if contest.has_gradient:
        _polish(contest, samples, near, point)


def polish_best(contest: Contest, samples: Tensor) -> None:
    for pool in contest.task.pools(samples):
        contest.piece(_polish_best, contest, pool)


def _polish_best(contest: Contest, samples: Tensor) -> None:
    near = contest.task.domain.around(samples)
    _polish(contest, samples, near, contest.ledger.best_point(samples, near))


def _polish(contest: Contest, samples: Tensor, near: Neighbourhood, start: Tensor) -> None:
    rule = Linear(0.2 if near.region.name == "L1" else 0.5)
    with contest.stage("restarts"):
        ascend(contest, samples, near, start, [Leg(POLISH_STEPS, "margin", rule, MOMENTUM)])


def _restart(contest: Contest, samples: Tensor, near: Neighbourhood, numbers: Tensor) -> None:
    # Rounds 1, 2, 3, 4, ... go to the rivals ranked 0, 1, 0, 2, ...: each half as often.
    rivals = contest.rivals(samples)
    rank = (numbers & -numbers).log2().round().long() % rivals.shape[1]
    noise = torch.randn_like(near.clean).where(
        torch.rand_like(near.clean[:, :1]) < 0.5, patchwork(near.shape, near.clean, 64)
    )
    start = near.region.vertex(noise, torch.zeros_like(noise))
    legs = legs_for(contest, RESTART_STEPS, 0.75)
    ascend(contest, samples, near, start, legs, rivals.gather(1, rank[:, None])[:, 0])
