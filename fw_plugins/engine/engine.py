"""The engine: it keeps the model's batches full with jobs from any sample, stage or chunk.

Each search has its slots: the running jobs, each in a row of its state, and the queue behind them.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from fw_plugins.core.devices import HOST
from fw_plugins.core.rows import Buffers, layout, tensors
from fw_plugins.engine.executors import FEWEST_RUNS, Execution, Executor, Step
from fw_plugins.engine.jobs import Submission
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.search.search import Search, State, take_step

# Reading which jobs have ended stalls a device, but an ended job wastes its row until then. So a
# device is read after this many steps, or after this share of the steps that the oldest job has
# taken if that is more. The last few steps of a batch run without a read.
STEPS_BETWEEN_READS, SHARE_BETWEEN_READS, LAST_STEPS = 2, 1 / 2, 5
# Capturing a graph costs about as much as inputs of so many values through the model. A size of
# batch gets its own graph only once the graphs of other sizes have wasted as much in its place.
CAPTURE_VALUES = 2**25
# Buffers for small samples have room for a full batch at once, since enlarging ends their graphs.
RESERVED_VALUES = 2**23


class RunningJob(NamedTuple):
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
        self.running: dict[int, RunningJob] = {}
        """By slot."""
        self.size = 0
        """The number of slots that a step runs on. Some may be padding."""
        self.steps_taken = 0
        self._buffers: Buffers[State] | None = None
        self._values = 0
        """The values in one input, once that is known."""
        self._steps: dict[int, Step] = {}
        self._wasted: Counter[int] = Counter()
        """For each size without a graph, the rows that other sizes have wasted in its place."""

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
        lengths = [one.jobs.search.steps for one in self.queue]
        return self.steps_left + max(lengths, default=0) * -(-self.waiting // self._most_jobs)

    @property
    def steps_before_reading(self) -> int:
        """How many steps to take before finding out which jobs have ended."""
        if self.model.device.type == "cpu":
            return 1
        left = self.steps_left
        if not self.search.ends_early or (left <= LAST_STEPS and not self.queue):
            return left
        return min(max(STEPS_BETWEEN_READS, int(SHARE_BETWEEN_READS * self.age)), left)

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
        jobs = len(self.running) + self.waiting
        self.size = self._size_for(jobs)
        count = min(jobs, self.size)
        self._gather_running()
        free = (slot for slot in range(self.size) if slot not in self.running)
        slots, states = [], []
        while self.queue and len(self.running) < count:
            submission = self.queue[0]
            end = min(submission.started + count - len(self.running), len(submission.jobs))
            numbers = range(submission.started, end)
            states.append(submission.start(len(numbers)))
            for number in numbers:
                slots.append(next(free))
                self.running[slots[-1]] = RunningJob(submission, number, self.steps_taken)
            if end == len(submission.jobs):
                self.queue.popleft()
        if self._buffers is None:
            self._buffers = Buffers(states, self.model.device)
            self._values, states = states[0].point.shape[1], []
        reserved = min(RESERVED_VALUES // self._values, self._most_jobs)
        capacity = max(self.size, reserved if self.model.pads else 0)
        if self._buffers.capacity < capacity:
            self._buffers.enlarge(capacity)
            self._steps.clear()  # their graphs read the old memory
        if states:
            self._buffers.write(slots, states)

    def _size_for(self, jobs: int) -> int:
        """Return the size of the batch for so many jobs. If it is smaller, some have to wait."""
        width, count = self.search.width, min(jobs, self._most_jobs)
        if not self.model.pads:
            # Two even batches are faster than a full one and then a few jobs on their own.
            is_last_but_one = count < jobs < 2 * count and not self.model.traits.mixes_samples
            return max(-(-jobs // 2), len(self.running)) if is_last_but_one else count
        size = max(self.model.padded(count * width) // width, count)
        usable = [
            other
            for other, step in self._steps.items()
            if step.graph is not None and other >= len(self.running)
        ]
        if size in usable or not usable:
            return size
        # A larger batch wastes its padding. In a smaller one, the jobs that wait add steps.
        waste = {other: other - size if other > size else count - other for other in usable}
        nearest = min(waste, key=waste.__getitem__)
        rows = waste[nearest] * width
        if (self._wasted[size] + rows * self.steps_ahead) * self._values > CAPTURE_VALUES:
            return size
        self._wasted[size] += rows * min(self.steps_ahead, STEPS_BETWEEN_READS)
        return nearest

    def _gather_running(self) -> None:
        """Move the running jobs that lie beyond the batch's size into its free slots."""
        outside = [slot for slot in self.running if slot >= self.size]
        if self._buffers is not None and outside:
            free = [slot for slot in range(self.size) if slot not in self.running][: len(outside)]
            self._buffers.move_rows(outside, free)
            for old, new in zip(outside, free, strict=True):
                self.running[new] = self.running.pop(old)

    def step(self, draws: int) -> Step:
        """Return the step of the batch at its present size, with ``draws`` calls of the model."""
        assert self._buffers is not None
        is_fixed = draws == (self.search.calls or 1)
        if is_fixed and self.size in self._steps:
            return self._steps[self.size]
        state = self._buffers.rows(self.size)
        blocks = [block[:, : self.size] for block in self._buffers.blocks]
        function = partial(take_step, self.search, state, self.model, draws)
        step = Step(function, blocks, list(tensors(state)))
        if is_fixed:
            self._steps[self.size] = step
        return step

    def retire(self) -> list[Submission]:
        """Free the slots of the finished jobs. Return the submissions that are now done."""
        assert self._buffers is not None
        state = self._buffers.read(self.size)
        is_lowered = self.model.search_dtype is not None and not self.search.is_exact
        if is_lowered and state.undefined[[*self.running]].any():
            raise OverflowError
        finished: dict[Submission, list[tuple[int, int]]] = {}
        for slot, is_done in enumerate(state.done.tolist()):
            if is_done and slot in self.running:
                job = self.running.pop(slot)
                finished.setdefault(job.submission, []).append((job.number, slot))
        for submission, pairs in finished.items():
            numbers, slots = torch.tensor(pairs, device=HOST).unbind(1)
            submission.collect(numbers, slots, state)
        return [submission for submission in finished if submission.is_done]


