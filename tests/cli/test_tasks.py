"""``--task`` from the flags to the report, on models whose outputs are their inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fw_plugins
from fw_plugins import tasks
from linear_tasks import linear

LINE = "evaluate --model torch.nn:Identity --data d.npz --eps 0.1 --effort quick --out run"
X = np.array([[0.5, 0.9], [0.45, 0.2], [0.75, 0.3]], "f")


def evaluated(command, flags, x, y):
    np.savez("d.npz", x=x, y=y)
    code, _, error = command(*LINE.split(), *flags.split())
    assert code == 0, error
    report = json.loads(Path("run/report.json").read_text())
    return report, Path("run/report.html").read_text("utf-8")


def test_a_regression_shows_its_errors_against_the_tolerance(command):
    y = X - np.array([[0, 0], [0.08, 0], [0, -0.3]], "f")
    report, page = evaluated(command, "--task regression --tolerance 0.15", X, y)
    assert (report["clean_accuracy"], report["robust_accuracy"]) == (2 / 3, 1 / 3)
    assert report["metrics"]["worst_error"] == pytest.approx(0.4, abs=1e-4)
    assert "Errors against the tolerance" in page
    with pytest.raises(fw_plugins.InputError, match="only for classifiers"):
        fw_plugins.transfer("run", lambda x: x)


def test_several_labels_get_a_row_each(command):
    flags = "--task multi-label --threshold 0.6 --chosen 0"
    report, page = evaluated(command, flags, X + np.float32([0.02, 0]), (X > 0.6) * 1)
    assert report["metrics"]["robust_label_accuracy"] == [pytest.approx(2 / 3), None]
    assert "Accuracy per label" in page


def test_a_segmentation_shows_its_masks_and_has_no_paired_test(command):
    x = np.array([[[[0.9, 0.55], [0.2, 0.45]]], [[[0.9, 0.8], [0.2, 0.1]]]], "f")
    y = (x[:, 0] > 0.5) * 1
    y[0, 0, 0] = 255
    Path("m.py").write_text("import torch\ndef build(): return lambda x: torch.cat([1 - x, x], 1)")
    flags = "--task segmentation --ignore-index 255 --model m.py:build"
    report, page = evaluated(command, flags, x, y)
    assert (report["clean_accuracy"], report["robust_accuracy"]) == (1, 5 / 7)
    assert page.count('alt="mask after"') == 2
    assert "<b>100.0% right</b> becomes <b>33.3% right</b>" in page
    with pytest.raises(fw_plugins.InputError, match="shares of pixels"):
        fw_plugins.paired_differences("run", "run")


def test_a_margin_is_the_users_own_function(command):
    Path("own.py").write_text("def margin(output, y): return output[:, 0] - y")
    report, _ = evaluated(command, "--task margin --function own.py:margin", X, np.full(3, 0.58))
    assert (report["clean_accuracy"], report["robust_accuracy"]) == (2 / 3, 1 / 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task regression", "needs --tolerance"),
        ("--tolerance 1", "add --task regression"),
        ("--task segmentation --threshold 0.5", "--task multi-label or similarity"),
    ],
)
def test_flags_that_do_not_fit_the_task_are_refused(command, flags, message):
    code, _, error = command(*LINE.split(), *flags.split())
    assert (code, message in error) == (2, True)


def test_samples_without_references_are_matched_to_their_own_embeddings(command):
    model, x = linear(2)
    torch.save(model.state_dict(), "weights.pt")
    Path("m.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(12, 2)")
    np.savez("x.npz", x=x)
    flags = "--model m.py:build --weights weights.pt --data x.npz --eps 0.05 --out run"
    flags += " --task similarity --threshold 0.93"
    for more in ("--n 10", ""):  # the second call grows the first one's folder
        code, _, error = command("evaluate", *f"{flags} {more}".split())
        assert code == 0, error
    expected = fw_plugins.evaluate(model, (x, model(x)), 0.05, task=tasks.Similarity(0.93))
    assert 0 < expected.robust.sum() < len(x)
    assert torch.equal(fw_plugins.load_evaluation("run").robust, expected.robust)
