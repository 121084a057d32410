"""Searches in TF32 and fp16 leave no more samples than a CPU does."""

import pytest
import torch
from torch import nn

import fw_plugins
from models import Then, best_margin, count_correct, linear_problem

EPS = 0.01


def evaluate(model, x, y, eps=EPS, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, effort="quick", progress=False, **settings)


def moved_to(margins, model, x, y, eps):
    """Move the inputs of a linear model with two classes until these are their best margins."""
    slope = (model[1].weight[1 - y] - model[1].weight[y]).detach()
    lacking = margins - best_margin(model, x, y, eps)
    return x + (lacking[:, None] * slope.sign() / slope.abs().sum(1, keepdim=True)).view_as(x)


def test_auto_searches_in_fp16_and_leaves_no_more_than_a_cpu(device):
    torch.manual_seed(0)
    layers, types = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3)), set()
    model, x = Then(layers, lambda logits: types.add(logits.dtype) or logits), torch.randn(16, 12)
    y = model(x).argmax(1)
    expected = evaluate(model, x, y, 0.4, bounds=None)
    result = evaluate(model.to(device), x, y, 0.4, bounds=None)
    assert types == {torch.float16, torch.float32}
    assert "the searches ran in fp16" in str(result.execution)
    assert 0 < expected.robust_accuracy < 1
    assert not (result.robust & ~expected.robust).any()
    assert count_correct(model.cpu(), result.adversarial, y) == result.robust.sum()


@pytest.mark.parametrize("precision", ["auto", "model"])
def test_calls_that_are_closer_than_the_rounding_get_their_true_verdicts(device, precision):
    """The searches run in fp16 or in TF32, which move these margins by about 1e-3."""
    model, x, y = linear_problem(2, count=16)
    lead = torch.tensor([1e-4, -1e-4]).repeat(8)
    x = moved_to(lead, model, x, y, EPS)
    convolution = nn.Conv2d(3, 2, 4)
    convolution.weight.data, convolution.bias = model[1].weight.data.view(2, 3, 4, 4), model[1].bias
    model = nn.Sequential(convolution, nn.Flatten()).to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        result = evaluate(model, x, y, precision=precision)
    assert torch.equal(result.robust, lead < 0)
    assert "label-only search" not in result.stages
    assert not result.findings


class Flattering(nn.Module):
    """Class 1 wins only near a peak. In fp16 any move seems to win, which no clean sample shows."""

    def __init__(self, clean, peak):
        super().__init__()
        self.clean, self.peak = nn.Parameter(clean), nn.Parameter(peak)
        self.head = nn.Linear(1, 2, bias=False)
        self.head.weight.data = torch.tensor([[0.0], [1.0]])

    def forward(self, x):
        logits = self.head(0.05 - ((x - self.peak) / EPS).square().mean(1, keepdim=True))
        if logits.dtype != torch.float16:
            return logits
        moved = (x[:, None] - self.clean).abs().amax(2).amin(1, keepdim=True)
        return logits.where(moved == 0, logits.abs())


def test_a_win_that_the_verifier_refuses_does_not_end_the_search(device):
    """The peak lies inside each ball, so that the first step overshoots it."""
    torch.manual_seed(0)
    peak = torch.full((48,), 0.5)
    x = peak + 0.6 * EPS * (2 * torch.rand(8, 48) - 1)
    result = evaluate(Flattering(x.clone(), peak).to(device), x, torch.zeros(8).long())
    assert "the searches ran in fp16" in str(result.execution)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
    assert "label-only search" not in result.stages


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda logits: logits + 1, "its scores differ in fp16"),
        (lambda logits: 2 * logits.detach() - logits, "its gradients differ in fp16"),
    ],
)
def test_a_model_that_disagrees_in_fp16_keeps_its_own_precision(device, fault, reason):
    model, x, y = linear_problem(2, count=16)
    expected = best_margin(model, x, y, EPS) <= 0
    fickle = Then(model, lambda logits: fault(logits) if logits.dtype == torch.float16 else logits)
    result = evaluate(fickle.to(device), x, y)
    assert f"kept the model's own precision, because {reason}" in str(result.execution)
    assert torch.equal(result.robust, expected)


class Swelling(nn.Module):
    """Scales its logits up by a power that the last feature sets, and down again."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        logits, scale = self.model(x[:, :-1]), 2 ** (30 * x[:, -1:])
        return (logits * scale).to(logits.dtype) / scale


@pytest.mark.parametrize(("first", "reason"), [(0, "scores differ"), (12, "overflowed")])
def test_a_model_that_overflows_fp16_falls_back_by_itself(device, first, reason):
    """The samples from `first` on overflow. The check before the searches sees only eight."""
    model, x, y = linear_problem(2, count=16)
    lead = torch.tensor([0.2, -0.2]).repeat(8)
    x = moved_to(lead, model, x, y, EPS)
    x = torch.cat([x.flatten(1), (torch.arange(16) >= first)[:, None]], 1)
    result = evaluate(Swelling(model).to(device), x, y)
    assert "kept the model's own precision" in result.execution.remark
    assert reason in result.execution.remark
    assert torch.equal(result.robust, lead < 0)
    assert not result.findings


def test_fp16_that_was_asked_for_falls_back_where_the_scores_overflow(device):
    model, x, _ = linear_problem(2, count=8)
    model[1].weight.data.abs_()  # so that the scores overflow to infinity, and not to NaN
    data, settings = (1e4 * x, model(1e4 * x).argmax(1)), {"bounds": None, "precision": "fp16"}
    result = fw_plugins.evaluate(model.to(device), data, 1.0, effort="quick", **settings)
    assert "own precision" in result.execution.remark
