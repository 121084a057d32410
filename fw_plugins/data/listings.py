"""The image files that a table names."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

from fw_plugins.data.folders import EXTENSIONS, images_in
from fw_plugins.data.tables import Table
from fw_plugins.errors import InputError


def listed_images(table: Table, root: Path, *, is_required: bool) -> list[str] | None:
    """Each row's file, as a path from ``root``. None if the table names no images."""
    firsts = {name: str(value) for name, value in table.cells.iloc[0].items()}
    columns = [name for name, value in firsts.items() if value.lower().endswith(EXTENSIONS)]
    if not columns and not is_required:
        return None
    if not root.is_dir():
        raise InputError(f"There is no folder {root}. Give that of the images as --images.")
    index = None if columns else _index(root)
    if index is not None:  # ids, which lack the extension
        columns = [name for name, value in firsts.items() if value.replace("\\", "/") in index]
    if len(columns) != 1:
        raise InputError(
            f"In {table.where}, {' and '.join(map(repr, columns)) or 'no column'} may name the "
            f"images in {root}. Keep one column of file names, and leave out others with --ignore."
        )
    names = [str(name).replace("\\", "/") for name in table.cells[columns[0]]]
    if all((root / name).is_file() for name in names):
        return names
    index = index or _index(root)
    for row, name in enumerate(names):
        if len(found := index.get(str(PurePosixPath(name)), [])) != 1:
            problem = f"may be {found[0]} or {found[1]}" if found else "is nowhere"
            raise InputError(
                f"The image {name!r}, in {table.place(row)} of {table.where}, {problem} in {root}. "
                "Mend its name, or give the folder that holds the images as --images."
            )
    return [index[str(PurePosixPath(name))][0] for name in names]


def _index(root: Path) -> dict[str, list[str]]:
    """The files under every ending of their paths, with the extension and without."""
    index = defaultdict(list)
    for file in images_in(root):
        parts = file.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            index[ending].append(file)
            index[ending.rpartition(".")[0]].append(file)
    return dict(index)
