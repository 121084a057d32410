"""The verdict comes from the user's model as it is, and the model is left working."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torchattacks
from art.defences.postprocessor import HighConfidence, Rounded
from art.preprocessing.expectation_over_transformation import EoTGaussianNoisePyTorch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset

import fw_plugins
from entries import art_classifier
from fw_integrations.art import FrankWolfeAutoAttack
from models import Then, best_margin, linear_problem

EPS = 0.015


def evaluate(model, data, eps=EPS, **settings):
    return fw_plugins.evaluate(
        model, data, eps, **{"effort": "quick", "progress": False, **settings}
    )


class Hidden(nn.Module):
    """Keeps its part out of torch's sight, with dropout on."""

    def __init__(self, model):
        super().__init__()
        self.parts = {"only": [nn.Sequential(nn.Dropout(), model).train()]}

    def forward(self, x):
        return self.parts["only"][0](x)


def made_in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


def cascade(z):
    shares = z.softmax(1)
    unsure = shares.amax(1) < 0.5
    return shares.index_put((unsure,), (3 * z[unsure]).softmax(1))


BODIES = [
    Hidden,
    made_in_inference_mode,
    lambda m: Then(nn.Identity(), lambda v: checkpoint(m, v, use_reentrant=True)),
    lambda m: Then(nn.Identity(), lambda v: checkpoint(m, v, use_reentrant=False)),
    lambda m: Then(m, before=lambda v: v.mul_(2).div_(2)),
    lambda m: Then(m, before=lambda v: v.detach()),
    lambda m: Then(m, before=lambda v: (v * 2**16).round() / 2**16),
    lambda m: Then(m, before=lambda v: v.view(20, 48).view(-1, 3, 4, 4)),
    lambda m: Then(m, lambda z: 300 * z),
]
HEADS = [
    lambda z: z,
    cascade,
    lambda z: z.softmax(1).mul_(0.9),
    lambda z: z.log_softmax(1),
    lambda z: (100 * z).softmax(1).log(),
    lambda z: (z / 1e5).tanh(),
    lambda z: torch.cat([z, z[:, :2] - torch.inf], 1),
    lambda z: (z, z.T),
    lambda z: {"logits_per_image": z, "logits_per_text": z.T, "image_embeds": -z},
]


class OneBuffer(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.buffer = x, y, x[0].clone()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.buffer.copy_(self.x[index]), self.y[index]


FORMS = [lambda x, y: (x, y), lambda x, y: (x.numpy(), np.eye(4)[y]), OneBuffer]


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(BODIES), max_size=3, unique=True),
    st.sampled_from(HEADS),
    st.sampled_from(FORMS),
)
def test_a_disguised_linear_model_gives_the_closed_form_or_a_refusal(bodies, head, form):
    model, x, y = linear_problem(4, count=25)
    disguised = model
    for body in sorted(bodies, key=lambda body: body is not made_in_inference_mode):
        disguised = body(disguised)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = evaluate(Then(disguised, head), form(x, y), batch_size=20)
    assert torch.equal(result.robust, best_margin(model, x, y, EPS) <= 0)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_fallback_class_for_unsure_samples_counts():
    model, x, y = linear_problem(2, count=40)

    def with_fallback(z):
        shares = z.softmax(1)
        unsure = shares.amax(1, keepdim=True) < 0.6
        return torch.cat([shares * ~unsure, unsure.float()], 1)

    result = evaluate(Then(model, with_fallback), (x, y), effort="standard")
    assert torch.equal(result.robust, best_margin(model, x, y, EPS) < -np.log(0.6 / 0.4))


class Remembers(nn.Module):
    def __init__(self, model, how):
        super().__init__()
        self.model, self.how, self.memory = model, how, None

    def forward(self, x):
        logits = self.model(x)
        if self.how == "weights":
            self.model[1].bias.data += 1e-5 * logits.detach().mean(0).sign()
        else:
            self.memory = logits = logits if self.memory is None else logits + self.memory
        return logits


@pytest.mark.parametrize("how", ["attribute", "weights"])
def test_a_model_that_remembers_is_refused_and_left_as_it_was(how):
    model, x, y = linear_problem()
    stateful, bias = Remembers(model, how), model[1].bias.detach().clone()
    with pytest.raises(fw_plugins.InputError, match="keeps state"):
        evaluate(stateful, (x, y))
    assert stateful.memory is None
    assert torch.equal(model[1].bias, bias)


