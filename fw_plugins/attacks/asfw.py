"""ASFW: the auto-stochastic Frank-Wolfe attack, which chooses its own step sizes."""

from dataclasses import dataclass, replace

from torch import Tensor

from fw_plugins.attacks.base import Attack
from fw_plugins.attacks.run import AttackRun
from fw_plugins.core.checks import require_number
from fw_plugins.core.regions import Region
from fw_plugins.core.step_rules import Halving, Linear, Shrinking
from fw_plugins.errors import InputError
from fw_plugins.problem.objectives import Loss
from fw_plugins.search.frank_wolfe import AllSteps, FrankWolfe
from fw_plugins.search.search import Start


@dataclass(frozen=True, kw_only=True, eq=False)
class ASFW(Attack):
    """Auto-Stochastic Frank-Wolfe, the counterpart of APGD: Algorithm 4 of the SFW paper.

    It stops at a sample's first example, and otherwise returns its closest call. Use one object
    for many batches: it keeps what it has learned of the model.

    Args:
        norm: "Linf", "L2", "L1", "L0" or "patch".
        eps: The radius: one number, one for each sample, or for Linf any shape that broadcasts to
            the inputs.
        bounds: The valid range of the data, in the units of eps, or None.
        normalization: The ``(mean, std)`` of each channel that was already applied to the inputs.
        levels: Keep examples on this many values between the bounds: 256 for 8-bit images.
        scale: A feature may move by eps times its scale, and 0 freezes it.
        constraints: For the rows of a table, what else must hold.
        steps: The number of gradients in one run.
        momentum: The weight of the earlier gradients in the direction, from 0 to below 1.
        seed: The seed of the restarts and of a randomised model. None draws from the global
            generators, as PGD does.
        loss: "ce" for cross-entropy, "margin", or "dlr".
        targeted: Read the labels as the classes to reach.
        task: What the output means, from ``fw_plugins.tasks``. None is a classifier. For the
            others, "ce" is the soft maximum of the task's margins.
        n_restarts: The number of runs in all. Those after the first start at random.
        eot_iter: A randomised model's draws for each gradient. Left at 1, such a model gets the
            search of ``evaluate``, which has a loss, a momentum and step sizes of its own.
        eot_growth: A factor on the draws after every ``eot_every`` steps.
        eot_every: See ``eot_growth``.
        batch_size: The most samples in one call of the model. None chooses it by the device and
            the input's size. It halves if memory runs out.
        precision: That of the search, as for ``evaluate``. By default it is fp16 on a GPU, where
            that agrees with the model.
        progress: Show a progress bar.
        keep_modes: Attack the model in the train or eval modes that it is in, and not in eval mode.
        step_size: The algorithm's initial step size. None takes one full step, and goes on at 0.75.
        rho: The step size halves where fewer than this share of the steps raised the loss.
        margin_share: The share of the steps, at the end, that raise the margin and not ``loss``.

    Raises:
        InputError: If a setting is out of range.
    """

    steps: int = 100
    momentum: float = 0.25
    seed: int | None = 0
    step_size: float | None = None
    rho: float = 0.75
    margin_share: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("rho", self.rho)
        require_number("margin_share", self.margin_share)
        if self.step_size is not None:
            require_number("step_size", self.step_size)
        if not 0 <= self.margin_share < 1:
            raise InputError(
                f"margin_share must be at least 0 and below 1, but is {self.margin_share}."
            )
        self._halving()  # which checks its settings

    def _halving(self) -> Halving:
        if self.step_size is None:
            return Halving(rho=self.rho, first=1.0)
        return Halving(self.step_size, self.rho)

    def _phases(self, region: type[Region]) -> list[FrankWolfe]:
        """Return Algorithm 4 on ``loss``, then a search on the margin, which decides success."""
        finish = int(self.steps * self.margin_share)
        first = FrankWolfe(
            steps=self.steps - finish,
            objective=Loss(self.loss),
            rule=self._halving(),
            momentum=self.momentum,
        )
        second = replace(first, steps=finish, objective=Loss("margin"), rule=Linear(0.75))
        if finish and region.is_sparse and self.steps >= 5:
            # A short opening retires the easy samples, and solves a linear model. The rest begins
            # in wider balls, and turns to the margin once it is back at eps.
            first = replace(first, steps=self.steps // 12)
            steps, rule = self.steps - first.steps, Shrinking()
            objective = Loss(self.loss, margin_from=rule.radii(steps).index(1.0))
            second = replace(first, steps=steps, objective=objective, rule=rule)
        return [phase for phase in (first, second) if phase.steps]

    def _search(self, run: AttackRun, samples: Tensor) -> None:
        run.verifier.verify_clean(run.model, run.problem)
        self._take_phases(run, "clean", samples)
        for _ in range(1, self.n_restarts):
            if not run.model.traits.mixes_samples:
                samples = samples[run.verifier.fooled[samples] < 1]
            with run.restart():
                self._take_phases(run, "uniform", samples)

    def _take_phases(self, run: AttackRun, start: Start, samples: Tensor) -> None:
        step = 0
        for phase in self._phases(run.problem.feasible.kind):
            if run.model.traits.mixes_samples:  # batch statistics need the batch kept whole
                run.search(replace(phase, stopping=AllSteps()), start, samples, step)
            else:
                samples = samples[run.verifier.fooled[samples] < 1]
                # Where the last phase found no gradient, only a jump can help.
                is_stuck = run.no_gradient[samples] & (step > 0 and not run.surrogates)
                run.search(phase, start, samples[~is_stuck], step)
                run.search(phase, "vertex", samples[is_stuck], step)
            step, start = step + phase.steps, "best"
