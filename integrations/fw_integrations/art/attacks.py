"""SFW and ASFW, in the vocabulary of ART's PGD and APGD."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from art.estimators.classification.classifier import ClassifierMixin
from art.estimators.estimator import BaseEstimator, LossGradientsMixin
from torch import nn

import fw_plugins
from fw_integrations.art.base import HostAttack
from fw_integrations.signatures import arguments
from fw_plugins.attacks.base import Attack
from fw_plugins.core.steps import Harmonic, StepRule
from fw_plugins.problem.checks import require_choice, require_count
from fw_plugins.problem.threat import Numbers

LOSSES = {"cross_entropy": "ce", "margin": "margin", "difference_logits_ratio": "dlr"}
SAME_NAMES = ("momentum", "eot_iter", "eot_growth", "eot_every")


class _GradientAttack(HostAttack):
    attack_params: ClassVar = [*HostAttack.attack_params, "max_iter", "loss_type", *SAME_NAMES]
    _estimator_requirements = (BaseEstimator, LossGradientsMixin, ClassifierMixin)

    @abstractmethod
    def _core(self, threat: dict[str, Any]) -> Attack: ...

    def _settings(self, *own: str) -> dict[str, Any]:
        require_count("max_iter", self.max_iter)
        require_choice("loss_type", self.loss_type, LOSSES)
        names = ("targeted", "batch_size", "seed", *SAME_NAMES, *own)
        return {
            **{name: getattr(self, name) for name in names},
            "steps": self.max_iter,
            "loss": LOSSES[self.loss_type],
            "progress": self.verbose,
        }

    def _check_params(self) -> None:
        self._core(self._threat())

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], mask: Any
    ) -> fw_plugins.AttackResult:
        return self._core(threat)(model, x, y, mask=mask)


class StochasticFrankWolfe(_GradientAttack):
    """Stochastic Frank-Wolfe. Like PGD, it perturbs every sample and returns the last iterate."""

    attack_params: ClassVar = [*_GradientAttack.attack_params, "step_rule", "num_random_init"]

    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: Numbers = 8 / 255,
        max_iter: int = 10,
        targeted: bool = False,
        batch_size: int = 128,
        *,
        momentum: float = 0.0,
        step_rule: StepRule = Harmonic(),
        num_random_init: int = 0,
        loss_type: str = "cross_entropy",
        eot_iter: int = 1,
        eot_growth: float = 1.0,
        eot_every: int = 10,
        seed: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(estimator, **arguments(locals()))

    def _core(self, threat: dict[str, Any]) -> Attack:
        require_count("num_random_init", self.num_random_init, 0)
        return fw_plugins.SFW(
            **threat,
            **self._settings("step_rule"),
            random_start=self.num_random_init > 0,
            n_restarts=max(self.num_random_init, 1),
        )


class AutoStochasticFrankWolfe(_GradientAttack):
    """Auto-Stochastic Frank-Wolfe, in the place of ``AutoProjectedGradientDescent``."""

    attack_params: ClassVar = [
        *_GradientAttack.attack_params,
        *("nb_random_init", "rho", "step_size", "margin_share"),
    ]

    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: Numbers = 8 / 255,
        max_iter: int = 100,
        targeted: bool = False,
        batch_size: int = 128,
        *,
        nb_random_init: int = 1,
        loss_type: str = "cross_entropy",
        momentum: float = 0.25,
        rho: float = 0.75,
        step_size: float | None = None,
        margin_share: float = 0.5,
        eot_iter: int = 1,
        eot_growth: float = 1.0,
        eot_every: int = 10,
        seed: int | None = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(estimator, **arguments(locals()))

    def _core(self, threat: dict[str, Any]) -> Attack:
        require_count("nb_random_init", self.nb_random_init)
        return fw_plugins.ASFW(
            **threat,
            **self._settings("rho", "step_size", "margin_share"),
            n_restarts=self.nb_random_init,
        )
