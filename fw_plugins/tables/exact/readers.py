"""Fitted trees and linear models, with the steps before them, as the programs need them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.tables.estimators import Estimator
from fw_plugins.tables.exact.additive import AdditiveModel, best_rows
from fw_plugins.tables.exact.affine import linear_weights
from fw_plugins.tables.exact.intervals import find_cells, pack
from fw_plugins.tables.exact.programs import SLACK, Array, UndecidedError
from fw_plugins.tables.exact.rows import AllowedRows
from fw_plugins.tables.exact.trees import ReachableLeaves, Splits
from fw_plugins.tables.pipelines import Form, PipelineSteps, UnreadableError, kind_of, steps_of
from fw_plugins.tables.trees import dense, read_forest

MISREAD = "the model, as it was read, does not give its own answers"
# Each of these predicts the class with the highest ``coef_ @ x + intercept_``.
LINEAR_CLASSIFIERS = (
    *("LogisticRegression", "LogisticRegressionCV", "LinearSVC", "LinearDiscriminantAnalysis"),
    *("RidgeClassifier", "RidgeClassifierCV", "SGDClassifier", "Perceptron"),
)
# Each of these predicts that sum itself.
LINEAR_REGRESSORS = (
    *("LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "ElasticNet", "ElasticNetCV"),
    *("BayesianRidge", "HuberRegressor", "SGDRegressor", "LinearSVR"),
)
# The most values of a whole column that are listed, where the features are not linear in it.
MOST_LISTED_VALUES = 5000


class SampleProgram(Protocol):
    """What a model can do around one sample."""

    @property
    def highest(self) -> Array:
        """A bound on each class's score."""

    def examples(self, weights: Array) -> Iterator[tuple[Array, bool]]:
        """Yield rows at which ``weights @ scores`` may all be positive, and whether clearly.

        They run out only if no other such row exists. Otherwise ``UndecidedError`` is raised.
        """


class ReadModel(ABC):
    """A model whose scores are known exactly.

    A regressor's scores are a constant 1 and then its values, so a tolerance is a weighted sum.

    Attributes:
        regresses: Whether it gives values, and not classes.
        needs_whole_rows: Whether the reading fails for a row with an empty cell.
    """

    regresses: bool
    needs_whole_rows = False

    @abstractmethod
    def prepare(self, feasible: FeasibleBatch) -> Callable[[AllowedRows], SampleProgram]:
        """Check the reading on a batch, and return the maker of its samples' programs."""

    def _as_scores(self, given: Any, constant: float = 1.0) -> Array:
        """Return a column for each score. A classifier's single one is its second class's."""
        scores = np.array(given, float).reshape(len(given), -1)
        if self.regresses:
            return np.insert(scores, 0, constant, axis=1)
        return np.insert(scores, 0, 0.0, axis=1) if scores.shape[1] == 1 else scores


class ReadEstimator(ReadModel):
    """A fitted estimator, with the steps before it.

    Raises:
        UnreadableError: The classifier, or a step before it, cannot be read.
    """

    def __init__(self, module: Estimator) -> None:
        self.preprocessing = PipelineSteps(module.estimator)
        self._rows, self.regresses = module.rows, module.suggested_task == "Regression"
        self.needs_whole_rows = self.preprocessing.needs_whole_rows
        if self.preprocessing.obstacle is not None:
            raise UnreadableError(self.preprocessing.obstacle)

    def given(self, x: Array) -> Any:
        """Return what the classifier is given for flat inputs."""
        try:
            with np.errstate(all="ignore"):
                return self.preprocessing.transform(self._rows(x))
        except ValueError as error:
            raise UnreadableError(
                f"the pipeline refuses a value within eps ({error!s:.80})"
            ) from None


