"""The solver for trees, alone, against brute force. A false proof is the worst possible fault."""

from fractions import Fraction
from functools import cache
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn import ensemble, impute
from sklearn import preprocessing as steps
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import as_module
from fw_plugins.problem.goals import AvoidRejection, LeaveTop, Misclassify, ReachClass
from fw_plugins.problem.threat import Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tables.exact import rows, trees
from fw_plugins.tables.exact.solver import solve_exactly

POWERS = {"Linf": np.inf, "L2": 2, "L1": 1}


def solve(estimator, x, eps, norm, goal=Misclassify, bounds=None, **threat):
    """Return the verifier and the solver's reason. The labels are the model's own predictions."""
    x = torch.as_tensor(np.array(x))
    model = probe(as_module(estimator), x, 256)
    feasible = Threat(eps=eps, norm=norm, bounds=bounds, **threat).around(x, x.device)
    problem = Problem(feasible, goal(model.predict(x), model.classes))
    verifier = Verifier.empty(problem)
    verifier.verify_clean(model, problem)
    return verifier, solve_exactly(model, problem, verifier)


def assert_exact(found, robust):
    verifier, reason = found
    assert verifier.proved.tolist() == list(robust)
    assert (~verifier.broken).tolist() == list(robust)
    assert reason is None


def tree(**options):
    return DecisionTreeClassifier(random_state=0, **options)


def lightgbm(**options):
    small = {"min_child_samples": 3, "min_data_per_group": 2, "min_data_in_bin": 1}
    return LGBMClassifier(n_estimators=3, num_leaves=6, verbose=-1, n_jobs=1, **small, **options)


def xgboost(**options):
    return XGBClassifier(**{"n_estimators": 3, "max_depth": 3, "n_jobs": 1} | options)


def histograms(**options):
    return ensemble.HistGradientBoostingClassifier(
        max_iter=3, max_leaf_nodes=6, min_samples_leaf=3, **options
    )


def by_columns():
    log = make_pipeline(steps.FunctionTransformer(np.exp), impute.SimpleImputer(add_indicator=True))
    return make_column_transformer(
        (log, [2]), ("drop", []), (steps.RobustScaler(), [0]), remainder="passthrough"
    )


MODELS = {
    "tree": lambda: tree(max_depth=4),
    "votes that tie": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "shares": lambda: ensemble.ExtraTreesClassifier(3, max_depth=4, random_state=0),
    "bag": lambda: ensemble.BaggingClassifier(tree(), 4, max_features=2, random_state=0),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=6, random_state=0),
    "boosted": lambda: ensemble.GradientBoostingClassifier(n_estimators=3, random_state=0),
    "histograms": histograms,
    "lightgbm": lambda: lightgbm(learning_rate=0.5),
    "lightgbm, zero is missing": lambda: lightgbm(learning_rate=0.5, zero_as_missing=True),
    "lightgbm's forest": lambda: lightgbm(boosting_type="rf", subsample=0.7, subsample_freq=1),
    "xgboost": xgboost,
    "xgboost, one is missing": lambda: xgboost(missing=1.0),
    "xgboost's dart": lambda: xgboost(booster="dart", rate_drop=0.5),
    "search": lambda: GridSearchCV(tree(), {"max_depth": [4]}, cv=2),
    "by columns": lambda: make_pipeline(by_columns(), xgboost()),
    "imputed": lambda: make_pipeline(impute.KNNImputer(), steps.MinMaxScaler(), tree()),
    "one is imputed": lambda: make_pipeline(impute.SimpleImputer(missing_values=1.0), tree()),
    "quantiles": lambda: make_pipeline(steps.QuantileTransformer(n_quantiles=9), tree()),
    "powers": lambda: make_pipeline(steps.PowerTransformer(), SelectKBest(k=2), tree()),
    "bins": lambda: make_pipeline(steps.KBinsDiscretizer(4, strategy="uniform"), xgboost()),
    "one-hot": lambda: make_pipeline(steps.OneHotEncoder(handle_unknown="ignore"), tree()),
    "union": lambda: make_pipeline(
        make_union(steps.FunctionTransformer(np.abs), steps.Binarizer()), tree()
    ),
}
# The data are whole numbers from -2 to 2, and the samples and the radii are multiples of 1/8.
GRID = np.arange(-24, 25) / 8


