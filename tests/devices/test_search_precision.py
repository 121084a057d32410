"""The searches' faster forms on a CPU. Those that need a GPU are in ``accelerator``."""

import pytest
import torch

import fw_plugins
from models import Then, best_margin, linear_problem

EPS = 0.01


def evaluate(model, x, y, **settings):
    return fw_plugins.evaluate(model, (x, y), EPS, effort="quick", progress=False, **settings)


def test_a_cpu_stays_at_the_models_own_precision():
    model, x, y = linear_problem(3)
    types = set()
    watched = Then(model, lambda logits: types.add(logits.dtype) or logits)
    found, expected = evaluate(watched, x, y), evaluate(watched, x, y, precision="model")
    assert types == {torch.float32}
    assert found.execution.remark is None
    assert torch.equal(found.adversarial, expected.adversarial)
    assert found.passes == expected.passes


def broken(logits, call):
    raise RuntimeError("no compiler was found")


def broken_later(logits, call):
    return logits if call < 3 else broken(logits, call)


def broken_backwards(logits, call):
    logits.register_hook(lambda gradient: broken(logits, call))
    return logits


# What the compiled model makes of the logits, and what the result then says.
COMPILERS = {
    "sound": (lambda logits, call: logits, "ran on the compiled model"),
    "fails": (broken, "not compiled, because that failed (no compiler was found"),
    "fails later": (broken_later, "not compiled, because that failed (no compiler was found"),
    "fails backwards": (broken_backwards, "not compiled, because"),
    "other scores": (lambda logits, call: -logits, "not compiled, because its scores differ"),
    "other gradients": (
        lambda logits, call: 2 * logits.detach() - logits,
        "not compiled, because its gradients differ",
    ),
}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_whatever_the_compiler_does_the_verdicts_stay_and_the_result_says_so(monkeypatch, compiler):
    (fault, remark), calls = COMPILERS[compiler], []

    def compiled(function, **options):
        return lambda *arguments: calls.append(1) or fault(function(*arguments), len(calls))

    monkeypatch.setattr(torch, "compile", compiled)
    model, x, y = linear_problem(3)
    result = evaluate(model, x, y, compile=True)
    assert torch.equal(result.robust, best_margin(model, x, y, EPS) <= 0)
    assert 0 < result.robust_accuracy < 1
    assert remark in str(result.execution)
    assert (len(calls) > 3) == (compiler == "sound")
    assert not result.findings


def test_a_recurrent_layer_that_is_no_rnnbase_has_a_gradient_too():
    """As in a scripted LSTM, cuDNN refuses the backward pass in eval mode if it ran forwards."""

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def recurrent(logits):
        if logits.requires_grad and torch.backends.cudnn.enabled:
            logits.register_hook(refuse)
        return logits

    model, x, y = linear_problem(2, count=8)
    expected = best_margin(model, x, y, EPS) <= 0
    result = evaluate(Then(model, recurrent), x, y)
    assert torch.equal(result.robust, expected)
    assert not result.findings
    assert torch.backends.cudnn.enabled