class TreeModel(ReadEstimator):
    """An ensemble of trees."""

    def __init__(self, module: Estimator) -> None:
        try:
            self.forest = read_forest(steps_of(module.estimator)[-1])
        except (AttributeError, KeyError) as error:
            raise UnreadableError(
                f"this release of the library stores its trees in another form ({error})"
            ) from None
        super().__init__(module)

    def _features(self, x: Array) -> Array:
        return self.forest.values(self.preprocessing.encode(self.given(x)))

    def prepare(self, feasible: FeasibleBatch) -> Callable[[AllowedRows], SampleProgram]:
        x = _origins(feasible)
        rest = self._as_scores(self.forest.real_scores(self.given(x)))
        rest -= self.forest.sums(self._features(x))
        if not self.regresses:  # only the differences of class scores count
            rest -= rest[:, :1].copy()
        start = rest[0] if self.forest.is_boosted else np.zeros_like(rest[0])
        if not (np.abs(rest - start) <= self.forest.score_error).all():
            raise UnreadableError(MISREAD)
        cells = find_cells(self.forest, self.preprocessing, feasible, self._features)
        splits = Splits(self.forest, self.preprocessing, cells)
        return lambda allowed: ReachableLeaves(splits, allowed, start)


def is_linear(estimator: Any) -> bool:
    """Return whether a fitted pipeline ends in a linear classifier or regressor."""
    last = steps_of(estimator)[-1]
    is_linear_svc = kind_of(last) == "SVC" and last.kernel == "linear" and len(last.classes_) == 2
    return is_linear_svc or kind_of(last) in (*LINEAR_CLASSIFIERS, *LINEAR_REGRESSORS)


class LinearEstimator(ReadEstimator):
    """A linear model. Behind steps that act on each column alone, its scores are additive."""

    def __init__(self, module: Estimator) -> None:
        super().__init__(module)
        classifier = self.preprocessing.classifier
        weights = np.atleast_2d(dense(classifier.coef_)).T
        self.weights = self._as_scores(weights, constant=0.0)
        self.bias = self._as_scores(np.broadcast_to(classifier.intercept_, (1, weights.shape[1])))
        self._sources = np.array([feature.column for feature in self.preprocessing.features])
        self._forms: dict[int, list[Form]] = {}
        for feature in self.preprocessing.features:
            self._forms.setdefault(feature.column, []).append(feature.form)

    def prepare(self, feasible: FeasibleBatch) -> Callable[[AllowedRows], SampleProgram]:
        x = _origins(feasible)
        given = self.given(x)
        last = self.preprocessing.classifier
        real = self._as_scores((last.predict if self.regresses else last.decision_function)(given))
        features = dense(given)
        errors = np.abs(features @ self.weights + self.bias - real)
        if not (errors <= _rounding_error(features, self.weights, self.bias, x.dtype)).all():
            raise UnreadableError(MISREAD)
        return self._program

    def _program(self, allowed: AllowedRows) -> SampleProgram:
        columns = [column for column in allowed.movable.tolist() if column in self._forms]
        values = {column: self._values(column, allowed) for column in columns}
        rows = np.vstack([allowed.origin, pack(values, allowed.origin)])
        features = dense(self.given(rows))
        model = AdditiveModel(features[0] @ self.weights + self.bias[0])
        for column, own in values.items():
            mine = self._sources == column
            adds = (features[1 : len(own) + 1, mine] - features[0, mine]) @ self.weights[mine]
            if self._is_straight(column) and not allowed.is_category[column]:
                model.slopes[column] = (adds[1] - adds[0]) / (float(own[1]) - float(own[0]))
            else:
                model.tables[column] = own, adds
        error = _rounding_error(features, self.weights, self.bias, rows.dtype)
        return _LinearProgram(model, allowed, error)

    def _is_straight(self, column: int) -> bool:
        has_jumps = bool(self.preprocessing.knots.get(column))
        return not has_jumps and set(self._forms[column]) <= {Form.UNCHANGED, Form.AFFINE}

    def _values(self, column: int, allowed: AllowedRows) -> Array:
        """Return values of a column whose features tell all that it can do."""
        low, high = allowed.floor[column], allowed.ceiling[column]
        if allowed.is_category[column]:
            return allowed.categories(column)
        if self._is_straight(column):
            return np.array([low, high])
        if allowed.holds_integers[column] and high - low < MOST_LISTED_VALUES:
            return np.arange(low, high + 1, dtype=low.dtype)
        raise UndecidedError


