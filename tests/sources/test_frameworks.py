"""Model files and NumPy models, against answers that are known without an attack."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fw_plugins import evaluate, load_data, load_model
from fw_plugins.evaluation.ensemble.plan import PLANS
from models import best_margin, linear_problem

EPS = 0.02
QUICK = {"effort": "quick", "progress": False}


@pytest.fixture(scope="module")
def problem():
    model, x, y = linear_problem(3, count=12)
    robust = best_margin(model, x, y, EPS) < 0
    assert 0 < robust.sum() < len(x)
    return model, x, y, robust


def to_onnx(model, x, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x[:5],), path, dynamo=False)


WRITERS = {
    "torch.export": lambda model, x, path: torch.export.save(
        torch.export.export(model, (x[:5],)), path
    ),
    "TorchScript": lambda model, x, path: torch.jit.trace(model, x).save(path),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", WRITERS)
def test_a_program_loads_only_when_it_is_named_as_one(problem, tmp_path, kind):
    model, x, y, robust = problem
    WRITERS[kind](model, x, path := tmp_path / "model.pt2")
    for arguments in [(path,), ("networks:linear", path)]:
        with pytest.raises(ValueError, match=f"{kind} .* any code.* program:"):
            load_model(*arguments)
    result = evaluate(load_model(f"program:{path}"), (x, y), EPS, **QUICK)
    assert torch.equal(result.robust, robust)
    assert not result.finding_counts


def test_a_pickle_is_never_loaded(tmp_path):
    (tmp_path / "model.joblib").touch()
    with pytest.raises(ValueError, match="is a pickle"):
        load_model(tmp_path / "model.joblib")


@pytest.mark.parametrize("head", [torch.nn.Identity(), torch.nn.Softmax(1)], ids=str)
def test_onnx_has_gradients_and_its_runtimes_scores(problem, tmp_path, head):
    import onnxruntime

    model, x, y, robust = problem
    to_onnx(torch.nn.Sequential(model, head), x, path := tmp_path / "model.onnx")
    loaded, session = load_model(path), onnxruntime.InferenceSession(path)
    [own] = session.run(None, {session.get_inputs()[0].name: x[:5].numpy()})
    assert np.array_equal(loaded(x[:5].clone().requires_grad_())[0].detach(), own)
    result = evaluate(loaded, (x, y), EPS, **QUICK)
    assert torch.equal(result.robust, robust)
    assert not result.finding_counts


@pytest.mark.parametrize("finish", [lambda z: z, lambda z: z / z.std(axis=1, keepdims=True)])
def test_a_numpy_function(problem, finish):
    model, x, y, robust = problem
    weight, bias = (part.detach().numpy() for part in model.parameters())
    result = evaluate(
        lambda a: finish(a.reshape(len(a), -1) @ weight.T + bias), (x, y), EPS, **QUICK
    )
    assert torch.equal(result.robust, robust)


@pytest.mark.parametrize("form", ["arrays", "pandas", "table", "onnx"])
def test_a_linear_classifier_of_scikit_learn(tmp_path, form):
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(16, 3)) * [1, 30, 5], columns=[*"abc"])
    y = np.where(x.a + x.b / 30 > 0, "well", "ill")
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)
    ranges = np.ptp(x.to_numpy(), axis=0)
    reach = 0.1 * np.abs(model[1].coef_ / model[0].scale_ * ranges).sum()
    exact = (model.predict(x) == y) & (np.abs(model.decision_function(x)) > reach)
    assert 0 < exact.sum() < len(x)
    data, options = (x[[*"cab"]], pd.Series(y)), {"scale": "range"}
    if form == "table":
        data = load_data(data[0].assign(other=0, label=y), model)
    elif form != "pandas":
        data, options = (x.to_numpy(), y), {"scale": ranges, "bounds": None}
    if form == "onnx":
        import skl2onnx

        converted = skl2onnx.to_onnx(model, x.to_numpy(np.float32))
        (tmp_path / "model.onnx").write_bytes(converted.SerializeToString())
        model = load_model(tmp_path / "model.onnx")
    result = evaluate(model, data, 0.1, **options, **QUICK)
    assert result.robust.tolist() == exact.tolist()
    assert result.class_name(0) == "ill"


def test_steps_behind_a_function_fall_to_moves_of_a_few_features(monkeypatch):
    """Class 1 needs two particular features of 20, and nearly all the budget."""
    monkeypatch.setitem(PLANS, "quick", replace(PLANS["quick"], ray_steps=5))

    def scores(x):
        passed = (x[:, 3] > 0.45).astype(float) + (x[:, 11] < -0.45)
        return np.stack([np.full(len(x), 1.5), passed], 1)

    data = np.zeros((4, 20)), np.zeros(4, int)
    assert evaluate(scores, data, 1, "L1", bounds=None, **QUICK).robust_accuracy == 0
