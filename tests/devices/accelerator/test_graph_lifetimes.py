"""How long graphs and their memory last, and what a capture leaves behind."""

import gc

import pytest
import torch
from torch import nn

import fw_plugins
from fw_plugins import tasks
from fw_plugins.core.devices import default_batch_size
from fw_plugins.engine.executors import FEWEST_RUNS_IN_ONE_CALL
from models import Then, best_margin, linear_problem

EPS = 0.01


def evaluate(model, x, y):
    return fw_plugins.evaluate(model, (x, y), EPS, effort="quick", progress=False)


@pytest.fixture
def graphs(simulator):
    """Returns the graphs that the test has made and that live, while the collector is held off."""
    earlier = {id(graph): graph for graph in simulator.Graph.alive}
    gc.disable()
    yield lambda: {id(graph) for graph in simulator.Graph.alive} - earlier.keys()
    gc.enable()


def test_equal_calls_keep_the_same_graphs_until_the_model_is_deleted(device, simulator, graphs):
    model, x, y = linear_problem(2, count=8)
    model.to(device)
    for _ in range(FEWEST_RUNS_IN_ONE_CALL):  # after which even a single step has its graph
        first = evaluate(model, x, y)
    kept, captures = graphs(), simulator.counts["captures"]
    second = evaluate(model, x, y)
    assert kept
    assert (graphs(), simulator.counts["captures"]) == (kept, captures)
    assert second.execution.eager < first.execution.eager
    assert torch.equal(second.adversarial, first.adversarial)
    del model
    assert not graphs()


def test_evaluating_another_model_frees_the_graphs_of_the_last(device, graphs):
    model, x, y = linear_problem(2, count=8)
    evaluate(model.to(device), x, y)
    assert graphs()
    evaluate(*linear_problem(2, count=8))
    assert not graphs()


def test_an_interrupted_evaluation_leaves_no_graph(device, graphs):
    def interrupt(logits):
        if graphs() and not torch.get_device_module(device).is_current_stream_capturing():
            raise KeyboardInterrupt
        return logits

    model, x, y = linear_problem(2, count=8)
    with pytest.raises(KeyboardInterrupt):
        evaluate(Then(model, interrupt).to(device), x, y)
    assert not graphs()


CHANGES = {
    "moved weights": lambda model: model.model[1].weight.detach().neg_(),
    "another function": lambda model: setattr(model, "before", torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gets_no_stale_result(device, change):
    """Each change negates the weights. Around zero, that swaps the classes."""
    (layers, x, _), (changed, _, _) = linear_problem(2, count=8), linear_problem(2)
    changed[1].weight.data.neg_()
    layers[1].bias.data.zero_(), changed[1].bias.data.zero_()
    x, settings = x - 0.5, {"bounds": None, "effort": "quick", "progress": False}
    y, model = changed(x).argmax(1), Then(layers).to(device)
    before = fw_plugins.evaluate(model, (x, 1 - y), EPS, **settings)
    CHANGES[change](model)
    after = fw_plugins.evaluate(model, (x, y), EPS, **settings)
    margin = best_margin(changed, x, y, EPS)
    assert before.execution.replayed
    assert 0 < after.robust_accuracy < 1
    assert torch.equal(after.robust, margin <= 0)


def test_the_collector_frees_no_graph_during_a_capture(device, simulator):
    """The model drops a graph that only a cycle holds, and then makes objects by the thousand."""
    model, x, y = linear_problem(2, count=8)
    old = [simulator.Graph()]
    with old[0].capture():
        torch.ones(1, device=device).add_(1)

    def littering(logits):
        if simulator.Graph.capturing and old:
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            [[] for _ in range(2 * gc.get_threshold()[0])]
        return logits

    attack = fw_plugins.SFW(eps=EPS, steps=4)
    failures = []
    gc.callbacks.append(lambda *_: failures.append(simulator.Graph.capturing))
    try:
        execution = attack(Then(model, littering).to(device), x, y).execution
    finally:
        gc.callbacks.pop()
    assert not old
    assert not any(failures)
    assert execution.replayed
    assert gc.isenabled()


def test_after_a_failed_capture_the_user_can_draw_random_numbers(device):
    backend = torch.get_device_module(device)

    def synchronising(logits):
        """Only in the capture, since CUDA's debug mode misses this wait in the step before."""
        if backend.is_current_stream_capturing():
            backend.synchronize()
        return logits

    model, x, y = linear_problem(2, count=8)
    can_fall = best_margin(model, x, y, EPS) > 0
    result = fw_plugins.SFW(eps=EPS, steps=4)(Then(model, synchronising).to(device), x, y)
    assert "capturing a step failed" in result.execution.reason
    assert torch.equal(result.success, can_fall)
    assert len(torch.rand_like(x.to(device)).unique()) > 1
    assert gc.isenabled()


def test_large_images_do_not_take_most_of_a_large_gpu(device):
    """A ResNet-50 keeps about 85 MB for an image's backward pass, and a graph needs that again."""
    kept = 85 * 10**6
    size = default_batch_size(torch.empty(3, 224, 224), device, memory=(80 * 10**9, kept))
    assert 16 <= size <= 16 * 2**30 / (2 * kept)


def test_a_regression_whose_labels_equal_its_outputs_is_attacked_from_the_tie(device):
    torch.manual_seed(0)
    model, x = nn.Linear(12, 1).requires_grad_(False), 0.2 + 0.6 * torch.rand(4, 12)
    y, error = model(x), EPS * model.weight.abs().sum()
    attack = fw_plugins.SFW(eps=EPS, steps=4, task=tasks.Regression(0.1))
    result = attack(model.to(device), x, y)
    torch.testing.assert_close(result.margin, (error / 0.1 - 1).expand(4), atol=1e-4, rtol=0)


def test_an_attacks_graphs_go_with_the_attack(device, graphs):
    model, x, y = linear_problem(2, count=8)
    attack = fw_plugins.SFW(eps=EPS, steps=4)
    attack(model.to(device), x, y)
    assert graphs()
    del attack
    assert not graphs()
