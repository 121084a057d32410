"""The reading of weight files, without running any code in them."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fw_plugins.errors import InputError
from fw_plugins.sources.programs import format_of

# Plain values that training scripts leave beside the weights, by the names that files give them.
PATHS = "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath"
PLAIN = {
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "pathlib": PATHS,
    "pathlib._local": PATHS,
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "builtins": "dict float frozenset int list range slice",
}


class _Skipped:
    """A stand-in for a plain value, so that not even its own class runs on the file's bytes."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


STAND_INS: list[Any] = [
    *((_Skipped, f"{module}.{name}") for module, names in PLAIN.items() for name in names.split()),
    (lambda *arguments: {}, "collections.defaultdict"),
    (lambda *arguments: [], "collections.deque"),
]


def read_checkpoint(path: Path) -> Any:
    """Return the contents of a safetensors file or a file of ``torch.save``, on the CPU.

    Raises:
        InputError: If the file is missing, damaged or something else, or could run code.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of the weights.")
    with path.open("rb") as file:
        head = file.read(64)
    is_safetensors = head[8:9] == b"{"
    if not is_safetensors and head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(
            f"{path} is an HTML page, not weights: a download failed. "
            "Delete it, and download the file again, in a browser if need be."
        )
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not weights. Run git lfs pull.")
    try:
        if is_safetensors:
            return load_file(path)
        with torch.serialization.safe_globals(STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        if kind := format_of(path):
            raise InputError(
                f"{path} is a whole {kind} model, and loading it could run any code. If you trust "
                f"it, leave out --weights and give --model program:{path}"
            ) from None
        if "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run any code. "
                "Save only the weights: torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(
            f"{path} is truncated, damaged or not a weights file. Download or copy it again."
        ) from None
