"""Solves each sample of a tree model: the model confirms an example, or none can exist."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fw_plugins.core.regions import NORM_TOLERANCE
from fw_plugins.core.rows import indices, select
from fw_plugins.core.transfers import HOST
from fw_plugins.evaluation.exact.cells import Array, find_cells, pack
from fw_plugins.evaluation.exact.program import (
    Budget,
    Choices,
    Solution,
    Splits,
    TreeProgram,
    UndecidedError,
)
from fw_plugins.models.model import Model
from fw_plugins.models.numpy_models import Estimator, as_array, estimator_of
from fw_plugins.models.pipelines import Preprocessing, UnreadableError
from fw_plugins.models.trees import holds_trees, read_forest
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.goals import ClassGoal, Goal, PredictLabel
from fw_plugins.problem.verifier import Problem, Verifier

# The most sets of classes that are tried for one sample, where several must overtake the label.
MOST_TARGET_SETS = 1000
# Where the budget has room, an example goes this share of its move beyond its thresholds, so that
# it is still one after it has been rounded or written as text.
OVERSHOOT = 1e-4

TOO_HARD = "the integer program was too large, or too close to call"
MISREAD = "the trees, as they were read, do not give the model's own answers"


class TreeModel:
    """A fitted tree classifier and the steps before it, as the solver reads them.

    Raises:
        UnreadableError: The trees or the steps cannot be read.
    """

    def __init__(self, estimator: object) -> None:
        self.preprocessing = Preprocessing(estimator)
        try:
            self.forest = read_forest(self.preprocessing.classifier)
        except (AttributeError, KeyError) as error:
            raise UnreadableError(
                f"this release of the library stores its trees in another form ({error})"
            ) from None
        if self.preprocessing.obstacle is not None:
            raise UnreadableError(self.preprocessing.obstacle)
        self._rows = Estimator(estimator).rows

    def features(self, x: Array) -> Array:
        """Return the values that the trees compare, for flat inputs."""
        try:
            with np.errstate(all="ignore"):
                given = self.preprocessing.transform(self._rows(x))
                return self.forest.values(self.preprocessing.encode(given))
        except ValueError as error:
            raise UnreadableError(
                f"the pipeline refuses a value within eps ({error!s:.80})"
            ) from None

    def starting_scores(self, x: Array) -> Array:
        """Return the constant that the leaves are added to, and check the reading on the way.

        Raises:
            UnreadableError: The library's scores for the flat inputs ``x`` are not those read.
        """
        real = np.asarray(self.forest.real_scores(self.preprocessing.transform(self._rows(x))))
        real = np.c_[np.zeros(len(x)), real] if real.ndim == 1 else real
        rest = real - self.forest.sums(self.features(x))
        rest -= rest[:, :1]
        start = rest[0] if self.forest.is_boosted else np.zeros_like(rest[0])
        if not (np.abs(rest - start) <= self.forest.score_error).all():
            raise UnreadableError(MISREAD)
        return np.asarray(start)


# A `Model` lasts for one evaluation, so a classifier that is fitted anew is read anew.
_READ: WeakKeyDictionary[Model, TreeModel] = WeakKeyDictionary()


def solve_exactly(
    model: Model, problem: Problem, verifier: Verifier, samples: Tensor | None = None
) -> str | None:
    """Break or prove each sample, if the model is a tree ensemble. Otherwise do nothing.

    This is the integer program of Kantchelian, Tygar and Joseph (2016). A search that only queries
    a forest misses the examples that must pass several thresholds at once.

    Args:
        model: The model.
        problem: The samples, their feasible set and their goal.
        verifier: Takes the examples and the proofs. It must have checked the clean samples.
        samples: The samples to solve. By default, all that are open.

    Returns:
        None, or a clause that says why some samples of a tree model are still open.
    """
    estimator = estimator_of(model.module)
    samples = indices(verifier.open) if samples is None else samples
    if estimator is None or not holds_trees(estimator) or len(samples) == 0:
        return None
    try:
        _require_solvable(model, problem)
        if model not in _READ:
            _READ[model] = TreeModel(estimator)
        return _solve(_READ[model], model, problem, verifier, samples)
    except UnreadableError as error:
        return str(error)


def _require_solvable(model: Model, problem: Problem) -> None:
    kind = problem.feasible.kind
    if not isinstance(problem.goal, ClassGoal) or isinstance(problem.goal, PredictLabel):
        raise UnreadableError("the solver knows only the goal of changing the predicted class")
    if not kind.is_box and kind.power is None:
        raise UnreadableError(f"the solver does not know the norm {kind.name}")
    if getattr(model.module, "normalize", None) is not None:
        raise UnreadableError("mean and std are applied outside the pipeline")


def _solve(
    trees: TreeModel, model: Model, problem: Problem, verifier: Verifier, samples: Tensor
) -> str | None:
    reason, feasible = None, problem.feasible.batch(samples)
    if trees.preprocessing.needs_whole_rows and feasible.clean.isnan().any():
        reason = "an imputer fills their empty cells from the other columns"
        samples = samples[~feasible.clean.isnan().any(1).cpu()]
        if len(samples) == 0:
            return reason
        feasible = problem.feasible.batch(samples)
    start = trees.starting_scores(as_array(_origin(feasible)))
    cells = find_cells(trees.forest, trees.preprocessing, feasible, trees.features)
    splits = Splits(trees.forest, trees.preprocessing, cells)

    proved = []
    for sample in samples.split(1):
        if not _solve_sample(splits, start, model, problem, verifier, sample):
            reason = TOO_HARD
        elif not verifier.broken[sample]:
            proved.append(sample)
    # Only now, since a later sample might have shown that the trees were misread.
    verifier.prove(torch.cat([samples[:0], *proved]))
    return reason


def _solve_sample(
    splits: Splits, start: Array, model: Model, problem: Problem, verifier: Verifier, sample: Tensor
) -> bool:
    """Return whether the sample is settled: it has been broken, or it cannot be."""
    feasible = problem.feasible.batch(sample)
    try:
        program = TreeProgram(splits, _choices(splits, feasible), _budget(feasible))
        ways = list(_ways_to_succeed(select(problem.goal, sample), start + program.best_scores))
    except UndecidedError:
        return False
    is_settled = True
    for weights in ways:
        try:
            for solution in program.solutions(weights, start):
                example = _example(program, solution, feasible)
                verifier.verify_inputs(model, problem, sample, example)
                if verifier.broken[sample]:
                    return True
                if solution.is_clear or not feasible.admits(example).all():
                    raise UnreadableError(MISREAD)
        except UndecidedError:
            is_settled = False
    return is_settled


def _ways_to_succeed(goal: Goal, promise: Array) -> Iterator[Array]:
    """Yield matrices of which one must map the scores to positive values, the likeliest first."""
    targets = sorted(indices(goal.candidates[0]).tolist(), key=lambda target: -promise[target])
    if goal.needed > 1 and math.comb(len(targets), goal.needed) > MOST_TARGET_SETS:
        raise UndecidedError
    # The conditions are differences of scores, so unit vectors give their coefficients.
    units = torch.eye(goal.margin_count, device=HOST)
    repeated = select(goal, torch.zeros(goal.margin_count, dtype=torch.long, device=HOST))
    for chosen in combinations(targets, goal.needed):
        rows = repeated.conditions(units, torch.tensor([chosen] * goal.margin_count, device=HOST)).T
        yield as_array(rows[rows.isfinite().all(1)]).astype(float)


def _origin(feasible: FeasibleBatch) -> Tensor:
    """Return the clean samples, flat and as the model sees them."""
    return feasible.inputs(torch.zeros_like(feasible.clean)).flatten(1).to(feasible.clean)


def _moves(feasible: FeasibleBatch, rows: Array) -> Array:
    """Return how far each value of some flat inputs lies from one sample, in eps's units."""
    return as_array(feasible.point(torch.from_numpy(rows)).abs())


