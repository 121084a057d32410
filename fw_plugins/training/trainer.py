"""The adversarial trainer: it attacks each batch with Frank-Wolfe steps, and trains on the result.

The method is from Tsiligkaridis and Roberts, "On Frank-Wolfe Adversarial Training" (2021).
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor, require_count, require_flag
from fw_plugins.core.devices import PRECISIONS, Precision
from fw_plugins.core.regions import Norm
from fw_plugins.data.batches import is_pair
from fw_plugins.data.convert import as_dataset
from fw_plugins.engine.executors import Execution
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.evaluation.findings import FindingWarning
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.wrapping import Wrapped, device_of, unwrapped
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.verifier import UndefinedOutputError
from fw_plugins.runs.folder import RunFolder
from fw_plugins.runs.migrations import FORMAT_VERSION, migrated
from fw_plugins.training import devices
from fw_plugins.training.attack import Attacked, TrainingAttack
from fw_plugins.training.augmentation import Augment, augmented
from fw_plugins.training.batches import (
    ExtraData,
    batch_count,
    checked_extra,
    merge_last_batch,
    set_epoch,
)
from fw_plugins.training.budgets import Auto, Budget, StepSchedule, default_budget
from fw_plugins.training.callbacks import Batch, Callback, checked_callbacks
from fw_plugins.training.checkpoints import Checkpoints
from fw_plugins.training.history import Accuracies, Comparison, Epoch, Tally, best_of, shortcomings
from fw_plugins.training.identity import identity_of, setup_of
from fw_plugins.training.objectives import (
    UserObjective,
    class_shares,
    decisions,
    mean_cross_entropy,
)
from fw_plugins.training.radius import Health, RadiusSchedule, Reading
from fw_plugins.training.recipes import refuse_unread
from fw_plugins.training.settings import EpsRamp, Settings
from fw_plugins.training.starts import WarmStarts
from fw_plugins.training.update import Interval, Update, in_training
from fw_plugins.training.weights import Average, Weights, copied, perturbed, restored

# Off a CPU, the loss is read for the progress bar, and checked, once in this many batches.
BATCHES_BETWEEN_LOOKS = 50
# A check of a whole data set shows the model this many of its samples.
PROBED_SAMPLES = 8
# The settings that may be assigned between batches.
CHANGEABLE = (
    *("eps", "norm", "bounds", "normalization", "scale"),
    *("budget", "objective", "loss", "preprocess", "eps_ramp", "augment"),
)


def _setting(name: str) -> Any:
    """Return a property that reads one of the trainer's settings."""
    return property(lambda trainer: getattr(trainer.settings, name))


