"""The data of ``fw-plugins train``: to train on, to hold out, to mix in and to test on."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from tqdm.auto import tqdm

from fw_plugins.cli.loading import data_of, model_of, say
from fw_plugins.cli.settings import Train
from fw_plugins.core import distributed
from fw_plugins.core.devices import LOADING_WORKERS, loading_options
from fw_plugins.errors import InputError, NoSplitError
from fw_plugins.models.loaded import LoadedModel
from fw_plugins.sources.requests import model_sources
from fw_plugins.sources.samples import IndexedDataset
from fw_plugins.tasks import Task
from fw_plugins.training.batches import TensorBatches
from fw_plugins.training.recipes import sampler_of

MOST_HELD_OUT = 1000
# Inputs up to this size in all, such as CIFAR-10's, are decoded once and kept on the device.
MOST_HELD_BYTES = 2**30
COMPARED_SAMPLES = 8
# Fewer files are decoded before the workers have started.
FEWEST_FOR_WORKERS = 4096


@dataclass(frozen=True)
class TrainingData:
    """The samples of one run.

    Attributes:
        whole: The training data, with the samples that will be held out.
        extra: The samples that join each batch, if any.
        test: The samples for the closing comparison, if any.
    """

    whole: IndexedDataset
    extra: IndexedDataset | None
    test: IndexedDataset | None

    @property
    def fits_in_memory(self) -> bool:
        """Whether the inputs are few enough to be kept on the device."""
        count = len(self.whole) + len(self.extra or ())
        return count * self.whole[0][0].nbytes <= MOST_HELD_BYTES

    def decoded(self, workers: int | None) -> "TrainingData":
        """Return the same data with each input read once, if that fits in memory."""
        if not self.fits_in_memory:
            return self
        extra = None if self.extra is None else _decoded(self.extra, workers)
        test = self.test
        if test is not None and len(test) <= len(self.whole):
            with suppress(InputError):  # which the check of the test data reports
                test = _decoded(test, workers)
        return TrainingData(_decoded(self.whole, workers), extra, test)

    def split(self, held_out: int | None) -> tuple[IndexedDataset, IndexedDataset]:
        """Return the samples to train on, and those that are held out."""
        total = len(self.whole)
        count = min(total // 10, MOST_HELD_OUT) if held_out is None else held_out
        if not 0 <= count < total:
            raise InputError(f"validation must be from 0 to {total - 1} samples, but is {count}.")
        spread = self.whole.spread()
        return spread.part(slice(count, None)), spread.part(slice(count))

    def feeds(
        self, train: IndexedDataset, settings: Train, device: torch.device
    ) -> tuple[Any, Any]:
        """Return the loader and the extra data, for ``fit``."""
        sampler = sampler_of(settings, train, settings.seed)
        if self.fits_in_memory:
            extra = None if self.extra is None else _tensors(self.extra, device)
            return TensorBatches(*_tensors(train, device), sampler), extra
        loading = loading_options(device, settings.workers)
        return DataLoader(train, batch_sampler=sampler, **loading), self.extra


def model_and_data(settings: Train, task: Task) -> tuple[LoadedModel, TrainingData]:
    """Load the model and the data. A source such as timm sizes its head by the data's classes."""
    unlimited = replace(settings, n=None)
    classes = None
    has_head = str(settings.model).partition(":")[0] in model_sources()
    if settings.data and has_head and not task.trains_without_labels:
        classes = data_of(unlimited, None, "train", task=task).class_count
    model = model_of(settings, classes, task)
    whole = data_of(settings, model, "train", task=task)
    extra = None
    if settings.extra_data is not None:
        named = replace(unlimited, data=settings.extra_data)
        extra = data_of(named, model, "train", like=whole, task=task)
    return model, TrainingData(whole, extra, _test_data(whole, unlimited, model, task))


def _test_data(
    whole: IndexedDataset, settings: Train, model: LoadedModel, task: Task
) -> IndexedDataset | None:
    """Return the samples that ``evaluate --n`` would take, or None if there is no test data."""
    if settings.test_samples == 0:
        return None
    try:
        named = replace(settings, data=settings.test_data or settings.data)
        test = data_of(named, model, "test", like=whole, task=task)
    except InputError as error:
        leave_out_test_split(error, settings)
        return None
    # A source without splits gives the same rows whichever is asked for.
    rows = whole.rows[:COMPARED_SAMPLES]
    overlaps = len(test.labels) == len(whole.labels) and not set(test.rows).isdisjoint(whole.rows)
    if overlaps and all(test.read(row).equal(whole.read(row)) for row in rows):
        if settings.test_data is not None:
            raise InputError(f"{settings.test_data} is the training data. Give other test data.")
        return None
    return test.subset(settings.test_samples)


def leave_out_test_split(error: InputError, settings: Train) -> None:
    """Say why there is no test data. A fault in a split that nobody asked for stops no training.

    Raises:
        InputError: ``error`` itself, if the user named the test data.
    """
    if settings.test_data is not None:
        raise error
    if not isinstance(error, NoSplitError):
        say(f"The test split is left out. {error}")


def _decoded(data: IndexedDataset, workers: int | None) -> IndexedDataset:
    if workers is None:  # nothing else needs the cores yet
        is_slow = bool(data.files) and len(data) >= FEWEST_FOR_WORKERS
        workers = min(os.cpu_count() or 1, LOADING_WORKERS) if is_slow else 0
    parts: list[Tensor] = []
    is_hidden = distributed.rank() > 0 or None
    with tqdm(total=len(data), desc="load data", leave=False, disable=is_hidden) as bar:
        for chunk in data.chunks(num_workers=workers):
            parts += chunk.x.clone().unbind()  # out of the workers' shared memory
            bar.update(len(chunk.x))
    return replace(data, read=dict(zip(data.rows, parts, strict=True)).__getitem__)


def _tensors(data: IndexedDataset, device: torch.device) -> tuple[Tensor, Tensor]:
    x, y = default_collate([data[index] for index in range(len(data))])
    return x.to(device), y.to(device)
