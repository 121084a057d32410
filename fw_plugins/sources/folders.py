"""Images on disk: in a folder for each class, listed in a table, or RobustBench's ImageNet."""

import os
from collections import defaultdict
from dataclasses import replace
from importlib import metadata
from pathlib import Path, PurePosixPath

from torchvision.datasets.folder import IMG_EXTENSIONS

from fw_plugins.data.splits import chosen_split, is_split
from fw_plugins.errors import InputError
from fw_plugins.hosts import MissingHostError
from fw_plugins.sources.classes import ClassMatcher
from fw_plugins.sources.images import ImageFiles
from fw_plugins.sources.preprocessing import Preprocessing
from fw_plugins.sources.samples import IndexedDataset, stratified_rows
from fw_plugins.tables.table import Table

# Also some that Pillow may not read: those must be named, not skipped.
EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".avif", ".heic", ".heif", ".jp2", ".jxl")
BENCHMARK_IDS = "robustbench/helper_files/imagenet_test_image_ids.txt"
IMAGE_FOLDERS = ("images", "image", "img", "imgs", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "annotations", "annotation", "labels", "segmentationclass")
BY_FOLDER = (
    " with a subfolder for each class. Point --data at the folder that holds the class folders."
)

FolderTree = dict[str, list[str]]
"""The images below each of a folder's subfolders, as paths from that subfolder."""


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__"))


def files_in(folder: Path) -> list[str]:
    """Return the sorted paths from ``folder`` to all files below it, apart from hidden ones."""
    found = []
    for place, inner, names in os.walk(folder, followlinks=True):
        inner[:] = [name for name in inner if not _is_hidden(name)]
        within = "".join(f"{part}/" for part in Path(place).relative_to(folder).parts)
        found += [within + name for name in names if not name.startswith(".")]
    return sorted(found)


def images_among(files: list[str]) -> list[str]:
    """Return those of ``files`` that are named like images."""
    return [file for file in files if file.lower().endswith(EXTENSIONS)]


def image_folder(
    root: Path,
    images: list[str],
    split: str,
    preprocessing: Preprocessing,
    classes: ClassMatcher,
    white: float | None,
) -> IndexedDataset:
    """Return the images of a folder that has a subfolder for each class, with the classes in turns.

    Args:
        root: The folder. It may hold splits above the classes, or inside each of them.
        images: The paths from it to all its images.
        split: The split to take, if there are any.
        preprocessing: Brings an image to the model's form.
        classes: Matches the subfolders to the model's classes.
        white: The stored value of white, in files of more than 8 bits.

    Raises:
        InputError: If it is in doubt which folders are the classes.
    """
    tree = _tree(root, images)
    while inner := _split_folder(root, tree, split):  # archives often unpack to train/train
        root /= inner
        tree = _tree(root, tree[inner])
    filled = {folder.lower() for folder, inside in tree.items() if inside}
    if classes.order is None and filled & set(IMAGE_FOLDERS) and filled & set(MASK_FOLDERS):
        raise InputError(
            f"{root} seems to hold images and their masks. Add --task segmentation, or if those "
            "folders are classes, --class-order alphabetical."
        )
    tree = _split_within_classes(root, tree, split)
    files = [f"{folder}/{file}" for folder in tree for file in tree[folder]]
    if not files:
        raise InputError(
            f"{root} holds no images in subfolders. Put each class in its own one, or point --data "
            "at a CSV file that lists the images and their labels."
        )
    data = ImageFiles(root, files, preprocessing, white).dataset()
    count = classes.count(data)
    if count != len(tree):  # an empty folder only counts where it keeps a class's place
        tree = {folder: inside for folder, inside in tree.items() if inside}
    if classes.order is None:
        _require_class_folders(root, tree, count)
    places = [place for place, inside in enumerate(tree.values()) for _ in inside]
    data = replace(data, labels=places, choose_rows=stratified_rows).spread()
    return replace(classes, where=str(root)).match_folders(data, list(tree))


def _tree(root: Path, images: list[str]) -> FolderTree:
    folders = sorted(p.name for p in root.iterdir() if p.is_dir() and not _is_hidden(p.name))
    tree: FolderTree = {folder: [] for folder in folders}
    for folder, _, inside in (image.partition("/") for image in images):
        if inside:
            tree[folder].append(inside)
    return tree


def _subfolders(files: list[str]) -> set[str]:
    """Return the folders that hold ``files``, provided that most of them lie in one."""
    inner = [file.split("/")[0] for file in files if "/" in file]
    return set(inner) if 2 * len(inner) > len(files) else set()