class LinearNetwork(ReadModel):
    """A torch model that is linear in its inputs, however it is written.

    Raises:
        UnreadableError: It is not.
    """

    def __init__(self, model: Model, x: Tensor, *, regresses: bool) -> None:
        self._model, self.regresses = model, regresses
        if (weights := linear_weights(model, x)) is None:
            raise UnreadableError("the network is not linear")
        self.weights = self._as_scores(as_array(weights), constant=0.0)

    def prepare(self, feasible: FeasibleBatch) -> Callable[[AllowedRows], SampleProgram]:
        x = _origins(feasible)
        logits = as_array(self._model.verdicts(torch.from_numpy(x)).logits[0].double())
        biases = self._as_scores(logits) - x @ self.weights
        if not self.regresses:  # only the differences of class scores count
            biases -= biases[:, :1].copy()
        bias = biases[0]
        if not (np.abs(biases - bias) <= _rounding_error(x, self.weights, bias, np.float32)).all():
            raise UnreadableError(MISREAD)
        # The first row's bias has that row's rounding in it.
        return partial(self._program, bias, x[0])

    def _program(self, bias: Array, first: Array, allowed: AllowedRows) -> SampleProgram:
        model = AdditiveModel(allowed.origin @ self.weights + bias)
        for column in allowed.movable.tolist():
            if allowed.is_category[column]:
                values = allowed.categories(column)
                changes = values.astype(float) - float(allowed.origin[column])
                model.tables[column] = values, np.outer(changes, self.weights[column])
            else:
                model.slopes[column] = self.weights[column]
        rows = np.array([first, allowed.floor, allowed.ceiling])
        return _LinearProgram(model, allowed, _rounding_error(rows, self.weights, bias, np.float32))


def _rounding_error(features: Array, weights: Array, bias: Array, dtype: Any) -> float:
    """Return a bound on the rounding error in a difference of two linear scores, near some rows."""
    sizes = np.abs(features).max(0) @ np.abs(weights) + np.abs(bias)
    rounding = max(float(np.finfo(dtype).eps), 1e-12)
    return float(2 * (len(weights) + 8) * rounding * (sizes.max() + 1))


class _LinearProgram:
    def __init__(self, model: AdditiveModel, allowed: AllowedRows, error: float) -> None:
        self.model, self.allowed, self.error = model, allowed, error
        self.highest = model.highest(allowed)

    def examples(self, weights: Array) -> Iterator[tuple[Array, bool]]:
        model, allowed = self.model.mapped(weights), self.allowed
        if len(weights) > 1 or allowed.limits is not None or allowed.feasible.space.slack:
            for candidate in best_rows(model, allowed, -self.error):
                yield candidate.row, False
            return
        # In a plain region, its own oracle has the answer.
        slopes = np.zeros(len(allowed.origin))
        slopes[list(model.slopes)] = [slope[0] for slope in model.slopes.values()]
        direction = allowed.feasible.pull_back(allowed.tensor(slopes))
        vertex = allowed.feasible.region.farthest(direction)
        if model.start[0] + (1 + 10 * SLACK) * float((direction * vertex).sum()) >= -self.error:
            yield as_array(allowed.feasible.inputs(vertex, exact=True)).ravel(), False
            raise UndecidedError


def _origins(feasible: FeasibleBatch) -> Array:
    """Return the clean samples, flat and as the model sees them."""
    return as_array(feasible.inputs(torch.zeros_like(feasible.clean)).flatten(1).to(feasible.clean))
