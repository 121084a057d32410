"""Slots: the running jobs of one search, each in a row of its state, and the queue behind them."""

from collections import Counter, deque
from functools import partial
from typing import Any, NamedTuple

import torch

from fw_plugins.core.rows import tensors
from fw_plugins.core.transfers import HOST
from fw_plugins.engine.buffers import Buffers
from fw_plugins.engine.executors import Step
from fw_plugins.engine.jobs import Submission
from fw_plugins.models.model import Model
from fw_plugins.search.search import Search, State, take_step

# A batch that has a graph already is used for fewer jobs too, if that wastes at most so many rows
# over the steps ahead. Capturing a smaller one would cost about as much.
SPARE_ROWS = 512


class Running(NamedTuple):
    """The job in a slot: its submission, its number there, and the count of steps when it began."""

    submission: Submission
    number: int
    began: int


class Slots:
    """A batch of jobs that share each call of the model.

    Args:
        search: The part of their searches that they share.
        model: The model.
    """

    def __init__(self, search: Search[Any], model: Model) -> None:
        self.search, self.model = search, model
        self.queue: deque[Submission] = deque()
        self.running: dict[int, Running] = {}
        """By slot."""
        self.size = 0
        """The number of slots that a step runs on. Some may be padding."""
        self.steps_taken = 0
        self._buffers: Buffers[State] | None = None
        self._steps: dict[int, Step] = {}

    @property
    def waiting(self) -> int:
        """The number of jobs in the queue."""
        return sum(len(submission.jobs) - submission.started for submission in self.queue)

    @property
    def rows(self) -> int:
        """The number of points that all jobs, running or waiting, would propose in one step."""
        return (len(self.running) + self.waiting) * self.search.width

    @property
    def submissions(self) -> list[Submission]:
        """Those with a job that is running or waiting."""
        return list(
            dict.fromkeys([*(job.submission for job in self.running.values()), *self.queue])
        )

    @property
    def age(self) -> int:
        """The steps that the oldest running job has taken."""
        return self.steps_taken - min(job.began for job in self.running.values())

    @property
    def steps_left(self) -> int:
        """The most steps that a running job may still take."""
        ends = (job.began + job.submission.jobs.search.steps for job in self.running.values())
        return max(ends, default=self.steps_taken) - self.steps_taken

    @property
    def steps_ahead(self) -> int:
        """The most steps until all jobs have ended, if every batch is full."""
        queued = sum((len(one.jobs) - one.started) * one.jobs.search.steps for one in self.queue)
        return self.steps_left + -(-queued // self._most_jobs)

    @property
    def has_graphs(self) -> bool:
        """Whether the buffers are worth keeping for later jobs."""
        return any(step.graph is not None for step in self._steps.values())

    @property
    def shares(self) -> Counter[Submission]:
        """How many running jobs each submission has."""
        return Counter(job.submission for job in self.running.values())

    @property
    def _most_jobs(self) -> int:
        return max(self.model.batch_size // self.search.width, 1)

    def refill(self) -> None:
        """Choose the size of the batch, and start waiting jobs in its free slots."""
        count = min(len(self.running) + self.waiting, self._most_jobs)
        self._resize(self._size_for(count))
        free = (slot for slot in range(self.size) if slot not in self.running)
        while self.queue and len(self.running) < count:
            submission = self.queue[0]
            end = min(submission.started + count - len(self.running), len(submission.jobs))
            numbers = range(submission.started, end)
            slots = [next(free) for _ in numbers]
            state = submission.start(len(numbers))
            if self._buffers is None:
                self._buffers = Buffers(state, self.size, self.model.device)
            self._buffers.write(slots, state)
            for slot, number in zip(slots, numbers, strict=True):
                self.running[slot] = Running(submission, number, self.steps_taken)
            if end == len(submission.jobs):
                self.queue.popleft()

    def _size_for(self, count: int) -> int:
        if not self.model.pads:
            return count
        width = self.search.width
        size = max(self.model.padded(count * width) // width, count)
        captured = [n for n, step in self._steps.items() if n >= count and step.graph is not None]
        if captured and (min(captured) - size) * width * self.steps_ahead <= SPARE_ROWS:
            return min(captured)
        return size

    def _resize(self, size: int) -> None:
        """Move the running jobs into the first ``size`` slots, of larger buffers if need be."""
        self.size, buffers = size, self._buffers
        if buffers is None:
            return
        if size > buffers.capacity:
            self._buffers, self._steps = None, {}
            if self.running:
                self._buffers = buffers.enlarged(size)
        elif outside := [slot for slot in self.running if slot >= size]:
            free = [slot for slot in range(size) if slot not in self.running][: len(outside)]
            buffers.move_rows(outside, free)
            for old, new in zip(outside, free, strict=True):
                self.running[new] = self.running.pop(old)

    def step(self, draws: int) -> Step:
        """Return the step of the batch at its present size, with ``draws`` calls of the model."""
        assert self._buffers is not None
        if draws == 1 and self.size in self._steps:
            return self._steps[self.size]
        state = self._buffers.rows(self.size)
        blocks = [block[:, : self.size] for block in self._buffers.blocks]
        function = partial(take_step, self.search, state, self.model, draws)
        step = Step(function, blocks, list(tensors(state)))
        if draws == 1:
            self._steps[self.size] = step
        return step

    def retire(self) -> list[Submission]:
        """Free the slots of the finished jobs. Return the submissions that are now done."""
        assert self._buffers is not None
        state = self._buffers.read(self.size)
        finished: dict[Submission, list[tuple[int, int]]] = {}
        for slot, is_done in enumerate(state.done.tolist()):
            if is_done and slot in self.running:
                job = self.running.pop(slot)
                finished.setdefault(job.submission, []).append((job.number, slot))
        for submission, pairs in finished.items():
            numbers, slots = torch.tensor(pairs, device=HOST).unbind(1)
            submission.collect(numbers, slots, state)
        return [submission for submission in finished if submission.is_done]
