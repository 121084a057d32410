"""A converted classifier's label decides, and its scores guide only as they agree with it."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC

from fw_plugins import evaluate, load_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def converted(classifier, x, path, **options):
    from skl2onnx import to_onnx

    stored = to_onnx(classifier, x[:1], options=options or None, target_opset=17)
    path.write_bytes(stored.SerializeToString())
    return load_model(path)


def test_a_two_class_svc_is_as_robust_as_its_closed_form(tmp_path):
    x, y = load_digits(return_X_y=True)
    x, y = (x[np.isin(y, (3, 8))] / 16).astype("f4"), (y[np.isin(y, (3, 8))] == 8) * 1
    svc = SVC(kernel="linear").fit(x[40:], y[40:])
    x, y = x[:6], y[:6]
    exact = (2 * y - 1) * svc.decision_function(x) > 0.12 * abs(svc.coef_).sum()
    assert 0 < exact.sum() < len(x)
    model = converted(svc, x, tmp_path / "model.onnx")
    result = evaluate(model, (x, y), 0.12, bounds=None, effort="quick", progress=False)
    assert result.robust.tolist() == exact.tolist()


@pytest.mark.parametrize("classifier", [SVC(), LinearSVC(), RidgeClassifier()], ids=str)
def test_the_margin_of_two_classes_follows_the_decision_function(tmp_path, classifier):
    x, y = load_iris(return_X_y=True)
    x, y = x[50:].astype("f4"), y[50:]
    model = converted(classifier.fit(x, y), x, tmp_path / "model.onnx")
    margin = model(torch.from_numpy(x)).diff()[:, 0]
    assert np.corrcoef(margin, classifier.decision_function(x))[0, 1] > 0.9999


def test_a_model_that_refuses_random_inputs_is_read_on_real_ones(tmp_path):
    x = np.array([[11, 21], [11, 22], [12, 21], [12, 22], [13, 21]] * 2, "f4")
    pipeline = make_pipeline(OneHotEncoder(), SVC()).fit(x, x[:, 0] == 11)
    margin = converted(pipeline, x, tmp_path / "model.onnx")(torch.from_numpy(x)).diff()[:, 0]
    assert np.corrcoef(margin, pipeline.decision_function(x))[0, 1] > 0.9999


def test_scores_for_pairs_of_classes_are_not_taken_for_those_of_classes(tmp_path):
    x, y = load_iris(return_X_y=True)
    x = x.astype("f4")
    svc = SVC(decision_function_shape="ovo").fit(x, y)
    logits = converted(svc, x, tmp_path / "model.onnx")(torch.from_numpy(x))
    assert np.allclose(logits[:, 0], svc.decision_function(x)[:, :2].min(1), atol=1e-4)


@pytest.mark.parametrize("zipmap", [False, True])
@pytest.mark.parametrize("names", [[0, 1, 2], [3, 5, 7], ["p", "q", "r"]], ids=str)
def test_one_against_the_rest_has_the_outer_classes(tmp_path, names, zipmap):
    x, y = load_iris(return_X_y=True)
    x = x.astype("f4")
    classifier = OneVsRestClassifier(LogisticRegression()).fit(x, np.array(names)[y])
    model = converted(classifier, x, tmp_path / "model.onnx", zipmap=zipmap)
    assert model.class_names == names
    assert np.allclose(model(torch.from_numpy(x)).exp(), classifier.predict_proba(x), atol=1e-4)
