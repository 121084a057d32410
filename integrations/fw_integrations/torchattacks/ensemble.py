"""The ensemble and the smallest perturbation, with the constructors of torchattacks' own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fw_integrations.signatures import chosen_seed
from fw_integrations.torchattacks.base import HostAttack
from fw_plugins.attacks.asfw import ASFW
from fw_plugins.core.checks import require_choice, require_count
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
from fw_plugins.tasks import Task

# The runs of APGD that each of the host's versions adds to its standard one.
VERSIONS: dict[str, list[dict[str, Any]]] = {
    "standard": [],
    "plus": [{"loss": loss, "n_restarts": 5} for loss in ("ce", "dlr")],
    "rand": [{"loss": loss, "eot_iter": 20} for loss in ("ce", "dlr")],
}


class FWAutoAttack(HostAttack):
    """The Frank-Wolfe ensemble, in AutoAttack's place. ``run`` returns the whole evaluation."""

    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: Numbers = 8 / 255,
        version: str = "standard",
        n_classes: int | None = None,
        seed: int | None = 0,
        verbose: bool = False,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        effort: str = "standard",
        members: Sequence[Member] = (),
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        batch_size: int | None = None,
        precision: str = "model",
    ) -> None:
        super().__init__("FWAutoAttack", model, **arguments_of(locals(), "model"))
        self._core()  # bad settings fail here, not at the first call

    def _core(self) -> EvaluationSettings:
        require_choice("version", self.version, VERSIONS)
        if self.n_classes is not None:  # the model's output tells
            require_count("n_classes", self.n_classes)
        shared: dict[str, Any] = {**self._threat(), "seed": chosen_seed(self.seed)}
        settings = EvaluationSettings.of(
            **shared,
            **self._manner(),
            **{name: getattr(self, name) for name in ("effort", "batch_size", "precision")},
            task=self.task,
            members=self.members,
        )
        shared |= {
            "keep_modes": settings.keep_modes,
            "batch_size": self.batch_size or ASFW.batch_size,
        }
        added = [ASFW(**shared, **run) for run in VERSIONS[self.version]]
        return replace(settings, members=[*self.members, *added])

    def _run(self, model: nn.Module, images: Tensor, labels: Any, **options: Any) -> Evaluation:
        result = run_in_memory(self._core(), model, (images, labels), cache=self._cache, **options)
        warn_of(result.finding_counts)
        return result


class FWMinimumNorm(HostAttack):
    """Each image's nearest example, or the image itself if none lies within ``eps``.

    Without ``eps`` the search goes as far as the bounds. ``run`` also returns the distances.
    """

    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: float | None = None,
        *,
        task: Task | None = None,
        constraints: Constraints | None = None,
        effort: str = "standard",
        seed: int | None = 0,
        verbose: bool = False,
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        batch_size: int | None = None,
    ) -> None:
        super().__init__("FWMinimumNorm", model, **arguments_of(locals(), "model"))
        self._core()  # bad settings fail here, not at the first call

    def _core(self) -> EvaluationSettings:
        threat = self._threat()
        return EvaluationSettings.of(
            finds_distances=True,
            eps=0.0,
            max_eps=threat.pop("eps"),
            **threat,
            **self._manner(),
            task=self.task,
            effort=self.effort,
            seed=chosen_seed(self.seed),
            batch_size=self.batch_size,
        )

    def _run(
        self, model: nn.Module, images: Tensor, labels: Any, **options: Any
    ) -> SmallestPerturbation:
        result = nearest_examples(
            self._core(), model, (images, labels), cache=self._cache, **options
        )
        warn_of(result.finding_counts)
        return result
