"""Tables with a row for each sample: their files, their column of labels and their splits."""

import csv
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fw_plugins.data.labels import LABEL_KEYS, as_name, key_among
from fw_plugins.data.splits import chosen_split, is_split
from fw_plugins.errors import InputError, NoSamplesError, listing, suggestion
from fw_plugins.hosts import require_host

if TYPE_CHECKING:
    from pandas import DataFrame

TEXT = (".csv", ".tsv", ".txt")
COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst")
PARQUET = (".parquet", ".pq")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
DELIMITERS = ",;\t|"
# A title and notes may take up this many lines above the header.
MOST_LINES_ABOVE = 50
LABELS = [name for group in LABEL_KEYS for name in group]
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage")
# What pandas calls a first column that has no name. It and R write the row numbers there.
ROW_NUMBERS = "Unnamed: 0"


@dataclass(frozen=True, eq=False)
class Table:
    """A table as the user has it.

    Attributes:
        where: Its name, for errors.
        cells: Its columns, each under a name of its own. A text file's cells are all text, and
            its rows are indexed by their lines.
        delimiter: What separates the cells, if the table is from a text file.
        has_row_numbers: Whether the file's first column has no name.
        training: The rows that a column of splits marks as training rows, if there are any.
    """

    where: str
    cells: "DataFrame"
    delimiter: str | None = None
    has_row_numbers: bool = False
    training: "DataFrame | None" = None

    @classmethod
    def of(cls, frame: "DataFrame", where: str) -> "Table":
        """Return a pandas table as a ``Table``.

        Raises:
            InputError: If two columns have the same name.
        """
        frame = frame.rename(columns=str)
        if frame.columns.has_duplicates:
            twice = frame.columns[frame.columns.duplicated()][0]
            raise InputError(f"{where} has two columns named {twice!r}. Rename or remove one.")
        return cls(where, frame)

    @property
    def names(self) -> list[str]:
        """The names of the columns, apart from that of row numbers."""
        return [name for name in self.cells if not (self.has_row_numbers and name == ROW_NUMBERS)]

    def place(self, row: int) -> str:
        """Return where the user finds the row at position ``row``, such as "line 7"."""
        return f"{'line' if self.delimiter else 'row'} {self.cells.index[row]} of {self.where}"

    def without(self, names: Sequence[str]) -> "Table":
        """Return the table without the columns ``names``."""
        for name in names:
            if name not in self.cells:
                raise InputError(
                    f"{self.where} has no column {name!r} to ignore.{suggestion(name, self.names)}"
                )
        return replace(self, cells=self.cells.drop(columns=list(names)))

    def of_split(self, split: str, labels: Collection[str] = ()) -> "Table":
        """Return the rows of ``split`` if a column beside ``labels`` names splits, and else all.

        Raises:
            InputError: If the table has no rows, or none of that split.
        """
        if self.cells.empty:
            raise NoSamplesError
        for name in self.names:
            if name in labels or name.lower() not in SPLIT_COLUMNS:
                continue
            words = self.cells[name].astype(str)
            if all(map(is_split, set(words))):
                chosen = chosen_split(f"The column {name!r} of {self.where}", set(words), split)
                cells = self.cells.drop(columns=name)
                training = cells[words.isin([w for w in set(words) if is_split(w, "train")])]
                return replace(
                    self, cells=cells[words == chosen], training=training if len(training) else None
                )
        return self

    def labels(self, column: str) -> list[Any]:
        """Return the values in ``column``.

        Raises:
            InputError: If one is missing.
        """
        values = self.cells[column]
        is_blank = (values.isna() | (values.astype(object).map(as_name) == "")).to_numpy()
        if is_blank.any():
            raise InputError(
                f"The label is missing in {self.place(int(is_blank.argmax()))}. "
                "Fill it in, or remove the row."
            )
        return list(values.tolist())


def name_key(name: object) -> str:
    """Return what stays of a column's name however it is padded, or respelled by LightGBM."""
    return re.sub(r"\s", "_", str(name) or ROW_NUMBERS).strip("_")


def find_column(name: object, names: Collection[str]) -> str | None:
    """Return the one of ``names`` that is ``name``, apart from its spacing, or else None."""
    if str(name) in names:
        return str(name)
    found = [other for other in names if name_key(other) == name_key(name)]
    if len(found) > 1:
        raise InputError(f"The column {name!r} may be {found[0]!r} or {found[1]!r}. Rename one.")
    return next(iter(found), None)


