"""Every task's steps can be replayed, and give what they give on a CPU."""

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import tasks


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))


CASES = {
    "multi-label": (dense, tasks.MultiLabel(), lambda output: output > 0),
    "regression": (dense, tasks.Regression(0.1), lambda output: output + 0.02),
    "similarity": (dense, tasks.Similarity(0.95), lambda output: output + 0.02),
    "margin": (dense, tasks.Margin(lambda output, y: output - y - 0.1), lambda output: output),
    "segmentation": (
        lambda: nn.Conv2d(1, 3, 2, stride=2),
        tasks.Segmentation(),
        lambda output: nn.functional.interpolate(output, (6, 6)).argmax(1),
    ),
}


def case(name):
    build, task, labels_of = CASES[name]
    torch.manual_seed(0)
    model, x = build().requires_grad_(False), torch.rand(4, 1, 6, 6)
    return model, (x, labels_of(model(x))), task


@pytest.mark.parametrize("name", CASES)
def test_a_tasks_steps_are_replayed(device, name):
    model, data, task = case(name)
    attack = fw_plugins.SFW(steps=8, task=task, precision="model")
    expected = attack(model, *data)
    attack(model.to(device), *data)
    result = attack(model, *data)
    assert result.execution.eager == 0
    torch.testing.assert_close(result.margin, expected.margin)


def test_a_segmentation_on_the_device_is_evaluated_as_on_a_cpu(device):
    model, data, task = case("segmentation")
    settings = {"task": task, "effort": "quick", "progress": False}
    expected = fw_plugins.evaluate(model, data, **settings)
    result = fw_plugins.evaluate(model.to(device), [part.to(device) for part in data], **settings)
    assert result.metrics["robust_mean_iou"] == pytest.approx(expected.metrics["robust_mean_iou"])
