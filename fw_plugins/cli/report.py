"""The command ``fw-plugins report``, which rebuilds reports and compares runs."""

import sys
from pathlib import Path

from fw_plugins.cli.settings import Report
from fw_plugins.reports.building import COMPARISON, compare_runs, output_path


def run(settings: Report) -> None:
    """Print the table, and write the page, the figure or the table that ``out`` names."""
    out = settings.out or (COMPARISON if len(set(settings.runs)) > 1 else None)
    table = compare_runs(
        *settings.runs,
        format=settings.format,
        table=settings.table,
        eps=settings.eps,
        labels=settings.labels,
        threat_labels=settings.threat_labels,
        out=out,
    )
    print(table)
    if out:  # apart from the table, which may be piped to a file
        print(f"Written: {output_path(Path(out))}", file=sys.stderr)
