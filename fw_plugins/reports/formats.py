"""Tables, and their forms in CSV, Markdown and LaTeX. In each of these, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}
MISSING = "n/a"


class Number(NamedTuple):
    """A cell whose ``text`` is for people, and whose ``value`` is for CSV."""

    value: float | None
    text: str

    def __str__(self) -> str:
        return self.text


class Share(NamedTuple):
    """A cell with an accuracy.

    Attributes:
        value: The accuracy, or None if it was not measured.
        interval: Its 95% interval.
        beside: In place of an interval, a second accuracy to show in parentheses.
    """

    value: float | None
    interval: Sequence[float] | None = None
    beside: float | None = None

    def __str__(self) -> str:
        if self.beside is not None:
            return f"{percent(self.value)} ({percent(self.beside)})"
        if self.interval is None:
            return percent(self.value)
        low, high = self.interval
        return f"{percent(self.value)} ({100 * low:.1f} to {100 * high:.1f})"


class ReportTable(NamedTuple):
    """A table in no particular form.

    Attributes:
        titles: The title of each column.
        rows: The cells: text, whole numbers, ``Number`` or ``Share``.
        text_columns: So many columns come first, and are aligned to the left.
        notes: Sentences to print below the table.
        groups: For each column, a second title that it may share with its neighbours, or "".
    """

    titles: Sequence[str]
    rows: Sequence[Sequence[Any]]
    text_columns: int = 0
    notes: Sequence[str] = ()
    groups: Sequence[str] = ()

    @property
    def full_titles(self) -> list[str]:
        """Each column's title with that of its group, for a header of one row."""
        groups = self.groups or [""] * len(self.titles)
        return [
            f"{title} {group}".strip() for title, group in zip(self.titles, groups, strict=True)
        ]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each group's title and number of columns, for the upper row of a header of two."""
        return [(title, len(list(columns))) for title, columns in groupby(self.groups)]


def percent(share: float | None) -> str:
    """Return a share as a percentage with two decimals."""
    return MISSING if share is None else f"{share:.2%}"


def as_csv(table: ReportTable) -> str:
    """Return a table as CSV, with fractions and no notes. Intervals get columns at the end."""
    titles, rows = table.full_titles, [list(row) for row in table.rows]
    for column, title in enumerate(table.full_titles):
        intervals = [getattr(row[column], "interval", None) for row in rows]
        if any(intervals):
            titles += [f"{title} low", f"{title} high"]
            for row, interval in zip(rows, intervals, strict=True):
                row += interval or (None, None)
    lines = []
    for row in (titles, *rows):
        text = io.StringIO()
        # With this line ending, the writer quotes a cell that holds either of its characters.
        csv.writer(text, lineterminator="\r\n").writerow(map(_csv, row))
        lines.append(text.getvalue().removesuffix("\r\n"))
    return "\n".join(lines)


def as_markdown(table: ReportTable) -> str:
    """Return a table as Markdown, with its notes."""
    rows = (table.full_titles, *table.rows)
    head, *body = (f"| {' | '.join(map(_markdown, row))} |" for row in rows)
    numbers = len(table.titles) - table.text_columns
    lines = "\n".join([head, "|" + " --- |" * table.text_columns + " ---: |" * numbers, *body])
    return "\n\n".join([lines, *(f"Note: {_markdown(note)}" for note in table.notes)])


def as_latex(table: ReportTable) -> str:
    """Return a table with its notes, to ``\\input`` in a paper. It needs no package."""
    columns = ("l" * table.text_columns).ljust(len(table.titles), "c")
    lines = [
        r"{\small\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.3}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        *_latex_header(table),
        r"\hline",
        *(_latex_row(map(_latex_cell, row)) for row in table.rows),
        r"\hline",
        r"\end{tabular}\par}",
    ]
    if table.notes:
        notes = "\n".join(map(_latex_text, table.notes))
        lines.append(rf"\smallskip{{\footnotesize {notes}\par}}")
    return "\n".join(lines)


FORMATS: dict[str, Callable[[ReportTable], str]] = {
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
}


def _csv(cell: object) -> object:
    # A spreadsheet would run text that begins like a formula.
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", cell):
        return "'" + cell
    return cell.value if isinstance(cell, Number | Share) else cell


def _markdown(cell: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(cell).split()))


def _latex_header(table: ReportTable) -> list[str]:
    """Return one row of titles, or two if a group has several columns."""
    if all(width == 1 for title, width in table.spans if title):
        groups = table.groups or [""] * len(table.titles)
        pairs = zip(groups, table.titles, strict=True)
        return [_latex_row(_latex_title(group or title) for group, title in pairs)]
    upper = (rf"\multicolumn{{{n}}}{{c}}{{{_latex_title(title)}}}" for title, n in table.spans)
    return [_latex_row(upper), _latex_row(map(_latex_title, table.titles))]


def _latex_row(cells: Any) -> str:
    return " & ".join(cells) + r" \\"


def _latex_title(title: str) -> str:
    """Return a title with its norms set as papers set them."""
    text = re.sub(r"\bLinf\b", r"$\\ell_\\infty$", _latex_text(title))
    return re.sub(r"\bL(\d)\b", r"$\\ell_\1$", text)


def _latex_cell(cell: object) -> str:
    if not isinstance(cell, Share):
        return _latex_text(cell)
    if cell.value is None:
        return "--"
    figure = f"{100 * cell.value:.1f}"
    if cell.beside is not None:
        return f"${figure}$ (${100 * cell.beside:.1f}$)"
    if cell.interval is None:
        return f"${figure}$"
    below, above = (100 * abs(end - cell.value) for end in cell.interval)
    return f"${figure}^{{+{above:.1f}}}_{{-{below:.1f}}}$"


def _latex_text(cell: object) -> str:
    return " ".join(str(cell).split()).translate(str.maketrans(LATEX))
