"""The engine: it keeps the model's batches full with jobs from any sample, stage or chunk."""

import time
from collections import Counter
from collections.abc import Callable, Hashable

from fw_plugins.core.rows import layout
from fw_plugins.engine.executors import Execution, Executor
from fw_plugins.engine.jobs import Submission
from fw_plugins.engine.slots import Slots
from fw_plugins.models.model import Model, NoGradientError


class Engine:
    """The runner of all searches on one model.

    Args:
        model: The model.

    Attributes:
        executor: The runner of single steps.
        draws: A function from a job's step to the calls of a randomised model that are averaged.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.executor = model, Executor(model)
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

        If memory runs out, the batch size is halved and the unfinished submissions begin again.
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
        except RuntimeError as error:
            self.model.recover_from(error)
            self._slots.clear()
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
                self.executor.run(slots.step(self.draws(age + taken)), ahead - taken - 1)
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
