"""Data sets of Hugging Face's ``datasets``, in memory or on disk."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torch import Tensor

from fw_plugins.core.checks import as_tensor
from fw_plugins.data.batches import INPUT_KEYS, LABEL_KEYS, Reader, key_among
from fw_plugins.data.csv_files import no_label_column
from fw_plugins.data.images import Images
from fw_plugins.data.labels import as_name
from fw_plugins.data.preprocessing import Fit
from fw_plugins.data.samples import Samples
from fw_plugins.data.splits import chosen_split
from fw_plugins.data.tables import LABELS, PARQUET
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.hosts import require_host

# As the hub names a data set's files: test-00000-of-00002.parquet.
SHARDS = "*-[0-9]*-of-[0-9]*.parquet"


def stored_dataset(path: Path, split: str) -> Any:
    """What ``save_to_disk`` or the hub left at ``path``. None if it is anything else."""
    saved = (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    )
    shards = sorted([*path.glob(SHARDS), *path.glob(f"data/{SHARDS}")]) if path.is_dir() else []
    if shards:
        chosen = chosen_split(path, {shard.name.split("-")[0] for shard in shards}, split)
        shards = [shard for shard in shards if shard.name.split("-")[0] == chosen]
    elif path.suffix.lower() in PARQUET and _has_own_features(path):
        shards = [path]
    elif not saved:
        return None
    require_host("hf", "datasets")
    import datasets
    import pyarrow.parquet as parquet

    try:
        if saved:
            return datasets.load_from_disk(str(path))
        return datasets.Dataset(parquet.read_table(shards, partitioning=None))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"The data set {path} is incomplete or damaged ({error!s:.160}). Save it again."
        ) from None


def _has_own_features(path: Path) -> bool:
    require_host("tables", "pyarrow")
    import pyarrow.parquet as parquet

    try:
        return b"huggingface" in (parquet.read_schema(path).metadata or {})
    except (OSError, ValueError):  # the reader of tables names the damage
        return False


def split_of(data: Any, where: str, split: str) -> Any:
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


def labels_of(data: Any, where: str, label: str | None) -> tuple[str, list[Any], list[str] | None]:
    """The column, its values, and the names that they stand for, if they are a ClassLabel."""
    named = [name for name, kind in data.features.items() if hasattr(kind, "names")]
    column = label or key_among(data.features, LABEL_KEYS) or (named[0] if len(named) == 1 else "")
    if column not in data.features:
        raise no_label_column(where, [label] if label else LABELS, list(data.features))
    values, names = list(data.with_format(None)[column]), None
    if column in named:
        names = list(map(as_name, data.features[column].names))
    for row, value in enumerate(values):
        if value is None or isinstance(value, list | dict) or (names and value < 0):
            raise InputError(
                f"Row {row} of {where} has the label {value!r:.40}, which is not one class. "
                "Choose a split and a column that have a label for each sample."
            )
    return column, values, names


def inputs_of(data: Any, where: str, fit: Fit, white: float | None) -> Samples | None:
    """None if the data set is a table of features. The labels are still to be set."""
    import datasets

    images = [name for name, kind in data.features.items() if isinstance(kind, datasets.Image)]
    is_transformed = data.format["type"] == "custom"
    column = key_among(data[0] if is_transformed else data.features, INPUT_KEYS)
    if not is_transformed and isinstance(data.features.get(column), datasets.Value):
        column = None
    if column is None and len(images) > 1:
        raise InputError(f"{where} has the images {' and '.join(images)}. Remove all but one.")
    if (column := column or next(iter(images), None)) is None:
        return None
    rows, is_image = range(len(data)), column in images and not is_transformed
    read: Any = _Inputs(data if is_transformed else data.with_format(None), column, fit)
    if is_image:
        stored = data.with_format(None).select_columns(column)
        content = _Files(stored.cast_column(column, datasets.Image(decode=False)), column)
        read = Images(Path(where), [f"row {row}" for row in rows], fit, white, content=content)
    about = {"preprocessing": fit.describe(read(0), is_image=is_image)}
    return Samples(read, (), rows, {}, about=about)


@dataclass(frozen=True)
class _Files:
    data: Any
    column: str

    def __call__(self, row: int) -> IO[bytes] | Path:
        stored = self.data[row][self.column] or {"bytes": b""}
        return Path(stored["path"]) if stored["bytes"] is None else io.BytesIO(stored["bytes"])


@dataclass(frozen=True)
class _Inputs:
    data: Any
    column: str
    fit: Fit

    def __call__(self, row: int) -> Tensor:
        x, _ = Reader(self.fit.image).sample((self.data[row][self.column], 0))
        return self.fit.array(as_tensor(self.column, x))
