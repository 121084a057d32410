"""Frank-Wolfe on the rows that a table's constraints allow, with an integer program as its oracle.

A category has no gradient, and a rounded vertex is not the best row of whole numbers that keeps the
rules. So each step asks the model about allowed rows next to the best one so far, corrects an
additive model of the margins to fit the answers, and has the program find that model's best row.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from scipy.sparse import lil_matrix
from scipy.sparse.linalg import lsmr
from torch import Tensor

from fw_plugins.core.rows import concatenate, select
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.goals import Goal
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tables.exact.additive import AdditiveModel, best_rows
from fw_plugins.tables.exact.programs import Array, UndecidedError
from fw_plugins.tables.exact.rows import AllowedRows, is_expressible
from fw_plugins.tables.space import TableSpace

MOST_STEPS = 6
# The most iterations in which the additive model is fitted to new rows.
FITTING_STEPS = 200
# After the first step, only so many of the most promising changes of category are tried again.
RETRIED_CATEGORIES = 8
# The most margins for which a step calls the oracle.
MOST_TARGETS = 3
# In L2 the oracle approaches its vertex by stages. This many are close enough.
ORACLE_STAGES = 4
# After a step without progress, a sample is left unless this multiple of the additive model's
# worst error would break it.
TRUST = 3.0
# A margin is responsive if more than this share of the first changes moves it.
RESPONSIVE_SHARE = 0.9


def search_table(model: Model, problem: Problem, verifier: Verifier, samples: Tensor) -> Tensor:
    """Attack rows whose constraints the other searches follow only roughly. Skip any other input.

    Args:
        model: The model. It needs no gradient.
        problem: The rows, their feasible set and their goal.
        verifier: Takes the best row of each sample.
        samples: The samples to attack.

    Returns:
        Flags for the samples whose margin responded to nearly every change, as a smooth model's do.
    """
    space, skipped = problem.feasible.space, torch.zeros_like(samples, dtype=torch.bool)
    if not isinstance(space, TableSpace) or not is_expressible(problem.feasible.batch(samples[:1])):
        return skipped
    is_knapsack = space.limits.holds_integers.any() and bool(space.kind.power)
    if not (space.changes_categories or space.limits.rules or is_knapsack):
        return skipped
    searches = [
        _RowSearch(AllowedRows(problem.feasible.batch(sample)), select(problem.goal, sample))
        for sample in samples.split(1)
    ]
    running = searches
    for step in range(MOST_STEPS):
        _ask(model, running, [search.neighbours(step) for search in running])
        running = [search for search in running if not search.is_broken]
        _ask(model, running, [search.vertices() for search in running])
        running = [search for search in running if search.goes_on()]
    best = torch.cat([search.allowed.tensor(search.best) for search in searches])
    verifier.verify_inputs(model, problem, samples, best)
    return skipped.new_tensor([search.is_responsive for search in searches])


def _ask(model: Model, searches: list["_RowSearch"], wanted: list[list[Array]]) -> None:
    """Put all the searches' new rows to the model at once, and hand each its answers."""
    asking = [(search, search.unseen(rows)) for search, rows in zip(searches, wanted, strict=True)]
    asking = [(search, rows) for search, rows in asking if len(rows)]
    if asking:
        inputs = torch.cat([search.allowed.tensor(rows) for search, rows in asking])
        counts = [len(rows) for _, rows in asking]
        goals = concatenate([search.goal for search, _ in asking])
        goal = select(goals, torch.repeat_interleave(torch.tensor(counts, device="cpu")))
        logits = model.scores(inputs, goal).logits.cpu().split(counts)
        for (search, rows), own in zip(asking, logits, strict=True):
            search.learn(rows, own)


