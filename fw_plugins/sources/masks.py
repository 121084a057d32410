"""Segmentation masks: their files, and the folders that pair them with images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fw_plugins.data.batches import mask_indices
from fw_plugins.data.splits import chosen_split, is_split
from fw_plugins.errors import InputError
from fw_plugins.sources.folders import IMAGE_FOLDERS, MASK_FOLDERS, files_in, images_among
from fw_plugins.sources.images import ImageFiles
from fw_plugins.sources.samples import VOID

# What may follow an image's name in that of its mask.
MASK_ENDINGS = ("", "_mask", "-mask", "_label", "_seg", "_gt")


@dataclass
class MaskFiles(Sequence[Tensor]):
    """The mask of each of a list of images, resized and cropped as its image is.

    Attributes:
        images: The images.
        names: Each mask's name, for errors.
        content: Opens a mask by its row.
        ignore_index: The value of the pixels that the task leaves out, if it has one.
    """

    images: ImageFiles
    names: Sequence[str]
    content: Callable[[int], IO[bytes] | Path]
    ignore_index: int | None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: Any) -> Any:
        values = self._read(row)
        height, width = self.images.stored_size(row)
        if values.shape != (height, width):
            raise InputError(
                f"The mask {self.names[row]} is {values.shape[1]}x{values.shape[0]}, but its "
                f"image is {width}x{height}. Save the two at one size, and the same way up."
            )
        if self._are_black_and_white:
            if self.ignore_index == VOID:
                raise InputError(
                    f"The masks hold only 0 and {VOID}, so {VOID} may be the second class or the "
                    "pixels to ignore. For a class, set ignore_index to None, or save it as 1."
                )
            values = values // VOID
        return self.images.preprocessing.mask(torch.from_numpy(values))

    def _read(self, row: int) -> NDArray[np.int64]:
        name = self.names[row]
        try:
            with Image.open(self.content(row)) as mask:
                return mask_indices(mask, name)
        except (OSError, SyntaxError) as error:
            raise InputError(f"The mask {name} cannot be read ({error}). Replace it.") from None

    @cached_property
    def _are_black_and_white(self) -> bool:
        """Whether the masks hold 0 and 255 alone, as those of one object often do."""
        has_white = False
        for row in range(len(self)):
            values = self._read(row)
            if not np.isin(values, (0, VOID)).all():
                return False
            has_white |= bool(values.any())
        return has_white


def paired_files(root: Path, masks: Path | None, split: str) -> tuple[Path, list[str], list[Path]]:
    """Find the images under ``root`` and their masks.

    Args:
        root: A folder with one subfolder of images and one of masks, and perhaps with splits above
            or below those. If ``masks`` is given, the folder of the images.
        masks: The folder of the masks, if the user named it.
        split: The split to take, if there are any.

    Returns:
        The folder of the images, their paths from it, and the path of each one's mask.

    Raises:
        InputError: If a folder is missing, or an image has no mask or several.
    """
    if masks is None:
        root = _split_folder(root, split)
        root, masks = _named_folder(root, IMAGE_FOLDERS), _named_folder(root, MASK_FOLDERS)
    elif not masks.is_dir():
        raise InputError(f"There is no folder {masks}. Give that of the masks as --masks.")
    root, masks = _split_folder(root, split), _split_folder(masks, split)
    by_stem: dict[str, list[str]] = {}
    for mask in images_among(files_in(masks)):
        by_stem.setdefault(_stem(mask), []).append(mask)
    mask_files = {(masks / mask).resolve() for found in by_stem.values() for mask in found}
    images = [i for i in images_among(files_in(root)) if (root / i).resolve() not in mask_files]
    if not images:
        raise InputError(f"{root} holds no images beside the masks. Give each its own folder.")
    paths = []
    for image in images:
        found = [mask for end in MASK_ENDINGS for mask in by_stem.get(_stem(image) + end, ())]
        if len(found) != 1:
            problem = f"the masks {found[0]} and {found[1]}" if found else "no mask"
            raise InputError(
                f"The image {root / image} has {problem} in {masks}. Give each image one mask of "
                "the same name, or remove the image."
            )
        paths.append(masks / found[0])
    return root, images, paths


def _stem(file: str) -> str:
    return str(PurePosixPath(file).with_suffix(""))


def _split_folder(root: Path, split: str) -> Path:
    splits = [path.name for path in root.iterdir() if path.is_dir() and is_split(path.name)]
    remedy = ". Point --data at the images of one split, and --masks at their masks."
    return root / chosen_split(root, splits, split, remedy) if splits else root


def _named_folder(root: Path, names: Sequence[str]) -> Path:
    found = [path for path in root.iterdir() if path.is_dir() and path.name.lower() in names]
    if len(found) != 1:
        raise InputError(
            f"{root} has {'several folders' if found else 'no folder'} named like {names[0]}. "
            "Point --data at the folder of the images, and --masks at that of the masks."
        )
    return found[0]
