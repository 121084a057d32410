"""scikit-learn's regressors are solved exactly, which trying every allowed row confirms."""

from itertools import product

import numpy as np
import pytest
from sklearn import ensemble, linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fw_plugins

REGRESSORS = {
    "forest": (ensemble.RandomForestRegressor(5, max_depth=4, random_state=0), 2),
    "boosting": (ensemble.GradientBoostingRegressor(n_estimators=12), 1),
    "histograms": (ensemble.HistGradientBoostingRegressor(max_iter=12, min_samples_leaf=5), 1),
    "ridge": (make_pipeline(StandardScaler(), linear_model.Ridge()), 2),
}


@pytest.mark.parametrize("name", REGRESSORS)
def test_each_sample_is_broken_or_proved(name):
    """The features are whole numbers, so the rows one step away meet every cell within reach."""
    (regressor, outputs), random = REGRESSORS[name], np.random.default_rng(0)
    x = random.integers(0, 10, (150, 3)).astype(float)
    values = 500 + np.stack([x[:, 0] * x[:, 1] - 4 * x[:, 2], 3 * x.sum(1)], 1)[:, :outputs]
    regressor.fit(x, values.squeeze())
    x, y = x[:10], regressor.predict(x[:10]).reshape(10, -1) + random.normal(size=(10, outputs))
    moves = product((-1, 0, 1), repeat=3)
    errors = np.max([abs(regressor.predict(x + m).reshape(10, -1) - y).max(1) for m in moves], 0)
    tolerance = np.median(errors)

    task = fw_plugins.tasks.Regression(tolerance)
    result = fw_plugins.evaluate(
        regressor, (x, y), 1.0, effort="quick", task=task, bounds=None, progress=False
    )
    assert result.robust.tolist() == result.proved.tolist() == (errors <= tolerance).tolist()
    assert result.findings == []
