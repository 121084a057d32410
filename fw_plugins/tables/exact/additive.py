"""The integer program for a model whose scores are a sum of one term for each column.

A linear model is one. So is the linear model of a network around a row, for which the program is
the Frank-Wolfe oracle of a table's feasible set.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fw_plugins.tables.exact.programs import SLACK, Array, Term, UndecidedError
from fw_plugins.tables.exact.rows import AllowedRows, Candidate, RowProgram


@dataclass(frozen=True)
class AdditiveModel:
    """C scores around one sample.

    Attributes:
        start: The scores at the sample.
        slopes: For some columns, what a change of 1 adds to the scores.
        tables: For others, all the values that they can take, and what each adds, ``[values, C]``.
    """

    start: Array
    slopes: dict[int, Array] = field(default_factory=dict)
    tables: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def mapped(self, weights: Array) -> "AdditiveModel":
        """Return the model of ``weights @ scores``."""
        return AdditiveModel(
            weights @ self.start,
            {column: weights @ slope for column, slope in self.slopes.items()},
            {column: (values, adds @ weights.T) for column, (values, adds) in self.tables.items()},
        )

    def at(self, rows: Array, origin: Array) -> Array:
        """Return the ``[rows, C]`` scores at some rows around the sample ``origin``."""
        scores = np.tile(self.start, (len(rows), 1))
        for column, slope in self.slopes.items():
            scores += np.outer(rows[:, column].astype(float) - float(origin[column]), slope)
        for column, (values, adds) in self.tables.items():
            scores += adds[np.searchsorted(values, rows[:, column])]
        return scores

    def ranges(self, allowed: AllowedRows) -> Array:
        """Return the least and the most that each column can add, ``[2, columns, C]``."""
        ends = np.array([allowed.floor, allowed.ceiling], float) - allowed.origin
        adds = [np.outer(ends[:, column], slope) for column, slope in self.slopes.items()]
        adds += [own for _, own in self.tables.values()]
        ranges = np.array([(own.min(0), own.max(0)) for own in adds])
        return ranges.reshape(-1, 2, len(self.start)).swapaxes(0, 1)

    def highest(self, allowed: AllowedRows) -> Array:
        """Return a bound on each score, which lets every column add its most."""
        return np.asarray(self.start + self.ranges(allowed)[1].sum(0))


def best_rows(model: AdditiveModel, allowed: AllowedRows, least: float) -> Iterator[Candidate]:
    """Yield rows that approach the one with the highest minimum of the scores.

    They run out only if that minimum provably stays below ``least``.

    Raises:
        UndecidedError: The best row has been yielded, or a limit was met.
    """
    ranges = model.ranges(allowed)
    if (model.highest(allowed) < least).any():
        return
    size = float(np.abs(ranges).max(initial=0))
    if not size:
        raise UndecidedError
    program = RowProgram(allowed)
    terms: list[Term] = []
    for column, slope in model.slopes.items():
        move, unit = program.add_move(column)
        terms.append((move, unit * slope[None]))
    for column, (values, adds) in model.tables.items():
        if allowed.is_category[column] and not allowed.is_in_rule[column] and adds.shape[1] == 1:
            # Every change of category costs the same, so only the best one can be wanted.
            is_kept = (values == allowed.origin[column]) | (values == values[adds.argmax()])
            values, adds = (values[is_kept], adds[is_kept]) if len(values) > 2 else (values, adds)
        terms.append((program.add_choice(column, values, values).variables, adds))
    program.close()

    lowest = program.add_variables(1, least / size - SLACK, np.inf, whole=False)
    for number, start in enumerate(model.start):
        own = [(variables, adds[:, number] / size) for variables, adds in terms]
        program.add_row(*own, (lowest, -1), least=-start / size)
    for candidate in program.candidates((lowest, 1)):
        yield candidate
        if candidate.values is not None:
            raise UndecidedError
