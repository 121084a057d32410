"""Several chunks at a time through one engine, so that one's long tail rides with the others."""

from collections.abc import Callable, Iterator

import torch

from fw_plugins.engine.engine import Engine
from fw_plugins.engine.jobs import Task
from fw_plugins.evaluation.group import Group
from fw_plugins.models.model import Model


def drive(
    model: Model,
    waiting: Iterator[Group],
    at_once: int,
    on_look: Callable[[list[Group]], object],
    on_done: Callable[[Group], object],
) -> None:
    engine, groups = Engine(model), list[Group]()
    while True:
        while len(groups) < at_once and (group := next(waiting, None)) is not None:
            groups.append(group)
        if not groups:
            return
        ready = [group for group in groups if all(task.is_done for task in group.tasks)]
        try:
            for group in ready:
                group.advance()
                engine.submit(*group.tasks)
            if not ready:
                engine.advance()
        except torch.OutOfMemoryError:
            if model.batch_size <= model.fewest_rows:
                raise
            model.batch_size //= 2
            engine = Engine(model)
            for group in groups:
                # Its rounds begin again.
                group.tasks = [Task(task.jobs, task.problem, task.best) for task in group.tasks]
                engine.submit(*group.tasks)
        for group in [group for group in groups if group.is_done]:
            groups.remove(group)
            on_done(group)
        on_look(groups)
