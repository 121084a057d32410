"""Every kind of model has a fingerprint that changes with it, or else it is not resumed."""

import copy
import threading

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import fw_plugins
from fw_plugins.data.dataset import Chunk
from fw_plugins.evaluation.run import probed
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.wrapping import as_module
from fw_plugins.runs.model_state import state_fingerprint
from models import Counter, Fragile, Then, linear_problem

X = np.array([[0.1, 0.5], [0.2, 0.5], [0.3, 0.5], [0.8, 0.5], [0.9, 0.5], [0.95, 0.5]], "f")
Y = np.array([0, 0, 0, 1, 1, 1])
QUICK = {"effort": "quick", "progress": False}

pytestmark = [
    pytest.mark.usefixtures("without_pages"),
    pytest.mark.filterwarnings("ignore:The run in"),
]


def fitted(estimator, edge):
    """On the rows of X, it answers the same for every edge from 0.3 to 0.8."""
    return estimator.fit([[edge - 0.01, 0.5], [edge + 0.01, 0.5]] * 20, [0, 1] * 20)


def boosted(library, edge):
    module = pytest.importorskip(library)
    if library == "xgboost":
        return fitted(module.XGBClassifier(n_estimators=2, n_jobs=1), edge)
    return fitted(module.LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1), edge)


def two_classes(flags):
    return torch.stack([~flags, flags], 1).float()


class Step(nn.Module):
    def __init__(self, edge):
        super().__init__()
        self.edge = edge

    def forward(self, x):
        return two_classes(100 * x[:, 0] > self._limit())

    def _limit(self):
        return self.edge


class Holder(nn.Module):
    def __init__(self, tree):
        super().__init__()
        self.tree = tree

    def forward(self, x):
        return torch.from_numpy(self.tree.predict_proba(x.detach().numpy()))


def in_a_closure(edge):
    tree = fitted(DecisionTreeClassifier(random_state=0), edge)
    return lambda x: tree.predict_proba(x)


def with_a_helper(edge):
    scope = {"two_classes": two_classes, "__name__": "users_file"}
    exec(f"def helper(x): return x[:, 0] > {edge}\ndef f(x): return two_classes(helper(x))", scope)
    return scope["f"]


def exported(edge):
    rows = {0: torch.export.Dim.AUTO}
    program = torch.export.export(Step(100 * edge), (torch.from_numpy(X),), dynamic_shapes=(rows,))
    return program.module()


KINDS = {
    "tree": lambda edge: fitted(DecisionTreeClassifier(random_state=0), edge),
    "forest": lambda edge: fitted(RandomForestClassifier(2, random_state=0), edge),
    "neighbours": lambda edge: fitted(
        make_pipeline(StandardScaler(), KNeighborsClassifier()), edge
    ),
    "lightgbm": lambda edge: boosted("lightgbm", edge),
    "xgboost": lambda edge: boosted("xgboost", edge),
    "closure": in_a_closure,
    "helper": with_a_helper,
    "array function": lambda edge: lambda x: np.eye(2)[(np.asarray(x)[:, 0] > edge) * 1],
    "whole number": lambda edge: Step(round(100 * edge)),
    "plain tensor": lambda edge: Step(torch.tensor(100 * edge)),
    "library layer": lambda edge: nn.Threshold(edge, 0.0),
    "held tree": lambda edge: Holder(fitted(DecisionTreeClassifier(random_state=0), edge)),
    "exported": exported,
    "traced": lambda edge: torch.jit.trace(Step(100 * edge), torch.from_numpy(X)),
}


def fingerprint(model, x=X):
    x = torch.as_tensor(x)
    with probed(EvaluationSettings(), as_module(model), Chunk(0, 0, x, None)) as engine:
        return state_fingerprint(engine.model, x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fingerprint_changes_with_the_model_and_with_nothing_else(kind):
    model = KINDS[kind](0.55)
    first = fingerprint(model)
    assert first is not None
    assert first == fingerprint(model) == fingerprint(KINDS[kind](0.55))
    assert first != fingerprint(KINDS[kind](0.32))


def test_counters_and_switches_are_no_part_of_a_model():
    inner, x, _ = linear_problem()
    used, fresh = Fragile(inner), Fragile(copy.deepcopy(inner))
    used(x.requires_grad_()).sum().backward()
    used.stop_at = 10**6
    assert fingerprint(used, x.detach()) == fingerprint(fresh, x.detach())


def test_a_folder_does_not_answer_for_a_refitted_tree(tmp_path):
    first, second = KINDS["tree"](0.55), KINDS["tree"](0.32)
    assert fw_plugins.run_evaluation(first, (X, Y), tmp_path, 0.15, **QUICK).robust_accuracy == 1
    with pytest.warns(UserWarning, match="model's code or state has changed"):
        again = fw_plugins.run_evaluation(second, (X, Y), tmp_path, 0.15, **QUICK)
    assert again.robust.tolist() == [True, False, False, True, True, True]


def test_a_model_without_a_fingerprint_is_not_resumed(tmp_path):
    inner, x, y = linear_problem(count=6)
    lock = threading.Lock()

    def guarded(inputs):
        with lock:
            return inputs

    model = Counter(Then(inner, before=guarded))
    assert fingerprint(model, x) is None
    first = fw_plugins.run_evaluation(model, (x, y), tmp_path, 0.01, **QUICK)
    model.backwards.clear()
    with pytest.warns(UserWarning, match="cannot be fingerprinted"):
        again = fw_plugins.run_evaluation(model, (x, y), tmp_path, 0.01, **QUICK)
    assert again.passes > first.passes
    assert model.backwards


def test_another_build_searches_again(tmp_path, monkeypatch):
    model, x, y = linear_problem(count=6)
    first = fw_plugins.run_evaluation(model, (x, y), tmp_path, 0.01, **QUICK)
    monkeypatch.setattr("fw_plugins.runs.resume.search_fingerprint", lambda: "other")
    with pytest.warns(UserWarning, match="another build"):
        again = fw_plugins.run_evaluation(model, (x, y), tmp_path, 0.01, **QUICK)
    assert again.passes > first.passes


def test_another_surrogate_searches_again_and_the_same_one_does_not(tmp_path):
    model, x, y = linear_problem(count=6)
    passes = [
        fw_plugins.run_evaluation(model, (x, y), tmp_path, 0.01, surrogate=other, **QUICK).passes
        for other in (linear_problem(seed=1)[0], linear_problem(seed=1)[0], linear_problem()[0])
    ]
    assert passes[0] == passes[1] < passes[2]
