"""The splits and leaves of scikit-learn's trees, forests and boosted trees."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")


@dataclass(frozen=True)
class Tree:
    """A row for each node. A leaf has no ``left`` above 0."""

    left: NDArray[Any]
    right: NDArray[Any]
    feature: NDArray[Any]
    threshold: NDArray[Any]
    """Values up to and including it go left."""
    scores: NDArray[Any]
    """``[nodes, classes]``"""


@dataclass(frozen=True)
class Forest:
    """Its trees see ``x * factor + shift``, and the class with the highest sum wins."""

    trees: list[Tree]
    factor: NDArray[Any]
    shift: NDArray[Any]
    is_boosted: bool
    """The sums start from a constant, and are the classifier's decision function."""


def forest_of(estimator: Any) -> Forest | None:
    """None for any other classifier, or behind a step that does more than scale each feature."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    *steps, last = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
    last = getattr(last, "best_estimator_", last)
    if not all(type(step).__name__ in SCALERS for step in steps) or not (trees := _trees(last)):
        return None
    factor, shift = np.ones(last.n_features_in_), np.zeros(last.n_features_in_)
    for step in steps:
        if hasattr(step, "min_"):
            factor, shift = factor * step.scale_, shift * step.scale_ + step.min_
            continue
        centre = step.mean_ if getattr(step, "with_mean", False) else getattr(step, "center_", None)
        scale = 1 if step.scale_ is None else step.scale_
        factor, shift = factor / scale, (shift - (0 if centre is None else centre)) / scale
    return Forest(trees, factor, shift, "Boosting" in type(last).__name__)


def _trees(model: Any) -> list[Tree]:
    kind, classes = type(model).__name__, np.eye(len(getattr(model, "classes_", ())))
    # Boosting grows a tree for each class in a round, or for two classes only the second's.
    if kind == "GradientBoostingClassifier":
        return [
            _tree(one.tree_, one.tree_.value[:, 0] * model.learning_rate * own)
            for trees in model.estimators_
            for one, own in zip(trees, classes[-len(trees) :], strict=True)
        ]
    if kind == "HistGradientBoostingClassifier" and model.is_categorical_ is None:
        columns = "left", "right", "feature_idx", "num_threshold"
        return [
            Tree(*(one.nodes[name] for name in columns), scores=one.nodes["value"][:, None] * own)  # type: ignore[misc]
            for trees in model._predictors
            for one, own in zip(trees, classes[-len(trees) :], strict=True)
        ]
    if kind in ("RandomForestClassifier", "ExtraTreesClassifier"):
        return [tree for one in model.estimators_ for tree in _trees(one)]
    if kind in ("DecisionTreeClassifier", "ExtraTreeClassifier"):
        counts = model.tree_.value[:, 0]
        return [_tree(model.tree_, counts / counts.sum(1, keepdims=True))]
    return []


def _tree(own: Any, scores: NDArray[Any]) -> Tree:
    return Tree(own.children_left, own.children_right, own.feature, own.threshold, scores)
