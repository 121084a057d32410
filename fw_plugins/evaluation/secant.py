"""A Frank-Wolfe step without gradients: slopes measured across the whole width of the ball.

Rounding, clipping and other masks hide the derivative, but not the change over a step of eps.
"""

import torch
from torch import Tensor

from fw_plugins.evaluation.blocks import partition
from fw_plugins.evaluation.contest import Contest

STEP_SIZES = (1.0, 0.7, 0.4, 0.2)


def secant_step(contest: Contest, samples: Tensor, blocks: int) -> None:
    """From each sample's best point. Two passes per block serve all the rivals at once."""
    domain = contest.task.domain
    labels, count = partition(domain.x.shape[1:], blocks, domain.device)
    parts = contest.task.batches(torch.arange(count, device=domain.device))
    for sample in samples[:, None]:
        contest.piece(_step, contest, sample, labels, parts)


def _step(contest: Contest, sample: Tensor, labels: Tensor, parts: tuple[Tensor, ...]) -> None:
    domain = contest.task.domain
    near = domain.around(sample)  # its one row broadcasts
    point = contest.ledger.best_point(sample, near)
    slopes = torch.cat([_slopes(contest, sample, point, labels == p[:, None]) for p in parts])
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


def _slopes(contest: Contest, sample: Tensor, point: Tensor, members: Tensor) -> Tensor:
    """``[blocks, classes]``: each lead's change per unit of each block."""
    wide = contest.task.domain.around(sample, 2.0)  # a measurement may leave the ball
    region, copies = wide.region, sample.expand(len(members))
    blocks = members.to(point.dtype)
    move = blocks * (region.eps / 2 / region.norm(blocks))
    up, down = (point + move).minimum(region.upper), (point - move).maximum(region.lower)
    change = contest.query(copies, wide, up) - contest.query(copies, wide, down)
    return (change / (up - down).sum(1, keepdim=True)).nan_to_num(0, 0, 0)
