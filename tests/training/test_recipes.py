"""Objectives, averaged and perturbed weights, the ramp, augmentation and extra data."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

import fw_plugins
import networks
from fw_plugins import AdversarialTrainer, InputError
from fw_plugins.budgets import Auto, Fixed
from fw_plugins.objectives import Trades
from fw_plugins.training import recipes
from fw_plugins.training.batches import augmented
from fw_plugins.training.keys import Recipe
from models import digits_problem, distance, linear_problem


class Seen(fw_plugins.callbacks.Callback):
    def __init__(self):
        self.examples, self.weights = [], []

    def on_batch_end(self, trainer, batch):
        self.examples.append(batch.examples)
        self.weights.append(copy.deepcopy(trainer.model.state_dict()))


def trainer_of(model, **settings):
    settings = {"eps": 0.1, "budget": Fixed(2), "callbacks": [Seen()], **settings}
    return AdversarialTrainer(model, SGD(model.parameters(), 0.1), **settings)


def divergence(model, examples, x):
    clean, moved = model(x).log_softmax(1), model(examples).log_softmax(1)
    return kl_div(moved, clean, reduction="batchmean", log_target=True)


def test_a_trades_step_equals_the_papers_update():
    model, x, y = digits_problem(16)
    own, trainer = copy.deepcopy(model), trainer_of(model, objective=Trades(3))
    value = torch.tensor(trainer.step(x, y))
    expected = cross_entropy(own(x), y) + 3 * divergence(own, trainer.callbacks[0].examples[0], x)
    expected.backward()
    SGD(own.parameters(), 0.1).step()
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(model.state_dict(), own.state_dict())


def test_the_trades_attack_raises_the_divergence_more_than_cross_entropys_does():
    model, x, y = digits_problem(40)
    y = model(x).topk(2).indices[:, 1]  # so that the two losses pull apart
    found = {
        name: divergence(model, trainer_of(model, objective=name, budget="fixed").perturb(x, y), x)
        for name in ("ce", "trades")
    }
    assert found["trades"] > found["ce"] > 0


@pytest.mark.parametrize(
    "objective", [lambda logits, y: logits[:, 0], lambda logits, clean, y: (logits - clean)[:, 0]]
)
def test_the_attack_solves_a_users_objective_on_a_linear_model(objective):
    model, x, y = linear_problem(3)
    examples = trainer_of(model, objective=objective).perturb(x, y)
    torch.testing.assert_close(examples, x + 0.1 * model[1].weight[0].sign().view(x.shape[1:]))


def test_weight_perturbation_takes_the_gradient_at_the_worst_weights():
    model, x, y = digits_problem(16)
    shifted, expected = copy.deepcopy(model), copy.deepcopy(model)
    trainer_of(model, eps=0, weight_perturbation=0.05).step(x, y)
    matrices = [shifted[1].weight, shifted[3].weight]
    gradients = torch.autograd.grad(cross_entropy(shifted(x), y), matrices)
    for weight, gradient in zip(matrices, gradients, strict=True):
        weight.data += 0.05 * weight.norm() * gradient / gradient.norm()
    cross_entropy(shifted(x), y).backward()
    for weight, other in zip(expected.parameters(), shifted.parameters(), strict=True):
        weight.data -= 0.1 * other.grad
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_averaged_weights_are_validated_saved_and_left_in_the_model(tmp_path):
    torch.manual_seed(0)
    model, (_, x, y) = networks.stateful(), digits_problem(40)
    trainer = trainer_of(model, average=0.2, weight_perturbation=0.01, objective="trades")
    [epoch] = trainer.fit([(x, y)] * 4, 1, validation=(x, y), out=tmp_path, progress=False)
    expected, *later = trainer.callbacks[0].weights
    for decay, weights in zip((2 / 11, 0.2, 0.2), later, strict=True):
        expected = {key: decay * expected[key] + (1 - decay) * weights[key] for key in weights}
    expected["2.num_batches_tracked"] = torch.tensor(4)
    torch.testing.assert_close(dict(model.state_dict()), expected)
    for name in ("best.pt", "last.pt"):
        loaded = fw_plugins.load_model("networks:stateful", tmp_path / name).network
        torch.testing.assert_close(dict(loaded.state_dict()), expected)
    assert epoch.clean_accuracy == pytest.approx((loaded(x).argmax(1) == y).float().mean().item())


def test_eps_rises_evenly_over_the_ramp():
    model, x, y = linear_problem()
    trainer = trainer_of(model, eps_ramp=2)
    trainer.fit([(x, y)] * 2, 3, progress=False)
    radii = [distance(examples, x).max() for examples in trainer.callbacks[0].examples]
    assert radii == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1, 0.1], abs=1e-6)


@pytest.mark.parametrize("form", [lambda *pair: pair, TensorDataset])
def test_extra_data_makes_up_its_share_of_every_batch(form):
    model, x, y = linear_problem(count=12)
    extra = form(torch.ones(5, 3, 4, 4), torch.full((5, 2), 0.5))
    trainer = trainer_of(model, eps=0)
    trainer.fit([(x, y)] * 3, 1, extra_data=extra, extra_share=0.25, progress=False)
    for examples in trainer.callbacks[0].examples:
        assert torch.equal(examples, torch.cat([x, torch.ones(4, 3, 4, 4)]))


@pytest.mark.parametrize(("augment", "count"), [("crop", 9), ("crop-flip", 18)])
def test_augmentation_gives_each_image_one_of_the_padded_crops(augment, count):
    torch.manual_seed(0)
    image = torch.rand(2, 8, 10)
    padded = nn.functional.pad(image, [1] * 4)
    crops = [padded[:, top : top + 8, left : left + 10] for top in range(3) for left in range(3)]
    crops = torch.stack(crops + [crop.flip(-1) for crop in crops])[:count]
    found = augmented(image.expand(300, -1, -1, -1), augment)
    assert torch.equal(found.unique(dim=0), crops.unique(dim=0))


def test_they_combine_and_resume_to_the_same_weights(tmp_path):
    _, x, y = digits_problem(48)
    recipe = {"objective": "trades", "average": 0.9, "weight_perturbation": 0.01, "eps_ramp": 2}
    recipe |= {"augment": "crop", "budget": Auto(3, check_every=3)}

    def fitted(out, epochs, extra=(x[32:], y[32:]), **other):
        torch.manual_seed(0)
        trainer = trainer_of(networks.stateful(), **recipe | other)
        loader = DataLoader(TensorDataset(x[:32], y[:32]), 16, shuffle=True)
        trainer.fit(loader, epochs, extra_data=extra, out=out, progress=False)
        return trainer.model.state_dict()

    fitted(tmp_path, 1)
    torch.testing.assert_close(fitted(tmp_path, 3), fitted(None, 3), rtol=0, atol=0)
    others = {"objective": "ce", "average": 0.5, "weight_perturbation": None, "eps_ramp": 1}
    for name, value in (others | {"augment": "none", "extra": (x[:16], y[:16])}).items():
        with pytest.raises(InputError, match=f"different run.*{name}"):
            fitted(tmp_path, 4, **{name: value})


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ({"schedule": "harmonic"}, 1 / 4),
        ({"schedule": "power"}, 1 / 2),
        ({"schedule": "power", "exponent": 0.75}, 4**-0.75),
    ],
)
def test_the_sfw_papers_rates_fall_with_each_update(keys, rate):
    model, x, y = linear_problem()
    recipe = Recipe(optimizer="sfw", lr=1.0, **keys)
    optimizer = recipes.optimizer_of(recipe, model)
    scheduler = recipes.scheduler_of(recipe, optimizer)
    AdversarialTrainer(model, optimizer, eps=0, scheduler=scheduler).fit([(x, y)] * 3, 1)
    assert scheduler.get_last_lr() == [pytest.approx(rate)]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"objective": "mart"}, "objective"),
        ({"objective": nn.CrossEntropyLoss()}, "one loss per sample"),
        ({"objective": lambda logits: logits}, "needs 1 arguments"),
        ({"objective": "trades", "loss": cross_entropy}, "not both"),
        ({"average": 999}, "Try 0.999"),
        ({"weight_perturbation": -1}, "Try 0.005"),
        ({"eps_ramp": -1}, "eps_ramp"),
        ({"augment": "flip"}, "augment"),
        ({"callbacks": [print]}, "callbacks"),
    ],
)
def test_mistakes_are_named(wrong, message):
    model, x, y = linear_problem()
    with pytest.raises(InputError, match=message):
        trainer_of(model, **wrong).step(x, y)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: {"extra_share": 0.5}, "needs extra_data"),
        (lambda x, y: {"extra_data": [(x, y)]}, "labelled Dataset"),
        (lambda x, y: {"extra_data": (x, y + 2)}, "label"),
        (lambda x, y: {"extra_data": TensorDataset(x[:, :1], y)}, "Make them alike"),
    ],
)
def test_mistakes_in_extra_data_change_no_weight(spoil, message):
    model, x, y = linear_problem()
    with pytest.raises(InputError, match=message):
        trainer_of(model).fit([(x, y)], 1, **spoil(x, y), progress=False)
    assert torch.equal(model[1].weight, linear_problem()[0][1].weight)


@pytest.mark.parametrize("size", [None, 0.5])
def test_inside_the_callers_autocast_each_pass_sees_the_current_weights(size):
    def losses(context):
        torch.manual_seed(0)
        x, y, model = torch.rand(32, 16), torch.arange(32) % 4, nn.Linear(16, 4)
        trainer = AdversarialTrainer(
            model, SGD(model.parameters(), 0.5), eps=0, weight_perturbation=size
        )
        with context:
            return [trainer.step(x, y) for _ in range(4)]

    exact = losses(torch.autocast("cpu", enabled=False))
    assert losses(torch.autocast("cpu", torch.bfloat16)) == pytest.approx(exact, rel=0.02)
    assert exact[-1] != pytest.approx(exact[0], rel=0.03)
