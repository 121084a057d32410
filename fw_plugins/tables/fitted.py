"""What a fitted scikit-learn model knows of its input columns: their names and categories."""

import copy
import json
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fw_plugins.data.labels import as_name
from fw_plugins.errors import InputError
from fw_plugins.tables.pipelines import (
    ENCODERS,
    Form,
    PipelineSteps,
    codes_of,
    inner_estimators,
    is_present,
    kind_of,
    parts_of_estimator,
    steps_of,
)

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
    """Return the columns that an encoder takes, or that a booster takes as codes."""
    preprocessing = PipelineSteps(estimator)
    inner = map(encoded_columns, inner_estimators(preprocessing.classifier))
    parts = [_booster_codes(preprocessing.classifier), *inner]
    return _by_column(preprocessing, parts) | preprocessing.categories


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
    if "c" in _xgboost_types(classifier):
        return _xgboost_categories(classifier.get_booster())
    return {}


def _booster_codes(classifier: Any) -> Categories:
    """Return the columns of plain numbers that LightGBM or XGBoost takes as categories."""
    codes: dict[int, Iterable[int]] = {}
    if _is_lightgbm(classifier):
        booster = classifier.booster_
        seen = booster.dump_model(num_iteration=1)["feature_infos"]
        for position, name in enumerate(booster.feature_name()):
            # It lists only the common codes, and takes the rare ones alike.
            if listed := [code for code in seen.get(name, {}).get("values", ()) if code >= 0]:
                is_dense = max(listed) < 2 * len(listed)
                codes[position] = range(min(listed), max(listed) + 1) if is_dense else listed
    elif "c" in _xgboost_types(classifier):
        stored = json.loads(classifier.get_booster().save_raw("json"))["learner"][
            "gradient_booster"
        ]
        # XGBoost records no codes but those that go right at some split. All others go one way.
        split = {p: {0} for p, kind in enumerate(_xgboost_types(classifier)) if kind == "c"}
        for tree in stored.get("gbtree", stored)["model"]["trees"]:
            places = (tree[f"categories_{part}"] for part in ("nodes", "segments", "sizes"))
            for node, first, size in zip(*places, strict=True):
                split[tree["split_indices"][node]].update(tree["categories"][first : first + size])
        codes = {position: range(max(own) + 2) for position, own in split.items()}
    typed = booster_categories(classifier)
    return {
        position: tuple(sorted(own)) for position, own in codes.items() if position not in typed
    }


def _xgboost_types(classifier: Any) -> Sequence[str]:
    if not hasattr(classifier, "get_booster"):
        return ()
    return classifier.get_booster().feature_types or ()


def hidden_categories(estimator: Any, rows: Any) -> Categories:
    """Return the columns that reach an encoder or a booster through steps that cannot be read.

    A copy of the model is run, and shows what each of those is given. A column is taken to be
    theirs if each of their categories arrives unchanged when the column holds it.

    Args:
        estimator: A fitted model.
        rows: A pandas table of a few rows, as the model takes them.

    Returns:
        The categories by column. A column that may hold codes for a reader of categories whose own
        input was not found has an empty list.
    """
    import pandas as pd  # the rows are one of its tables

    if _is_read_whole(estimator) or not any(map(_own_categories, _all_parts(estimator))):
        return {}
    twin, given = copy.deepcopy(estimator), dict[int, NDArray[Any]]()
    readers = [part for part in _all_parts(twin) if _own_categories(part)]

    def recording(number: int, method: Any) -> Any:
        def recorded(features: Any, *arguments: Any, **options: Any) -> Any:
            given[number] = np.array(features, object)
            return method(features, *arguments, **options)

        return recorded

    def inputs_for(table: Any) -> dict[int, NDArray[Any]]:
        given.clear()
        with suppress(ValueError, TypeError, KeyError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            twin.predict(table.copy() if feature_names(estimator) else table.to_numpy())
        return dict(given)

    for number, reader in enumerate(readers):
        for name in ("transform", "predict", "predict_proba"):
            if hasattr(reader, name):
                setattr(reader, name, recording(number, getattr(reader, name)))
    found: Categories = {}
    is_lost = False
    for number, features in inputs_for(rows).items():
        for position, values in _own_categories(readers[number]).items():
            sources = []
            for column in range(rows.shape[1]):
                if list(map(as_name, rows.iloc[:, column])) == list(
                    map(as_name, features[:, position])
                ):
                    trial = rows.iloc[[0] * len(values)].reset_index(drop=True)
                    is_typed = rows.dtypes.iloc[column] == "category"
                    trial.isetitem(
                        column, pd.Series(values, dtype="category" if is_typed else None)
                    )
                    arrived = inputs_for(trial).get(number)
                    if arrived is not None and tuple(arrived[:, position]) == values:
                        sources.append(column)
            found |= dict.fromkeys(sources, values)
            is_lost |= not sources
    return dict.fromkeys(range(rows.shape[1]) if is_lost else (), ()) | found


def _all_parts(estimator: Any) -> list[Any]:
    found = {id(estimator): estimator}
    for part in (queue := [estimator]):
        new = {id(inner): inner for inner in parts_of_estimator(part) if id(inner) not in found}
        found |= new
        queue += new.values()
    return list(found.values())


def _own_categories(part: Any) -> Categories:
    """Return the categories of the features that a single encoder or booster takes."""
    if kind_of(part) in ENCODERS:
        lists = (known.tolist() for known in getattr(part, "categories_", ()))
        return dict(enumerate(tuple(filter(is_present, known)) for known in lists))
    is_fitted_booster = kind_of(part).startswith(("LGBM", "XGB")) and part.__sklearn_is_fitted__()
    return _booster_codes(part) | booster_categories(part) if is_fitted_booster else {}


def _is_read_whole(estimator: Any) -> bool:
    """Return whether ``fitted_categories`` can follow every column to the model's last steps."""
    steps = PipelineSteps(estimator)
    inner = inner_estimators(steps.classifier)
    is_plain = bool(kind_of(steps.classifier)) and not kind_of(steps.classifier).startswith(
        "Bagging"
    )
    return steps.obstacle is None and is_plain and all(map(_is_read_whole, inner))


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
