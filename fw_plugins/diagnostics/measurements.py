"""The measurements of a diagnosis, each on the correctly classified samples of one problem."""

from dataclasses import replace

import torch
from torch import Tensor

from fw_plugins.attacks.run import AttackRun
from fw_plugins.core.random import derive, symmetric
from fw_plugins.core.rows import select
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.diagnostics.result import Surface
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.jobs import Submission
from fw_plugins.models.isolation import new_seed
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.problem.goals import LossName, PredictLabel
from fw_plugins.problem.objectives import Loss
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Jobs
from fw_plugins.search.square import Square
from fw_plugins.search.stopping import AllSteps

STEPS, SQUARE_WIDTH = 20, 5
SURFACE_POINTS, SURFACE_REACH = 21, 1.5


def white_box(
    engine: Engine, problem: Problem, samples: Tensor, loss: LossName, targets: Tensor | None
) -> AttackRun:
    """Run 20 Frank-Wolfe steps from the clean point, all of them, and without any surrogate."""
    if targets is not None:
        problem = replace(problem, goal=PredictLabel(targets, engine.model.classes))
    run = AttackRun(engine, problem)
    search = FrankWolfe(
        steps=STEPS,
        objective=Loss(loss),
        rule=Harmonic(),
        stopping=AllSteps(),
        observes_distortion=True,
    )
    try:
        run.search(search, "clean", samples)
    except NoGradientError:
        run.no_gradient[:], run.distortion[:] = True, 0.0
    return run


def judged(model: Model, problem: Problem, samples: Tensor, found: Verifier) -> Verifier:
    """Return the verdicts on any attack's examples, against the true labels."""
    verifier = Verifier.empty(problem)
    verifier.verify_inputs(model, problem, samples, select(found.examples, samples))
    return verifier


def black_box(engine: Engine, problem: Problem, samples: Tensor, queries: int) -> Verifier:
    """Run Square from a random vertex, knowing nothing of what the gradient found."""
    steps = max(queries // (engine.model.draws * SQUARE_WIDTH), 1)
    search, seeds = Square(steps=steps, width=SQUARE_WIDTH), derive(samples, new_seed())
    verifier = Verifier.empty(problem)
    submission = Submission(Jobs.of(search, "vertex", samples, seeds), problem, verifier)
    verifier.verify(engine.model, problem, *engine.run(submission).claims())
    return verifier


def surface(model: Model, problem: Problem, sample: Tensor, found: Verifier) -> Surface:
    """Return the loss on a plane through one sample. It may leave the ball, but not the bounds."""
    batch = problem.feasible.batch(sample)
    along = found.points(batch, sample)
    across = batch.region.farthest(symmetric(derive(sample, new_seed()), along.shape[1]).to(along))
    overlap = (across * along).sum() / along.square().sum()
    across = across - overlap.nan_to_num(0.0) * along
    offsets = torch.linspace(-SURFACE_REACH, SURFACE_REACH, SURFACE_POINTS, device="cpu")
    wide, label, losses = batch.widened(2 * SURFACE_REACH), int(problem.goal.labels[sample]), []
    for weights in torch.cartesian_prod(offsets, offsets).to(along).split(model.batch_size):
        logits = model.scores(wide.inputs(weights[:, :1] * along + weights[:, 1:] * across)).logits
        losses.append(-logits.log_softmax(1)[:, label])
    return Surface(int(sample), offsets, torch.cat(losses).view(SURFACE_POINTS, -1).cpu())
