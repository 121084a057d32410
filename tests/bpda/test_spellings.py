"""Many spellings of each discrete step. A sharp relaxation must give the real model's scores."""

import io

import numpy as np
import pytest
import torch
from art.defences.preprocessor import (
    FeatureSqueezing,
    JpegCompression,
    SpatialSmoothing,
    ThermometerEncoding,
)
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.nn import functional

from fw_plugins.bpda.detect import obstacles
from fw_plugins.bpda.guide import relax
from fw_plugins.bpda.intercept import Surrogate
from fw_plugins.bpda.smoothing import Smoothing
from fw_plugins.models.model import BLOCKING, DISCRETE
from fw_plugins.models.probe import probe
from models import Then

ROWS, CLASSES = 12, 4
GENERATOR = torch.Generator().manual_seed(0)


def linear(features, outputs=CLASSES):
    layer = nn.Linear(features, outputs).requires_grad_(False)
    layer.weight.data = torch.randn(outputs, features, generator=GENERATOR) / features**0.5
    layer.bias.data = -0.5 * layer.weight.sum(1)
    return layer


X = torch.rand(ROWS, 6, generator=GENERATOR)
FRONT, BACK, MEMBERS = linear(6, 8), linear(8), [linear(6) for _ in range(3)]
BANK = torch.rand(40, 6, generator=GENERATOR)
LABELS = torch.arange(40) % CLASSES
ONE_HOT = functional.one_hot(LABELS).float()


def relaxed(module, x):
    """The model, and a function from a strength to its relaxed scores and their gradient."""
    model = probe(Then(module), x, len(x))
    kinds = obstacles(model, x[:4])
    relaxation = relax(model, kinds, x)

    def at(strength, relaxation=relaxation):
        surrogate = Surrogate(kinds & BLOCKING, torch.full((len(x),), strength), relaxation)
        output, [gradient] = model.gradients(x, lambda z: z[:, :1] - z[:, 1:2], surrogate)
        return output.real, gradient

    return kinds, relaxation, at


def assert_relaxed(module, x=X):
    kinds, _, at = relaxed(module, x)
    real = module(x.clone())
    assert kinds & DISCRETE
    assert torch.equal(at(0.2, None)[0], real), "plain BPDA must keep the scores"
    assert torch.isclose(at(1e-5)[0], real, atol=1e-3).all(1).float().mean() > 0.9
    soft, gradient = at(0.3)
    assert not torch.allclose(soft, real, atol=1e-3)
    assert gradient.isfinite().all()
    assert gradient.any(1).float().mean() > 0.9


def function_of(forward, backward):
    methods = {"forward": lambda ctx, z: forward(z), "backward": lambda ctx, g: backward(g)}
    parts = {name: staticmethod(method) for name, method in methods.items()}
    return type("Written", (torch.autograd.Function,), parts).apply


def assigned(z):
    bits = torch.zeros_like(z)
    bits[z > 0] = 1
    return bits


def through_data(z):
    z = z * 1
    z.data = z.data.sign()
    return z


