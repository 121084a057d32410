"""The command ``fw-plugins train``."""

import shlex
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fw_plugins.cli.loading import (
    about,
    bounds_of,
    named_task,
    require,
    say,
    scale_of,
    source_flags,
)
from fw_plugins.cli.settings import Train
from fw_plugins.cli.training_data import leave_out_test_split, model_and_data
from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count
from fw_plugins.core.devices import chosen_device
from fw_plugins.errors import InputError
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.findings import FindingWarning, describe
from fw_plugins.evaluation.result.words import limit_words, radius_text, scaled_words
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.isolation import seeded
from fw_plugins.reports.building import HTML, write_report
from fw_plugins.runs.folder import RunFolder
from fw_plugins.runs.identity import code_fingerprint, data_fingerprint, weights_fingerprint
from fw_plugins.sources.models import imported
from fw_plugins.sources.samples import IndexedDataset
from fw_plugins.sources.weights import PREPROCESSING_KEYS
from fw_plugins.tasks import Classification
from fw_plugins.training import recipes
from fw_plugins.training.checkpoints import BEST, LAST, history_record
from fw_plugins.training.history import Accuracies, BeforeAndAfter
from fw_plugins.training.trainer import AdversarialTrainer
from fw_plugins.training.update import Weights, copied

HELD_OUT = "held-out samples, which chose the best epoch (for others, add --test-data)"
# So many samples tell whether the starting weights have learned anything.
READ_SAMPLES = 128


def run(settings: Train) -> None:
    """Train the model that ``settings`` name, compare it with its start, and write the report."""
    out = Path(require("out", settings.out, "runs/first"))
    require_count("seed", settings.seed, 0)
    require_count("epochs", settings.epochs)
    require_count("test_samples", settings.test_samples, 0)
    method = recipes.trainer_settings(settings, imported)
    task = named_task(settings, settings.task_threshold, "--task-threshold") or Classification()
    device, started = chosen_device(settings.device), time.perf_counter()
    with distributed.joined(device), seeded(settings.seed + distributed.rank(), device):
        with seeded(settings.seed, device):  # every rank starts from the same weights
            model, data = model_and_data(settings, task)
        model.to(device)
        if settings.channels_last:
            model.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True
        optimizer = recipes.optimizer_of(settings, model.network)
        trainer = AdversarialTrainer(
            model.network,
            optimizer,
            task=task,
            scheduler=recipes.scheduler_of(settings, optimizer),
            preprocess=model.normalize,
            bounds=bounds_of(settings, data.whole),
            scale=data.whole.scale(scale_of(settings.scale)),
            constraints=data.whole.constraints(settings.constraints),
            **method,
        )
        trainer.threat.require_room()
        data = data.decoded(settings.workers)
        workers = 0 if data.fits_in_memory else settings.workers
        checking = EvaluationSettings(threat=trainer.threat, task=task, progress=True)
        check = partial(data_fingerprint, checking, model, workers=workers)
        checked = check(data.whole)
        if data.extra is not None:
            check(data.extra)
        test = _sound_test_data(data.test, check, settings)
        train, validation = data.split(settings.validation)
        loader, extra = data.feeds(train, settings, device)
        identity = recipes.recipe_identity(settings) | {
            "model weights": weights_fingerprint(model),
            "model code": code_fingerprint(model),
            "data": checked.digest,
            "samples": len(train),
            "held out": len(validation),
            "seed": settings.seed,
        }
        # An untrained network, or a new head, has no accuracy to lose.
        has_start = _has_learned(trainer, test or validation or train)
        start, loaded = copied(trainer.network) if has_start else None, time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FindingWarning)  # the summary says the same
            trainer.fit(
                loader,
                settings.epochs,
                validation=validation or None,
                extra_data=extra,
                extra_share=settings.extra_share,
                out=out,
                identity=identity,
                about=about(settings, model, data.whole),
                schema=data.whole.schema() | {"preprocessing": _preprocessing(settings)},
            )
        if distributed.rank() > 0:
            return
        fitted = time.perf_counter()
        if test is not None:
            _summarise(settings, trainer, start, test, "test samples")
        else:
            held_out = validation.part(slice(settings.test_samples))
            _summarise(settings, trainer, start, held_out, HELD_OUT)
        write_report(out)
        validating = sum(epoch.validation_seconds for epoch in trainer.history)
        say(
            f"Seconds: {loaded - started:,.0f} to load and check, {fitted - loaded:,.0f} to fit, "
            f"and {time.perf_counter() - fitted:,.0f} for the closing evaluation and the report. "
            f"Over the whole run, the epochs took {sum(e.seconds for e in trainer.history):,.0f}, "
            f"and their validation {validating:,.0f}."
        )
        weights = str(out / (BEST if trainer.best_epoch else LAST))
        source = source_flags(replace(settings, weights=weights, weights_key=None), model)
        flags = shlex.join(f"--{key}={value}" for key, value in source.items() if key != "data")
        needed = "--data and --eps"
        if trainer.scale is not None or not task.has_classes:
            needed = "--data, and the same threat and task"
        say(f"Report: {out / HTML}\nNext, with {needed}: fw-plugins evaluate {flags}")


