"""The user's own torch data sets, loaders and batches, in whatever form they hold samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import Dataset as TorchDataset

from fw_plugins.core.checks import as_tensor, checked_inputs
from fw_plugins.data.dataset import (
    Chunk,
    Dataset,
    Wanted,
    collate,
    default_chunk_size,
    load_chunks,
    require_one_shape,
)
from fw_plugins.data.labels import LABEL_KEYS, key_among
from fw_plugins.errors import InputError, InputTypeError, listing
from fw_plugins.models.wrapping import ANY_NAME
from fw_plugins.problem.side_inputs import GivenSideInputs, checked_side_inputs

if TYPE_CHECKING:
    from fw_plugins.sources import Preprocessing


# The likeliest first. Names in one group are equally likely, so two of them are refused.
INPUT_KEYS = (
    ("pixel_values",),
    ("image", "images", "img"),
    ("input", "inputs", "features", "inputs_embeds", "input_values", "input_features"),
    ("x",),
)
STREAM_BATCH = 64
Parts = tuple[Tensor, Tensor, GivenSideInputs]
"""A batch's inputs, labels and side inputs."""


def is_pair(data: Any) -> bool:
    """Return whether ``data`` is ``(x, y)``, with all the inputs in ``x``."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return False
    x, y = data
    if _are_arrays(x) and isinstance(y, Sized) and len(x) == len(y):
        # Two batches are two lists of arrays too, but inputs and labels differ in their axes.
        return len({part.ndim for part in x}) == 1 and not (
            _are_arrays(y) and len(x) == 2 and isinstance(data, list)
        )
    return isinstance(x, Tensor | np.ndarray) or hasattr(x, "columns") or _are_images(x)


def is_hugging_face(data: object) -> bool:
    """Return whether ``data`` is of a class from the library ``datasets``, without importing it."""
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def is_map_style(data: object) -> bool:
    """Return whether ``data`` is a data set that gives its samples by index."""
    is_dataset = isinstance(data, TorchDataset) or (
        is_hugging_face(data) and hasattr(data, "features")
    )
    return is_dataset and not isinstance(data, IterableDataset)


def unit_image(image: Image.Image, channels: int | None = None) -> Tensor:
    """Return an image's pixels in [0, 1]. By default a grey one has one channel, others three."""
    is_grey = channels == 1 or (channels is None and image.mode in ("1", "L", "LA"))
    pixels = np.atleast_3d(np.array(in_8_bits(image).convert("L" if is_grey else "RGB")))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255


def mask_indices(mask: Image.Image, name: str = "of a sample") -> NDArray[np.int64]:
    """Return the class indices in a mask. A palette only gives them colours.

    Raises:
        InputError: If its pixels are colours. The message calls the mask ``name``.
    """
    channels = np.atleast_3d(np.asarray(mask.convert("RGB") if len(mask.getbands()) > 1 else mask))
    indices = channels[..., 0].astype(np.int64)
    if mask.format == "JPEG" or (channels != indices[..., None]).any():
        raise InputError(
            f"The mask {name} holds colours or a JPEG's blurred values, not class indices. "
            "Save it as a PNG file in which each pixel is its class's index."
        )
    return indices


def in_8_bits(image: Image.Image) -> Image.Image:
    """Return the image, or refuse one of more than 8 bits."""
    if image.mode.startswith(("I", "F")):
        raise InputError(
            f"A PIL image has the mode {image.mode}, and does not say which value is white. "
            "Pass it as a tensor in [0, 1], or read its file with load_data(..., white=...)."
        )
    return image


def _unchanged(labels: Any) -> Any:
    return labels


def _as_labels(y: Any) -> Tensor:
    return as_tensor("y", y)


