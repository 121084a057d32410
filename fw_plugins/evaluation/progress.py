"""The progress bar of an evaluation, with the figure so far and the time left."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor
from tqdm.auto import tqdm

WITH_TOTAL = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
WITHOUT_TOTAL = "{desc}: {n:,.0f} samples [{elapsed}{postfix}]"


class Running(Protocol):
    """What the bar reads of a chunk that is being attacked."""

    @property
    def has_begun(self) -> bool:
        """Whether its clean samples have been judged."""

    @property
    def survivors(self) -> Tensor:
        """Whether each of its samples is unbroken so far."""

    @property
    def share_done(self) -> float:
        """An estimate of how much of its work is done, from 0 to 1."""


class ProgressBar:
    """A tqdm bar over the samples of an evaluation.

    Args:
        total: The number of samples, or None if the data does not say.
        shown: Whether the bar is drawn.
        done: The samples that an earlier start has finished.
        weight: The number of ranks that each do as much work as this one.
    """

    def __init__(self, total: int | None, *, shown: bool, done: int = 0, weight: int = 1) -> None:
        self.bar = tqdm(
            total=total,
            initial=done,
            desc="evaluate",
            bar_format=WITH_TOTAL if total else WITHOUT_TOTAL,
            disable=not shown,
            smoothing=0,
            miniters=0,
        )
        self._weight, self._done_before = weight, done
        self._samples = self._unbroken = 0

    def finish(self, run: Running) -> None:
        """Count a chunk as finished."""
        self._samples += len(run.survivors)
        self._unbroken += int(run.survivors.sum())

    def show(self, runs: Iterable[Running]) -> None:
        """Redraw the bar, given the chunks that are being attacked."""
        if self.bar.disable:
            return
        samples, unbroken, done = self._samples, self._unbroken, float(self._samples)
        for run in runs:
            if run.has_begun:
                survivors = run.survivors
                samples += len(survivors)
                unbroken += int(survivors.sum())
                done += len(survivors) * run.share_done
        figure = f"robust at most {unbroken / max(samples, 1):.1%} of {samples:,}"
        self.bar.set_postfix_str(figure, refresh=False)
        done = min(self._done_before + self._weight * done, self.bar.total or float("inf"))
        self.bar.update(max(done - self.bar.n, 0))