def test_a_model_that_normalises_by_its_batch_is_refused():
    model, x, y = linear_problem()
    with pytest.raises(fw_plugins.InputError, match="rest of its batch"):
        evaluate(Then(model, before=lambda v: v - v.mean(0) + 0.5), (x, y))


def test_a_cache_of_eval_mode_is_dropped_when_training_goes_on():
    from timm.models.levit import Attention

    attention = Attention(8, 4, 2, 1, resolution=2)
    nn.init.ones_(attention.proj.ln.bn.weight)  # it starts at zero, which leaves no gradient
    model = Then(attention, lambda tokens: tokens.mean(1))
    fw_plugins.SFW(steps=1)(model, torch.rand(3, 4, 8))
    assert attention.training
    assert not attention.attention_bias_cache


@pytest.mark.filterwarnings("ignore::fw_plugins.FindingWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"postprocessing_defences": Rounded(4)},
        {"postprocessing_defences": HighConfidence(0.01)},
        {"preprocessing_defences": EoTGaussianNoisePyTorch(2, (0.0, 1.0), 1e-5)},
    ],
    ids=["rounded", "cut off", "EoT"],
)
def test_arts_defences_are_part_of_the_model(options):
    model, x, y = linear_problem(3, count=6)
    classifier = art_classifier(model, x.shape[1:], 3, **options)
    result = FrankWolfeAutoAttack(classifier, eps=0.03, effort="quick").run(x.numpy(), y.numpy())
    assert torch.equal(result.robust, best_margin(model, x, y, 0.03) <= 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda m: {"members": [torchattacks.PGD(m, 0.3)]}, "eps=0.3"),
        (lambda m: {"members": [torchattacks.PGDL2(m, EPS)]}, "another norm"),
        (lambda m: {"members": [torchattacks.PGD(m, EPS)], "bounds": (-1, 1)}, "bounds"),
        (lambda m: {"eps": [0.031, 0.029, 0.03]}, "each channel"),
        (lambda m: {"eps": np.linspace(0, 0.1, 24)}, "Python list"),
        (lambda m: {"levels": 256}, "3/255 or 4/255"),
        (lambda m: {"progress": "no"}, "True or False"),
    ],
)
def test_what_could_mean_another_threat_is_refused(settings, message):
    model, x, y = linear_problem()
    with pytest.raises(fw_plugins.InputError, match=message):
        evaluate(model, (x, y), **settings(model))


def test_the_reference_effort_takes_a_randomised_model():
    model, x, y = linear_problem(4, count=3)
    noisy = Then(model, before=lambda v: v + 1e-3 * torch.randn_like(v))
    result = evaluate(noisy, (x, y), 1e-3, effort="reference")
    assert result.stages["autoattack"].passes > 0
    assert result.robust.all()


def test_the_model_gets_the_inputs_in_their_own_type():
    model, x, y = linear_problem(4, count=200)
    mixed = Then(model.bfloat16(), torch.Tensor.float, before=lambda v: (v - 0.01).bfloat16())
    result = evaluate(mixed, (x, y), 1 / 255)
    assert torch.equal(mixed(result.adversarial).argmax(1) == y, result.robust)
    assert "misleading" not in " ".join(result.findings)


class SetUpOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.zeros(()))
        self.is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.scale.fill_(1)
            self.is_ready = True
        return x * self.scale


def test_a_model_that_sets_itself_up_still_works_afterwards():
    model, x, y = linear_problem()
    lazy = nn.Sequential(SetUpOnce(), model)
    evaluate(lazy, (x, y))
    assert torch.equal(lazy(x), model(x))
    with pytest.raises(fw_plugins.InputError, match="lazy layer"):
        evaluate(nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), (x, y))


def test_a_rare_branch_may_call_view():
    model, x, y = linear_problem(count=30)
    same = nn.Conv2d(3, 3, 1, bias=False)
    same.weight.data = torch.eye(3).view(3, 3, 1, 1)
    flat = Then(model, before=lambda v: v.view(len(v), -1) if len(v) > 8 else v)
    result = evaluate(nn.Sequential(same, flat), (x, y))
    assert torch.equal(result.robust, best_margin(model, x, y, EPS) <= 0)
