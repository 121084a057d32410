"""FGSM and PGD-20 as papers run them: on cross-entropy, judged at the last step, with no tricks."""

import time
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fw_plugins.core.random import derive, symmetric, uniform
from fw_plugins.core.regions import Region
from fw_plugins.core.rows import indices, select
from fw_plugins.data.chunks import Chunk
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.result import BASELINES, Cost, Evaluation, add_costs
from fw_plugins.models.isolation import seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier, goal_of

PGD_STEPS, PGD_STEP_SIZE = 20, 1 / 4  # of eps: 2/255 at 8/255


def problem_of(threat: Threat, model: Model, x: Tensor, labels: Tensor) -> Problem:
    return Problem(threat.around(x, model.device), goal_of(model, x, labels, targeted=False))


def fgsm(model: Model, problem: Problem, seeds: Tensor) -> Tensor:
    return _step(model, problem, torch.zeros_like(problem.feasible.batch().clean), 1)


def pgd(model: Model, problem: Problem, seeds: Tensor) -> Tensor:
    region, clean = problem.feasible.batch().region, problem.feasible.batch().clean
    point = symmetric(seeds, clean.shape[1]).to(clean)
    if not region.is_box:
        point = _unit(region, point) * uniform(derive(seeds, 0), 1).to(clean)
    point = region.pull_inside(point * region.eps)
    for _ in range(PGD_STEPS):
        point = _step(model, problem, point, PGD_STEP_SIZE)
    return point


def _step(model: Model, problem: Problem, point: Tensor, size: float) -> Tensor:
    near, goal, region = problem.feasible.batch(), problem.goal, problem.feasible.batch().region

    def losses(logits: Tensor) -> Tensor:
        return cross_entropy(logits, goal.labels.to(logits.device), reduction="none")[:, None]

    try:
        _, (gradient,) = model.gradients(near.inputs(point), losses)
    except NoGradientError:
        return point
    point = point + size * region.eps * _unit(region, near.pull_back(gradient).nan_to_num(0, 0, 0))
    if not region.is_box:
        point = _unit(region, point) * region.norm(point).minimum(region.eps)
    return region.pull_inside(point)


def _unit(region: Region, direction: Tensor) -> Tensor:
    if region.is_box:
        return direction.sign()
    return (direction / region.norm(direction)).nan_to_num(0, 0, 0)


def with_baselines(
    result: Evaluation, ensemble: Ensemble, model: Model, chunk: Chunk
) -> Evaluation:
    """One chunk's result, with the baselines that it lacks. Their examples count like any other."""
    positions = torch.arange(chunk.first, chunk.first + len(result), device="cpu")
    seeds = derive(torch.full_like(positions, int(ensemble.seed) % 2**32), positions)
    correct = indices(result.correct.cpu())
    for index, eps in enumerate(result.radii):
        threat = replace(ensemble.threat, eps=eps)
        problem = problem_of(threat, model, chunk.x, result.labels)
        for name, attack in zip(BASELINES, (fgsm, pgd), strict=True):
            if (name, eps) in result.held_against:
                continue
            best, passes, began = Verifier.empty(problem), model.passes, time.perf_counter()
            with seeded(int(seeds[0]), model.device), model.lowered(None):
                for batch in correct.split(model.batch_size) if len(correct) and eps else ():
                    points = attack(model, select(problem, batch), seeds[batch].to(model.device))
                    best.verify(model, problem, batch, points)
            cost = Cost(model.passes - passes, time.perf_counter() - began)
            held = len(correct) - int(best.broken.sum())
            result = replace(
                _lowered(result, name, index, best, cost),
                held_against={**result.held_against, (name, eps): held},
            )
    return result


def _lowered(result: Evaluation, name: str, index: int, best: Verifier, cost: Cost) -> Evaluation:
    """With the examples of samples that were thought to withstand radius ``index``."""
    rows = indices(best.broken & (result.withstood.cpu() > index))
    broken_by, costs = list(result.broken_by), [result.stages, {name: cost + Cost(0, 0, len(rows))}]
    for row in rows.tolist():
        if (stage := broken_by[row]) is not None:
            costs.append({stage: Cost(broken=-1)})
        broken_by[row] = name

    def merged(old: Tensor, new: Tensor) -> Tensor:
        return old.index_copy(0, rows.to(old.device), select(new, rows).to(old))

    return replace(
        result,
        withstood=merged(result.withstood, torch.full_like(result.withstood, index)),
        adversarial=merged(result.adversarial, best.examples),
        adversarial_prediction=merged(result.adversarial_prediction, best.prediction),
        margin=merged(result.margin, best.margin),
        distance=merged(result.distance, best.distance),
        broken_by=tuple(broken_by),
        stages=add_costs(costs),
    )
