"""The data of ``fw-plugins train``: to train on, to hold out, to mix in and to test on."""

from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from fw_plugins.cli.loading import data_of, model_of
from fw_plugins.core import distributed
from fw_plugins.core.devices import loading_options
from fw_plugins.data.batches import require_one_shape
from fw_plugins.data.caching import reading_once
from fw_plugins.data.chunks import chunks
from fw_plugins.data.classes import ClassOrder
from fw_plugins.data.named import Split
from fw_plugins.data.samples import Samples
from fw_plugins.errors import InputError
from fw_plugins.loading.loaded import LoadedModel
from fw_plugins.loading.models import model_sources
from fw_plugins.settings.commands import Train
from fw_plugins.training.batches import Rows
from fw_plugins.training.recipes import sampler_of

MOST_HELD_OUT = 1000
# Inputs up to this size in all, such as CIFAR-10's, are decoded once and kept on the device.
MOST_HELD_BYTES = 2**30
COMPARED_SAMPLES = 8


@dataclass(frozen=True)
class TrainingData:
    whole: Samples
    """With those that are held out."""
    extra: Samples | None
    test: Samples | None

    @property
    def fits_in_memory(self) -> bool:
        count = len(self.whole) + len(self.extra or ())
        return count * self.whole[0][0].nbytes <= MOST_HELD_BYTES

    def decoded(self, workers: int) -> "TrainingData":
        if not self.fits_in_memory:
            return self
        extra = None if self.extra is None else _decoded(self.extra, workers)
        return replace(self, whole=_decoded(self.whole, workers), extra=extra)

    def split(self, held_out: int | None) -> tuple[Samples, Samples]:
        total = len(self.whole)
        count = min(total // 10, MOST_HELD_OUT) if held_out is None else held_out
        if not 0 <= count < total:
            raise InputError(f"validation must be from 0 to {total - 1} samples, but is {count}.")
        spread = self.whole.spread()
        return spread.part(slice(count, None)), spread.part(slice(count))

    def feeds(self, train: Samples, settings: Train, device: torch.device) -> tuple[Any, Any]:
        """The loader and the extra data, for ``fit``."""
        sampler = sampler_of(settings, train, settings.seed)
        if self.fits_in_memory:
            extra = None if self.extra is None else _tensors(self.extra, device)
            return Rows(*_tensors(train, device), sampler), extra
        loading = loading_options(device, settings.workers)
        return DataLoader(train, batch_sampler=sampler, **loading), self.extra


def model_and_data(settings: Train) -> tuple[LoadedModel, TrainingData]:
    """A source such as timm sizes its head by the data, which is then fitted to that model."""
    with reading_once():
        classes = None
        if settings.data and str(settings.model).partition(":")[0] in model_sources():
            classes = data_of(replace(settings, n=None), None, "train").class_count
        model = model_of(settings, classes)
        whole = data_of(settings, model, "train")
        alike = replace(settings, n=None)
        if (order := whole.about.get("class order")) in get_args(ClassOrder):
            alike = replace(alike, class_order=order)  # type: ignore[arg-type]
        extra = None
        if settings.extra_data is not None:
            extra = _beside(whole, replace(alike, data=settings.extra_data), model, "train")
        return model, TrainingData(whole, extra, _test_data(whole, alike, model))


def _beside(whole: Samples, settings: Train, model: LoadedModel, split: Split) -> Samples:
    data = data_of(settings, model, split)
    for label, name in data.class_names.items():
        if (own := whole.class_names.get(label, name)) != name:
            raise InputError(
                f"Class {label} is {name} in {settings.data}, but {own} in the training data. "
                "Give both the same classes."
            )
    require_one_shape(part[0][0].shape for part in (whole, data))
    return data


def _test_data(whole: Samples, settings: Train, model: LoadedModel) -> Samples | None:
    if settings.test_samples == 0:
        return None
    try:
        named = replace(settings, data=settings.test_data or settings.data)
        test = _beside(whole, named, model, "test")
    except InputError:
        if settings.test_data is not None:
            raise
        return None
    # A source without splits gives the same rows whichever is asked for.
    rows = whole.rows[:COMPARED_SAMPLES]
    overlaps = test.labels == whole.labels and not set(test.rows).isdisjoint(whole.rows)
    if overlaps and all(test.read(row).equal(whole.read(row)) for row in rows):
        if settings.test_data is not None:
            raise InputError(f"{settings.test_data} is the training data. Give other test data.")
        return None
    if len(test) <= settings.test_samples:
        return test
    return replace(test, rows=sorted(test.spread().stratified(settings.test_samples).rows))


def _decoded(data: Samples, workers: int) -> Samples:
    parts: list[Tensor] = []
    is_hidden = distributed.rank() > 0 or None
    with tqdm(total=len(data), desc="load data", leave=False, disable=is_hidden) as bar:
        for chunk in chunks(data, None, num_workers=workers):
            parts += chunk.x.unbind()
            bar.update(len(chunk.x))
    return replace(data, read=dict(zip(data.rows, parts, strict=True)).__getitem__)


def _tensors(data: Samples, device: torch.device) -> tuple[Tensor, Tensor]:
    x, y = zip(*(data[index] for index in range(len(data))), strict=True)
    return torch.stack(x).to(device), torch.tensor(y, device=device)
