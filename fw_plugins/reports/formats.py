"""A table as CSV, Markdown or LaTeX. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class Number(NamedTuple):
    """People read the text, and CSV gets the value."""

    value: float | None
    text: str

    def __str__(self) -> str:
        return self.text


class Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[Any]]
    text_columns: int = 0
    """So many come first, and are aligned to the left."""
    notes: Sequence[str] = ()


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.2%}"


def share_cell(share: float | None) -> Number:
    return Number(share, percent(share))


def as_csv(table: Table) -> str:
    text = io.StringIO()
    # With this line ending, the writer quotes a cell that holds either of its characters.
    writer, lines = csv.writer(text, lineterminator="\r\n"), []
    for row in (table.titles, *table.rows):
        writer.writerow(map(_csv, row))
        lines.append(text.getvalue()[:-2])
        text.truncate(text.seek(0))
    return "\n".join(lines)


def as_markdown(table: Table) -> str:
    head, *body = (f"| {' | '.join(map(_markdown, row))} |" for row in (table.titles, *table.rows))
    numbers = len(table.titles) - table.text_columns
    lines = "\n".join([head, "|" + " --- |" * table.text_columns + " ---: |" * numbers, *body])
    return "\n\n".join([lines, *(f"Note: {_markdown(note)}" for note in table.notes)])


def as_latex(table: Table) -> str:
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (table.titles, *table.rows))
    width = len(table.titles)
    columns = ("l" * table.text_columns).ljust(width, "r")
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    lines += [rf"\multicolumn{{{width}}}{{l}}{{{_latex(note)}}} \\" for note in table.notes]
    return "\n".join([*lines, r"\end{tabular}"])


FORMATS: dict[str, Callable[[Table], str]] = {
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
}


def _csv(cell: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", cell):
        return "'" + cell
    return cell.value if isinstance(cell, Number) else cell


def _latex(cell: object) -> str:
    return " ".join(str(cell).split()).translate(str.maketrans(LATEX))


def _markdown(cell: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(cell).split()))
