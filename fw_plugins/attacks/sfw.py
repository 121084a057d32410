"""Stochastic Frank-Wolfe, with or without momentum: PGD's counterpart."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fw_plugins.attacks.base import Attack
from fw_plugins.attacks.run import Leg, Run
from fw_plugins.core.steps import Harmonic, StepRule
from fw_plugins.errors import InputTypeError


@dataclass(frozen=True, kw_only=True, eq=False)
class SFW(Attack):
    """Takes every step for every sample, the misclassified too, and returns the last iterate."""

    steps: int = 10
    momentum: float = 0.0
    seed: int | None = None
    step_rule: StepRule = field(default_factory=Harmonic)
    random_start: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.step_rule, StepRule):
            raise InputTypeError(
                f"step_rule must be a rule from fw_plugins.steps, such as Constant(0.5), "
                f"but is {self.step_rule!r}."
            )

    def _search(self, run: Run, advance: Callable[[int], object]) -> None:
        leg = Leg(self.steps, self.loss, self.step_rule, self.momentum)
        for samples in run.task.batches(run.task.all_rows):
            near = run.task.domain.around(samples)
            for restart in range(self.n_restarts):
                at_random = self.random_start or restart > 0
                start = near.region.random_point() if at_random else torch.zeros_like(near.clean)
                run.climb(samples, near, start, leg, distortion=True)
                advance(len(samples) * self.steps)
