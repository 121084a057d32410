"""Full calls, and answers that do not depend on how the jobs were packed."""

import re
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fw_plugins
from fw_plugins.core.random import derive, uniform
from fw_plugins.evaluation import run as progress
from models import Counter, Then, best_margin, digits_problem, linear_problem
from reference import Case


def evaluate(model, x, y, eps, **settings):
    return fw_plugins.evaluate(model, (x, y), eps, **{"progress": False, **settings})


def test_a_finished_jobs_slot_is_refilled():
    model, x, y = linear_problem(5, count=100)
    counter = Counter(model)
    result = fw_plugins.ASFW(eps=0.02, steps=10, margin_share=0, batch_size=16)(counter, x, y)
    assert 10 < result.success.sum() < 90
    # Only the last two batches of jobs leave slots empty.
    assert set(counter.backwards[:-20]) == {16}


def test_chunks_share_their_calls_and_keep_their_answers():
    model, x, y = linear_problem(5, count=160)
    alone, together = Counter(model), Counter(model)
    expected = evaluate(alone, x, y, 0.01, chunk_size=40)
    found = evaluate(together, x, y, 0.01, chunk_size=40, batch_size=128)
    assert len(together.forwards) < 0.6 * len(alone.forwards)
    assert found.broken_by == expected.broken_by
    torch.testing.assert_close(found.margin, expected.margin)


def test_noise_is_uniform_and_unrelated_between_seeds():
    from scipy.stats import kstest

    draws = uniform(derive(torch.arange(200), 7), 200)
    assert kstest(draws.flatten(), "uniform").pvalue > 0.01
    for table in (draws, draws.T):
        assert (table.corrcoef() - torch.eye(200)).abs().max() < 0.35


def test_sums_in_another_order_are_not_randomness():
    model, x, y = linear_problem(5, count=40)
    generator = torch.Generator().manual_seed(0)

    def like_tf32(logits):
        return logits * (1 + 5e-4 * torch.randn(logits.shape, generator=generator))

    result = evaluate(Then(model, like_tf32), x, y, 0.01, effort="quick")
    assert "randomised" not in " ".join(result.findings)
    assert not result.robust[best_margin(model, x, y, 0.01) > 0.02].any()


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_only_a_close_verdict_is_taken_at_full_precision(request):
    model, x, y = linear_problem()
    seen, switch = [], torch.backends.mkldnn.conv
    switch.fp32_precision = "tf32"
    request.addfinalizer(lambda: setattr(switch, "fp32_precision", "none"))
    watched = Then(model, lambda z: seen.append(switch.fp32_precision) or z)
    attack = fw_plugins.SFW(eps=0.0001, steps=1)
    attack(nn.Sequential(watched), x[:1], y[:1])
    assert seen[-1] == "tf32"
    model[1].bias.data[y[0]] += best_margin(model, x[:1], y[:1], 0.0001).item()
    attack(nn.Sequential(watched), x[:1], y[:1])
    assert seen[-2:] == ["tf32", "ieee"]
    assert switch.fp32_precision == "tf32"


def test_progress_moves_within_a_chunk_and_the_figure_falls(monkeypatch, capsys):
    bar = progress.tqdm
    monkeypatch.setattr(progress, "tqdm", lambda **options: bar(**options, mininterval=0))
    result = evaluate(*digits_problem(40), 0.1, effort="quick", progress=True)
    shown = re.findall(r"(\d+)%\|.*?<.*?robust at most ([\d.]+)%", capsys.readouterr().err)
    done, figures = ([float(value) for value in column] for column in zip(*shown, strict=True))
    assert len(set(done)) > 5
    assert (done, done[-1]) == (sorted(done), 100)
    assert figures == sorted(figures, reverse=True)
    assert figures[0] > figures[-1] == pytest.approx(100 * result.robust_accuracy, abs=0.1)


def test_two_thousand_real_images_take_few_calls(shared):
    case = Case.load("cifar_cnn", 2000)
    counter = Counter(case.model)
    evaluate(counter, case.x, case.y, case.eps, batch_size=512)
    assert len(counter.forwards) <= 600


def test_memory_follows_the_batch_and_not_the_chunk(monkeypatch):
    monkeypatch.setattr("fw_plugins.problem.feasible_set.RESIDENT_VALUES", 1000)
    model, x, y = linear_problem(shape=(3, 8, 8), count=64)
    whole, counts = [], []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **keywords or {})
            is_new = not any(part.alias_info for part in operation._schema.returns)
            if is_new and isinstance(result, torch.Tensor) and result.numel() > x.numel() / 2:
                whole.append(weakref.ref(result))
                counts.append(sum(tensor() is not None for tensor in whole))
            return result

    with Allocations():
        result = evaluate(model, x, y, 0.1, effort="quick", batch_size=4)
    assert not result.robust.any()
    assert 0 < max(counts) <= 4  # the examples, the claimed points, and two copies in passing
