"""The conversion of whatever a caller passes as data into a ``Dataset``."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from fw_plugins.data.batches import (
    BatchedDataset,
    BatchReader,
    MapDataset,
    UsersDataset,
    is_hugging_face,
    is_map_style,
    is_pair,
    unit_image,
)
from fw_plugins.data.dataset import Dataset, InMemoryDataset
from fw_plugins.data.labels import LABEL_KEYS, ClassNames, key_among
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.wrapping import further_arguments, input_channels
from fw_plugins.problem.side_inputs import GivenSideInputs, checked_side_inputs
from fw_plugins.tasks.base import Task


def as_dataset(
    data: Any,
    model: Any = None,
    *,
    normalization: object = None,
    task: Task | None = None,
    side_inputs: GivenSideInputs | None = None,
    side_names: Sequence[str] = (),
) -> Dataset:
    """Return ``data`` as a ``Dataset`` in the terms of ``model``.

    Images get the model's preprocessing, and columns and classes are matched to the model's by
    name. Converting the result again changes nothing.

    Args:
        data: A pair ``(x, y)``, a torch or Hugging Face data set, a loader or any other iterable
            of batches, or a ``Dataset``. In a pair, ``x`` is a tensor, an array, a pandas table or
            a list of PIL images.
        model: The model as the user gave it. Without one, nothing is matched.
        normalization: The mean and the std that the inputs have had applied already, if any.
        task: What the labels mean. Classes are matched, and other labels, such as masks or
            values, pass through as they are. None is a classifier.
        side_inputs: The model's further arguments, each with a row for each sample.
        side_names: Without a model, the keys of a dict batch that are side inputs.

    Raises:
        InputError: If the data has another form, or a column or a class cannot be matched.
    """
    if isinstance(model, LoadedModel) and model.normalize is not None and normalization is not None:
        raise InputError(
            "The model normalises its inputs itself, so these would be normalised twice. Pass the "
            "images as they are, or with normalization= pass the bare model.network."
        )
    has_classes = task is None or task.has_classes
    if is_hugging_face(data) and isinstance(data, Sized) and isinstance(model, LoadedModel):
        from fw_plugins.sources import load_data

        data = load_data(data, model) if has_classes else data
    classes = _classes_to_match(model, _innermost(data)) if has_classes else None
    reader = partial(_reader, model, normalization, task, (*side_names, *further_arguments(model)))
    if is_pair(data):
        dataset = _from_pair(data[0], data[1], model, reader(), classes)
    else:
        if not isinstance(data, Dataset):
            data = _from_source(data, reader())
        dataset = _with_columns(data, model)
        if classes is not None and dataset.class_names != classes.by_index:
            indices = partial(classes.indices, names=dataset.class_names)
            dataset = replace(dataset, class_names=classes.by_index).relabelled(indices)
    if dataset.features is not None and model is not None:
        dataset.features.require_accepted_by(model)
    if side_inputs is None:
        return dataset
    if isinstance(dataset, BatchedDataset):
        raise InputError(
            "A loader's order may change, so side_inputs could not follow its samples. Have it "
            "give dicts, with each side input under a name that the model's forward lists."
        )
    return replace(dataset, side_inputs=checked_side_inputs(side_inputs, dataset.count))


def _innermost(data: Any) -> Any:
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    return data


def _classes_to_match(model: Any, dataset: Any) -> ClassNames | None:
    # The user of a bare transformers model has prepared the labels along with the pixels.
    is_prepared = hasattr(model, "config") and not is_hugging_face(dataset)
    has_own_order = isinstance(dataset, Dataset) and dataset.has_own_order
    return None if is_prepared or has_own_order else ClassNames.of(model)


def _from_pair(
    x: Any, y: Any, model: Any, reader: BatchReader, classes: ClassNames | None
) -> Dataset:
    features = None
    if hasattr(x, "columns"):
        from fw_plugins.tables import features_of

        features = features_of(x, model)
        x = features.x
    if y is None:
        x = reader.inputs(x)
    else:
        x, y = reader.batch((x, y if classes is None else classes.indices(y, are_all=True)))
    return InMemoryDataset(
        x=x,
        y=y,
        class_names={} if classes is None else classes.by_index,
        about={} if features is None else features.about,
        features=features,
    )


def _from_source(data: Any, reader: BatchReader) -> Dataset:
    if isinstance(data, Tensor | np.ndarray):
        raise InputTypeError("The inputs and labels go together: evaluate(model, (x, y), eps).")
    is_unread = isinstance(data, str | Mapping) or hasattr(data, "columns")
    if is_unread or not (is_map_style(data) or isinstance(data, Iterable)):
        raise InputTypeError(
            f"The data must be a pair (x, y), a Dataset or a DataLoader, but is a "
            f"{type(data).__name__}. For a path, a table or a set of splits, use load_data."
        )
    kind = MapDataset if is_map_style(data) else BatchedDataset
    inner = _innermost(data)
    if not isinstance(inner, Dataset):
        return kind(source=data, reader=reader, class_names=_class_names(inner))
    return kind(
        source=data,
        reader=reader,
        class_names=inner.class_names,
        about=inner.about,
        features=inner.features,
        has_own_order=inner.has_own_order,
    )


def _class_names(dataset: Any) -> dict[int, str]:
    """Return what each label of a torch or Hugging Face data set stands for, if it says."""
    if is_hugging_face(dataset):
        features = getattr(dataset, "features", None) or {}
        names = getattr(features.get(key_among(features, LABEL_KEYS)), "names", ())
    elif getattr(dataset, "target_transform", None) is None:
        names = getattr(dataset, "class_names", getattr(dataset, "classes", ()))
    else:
        return {}
    if isinstance(names, dict):
        return names
    if not isinstance(names, list | tuple):
        return {}
    # torchvision's ImageNet has a tuple of synonyms for each class.
    return dict(enumerate(", ".join(n) if isinstance(n, tuple) else str(n) for n in names))


def _with_columns(data: Dataset, model: Any) -> Dataset:
    """Match a table that was read for another model, or for none, to the columns of this one."""
    if data.features is None or model is None:
        return data
    features = data.features.for_model(model)
    if features is data.features:
        return data
    if isinstance(data, UsersDataset) and not features.x.float().equal(data.features.x.float()):
        raise InputError(
            "The table's columns are not in the model's order, and a loader has lost their names. "
            "Give the model to load_data too."
        )
    return data.with_features(features)


def _reader(
    model: Any, normalization: object, task: Task | None, side_names: tuple[str, ...]
) -> BatchReader:
    """Return a reader of batches for a model and its task."""
    reader = replace(_image_reader(model, normalization), side_names=side_names)
    return reader if task is None else replace(reader, encoded=task.encoded)


def _image_reader(model: Any, normalization: object) -> BatchReader:
    """Return a reader that makes PIL images into the model's inputs, or says why it cannot."""
    if normalization is not None:
        refusal = (
            "PIL images are not normalised, so leave out normalization=. To normalise them, pass "
            "LoadedModel(model, normalize=Normalize(mean, std))."
        )
    elif isinstance(model, LoadedModel):
        from fw_plugins.sources import Preprocessing

        preprocessing = Preprocessing.of(model)
        return BatchReader(preprocessing.image, with_masks=preprocessing.for_masks())
    elif any(hasattr(model, name) for name in ("pretrained_cfg", "main_input_name")):
        refusal = (
            "PIL images need this model's own resizing and normalisation. Load it with "
            'load_model("hf:NAME") or load_model("timm:NAME"), which bring them along.'
        )
    else:
        return BatchReader(partial(unit_image, channels=input_channels(model)))
    return BatchReader(partial(_refuse, refusal))


def _refuse(message: str, image: object) -> NoReturn:
    raise InputError(message)
