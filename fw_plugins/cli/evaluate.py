"""``fw-plugins evaluate``."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fw_plugins.cli.loading import about, data_of, model_of, require, say, table_of, threat_of
from fw_plugins.cli.transfer import run_transfer
from fw_plugins.core import distributed
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.evaluation.findings import VOIDING
from fw_plugins.models.isolation import seeded
from fw_plugins.pipeline import run_evaluation
from fw_plugins.reports.building import HTML
from fw_plugins.reports.export import PLAIN_ONLY, export_images, require_images
from fw_plugins.settings.commands import Evaluate

PASSED_ON = ("effort", "seed", "levels", "batch_size", "chunk_size", "precision", "workers")
THREAT = ("top_k", "reject")


def run(settings: Evaluate) -> bool:
    """Returns whether robust accuracy reached ``fail_under``."""
    if settings.transfer is not None:
        return run_transfer(settings, settings.transfer)
    if settings.eps == "auto" and settings.fail_under is not None:
        raise InputError("--fail-under needs a fixed radius, not auto. Give one, such as 8/255.")
    tables = {name: table_of(name, getattr(settings, name)) for name in ("targets", "scale")}
    is_plain = (
        settings.top_k == 1 and settings.reject is None and not isinstance(settings.eps, dict)
    )
    if settings.png and not (is_plain and settings.targets is settings.scale is None):
        raise InputError(PLAIN_ONLY)
    device = chosen_device(settings.device)
    with distributed.joined(device), ExitStack() as cleanup:
        if distributed.count() > 1 or settings.png:
            require("out", settings.out, "runs/first")
        with seeded(0, device):  # a model may set parts of itself at random
            model = model_of(settings).to(device)
        data = data_of(settings, model)
        threat = threat_of(settings, model, data)
        if settings.png:
            require_images(data[0][0].shape, threat["bounds"])
        result = run_evaluation(
            model,
            data,
            settings.out or cleanup.enter_context(TemporaryDirectory()),
            about=about(settings, model, data),
            baselines=settings.baselines,
            **threat,
            **{name: getattr(settings, name) for name in (*PASSED_ON, *THREAT)},
            **tables,
        )
        say(result)
        if settings.png and settings.out and distributed.rank() == 0:
            say(export_images(settings.out, model, data, batch_size=settings.batch_size))
        if "published" in model.about:
            say(model.about["published"])
        say(
            f"\nReport: {Path(settings.out, HTML)}"
            if settings.out
            else "\nFor a report, add --out."
        )
        if settings.fail_under is not None and result.robust_accuracy < settings.fail_under:
            say(f"Robust accuracy {result.robust_accuracy:.2%} is below {settings.fail_under:.2%}.")
            return False
        if settings.fail_under and any(result.doubts[doubt] for doubt in VOIDING):
            say("A finding says not to rely on this figure, so it does not pass --fail-under.")
            return False
    return True
