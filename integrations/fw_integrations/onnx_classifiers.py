"""ONNX classifiers that give a label and scores, as those from scikit-learn and its like do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.models.outputs import are_probabilities
from fw_plugins.tables.estimators import led_by, logs_of

LABEL_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.STRING)
# Nodes that only change the form of their first input.
RESHAPING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Concat", "ZipMap")
LOOK_UPS = ("ArrayFeatureExtractor", "Gather")
# A reading of the scores must give the label for more than this share of the inputs. A tuned
# threshold or a calibration may overrule the scores for the rest.
LEAST_AGREEMENT = 0.5

Array = NDArray[Any]
Reading = Callable[[Array, int], Array | None]
"""Makes a score for each of so many classes from a file's scores, or None if they do not fit."""


def classes_of(stored: Any) -> list[Any] | None:
    """Return the labels that a model's first output is chosen from, or None if it is no label.

    The nodes inside a classifier may have classes of their own, as in one against the rest. Only
    the node that writes the output counts.
    """
    output = stored.graph.output[0]
    node = _writer(stored, output.name)
    if node is None or output.type.tensor_type.elem_type not in LABEL_TYPES:
        return None
    for attribute in node.attribute:
        if attribute.name.startswith("classlabels_"):
            return [label.decode() for label in attribute.strings] or list(attribute.ints)
    constants = {tensor.name: tensor for tensor in stored.graph.initializer}
    if node.op_type in LOOK_UPS and node.input[0] in constants:
        return list(onnx.numpy_helper.to_array(constants[node.input[0]]).ravel().tolist())
    return None


def _writer(stored: Any, name: str) -> Any:
    """Return the node that computes the values of the tensor ``name``, or None."""
    writers = {output: node for node in stored.graph.node for output in node.output}
    while name in writers and writers[name].op_type in RESHAPING:
        name = writers[name].input[0]
    return writers.get(name)


def _as_they_are(scores: Array, count: int) -> Array | None:
    """Read one score for each class, or for two classes a single one for the second."""
    if scores.shape[1] == 1 and count == 2:
        return np.hstack([np.zeros_like(scores), scores])
    return scores if scores.shape[1] == count else None


def _negated(scores: Array, count: int) -> Array | None:
    """Read scores of the opposite sign, as a support vector machine with two classes gives."""
    return _as_they_are(-scores, count)


def _by_pairs(scores: Array, count: int) -> Array | None:
    """Read one score for each pair of classes. A class is as good as its worst comparison."""
    if scores.shape[1] != count * (count - 1) // 2:
        return None
    first, second = np.triu_indices(count, 1)
    leads = np.full((len(scores), count, count), np.inf)
    leads[:, first, second] = scores
    leads[:, second, first] = -scores
    worst: Array = leads.min(2)
    return worst


class Classifier:
    """Turns a classifier's label and scores into one score for each class.

    The label decides. Converters give scores in several conventions, so they guide the search only
    in the reading that agrees best with the labels, and not at all if none does.

    Args:
        stored: A model for which ``classes_of`` finds classes.
        samples: Its outputs for a few batches of any inputs, on which to compare the readings.
            If there are none, as when an encoder refuses them, the first real batch serves.
    """

    def __init__(self, stored: Any, samples: list[list[Any]]) -> None:
        self.classes = classes_of(stored) or []
        writer = _writer(stored, stored.graph.output[-1].name)
        self.is_support_vector_machine = writer is not None and writer.op_type == "SVMClassifier"
        self.gives_probabilities = False
        self.reading: Reading | None = None
        self.has_compared = False
        if samples:
            self._choose_reading(samples)

    def _choose_reading(self, samples: list[list[Any]]) -> None:
        self.has_compared = True
        predicted = np.vstack([self._predicted(outputs) for outputs in samples])
        scores = np.vstack([self._scores(outputs) for outputs in samples])
        self.gives_probabilities = bool(are_probabilities(torch.from_numpy(scores)).all())
        if self.gives_probabilities:
            # A calibration may overrule all inputs of one label, which then show no convention.
            if predicted.any(0).sum() == 1:
                self.reading = _as_they_are
                return
            readings = [_as_they_are, _negated]
        elif self.is_support_vector_machine:
            readings = [_by_pairs, _negated, _as_they_are]
        else:
            readings = [_as_they_are, _negated, _by_pairs]
        agreements = [_agreement(read(scores, len(self.classes)), predicted) for read in readings]
        best = int(np.argmax(agreements))  # the likeliest reading wins a tie
        self.reading = readings[best] if agreements[best] > LEAST_AGREEMENT else None

    def logits(self, outputs: list[Any]) -> Tensor:
        """Return a score for each class, of which the highest is that of the label."""
        if not self.has_compared:
            self._choose_reading([outputs])
        predicted = self._predicted(outputs)
        scores = self._scores(outputs)
        if self.gives_probabilities:
            scores = logs_of(scores)
        read = None if self.reading is None else self.reading(scores, len(self.classes))
        return led_by(predicted, np.where(predicted, 1.0, -1.0) if read is None else read)

    def _predicted(self, outputs: list[Any]) -> Array:
        """Return a mask of each sample's label among the classes."""
        predicted: Array = np.asarray(outputs[0]).reshape(-1, 1) == np.array(self.classes, object)
        if not predicted.any(1).all():
            raise InputError("The model's first output is not its label. Export it with its label.")
        return predicted

    def _scores(self, outputs: list[Any]) -> Array:
        """Return the last output as a matrix. It may come as a dict for each sample."""
        count = np.size(outputs[0])
        if len(outputs) == 1:
            return np.zeros((count, 0))
        scores = outputs[-1]
        if isinstance(scores, list):
            scores = [[row[name] for name in self.classes if name in row] for row in scores]
        return np.asarray(scores, np.float64).reshape(count, -1)


def _agreement(scores: Array | None, predicted: Array) -> float:
    """Return the share of the samples whose label scores highest, with equal weight per label."""
    if scores is None:
        return 0.0
    is_top = scores == scores.max(1, keepdims=True)
    seen = predicted.any(0)
    return float(((predicted & is_top).sum(0)[seen] / predicted.sum(0)[seen]).mean())
