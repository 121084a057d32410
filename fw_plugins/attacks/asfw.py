"""Auto-Stochastic Frank-Wolfe: APGD's counterpart, for evaluation."""

from dataclasses import dataclass, replace

from torch import Tensor

from fw_plugins.attacks.base import Attack
from fw_plugins.attacks.run import Run
from fw_plugins.core.checks import require_number
from fw_plugins.core.step_rules import Halving, Linear, Shrinking
from fw_plugins.errors import InputError
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.search import Start


@dataclass(frozen=True, kw_only=True, eq=False)
class ASFW(Attack):
    """Retires a sample once it is misclassified, and otherwise returns its closest call."""

    steps: int = 100
    momentum: float = 0.25
    seed: int | None = 0
    step_size: float | None = None
    """Algorithm 4's initial step size. None takes one full step and goes on at 0.75."""
    rho: float = 0.75
    margin_share: float = 0.5
    """The share of the steps, at the end, that ascend the margin itself instead of ``loss``."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rho", "margin_share", *(() if self.step_size is None else ("step_size",))):
            require_number(name, getattr(self, name))
        if not 0 <= self.margin_share < 1:
            raise InputError(
                f"margin_share must be at least 0 and below 1, but is {self.margin_share}."
            )
        self._halving()

    def _halving(self) -> Halving:
        if self.step_size is None:
            return Halving(rho=self.rho, first=1.0)
        return Halving(self.step_size, self.rho)

    def _phases(self, norm: str) -> list[FrankWolfe]:
        """Algorithm 4 on ``loss``, then the margin, whose maximum decides the prediction."""
        finish = int(self.steps * self.margin_share)
        main = FrankWolfe(
            steps=self.steps - finish,
            rule=self._halving(),
            loss=self.loss,
            momentum=self.momentum,
            keeps_last=True,
        )
        if finish and norm == "L1" and self.steps >= 5:
            # A short opening retires the easy samples, and solves a linear model.
            first = self.steps // 12
            phases = [
                replace(main, steps=first),
                replace(main, steps=self.steps - first, rule=Shrinking()),
            ]
        else:
            phases = [main, replace(main, steps=finish, rule=Linear(0.75), loss="margin")]
        return [phase for phase in phases if phase.steps]

    def _search(self, run: Run, samples: Tensor) -> None:
        run.best.verify_clean(run.model, run.problem)
        for restart in range(self.n_restarts):
            done = 0
            start: Start = "uniform" if restart else "clean"
            for phase in self._phases(run.problem.near.space.norm):
                if run.model.mixes_samples:  # batch statistics need the batch kept whole
                    run.climb(replace(phase, stops=False), start, samples, done)
                else:
                    samples = samples[run.best.fooled[samples] < 1]
                    is_lost = run.blind[samples] & (done > 0) & (not run.surrogates)
                    run.climb(phase, start, samples[~is_lost], done)
                    run.climb(phase, "vertex", samples[is_lost], done)  # a flat spot needs a jump
                done, start = done + phase.steps, "best"
