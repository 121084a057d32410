"""``load_data``, which reads the data that a name, a path or a table stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_choice, require_count
from fw_plugins.data import folders, hugging_face, tables
from fw_plugins.data.arrays import from_arrays, read_npz
from fw_plugins.data.batches import is_hugging_face
from fw_plugins.data.classes import ClassMatcher, ClassOrder
from fw_plugins.data.dataset import IndexedDataset, first_rows, require_one_shape
from fw_plugins.data.features import Features, ModelColumns
from fw_plugins.data.images import ImageFiles
from fw_plugins.data.labels import ClassNames
from fw_plugins.data.preprocessing import Preprocessing
from fw_plugins.data.splits import files_of_split
from fw_plugins.data.tables import Table
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.hosts import require_host
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.settings.values import suggestion

Split = Literal["train", "test"]

DOWNLOADS = {"cifar10": CIFAR10, "cifar100": CIFAR100, "mnist": MNIST}
NAMES = (*DOWNLOADS, "imagenet", "digits")
TEST_DIGITS = 400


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
    label: str | None = None,
    ignore: Sequence[str] = (),
    images: str | Path | None = None,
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
        label: A table's column of labels. By default the one with a usual name for it.
        ignore: A table's columns that are no features.
        images: The folder of the files that a table lists. By default the table's own.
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
    module = None if model is None else as_module(model)
    has_own_order = class_order not in (None, "names")
    classes = ClassMatcher(
        where=_describe(spec),
        model=module,
        names=None if has_own_order else ClassNames.of(module),
        order=class_order,
        is_trained=split == "test",
    )
    columns = ModelColumns.of(module)
    if like is not None:
        classes = _classes_like(like, classes)
        columns = columns if like.features is None else like.features.as_model_columns()
    elif class_order == "names" and classes.names is None and model is not None:
        raise InputError("The model has no class names to match. Leave out --class-order names.")
    reader = _Reader(
        split=split,
        preprocessing=Preprocessing.of(module, size),
        classes=classes if classes.names or has_own_order else replace(classes, order=None),
        columns=columns,
        white=white,
        label=label,
        ignore=[ignore] if isinstance(ignore, str) else list(ignore),
        images=None if images is None else Path(images),
    )
    data = reader.read(spec, Path(data_dir))
    if like is not None:
        require_one_shape([like[0][0].shape, data[0][0].shape])
    return replace(data, has_own_order=has_own_order).subset(n)


def _describe(spec: Any) -> str:
    if isinstance(spec, str | Path):
        return str(spec)
    return "the data set" if is_hugging_face(spec) else "the table"


def _classes_like(training: IndexedDataset, classes: ClassMatcher) -> ClassMatcher:
    """Return a matcher that numbers each class as ``training`` does."""
    classes = replace(classes, follows_training=True, is_trained=False)
    if not training.class_names:
        return classes
    names = ClassNames(training.schema()["class_names"])
    # The model's own names also say whether a number is a name.
    is_same = classes.names is not None and classes.names.names == names.names
    return classes if is_same else replace(classes, names=names, order=None)


@dataclass(frozen=True, kw_only=True)
class _Reader:
    """Reads each kind of source, with the checked arguments of ``load_data``."""

    split: Split
    preprocessing: Preprocessing
    classes: ClassMatcher
    columns: ModelColumns
    white: float | None
    label: str | None
    ignore: list[str]
    images: Path | None

    def read(self, spec: Any, data_dir: Path) -> IndexedDataset:
        if is_hugging_face(spec):
            return self._hugging_face(spec)
        if hasattr(spec, "iloc") and hasattr(spec, "columns"):
            return self._table(Table.of(spec, self.classes.where), Path())
        if not isinstance(spec, str | Path):
            raise InputTypeError(
                "load_data takes a name, a path, a Hugging Face data set or a pandas table, but "
                f"this is a {type(spec).__name__}. Pass a Dataset or a pair (x, y) straight to "
                "evaluate."
            )
        if spec in NAMES and (spec != "imagenet" or self.split == "test"):
            return self._named(str(spec), data_dir)
        path = Path(spec)
        if path.is_dir():
            return self._folder(path)
        if path.exists():
            return self._file(path)
        near = suggestion(str(path), [*NAMES, *map(str, path.parent.glob("*"))])
        raise InputError(
            f"There is no data {str(path)!r} to {self.split} on. Give an image folder, an .npz "
            f"file, a table, or one of {', '.join(NAMES)}.{near}"
        )

    def _named(self, name: str, folder: Path) -> IndexedDataset:
        self._require_no_table_settings()
        if name == "imagenet":
            data = folders.benchmark_imagenet(folder, self.preprocessing, self.classes)
        elif name == "digits":
            data = self._digits()
        else:
            arrays = _downloaded(name, folder, self.split)
            data = from_arrays(*arrays, self.preprocessing, self.classes)
        return replace(data, choose_rows=first_rows)

    def _digits(self) -> IndexedDataset:
        """Return the 8x8 digits of Alpaydin and Kaynak, which come with scikit-learn."""
        require_host("demo", "sklearn")
        from sklearn.datasets import load_digits

        digits = load_digits()
        x = digits.images[:, None] / 16
        data = from_arrays(x, digits.target, (), self.preprocessing, self.classes).spread()
        data = data.part(slice(TEST_DIGITS) if self.split == "test" else slice(TEST_DIGITS, None))
        self.classes.require_own_head(data)
        return data

    def _file(self, path: Path) -> IndexedDataset:
        if path.suffix.lower() in tables.PARQUET:
            return self._parquet(path, [path])
        if tables.is_table_file(path):
            header = tables.LABELS if self.label is None else [self.label]
            return self._table(tables.read_table(path, header), path.parent)
        self._require_no_table_settings()
        return from_arrays(*read_npz(path, self.split), self.preprocessing, self.classes)

    def _folder(self, root: Path) -> IndexedDataset:
        if hugging_face.is_saved(root):
            return self._hugging_face(hugging_face.read_saved(root))
        files = folders.files_in(root)
        images = folders.images_among(files)
        parts = [file for file in files if hugging_face.is_shard(file)]
        if not parts and not any("/" in image for image in images):
            parts = [file for file in files if file.lower().endswith(tables.PARQUET)]
        if parts:
            return self._parquet(root, files_of_split(root, parts, self.split))
        self._require_no_table_settings()
        return folders.image_folder(
            root, images, self.split, self.preprocessing, self.classes, self.white
        )

    def _parquet(self, root: Path, files: list[Path]) -> IndexedDataset:
        stored = tables.read_arrow(root, files)
        if (data := hugging_face.from_arrow(stored, files)) is not None:
            return self._hugging_face(data)
        require_host("tables", "pandas")
        table = Table.of(stored.to_pandas(), str(root))
        return self._table(table, root if root.is_dir() else root.parent)

    def _hugging_face(self, data: Any) -> IndexedDataset:
        where = self.classes.where
        data = hugging_face.split_of(data, where, self.split)
        column, labels, names = hugging_face.labels_of(
            data, where, self.label, self.columns.names or ()
        )
        inputs = hugging_face.inputs_of(data, where, self.preprocessing, self.white)
        if inputs is None:
            table = Table.of(data.to_pandas(), where).without(self.ignore)
            inputs, labels = self._rows(table, column, Path())
        if names is None:
            return self.classes.match_column(inputs, labels)
        return self.classes.match_indices(replace(inputs, labels=labels), names)

    def _table(self, table: Table, folder: Path) -> IndexedDataset:
        table = table.without(self.ignore)
        column = tables.label_column(table.where, table.names, self.label, self.columns.names or ())
        return self.classes.match_column(*self._rows(table, column, folder))

    def _rows(self, table: Table, column: str, folder: Path) -> tuple[IndexedDataset, list[Any]]:
        """Return the inputs of a table, which are features or images, and its labels."""
        table = table.of_split(self.split, column)
        labels = table.labels(column)
        table = table.without([column])
        root = self.images or folder
        files = folders.listed_images(table, root, is_required=self.images is not None)
        if files is not None:
            return ImageFiles(root, files, self.preprocessing, self.white).dataset(), labels
        features = Features.of(table, self.columns)
        rows = range(len(labels))
        inputs = IndexedDataset(
            read=features.row, labels=(), rows=rows, features=features, about=features.about
        )
        return inputs, labels

    def _require_no_table_settings(self) -> None:
        for name, value in {
            "label": self.label,
            "ignore": self.ignore,
            "images": self.images,
        }.items():
            if value:
                raise InputError(
                    f"--{name} is for tables, but {self.classes.where} is none. Leave it out."
                )


def _downloaded(name: str, folder: Path, split: Split) -> tuple[Any, Any, Any]:
    """Return the inputs, the labels and the class names of one of torchvision's data sets."""
    try:
        with distributed.in_turn():
            data = DOWNLOADS[name](folder, split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {folder}, and could not be downloaded ({str(error).strip()[:120]}). "
            "Point --data-dir at a folder where torchvision has stored it."
        ) from None
    images = np.asarray(data.data)
    return images[:, None] if name == "mnist" else images, np.asarray(data.targets), data.classes
