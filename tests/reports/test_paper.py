"""The table and the figure that go into a paper, and the threat in plain words."""

import csv
import io
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from scipy.stats import binomtest

import fw_plugins
from fw_plugins.evaluation.result.records import AutoAttackComparison
from models import best_margin, linear_problem

QUICK = {"effort": "quick", "progress": False}
THREATS = {"Linf": 4 / 255, "L2": 0.1, "L1": 0.25}
LABELS = ["Plain_net & 100%"] * 3 + ["_$Ours"] * 3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two models under three threats, with each one's exact count of unbroken samples."""
    root, counts = tmp_path_factory.mktemp("runs"), {}
    for shift in (0, 0.5):
        model, x, y = linear_problem(count=30)
        model[1].bias.data[0] += shift
        for norm, eps in THREATS.items():
            folder = root / f"{norm}-{shift}"
            about = {"model": f"net {shift}"}
            fw_plugins.run_evaluation(model, (x, y), folder, eps, norm=norm, about=about, **QUICK)
            counts[folder] = int((best_margin(model, x, y, eps, norm) < 0).sum())
    return counts


def test_a_model_has_one_row_and_a_threat_one_column(runs):
    one, other = csv.DictReader(io.StringIO(fw_plugins.compare_runs(*runs, format="csv")))
    titles = ["Robust Linf 4/255", "Robust L2 0.1", "Robust L1 0.25"]
    assert list(one)[1:7] == ["Model", "Samples", "Clean", *titles]
    assert (one["Model"], other["Model"]) == ("net 0", "net 0.5")
    cells = [(row, title) for row in (one, other) for title in titles]
    for (row, title), count in zip(cells, runs.values(), strict=True):
        interval = binomtest(count, 30).proportion_ci(method="wilson")
        found = [float(row[title + end]) for end in ("", " low", " high")]
        assert found == pytest.approx([count / 30, *interval])


def test_one_label_for_each_model_is_enough(runs):
    mixed = [list(runs)[place] for place in (3, 0, 1, 4)]
    table = fw_plugins.compare_runs(*mixed, labels=["B", "A"], format="csv")
    rows = {row["Model"]: row["Run"] for row in csv.DictReader(io.StringIO(table))}
    assert rows == {"B": f"{mixed[0]}, {mixed[3]}", "A": f"{mixed[1]}, {mixed[2]}"}
    with pytest.raises(fw_plugins.InputError, match="4 runs, or for each of their 2 models"):
        fw_plugins.compare_runs(*mixed, labels=["A", "B", "C"])


def test_the_latex_table_has_the_users_labels_and_compiles(runs, tmp_path):
    labels = {"labels": LABELS, "threat_labels": ["Linf box", "Ball #2", "Sparse"]}
    fw_plugins.compare_runs(*runs, out=tmp_path / "table.tex", **labels)
    table = (tmp_path / "table.tex").read_text("utf-8")
    assert r"Model & Clean & $\ell_\infty$ box & Ball \#2 & Sparse" in table.replace(
        r"\centering ", ""
    )
    assert r"Plain\_net \& 100\% & \centering $\mathbf{100.0}^{+0.0}_{-11.4}$ & " in table
    assert (table.count(r"\begin{tabular}"), "--" in table) == (1, False)
    assert_fits_the_page(tmp_path)


def assert_fits_the_page(folder):
    if shutil.which("pdflatex") is None:
        pytest.skip("LaTeX is not installed")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}"
    command = ["pdflatex", "-halt-on-error", paper + r"\end{document}"]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False)


def test_many_columns_and_long_names_go_on_below_and_fit_the_page(tmp_path):
    model, x, y = linear_problem(count=8)
    for norm in ("Linf", "L2"):
        settings = {"norm": norm, "baselines": True, "about": {"model": "Wang2023_WRN-70-16" * 3}}
        fw_plugins.run_evaluation(model, (x, y), tmp_path / norm, [0.01, 0.02], **settings, **QUICK)
    fw_plugins.compare_runs(tmp_path / "Linf", tmp_path / "L2", out=tmp_path / "table.tex")
    assert (tmp_path / "table.tex").read_text("utf-8").count(r"\toprule") > 1
    assert_fits_the_page(tmp_path)


