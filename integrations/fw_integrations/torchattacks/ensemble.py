"""The ensemble, with the constructor of torchattacks' AutoAttack."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fw_integrations.signatures import arguments
from fw_integrations.torchattacks.base import HostAttack
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.findings import warn_of
from fw_plugins.evaluation.members import Member
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.problem.threat import Numbers


class FWAutoAttack(HostAttack):
    """The Frank-Wolfe ensemble, in AutoAttack's place. ``run`` returns the whole evaluation."""

    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: Numbers = 8 / 255,
        effort: str = "standard",
        seed: int = 0,
        verbose: bool = False,
        *,
        members: Sequence[Member] = (),
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        batch_size: int | None = None,
        precision: str = "model",
    ) -> None:
        super().__init__("FWAutoAttack", model, **arguments(locals()))
        self._core()  # bad settings fail here, not at the first call

    def _core(self) -> Ensemble:
        names = ("effort", "seed", "members", "batch_size", "precision")
        return Ensemble(
            **self._threat(),
            **{name: getattr(self, name) for name in names},
            progress=self.verbose,
            keep_modes=self._model_training,
        )

    def _run(self, model: nn.Module, images: Tensor, labels: Any, **options: Any) -> Evaluation:
        result = self._core()(model, (images, labels), **options)
        warn_of(result.doubts)
        return result
