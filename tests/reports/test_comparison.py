"""Tables and pages, against scipy and the closed form of linear models."""

import csv
import io
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from scipy.stats import binom, multinomial

import fw_plugins
from fw_plugins.cli.main import main
from fw_plugins.reports.differences import Difference
from models import Then, best_margin, linear_problem

QUICK = {"effort": "quick", "progress": False}
STORED = Path(__file__).parents[1] / "stored" / "0.1.0"


def models():
    first, x, y = linear_problem(count=40)
    second = linear_problem()[0]
    second[1].bias.data[0] += 0.5
    return first, second, x, y


def test_the_difference_is_on_the_shared_samples_in_any_order():
    first, second, x, y = models()
    a = fw_plugins.evaluate(first, (x[:30], y[:30]), [0.01, 0.02], **QUICK)
    b = fw_plugins.evaluate(second, (x[5:].flip(0), y[5:].flip(0)), [0.02, 0.03], **QUICK)
    clean, found = fw_plugins.paired_differences(a, b)
    ours, theirs = (best_margin(m, x[5:30], y[5:30], 0.02) < 0 for m in (first, second))
    counts = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
    assert (clean.eps, found) == (None, Difference(0.02, 25, *counts))
    assert found.difference == int(ours.sum() - theirs.sum()) / 25
    assert min(counts) > 0
    assert found.p_value == pytest.approx(min(1, 2 * binom.cdf(min(counts), sum(counts), 0.5)))
    with pytest.raises(fw_plugins.InputError, match="share no samples"):
        fw_plugins.paired_differences(
            a, fw_plugins.evaluate(first, (x[30:], y[30:]), 0.02, **QUICK)
        )


@pytest.mark.parametrize("chances", [(0.02, 0.02), (0.2, 0.05), (0.4, 0.3)])
def test_the_interval_covers_the_true_difference(chances):
    outcomes = [(a, b, 40 - a - b) for a, b in product(range(41), repeat=2) if a + b <= 40]
    intervals = [Difference(None, 40, a, b).interval for a, b, _ in outcomes]
    covers = [low <= chances[0] - chances[1] <= high for low, high in intervals]
    assert multinomial.pmf(outcomes, 40, [*chances, 1 - sum(chances)])[covers].sum() > 0.94


def test_a_column_holds_one_radius_and_names_stay_text(command):
    first, second, x, y = models()
    name = "=<script>a|$b_"
    a = fw_plugins.evaluate(first, (x, y), [0.5 / 255, 8 / 255], baselines=True, **QUICK)
    b = fw_plugins.evaluate(second, (x, y), torch.tensor(8 / 255), **QUICK)
    a.save("a", about={"model": name})
    b.save("-b & $c")
    code, printed, error = command("report", "a", "./-b & $c", "--format", "csv")
    assert (code, error) == (0, "Written: comparison.html\n")
    one, other = csv.DictReader(io.StringIO(printed))
    assert list(one)[3:10] == ["Clean"] + [
        f"{attack} Linf {eps}/255" for eps in (0.5, 8) for attack in ("FGSM", "PGD-20", "Robust")
    ]
    assert (one["Model"], other["Robust Linf 0.5/255"]) == ("'" + name, "")
    assert float(other["Robust Linf 8/255"]) == b.robust_accuracy
    page = Path("comparison.html").read_text("utf-8")
    assert ("<script" in page, page.count("<img"), "McNemar" in page) == (False, 1, True)

    latex = fw_plugins.compare_runs("a", "-b & $c", format="latex", eps=8 / 255)
    assert (latex.count(r"\begin{tabular}"), "0.5/255" in latex) == (1, False)
    assert r"-b \& \$c" in latex
    assert "Choose among 8/255" in command("report", "./-b & $c", "--eps", "0.1")[2]
    assert "own report" in command("report", "a", "--out", "a/report.html")[2]


def test_a_page_keeps_how_robust_apart_from_how_sure(tmp_path):
    model, x, y = linear_problem(count=10)
    flat = Then(model, before=lambda v: v.view(-1, 3, 4, 4))
    fw_plugins.evaluate(flat, (x.flatten(1), y), 0.25, **QUICK).save(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "at most 0.25 (Linf), 10 of 10 samples can be made to fail.</h1>" in page
    assert "No findings" not in page


def test_runs_of_the_last_release_compare_and_admit_that_they_had_no_audit(command):
    for name, kind in {"a": "evaluation", "b": "evaluation", "t": "training"}.items():
        shutil.copytree(STORED / kind, name)
    printed = command("report", "a", "b")[1]
    assert "(a) | networks:linear (b) | Linf 0.1 | 12 | 0 | 0 | +0.00 |" in printed
    assert "Note: Release 0.1.0 of fw-plugins made this run" in printed
    assert "No audit covers" in Path("a/report.html").read_text("utf-8")
    assert "training, held-out data" in fw_plugins.compare_runs("t")
    assert "is a training run" in command("report", "t", "--table", "accuracy")[2]


def test_help_lists_the_choices(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "--help"])
    assert "--effort {quick,standard,thorough,reference}" in capsys.readouterr().out
