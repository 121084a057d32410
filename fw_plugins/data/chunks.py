"""Replaced by the methods of Dataset."""

from typing import Any

import numpy as np
import torch

from fw_plugins.data.batches import is_pair, unpack
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Chunk, InMemoryDataset, counting_from, default_chunk_size

__all__ = ["Chunk", "counting_from", "default_chunk_size", "unpack"]


def in_memory(data: Any) -> Any:
    data = as_dataset(data) if is_pair(data) else data
    return (data.x, data.y) if isinstance(data, InMemoryDataset) else None


def require_labelled(data: Any) -> None:
    if isinstance(data, InMemoryDataset | torch.Tensor | np.ndarray) or (
        is_pair(data) and data[1] is None
    ):
        as_dataset(data).require_labels()


def count_of(data: Any) -> int | None:
    return as_dataset(data).count


def sample_shape(data: Any) -> torch.Size | None:
    data = as_dataset(data)
    shape = data.sample_shape()
    return None if shape is None else torch.Size([data.count or 0, *shape])


def chunks(data: Any, *arguments: Any, **options: Any) -> Any:
    return as_dataset(data).chunks(*arguments, **options)
