"""One attack call in progress: Frank-Wolfe runs over batches, and what they have found."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fw_plugins.attacks.ledger import Ledger
from fw_plugins.attacks.objective import AttackObjective
from fw_plugins.attacks.result import AttackResult
from fw_plugins.attacks.task import Task
from fw_plugins.core.iterate import Solution
from fw_plugins.core.loop import StopRule, frank_wolfe
from fw_plugins.core.steps import StepRule
from fw_plugins.problem.losses import LossName
from fw_plugins.problem.neighbourhood import Neighbourhood


@dataclass(frozen=True)
class Leg:
    """A stretch of steps with one loss and one step rule, in a ball of ``widen`` times eps."""

    steps: int
    loss: LossName
    rule: StepRule
    momentum: float
    widen: float = 1.0


class Run:
    def __init__(self, task: Task, draws: Callable[[int], int]) -> None:
        self.task, self.draws = task, draws
        self.ledger = Ledger(task)
        self.gap = torch.full_like(self.ledger.margin, torch.nan)
        self.distortion = self.gap.clone()
        self.blind = torch.zeros_like(self.gap, dtype=torch.bool)

    def climb(
        self,
        samples: Tensor,
        near: Neighbourhood,
        start: Tensor,
        leg: Leg,
        *,
        steps_done: int = 0,
        stop: StopRule | None = None,
        distortion: bool = False,
    ) -> Solution:
        """Run one leg on one batch, and put the outcome before the verifier."""
        objective = AttackObjective(
            self.task, samples, near, leg.loss, lambda step: self.draws(steps_done + step)
        )
        solution = frank_wolfe(
            objective,
            near.region,
            start,
            steps=leg.steps,
            rule=leg.rule,
            momentum=leg.momentum,
            stop=stop,
            distortion=distortion,
        )
        if leg.widen == 1:
            verdict = self.ledger.offer(samples, near, solution.point)
            kept = (verdict.margin >= self.ledger.margin[samples]) | self.gap[samples].isnan()
            self.gap[samples[kept]] = solution.gap[kept].float()
            self.distortion[samples[kept]] = solution.distortion[kept].float()
            self.blind[samples] |= solution.blind | verdict.undefined
        return solution

    def result(self) -> AttackResult:
        ledger, device = self.ledger, self.ledger.examples.device
        return AttackResult(
            adversarial=ledger.examples,
            success=ledger.success.to(device),
            margin=ledger.margin.to(device),
            distance=ledger.distance.to(device),
            gap=self.gap.to(device),
            distortion=self.distortion.to(device),
            untested=(self.blind & ~ledger.success).to(device),
        )
