"""The command ``fw-plugins diagnose``, which looks for gradient masking."""

from pathlib import Path

from fw_plugins.checks.diagnosis import diagnose
from fw_plugins.cli.loading import data_of, model_of, threat_of
from fw_plugins.cli.settings import Diagnose
from fw_plugins.core.devices import chosen_device
from fw_plugins.reports.pages import file_or_folder, write_diagnosis


def run(settings: Diagnose) -> None:
    """Diagnose the model, print the verdict, and write the page."""
    page = file_or_folder(Path(settings.out), Diagnose.out)
    model = model_of(settings).to(chosen_device(settings.device))
    data = data_of(settings, model)
    threat = threat_of(settings, model, data)
    page.parent.mkdir(parents=True, exist_ok=True)
    options = {name: getattr(settings, name) for name in ("queries", "seed", "batch_size")}
    found = diagnose(model, data, n=len(data), **threat, **options)
    write_diagnosis(found, page, str(settings.model))
    print(f"{found}\n\nPage: {page}")