class Engine:
    """The runner of all searches on one model.

    Args:
        model: The model.
        fewest_runs: A step gets a graph if it is expected to run so often.

    Attributes:
        executor: The runner of single steps.
        draws: A function from a job's step to the calls of a randomised model that are averaged.
    """

    def __init__(self, model: Model, fewest_runs: int = FEWEST_RUNS) -> None:
        self.model, self.executor = model, Executor(model, fewest_runs)
        self.draws: Callable[[int], int] = lambda step: model.draws
        self._slots: dict[Hashable, Slots] = {}

    @property
    def execution(self) -> Execution:
        """How the steps so far have run."""
        return self.executor.execution

    def submit(self, *submissions: Submission) -> None:
        """Queue jobs. Those with the same search, threat and kind of goal share a batch."""
        for submission in submissions:
            jobs, problem = submission.jobs, submission.problem
            if len(jobs) == 0:
                continue
            search = jobs.search.shared_part()
            key = search, layout(jobs.target), problem.feasible.batch_layout, layout(problem.goal)
            if key not in self._slots:
                self._slots[key] = Slots(search, self.model)
            self._slots[key].queue.append(submission)

    def advance(self) -> list[Submission]:
        """Refill one batch, take a few steps, and retire. Return the submissions that have ended.

        If memory runs out, the batch size is halved, and if half precision overflows, it is given
        up. Either way the unfinished submissions begin again.
        """
        key = min((key for key, slots in self._slots.items() if slots.rows), key=self._urgency)
        slots, unfinished = self._slots[key], self._unfinished()
        try:
            ended = self._advance(slots)
        except NoGradientError as error:
            ended = slots.submissions
            for submission in ended:
                submission.error = error
            del self._slots[key]
            return ended
        except (RuntimeError, OverflowError) as error:
            if isinstance(error, OverflowError):
                self.model.give_up_half_precision("it overflowed in half precision")
            else:
                self.model.recover_from(error)
            self.release()
            for submission in unfinished:
                submission.reset()
            self.submit(*unfinished)
            return []
        if slots.rows == 0 and not self.executor.may_capture and not slots.has_graphs:
            del self._slots[key]
        return ended

    def run(
        self, submission: Submission, on_read: Callable[[], object] = lambda: None
    ) -> Submission:
        """Run one submission to its end, and call ``on_read`` whenever its progress is known.

        Raises:
            NoGradientError: If its search needs a gradient that the model does not have.
        """
        self.submit(submission)
        while not submission.is_done:
            self.advance()
            on_read()
        if submission.error is not None:
            raise submission.error
        return submission

    def release(self) -> None:
        """Drop all jobs, and free the graphs and their memory now."""
        self._slots.clear()
        self.executor.release()

    def _unfinished(self) -> list[Submission]:
        return [submission for slots in self._slots.values() for submission in slots.submissions]

    def _urgency(self, key: Hashable) -> tuple[bool, bool, int]:
        """Rank a search: one under way goes on, then one that fills a batch, then the shortest.

        So the chunks keep pace with each other, and share their searches.
        """
        slots = self._slots[key]
        longest = max(submission.jobs.search.steps for submission in slots.submissions)
        has_begun = any(0 < one.started < len(one.jobs) for one in slots.queue)
        return not has_begun, slots.rows < self.model.batch_size, longest

    def _advance(self, slots: Slots) -> list[Submission]:
        began, passes = time.perf_counter(), self.model.passes
        slots.refill()
        shares, ahead, age = slots.shares, slots.steps_ahead, slots.age
        try:
            for taken in range(slots.steps_before_reading):
                draws = slots.search.calls or self.draws(age + taken)
                self.executor.run(slots.step(draws), ahead - taken - 1)
                slots.steps_taken += 1
            return slots.retire()
        finally:
            _share_out(shares, self.model.passes - passes, time.perf_counter() - began)


def _share_out(shares: Counter[Submission], passes: int, seconds: float) -> None:
    """Charge a batch's cost to its submissions, by their numbers of jobs."""
    jobs = shares.total()
    for submission, count in shares.items():
        submission.seconds += seconds * count / shares.total()
        share = passes * count // jobs
        submission.passes += share
        passes, jobs = passes - share, jobs - count
