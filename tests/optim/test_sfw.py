import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from fw_plugins.core.regions import REGIONS
from fw_plugins.optim import SFW, GrowingBatchSampler, move_inside
from models import ORDER

norms = pytest.mark.parametrize("norm", ORDER)


def parameters():
    convolution = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last)
    return [nn.Parameter(tensor) for tensor in (convolution, torch.zeros(5), torch.zeros(()))]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def projection(target, norm, radius):
    if norm == "Linf":
        return target.clamp(-radius, radius)
    if norm == "L2":
        return target * radius / target.norm()
    shrunk = nn.functional.softshrink
    return shrunk(target, brentq(lambda by: float(shrunk(target, by).abs().sum()) - radius, 0, 10))


@norms
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_it_finds_the_nearest_point_of_the_ball_and_never_leaves_it(norm, momentum):
    weights, target = parameters(), torch.randn(30, generator=torch.Generator().manual_seed(0))
    best = projection(target, norm, 1.0)
    optimizer = SFW(weights, 1.0, momentum, norm, 1.0)
    scheduler = LambdaLR(optimizer, lambda step: 2 / (step + 2))

    def closure():
        optimizer.zero_grad()
        loss = (torch.cat([weight.flatten() for weight in weights]) - target).square().sum()
        loss.backward()
        assert optimizer.gap() >= loss.item() - (best - target).square().sum() - 1e-4
        return loss

    for _ in range(1000):
        optimizer.step(closure)
        scheduler.step()
        assert flat(weights).norm(ORDER[norm]) <= 1 + 1e-5
    torch.testing.assert_close(flat(weights), best, atol=0.04, rtol=0)


@norms
@given(seed=st.integers(0, 1000), momentum=st.floats(0, 0.95), lr=st.floats(0, 1))
def test_steps_follow_algorithm_3_with_the_cores_oracle(norm, seed, momentum, lr):
    generator, weights = torch.Generator().manual_seed(seed), parameters()
    optimizer = SFW(weights, lr, momentum, norm, 2.0)
    endless = torch.full((1, 30), torch.inf)
    region = REGIONS[norm].within(torch.tensor([[2.0]]), -endless, endless)
    point, average = torch.zeros(1, 30), torch.zeros(1, 30)
    for _ in range(3):
        for weight in weights:
            weight.grad = torch.empty_like(weight).normal_(generator=generator)
        average = momentum * average + (1 - momentum) * flat(w.grad for w in weights)
        point = point.lerp(region.vertex(-average, point), lr)
        optimizer.step()
    torch.testing.assert_close(flat(weights), point[0])


@norms
def test_parameters_without_a_gradient_stay_and_keep_their_share(norm):
    moving, fixed, still = (nn.Parameter(torch.full((4,), 0.2)) for _ in range(3))
    optimizer = SFW([{"params": [moving, fixed]}, {"params": [still]}], 1.0, 0.5, norm, 2.0)
    moving.grad, still.grad = torch.ones(4), torch.zeros(4)
    optimizer.step()
    assert fixed.tolist() == still.tolist() == pytest.approx([0.2] * 4)
    assert flat([moving, fixed]).norm(ORDER[norm]) == pytest.approx(2.0)


@norms
def test_one_ball_per_tensor(norm):
    weights = parameters()
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    SFW(weights, 1.0, 0.0, norm, 2.0, per_tensor=True).step()
    assert [flat([w]).norm(ORDER[norm]) for w in weights] == pytest.approx([2.0] * 3)


def test_a_large_tensor_lands_on_the_ball_not_beyond():
    weight = nn.Parameter(torch.zeros(3_000_000))
    weight.grad = torch.rand_like(weight)
    SFW([weight], 1.0, radius=300).step()
    assert weight.detach().double().norm() == pytest.approx(300, rel=2e-5)


@norms
def test_weights_outside_are_refused_and_can_be_moved_in(norm):
    model = nn.Linear(50, 50)
    with pytest.raises(ValueError, match=r"outside the ball.*move_inside"):
        SFW(model.parameters(), norm=norm, radius=0.1)
    move_inside(model.parameters(), norm, 0.1)
    optimizer = SFW(model.parameters(), norm=norm, radius=0.1)
    model.reset_parameters()
    with pytest.raises(ValueError, match="outside the ball"):
        optimizer.step()


def test_a_rate_above_one_is_refused_from_a_scheduler_too():
    with pytest.raises(ValueError, match="from 0 to 1"):
        SFW(parameters(), 1.5)
    optimizer = SFW(parameters(), 0.5)
    LambdaLR(optimizer, lambda step: 3)
    with pytest.raises(ValueError, match=r"lr is 1\.5"):
        optimizer.step()


def test_a_restored_optimizer_and_a_scaled_loss_take_the_same_steps():
    def train(model, optimizer, scaler):
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.eye(4)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    model, unscaled = nn.Linear(4, 2), torch.amp.GradScaler("cpu", enabled=False)
    optimizer = SFW(model.parameters(), radius=3)
    train(model, optimizer, unscaled)
    twin = copy.deepcopy(model)
    restored = SFW(twin.parameters(), lr=1.0, momentum=0.0)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, unscaled)
    train(twin, restored, torch.amp.GradScaler("cpu"))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_grow_and_resume(workers):
    sampler = GrowingBatchSampler(range(40), 2, factor=4, every=2, max_batch_size=20)
    loader = DataLoader(range(40), batch_sampler=sampler, num_workers=workers)
    for size in (2, 2, 8, 8, 20):
        assert len(loader) == 40 // size
        assert [len(batch) for batch in loader] == [size] * (40 // size)
    resumed = GrowingBatchSampler(range(40), 2, factor=4, every=2, max_batch_size=20)
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == list(sampler)