def _budget(feasible: FeasibleBatch) -> Budget | None:
    if (power := feasible.region.power) is None:
        return None
    radius = float(feasible.region.radius)
    if feasible.space.slack:  # a whole number of levels is within eps, whatever floats make of it
        radius += feasible.space.slack + radius * NORM_TOLERANCE / 2
    return Budget(power, Fraction(radius) ** max(power, 1))


def _choices(splits: Splits, feasible: FeasibleBatch) -> dict[int, Choices]:
    """Return the cells that one sample can reach in each column."""
    origin, floor, ceiling = (
        as_array(part[0]) for part in (_origin(feasible), feasible.floor, feasible.ceiling)
    )
    firsts, values = {}, {}
    for column, cells in splits.cells.items():
        firsts[column] = cells.index(floor[column])
        reached = slice(firsts[column], cells.index(ceiling[column]) + 1)
        values[column] = origin[column].clip(cells.low[reached], cells.high[reached])
    moves = _moves(feasible, pack(values, origin)) if values else np.zeros((0, 0))
    choices = {}
    for column, own in values.items():
        home = splits.cells[column].index(origin[column]) - firsts[column]
        moves[home, column] = 0
        choices[column] = Choices(firsts[column], home, own, moves[: len(own), column])
    return choices


def _example(program: TreeProgram, solution: Solution, feasible: FeasibleBatch) -> Tensor:
    """Return the input that a solution stands for."""
    origin = _origin(feasible)
    nearest, low, high = (origin.clone() for _ in range(3))
    for column, position in solution.choices.items():
        choices, cells = program.choices[column], program.splits.cells[column]
        nearest[0, column] = float(choices.values[position])
        low[0, column] = float(cells.low[choices.first + position])
        high[0, column] = float(cells.high[choices.first + position])
    farther = feasible.space.grid.nearest(nearest + OVERSHOOT * (nearest - origin))
    farther = farther.clamp(low, high).clamp(feasible.floor, feasible.ceiling)
    fits = program.budget is None or program.budget.allows(_moves(feasible, as_array(farther))[0])
    return farther if fits else nearest
