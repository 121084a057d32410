"""An evaluation that survives being stopped, and ends in a report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fw_plugins.core import distributed
from fw_plugins.data.dataset import fitted
from fw_plugins.evaluation.evaluate import Eps, checked_ensemble
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.source import ClassNames, by_label
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.reports.building import write_report
from fw_plugins.runs.chunks import load_evaluation
from fw_plugins.runs.growth import at_radii, with_stored_work
from fw_plugins.runs.resume import completed
from fw_plugins.runs.revisit import add_baselines
from fw_plugins.runs.saving import store
from fw_plugins.runs.store import MANIFEST, read_manifest, write_json
from fw_plugins.settings.values import Typed


def run_evaluation(
    model: UserModel,
    data: Any,
    out: str | Path,
    eps: Eps = 8 / 255,
    *,
    about: Mapping[str, str] | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """``evaluate``, with its settings, into the folder ``out``. The same call again resumes.

    With more samples, other radii or a higher effort, it adds to the work in the folder.
    The examples stay on disk, for ``load_evaluation``. ``about`` may name the ``model`` and the
    ``data`` for the report.
    """
    data = fitted(data, model, settings.get("normalization"))
    asked = checked_ensemble(model, data, eps, progress=progress, **settings)
    about = {**getattr(model, "about", {}), **getattr(data, "about", {}), **(about or {})}
    module, folder = as_module(model), Path(out)
    ensemble = with_stored_work(asked, folder)
    with completed(ensemble, module, data, folder, about, workers):
        if ensemble.baselines:
            add_baselines(ensemble, module, data, folder)
        if distributed.rank() == 0:
            _record_words(folder, eps, settings.get("class_names"))
            write_report(out)
        distributed.gather(None)
    return at_radii(load_evaluation(out, examples=False), asked.radii)


def _record_words(folder: Path, eps: object, class_names: ClassNames | None) -> None:
    """They are no part of a run's identity, so a later start may add them."""
    manifest = read_manifest(folder)
    words = {} if class_names is None else {"class_names": by_label(class_names)}
    radii = eps.values() if isinstance(eps, dict) else eps if isinstance(eps, tuple) else ()
    if texts := {repr(radius): str(radius) for radius in radii if isinstance(radius, Typed)}:
        words["eps_texts"] = manifest.get("eps_texts", {}) | texts
    if words:
        write_json(folder / MANIFEST, manifest | words)


def save_evaluation(
    result: Evaluation, folder: str | Path, *, about: Mapping[str, str] | None = None
) -> None:
    """Write a result and its reports to a new folder. ``about`` is as in ``run_evaluation``."""
    store(result, Path(folder), about or {})
    write_report(folder)