def _has_learned(trainer: AdversarialTrainer, data: IndexedDataset) -> bool:
    if trainer.task.trains_without_labels:
        return True
    first = next(data.spread().chunks(READ_SAMPLES))
    return trainer.has_learned(first.x, first.y)


def _preprocessing(settings: Train) -> dict[str, Any]:
    """Return the arguments of ``load_model`` without which the weights would get other inputs."""
    return {name: getattr(settings, name) for name in PREPROCESSING_KEYS}


def _sound_test_data(
    test: IndexedDataset | None, check: Callable[[IndexedDataset], object], settings: Train
) -> IndexedDataset | None:
    """Return the test data if it passes the check."""
    try:
        if test is not None:
            check(test)
    except InputError as error:
        leave_out_test_split(error, settings)
        return None
    return test


def _summarise(
    settings: Train,
    trainer: AdversarialTrainer,
    start: Weights | None,
    data: IndexedDataset,
    words: str,
) -> None:
    """Compare the starting weights with those of the best checkpoint, and say how the run went."""
    comparison, lines = trainer.comparison, []
    if len(data):
        labelled = trainer.labelled(data)
        best = trainer.best_weights or copied(trainer.network)
        before = None if start is None else _evaluated(trainer, start, labelled, settings.seed)
        after = _evaluated(trainer, best, labelled, settings.seed)
        comparison = BeforeAndAfter(
            words, None if before is None else _figures(before), _figures(after)
        )
        limit = limit_words(trainer.norm, radius_text(trainer.eps), after.adversarial.shape[1:])
        threat = scaled_words(limit, trainer.scale is not None)
        lines = [
            f"On {len(data):,} {words}, if {threat}:",
            *([] if before is None else _lines("before", before)),
            *_lines("after", after),
        ]
    record = history_record(trainer.history, trainer.best_epoch, comparison)
    RunFolder(str(settings.out)).save_history(record)
    for line in (*record["shortcomings"], *lines):
        say(line)


def _evaluated(
    trainer: AdversarialTrainer, weights: Weights, data: object, seed: int
) -> Evaluation:
    trainer.network.load_state_dict(weights)
    settings = EvaluationSettings(threat=trainer.threat, task=trainer.task, seed=seed)
    return run_in_memory(settings, trainer.predictor(), data)


def _figures(result: Evaluation) -> Accuracies:
    # Findings about a figure near chance would blame the data, where training is the cause.
    return replace(Accuracies.of(result), findings=_findings(result))


def _findings(result: Evaluation) -> tuple[str, ...]:
    return tuple(describe(result.finding_counts))


def _lines(name: str, result: Evaluation) -> list[str]:
    intervals = (result.clean_interval, result.robust_interval)
    ranges = " and ".join(f"{low:.1%} to {high:.1%}" for low, high in intervals)
    figures = f"clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy:.1%}"
    findings = [f"    Finding: {finding}" for finding in _findings(result)]
    return [f"  {name:<6}  {figures}  (95% intervals: {ranges})", *findings]
