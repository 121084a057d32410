"""An evaluation that survives being stopped, and ends in a report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fw_plugins.evaluation.evaluate import checked_ensemble
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.problem.threat import Numbers
from fw_plugins.problem.wrapping import UserModel, as_module
from fw_plugins.reports.building import write_report
from fw_plugins.runs import ranks
from fw_plugins.runs.chunks import load_evaluation
from fw_plugins.runs.resume import completed


def run_evaluation(
    model: UserModel,
    data: Any,
    out: str | Path,
    eps: Numbers = 8 / 255,
    *,
    about: Mapping[str, str] | None = None,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """``evaluate``, with its settings, into the folder ``out``. The same call again resumes.

    The examples stay on disk, for ``load_evaluation``. ``about`` may name the ``model`` and the
    ``data`` for the report.
    """
    ensemble = checked_ensemble(data, eps, progress=progress, **settings)
    about = {**getattr(model, "about", {}), **getattr(data, "about", {}), **(about or {})}
    with completed(ensemble, as_module(model), data, Path(out), about, workers):
        if ranks.rank() == 0:
            write_report(out)
    return load_evaluation(out, examples=False)
