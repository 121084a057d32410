"""Solves each sample exactly: the model confirms an example, or none can exist."""

import math
from collections.abc import Iterator
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fw_plugins.core.devices import HOST
from fw_plugins.core.rows import indices, select
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import as_array
from fw_plugins.problem.goals import ClassGoal, Goal, PredictLabel
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tables.columns import EMPTY
from fw_plugins.tables.estimators import Estimator
from fw_plugins.tables.exact.programs import Array, UndecidedError
from fw_plugins.tables.exact.readers import (
    MISREAD,
    LinearEstimator,
    LinearNetwork,
    ReadModel,
    SampleProgram,
    TreeModel,
    is_linear,
)
from fw_plugins.tables.exact.rows import AllowedRows, is_expressible
from fw_plugins.tables.pipelines import UnreadableError
from fw_plugins.tables.space import TableSpace
from fw_plugins.tables.trees import holds_trees
from fw_plugins.tasks.regression import ExceedTolerance

# The most sets of classes that are tried for one sample, where several must overtake the label.
MOST_TARGET_SETS = 1000
# A reading is tested on about so many rows of each kind in all, and at least so many for a sample.
TESTED_ROWS, FEWEST_TESTED_ROWS = 256, 4

# A `Model` lasts for one evaluation, so a classifier that is fitted anew is read anew.
_READ: WeakKeyDictionary[Model, ReadModel] = WeakKeyDictionary()


def solve_exactly(
    model: Model, problem: Problem, verifier: Verifier, samples: Tensor | None = None
) -> str | None:
    """Break or prove each sample of a fitted tree ensemble or linear model.

    A linear torch model is solved on a table with constraints. For any other model, do nothing.

    Args:
        model: The model.
        problem: The samples, their feasible set and their goal.
        verifier: Takes the examples and the proofs. It must have checked the clean samples.
        samples: The samples to solve. By default, all that are open.

    Returns:
        None, or a clause that says why some samples of a tree model are still open. The searches
        miss examples in trees that must pass several thresholds at once, but do well on the rest.
    """
    module = getattr(model.module, "network", model.module)
    samples = indices(verifier.open) if samples is None else samples
    if len(samples) == 0:
        return None
    has_trees = isinstance(module, Estimator) and holds_trees(module.estimator)
    try:
        if isinstance(module, Estimator):
            read = _read_estimator(model, module, problem, samples)
        else:
            read = _read_network(model, problem, samples)
        reason = _solve(read, model, problem, verifier, samples)
    except UnreadableError as error:
        reason = str(error)
    return reason if has_trees else None


def _read_estimator(
    model: Model, module: Estimator, problem: Problem, samples: Tensor
) -> ReadModel:
    has_trees = holds_trees(module.estimator)
    if not has_trees and not is_linear(module.estimator):
        raise UnreadableError("the model is neither linear nor made of trees")
    _require_solvable(problem, samples, regresses=module.suggested_task == "Regression")
    if getattr(model.module, "normalize", None) is not None:
        raise UnreadableError("mean and std are applied outside the pipeline")
    if model not in _READ:
        _READ[model] = TreeModel(module) if has_trees else LinearEstimator(module)
    return _READ[model]


def _read_network(model: Model, problem: Problem, samples: Tensor) -> ReadModel:
    """Read it anew each time, since training may have changed its weights."""
    if not isinstance(problem.feasible.space, TableSpace):
        raise UnreadableError("without constraints, one step of the search solves a linear model")
    regresses = isinstance(problem.goal, ExceedTolerance)
    _require_solvable(problem, samples, regresses=regresses)
    # The first row and the last may be free in other columns, and random rows move all of those.
    ends = [AllowedRows(problem.feasible.batch(sample)) for sample in samples[[0, -1]].split(1)]
    rows = np.concatenate([one.spread_out(FEWEST_TESTED_ROWS, 0) for one in ends])
    return LinearNetwork(model, ends[0].tensor(rows), regresses=regresses)


def _require_solvable(problem: Problem, samples: Tensor, *, regresses: bool) -> None:
    kind = ExceedTolerance if regresses else ClassGoal
    if not isinstance(problem.goal, kind) or isinstance(problem.goal, PredictLabel):
        raise UnreadableError("the solver knows only a wrong class, and a regressor's tolerance")
    if not is_expressible(problem.feasible.batch(samples[:1])):
        raise UnreadableError(f"the solver does not know the norm {problem.feasible.kind.name}")


def _solve(
    read: ReadModel, model: Model, problem: Problem, verifier: Verifier, samples: Tensor
) -> str | None:
    reason = None
    has_gaps = (problem.feasible.batch(samples).clean == EMPTY).any(1).cpu()
    if read.needs_whole_rows and has_gaps.any():
        reason = "an imputer fills their empty cells from the other columns"
        samples = samples[~has_gaps]
        if len(samples) == 0:
            return reason
    program_of = read.prepare(problem.feasible.batch(samples))
    proved, tests = [], []
    count = max(TESTED_ROWS // len(samples), FEWEST_TESTED_ROWS)
    for sample in samples.split(1):
        allowed = AllowedRows(problem.feasible.batch(sample))
        try:
            program = program_of(allowed)
            is_settled = _solve_sample(program, allowed, model, problem, verifier, sample)
        except UndecidedError:
            is_settled = False
        if not is_settled:
            reason = "the integer program was too large, or too close to call"
        elif not verifier.broken[sample]:
            rows = allowed.spread_out(count, int(sample))
            scores, error = program.scores(rows)
            tests.append((rows, scores, np.full(len(rows), error)))
            proved.append(sample)
    if proved:  # only now, since any sample may show that the model was misread
        read.require_same(model, *map(np.concatenate, zip(*tests, strict=True)))
        if not problem.feasible.space.guessed_columns:
            verifier.prove(torch.cat(proved))
    return reason


def _solve_sample(
    program: SampleProgram,
    allowed: AllowedRows,
    model: Model,
    problem: Problem,
    verifier: Verifier,
    sample: Tensor,
) -> bool:
    """Return whether the sample is settled: it has been broken, or it cannot be."""
    is_settled = True
    for weights in _ways_to_succeed(select(problem.goal, sample), program.highest):
        try:
            for row, is_clear in program.examples(weights):
                verifier.verify_inputs(model, problem, sample, allowed.tensor(row))
                if verifier.broken[sample]:
                    return True
                if is_clear:
                    raise UnreadableError(MISREAD)
        except UndecidedError:
            is_settled = False
    return is_settled


def _ways_to_succeed(goal: Goal, promise: Array) -> Iterator[Array]:
    """Yield matrices of which one must map the scores to positive values, the likeliest first."""
    if isinstance(goal, ExceedTolerance):
        yield from as_array(goal.half_planes()[0, goal.candidates[0], None]).astype(float)
        return
    targets = sorted(indices(goal.candidates[0]).tolist(), key=lambda target: -promise[target])
    if goal.needed > 1 and math.comb(len(targets), goal.needed) > MOST_TARGET_SETS:
        raise UndecidedError
    # The conditions are differences of scores, so unit vectors give their coefficients.
    units = torch.eye(goal.margin_count, device=HOST)
    repeated = select(goal, torch.zeros(len(units), dtype=torch.long, device=HOST))
    for chosen in combinations(targets, goal.needed):
        rows = repeated.conditions(units, torch.tensor([chosen] * len(units), device=HOST)).T
        yield as_array(rows[rows.isfinite().all(1)]).astype(float)
