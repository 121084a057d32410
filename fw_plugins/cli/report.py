"""``fw-plugins report``."""

from fw_plugins.reports.building import compare_runs
from fw_plugins.settings.commands import Report


def run(settings: Report, *runs: str) -> None:
    print(compare_runs(*runs, format=settings.format))
