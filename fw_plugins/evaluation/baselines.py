"""The attacks that a paper sets beside its figure: FGSM, PGD-20, and the real AutoAttack.

Each runs alone on a chunk whose result is finished. Their examples count like any other, so they
can only lower the figure.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.rows import indices, select
from fw_plugins.core.transfers import HOST
from fw_plugins.data.dataset import Chunk
from fw_plugins.errors import InputError
from fw_plugins.evaluation.comparison import AutoAttackComparison
from fw_plugins.evaluation.costs import Cost, add_costs
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.external import run_autoattack
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.verdicts import BASELINES
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tasks import Classification

PGD_STEPS = 20
PGD_STEP_SIZE = 1 / 4  # of eps: 2/255 at 8/255
AUTOATTACK = "autoattack"
# The stages that are not the ensemble's own.
OTHERS = (*BASELINES, AUTOATTACK)

Baseline = Callable[[Model, FeasibleBatch, Tensor, Tensor], Tensor]
"""Maps a batch, its labels and its seeds to a point for each sample."""


def problem_of(threat: Threat, model: Model, x: Tensor, labels: Tensor) -> Problem:
    """Return the problem of making the model misclassify ``x``."""
    return Problem(threat.around(x, model.device), Classification().goal_for(model, x, labels))


def fgsm(model: Model, feasible: FeasibleBatch, labels: Tensor, seeds: Tensor) -> Tensor:
    """Return the points of FGSM (Goodfellow et al., 2015): one step of length eps."""
    return _step(model, feasible, labels, torch.zeros_like(feasible.clean), 1)


def pgd(model: Model, feasible: FeasibleBatch, labels: Tensor, seeds: Tensor) -> Tensor:
    """Return the last points of PGD (Madry et al., 2018), from a random start, with no tricks."""
    region = feasible.region
    point = symmetric(seeds, feasible.clean.shape[1]).to(feasible.clean)
    if not region.is_box:
        point = region.unit_step(point) * uniform(derive(seeds, 0), 1).to(point)
    point = region.pull_inside(point * region.eps)
    for _ in range(PGD_STEPS):
        point = _step(model, feasible, labels, point, PGD_STEP_SIZE)
    return point


def _step(
    model: Model, feasible: FeasibleBatch, labels: Tensor, point: Tensor, size: float
) -> Tensor:
    """Take one projected step up the cross-entropy, of ``size`` times eps."""
    try:
        _, (gradient,) = model.gradients(
            feasible.inputs(point),
            lambda logits: cross_entropy(logits, labels, reduction="none")[:, None],
        )
    except NoGradientError:
        return point
    region = feasible.region
    gradient = feasible.pull_back(gradient).nan_to_num(0, 0, 0)
    if region.is_whole:  # eps is no length: step towards the vertex, and keep the largest moves
        return region.pull_inside(point + size * region.farthest(gradient))
    point = point + size * region.eps * region.unit_step(gradient)
    if not region.is_box:  # onto the ball first, and then into the bounds, as the papers do
        point = region.unit_step(point) * region.norm(point).minimum(region.eps)
    return region.pull_inside(point)


def with_baselines(
    result: Evaluation, ensemble: Ensemble, model: Model, chunk: Chunk
) -> Evaluation:
    """Return a chunk's result with FGSM and PGD-20 at each radius that lacks them."""
    positions = torch.arange(chunk.first, chunk.first + len(result), device=HOST)
    seeds = derive(torch.full_like(positions, int(ensemble.seed) % 2**32), positions)
    correct = indices(result.correct.cpu())
    attacks: dict[str, Baseline] = dict(zip(BASELINES, (fgsm, pgd), strict=True))
    for index, eps in enumerate(result.radii):
        problem = problem_of(replace(ensemble.threat, eps=eps), model, chunk.x, result.labels)
        for name, attack in attacks.items():
            if (name, eps) in result.baseline_counts:
                continue
            verifier = Verifier.empty(problem)
            passes, began = model.passes, time.perf_counter()
            with seeded(int(seeds[0]), model.device), model.lowered(None):
                for batch in correct.split(model.batch_size) if len(correct) and eps else ():
                    labels, own_seeds = problem.goal.labels[batch], seeds[batch]
                    points = attack(
                        model,
                        problem.feasible.batch(batch),
                        labels.to(model.device),
                        own_seeds.to(model.device),
                    )
                    verifier.verify(model, problem, batch, points)
            cost = Cost(model.passes - passes, time.perf_counter() - began)
            unbroken = len(correct) - int(verifier.broken.sum())
            result = _with_examples(result, name, verifier, index, cost)
            result = replace(
                result, baseline_counts={**result.baseline_counts, (name, eps): unbroken}
            )
    return result


