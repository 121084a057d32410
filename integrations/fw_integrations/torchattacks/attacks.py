"""SFW and ASFW, with the constructors of torchattacks' PGD and APGD."""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

import fw_plugins
from fw_integrations.torchattacks.base import HostAttack
from fw_plugins.attacks.base import Attack
from fw_plugins.core.checks import require_flag, require_number
from fw_plugins.core.devices import SearchPrecision
from fw_plugins.core.step_rules import Harmonic, StepRule
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import arguments_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task


class _GradientAttack(HostAttack):
    def __init__(self, name: str, model: nn.Module, **settings: Any) -> None:
        super().__init__(name, model, **settings)
        self.supported_mode = ["default", "targeted"]
        self._core()  # bad settings fail here, not at the first call

    @abstractmethod
    def _core(self) -> Attack: ...

    def _settings(self, *own: str) -> dict[str, Any]:
        shared = "steps momentum n_restarts seed loss eot_iter eot_growth eot_every batch_size"
        return {
            **self._threat(),
            **{name: getattr(self, name) for name in (*shared.split(), "precision", *own)},
            "targeted": self.targeted,
            "task": self.task,
            **self._manner(),
        }

    def _run(
        self, model: nn.Module, images: Tensor, labels: Any, **options: Any
    ) -> fw_plugins.AttackResult:
        return self._core().call_with(self._cache, model, images, labels, **options)


class SFW(_GradientAttack):
    """Stochastic Frank-Wolfe. Like PGD, it perturbs every image and returns the last iterate."""

    def __init__(
        self,
        model: nn.Module,
        eps: Numbers = 8 / 255,
        alpha: float | None = None,
        steps: int = 10,
        random_start: bool = False,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        norm: str = "Linf",
        momentum: float = 0.0,
        step_rule: StepRule = Harmonic(),
        n_restarts: int = 1,
        seed: int | None = None,
        loss: str = "ce",
        eot_iter: int = 1,
        eot_growth: float = 1.0,
        eot_every: int = 10,
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        batch_size: int | None = None,
        precision: SearchPrecision = "auto",
        verbose: bool = False,
    ) -> None:
        super().__init__("SFW", model, **arguments_of(locals(), "model"))

    def _core(self) -> Attack:
        if self.alpha is not None:  # no step needs it: each goes towards a vertex of the ball
            require_number("alpha", self.alpha, 0)
        require_flag("random_start", self.random_start)
        return fw_plugins.SFW(**self._settings("step_rule", "random_start"))


class ASFW(_GradientAttack):
    """Auto-Stochastic Frank-Wolfe, in APGD's place."""

    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: Numbers = 8 / 255,
        steps: int = 100,
        n_restarts: int = 1,
        seed: int | None = 0,
        loss: str = "ce",
        eot_iter: int = 1,
        rho: float = 0.75,
        verbose: bool = False,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        momentum: float = 0.25,
        step_size: float | None = None,
        margin_share: float = 0.5,
        eot_growth: float = 1.0,
        eot_every: int = 10,
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        batch_size: int | None = None,
        precision: SearchPrecision = "auto",
    ) -> None:
        super().__init__("ASFW", model, **arguments_of(locals(), "model"))

    def _core(self) -> Attack:
        return fw_plugins.ASFW(**self._settings("rho", "step_size", "margin_share"))
