"""A training run's identity: the settings and the data that must not change when it resumes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from inspect import isroutine, signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor
from fw_plugins.data.batches import is_pair, unpack
from fw_plugins.data.dataset import InMemoryDataset
from fw_plugins.models.isolation import seeded
from fw_plugins.optim.combined import Combined
from fw_plugins.runs.format import plain
from fw_plugins.runs.identity import Digest
from fw_plugins.settings.values import settings_of
from fw_plugins.training.batches import ExtraData, set_epoch
from fw_plugins.training.checkpoints import set_training_random_state, training_random_state
from fw_plugins.training.keys import TrainerKeys
from fw_plugins.training.losses import Trades
from fw_plugins.training.settings import TrainingSettings
from fw_plugins.training.update import Update

OPTIMIZER_SETTINGS = ("lr", "momentum", "weight_decay", "radius")
# Arguments that are state, or that change only how the same result is computed.
INCIDENTAL = {"last_epoch", "verbose", "foreach", "fused", "capturable", "differentiable"}
CPU = torch.device("cpu")
# Data that must be loaded is read up to this many bytes or samples, which takes seconds.
MOST_BYTES, MOST_SAMPLES = 2**27, 8192

Samples = Iterable[tuple[Any, Any]]


class TrainingIdentity(NamedTuple):
    """What must not change when a training run resumes, by name.

    Attributes:
        shown: The settings that ``run.json`` and the report show.
        details: The rest, as far as it can be read. The checkpoint keeps them.
    """

    shown: dict[str, Any]
    details: dict[str, Any]


def identity_of(
    settings: TrainingSettings,
    network: nn.Module,
    update: Update,
    loader: Any,
    extra: ExtraData | None,
    validation: Any,
    given: Mapping[str, Any],
) -> TrainingIdentity:
    """Return the identity of a run of ``fit``. ``given`` adds to it, and may name its "data"."""
    threat, scale, budget = settings.threat, settings.scale, settings.step_budget
    eps, built = as_tensor("eps", threat.eps), update.optimizer.defaults
    objective = Trades() if settings.objective == "trades" else settings.objective
    dataset = getattr(loader, "dataset", None)
    shown = {
        "kind": "training",
        "norm": threat.norm,
        "eps": eps.unique().tolist()[-1],
        # A 0 that switches a setting off is the same as its default.
        **{
            name: getattr(settings, name) or getattr(TrainerKeys, name)
            for name in settings_of(TrainerKeys, on_change="refuse")
            if name not in ("norm", "eps")
        },
        "eps_ramp": settings.ramp_epochs or None,
        "scaled": None if scale is None else True,
        "task": None if settings.task.has_classes else settings.task.record(),
        "budget": budget.name,
        **asdict(budget),
        "objective": None if objective == "ce" else _described("name", objective)["name"],
        "beta": objective.beta if isinstance(objective, Trades) else None,
        "extra_share": extra and extra.share,
        "parameters": sum(weight.numel() for weight in network.parameters()),
        "optimizer": " and ".join(type(part).__name__ for part in _parts(update.optimizer)),
        "scheduler": update.scheduler and type(update.scheduler).__name__,
        "optimizer settings": {
            key: float(built[key]) for key in OPTIMIZER_SETTINGS if built.get(key)
        },
        "samples": distributed.gather(len(dataset) if isinstance(dataset, Sized) else None)[0],
        **threat.scales(),
    }

    details: dict[str, Any] = {
        "the model's layers": _layers(network),
        "eps": Digest.of([eps.float()]),
        "scale": None if scale is None else Digest.of([as_tensor("scale", scale).float()]),
        **({} if threat.constraints is None else {"the constraints": repr(threat.constraints)}),
        "whether the radius follows the model": settings.radius_follows_model,
        **_described("the loss", settings.loss),
        **(_described("the objective", settings.objective) if callable(settings.objective) else {}),
        **_described("preprocess", settings.preprocess),
        **_update(update),
    }
    if size := getattr(loader, "batch_size", None):
        details["the batch size"] = size * distributed.count()
        details["drop_last"] = getattr(loader, "drop_last", False)
        details["shuffle"] = not isinstance(getattr(loader, "sampler", None), SequentialSampler)
    sets = {"training": None if "data" in given else loader, "validation": validation}
    for name, data in (sets | {"extra": extra and extra.data}).items():
        if data is not None:
            for part, digest in contents_of(data).items():
                details[f"the fingerprint of the {name} data's {part}"] = digest
    return TrainingIdentity(plain(shown | dict(given)), distributed.gather(plain(details))[0])


def _layers(model: nn.Module) -> str:
    digest = Digest()
    for module in model.modules():
        if not any(module.children()):
            digest.add_text(type(module).__name__)
        if isinstance(module, nn.modules.dropout._DropoutNd):
            digest.add_text(str(module.p))
    digest.add_text(str([(tuple(part.shape), part.requires_grad) for part in model.parameters()]))
    return str(digest)


def _parts(optimizer: Optimizer) -> Sequence[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def _update(update: Update) -> dict[str, Any]:
    setup = _described("the scheduler", update.scheduler) | _described("plateau", update.plateau)
    setup["scheduler_interval"] = update.interval
    owners = [part for part in _parts(update.optimizer) for _ in part.param_groups]
    for number, group in enumerate(update.optimizer.param_groups):
        settings = _arguments(owners[number], group) | {"tensors": len(group["params"])}
        if update.scheduler is not None:
            # The same objects may serve a second call, after the scheduler has moved these.
            moved = ("lr", "momentum", "betas") if "max_momentum" in group else ("lr",)
            settings = {key: value for key, value in settings.items() if key not in moved}
            settings |= {key: float(group[key]) for key in ("initial_lr", "max_lr") if key in group}
        setup |= {f"{key} of parameter group {number}": value for key, value in settings.items()}
    return setup


def _described(name: str, part: Any) -> dict[str, Any]:
    if part is None or isroutine(part):
        return {name: part and part.__name__}
    buffers = part._buffers if isinstance(part, nn.Module) else {}
    settings = _arguments(part, getattr(part, "__dict__", {}) | buffers)
    return {name: type(part).__name__} | {f"{name}'s {k}": v for k, v in settings.items()}


def _arguments(part: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those ``values`` that ``part`` was built from, if they are plain enough to compare."""
    names = set(signature(type(part).__init__).parameters) - INCIDENTAL
    found: dict[str, Any] = {}
    for name in sorted(names & set(values)):
        value = plain(values[name])
        if isinstance(value, Tensor):
            found[name] = Digest.of([value])
        elif isinstance(value, Mapping | list | tuple):
            if all(isinstance(item, int | float) for item in value):
                found[name] = str(list(value))
        elif isinstance(value, int | float | str | None):
            found[name] = value
    return found


