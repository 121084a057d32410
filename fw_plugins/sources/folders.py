"""Image folders, with one subfolder per class."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata, resources
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.models import ResNet18_Weights

from fw_plugins.errors import InputError
from fw_plugins.hosts import MissingHostError
from fw_plugins.runs.inspection import count_classes
from fw_plugins.sources.fit import Fit
from fw_plugins.sources.samples import Samples

# Also some that Pillow may not read: those must be named, not skipped.
EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic", ".heif", ".jp2", ".jxl")
SPLITS = {"train": ("train",), "test": ("test", "val", "valid", "validation")}
BENCHMARK_IDS = "robustbench/helper_files/imagenet_test_image_ids.txt"


@cache
def imagenet_ids() -> list[str]:
    """The WordNet ids of ILSVRC 2012, in the order of every ImageNet model's classes."""
    return (resources.files(__package__) / "imagenet_wordnet_ids.txt").read_text().split()


def _imagenet_names() -> dict[int, str]:
    return dict(enumerate(ResNet18_Weights.DEFAULT.meta["categories"]))


@dataclass
class _Images:
    root: Path
    files: Sequence[str]
    fit: Fit
    shape: torch.Size | None = None

    def __call__(self, row: int) -> Tensor:
        path = self.root / self.files[row]
        try:
            with Image.open(path) as image:
                x = self.fit.image(image)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(
                f"The image {path} cannot be read ({error}). Replace or remove it."
            ) from None
        self.shape = self.shape or x.shape
        if x.shape != self.shape:
            raise InputError(
                f"{path} is {x.shape[2]}x{x.shape[1]}, but other images are "
                f"{self.shape[2]}x{self.shape[1]}. Give the model's input size as --size."
            )
        return x


def _is_stray(name: str) -> bool:
    return name.startswith((".", "__"))


def _images_in(root: Path, folder: str) -> list[str]:
    found = []
    for place, subfolders, names in os.walk(root / folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not _is_stray(name)]
        within = Path(place).relative_to(root).as_posix()
        images = (n for n in names if n.lower().endswith(EXTENSIONS) and not n.startswith("."))
        found += [f"{within}/{name}" for name in images]
    return sorted(found)


def image_folder(root: Path, split: str, fit: Fit, model: nn.Module | None) -> Samples:
    """Given a model, the folders must be its classes."""
    root = next((root / name for name in SPLITS[split] if (root / name).is_dir()), root)
    folders = sorted(p.name for p in root.iterdir() if p.is_dir() and not _is_stray(p.name))
    images = {folder: _images_in(root, folder) for folder in folders}
    files = [file for folder in folders for file in images[folder]]
    if not files:
        raise InputError(f"{root} holds no images in subfolders. Put each class in its own one.")
    read = _Images(root, files, fit)
    first = read(0)
    classes = None if model is None else count_classes(model, first[None])
    if classes != len(folders):  # an empty folder only counts where it keeps a class's place
        folders = [folder for folder in folders if images[folder]]
    indices, names = _class_indices(root, folders, classes, getattr(model, "wordnet_ids", None))
    labels = [index for folder, index in zip(folders, indices, strict=True) for _ in images[folder]]
    return Samples(read, labels, range(len(files)), names, files).spread()


def _class_indices(
    root: Path, folders: list[str], classes: int | None, wordnet_ids: Sequence[str] | None
) -> tuple[list[int], dict[int, str]]:
    ids = {name: index for index, name in enumerate(wordnet_ids or imagenet_ids())}
    if classes == len(ids) and any(re.fullmatch(r"n\d{8}", folder) for folder in folders):
        for folder in folders:
            if folder not in ids:
                raise InputError(f"{root / folder} is none of the model's classes. Move it away.")
        names = dict(enumerate(ids)) if wordnet_ids else _imagenet_names()
        return [ids[folder] for folder in folders], names
    if all(f.isdecimal() and int(f) < (classes or len(folders)) for f in folders):
        return [int(folder) for folder in folders], {}
    if classes not in (None, len(folders)):
        raise InputError(
            f"{root} has {len(folders)} class folders, but the model has {classes} classes. Name "
            "each folder by its class index or WordNet id, or add the missing ones, empty."
        )
    return list(range(len(folders))), dict(enumerate(folders))


def benchmark_imagenet(root: Path, fit: Fit) -> Samples:
    """RobustBench's 5,000 validation images, in its order."""
    try:
        files = metadata.distribution("robustbench").locate_file(BENCHMARK_IDS).read_text().split()
    except metadata.PackageNotFoundError:
        raise MissingHostError("robustbench") from None
    root = root / "val" if (root / "val").is_dir() else root
    if not (root / files[0]).is_file():
        raise InputError(
            f"ImageNet cannot be downloaded, and {root / files[0]} is missing. "
            "Point --data-dir at a copy that has val/<WordNet id>/<image>."
        )
    index = {name: index for index, name in enumerate(imagenet_ids())}
    labels = [index[file.split("/")[0]] for file in files]
    return Samples(_Images(root, files, fit), labels, range(len(files)), _imagenet_names(), files)
