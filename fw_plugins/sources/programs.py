"""The source ``program:FILE``, for a model that ``torch.export`` or TorchScript saved.

Loading such a file can run code. The functions here also serve other sources of whole models.
"""

import hashlib
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from fw_plugins.core.rows import pad
from fw_plugins.errors import InputError
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.sources.requests import ModelRequest


def format_of(path: Path) -> str | None:
    """Return "torch.export", "TorchScript" or None, from the names in the archive alone."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return None
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "torch.export"
    return "TorchScript" if "constants.pkl" in names else None


def model_file(request: ModelRequest) -> Path:
    """Return the file that ``request`` names, which holds a model with its own weights."""
    if not (path := Path(request.name)).is_file():
        raise InputError(f"There is no file {path}. Give its path from the current folder.")
    if request.weights is not None:
        raise InputError(f"{path} holds its own weights. Leave out --weights.")
    return path


def digest_of(path: Path, more: Iterable[bytes] = ()) -> str:
    """Return a hash of the file at ``path``, and of ``more``."""
    digest = hashlib.sha256(path.read_bytes())
    for part in more:
        digest.update(part)
    return digest.hexdigest()


def image_shape(sizes: Sequence[object]) -> tuple[int, int, int] | None:
    """Return the ``sizes`` of one input if they are fixed and those of an image, or else None."""
    fixed = [size for size in sizes if isinstance(size, int)]
    is_image = len(fixed) == len(sizes) == 3 and fixed[0] in (1, 3)
    return (fixed[0], fixed[1], fixed[2]) if is_image else None


def in_batches(run: Callable[[Tensor], Any], x: Tensor, least: int, most: int | None) -> Any:
    """Return ``run(x)``, for a model that takes only from ``least`` to ``most`` samples at once."""
    if len(x) >= least and (most is None or len(x) <= most):
        return run(x)
    outputs = [run(pad(part, max(len(part), least))) for part in x.split(most or len(x))]
    return tree_map(
        lambda *parts: torch.cat(list(map(torch.atleast_1d, parts)))[: len(x)], *outputs
    )


class Exported(nn.Module):
    """A program of ``torch.export``, as a module that takes any number of samples."""

    def __init__(self, program: Any, path: Path) -> None:
        super().__init__()
        names = program.graph_signature.user_inputs
        if len(names) != 1:
            raise InputError(
                f"{path} takes {len(names)} inputs. Export a model that takes only the samples."
            )
        [node] = (node for node in program.graph.nodes if node.name == names[0])
        rows, *self.sizes = node.meta["val"].shape
        self.most: int | None
        self.least, self.most = (rows, rows) if isinstance(rows, int) else (1, None)
        if not isinstance(rows, int):
            limits = program.range_constraints[rows.node.expr]
            self.least = max(int(limits.lower), 1)
            self.most = int(limits.upper) if limits.upper < 2**31 else None
        self.keyword = (
            next(iter(program.example_inputs[1]), None) if program.example_inputs else None
        )
        self.graph = program.module()

    def train(self, mode: bool = True) -> "Exported":
        """Set the flag alone, since the graph keeps the mode in which it was exported."""
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Any:
        return in_batches(self._run, x, self.least, self.most)

    def _run(self, x: Tensor) -> Any:
        return self.graph(x) if self.keyword is None else self.graph(**{self.keyword: x})


def load(request: ModelRequest) -> LoadedModel:
    """Load the program in the file that ``request`` names."""
    path = model_file(request)
    if (kind := format_of(path)) is None:
        raise InputError(
            f"{path} is not a whole file of torch.export.save or torch.jit.save. For weights, name "
            f"their architecture: --model model.py:build --weights {path}."
        )
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # about torch's plans for its formats
            if kind == "TorchScript":
                return LoadedModel(torch.jit.load(file, "cpu"), file_digest=digest_of(path))
            program = torch.export.load(file)
    except (RuntimeError, ValueError, KeyError, AssertionError, zipfile.BadZipFile) as error:
        raise InputError(
            f"torch {torch.__version__} cannot load {path} ({' '.join(str(error).split()):.160}). "
            "Save it again with this release, from a model on the CPU."
        ) from None
    network = Exported(program, path)
    return LoadedModel(network, shape=image_shape(network.sizes), file_digest=digest_of(path))
