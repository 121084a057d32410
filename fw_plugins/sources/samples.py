"""The samples that ``load_data`` returns, and the choice of some that stand for all."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from torchvision.transforms import Compose

from fw_plugins.data.dataset import Chunk, Dataset, Wanted, load_chunks
from fw_plugins.tables.features import Features

# Rows count as sorted if a shuffle would begin with such labels less often than this.
SHUFFLE_LEVEL = 1e-4

# By custom, the value of the pixels in a mask that belong to no class.
VOID = 255


def first_rows(data: "IndexedDataset", n: int) -> Sequence[int]:
    """Choose the first ``n`` rows, as is the custom for a benchmark."""
    return data.rows[:n]


def stratified_rows(data: "IndexedDataset", n: int) -> Sequence[int]:
    """Choose ``n`` rows: one of each class, and then each class by its share."""
    sizes = Counter(data.labels[row] for row in data.rows)
    seen = Counter[int]()
    turns = {}
    for row in data.rows:
        label = data.labels[row]
        turns[row] = seen[label] / sizes[label]
        seen[label] += 1
    return sorted(data.rows, key=turns.__getitem__)[:n]


def representative_rows(data: "IndexedDataset", n: int) -> Sequence[int]:
    """Choose the first ``n`` rows if the labels are shuffled, and otherwise from each class."""
    if _could_be_shuffled(np.asarray(data.labels)[data.rows], n):
        return first_rows(data, n)
    return sorted(stratified_rows(data.spread(), n))  # an archive is read forwards


def _could_be_shuffled(labels: Any, n: int) -> bool:
    """Test how often neighbours differ, and how many of each class the first ``n`` labels hold."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    total = len(labels)
    expected_changes = total - (sizes**2).sum() / total
    changes = np.count_nonzero(np.diff(labels))
    if len(sizes) > 1 and changes <= max(expected_changes / 2, len(sizes) - 1):
        return False
    drawn = np.bincount(labels[:n], minlength=len(sizes))
    draw = hypergeom(total, sizes, n)
    least_likely = np.minimum(draw.cdf(drawn), draw.sf(drawn - 1)).min()
    return bool(least_likely * len(sizes) > SHUFFLE_LEVEL)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class IndexedDataset(Dataset, TorchDataset[tuple[Tensor, Any]]):
    """Samples that are read one at a time from the rows of a source. ``load_data`` returns this.

    It is also a torch data set: ``data[index]`` is ``(x, y)``.

    Attributes:
        read: Reads the input in a row of the source.
        labels: The label of each row of the source.
        rows: The rows that are in use, in their order.
        files: The file of each row, if the inputs are image files.
        has_classes: Whether the labels are class indices, and not masks or values.
        is_labelled: False if the labels are mere placeholders. The chunks then have none, and an
            attack takes the model's own answers.
        choose_rows: How ``subset`` chooses among the rows.
    """

    read: Callable[[int], Tensor]
    labels: Sequence[Any]
    rows: Sequence[int]
    files: Sequence[str] = ()
    has_classes: bool = True
    is_labelled: bool = True
    choose_rows: Callable[["IndexedDataset", int], Sequence[int]] = representative_rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        row = self.rows[index]
        return self.read(row), self.labels[row]

    @property
    def count(self) -> int:
        return len(self)

    @property
    def class_count(self) -> int:
        """The number of outputs that a model needs for these labels."""
        if not self.has_classes:
            labels = (torch.as_tensor(self.labels[row]) for row in self.rows)
            first = torch.as_tensor(self.labels[self.rows[0]])
            if first.ndim < 2:
                return first.numel()
            return max(int(mask.masked_fill(mask == VOID, 0).max()) for mask in labels) + 1
        return int(max([*self.labels, *self.class_names])) + 1

    def name(self, index: int) -> str:
        row = self.rows[index]
        return self.files[row] if self.files else str(row)

    def with_features(self, features: Features) -> Dataset:
        return Dataset.with_features(replace(self, read=features.row), features)

    def relabelled(self, indices: Callable[..., Any]) -> Dataset:
        return replace(self, labels=indices(np.asarray(self.labels), are_all=True).tolist())

    def subset(self, n: int | None) -> "IndexedDataset":
        """Return ``n`` samples that stand for all. Every command chooses its samples in this way.

        Args:
            n: The most samples to keep. None keeps all.
        """
        if n is None or n >= len(self):
            return self
        rows = self.choose_rows(self, n)
        is_drawn = list(rows) != list(self.rows[:n])
        about = self.about | {"rows": "drawn from each class"} if is_drawn else self.about
        return replace(self, rows=rows, about=about)

    def spread(self) -> "IndexedDataset":
        """Return the samples with the classes in turns, each class in a fixed random order."""
        by_class: dict[int, list[int]] = {}
        generator = torch.Generator().manual_seed(0)
        for index in torch.randperm(len(self), generator=generator, device="cpu").tolist():
            row = self.rows[index]
            by_class.setdefault(self.labels[row] if self.has_classes else 0, []).append(row)
        turns = zip_longest(*by_class.values())
        return replace(self, rows=[row for turn in turns for row in turn if row is not None])

    def part(self, positions: slice) -> "IndexedDataset":
        """Return the samples at ``positions``."""
        return replace(self, rows=self.rows[positions])

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "IndexedDataset":
        """Return the samples with ``change`` applied to each input as it is read."""
        return replace(self, read=Compose([self.read, change]))

    def _chunks(self, size: int | None, wanted: Wanted, loading: dict[str, Any]) -> Iterator[Chunk]:
        chunks = load_chunks(self, size, wanted, loading, lambda batch: (batch[0], batch[1]))
        return chunks if self.is_labelled else (replace(chunk, y=None) for chunk in chunks)