def require_autoattack(ensemble: Ensemble) -> None:
    """Refuse a comparison with AutoAttack under a threat that it does not know."""
    if ensemble.variant or ensemble.threat.levels is not None:
        raise InputError(
            "AutoAttack knows only a plain ball: no targets, top_k, reject, task, scale, levels or "
            "union of norms. Leave out autoattack for this threat."
        )


def with_autoattack(
    result: Evaluation, ensemble: Ensemble, model: Model, chunk: Chunk, count: int
) -> Evaluation:
    """Return a chunk's result, compared with the real AutoAttack at the largest radius.

    Args:
        result: The chunk's result. The samples that it has already compared are not run again.
        ensemble: The settings that gave it.
        model: The model.
        chunk: The samples.
        count: The comparison covers this many samples from the start of the whole data.
    """
    rows = slice(len(result.autoattack or ()), max(count - chunk.first, 0))
    samples = torch.arange(len(result), device=HOST)[rows]
    if len(samples) == 0:
        return result
    threat = replace(ensemble.threat, eps=result.radii[-1])
    problem = problem_of(threat, model, chunk.x, result.labels)
    verifier = Verifier.empty(problem)
    correct = result.correct.cpu()[rows]
    passes, began = model.passes, time.perf_counter()
    with seeded(ensemble.seed, model.device), model.lowered(None):
        attacks = run_autoattack(
            model, problem, verifier, samples[correct], seed=ensemble.seed, as_published=True
        )
    cost = Cost(model.passes - passes, time.perf_counter() - began)

    ours = sum((own for name, own in result.stages.items() if name not in OTHERS), Cost())
    share = len(samples) / len(result)
    left_to_others = torch.tensor([stage in OTHERS for stage in result.broken_by], device=HOST)
    comparison = AutoAttackComparison(
        robust=correct & ~verifier.broken[rows],
        ours=(result.robust.cpu() | left_to_others)[rows],
        passes=cost.passes,
        seconds=cost.seconds,
        our_passes=round(ours.passes * share),
        our_seconds=ours.seconds * share,
        attacks=attacks,
    )
    # FAB's examples often lie within a smaller radius of the curve too.
    smaller = torch.tensor(result.radii[:-1], device=HOST)
    unbroken_radii = (verifier.distance[:, None] > smaller).sum(1)
    result = _with_examples(result, AUTOATTACK, verifier, unbroken_radii, cost)
    return replace(result, autoattack=AutoAttackComparison.join([result.autoattack, comparison]))


def _with_examples(
    result: Evaluation, stage: str, verifier: Verifier, unbroken_radii: Tensor | int, cost: Cost
) -> Evaluation:
    """Take over the examples that leave a sample with fewer ``unbroken_radii`` than it had."""
    unbroken_radii = torch.as_tensor(unbroken_radii, device=HOST).expand(len(result))
    rows = indices(verifier.broken & (unbroken_radii < result.unbroken_radii.cpu()))
    broken_by = list(result.broken_by)
    costs = [result.stages, {stage: replace(cost, broken=len(rows))}]
    for row in rows.tolist():
        if (earlier := broken_by[row]) is not None:
            costs.append({earlier: Cost(broken=-1)})
        broken_by[row] = stage

    def merged(old: Tensor, new: Tensor) -> Tensor:
        return old.index_copy(0, rows.to(old.device), select(new, rows).to(old))

    return replace(
        result,
        unbroken_radii=merged(result.unbroken_radii, unbroken_radii),
        adversarial=merged(result.adversarial, verifier.examples),
        adversarial_prediction=merged(result.adversarial_prediction, verifier.prediction),
        margin=merged(result.margin, verifier.margin),
        distance=merged(result.distance, verifier.distance),
        proved=merged(result.proved, verifier.proved),
        broken_by=tuple(broken_by),
        stages=add_costs(costs),
    )
