"""The task that a command's settings name."""

from dataclasses import MISSING, fields
from typing import Any

from fw_plugins.cli.settings import TaskSettings
from fw_plugins.errors import InputError
from fw_plugins.settings.reading import flags_of
from fw_plugins.sources.models import imported
from fw_plugins.tasks import TASKS, Classification, Task


def named_task(
    settings: TaskSettings, threshold: tuple[float, ...] | None, threshold_flag: str = "--threshold"
) -> Task | None:
    """Return the task of ``--task``, built from the flags that are named like its settings.

    Args:
        settings: The command's settings.
        threshold: The task's threshold.
        threshold_flag: Its flag, since ``train`` has a ``--threshold`` of its own.

    Returns:
        The task, or None for a classifier.

    Raises:
        InputError: If the task lacks a flag that it needs, or has no use for one that is given.
    """
    written = {one.name: getattr(settings, one.name) for one in fields(TaskSettings)}
    flags = {name: flags_of(name)[0] for name in written} | {"threshold": threshold_flag}
    written["threshold"] = threshold
    kind = TASKS[written.pop("task")]
    given = {name: _unwrapped(value) for name, value in written.items() if value is not None}
    taken = {one.name: one for one in fields(kind)}
    for name in given:
        if name not in taken:
            owners = [task.name for task in TASKS.values() if name in task.__dataclass_fields__]
            raise InputError(
                f"{flags[name]} has no meaning for {kind.name}. Remove it, or add "
                f"--task {' or '.join(owners)}."
            )
    for name, one in taken.items():
        if one.default is MISSING and name not in given:
            raise InputError(f"--task {kind.name} needs {flags[name]}. Add it.")
    if "function" in given:
        given["function"] = imported(given["function"])
    return None if kind is Classification else kind(**given)


def _unwrapped(value: Any) -> Any:
    """Return a list of one value as that value, which then holds for every output."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value
