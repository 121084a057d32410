"""Hardening a pretrained model: what is frozen, each layer's rate, the warm-up, and peft."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.optim import SGD

import networks
from fw_plugins import AdversarialTrainer, InputError, LoadedModel
from fw_plugins.budgets import Fixed
from fw_plugins.training import recipes
from fw_plugins.training.finetuning import parameter_groups
from fw_plugins.training.keys import Recipe
from models import digits_problem, linear_problem


def resnet():
    with torch.device("meta"):
        return timm.create_model("resnet18")


def transformer():
    return timm.create_model("test_vit", depth=12, img_size=32)


def rates(model, **settings):
    names = {weight: name for name, weight in model.named_parameters()}
    groups = parameter_groups(model, 1.0, **settings)
    return {names[weight]: group["lr"] for group in groups for weight in group["params"]}


def changed(model, before):
    now = model.state_dict()
    return {name for name, value in before.items() if not torch.equal(now[name], value)}


@pytest.mark.parametrize(
    ("build", "depths"),
    [
        (
            resnet,
            {"fc.bias": 0, "layer4.1.bn1.bias": 1, "layer1.0.conv1.weight": 8, "bn1.bias": 9},
        ),
        (
            transformer,
            {"head.bias": 0, "blocks.11.attn.qkv.bias": 1, "blocks.0.norm1.bias": 12},
        ),
    ],
)
def test_the_rate_decays_block_by_block_also_inside_a_wrapper(build, depths):
    model = build()
    found = rates(nn.Sequential(nn.Identity(), model), layer_decay=0.5)
    assert len(found) == len(list(model.parameters()))
    assert {key: found[f"1.{key}"] for key in depths} == {key: 0.5**n for key, n in depths.items()}


def test_the_head_can_have_a_rate_of_its_own():
    found = rates(resnet(), head_lr=10)
    assert {name for name, rate in found.items() if rate != 1} == {"fc.weight", "fc.bias"}
    assert found["fc.bias"] == 10


def test_a_pattern_freezes_whole_modules_and_no_longer_names():
    trained = rates(transformer(), freeze=["blocks.1", "*.mlp", "pos_embed"])
    assert {"blocks.10.norm1.bias", "blocks.0.attn.qkv.bias", "cls_token"} <= set(trained)
    assert not any("blocks.1." in name or "mlp" in name or name == "pos_embed" for name in trained)


def test_training_the_head_alone_moves_no_other_weight_and_no_statistic():
    model, (_, x, y) = networks.stateful(), digits_problem(16)
    before = copy.deepcopy(model.state_dict())
    optimizer = recipes.optimizer_of(Recipe(head_only=True), model)
    AdversarialTrainer(model, optimizer, eps=0.1, budget=Fixed(1)).step(x, y)
    assert changed(model, before) == {f"{len(model) - 1}.{part}" for part in ("weight", "bias")}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"freeze": ["1", "backbone"]}, "'backbone', which matches no weight"),
        ({"freeze": "*"}, "Every weight"),
        ({"freeze": [1]}, "list of names"),
        ({"layer_decay": 75}, "Try 0.75"),
    ],
)
def test_mistakes_are_named_and_freeze_nothing(wrong, message):
    model = networks.digits()
    with pytest.raises(InputError, match=message):
        parameter_groups(model, 0.1, **wrong)
    assert all(weight.requires_grad for weight in model.parameters())


def test_the_rate_warms_up_evenly_beneath_the_scheduler():
    model, x, y = linear_problem()
    optimizer, seen = SGD(model.parameters(), 1.0), []
    optimizer.register_step_pre_hook(lambda sgd, *_: seen.append(sgd.param_groups[0]["lr"]))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)
    trainer = AdversarialTrainer(model, optimizer, eps=0, scheduler=scheduler, lr_warmup=2)
    trainer.fit([(x, y)] * 2, 3, progress=False)
    assert seen == [0.25, 0.5, 0.375, 0.5, 0.5, 0.5]


def test_a_peft_model_trains_its_adapter_alone_and_resumes(tmp_path):
    peft = pytest.importorskip("peft")
    _, x, y = digits_problem(16)

    def fitted(out, epochs):
        torch.manual_seed(0)
        model = peft.get_peft_model(networks.digits(), peft.LoraConfig(r=2, target_modules=["1"]))
        before = copy.deepcopy(model.state_dict())
        optimizer = SGD(parameter_groups(model, 0.1), 0.1)
        settings = {"eps": 0.1, "budget": Fixed(1), "weight_perturbation": 0.01}
        AdversarialTrainer(model, optimizer, **settings).fit([(x, y)], epochs, out=out)
        assert {"lora" in name for name in changed(model, before)} == {True}
        return model.state_dict()

    fitted(tmp_path, 1)
    torch.testing.assert_close(fitted(tmp_path, 2), fitted(None, 2), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "network.", "0.network."])
def test_freezing_sees_through_wrappers(prefix):
    bare, inner = resnet(), resnet()
    parameter_groups(bare, 1.0, freeze=["conv1", "layer[12]"])
    wrapped = nn.Sequential(LoadedModel(inner), nn.Softmax(1))
    parameter_groups(wrapped, 1.0, freeze=[f"{prefix}conv1", f"{prefix}layer[12]"])
    flags = [[weight.requires_grad for weight in net.parameters()] for net in (bare, inner)]
    assert flags[0] == flags[1]
    with pytest.raises(InputError, match="begin with conv1, bn1"):
        parameter_groups(wrapped, 1.0, freeze="layer9")
