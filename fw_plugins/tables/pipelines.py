"""The steps of a fitted scikit-learn model, and what they do to each input column.

No step of a pipeline is reimplemented here. It is enough to know which column each of the
classifier's features comes from, and between which values of that column the feature is monotone.
The pipeline's own ``transform`` then gives every value, to the last bit.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from numbers import Real
from typing import Any

import numpy as np

SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
MONOTONE_STEPS = (*SCALERS, "PowerTransformer", "QuantileTransformer", "Binarizer")
ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
MONOTONE_FUNCTIONS = (
    *(np.exp, np.expm1, np.cbrt, np.tanh, np.arctan, np.arcsinh, np.negative),
    *(np.floor, np.ceil, np.rint, np.round, np.trunc, np.sign),
)
# Each of these is monotone, or undefined, on either side of one value.
FUNCTIONS_WITH_A_KNOT: dict[Any, float] = {
    **dict.fromkeys((np.log, np.log2, np.log10, np.sqrt, np.abs, np.square), 0.0),
    np.log1p: -1.0,
}


class UnreadableError(Exception):
    """A model cannot be solved exactly. The message is a clause that can follow "because"."""


class Form(Enum):
    """How a feature depends on its column."""

    UNCHANGED = auto()
    AFFINE = auto()
    MONOTONE = auto()
    PIECEWISE = auto()
    """Between two of the column's knots it is monotone, or undefined."""
    STEPS = auto()
    """Between two of the column's knots it changes at most once, and so does any function of it."""


@dataclass(frozen=True)
class Feature:
    """A value inside a pipeline that depends on one input column."""

    column: int
    form: Form = Form.UNCHANGED


def kind_of(step: object) -> str:
    """Return the name of a library's class, or "" for a user's, which may override anything."""
    library = type(step).__module__.partition(".")[0]
    return type(step).__name__ if library in ("sklearn", "lightgbm", "xgboost") else ""


def steps_of(estimator: Any) -> list[Any]:
    """Return what a prediction runs, in order, with the classifier last."""
    if kind_of(estimator) in SEARCHES:
        return steps_of(estimator.best_estimator_)
    if kind_of(estimator) == "FrozenEstimator":
        return steps_of(estimator.estimator)
    if kind_of(estimator) != "Pipeline":
        return [estimator]
    *transformers, last = (step for _, step in estimator.steps)
    return [step for step in transformers if not _is_skipped(step)] + steps_of(last)


def inner_estimators(classifier: Any) -> list[Any]:
    """Return the fitted models to which a wrapper, such as a calibration or a vote, hands rows."""
    kind = kind_of(classifier)
    if kind == "CalibratedClassifierCV":
        return [fold.estimator for fold in classifier.calibrated_classifiers_]
    if kind in ("TunedThresholdClassifierCV", "FixedThresholdClassifier"):
        return [getattr(classifier, "estimator_", classifier.estimator)]
    if kind.startswith(("Voting", "Stacking", "OneVsRest", "MultiOutput")):
        return list(classifier.estimators_)
    if kind == "TransformedTargetRegressor":
        return [classifier.regressor_]
    return []


def parts_of_estimator(estimator: Any) -> list[Any]:
    """Return the estimators that one of any class keeps in its attributes, or in lists there."""

    def among(values: Iterable[Any], depth: int) -> Iterator[Any]:
        for value in values:
            if hasattr(value, "fit") and not isinstance(value, type):
                yield value
            elif depth and isinstance(value, list | tuple | dict):
                yield from among(value.values() if isinstance(value, dict) else value, depth - 1)
            elif isinstance(value, np.ndarray) and value.dtype == object:
                yield from among(value.flat[:1], 0)  # boosting's trees, which are all alike
            elif depth and kind_of(value):  # such as a fold of a calibration
                yield from among(getattr(value, "__dict__", {}).values(), 0)

    return list(among(getattr(estimator, "__dict__", {}).values(), 2))


