"""An attack on tree ensembles as an integer program (Kantchelian, Tygar and Joseph, 2016).

A search that only queries a forest misses examples that must pass several thresholds at once.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_matrix
from torch import Tensor

from fw_plugins.core.rows import select
from fw_plugins.evaluation.members import verify_outside
from fw_plugins.models.model import Model
from fw_plugins.models.numpy_models import as_array, estimator_of
from fw_plugins.models.trees import Forest, Tree, forest_of
from fw_plugins.problem.verifier import Problem, Verifier

# A sample with more leaves within reach is left to the other searches, as is one that takes the
# solver more branches. Neither limit is a time, so that a run repeats.
MOST_LEAVES, MOST_BRANCHES = 4000, 200
# Above the solver's tolerance.
LEAD = 1e-5
# The share by which a feature passes its threshold, since trees round their inputs to float32.
BEYOND = 4 * float(np.finfo(np.float32).eps)

Crossing = tuple[int, bool, float]
"""A feature, whether it rises, and the threshold that it passes."""


def solve_exactly(
    model: Model, problem: Problem, verifier: Verifier, samples: Tensor
) -> str | None:
    estimator = estimator_of(model.module)
    if estimator is None or getattr(model.module, "normalize", None) is not None:
        return None
    if (forest := forest_of(estimator)) is not None:
        verify_outside(partial(_attack, forest), model, problem, verifier, samples)
    return None


def _attack(forest: Forest, model: Model, problem: Problem) -> Tensor:
    near, goal = problem.feasible.batch(), problem.goal
    found = near.clean.clone()
    logits = model.scores(near.inputs(torch.zeros_like(found))).logits
    unit = torch.eye(model.classes, device=found.device)
    for row, leads in enumerate(goal.margins(logits)):
        program = _Program(forest, problem, row)
        if len(program.leaves) > MOST_LEAVES:
            continue
        start = as_array(logits[row]) - program.clean_scores if forest.is_boosted else 0
        own = select(goal, torch.full((model.classes,), row, device="cpu"))
        ranked = leads.argsort(descending=True)[: int((leads > -torch.inf).sum())]
        for targets in ranked.unfold(0, goal.needed, 1) if len(ranked) >= goal.needed else ():
            # The conditions are linear in the scores, so unit vectors give their coefficients.
            rows = own.conditions(unit, targets.expand(model.classes, -1)).T
            weights = as_array(rows[rows.isfinite().all(1)])
            if (example := program.solve(weights, start)) is not None:
                found[row] = torch.from_numpy(example)
                break
    return found


class _Program:
    """For one sample. A variable says that a leaf is reached, or that a threshold is passed."""

    def __init__(self, forest: Forest, problem: Problem, row: int) -> None:
        near, self.forest = problem.feasible.batch(), forest
        self.x = as_array(near.clean[row]).astype(np.float64)
        self.clean, self.low, self.high = (
            (as_array(part[row]) * forest.factor + forest.shift).astype(np.float32).astype(float)
            for part in (near.clean, near.floor, near.ceiling)
        )
        std = 1 if near.space.std is None else near.space.std.expand_as(near.clean)[row]
        self.price = as_array(std / near.region.eps[row]) / forest.factor
        """The share of eps that a move by 1 takes."""
        self.power = near.region.power
        self.leaves: list[NDArray[Any]] = []
        self.splits: list[tuple[Crossing, range, range]] = []
        """With the leaves that need the crossing, and those that forbid it."""
        self.trees = [self._walk(tree, 0, {}) for tree in forest.trees]
        self.clean_scores = sum(self.leaves[leaves[0]] for leaves in self.trees)

    def _cost(self, crossing: Crossing) -> float:
        feature, _, threshold = crossing
        share = abs(threshold - self.clean[feature]) * self.price[feature]
        return 0.0 if self.power is None else float(share**self.power)

    def _walk(self, tree: Tree, node: int, spent: dict[int, float]) -> range:
        """The leaves within reach below ``node``. The first is the one that costs nothing more."""
        first = len(self.leaves)
        while tree.left[node] > 0:
            feature, threshold = int(tree.feature[node]), float(tree.threshold[node])
            rises = bool(self.clean[feature] <= threshold)
            node, other = (tree.left[node], tree.right[node])[:: 1 if rises else -1]
            if self.low[feature] <= threshold < self.high[feature]:
                crossing = feature, rises, threshold
                more = spent | {feature: max(spent.get(feature, 0), self._cost(crossing))}
                if sum(more.values()) <= 1:
                    forbidding = self._walk(tree, node, spent)
                    self.splits.append((crossing, self._walk(tree, other, more), forbidding))
                    return range(first, len(self.leaves))
        self.leaves.append(tree.scores[node])
        return range(first, first + 1)

    def solve(self, weights: NDArray[Any], start: Any) -> NDArray[Any] | None:
        """An input at which ``weights @ scores`` is positive in each row, or a tie that wins."""
        gains = weights @ np.array(self.leaves).T
        least = LEAD * (weights.argmax(1) > weights.argmin(1)) - (weights * start).sum(1)
        if (np.maximum.reduceat(gains, [t[0] for t in self.trees], 1).sum(1) < least).any():
            return None
        crossings = sorted({split[0] for split in self.splits}, key=self._order)
        column = {crossing: len(self.leaves) + n for n, crossing in enumerate(crossings)}
        rows = self._rules(column)
        rows += [(dict(enumerate(g)), low, np.inf) for g, low in zip(gains, least, strict=True)]
        cells = [(n, *cell) for n, row in enumerate(rows) for cell in row[0].items()]
        row_numbers, columns, values = zip(*cells, strict=True)
        count = len(self.leaves) + len(crossings)
        matrix = coo_matrix((values, (row_numbers, columns)), (len(rows), count))
        found = milp(
            -np.pad(gains.sum(0), (0, len(crossings))),
            integrality=np.arange(count) >= len(self.leaves),
            bounds=Bounds(0, 1),
            constraints=LinearConstraint(matrix, [r[1] for r in rows], [r[2] for r in rows]),
            options={"node_limit": MOST_BRANCHES, "mip_rel_gap": np.inf},  # any example will do
        ).x
        if found is None:
            return None
        x, factor, shift = self.x.copy(), self.forest.factor, self.forest.shift
        for feature, rises, threshold in (c for c in crossings if found[column[c]] > 0.5):
            edge = (threshold - shift[feature]) / factor[feature]
            size = max(abs(edge), abs(self.x[feature]), abs(threshold / factor[feature]), 1e-30)
            x[feature] = edge + (1 if rises else -1) * BEYOND * size
        return x

    def _order(self, crossing: Crossing) -> tuple[int, bool, float]:
        """Along each feature, in each direction, the nearest first."""
        feature, rises, threshold = crossing
        return feature, rises, threshold if rises else -threshold

    def _rules(self, column: dict[Crossing, int]) -> list[tuple[dict[int, float], float, float]]:
        """Each has its coefficients, and the least and the most that their sum may be."""
        rules: list[Any] = [(dict.fromkeys(leaves, 1), 1, 1) for leaves in self.trees]
        for crossing, needing, forbidding in self.splits:
            rules.append((dict.fromkeys(needing, 1) | {column[crossing]: -1}, -np.inf, 0))
            rules.append((dict.fromkeys(forbidding, 1) | {column[crossing]: 1}, -np.inf, 1))
        budget: dict[int, float] = {}
        directions: dict[int, dict[int, float]] = defaultdict(dict)
        for before, crossing in zip([None, *column], column, strict=False):
            budget[column[crossing]] = self._cost(crossing)
            if before is not None and before[:2] == crossing[:2]:  # it lies behind that one
                rules.append(({column[crossing]: 1, column[before]: -1}, -np.inf, 0))
                budget[column[crossing]] -= self._cost(before)
            else:
                directions[crossing[0]][column[crossing]] = 1
        return [*rules, *((row, -np.inf, 1) for row in (budget, *directions.values()))]
