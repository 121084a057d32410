"""``fw-plugins train``."""

import shlex
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, RandomCrop, RandomHorizontalFlip

from fw_plugins.cli.loading import about, bounds_of, data_of, model_of, require, say, source_flags
from fw_plugins.errors import InputError
from fw_plugins.problem.checks import require_count
from fw_plugins.problem.devices import chosen_device, loading_options
from fw_plugins.problem.isolation import seeded
from fw_plugins.reports.building import HTML, write_report
from fw_plugins.runs import ranks
from fw_plugins.runs.fingerprints import code_fingerprint, weights_fingerprint
from fw_plugins.runs.inspection import inspect
from fw_plugins.settings.commands import Train
from fw_plugins.sources.loaded import LoadedModel
from fw_plugins.sources.models import model_sources
from fw_plugins.sources.samples import Samples
from fw_plugins.training import recipes
from fw_plugins.training.fitting import BEST, LAST
from fw_plugins.training.trainer import AdversarialTrainer

MOST_HELD_OUT = 1000


def run(settings: Train) -> None:
    out = Path(require("out", settings.out, "runs/first"))
    require_count("seed", settings.seed, 0)
    require_count("epochs", settings.epochs)
    method, device = recipes.trainer_settings(settings), chosen_device(settings.device)
    with ranks.joined(device), seeded(settings.seed + ranks.rank(), device):
        with seeded(settings.seed, device):  # every rank starts from the same weights
            model, data = _model_and_data(settings)
        model.to(device)
        torch.backends.cudnn.benchmark = True
        optimizer = recipes.optimizer_of(settings, model.network)
        trainer = AdversarialTrainer(
            model.network,
            optimizer,
            scheduler=recipes.scheduler_of(settings, optimizer),
            preprocess=model.normalize,
            bounds=bounds_of(settings, data),
            **method,
        )
        checked = inspect(
            trainer.threat, model, data, seed=0, workers=settings.workers, progress=True
        )
        train, validation = _hold_out(data, settings.validation)
        loader = DataLoader(
            _augmented(train, settings.augment),
            batch_sampler=recipes.sampler_of(settings, train, settings.seed),
            **loading_options(device, settings.workers),
        )
        identity = recipes.identity_of(settings) | {
            "model weights": weights_fingerprint(model),
            "model code": code_fingerprint(model),
            "data": checked.fingerprint,
            "held out": len(validation),
            "seed": settings.seed,
            "augment": settings.augment,
        }
        trainer.fit(
            loader,
            settings.epochs,
            validation=validation or None,
            out=out,
            identity=identity,
            about=about(settings, model, data),
        )
        if ranks.rank() == 0:
            write_report(out)
        weights = str(out / (BEST if trainer.best_epoch else LAST))
        source = source_flags(replace(settings, weights=weights, weights_key=None), model)
        flags = shlex.join(f"--{key}={value}" for key, value in source.items() if key != "data")
        say(f"Report: {out / HTML}\nNext, with --data and --eps: fw-plugins evaluate {flags}")


def _model_and_data(settings: Train) -> tuple[LoadedModel, Samples]:
    """A source such as timm sizes its head by the data, which is then read for that model."""
    classes = None
    if settings.data and str(settings.model).partition(":")[0] in model_sources():
        classes = data_of(replace(settings, n=None), None, "train").class_count
    model = model_of(settings, classes)
    return model, data_of(settings, model, "train")


def _hold_out(data: Samples, count: int | None) -> tuple[Samples, Samples]:
    count = min(len(data) // 10, MOST_HELD_OUT) if count is None else count
    if not 0 <= count < len(data):
        raise InputError(f"validation must be from 0 to {len(data) - 1} samples, but is {count}.")
    spread = data.spread()
    return spread.part(slice(count, None)), spread.part(slice(count))


def _augmented(data: Samples, augment: str) -> Samples:
    if augment == "none":
        return data
    shape = data[0][0].shape
    if len(shape) != 3:
        raise InputError(
            f"augment needs images, but the inputs have shape {tuple(shape)}. Omit it."
        )
    changes = [RandomCrop(shape[1:], padding=min(shape[1:]) // 8)]
    changes += [RandomHorizontalFlip()] if augment == "crop-flip" else []
    return data.mapped(Compose(changes))
