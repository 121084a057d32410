"""The ensemble and the smallest perturbation, as ART evasion attacks."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from art.attacks.attack import EvasionAttack
from art.estimators.estimator import BaseEstimator
from torch import Tensor, nn

from fw_integrations.art.base import CLASSIFIER_OR_REGRESSOR, HostAttack, name_of_norm
from fw_integrations.signatures import chosen_seed, verbosity
from fw_plugins.core.checks import require_count
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.distances.smallest_perturbation import (
    SmallestPerturbation,
    nearest_examples,
)
from fw_plugins.evaluation.ensemble.outside import Member
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.findings import warn_of
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import arguments_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task, task_of


class FrankWolfeAutoAttack(HostAttack):
    """The Frank-Wolfe ensemble. It also serves estimators that have no gradients."""

    attack_params: ClassVar = [
        *HostAttack.attack_params,
        *("effort", "attacks", "precision", "estimator_orig", "parallel_pool_size"),
    ]
    _estimator_requirements = (BaseEstimator, CLASSIFIER_OR_REGRESSOR)

    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: Numbers = 8 / 255,
        eps_step: Numbers | None = None,
        attacks: Sequence[EvasionAttack] | None = None,
        batch_size: int | None = None,
        estimator_orig: Any = None,
        targeted: bool = False,
        parallel_pool_size: int = 0,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        effort: str = "standard",
        precision: str = "model",
        seed: int | None = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(estimator, **arguments_of(locals(), "estimator"))

    def _core(self, threat: dict[str, Any]) -> EvaluationSettings:
        if self.targeted:
            raise InputError(
                "FrankWolfeAutoAttack chooses its own target classes, so leave targeted=False. To "
                "try every class, give AutoStochasticFrankWolfe to ART's AutoAttack(targeted=True)."
            )
        if self.estimator_orig is not None and self.estimator_orig is not self.estimator:
            raise InputError(
                "The estimator itself judges every example. Pass estimator_orig in its place, and "
                "put attacks that are built on the other one in attacks."
            )
        require_count("parallel_pool_size", self.parallel_pool_size, 0)
        attacks = () if self.attacks is None else self.attacks
        self._check_members(attacks)
        return EvaluationSettings.of(
            **threat,
            **{name: getattr(self, name) for name in ("effort", "batch_size", "precision")},
            task=self.task,
            seed=chosen_seed(self.seed),
            members=[_member(attack, task_of(self.task)) for attack in attacks],
            progress=verbosity(self.verbose),
        )

    def _check_members(self, attacks: Any) -> None:
        """A member under another threat adds next to nothing, though it seems to have been run."""
        if not isinstance(attacks, Sequence) or not all(
            isinstance(attack, EvasionAttack) for attack in attacks
        ):
            raise InputTypeError("attacks must be a list of ART evasion attacks.")
        for attack in attacks:
            agrees = {
                "norm": name_of_norm(getattr(attack, "norm", self.norm)) == name_of_norm(self.norm),
                "eps": _are_equal(getattr(attack, "eps", self.eps), self.eps),
                "targeted": not attack.targeted,
            }
            if name := next((name for name in agrees if not agrees[name]), None):
                raise InputError(
                    f"The member {type(attack).__name__} has {name}={getattr(attack, name)}, but "
                    f"the evaluation has {name}={getattr(self, name)}. Give it the same eps and "
                    "norm, and leave it untargeted."
                )
            self._check_members(getattr(attack, "attacks", None) or ())

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], **options: Any
    ) -> Evaluation:
        result = run_in_memory(
            self._core(threat), model, (np.asarray(x), y), cache=self._cache, **options
        )
        warn_of(result.finding_counts)
        return result


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return np.allclose(one, other, rtol=1e-6, atol=0)
    except ValueError:  # shapes that do not broadcast
        return False


def _member(attack: EvasionAttack, task: Task) -> Member:
    def generate(x: Tensor, y: Tensor) -> Any:
        labels = y.cpu().numpy()
        if task.has_classes:
            labels = np.eye(attack.estimator.nb_classes)[labels]
        return attack.generate(x.cpu().numpy(), labels.astype(np.float32))

    generate.__name__ = type(attack).__name__
    return generate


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
            progress=verbosity(self.verbose),
        )

    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], **options: Any
    ) -> SmallestPerturbation:
        result = nearest_examples(
            self._core(threat), model, (np.asarray(x), y), cache=self._cache, **options
        )
        warn_of(result.finding_counts)
        return result
