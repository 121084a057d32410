"""The command ``fw-plugins evaluate``, which measures robust accuracy and can gate a CI job."""

from contextlib import ExitStack
from dataclasses import fields
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fw_plugins.checks.gate import reasons_to_fail
from fw_plugins.cli.loading import (
    about,
    data_of,
    model_of,
    named_task,
    require,
    say,
    scale_of,
    table_of,
    threat_of,
)
from fw_plugins.cli.settings import Evaluate
from fw_plugins.core import distributed
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import seeded
from fw_plugins.pipeline import evaluate, run_evaluation
from fw_plugins.reports.building import HTML
from fw_plugins.reports.export import PLAIN_ONLY, export_images, require_images
from fw_plugins.runs.examples import opened, transfer


def run(settings: Evaluate) -> bool:
    """Evaluate the model, print the result, and return whether it passed the gate."""
    if settings.transfer is not None:
        run_transfer(settings, settings.transfer)
        return True
    _require_consistent(settings)
    task = named_task(settings, settings.threshold)
    options = _passed_on(settings)
    options.update(
        targets=table_of("targets", settings.targets), scale=scale_of(settings.scale), task=task
    )
    device = chosen_device(settings.device)
    with distributed.joined(device), ExitStack() as cleanup:
        if distributed.count() > 1 or settings.png:
            require("out", settings.out, "runs/first")
        with seeded(0, device):  # a model may set parts of itself at random
            model = model_of(settings, task=task).to(device)
        data = data_of(settings, model, task=task)
        threat = threat_of(settings, model, data)
        if settings.png:
            require_images(data[0][0].shape, threat["bounds"])
        result = run_evaluation(
            model,
            data,
            settings.out or cleanup.enter_context(TemporaryDirectory()),
            about=about(settings, model, data),
            workers=settings.workers,
            **options | threat,
        )
        say(result)
        if settings.png and settings.out and distributed.rank() == 0:
            say(export_images(settings.out, model, data, batch_size=settings.batch_size))
        if "published" in model.about:
            say(model.about["published"])
        report = (
            f"Report: {Path(settings.out, HTML)}" if settings.out else "For a report, add --out."
        )
        say(f"\n{report}")
        reasons = reasons_to_fail(result, settings.fail_under or 0, per_class=settings.per_class)
        for reason in reasons:
            say(reason)
    return not reasons


def _passed_on(settings: Evaluate) -> dict[str, Any]:
    """Return the settings that ``evaluate`` takes under the same name."""
    taken = signature(evaluate).parameters.keys() - {"model", "data"}
    return {one.name: getattr(settings, one.name) for one in fields(settings) if one.name in taken}


def _require_consistent(settings: Evaluate) -> None:
    if settings.eps == "auto" and settings.fail_under is not None:
        raise InputError("--fail-under needs a fixed radius, not auto. Give one, such as 8/255.")
    if settings.per_class and settings.fail_under is None:
        raise InputError("--per-class holds each class to --fail-under. Add that, such as 0.4.")
    changed = [settings.targets, settings.reject, settings.scale]
    is_plain = settings.top_k == 1 and all(value is None for value in changed)
    is_plain = is_plain and settings.task == Evaluate.task
    if settings.png and (not is_plain or isinstance(settings.eps, dict)):
        raise InputError(PLAIN_ONLY)


def run_transfer(settings: Evaluate, folder: str) -> None:
    """Print how the examples in ``folder`` do on the model that the settings name."""
    for name in ("eps", "norm", "out", "fail_under", "baselines", "autoattack", "png", "task"):
        if getattr(settings, name) != getattr(Evaluate, name):
            raise InputError(
                f"--transfer scores the examples in {folder} and attacks nothing, so "
                f"--{name.replace('_', '-')} has no effect. Remove one of the two."
            )
    result, device = opened(folder), chosen_device(settings.device)
    if result.record.threat.normalization and settings.mean:
        raise InputError(f"The examples in {folder} are normalised already. Remove --mean.")
    with seeded(0, device):
        model = model_of(settings).to(device)
    data = data_of(settings, model) if settings.data else None
    found = transfer(folder, model, data, batch_size=settings.batch_size)
    say(f"The examples of {folder}, in which {result.threat}:")
    say(found)
