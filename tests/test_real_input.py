"""Input that people really bring, through every entry point."""

import copy
import random
from collections import namedtuple
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from entries import ENTRIES, GRADIENT_ATTACKS
from fw_plugins import GradientWarning
from models import (
    Counter,
    Then,
    best_margin,
    count_correct,
    digits_problem,
    distance,
    linear_problem,
)

EPS = 0.02
gradient_attacks = pytest.mark.parametrize("attack", GRADIENT_ATTACKS, indirect=True)


@pytest.fixture(params=ENTRIES)
def attack(request):
    return ENTRIES[request.param]


@torch.no_grad()
def assert_optimal(examples, model, x, y):
    """Exactly the samples that the closed form says can be broken are broken."""
    assert examples.shape == x.shape
    assert distance(examples, x).max() <= EPS * 1.00001
    can_fall = best_margin(model, x.float(), y, EPS) > 0
    assert torch.equal(model(examples.float()).argmax(1) != y, can_fall)


def poke(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda x, y: ((x - 0.5) / 0.1, y, EPS),
            r"range from -2 to 1\.99.* set_normalization_used",
        ),
        (lambda x, y: (x * 255, y, EPS), "another scale"),
        (lambda x, y: ((x * 255).byte(), y, EPS), "uint8.* 255"),
        (lambda x, y: (poke(x, torch.nan), y, EPS), "NaN or infinity, first in sample 23"),
        (lambda x, y: (poke(x, torch.inf), y, EPS), "NaN or infinity"),
        (lambda x, y: (x, poke(y, -1), EPS), "label -1.* 0 to 1"),
        (lambda x, y: (x, poke(y, 2), EPS), "label 2.* 0 to 1"),
        (lambda x, y: (x, poke(y.float(), 0.5), EPS), "label 0.5"),
        (lambda x, y: (x, y[1:], EPS), "24 inputs but 23 labels"),
        (lambda x, y: (x, torch.eye(3)[y], EPS), "one-hot rows of length 2"),
        (lambda x, y: (x, y, 8), "8/255"),
        (lambda x, y: (x, y, -0.1), "negative.* 8/255"),
    ],
)
def test_mistakes_are_named_before_any_gradient(attack, spoil, message):
    model, x, y = linear_problem()
    counter = Counter(model)
    with pytest.raises((ValueError, TypeError), match=message):
        attack(counter, *spoil(x, y))
    assert counter.backwards == []


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_zero_eps_changes_nothing(attack, norm):
    model, x, y = linear_problem()
    assert torch.equal(attack(model, x, y, 0, norm=norm), x)


def test_an_empty_batch_one_sample_and_all_wrong(attack):
    model, x, y = linear_problem()
    assert attack(model, x[:0], y[:0], EPS).shape == (0, 3, 4, 4)
    assert count_correct(model, attack(Then(model, torch.squeeze), x[:1], y[:1], 0.2), y[:1]) == 0
    assert count_correct(model, attack(model, x, 1 - y, EPS), 1 - y) == 0


@pytest.mark.parametrize("classes", [3, 1000])
def test_few_and_many_classes_cost_the_same(attack, classes):
    model, x, y = linear_problem(classes)
    counter = Counter(model)
    assert count_correct(model, attack(counter, x, y, 0.2), y) == 0
    assert counter.passes <= 25 * len(x)