EDGES = torch.tensor([-0.4, -0.1, 0.0, 0.3])
STEPS = {
    "round": lambda z: (4 * z).round() / 4,
    "decimals": lambda z: torch.round(z, decimals=1),
    "floor in place": lambda z: z.mul(4).add_(0.5).floor_(),
    "ceil": lambda z: torch.ceil(4 * z),
    "cast": lambda z: (4 * z).to(torch.int32).float(),
    "round and cast": lambda z: (4 * z + 8).round().clamp(0, 255).byte() / 4,
    "floor division": lambda z: z // 0.25,
    "div": lambda z: torch.div(z, 0.25, rounding_mode="trunc"),
    "remainder": lambda z: z - z % 0.25,
    "frac": lambda z: 4 * z - (4 * z).frac(),
    "straight through": lambda z: z + ((4 * z).round() / 4 - z).detach(),
    "fake quantize": lambda z: torch.fake_quantize_per_tensor_affine(z, 0.25, 0, -8, 7),
    "bucketize": lambda z: torch.bucketize(z, EDGES).float(),
    "table": lambda z: torch.tensor([0.0, 1, 3, 4, 9])[torch.searchsorted(EDGES, z)],
    "one-hot code": lambda z: functional.one_hot((2 * z + 4).long(), 9).float() @ torch.arange(9.0),
    "nearest level": lambda z: EDGES[(z[..., None] - EDGES).abs().argmin(-1)],
    "codebook": lambda z: functional.embedding(torch.cdist(z, FRONT(BANK)).argmin(1), FRONT(BANK)),
    "comparison": lambda z: (z >= 0).float(),
    "sign": torch.sign,
    "heaviside": lambda z: torch.heaviside(z, torch.zeros(())),
    "where": lambda z: torch.where(z < 0, -1.0, 1.0),
    "masks": lambda z: torch.ones_like(z).masked_fill(~((z > -0.2) & (z < 0.2)), 0),
    "assignment": assigned,
    "data": through_data,
    "zero backward": function_of(lambda z: (4 * z).round(), torch.zeros_like),
    "no backward": function_of(lambda z: z.clone().sign_(), lambda g: None),
    "straight backward": function_of(lambda z: (z > 0).type_as(z), lambda g: g),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_between_two_layers_is_relaxed(name):
    assert_relaxed(lambda x: BACK(STEPS[name](FRONT(x))))


def predictions(x):
    return torch.stack([member(x).argmax(1) for member in MEMBERS], 1)


def counted_in_place(x):
    votes = torch.zeros(len(x), CLASSES, dtype=torch.long)
    for member in MEMBERS:
        votes[torch.arange(len(x)), member(x).max(1)[1]] += 1
    return votes.float()


def added_in_place(x):
    votes = torch.zeros(len(x), CLASSES)
    for member in MEMBERS:
        votes += torch.eye(CLASSES)[member(x).softmax(1).argmax(-1)]
    return votes


def nearest(x, count=5):
    return torch.cdist(x, BANK).topk(count, largest=False)


def weighted_neighbours(x):
    distances, places = nearest(x)
    return torch.zeros(len(x), CLASSES).scatter_add_(1, LABELS[places], 1 / distances)


CHOICES = {
    "one_hot": lambda x: sum(functional.one_hot(m(x).argmax(1), CLASSES) for m in MEMBERS).float(),
    "stacked": lambda x: functional.one_hot(predictions(x), CLASSES).float().mean(1),
    "members first": lambda x: (
        functional.one_hot(torch.stack([m(x) for m in MEMBERS]).argmax(2), CLASSES).sum(0) / 3
    ),
    "equality": lambda x: (predictions(x)[..., None] == torch.arange(CLASSES)).sum(1).float(),
    "equal to the largest": lambda x: sum((m(x) == m(x).amax(1, True)).float() for m in MEMBERS),
    "scatter": lambda x: sum(
        torch.zeros(len(x), CLASSES).scatter_(1, m(x).argmax(1, keepdim=True), 1) for m in MEMBERS
    ),
    "bincount": lambda x: torch.stack(
        [torch.bincount(row, minlength=CLASSES) for row in predictions(x)]
    ).float(),
    "counted in place": counted_in_place,
    "added in place": added_in_place,
    "in a function": function_of(added_in_place, lambda g: None),
    "topk": lambda x: ONE_HOT[nearest(x).indices].mean(1),
    "labels": lambda x: functional.one_hot(LABELS[nearest(x).indices], CLASSES).sum(1).float(),
    "argsort": lambda x: ONE_HOT[torch.cdist(x, BANK).argsort(1)[:, :3]].sum(1),
    "sort": lambda x: torch.eye(CLASSES)[LABELS[(x @ BANK.T).sort(1, True)[1]][:, :3]].sum(1),
    "argmin": lambda x: ONE_HOT.index_select(0, (x[:, None] - BANK).norm(dim=2).argmin(1)),
    "gather": lambda x: torch.stack(
        [(LABELS.expand(len(x), -1).gather(1, nearest(x)[1]) == c).sum(1) for c in range(CLASSES)],
        1,
    ).float(),
    "mask": lambda x: torch.zeros(len(x), 40).scatter(1, nearest(x).indices, 1.0) @ ONE_HOT,
    "weighted": weighted_neighbours,
    "router": lambda x: torch.stack([m(x) for m in MEMBERS], 1)[
        torch.arange(len(x)), FRONT(x)[:, :3].argmax(1)
    ],
}


@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_is_relaxed(name):
    assert_relaxed(CHOICES[name])


def test_the_mode_of_some_votes_is_relaxed_to_their_shares():
    def majority(x):
        return functional.one_hot(predictions(x).mode(1).values, CLASSES).float()

    torch.testing.assert_close(relaxed(majority, X)[2](1e-5)[0], CHOICES["stacked"](X))


def test_a_wrong_backward_pass_is_replaced_and_a_right_one_is_no_obstacle():
    def gradient(step):
        return relaxed(lambda x: BACK(step(FRONT(x))), X)[2](0.1)[1]

    torch.testing.assert_close(
        gradient(function_of(lambda z: 2 * z, torch.neg)), gradient(lambda z: 2 * z)
    )
    right = function_of(lambda z: 2 * z, lambda g: 2 * g)
    assert relaxed(lambda x: BACK(right(FRONT(x))), X)[:2] == (frozenset(), None)


def test_a_step_that_the_scores_do_not_depend_on_is_no_obstacle():
    def checked(x):
        assert (x >= 0).all()
        assert FRONT(x).argmax(1).max() < 8
        return BACK(FRONT(x))

    assert relaxed(checked, X)[:2] == (frozenset(), None)


def test_a_model_that_refuses_relaxed_values_is_left_to_plain_bpda():
    def checked(x):
        bits = x.round()
        assert set(bits.flatten().tolist()) <= {0, 1}
        return MEMBERS[0](bits)

    kinds, relaxation, _ = relaxed(checked, X)
    assert "rounding" in kinds
    assert relaxation is None


def test_a_value_that_lies_exactly_on_a_step_makes_no_level_of_its_own():
    x = torch.linspace(0, 1, 6 * 167 + 1)[1:].view(-1, 6)
    x[83, 2] = 0.5
    staircase = relaxed(lambda v: MEMBERS[0]((v - 0.5).sign()), x)[1].stand_in
    assert staircase.levels.flatten().tolist() == [-1, 1]


def art(defence):
    return lambda x: torch.from_numpy(defence(x.detach().numpy().copy())[0]).float()


def pillow(x):
    def coded(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=60, subsampling=0)
        return np.array(Image.open(file))

    images = (255 * x).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.tensor(np.stack([coded(image) for image in images])).permute(0, 3, 1, 2) / 255


OUTSIDE = {
    "JPEG": (art(JpegCompression((0, 1), 30, channels_first=True)), "Jpeg"),
    "JPEG in full colour": (pillow, "Jpeg"),
    "squeezing": (art(FeatureSqueezing((0, 1), 3)), "Staircase"),
    "smoothing": (art(SpatialSmoothing(3, channels_first=True)), "Median"),
    "thermometer": (art(ThermometerEncoding((0, 1), 4, channels_first=True)), "Staircase"),
    "blur": (art(lambda x: [ndimage.gaussian_filter(x, (0, 0, 0.8, 0.8))]), "Convolution"),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_the_stand_in_for_a_step_outside_torch_predicts_it_on_other_images(name):
    step, family = OUTSIDE[name]
    coarse = torch.rand(12, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    x = 0.8 * functional.interpolate(coarse, 16, mode="bilinear")
    x += 0.2 * torch.rand(x.shape, generator=torch.Generator().manual_seed(1))
    wanted = 2 * step(x) - 1
    layer = nn.Conv2d(wanted.shape[1], CLASSES, 16)
    relaxation = relaxed(lambda v: layer(2 * step(v) - 1).flatten(1), x[:8])[1]
    assert family in repr(relaxation.stand_in)
    predicted = relaxation.stand_in(x[8:], Smoothing(torch.full((4,), 1e-4)))
    assert (predicted - wanted[8:]).square().mean() < 0.01 * wanted.var()


def test_a_step_outside_torch_between_two_layers_gets_a_stand_in_too():
    def module(x):
        return BACK(torch.from_numpy(np.round(2 * FRONT(x).detach().numpy())))

    _, relaxation, at = relaxed(module, X)
    assert relaxation.starts_at_exit
    torch.testing.assert_close(at(1e-5)[0], module(X))
    assert at(0.3)[1].any(1).all()
