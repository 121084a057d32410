"""ART's conventions for an evasion attack."""

from abc import abstractmethod
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from art.attacks.attack import EvasionAttack
from art.estimators.classification.classifier import ClassifierMixin
from art.estimators.regression.regressor import RegressorMixin
from numpy.typing import NDArray
from torch import nn

from fw_integrations.art.estimators import as_module
from fw_integrations.signatures import verbosity
from fw_plugins.core.checks import require_flag, require_number
from fw_plugins.core.regions import REGIONS
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError, OtherTaskError
from fw_plugins.tasks import task_of

NORMS: dict[float | str, str] = {np.inf: "Linf", "inf": "Linf", 2: "L2", 1: "L1", 0: "L0"}


CLASSIFIER_OR_REGRESSOR = (ClassifierMixin, RegressorMixin)


def name_of_norm(norm: Any) -> Any:
    is_plain = isinstance(norm, Real | str) and not isinstance(norm, bool)
    return NORMS.get(norm, norm) if is_plain else None


def check_eps_step(eps_step: Any) -> None:
    """No step needs it: each goes towards a vertex of the ball."""
    if eps_step is not None:
        require_number("eps_step", np.min(eps_step) if np.ndim(eps_step) else eps_step, 0)


def threat_of(estimator: Any, norm: float | str, eps: Any) -> dict[str, Any]:
    name = name_of_norm(norm)
    if not isinstance(name, str) or name.partition(" ")[0] not in REGIONS:
        raise InputError(f'norm must be 0, 1, 2, np.inf, "inf" or "patch", not {norm!r}.')
    if np.ndim(eps) == 1 and np.shape(eps) == tuple(estimator.input_shape or ())[-1:]:
        eps = np.asarray(eps)[None]  # ART's arrays broadcast as NumPy's do: this is per feature
    return {"norm": name, "eps": eps, "bounds": estimator.clip_values}


class HostAttack(EvasionAttack):  # type: ignore[misc]
    """The base of our attacks in ART. Settings are attributes, read at each call."""

    attack_params: ClassVar[list[str]] = [
        "norm",
        "eps",
        "eps_step",
        "targeted",
        "task",
        "constraints",
        "batch_size",
        "seed",
        "verbose",
    ]

    def __init__(self, estimator: Any, **settings: Any) -> None:
        super().__init__(estimator=estimator)
        self._cache = EngineCache()
        super().set_params(**settings)

    @property
    def execution(self) -> Execution | None:
        """The last call's device, and how many of its steps were replayed or why none was."""
        return self._cache.execution

    @abstractmethod
    def _run(
        self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], **options: Any
    ) -> Any: ...

    @abstractmethod
    def _core(self, threat: dict[str, Any]) -> Any: ...

    def _check_params(self) -> None:
        self._core(self._threat())

    def set_params(self, **kwargs: Any) -> None:
        """Change settings: all of them, or none if one is refused."""
        before = dict(vars(self))
        try:
            super().set_params(**kwargs)
        except (TypeError, ValueError):
            self.__dict__.update(before)
            raise

    def run(self, x: Any, y: Any = None, *, mask: Any = None, side_inputs: Any = None) -> Any:
        """Like ``generate``, but return the whole result instead of the examples alone."""
        model = as_module(self.estimator, self.task)
        return self._run(model, x, y, self._threat(), mask=mask, side_inputs=side_inputs)

    def generate(self, x: Any, y: Any = None, **kwargs: Any) -> NDArray[Any]:
        """Return an example for each of ``x``. It takes ``mask`` and ``side_inputs`` too."""
        options = {name: kwargs.get(name) for name in ("mask", "side_inputs")}
        adversarial: NDArray[Any] = self.run(x, y, **options).adversarial.cpu().numpy()
        return adversarial

    def _threat(self) -> dict[str, Any]:
        require_flag("targeted", self.targeted)
        verbosity(self.verbose)
        check_eps_step(self.eps_step)
        if isinstance(self.estimator, RegressorMixin) and task_of(self.task).has_classes:
            raise OtherTaskError("Regression")
        return threat_of(self.estimator, self.norm, self.eps) | {"constraints": self.constraints}
