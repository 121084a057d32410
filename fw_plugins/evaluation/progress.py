"""The progress bar, with the figure so far and the time left."""

import math
from collections.abc import Iterable

from tqdm.auto import tqdm

from fw_plugins.evaluation.group import Group

# The share of a chunk's work that is usually behind it when each stage begins, and at the end.
MILESTONES = (0.03, 0.25, 0.28, 0.45, 0.6, 0.6, 0.6)
FORMAT = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"


class Progress:
    """``weight`` is the number of ranks that each do as much as this one."""

    def __init__(self, total: int | None, *, shown: bool, done: int = 0, weight: int = 1) -> None:
        layout = FORMAT if total else "{desc}: {n:,.0f} samples [{elapsed}{postfix}]"
        self.bar = tqdm(
            total=total,
            initial=done,
            desc="evaluate",
            bar_format=layout,
            disable=not shown,
            smoothing=0,
            miniters=0,
        )
        self.weight, self._before = weight, done
        self._samples = self._standing = 0

    def finish(self, group: Group) -> None:
        self._samples += len(group.chunk.x)
        self._standing += int(group.survivors.sum())

    def show(self, groups: Iterable[Group]) -> None:
        if self.bar.disable:
            return
        samples, standing, done = self._samples, self._standing, float(self._samples)
        for group in (group for group in groups if group.has_begun):
            samples += len(group.chunk.x)
            standing += int(group.survivors.sum())
            done += len(group.chunk.x) * group.share_done(_share(group))
        figure = f"robust at most {standing / max(samples, 1):.1%} of {samples:,}"
        self.bar.set_postfix_str(figure, refresh=False)
        done = min(self._before + self.weight * done, self.bar.total or float("inf"))
        self.bar.update(max(done - self.bar.n, 0))


def _share(group: Group) -> float:
    jobs = sum(len(task.jobs) for task in group.tasks)
    within = sum(task.started + task.finished for task in group.tasks) / max(2 * jobs, 1)
    if group.stage + 1 < len(MILESTONES):
        begin, end = MILESTONES[group.stage : group.stage + 2]
        return begin + (end - begin) * within
    # How long the later searches go on depends on what they find.
    return 1 - (1 - MILESTONES[-1]) * math.exp(min(len(MILESTONES) - group.rounds - within, 0) / 6)
