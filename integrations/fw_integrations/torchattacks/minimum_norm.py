"""The smallest perturbation, in the place of torchattacks' FAB or DeepFool."""

from typing import Any

from torch import Tensor, nn

from fw_integrations.signatures import chosen_seed
from fw_integrations.torchattacks.base import HostAttack
from fw_plugins.evaluation.distances.smallest_perturbation import (
    SmallestPerturbation,
    nearest_examples,
)
from fw_plugins.evaluation.result.findings import warn_of
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.problem.threat import Numbers
from fw_plugins.settings.values import arguments_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task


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
