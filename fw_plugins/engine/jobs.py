"""Submissions: a table of jobs on its way through the engine, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, download, upload
from fw_plugins.core.rows import concatenate, indices, mapped, select, tensors
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.blocks import random_direction
from fw_plugins.search.search import Jobs, State


@dataclass(frozen=True)
class Outcome:
    """What jobs found, on the host, with a row for each. The verifier has not seen it yet.

    Attributes:
        margin: The margin at the job's best point.
        fooled: That point met the goal.
        margins: ``[jobs, K]``: the highest value of each margin, at any point.
        undefined: The model answered some point with NaN or infinity.
        steps: How many steps the job took.
        measures: The search's own record, or None.
    """

    margin: Tensor
    fooled: Tensor
    margins: Tensor
    undefined: Tensor
    steps: Tensor
    measures: Any


class Submission:
    """Jobs on the samples of one problem, from their start to their outcome.

    Args:
        jobs: The jobs.
        problem: Their samples.
        verifier: It holds the points of jobs that start from the best example.
        keeps_last: Also keep each job's last point, which the model has not seen.

    Attributes:
        samples: The distinct samples, in rising order.
        points: The best point of each. Points are large, so a job's own is not kept.
        ranks: The margin at each of those, or infinity for a success.
        last: Each job's last point, if that was asked for.
        passes: The jobs' share of the model's passes.
        seconds: Their share of the time.
        error: Why the jobs could not run, if they could not.
    """

    def __init__(
        self, jobs: Jobs, problem: Problem, verifier: Verifier, *, keeps_last: bool = False
    ) -> None:
        self.jobs, self.problem, self.verifier = jobs, problem, verifier
        self.passes, self.seconds = 0, 0.0
        self.error: Exception | None = None
        self.samples, self._owner = jobs.sample.unique(return_inverse=True)
        self.points = self._room_for(len(self.samples))
        self.last = self._room_for(len(jobs) if keeps_last else 0)
        self.reset()

    def _room_for(self, count: int) -> Tensor:
        feasible = self.problem.feasible
        dtype = feasible.space.low.dtype
        return torch.empty(count, feasible.shape.numel(), dtype=dtype, device=feasible.home)

    def reset(self) -> None:
        """Forget all progress, so that the jobs begin again."""
        self.started = self.finished = 0
        self.ranks = torch.full_like(self.samples, -torch.inf, dtype=torch.float32)
        self._winners = torch.full_like(self.samples, len(self.jobs))
        self._outcome: Outcome | None = None

    @property
    def is_done(self) -> bool:
        """Whether all jobs have ended, or cannot run."""
        return self.finished == len(self.jobs) or self.error is not None

    @property
    def outcome(self) -> Outcome:
        """What the jobs found, once they are done without an error."""
        assert self._outcome is not None
        return self._outcome

    def start(self, count: int) -> State:
        """Return the state of the next ``count`` jobs."""
        rows = slice(self.started, self.started + count)
        self.started += count
        jobs = mapped(lambda column: column[rows], self.jobs)
        batch, goal = self.problem.feasible.batch(jobs.sample), self.problem.goal
        plain = State.at(self._first_points(jobs, batch), batch, select(goal, jobs.sample), jobs)
        state: State = jobs.search.start(plain)
        return state

    def _first_points(self, jobs: Jobs, batch: FeasibleBatch) -> Tensor:
        if jobs.start == "clean":
            return batch.space.origin(len(jobs))
        if jobs.start == "best":
            return self.verifier.points(batch, jobs.sample)
        if jobs.start == "uniform":
            return batch.region.random_point(upload(jobs.seed, batch.space.device))
        direction = random_direction(batch.space.shape, jobs.seed, batch.space.device)
        return batch.region.vertex(direction.to(batch.clean), batch.space.origin(len(jobs)))

    def collect(self, jobs: Tensor, slots: Tensor, state: State) -> None:
        """Take the results of finished ``jobs`` from those ``slots`` of a state that was read."""
        self.finished += len(jobs)
        measures = _on_host(self.jobs.search.measures(state))
        found = select(
            Outcome(
                state.margin, state.fooled, state.margins, state.undefined, state.step, measures
            ),
            slots,
        )
        if self._outcome is None:
            self._outcome = mapped(lambda t: t.new_empty(len(self.jobs), *t.shape[1:]), found)
        mapped(lambda table, rows: table.index_copy_(0, jobs, rows), self._outcome, found)
        if len(self.last):
            _copy_rows(state.point, slots, self.last, jobs)

        # A tie goes to the earlier job, whichever finished first.
        ranks = found.margin.float().masked_fill(found.fooled, torch.inf)
        owner, nobody = self._owner[jobs], len(self.jobs)
        top = self.ranks.scatter_reduce(0, owner, ranks, "amax")
        self._winners = self._winners.where(top == self.ranks, nobody)
        self._winners.scatter_reduce_(0, owner, jobs.where(ranks == top[owner], nobody), "amin")
        self.ranks, wins = top, self._winners[owner] == jobs
        _copy_rows(state.best, slots[wins], self.points, owner[wins])

    def claims(self) -> tuple[Tensor, Tensor]:
        """Return the samples for which some job claims an improvement, and the best points."""
        return best_claims([self])[:2]


def best_claims(submissions: Sequence[Submission]) -> tuple[Tensor, Tensor, Tensor]:
    """Return what is worth verifying from several submissions with one verifier.

    Returns:
        The samples, the best point claimed for each, and the number of the submission behind it.
    """
    margin = submissions[0].verifier.margin
    ranks = torch.full_like(margin, -torch.inf).repeat(len(submissions), 1)
    for row, submission in zip(ranks, submissions, strict=True):
        row[submission.samples] = submission.ranks
    top, winners = ranks.max(0)
    samples, points, owners = [], [], []
    for number, submission in enumerate(submissions):
        mark = margin if submission.jobs.claims_close_calls else margin.clamp_min(0)
        rows = indices(((winners == number) & (top > mark))[submission.samples])
        samples.append(submission.samples[rows])
        owners.append(torch.full_like(rows, number))
        if len(rows) == len(submission.samples):
            points.append(submission.points)
        elif len(rows):
            points.append(select(submission.points, rows))
    return torch.cat(samples), concatenate(points or [submissions[0].points[:0]]), torch.cat(owners)


def _copy_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    if len(source_rows):
        source_rows, on_device = upload(torch.stack([source_rows, target_rows]), source.device)
        values = source.index_select(0, source_rows).to(target.device)
        target.index_copy_(0, target_rows if target.device == HOST else on_device, values)


def _on_host(record: Any) -> Any:
    copies = iter(download(*(tensor for tensor in tensors(record) if not tensor.is_cpu)))
    return mapped(lambda tensor: tensor if tensor.is_cpu else next(copies), record)
