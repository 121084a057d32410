"""Reads the trees of scikit-learn, LightGBM and XGBoost into one form."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fw_plugins.tables.fitted import booster_categories
from fw_plugins.tables.pipelines import (
    UnreadableError,
    kind_of,
    parts_of_estimator,
    steps_of,
)

# LightGBM takes any value up to this size for zero.
LIGHTGBM_ZERO = float(np.float32(1e-35))
# The objectives under which the class with the highest sum of leaves is the prediction.
LIGHTGBM_OBJECTIVES = ("binary", "cross_entropy", "multiclass", "multiclassova")
XGBOOST_OBJECTIVES = ("binary:logistic", "multi:softprob", "multi:softmax")
# Those under which a regressor predicts the sum itself.
LIGHTGBM_LOSSES = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")
XGBOOST_LOSSES = (
    *("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror"),
    *("reg:quantileerror", "reg:squaredlogerror"),
)
# How scikit-learn marks a node that tests a set of categories. Higher marks stand for hashes.
SET_SPLIT = 1


@dataclass(frozen=True)
class Tree:
    """A decision tree, as arrays with a row for each node. The root is node 0.

    Attributes:
        left: The left child, or -1 for a leaf.
        right: The right child.
        feature: The feature that the node tests.
        threshold: Values up to and including it go left.
        missing_left: Whether NaN goes left.
        scores: What a leaf adds to each class's score, ``[nodes, classes]``.
        categories: For the nodes that test a category instead, the codes that go left.
        zero_is_missing: The nodes that treat zero as they treat NaN.
    """

    left: list[int]
    right: list[int]
    feature: list[int]
    threshold: NDArray[np.float64]
    missing_left: NDArray[np.bool_]
    scores: NDArray[np.float64]
    categories: dict[int, list[int]] = field(default_factory=dict)
    zero_is_missing: frozenset[int] = frozenset()

    def goes_left(self, node: int, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return which values of the node's feature go to its left child."""
        if node in self.categories:
            left = np.isin(np.floor(values), self.categories[node])
        else:
            left = values <= self.threshold[node]
        missing = np.isnan(values)
        if node in self.zero_is_missing:
            missing |= values == 0
        return np.where(missing, self.missing_left[node], left)


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves add up to a score for each class. The highest score is the prediction.

    A regressor's values follow a first score to which no leaf adds.

    Attributes:
        trees: The trees.
        values: Converts features into the array that the trees compare, as the library does.
        real_scores: The library's own sums, for what the classifier is given. They serve to check
            this reading of the trees.
        is_boosted: The sums start from a constant.
        rounding: The relative error of one of the library's additions.
        markers: Values that the library may treat as missing.
    """

    trees: list[Tree]
    values: Callable[[Any], NDArray[np.float64]]
    real_scores: Callable[[Any], NDArray[Any]]
    is_boosted: bool = True
    rounding: float = float(np.finfo(np.float64).eps)
    markers: tuple[float, ...] = ()

    def sums(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the sum of the leaves that each row of ``values`` reaches, ``[rows, classes]``."""
        total = np.zeros((len(values), self.trees[0].scores.shape[1]))
        for tree in self.trees:
            waiting = [(0, np.arange(len(values)))]
            for node, rows in waiting:
                if tree.left[node] < 0:
                    total[rows] += tree.scores[node]
                elif len(rows):
                    left = tree.goes_left(node, values[rows, tree.feature[node]])
                    waiting += [(tree.left[node], rows[left]), (tree.right[node], rows[~left])]
        return total

    @cached_property
    def cuts(self) -> dict[int, NDArray[np.float64]]:
        """For each tested feature, sorted values such that no tree tells ``(a, b]`` apart."""
        cuts: dict[int, set[float]] = {}
        for tree in self.trees:
            for node in np.flatnonzero(np.array(tree.left) >= 0).tolist():
                own = cuts.setdefault(tree.feature[node], set())
                if node in tree.categories:
                    ends = [end for code in tree.categories[node] for end in (code, code + 1)]
                    own.update(np.nextafter(ends, -np.inf))
                else:
                    own.add(tree.threshold[node])
        around_markers = {*self.markers, *np.nextafter(self.markers, -np.inf)}
        return {feature: np.array(sorted(own | around_markers)) for feature, own in cuts.items()}

    @cached_property
    def score_error(self) -> float:
        """A bound on the rounding error in the library's difference of two scores."""
        largest = sum(float(np.abs(tree.scores).max()) for tree in self.trees)
        return 2 * self.rounding * (len(self.trees) + 4) * (largest + 4)


