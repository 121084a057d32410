"""Classifiers get their columns back under the names and in the types that they were fitted on."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from fw_plugins.tables.estimators import Estimator
from fw_plugins.tables.fitted import feature_names, fitted_categories


def lightgbm():
    return LGBMClassifier(n_estimators=9, min_data_per_group=2, verbose=-1, n_jobs=1)


def table(ordered=False):
    random = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "net income": random.normal(size=200),
            "code": pd.Categorical(random.choice([7, 3, 5], 200), [7, 3, 5], ordered=ordered),
            "job": pd.Categorical(random.choice(["none", "clerk", "cook"], 200)),
        }
    )
    return x, ((x.code == 3) | (x.job == "cook") | (x["net income"] > 1)) * 1


def reordered():
    steps = make_column_transformer((StandardScaler(), ["net income"]), ("passthrough", [2, 1]))
    return make_pipeline(steps.set_output(transform="pandas"), lightgbm())


def encoded():
    steps = make_column_transformer((OneHotEncoder(), ["job", "code"]), remainder="passthrough")
    return make_pipeline(steps, LogisticRegression())


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lightgbm,
        lambda: XGBClassifier(n_estimators=3, enable_categorical=True, n_jobs=1),
        lambda: HistGradientBoostingClassifier(max_iter=9),
        lambda: CalibratedClassifierCV(lightgbm(), cv=2),
        reordered,
        encoded,
    ],
)
def test_categories_reach_the_classifier_as_categories(build, ordered):
    x, y = table(ordered)
    model = build().fit(x, y)
    categories = fitted_categories(model)
    assert {n: set(values) for n, values in categories.items()} == {1: {3, 5, 7}, 2: set(x.job)}
    columns = [x["net income"], x.code.tolist(), list(map(categories[2].index, x.job))]
    scores = Estimator(model)(torch.tensor(np.stack(columns, 1)))
    assert np.allclose(scores.softmax(1), model.predict_proba(x), atol=1e-5)


def test_lightgbm_has_names_only_if_it_was_given_some():
    x, y = table()
    assert feature_names(lightgbm().fit(x, y)) == ["net_income", "code", "job"]
    assert feature_names(lightgbm().fit(x[["net income"]].to_numpy(), y)) is None


def test_an_ordered_category_that_lightgbm_cannot_place_is_refused():
    x, y = table(ordered=True)
    x.insert(1, "flag", y)
    with pytest.raises(ValueError, match="ordered categories"):
        Estimator(lightgbm().fit(x, y))