Output = namedtuple("Output", ["features", "logits"])
OUTPUTS = {
    "one logit": lambda z: z[:, 1] - z[:, 0],
    "one logit column": lambda z: z[:, 1:] - z[:, :1],
    "sigmoid": lambda z: torch.sigmoid(z[:, 1:] - z[:, :1]).squeeze(1),
    "saturated softmax": lambda z: (1000 * z).softmax(1),
    "own softmax": lambda z: z.exp() / z.exp().sum(1, keepdim=True),
    "tuple": lambda z: (z, None, z.sum(), z.sum(1)),
    "dict": lambda z: {"hidden": -z, "logits": z},
    "dict of one": lambda z: {"out": z},
    "attribute": lambda z: SimpleNamespace(logits=z),
    "named tuple": lambda z: Output(-z, z),
    "pooled": lambda z: z[:, :, None, None],
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_output_forms(attack, form):
    model, x, y = linear_problem()
    assert_optimal(attack(Then(model, OUTPUTS[form]), x, y, EPS), model, x, y)


@cache
def unbroken_on_logits(attack):
    model, x, y = digits_problem()
    return count_correct(model, attack(model, x, y, 0.1), y)


@pytest.mark.parametrize(
    "after", [nn.Softmax(1), nn.LogSoftmax(1), lambda z: 1000 * z], ids=["p", "log p", "x1000"]
)
def test_rescaled_outputs_are_attacked_as_hard_as_logits(attack, after):
    model, x, y = digits_problem()
    plain = unbroken_on_logits(attack)
    assert (
        count_correct(model, attack(Then(model, after), x, y, 0.1), y) <= plain + 1 < len(x) / 1.5
    )


@pytest.mark.parametrize(
    ("after", "message"),
    [(lambda z: (z, -z), "several tensors"), (lambda z: z.argmax(1), "nothing that can be")],
)
def test_outputs_without_one_set_of_logits(attack, after, message):
    model, x, y = linear_problem()
    with pytest.raises(TypeError, match=f"{message}.* Wrap the model"):
        attack(Then(model, after), x, y, EPS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.15), ("L1", 0.29)])
def test_other_precisions_stay_within_eps_after_the_cast(attack, dtype, norm, eps, request):
    if dtype == torch.bfloat16 and "art" in request.node.callspec.params["attack"]:
        pytest.skip("NumPy has no bfloat16")
    model, x, y = linear_problem()
    must_fall = best_margin(model, x, y, 0.8 * eps, norm) > 0
    examples = attack(copy.deepcopy(model).to(dtype), x.to(dtype), y, eps, norm=norm)
    assert examples.dtype == dtype
    assert distance(examples, x.to(dtype), norm).max() <= eps * 1.00002
    assert (model.to(dtype)(examples).argmax(1) != y)[must_fall].all()


def test_autocast_leaves_the_callers_training_step_its_gradients(attack):
    model, x, y = linear_problem()
    with torch.autocast("cpu"):
        examples = attack(model, x, y, 0.2)
        model(examples).sum().backward()
    assert examples.dtype == torch.float32
    assert count_correct(model, examples, y) == 0
    assert model[1].weight.grad is not None


@pytest.mark.parametrize("shape", [(20,), (2, 10), (2, 2, 3, 3)])
def test_input_shapes(attack, shape):
    model, x, y = linear_problem(shape=shape)
    assert_optimal(attack(model, x, y, EPS), model, x, y)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x.contiguous(memory_format=torch.channels_last), y),
        lambda x, y: (x.repeat(1, 1, 1, 2)[..., :4], y),
        lambda x, y: (x.clone().requires_grad_(), y),
        lambda x, y: (x.double(), y),
        lambda x, y: (x, torch.eye(2)[y]),
        lambda x, y: (x, y.int()),
        lambda x, y: (x, y[:, None].float()),
    ],
)
def test_layouts_and_label_forms(attack, convert):
    model, x, y = linear_problem()
    viewing = Then(model, before=lambda v: v.view(len(v), -1))
    examples = attack(viewing, *convert(x, y), EPS)
    assert examples.is_contiguous()
    assert not examples.requires_grad
    assert_optimal(examples, model, x, y)


