"""What a stage is: a generator that asks for rounds of work, and is sent their outcomes.

A generator cannot be saved. So a stage writes to the evidence only once an outcome has come back,
and chooses its next round from the evidence alone. Started again on saved evidence, it goes on
where it was.

"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

from fw_plugins.engine.jobs import Outcome
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.models.model import Model
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs

T = TypeVar("T")


@dataclass(frozen=True)
class Round:
    """Tables of jobs that run side by side, each with the name that its cost is booked under."""

    tables: list[tuple[str, Jobs]]


@dataclass(frozen=True)
class Call:
    """Work with a loop of its own, such as a solver, and the name to book its cost under."""

    name: str
    function: Callable[[Model, Problem, Verifier], Any]


Stage = Generator[Round | Call, Any, T]

Policy = Callable[[Evidence, Plan], Stage[None]]
"""A sequence of stages, which attacks one chunk at one radius."""


def run_side_by_side(tables: list[tuple[str, Jobs]]) -> Stage[list[Outcome | None]]:
    """Run tables of jobs. The outcome of one that needs a gradient is None if there is none."""
    outcomes: list[Outcome | None] = yield Round(tables)
    return outcomes


def run_jobs(name: str, jobs: Jobs) -> Stage[Outcome | None]:
    """Run one table of jobs."""
    (outcome,) = yield from run_side_by_side([(name, jobs)])
    return outcome


def call(name: str, function: Callable[[Model, Problem, Verifier], T]) -> Stage[T]:
    """Hand the model, the problem and the verifier to a function, and return its result."""
    result: T = yield Call(name, function)
    return result


def once(stage: Callable[[Evidence, Plan], Stage[None]]) -> Callable[[Evidence, Plan], Stage[None]]:
    """Skip a stage if no sample is left, or if the evidence shows that it has ended before."""

    @wraps(stage)
    def unless_finished(evidence: Evidence, plan: Plan) -> Stage[None]:
        if evidence.unbroken.any() and stage.__name__ not in evidence.finished:
            yield from stage(evidence, plan)
            evidence.finished.append(stage.__name__)

    return unless_finished
