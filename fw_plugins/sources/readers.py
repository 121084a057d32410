"""The reader behind ``load_data``, which tells the sources apart and reads each."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from fw_plugins.core import distributed
from fw_plugins.data.batches import is_hugging_face
from fw_plugins.data.splits import files_of_split
from fw_plugins.errors import InputError, InputTypeError, suggestion
from fw_plugins.hosts import require_host
from fw_plugins.sources import folders, hugging_face, masks
from fw_plugins.sources.arrays import array_inputs, read_npz
from fw_plugins.sources.images import ImageFiles
from fw_plugins.sources.labels import LabelReader, RawLabels
from fw_plugins.sources.masks import MaskFiles
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset, first_rows
from fw_plugins.tables.columns import ColumnKind
from fw_plugins.tables.features import Features
from fw_plugins.tables.table import PARQUET, Table, is_table_file, read_arrow, read_table

Split = Literal["train", "test"]

DOWNLOADS = {"cifar10": CIFAR10, "cifar100": CIFAR100, "mnist": MNIST}
NAMES = (*DOWNLOADS, "imagenet", "digits")
TEST_DIGITS = 400


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Finds out what kind of source it is given, and reads it.

    Attributes:
        where: The source's name, for errors.
        split: The split to read, if the source has any.
        labels: Finds the task's labels, and converts them.
        preprocessing: Brings images and arrays to the model's form.
        column_types: The kinds that the user gave some of a table's columns.
        white: The stored value of white, in images of more than 8 bits.
        ignore: A table's columns that are no features.
        images: The folder of the files that a table lists, if the user named it.
        masks: The folder of the masks, if the user named it.
        ignore_index: The value of the pixels that the task leaves out, if it has one.
    """

    where: str
    split: Split
    labels: LabelReader
    preprocessing: Preprocessing
    column_types: Mapping[str, ColumnKind]
    white: float | None
    ignore: list[str]
    images: Path | None
    masks: Path | None
    ignore_index: int | None

    def read(self, spec: Any, data_dir: Path) -> IndexedDataset:
        """Read ``spec``, which is as ``load_data`` takes it."""
        if is_hugging_face(spec):
            return self._hugging_face(hugging_face.split_of(spec, self.where, self.split))
        if hasattr(spec, "iloc") and hasattr(spec, "columns"):
            return self._table(Table.of(spec, self.where), Path())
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
        if not path.exists():
            near = suggestion(str(path), [*NAMES, *map(str, path.parent.glob("*"))])
            raise InputError(
                f"There is no data {str(path)!r} to {self.split} on. Give an image folder, an .npz "
                f"file, a table, or one of {', '.join(NAMES)}.{near}"
            )
        if path.suffix.lower() in PARQUET:
            return self._parquet(path, [path])
        if is_table_file(path):
            return self._table(read_table(path, self.labels.header_names()), path.parent)
        self._require_no_table_settings()
        x, y, names = read_npz(path, self.split, needs_labels=self.labels.kind != "embedding")
        raw = RawLabels(y, list(map(str, names)))
        return self.labels.converted(array_inputs(x, y, self.preprocessing), raw)

    def _folder(self, root: Path) -> IndexedDataset:
        if hugging_face.is_saved(root):
            return self.read(hugging_face.read_saved(root), root)
        files = folders.files_in(root)
        images = folders.images_among(files)
        parts = [file for file in files if hugging_face.is_shard(file)]
        if not parts and not any("/" in image for image in images):
            parts = [file for file in files if file.lower().endswith(PARQUET)]
        if parts:
            return self._parquet(root, files_of_split(root, parts, self.split))
        self._require_no_table_settings()
        if self.labels.kind == "mask":
            return self._with_masks(*masks.paired_files(root, self.masks, self.split))
        if self.labels.kind == "values":
            raise InputError(
                f"The folders in {root} can give an image only one class. Point --data at a table "
                "that lists the images and their labels."
            )
        if self.labels.kind == "embedding" and images and not any("/" in i for i in images):
            flat = ImageFiles(root, images, self.preprocessing, self.white)
            return flat.dataset([0] * len(images))
        return folders.image_folder(
            root, images, self.split, self.preprocessing, self.labels.classes, self.white
        )

    def _parquet(self, root: Path, files: list[Path]) -> IndexedDataset:
        stored = read_arrow(root, files)
        if (data := hugging_face.from_arrow(stored, files)) is not None:
            return self.read(data, root)
        require_host("tables", "pandas")
        table = Table.of(stored.to_pandas(), str(root))
        return self._table(table, root if root.is_dir() else root.parent)

    def _named(self, name: str, folder: Path) -> IndexedDataset:
        """Read one of the named data sets."""
        if self.labels.kind in ("mask", "values"):
            raise InputError(
                f"The labels of {name} are classes. Leave out --task, or give other data."
            )
        if name == "imagenet":
            return folders.benchmark_imagenet(folder, self.preprocessing, self.labels.classes)
        x, y, names = _downloaded(name, folder, self.split) if name in DOWNLOADS else _digits()
        data = self.labels.as_classes(array_inputs(x, y, self.preprocessing), RawLabels(y, names))
        if name == "digits":
            rows = slice(TEST_DIGITS) if self.split == "test" else slice(TEST_DIGITS, None)
            data = data.spread().part(rows)
            self.labels.classes.require_own_head(data)
        return data

    def _table(self, table: Table, folder: Path) -> IndexedDataset:
        """Read a table that lies in ``folder``."""
        table = table.without(self.ignore)
        columns = self.labels.columns(table.names)
        table = table.of_split(self.split, columns)
        if self.labels.kind == "mask":
            root, mask_root = self.images or folder, self.masks or folder
            images = folders.listed_images(table.without(columns), root, is_required=True) or []
            listed = replace(table, cells=table.cells[columns])
            files = folders.listed_images(listed, mask_root, is_required=True) or []
            return self._with_masks(root, images, [mask_root / file for file in files])
        raw = self.labels.in_table(table, columns)
        return self.labels.converted(self._inputs(table.without(columns), folder), raw)

    def _hugging_face(self, data: Any) -> IndexedDataset:
        """Read one split of a Hugging Face data set."""
        where, labels = self.where, self.labels
        if labels.kind == "mask":
            options = self.preprocessing, self.white, self.ignore_index
            return hugging_face.with_masks(data, where, labels.only_column(), *options)
        inputs = hugging_face.inputs_of(data, where, self.preprocessing, self.white)
        if labels.kind == "class":
            features = labels.features.names or ()
            column, cells, names = hugging_face.labels_of(
                data, where, labels.only_column(), features
            )
            if inputs is None:
                table = Table.of(data.to_pandas(), where).without(self.ignore)
                table = table.of_split(self.split, [column])
                cells, inputs = table.labels(column), self._inputs(table.without([column]), Path())
            return labels.converted(inputs, RawLabels(cells, names))
        if inputs is None:
            return self._table(Table.of(data.to_pandas(), where), Path())
        columns = labels.columns(list(data.features))
        names = getattr(getattr(data.features[columns[0]], "feature", None), "names", None)
        if names is None or len(columns) > 1:
            table = Table.of(data.select_columns(columns).to_pandas(), where)
            return labels.converted(inputs, labels.in_table(table, columns))
        flags = torch.zeros(len(data), len(names))  # each row lists its classes
        for row, classes in enumerate(hugging_face.values_of(data, columns[0])):
            flags[row, classes] = 1
        return labels.converted(inputs, RawLabels(flags, names))

    def _with_masks(self, root: Path, images: list[str], paths: list[Path]) -> IndexedDataset:
        inputs = ImageFiles(root, images, self.preprocessing, self.white)
        names = list(map(str, paths))
        return inputs.dataset(MaskFiles(inputs, names, paths.__getitem__, self.ignore_index))

    def _inputs(self, table: Table, folder: Path) -> IndexedDataset:
        """Return the inputs in a table without its labels, which are features or image files."""
        root = self.images or folder
        files = folders.listed_images(table, root, is_required=self.images is not None)
        if files is not None:
            return ImageFiles(root, files, self.preprocessing, self.white).dataset()
        features = Features.of(table, self.labels.features, self.column_types)
        rows = range(len(features.x))
        return IndexedDataset(
            read=features.row, labels=(), rows=rows, features=features, about=features.about
        )

    def _require_no_table_settings(self) -> None:
        settings = {
            "label": self.labels.named,
            "ignore": self.ignore,
            "images": self.images,
            "column-types": self.column_types,
        }
        for name, value in settings.items():
            if value:
                raise InputError(f"--{name} is for tables, but {self.where} is none. Leave it out.")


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


def _digits() -> tuple[Any, Any, Any]:
    """Return the same for the 8x8 digits of Alpaydin and Kaynak, which come with scikit-learn."""
    require_host("demo", "sklearn")
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images[:, None] / 16, digits.target, ()