class _RowSearch:
    """The search around one sample.

    A row is encoded by each quantity's change, and a flag for each category that it has changed to.
    The additive model is linear in that code.
    """

    def __init__(self, allowed: AllowedRows, goal: Goal) -> None:
        self.allowed, self.goal = allowed, goal
        movable = allowed.movable
        self._quantities = movable[~allowed.is_category[movable]]
        self._widths = (allowed.ceiling - allowed.floor)[self._quantities].astype(float)
        self._changes = [
            (column, value)
            for column in movable[allowed.is_category[movable]].tolist()
            for value in allowed.categories(column)
            if value != allowed.origin[column]
        ]
        self._is_in_rule = np.any([0 * allowed.origin, *(rule[0] for rule in allowed.rules())], 0)
        self._places = {change: len(self._quantities) + n for n, change in enumerate(self._changes)}
        self.best, self.margin = allowed.origin, -np.inf
        self._best_margins = self._gains = np.zeros(0)
        self.is_responsive = False
        self._seen: set[bytes] = set()
        self._margin_before, self._error = -np.inf, 0.0

    @property
    def is_broken(self) -> bool:
        """Whether the best row so far meets the goal."""
        return self.margin > 0

    def goes_on(self) -> bool:
        """End a step, and return whether another may still break the sample."""
        has_gained, self._margin_before = self.margin > self._margin_before, self.margin
        return not self.is_broken and (has_gained or self.margin + TRUST * self._error > 0)

    def unseen(self, rows: list[Array]) -> Array:
        """Return those of the rows that the model has not been asked about."""
        new = {key: row for row in rows if (key := row.tobytes()) not in self._seen}
        self._seen.update(new)
        return np.array(list(new.values()))

    def learn(self, rows: Array, logits: Tensor) -> None:
        """Make the least correction to the additive model that fits the answers for new rows."""
        margin = as_array(self.goal.margin(logits[:, None])[:, 0].double())
        margins = margin[:, None]
        if self.goal.needed == 1:
            each = self.goal.margins(logits[:, None])[:, 0, self.goal.candidates[0]]
            margins = as_array(each.double())
        is_first = not len(self._gains)
        if is_first:  # the first row is the sample itself
            self.is_responsive = int((margin != margin[0]).sum()) > RESPONSIVE_SHARE * (
                len(rows) - 1
            )
            self._best_margins = np.nan_to_num(margins[0], neginf=0, posinf=0)
            self._gains = np.zeros((self._code(rows).shape[1], margins.shape[1]))
        steps = self._code(rows) - self._code(self.best[None])[[0] * len(rows)]
        errors = margins - self._best_margins - steps @ self._gains
        errors = np.nan_to_num(errors, neginf=0, posinf=0)
        for gains, own in zip(self._gains.T, errors.T, strict=True):
            gains += lsmr(steps, own, atol=1e-9, btol=1e-9, conlim=1e6, maxiter=FITTING_STEPS)[0]
        self._error = self._error if is_first else max(self._error, float(np.abs(errors).max()))
        top = np.nan_to_num(margin, nan=-np.inf).argmax()
        if margin[top] > self.margin:
            self.best, self.margin = rows[top], float(margin[top])
            self._best_margins = np.nan_to_num(margins[top], neginf=0, posinf=0)

    def _code(self, rows: Array) -> Any:
        """Return the rows' codes as a sparse matrix, since a column may have thousands of flags."""
        changes = rows - self.allowed.origin
        code = lil_matrix((len(rows), len(self._quantities) + len(self._changes)))
        code[:, : len(self._quantities)] = changes[:, self._quantities] / self._widths
        for row, column in np.argwhere((changes != 0) & self.allowed.is_category).tolist():
            code[row, self._places[column, rows[row, column]]] = 1
        return code.tocsr()

    def neighbours(self, step: int) -> list[Array]:
        """Return allowed rows that each show what one change adds to the best row."""
        allowed, rows = self.allowed, [self.best]
        trials = list(self._trials(step))
        tries = [
            [self.allowed.changed(row, *trial) for row in self._bases(trial[0])] for trial in trials
        ]
        everything = allowed.tensor(np.array([self.best, *chain(*tries)]))
        verdicts = iter(allowed.feasible.admits(everything).tolist()[1:])
        for (column, value), own in zip(trials, tries, strict=True):
            kept = [row for row in own if next(verdicts)]
            rows += kept[:1]
            if not kept and step == 0 and self._is_in_rule[column]:  # it may move with others
                rows += self._oracle(self._pull(column, value))
        return rows

    def _trials(self, step: int) -> Iterator[tuple[int, float]]:
        """Yield columns with a new value. Quantities go to their ends, and later less far."""
        allowed = self.allowed
        for column, width in zip(self._quantities.tolist(), self._widths, strict=True):
            length = (
                max(round(width / 2**step), 1)
                if allowed.holds_integers[column]
                else width / 2**step
            )
            for value in (self.best[column] - length, self.best[column] + length):
                value = np.clip(value, allowed.floor[column], allowed.ceiling[column])
                if value != self.best[column]:
                    yield column, value
        changes = [(c, value) for c, value in self._changes if value != self.best[c]]
        if step:
            gains = (
                self._gains[self._places[change]] if change in self._places else 0
                for change in changes
            )
            promise = [float((own + self._best_margins).max()) for own in gains]
            changes = [changes[n] for n in np.argsort(promise)[::-1][:RETRIED_CATEGORIES]]
        yield from changes

    def _bases(self, column: int) -> Iterator[Array]:
        """Yield rows in which to try a change: the best, then with more and more of it undone."""
        allowed = self.allowed
        yield self.best
        changed = np.flatnonzero(self.best != allowed.origin)
        for other in changed[allowed.is_category[changed] == allowed.is_category[column]].tolist():
            yield self.allowed.changed(self.best, other, allowed.origin[other])
        yield np.where(allowed.is_category, self.best, allowed.origin)
        yield allowed.origin

    def _pull(self, column: int, value: float) -> AdditiveModel:
        """Return a score that rises as one column goes toward a value."""
        if self.allowed.is_category[column]:
            values = self.allowed.categories(column)
            return AdditiveModel(
                np.zeros(1), tables={column: (values, 1.0 * (values == value)[:, None])}
            )
        return AdditiveModel(np.zeros(1), {column: np.sign([value - self.allowed.origin[column]])})

    def vertices(self) -> list[Array]:
        """Return the additive model's best rows for the closest targets, and the way to them."""
        allowed, quantities = self.allowed, len(self._quantities)
        start = self._best_margins - (self._code(self.best[None]) @ self._gains)[0]
        slopes = self._gains[:quantities] / self._widths[:, None]
        model = AdditiveModel(start, dict(zip(self._quantities.tolist(), slopes, strict=True)))
        for column in dict.fromkeys(column for column, _ in self._changes):
            values = allowed.categories(column)
            places = [self._places.get((column, value), -1) for value in values]
            model.tables[column] = values, np.pad(self._gains, ((0, 1), (0, 0)))[places]
        rows = []
        for target in np.argsort(-model.highest(allowed))[:MOST_TARGETS]:
            for vertex in self._oracle(model.mapped(np.eye(len(start))[target][None])):
                middle = allowed.tensor(
                    np.where(allowed.is_category, vertex, (vertex + self.best) / 2)
                )
                rounded = allowed.feasible.space.grid.nearest(middle)
                rows += [vertex, *as_array(rounded[allowed.feasible.admits(rounded)])]
        return rows

    def _oracle(self, model: AdditiveModel) -> list[Array]:
        """Return the allowed row with the highest score, or none if the program finds none."""
        rows: list[Array] = []
        with suppress(UndecidedError):
            for candidate in islice(best_rows(model, self.allowed, -np.inf), ORACLE_STAGES):
                rows = [candidate.row]
        return rows
