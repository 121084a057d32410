"""Right answers at each precision, under torch.compile, and whatever the default device is."""

import pytest
import torch
from torch import nn

import fw_plugins
from defences import DEFENCES, Defended
from models import Counter, Then, best_margin, distance, linear_problem

THREATS = pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.01), ("L2", 0.06), ("L1", 0.15)])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def no_default_device():
    """A tensor that is made without naming its device lands on "meta", and cannot be used."""
    return torch.device("meta")


@THREATS
def test_inputs_on_the_cpu_get_their_results_there(device, no_default_device, norm, eps):
    model, x, y = linear_problem(5, count=60)
    can_fall = best_margin(model, x, y, eps, norm) > 0
    model.to(device)
    with no_default_device:
        attacked = fw_plugins.ASFW(norm=norm, eps=eps, n_restarts=2)(model, x, y)
        result = fw_plugins.evaluate(model, (x, y), [eps / 2, eps], norm, progress=False)
    assert torch.equal(~result.robust, can_fall)
    assert not (attacked.success & ~can_fall).any()
    assert attacked.success.sum() >= can_fall.sum() - 1
    assert distance(result.adversarial, x, norm).max() <= eps * 1.0001


@pytest.mark.parametrize("defence", ["detached", "reversed_gradient", "input_noise"])
def test_the_escalations_keep_to_the_device(device, no_default_device, defence):
    model, x, y = (part.to(device) for part in linear_problem(3, count=12))
    defended = Defended(model, DEFENCES[defence])
    with no_default_device:
        result = fw_plugins.evaluate(defended, (x, y), 0.03, effort="quick", progress=False)
        found = fw_plugins.diagnose(defended, (x, y), 0.03, queries=20, progress=False)
    assert not result.robust[best_margin(model, x, y, 0.025) > 0].any()
    assert found.distortion.device.type == "cpu"


@pytest.mark.parametrize(
    ("precision", "norm", "eps"),
    [("bf16", "Linf", 0.01), ("fp16", "L2", 0.06), ("bf16", "L1", 0.15)],
)
def test_a_low_precision_search_changes_no_verdict(device, precision, norm, eps):
    model, x, y = (part.to(device) for part in linear_problem(10, count=300))
    seen = set()
    watched = Then(model, lambda logits: seen.add(logits.dtype) or logits)
    result = fw_plugins.evaluate(watched, (x, y), eps, norm, precision=precision, progress=False)
    assert len(seen) == 2
    assert "label-only search" not in result.stages
    assert result.adversarial.dtype == torch.float32
    assert torch.equal(result.robust, best_margin(model, x, y, eps, norm) <= 0)


@pytest.mark.filterwarnings("ignore::fw_plugins.FindingWarning")
@pytest.mark.parametrize(("precision", "norm"), [("model", "L2"), ("bf16", "Linf"), ("fp16", "L1")])
def test_training_and_resuming_with_the_sfw_optimizer(device, precision, norm, tmp_path):
    _, x, y = linear_problem(count=64)

    def trained(epochs):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 4), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, 2))
        radius = {"L2": 10, "Linf": 1, "L1": 60}[norm]
        optimizer = fw_plugins.optim.SFW(model.to(device).parameters(), 0.003, 0.5, norm, radius)
        trainer = fw_plugins.AdversarialTrainer(model, optimizer, eps=0.001, precision=precision)
        return trainer.fit([(x, y)] * 4, epochs, out=tmp_path, progress=False)

    first, both = trained(1), trained(3)
    assert both[0] == first[0]
    assert both[-1].loss < both[0].loss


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
    assert set(counter.forwards) <= {2, 4, 8, 16, 32, 64}
    assert len(graphs) <= 3


def test_a_model_with_a_compiled_backward_pass(device):
    model, x, y = (part.to(device) for part in linear_problem(10, count=40))
    curved = Then(model, lambda logits: (logits / 50).tanh().tanh())
    torch.compiler.reset()
    compiled = torch.compile(curved, backend="aot_eager")
    result = fw_plugins.evaluate(compiled, (x, y), 0.01, progress=False)
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)


def test_the_callers_autocast_changes_no_verdict(device):
    model, x, y = (part.to(device) for part in linear_problem(10, count=60))
    seen = set()
    watched = Then(model, lambda logits: seen.add(logits.dtype) or logits)
    with torch.autocast(device, torch.bfloat16):
        result = fw_plugins.evaluate(watched, (x, y), 0.01, effort="quick", progress=False)
        fw_plugins.ASFW(eps=0.01, steps=4)(watched, x, y)
        assert torch.is_autocast_enabled(device)
    assert seen == {torch.float32}
    assert torch.equal(result.robust, best_margin(model, x, y, 0.01) <= 0)
