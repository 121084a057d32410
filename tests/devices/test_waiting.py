"""What would stall a GPU, counted on any device: reading values back, and new batch shapes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fw_plugins
from fw_plugins.budgets import Auto, Fixed
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.executors import Replay
from fw_plugins.problem.verifier import Verifier
from fw_plugins.training import devices
from models import Counter, Then, best_margin, linear_problem

READS_BACK = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "is_nonzero")
THREATS = pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.06), ("L1", 0.15)])


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(arguments[1], list | tuple)
        by_mask = by_mask and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        self.count += name in READS_BACK or by_mask
        return operation(*arguments, **keywords or {})


def waits(function, *arguments, **settings):
    with Waits() as seen:
        function(*arguments, **settings)
    return seen.count


@pytest.fixture
def never_waiting_oracles(monkeypatch):
    """Those that any device but a CPU gets."""
    from fw_plugins.core.regions import Region

    def within(cls, eps, lower, upper):
        return cls(eps, lower.maximum(-eps), upper.minimum(eps), may_wait=False)

    monkeypatch.setattr(Region, "within", classmethod(within))


def test_the_counter_sees_each_kind_of_wait():
    x = torch.rand(4)
    assert [waits(f) for f in (x[0].item, x.nonzero, lambda: x[x > 0], x.sum)] == [1, 1, 1, 0]


@THREATS
def test_a_training_attack_never_waits(device, never_waiting_oracles, norm, eps):
    model, x, y = (part.to(device) for part in linear_problem(10))
    trainer = fw_plugins.AdversarialTrainer(model, eps=eps, norm=norm, budget=Fixed(5))
    trainer.perturb(x, y)  # each epoch's first batch is checked
    assert waits(trainer.perturb, x, y) == 0


def recipe_trainer(model, **threat):
    recipe = {"objective": "trades", "average": 0.9, "weight_perturbation": 0.01, "eps_ramp": 1}
    recipe |= {"augment": "crop-flip", "accumulate": 2, "max_grad_norm": 1.0}
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return fw_plugins.AdversarialTrainer(model, optimizer, **threat, **recipe)


@THREATS
def test_only_a_check_waits_among_training_steps(
    device, never_waiting_oracles, monkeypatch, norm, eps
):
    monkeypatch.setattr(devices, "is_free_to_read", lambda tensor: False)
    model, x, y = (part.to(device) for part in linear_problem(10, (1, 8, 8)))
    trainer = recipe_trainer(model, eps=eps, norm=norm, budget=Auto(3, check_every=4))
    waited = [waits(trainer._step, x, y) > 0 for _ in range(6)]
    assert waited == [True, False, False, False, True, False]
    trainer.budget = Fixed(1)
    _, short, long = (
        waits(trainer.fit, [(x, y)] * count, 1, extra_data=(x, y), progress=False)
        for count in (1, 2, 6)
    )
    assert short == long


@pytest.mark.cuda
def test_replayed_training_equals_eager_training(monkeypatch):
    def trained():
        torch.manual_seed(0)
        linear, x, y = (part.cuda() for part in linear_problem(10, (1, 8, 8)))
        model = torch.nn.Sequential(torch.nn.BatchNorm2d(1), *linear).cuda()
        trainer = recipe_trainer(model, eps=0.05, budget=Fixed(4))
        for _ in range(6):
            trainer.step(x, y)
        return model.state_dict(), list(trainer.attack_for(x, y)._replay._graphs.values())

    replayed, graphs = trained()
    assert any(graphs)
    monkeypatch.setattr(Replay, "replayed", lambda *arguments: False)
    torch.testing.assert_close(replayed, trained()[0], rtol=1e-3, atol=1e-4)


def test_a_replayed_step_would_find_the_current_buffers_at_one_address(monkeypatch):
    linear, x, y = linear_problem(10, (1, 8, 8))
    norm, seen = torch.nn.BatchNorm2d(1), []
    trainer = recipe_trainer(torch.nn.Sequential(norm, *linear), eps=0.05, budget=Fixed(1))
    replay = trainer.attack_for(x, y)._replay
    replay.is_possible = True
    monkeypatch.setattr(replay, "replayed", lambda *arguments: seen.append(norm.running_mean))
    for _ in range(3):
        before = norm.running_mean.clone()
        trainer.step(x, y)
        assert seen[-1] is seen[0]
        assert seen[-1] == before != norm.running_mean


@pytest.mark.cuda
@THREATS
def test_cuda_itself_agrees(norm, eps):
    model, x, y = (part.cuda() for part in linear_problem(10))
    trainer = fw_plugins.AdversarialTrainer(model, eps=eps, norm=norm, budget=Fixed(5))
    expected = trainer.perturb(x, y)
    torch.cuda.set_sync_debug_mode("error")
    try:
        examples = trainer.perturb(x, y)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(examples, expected)


@THREATS
@pytest.mark.parametrize(("kind", "per_step"), [(fw_plugins.SFW, 1), (fw_plugins.ASFW, 4)])
def test_attacks_wait_a_bounded_number_of_times_per_step(
    device, never_waiting_oracles, kind, per_step, norm, eps
):
    model, x, y = (part.to(device) for part in linear_problem(10, count=100))
    short, long = (waits(kind(norm=norm, eps=eps, steps=steps), model, x, y) for steps in (50, 100))
    assert long - short <= 50 * (per_step - (norm == "Linf"))


@THREATS
def test_the_ensemble_waits_a_bounded_number_of_times_per_batch(
    device, never_waiting_oracles, monkeypatch, norm, eps
):
    model, x, y = (part.to(device) for part in linear_problem(10, count=500))
    counter, seen = Counter(model), Waits()

    def watched(function):
        def inner(*arguments):
            with seen:
                return function(*arguments)

        return inner

    # The stages read only tables on the host, which a CPU cannot tell from the device's.
    monkeypatch.setattr(Engine, "advance", watched(Engine.advance))
    monkeypatch.setattr(Verifier, "offer", watched(Verifier.offer))
    result = fw_plugins.evaluate(counter, (x, y), eps, norm, progress=False)
    assert 0 < seen.count <= 6 * len(counter.forwards)
    assert torch.equal(result.robust, best_margin(model, x, y, eps, norm) <= 0)


def test_a_compiled_model_sees_few_shapes_and_is_not_compiled_for_each(device):
    model, x, y = (part.to(device) for part in linear_problem(10, count=300))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    counter = Counter(torch.compile(model, backend=backend))
    result = fw_plugins.evaluate(counter, (x, y), 0.01, batch_size=64, progress=False)
    attacked = fw_plugins.ASFW(eps=0.01, batch_size=64)(counter, x, y)
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)
    assert torch.equal(attacked.success, ~result.robust)
    assert set(counter.forwards) <= {4, 8, 16, 32, 64}
    assert len(graphs) <= 3


def test_a_model_with_a_compiled_backward_pass(device):
    model, x, y = (part.to(device) for part in linear_problem(10, count=40))
    curved = Then(model, lambda logits: (logits / 50).tanh().tanh())
    torch.compiler.reset()
    compiled = torch.compile(curved, backend="aot_eager")
    result = fw_plugins.evaluate(compiled, (x, y), 0.01, progress=False)
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)
