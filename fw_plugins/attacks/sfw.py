"""Stochastic Frank-Wolfe, with or without momentum: PGD's counterpart."""

from dataclasses import dataclass, field

from torch import Tensor

from fw_plugins.attacks.base import Attack
from fw_plugins.attacks.run import Run
from fw_plugins.core.checks import leading_classes, require_flag
from fw_plugins.core.step_rules import Harmonic, StepRule
from fw_plugins.errors import InputTypeError
from fw_plugins.search.frank_wolfe import FrankWolfe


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
        require_flag("random_start", self.random_start)
        if not isinstance(self.step_rule, StepRule):
            raise InputTypeError(
                f"step_rule must be a rule from fw_plugins.steps, such as Constant(0.5), "
                f"but is {self.step_rule!r}."
            )

    def _labels(self, y: Tensor, classes: int) -> Tensor:
        """Training loops mix labels, also half and half."""
        return leading_classes(y, classes) if y.shape[1:] == (classes,) else y

    def _search(self, run: Run, samples: Tensor) -> None:
        search = FrankWolfe(
            steps=self.steps,
            rule=self.step_rule,
            loss=self.loss,
            momentum=self.momentum,
            stops=False,
            keeps_last=True,
            distortion=True,
        )
        for restart in range(self.n_restarts):
            run.climb(search, "uniform" if self.random_start or restart else "clean", samples)
