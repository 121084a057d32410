"""No proved row falls to enumeration through the user's own ``predict``."""

import itertools
from inspect import signature

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from xgboost import XGBClassifier, XGBRegressor

import fw_plugins
from fw_plugins import Constraints, tasks
from fw_plugins.tables import trees
from fw_plugins.tables.exact.programs import IntegerProgram, UndecidedError

BOOSTER = {"n_estimators": 4, "max_depth": 3, "learning_rate": 0.6, "n_jobs": 1}
MODELS = {
    "logistic": lambda: LogisticRegression(max_iter=30),
    "ridge": lambda: Ridge(solver="svd"),
    "tree": lambda: DecisionTreeClassifier(max_depth=4, random_state=0),
    "forest": lambda: ensemble.RandomForestRegressor(3, max_depth=3, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=4, learning_rate=0.6),
    "lightgbm": lambda: LGBMClassifier(verbose=-1, **BOOSTER),
    "lightgbm regressor": lambda: LGBMRegressor(verbose=-1, **BOOSTER),
    "xgboost": lambda: XGBClassifier(**BOOSTER),
    "xgboost regressor": lambda: XGBRegressor(**BOOSTER),
}
STEPS = {
    "none": lambda: "passthrough",
    "standard": preprocessing.StandardScaler,
    "in place": lambda: preprocessing.MinMaxScaler(copy=False),
    "selection": VarianceThreshold,
}
QUANTITIES = st.tuples(
    st.sampled_from(["float", "round float", "whole"]), st.sampled_from([1, 10**3, 10**9, 10**12])
)
CASES = st.tuples(
    st.integers(0, 10**6),
    st.lists(QUANTITIES, min_size=2, max_size=2),
    st.sampled_from(["words", "codes", "flag"]),
    st.sampled_from(list(STEPS)),
    st.sampled_from(list(MODELS)),
    st.sampled_from(["Linf", "L1", "L2"]),
)
pytestmark = pytest.mark.filterwarnings("ignore")


def evaluate(model, rows, **options):
    labels = options.pop("labels") if "labels" in options else model.predict(rows)
    return fw_plugins.evaluate(model, (rows, labels), effort="quick", progress=False, **options)


def built(seed, quantities, category, step, name, norm):
    """Return a fitted pipeline, four rows, their threat, and the values of their category."""
    random, table, scale, score = np.random.default_rng(seed), pd.DataFrame(), {}, 0
    for column, (kind, size) in zip("ab", quantities, strict=True):
        values = random.uniform(0, 10, 120)
        score = score + random.normal() * (values - 5)
        values = values * size if kind == "float" else (values * size).round()
        table[column] = values.astype(int if kind == "whole" else float)
        scale[column] = size * random.choice([0.6, 1, 2])
    choices = {"words": ["x", "y", "z"], "codes": [3, 10, 7], "flag": [False, True]}[category]
    picks = random.integers(0, len(choices), 120)
    table["c"] = np.array(choices)[picks]
    score = score + random.normal() * picks
    encoder = preprocessing.OneHotEncoder(sparse_output=False)
    steps = make_column_transformer((encoder, ["c"]), (STEPS[step](), ["a", "b"]))
    model = make_pipeline(steps, MODELS[name]())
    regresses = not hasattr(model, "predict_proba")
    model.fit(table, score if regresses else (score > np.median(score)) * 1)
    threat = {
        "eps": 1,
        "norm": norm,
        "scale": scale,
        "constraints": Constraints(category_changes=1),
    }
    threat["task"] = tasks.Regression(float(score.std())) if regresses else None
    return model, table[:4], threat, choices


@settings(max_examples=40, derandomize=True, deadline=None)
@given(CASES)
def test_no_proved_row_falls_to_enumeration(case):
    model, rows, threat, choices = built(*case)
    order = {"Linf": np.inf, "L1": 1, "L2": 2}[threat["norm"]]
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 21), repeat=2)))
    grid = 0.9999 * grid / np.linalg.norm(grid, order, axis=1, keepdims=True).clip(min=1)
    for number in evaluate(model, rows, **threat).proved.nonzero()[:, 0].tolist():
        near = rows.iloc[[number] * len(grid)].copy()
        for column, shares in zip("ab", grid.T, strict=True):
            near[column] += (shares * threat["scale"][column]).astype(near[column].dtype)
        answers = model.predict(pd.concat([near.assign(c=value) for value in choices]))
        errors = np.abs(answers - model.predict(rows)[number])
        assert errors.max() <= (threat["task"].tolerance if threat["task"] else 0)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(CASES)
def test_a_rows_verdict_is_the_same_alone_as_among_others(case):
    model, rows, threat, _ = built(*case)
    alone = [bool(evaluate(model, rows[n : n + 1], **threat).robust) for n in range(len(rows))]
    assert evaluate(model, rows, **threat).robust.tolist() == alone


def test_a_whole_column_that_moves_by_billions_is_solved():
    table = pd.DataFrame({"revenue": np.arange(100) * 10**8, "ratio": np.arange(100) % 7 / 7})
    model = make_pipeline(preprocessing.StandardScaler(), LogisticRegression())
    model.fit(table, table.revenue > 5e9)
    result = evaluate(model, table.iloc[[10, 40]], eps=1, scale={"revenue": 2e9, "ratio": 0.1})
    assert result.proved.tolist() == [True, False]
    assert result.broken_by[1] == "exact solver"


