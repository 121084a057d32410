"""The data in the model's terms: its own preprocessing of images, and its own order of classes."""

from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
from torch import Tensor

from fw_plugins.data.batches import ImageReader, Reader, are_images, unit_image
from fw_plugins.data.chunks import Fitted
from fw_plugins.data.labels import (
    Classes,
    data_names,
    dataset_of,
    is_hugging_face,
    is_loaded,
    model_names,
)
from fw_plugins.errors import InputError
from fw_plugins.models.numpy_models import estimator_of
from fw_plugins.models.wrapping import input_channels
from fw_plugins.problem.threat import Numbers

Bounds = tuple[Numbers, Numbers] | Literal["data"] | None
Scale = Numbers | Literal["range"] | None


class _Pair(tuple[Any, Any]):
    class_names: dict[int, str]
    ranges: Any = None


def bounds_for(data: Any, bounds: Bounds) -> tuple[Numbers, Numbers] | None:
    """The data's own are [0, 1], except that a table's features have none."""
    if isinstance(bounds, str) and bounds == "data":
        return (0.0, 1.0) if _ranges(data) is None else None
    return bounds


def scale_for(data: Any, scale: Scale) -> Numbers | None:
    if not isinstance(scale, str):
        return scale
    if scale != "range" or (ranges := _ranges(data)) is None:
        raise InputError(
            f'The scale is {scale!r}. Give numbers, or for a table of features "range".'
        )
    return ranges


def _ranges(data: Any) -> Numbers | None:
    """None unless the data is a table of features."""
    return getattr(dataset_of(data.source if isinstance(data, Fitted) else data), "ranges", None)


def fitted(data: Any, model: Any, normalization: object = None) -> Any:
    """A pair stays a pair, and an iterator an iterator. Other data is read as it is needed."""
    if is_loaded(model) and normalization is not None and model.normalize is not None:
        raise InputError(
            "The model normalises its inputs itself, so these would be normalised twice. Pass the "
            "images as they are, or with normalization= pass the bare model.network."
        )
    if is_loaded(model) and is_hugging_face(data) and isinstance(data, Sized):
        data = model.samples_of(data)
    dataset, own, names = dataset_of(data), model_names(model), data_names(data)
    # The user of a bare transformers model has prepared the labels along with the pixels.
    is_bare = hasattr(model, "config") and not is_hugging_face(dataset)
    labels = None
    if own is not None and not is_bare and not getattr(dataset, "has_own_order", False):
        labels, names = partial(Classes(own).of_labels, names), dict(enumerate(map(str, own)))
    reader = Reader(_image_reader(model, normalization), labels)
    if isinstance(data, tuple | list) and len(data) == 2 and _are_inputs(data[0]):
        x = _features(data[0], model) if hasattr(data[0], "columns") else data[0]
        pair = _Pair((x, None) if data[1] is None else reader.batch((x, data[1])))
        pair.class_names = names
        pair.ranges = np.ptp(x, axis=0) if hasattr(data[0], "columns") and len(x) else None
        return pair
    if isinstance(data, Iterator):
        return map(reader.batch, data)
    if isinstance(data, Tensor | np.ndarray):
        return data
    about = getattr(dataset, "about", None)
    about = about if isinstance(about, dict) else {}
    return Fitted(data, reader, names, about, getattr(data, "name", None))


def _are_inputs(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray) or hasattr(x, "columns") or are_images(x)


def feature_columns(model: object, columns: list[Any]) -> list[Any]:
    """Those that the model was fitted on, in its order, if it says."""
    own = list(getattr(estimator_of(model), "feature_names_in_", columns))
    if missing := [name for name in own if name not in columns]:
        raise InputError(f"The model was fitted on the column {missing[0]!r}. Add it to the table.")
    return own


def feature_type(model: object) -> type:
    return np.float32 if estimator_of(model) is None else np.float64


def _features(table: Any, model: object) -> Any:
    chosen = table[feature_columns(model, list(table.columns))]
    try:
        return chosen.to_numpy(feature_type(model))
    except (TypeError, ValueError) as error:
        raise InputError(f"A feature is no number ({error}). Encode or drop its column.") from None


def _image_reader(model: Any, normalization: object) -> ImageReader:
    if normalization is not None:
        return partial(
            _refuse,
            "PIL images are not normalised, so leave out normalization=. To normalise them, pass "
            "LoadedModel(model, normalize=Normalize(mean, std)).",
        )
    if is_loaded(model):
        reader: ImageReader = model.input_of()
        return reader
    if any(hasattr(model, name) for name in ("pretrained_cfg", "main_input_name")):
        return partial(
            _refuse,
            "PIL images need this model's own resizing and normalisation. Load it with "
            'load_model("hf:NAME") or load_model("timm:NAME"), which bring them along.',
        )
    return partial(unit_image, channels=input_channels(model))


def _refuse(message: str, image: object) -> NoReturn:
    raise InputError(message)
