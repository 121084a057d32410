"""A search that reads only the predicted class, after Chen and Gu's RayS.

It turns a ray of signs so that the ray meets the decision boundary ever sooner. Scores that are
flat, or bent to mislead, make no difference to it.
"""

import torch
from torch import Tensor

from fw_plugins.evaluation.contest import Contest
from fw_plugins.evaluation.square import QUERIES_PER_LOOK
from fw_plugins.search.blocks import patchwork, random_blocks

# In multiples of eps.
LONGEST_RAY = 128.0
# The shares by which one query tries to shorten a ray.
LEAST_STRIDE, MOST_STRIDE = 1e-3, 0.25


def follow_rays(contest: Contest, samples: Tensor, queries: int) -> None:
    for pool in contest.task.batches(samples):
        contest.piece(_follow, contest, pool, queries)


def _follow(contest: Contest, pool: Tensor, queries: int) -> None:
    near = contest.task.domain.around(pool)
    signs = patchwork(near.shape, near.clean).sign()
    unit = near.region.eps / near.region.norm(signs)
    length = torch.full_like(signs[:, :1], LONGEST_RAY)
    stride = torch.full_like(length, LEAST_STRIDE)
    for _ in range(queries // QUERIES_PER_LOOK):
        rows = (length[:, 0] > 1).nonzero()[:, 0]
        if len(rows) == 0:
            break
        signs[rows], length[rows], stride[rows] = _shorten(
            contest, pool[rows], unit[rows], signs[rows], length[rows], stride[rows]
        )
    point = near.region.pull_inside(signs * unit * length)
    contest.offer(pool, near, point, contest.query(pool, near, point).amax(1))


def _shorten(
    contest: Contest, samples: Tensor, unit: Tensor, signs: Tensor, length: Tensor, stride: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    wide = contest.task.domain.around(samples, LONGEST_RAY)
    for _ in range(QUERIES_PER_LOOK):
        # After a hit, run down the same ray in longer strides. Turn it only once that fails.
        blocks = random_blocks(wide.shape, signs) * (stride <= LEAST_STRIDE)
        turned, shorter = (signs + 2 * blocks).sign(), length * (1 - stride)
        point = (turned * unit * shorter).clamp(wide.region.lower, wide.region.upper)
        hit = contest.query(samples, wide, point).amax(1, keepdim=True) > 0
        signs = turned.where(hit | (length == LONGEST_RAY), signs)
        length = shorter.where(hit, length)
        stride = torch.where(hit, stride * 3, stride / 3).clamp(LEAST_STRIDE, MOST_STRIDE)
    return signs, length, stride
