"""The scheduler: each method is tried on a few samples, and goes as far as its gains make it worth.

It serves the ensemble, the relaxed model, a worst case and the shortening of examples.
They differ in their score, and in how much of a gain is worth a round.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices
from fw_plugins.engine.jobs import Outcome
from fw_plugins.evaluation.ensemble.evidence import Evidence, highest_among
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.stage import Stage, run_side_by_side
from fw_plugins.search.search import Jobs, Search

# The key that sets the choice of a trial's samples apart from the searches' random numbers.
TRIAL_DRAW = -8


@dataclass(frozen=True, kw_only=True, eq=False)
class Method(ABC):
    """A search with its rounds, and with what the scheduler must know to spend on it.

    A method is built anew from the evidence before each round, so it has no state of its own.
    """

    name: str
    """The key of its record, and of its seeds."""
    stage: str
    """The name that its cost is booked under."""
    searches: Sequence[Search[Any]]
    """One search for each round, which says what the round costs."""
    applies: Tensor
    """The samples that its trial and the audit may choose from."""
    trial_size: int = 0
    """So many samples get its first round whatever it yields, so that its gain is measured."""
    required_for: Tensor | None = None
    """All of these samples get its first round."""
    audited_rounds: int = 0
    """The number of its rounds that belong to the full effort."""

    @property
    def has_gradient(self) -> bool:
        """Whether its searches follow a gradient."""
        return self.searches[0].has_gradient

    def score(self, evidence: Evidence) -> Tensor:
        """Return what the method raises in each sample. A gain is a rise of it."""
        return evidence.margin.clone()

    def trial_order(self, evidence: Evidence) -> Tensor:
        """Return values that are highest for the samples of the trial: by default, random ones."""
        return derive(evidence.seeds, TRIAL_DRAW)

    def kinds_of_sample(self, evidence: Evidence) -> list[Tensor]:
        """Return masks of the samples that are alike. Each kind gets a trial of its own."""
        return [torch.ones_like(evidence.unbroken)]

    @abstractmethod
    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        """Return for each round the samples on which the gains so far make it worth its cost."""

    def further_targets(self, evidence: Evidence, plan: Plan) -> tuple[int, Tensor] | None:
        """Return a round, and the ``[samples, K]`` targets that are due for it on their own."""
        return None

    @abstractmethod
    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        """Return the jobs of one round, for a mask of samples or of targets."""

    def gains(self, evidence: Evidence, run: "Run", before: Tensor) -> Tensor:
        """Return each job's gain, and write down whatever else the method learns from a run.

        ``before`` is the score as it was ahead of the round.
        """
        return (self.score(evidence) - before)[run.jobs.sample]


class Run(NamedTuple):
    """One table of jobs of a method's round, with what it was asked for and what it found."""

    number: int
    wanted: Tensor
    jobs: Jobs
    outcome: Outcome | None


Methods = Callable[[Evidence, Plan], Iterable[Sequence[Method]]]
"""Yields groups of methods. Those of a group run side by side, which keeps the batches full, and a
group waits until those before it have nothing left to do, so that it is judged by what it adds."""


def schedule(evidence: Evidence, plan: Plan, methods_of: Methods) -> Stage[None]:
    """Run methods round by round, until none has a sample left that is worth its cost."""
    while evidence.unbroken.any():
        groups = (
            [(method, *due) for method in group for due in _due(evidence, plan, method)]
            for group in methods_of(evidence, plan)
        )
        if (rounds := next(filter(None, groups), None)) is None:
            return
        asked = [
            (method, Run(number, wanted, jobs, None))
            for method, number, wanted in rounds
            for jobs in method.tables(evidence, plan, number, wanted)
            if len(jobs)
        ]
        before = {method: method.score(evidence) for method, *_ in rounds}
        tables = [(method.stage, run.jobs) for method, run in asked]
        outcomes = (yield from run_side_by_side(tables)) if tables else []
        for method, number, wanted in rounds:
            samples = indices(wanted if wanted.ndim == 1 else wanted.any(1))
            evidence.of(method.name).add_gains(
                number, samples, evidence.margin.new_zeros(len(samples))
            )
        for (method, run), outcome in zip(asked, outcomes, strict=True):
            gains = method.gains(evidence, run._replace(outcome=outcome), before[method])
            evidence.of(method.name).add_gains(run.number, run.jobs.sample, gains)


def _due(evidence: Evidence, plan: Plan, method: Method) -> Iterator[tuple[int, Tensor]]:
    """Yield each of a method's rounds that is due now, with its samples or its targets."""
    record, is_busy = evidence.of(method.name), torch.zeros_like(evidence.unbroken)
    for number, wanted in enumerate(method.worthwhile(evidence, plan)):
        is_open = evidence.unbroken & ~record.has_run(number)
        if number == 0:
            wanted = wanted | _on_trial(evidence, method)
            wanted = wanted if method.required_for is None else wanted | method.required_for
        # A sample is in one of a method's rounds at a time, so that each can build on the last.
        wanted = wanted & is_open & ~is_busy
        is_busy = is_busy | wanted
        if number < method.audited_rounds:  # whatever its trial has shown
            wanted = wanted | (evidence.full_effort & method.applies & is_open)
        if wanted.any():
            yield number, wanted
    if (further := method.further_targets(evidence, plan)) is not None and further[1].any():
        yield further


def _on_trial(evidence: Evidence, method: Method) -> Tensor:
    """Return the samples on which a method's gain is still to be measured."""
    tried = evidence.of(method.name).has_run(0)
    wanted = torch.zeros_like(tried)
    for alike in method.kinds_of_sample(evidence) if method.trial_size else ():
        if (count := method.trial_size - int((tried & alike).sum())) > 0:
            among = alike & method.applies & evidence.unbroken & ~tried
            wanted |= highest_among(method.trial_order(evidence), among, count)
    return wanted