def holds_trees(estimator: Any) -> bool:
    """Return whether a classifier decides by trees, be they readable or not."""
    last = steps_of(estimator)[-1]
    if hasattr(last, "get_booster"):
        return bool(last.get_params().get("booster") != "gblinear")
    if any(hasattr(last, name) for name in ("tree_", "_predictors", "booster_", "tree_count_")):
        return True
    return any(map(holds_trees, parts_of_estimator(last)))


def read_forest(classifier: Any) -> Forest:
    """Read the trees of a fitted classifier or regressor.

    Raises:
        UnreadableError: The prediction is not the highest sum of leaves, or the kind is unknown.
    """
    if (reader := READERS.get(kind_of(classifier))) is None:
        raise UnreadableError(f"the trees lie inside a {type(classifier).__name__}")
    return reader(classifier)


def _read_vote(model: Any) -> Forest:
    """Read a single tree, or a forest or bag that averages its trees' probabilities."""
    members = getattr(model, "estimators_", [model])
    subsets = getattr(model, "estimators_features_", None)
    trees = []
    for number, member in enumerate(members):
        shares = _class_shares(member)
        if subsets is None:
            trees.append(_sklearn_tree(member, shares))
            continue
        # A member of a bag knows only the features and classes that it drew.
        tree = _sklearn_tree(member, shares @ np.eye(model.n_classes_)[member.classes_])
        trees.append(replace(tree, feature=subsets[number][np.maximum(tree.feature, 0)].tolist()))
    return Forest(
        trees, _as_float32, lambda rows: model.predict_proba(rows) * len(trees), is_boosted=False
    )


def _read_mean(model: Any) -> Forest:
    """Read a single regression tree, or a forest that averages its trees' values."""
    members = getattr(model, "estimators_", [model])
    values = (member.tree_.value[..., 0] / len(members) for member in members)
    trees = [
        _sklearn_tree(member, np.pad(own, ((0, 0), (1, 0))))
        for member, own in zip(members, values, strict=True)
    ]
    return Forest(trees, _as_float32, model.predict)


def _read_adaboost(model: Any) -> Forest:
    count = len(model.classes_)
    votes = np.where(np.eye(count), 1, -1 / (count - 1)) / model.estimator_weights_.sum()
    trees = [
        _sklearn_tree(member, weight * votes[_class_shares(member).argmax(1)])
        for member, weight in zip(model.estimators_, model.estimator_weights_, strict=False)
    ]
    return Forest(trees, _as_float32, model.decision_function)


def _read_gradient_boosting(model: Any) -> Forest:
    if model.init not in (None, "zero"):
        raise UnreadableError("the boosting starts from another model's scores")
    trees = [
        _sklearn_tree(member, member.tree_.value[:, 0] * model.learning_rate * own)
        for members in model.estimators_
        for member, own in zip(members, _class_units(model, len(members)), strict=True)
    ]
    return Forest(trees, _as_float32, getattr(model, "decision_function", model.predict))


def _read_histogram_boosting(model: Any) -> Forest:
    def read(member: Any, own: NDArray[np.float64]) -> Tree:
        nodes, categories = member.nodes, {}
        for node in np.flatnonzero(nodes["is_categorical"]).tolist():
            categories[node] = _set_bits(member.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        return Tree(
            left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)).tolist(),
            right=nodes["right"].tolist(),
            feature=nodes["feature_idx"].tolist(),
            threshold=nodes["num_threshold"],
            missing_left=nodes["missing_go_to_left"].astype(bool),
            scores=nodes["value"][:, None] * own,
            categories=categories,
        )

    trees = [
        read(member, own)
        for members in model._predictors
        for member, own in zip(members, _class_units(model, len(members)), strict=True)
    ]
    if hasattr(model, "classes_"):
        return Forest(trees, dense, model.decision_function)
    if model.loss not in ("squared_error", "absolute_error", "quantile"):
        raise UnreadableError(f"under the loss {model.loss}, a prediction is no sum of leaves")
    return Forest(trees, dense, model.predict)