class AdversarialTrainer:
    """A trainer that makes a model robust, by training it on Frank-Wolfe adversarial examples.

    Call ``fit`` for a whole run, ``step`` in your own loop, or ``perturb`` if you update the
    weights yourself. You may assign ``eps``, ``norm``, ``bounds``, ``normalization``, ``scale``,
    ``budget``, ``objective``, ``loss``, ``preprocess``, ``eps_ramp`` and ``augment`` between
    batches. Assigning another setting is an error.

    Args:
        model: The module to train. It may be compiled, or wrapped in ``DistributedDataParallel``.
        optimizer: Its optimizer. Only ``perturb`` works without one.
        eps: The radius of the attack. 0 trains without an attack.
        norm: The norm in which ``eps`` is measured.
        budget: How many attack steps each batch gets: a name, or an object from
            ``fw_plugins.budgets``. By default ``"auto"``, or the budget of the run being resumed.
        objective: What the attack raises and the update lowers: ``"ce"``, ``"trades"``, or a
            function ``(logits, y)`` or ``(logits, clean_logits, y)`` with one value per sample.
        loss: A function ``(output, y)`` for the update alone. It gets the model's output and the
            labels as they are, and the attack raises cross-entropy.
        average: The decay of a moving average of the weights, which is validated and saved.
        weight_perturbation: The radius of adversarial weight perturbation, as a share of each
            matrix's length.
        eps_ramp: How the radius rises to ``eps``. ``"auto"`` follows the model, and a number is
            the length of an even rise in epochs. By default ``"auto"`` with the budget ``"auto"``,
            and 0 with the others.
        augment: Random shifts (``"crop"``) and mirroring (``"crop-flip"``) on the model's device.
        callbacks: Objects from ``fw_plugins.callbacks``, or your own subclasses of ``Callback``.
        scheduler: A learning rate scheduler, torch's or timm's.
        scheduler_interval: Whether it steps each ``"epoch"`` or each ``"batch"``. By default that
            follows from its class.
        lr_warmup: The epochs over which the learning rate rises evenly to the scheduler's.
        precision: ``"model"``, or ``"bf16"`` or ``"fp16"`` for mixed precision.
        accumulate: The number of batches per update.
        max_grad_norm: The length to which the gradient is clipped.
        bounds: The valid range of the inputs, or None.
        normalization: The ``(mean, std)`` that has already been applied to the inputs.
        scale: A factor on ``eps`` for each feature. 0 freezes a feature.
        preprocess: A function that runs ahead of the model, inside the attack.

    Attributes:
        history: The record of each finished epoch.
        before: The accuracies on the validation data when ``fit`` began, or None.
        best_epoch: The epoch that did best on the validation data, or None.
        best_weights: That epoch's state dict, on the CPU.
        batches: The number of batches trained on so far.

    Raises:
        InputError: If a setting is wrong. The message names it, and the remedy.
    """

    eps = _setting("eps")
    norm = _setting("norm")
    bounds = _setting("bounds")
    normalization = _setting("normalization")
    scale = _setting("scale")
    budget = _setting("step_budget")
    objective = _setting("objective")
    loss = _setting("loss")
    preprocess = _setting("preprocess")
    eps_ramp = _setting("eps_ramp")
    augment = _setting("augment")
    lr_warmup = _setting("lr_warmup")
    precision = _setting("precision")
    average = _setting("average")
    weight_perturbation = _setting("weight_perturbation")

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        eps: Numbers = 8 / 255,
        norm: Norm = "Linf",
        budget: Budget | str | None = None,
        objective: UserObjective = "ce",
        loss: Callable[[Any, Tensor], Tensor] | None = None,
        average: float | None = None,
        weight_perturbation: float | None = None,
        eps_ramp: EpsRamp = None,
        augment: Augment = "none",
        callbacks: Sequence[Callback] = (),
        scheduler: Any = None,
        scheduler_interval: Interval | None = None,
        lr_warmup: float = 0,
        precision: Precision = "model",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        normalization: tuple[Numbers, Numbers] | None = None,
        scale: Numbers | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.settings = Settings(
            eps=eps,
            norm=norm,
            bounds=bounds,
            normalization=normalization,
            scale=scale,
            budget=budget,
            objective=objective,
            loss=loss,
            preprocess=preprocess,
            eps_ramp=eps_ramp,
            augment=augment,
            lr_warmup=lr_warmup,
            precision=precision,
            average=average,
            weight_perturbation=weight_perturbation,
            accumulate=accumulate,
            max_grad_norm=max_grad_norm,
        )
        if not isinstance(model, nn.Module):
            raise InputTypeError(
                f"The model must be a torch module, but is a {type(model).__name__}."
            )
        self._model = unwrapped(model)
        self._parallel = None if self._model is model else model
        self._callbacks = checked_callbacks(callbacks)
        self._is_budget_default = budget is None
        self._average = Average(self.network, float(average)) if average else None
        self.update: Update | None = None
        if optimizer is not None:
            self.update = Update(
                optimizer,
                scheduler,
                scheduler_interval,
                accumulate,
                max_grad_norm,
                torch.amp.GradScaler(self.device.type, enabled=precision == "fp16"),
                self._average,
            )
            if set(self.update.weights).isdisjoint(model.parameters()):
                raise InputError("The optimizer holds none of the model's parameters. Rebuild it.")
        self._attack: TrainingAttack | None = None
        self._checked_labels: tuple[torch.Size, torch.dtype] | None = None
        self._is_review_due = False
        self._tally = Tally()
        self.step_schedule = StepSchedule(self.budget.steps)
        self.radius_schedule = RadiusSchedule()
        self._starts = WarmStarts()
        self._fallback: dict[str, Any] | None = None
        self.history: list[Epoch] = []
        self.before: Accuracies | None = None
        self.best_epoch: Epoch | None = None
        self.best_weights: Weights | None = None
        self.batches = 0

    def __setattr__(self, name: str, value: Any) -> None:
        """Let an assigned setting take effect from the next batch, or refuse it."""
        if name not in CHANGEABLE:
            refuse_unread(name, CHANGEABLE)
            super().__setattr__(name, value)
            return
        self.settings = replace(self.settings, **{name: value})
        self._attack = None
        if name == "budget":
            self._is_budget_default = value is None
            self.step_schedule.steps = self.budget.steps
        if name in ("budget", "norm", "objective", "preprocess"):  # eps may be set for each batch
            self.step_schedule.forget_gains()

    @property
    def model(self) -> nn.Module:
        """The model, outside any ``DistributedDataParallel``."""
        return self._model

    @property
    def network(self) -> nn.Module:
        """The model outside ``torch.compile`` too, whose wrapper would rename the weights."""
        return getattr(self.model, "_orig_mod", self.model)

    @property
    def device(self) -> torch.device:
        """The device that holds the model."""
        return device_of(self.model, torch.device("cpu"))

    @property
    def threat(self) -> Threat:
        """The threat model that the trainer defends against."""
        return self.settings.threat

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks, to which you may append."""
        return self._callbacks

    @property
    def execution(self) -> Execution | None:
        """How many of the attack's steps were replayed as graphs, or why none was."""
        return None if self._attack is None else self._attack.execution

    @property
    def comparison(self) -> Comparison | None:
        """The accuracies on the validation data before ``fit``, and at its best epoch."""
        best = self.best_epoch
        if self.before is None or best is None or best.accuracies is None:
            return None
        after = replace(best.accuracies, samples=self.before.samples, findings=best.findings)
        return Comparison("held-out samples, which chose the best epoch", self.before, after)

    def predictor(self) -> nn.Module:
        """Return the model as an attacker meets it, behind ``preprocess``."""
        return self._behind_preprocess(self.model)

    # A whole run

    def fit(
        self,
        loader: Iterable[Any],
        epochs: int,
        *,
        validation: Any = None,
        extra_data: Any = None,
        extra_share: float | None = None,
        out: str | Path | None = None,
        progress: bool = True,
        identity: Mapping[str, Any] | None = None,
        about: Mapping[str, str] | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> list[Epoch]:
        """Train the model, or resume the run in ``out``.

        A run that ends short of eps, at a constant answer, or worse than it began says so in a
        ``FindingWarning``.

        Args:
            loader: Gives batches ``(x, y)``, anew for each epoch.
            epochs: The number of epochs in all, counting those that ``out`` already holds.
            validation: Held-out data, in any form that ``evaluate`` takes. It chooses the best
                epoch.
            extra_data: A Dataset or ``(x, y)``, from which random draws join each batch.
            extra_share: Their share of the joined batch: 0.5 by default.
            out: A folder for checkpoints and the history.
            progress: Whether to show a progress bar, and print each epoch's record.
            identity: Further settings that must not change when the run resumes.
            about: Descriptions of the model and the data, for the report.
            schema: The names of the data's columns and classes, to store in the checkpoints.

        Returns:
            The record of each epoch.

        Raises:
            InputError: If the data is unfit, or ``out`` holds another run.
            DivergedError: If the loss or a weight becomes NaN or infinite.
        """
        update = self._require_update()
        require_count("epochs", epochs)
        require_flag("progress", progress)
        if not isinstance(out, str | PathLike | None):
            raise InputTypeError(f"out must be a folder's path or None, but is {out!r:.60}.")
        if self._is_budget_default and self.budget.name != (name := default_budget(out)):
            self.budget = name
            self._is_budget_default = True
        self._check_data(loader, validation)
        extra = checked_extra(extra_data, extra_share, getattr(loader, "num_workers", 0))
        if extra is not None and isinstance(extra.data, tuple):
            self.check(*extra.data)
        progress = progress and distributed.rank() == 0
        checkpoints = None
        with ExitStack() as held:
            for callback in self.callbacks:
                callback.on_fit_start(self, validation)
                held.callback(callback.on_fit_end, self)
            if out is None:
                self.forget_epochs()
            else:
                parts = self.settings, self.network, update, loader, extra
                identity = identity_of(*parts, identity or {})
                folder = RunFolder(out)
                held.enter_context(folder.lock(identity, self.device, about))
                setup = setup_of(*parts, validation, has_data="data" in identity)
                checkpoints = Checkpoints(folder, self, loader, setup, schema)
                checkpoints.open()
                if progress and self.history:
                    tqdm.write(f"Loaded {out}, with {len(self.history)} of {epochs} epochs done.")
            if validation is not None and not self.history:
                self.before = self._validated(validation)
            for epoch in range(len(self.history), epochs):
                if any(distributed.gather(any(c.should_stop(self) for c in self.callbacks))):
                    if progress:
                        tqdm.write(f"Stopped early, after epoch {epoch}.")
                    break
                self._train_epoch(loader, extra, epoch, f"epoch {epoch + 1}/{epochs}", progress)
                record = self.end_epoch(validation)
                if checkpoints is not None:
                    checkpoints.save()
                if progress:
                    tqdm.write(str(record))
            if self._average is not None:
                self._average.apply()
        if self.history and distributed.rank() == 0:
            last = self.history[-1]
            if faults := shortcomings(last, self.before, last.accuracies):
                warnings.warn(" ".join(faults), FindingWarning, stacklevel=2)
        return self.history

    def _check_data(self, loader: Any, validation: Any) -> None:
        if isinstance(loader, Dataset) or is_pair(loader):
            raise InputTypeError(
                "fit takes batches. Pass DataLoader(dataset, batch_size, shuffle=True)."
            )
        if validation is None:
            return
        held_out = as_dataset(validation)
        if not held_out.is_repeatable:
            raise InputTypeError(
                "The validation data is read every epoch. Pass a DataLoader or (x, y)."
            )
        first = next(held_out.chunks(), None)
        if first is None or first.y is None:
            raise InputError("The validation data holds no labelled samples. Check it.")
        self.check(first.x, first.y)

    def _train_epoch(
        self, loader: Any, extra: ExtraData | None, epoch: int, title: str, progress: bool
    ) -> None:
        set_epoch(loader, epoch)
        count = batch_count(loader)
        self.begin_epoch(count)
        batches = merge_last_batch(loader, count)
        batches = batches if extra is None else extra.mixed_into(batches)
        with tqdm(batches, title, count, leave=False, disable=not progress) as bar:
            for x, y in bar:
                loss = self._step(x, y)
                if devices.is_free_to_read(loss) or self.batches % BATCHES_BETWEEN_LOOKS == 0:
                    self._tally.require_sound()
                    bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)

    # Epochs

    def begin_epoch(self, batches: int | None = None) -> None:
        """Start an epoch in your own loop.

        Args:
            batches: The epoch's length, which times the budget's checks and the radius' rise. If
                it is unknown, 400 batches count as an epoch.
        """
        self._tally.require_sound()
        self.step_schedule.begin_epoch(batches)
        self._starts.end_epoch()
        self._is_review_due = True
        self._tally = Tally()

    def end_epoch(self, validation: Any = None) -> Epoch:
        """Finish any accumulated update, validate, step the scheduler, and add to ``history``.

        Args:
            validation: Held-out data, in any form that ``evaluate`` takes.

        Returns:
            The epoch's record.

        Raises:
            InputError: If the epoch held no samples, or an unfit batch.
            DivergedError: If the loss or a weight is NaN or infinite.
        """
        self._tally.require_sound()
        record = self._tally.record(len(self.history) + 1, self.device)
        if self.update is not None:
            self.update.flush()
            record = replace(record, learning_rate=self.update.learning_rate)
        if not torch.stack([weight.isfinite().all() for weight in self.model.parameters()]).all():
            raise DivergedError
        if distributed.is_joined():  # each rank has BatchNorm statistics of its own
            for buffer in (*self.model.buffers(), *getattr(self._average, "values", ())):
                torch.distributed.broadcast(buffer, 0)
        with self.averaged():
            if validation is not None:
                record = distributed.gather(record)[0].validated(self._validated(validation))
            self.history.append(record)
            self.best_epoch = best_of([self.best_epoch, record])
            if record is self.best_epoch:
                self.best_weights = copied(self.network)
        if self.update is not None:
            self.update.end_epoch(record)
        self.begin_epoch(self.step_schedule.batches)
        for callback in self.callbacks:
            callback.on_epoch_end(self, record)
        return record

    def _validated(self, validation: Any) -> Accuracies:
        """Run the quick ensemble on the first rank, and return its figures on every rank."""
        found = None
        if distributed.rank() == 0:
            ensemble = Ensemble(threat=self.threat, effort="quick")
            try:
                with seeded(0, self.device):  # a shuffling loader must not move the run's draws
                    found = Accuracies.of(ensemble(self.predictor(), validation))
            except UndefinedOutputError as error:
                raise DivergedError from error
        found = distributed.gather(found)[0]
        assert found is not None
        return found

    # One batch

    def check(self, x: Tensor, y: Tensor) -> None:
        """Check labelled data against the model and the threat, before any training.

        Args:
            x: Any number of inputs.
            y: Their labels.

        Raises:
            InputError: If an input is NaN or out of bounds, or a label is none of the classes.
        """
        self.attack_for(x[:PROBED_SAMPLES], y[:PROBED_SAMPLES]).check(x, y)

    def attack_for(self, x: Tensor, y: Tensor) -> TrainingAttack:
        """Return the attack for this batch. It is built anew only if the inputs' form changes."""
        if x.numel() == 0:
            raise InputError("The batch is empty. Skip it.")
        if self._attack is None or not self._attack.suits(x):
            settings = self.settings
            self._attack = TrainingAttack(
                self.predictor(),
                settings.threat,
                x,
                PRECISIONS[settings.precision],
                settings.step_budget,
                settings.checked_objective,
            )
            self._checked_labels = None
        elif self._is_review_due:
            self._attack.review(x)
        self._is_review_due = False
        form = y.shape[1:], y.dtype
        if form != self._checked_labels or y.shape[:1] != x.shape[:1]:
            self._attack.check(x, y)
            self._checked_labels = form
        return self._attack

    def perturb(self, x: Any, y: Any) -> Tensor:
        """Attack one batch, and leave the model as it is.

        Args:
            x: The inputs.
            y: Their labels: class indices, or rows of probabilities.

        Returns:
            The adversarial examples, on the model's device.

        Raises:
            InputError: If the batch is unfit. After the first batch, that is reported by the end
                of the epoch, so that the host need not wait for the device.
        """
        if self.update is None and (self.average or self.weight_perturbation):
            raise InputError(
                "average and weight_perturbation are part of the update, which perturb leaves to "
                "you. Drop them, or give the trainer an optimizer and call step."
            )
        x, y = as_tensor("x", x), as_tensor("y", y)
        attack = self.attack_for(x, y)
        x, y = self._prepared(attack, x, y, owns_weights=False)
        return self._attacked(attack, x, y, owns_weights=False).examples

    def step(self, x: Any, y: Any) -> float:
        """Attack one batch, and train on the examples.

        Args:
            x: The inputs.
            y: Their labels: class indices, or rows of probabilities.

        Returns:
            The batch's mean loss.

        Raises:
            InputError: If the batch is unfit, or the trainer has no optimizer.
            DivergedError: If the loss is NaN or infinite.
        """
        return float(self._step(x, y))

    def _step(self, x: Any, y: Any) -> Tensor:
        """Do ``step``, but leave the loss on the device, so that the host need not wait."""
        update = self._require_update()
        x, y = as_tensor("x", x), as_tensor("y", y)
        attack = self.attack_for(x, y)
        model = self._synchronised()
        x, y = self._prepared(attack, x, y, owns_weights=True)
        update.warmth = self.step_schedule.share_of(self.lr_warmup)
        found = self._attacked(attack, x, y, owns_weights=True)

        def loss(model: nn.Module = self.model) -> Tensor:
            self._tally.passes += (4 if self.settings.reads_clean else 2) * len(x)
            # Inside the caller's autocast, casts of weights that have since moved would be reused.
            torch.clear_autocast_cache()
            value = self._loss(attack, model, found.examples, x, y)
            return value.mean() if value.ndim else value

        with in_training(self.model), ExitStack() as shifted:
            if size := self.weight_perturbation:
                shifted.enter_context(perturbed(self.model, lambda: update.scaled(loss()), size))
            value = update.add(loss(model), len(x))
        update.finish_if_due()
        self._tally.add_update(value, len(x))
        self.batches += 1
        batch = Batch(self.batches, value, found.steps, found.examples, found.distortion)
        for callback in self.callbacks:
            callback.on_batch_end(self, batch)
        return value

    def _prepared(
        self, attack: TrainingAttack, x: Tensor, y: Tensor, *, owns_weights: bool
    ) -> tuple[Tensor, Tensor]:
        """Check the batch without waiting, move it to the model's device, and augment it."""
        space = attack.feasible.space
        given = x, y
        x, y = (part.to(space.device, non_blocking=True) for part in given)
        is_flawed = attack.is_flawed(x, y)
        if not (owns_weights and devices.is_free_to_read(is_flawed)):
            self._tally.add_flaw(is_flawed)
        elif is_flawed:
            attack.check(*given)
        if self.augment != "none":  # whose zeros may lie outside the bounds
            flat = augmented(x, self.augment).flatten(1).clamp(space.low, space.high)
            x = flat.to(x.dtype).view(x.shape)
        return x, y

    def _attacked(
        self, attack: TrainingAttack, x: Tensor, y: Tensor, *, owns_weights: bool
    ) -> Attacked:
        """Attack a batch with the steps and the radius that are due, and update both."""
        if not self.settings.has_attack:
            self._tally.add_plain(len(x))
            self.step_schedule.advance(checked=False)
            return Attacked(torch.clone(x), 0, 0, x.new_full((len(x),), torch.nan))
        schedule, radius, budget = self.step_schedule, self.radius_schedule, self.budget
        follows = self.settings.radius_follows_model
        if follows and radius.share is None:
            radius.begin(self._reading(attack, x, x, y))
            if owns_weights:
                self._keep_fallback(learned_share=0.0)
        is_check = schedule.is_check(budget)
        measures = is_check and isinstance(budget, Auto)
        steps = budget.check_steps if is_check else schedule.steps
        share = self._eps_share()
        starts = self._starts if self._starts_warm(attack) else None
        found = attack(x, y, steps, scale=share, measures=measures, starts=starts)
        self._tally.add_attack(steps, found.passes, share, found.distortion)

        health = None
        if measures or radius.is_due or schedule.is_last_batch:
            health = self._watch(attack, x, found.examples, y, owns_weights=owns_weights)
        are_steps_enough = not isinstance(budget, Auto)
        if is_check:
            are_steps_enough = self._check_steps(found, owns_weights=owns_weights)
        is_sound = health is Health.LEARNING if follows else measures
        if owns_weights and is_sound and are_steps_enough:
            self._keep_fallback(learned_share=share)
        radius.advance(schedule.batches, rises=follows)
        if schedule.is_last_batch:
            self._starts.end_epoch()
        schedule.advance(checked=is_check)
        return found

    def _starts_warm(self, attack: TrainingAttack) -> bool:
        # A shifted image, or one that another rank had last epoch, would not be recognised.
        is_recognised = self.augment == "none" and distributed.count() == 1
        return attack.may_start_warm and is_recognised and self._starts.is_useful

    def _eps_share(self) -> float:
        if self.settings.radius_follows_model:
            return self.radius_schedule.share or 1.0
        return self.step_schedule.share_of(self.settings.ramp_epochs)

    def _loss(
        self, attack: TrainingAttack, model: nn.Module, examples: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        """Return the update's loss on ``examples``, for each sample or as their mean."""
        reader = attack.reader_of(self._behind_preprocess(model))
        objective = self.settings.checked_objective
        with reader.lowered(attack.precision), reader.autocast():
            if self.loss is not None:
                return torch.as_tensor(self.loss(reader.output(examples), y))
            # In one call, BatchNorm moves once, and DistributedDataParallel meets one graph.
            inputs = torch.cat([examples, x]) if self.settings.reads_clean else examples
            logits = reader(inputs).logits
        if objective is None:
            return mean_cross_entropy(logits, y)
        shares = class_shares(y, reader.classes)
        return objective(logits[: len(y)], logits[-len(y) :], shares)

    def _behind_preprocess(self, model: nn.Module) -> nn.Module:
        preprocess = self.preprocess
        return model if preprocess is None else Wrapped(lambda x: model(preprocess(x)), model)

    def _synchronised(self) -> nn.Module:
        """Return the model whose backward pass averages over the ranks."""
        if self._parallel is None and distributed.count() > 1:
            self._parallel = DistributedDataParallel(self.model)
        return self.model if self._parallel is None else self._parallel

    def _require_update(self) -> Update:
        if self.update is None:
            raise InputError(
                "Give the trainer an optimizer, or call perturb() and update yourself."
            )
        return self.update

    # Collapses

    def _check_steps(self, found: Attacked, *, owns_weights: bool) -> bool:
        """Let the budget read a check. Return whether the steps in use have been enough."""
        self._tally.require_sound()
        schedule, budget = self.step_schedule, self.budget
        if found.losses is None:
            sums = torch.stack([found.distortion.sum(), torch.ones_like(found.distortion).sum()])
            schedule.read(budget, *distributed.total(sums))
            return True
        tracking = schedule.read_losses(budget, found.losses)
        if tracking.has_collapsed:
            self._tally.events.append(
                f"Catastrophic overfitting at batch {schedule.batch + 1}: FW({tracking.steps}) "
                f"gained {tracking.share:.0%} of the loss that FW({budget.steps}) did. "
                f"The attack now takes at least {schedule.fewest} steps."
                f"{self._go_back() if owns_weights else ''}"
            )
        return tracking.is_enough and not tracking.has_collapsed

    def _reading(self, attack: TrainingAttack, x: Tensor, examples: Tensor, y: Tensor) -> Reading:
        model = attack.model
        with (
            eval_mode(model.module, restores_tensors=model.traits.writes_tensors),
            torch.no_grad(),
            model.lowered(attack.precision),
            seeded(0, self.device),  # so that watching leaves the run's random draws as they are
        ):
            clean = model(x).logits
            attacked = clean if examples is x else model(examples).logits
        self._tally.watch_passes += len(x) if examples is x else 2 * len(x)
        return Reading.of(class_shares(y, model.classes), decisions(clean), clean, attacked)

    def _watch(
        self, attack: TrainingAttack, x: Tensor, examples: Tensor, y: Tensor, *, owns_weights: bool
    ) -> Health:
        """Read how the model is doing. After a collapse, go back and go on more gently."""
        self._tally.require_sound()
        radius = self.radius_schedule
        health = radius.read(self._reading(attack, x, examples, y), self.step_schedule.batches)
        self._tally.is_constant = radius.is_constant
        if health is not Health.COLLAPSED:
            return health
        event = "The model gave one answer" if radius.is_constant else "Clean accuracy collapsed"
        event += f" at batch {self.step_schedule.batch + 1}."
        if self.settings.radius_follows_model:
            fallback = self._fallback if owns_weights else None
            is_rate_at_fault = radius.back_off(fallback["share"] if fallback else 0.0)
            event += f" The radius starts again from {radius.share:.0%} of eps"
            if not is_rate_at_fault:
                event += ", and rises half as fast."
            elif owns_weights:
                update = self._require_update()
                update.cut_learning_rate()
                event += f", at {update.rate_factor:.2g} times the learning rate."
            else:
                event += ". Lower the learning rate."
            event += self._go_back() if owns_weights else ""
        else:
            event += ' Lower the learning rate, or let the radius follow with eps_ramp="auto".'
        self._tally.events.append(event)
        return health

    def _keep_fallback(self, learned_share: float) -> None:
        self._fallback = copy.deepcopy(self._weights()) | {
            "place": f"epoch {len(self.history) + 1}, batch {self.step_schedule.batch + 1}",
            "share": learned_share,
            "skill": self.radius_schedule.sound_skill,
        }

    def _go_back(self) -> str:
        """Restore the last sound weights, and return a sentence that says so."""
        if self._fallback is None:
            return ""
        self._load_weights(self._fallback)
        self.radius_schedule.expect(self._fallback["skill"])
        self._tally.is_constant = False
        return f" The weights are back at those of {self._fallback['place']}."

    # State

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Return a context in which the model holds the averaged weights, if there are any."""
        with restored([] if self._average is None else self._average.tensors):
            if self._average is not None:
                self._average.apply()
            yield

    def forget_epochs(self) -> None:
        """Begin a new run. The weights may be new too, so all that was learned about them goes."""
        self.history = []
        self.before = self.best_epoch = self.best_weights = self._fallback = None
        self.step_schedule.forget_gains()
        self.radius_schedule = RadiusSchedule()
        self._starts = WarmStarts()
        if self._average is not None:
            self._average.forget()
        if self.update is not None:
            self.update.rate_factor = 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the run, as tensors and plain values, for your own checkpoint.

        Returns:
            The weights under ``"model"`` (the averaged ones, if there are any), with the state of
            the optimizer, the scheduler, the budget, the radius and the history.
        """
        state = self._weights()
        if self._average is not None:
            with self.averaged():  # so that whatever loads the model gets these
                state["model"] = copy.deepcopy(state["model"])
        return state | {
            "format_version": FORMAT_VERSION,
            "budget": asdict(self.step_schedule),
            "radius": asdict(self.radius_schedule),
            "starts": self._starts.state_dict(),
            "history": [asdict(epoch) for epoch in self.history],
            "before": None if self.before is None else asdict(self.before),
            "batches": self.batches,
            "fallback": self._fallback,
            **({} if self.update is None else self.update.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the model and the run.

        Args:
            state: What ``state_dict`` returned, in this release or an earlier one.
        """
        # Before format 2, a state that the user kept had no version.
        state = migrated("checkpoint", {"format_version": 1, **state})
        self._load_weights(state)
        self.step_schedule = StepSchedule(**state["budget"])
        self.step_schedule.steps = self.budget.resumed_at(self.step_schedule.steps)
        self.radius_schedule = RadiusSchedule.from_dict(state["radius"])
        self._starts.load_state_dict(state["starts"])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.before = None if state["before"] is None else Accuracies(**state["before"])
        self.best_epoch = best_of(self.history)
        self.batches = state["batches"]
        self._fallback = state["fallback"]
        if self.update is not None:
            self.update.load_state_dict(state)

    def _weights(self) -> dict[str, Any]:
        average = {} if self._average is None else {"average": self._average.state_dict()}
        return {"model": self.network.state_dict(), **average}

    def _load_weights(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["model"])
        if self._average is not None and "average" in state:
            self._average.load_state_dict(state["average"])