def test_autoattack_on_fewer_samples_stands_beside_our_figure_on_those(tmp_path):
    model, x, y = linear_problem(count=10)
    result = fw_plugins.evaluate(model, (x.flatten(1), y), 0.01, **QUICK)
    theirs, ours = torch.tensor([True, True, True, False]), torch.tensor([True, False] * 2)
    compared = AutoAttackComparison(theirs, ours, 900, 9.0, 10, 0.1)
    replace(result, autoattack=compared).save(tmp_path)
    table, notes = fw_plugins.compare_runs(tmp_path, format="latex").split(r"\bottomrule")
    assert "AutoAttack" not in table
    assert "first 4 samples at Linf 0.01, AutoAttack leaves 3 and fw-plugins 2." in notes
    report = json.loads((tmp_path / "report.json").read_text())["autoattack"]
    assert (report["unbroken"], report["our_unbroken"], report["only_we_broke"]) == (3, 2, [1])
    assert "left 3 unbroken in 900 passes" in (tmp_path / "report.html").read_text("utf-8")


def test_runs_that_differ_in_what_is_right_do_not_share_a_clean_accuracy(tmp_path):
    data = torch.tensor([[0.9, 0.5, 0.1], [0.5, 0.9, 0.1]]), torch.tensor([0, 0])
    for k in (1, 2):
        result = fw_plugins.evaluate(torch.nn.Identity(), data, 0.1, top_k=k, **QUICK)
        result.save(tmp_path / str(k), about={"model": "same"})
    table = fw_plugins.compare_runs(tmp_path / "1", tmp_path / "2", format="csv")
    assert [row["Clean"] for row in csv.DictReader(io.StringIO(table))] == ["0.5", "1.0"]


def test_the_report_shows_where_patches_landed(tmp_path):
    x, y = torch.zeros(3, 1, 3, 3), torch.zeros(3, dtype=torch.long)

    def model(images):
        return torch.stack([0.5 + 0 * images[:, 0, 0, 0], images[:, 0, 2, 1]], 1)

    fw_plugins.run_evaluation(model, (x, y), tmp_path, 1, norm="patch", chunk_size=2, **QUICK)
    places = fw_plugins.load_evaluation(tmp_path).source.places
    assert places.tolist() == [[0] * 3] * 2 + [[0, 3, 0]]
    assert "Where the changes landed" in (tmp_path / "report.html").read_text("utf-8")


def test_out_writes_what_its_suffix_says(runs, command):
    assert command("report", *runs, "--labels", ",".join(LABELS), "--out", "curve.pdf")[0] == 0
    figure = Path("curve.pdf").read_bytes()
    assert (figure[:4], b"/Type3" in figure) == (b"%PDF", False)
    first = next(iter(runs))
    assert "cannot be written as .docx" in command("report", first, "--out", "curve.docx")[2]
    assert not Path("curve.docx").exists()
    assert "each of the 1 runs" in command("report", first, "--labels", "a,b")[2]
    assert "for each of: Linf 4/255" in command("report", first, "--threat-labels", "a,b")[2]


@pytest.mark.parametrize(
    ("settings", "words", "label"),
    [
        ({"eps": 0.5, "norm": "L2"}, "a Euclidean length of at most 0.5 (L2)", "L2 0.5"),
        (
            {"eps": {"Linf": 4 / 255, "L2": 0.5}},
            "each pixel may change by at most 4/255 (Linf), or else the change",
            "Linf 4/255 or L2 0.5",
        ),
        (
            {"eps": 0.1, "targets": 0, "scale": [1, 0, 1], "class_names": ["cat", "dog"]},
            "0.1 (Linf), in units of each feature's scale, and the attacker must reach class cat",
            "Linf 0.1 scaled, must reach class cat",
        ),
    ],
)
def test_the_threat_is_said_in_plain_words(settings, words, label):
    model, x, y = linear_problem(count=8)
    result = fw_plugins.evaluate(model, (x, y), **settings, **QUICK)
    assert words in result.headline
    assert words in repr(result)
    assert result.threat_label(result.radii[-1]) == label
    assert "#" not in repr(result)