class PipelineSteps:
    """The steps before a classifier, and what they do to each column.

    Args:
        estimator: A fitted classifier, pipeline, or search over either.

    Attributes:
        classifier: The last step.
        features: The source of each feature that the classifier reads.
        knots: For each column, the values at which a feature may jump or turn.
        categories: For each column that an encoder takes, the values that it was fitted on.
        needs_whole_rows: An imputer fills empty cells from the other columns.
        obstacle: Why ``features`` and ``knots`` do not tell the whole story, or None.
    """

    def __init__(self, estimator: Any) -> None:
        *self._steps, self.classifier = steps_of(estimator)
        self.knots: dict[int, set[float]] = defaultdict(set)
        self.categories: dict[int, tuple[Any, ...]] = {}
        self.needs_whole_rows = False
        self.obstacle: str | None = None

        # Trees and histogram boosting keep an encoder of their own for categories.
        self._encoder = None
        if kind_of(self.classifier):
            self._encoder = getattr(self.classifier, "_preprocessor", None)
        first = [*self._steps, self.classifier][0]
        columns = [Feature(column) for column in range(getattr(first, "n_features_in_", 0))]
        width = getattr(self.classifier, "n_features_in_", 0)
        self.features = self._follow([*self._steps, self._encoder], columns, width)
        if self._encoder is not None and not hasattr(self.classifier, "_predictors"):
            # Unlike histogram boosting, trees put the encoded columns back in their places.
            order = np.argsort(~self.classifier.is_categorical_, kind="stable")
            self.features = [self.features[place] for place in np.argsort(order)]

    def transform(self, rows: Any) -> Any:
        """Return what the classifier is given for these rows."""
        for step in self._steps:
            rows = step.transform(rows)
        return rows

    def encode(self, given: Any) -> Any:
        """Return ``features``, from what the classifier is given."""
        if self._encoder is None:
            return given
        return self.classifier._preprocess_X(given, reset=False)

    def _follow(self, steps: Sequence[Any], features: list[Feature], width: int) -> list[Feature]:
        """Follow steps that give ``width`` features. Past an obstacle, those have no column."""
        try:
            features = self._chain(steps, features)
            if len(features) == width:
                return features
            self.obstacle = self.obstacle or "a step of the pipeline drops or adds columns"
        except UnreadableError as error:
            self.obstacle = self.obstacle or str(error)
        return [Feature(-1, Form.STEPS)] * width

    def _chain(self, steps: Iterable[Any], features: list[Feature]) -> list[Feature]:
        for step in steps:
            if _is_skipped(step):
                continue
            if getattr(step, "n_features_in_", len(features)) != len(features):
                raise UnreadableError("a step of the pipeline drops or adds columns")
            features = self._through(step, features)
        return features

    def _through(self, step: Any, features: list[Feature]) -> list[Feature]:
        kind = kind_of(step)
        if kind == "Pipeline":
            return self._chain((inner for _, inner in step.steps), features)
        if kind == "ColumnTransformer":
            return self._through_columns(step, features)
        if kind == "FeatureUnion":
            parts = [part for _, part in step.transformer_list if part != "drop"]
            joined = [feature for part in parts for feature in self._chain([part], features)]
            return list(map(_rescaled, joined)) if step.transformer_weights else joined
        if kind in SCALERS and not getattr(step, "clip", False):
            return list(map(_rescaled, features))
        if kind in MONOTONE_STEPS:
            return list(map(_bent, features))
        if kind == "FunctionTransformer":
            return self._through_function(step, features)
        if kind in ("SimpleImputer", "KNNImputer", "IterativeImputer", "MissingIndicator"):
            return self._through_imputer(step, features)
        if kind in ENCODERS:
            return self._through_encoder(step, features)
        if kind == "KBinsDiscretizer":
            return self._through_bins(step, features)
        if kind and hasattr(step, "get_support"):
            return [features[index] for index in step.get_support(indices=True)]
        raise UnreadableError(
            f"the step {type(step).__name__} is not known to act on each column alone"
        )

    def _through_columns(self, step: Any, features: list[Feature]) -> list[Feature]:
        joined = []
        for name, part, _ in step.transformers_:
            given = step.output_indices_[name]
            if given.stop > given.start:
                taken = [features[index] for index in step._transformer_to_input_indices[name]]
                joined += self._follow([part], taken, given.stop - given.start)
        return list(map(_rescaled, joined)) if step.transformer_weights else joined

    def _through_function(self, step: Any, features: list[Feature]) -> list[Feature]:
        from sklearn.utils import check_array  # the step is one of scikit-learn's

        function = step.func
        if function is None or getattr(function, "func", function) is check_array:
            return features
        if function in MONOTONE_FUNCTIONS and not step.kw_args:
            return list(map(_bent, features))
        if isinstance(function, np.ufunc) and function in FUNCTIONS_WITH_A_KNOT:
            knot = [FUNCTIONS_WITH_A_KNOT[function]]
            return [self._cut(step, feature, knot, Form.PIECEWISE) for feature in features]
        name = getattr(function, "__name__", type(function).__name__)
        raise UnreadableError(f"the function {name} is not known to act on each column alone")

    def _through_imputer(self, step: Any, features: list[Feature]) -> list[Feature]:
        kind, marker = kind_of(step), step.missing_values
        has_marker = isinstance(marker, Real) and not np.isnan(float(marker))
        if kind in ("KNNImputer", "IterativeImputer"):
            if has_marker or any(f.form in (Form.PIECEWISE, Form.STEPS) for f in features):
                raise UnreadableError(f"the step {kind} fills a cell from the other columns")
            self.needs_whole_rows = True
        if has_marker:
            features = [self._cut(step, f, [marker], Form.UNCHANGED) for f in features]

        indicator = step if kind == "MissingIndicator" else step.indicator_
        marked = [] if indicator is None else indicator.features_
        flags = [replace(features[index], form=Form.STEPS) for index in marked]
        if kind == "MissingIndicator":
            return flags
        if kind == "SimpleImputer":  # it drops a column that was empty throughout
            fills = zip(features, step.statistics_, strict=True)
            features = [feature for feature, fill in fills if fill == fill]
        return features + flags

    def _through_encoder(self, step: Any, features: list[Feature]) -> list[Feature]:
        widths = [1] * len(features)
        if kind_of(step) == "OneHotEncoder":
            widths = step._n_features_outs
        elif getattr(step, "target_type_", None) == "multiclass":
            widths = [len(step.classes_)] * len(features)
        encoded = []
        for feature, known, width in zip(features, step.categories_, widths, strict=True):
            values = tuple(value for value in known.tolist() if is_present(value))
            if feature.form is Form.UNCHANGED:
                self.categories.setdefault(feature.column, values)
            encoded += [self._cut(step, feature, codes_of(values), Form.STEPS)] * width
        return encoded

    def _through_bins(self, step: Any, features: list[Feature]) -> list[Feature]:
        binned = []
        for feature, edges in zip(features, step.bin_edges_, strict=True):
            if step.encode == "ordinal" and feature.form is not Form.UNCHANGED:
                binned.append(_bent(feature))
                continue
            edges = np.nan_to_num(edges)
            centres = edges[1:] / 2 + edges[:-1] / 2
            width = 1 if step.encode == "ordinal" else len(centres)
            binned += [self._cut(step, feature, centres, Form.STEPS)] * width
        return binned

    def _cut(self, step: Any, feature: Feature, knots: Iterable[float], form: Form) -> Feature:
        """Return the output of a step that jumps or turns at ``knots`` of its input."""
        if feature.form is Form.STEPS:
            return feature
        if feature.form is not Form.UNCHANGED:
            raise UnreadableError(
                f"the step {type(step).__name__} jumps at values that an earlier step has moved"
            )
        self.knots[feature.column].update(map(float, knots))
        return replace(feature, form=form)


def are_numbers(categories: Sequence[Any]) -> bool:
    """Return whether each of a column's categories is a number."""
    return all(isinstance(category, Real) for category in categories)


def codes_of(categories: Sequence[Any]) -> list[float]:
    """Return the number that stands for each category: numbers themselves, or else the index."""
    return list(map(float, categories if are_numbers(categories) else range(len(categories))))


def _rescaled(feature: Feature) -> Feature:
    return replace(feature, form=Form.AFFINE) if feature.form is Form.UNCHANGED else feature


def _bent(feature: Feature) -> Feature:
    is_straight = feature.form in (Form.UNCHANGED, Form.AFFINE)
    return replace(feature, form=Form.MONOTONE) if is_straight else feature


def _is_skipped(step: object) -> bool:
    return step is None or (isinstance(step, str) and step == "passthrough")


def is_present(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and np.isnan(value))