@cache
def fitted(name, classes):
    random = np.random.default_rng(0)
    x = random.integers(-2, 3, (120, 3)).astype(float)
    noisy = x @ [1.0, -0.7, 0.6] + (x[:, 2] == 0) + 0.7 * random.normal(size=120)
    y = np.digitize(noisy, np.quantile(noisy, np.arange(1, classes) / classes))
    return MODELS[name]().fit(x, y)


def ball(row, eps, norm):
    """Return the grid's points in the ball. Where the budget has room, also just beside them."""
    steps = GRID[np.abs(GRID) <= eps]
    moves = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    moves = np.concatenate(
        [moves, *(moves + 1e-6 * np.array(s) for s in product((-1, 1), repeat=3))]
    )
    return row + moves[np.linalg.norm(moves, POWERS[norm], axis=1) <= eps]


@pytest.mark.filterwarnings("ignore:.*quantile_method")
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=1, deadline=None, derandomize=True, phases=[Phase.generate])
@given(seed=st.integers(1, 10**6))
def test_each_sample_is_broken_or_rightly_proved(name, seed):
    """An example is its own evidence, once it is checked here. A proof must survive the grid."""
    random = np.random.default_rng([seed, *name.encode()])
    model = fitted(name, random.choice([2, 3]))
    norm, eps = random.choice([*POWERS]), random.choice([0.25, 0.5, 0.625])
    x = (random.integers(-8, 9, (6, 3)) / 4).astype(random.choice(["f4", "f8"]))
    verifier, reason = solve(model, x, eps, norm)
    assert reason is None
    assert not verifier.open.any()
    labels, examples = model.predict(x), verifier.examples.numpy()
    assert ((model.predict(examples) != labels) == verifier.broken.numpy()).all()
    assert (np.linalg.norm(examples - x, POWERS[norm], axis=1) <= eps * (1 + 1e-6)).all()
    for row, label in zip(x[verifier.proved], labels[verifier.proved], strict=True):
        assert (model.predict(ball(row, eps, norm).astype(x.dtype)) == label).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("build", [tree, histograms, lightgbm, xgboost])
def test_a_threshold_is_found_to_the_last_bit(build, dtype):
    model = make_pipeline(steps.StandardScaler(), build())
    model.fit([[1.1], [1.3]] * 9, [0, 1] * 9)
    low, high = np.array([1.1, 1.31], dtype)
    while np.nextafter(low, high) < high:
        middle = (low + high) / 2
        low, high = (low, middle) if model.predict(np.array([[middle]]))[0] else (middle, high)
    x = np.array([[1], [1], [1.5], [1.5]], dtype)
    eps = np.abs(np.array([low, high, high, low]) - x[:, 0])
    assert_exact(solve(model, x, eps, "L1"), [True, False, True, False])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_yes_no_features_at_a_round_l1_radius(dtype):
    random = np.random.default_rng(0)
    x = (random.random((600, 12)) < 0.5).astype(dtype)
    y = ((x - 0.5) @ random.normal(size=12) > 0) * 1
    forest = ensemble.RandomForestClassifier(7, max_depth=4, random_state=0).fit(x, y)
    x, unit = x[:10], np.eye(12)

    def stands(row):  # every threshold is 0.5: one flip, or two ones lowered onto it
        pairs = combinations(np.flatnonzero(row), 2)
        points = [row, *abs(row - unit), *(row - (unit[i] + unit[j]) / 2 for i, j in pairs)]
        return len(set(forest.predict(np.array(points)))) == 1

    verifier, reason = solve(forest, x, 1.0, "L1")
    assert_exact((verifier, reason), list(map(stands, x)))
    assert 0 < verifier.proved.sum() < len(x)
    for row, example in zip(x.tolist(), verifier.examples.tolist(), strict=True):
        assert sum(abs(Fraction(a) - Fraction(b)) for a, b in zip(row, example, strict=True)) <= 1


