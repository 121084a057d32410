"""Labelled samples that are read one at a time, and made to fit a model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import Compose

LUCK = 1e-4


@dataclass(frozen=True)
class Samples(Dataset[tuple[Tensor, int]]):
    read: Callable[[int], Tensor] = field(repr=False)
    """From a row of the source to its input."""
    labels: Sequence[int] = field(repr=False)
    rows: Sequence[int] = field(repr=False)
    """The rows in use."""
    class_names: dict[int, str] = field(repr=False)
    files: Sequence[str] = field(default=(), repr=False)
    about: dict[str, str] = field(default_factory=dict, repr=False)
    """What a report should say of how they were read."""
    ranges: Tensor | None = field(default=None, repr=False)
    """For a table: each feature's largest value less its smallest, over all rows."""
    has_own_order: bool = False
    """The user chose the order of the classes, so their names do not count."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        return self.read(row), self.labels[row]

    def name(self, index: int) -> str:
        return self.files[self.rows[index]] if self.files else str(self.rows[index])

    @property
    def class_count(self) -> int:
        return max([*self.labels, *self.class_names]) + 1

    def spread(self) -> "Samples":
        """The classes in turns, in a fixed random order, so that any first part is fair."""
        by_class: dict[int, list[int]] = {}
        generator = torch.Generator().manual_seed(0)
        for index in torch.randperm(len(self), generator=generator, device="cpu").tolist():
            by_class.setdefault(self.labels[self.rows[index]], []).append(self.rows[index])
        turns = zip_longest(*by_class.values())
        return replace(self, rows=[row for turn in turns for row in turn if row is not None])

    def stratified(self, n: int) -> "Samples":
        """``n`` samples: one of each class, and then each class by its share."""
        sizes, seen = Counter(self.labels[row] for row in self.rows), Counter[int]()
        turns = {}
        for row in self.rows:
            label = self.labels[row]
            turns[row] = seen[label] / sizes[label]
            seen[label] += 1
        return replace(self, rows=sorted(self.rows, key=turns.__getitem__)[:n])

    def begins_fairly(self, n: int) -> bool:
        """Whether the first ``n`` labels could have come from a shuffle."""
        labels = np.asarray(self.labels)[self.rows]
        _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        total, drawn = len(labels), np.bincount(labels[:n], minlength=len(sizes))
        changes, expected = np.count_nonzero(np.diff(labels)), total - (sizes**2).sum() / total
        if len(sizes) > 1 and changes <= max(expected / 2, len(sizes) - 1):
            return False
        draw = hypergeom(total, sizes, min(n, total))
        return bool(np.minimum(draw.cdf(drawn), draw.sf(drawn - 1)).min() * len(sizes) > LUCK)

    def drawn(self, n: int | None) -> "Samples":
        """They begin with ``n`` that stand for all: the first, unless the rows are sorted."""
        if n is None or n >= len(self) or self.begins_fairly(n):
            return self
        rows = sorted(self.spread().stratified(n).rows)  # an archive is read forwards
        return replace(self, rows=rows, about=self.about | {"rows": "drawn from each class"})

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Samples":
        return replace(self, read=Compose([self.read, change]))

    def part(self, rows: slice) -> "Samples":
        return replace(self, rows=self.rows[rows])
