"""Fitted trees and linear models, with the steps before them, as the programs need them.

No answer of a torch model can show that it is linear, since it may bend anywhere. So the operations
of one call are read: if only affine ones touch its input, and no value leaves torch to steer the
code, then every call runs those same operations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fw_plugins.core.devices import HOST
from fw_plugins.models.model import Model
from fw_plugins.models.outputs import parts_of
from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.tables.estimators import Estimator
from fw_plugins.tables.exact.additive import AdditiveModel, best_rows
from fw_plugins.tables.exact.programs import SLACK, Array, UndecidedError
from fw_plugins.tables.exact.rows import AllowedRows
from fw_plugins.tables.exact.trees import ReachableLeaves, Splits, find_cells, pack
from fw_plugins.tables.pipelines import Form, PipelineSteps, UnreadableError, kind_of, steps_of
from fw_plugins.tables.trees import dense, read_forest

COPIES = ("clone", "_to_copy", "alias", "detach")
# These are affine in all their arguments together.
SUMS = (
    *(*COPIES, "add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack", "select", "slice"),
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute"),
)
# These are affine in one argument while the others are constant, and the last two in their first.
PRODUCTS = ("mul", "mm", "mv", "addmm")
QUOTIENTS = ("div", "native_batch_norm")
# By what the model returns, the last operation, which leaves the order of the classes as it is.
HEADS = {"logits": (), "values": (), "shares": ("_softmax", "sigmoid"), "logs": ("_log_softmax",)}
# The ways out of torch that run no operation.
EXITS = ("numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__")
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


def linear_weights(model: Model, x: Tensor) -> Tensor | None:
    """Return the ``[D, C]`` weights of a linear model in float64, or None for any other model.

    A last softmax, or the sigmoid of a single score, is left out.

    Args:
        model: The model.
        x: One of its inputs, as a batch.
    """
    traits = model.traits
    if model.is_compiled or traits.uses_random_numbers or traits.mixes_samples:
        return None
    inputs = torch.cat([x] * traits.fewest_rows)
    with torch.no_grad(), model.lowered(None):
        handed = model.handed_over(inputs)
        with _Exits() as exits, _Tape(handed) as tape:
            returned = model.module(handed)
    scores = parts_of(returned).get(traits.key)
    if exits.any or traits.returns not in HEADS or not tape.follows(scores):
        return None
    if heads := HEADS[traits.returns]:
        operation, arguments, _, result = tape.steps.pop()
        is_single = traits.columns == 1
        if result is not scores or _name(operation) not in heads:
            return None
        if is_single != (_name(operation) == "sigmoid"):  # several sigmoids can tie at 1
            return None
        scores = arguments[0]
    if not all(tape.is_affine(*step) for step in tape.steps):
        return None
    weights: Tensor = torch.autograd.functional.jacobian(
        lambda rows: tape.replay(rows, scores).reshape(len(rows), -1)[0], _in_float64(inputs)
    )
    return weights[:, 0].flatten(1).T


class _Tape(TorchDispatchMode):
    """Records the operations that depend on an input, with their arguments and results."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs = inputs
        self.steps: list[tuple[Any, Any, Any, Any]] = []
        self._followed = {id(inputs)}  # the steps keep the tensors alive, and so their ids apart

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if any(map(self.follows, tree_leaves((args, kwargs)))):
            parts = [part for part in tree_leaves(results) if isinstance(part, Tensor)]
            self.steps.append((func, args, kwargs or {}, parts[0] if parts else None))
            self._followed.update(map(id, parts[:1]))
        return results

    def follows(self, value: object) -> bool:
        """Return whether a value depends on the input."""
        return id(value) in self._followed

    def is_affine(self, operation: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """Return whether a step is affine in the input, and rounds no more than float32 does."""
        name, count = _name(operation), sum(map(self.follows, tree_leaves((args, kwargs))))
        if getattr(result, "dtype", None) not in (torch.float32, torch.float64):
            return False
        if operation._schema.is_mutable and not self.follows(args[0]):
            return False
        if name in QUOTIENTS:
            is_training = name == "native_batch_norm" and args[5]
            is_plain = not is_training and not kwargs.get("rounding_mode")
            return count == 1 and self.follows(args[0]) and is_plain
        return name in SUMS or (name in PRODUCTS and count == 1)

    def replay(self, inputs: Tensor, wanted: object) -> Tensor:
        """Return one of the results for other inputs. The model's own backward pass has no part."""
        values = {id(self.inputs): inputs.clone()}

        def now(tensor: Tensor) -> Tensor:
            return values[id(tensor)] if self.follows(tensor) else _in_float64(tensor)

        for operation, args, kwargs, result in self.steps:
            args, kwargs = tree_map_only(Tensor, now, (args, kwargs))
            if _name(operation) in COPIES:
                is_view = _name(operation) in ("alias", "detach")
                values[id(result)] = args[0] if is_view else args[0].clone()
            else:
                values[id(result)] = tree_leaves(operation(*args, **kwargs))[0]
        return values[id(wanted)]


class _Exits(TorchFunctionMode):
    """Notices whether any tensor's values are read outside torch."""

    any = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.any |= getattr(func, "__name__", "") in EXITS
        return func(*args, **(kwargs or {}))


def _name(operation: Any) -> str:
    return str(operation.overloadpacket.__name__).removesuffix("_")


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(HOST).double()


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
