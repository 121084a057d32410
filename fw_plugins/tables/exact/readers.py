"""Fitted trees and linear models, with the steps before them, as the programs need them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from scipy.sparse import csr_matrix, issparse
from torch import Tensor

from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.tables.estimators import Estimator
from fw_plugins.tables.exact.additive import AdditiveModel, best_rows
from fw_plugins.tables.exact.affine import linear_weights
from fw_plugins.tables.exact.programs import SLACK, Array, UndecidedError
from fw_plugins.tables.exact.rows import AllowedRows
from fw_plugins.tables.exact.trees import ReachableLeaves, Splits, find_cells, pack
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

    def scores(self, rows: Array) -> tuple[Array, float]:
        """Return the scores at some allowed rows as the program has them, and their error."""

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
        """Return the maker of the programs of a batch's samples."""

    @abstractmethod
    def real_scores(self, rows: Array) -> Array:
        """Return the scores that the model's own code gives for flat inputs."""

    def require_same(self, model: Model, rows: Array, scores: Array, errors: Array) -> None:
        """Raise an ``UnreadableError`` unless the user's model answers as it was read.

        Args:
            model: The user's model, whole.
            rows: Allowed rows.
            scores: What the programs make of them.
            errors: By how much each row's scores may be off through rounding.
        """
        misses = self.real_scores(rows) - scores
        answers = as_array(model.verdicts(torch.from_numpy(rows)).real[0].double())
        if self.regresses:
            misses = np.c_[misses, answers - scores[:, 1:]]
        else:  # only the differences of class scores count
            lacks = scores.max(1) - scores[np.arange(len(rows)), answers.argmax(1)]
            misses = np.c_[misses - misses[:, :1], lacks]
        if not (np.abs(misses) <= errors[:, None]).all():
            raise UnreadableError(MISREAD)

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
        except (AttributeError, KeyError, IndexError, ValueError) as error:
            raise UnreadableError(
                f"this release of the library stores its trees in another form ({error})"
            ) from None
        super().__init__(module)

    def _features(self, x: Array) -> Array:
        return self.forest.values(self.preprocessing.encode(self.given(x)))

    def real_scores(self, rows: Array) -> Array:
        return self._as_scores(self.forest.real_scores(self.given(rows)))

    def prepare(self, feasible: FeasibleBatch) -> Callable[[AllowedRows], SampleProgram]:
        x = _origins(feasible)[:1]
        start = (self.real_scores(x) - self.forest.sums(self._features(x)))[0]
        if not self.forest.is_boosted:
            start = np.zeros_like(start)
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
        return self._program

    def real_scores(self, rows: Array) -> Array:
        last = self.preprocessing.classifier
        scores_of = last.predict if self.regresses else last.decision_function
        return self._as_scores(scores_of(self.given(rows)))

    def _program(self, allowed: AllowedRows) -> SampleProgram:
        columns = [column for column in allowed.movable.tolist() if column in self._forms]
        values = {column: self._values(column, allowed) for column in columns}
        rows = np.vstack([allowed.origin, pack(values, allowed.origin)])
        given = self.given(rows)
        # A column of many categories has as many features, of which each row holds only one.
        features = csr_matrix(given if issparse(given) else dense(given), dtype=float)
        model = AdditiveModel((features[:1] @ self.weights)[0] + self.bias[0])
        for column, own in values.items():
            mine = self._sources == column
            sums = features[: len(own) + 1][:, mine] @ self.weights[mine]
            adds = sums[1:] - sums[0]
            if self._is_straight(column) and not allowed.is_category[column]:
                model.slopes[column] = (adds[1] - adds[0]) / (float(own[1]) - float(own[0]))
            else:
                model.tables[column] = own, adds
        error = _rounding_error(dense(abs(features).max(0)), self.weights, self.bias, rows.dtype)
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
        x = _origins(feasible)[:1]
        # This bias has the first row's rounding in it.
        return partial(self._program, (self.real_scores(x) - x @ self.weights)[0], x[0])

    def real_scores(self, rows: Array) -> Array:
        logits = self._model.verdicts(torch.from_numpy(rows)).logits[0]
        return self._as_scores(as_array(logits.double()))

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

    def scores(self, rows: Array) -> tuple[Array, float]:
        return self.model.at(rows, self.allowed.origin), self.error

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
