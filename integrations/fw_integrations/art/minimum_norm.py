"""The smallest perturbation as an ART evasion attack."""

from typing import Any, ClassVar

import numpy as np
from art.estimators.estimator import BaseEstimator
from torch import nn

from fw_integrations.art.base import CLASSIFIER_OR_REGRESSOR, HostAttack
from fw_integrations.signatures import chosen_seed
from fw_plugins.errors import InputError
from fw_plugins.evaluation.distances.smallest_perturbation import (
    SmallestPerturbation,
    nearest_examples,
)
from fw_plugins.evaluation.result.findings import warn_of
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.settings.values import arguments_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task


class FrankWolfeMinimumNorm(HostAttack):
    """Each sample's nearest example, or the sample itself if none lies within ``eps``.

    Without ``eps`` the search goes as far as ``clip_values``. ``run`` also returns the distances.
    """

    attack_params: ClassVar = [*HostAttack.attack_params, "effort"]
    _estimator_requirements = (BaseEstimator, CLASSIFIER_OR_REGRESSOR)

    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: float | None = None,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        targeted: bool = False,
        batch_size: int | None = None,
        effort: str = "standard",
        seed: int | None = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(estimator, eps_step=None, **arguments_of(locals(), "estimator"))

    def _core(self, threat: dict[str, Any]) -> EvaluationSettings:
        if self.targeted:
            raise InputError(
                "FrankWolfeMinimumNorm finds the nearest wrong class, so leave targeted=False. "
                "For chosen classes, use AutoStochasticFrankWolfe."
            )
        return EvaluationSettings.of(
            finds_distances=True,
            eps=0.0,
            norm=threat["norm"],
            max_eps=threat["eps"],
            bounds=threat["bounds"],
            task=self.task,
            effort=self.effort,
            batch_size=self.batch_size,
            seed=chosen_seed(self.seed),
            progress=self.verbose,
        )

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], mask: Any
    ) -> SmallestPerturbation:
        result = nearest_examples(
            self._core(threat), model, (np.asarray(x), y), cache=self._cache, mask=mask
        )
        warn_of(result.finding_counts)
        return result
