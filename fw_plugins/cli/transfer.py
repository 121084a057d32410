"""The command ``fw-plugins evaluate --transfer``, which scores a run's examples on a model."""

from fw_plugins.cli.loading import data_of, model_of, say
from fw_plugins.cli.settings import Evaluate
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import seeded
from fw_plugins.runs.examples import opened, transfer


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