@dataclass(frozen=True)
class BatchReader:
    """Finds the inputs and the labels in a sample or a batch, and puts them in a model's terms.

    Attributes:
        image: Makes an input from a PIL image.
        labels: Makes the model's labels from those of a batch.
        with_masks: If the model has a preprocessing, the one for a PIL image with a PIL mask.
        side_names: The keys of a dict that are side inputs, since the model names them.
        encoded: Makes a tensor of a batch's labels.
    """

    image: Callable[[Image.Image], Tensor] = unit_image
    labels: Callable[[Any], Any] = _unchanged
    with_masks: "Preprocessing | None" = None
    side_names: tuple[str, ...] = ()
    encoded: Callable[[Any], Tensor] = _as_labels

    def sample(self, item: Any) -> tuple[Any, ...]:
        """Return a copy of one sample, since a data set may use one buffer for all of them."""
        x, y = _fields(item)
        if isinstance(y, Image.Image):
            y = torch.from_numpy(mask_indices(y))
            if isinstance(x, Image.Image) and self.with_masks is not None:
                return self.with_masks.image(x), self.with_masks.mask(y)
        pair = _copy(self.image(x) if isinstance(x, Image.Image) else x), _copy(y)
        side = {name: _copy(value) for name, value in self._side_inputs(item).items()}
        return (*pair, side) if side else pair

    def _side_inputs(self, item: Any) -> dict[str, Any]:
        if not isinstance(item, Mapping):
            return (
                dict(item[2])
                if len(item) > 2 and isinstance(item[2], Mapping) and self.side_names
                else {}
            )
        own = key_among(item, INPUT_KEYS), key_among(item, LABEL_KEYS)
        side = {name: item[name] for name in self.side_names if name in item and name not in own}
        # Without its mask, a model that has a default for it would give other answers in silence.
        unused = [key for key in item if "mask" in str(key) and key not in (*own, *side)]
        wanted = [name for name in self.side_names if "mask" in name or name == ANY_NAME]
        if unused and wanted and not side.keys() & set(wanted):
            raise InputError(
                f"The batches' key {unused[0]!r} is none of the names that the model's forward "
                f"lists ({listing(self.side_names)}), so the model would not get it. Give the key "
                "and the argument one name, or drop the key."
            )
        return side

    def whole_batch(self, item: Any) -> tuple[Tensor, Tensor, GivenSideInputs]:
        """Return the inputs, the labels and the side inputs of a batch."""
        item = collate(list(map(self.sample, item))) if _are_samples(item) else item
        x, y = self.batch(item)
        side = {
            name: rows for name, rows in self._side_inputs(item).items() if name in self.side_names
        }
        return x, y, checked_side_inputs(side, len(x))

    def inputs(self, x: Any) -> Tensor:
        """Return the checked inputs, from an array, a tensor or a list of PIL images."""
        if _are_images(x):
            x = [self.image(image) for image in x]
        if _are_arrays(x):
            require_one_shape(sample.shape for sample in x)
            x = torch.stack([as_tensor("x", sample) for sample in x])
        return checked_inputs(x)

    def batch(self, item: Any) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels of a batch, which need not be collated."""
        x, y = _fields(collate(list(map(self.sample, item))) if _are_samples(item) else item)
        if isinstance(x, Image.Image):  # a batch of one
            x, y = [x], [y]
        if _are_images(y) and len(x) == len(y):
            x, y = collate(list(map(self.sample, zip(x, y, strict=True))))
        if not (isinstance(x, Tensor | np.ndarray) or _are_images(x) or _are_arrays(x)):
            raise InputTypeError(
                f"Each batch must begin with inputs and labels, but one is {item!r:.60}. "
                "Give the inputs as one tensor or array, or as a list of PIL images."
            )
        x = self.inputs(x)
        y = torch.atleast_1d(self.encoded(self.labels(y)))
        if len(y) != len(x):
            raise InputError(f"There are {len(x)} inputs but {len(y)} labels. Pass one per input.")
        return x, y


def unpack(batch: Any) -> tuple[Tensor, Tensor]:
    """Return the inputs and the labels of a batch: a tuple, a dict, or a list of samples."""
    return BatchReader().batch(batch)


def joined(batches: Sequence[Parts]) -> Parts:
    """Return several batches as one."""

    def form(batch: Parts) -> object:
        parts = {"": batch[1], **batch[2]}
        return frozenset((name, getattr(part, "shape", ())[1:]) for name, part in parts.items())

    def join(parts: list[Any]) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) else [*chain(*parts)]

    x, y, sides = map(list, zip(*batches, strict=True))
    if len(set(map(form, batches))) > 1:
        raise InputError(
            "The batches differ in their keys, or in the shape of a label or a side input. Give "
            "all the same keys, and pad to one length."
        )
    return join(x), join(y), {name: join([side[name] for side in sides]) for name in sides[0]}


def rows_of_batch(batch: Parts, rows: slice) -> Parts:
    """Return some rows of a batch."""
    x, y, side = batch
    return x[rows], y[rows], {name: own[rows] for name, own in side.items()}


def _fields(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        x, y = key_among(item, INPUT_KEYS), key_among(item, LABEL_KEYS)
        if x is None or y is None:
            raise InputTypeError(
                f"The data's fields are {listing(item)}. Name the input image, "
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


def _are_images(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(isinstance(i, Image.Image) for i in x)


def _are_arrays(x: Any) -> bool:
    """Return whether ``x`` is a list with a tensor or an array for each sample."""
    is_list = isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object)
    return is_list and len(x) > 0 and all(isinstance(part, Tensor | np.ndarray) for part in x)


def _are_samples(item: Any) -> bool:
    """Return whether ``item`` is a batch that a loader has left as a list of samples."""
    if not isinstance(item, list) or not item:
        return False
    if isinstance(item[0], Mapping):
        return all(isinstance(sample, Mapping) for sample in item)
    return isinstance(item[0], tuple) and _are_images(item[0][:1]) and not _are_images(item[0])


def _copy(value: Any) -> Any:
    if isinstance(value, list):  # as a Hugging Face data set gives an array
        with suppress(ValueError):  # a ragged list stays one, as does one of words or of dicts
            if (array := np.array(value)).dtype.kind in "biuf":
                return array.astype(np.float32) if array.dtype == np.float64 else array
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class UsersDataset(Dataset):
    """Data that stays in an object of the user's.

    Attributes:
        source: That object.
        reader: Reads its samples or its batches.
    """

    source: Any
    reader: BatchReader

    def relabelled(self, indices: Callable[..., Any]) -> Dataset:
        labels = partial(_in_turn, self.reader.labels, indices)
        return replace(self, reader=replace(self.reader, labels=labels))


def _in_turn(first: Callable[[Any], Any], second: Callable[[Any], Any], labels: Any) -> Any:
    return second(first(labels))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MapDataset(UsersDataset):
    """A data set of the user's that gives its samples by index."""

    @property
    def count(self) -> int:
        return len(self.source)

    def _chunks(self, size: int | None, wanted: Wanted, loading: dict[str, Any]) -> Iterator[Chunk]:
        samples = _IndexedSamples(self.source, self.reader)
        return load_chunks(samples, size, wanted, loading, self.reader.whole_batch)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BatchedDataset(UsersDataset):
    """An iterable of batches or samples, such as a loader, which is read from its start."""

    @property
    def count(self) -> int | None:
        if isinstance(self.source, DataLoader):
            sampler = self.source.sampler
            return len(sampler) if isinstance(sampler, Sized) else None
        is_counted = isinstance(self.source, IterableDataset) and isinstance(self.source, Sized)
        return len(self.source) if is_counted else None

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self.source, Iterator)

    def sample_shape(self) -> torch.Size | None:
        samples = self.source.dataset if isinstance(self.source, DataLoader) else self.source
        is_stored = is_map_style(samples) or isinstance(samples, tuple | list)
        return super().sample_shape() if is_stored else None

    def _chunks(self, size: int | None, wanted: Wanted, loading: dict[str, Any]) -> Iterator[Chunk]:
        return (chunk for chunk in self._all_chunks(size) if wanted(chunk.number))

    def _all_chunks(self, size: int | None) -> Iterator[Chunk]:
        held: list[Parts] = []
        number = 0
        for x, y, side in map(self.reader.whole_batch, self._batches()):
            # A loader may reuse its buffers.
            held.append(tree_map_only(Tensor, torch.clone, (x, y, side)))
            require_one_shape(parts[0].shape[1:] for parts in held)
            size = size or default_chunk_size(x[:1])
            while sum(len(parts[0]) for parts in held) >= size:
                whole = joined(held)
                yield Chunk(number, number * size, *rows_of_batch(whole, slice(size)))
                held, number = [rows_of_batch(whole, slice(size, None))], number + 1
        if size and sum(len(parts[0]) for parts in held):
            yield Chunk(number, number * size, *joined(held))

    def _batches(self) -> Any:
        if isinstance(self.source, DataLoader) and self.source.drop_last:
            raise InputError("The DataLoader would drop its last samples. Set drop_last=False.")
        if isinstance(self.source, IterableDataset):
            samples = _StreamedSamples(self.source, self.reader)
            return DataLoader(samples, STREAM_BATCH, collate_fn=collate)
        return self.source


@dataclass
class _IndexedSamples(TorchDataset[Any]):
    source: Any
    reader: BatchReader

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.reader.sample(self.source[index])


@dataclass
class _StreamedSamples(IterableDataset[Any]):
    source: Any
    reader: BatchReader

    def __iter__(self) -> Iterator[Any]:
        return map(self.reader.sample, self.source)
