"""Data sets of Hugging Face's library ``datasets``, in memory or on disk."""

import io
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from fw_plugins.core.checks import as_tensor
from fw_plugins.data.batches import INPUT_KEYS, BatchReader
from fw_plugins.data.labels import LABEL_KEYS, as_name, key_among
from fw_plugins.data.splits import chosen_split
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.hosts import require_host
from fw_plugins.sources.images import ImageFiles
from fw_plugins.sources.masks import MaskFiles
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset
from fw_plugins.tables.table import label_column

MASK_KEYS = ("mask", "masks", "annotation", "segmentation", "label", "labels")


def is_saved(path: Path) -> bool:
    """Return whether ``save_to_disk`` wrote the folder ``path``."""
    is_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_one_split or (path / "dataset_dict.json").is_file()


def is_shard(file: str) -> bool:
    """Return whether ``file`` is named as on the hub, like test-00000-of-00002.parquet."""
    return re.search(r"-\d+-of-\d+[^/]*\.parquet$", file) is not None


def read_saved(path: Path) -> Any:
    """Return the data set that ``save_to_disk`` wrote to ``path``."""
    require_host("hf", "datasets")
    import datasets

    try:
        return datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"The data set {path} is incomplete or damaged ({error!s:.160}). Save it again."
        ) from None


def from_arrow(table: Any, files: Sequence[Path]) -> Any:
    """Return the table in Parquet ``files`` as a data set if it was saved as one, or else None."""
    has_features = b"huggingface" in (table.schema.metadata or {})
    if not has_features and not is_shard(files[0].name):
        return None
    require_host("hf", "datasets")
    import datasets

    return datasets.Dataset(table)


def split_of(data: Any, where: str, split: str) -> Any:
    """Return ``split`` of a ``DatasetDict``, or a single data set as it is.

    Raises:
        InputError: If the data set is streamed or empty.
    """
    if isinstance(data, dict):
        data = data[chosen_split(where, map(str, data), split)]
    if not hasattr(data, "__len__"):
        raise InputError(
            "load_data needs all of a data set, but this one is streamed. Pass it to evaluate as "
            "it is, or load it without streaming=True."
        )
    if len(data) == 0:
        raise NoSamplesError
    return data


def labels_of(
    data: Any, where: str, label: str | None, features: Collection[str]
) -> tuple[str, list[Any], list[str] | None]:
    """Return the column of labels, its values, and for a ``ClassLabel`` the names behind them.

    Args:
        data: One split of a data set.
        where: Its name, for errors.
        label: The column that the user named, if any.
        features: The columns that the model takes, which are therefore not the labels.
    """
    named = [name for name, kind in data.features.items() if hasattr(kind, "names")]
    candidates = [name for name in named if name not in features]
    if label is None and len(candidates) == 1 and not key_among(data.features, LABEL_KEYS[:-1]):
        label = candidates[0]
    column = label_column(where, list(data.features), label, features)
    values = values_of(data, column)
    names = list(map(as_name, data.features[column].names)) if column in named else None
    for row, value in enumerate(values):
        if value is None or isinstance(value, list | dict) or (names and value < 0):
            raise InputError(
                f"Row {row} of {where} has the label {value!r:.40}, which is not one class. "
                "Choose a split and a column that have a label for each sample, or if the labels "
                "are no classes, add the --task that fits."
            )
    return column, values, names


def values_of(data: Any, name: str) -> list[Any]:
    """Return the plain values in a column, whatever format the data set has been given."""
    return list(data.with_format(None)[name])


def with_masks(
    data: Any,
    where: str,
    label: str | None,
    preprocessing: Preprocessing,
    white: float | None,
    ignore_index: int | None,
) -> IndexedDataset:
    """Return the samples of a data set that has one column of images and one of masks."""
    import datasets

    images = [name for name, kind in data.features.items() if isinstance(kind, datasets.Image)]
    column = label or key_among(images, [MASK_KEYS])
    others = [name for name in images if name != column]
    if column not in images or len(others) != 1:
        raise InputError(
            f"{where} has the columns of images {', '.join(images) or '(none)'}. It needs one of "
            "inputs and one of masks. Name that of the masks as --label."
        )
    inputs = _image_files(data, others[0], where, preprocessing, white)
    names = [f"in row {row} of {where}" for row in range(len(data))]
    return inputs.dataset(MaskFiles(inputs, names, _undecoded(data, column), ignore_index))


def _undecoded(data: Any, column: str) -> "_Files":
    import datasets

    stored = data.with_format(None).select_columns(column)
    return _Files(stored.cast_column(column, datasets.Image(decode=False)), column)


def _image_files(
    data: Any, column: str, where: str, preprocessing: Preprocessing, white: float | None
) -> ImageFiles:
    names = [f"row {row}" for row in range(len(data))]
    return ImageFiles(Path(where), names, preprocessing, white, content=_undecoded(data, column))


def inputs_of(
    data: Any, where: str, preprocessing: Preprocessing, white: float | None
) -> IndexedDataset | None:
    """Return the images or arrays of a data set, without labels. None if it is a plain table."""
    import datasets

    images = [name for name, kind in data.features.items() if isinstance(kind, datasets.Image)]
    is_transformed = data.format["type"] == "custom"
    column = key_among(data[0] if is_transformed else data.features, INPUT_KEYS)
    if not is_transformed and isinstance(data.features.get(column), datasets.Value):
        column = None
    if column is None and len(images) > 1:
        raise InputError(f"{where} has the images {' and '.join(images)}. Remove all but one.")
    column = column or next(iter(images), None)
    if column is None:
        return None
    if column in images and not is_transformed:
        return _image_files(data, column, where, preprocessing, white).dataset()
    read = _Inputs(data if is_transformed else data.with_format(None), column, preprocessing)
    about = preprocessing.about(read(0), is_image=False)
    return IndexedDataset(read=read, labels=(), rows=range(len(data)), about=about)


@dataclass(frozen=True)
class _Files:
    """Opens the undecoded image in a row, so that it is read like any image file."""

    data: Any
    column: str

    def __call__(self, row: int) -> IO[bytes] | Path:
        stored = self.data[row][self.column] or {"bytes": b""}
        return Path(stored["path"]) if stored["bytes"] is None else io.BytesIO(stored["bytes"])


@dataclass(frozen=True)
class _Inputs:
    """Reads the array in a row, or whatever the data set's own transform makes of the row."""

    data: Any
    column: str
    preprocessing: Preprocessing

    def __call__(self, row: int) -> Tensor:
        x, _ = BatchReader(self.preprocessing.image).sample((self.data[row][self.column], 0))
        return self.preprocessing.array(as_tensor(self.column, x))
