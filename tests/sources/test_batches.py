"""Whatever holds the samples, the result is that of the same tensors."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import fw_plugins
from models import best_margin, linear_problem

EPS = 0.02


class Listed(Dataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def pictures(x):
    return [Image.fromarray((one * 255).round().byte().permute(1, 2, 0).numpy()) for one in x]


def dicts(key, x, y):
    return Listed({"id": "a", key: a, "label": int(b)} for a, b in zip(x, y, strict=True))


FORMS = {
    "dicts": lambda x, y: dicts("pixel_values", x, y),
    "a loader of dicts": lambda x, y: DataLoader(dicts("image", x, y), 5),
    "extra fields": lambda x, y: DataLoader(Listed(zip(x, y, "abcdefghijkl", strict=True)), 5),
    "PIL samples": lambda x, y: Listed(zip(pictures(x), y, strict=True)),
    "a PIL pair": lambda x, y: (pictures(x), y.tolist()),
    "uncollated": lambda x, y: DataLoader(dicts("img", pictures(x), y), 5, collate_fn=list),
    "an iterator": lambda x, y: iter([{"images": pictures(x), "labels": y}]),
}


@pytest.fixture(scope="module")
def problem():
    model, x, y = linear_problem(3, count=12)
    x = (x * 255).round() / 255
    robust = best_margin(model, x, y, EPS) < 0
    assert 0 < robust.sum() < len(x)
    return model, x, y, robust


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_exact_answer(problem, form):
    model, x, y, robust = problem
    result = fw_plugins.evaluate(model, FORMS[form](x, y), EPS, effort="quick", progress=False)
    assert torch.equal(result.robust, robust)
    assert (result.adversarial - x).abs().max() <= EPS + 1e-6


def test_labels_follow_the_models_names(problem):
    network, x, y, robust = problem
    data = dicts("image", x, 2 - y)
    data.classes = ["Sea_Lion", "taxi", "ant"]
    model = fw_plugins.LoadedModel(network, class_names=["ant", "cab, taxi", "sea lion"])
    result = fw_plugins.evaluate(model, data, EPS, effort="quick", progress=False)
    assert torch.equal(result.labels, y)
    assert torch.equal(result.robust, robust)
    data.classes[2] = "aunt"
    with pytest.raises(ValueError, match=r"'aunt'.*Did you mean ant"):
        fw_plugins.evaluate(model, data, EPS, progress=False)


def test_data_that_was_loaded_for_one_model_follows_anothers_names(problem, tmp_path):
    network, x, y, _ = problem
    np.savez(tmp_path / "data.npz", x=x, y=y, class_names=[*"abc"])
    one, other = (fw_plugins.LoadedModel(network, class_names=[*n]) for n in ("bac", "cba"))
    data = fw_plugins.load_data(tmp_path / "data.npz", one)
    assert torch.equal(fw_plugins.evaluate(other, data, 0, progress=False).labels, 2 - y)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"picture": torch.zeros(3, 4, 4), "label": 0}, "fields are picture, label"),
        ({"image": torch.zeros(3, 4, 4), "label": 0, "labels": 1}, "both label and labels"),
        ((Image.new("I;16", (4, 4)), 0), "which value is white"),
    ],
)
def test_unclear_samples_are_refused(problem, sample, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fw_plugins.evaluate(problem[0], Listed([sample]), EPS, progress=False)
