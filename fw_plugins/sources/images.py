"""Image files, read as a viewer shows them: upright, and from black to white at any depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from fw_plugins.errors import InputError
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset

WHITE_OF_16_BITS = 2**16 - 1
# Cameras and scanners put up to 14 bits into 16-bit files, and do not say so.
WHITE_OF_14_BITS = 2**14 - 1
# Resizing a longer one by its short side would fill the memory.
LONGEST_STRIP = 1000


@dataclass
class ImageFiles:
    """Reads the input in each of a list of image files.

    Attributes:
        root: The folder that holds the files.
        files: Their paths from ``root``.
        preprocessing: Brings an image to the model's form.
        white: The stored value of white, in files of more than 8 bits.
        upright: Whether to turn an image as its EXIF says.
        content: Opens an image by its row, if the images are not files under ``root``.
        shape: That of the first input, which all others must have too.
    """

    root: Path
    files: Sequence[str]
    preprocessing: Preprocessing
    white: float | None = None
    upright: bool = True
    content: Callable[[int], IO[bytes] | Path] | None = None
    shape: torch.Size | None = field(default=None, init=False)

    def dataset(self, labels: Sequence[Any] = ()) -> IndexedDataset:
        """Return the images as samples with ``labels``, which may be set later."""
        return IndexedDataset(
            read=self,
            labels=labels,
            rows=range(len(self.files)),
            files=() if self.content else self.files,
            about=self.preprocessing.about(self(0), is_image=True),
        )

    def __call__(self, row: int) -> Tensor:
        path = self.root / self.files[row]
        stored = self._open(row)
        image = stored if isinstance(stored, Image.Image) else self._scaled(stored, path)
        x = self.preprocessing.image(image)
        self.shape = self.shape or x.shape
        if x.shape != self.shape:
            raise InputError(
                f"{path} is {x.shape[2]}x{x.shape[1]}, but other images are "
                f"{self.shape[2]}x{self.shape[1]}. Give the model's input size as --size, or "
                "its resize and crop as --preprocessing."
            )
        return x

    def stored_size(self, row: int) -> tuple[int, int]:
        """Return the height and the width of an image before its preprocessing."""
        stored = self._open(row)
        return (
            (stored.height, stored.width) if isinstance(stored, Image.Image) else stored.shape[:2]
        )

    def _open(self, row: int) -> Image.Image | NDArray[Any]:
        """Return an 8-bit image, or the values of a deeper one, which Pillow would clip."""
        path = self.root / self.files[row]
        try:
            # Given a path, Pillow maps a raw TIFF into memory, and scrambles one that is turned.
            with self._file(row) as file, Image.open(file) as image:
                is_deep_colour = any(";16" in str(tile[3]) for tile in image.tile)
                is_deep_colour &= image.format in ("PNG", "TIFF")
                if self.preprocessing.size and max(image.size) > LONGEST_STRIP * min(image.size):
                    raise ValueError(f"{image.width}x{image.height} is too narrow to resize")
                image.load()
                if self.upright:
                    ImageOps.exif_transpose(image, in_place=True)
                if image.mode.startswith(("I", "F")):
                    return np.asarray(image)
                colours = image.convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(
                f"The image {path} cannot be read ({error}). Replace or remove it."
            ) from None
        # Pillow keeps only the upper byte of 16-bit colour.
        return np.asarray(colours).astype(np.uint16) * 257 if is_deep_colour else colours

    def _file(self, row: int) -> IO[bytes]:
        source = self.content(row) if self.content else self.root / self.files[row]
        return source.open("rb") if isinstance(source, Path) else source

    @cached_property
    def _fills_16_bits(self) -> bool:
        """Whether some image is bright, which shows that the dark ones are really dark."""
        stored = map(self._open, range(len(self.files)))
        return any(isinstance(x, np.ndarray) and x.max() > WHITE_OF_14_BITS for x in stored)

    def _scaled(self, values: NDArray[Any], path: Path) -> Tensor:
        """Return the values of a deep image in [0, 1], if it is known which one is white."""
        is_float, is_colour = values.dtype.kind == "f", values.ndim == 3
        white = self.white or (1 if is_float else WHITE_OF_16_BITS)
        is_known = self.white or is_float or self._fills_16_bits
        if is_colour and not (is_known and white == WHITE_OF_16_BITS):
            raise InputError(
                f"{path} has 16-bit colour in which white may not be {WHITE_OF_16_BITS}. Save "
                f"the images with 8 bits, or if they are only dark, add --white {WHITE_OF_16_BITS}."
            )
        if not (is_known and 0 <= values.min() <= values.max() <= white):
            raise InputError(
                f"{path} holds values from {values.min():g} to {values.max():g}, and does not say "
                "which is white. Give that as --white, such as 4095 for 12 bits. Black must be 0."
            )
        return torch.tensor(np.atleast_3d(values / white), dtype=torch.float32).permute(2, 0, 1)
