"""Each measurement of a diagnosis, on the correctly classified samples of one problem."""

from dataclasses import replace

import torch
from torch import Tensor

from fw_plugins.attacks.run import Run
from fw_plugins.core.random import derive, symmetric
from fw_plugins.core.rows import select
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.diagnostics.result import Surface
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.jobs import Task
from fw_plugins.models.isolation import new_seed
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.problem.goals import Goal, LossName
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs
from fw_plugins.search.square import Square

STEPS, SQUARE_WIDTH = 20, 5
SURFACE_POINTS, SURFACE_REACH = 21, 1.5


def white_box(
    model: Model, problem: Problem, samples: Tensor, loss: LossName, targets: Tensor | None
) -> Run:
    """FW(20) from the clean point, with every step taken and no surrogate."""
    aimed = problem if targets is None else replace(problem, goal=Goal(targets, targeted=True))
    run = Run(model, aimed, lambda step: model.draws)
    search = FrankWolfe(
        steps=STEPS, rule=Harmonic(), loss=loss, stops=False, keeps_last=True, distortion=True
    )
    try:
        run.climb(search, "clean", samples)
    except NoGradientError:
        run.blind[:], run.distortion[:] = True, 0.0
    return run


def judged(model: Model, problem: Problem, samples: Tensor, found: Verifier) -> Verifier:
    """Any attack's examples, scored against the true labels."""
    best = Verifier.empty(problem)
    best.verify(model, problem, samples, found.points(select(problem, samples), samples))
    return best


def black_box(model: Model, problem: Problem, samples: Tensor, queries: int) -> Verifier:
    """Square from a random vertex, knowing nothing of what the gradient found."""
    search = Square(steps=max(queries // (model.draws * SQUARE_WIDTH), 1), width=SQUARE_WIDTH)
    best, jobs = (
        Verifier.empty(problem),
        Jobs.of(search, "vertex", samples, derive(samples, new_seed())),
    )
    best.verify(model, problem, *Engine(model).run(Task(jobs, problem, best)).claims())
    return best


def surface(model: Model, problem: Problem, sample: Tensor, found: Verifier) -> Surface:
    """``sample`` holds one index. The grid may leave the ball, but not the bounds."""
    problem = select(problem, sample)
    near, along = problem.near, found.points(problem, sample)
    across = near.region.farthest(symmetric(derive(sample, new_seed()), along.shape[1]).to(along))
    overlap = (across * along).sum() / along.square().sum()
    across = across - overlap.nan_to_num(0.0) * along
    offsets = torch.linspace(-SURFACE_REACH, SURFACE_REACH, SURFACE_POINTS, device=along.device)
    wide, losses = near.widened(2 * SURFACE_REACH), []
    for weights in torch.cartesian_prod(offsets, offsets).split(model.batch_size):
        logits = model.scores(wide.inputs(weights[:, :1] * along + weights[:, 1:] * across)).logits
        losses.append(-logits.log_softmax(1)[:, problem.goal.labels])
    return Surface(int(sample), offsets.cpu(), torch.cat(losses).view(SURFACE_POINTS, -1).cpu())
