"""The ensemble as an ART evasion attack."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from art.attacks.attack import EvasionAttack
from art.estimators.classification.classifier import ClassifierMixin
from art.estimators.estimator import BaseEstimator
from torch import Tensor, nn

from fw_integrations.art.base import HostAttack
from fw_integrations.signatures import arguments
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.findings import warn_of
from fw_plugins.evaluation.members import Member
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.problem.threat import Numbers


class FrankWolfeAutoAttack(HostAttack):
    """The Frank-Wolfe ensemble. It also serves classifiers that have no gradients."""

    attack_params: ClassVar = [*HostAttack.attack_params, "effort", "attacks", "precision"]
    _estimator_requirements = (BaseEstimator, ClassifierMixin)

    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: Numbers = 8 / 255,
        effort: str = "standard",
        batch_size: int | None = None,
        *,
        attacks: Sequence[EvasionAttack] = (),
        precision: str = "model",
        seed: int = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(estimator, **arguments(locals()))

    def _core(self, threat: dict[str, Any]) -> Ensemble:
        if self.targeted:
            raise InputError(
                "FrankWolfeAutoAttack is untargeted. For targets, use AutoStochasticFrankWolfe."
            )
        if not all(isinstance(attack, EvasionAttack) for attack in self.attacks):
            raise InputTypeError("attacks must be a list of ART evasion attacks.")
        return Ensemble(
            **threat,
            **{name: getattr(self, name) for name in ("effort", "seed", "batch_size", "precision")},
            members=[_member(attack) for attack in self.attacks],
            progress=self.verbose,
        )

    def _check_params(self) -> None:
        self._core(self._threat())

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], mask: Any
    ) -> Evaluation:
        result = self._core(threat)(model, (np.asarray(x), y), mask=mask)
        warn_of(result.doubts)
        return result


def _member(attack: EvasionAttack) -> Member:
    def generate(x: Tensor, y: Tensor) -> Any:
        one_hot = np.eye(attack.estimator.nb_classes, dtype=np.float32)[y.cpu().numpy()]
        return attack.generate(x.cpu().numpy(), one_hot)

    generate.__name__ = type(attack).__name__
    return generate
