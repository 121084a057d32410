"""The running jobs of one search, a row of its state for each, and the queue behind them."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.rows import concatenate, mapped, overwrite, pad, select
from fw_plugins.engine.jobs import Task
from fw_plugins.models.model import Model
from fw_plugins.search.search import Search, State


class Slots:
    def __init__(self, search: Search[Any], model: Model) -> None:
        self.search, self.model = search, model
        self.queue: deque[Task] = deque()
        self.state: State | None = None
        self.jobs: list[tuple[Task, int, int] | None] = []
        """For each slot: the task, the job's number, and ``steps`` when it began."""
        self.steps = 0

    @property
    def rows(self) -> int:
        return (len(self.jobs) - self.jobs.count(None) + self._waiting) * self.search.width

    @property
    def length(self) -> int:
        tasks = {*self.queue, *(job[0] for job in self.jobs if job)}
        return max(task.jobs.search.steps for task in tasks)

    @property
    def oldest(self) -> int:
        return self.steps - min(job[2] for job in self.jobs if job)

    @property
    def steps_left(self) -> int:
        return max(job[2] + job[0].jobs.search.steps for job in self.jobs if job) - self.steps

    @property
    def _waiting(self) -> int:
        return sum(len(task.jobs) - task.started for task in self.queue)

    def refill(self) -> State:
        """New jobs take the free slots in place, so the cost grows only with their number."""
        width, model = self.search.width, self.model
        count = min(self.rows // width, max(model.batch_size // width, 1))
        size = max(model.padded(count * width) // width, count) if model.pads else count
        self._shrink(size)
        while self.queue and (room := count - len(self.jobs) + self.jobs.count(None)):
            task = self.queue[0]
            numbers = range(task.started, min(task.started + room, len(task.jobs)))
            self._place(
                task.start(len(numbers), model.classes), [(task, n, self.steps) for n in numbers]
            )
            if task.started == len(task.jobs):
                self.queue.popleft()
        assert self.state is not None
        if size > len(self.jobs):
            self.state = mapped(lambda tensor: pad(tensor, size), self.state)
            self.jobs += [None] * (size - len(self.jobs))
        return self.state

    def _shrink(self, size: int) -> None:
        moving = [slot for slot in range(size, len(self.jobs)) if self.jobs[slot]]
        if moving:
            free = self._free()[: len(moving)]
            overwrite(self.state, self._index(free), select(self.state, self._index(moving)))
            for slot, source in zip(free, moving, strict=True):
                self.jobs[slot] = self.jobs[source]
        if size < len(self.jobs):
            self.state, self.jobs = (
                mapped(lambda tensor: tensor[:size], self.state),
                self.jobs[:size],
            )

    def _place(self, state: State, jobs: list[tuple[Task, int, int]]) -> None:
        if self.state is None or not any(self.jobs):
            self.state, self.jobs = state, list(jobs)
            return
        free = self._free()[: len(jobs)]
        overwrite(self.state, self._index(free), mapped(lambda tensor: tensor[: len(free)], state))
        for slot, job in zip(free, jobs, strict=False):
            self.jobs[slot] = job
        if len(jobs) > len(free):
            self.state = concatenate(
                [self.state, mapped(lambda tensor: tensor[len(free) :], state)]
            )
            self.jobs += jobs[len(free) :]

    def retire(self) -> list[Task]:
        assert self.state is not None
        finished: dict[Task, list[tuple[int, int]]] = {}
        for slot, is_done in enumerate(self.state.done.tolist()):
            if is_done and (job := self.jobs[slot]):
                finished.setdefault(job[0], []).append((job[1], slot))
                self.jobs[slot] = None
        for task, pairs in finished.items():
            numbers, slots = torch.tensor(pairs, device="cpu").unbind(1)
            task.collect(numbers, slots, self.state)
        return [task for task in finished if task.is_done]

    def _free(self) -> list[int]:
        return [slot for slot, job in enumerate(self.jobs) if job is None]

    def _index(self, slots: list[int]) -> Tensor:
        return torch.tensor(slots, dtype=torch.long, device=self.model.device)