def test_a_bound_of_1e18_is_solved():
    table = pd.DataFrame({"amount": np.arange(100), "months": np.arange(100) % 10})
    model = DecisionTreeClassifier().fit(table, table.amount > 50)
    limits = Constraints(
        bounds={"amount": (0, 1e18), "months": (0, 10)}, rules=["months <= amount"]
    )
    assert evaluate(model, table[20:24], eps=1, norm="L0", constraints=limits).robust_accuracy == 0


def test_a_program_that_the_solver_refuses_is_no_proof():
    program = IntegerProgram()
    variable = program.add_variables(1, 0, np.inf, whole=False)
    program.add_row((variable, 1), least=1e25)
    with pytest.raises(UndecidedError):
        program.solve((variable, -1))


def test_tiny_coefficients_still_count():
    program = IntegerProgram()
    small, large = program.add_variables(1, whole=False), program.add_variables(1, 0, 1e12)
    program.add_row((small, 1), (large, 1e-10), least=50)
    assert program.solve((small, 1)) is not None


def jobs():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": random.uniform(20, 60, 200), "job": random.integers(1, 5, 200) * 10}
    )
    return table.astype({"job": "category"}), table.job.isin([10, 30]) * 1


CATEGORICAL = {
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=30),
    "dart": lambda: XGBRegressor(booster="dart", rate_drop=0.5, enable_categorical=True, **BOOSTER),
    "lightgbm forest": lambda: LGBMRegressor(
        boosting_type="rf",
        subsample=0.7,
        subsample_freq=1,
        verbose=-1,
        min_data_per_group=5,
        **BOOSTER,
    ),
}
if "categorical_features" in signature(DecisionTreeClassifier).parameters:  # scikit-learn 1.10
    CATEGORICAL["forest"] = lambda: ensemble.RandomForestRegressor(1, categorical_features=["job"])


@pytest.mark.parametrize("build", CATEGORICAL.values(), ids=CATEGORICAL)
def test_splits_on_categories_are_read(build):
    table, labels = jobs()
    model, limits = build().fit(table, labels), Constraints(category_changes=1)
    for tolerance, truth in (0.3, False), (2.0, True):
        task = tasks.Regression(tolerance)
        result = evaluate(model, table[:1], eps=1, scale={"age": 1}, constraints=limits, task=task)
        assert (bool(result.proved), bool(result.robust)) == (truth, truth)


def test_lightgbm_reads_an_array_of_integers_in_float32():
    start = 1_700_000_000
    table = pd.DataFrame({"time": start + np.repeat([0, 1024], 40)})
    model = make_pipeline(VarianceThreshold(), LGBMClassifier(verbose=-1, **BOOSTER))
    model.fit(table, table.time > start)
    rows = pd.DataFrame({"time": start + np.array([590, 900])})
    result = evaluate(model, rows, eps=1, scale={"time": 50})
    assert result.robust.tolist() == result.proved.tolist() == [False, True]


def test_a_misreading_is_caught_on_a_single_row(monkeypatch):
    """The reader stands for that of a later release, whose leaves mean something else."""
    table = pd.DataFrame({"x": np.linspace(0, 1, 100)})
    model = ensemble.GradientBoostingRegressor(n_estimators=5).fit(table, 10 * table.x)
    monkeypatch.setattr(trees, "_class_units", lambda model, count: np.array([[0, 1e-3]]))
    result = evaluate(model, table[50:51], eps=0.4, task=tasks.Regression(50.0))
    assert not result.proved.any()
    assert any("does not give its own answers" in finding for finding in result.findings)


HIDDEN_COPIES = {
    "list": lambda x: torch.tensor([list(row.detach()) for row in x]),
    "parameter": lambda x: nn.Parameter(x.detach()),
    "subclass": lambda x: x.detach().as_subclass(torch.Tensor),
    "dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
}


@pytest.mark.parametrize("copy", HIDDEN_COPIES.values(), ids=HIDDEN_COPIES)
def test_a_branch_on_a_hidden_copy_is_not_linear_however_narrow(copy):
    def model(x):
        spike = 1e6 * (1e-4 - (copy(x)[:, :1] - 1.2345).abs()).relu()
        return x.sum(1, keepdim=True) * 0.1 - 5 + spike

    limits = {"eps": 1, "bounds": None, "constraints": Constraints(only_rise=[0])}
    assert not evaluate(
        model, torch.ones(1, 2), labels=torch.zeros(1).long(), **limits
    ).proved.any()


def test_a_subclass_of_pipeline_gets_a_finding():
    class Own(Pipeline):
        pass

    table, labels = jobs()
    model = Own([("tree", DecisionTreeClassifier())]).fit(table[["age"]], labels)
    result = evaluate(model, table[["age"]][:5], eps=1e-6)
    assert any("the trees lie inside a Own" in finding for finding in result.findings)


def test_a_step_that_works_in_place_sees_each_row_once():
    x = np.random.default_rng(0).normal(100, 10, (60, 3))
    margins = []
    for copies in (True, False):
        model = make_pipeline(preprocessing.StandardScaler(copy=copies), SVC())
        model.fit(x.copy(), x.sum(1) > 300)
        margins.append(evaluate(model, x[:5], labels=x[:5].sum(1) > 300, eps=1, bounds=None).margin)
    assert margins[0].equal(margins[1])


@pytest.mark.parametrize("labels", [2, 3])
def test_a_ridge_classifier_with_several_labels(labels):
    x = np.random.default_rng(0).normal(size=(100, labels))
    model = RidgeClassifier().fit(x, (x > 0) * 1)
    assert (
        evaluate(model, x[:2], eps=0.01, bounds=None, task=tasks.MultiLabel()).clean_accuracy == 1
    )