def _read_lightgbm(model: Any) -> Forest:
    stored = model.booster_.dump_model()  # up to the best iteration, as predict() goes
    regresses = not hasattr(model, "classes_")
    objective = stored.get("objective", "custom").split()[0]
    _require_objective(objective, LIGHTGBM_LOSSES if regresses else LIGHTGBM_OBJECTIVES)
    units = _class_units(model, stored["num_tree_per_iteration"])
    if regresses and stored["average_output"]:
        units /= len(stored["tree_info"])
    trees = [
        _lightgbm_tree(member["tree_structure"], units[number % len(units)])
        for number, member in enumerate(stored["tree_info"])
    ]
    coded = list({tree.feature[node] for tree in trees for node in tree.categories})
    categories = list(map(tuple, stored["pandas_categorical"] or ()))

    def values(features: Any) -> NDArray[np.float64]:
        features = _with_codes(features, categories)
        # LightGBM computes in float64 only if the array, or some column of the table, needs that.
        is_wide = hasattr(features, "iloc") or features.dtype == np.float64
        array = dense(features) if is_wide else _as_float32(features)
        array[np.abs(array) <= LIGHTGBM_ZERO] = 0
        array[:, coded] = np.trunc(array[:, coded])
        return array

    return Forest(trees, values, partial(model.predict, raw_score=not regresses), markers=(0.0,))


def _lightgbm_tree(root: dict[str, Any], own: NDArray[np.float64]) -> Tree:
    nodes, left = [root], []
    for node in nodes:  # breadth first, so that the right child follows the left one
        left.append(len(nodes) if "left_child" in node else -1)
        nodes += [node[side] for side in ("left_child", "right_child") if side in node]
    if any(node.get("leaf_coeff") for node in nodes):
        raise UnreadableError("the leaves hold linear models")

    threshold, missing_left = np.zeros(len(nodes)), np.zeros(len(nodes), bool)
    categories = {}
    for number, node in enumerate(nodes):
        if node.get("decision_type") == "==":
            categories[number] = list(map(int, str(node["threshold"]).split("||")))
        elif "threshold" in node:
            threshold[number] = node["threshold"]
            reads_nan_as_zero = node["missing_type"] == "None"
            missing_left[number] = (
                node["threshold"] >= 0 if reads_nan_as_zero else node["default_left"]
            )
    zero_is_missing = {n for n, node in enumerate(nodes) if node.get("missing_type") == "Zero"}
    return Tree(
        left=left,
        right=[child + 1 for child in left],
        feature=[node.get("split_feature", 0) for node in nodes],
        threshold=threshold,
        missing_left=missing_left,
        scores=np.array([[node.get("leaf_value", 0.0)] for node in nodes]) * own,
        categories=categories,
        zero_is_missing=frozenset(zero_is_missing - set(categories)),
    )


def _read_xgboost(model: Any) -> Forest:
    learner = json.loads(model.get_booster().save_raw("json"))["learner"]
    known = XGBOOST_OBJECTIVES if hasattr(model, "classes_") else XGBOOST_LOSSES
    _require_objective(learner["objective"]["name"], known)
    booster = learner["gradient_booster"]
    stored = booster.get("gbtree", booster)["model"]
    count = len(stored["trees"])
    if hasattr(model, "best_iteration"):  # predict() stops there
        count = stored["iteration_indptr"][model.best_iteration + 1]
    units = _class_units(model, max(stored["tree_info"]) + 1)
    weights = booster.get("weight_drop") or stored.get("weight_drop") or [1.0] * count
    trees = [
        _xgboost_tree(stored["trees"][n], weights[n] * units[stored["tree_info"][n]])
        for n in range(count)
    ]
    marker = float(np.float32(np.nan if model.missing is None else model.missing))
    categories = list(booster_categories(model).values())

    def values(features: Any) -> NDArray[np.float64]:
        array = _as_float32(_with_codes(features, categories))
        if hasattr(features, "tocoo"):  # what a sparse matrix does not store is missing, not zero
            cells, is_stored = features.tocoo(), np.zeros(array.shape, bool)
            is_stored[cells.row, cells.col] = True
            array[~is_stored] = np.nan
        return np.where(array == marker, np.nan, array)

    return Forest(
        trees,
        values,
        partial(model.predict, output_margin=True),
        rounding=float(np.finfo(np.float32).eps),
        markers=(0.0,) if np.isnan(marker) else (0.0, marker),
    )


