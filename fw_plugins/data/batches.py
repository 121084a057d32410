"""The input and the label in a sample or a batch, whatever holds them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from fw_plugins.errors import InputError, InputTypeError

# The likeliest first. Names in one group are equally likely, so two of them are refused.
INPUT_KEYS = (
    ("pixel_values",),
    ("image", "images", "img"),
    ("input", "inputs", "features"),
    ("x",),
)
LABEL_KEYS = (("label", "labels"), ("target", "targets", "class"), ("y",))

ImageReader = Callable[[Image.Image], Tensor]


def key_among(keys: Iterable[Any], groups: Iterable[tuple[str, ...]]) -> Any:
    """None if there is no such key."""
    keys = list(keys)
    for group in groups:
        found = [key for key in keys if str(key).lower() in group]
        if len(found) > 1:
            raise InputError(f"The data has both {found[0]} and {found[1]}. Keep only one of them.")
        if found:
            return found[0]
    return None


def fields_of(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        x, y = (key_among(item, groups) for groups in (INPUT_KEYS, LABEL_KEYS))
        if x is None or y is None:
            raise InputTypeError(
                f"The data's fields are {', '.join(map(str, item)):.200}. Name the input image, "
                "pixel_values or x, and the class label. For a table or a Hugging Face data set, "
                "pass load_data(data, model, label=...)."
            )
        return item[x], item[y]
    if not isinstance(item, tuple | list) or len(item) < 2 or item[1] is None:
        raise InputTypeError(
            f"Each batch must begin with inputs and labels, but one is {item!r:.60}. "
            "Have the data set return (input, label), or a dict with image and label."
        )
    return item[0], item[1]


def are_images(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(isinstance(i, Image.Image) for i in x)


def in_8_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        raise InputError(
            f"A PIL image has the mode {image.mode}, and does not say which value is white. "
            "Pass it as a tensor in [0, 1], or read its file with load_data(..., white=...)."
        )
    return image


def unit_image(image: Image.Image, channels: int | None = None) -> Tensor:
    """Without ``channels``, a grey image has one and any other three."""
    is_grey = channels == 1 or (channels is None and image.mode in ("1", "L", "LA"))
    pixels = np.atleast_3d(np.array(in_8_bits(image).convert("L" if is_grey else "RGB")))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255


@dataclass(frozen=True)
class Reader:
    image: ImageReader = unit_image
    labels: Callable[[Any], Any] | None = None
    """From a batch's labels to the model's classes."""

    def sample(self, item: Any) -> tuple[Any, Any]:
        """A copy, because a data set may return the same buffer for every sample."""
        x, y = fields_of(item)
        return _copy(self.image(x) if isinstance(x, Image.Image) else x), _copy(y)

    def batch(self, item: Any) -> tuple[Any, Any]:
        if _are_samples(item):
            item = collate(list(map(self.sample, item)))
        x, y = fields_of(item)
        if isinstance(x, Image.Image):  # a batch of one
            x, y = [x], [y]
        if are_images(x):
            x = collate([(self.image(image), 0) for image in x])[0]
        return x, y if self.labels is None else self.labels(y)


def _are_samples(item: Any) -> bool:
    if not isinstance(item, list) or not item:
        return False
    if isinstance(item[0], Mapping):
        return all(isinstance(sample, Mapping) for sample in item)
    return isinstance(item[0], tuple) and are_images(item[0][:1]) and not are_images(item[0])


def _copy(value: Any) -> Any:
    if isinstance(value, list):  # as a Hugging Face data set gives an array
        array = np.array(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def collate(samples: list[tuple[Any, Any]]) -> Any:
    require_one_shape(x.shape for x, _ in samples if hasattr(x, "shape"))
    return default_collate(samples)


def require_one_shape(shapes: Iterable[Any]) -> None:
    if len(found := list(dict.fromkeys(map(tuple, shapes)))) > 1:
        raise InputError(
            f"The inputs vary in size, from shape {found[0]} to {found[1]}, so they fit in no "
            "batch. Resize or crop them to one size in the data set."
        )
