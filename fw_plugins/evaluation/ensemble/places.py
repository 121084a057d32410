"""A search that tries a patch in every place, for the samples that the gaps have nearly broken.

A patch is far from linear, so the best place can rank low by its gap. It ranks high by the model's
own answer to that place's vertex, which costs one forward pass.
"""

from typing import cast

import torch
from torch import Tensor

from fw_plugins.core.regions import PatchRegion
from fw_plugins.core.rows import select
from fw_plugins.models.model import Model
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.goals import Goal
from fw_plugins.problem.verifier import Problem, Verifier

# A large image has more places than are worth asking about. Its gaps choose this many.
MOST_PLACES = 1024
# So many of the places with the best answers get so many Frank-Wolfe steps.
REFINED_PLACES, STEPS = 12, 5


def search_places(
    model: Model, problem: Problem, verifier: Verifier, sample: Tensor, target: int
) -> None:
    """Put each place's vertex to the model, and refine the patches that did best.

    Args:
        model: The model. It needs a gradient.
        problem: The samples, their feasible set and their goal.
        verifier: Takes the best patches.
        sample: The number of one sample, as a tensor of length 1.
        target: The margin to raise.
    """

    def rows(count: int) -> tuple[FeasibleBatch, Goal]:
        samples = sample.repeat(count)
        return problem.feasible.batch(samples), select(problem.goal, samples)

    def margins(points: Tensor) -> Tensor:
        feasible, goal = rows(len(points))
        return goal.margin(model.scores(feasible.inputs(points), goal).logits)

    def gradients(points: Tensor) -> Tensor:
        feasible, goal = rows(len(points))
        _, [gradient] = model.gradients(
            feasible.inputs(points), lambda z: goal.margins(z)[:, target, None], goal=goal
        )
        return feasible.pull_back(gradient).nan_to_num(0.0, 1.0, -1.0)

    feasible = problem.feasible.batch(sample)
    region, origin = cast(PatchRegion, feasible.region), feasible.space.origin(1)
    direction = gradients(origin)
    corner, gaps = region.corner(direction, origin), region.window_sums(region.gains(direction))[0]
    places = gaps.topk(min(MOST_PLACES, int(gaps.isfinite().sum()))).indices

    def windows(chosen: Tensor) -> Tensor:
        return region.by_value(region.window(chosen))

    answers = torch.cat(
        [margins(corner * windows(part)) for part in places.split(model.batch_size)]
    )
    best = places[answers.nan_to_num(-torch.inf).argsort(descending=True)[:REFINED_PLACES]]
    for part in best.split(model.batch_size):
        window = windows(part)
        points = corner * window
        for step in range(1, STEPS + 1):
            points = points.lerp(region.corner(gradients(points), points) * window, 2 / (2 + step))
        # The leading vertex may have been better than where its steps ended.
        points = torch.cat([points, corner * window[:1]])
        verifier.verify(model, problem, sample.repeat(len(points)), points)
