"""``fw-plugins train``."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fw_plugins.cli.loading import about, bounds_of, require, say, source_flags
from fw_plugins.cli.training_data import model_and_data
from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count
from fw_plugins.core.devices import chosen_device, loading_options
from fw_plugins.data.samples import Samples
from fw_plugins.errors import InputError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.findings import describe
from fw_plugins.loading.models import imported
from fw_plugins.models.isolation import seeded
from fw_plugins.reports.building import HTML, write_report
from fw_plugins.runs.fingerprints import code_fingerprint, weights_fingerprint
from fw_plugins.runs.inspection import inspect
from fw_plugins.settings.commands import Train
from fw_plugins.training import recipes
from fw_plugins.training.checkpoints import BEST, LAST
from fw_plugins.training.trainer import AdversarialTrainer
from fw_plugins.training.weights import Weights, copied


def run(settings: Train) -> None:
    out = Path(require("out", settings.out, "runs/first"))
    require_count("seed", settings.seed, 0)
    require_count("epochs", settings.epochs)
    require_count("test_samples", settings.test_samples, 0)
    method, device = recipes.trainer_settings(settings, imported), chosen_device(settings.device)
    with distributed.joined(device), seeded(settings.seed + distributed.rank(), device):
        with seeded(settings.seed, device):  # every rank starts from the same weights
            model, data = model_and_data(settings)
        model.to(device)
        torch.backends.cudnn.benchmark = True
        optimizer = recipes.optimizer_of(settings, model.network)
        trainer = AdversarialTrainer(
            model.network,
            optimizer,
            scheduler=recipes.scheduler_of(settings, optimizer),
            preprocess=model.normalize,
            bounds=bounds_of(settings, data.whole),
            **method,
        )
        data = data.decoded(loading_options(device, settings.workers)["num_workers"])
        workers = 0 if data.fits_in_memory else settings.workers
        check = partial(inspect, trainer.threat, model, seed=0, workers=workers, progress=True)
        checked = check(data.whole)
        if data.extra is not None:
            check(data.extra)
        test = _sound_test_data(data.test, check, is_named=settings.test_data is not None)
        train, validation = data.split(settings.validation)
        loader, extra = data.feeds(train, settings, device)
        identity = recipes.identity_of(settings) | {
            "model weights": weights_fingerprint(model),
            "model code": code_fingerprint(model),
            "data": checked.fingerprint,
            "samples": len(train),
            "held out": len(validation),
            "seed": settings.seed,
            "augment": settings.augment,
        }
        before = copied(trainer.network)
        trainer.fit(
            loader,
            settings.epochs,
            validation=validation or None,
            extra_data=extra,
            extra_share=settings.extra_share,
            out=out,
            identity=identity,
            about=about(settings, model, data.whole),
        )
        if distributed.rank() > 0:
            return
        write_report(out)
        if test is not None:
            _compare(trainer, before, test, "test samples")
        elif settings.test_samples and validation:
            words = "held-out samples, which chose the best epoch (for others, add --test-data)"
            _compare(trainer, before, validation.part(slice(settings.test_samples)), words)
        weights = str(out / (BEST if trainer.best_epoch else LAST))
        source = source_flags(replace(settings, weights=weights, weights_key=None), model)
        flags = shlex.join(f"--{key}={value}" for key, value in source.items() if key != "data")
        say(f"Report: {out / HTML}\nNext, with --data and --eps: fw-plugins evaluate {flags}")


def _sound_test_data(
    test: Samples | None, check: Callable[[Samples], object], *, is_named: bool
) -> Samples | None:
    """A fault in a split that nobody asked for is no reason not to train."""
    try:
        if test is not None:
            check(test)
    except InputError as error:
        if is_named:
            raise
        say(f"The test split is left out. {error}")
        return None
    return test


def _compare(trainer: AdversarialTrainer, before: Weights, data: Samples, words: str) -> None:
    """The starting weights, and those of the checkpoint that the command recommends."""
    after = trainer.best_weights or copied(trainer.network)
    say(f"On {len(data):,} {words}, at {trainer.threat.norm} {trainer.threat.eps:.4g}:")
    for name, weights in {"before": before, "after": after}.items():
        trainer.network.load_state_dict(weights)
        result = Ensemble(threat=trainer.threat)(trainer.predictor(), data)
        say(f"  {name:<6}  clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}")
        # To start near chance is normal.
        for finding in result.findings if name == "after" else describe(result.doubts):
            say(f"    Finding: {finding}")
