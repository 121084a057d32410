"""From a name or a path to labelled samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from torch import nn
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_choice, require_count
from fw_plugins.data.arrays import from_arrays, npz_file
from fw_plugins.data.caching import once
from fw_plugins.data.classes import ClassOrder, require_own_head
from fw_plugins.data.folders import benchmark_imagenet, image_folder
from fw_plugins.data.hugging_face import stored_dataset
from fw_plugins.data.labels import Classes, model_names
from fw_plugins.data.preprocessing import Fit
from fw_plugins.data.rows import Rows
from fw_plugins.data.samples import Samples
from fw_plugins.data.tables import PARQUET, SPREADSHEETS, TEXT, read_table
from fw_plugins.errors import InputError
from fw_plugins.hosts import require_host
from fw_plugins.models.wrapping import UserModel, as_module
from fw_plugins.settings.values import suggestion

Split = Literal["train", "test"]

DOWNLOADS = {"cifar10": CIFAR10, "cifar100": CIFAR100, "mnist": MNIST}
NAMES = (*DOWNLOADS, "imagenet", "digits")
TEST_DIGITS = 400


def load_data(
    spec: Any,
    model: UserModel | None = None,
    *,
    split: Split = "test",
    n: int | None = None,
    size: int | None = None,
    data_dir: str | Path = "data",
    class_order: ClassOrder | None = None,
    white: float | None = None,
    label: str | None = None,
    ignore: Sequence[str] = (),
    images: str | Path | None = None,
) -> Samples:
    """A Dataset of inputs that are not normalised, in the form and classes that ``model`` takes.

    ``spec`` is a name, a path, a Hugging Face data set or a pandas table. ``n`` keeps the first
    samples of a named set or a shuffled file, and otherwise draws from each class.
    ``class_order`` and ``white`` say what an image folder may leave open. In a table, ``label`` is
    the column of labels, ``ignore`` lists columns that are no features, and ``images`` is the
    folder of the files that it names.
    """
    require_choice("split", split, ("train", "test"))
    if n is not None:
        require_count("n", n)
    if class_order is not None:
        require_choice("class_order", class_order, get_args(ClassOrder))
    if white is not None and not white > 0:
        raise InputError(f"white must be above 0, such as 4095 for 12 bits, but is {white}.")
    model = None if model is None else as_module(model)
    own = None if class_order else model_names(model)
    fit = replace(Fit.to(model, size), classes=Classes(own) if own else None)
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    rows = Rows(model, fit, split, class_order, white, label, ignored, images)
    if not isinstance(spec, str | Path):
        samples = rows.of_object(spec).drawn(n)
    elif spec in NAMES and (spec != "imagenet" or split == "test"):
        rows.require_unused(spec)
        samples = _named(str(spec), Path(data_dir), split, fit, model)
    else:
        samples = _stored(Path(spec), rows, n)
    return replace(samples.part(slice(n)), has_own_order=class_order is not None)


def _named(name: str, folder: Path, split: Split, fit: Fit, model: nn.Module | None) -> Samples:
    if name == "imagenet":
        return benchmark_imagenet(folder, fit, model)
    samples = _digits(split, fit) if name == "digits" else _downloaded(name, folder, split, fit)
    if model is not None and split == "test":
        require_own_head(model, samples, name)
    return samples


def _stored(path: Path, rows: Rows, n: int | None) -> Samples:
    if not path.exists():
        neighbours = map(str, path.parent.glob("*"))
        raise InputError(
            f"There is no data {str(path)!r} to {rows.split} on. Give an image folder, an .npz "
            f"file, a table, or one of {', '.join(NAMES)}."
            f"{suggestion(str(path), [*NAMES, *neighbours])}"
        )
    dataset = once((path, rows.split), lambda: stored_dataset(path, rows.split))
    if dataset is not None:
        return rows.of_dataset(dataset, str(path)).drawn(n)
    if path.suffix.lower() in (*TEXT, *PARQUET, *SPREADSHEETS) and path.is_file():
        table = once(path, lambda: read_table(path, rows.label))
        return rows.of_table(table, str(path), path.parent).drawn(n)
    rows.require_unused(path)
    if path.is_file():
        return npz_file(path, rows.split, rows.fit).drawn(n)
    samples = image_folder(path, rows.split, rows.fit, rows.model, rows.order, rows.white)
    return samples if n is None or n >= len(samples) else samples.stratified(n)


def _downloaded(name: str, folder: Path, split: Split, fit: Fit) -> Samples:
    try:
        with distributed.in_turn():
            data = once(
                (name, split), lambda: DOWNLOADS[name](folder, split == "train", download=True)
            )
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {folder}, and could not be downloaded ({str(error).strip()[:120]}). "
            "Point --data-dir at a folder where torchvision has stored it."
        ) from None
    images = np.asarray(data.data)
    return from_arrays(
        images[:, None] if name == "mnist" else images, data.targets, fit, data.classes
    )


def _digits(split: Split, fit: Fit) -> Samples:
    """The 8x8 digits of Alpaydin and Kaynak, which come with scikit-learn."""
    require_host("demo", "sklearn")
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = from_arrays(digits.images[:, None] / 16, digits.target, fit).spread()
    return samples.part(slice(TEST_DIGITS) if split == "test" else slice(TEST_DIGITS, None))
