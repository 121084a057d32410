"""Real robust models, and a real pretrained one."""

import pytest
import torch
import torchattacks

import fw_plugins
from imagenet import load_sample, pretrained
from reference import Case


@pytest.mark.parametrize("name", ["cifar_cnn", "cifar_l2", "mnist_fast"])
def test_asfw_leaves_no_more_unbroken_than_the_stored_apgd_run(name, shared):
    fw_plugins.register("torchattacks")
    case = Case.load(name, 100)
    examples = torchattacks.ASFW(case.model, case.norm, case.eps)(case.x, case.y)
    assert case.unbroken(examples) <= case.stored_unbroken(1)


def test_asfw_breaks_a_pretrained_timm_model(shared):
    fw_plugins.register("torchattacks")
    model, config = pretrained()
    x, y = load_sample(config, 8)
    attack = torchattacks.ASFW(model, eps=4 / 255)
    attack.set_normalization_used(config["mean"], config["std"])
    examples = attack(x, y)
    with torch.no_grad():
        assert (model(x).argmax(1) == y).sum() >= 4
        assert (model(examples).argmax(1) != y).all()
    moved = attack.inverse_normalize(examples) - attack.inverse_normalize(x)
    assert moved.abs().max() <= 4.001 / 255
