"""A Frank-Wolfe step without gradients: slopes measured across the whole width of the ball.

Rounding, clipping and other masks hide the derivative, but not the change over a step of eps.
"""

import torch
from torch import Tensor

from fw_plugins.evaluation.contest import Contest
from fw_plugins.problem.isolation import new_seed, seeded
from fw_plugins.problem.neighbourhood import Neighbourhood
from fw_plugins.search.blocks import partition

STEP_SIZES = (1.0, 0.7, 0.4, 0.2)


def secant_step(contest: Contest, samples: Tensor, blocks: int, draws: int) -> None:
    """From each sample's best point. Two passes per block serve all the rivals at once."""
    domain = contest.task.domain
    labels, count = partition(domain.x.shape[1:], blocks, domain.device)
    parts = contest.task.batches(torch.arange(count, device=domain.device))
    for sample in samples[:, None]:
        contest.piece(_step, contest, sample, labels, parts, draws)


def _step(
    contest: Contest, sample: Tensor, labels: Tensor, parts: tuple[Tensor, ...], draws: int
) -> None:
    domain = contest.task.domain
    near = domain.around(sample)  # its one row broadcasts
    point = contest.ledger.best_point(sample, near)
    slopes = torch.cat(
        [_slopes(contest, sample, point, labels == p[:, None], draws) for p in parts]
    )
    if not slopes.any():
        contest.saw_flat_scores = True
        return

    directions = slopes[:, contest.rivals(sample)[0]].T[:, labels]
    vertices = near.region.vertex(directions, point.expand_as(directions))
    tried = torch.cat([point.lerp(vertices, size) for size in STEP_SIZES])
    copies = sample.expand(len(tried))
    seen = contest.query(copies, near, tried)
    contest.note(copies, seen)
    contest.offer(copies, domain.around(copies), tried, seen.amax(1))


def _slopes(contest: Contest, sample: Tensor, point: Tensor, members: Tensor, draws: int) -> Tensor:
    """``[blocks, classes]``: each lead's change per unit of each block."""
    wide = contest.task.domain.around(sample, 2.0)  # a measurement may leave the ball
    region, copies = wide.region, sample.expand(len(members))
    blocks = members.to(point.dtype)
    move = blocks * (region.eps / 2 / region.norm(blocks))
    up, down = (point + move).minimum(region.upper), (point - move).maximum(region.lower)
    change = _change(contest, copies, wide, up, down, draws)
    return (change / (up - down).sum(1, keepdim=True)).nan_to_num(0, 0, 0)


def _change(
    contest: Contest, samples: Tensor, near: Neighbourhood, up: Tensor, down: Tensor, draws: int
) -> Tensor:
    """Both ends get the same random numbers, so that a randomised model's noise cancels."""
    seed, ends = new_seed() if contest.draws > 1 else None, []
    for point in (up, down):
        with seeded(seed, point.device):
            ends.append(contest.query(samples, near, point, draws))
    return ends[0] - ends[1]


def draws_per_slope(contest: Contest) -> int:
    """One, unless the model draws from a generator that cannot be seeded from outside."""
    samples = contest.task.all_rows[:4]
    near = contest.task.domain.around(samples)
    origin = torch.zeros_like(near.clean)
    return (
        contest.draws
        if _change(contest, samples, near, origin, origin, 1).nan_to_num().any()
        else 1
    )
