"""ART's generators as loaders."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from art.data_generators import NumpyDataGenerator, PyTorchDataGenerator


@dataclass(frozen=True)
class Generated:
    """A loader that takes one epoch's batches from an ART generator."""

    source: Any

    @property
    def underlying(self) -> Any:
        """The data behind the generator, by which a resumed run knows it."""
        if isinstance(self.source, NumpyDataGenerator):
            return self.source.x, self.source.y
        return self.source.iterator if isinstance(self.source, PyTorchDataGenerator) else self

    def __len__(self) -> int:
        return int(-(-self.source.size // self.source.batch_size))

    def __iter__(self) -> Iterator[Any]:
        return islice(iter(self.source.get_batch, None), len(self))
