"""Each measurement of a diagnosis, on the correctly classified samples of one task."""

from dataclasses import replace

import torch
from torch import Tensor

from fw_plugins.attacks.ledger import Ledger
from fw_plugins.attacks.objective import NoGradientError
from fw_plugins.attacks.run import Leg, Run
from fw_plugins.attacks.task import Task
from fw_plugins.core.steps import Harmonic
from fw_plugins.diagnostics.result import Surface
from fw_plugins.evaluation.contest import Contest
from fw_plugins.evaluation.square import square
from fw_plugins.problem.losses import LossName
from fw_plugins.search.blocks import patchwork

STEPS = 20
SURFACE_POINTS, SURFACE_REACH = 21, 1.5


def white_box(task: Task, samples: Tensor, loss: LossName, targets: Tensor | None = None) -> Run:
    """FW(20) from the clean point, with every step taken."""
    aimed = task if targets is None else replace(task, labels=targets, targeted=True)
    run = Run(aimed, lambda step: task.classifier.draws)
    leg = Leg(STEPS, loss, Harmonic(), 0.0)
    try:
        for batch in task.batches(samples):
            near = task.domain.around(batch)
            run.climb(batch, near, torch.zeros_like(near.clean), leg, distortion=True)
    except NoGradientError:
        run.blind[:], run.distortion[:] = True, 0.0
    return run


def judged(task: Task, samples: Tensor, found: Ledger) -> Ledger:
    """Any attack's examples, scored against the true labels."""
    ledger = Ledger(task)
    for batch in task.batches(samples):
        near = task.domain.around(batch)
        ledger.offer(batch, near, found.best_point(batch, near))
    return ledger


def black_box(task: Task, samples: Tensor, queries: int) -> Ledger:
    """Square from a random vertex, knowing nothing of what the gradient found."""
    contest = Contest(task, lambda stage: None)
    for batch in task.batches(samples):
        near = task.domain.around(batch)
        start = near.region.vertex(patchwork(near.shape, near.clean), torch.zeros_like(near.clean))
        square(contest, batch, near, start, max(queries // contest.draws, 1))
    return contest.ledger


@torch.no_grad()
def surface(task: Task, sample: Tensor, found: Ledger) -> Surface:
    """``sample`` holds one index. The grid may leave the ball, but not the bounds."""
    near, wide = task.domain.around(sample), task.domain.around(sample, 2 * SURFACE_REACH)
    along = found.best_point(sample, near)
    across = near.region.random_vertex()
    overlap = (across * along).sum() / along.square().sum()
    across = across - overlap.nan_to_num(0.0) * along
    offsets = torch.linspace(-SURFACE_REACH, SURFACE_REACH, SURFACE_POINTS, device=along.device)
    losses = []
    for weights in torch.cartesian_prod(offsets, offsets).split(task.batch_size):
        logits = task.classifier(
            wide.rounded_inputs(weights[:, :1] * along + weights[:, 1:] * across)
        )
        losses.append(-logits.log_softmax(1)[:, task.labels[sample]])
    return Surface(int(sample), offsets.cpu(), torch.cat(losses).view(SURFACE_POINTS, -1).cpu())
