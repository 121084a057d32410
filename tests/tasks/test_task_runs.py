"""A task's evaluation in a run folder: it is stored, resumed after a kill, and gated."""

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import tasks
from fw_plugins.checks.gate import reasons_to_fail
from fw_plugins.runs import resume
from linear_tasks import margin, multi_label, regression, similarity

pytestmark = pytest.mark.usefixtures("without_pages")


def segmentation():
    torch.manual_seed(0)
    model, x = nn.Conv2d(3, 3, 3, padding=1), torch.rand(8, 3, 6, 6)
    return model, x, model(x).argmax(1), tasks.Segmentation()


def run(problem, folder, **settings):
    model, x, y, task, *_ = problem()
    settings = {"task": task, "effort": "quick", "progress": False} | settings
    return fw_plugins.run_evaluation(model, (x[:8], y[:8]), folder, 0.05, **settings)


@pytest.mark.parametrize("problem", [multi_label, regression, similarity, margin, segmentation])
def test_a_run_that_was_stopped_ends_as_one_that_was_not(problem, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    save, saves, stop = resume._Work.save, [], [-1]

    def save_and_stop(work, runs):
        saves.append(None)
        if len(saves) == stop[0]:
            save(work, runs)
            raise KeyboardInterrupt

    monkeypatch.setattr(resume._Work, "save", save_and_stop)
    whole = run(problem, tmp_path / "whole")
    stop[0] = len(saves) + 3 * len(saves) // 4
    with pytest.raises(KeyboardInterrupt):
        run(problem, tmp_path / "stopped")
    resumed = run(problem, tmp_path / "stopped")
    assert resumed.passes == whole.passes
    assert resumed.metrics == whole.metrics
    assert torch.equal(resumed.margin, whole.margin)
    assert run(problem, tmp_path / "stopped").robust_accuracy == whole.robust_accuracy
    assert fw_plugins.load_evaluation(tmp_path / "whole").task.record() == problem()[3].record()


@pytest.mark.parametrize(
    ("problem", "other"),
    [(regression, tasks.Regression(9.0)), (margin, tasks.Margin(lambda output, y: -y.abs()))],
)
def test_a_folder_refuses_another_task(problem, other, tmp_path):
    run(problem, tmp_path)
    with pytest.raises(fw_plugins.InputError, match="different run"):
        run(problem, tmp_path, task=other)


def test_the_gate_holds_each_label_to_the_threshold_or_says_that_it_cannot(tmp_path):
    result = run(multi_label, tmp_path / "labels")
    weakest = min(result.metrics["robust_label_accuracy"])
    assert any("Class" in one for one in reasons_to_fail(result, weakest + 0.01, per_class=True))
    result = run(regression, tmp_path / "values")
    assert reasons_to_fail(result, 0.1) == []
    assert "no figure for each class" in reasons_to_fail(result, 0.1, per_class=True)[0]
