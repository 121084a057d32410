"""Tables, and their forms in CSV, Markdown and LaTeX. In each of these, users' text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}
MISSING = "n/a"
# In LaTeX a column of figures takes this share of the line, with its padding, and so many fit.
FIGURE_WIDTH, FIGURES_ACROSS = 0.15, 5
# A letter of a label takes about this share.
LETTER_WIDTH = 0.014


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
        is_best: Whether it is the highest of several figures that can be compared.
    """

    value: float | None
    interval: Sequence[float] | None = None
    is_best: bool = False

    def __str__(self) -> str:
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
    """Return a table with its notes, to ``\\input`` in a paper. It needs the package booktabs.

    Columns that do not fit the line go on in a further block below.
    """
    lines = [r"{\footnotesize\setlength{\tabcolsep}{2pt}\renewcommand{\arraystretch}{1.3}"]
    blocks = _blocks(table)
    room = (0.99 - FIGURE_WIDTH * max(map(len, blocks))) / max(table.text_columns, 1)
    widths = [
        min(room, LETTER_WIDTH * (2 + max(len(str(row[n])) for row in (table.titles, *table.rows))))
        for n in range(table.text_columns)
    ]
    for block in blocks:
        lines += _latex_block(table, block, [*widths, *[FIGURE_WIDTH] * max(map(len, blocks))])
    if table.notes:
        lines.append(rf"\noindent {' '.join(map(_latex_text, table.notes))}\par")
    return "\n".join(lines) + "}"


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


def _blocks(table: ReportTable) -> list[list[int]]:
    """Return the columns of figures in blocks that fit the line, and keep a group together."""
    across = FIGURES_ACROSS - max(table.text_columns - 1, 0)
    blocks: list[list[int]] = [[]]
    columns = range(table.text_columns, len(table.titles))
    for _, group in groupby(columns, lambda n: table.groups[n] if table.groups else n):
        members = list(group)
        for first in range(0, len(members), across):
            part = members[first : first + across]
            if len(blocks[-1]) + len(part) > across:
                blocks.append([])
            blocks[-1] += part
    return blocks


def _latex_block(table: ReportTable, block: list[int], widths: list[float]) -> list[str]:
    columns = [*range(table.text_columns), *block]
    groups = [table.groups[n] if table.groups else "" for n in columns]
    spans = [(title, len(list(members))) for title, members in groupby(groups)]

    def wrapped(width: float) -> str:
        return rf"p{{\dimexpr{width:.3f}\linewidth-4pt}}"

    def row(cells: Iterable[str], padding: str = "") -> str:
        aligned = (
            (r"\raggedright " if n < table.text_columns else r"\centering ") + cell
            for n, cell in zip(columns, cells, strict=True)
        )
        return " & ".join(aligned) + padding + r" \tabularnewline"

    header, titles = [], [table.titles[n] for n in columns]
    if all(count == 1 for title, count in spans if title):
        titles = [group or title for group, title in zip(groups, titles, strict=True)]
    else:  # an upper row names the groups
        upper, rules, first = [], "", 0
        for title, count in spans:
            form, text = wrapped(sum(widths[first : first + count])), _latex_title(title)
            upper.append(rf"\multicolumn{{{count}}}{{{form}}}{{\centering {text}}}")
            rules += rf"\cmidrule(lr){{{first + 1}-{first + count}}}" if title else ""
            first += count
        header = [" & ".join(upper) + r" \tabularnewline", rules]
    return [
        rf"\noindent\begin{{tabular}}{{{''.join(map(wrapped, widths))}}}",
        r"\toprule",
        *header,
        # Empty cells give all blocks one width.
        row(map(_latex_title, titles), " &" * (len(widths) - len(columns))),
        r"\midrule",
        *(row(_latex_cell(cells[n]) for n in columns) for cells in table.rows),
        r"\bottomrule",
        r"\end{tabular}\par\medskip",
    ]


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
    figure = rf"\mathbf{{{figure}}}" if cell.is_best else figure
    if cell.interval is None:
        return f"${figure}$"
    below, above = (100 * abs(end - cell.value) for end in cell.interval)
    return f"${figure}^{{+{above:.1f}}}_{{-{below:.1f}}}$"


def _latex_text(cell: object) -> str:
    words = str(cell).split()
    return " ".join(r"\allowbreak{}".join(map(_latex_piece, _pieces(word))) for word in words)


def _pieces(word: str) -> list[str]:
    """Return the parts of a long name between which a line may end."""
    return [word] if len(word) <= 16 else re.findall(r"[^_/:-]{0,15}.", word)


def _latex_piece(text: str) -> str:
    return text.translate(str.maketrans(LATEX))
