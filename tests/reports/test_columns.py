"""The report of a table shows what the attacks changed."""

import json
import re

import pandas as pd
import torch
from torch import nn

from fw_plugins import run_evaluation, write_report
from fw_plugins.reports.columns import changed_cells
from fw_plugins.tables.columns import EMPTY, Column


def test_the_report_counts_every_broken_row_and_shows_the_first(tmp_path):
    model = nn.Linear(3, 1, bias=False).requires_grad_(False)
    model.weight[:] = torch.tensor([1.0, -1.0, 1.0])
    x = pd.DataFrame({"<b>pay": [0.25] * 10 + [-0.25, 5.5], "debt": 0.125, "age": 0.125})
    y = (x["<b>pay"] > 0) * 1
    options = {"scale": {"<b>pay": 1}, "effort": "quick", "chunk_size": 5, "progress": False}
    run_evaluation(model, (x, y), tmp_path, 0.5, **options)
    write_report(tmp_path)
    use = json.loads((tmp_path / "report.json").read_text())["columns"]
    assert use[0] == {"name": "<b>pay", "changed": 11, "raised": 1, "lowered": 10}
    assert [column["changed"] for column in use[1:]] == [0, 0]
    page = (tmp_path / "report.html").read_text()
    assert len(re.findall(r"<td>&lt;b&gt;pay</td><td>0.25</td><td>-0\.\d+</td>", page)) == 8
    assert "<b>pay" not in page


def test_cells_are_shown_in_the_users_terms():
    flag = {0.0: False, 1.0: True}
    columns = [
        Column("months", "whole"),
        Column("rate"),
        Column("children", "whole", has_empty=True),
        Column("home", "category", categories={0.0: "own", 1.0: "rent"}),
        Column("job_cook", "category", categories=flag, group="job"),
        Column("job_vet", "category", categories=flag, group="job"),
    ]
    clean, example = torch.tensor(
        [[6, 1, EMPTY, 0, 1, 0], [9, 1.0000001, EMPTY, 1, 0, 1]], dtype=torch.float64
    )
    assert changed_cells(columns, clean, example) == [
        ("months", "6", "9"),
        ("rate", "1", "1.0000001"),
        ("home", "own", "rent"),
        ("job", "cook", "vet"),
    ]