@pytest.mark.parametrize("build", [lightgbm, xgboost, histograms])
def test_frozen_categories_beside_a_number(build):
    random = np.random.default_rng(0)
    codes, jobs = random.choice([9, 2, 5, 4], 200), random.integers(3, size=200)
    x = np.c_[random.integers(5, size=200), codes, jobs].astype(float)

    def table(x):
        job = pd.Categorical.from_codes(x[:, 2].astype(int), ["clerk", "cook", "none"])
        code = pd.Categorical(x[:, 1].astype(int), [2, 4, 5, 9])
        return pd.DataFrame({"the sum": x[:, 0], "code": code, "job": job})

    options = {"enable_categorical": True} if build is xgboost else {"learning_rate": 0.5}
    y = (x[:, 0] + 2 * np.isin(codes, [2, 5]) - 2 * (jobs == 1) > 2) * 1
    model, x = build(**options).fit(table(x), y), x[:12]
    answers = [model.predict(table(x + np.array([move, 0, 0]))) for move in (-1, 0, 1)]
    robust = np.ptp(answers, axis=0) == 0
    assert 0 < robust.sum() < len(x)
    assert_exact(solve(model, x, 1.0, "L2", scale=[1, 0, 0]), robust)


def test_xgboost_is_read_up_to_its_best_iteration():
    x = np.arange(40.0)[:, None]
    model = xgboost(n_estimators=9, early_stopping_rounds=4, learning_rate=0.1)
    model.fit(x, (x[:, 0] > 11) * 1, eval_set=[(x, (x[:, 0] <= 11) * 1)], verbose=False)
    assert model.best_iteration == 0
    assert len(set(model.predict(x))) == 1
    assert_exact(solve(model, x, 5.0, "Linf"), [True] * 40)


@pytest.mark.parametrize("name", ["votes that tie", "xgboost"])
@pytest.mark.parametrize(
    "goal",
    [
        lambda y, classes: ReachClass(y, classes, chosen=(y + 1) % classes),
        lambda y, classes: AvoidRejection(y, classes, reject=(y + 1) % classes),
        lambda y, classes: LeaveTop(y, classes, k=2),
    ],
    ids=["target", "reject", "top-2"],
)
def test_other_goals(name, goal):
    model, x = fitted(name, 4), np.random.default_rng(0).integers(-2, 3, (10, 3)).astype(float)
    moves = np.array(list(product((-1, 0, 1), repeat=3)))
    scores = np.stack([model.predict_proba(x + move) for move in moves])
    met = goal(torch.tensor(model.predict(x)), 4).met(torch.tensor(scores))
    assert_exact(solve(model, x, 1.0, "Linf", goal), (~met.any(0)).tolist())


def test_levels_and_bounds():
    """Class 1 needs two levels more in both features, and the second cannot pass its bound."""
    grid = np.array(list(product(range(11), repeat=2)), np.float32) / 10
    model = tree().fit(grid, (grid > 0.65).all(1))
    x = np.array([[0.5, 0.5], [0.4, 0.5]], np.float32)
    assert_exact(solve(model, x, 0.4, "L1", bounds=(0, 1), levels=11), [False, True])
    assert_exact(solve(model, x, 0.5, "L1", bounds=(0, [1, 0.6])), [True, True])


class Doubled(DecisionTreeClassifier):
    def predict(self, x):
        return super().predict(2 * x)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (make_pipeline(PCA(), tree()), "the step PCA"),
        (make_pipeline(steps.FunctionTransformer(np.sin), tree()), "the function sin"),
        (make_pipeline(steps.MinMaxScaler(), steps.KBinsDiscretizer(2), tree()), "jumps at"),
        (CalibratedClassifierCV(tree(), cv=2), "inside a CalibratedClassifierCV"),
        (Doubled(), "inside a Doubled"),
        (lightgbm(linear_tree=True), "linear models"),
        (xgboost(objective="binary:logitraw"), "binary:logitraw"),
        (ensemble.GradientBoostingClassifier(n_estimators=2, init=LogisticRegression()), "starts"),
    ],
)
def test_what_cannot_be_read_is_named_and_never_proved(model, words):
    x = np.random.default_rng(0).normal(size=(60, 2))
    verifier, reason = solve(model.fit(x, (x.sum(1) > 0) * 1), x[:4], 0.01, "Linf")
    assert words in reason
    assert verifier.open.all()


@pytest.mark.parametrize("limit", [(trees, "MOST_LEAVES"), (rows, "MOST_SOLUTIONS")])
def test_a_sample_beyond_a_limit_stays_open(limit, monkeypatch):
    monkeypatch.setattr(*limit, 0)
    verifier, reason = solve(fitted("xgboost", 2), np.zeros((2, 3)), 2.0, "Linf")
    assert "too large" in reason
    assert verifier.open.all()
