"""Tables with a row for each sample: its label, and its features or the name of its image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from fw_plugins.data.batches import LABEL_KEYS, key_among
from fw_plugins.data.csv_files import no_label_column, read_csv, with_decimal_points
from fw_plugins.data.dataset import feature_columns, feature_type
from fw_plugins.data.labels import as_name
from fw_plugins.data.samples import Samples
from fw_plugins.data.splits import chosen_split, is_split
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.hosts import require_host
from fw_plugins.settings.values import suggestion

if TYPE_CHECKING:
    from pandas import DataFrame

TEXT, PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
LABELS = [name for group in LABEL_KEYS for name in group]
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage")


@dataclass(frozen=True)
class Table:
    where: str
    """Its name, for errors."""
    cells: "DataFrame"
    """Without the labels."""
    labels: list[str]

    def place(self, row: int) -> str:
        index = self.cells.index
        return f"line {index[row]}" if index.name == "line" else f"row {index[row]}"


def read_table(path: Path, label: str | None) -> "DataFrame":
    if path.suffix.lower() in SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save the sheet as CSV UTF-8.")
    require_host("tables", "pandas")
    if path.suffix.lower() in TEXT:
        return read_csv(path, LABELS if label is None else [label])
    require_host("tables", "pyarrow")
    import pandas as pd

    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole Parquet file ({error!s:.160}). Copy or save it again."
        ) from None


def labelled(
    frame: "DataFrame", where: str, label: str | None, ignore: Sequence[str], split: str
) -> Table:
    """The rows of ``split``, if a column says which they are."""
    frame = frame.rename(columns=str)
    columns = list(frame.columns)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{where} has two columns named {twice!r}. Rename or remove one.")
    for name in ignore:
        if name not in columns:
            raise InputError(
                f"{where} has no column {name!r} to ignore.{suggestion(name, columns)}"
            )
    frame = frame.drop(columns=list(ignore))
    groups = LABEL_KEYS if label is None else [(label.lower(),)]
    column = label if label in frame else key_among(frame.columns, groups)
    if column is None:
        raise no_label_column(where, LABELS if label is None else [label], columns)
    if frame.empty:
        raise NoSamplesError
    for name in (n for n in frame if n != column and str(n).lower() in SPLIT_COLUMNS):
        if all(map(is_split, words := set(frame[name].astype(str)))):
            chosen = chosen_split(f"The column {name!r} of {where}", words, split)
            frame = frame[frame[name].astype(str) == chosen].drop(columns=name)
    table = Table(where, frame.drop(columns=column), list(map(as_name, frame[column])))
    if (is_blank := frame[column].isna().to_numpy() | (np.array(table.labels) == "")).any():
        raise InputError(
            f"The label is missing in {table.place(int(is_blank.argmax()))} of {where}. "
            "Fill it in, or remove the row."
        )
    return table


def features(table: Table, model: nn.Module | None) -> Samples:
    """Its labels are still to be set."""
    import pandas as pd

    columns = feature_columns(model, list(table.cells.columns))
    if not columns:
        raise InputError(f"{table.where} has no column beside the labels. Add the features.")
    cells = table.cells[columns]
    if "delimiter" in cells.attrs:
        cells = with_decimal_points(cells, table.where)
    values: Any = np.empty(cells.shape, feature_type(model))
    for number, name in enumerate(columns):
        column = cells[name]
        if column.dtype.kind not in "biuf":
            text = column.astype(str).str.lower().replace({"true": "1", "false": "0"})
            column = text.where(pd.to_numeric(text, errors="coerce").notna()).astype(float)
        with np.errstate(over="ignore"):
            values[:, number] = column.to_numpy(np.float64, na_value=np.nan)
        if (is_bad := ~np.isfinite(values[:, number])).any():
            row = int(is_bad.argmax())
            raise InputError(
                f"The column {name!r} has {table.cells[name].iloc[row]!r:.40} in "
                f"{table.place(row)} of {table.where}, which is no finite number. Write it like "
                f"1234.5, remove the row, or if the column is no feature, add --ignore {name!r}."
            )
    x = torch.from_numpy(values)
    about = {"features": ", ".join(columns)}
    ranges = x.amax(0) - x.amin(0)
    return Samples(_Rows(x), (), range(len(x)), {}, about=about, ranges=ranges)


@dataclass(frozen=True)
class _Rows:
    x: torch.Tensor

    def __call__(self, row: int) -> torch.Tensor:
        return self.x[row]
