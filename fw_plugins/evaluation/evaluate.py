"""The one call that answers: how robust is my model?"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import Precision
from fw_plugins.core.regions import Norm
from fw_plugins.data.chunks import require_labelled, sample_shape
from fw_plugins.data.dataset import Bounds, Scale, bounds_for, fitted, scale_for
from fw_plugins.errors import InputError
from fw_plugins.evaluation.auto_radii import auto_radii
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.external import Member
from fw_plugins.evaluation.plan import Effort
from fw_plugins.evaluation.reported import ReportedEnsemble
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.source import ClassNames
from fw_plugins.models.wrapping import UserModel
from fw_plugins.problem.threat import Numbers

Eps = Numbers | Mapping[Norm, float] | Literal["auto"]


def evaluate(
    model: UserModel,
    data: Any,
    eps: Eps = 8 / 255,
    norm: Norm = "Linf",
    effort: Effort = "standard",
    seed: int = 0,
    *,
    bounds: Bounds = "data",
    normalization: tuple[Numbers, Numbers] | None = None,
    levels: int | None = None,
    scale: Scale = None,
    targets: Any = None,
    top_k: int = 1,
    reject: int | None = None,
    members: Sequence[Member] = (),
    baselines: bool = False,
    class_names: ClassNames | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    precision: Precision = "model",
    progress: bool = True,
) -> Evaluation:
    """Clean and robust accuracy on a pair ``(x, y)``, a Dataset or a DataLoader.

    ``eps`` is a radius, a list of radii, a radius for each of several norms, or "auto". The other
    settings are described in ``Threat``, ``Aim``, ``Ensemble`` and ``ReportedEnsemble``.
    """
    data = fitted(data, model, normalization)
    ensemble = checked_ensemble(
        model,
        data,
        eps,
        norm=norm,
        effort=effort,
        seed=seed,
        bounds=bounds,
        normalization=normalization,
        levels=levels,
        scale=scale,
        targets=targets,
        top_k=top_k,
        reject=reject,
        members=members,
        baselines=baselines,
        class_names=class_names,
        batch_size=batch_size,
        chunk_size=chunk_size,
        precision=precision,
        progress=progress,
    )
    return ensemble(model, data)


def checked_ensemble(model: UserModel, data: Any, eps: Eps, **settings: Any) -> ReportedEnsemble:
    """For a call that reports a figure, and so must know what was meant."""
    require_labelled(data)
    settings["bounds"] = bounds_for(data, settings.get("bounds", "data"))
    settings["scale"] = scale_for(data, settings.get("scale"))
    if isinstance(eps, str) and eps == "auto":
        if ReportedEnsemble.over(0.0, **settings).variant:
            raise InputError('eps="auto" knows only a plain ball. List the radii for this threat.')
        eps = auto_radii(model, data, settings)
    if not isinstance(eps, Mapping):
        _require_radii(data, eps)
    ensemble = ReportedEnsemble.over(eps, **settings)
    if ensemble.threat.levels is not None and ensemble.threat.kind.is_box:
        _require_whole_levels(ensemble, ensemble.threat.levels - 1)
    return ensemble


def _require_whole_levels(ensemble: Ensemble, intervals: int) -> None:
    """Or the figure for a smaller eps would pass for that of the one given."""
    low, high = ensemble.threat.limits()
    width = float((high - low).max())
    scales = (
        as_tensor("scale", 1.0 if ensemble.threat.scale is None else ensemble.threat.scale)
        .unique()
        .tolist()
    )
    for eps in (radius * scale for radius in ensemble.radii for scale in scales):
        levels = eps / width * intervals
        if abs(levels - round(levels)) > 1e-4:
            whole = (f"{(int(levels) + more) * width:g}/{intervals}" for more in (0, 1))
            raise InputError(
                f"eps={eps:g} is {levels:.2f} levels, but an example can only move by whole "
                f"levels. Write eps as {' or '.join(whole)}, or leave levels out."
            )


def _require_radii(data: Any, eps: Numbers) -> None:
    radii = as_tensor("eps", eps)
    if radii.ndim != 1 or len(radii) < 2 or (shape := sample_shape(data)) is None:
        return
    is_array = isinstance(eps, Tensor | np.ndarray)
    is_curve = not is_array and bool((radii.diff() > 0).all() or (radii.diff() < 0).all())
    sizes = {shape[1], shape[1:].numel(), *((shape[0], shape[-1]) if is_array else ())}
    if len(radii) in sizes and not is_curve:
        raise InputError(
            f"eps has {len(radii)} values and the inputs have shape {tuple(shape)}, so it could "
            "mean one for each channel, feature or sample. For that, pass one eps and scale=. "
            "For a curve, pass the radii as a Python list in rising order."
        )
