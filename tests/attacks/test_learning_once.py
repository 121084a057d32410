"""What an attack keeps between calls, and what it shows the model while it learns."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import ASFW, SFW
from models import Counter, Then, best_margin, distance, linear_problem


def test_the_second_call_does_not_probe_again():
    model, x, y = linear_problem()
    counter, attack = Counter(model), SFW(eps=0.01, steps=3)
    first = attack(counter, x, y)
    counter.forwards.clear()
    second = attack(counter, x, y)
    assert counter.forwards == [4, 24, 24, 24, 24]  # the reference pass, three steps, the verdict
    assert torch.equal(first.adversarial, second.adversarial)
    assert str(second.execution) == "on cpu, all 3 steps ran eagerly, because the CPU has no graphs"


def test_a_model_that_turns_to_probabilities_or_noise_is_probed_again():
    model, x, y = linear_problem(5)
    head = {"function": lambda logits: logits}
    switched, attack = (
        Then(model, lambda logits: head["function"](logits)),
        ASFW(eps=0.01, steps=10),
    )
    expected = attack(switched, x, y).success
    head["function"] = lambda logits: (1e4 * logits).softmax(1)
    assert torch.equal(attack(switched, x, y).success, expected)
    head["function"] = lambda logits: logits + torch.randn_like(logits)
    assert torch.equal(
        attack(switched, x, y).margin, ASFW(eps=0.01, steps=10)(switched, x, y).margin
    )


def test_one_attack_serves_several_models_and_survives_copying():
    attack = ASFW(eps=0.01, steps=10)
    for seed, duplicate in enumerate(
        [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))] * 2
    ):
        model, x, y = linear_problem(shape=(3, 4, 4 + seed // 2), seed=seed)
        assert torch.equal(attack(model, x, y).success, best_margin(model, x, y, 0.01) > 0)
        attack = duplicate(attack)


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("classes", [1, 3])
def test_the_model_sees_only_points_that_the_threat_allows(count, classes):
    torch.manual_seed(0)
    model, x, seen = nn.Linear(5, classes), torch.rand(count, 5) / 2 + 0.25, []
    nn.init.constant_(model.bias, 0.5), nn.init.normal_(model.weight, std=0.05)
    watched = Then(model, before=lambda inputs: seen.append(inputs.detach()) or inputs)
    threat = {"eps": 0.1, "scale": [1, 0, 1, 0, 1]}
    SFW(**threat)(watched, x)
    inputs = torch.cat(seen)
    assert (torch.stack([distance(inputs, row) for row in x]).amin(0) <= 0.1 + 1e-6).all()
    seen.clear()
    fw_plugins.evaluate(watched, (x, torch.ones(count).long()), **threat, progress=False)
    frozen = torch.cat([inputs, *seen])[:, None, 1::2]
    assert (frozen == x[:, 1::2]).all(2).any(1).all()
