"""Runs several chunks at a time through one engine, so that their jobs share its batches."""

from collections.abc import Callable, Iterator

import torch

from fw_plugins.engine.engine import Engine
from fw_plugins.evaluation.chunk_run import ChunkRun
from fw_plugins.models.model import Model


def drive(
    model: Model,
    waiting: Iterator[ChunkRun],
    at_once: int,
    on_look: Callable[[list[ChunkRun]], object],
    on_done: Callable[[ChunkRun], object],
) -> None:
    """Take every run to its end. Out of memory, halve the batch and repeat the rounds at hand.

    Args:
        model: The model that the runs attack.
        waiting: The runs, which are taken up only when there is room.
        at_once: The most runs that are under way together.
        on_look: Called with those runs whenever their states are whole.
        on_done: Called with each run that has ended.
    """
    engine, runs = Engine(model), list[ChunkRun]()
    while True:
        while len(runs) < at_once and (run := next(waiting, None)) is not None:
            runs.append(run)
        if not runs:
            return
        ready = [run for run in runs if all(task.is_done for task in run.tasks)]
        try:
            for run in ready:
                run.advance()
                engine.submit(*run.tasks)
            if not ready:
                engine.advance()
        except torch.OutOfMemoryError:
            if model.batch_size <= model.fewest_rows:
                raise
            model.batch_size //= 2
            engine = Engine(model)
            for run in runs:
                run.repeat_round()
        for run in [run for run in runs if run.is_done]:
            runs.remove(run)
            on_done(run)
        on_look(runs)
