"""Samples from arrays: in memory, or streamed from an .npz file."""

import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from fw_plugins.core.checks import as_tensor, checked_labels
from fw_plugins.data.caching import once
from fw_plugins.data.preprocessing import Fit
from fw_plugins.data.samples import Samples
from fw_plugins.errors import InputError, NoSamplesError

KEYS = (("x", "y"), ("X", "y"), ("images", "labels"), ("data", "labels"), ("arr_0", "arr_1"))


@dataclass(frozen=True)
class _Inputs:
    array: Any
    fit: Fit

    def __call__(self, row: int) -> Tensor:
        x = as_tensor("x", self.array[row])
        if x.ndim == 3 and x.shape[2] in (1, 3) and x.shape[0] > 4:  # channels last
            x = x.permute(2, 0, 1)
        return self.fit.array(x.float() if x.dtype == torch.float64 else x)


def from_arrays(x: Any, y: Any, fit: Fit, class_names: Any = ()) -> Samples:
    """Bytes are 8-bit images, and are divided by 255."""
    if len(x) == 0:
        raise NoSamplesError
    names = dict(enumerate(map(str, class_names)))
    if fit.classes is not None:
        y, names = fit.classes.of_labels(names, y), dict(enumerate(fit.classes.names))
    y = as_tensor("y", y)
    is_one_hot = y.ndim == 2 and y.shape[1] > 1
    labels = checked_labels(y, len(x), y.shape[1] if is_one_hot else 2**31).tolist()
    read = _Inputs(x, fit)
    about = {"preprocessing": fit.describe(read(0), is_image=False)}
    return Samples(read, labels, range(len(x)), names, about=about)


class _StoredRows:
    """An array that stays in its archive. Reading forwards is quick, and memory stays flat."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.member = path, f"{key}.npy"
        self._streams: dict[int, IO[bytes]] = {}
        stream = self._stream()
        is_first_version = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self.is_fortran, self.dtype = header(stream)
        self.start = stream.tell()

    def _stream(self) -> IO[bytes]:
        """One for each loading process, since forked ones would share a position."""
        if os.getpid() not in self._streams:
            self._streams[os.getpid()] = zipfile.Path(self.path, self.member).open("rb")
        return self._streams[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_streams": {}}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> NDArray[Any]:
        size, stream = int(np.prod(self.shape[1:])) * self.dtype.itemsize, self._stream()
        try:
            stream.seek(self.start + row * size)
            return np.frombuffer(stream.read(size), self.dtype).reshape(self.shape[1:])
        except DAMAGE as error:
            raise _damaged(self.path, error) from None


DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, OverflowError)


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is not a whole .npz file of plain numbers ({error}). "
        "Save it again with numpy.savez(path, x=inputs, y=labels)."
    )


def npz_file(path: Path, split: str, fit: Fit) -> Samples:
    """Training reads rows in any order, and so holds them in memory."""
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            pairs = [(f"{x}_{split}", f"{y}_{split}") for x, y in KEYS] + list(KEYS)
            keys = next((pair for pair in pairs if set(pair) <= set(file.files)), None)
            if keys is None:
                raise ValueError(f"it has no x and y, but {', '.join(file.files) or 'nothing'}")
            stored = _StoredRows(path, keys[0])
            streams = split == "test" and not stored.is_fortran and not stored.dtype.hasobject
            x, y = stored if streams else once((path, keys), lambda: file[keys[0]]), file[keys[1]]
            names = file["class_names"] if "class_names" in file.files else ()
    except DAMAGE as error:
        raise _damaged(path, error) from None
    return from_arrays(x, y, fit, names)
