"""The columns that a classifier was fitted on: their names, and their categories."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fw_plugins.errors import InputError
from fw_plugins.tables.pipelines import Form, PipelineSteps, codes_of, inner_estimators, steps_of

Categories = dict[int, tuple[Any, ...]]
"""For the position of each column of categories, the values that it may take."""


def feature_names(estimator: Any) -> list[str] | None:
    """Return the model's names for its columns, or None if it was fitted without names."""
    names = list(map(str, getattr(steps_of(estimator)[0], "feature_names_in_", ())))
    # Some releases of LightGBM make up names for an array.
    return None if names == [f"Column_{number}" for number in range(len(names))] else names


def fitted_categories(estimator: Any) -> Categories:
    """Return the columns that an encoder or a booster takes as categories, with their values."""
    return encoded_columns(estimator) | typed_columns(estimator)


def encoded_columns(estimator: Any) -> Categories:
    """Return the columns that one of scikit-learn's encoders takes."""
    preprocessing = PipelineSteps(estimator)
    inner = map(encoded_columns, inner_estimators(preprocessing.classifier))
    return _by_column(preprocessing, inner) | preprocessing.categories


def typed_columns(estimator: Any) -> Categories:
    """Return the columns that must reach a booster with pandas' type ``category``."""
    preprocessing = PipelineSteps(estimator)
    if not any(feature.form is Form.UNCHANGED for feature in preprocessing.features):
        return {}
    inner = map(typed_columns, inner_estimators(preprocessing.classifier))
    return _by_column(preprocessing, [booster_categories(preprocessing.classifier), *inner])


def _by_column(preprocessing: PipelineSteps, parts: Iterable[Categories]) -> Categories:
    """Number categories by the pipeline's columns, instead of by the classifier's features."""
    features = preprocessing.features
    return {
        features[position].column: values
        for part in parts
        for position, values in part.items()
        if position < len(features) and features[position].form is Form.UNCHANGED
    }


def booster_categories(classifier: Any) -> Categories:
    """Return the ``category`` columns that LightGBM or XGBoost was fitted on.

    Raises:
        InputError: The booster has not recorded enough to tell.
    """
    if _is_lightgbm(classifier):
        return _lightgbm_categories(classifier.booster_)
    if hasattr(classifier, "get_booster") and "c" in (classifier.get_booster().feature_types or ()):
        return _xgboost_categories(classifier.get_booster())
    return {}


def as_categories(numbers: NDArray[Any], categories: Sequence[Any]) -> Any:
    """Return a ``category`` column, from the numbers that stand for it as ``codes_of`` says.

    A number that stands for no category gives an empty cell.
    """
    import pandas as pd  # the classifier was fitted on one of its tables

    codes = pd.Index(np.array(codes_of(categories), numbers.dtype)).get_indexer(numbers)
    return pd.Categorical.from_codes(codes, list(categories))


def _is_lightgbm(step: object) -> bool:
    return hasattr(getattr(step, "booster_", None), "pandas_categorical")


def _lightgbm_categories(booster: Any) -> Categories:
    """LightGBM keeps a list for each ``category`` column, but not the columns' positions."""
    lists = list(map(tuple, booster.pandas_categorical or ()))
    if not lists:
        return {}
    ranges = booster.dump_model(num_iteration=1)["feature_infos"]
    names = booster.feature_name()
    declared = booster.params.get("categorical_column", ())

    def fits(position: int, categories: Sequence[Any]) -> bool:
        """Whether the values that LightGBM saw in a column can be these categories' indices."""
        seen = ranges.get(names[position], {"min_value": 0, "max_value": 0})
        return {seen["min_value"], seen["max_value"]} <= set(range(-1, len(categories)))

    if len(declared) == len(lists) and all(map(fits, declared, lists)):
        return dict(zip(declared, lists, strict=True))

    # An ordered column is not declared. The lists are in the columns' order, so their places are
    # certain if matching from the left and from the right gives the same.
    def match(positions: range, wanted: list[tuple[Any, ...]]) -> list[int]:
        left = iter(positions)
        return [next((p for p in left if fits(p, categories)), -1) for categories in wanted]

    positions = match(range(len(names)), lists)
    if -1 in positions or positions != match(range(len(names))[::-1], lists[::-1])[::-1]:
        raise InputError(
            "LightGBM has not recorded which columns were its ordered categories. Fit it on their "
            "codes, as in frame[name].cat.codes, or on unordered categories."
        )
    return dict(zip(positions, lists, strict=True))


def _xgboost_categories(booster: Any) -> Categories:
    stored = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    if "cats" not in stored.get("gbtree", stored)["model"] and booster.feature_names:
        raise InputError(
            "This XGBoost model has not recorded its categories. Fit it with XGBoost 3.1 or later."
        )
    known = booster.get_categories(export_to_arrow=True).to_arrow() if booster.feature_names else ()
    return {
        position: tuple(values.to_pylist())
        for position, (_, values) in enumerate(known or ())
        if values is not None
    }
