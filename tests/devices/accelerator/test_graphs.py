"""A graph never gives another answer than the eager step, whatever happens between two calls."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins.budgets import Fixed
from models import Then, best_margin, linear_problem

EPS = 0.05
SIGN = 1.0


class Tempered(nn.Module):
    """A network that reads Python values of many kinds. Each of them bends its gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.norm, self.head = nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)
        self.activation = nn.Tanh()
        self.temperature, self.config = 1.0, SimpleNamespace(nested={"gain": 1.0})
        self.on_host = torch.tensor(1.0)

    def forward(self, x):
        gain = SIGN * self.on_host * self.config.nested["gain"] / self.temperature
        return self.head(self.activation(gain * self.norm(self.hidden(x))))


def batch(count=8):
    generator = torch.Generator().manual_seed(count)
    return torch.rand(count, 12, generator=generator), torch.arange(count) % 3


def assert_as_a_new_attack_on_a_cpu(attack, model, x, y):
    found = attack(model, x, y)
    expected = pickle.loads(pickle.dumps(attack))(copy.deepcopy(model).cpu(), x, y)
    torch.testing.assert_close(found.adversarial, expected.adversarial, atol=1e-5, rtol=0)
    torch.testing.assert_close(found.margin, expected.margin, atol=1e-4, rtol=0)
    return found


def move_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(-2)


