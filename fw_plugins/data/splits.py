"""The names of splits, and the choice of one among a source's folders, files or rows."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fw_plugins.errors import InputError, NoSplitError, listing

# The likeliest first.
WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev"),
}
# As in seg_train, Test Set and val2017, but not in bullet_train.
SPLIT_NAME = re.compile(
    r"(?:seg|img|images?|data)?[\W_]*([a-z]+?)[\W_]*(?:set|data|dataset|split|images?|imgs)?[\W\d_]*"
)
BY_NAME = ". Pass the split that you mean on its own, or --ignore a column that names splits."


def _word(name: str) -> str | None:
    found = SPLIT_NAME.fullmatch(name.lower())
    return found[1] if found else None


def is_split(name: str, split: str | None = None) -> bool:
    """Return whether ``name`` names ``split``, or by default any split."""
    return any(_word(name) in words for key, words in WORDS.items() if split in (None, key))


def chosen_split(where: object, names: Iterable[str], split: str, remedy: str = BY_NAME) -> str:
    """Return the one of ``names`` that is best for ``split``, which is "train" or "test".

    Raises:
        InputError: If there is none, or two are equally good. The message ends in ``remedy``.
    """
    names = sorted(names)
    matches = ([name for name in names if _word(name) == word] for word in WORDS[split])
    found: list[str] = next(filter(None, matches), [])
    if len(found) != 1:
        raise (InputError if found else NoSplitError)(
            f"{where} holds {', '.join(names)}, of which not exactly one is a {split} set{remedy}"
        )
    return found[0]


def files_of_split(root: Path, files: list[str], split: str) -> list[Path]:
    """Return those of a table's or a data set's ``files`` under ``root`` that hold ``split``.

    A split may be named by a folder or in the files' names. If none is, all files are returned.

    Raises:
        InputError: If the split is missing, or the files are those of several data sets.
    """
    splits = {file: _split_in(PurePosixPath(file)) for file in files}
    if named := {name for name in splits.values() if name}:
        chosen = chosen_split(root, named, split)
        files = [file for file in files if splits[file] == chosen]
    # Folders such as year=2020 are parts of one table.
    folders = sorted({re.sub(r"[^/]*=[^/]*/|[^/]*$", "", file) for file in files})
    if len(folders) > 1:
        raise InputError(
            f"{root} holds several data sets, in {listing(f or '.' for f in folders)}. "
            f"Point --data at one of them, such as {root / folders[-1]}."
        )
    return [root / file for file in files]


def _split_in(file: PurePosixPath) -> str | None:
    words = [*file.parts[:-1], *re.split(r"[-_.]", file.stem)]
    return next(filter(is_split, words), None)