def contents_of(data: Any) -> dict[str, str]:
    """Return digests of the samples and of the labels, which shuffling and augmentation keep.

    A digest that does not come out the same twice is left out.
    """
    data = getattr(data, "underlying", data)  # an adapter's loader names the data behind it
    data = (data.x, data.y) if isinstance(data, InMemoryDataset) else data
    if isinstance(data, Tensor):  # inputs without labels
        return {"samples": Digest.of([data])}
    if is_pair(data):
        return _digests(_unbatched([data]), is_limited=False)
    dataset = data if isinstance(data, Dataset) else getattr(data, "dataset", None)
    if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
        with suppress(LookupError, TypeError):  # a sampler of its own may index it in other ways
            return _of_indexed(dataset, data)
    if isinstance(data, Iterator):  # reading would use it up
        return {}
    if isinstance(data, Sequence):
        return _digests(_unbatched(data), is_limited=False)
    loader = DataLoader(data, 64) if isinstance(data, IterableDataset) else data
    set_epoch(loader, 0)
    state = training_random_state(CPU, loader)
    try:
        return _repeatable(lambda: _unbatched(loader))
    finally:
        set_training_random_state(state, CPU, loader)


def _of_indexed(dataset: Any, loader: Any) -> dict[str, str]:
    sampler = getattr(getattr(loader, "batch_sampler", loader), "sampler", None)
    chosen: Any = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    is_listed = isinstance(chosen, Sequence | np.ndarray | Tensor)
    rows = np.sort(np.asarray(chosen)) if is_listed else np.arange(len(dataset))
    if type(dataset) is TensorDataset:
        return {"samples": Digest.of([*dataset.tensors, torch.from_numpy(rows)])}
    rows = np.random.RandomState(0).permutation(rows)[:MOST_SAMPLES]
    # In a worker if the loader has any, since data sets open their files in the first that reads.
    reader: DataLoader[Any] = DataLoader(
        dataset,
        batch_sampler=[rows[:1].tolist()],
        collate_fn=partial(_read, dataset, rows),
        num_workers=min(1, getattr(loader, "num_workers", 0)),
        worker_init_fn=getattr(loader, "worker_init_fn", None),
        multiprocessing_context=getattr(loader, "multiprocessing_context", None),
        generator=torch.Generator(),
    )
    with seeded(0, CPU):
        [found] = reader
    return dict(found)


def _read(dataset: Any, rows: Iterable[Any], first: object) -> dict[str, str]:
    return _repeatable(lambda: _indexed(dataset, rows))


def _indexed(dataset: Any, rows: Iterable[Any]) -> Samples:
    for row in map(int, rows):
        item = dataset[row]
        yield item, (row, item[1:2] if isinstance(item, tuple | list) else None)


def _unbatched(batches: Iterable[Any]) -> Samples:
    for batch in batches:
        yield from zip(*(part.cpu() for part in unpack(batch)), strict=True)


def _repeatable(read: Callable[[], Samples]) -> dict[str, str]:
    """Digest twice. A seed fixes most augmentation, but not one with a generator of its own."""
    readings = []
    for _ in range(2):
        with seeded(0, CPU):
            readings.append(_digests(read(), is_limited=True))
    return {part: digest for part, digest in readings[0].items() if digest == readings[1][part]}


def _digests(samples: Samples, *, is_limited: bool) -> dict[str, str]:
    """Return sums of the samples' digests, in which their order does not count."""
    totals, size = {"labels": 0, "samples": 0}, 0
    for count, (x, y) in enumerate(samples, 1):
        digest = Digest()
        for part, value in zip(totals, (y, x), strict=True):
            size += _add(digest, value)
            totals[part] += int(str(digest), 16)
        if is_limited and (size > MOST_BYTES or count == MOST_SAMPLES):
            break
    return {part: f"{total % 2**64:016x}" for part, total in totals.items()}


def _add(digest: Digest, value: Any) -> int:
    """Add a value to the digest, and return the number of its bytes."""
    if isinstance(value, tuple | list | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return sum(_add(digest, item) for item in items)
    if not isinstance(value, Tensor):
        array = np.array(value, order="C")
        if array.dtype.kind not in "biuf":  # a path may move, and an object has no stable form
            return 0
        value = torch.from_numpy(array)
    digest.add_tensor(value)
    return int(value.nbytes)
