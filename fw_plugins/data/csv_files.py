"""CSV files as people save them. Every cell stays text until its column is known to be numbers."""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fw_plugins.errors import InputError
from fw_plugins.settings.values import suggestion

if TYPE_CHECKING:
    from pandas import DataFrame

DELIMITERS = ",;\t|"
# A title and notes may take up this many lines above the header.
MOST_LINES_ABOVE = 50
# 1,234 may be a little over one, or over a thousand. So may 1.234, where commas are decimal.
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"


def read_csv(path: Path, labels: Collection[str]) -> "DataFrame":
    """The header is the first row that has one of ``labels``. Rows are indexed by their lines."""
    import pandas as pd

    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from None
    lines = io.StringIO(text).readlines()
    start, delimiter = _header(path, lines, labels)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        (_, header), *rows = [
            (start + reader.line_num, [cell.strip() for cell in row])
            for row in reader
            if any(map(str.strip, row))
        ]
    except csv.Error as error:
        raise InputError(
            f"Line {start + reader.line_num} of {path} cannot be read ({error}). Mend its quotes."
        ) from None
    while not header[-1]:
        header.pop()
    for line, row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise InputError(
                f"Line {line} of {path} has {len(row)} cells, but the header has {len(header)}. "
                f"Remove any notes and totals, and put quotes around cells that hold {delimiter!r}."
            )
    cells = [row[: len(header)] for _, row in rows]
    table = pd.DataFrame(cells, pd.Index([line for line, _ in rows], name="line"), header, object)
    table.attrs["delimiter"] = delimiter
    # pandas and R write the row numbers first, under no name.
    return table.drop(columns="", errors="ignore") if _is_unused(table) else table


def _is_unused(table: "DataFrame") -> bool:
    """Whether the columns without a name are empty, apart from the first."""
    others = table.iloc[:, 1:]
    return bool((others.loc[:, others.columns == ""] == "").all(axis=None))


def _header(path: Path, lines: list[str], labels: Collection[str]) -> tuple[int, str]:
    wanted, widest = {label.casefold() for label in labels}, [""]
    for number, line in enumerate(lines[:MOST_LINES_ABOVE]):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                [row] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                cells = [cell.strip() for cell in row if cell.strip()]
                if len(cells) > 1 and wanted & {cell.casefold() for cell in cells}:
                    return number, delimiter
                widest = max(widest, cells, key=len)
    raise no_label_column(path, labels, widest)


def no_label_column(where: object, labels: Collection[str], columns: list[str]) -> InputError:
    first = next(iter(labels))
    return InputError(
        f"{where} has no column {first!r}, but {', '.join(columns):.200}."
        f"{suggestion(first, columns)} Give the name that the header has for the labels as --label."
    )


def with_decimal_points(table: "DataFrame", where: object) -> "DataFrame":
    """One number that can only be read in one way decides for the whole table."""
    cells = table.stack()
    is_open = cells.str.fullmatch(GROUPED)
    has_comma, has_point = cells.str.fullmatch(DECIMAL_COMMA), cells.str.contains(".", regex=False)
    has_point &= cells.str.fullmatch(r"[-+\d.eE]+")
    if has_comma.any():
        is_doubtful = has_point if (has_comma & ~is_open).any() else has_comma
    else:
        is_known = table.attrs["delimiter"] != ";" or (has_point & ~is_open).any()
        is_doubtful = has_point & (not is_known)
    if is_doubtful.any():
        (line, column), value = next(iter(cells[is_doubtful].items()))
        raise InputError(
            f"{value!r}, in line {line} and column {column!r} of {where}, may have a decimal mark "
            "or a thousands separator. Save the table with commas between the cells, and with "
            "numbers like 1234.5."
        )
    decimal = re.compile(DECIMAL_COMMA)
    if not has_comma.any():
        return table
    return table.map(lambda cell: cell.replace(",", ".") if decimal.fullmatch(cell) else cell)
