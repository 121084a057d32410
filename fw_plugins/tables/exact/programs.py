"""Mixed-integer linear programs, built row by row and solved by SciPy's HiGHS."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_matrix

Array = NDArray[Any]
Term = tuple[Any, Any]
"""Some variables, with one coefficient for all or one for each."""

# No limit is a time, so that a run repeats. A sample beyond one is left to the searches.
MOST_BRANCHES = 500
# Ten times the solver's tolerance, for a row whose largest coefficient is 1.
SLACK = 1e-5
# HiGHS ignores coefficients up to 1e-9. Those below this share of their row's largest are taken out
# here instead, and the row is loosened by all that they could add.
SMALLEST_FACTOR = 1e-7
# SciPy gives this status to a program that HiGHS refuses, too. Only its message tells them apart.
MILP_INFEASIBLE, INFEASIBLE_MESSAGE = 2, "The problem is infeasible"


class UndecidedError(Exception):
    """A program has met one of its limits."""


class _Row(NamedTuple):
    variables: Array
    factors: Array
    least: float
    most: float
    tightening: float


class IntegerProgram:
    """Linear rows over bounded variables, some of which are whole."""

    def __init__(self) -> None:
        self._variables: list[tuple[float, float, bool]] = []
        self._rows: list[_Row] = []

    def add_variables(
        self, count: int, low: float = 0, high: float = 1, *, whole: bool = True
    ) -> Array:
        """Add variables, and return their numbers."""
        self._variables += [(low, high, whole)] * count
        return np.arange(len(self._variables) - count, len(self._variables))

    def add_row(
        self, *terms: Term, least: float = -np.inf, most: float = np.inf, tightening: float = 0.0
    ) -> None:
        """Bound a sum. A tight solution stays below ``most`` by ``tightening``."""
        variables = np.concatenate([own for own, _ in terms]).astype(int)
        factors = np.concatenate([np.full(len(own), factor, float) for own, factor in terms])
        size = float(np.abs(factors).max(initial=0)) or 1.0
        if not np.isfinite(size):
            raise UndecidedError
        is_tiny = np.abs(factors) < SMALLEST_FACTOR * size
        for variable, factor in zip(variables[is_tiny], factors[is_tiny], strict=True):
            adds = [factor * end for end in self._variables[variable][:2]] if factor else [0]
            least, most = least - max(adds), most - min(adds)
        kept = variables[~is_tiny], factors[~is_tiny] / size
        self._rows.append(_Row(*kept, least / size, most / size, tightening / size))

    def solve(self, objective: Term, *, best: bool = True, tight: bool = False) -> Array | None:
        """Return the variables' values in a solution, or None if there is provably none.

        Args:
            objective: What to maximise.
            best: Go on to the best solution, instead of stopping at the first.
            tight: Apply each row's ``tightening``.

        Raises:
            UndecidedError: The solver has neither a solution nor a proof.
        """
        low, high, is_whole = zip(*self._variables, strict=True)
        variables, factors, least, most, tightening = zip(*self._rows, strict=True)
        starts = np.cumsum([0, *map(len, variables)])
        parts = np.concatenate(factors), np.concatenate(variables), starts
        costs = np.zeros(len(low))
        costs[objective[0]] = -np.asarray(objective[1])
        result = milp(
            costs,
            integrality=is_whole,
            bounds=Bounds(low, high),
            constraints=LinearConstraint(
                csr_matrix(parts, (len(least), len(low))),
                least,
                np.subtract(most, tightening) if tight else most,
            ),
            options={"node_limit": MOST_BRANCHES, "mip_rel_gap": 0.0 if best else np.inf},
        )
        if result.x is not None:
            return np.asarray(result.x)
        if result.status == MILP_INFEASIBLE and result.message.startswith(INFEASIBLE_MESSAGE):
            return None
        raise UndecidedError
