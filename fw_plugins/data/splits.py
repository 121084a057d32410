"""Which of a folder's images are for training and which for testing."""

import re
from collections.abc import Iterable
from pathlib import Path

from fw_plugins.errors import InputError

# The likeliest first.
WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev"),
}
# As in seg_train, Test Set and val2017, but not in bullet_train.
SPLIT_NAME = re.compile(
    r"(?:seg|img|images?|data)?[\W_]*([a-z]+?)[\W_]*(?:set|data|dataset|split|images?|imgs)?[\W\d_]*"
)
# How the error ends where the split is in doubt.
BY_NAME = ". Pass the split that you mean on its own, or --ignore a column that names splits."
BY_FOLDER = (
    " with a subfolder for each class. Point --data at the folder that holds the class folders."
)

Tree = dict[str, list[str]]
"""The images below each of a folder's subfolders, as paths from that subfolder."""


def _word(folder: str) -> str | None:
    found = SPLIT_NAME.fullmatch(folder.lower())
    return found[1] if found and any(found[1] in words for words in WORDS.values()) else None


def subfolders(files: list[str]) -> set[str]:
    """Those that hold ``files``. There are none unless most of the images lie in one."""
    inner = [file.split("/")[0] for file in files if "/" in file]
    return set(inner) if 2 * len(inner) > len(files) else set()


def is_split(name: str) -> bool:
    return _word(name) is not None


def chosen_split(where: object, names: Iterable[str], split: str, remedy: str = BY_NAME) -> str:
    names = sorted(names)
    matches = ([name for name in names if _word(name) == word] for word in WORDS[split])
    found: list[str] = next(filter(None, matches), [])
    if len(found) != 1:
        raise InputError(
            f"{where} holds {', '.join(names)}, of which not exactly one is a {split} set{remedy}"
        )
    return found[0]


def split_folder(root: Path, tree: Tree, split: str) -> str | None:
    """A name is not enough: a split holds class folders, while the class "train" holds images."""
    filled = {folder: subfolders(files) for folder, files in tree.items() if files}
    named = [folder for folder in filled if _word(folder)]
    nested = [folder for folder in named if filled[folder]]
    if not nested and (not named or len(named) < len(filled)):
        return None
    if len(named) == 1 < len(filled):
        inner = filled.pop(named[0])
        if all(map(_word, inner)):  # the class "train", with splits of its own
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


def within_classes(root: Path, tree: Tree, split: str) -> Tree:
    """Some data sets are split inside each class, as cat/train and cat/test."""
    inner = [subfolders(files) for files in tree.values() if files]
    names = set().union(*inner)
    if not all(inner) or len(names) < 2 or not all(map(_word, names)):
        return tree
    start = f"{chosen_split(root / next(iter(tree)), names, split, BY_FOLDER)}/"
    return {folder: [f for f in files if f.startswith(start)] for folder, files in tree.items()}
