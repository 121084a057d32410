"""Segmentation, against exact answers for models that see one pixel at a time."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import TorchDispatchMode

import fw_plugins
from fw_plugins.tasks import Segmentation, segmentation
from linear_tasks import Rounded
from models import Then

EPS = 20 / 255


def evaluate(model, data, eps=EPS, effort="quick", **settings):
    task = Segmentation(ignore_index=255)
    return fw_plugins.evaluate(
        model, data, eps, effort=effort, task=task, progress=False, **settings
    )


def pixelwise(classes=5):
    torch.manual_seed(0)
    model = nn.Conv2d(3, classes, 1).requires_grad_(False)
    model.bias.copy_(-model.weight.flatten(1).sum(1) / 2)
    x = torch.randint(256, (3, 3, 8, 10)) / 255
    y = model(x).argmax(1)
    y[:, 0], y[:, 1] = 255, 0
    return model, x, y


def exact_accuracy(model, x, y):
    """Each pixel's best corner for each class is known, and the pixels do not interact."""
    weights, stays = model.weight.flatten(1), y != 255
    for rival in weights:
        signs = (rival - weights[y.clamp_max(len(weights) - 1)]).sign().permute(0, 3, 1, 2)
        stays &= model((x + EPS * signs).clamp(0, 1)).argmax(1) == y
    return int(stays.sum()) / int((y != 255).sum())


HEADS = {
    "logits": lambda scores: scores,
    "huge logits": lambda scores: 1e4 * scores,
    "probabilities": lambda scores: (50 * scores).softmax(1),
    "torchvision": lambda scores: {"out": scores, "aux": -scores},
}


@pytest.mark.parametrize("head", HEADS)
def test_the_pixel_accuracy_is_exact_for_a_linear_model(head):
    model, x, y = pixelwise()
    result = evaluate(Then(model, HEADS[head]), (x, y))
    assert 0 < result.robust_accuracy == exact_accuracy(model, x, y) < result.clean_accuracy
    assert result.findings == []


def test_rounding_before_the_model_does_not_raise_the_accuracy():
    model, x, y = pixelwise()
    result = evaluate(Rounded(model), (x, y))
    assert result.robust_accuracy == exact_accuracy(model, x, y)
    assert result.finding_counts["rounding"]
    assert result.is_reliable


def test_a_figure_that_no_gradient_guided_is_not_reliable():
    model, x, y = pixelwise()
    weights, bias = model.weight.flatten(1).numpy(), model.bias.numpy()[:, None, None]
    result = evaluate(
        lambda a: (a.transpose(0, 2, 3, 1) @ weights.T).transpose(0, 3, 1, 2) + bias, (x, y)
    )
    assert result.robust_accuracy < result.clean_accuracy
    assert not result.is_reliable


@pytest.mark.parametrize("head", [lambda s: s, lambda s: s[:, 0], lambda s: (99 * s).sigmoid()])
def test_one_score_for_each_pixel_stands_for_two_classes(head):
    model, x, y = pixelwise(classes=2)
    binary = Then(model, lambda scores: head(scores[:, 1:] - scores[:, :1]))
    assert evaluate(binary, (x, y[:, None])).robust_accuracy == exact_accuracy(model, x, y)


def test_the_figures_are_those_of_the_examples_at_the_size_of_the_masks():
    from sklearn.metrics import jaccard_score

    model, x, y = pixelwise()
    coarse = Then(model, lambda scores: SimpleNamespace(logits=scores[..., ::2, ::2]))
    y[2] = 255
    result = evaluate(coarse, (x, y.to(torch.uint8)))
    assert (result.adversarial - x).abs().max() <= EPS + 1e-6
    assert result.samples == 2
    for name, inputs in (("clean", x), ("robust", result.adversarial)):
        predicted = interpolate(coarse(inputs).logits, (8, 10), mode="bilinear").argmax(1)
        pair = y[y != 255], predicted[y != 255]
        assert getattr(result, f"{name}_accuracy") == pytest.approx(torch.eq(*pair).double().mean())
        iou = jaccard_score(*pair, average="macro")
        assert result.metrics[f"{name}_mean_iou"] == pytest.approx(iou)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_scores_at_full_size_exist_for_one_group_of_images_at_a_time(monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Conv2d(3, 200, 4, stride=4), torch.rand(4, 3, 16, 16)
    y = interpolate(model(x), (16, 16), mode="bilinear").argmax(1)
    attack = fw_plugins.SFW(steps=2, task=Segmentation())
    together = attack(model, x, y).adversarial
    monkeypatch.setattr(segmentation, "VALUES_AT_ONCE", 1)
    with Largest() as seen:
        apart = attack(model, x, y).adversarial
    assert seen.size == 200 * 16 * 16
    assert torch.equal(together, apart)


def test_asfw_lowers_the_pixel_accuracy_and_gives_it_as_the_margin():
    model, x, y = pixelwise(classes=2)
    result = fw_plugins.ASFW(eps=EPS, steps=6, task=Segmentation(255))(model, x, y)
    right = (model(result.adversarial).argmax(1) == y).sum((1, 2)) / (y != 255).sum((1, 2))
    assert right.mean() == pytest.approx(exact_accuracy(model, x, y))
    assert result.margin == pytest.approx(-right, abs=1 / 70)