def _split_folder(root: Path, tree: FolderTree, split: str) -> str | None:
    """Return the subfolder that holds ``split``, or None if the subfolders are classes.

    A name is not enough: a split holds class folders, while the class "train" holds images.
    """
    filled = {folder: _subfolders(files) for folder, files in tree.items() if files}
    named = [folder for folder in filled if is_split(folder)]
    nested = [folder for folder in named if filled[folder]]
    if not nested and (not named or len(named) < len(filled)):
        return None
    if len(named) == 1 < len(filled):
        inner = filled.pop(named[0])
        if all(map(is_split, inner)):  # the class "train", with splits of its own
            return None
        if inner not in filled.values():
            raise InputError(
                f"{root / named[0]} may be a split or a class. If it is a split, point --data at "
                "it. If it is a class, move its images out of their subfolders."
            )
    if not nested:
        raise InputError(
            f"Images in {root / named[0]} have no class. Put each class in its own subfolder."
        )
    return chosen_split(root, nested, split, BY_FOLDER)


def _split_within_classes(root: Path, tree: FolderTree, split: str) -> FolderTree:
    """Keep only the images of ``split``, if each class is split, as in cat/train and cat/test."""
    inner = [_subfolders(files) for files in tree.values() if files]
    names = set().union(*inner)
    if not all(inner) or len(names) < 2 or not all(map(is_split, names)):
        return tree
    start = f"{chosen_split(root / next(iter(tree)), names, split, BY_FOLDER)}/"
    return {folder: [f for f in files if f.startswith(start)] for folder, files in tree.items()}


def _require_class_folders(root: Path, tree: FolderTree, count: int | None) -> None:
    """Refuse folders that all hold the same subfolders, as splits of any name would."""
    first, *others = (_subfolders(files) for files in tree.values() if files)
    is_repeated = len(first) > 1 and all(other == first for other in others)
    if is_repeated and (count != len(tree) or count == len(first)):
        raise InputError(
            f"The classes in {root} may be {', '.join(list(tree)[:3])}, or their subfolders "
            f"{', '.join(sorted(first)[:3])}. For the first, add --class-order alphabetical. "
            f"For the second, point --data at a folder such as {root / next(iter(tree))}."
        )


def listed_images(table: Table, root: Path, *, is_required: bool) -> list[str] | None:
    """Return each row's image file as a path from ``root``, or None if the table lists no images.

    Args:
        table: The table, without its labels.
        root: The folder of the images.
        is_required: Whether the user said that the table lists images. Their names may then lack
            the extension.

    Raises:
        InputError: If the column or a file is missing or in doubt.
    """
    firsts = {name: str(table.cells[name].iloc[0]).replace("\\", "/") for name in table.names}
    columns = [name for name, value in firsts.items() if value.lower().endswith(EXTENSIONS)]
    if not columns and not is_required:
        return None
    if not root.is_dir():
        raise InputError(f"There is no folder {root}. Give that of the images as --images.")
    index = None if columns else _by_ending(root)
    if index is not None:
        columns = [name for name, value in firsts.items() if value in index]
    if len(columns) != 1:
        raise InputError(
            f"In {table.where}, {' and '.join(map(repr, columns)) or 'no column'} may name the "
            f"images in {root}. Keep one column of file names, and leave out others with --ignore."
        )
    names = [str(name).replace("\\", "/") for name in table.cells[columns[0]]]
    if all((root / name).is_file() for name in names):
        return names
    index = index or _by_ending(root)
    files = []
    for row, name in enumerate(names):
        found = index.get(str(PurePosixPath(name)), [])
        if len(found) != 1:
            problem = f"may be {found[0]} or {found[1]}" if found else "is nowhere"
            raise InputError(
                f"The image {name!r}, in {table.place(row)}, {problem} in {root}. "
                "Mend its name, or give the folder that holds the images as --images."
            )
        files += found
    return files


def _by_ending(root: Path) -> dict[str, list[str]]:
    """Return the images under every ending of their paths, with the extension and without."""
    index = defaultdict(list)
    for file in images_among(files_in(root)):
        parts = file.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            index[ending].append(file)
            index[ending.rpartition(".")[0]].append(file)
    return dict(index)


def benchmark_imagenet(
    root: Path, preprocessing: Preprocessing, classes: ClassMatcher
) -> IndexedDataset:
    """Return RobustBench's 5,000 validation images in its order, and like it ignore their EXIF."""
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
    data = ImageFiles(root, files, preprocessing, upright=False).dataset(range(len(files)))
    return classes.match_imagenet(data, [file.split("/")[0] for file in files])
