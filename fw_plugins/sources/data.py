"""``load_data``, which reads the data that a name, a path or a table stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from fw_plugins.core.checks import require_choice, require_count
from fw_plugins.data.batches import is_hugging_face
from fw_plugins.data.dataset import require_one_shape
from fw_plugins.data.labels import ClassNames
from fw_plugins.errors import InputError
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.sources.classes import ClassMatcher, ClassOrder
from fw_plugins.sources.labels import LabelReader
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.readers import Reader, Split
from fw_plugins.sources.requests import label_kind_of
from fw_plugins.sources.samples import IndexedDataset, first_rows
from fw_plugins.tables.columns import ColumnKind
from fw_plugins.tables.features import ModelColumns
from fw_plugins.tasks.base import Task


def load_data(
    spec: Any,
    model: UserModel | None = None,
    *,
    split: Split = "test",
    n: int | None = None,
    size: int | None = None,
    data_dir: str | Path = "data",
    class_order: ClassOrder | None = None,
    white: float | None = None,
    label: str | Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    images: str | Path | None = None,
    masks: str | Path | None = None,
    column_types: Mapping[str, ColumnKind] | None = None,
    task: Task | None = None,
    like: IndexedDataset | None = None,
) -> IndexedDataset:
    """Read labelled samples, in the form, the columns and the classes that a model takes.

    Args:
        spec: "cifar10", "cifar100", "mnist", "imagenet" or "digits"; the path of an image folder,
            an .npz file, a table or a Hugging Face data set; or a pandas table or a Hugging Face
            data set itself.
        model: The model whose preprocessing, columns and classes the samples get.
        split: "test" or "train", for a source that has splits.
        n: The most samples to keep. They are the first ones of a named set or a shuffled file,
            and are otherwise drawn from each class.
        size: The side of the square to resize and crop images to. By default the model's size.
        data_dir: Where the named sets lie, or are downloaded to.
        class_order: "numeric" or "alphabetical" counts the classes in that order, whatever the
            model calls them. "names" reads labels that are numbers as the model's class names.
        white: The stored value of white, in images of more than 8 bits.
        label: A table's column of labels. By default the one with a usual name for it. A task
            with several labels or values takes a list.
        ignore: A table's columns that are no features.
        images: The folder of the files that a table lists. By default the table's own.
        masks: The folder of the masks, if it is not masks/ beside images/ in ``spec``.
        column_types: Takes some of a table's columns as "number", "whole" or "category", by name.
            The others go by their values.
        task: One of ``fw_plugins.tasks``, which says whether the labels are masks or values. By
            default they are classes.
        like: The training data that these samples go with. They get its columns, its classes and
            its columns' ranges, all matched by name.

    Returns:
        A torch data set of pairs ``(x, y)``. The inputs are not normalised.

    Raises:
        InputError: If the source is missing or damaged, does not fit the model, or can be read in
            several ways. The message names the argument that settles it.
    """
    require_choice("split", split, get_args(Split))
    if n is not None:
        require_count("n", n)
    if class_order is not None:
        require_choice("class_order", class_order, get_args(ClassOrder))
    if white is not None and not white > 0:
        raise InputError(f"white must be above 0, such as 4095 for 12 bits, but is {white}.")
    kind = label_kind_of(task)
    if masks is not None and kind != "mask":
        raise InputError("--masks is for segmentation. Add --task segmentation, or leave it out.")
    module = None if model is None else as_module(model)
    columns = replace(ModelColumns.of(module), is_new=split == "train")
    kinds = dict(column_types or {})
    if like is not None and like.features is not None:
        columns = like.features.as_model_columns()
        kinds = {**like.features.kinds, **kinds}
    where, preprocessing = _describe(spec), Preprocessing.of(module, size)
    preprocessing = preprocessing.for_masks() if kind == "mask" else preprocessing
    classes = ClassMatcher(where, None, None, None, is_trained=False)  # as the source orders them
    if kind == "class":
        classes = _class_matcher(where, module, split, class_order, like)
    labels = LabelReader(
        where=where,
        kind=kind,
        named=_as_list(label),
        classes=classes,
        outputs=() if class_order else _output_names(module, like),
        features=columns,
        preprocessing=preprocessing,
    )
    reader = Reader(
        where=where,
        split=split,
        labels=labels,
        preprocessing=preprocessing,
        column_types=kinds,
        white=white,
        ignore=_as_list(ignore),
        images=None if images is None else Path(images),
        masks=None if masks is None else Path(masks),
        ignore_index=getattr(task, "ignore_index", None),
    )
    data = reader.read(spec, Path(data_dir))
    if like is not None:
        require_one_shape([like[0][0].shape, data[0][0].shape])
    if kind == "embedding" and label is None:  # one number for each sample is no reference
        data = replace(data, is_labelled=torch.as_tensor(data[0][1]).numel() > 1)
    if kind != "class":
        data = replace(data, has_classes=False, has_own_order=True, choose_rows=first_rows)
        return data.subset(n)
    return replace(data, has_own_order=class_order not in (None, "names")).subset(n)


def _as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names or ()))


def _output_names(model: nn.Module | None, like: IndexedDataset | None) -> Sequence[str]:
    """Return what the outputs of a model for several labels or values are called, if known."""
    if like is not None:
        return list(like.class_names.values())
    names = ClassNames.of(model) if isinstance(model, LoadedModel) and model.class_names else None
    return () if names is None else names.names


def _class_matcher(
    where: str,
    model: nn.Module | None,
    split: Split,
    order: ClassOrder | None,
    like: IndexedDataset | None,
) -> ClassMatcher:
    names = ClassNames.of(model) if order in (None, "names") else None
    if order == "names" and names is None:
        if model is not None and like is None:
            raise InputError(
                "The model has no class names to match. Leave out --class-order names."
            )
        order = None
    classes = ClassMatcher(where, model, names, order, is_trained=split == "test")
    if like is None:
        return classes
    # Number each class as the training data does.
    classes = replace(classes, follows_training=True, is_trained=False)
    if not like.class_names:
        return classes
    trained = ClassNames(like.schema()["class_names"])
    # The model's own names also say whether a number is a name.
    is_same = names is not None and names.names == trained.names
    return classes if is_same else replace(classes, names=trained, order=None)


def _describe(spec: Any) -> str:
    if isinstance(spec, str | Path):
        return str(spec)
    return "the data set" if is_hugging_face(spec) else "the table"
