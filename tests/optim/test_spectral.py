"""The spectral ball, and the recipe's key that gives it the inner layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.optim import SFW, move_inside
from fw_plugins.optim.balls import polar
from fw_plugins.training import recipes
from fw_plugins.training.keys import Recipe
from models import digits_problem

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (1, 5), (6, 7)])
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_oracle_agrees_with_an_svd_and_stays_in_the_ball(shape, scale):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    found = polar(scale * matrices)
    assert torch.linalg.matrix_norm(found - u @ vt, 2).max() < 0.02
    assert torch.linalg.matrix_norm(found, 2).max() <= 1


def test_it_finds_the_nearest_point_of_its_ball_and_the_gap_bounds_the_excess():
    torch.manual_seed(0)
    targets = [torch.randn(shape) for shape in [(4, 2, 2, 2), (4, 2, 2, 2), (7, 3), (5,)]]
    weights = [nn.Parameter(torch.zeros_like(target)) for target in targets]
    for weight in weights[:2]:
        weight.data = weight.data.to(memory_format=torch.channels_last)
    nearest = []
    for target in targets:
        u, values, vt = torch.linalg.svd(
            target.view(len(target) if target.ndim > 1 else 1, -1), False
        )
        nearest.append((u * values.clamp_max(1.5) @ vt).view_as(target))

    def loss(points):
        return sum((a - b).square().sum() for a, b in zip(points, targets, strict=True)) / 2

    optimizer = SFW(weights, momentum=0.5, norm="spectral", radius=1.5)
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 2 / (2 + step)
        optimizer.zero_grad()
        loss(weights).backward()
        assert optimizer.gap() >= loss(weights).item() - loss(nearest) - 1e-4
        optimizer.step()
    torch.testing.assert_close([w.detach() for w in weights], nearest, atol=0.04, rtol=0)


def test_a_matrix_without_a_slope_stays_and_one_outside_is_refused():
    still, moving = (nn.Parameter(3 * torch.eye(3)) for _ in range(2))
    with pytest.raises(fw_plugins.InputError, match="spectral norm is 3"):
        SFW([still, moving], norm="spectral", radius=1)
    move_inside([still, moving], "spectral", 1)
    still.grad, moving.grad = torch.zeros(3, 3), torch.eye(3)
    SFW([still, moving], lr=0.5, norm="spectral", radius=1).step()
    torch.testing.assert_close(still.detach(), torch.eye(3))
    assert moving.abs().max() < 0.01


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 1, stride=2), nn.Flatten(), nn.Linear(16, 10)),
    )


def test_one_key_gives_the_inner_filters_to_the_ball_and_the_rest_to_the_optimizer():
    model = network()
    optimizer = recipes.optimizer_of(Recipe(optimizer="adamw", spectral_lr=0.01), model)
    rest, inner = pickle.loads(pickle.dumps(optimizer)).param_groups
    assert (inner["norm"], inner["lr"], inner["radius"], rest["lr"]) == ("spectral", 0.01, 5, 1e-3)
    assert [weight.shape for weight in inner["params"]] == [model[2].weight.shape]
    assert len(rest["params"]) == len(list(model.parameters())) - 1
    with pytest.raises(fw_plugins.InputError, match="between the first and the last"):
        recipes.optimizer_of(Recipe(spectral_lr=0.01), nn.Linear(2, 2))


def test_in_art_a_resumed_run_equals_an_unbroken_one(tmp_path, without_pages):
    from art.estimators.classification import PyTorchClassifier

    from fw_integrations.art import AdversarialTrainerFWAdapt

    _, x, y = digits_problem(24)
    config = {"spectral_lr": 0.02, "label_smoothing": 0.1, "eps": 0.02, "batch_size": 8}

    def trained(epochs, folder, **more):
        model = network()
        classifier = PyTorchClassifier(
            model, nn.CrossEntropyLoss(), (1, 8, 8), 10, clip_values=(0, 1)
        )
        keys = config | {"epochs": epochs, "out": str(tmp_path / folder), "milestones": [1]} | more
        AdversarialTrainerFWAdapt.from_config(classifier, keys).fit(x.numpy(), y.numpy())
        return model.state_dict()

    whole, _ = trained(2, "whole"), trained(1, "parts")
    torch.testing.assert_close(trained(2, "parts"), whole, rtol=0, atol=0)
    assert not torch.equal(whole["2.weight"], network()[2].weight)
    with pytest.raises(fw_plugins.InputError, match="spectral_lr was"):
        trained(3, "parts", spectral_lr=0.03)


def test_label_smoothing_is_torchs_own():
    _, x, y = digits_problem(8)
    model = network()
    expected = nn.functional.cross_entropy(copy.deepcopy(model)(x), y, label_smoothing=0.2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=0, label_smoothing=0.2)
    assert trainer.step(x, y) == pytest.approx(expected.item())


def test_the_linear_schedule_falls_from_the_end_of_the_warm_up():
    optimizer, rates = torch.optim.SGD(network().parameters(), 1.0), []
    scheduler = recipes.scheduler_of(Recipe(schedule="linear", epochs=5, lr_warmup=1), optimizer)
    for _ in range(5):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == [1, 0.875, 0.625, 0.375, 0.125]
