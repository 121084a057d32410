"""The import of RobustBench, which as it is published neither imports nor runs its benchmark."""

import base64
import hashlib
import logging
import sys
from contextlib import ExitStack
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pyautoattack
import torch
from torch import Tensor, nn

from fw_plugins.errors import InputError
from fw_plugins.hosts import MissingHostError, install_command, require_host
from fw_plugins.models.isolation import new_seed, seeded


class AutoAttack:
    """An adapter that gives pyautoattack the signatures that RobustBench calls."""

    def __init__(self, model: nn.Module, log_path: str | None = None, **options: Any) -> None:
        self.attack = pyautoattack.AutoAttack(model, seed=new_seed(), **options)
        self.log_path = log_path

    def run_standard_evaluation(
        self, x: Tensor, y: Tensor, bs: int, state_path: Path | None = None
    ) -> Tensor:
        if state_path is not None:
            raise InputError(
                "pyautoattack cannot resume from its own state file. Leave out aa_state_path, or "
                "run fw-plugins leaderboard, which resumes."
            )
        logger = self.attack.logger
        with seeded(self.attack.seed, torch.device(self.attack.device)), ExitStack() as undo:
            if self.log_path is not None:
                handler = logging.FileHandler(self.log_path)
                undo.callback(handler.close)
                undo.callback(logger.removeHandler, handler)
                undo.callback(logger.setLevel, logger.level)
                logger.addHandler(handler)
                logger.setLevel(logging.DEBUG)
            examples: Tensor = self.attack.run_standard_evaluation(x, y, batch_size=bs)[0]
        return examples


@cache
def import_robustbench() -> Any:
    """Return the package ``robustbench``, with a ``benchmark`` that runs."""
    _require_own_files()
    if "robustbench" not in sys.modules:  # a failed import leaves its submodules behind
        for name in [name for name in sys.modules if name.startswith("robustbench.")]:
            del sys.modules[name]
    stand_ins = {
        name: ModuleType(name) for name in ("autoattack", "autoattack.state", "pkg_resources")
    }
    vars(stand_ins["autoattack"]).update(AutoAttack=AutoAttack)
    vars(stand_ins["autoattack.state"]).update(EvaluationState=None)
    vars(stand_ins["pkg_resources"]).update(resource_filename=_beside_module)
    added = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(added)
    try:
        require_host("robustbench", "robustbench")
        return import_module("robustbench")
    finally:
        for name in added:
            del sys.modules[name]


def _beside_module(module: str, file: str) -> str:
    return str(Path(str(sys.modules[module].__file__)).parent / file)


def _require_own_files() -> None:
    """torchattacks installs an old copy of RobustBench under the same name."""
    try:
        installed = metadata.distribution("robustbench")
    except metadata.PackageNotFoundError:
        raise MissingHostError("robustbench") from None
    for file in installed.files or ():
        if file.parts[0] != "robustbench" or file.suffix != ".py" or file.hash is None:
            continue
        path = Path(file.locate())
        digest = hashlib.new(file.hash.mode, path.read_bytes() if path.exists() else b"").digest()
        if base64.urlsafe_b64encode(digest).decode().rstrip("=") != file.hash.value:
            again = "--force-reinstall", "--no-deps", f"robustbench=={installed.version}"
            raise InputError(
                "RobustBench's files were overwritten or removed, as installing or uninstalling "
                f"torchattacks does. Repair it: {install_command(*again)}"
            )
