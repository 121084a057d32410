"""A run folder: one owner at a time, an identity that only grows, and no file ever half written."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout

from fw_plugins.core import distributed
from fw_plugins.errors import InputError
from fw_plugins.version import __version__

FORMAT_VERSION = 1
MANIFEST, LOCK, PARTIAL = "run.json", ".lock", ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """After a kill or a full disk, ``path`` is as it was before, or complete."""
    unfinished = path.with_name(path.name + PARTIAL)
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # file names need not be Unicode


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=2, allow_nan=False) + "\n")


class Stored(dict[str, Any]):
    """Part of a file, whose lack of a key is the file's fault."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self.path = path

    def __missing__(self, key: str) -> Any:
        raise InputError(f"{self.path} is damaged: it lacks {key!r}. Restore it from a copy.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes(), object_hook=partial(Stored, path))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    require_known_format(path, content)
    return content


def require_known_format(path: Path, content: object) -> None:
    version = content.get("format_version") if isinstance(content, Mapping) else None
    if version is None:
        raise InputError(f"{path} was not written by fw-plugins. Choose another folder.")
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has the newer format {version}. Upgrade fw-plugins to open it.")


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a run folder. Give the path that was passed as --out.")
    return read_json(folder / MANIFEST)


@contextmanager
def lock(
    folder: Path, identity: Mapping[str, Any], device: torch.device, **details: Any
) -> Iterator[dict[str, Any]]:
    """Own ``folder`` for a run, new or resumed. Yields the manifest of the run's first start.

    ``identity`` is what must not change between starts. ``details`` are only recorded.
    """
    identity = json.loads(json.dumps(identity))
    details["versions"] = {"fw-plugins": __version__, "torch": torch.__version__}
    details["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    with ExitStack() as held:
        outcome: dict[str, Any] | Exception = {}
        if distributed.rank() == 0:
            try:
                outcome = _claim(folder, identity, details, held)
            except (OSError, ValueError) as error:  # the other ranks must stop too
                outcome = error
        outcome = distributed.gather(outcome)[0]
        if isinstance(outcome, Exception):
            raise outcome
        if not all(distributed.gather((folder / MANIFEST).exists())):
            raise InputError(f"Some ranks cannot see {folder}. Put it on a disk that all share.")
        distributed.require_equal(identity)
        yield outcome


def _claim(
    folder: Path, identity: Mapping[str, Any], details: Mapping[str, Any], held: ExitStack
) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir()} - {LOCK, MANIFEST + PARTIAL}
    if names and MANIFEST not in names:
        raise InputError(f"{folder} already holds other files. Choose a new or empty folder.")
    try:
        held.enter_context(FileLock(folder / LOCK, timeout=0))
    except Timeout:
        raise InputError(
            f"Another process is using {folder}. Wait for it to end, or choose another folder."
        ) from None
    if not (folder / MANIFEST).exists():
        write_json(folder / MANIFEST, {"identity": identity, **details})
    manifest = read_manifest(folder)
    stored = manifest["identity"]
    changed = [
        f"{key} was {stored.get(key)} and is now {identity.get(key)}"
        for key in identity
        if stored.get(key) != identity[key]
    ]
    if changed:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(changed[:3])}. "
            "Repeat that run's settings to resume it, or choose another folder."
        )
    return manifest
