"""The one call that answers: how robust is my model?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputTypeError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.plan import Effort
from fw_plugins.evaluation.members import Member
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.problem.devices import Precision
from fw_plugins.problem.threat import Numbers
from fw_plugins.problem.wrapping import UserModel


def evaluate(
    model: UserModel,
    data: Any,
    eps: Numbers = 8 / 255,
    norm: Norm = "Linf",
    effort: Effort = "standard",
    seed: int = 0,
    *,
    bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
    normalization: tuple[Numbers, Numbers] | None = None,
    levels: int | None = None,
    members: Sequence[Member] = (),
    batch_size: int | None = None,
    chunk_size: int | None = None,
    precision: Precision = "model",
    progress: bool = True,
) -> Evaluation:
    """Clean and robust accuracy on a pair ``(x, y)``, a Dataset or a DataLoader.

    ``eps`` is a radius or a list of radii. The other settings are described in ``Threat`` and
    ``Ensemble``.
    """
    if isinstance(data, Tensor | np.ndarray):  # or the labels would be read as radii
        raise InputTypeError("The inputs and labels go together: evaluate(model, (x, y), eps).")
    ensemble = Ensemble.over(
        eps,
        norm=norm,
        effort=effort,
        seed=seed,
        bounds=bounds,
        normalization=normalization,
        levels=levels,
        members=members,
        batch_size=batch_size,
        chunk_size=chunk_size,
        precision=precision,
        progress=progress,
    )
    return ensemble(model, data)
