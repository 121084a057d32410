"""What the attacks did to a table: each example's changed cells, and the columns used most."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.models.wrapping import as_array
from fw_plugins.tables.columns import EMPTY, Column, by_source, to_frame, word_of


def columns_of(result: Evaluation) -> list[Column]:
    """Return the columns of the table that ``result`` is about. Other data has none."""
    return [Column.from_json(column) for column in result.record.columns]


def column_use(result: Evaluation) -> list[dict[str, Any]]:
    """Return how many of the examples changed each column, with the most used column first.

    A column of quantities also has the numbers of examples that raised and that lowered it.
    """
    columns, moves = columns_of(result), result.source.moves
    if not columns or moves is None:
        return []
    moves = moves[result.broken.cpu()]
    use = []
    for name, positions in by_source(columns).items():
        own = moves[:, positions]
        has_order = columns[positions[0]].kind != "category"
        use.append(
            {
                "name": name,
                "changed": int(own.any(1).sum()),
                "raised": int((own > 0).sum()) if has_order else None,
                "lowered": int((own < 0).sum()) if has_order else None,
            }
        )
    return sorted(use, key=lambda column: -column["changed"])


def changed_rows(result: Evaluation) -> Any:
    """Return the example of each broken row as a pandas table, indexed by the row's number."""
    if not (columns := columns_of(result)):
        raise InputError(
            "This result is not about a table with named columns. Its examples are "
            "result.adversarial[result.broken]."
        )
    broken = result.broken.cpu().numpy()
    examples = as_array(result.adversarial)[broken]
    if examples.dtype != np.float64:  # through text, so that a float32's 0.1 is 0.1 again
        examples = np.where(examples == EMPTY, EMPTY, examples.astype(str).astype(np.float64))
    numbers = np.array(result.source.names or range(len(result)), int)
    return to_frame(columns, examples).set_axis(numbers[broken])


def changed_cells(
    columns: Sequence[Column], clean: Tensor, example: Tensor
) -> list[tuple[str, str, str]]:
    """Return the name of each column that differs in ``example``, and its cell before and after."""
    changes = []
    for name, positions in by_source(columns).items():
        if clean[positions].equal(example[positions]):
            continue
        own = [columns[position] for position in positions]
        before, after = (_cell(own, row[positions].tolist()) for row in (clean, example))
        changes.append((name, *_as_texts(before, after)))
    return changes


def _cell(columns: Sequence[Column], numbers: Sequence[float]) -> Any:
    cell = columns[0].cell(numbers[0]) if columns[0].group is None else word_of(columns, numbers)
    return "(empty)" if cell is None else cell


def _as_texts(before: Any, after: Any) -> tuple[str, str]:
    """Return two cells as text, with as many digits as it takes to tell them apart."""
    for digits in range(6, 18):
        one, other = (
            f"{c:.{digits}g}" if isinstance(c, float) else str(c) for c in (before, after)
        )
        if one != other:
            break
    return one, other
