"""The readers behind ``load_data``. Each tells the sources apart, and reads one kind of label."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from fw_plugins.core import distributed
from fw_plugins.data.batches import is_hugging_face
from fw_plugins.data.labels import ClassNames
from fw_plugins.data.splits import files_of_split
from fw_plugins.errors import InputError, InputTypeError, suggestion
from fw_plugins.hosts import require_host
from fw_plugins.sources import arrays, folders, hugging_face, masks
from fw_plugins.sources.classes import ClassMatcher
from fw_plugins.sources.images import ImageFiles
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset, first_rows
from fw_plugins.tables import table as tables
from fw_plugins.tables.cells import Cells
from fw_plugins.tables.columns import ColumnKind
from fw_plugins.tables.features import Features, ModelColumns
from fw_plugins.tables.table import Table

Split = Literal["train", "test"]

DOWNLOADS = {"cifar10": CIFAR10, "cifar100": CIFAR100, "mnist": MNIST}
NAMES = (*DOWNLOADS, "imagenet", "digits")
TEST_DIGITS = 400


@dataclass(frozen=True, kw_only=True)
class Reader(ABC):
    """Finds out what kind of source it is given, and reads the inputs. Subclasses read the labels.

    Attributes:
        where: The source's name, for errors.
        split: The split to read, if the source has any.
        preprocessing: Brings images and arrays to the model's form.
        columns: What the model says of its columns.
        column_types: The kinds that the user gave some of a table's columns.
        white: The stored value of white, in images of more than 8 bits.
        labels: The columns of labels that the user named.
        ignore: A table's columns that are no features.
        images: The folder of the files that a table lists, if the user named it.
        needs_labels: Whether the task needs labels. If not, samples that have none get their
            classes or zeros in that place.
    """

    where: str
    split: Split
    preprocessing: Preprocessing
    columns: ModelColumns
    column_types: Mapping[str, ColumnKind]
    white: float | None
    labels: list[str]
    ignore: list[str]
    images: Path | None
    needs_labels: bool = True

    @abstractmethod
    def _arrays(self, x: Any, y: Any, class_names: Any) -> IndexedDataset:
        """Read the arrays of an .npz file."""

    @abstractmethod
    def _image_folder(self, root: Path, images: list[str]) -> IndexedDataset:
        """Read a folder that holds ``images``."""

    @abstractmethod
    def _table(self, table: Table, folder: Path) -> IndexedDataset:
        """Read a table that lies in ``folder``."""

    @abstractmethod
    def _hugging_face(self, data: Any) -> IndexedDataset:
        """Read one split of a Hugging Face data set."""

    def _named(self, name: str, folder: Path) -> IndexedDataset:
        """Read one of the named data sets."""
        raise InputError(f"The labels of {name} are classes. Leave out --task, or give other data.")

    def _header_names(self) -> Sequence[str]:
        """Return names of which the header of a CSV file has at least one."""
        return self.labels or tables.LABELS

    def read(self, spec: Any, data_dir: Path) -> IndexedDataset:
        """Read ``spec``, which is as ``load_data`` takes it."""
        if is_hugging_face(spec):
            return self._hugging_face(hugging_face.split_of(spec, self.where, self.split))
        if hasattr(spec, "iloc") and hasattr(spec, "columns"):
            return self._table(Table.of(spec, self.where).without(self.ignore), Path())
        if not isinstance(spec, str | Path):
            raise InputTypeError(
                "load_data takes a name, a path, a Hugging Face data set or a pandas table, but "
                f"this is a {type(spec).__name__}. Pass a Dataset or a pair (x, y) straight to "
                "evaluate."
            )
        if spec in NAMES and (spec != "imagenet" or self.split == "test"):
            self._require_no_table_settings()
            if Path(spec).is_dir() and not data_dir.resolve().is_relative_to(Path(spec).resolve()):
                warnings.warn(
                    f"{spec} names the standard data set, and not your folder of that name. "
                    f"For the folder, write ./{spec}.",
                    stacklevel=3,
                )
            return replace(self._named(str(spec), data_dir), choose_rows=first_rows)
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

    def _file(self, path: Path) -> IndexedDataset:
        if path.suffix.lower() in tables.PARQUET:
            return self._parquet(path, [path])
        if tables.is_table_file(path):
            table = tables.read_table(path, self._header_names())
            return self._table(table.without(self.ignore), path.parent)
        self._require_no_table_settings()
        return self._arrays(*arrays.read_npz(path, self.split, needs_labels=self.needs_labels))

    def _folder(self, root: Path) -> IndexedDataset:
        if hugging_face.is_saved(root):
            return self.read(hugging_face.read_saved(root), root)
        files = folders.files_in(root)
        images = folders.images_among(files)
        parts = [file for file in files if hugging_face.is_shard(file)]
        if not parts and not any("/" in image for image in images):
            parts = [file for file in files if file.lower().endswith(tables.PARQUET)]
        if parts:
            return self._parquet(root, files_of_split(root, parts, self.split))
        self._require_no_table_settings()
        return self._image_folder(root, images)

    def _parquet(self, root: Path, files: list[Path]) -> IndexedDataset:
        stored = tables.read_arrow(root, files)
        if (data := hugging_face.from_arrow(stored, files)) is not None:
            return self.read(data, root)
        require_host("tables", "pandas")
        table = Table.of(stored.to_pandas(), str(root)).without(self.ignore)
        return self._table(table, root if root.is_dir() else root.parent)

    def _label_column(self, names: Sequence[str], label: str | None) -> str:
        return tables.label_column(self.where, names, label, self.columns.names or ())

    @property
    def _only_label(self) -> str | None:
        if len(self.labels) > 1:
            raise InputError(
                f"--label names {len(self.labels)} columns. Name one, or add a --task that takes "
                "several, such as multi-label or regression."
            )
        return next(iter(self.labels), None)

    def _inputs(self, table: Table, folder: Path) -> IndexedDataset:
        """Return the inputs in a table without its labels, which are features or image files."""
        root = self.images or folder
        files = folders.listed_images(table, root, is_required=self.images is not None)
        if files is not None:
            return ImageFiles(root, files, self.preprocessing, self.white).dataset()
        features = Features.of(table, self.columns, self.column_types)
        rows = range(len(features.x))
        return IndexedDataset(
            read=features.row, labels=(), rows=rows, features=features, about=features.about
        )

    def _require_no_table_settings(self) -> None:
        settings = {
            "label": self.labels,
            "ignore": self.ignore,
            "images": self.images,
            "column-types": self.column_types,
        }
        for name, value in settings.items():
            if value:
                raise InputError(f"--{name} is for tables, but {self.where} is none. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class ClassReader(Reader):
    """Reads samples that each have one class.

    Attributes:
        classes: Matches the source's classes to the model's.
    """

    classes: ClassMatcher

    def _named(self, name: str, folder: Path) -> IndexedDataset:
        return _named_set(name, folder, self.split, self.preprocessing, self.classes)

    def _arrays(self, x: Any, y: Any, class_names: Any) -> IndexedDataset:
        return arrays.from_arrays(x, y, class_names, self.preprocessing, self.classes)

    def _image_folder(self, root: Path, images: list[str]) -> IndexedDataset:
        return folders.image_folder(
            root, images, self.split, self.preprocessing, self.classes, self.white
        )

    def _table(self, table: Table, folder: Path) -> IndexedDataset:
        column = self._label_column(table.names, self._only_label)
        return self.classes.match_column(*self._rows(table, column, folder))

    def _hugging_face(self, data: Any) -> IndexedDataset:
        column, labels, names = hugging_face.labels_of(
            data, self.where, self._only_label, self.columns.names or ()
        )
        inputs = hugging_face.inputs_of(data, self.where, self.preprocessing, self.white)
        if inputs is None:
            table = Table.of(data.to_pandas(), self.where).without(self.ignore)
            inputs, labels = self._rows(table, column, Path())
        if names is None:
            return self.classes.match_column(inputs, labels)
        return self.classes.match_indices(replace(inputs, labels=labels), names)

    def _rows(self, table: Table, column: str, folder: Path) -> tuple[IndexedDataset, list[Any]]:
        table = table.of_split(self.split, [column])
        labels = table.labels(column)
        return self._inputs(table.without([column]), folder), labels


@dataclass(frozen=True, kw_only=True)
class MaskReader(Reader):
    """Reads images that each have a mask of class indices.

    Attributes:
        masks: The folder of the masks, if the user named it.
        ignore_index: The value of the pixels that the task leaves out, if it has one.
    """

    masks: Path | None
    ignore_index: int | None

    def _header_names(self) -> Sequence[str]:
        return self.labels or hugging_face.MASK_KEYS

    def _arrays(self, x: Any, y: Any, class_names: Any) -> IndexedDataset:
        data = arrays.from_arrays_of_masks(x, y, self.preprocessing)
        return replace(data, class_names=dict(enumerate(map(str, class_names))))

    def _image_folder(self, root: Path, images: list[str]) -> IndexedDataset:
        return self._from_files(*masks.paired_files(root, self.masks, self.split))

    def _table(self, table: Table, folder: Path) -> IndexedDataset:
        usual = [name for name in table.names if name.lower() in hugging_face.MASK_KEYS]
        column = self._label_column(table.names, self._only_label or next(iter(usual), "mask"))
        table = table.of_split(self.split, [column])
        root = self.images or folder
        images = folders.listed_images(table.without([column]), root, is_required=True) or []
        mask_root = self.masks or folder
        listed = replace(table, cells=table.cells[[column]])
        files = folders.listed_images(listed, mask_root, is_required=True) or []
        return self._from_files(root, images, [mask_root / file for file in files])

    def _hugging_face(self, data: Any) -> IndexedDataset:
        return hugging_face.with_masks(
            data, self.where, self._only_label, self.preprocessing, self.white, self.ignore_index
        )

    def _from_files(self, root: Path, images: list[str], paths: list[Path]) -> IndexedDataset:
        inputs = ImageFiles(root, images, self.preprocessing, self.white)
        return masks.with_mask_files(inputs, paths, self.ignore_index)


@dataclass(frozen=True, kw_only=True)
class ValueReader(Reader):
    """Reads samples that each have a row of numbers: flags, values or an embedding.

    Attributes:
        outputs: The names of the model's outputs, if it has any. Label columns are matched to them.
    """

    outputs: Sequence[str]

    def _header_names(self) -> Sequence[str]:
        named = [part.strip() for label in self.labels for part in (*label.split(","), label)]
        return named or [*tables.LABELS, *self.outputs]

    def _named(self, name: str, folder: Path) -> IndexedDataset:
        if self.needs_labels:
            return super()._named(name, folder)
        return _named_set(name, folder, self.split, self.preprocessing, self._own_classes)

    def _arrays(self, x: Any, y: Any, class_names: Any) -> IndexedDataset:
        data = arrays.from_arrays_of_values(x, y, self.preprocessing)
        names = list(map(str, class_names))
        return self._with_values(data, torch.as_tensor(data.labels), names) if names else data

    def _image_folder(self, root: Path, images: list[str]) -> IndexedDataset:
        if self.needs_labels:
            raise InputError(
                f"The folders in {root} can give an image only one class. Point --data at a table "
                "that lists the images and their labels."
            )
        if images and not any("/" in image for image in images):
            return ImageFiles(root, images, self.preprocessing, self.white).dataset(
                [0] * len(images)
            )
        return folders.image_folder(
            root, images, self.split, self.preprocessing, self._own_classes, self.white
        )

    def _table(self, table: Table, folder: Path) -> IndexedDataset:
        columns = self._label_columns(table.names)
        table = table.of_split(self.split, columns)
        values = _values(table, columns)
        inputs = self._inputs(table.without(columns), folder)
        return self._with_values(inputs, values, columns)

    def _hugging_face(self, data: Any) -> IndexedDataset:
        inputs = hugging_face.inputs_of(data, self.where, self.preprocessing, self.white)
        if inputs is None:
            return self._table(Table.of(data.to_pandas(), self.where).without(self.ignore), Path())
        columns = self._label_columns(list(data.features))
        names = getattr(getattr(data.features[columns[0]], "feature", None), "names", None)
        if names is not None and len(columns) == 1:  # each row lists its classes
            flags = torch.zeros(len(data), len(names))
            for row, classes in enumerate(hugging_face.values_of(data, columns[0])):
                flags[row, classes] = 1
            return self._with_values(inputs, flags, names)
        table = Table.of(data.select_columns(columns).to_pandas(), self.where)
        return self._with_values(inputs, _values(table, columns), columns)

    @property
    def _own_classes(self) -> ClassMatcher:
        return ClassMatcher(self.where, None, None, None, is_trained=False)

    def _label_columns(self, names: Sequence[str]) -> list[str]:
        """Return the columns that the user named, or else the model's outputs or the usual one."""
        labels = self.labels
        if len(labels) == 1 and labels[0] not in names:  # as a command's flag gives them
            labels = [label.strip() for label in labels[0].split(",")]
        if not labels and self.outputs and all(tables.find_column(n, names) for n in self.outputs):
            labels = list(self.outputs)
        columns = [self._label_column(names, label) for label in labels]
        if len(set(columns)) < len(columns):
            raise InputError("--label names a column twice. Name each one once.")
        return columns or [self._label_column(names, None)]

    def _with_values(self, data: IndexedDataset, y: Tensor, names: Sequence[str]) -> IndexedDataset:
        """Give ``data`` the labels ``y``, with their columns ``names`` in the model's order."""
        labels: Any = y if self.columns.takes_cells else y.float()
        if y.shape[1:] != (len(names),):  # one column of lists
            return replace(data, labels=labels)
        if len(self.outputs) > 1:
            outputs = ClassNames(self.outputs)
            indices = [outputs.index(name) for name in names]
            if missing := [n for index, n in enumerate(self.outputs) if index not in indices]:
                raise InputError(
                    f"The model also has the output {missing[0]!r}. Add its column to --label."
                )
            labels = labels[:, np.argsort(indices)]
            names = self.outputs
        return replace(data, labels=labels, class_names=dict(enumerate(names)))


