"""scikit-learn's estimators as torch modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.errors import InputError, OtherTaskError
from fw_plugins.models.wrapping import NumpyModel, as_array
from fw_plugins.tables.columns import EMPTY, Column, to_frame
from fw_plugins.tables.fitted import as_categories, encoded_columns, feature_names, typed_columns
from fw_plugins.tables.pipelines import are_numbers, steps_of

# The least by which the predicted class leads, where the scores tie.
LEAD = 1e-6


def suggested_task(estimator: Any) -> str | None:
    """Return the name of the task that an estimator was fitted for, or None if it has classes."""
    if not hasattr(estimator, "classes_"):
        return "Regression"
    last = steps_of(estimator)[-1]
    is_network = getattr(last, "out_activation_", None) == "logistic" and last.n_outputs_ > 1
    label_type = getattr(getattr(last, "_label_binarizer", None), "y_type_", "")
    if is_network or getattr(last, "multilabel_", False) or label_type.startswith("multilabel"):
        return "MultiLabel"
    are_flags = (np.ndim(one) and set(one) <= {0, 1} for one in estimator.classes_)
    return "MultiLabel" if all(are_flags) else None


def classes_of(estimator: Any) -> list[Any]:
    """Return a classifier's classes.

    Raises:
        InputError: If the estimator does not choose one class.
    """
    if task := suggested_task(estimator):
        raise OtherTaskError(task)
    classes: list[Any] = [np.asarray(one).tolist() for one in estimator.classes_]
    return classes


class Estimator(NumpyModel):
    """A classifier or a regressor with scikit-learn's interface, as a module.

    A classifier's scores guide the searches, and its ``predict`` decides. With several labels, a
    score is positive exactly where ``predict`` gives the label.

    Args:
        estimator: A fitted classifier or pipeline.
        columns: The columns of the user's table, if it is to get them back in their own types.

    Raises:
        InputError: The classifier has several outputs, or only one class.
    """

    def __init__(self, estimator: Any, columns: Sequence[Column] = ()) -> None:
        super().__init__()
        self.suggested_task = suggested_task(estimator)
        if not self.suggested_task and (
            np.ndim(estimator.classes_[0]) or len(estimator.classes_) < 2
        ):
            raise InputError(
                "The classifier has several outputs, or only one class. Fit it on one column of "
                "labels with at least two classes."
            )
        self.estimator = estimator
        self.training = False
        self.names = feature_names(estimator)
        # An encoder takes categories that are numbers as they are, unknown ones included.
        encoded = encoded_columns(estimator).items()
        words = {column: values for column, values in encoded if not are_numbers(values)}
        # The estimator was fitted on the one-hot columns themselves.
        self._columns = tuple(replace(column, group=None) for column in columns)
        self._categories = ({} if columns else words) | typed_columns(estimator)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.rows(as_array(x))
        # A step may work in place, so the scores must not be taken from the same memory.
        answers = np.asarray(self.estimator.predict(rows.copy())).reshape(len(x), -1)
        if self.suggested_task == "Regression":
            return torch.from_numpy(answers.astype(np.float64)).to(x.device)
        if self.suggested_task == "MultiLabel":
            return torch.from_numpy(self._label_scores(rows, answers == 1)).to(x.device)
        classes = np.asarray(self.estimator.classes_)
        if answers.shape[1] != 1:
            raise InputError("The classifier gives several labels for a sample. Fit it on one.")
        predicted = answers == classes
        return led_by(predicted, self._scores(rows, predicted)).to(x.device)

    def rows(self, x: NDArray[Any]) -> Any:
        """Return samples in the form that the classifier was fitted on: an array, or a table."""
        count = getattr(self.estimator, "n_features_in_", None)
        if count == x[0].size:
            x = x.reshape(len(x), -1)
        elif count not in (None, x.shape[1]):
            raise InputError(
                f"The classifier takes {count} features, but a sample has {x[0].size}. "
                "Give it the columns that it was fitted on."
            )
        has_words = any(not are_numbers([*(c.categories or {}).values()]) for c in self._columns)
        if self.names is None and not self._categories and not has_words:
            return np.where(x == EMPTY, np.nan, x)
        import pandas as pd  # the classifier was fitted on one of its tables

        if self._columns:
            table = to_frame(self._columns, x).set_axis(self.names or range(x.shape[1]), axis=1)
        else:
            table = pd.DataFrame(np.where(x == EMPTY, np.nan, x), columns=self.names)
        for column, categories in self._categories.items():
            table.isetitem(column, as_categories(x[:, column], categories))
        return table

    def _label_scores(self, rows: Any, is_present: NDArray[Any]) -> NDArray[Any]:
        """Return a logit for each of several labels, with the sign that ``predict`` gives it."""
        logits = np.where(is_present, 1.0, -1.0)
        if hasattr(self.estimator, "decision_function"):
            logits = np.asarray(self.estimator.decision_function(rows), np.float64)
        elif hasattr(self.estimator, "predict_proba"):
            shares = self.estimator.predict_proba(rows)
            if isinstance(shares, list):  # a table for each label, with a column for each answer
                tables = zip(shares, self.estimator.classes_, strict=True)
                shares = np.stack([table @ np.asarray(flags, float) for table, flags in tables], 1)
            logits = logs_of(shares) - logs_of(1 - shares)
        return np.where(is_present, np.maximum(logits, LEAD), np.minimum(logits, -LEAD))

    def _scores(self, rows: Any, predicted: NDArray[Any]) -> NDArray[Any]:
        """Return a score for each class. The decision function is best: it does not saturate."""
        last = steps_of(self.estimator)[-1]
        is_by_pairs = getattr(last, "decision_function_shape", None) == "ovo"
        if hasattr(self.estimator, "decision_function"):
            scores = np.asarray(self.estimator.decision_function(rows.copy()))
            if scores.ndim == 1:
                return np.stack([np.zeros_like(scores), scores], 1)
            if scores.shape == predicted.shape and not is_by_pairs:
                return scores
        if hasattr(self.estimator, "predict_proba"):
            return logs_of(self.estimator.predict_proba(rows))
        return np.where(predicted, 1.0, -1.0)


def logs_of(probabilities: Any) -> NDArray[Any]:
    """Return the logarithms of probabilities, finite also where one is zero."""
    return np.log(np.maximum(np.asarray(probabilities, np.float64), np.finfo(np.float64).tiny))


def led_by(predicted: NDArray[Any], scores: NDArray[Any]) -> Tensor:
    """Return scores whose top class is the one that ``predicted`` marks.

    A tuned threshold or a vote can overrule the scores. The lead then still shrinks as they turn.
    """
    scores = np.asarray(scores, np.float64)
    other = np.where(predicted, -np.inf, scores).max(1, keepdims=True)
    lead = scores - other
    lead = np.maximum(lead, 0) + LEAD / (1 - np.minimum(lead, 0))
    return torch.from_numpy(np.where(predicted, other + lead, scores))
