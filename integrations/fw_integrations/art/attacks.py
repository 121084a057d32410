"""SFW and ASFW, in the vocabulary of ART's PGD and APGD."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from art.estimators.estimator import BaseEstimator, LossGradientsMixin
from scipy.stats import truncnorm
from torch import nn

import fw_plugins
from fw_integrations.art.base import CLASSIFIER_OR_REGRESSOR, HostAttack
from fw_integrations.signatures import mistakable, verbosity
from fw_plugins.attacks.base import Attack
from fw_plugins.core.checks import (
    as_tensor,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from fw_plugins.core.step_rules import Harmonic, StepRule
from fw_plugins.errors import InputError
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import arguments_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task

LOSSES = {"cross_entropy": "ce", "margin": "margin", "difference_logits_ratio": "dlr"}
SAME_NAMES = ("momentum", "eot_iter", "eot_growth", "eot_every")
# With decay=1 ART weighs all gradients alike, which a momentum can only approach.
MOST_MOMENTUM = 0.999


def _steps_beyond_eps(given: Mapping[str, Any]) -> bool:
    return bool(given["eps_step"] > as_tensor("eps", given["eps"]).max())


class _GradientAttack(HostAttack):
    attack_params: ClassVar = [*HostAttack.attack_params, "max_iter", "loss_type", *SAME_NAMES]
    _estimator_requirements = (BaseEstimator, LossGradientsMixin, CLASSIFIER_OR_REGRESSOR)

    def _settings(self, *own: str) -> dict[str, Any]:
        require_count("max_iter", self.max_iter)
        loss_type = "cross_entropy" if self.loss_type is None else self.loss_type
        require_choice("loss_type", loss_type, LOSSES)
        names = ("targeted", "task", "batch_size", "seed", *SAME_NAMES, *own)
        return {
            **{name: getattr(self, name) for name in names},
            "steps": self.max_iter,
            "loss": LOSSES[loss_type],
            "progress": verbosity(self.verbose),
        }

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], **options: Any
    ) -> fw_plugins.AttackResult:
        attack: Attack = self._core(threat)
        return attack.call_with(self._cache, model, x, y, **options)


class StochasticFrankWolfe(_GradientAttack):
    """Stochastic Frank-Wolfe. Like PGD, it perturbs every sample and returns the last iterate."""

    attack_params: ClassVar = [
        *_GradientAttack.attack_params,
        *("step_rule", "num_random_init", "decay", "random_eps"),
    ]

    @mistakable("eps_step", "max_iter", _steps_beyond_eps)
    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: Numbers = 8 / 255,
        eps_step: Numbers | None = None,
        decay: float | None = None,
        max_iter: int = 10,
        targeted: bool = False,
        num_random_init: int = 0,
        batch_size: int = 128,
        random_eps: bool = False,
        summary_writer: Any = False,
        verbose: bool = False,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        momentum: float = 0.0,
        step_rule: StepRule = Harmonic(),
        loss_type: str | None = "cross_entropy",
        eot_iter: int = 1,
        eot_growth: float = 1.0,
        eot_every: int = 10,
        seed: int | None = None,
    ) -> None:
        super().__init__(estimator, **arguments_of(locals(), "estimator", "summary_writer"))
        if summary_writer:
            warnings.warn(
                "Nothing is written to summary_writer. run() returns each margin and gap.",
                stacklevel=3,
            )

    def _core(self, threat: dict[str, Any]) -> Attack:
        require_count("num_random_init", self.num_random_init, 0)
        require_flag("random_eps", self.random_eps)
        return fw_plugins.SFW(
            **threat,
            **self._settings("step_rule") | {"momentum": self._momentum()},
            random_start=self.num_random_init > 0,
            n_restarts=max(self.num_random_init, 1),
        )

    def _momentum(self) -> Any:
        if self.decay is None:
            return self.momentum
        require_number("decay", self.decay, 0)
        if self.decay > 1 or self.momentum:
            raise InputError(
                f"decay sets the momentum, but they are {self.decay} and {self.momentum}. "
                "Give only one of them, from 0 to 1."
            )
        return min(self.decay, MOST_MOMENTUM)

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], **options: Any
    ) -> fw_plugins.AttackResult:
        if self.random_eps:
            eps = as_tensor("eps", self._core(threat).eps).cpu().numpy()
            share = truncnorm.rvs(0, 2, scale=0.5, size=eps.shape, random_state=self.seed)
            threat = threat | {"eps": eps * share}
        return super()._run(model, x, y, threat, **options)


class AutoStochasticFrankWolfe(_GradientAttack):
    """Auto-Stochastic Frank-Wolfe, in the place of ``AutoProjectedGradientDescent``."""

    attack_params: ClassVar = [
        *_GradientAttack.attack_params,
        *("nb_random_init", "rho", "step_size", "margin_share"),
    ]

    @mistakable("eps_step", "max_iter", _steps_beyond_eps)
    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: Numbers = 8 / 255,
        eps_step: Numbers | None = None,
        max_iter: int = 100,
        targeted: bool = False,
        nb_random_init: int = 1,
        batch_size: int = 128,
        loss_type: str | None = "cross_entropy",
        verbose: bool = False,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        momentum: float = 0.25,
        rho: float = 0.75,
        step_size: float | None = None,
        margin_share: float = 0.5,
        eot_iter: int = 1,
        eot_growth: float = 1.0,
        eot_every: int = 10,
        seed: int | None = 0,
    ) -> None:
        super().__init__(estimator, **arguments_of(locals(), "estimator"))

    def _core(self, threat: dict[str, Any]) -> Attack:
        require_count("nb_random_init", self.nb_random_init, 0)
        return fw_plugins.ASFW(
            **threat,
            **self._settings("rho", "step_size", "margin_share"),
            n_restarts=max(self.nb_random_init, 1),
        )