CHANGES = {
    "moved weights": move_weights,
    "rebound weights": lambda m: setattr(
        m.hidden, "weight", nn.Parameter(-m.hidden.weight.detach())
    ),
    "a swapped layer": lambda m: setattr(m, "activation", nn.Softplus()),
    "an attribute": lambda m: setattr(m, "temperature", -0.1),
    "a nested setting": lambda m: m.config.nested.update(gain=-9.0),
    "a tensor on the host": lambda m: m.on_host.fill_(-7.0),
    "a hook": lambda m: m.hidden.register_forward_hook(lambda *call: -3 * call[2]),
    "a global": lambda m: globals().update(SIGN=-5.0),
    "train mode": lambda m: m.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_noticed(device, change, monkeypatch):
    monkeypatch.setitem(globals(), "SIGN", 1.0)
    model = Tempered().eval().to(device)
    attack = fw_plugins.SFW(eps=EPS, steps=4, keep_modes=True, precision="model")
    before = attack(model, *batch())
    assert before.execution.replayed
    CHANGES[change](model)
    after = assert_as_a_new_attack_on_a_cpu(attack, model, *batch())
    assert not torch.allclose(after.adversarial, before.adversarial)
    assert (after.execution.eager == 0) == (change == "moved weights")


def test_other_batch_sizes_and_a_short_last_batch(device):
    model, attack = Tempered().eval().to(device), fw_plugins.ASFW(eps=EPS, steps=8, batch_size=32)
    for count in (8, 40, 8, 1, 13):
        assert_as_a_new_attack_on_a_cpu(attack, model, *batch(count))


def test_a_trainer_notices_a_changed_attribute_at_the_next_batch(device):
    model, (x, y) = Tempered().to(device), batch()
    trainer = fw_plugins.AdversarialTrainer(model, eps=EPS, budget=Fixed(4), eps_ramp=0)
    trainer.perturb(x, y)
    model.temperature = -0.1
    expected = fw_plugins.SFW(eps=EPS, steps=4)(copy.deepcopy(model).cpu(), x, y).adversarial
    torch.testing.assert_close(trainer.perturb(x, y).cpu(), expected)


def test_levit_drops_its_cached_attention_biases_between_training_batches(device):
    from timm.models.levit import Levit

    torch.manual_seed(0)
    sizes = {"embed_dim": (16,), "key_dim": 4, "depth": (1,), "num_heads": (2,)}
    on_cpu = Levit(img_size=32, num_classes=3, **sizes).train()
    for weight in on_cpu.parameters():  # some begin at zero, which would hide the attention
        nn.init.normal_(weight, std=0.5)
    model, x, y = copy.deepcopy(on_cpu).to(device), torch.rand(2, 3, 32, 32), torch.arange(2)
    trainers = [
        fw_plugins.AdversarialTrainer(one, eps=EPS, budget=Fixed(4), eps_ramp=0)
        for one in (model, on_cpu)
    ]
    for _ in range(3):
        found, expected = (trainer.perturb(x, y).cpu() for trainer in trainers)
        assert torch.isclose(found, expected).float().mean() > 0.99
        biases = 9 * torch.randn_like(on_cpu.stages[0].blocks[0].attn.attention_biases)
        for one in (model, on_cpu):
            one.stages[0].blocks[0].attn.attention_biases.data.copy_(biases)
    assert trainers[0].execution.replayed


def test_a_model_that_keeps_changing_stops_being_captured_and_is_told_so(device):
    model, attack = Tempered().eval().to(device), fw_plugins.SFW(eps=EPS, steps=4)
    for call in range(5):
        model.temperature = 1 + call
        execution = attack(model, *batch()).execution
    assert execution.replayed == 0
    assert "keeps changing" in str(execution)


def test_the_callers_batch_is_never_written_to(device):
    model, (x, y) = Tempered().eval().to(device), (part.to(device) for part in batch())
    trainer = fw_plugins.AdversarialTrainer(model, eps=EPS, budget=Fixed(4))
    attack, pending = fw_plugins.ASFW(eps=EPS, steps=8), model(x).sum()
    for _ in range(3):
        trainer.perturb(x, y), attack(model, x, y)
    pending.backward()
    assert x._version == 0
    assert attack.execution.replayed


def test_a_batch_that_was_made_in_inference_mode(device):
    model, attack = Tempered().eval().to(device), fw_plugins.SFW(eps=EPS, steps=4)
    expected = attack(model, *batch()).adversarial
    with torch.inference_mode():
        x, y = (part.clone() for part in batch())
        found = attack(model, x, y)
    assert torch.equal(found.adversarial, expected)
    assert found.execution.eager == 0


def test_a_model_that_waits_runs_eagerly_and_is_told_why(device):
    model, x, y = linear_problem(10, count=40)
    expected = best_margin(model, x, y, 0.01) <= 0
    branching = Then(model.to(device), lambda z: z if z.sum().item() != 0 else -z)
    result = fw_plugins.evaluate(branching, (x, y), 0.01, effort="quick", progress=False)
    assert torch.equal(result.robust, expected)
    assert result.execution.replayed == 0
    assert "waits for the device" in str(result.execution)


def test_a_failed_capture_is_reported_and_leaves_the_caller_on_its_stream(device):
    backend = torch.get_device_module(device)

    def refusing(logits):
        if backend.is_current_stream_capturing():
            raise RuntimeError("not while capturing")
        return logits

    model, attack = Then(Tempered().eval(), refusing).to(device), fw_plugins.SFW(eps=EPS)
    stream = backend.current_stream(device)
    execution = attack(model, *batch()).execution
    assert backend.current_stream(device) == stream
    assert (execution.replayed, execution.eager) == (0, 10)
    assert "not while capturing" in execution.reason


def test_the_capture_has_a_stream_of_its_own_on_the_models_device(device):
    backend, streams = torch.get_device_module(device), []

    def noting(logits):
        if backend.is_current_stream_capturing():
            streams.append(backend.current_stream(device))
        return logits

    fw_plugins.SFW(eps=EPS)(Then(Tempered().eval(), noting).to(device), *batch())
    assert streams
    assert all(stream != backend.current_stream(device) for stream in streams)
    assert {stream.device for stream in streams} == {device}


def test_a_graph_that_differs_from_the_eager_step_is_never_used(device):
    backend = torch.get_device_module(device)

    def treacherous(logits):
        is_captured = backend.is_current_stream_capturing() and logits.requires_grad
        return -logits if is_captured else logits

    model, attack = Tempered().eval(), fw_plugins.SFW(eps=EPS)
    expected = attack(model, *batch())
    found = attack(Then(model, treacherous).to(device), *batch())
    torch.testing.assert_close(found.adversarial, expected.adversarial)
    assert found.execution.replayed == 0
    assert "another result" in found.execution.reason


def test_a_compiled_model_is_replayed_too(device):
    model, attack = Tempered().eval(), fw_plugins.SFW(eps=EPS)
    expected = attack(model, *batch())
    found = attack(torch.compile(model.to(device), backend="eager"), *batch())
    torch.testing.assert_close(found.adversarial, expected.adversarial)
    assert found.execution.replayed > found.execution.eager


def test_no_copy_of_mixed_types_goes_through_foreach(device, simulator):
    """That is wrong on CUDA in some releases of torch (pytorch#173531)."""
    names = set()
    simulator.listeners.append(lambda kind, name: names.add(name))
    fw_plugins.ASFW(eps=EPS, steps=8)(Tempered().eval().to(device), *batch())
    simulator.listeners.pop()
    assert "graph" in names
    assert "_foreach_copy_" not in names
