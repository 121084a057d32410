"""Image folders, with one subfolder per class."""

import os
from functools import partial
from importlib import metadata
from pathlib import Path

from torch import nn
from torchvision.datasets.folder import IMG_EXTENSIONS

from fw_plugins.data.caching import once
from fw_plugins.data.classes import ClassOrder, by_wordnet_id, in_classes_of
from fw_plugins.data.images import Images
from fw_plugins.data.labels import imagenet_ids
from fw_plugins.data.preprocessing import Fit
from fw_plugins.data.samples import Samples
from fw_plugins.data.splits import Tree, split_folder, subfolders, within_classes
from fw_plugins.errors import InputError
from fw_plugins.hosts import MissingHostError
from fw_plugins.runs.inspection import count_classes

# Also some that Pillow may not read: those must be named, not skipped.
EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic", ".heif", ".jp2", ".jxl")
BENCHMARK_IDS = "robustbench/helper_files/imagenet_test_image_ids.txt"


def _is_stray(name: str) -> bool:
    return name.startswith((".", "__"))


def images_in(folder: Path) -> list[str]:
    found = []
    for place, inner, names in os.walk(folder, followlinks=True):
        inner[:] = [name for name in inner if not _is_stray(name)]
        within = "".join(f"{part}/" for part in Path(place).relative_to(folder).parts)
        images = (n for n in names if n.lower().endswith(EXTENSIONS) and not n.startswith("."))
        found += [within + name for name in images]
    return sorted(found)


def _tree(root: Path) -> Tree:
    folders = sorted(p.name for p in root.iterdir() if p.is_dir() and not _is_stray(p.name))
    return {folder: images_in(root / folder) for folder in folders}


def image_folder(
    root: Path,
    split: str,
    fit: Fit,
    model: nn.Module | None,
    order: ClassOrder | None,
    white: float | None,
) -> Samples:
    """Given a model, the folders must be its classes."""
    tree = once(root, partial(_tree, root))
    while inner := split_folder(root, tree, split):  # archives often unpack to train/train
        root /= inner
        tree = once(root, partial(_tree, root))
    tree = within_classes(root, tree, split)
    files = [f"{folder}/{file}" for folder in tree for file in tree[folder]]
    if not files:
        raise InputError(
            f"{root} holds no images in subfolders. Put each class in its own one, or point --data "
            "at a CSV file that lists the images and their labels."
        )
    read = Images(root, files, fit, white)
    first = read(0)
    classes = None if model is None else count_classes(model, first[None])
    if classes != len(tree):  # an empty folder only counts where it keeps a class's place
        tree = {folder: images for folder, images in tree.items() if images}
    if order is None:
        _require_classes(root, tree, classes)
    folders, about = list(tree), {"preprocessing": fit.describe(first, is_image=True)}
    places = [place for place, folder in enumerate(folders) for _ in tree[folder]]
    data = Samples(read, places, range(len(files)), {}, files, about).spread()
    return in_classes_of(model, classes, data, root, folders, order, is_trained=split == "test")


def _require_classes(root: Path, tree: Tree, classes: int | None) -> None:
    """Splits of any name show themselves by holding the same subfolders."""
    first, *others = (subfolders(files) for files in tree.values() if files)
    is_repeated = len(first) > 1 and all(other == first for other in others)
    if is_repeated and (classes != len(tree) or classes == len(first)):
        raise InputError(
            f"The classes in {root} may be {', '.join(list(tree)[:3])}, or their subfolders "
            f"{', '.join(sorted(first)[:3])}. For the first, add --class-order alphabetical. "
            f"For the second, point --data at a folder such as {root / next(iter(tree))}."
        )


def benchmark_imagenet(root: Path, fit: Fit, model: nn.Module | None) -> Samples:
    """RobustBench's 5,000 validation images, in its order, and like it without EXIF rotation."""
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
    read = Images(root, files, fit, upright=False)
    first = read(0)
    classes = len(imagenet_ids()) if model is None else count_classes(model, first[None])
    found = by_wordnet_id(root, [file.split("/")[0] for file in files], model, classes)
    if found is None:
        raise InputError(
            f"imagenet has 1,000 classes, but the model has {classes:,} whose WordNet ids are "
            "unknown. Name a model with ImageNet's head, or give a folder of its classes as --data."
        )
    about = {"preprocessing": fit.describe(first, is_image=True)}
    return Samples(read, found[0], range(len(files)), found[1], files, about)
