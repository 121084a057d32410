"""Frank-Wolfe over (sample, rival class) pairs, each dropped once its gap rules it out."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fw_plugins.attacks.asfw import shrinking_legs
from fw_plugins.attacks.objective import AttackObjective
from fw_plugins.attacks.run import Leg
from fw_plugins.core.iterate import Iterate, Solution
from fw_plugins.core.loop import Observation, frank_wolfe
from fw_plugins.core.steps import Linear
from fw_plugins.evaluation.contest import Contest
from fw_plugins.problem.losses import leads
from fw_plugins.problem.neighbourhood import Neighbourhood

MOMENTUM = 0.25


class PairObjective(AttackObjective):
    """Ascends each row's rival, or the leg's loss. Its value is the margin, whoever leads."""

    def __init__(
        self,
        contest: Contest,
        samples: Tensor,
        near: Neighbourhood,
        leg: Leg,
        rivals: Tensor | None,
        slack: float | None,
        backwards: bool,
    ) -> None:
        super().__init__(contest.task, samples, near, leg.loss, lambda step: contest.draws)
        self.contest, self.samples, self.leg = contest, samples, leg
        self.rivals, self.slack, self.backwards = rivals, slack, backwards
        self.ascended = torch.zeros_like(near.clean[:, 0])
        self.fallen = contest.ledger.success.long()

    def score(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        seen = leads(logits, self.labels[rows])
        if self.rivals is None:
            loss, _ = super().score(logits, rows)
        else:
            loss = seen.gather(1, self.rivals[rows, None])[:, 0]
        self.ascended[rows] = loss.detach().to(self.ascended.dtype)
        if self.leg.widen == 1:
            self.contest.note(self.samples[rows], seen)
        return -loss if self.backwards else loss, seen.amax(1)

    def finished(self, step: int, seen: Observation, state: Iterate, vertex: Tensor) -> Tensor:
        samples = self.samples[state.rows]
        self.fallen.index_add_(0, samples, seen.success.long())
        done = (self.fallen[samples] > 0) | ~state.has_slope
        if self.slack is not None and step > 0:
            done |= self.ascended[state.rows] + self.slack * state.gap(vertex) < 0
        return done


def legs_for(contest: Contest, steps: int, size: float) -> list[Leg]:
    """A run from afar. L1 gets three times the steps, since most are spent in wider balls."""
    leg = Leg(steps, "margin", Linear(size), MOMENTUM)
    if contest.task.domain.threat.norm != "L1":
        return [leg]
    return shrinking_legs(replace(leg, rule=Linear(1.0)), 3 * steps)


def ascend(
    contest: Contest,
    samples: Tensor,
    near: Neighbourhood,
    start: Tensor,
    legs: Sequence[Leg],
    rivals: Tensor | None = None,
    slack: float | None = None,
    *,
    backwards: bool = False,
) -> Solution:
    """Take one pool of rows through the legs. A sample may have several rows.

    ``backwards`` goes against the gradient, and still keeps the highest margin that it meets.
    """
    for leg in legs:
        wide = leg.widen > 1
        here = contest.task.domain.around(samples, leg.widen) if wide else near
        # The gap at eps says little about where the wider balls will lead.
        objective = PairObjective(
            contest, samples, here, leg, rivals, slack if len(legs) == 1 else None, backwards
        )
        solution = frank_wolfe(
            objective,
            here.region,
            here.region.pull_inside(start),
            steps=leg.steps,
            rule=leg.rule,
            momentum=leg.momentum,
            stop=None if wide else objective.finished,
        )
        start = solution.point
        if not wide:
            contest.offer(samples, near, solution.point, solution.value)
    return solution
