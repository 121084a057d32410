"""Checkpoints as training scripts save them."""

import collections
import datetime
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from torch import nn

import networks
from fw_plugins import InputError, load_model


def under(**modules):
    return nn.ModuleDict(modules).state_dict()


def loads(path, network, **options):
    loaded = load_model("networks:linear", path, **options).network
    return torch.equal(loaded[1].weight, network[1].weight)


@pytest.mark.parametrize(
    "renamed",
    [
        {},
        {b"numpy._core": b"numpy.core", b"PureWindowsPath": b"WindowsPath"},
        {b"pathlib\n": b"pathlib._local\n"},
    ],
    ids=["here", "NumPy 1 on Windows", "Python 3.13"],
)
def test_plain_values_beside_the_weights(tmp_path, renamed):
    net = networks.linear()
    plain = [np.int8(1), np.bool_(1), np.str_("a"), np.eye(2), np.array([{}]), Path("runs")]
    plain += [PureWindowsPath("C:/runs"), datetime.datetime.now(), collections.deque([1, 2])]
    plain += [collections.defaultdict(list, loss=[np.float16(1)]), np.random.get_state()]
    torch.save({"net": net.state_dict(), "rng": torch.ones(3), "x": plain}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            for before, after in renamed.items():
                content = content.replace(before, after)
            new.writestr(name, content)
    assert loads(tmp_path / "b.pt", net)


@pytest.mark.parametrize(
    "saved",
    [
        lambda net: torch.optim.swa_utils.AveragedModel(nn.DataParallel(net)).state_dict(),
        lambda net: {"state_dict": under(backbone=net, ce=nn.CrossEntropyLoss(torch.ones(10)))},
        lambda net: net.state_dict() | under(bce=nn.BCEWithLogitsLoss(pos_weight=torch.ones(1))),
        lambda net: {"model": net.state_dict(), "best": net.state_dict()},
    ],
)
def test_wrapped_weights(tmp_path, saved):
    torch.save(saved(net := networks.linear()), tmp_path / "a.pt")
    assert loads(tmp_path / "a.pt", net)


@pytest.mark.parametrize(
    "saved",
    [
        lambda plain, ema: {"model": plain.state_dict(), "ema": ema.state_dict()},
        lambda plain, ema: {
            "state_dict": under(model=plain, ema=torch.optim.swa_utils.AveragedModel(ema))
        },
    ],
)
def test_plain_or_averaged_weights_are_the_users_choice(tmp_path, saved):
    plain, ema, path = networks.linear(), networks.linear(), tmp_path / "a.pt"
    torch.save(saved(plain, ema), path)
    for key in (None, "swa"):
        with pytest.raises(InputError, match=r"--weights-key .*model or .*ema"):
            loads(path, plain, weights_key=key)
    assert loads(path, plain, weights_key="model")
    assert loads(path, ema, weights_key="ema")


def test_a_layer_outside_the_network_is_not_dropped(tmp_path):
    torch.save(under(net=(net := networks.linear()), head=nn.Linear(10, 10)), tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"no place for head\.weight.*--weights-key net"):
        loads(tmp_path / "a.pt", net)
    assert loads(tmp_path / "a.pt", net, weights_key="net")


def test_a_loaded_models_own_state_comes_back_with_its_normalisation(tmp_path):
    trained = load_model("networks:digits", mean=[0.25], std=[0.5])
    torch.save(trained.state_dict(), tmp_path / "a.pt")
    x = torch.rand(2, 1, 8, 8)
    assert torch.equal(load_model("networks:digits", tmp_path / "a.pt")(x), trained(x))
    other = load_model("networks:digits", tmp_path / "a.pt", mean=[0.0], std=[1.0])
    assert torch.equal(other(x), trained.network(x))