def _values(table: Table, columns: list[str]) -> Tensor:
    """Return the numbers in ``columns`` as rows. One column may hold a list in each cell."""
    first = table.cells[columns[0]]
    if len(columns) == 1 and isinstance(first.iloc[0], list | np.ndarray):
        if len(set(map(np.shape, first))) > 1:
            raise InputError(
                f"The lists in the column {columns[0]!r} of {table.where} vary in length. Give "
                "each sample one number for each of the model's outputs."
            )
        return torch.tensor(np.stack(first.tolist()), dtype=torch.float32)
    numbers = []
    for cells in Cells.of(table, columns).values():
        cells.refuse(cells.is_empty, "so a label is missing. Fill it in, or remove the row.")
        cells.refuse(
            ~cells.is_empty & cells.are_words,
            "but this task's labels are numbers. Give each label a column of 0 and 1, or values.",
        )
        numbers.append(cells.numbers())
    return torch.from_numpy(np.stack(numbers, 1))


def _named_set(
    name: str, folder: Path, split: Split, preprocessing: Preprocessing, classes: ClassMatcher
) -> IndexedDataset:
    if name == "imagenet":
        return folders.benchmark_imagenet(folder, preprocessing, classes)
    if name in DOWNLOADS:
        return arrays.from_arrays(*_downloaded(name, folder, split), preprocessing, classes)
    # The 8x8 digits of Alpaydin and Kaynak come with scikit-learn.
    require_host("demo", "sklearn")
    from sklearn.datasets import load_digits

    digits = load_digits()
    x = digits.images[:, None] / 16
    data = arrays.from_arrays(x, digits.target, (), preprocessing, classes).spread()
    data = data.part(slice(TEST_DIGITS) if split == "test" else slice(TEST_DIGITS, None))
    classes.require_own_head(data)
    return data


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
