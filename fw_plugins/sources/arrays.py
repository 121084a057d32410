"""Samples from arrays, which are in memory or are streamed from an .npz file."""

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

from fw_plugins.core.checks import as_tensor
from fw_plugins.errors import InputError, NoSamplesError, NoSplitError
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset

KEYS = (
    ("x", "y"),
    ("X", "y"),
    ("images", "labels"),
    ("images", "masks"),
    ("x", "masks"),
    ("data", "labels"),
    ("arr_0", "arr_1"),
)
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, OverflowError)


def array_inputs(x: Any, y: Any, preprocessing: Preprocessing) -> IndexedDataset:
    """Return the inputs in an array, once there is one of the labels ``y`` for each.

    Bytes are 8-bit images, and channels may come last.
    """
    if len(x) == 0:
        raise NoSamplesError
    if (count := len(np.atleast_1d(y))) != len(x):
        raise InputError(f"There are {len(x)} inputs but {count} labels. Pass one per input.")
    read = _Inputs(x, preprocessing)
    about = preprocessing.about(read(0), is_image=False)
    return IndexedDataset(read=read, labels=(), rows=range(len(x)), about=about)


def read_npz(path: Path, split: str, *, needs_labels: bool = True) -> tuple[Any, Any, Any]:
    """Return the inputs, the labels and any class names in an .npz file. Nothing is unpickled.

    Test inputs stay in the file. Training reads rows in any order, and so holds them in memory.
    Labels that are absent and not needed come back as zeros.

    Raises:
        InputError: If the file is damaged, or lacks the inputs or the labels.
    """
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as file:
            pairs = [(f"{x}_{split}", f"{y}_{split}") for x, y in KEYS] + list(KEYS)
            keys = next((pair for pair in pairs if set(pair) <= set(file.files)), None)
            if keys is None and not needs_labels:
                keys = next((pair for pair in pairs if pair[0] in file.files), None)
            if keys is not None:
                stored = _StoredRows(path, keys[0])
                streams = split == "test" and not stored.is_fortran and not stored.dtype.hasobject
                labels = file.get(keys[1], np.zeros(len(stored)))
                return stored if streams else file[keys[0]], labels, file.get("class_names", ())
            held = ", ".join(file.files) or "nothing"
    except DAMAGE as error:
        raise _damaged(path, error) from None
    raise NoSplitError(
        f"{path} has no x and y to {split} on, but {held}. "
        "Save it again with numpy.savez(path, x=inputs, y=labels)."
    )


@dataclass(frozen=True)
class _Inputs:
    """Reads the input in one row of an array."""

    array: Any
    preprocessing: Preprocessing

    def __call__(self, row: int) -> Tensor:
        x = as_tensor("x", self.array[row])
        if x.ndim == 3 and self._has_channels_last(x):
            x = x.permute(2, 0, 1)
        return self.preprocessing.array(x.float() if x.dtype == torch.float64 else x)

    def _has_channels_last(self, x: Tensor) -> bool:
        takes_images = self.preprocessing.channels is not None
        could_be_first = x.shape[0] in (1, 3) if takes_images else x.shape[0] <= 4
        return x.shape[2] in (1, 3) and not could_be_first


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
        """Return this process's own stream, since forked processes would share a position."""
        if os.getpid() not in self._streams:
            self._streams[os.getpid()] = zipfile.Path(self.path, self.member).open("rb")
        return self._streams[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_streams": {}}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, row: int) -> NDArray[Any]:
        size = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        stream = self._stream()
        try:
            stream.seek(self.start + row * size)
            return np.frombuffer(stream.read(size), self.dtype).reshape(self.shape[1:])
        except DAMAGE as error:
            raise _damaged(self.path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is not a whole .npz file of plain numbers ({error}). "
        "Save it again with numpy.savez(path, x=inputs, y=labels)."
    )
