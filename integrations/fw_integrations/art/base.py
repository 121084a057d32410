"""ART's conventions for an evasion attack."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from art.attacks.attack import EvasionAttack
from numpy.typing import NDArray
from torch import nn

from fw_integrations.art.estimators import as_module
from fw_plugins.errors import InputError

NORMS: dict[float | str, str] = {np.inf: "Linf", "inf": "Linf", 2: "L2", 1: "L1"}


def threat_of(estimator: Any, norm: float | str, eps: Any) -> dict[str, Any]:
    name = NORMS.get(norm, norm)
    if name not in NORMS.values():
        raise InputError(f'norm must be 1, 2, np.inf or "inf", not {norm!r}.')
    if np.ndim(eps) == 1 and np.shape(eps) == tuple(estimator.input_shape or ())[-1:]:
        eps = np.asarray(eps)[None]  # ART's arrays broadcast as NumPy's do: this is per feature
    return {"norm": name, "eps": eps, "bounds": estimator.clip_values}


class HostAttack(EvasionAttack):  # type: ignore[misc]
    """Settings are plain attributes, read at each call."""

    attack_params: ClassVar[list[str]] = [
        "norm",
        "eps",
        "targeted",
        "batch_size",
        "seed",
        "verbose",
    ]

    def __init__(self, estimator: Any, **settings: Any) -> None:
        super().__init__(estimator=estimator)
        super().set_params(**settings)

    @abstractmethod
    def _run(self, model: nn.Module, x: Any, y: Any, threat: dict[str, Any], mask: Any) -> Any: ...

    def set_params(self, **kwargs: Any) -> None:
        """Change settings: all of them, or none if one is refused."""
        before = dict(vars(self))
        try:
            super().set_params(**kwargs)
        except (TypeError, ValueError):
            self.__dict__.update(before)
            raise

    def run(self, x: Any, y: Any = None, *, mask: Any = None) -> Any:
        """Like ``generate``, but return the whole result instead of the examples alone."""
        return self._run(as_module(self.estimator), x, y, self._threat(), mask)

    def generate(self, x: Any, y: Any = None, **kwargs: Any) -> NDArray[Any]:
        """Return an example for each of ``x``. ``mask`` is 0 where a value must not change."""
        adversarial: NDArray[Any] = (
            self.run(x, y, mask=kwargs.get("mask")).adversarial.cpu().numpy()
        )
        return adversarial

    def _threat(self) -> dict[str, Any]:
        return threat_of(self.estimator, self.norm, self.eps)
