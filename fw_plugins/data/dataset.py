"""The Dataset: numbered samples ``(x, y)`` in a model's terms, with named columns and classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from fw_plugins.core.regions import Norm
from fw_plugins.errors import InputError
from fw_plugins.models.isolation import new_seed, seeded
from fw_plugins.models.wrapping import is_art_estimator
from fw_plugins.problem.side_inputs import GivenSideInputs
from fw_plugins.problem.threat import Numbers, Threat

if TYPE_CHECKING:
    from fw_plugins.tables import Column, Constraints, Features


Bounds = tuple[Numbers, Numbers] | Literal["data"] | None

Scale = Numbers | Mapping[str, float] | str | None
Wanted = Callable[[int], bool]

# The samples in a chunk, for inputs of up to 3 x 32 x 32 values, up to 3 x 64 x 64, and any more.
CHUNK_SIZES = {3072: 2048, 12_288: 512, math.inf: 128}


@dataclass(frozen=True)
class Chunk:
    """A run of consecutive samples, which is one unit of work.

    Attributes:
        number: The chunk's position among the chunks.
        first: The position of its first sample in the data.
        x: The inputs.
        y: The labels, or None if the data has none.
        side_inputs: The model's further arguments, by name.
        names: What a report calls each sample. ``Dataset.chunks`` fills them in.
    """

    number: int
    first: int
    x: Tensor
    y: Tensor | None
    side_inputs: GivenSideInputs = field(default_factory=dict)
    names: Sequence[str] = ()


def default_chunk_size(sample: Tensor) -> int:
    """Return the number of samples in a chunk, for inputs like ``sample``."""
    return next(size for values, size in CHUNK_SIZES.items() if sample.numel() <= values)


def is_by_name(values: object) -> bool:
    """Return whether ``values`` is a mapping, or a pandas series that is indexed by names."""
    is_series = hasattr(values, "iloc") and getattr(values, "ndim", None) == 1
    return isinstance(values, Mapping) or (is_series and values.index.dtype.kind not in "iu")  # type: ignore[attr-defined]


@contextmanager
def counting_from(first: int) -> Iterator[None]:
    """Make an error about a chunk's samples say that the chunk begins at sample ``first``."""
    try:
        yield
    except InputError as error:
        if first == 0:
            raise
        raise InputError(f"Counting from sample {first}: {error}") from error


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset(ABC):
    """Numbered samples ``(x, y)``, in the form, the columns and the classes that a model takes.

    A label may be anything that fits in a tensor. The subclasses differ only in where the samples
    are kept.

    Attributes:
        class_names: The name of each class index, as far as the names are known.
        about: What a report should say of how the samples were read.
        features: For a table of features, its values and columns. Otherwise None.
        has_own_order: Whether the user chose the order of the classes, so that their names are
            not matched to a model's.
        side_inputs: The model's further arguments that were given beside the data, by name.
    """

    class_names: dict[int, str] = field(default_factory=dict)
    about: dict[str, str] = field(default_factory=dict)
    features: "Features | None" = None
    has_own_order: bool = False
    side_inputs: GivenSideInputs = field(default_factory=dict)

    @property
    @abstractmethod
    def count(self) -> int | None:
        """The number of samples, or None if only reading them all would tell."""

    @abstractmethod
    def _chunks(self, size: int | None, wanted: Wanted, loading: dict[str, Any]) -> Iterator[Chunk]:
        """Yield the chunks for ``chunks``."""

    def chunks(
        self,
        size: int | None = None,
        wanted: Wanted = lambda number: True,
        seed: int = 0,
        **loading: Any,
    ) -> Iterator[Chunk]:
        """Read the samples in order, in chunks of equal size apart from the last.

        Args:
            size: The number of samples in a chunk. None chooses it by the size of an input.
            wanted: Says by a chunk's number whether to yield it. The others are not even read,
                where the source allows that.
            seed: Seeds a loader that shuffles, whatever the caller draws between two chunks.
            **loading: Options for torch's ``DataLoader``, such as ``num_workers``.

        Yields:
            The wanted chunks.
        """
        stream = self._chunks(size, wanted, loading)
        shapes = set()
        while True:
            with seeded(seed, torch.device("cpu")):
                chunk = next(stream, None)
                seed = new_seed()
            if chunk is None:
                return
            shapes.add(None if chunk.y is None else chunk.y.shape[1:])
            if len(shapes) > 1:
                raise InputError(
                    "The labels vary in shape. Pad them, or for tasks.Margin put each into a dict, "
                    'such as {"boxes": boxes}.'
                )
            rows = range(chunk.first, chunk.first + len(chunk.x))
            beside = {name: own[rows.start : rows.stop] for name, own in self.side_inputs.items()}
            yield replace(
                chunk, side_inputs={**chunk.side_inputs, **beside}, names=list(map(self.name, rows))
            )

    @property
    def is_repeatable(self) -> bool:
        """Whether the samples can be read more than once."""
        return True

    @property
    def columns(self) -> tuple["Column", ...]:
        """A table's columns in the order of the inputs. Other data has none."""
        return () if self.features is None else self.features.columns

    def name(self, index: int) -> str:
        """Return what a report calls a sample: its file, or its row in the source."""
        return str(index)

    def sample_shape(self) -> torch.Size | None:
        """Return the shape of one input, or None if it cannot be seen without using one up."""
        first = next(self.chunks(1), None)
        return None if first is None else first.x.shape[1:]

    def require_labels(self) -> None:
        """Raise an ``InputError`` if the samples have no labels."""
        return

    def bounds(self, bounds: Bounds = "data", model: Any = None) -> tuple[Numbers, Numbers] | None:
        """Return the bounds of the inputs as a threat takes them.

        Args:
            bounds: A pair ``(low, high)``, None for no bounds, or "data" for the usual ones: none
                for a table's features, and 0 and 1 for anything else.
            model: The model. One of ART's estimators has usual bounds of its own.
        """
        if isinstance(bounds, str) and bounds == "data":
            if is_art_estimator(model):
                return None if model.clip_values is None else tuple(model.clip_values)
            return (0.0, 1.0) if self.features is None else None
        return bounds if self.features is None else self.features.bounds(bounds)

    def scale(self, scale: Scale = None) -> Numbers | None:
        """Return how far each feature may move for a radius of 1, as a threat takes it.

        Args:
            scale: Numbers or None. For a table, also anything that ``Features.scale`` takes.

        Raises:
            InputError: If the scale names columns or ranges, but the data is no table.
        """
        if self.features is not None:
            return self.features.scale(scale)
        if isinstance(scale, str) or is_by_name(scale):
            raise InputError(
                f"The scale is {scale!r:.60}, which needs a table of features with named columns. "
                "Give numbers, or pass the data as a table."
            )
        return scale  # type: ignore[return-value]

    def threat(
        self,
        eps: Numbers,
        norm: Norm,
        bounds: Bounds,
        normalization: tuple[Numbers, Numbers] | None,
    ) -> Threat:
        """Return the threat of these settings, with the rules that a table's columns bring."""
        return Threat(
            eps=eps,
            norm=norm,
            bounds=self.bounds(bounds),
            normalization=normalization,
            scale=self.scale(),
            constraints=self.constraints(),
        )

    def with_features(self, features: "Features") -> "Dataset":
        """Return the data of a table with ``features``, which are another reading of it."""
        old = {} if self.features is None else self.features.about
        about = {key: text for key, text in self.about.items() if key not in old}
        return replace(self, features=features, about=about | features.about)

    @abstractmethod
    def relabelled(self, indices: Callable[..., Any]) -> "Dataset":
        """Return the data with its labels as ``indices`` gives them."""

    def constraints(
        self, given: "Constraints | Mapping[str, Any] | None" = None
    ) -> "Constraints | None":
        """Return the constraints as a threat takes them, with what a table's columns imply.

        Args:
            given: The user's own, if any.

        Returns:
            None if there are none, and all the features are plain numbers.
        """
        if self.features is not None:
            return self.features.constraints(given)
        if given is None:
            return None
        from fw_plugins.tables import Constraints

        return Constraints.of(given)

    def schema(self) -> dict[str, Any]:
        """Return the names of the classes, and the columns, as JSON values.

        A checkpoint keeps them, so that later data can be matched to the model by name.
        """
        count = max(self.class_names, default=-1) + 1
        return {
            "class_names": [self.class_names.get(index, str(index)) for index in range(count)],
            "columns": [column.to_json() for column in self.columns],
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}(count={self.count})"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InMemoryDataset(Dataset):
    """Samples that are held in two tensors.

    Attributes:
        x: The inputs.
        y: The labels. An attack can do without them, and takes the model's own answers.
    """

    x: Tensor
    y: Tensor | None

    @property
    def count(self) -> int:
        return len(self.x)

    def with_features(self, features: "Features") -> Dataset:
        return Dataset.with_features(replace(self, x=features.x), features)

    def relabelled(self, indices: Callable[..., Any]) -> Dataset:
        if self.y is None:
            return self
        return replace(self, y=self.y.new_tensor(np.asarray(indices(self.y.cpu()))))

    def require_labels(self) -> None:
        if self.y is None:
            raise InputError(
                "Accuracy needs labels, but they are None. Pass the true ones, or to see how "
                "stable the model's answers are, its own predictions."
            )

    def _chunks(self, size: int | None, wanted: Wanted, loading: dict[str, Any]) -> Iterator[Chunk]:
        size = size or default_chunk_size(self.x[:1])
        for number, first in enumerate(range(0, len(self.x), size)):
            if wanted(number):
                rows = slice(first, first + size)
                yield Chunk(number, first, self.x[rows], None if self.y is None else self.y[rows])