def test_a_model_that_works_in_place_and_has_no_parameters(attack):
    model, x, y = linear_problem()
    weight = model[1].weight.detach()
    in_place = Then(nn.Flatten(), lambda v: v @ weight.T, before=lambda v: v.sub_(0.5))
    given_x, given_y = x.clone(), y.clone()
    assert_optimal(attack(in_place, given_x, given_y, EPS), model, x, y)
    assert torch.equal(given_x, x)
    assert torch.equal(given_y, y)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_called_with_autograd_off(attack, context):
    model, x, y = linear_problem()
    with context():
        examples = attack(model, x.clone(), y.clone(), EPS)
        assert not torch.is_grad_enabled()
    assert_optimal(examples, model, x, y)


class Stateful(nn.Module):
    def __init__(self, fail_at):
        super().__init__()
        self.body = nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(48), nn.BatchNorm1d(48), nn.Dropout()
        )
        self.head = nn.Linear(48, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.fail_at = fail_at

    def forward(self, x):
        self.calls += 1
        if self.calls == self.fail_at:
            raise KeyboardInterrupt
        return self.head(self.body(x))


@pytest.mark.parametrize("fail_at", [-1, 5])
def test_the_model_is_left_as_it_was(attack, fail_at):
    _, x, y = linear_problem()
    model = Stateful(fail_at).train()
    model.body[1].eval()
    model.head.bias.requires_grad_(False)
    model.head.weight.grad = torch.ones(2, 48)

    def state():
        return (
            [module.training for module in model.modules()],
            {name: value.tolist() for name, value in model.state_dict().items()},
            [
                (p.requires_grad, None if p.grad is None else p.grad.tolist())
                for p in model.parameters()
            ],
        )

    before = state()
    if fail_at > 0:
        with pytest.raises(KeyboardInterrupt):
            attack(model, x, y, EPS)
    else:
        attack(model, x, y, EPS)
    assert state() == before


def noisy(model, scale):
    return Then(model, before=lambda v: v + scale * torch.randn_like(v))


def test_the_callers_random_state_is_kept_and_a_seed_repeats(attack):
    model, x, y = digits_problem(4)
    model = noisy(model, 0.1)

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first = attack(model, x, y, 0.3, seed=1)
    assert states() == before
    torch.rand(3)
    assert torch.equal(attack(model, x, y, 0.3, seed=1), first)
    assert not torch.equal(attack(model, x, y, 0.3, seed=2), first)


@gradient_attacks
@pytest.mark.parametrize("cut", [{"before": torch.detach}, {"after": torch.detach}])
def test_a_model_cut_off_from_autograd_is_an_error(attack, cut):
    model, x, y = linear_problem()
    with pytest.raises(ValueError, match="no gradient"):
        attack(Then(model, **cut), x, y, EPS)


@gradient_attacks
@pytest.mark.parametrize(
    "mask", [lambda v: (v * 255).round() / 255, lambda v: v + (0 * v).sqrt()], ids=["zero", "NaN"]
)
def test_useless_gradients_are_never_passed_over_in_silence(attack, mask):
    model, x, y = linear_problem()
    with pytest.warns(GradientWarning, match="not robustness"):
        examples = attack(Then(model, before=mask), x, y, EPS)
    assert distance(examples, x).max() <= EPS


def test_a_randomised_model_gets_averaged_gradients(attack):
    model, x, y = linear_problem()

    def shake(v):  # noise in the gradient as large as the signal, and little in the output
        return v + 1.5 * torch.randn_like(v) * (v - v.detach()) + 1e-3 * torch.randn_like(v)

    examples = attack(Then(model, before=shake), x, y, EPS, seed=0)
    must_fall = best_margin(model, x, y, 0.9 * EPS) > 0
    assert (model(examples).argmax(1) != y)[must_fall].all()


def test_one_probability_is_never_read_as_a_logit(attack):
    model, x, y = linear_problem()
    with pytest.raises(ValueError, match="Return the logit itself"):
        attack(Then(model, lambda z: z.softmax(1)[:, 1]), x, y, EPS)
    small_logit = Then(model, lambda z: 0.5 + 0.01 * (z[:, 1] - z[:, 0]))
    assert attack(small_logit, x, y, EPS).shape == x.shape
