"""From a name or a path to labelled samples."""

from pathlib import Path
from typing import Literal, get_args

import numpy as np
from torch import nn
from torchvision.datasets import CIFAR10, CIFAR100, MNIST

from fw_plugins.errors import InputError
from fw_plugins.hosts import require_host
from fw_plugins.problem.checks import require_choice, require_count
from fw_plugins.runs import ranks
from fw_plugins.settings.reading import suggestion
from fw_plugins.sources.arrays import from_arrays, npz_file
from fw_plugins.sources.caching import once
from fw_plugins.sources.classes import ClassOrder, require_own_head
from fw_plugins.sources.fit import Fit
from fw_plugins.sources.folders import benchmark_imagenet, image_folder
from fw_plugins.sources.samples import Samples

Split = Literal["train", "test"]

DOWNLOADS = {"cifar10": CIFAR10, "cifar100": CIFAR100, "mnist": MNIST}
NAMES = (*DOWNLOADS, "imagenet", "digits")
TEST_DIGITS = 400


def load_data(
    spec: str | Path,
    model: nn.Module | None = None,
    *,
    split: Split = "test",
    n: int | None = None,
    size: int | None = None,
    data_dir: str | Path = "data",
    class_order: ClassOrder | None = None,
    white: float | None = None,
) -> Samples:
    """A Dataset of inputs that are not normalised, in the form and classes that ``model`` takes.

    ``n`` keeps the first samples of a named set or a shuffled file, and otherwise draws from each
    class. ``class_order`` and ``white`` say what an image folder may leave open.
    """
    require_choice("split", split, ("train", "test"))
    if n is not None:
        require_count("n", n)
    if class_order is not None:
        require_choice("class_order", class_order, get_args(ClassOrder))
    if white is not None and not white > 0:
        raise InputError(f"white must be above 0, such as 4095 for 12 bits, but is {white}.")
    fit, path = Fit.to(model, size), Path(spec)
    if spec in DOWNLOADS or spec == "digits":
        name, folder = str(spec), Path(data_dir)
        samples = _digits(split, fit) if name == "digits" else _downloaded(name, folder, split, fit)
        if model is not None and split == "test":
            require_own_head(model, samples, name)
    elif spec == "imagenet" and split == "test":
        samples = benchmark_imagenet(Path(data_dir), fit, model)
    elif path.is_dir():
        samples = image_folder(path, split, fit, model, class_order, white)
        samples = samples if n is None or n >= len(samples) else samples.stratified(n)
    elif path.is_file():
        samples = npz_file(path, split, fit, n)
    else:
        neighbours = map(str, path.parent.glob("*"))
        raise InputError(
            f"There is no data {str(spec)!r} to {split} on. Give an image folder, an .npz file, or "
            f"one of {', '.join(NAMES)}.{suggestion(str(spec), [*NAMES, *neighbours])}"
        )
    return samples.part(slice(n))


def _downloaded(name: str, folder: Path, split: Split, fit: Fit) -> Samples:
    try:
        with ranks.in_turn():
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
