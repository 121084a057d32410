"""SFW: the stochastic Frank-Wolfe attack, with or without momentum."""

from dataclasses import dataclass, field

from torch import Tensor

from fw_plugins.attacks.base import Attack
from fw_plugins.attacks.run import AttackRun
from fw_plugins.core.checks import require_flag
from fw_plugins.core.step_rules import Harmonic, StepRule
from fw_plugins.errors import InputTypeError
from fw_plugins.models.model import Model
from fw_plugins.problem.objectives import Loss
from fw_plugins.search.frank_wolfe import AllSteps, FrankWolfe


@dataclass(frozen=True, kw_only=True, eq=False)
class SFW(Attack):
    """Stochastic Frank-Wolfe, the counterpart of PGD: Algorithm 3 of the SFW paper.

    It takes every step for every sample, also the misclassified, and returns the last iterate.
    Use one object for many batches: it keeps what it has learned of the model.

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
        step_rule: A rule from ``fw_plugins.steps``. The default is ``Harmonic()``.
        random_start: Start the first run at random too.

    Raises:
        InputError: If a setting is out of range.
    """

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

    def _labels(self, y: Tensor, model: Model) -> Tensor:
        """Training loops mix labels, also half and half."""
        return self._task.hard_labels(y, model)

    def _search(self, run: AttackRun, samples: Tensor) -> None:
        search = FrankWolfe(
            steps=self.steps,
            objective=Loss(self.loss),
            rule=self.step_rule,
            stopping=AllSteps(),
            momentum=self.momentum,
            observes_distortion=True,
        )
        run.search(search, "uniform" if self.random_start else "clean", samples)
        for _ in range(1, self.n_restarts):
            with run.restart():
                run.search(search, "uniform", samples)
