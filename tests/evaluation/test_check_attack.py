"""The binarization test passes sound attacks, fails weak ones, and says when it cannot tell."""

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from torch import nn

import fw_plugins
from reference import Case

EPS = 0.1


class Round(nn.Module):
    def forward(self, x):
        return (x * 32).round() / 32


def network(*front, classes=4):
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, classes)
    return nn.Sequential(*front, *layers).eval()


def images(count=3):
    x = torch.rand(count, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return x, torch.zeros(count, dtype=torch.long)


def check(model, attack=None, **options):
    return fw_plugins.check_attack(model, images(), EPS, attack=attack, progress=False, **options)


def pgd(model):
    return torchattacks.PGD(model, EPS, EPS / 2, steps=10)


def arts_pgd(model):
    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), (1, 8, 8), 4, clip_values=(0, 1))
    return ProjectedGradientDescent(classifier, eps=EPS, eps_step=EPS, max_iter=3, verbose=False)


@pytest.mark.parametrize(
    "build",
    [
        pgd,
        arts_pgd,
        lambda model: fw_plugins.ASFW(eps=EPS, steps=10),
        lambda _: lambda model, x, y: pgd(model)(x, y).numpy(),
    ],
    ids=["torchattacks", "ART", "ours", "function"],
)
def test_a_gradient_attack_passes_on_a_smooth_model_which_stays_as_it_was(build):
    model, x = network(), images()[0]
    before = model(x)
    found = check(model, build(model))
    assert (found.planted, found.found, found.found_by_chance) == (3, 3, 0)
    assert found.passed
    assert torch.equal(model(x), before)


def test_rounding_fails_pgd_but_not_the_ensemble():
    model = network(Round())
    masked = check(model, pgd(model))
    assert (masked.planted, masked.found, masked.passed) == (3, 0, False)
    assert "Failed" in str(masked)
    assert check(model).found == 3


@pytest.mark.parametrize(
    ("model", "norm"),
    [(network(classes=1), "Linf"), (nn.Sequential(network(), nn.Softmax(1)), "L2")],
    ids=["one logit", "probabilities"],
)
def test_other_outputs_and_norms(model, norm):
    assert check(model, norm=norm, n=2).found == 2


def test_a_point_beyond_eps_does_not_count():
    model = network()
    found = check(model, torchattacks.PGD(model, 2 * EPS, EPS, steps=5))
    assert (found.found, found.beyond_eps) == (0, 3)
    assert "beyond eps" in str(found)


def test_it_says_when_random_points_succeed_too():
    """With two features, a quarter of all corners are the planted one."""
    torch.manual_seed(0)
    data = torch.full((3, 2), 0.5), torch.zeros(3, dtype=torch.long)
    found = fw_plugins.check_attack(nn.Linear(2, 2), data, EPS, progress=False)
    assert (found.planted, found.found, found.found_by_chance) == (3, 3, 3)
    assert not found.passed
    assert "Too easy" in str(found)


def test_nothing_can_be_planted_in_constant_features():
    model = network()
    nn.init.zeros_(model[1].weight)
    found = check(model)
    assert (found.planted, found.passed) == (0, False)
    assert "says nothing" in str(found)


class Committee(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList([network(), network(nn.Tanh())])

    def forward(self, x):
        return sum(member(x) for member in self.members)


@pytest.mark.parametrize(
    "model",
    [nn.Sequential(nn.Conv2d(1, 4, 8), nn.Flatten()), Committee(), lambda x: x[:, 0, 0, :4]],
    ids=["convolution", "committee", "function"],
)
def test_a_model_without_a_last_linear_layer_is_refused(model):
    with pytest.raises(ValueError, match="no last linear layer"):
        check(model)


def test_an_attack_on_another_model_is_refused():
    with pytest.raises(ValueError, match="built on another"):
        check(network(), pgd(network()))


@pytest.mark.parametrize(("attack", "code"), [("torchattacks:FGSM", 0), ("attacks.py:idle", 3)])
def test_the_command(attack, code, tmp_path, command):
    np.savez("data.npz", x=images()[0].numpy(), y=np.arange(3))
    (tmp_path / "attacks.py").write_text(
        "from torch import nn\n"
        "def idle(model, x, y): return x\n"
        "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))\n"
    )
    flags = ["--model", "attacks.py:build", "--data", "data.npz", "--eps", "0.1", "--n", "2"]
    returned, printed, _ = command("check-attack", *flags, "--attack", attack)
    assert returned == code
    assert "planted for 2 of 2" in printed


def test_pgd_fails_on_the_reference_false_defence(shared):
    case = Case.load("cifar_masked", 2)
    arguments = case.model, (case.x, case.y), case.eps
    assert fw_plugins.check_attack(*arguments, progress=False).found == 2
    attack = torchattacks.PGD(case.model, case.eps)
    assert fw_plugins.check_attack(*arguments, attack=attack, progress=False).found == 0
