"""The one engine: it keeps a batch of slots full with jobs from any sample, stage or chunk."""

import time
from collections import Counter, deque
from collections.abc import Callable

from fw_plugins.engine.executors import Replay
from fw_plugins.engine.jobs import Task
from fw_plugins.engine.slots import Slots
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.search.search import take_step

# Looking stalls a GPU. A CPU looks after every step, and so never runs a finished job.
STEPS_BETWEEN_LOOKS = 3


class Engine:
    """``draws`` gives the runs of a randomised model to average at a job's step."""

    def __init__(self, model: Model, draws: Callable[[int], int] | None = None) -> None:
        self.model, self.draws = model, draws or (lambda step: model.draws)
        self.steps_between_looks = 1 if model.device.type == "cpu" else STEPS_BETWEEN_LOOKS
        self._slots: dict[object, Slots] = {}
        self._replay = Replay(model)

    def submit(self, *tasks: Task) -> None:
        for task in tasks:
            search = task.jobs.search.shared_part()
            key = search, task.jobs.target.shape[1], task.problem.near.space.norm
            self._slots.setdefault(key, Slots(search, self.model)).queue.append(task)

    def advance(self) -> list[Task]:
        """Refill, take a few steps, and retire. Returns the tasks that have ended.

        Each search needs its own model call. One that fills a batch goes first, and otherwise the
        shortest, so that chunks catch up with each other and share their long searches.
        """
        key = min(self._slots, key=self._order)
        slots = self._slots[key]
        search, began, passes = slots.search, time.perf_counter(), self.model.passes
        state = slots.refill()
        shares = Counter(job[0] for job in slots.jobs if job)
        try:
            for _ in range(min(self.steps_between_looks, slots.steps_left)):
                draws = self.draws(slots.oldest)
                if draws > 1 or not self._replay.replayed(search, state):
                    take_step(search, state, self.model, draws)
                slots.steps += 1
            ended = slots.retire()
        except NoGradientError as error:
            ended = list(dict.fromkeys([*shares, *slots.queue]))
            for task in ended:
                task.error = error
            slots.jobs, slots.queue = [], deque()
        _book(shares, self.model.passes - passes, time.perf_counter() - began)
        if slots.rows == 0:
            del self._slots[key]
        return ended

    def _order(self, key: object) -> tuple[bool, int]:
        return self._slots[key].rows < self.model.batch_size, self._slots[key].length

    def run(self, task: Task, on_look: Callable[[], object] = lambda: None) -> Task:
        """One task on its own."""
        if len(task.jobs):
            self.submit(task)
            while not self.advance():
                on_look()
        if task.error is not None:
            raise task.error
        return task


def _book(shares: Counter[Task], passes: int, seconds: float) -> None:
    rows = shares.total()
    for task, count in shares.items():
        task.seconds += seconds * count / shares.total()
        share = passes * count // rows
        task.passes, passes, rows = task.passes + share, passes - share, rows - count