def _xgboost_tree(stored: dict[str, Any], own: NDArray[np.float64]) -> Tree:
    if int(stored["tree_param"]["size_leaf_vector"]) > 1:
        raise UnreadableError("each leaf holds the scores of all classes")
    left, right = list(stored["left_children"]), list(stored["right_children"])
    missing_left = np.array(stored["default_left"], bool)
    conditions = np.array(stored["split_conditions"], np.float32)  # a leaf's is its value
    categories = {}
    for node, first, size in zip(
        *(stored[f"categories_{part}"] for part in ("nodes", "segments", "sizes")), strict=True
    ):
        # XGBoost lists the categories that go right, so the children change places.
        categories[node] = stored["categories"][first : first + size]
        left[node], right[node] = right[node], left[node]
        missing_left[node] = not missing_left[node]
    return Tree(
        left=left,
        right=right,
        feature=stored["split_indices"],
        # XGBoost tests `value < condition`, in float32.
        threshold=np.nextafter(conditions, np.float32(-np.inf)).astype(np.float64),
        missing_left=missing_left,
        scores=np.where(np.array(left) < 0, conditions, 0)[:, None] * own,
        categories=categories,
    )


def _sklearn_tree(member: Any, scores: NDArray[np.float64]) -> Tree:
    nodes, categories = member.tree_, {}
    for node in np.flatnonzero(getattr(nodes, "split_kind", np.zeros(0)) > 0).tolist():
        if nodes.split_kind[node] != SET_SPLIT:
            raise UnreadableError("the trees split categories by a hash")
        categories[node] = _set_bits(nodes.__getstate__()["nodes"]["left_cat_bitset"][node])
    return Tree(
        categories=categories,
        left=nodes.children_left.tolist(),
        right=nodes.children_right.tolist(),
        feature=nodes.feature.tolist(),
        threshold=nodes.threshold,
        missing_left=nodes.missing_go_to_left.astype(bool),
        scores=scores,
    )


def _set_bits(words: NDArray[Any]) -> list[int]:
    """Return the members of a set that scikit-learn stores with a bit for each."""
    bits = np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def _class_shares(member: Any) -> NDArray[np.float64]:
    if kind_of(member) not in ("DecisionTreeClassifier", "ExtraTreeClassifier"):
        raise UnreadableError(f"the trees lie inside a {type(member).__name__}")
    shares: NDArray[np.float64] = member.tree_.value[:, 0]
    return shares


def _class_units(model: Any, per_round: int) -> NDArray[np.float64]:
    """Boosting grows a tree for each class in a round, or for two classes only the second's.

    A regressor's values begin in the second place too.
    """
    return np.eye(len(model.classes_) if hasattr(model, "classes_") else 1 + per_round)[-per_round:]


def _require_objective(objective: str, known: tuple[str, ...]) -> None:
    if objective not in known:
        raise UnreadableError(f"the objective {objective} may not predict the sum of the leaves")


def _with_codes(features: Any, categories: list[tuple[Any, ...]]) -> Any:
    """Replace a table's ``category`` columns by their indices among the fitted categories."""
    types = getattr(features, "dtypes", ())
    positions = [position for position, dtype in enumerate(types) if dtype == "category"]
    features = features.copy() if positions else features
    for position, known in zip(positions, categories, strict=False):
        codes = features.iloc[:, position].cat.set_categories(list(known)).cat.codes
        features.isetitem(position, codes.where(codes >= 0))
    return features


def dense(features: Any) -> NDArray[np.float64]:
    """Return an array, a table or a sparse matrix as a new array."""
    if hasattr(features, "iloc"):  # whose empty cells may be pandas.NA
        features = features.astype(np.float64)
    return np.array(features.toarray() if hasattr(features, "toarray") else features, np.float64)


def _as_float32(features: Any) -> NDArray[np.float64]:
    return dense(features).astype(np.float32).astype(np.float64)


READERS: dict[str, Callable[[Any], Forest]] = {
    "DecisionTreeClassifier": _read_vote,
    "ExtraTreeClassifier": _read_vote,
    "RandomForestClassifier": _read_vote,
    "ExtraTreesClassifier": _read_vote,
    "BaggingClassifier": _read_vote,
    "AdaBoostClassifier": _read_adaboost,
    "GradientBoostingClassifier": _read_gradient_boosting,
    "HistGradientBoostingClassifier": _read_histogram_boosting,
    "LGBMClassifier": _read_lightgbm,
    "XGBClassifier": _read_xgboost,
    "XGBRFClassifier": _read_xgboost,
    "DecisionTreeRegressor": _read_mean,
    "ExtraTreeRegressor": _read_mean,
    "RandomForestRegressor": _read_mean,
    "ExtraTreesRegressor": _read_mean,
    "GradientBoostingRegressor": _read_gradient_boosting,
    "HistGradientBoostingRegressor": _read_histogram_boosting,
    "LGBMRegressor": _read_lightgbm,
    "XGBRegressor": _read_xgboost,
    "XGBRFRegressor": _read_xgboost,
}