def label_column(
    where: str, names: Sequence[str], label: str | None, features: Collection[str] = ()
) -> str:
    """Return the name of the column of labels.

    Args:
        where: The table's name, for errors.
        names: Its columns.
        label: The name that the user gave, if any. Otherwise a usual name is looked for.
        features: The columns that the model takes, which are therefore not the labels.

    Raises:
        InputError: If there is no such column, or it may as well be a coordinate.
    """
    if label is not None:
        column = find_column(label, names) or key_among(names, [(label.lower(),)])
        if column is None:
            raise _no_column(where, label, names)
        return column
    taken = set(map(name_key, features))
    others = {name.strip(): name for name in names if name_key(name) not in taken}
    found = key_among(others, LABEL_KEYS)
    if found is None:
        raise _no_column(where, LABELS[0], list(others) or names)
    has_axes = {"x", "z"} & {name.strip().lower() for name in names}
    if found.lower() == "y" and has_axes and len(others) > (1 if features else 2):
        raise InputError(
            f"The column {found!r} of {where} may be the labels, or a coordinate like "
            f"{min(has_axes)!r}. Name the column of labels as --label."
        )
    return others[found]


def _no_column(where: object, label: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"{where} has no column {label!r}, but {listing(names)}.{suggestion(label, names)} "
        "Give the name that the header has for the labels as --label."
    )


def is_table_file(path: Path) -> bool:
    """Return whether ``path`` is named like a table, which may be compressed."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return name.suffix.lower() in (*TEXT, *PARQUET, *SPREADSHEETS)


def read_table(path: Path, known_names: Sequence[str]) -> Table:
    """Read a CSV file, a Parquet file or a folder of Parquet files.

    Args:
        path: The file or the folder.
        known_names: A CSV file's header is its first row that has one of these.

    Raises:
        InputError: If the file is damaged or of another format.
    """
    if path.suffix.lower() in SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save the sheet as CSV UTF-8.")
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in PARQUET)
    elif path.suffix.lower() in PARQUET:
        files = [path]
    else:
        return _read_csv(path, known_names)
    require_host("tables", "pandas")
    return Table.of(read_arrow(path, files).to_pandas(), str(path))


def read_arrow(root: Path, files: Sequence[Path]) -> Any:
    """Read Parquet ``files`` as a table of pyarrow's. Folders such as year=2020 are columns."""
    require_host("tables", "pyarrow.dataset")
    import pyarrow.dataset

    folders = {"partitioning": "hive", "partition_base_dir": str(root)} if root.is_dir() else {}
    try:
        return pyarrow.dataset.dataset(list(map(str, files)), **folders).to_table()
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{root} is not a whole Parquet table ({error!s:.160}). Copy or save it again."
        ) from None


def _read_csv(path: Path, known_names: Sequence[str]) -> Table:
    """Read every cell as text, since only a column as a whole shows how numbers are written."""
    lines = _read_text(path, sep="\x1f", quoting=csv.QUOTE_NONE, nrows=MOST_LINES_ABOVE, names=[0])
    if lines[0].str.contains("\0", regex=False).any():
        raise InputError(f"{path} is not UTF-8 text, but may be UTF-16. Save it as CSV UTF-8.")
    start, delimiter, header = _find_header(path, lines[0].tolist(), known_names)
    # One more column than the header has, for rows that end in a delimiter.
    width = len(header)
    cells = _read_text(path, sep=delimiter, skiprows=start, names=range(width + 1))
    cells.index += start + 1
    cells = cells.iloc[1:].apply(lambda column: column.str.strip())
    cells = cells[(cells != "").any(axis=1)]
    if len(too_long := cells.index[cells[width] != ""]):
        raise InputError(
            f"Line {too_long[0]} of {path} has {width + 1} cells, but the header has {width}. "
            f"Remove any notes and totals, and put quotes around cells that hold {delimiter!r}."
        )
    used = [place for place, name in enumerate(header) if name or (cells[place] != "").any()]
    cells = cells[used].set_axis([header[place] or f"Unnamed: {place}" for place in used], axis=1)
    return replace(Table.of(cells, str(path)), delimiter=delimiter, has_row_numbers=not header[0])


def _read_text(path: Path, **options: Any) -> "DataFrame":
    require_host("tables", "pandas")
    import pandas as pd

    try:
        cells = pd.read_csv(
            path,
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=options["sep"] != "\t",
            encoding="utf-8-sig",
            **options,
        )
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from None
    except (
        EOFError,
        OSError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
        ImportError,
    ) as error:
        raise InputError(
            f"{path} cannot be read ({error!s:.160}). Copy it again, or unpack it."
        ) from None
    except ValueError as error:
        raise InputError(
            f"{path} cannot be read as a table ({str(error).strip():.160}). Remove any notes and "
            "totals, and put quotes around cells that hold the delimiter."
        ) from None
    return cells.fillna("")


def _find_header(
    path: Path, lines: Sequence[str], known_names: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the position, the delimiter and the cells of the first line with a known name."""
    wanted = {name_key(name).casefold() for name in known_names}
    widest: list[str] = []
    for number, line in enumerate(lines):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                [row] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                header = [cell.strip() for cell in row]
                names = [name for name in header if name]
                if len(names) > 1 and wanted & {name_key(name).casefold() for name in names}:
                    return number, delimiter, header
                widest = max(widest, names, key=len)
    if not widest:
        raise NoSamplesError
    raise _no_column(path, known_names[0], widest)
