"""The gate stops what it should, and passes what is proved."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import fw_plugins
from fw_plugins.checks.gate import reasons_to_fail

QUICK = {"effort": "quick", "progress": False}
# Of the two rows of class 1, both can be moved into class 0.
ROWS = np.array([[0.9, 0.1, 0]] * 38 + [[0.5, 0.55, 0]] * 2, "f"), np.array([0] * 38 + [1] * 2)


@pytest.fixture
def gate(command):
    """Runs the command on a model whose scores are its inputs."""

    def run(data, flags):
        np.savez("d.npz", x=data[0], y=data[1])
        line = f"evaluate --model torch.nn:Identity --data d.npz --eps 0.1 --effort quick {flags}"
        return command(*line.split())

    return run


def test_rows_that_have_the_target_class_are_left_out(gate):
    code, printed, _ = gate(ROWS, "--targets 0 --fail-under 0.9 --out run")
    assert (code, "Left out: 38 samples" in printed) == (3, True)
    assert "the attacker must reach class 0" in printed
    report = json.loads(Path("run/report.json").read_text())
    assert [report[key] for key in ("samples", "left_out", "robust_accuracy")] == [2, 38, 0]
    assert Counter(fw_plugins.load_evaluation("run").status) == {"left out": 38, "broken": 2}


def test_data_of_the_target_class_alone_is_refused(gate):
    code, _, error = gate((ROWS[0][:38], ROWS[1][:38]), "--targets 0 --out run")
    assert (code, "every sample" in error.lower()) == (2, True)
    with pytest.raises(fw_plugins.InputError, match="target"):
        fw_plugins.evaluate(nn.Identity(), (ROWS[0][:38], ROWS[1][:38]), 0.1, targets=0, **QUICK)


def test_each_class_can_be_held_to_the_threshold(gate):
    assert gate(ROWS, "--fail-under 0.9")[0] == 0
    code, printed, _ = gate(ROWS, "--fail-under 0.9 --per-class")
    assert (code, "Class 1 has a robust accuracy of 0.00%" in printed) == (3, True)
    assert "Add that" in gate(ROWS, "--per-class")[2]


@pytest.mark.parametrize(
    ("labels", "settings"),
    [([0, 1, 2] * 10, {}), ([0] * 29 + [1], {}), ([0, 0, 1], {}), ([0] * 5 + [1], {"targets": 1})],
)
def test_a_model_that_always_gives_one_class_does_not_pass(labels, settings):
    x = torch.tensor([[0.9, 0.1, 0.0]]).repeat(len(labels), 1)
    result = fw_plugins.evaluate(nn.Identity(), (x, torch.tensor(labels)), 0.1, **settings, **QUICK)
    assert result.robust_accuracy > 0.3
    [reason] = reasons_to_fail(result, 0.3)
    assert "same class" in reason


def test_a_proved_figure_is_exact_and_passes():
    stump = DecisionTreeClassifier().fit([[-1, 0], [1, 0]], [0, 1])
    data = np.array([[-2.0, 0], [2, 0], [0.1, 0]]), np.array([0, 1, 1])
    result = fw_plugins.evaluate(stump, data, 0.2, bounds=None, **QUICK)
    assert result.proved.tolist() == [True, True, False]
    assert (result.findings, result.could_fall, reasons_to_fail(result, 0.6)) == ([], 0, [])
    assert "The figure is exact" in repr(result)


@pytest.mark.parametrize("kind", ["flat scores", "stepped scores"])
def test_without_a_bound_the_summary_says_so_and_the_gate_is_shut(kind):
    sound = fw_plugins.evaluate(nn.Identity(), ROWS, 0.1, **QUICK)
    result = replace(sound, finding_counts=Counter({kind: 1, "no gradient": 40}), audits=())
    assert result.could_fall == result.robust_accuracy == 0.95
    assert "No bound is known" in repr(result)
    assert "detach" not in repr(result)
    assert (reasons_to_fail(sound, 0.5), len(reasons_to_fail(result, 0.5))) == ([], 1)


@pytest.mark.parametrize(("rows", "expected"), [(2, 0), (10, 2)])
def test_round_values_in_a_text_file_are_whole_only_if_there_are_enough(rows, expected, command):
    Path("m.py").write_text(
        "from sklearn.tree import DecisionTreeClassifier\n"
        "stump = lambda: DecisionTreeClassifier().fit([[-1], [1]], [0, 1])"
    )
    Path("t.csv").write_text("a,label\n" + "-2,0\n2,1\n" * (rows // 2))
    flags = "--model m.py:stump --data t.csv --eps 0.2 --fail-under 0.9"
    code, _, error = command("evaluate", *flags.split())
    assert (code, "allows no change" in error) == (expected, expected == 2)
