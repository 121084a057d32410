"""``fw-plugins report``."""

import sys
from pathlib import Path

from fw_plugins.reports.building import COMPARISON, compare_runs, page_path
from fw_plugins.settings.commands import Report


def run(settings: Report, *runs: str) -> None:
    out = settings.out or (COMPARISON if len(set(runs)) > 1 else None)
    options = {name: getattr(settings, name) for name in ("format", "table", "eps")}
    print(compare_runs(*runs, out=out, **options))
    if out:  # apart from the table, which may be piped to a file
        print(f"Page: {page_path(Path(out))}", file=sys.stderr)
