"""A table of jobs on its way through the engine, and what they have found."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fw_plugins.core.random import uniform
from fw_plugins.core.rows import indices, mapped, select
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.blocks import random_direction
from fw_plugins.search.search import Jobs, State

REPORTED = ("margin", "fooled", "leads", "undefined", "step")


class Task:
    def __init__(self, jobs: Jobs, problem: Problem, best: Verifier) -> None:
        self.jobs, self.problem, self.best = jobs, problem, best
        self.started = self.finished = self.passes = 0
        self.seconds = 0.0
        self.found: dict[str, Tensor] = {}
        """A row per job: the fields in ``REPORTED``, and its search's measures."""
        self.error: Exception | None = None
        # Points are large, so only each sample's best is kept.
        self.samples, self._owner = jobs.sample.unique(return_inverse=True)
        self.points = problem.near.clean.new_empty(len(self.samples), problem.near.clean.shape[1])
        """In the order of the samples."""
        self.ranks = torch.full_like(self.samples, -torch.inf, dtype=torch.float32)
        self._winners = torch.full_like(self.samples, len(jobs))

    @property
    def is_done(self) -> bool:
        return self.finished == len(self.jobs) or self.error is not None

    def start(self, count: int, classes: int) -> State:
        """The next ``count`` jobs, on the device."""
        rows, self.started = slice(self.started, self.started + count), self.started + count
        jobs = mapped(lambda column: column[rows], self.jobs)
        samples, device = jobs.sample, self.problem.near.clean.device
        problem, seed = select(self.problem, samples.to(device)), jobs.seed.to(device)
        near, region = problem.near, problem.near.region
        if self.jobs.start == "best":
            point = self.best.points(problem, samples)
        elif self.jobs.start == "vertex":
            point = region.farthest(random_direction(near.space.shape, seed).to(near.clean))
        elif self.jobs.start == "uniform":
            shares = uniform(seed, near.clean.shape[1]).to(near.clean)
            point = region.pull_inside(region.lower.lerp(region.upper, shares))
        else:
            point = torch.zeros_like(near.clean)
        state: State = self.jobs.search.start(State.at(point, problem, jobs, classes))
        return state

    def collect(self, jobs: Tensor, slots: Tensor, state: State) -> None:
        """The finished ``jobs`` lie in those ``slots`` of ``state``."""
        self.finished += len(jobs)
        reported = {name: getattr(state, name) for name in REPORTED}
        for name, values in (reported | self.jobs.search.measures(state)).items():
            if name not in self.found:
                self.found[name] = values.new_empty(len(self.jobs), *values.shape[1:], device="cpu")
            self.found[name][jobs] = select(values, slots).cpu()

        # A tie goes to the earlier job, whichever finished first.
        ranks = (
            self.found["margin"][jobs].float().masked_fill(self.found["fooled"][jobs], torch.inf)
        )
        owner, last = self._owner[jobs], len(self.jobs)
        top = self.ranks.scatter_reduce(0, owner, ranks, "amax")
        self._winners = self._winners.where(top == self.ranks, last)
        self._winners.scatter_reduce_(0, owner, jobs.where(ranks == top[owner], last), "amin")
        self.ranks, wins = top, indices(self._winners[owner] == jobs)
        self.points.index_copy_(
            0, owner[wins].to(state.best.device), select(state.best, slots[wins])
        )

    def claims(self) -> tuple[Tensor, Tensor]:
        """The samples for which some job claims an improvement, and the best such points."""
        return best_claims([self])[:2]


def best_claims(tasks: Sequence[Task]) -> tuple[Tensor, Tensor, Tensor]:
    """For tasks on one problem: samples, their best claimed points, and whose claims those are."""
    margin = tasks[0].best.margin
    ranks = torch.full_like(margin, -torch.inf).repeat(len(tasks), 1)
    for row, task in zip(ranks, tasks, strict=True):
        row[task.samples] = task.ranks
    top, winners = ranks.max(0)
    parts = []
    for number, task in enumerate(tasks):
        mark = margin if task.jobs.claims_close_calls else margin.clamp_min(0)
        rows = indices(((winners == number) & (top > mark))[task.samples])
        parts.append((task.samples[rows], select(task.points, rows), torch.full_like(rows, number)))
    samples, points, owners = map(torch.cat, zip(*parts, strict=True))
    return samples, points, owners