def load_chunks(
    samples: Any,
    size: int | None,
    wanted: Wanted,
    loading: Mapping[str, Any],
    unpack: Callable[[Any], tuple[Any, ...]],
) -> Iterator[Chunk]:
    """Read the wanted chunks of a torch data set, and no others.

    Args:
        samples: A data set that has a length, and gives a pair for each index.
        size: The number of samples in a chunk, or None for the default.
        wanted: Says by a chunk's number whether to read it.
        loading: Options for torch's ``DataLoader``.
        unpack: Makes the inputs, the labels and any side inputs from a collated batch.
    """
    count = len(samples)
    if count == 0:
        return
    [batch] = DataLoader(samples, sampler=[0], collate_fn=collate)
    sample, *_ = unpack(batch)
    size = size or default_chunk_size(sample)
    if not sample.is_cpu:  # a GPU's tensors can be neither pinned nor forked
        loading = {}
    firsts = [first for first in range(0, count, size) if wanted(first // size)]
    rows: Any = [range(first, min(first + size, count)) for first in firsts]
    loader = DataLoader(samples, batch_sampler=rows, collate_fn=collate, **loading)
    for first, batch in zip(firsts, loader, strict=True):
        yield Chunk(first // size, first, *unpack(batch))


def collate(samples: list[tuple[Any, ...]]) -> list[Any]:
    """Stack samples ``(x, y)`` into a batch. They may have their side inputs in a third place."""
    require_one_shape(x.shape for x, *_ in samples if hasattr(x, "shape"))
    x, y, *side = map(list, zip(*samples, strict=True))
    side_inputs = [
        {name: stacked([row[name] for row in rows]) for name in rows[0]} for rows in side
    ]
    return [default_collate(x), stacked(y), *side_inputs]


def stacked(rows: list[Any]) -> Any:
    """Return numbers or arrays of one shape as a tensor. Anything else stays a list."""
    are_numbers = all(isinstance(row, Real | np.bool_ | np.ndarray | Tensor) for row in rows)
    is_even = are_numbers and len({getattr(row, "shape", ()) for row in rows}) == 1
    return default_collate(rows) if is_even else rows


def require_one_shape(shapes: Iterable[Any]) -> None:
    """Raise an ``InputError`` unless all of ``shapes`` are the same."""
    found = list(dict.fromkeys(map(tuple, shapes)))
    if len(found) > 1:
        raise InputError(
            f"The inputs vary in size, from shape {found[0]} to {found[1]}, so they fit in no "
            "batch. Resize or crop images to one size, and pad sequences to one length."
        )
