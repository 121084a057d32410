"""Runs several chunks at a time through one engine, so that their jobs share its batches."""

from collections.abc import Callable, Iterator

from fw_plugins.engine.engine import Engine
from fw_plugins.evaluation.chunk_run import ChunkRun


def drive(
    engine: Engine,
    waiting: Iterator[ChunkRun],
    at_once: int,
    on_look: Callable[[list[ChunkRun]], object],
    on_done: Callable[[ChunkRun], object],
) -> None:
    """Take every run to its end. Out of memory, halve the batch and repeat the round at hand.

    Args:
        engine: The engine of the model that the runs attack.
        waiting: The runs, which are taken up only when there is room.
        at_once: The most runs that are under way together.
        on_look: Called with those runs whenever their states are whole.
        on_done: Called with each run that has ended.
    """
    runs: list[ChunkRun] = []
    while True:
        while len(runs) < at_once and (run := next(waiting, None)) is not None:
            runs.append(run)
        if not runs:
            return
        ready = [run for run in runs if all(submission.is_done for submission in run.submissions)]
        for run in ready:
            try:
                run.advance()
            except RuntimeError as error:  # in a call outside the engine, which recovers by itself
                engine.model.recover_from(error)
                run.repeat_round()
            engine.submit(*run.submissions)
        if not ready:
            engine.advance()
        for run in [run for run in runs if run.is_done]:
            runs.remove(run)
            on_done(run)
        on_look(runs)
