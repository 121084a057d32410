"""Outputs, labels and settings that do not fit a task are refused before any search."""

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import InputError, tasks
from fw_plugins.tasks import Margin, MultiLabel, Regression, Segmentation, Similarity
from models import Then

X = torch.rand(6, 3, 4, 6, generator=torch.Generator().manual_seed(0))
MASKS = torch.zeros(6, 4, 6, dtype=torch.long)
FLAGS = torch.tensor([[1, 1, 0]] * 6)
VALUES = torch.linspace(2.5, 9, 18).view(6, 3)


def dense(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, outputs))


def pixels():
    return nn.Conv2d(3, 4, 1)


def with_value(labels, value):
    labels = labels.clone()
    labels[4] = value
    return labels


ENTRIES = {
    "evaluate": lambda m, y, task: fw_plugins.evaluate(m, (X, y), task=task, progress=False),
    "SFW": lambda m, y, task: fw_plugins.SFW(task=task)(m, X, y),
}
CASES = [
    (pixels(), MASKS, None, "tasks.Segmentation"),
    (dense(4), MASKS, None, "tasks.Segmentation"),
    (dense(3), FLAGS, None, "tasks.MultiLabel"),
    (dense(1), VALUES[:, 0], None, "tasks.Regression"),
    (dense(1), VALUES[:, 0].round(), None, "tasks.Regression"),
    (dense(3), VALUES, None, "tasks.Regression.*tasks.Similarity"),
    (Then(dense(3), lambda e: {"pooler_output": e}), MASKS[:, 0, 0], None, "tasks.Similarity"),
    (Then(dense(3), lambda e: [{"boxes": row} for row in e]), FLAGS, None, "tasks.Margin"),
    (dense(3), FLAGS[:, :2], MultiLabel(), r"shape \(6, 2\).*\(6, 3\)"),
    (dense(3), with_value(FLAGS, -1), MultiLabel(), "Sample 4 .* neither 0 nor 1"),
    (dense(3), FLAGS, MultiLabel([0, 0]), "2 values.*3 outputs"),
    (dense(3), FLAGS, MultiLabel(chosen=[3]), "0 to 2"),
    (dense(3), VALUES[:, 0], Regression(1), r"shape \(6,\)"),
    (dense(3), with_value(VALUES, torch.nan), Regression(1), "Sample 4 .* not finite"),
    (dense(3), VALUES, Regression([1, 2]), "2 values.*3 outputs"),
    (Then(dense(3), lambda v: (v, v)), VALUES, Regression(1), "several tensors"),
    (dense(3), with_value(VALUES, 0), Similarity(0.5), "sample 4 is zero"),
    (dense(4), VALUES, Similarity(0.5), "reference embedding"),
    (dense(3), VALUES, Margin(lambda out, y: (out - y).sum()), r"\[B\] or \[B, K\]"),
    (dense(3), VALUES, Margin(lambda out, y: out > y), "torch.bool"),
    (dense(3), VALUES, Margin(lambda out: out), r"function\(output, y\)"),
    (dense(3), VALUES[:, 0], Margin(lambda out, y: out[:, :1] - y), "changes with the size"),
    (pixels(), with_value(MASKS, 255), Segmentation(), "Sample 4 .* 255.*ignore_index"),
    (pixels(), with_value(MASKS, 4), Segmentation(255), "0 to 3"),
    (pixels(), MASKS + 0.5, Segmentation(), "none of the model's classes"),
    (pixels(), MASKS[:, :1], Segmentation(), "does not fit"),
    (pixels(), MASKS[:, 0, 0], Segmentation(), "needs a mask"),
    (pixels(), torch.eye(4)[MASKS].permute(0, 3, 1, 2), Segmentation(), "one-hot"),
    (dense(4), MASKS, Segmentation(), "height, width"),
    (dense(3), FLAGS, MultiLabel, "an object from fw_plugins.tasks"),
]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(("model", "y", "task", "words"), CASES, ids=range(len(CASES)))
def test_a_misfit_is_refused_with_its_remedy(entry, model, y, task, words):
    with pytest.raises(InputError, match=words):
        ENTRIES[entry](model, y, task)


@pytest.mark.parametrize(
    "build",
    [
        lambda: MultiLabel(float("nan")),
        lambda: MultiLabel(chosen=[]),
        lambda: MultiLabel(chosen=["cat"]),
        lambda: Regression(-1),
        lambda: Regression(float("inf")),
        lambda: Regression(1, direction="left"),
        lambda: Similarity(1.0),
        lambda: Margin(0.5),
        lambda: Segmentation("255"),
        lambda: fw_plugins.ASFW(task=MultiLabel(), targeted=True),
        lambda: fw_plugins.ASFW(task=MultiLabel(), loss="dlr"),
    ],
)
def test_a_bad_setting_is_refused(build):
    with pytest.raises(InputError):
        build()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 2},
        {"effort": "reference"},
        {"autoattack": 2},
        {"baselines": True},
        {"eps": [0.01, 0.02]},
        {"eps": {"Linf": 0.01, "L2": 0.1}},
    ],
)
def test_what_has_no_meaning_for_a_segmentation_is_refused(settings):
    with pytest.raises(InputError):
        fw_plugins.evaluate(pixels(), (X, MASKS), task=Segmentation(), progress=False, **settings)


def test_each_task_survives_its_record():
    for task in (MultiLabel([0, 1], [1]), Regression([1, torch.inf], True, "up"), Similarity(0.5)):
        assert vars(tasks.from_record(task.record())) == vars(task)
