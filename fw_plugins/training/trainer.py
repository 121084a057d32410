"""The adversarial trainer: it attacks each batch with Frank-Wolfe steps, and trains on the result.

The method is from Tsiligkaridis and Roberts, "On Frank-Wolfe Adversarial Training" (2021).
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, astuple, replace
from functools import partial
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from tqdm.auto import tqdm

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor, require_count, require_flag
from fw_plugins.core.devices import Precision
from fw_plugins.core.regions import Norm
from fw_plugins.core.rows import mapped
from fw_plugins.data.batches import BatchReader
from fw_plugins.data.convert import as_dataset
from fw_plugins.engine.executors import Execution
from fw_plugins.errors import InputError, InputTypeError
from fw_plugins.evaluation.result.findings import FindingWarning
from fw_plugins.evaluation.result.records import environment
from fw_plugins.evaluation.result.words import ThreatRecord
from fw_plugins.models.wrapping import Wrapped, device_of, further_arguments, unwrapped
from fw_plugins.problem.side_inputs import GivenSideInputs, SideInputs
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.runs.folder import RunFolder
from fw_plugins.runs.format import Manifest
from fw_plugins.runs.identity import as_stored, require_same
from fw_plugins.runs.migrations import FORMAT_VERSION, migrated
from fw_plugins.settings.values import arguments_of, settings_of
from fw_plugins.tables.constraints import Constraints
from fw_plugins.tasks import Task, task_of
from fw_plugins.training.attack import TrainingAttack
from fw_plugins.training.backward import ReplayedBackward
from fw_plugins.training.batches import (
    Augment,
    ExtraData,
    batch_count,
    checked_extra,
    merge_last_batch,
    require_batches,
    set_epoch,
)
from fw_plugins.training.budgets import Budget, StepSchedule, checked_budget
from fw_plugins.training.callbacks import Batch, Callback, checked_callbacks
from fw_plugins.training.checkpoints import Checkpoints
from fw_plugins.training.history import (
    Accuracies,
    BeforeAndAfter,
    Epoch,
    Tally,
    best_of,
    first_chunk,
    shortcomings,
    validated,
)
from fw_plugins.training.identity import identity_of
from fw_plugins.training.losses import UserObjective, class_shares, smoothed, targets_of
from fw_plugins.training.radius import Reading
from fw_plugins.training.recipes import refuse_unread
from fw_plugins.training.references import References, Unlabelled, blank_labels, with_references
from fw_plugins.training.settings import EpsRamp, TrainingSettings
from fw_plugins.training.steering import Steering
from fw_plugins.training.update import (
    Interval,
    TrainedWeights,
    Update,
    Weights,
    copied,
    in_training,
    perturbed,
)

# Off a CPU, the loss is read for the progress bar, and checked, once in this many batches.
BATCHES_BETWEEN_LOOKS = 50
# A check of a whole data set shows the model this many of its samples.
PROBED_SAMPLES = 8
SETTING_NAMES = settings_of(TrainingSettings)
ASSIGNABLE = settings_of(TrainingSettings, assignable=True)


class AdversarialTrainer:
    """A trainer that makes a model robust, by training it on Frank-Wolfe adversarial examples.

    Call ``fit`` for a whole run, ``step`` in your own loop, or ``perturb`` if you update the
    weights yourself. You may assign ``eps``, ``norm``, ``bounds``, ``normalization``, ``scale``,
    ``budget``, ``objective``, ``loss``, ``preprocess``, ``eps_ramp`` and ``augment`` between
    batches. Assigning another setting is an error.

    Args:
        model: The module to train. It may be compiled, or wrapped in ``DistributedDataParallel``.
        optimizer: Its optimizer. Only ``perturb`` works without one.
        task: What the model's output means: one of ``fw_plugins.tasks``, whose own loss is then
            raised and lowered. By default the model is a classifier.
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
        label_smoothing: The share of each label that the update spreads over all classes.
        compile: Run the attack and the update on the compiled model. If compiling fails or
            disagrees, training goes on without it, and ``execution`` says so.
        bounds: The valid range of the inputs, or None.
        normalization: The ``(mean, std)`` that has already been applied to the inputs.
        scale: A factor on ``eps`` for each feature. 0 freezes a feature.
        constraints: For the rows of a table, what else must hold of an example.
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

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        task: Task | None = None,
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
        label_smoothing: float | None = None,
        compile: bool = False,
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        normalization: tuple[Numbers, Numbers] | None = None,
        scale: Numbers | None = None,
        constraints: Constraints | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        given = arguments_of(locals())
        given["task"] = task_of(task)
        self.settings = TrainingSettings(**{name: given[name] for name in SETTING_NAMES})
        if not isinstance(model, nn.Module):
            raise InputTypeError(
                f"The model must be a torch module, but is a {type(model).__name__}."
            )
        self._model = unwrapped(model)
        self._parallel = None if self._model is model else model
        self._callbacks = checked_callbacks(callbacks)
        self._given_budget = budget
        self._trained = TrainedWeights(self.network, float(average) if average else None)
        self.update: Update | None = None
        if optimizer is not None:
            self.update = Update(
                optimizer,
                scheduler,
                scheduler_interval,
                accumulate,
                max_grad_norm,
                torch.amp.GradScaler(self.device.type, enabled=precision == "fp16"),
                self._trained,
            )
            if set(self.update.weights).isdisjoint(model.parameters()):
                raise InputError("The optimizer holds none of the model's parameters. Rebuild it.")
        self._attack: TrainingAttack | None = None
        self._backward = ReplayedBackward()
        self._is_review_due = False
        self._references = References()
        self._tally = Tally()
        self.steering = Steering(self.settings.step_budget.steps)
        self.history: list[Epoch] = []
        self.before: Accuracies | None = None
        self.best_epoch: Epoch | None = None
        self.best_weights: Weights | None = None
        self.batches = 0

    if TYPE_CHECKING:  # the settings are properties, which are added below

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        """Let an assigned setting take effect from the next batch, or refuse it."""
        if name not in ASSIGNABLE:
            refuse_unread(name, ASSIGNABLE)
            super().__setattr__(name, value)
            return
        self.settings = replace(self.settings, **{name: value})
        self._attack = None
        if name == "budget":
            self._given_budget = value
            self.step_schedule.steps = self.settings.step_budget.steps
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
    def step_schedule(self) -> StepSchedule:
        """The budget's state, whose ``steps`` the next ordinary batch takes."""
        return self.steering.schedule

    @property
    def execution(self) -> Execution | None:
        """How many of the attack's and the update's steps were replayed as graphs, or why not."""
        if self._attack is None:
            return None
        attack, update = self._attack.execution, self._backward.execution
        return attack if update is None else attack + update

    @property
    def comparison(self) -> BeforeAndAfter | None:
        """The accuracies on the validation data before ``fit``, and at its best epoch."""
        best = self.best_epoch
        if self.before is None or best is None or best.accuracies is None:
            return None
        after = replace(best.accuracies, samples=self.before.samples, findings=best.findings)
        return BeforeAndAfter("held-out samples, which chose the best epoch", self.before, after)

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
            loader: Gives batches ``(x, y)``, anew for each epoch. In a dict, the keys that the
                model's ``forward`` names are side inputs.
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
        given = self._given_budget
        if (
            budget := checked_budget(given, self.settings.threat.norm, out)
        ) != self.settings.step_budget:
            self.budget, self._given_budget = budget, given
        require_batches(loader)
        if self.task.trains_without_labels:
            loader = Unlabelled(loader)
        elif validation is not None:
            held_out = first_chunk(validation, self.task, further_arguments(self.model))
            self.check(held_out.x, held_out.y, side_inputs=held_out.side_inputs)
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
                shown, details = identity_of(
                    self.settings, self.network, update, loader, extra, validation, identity or {}
                )
                threat = ThreatRecord(norm=self.norm, **self.threat.scales())
                first = Manifest(
                    threat=threat, identity=shown, about=about or {}, **environment(self.device)
                )
                folder = RunFolder(out)
                stored = held.enter_context(folder.lock(first))
                require_same(folder.path, stored.identity, as_stored(shown))
                checkpoints = Checkpoints(folder, self, loader, details, schema)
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
            self._trained.apply_average()
        if self.history and distributed.rank() == 0:
            last = self.history[-1]
            if faults := shortcomings(last, self.before, last.accuracies):
                warnings.warn(" ".join(faults), FindingWarning, stacklevel=2)
        return self.history

    def _train_epoch(
        self, loader: Any, extra: ExtraData | None, epoch: int, title: str, progress: bool
    ) -> None:
        set_epoch(loader, epoch)
        count = batch_count(loader)
        self.begin_epoch(count)
        reader = BatchReader(side_names=further_arguments(self.model), encoded=self.task.encoded)
        batches = merge_last_batch(loader, count, reader)
        batches = batches if extra is None else extra.mixed_into(batches)
        is_hidden = not progress or None  # None hides it in a log, where it could not be erased
        with tqdm(batches, title, count, leave=False, disable=is_hidden) as bar:
            for x, y, side_inputs in bar:
                loss = self._step(x, y, side_inputs)
                if loss.is_cpu or self.batches % BATCHES_BETWEEN_LOOKS == 0:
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
        self.steering.begin_epoch(batches)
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
        self._trained.require_finite()
        self._trained.synchronise()
        with self.averaged():
            if validation is not None:
                found = self._validated(validation)
                record = distributed.gather(record)[0].validated(found)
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
        data = as_dataset(
            self.labelled(validation), task=self.task, side_names=further_arguments(self.model)
        )
        return validated(self.predictor(), self.settings, data)

    def labelled(self, data: Any) -> Any:
        """Return data to evaluate the model on. For ``Similarity``, that needs references.

        Args:
            data: Samples in any form that ``evaluate`` takes, or for ``Similarity`` a bare tensor.

        Returns:
            The same data, or if it lacks references, ``(x, y)`` with the embeddings that the
            starting weights give.
        """
        if not self.settings.task.trains_without_labels:
            return data

        def embed(x: Tensor) -> Tensor:
            first = x[:PROBED_SAMPLES]
            return self._references(self._attack_for(first, blank_labels(first)), x)

        return with_references(data, self.settings.task, embed)

    # One batch

    def check(self, x: Tensor, y: Any, *, side_inputs: GivenSideInputs | None = None) -> None:
        """Check labelled data against the model and the threat, before any training.

        Args:
            x: Any number of inputs.
            y: Their labels.
            side_inputs: The model's further arguments by name, each with a row for each sample.

        Raises:
            InputError: If an input is NaN or out of bounds, or a label is none of the classes.
        """
        y, side = self.task.encoded(y), SideInputs.of(side_inputs, len(x))
        first = mapped(lambda part: part[:PROBED_SAMPLES], side)
        self._attack_for(x[:PROBED_SAMPLES], y[:PROBED_SAMPLES], first).check(x, y)

    def has_learned(self, x: Tensor, y: Any) -> bool:
        """Return False if the model does no better than chance on clean samples, as a new one.

        Args:
            x: Some inputs. All ranks must ask together.
            y: Their labels.
        """
        y = self.task.encoded(y)
        attack = self._attack_for(x[:PROBED_SAMPLES], y[:PROBED_SAMPLES])
        parts = (part.to(self.device).split(PROBED_SAMPLES) for part in (x, y))
        readings = [astuple(attack.read(a, a, b)) for a, b in zip(*parts, strict=True)]
        found = Reading(*map(sum, zip(*readings, strict=True)))
        return not found.is_informative or found.has_learned or found.skill > found.margin_of_error

    def perturb(
        self, x: Any, y: Any = None, *, side_inputs: GivenSideInputs | None = None
    ) -> Tensor:
        """Attack one batch, and leave the model as it is.

        Args:
            x: The inputs.
            y: Their labels, which may be soft. ``Similarity`` needs none.
            side_inputs: The model's further arguments by name, each with a row for each sample.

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
        attack, x, y = self._prepared(x, y, side_inputs, owns_weights=False)
        return self.steering.attack(attack, x, y, self._tally, len(self.history) + 1, None).examples

    def step(self, x: Any, y: Any = None, *, side_inputs: GivenSideInputs | None = None) -> float:
        """Attack one batch, and train on the examples.

        Args:
            x: The inputs.
            y: Their labels, which may be soft. ``Similarity`` needs none.
            side_inputs: The model's further arguments by name, each with a row for each sample.

        Returns:
            The batch's mean loss.

        Raises:
            InputError: If the batch is unfit, or the trainer has no optimizer.
            DivergedError: If the loss is NaN or infinite.
        """
        return float(self._step(x, y, side_inputs))

    def _step(self, x: Any, y: Any, side_inputs: GivenSideInputs | None) -> Tensor:
        """Do ``step``, but leave the loss on the device, so that the host need not wait."""
        update = self._require_update()
        model = self._synchronised()
        attack, x, y = self._prepared(x, y, side_inputs, owns_weights=True)
        update.warmth = self.step_schedule.share_of(self.lr_warmup)
        found = self.steering.attack(attack, x, y, self._tally, len(self.history) + 1, update)

        def loss(model: nn.Module, examples: Tensor, x: Tensor, y: Tensor) -> Tensor:
            # Inside the caller's autocast, casts of weights that have since moved would be reused.
            torch.clear_autocast_cache()
            value = self._loss(attack, model, examples, x, y)
            return value.mean() if value.ndim else value

        passes = (4 if self.settings.reads_clean else 2) * len(x)
        batch = found.examples, x, y
        with in_training(self.model), ExitStack() as shifted:
            if size := self.weight_perturbation:
                scaled = lambda: update.scaled(loss(self.model, *batch))  # noqa: E731
                shifted.enter_context(perturbed(self.model, scaled, size))
            backward = partial(update.backward, partial(loss, model))
            value = self._backward.run(attack.model, backward, batch, self._why_eager(attack))
            value = update.add(value, len(x))
        self._tally.passes += 2 * passes if size else passes
        update.finish_if_due()
        self._tally.add_update(value, len(x))
        self.batches += 1
        record = Batch(self.batches, value, found.steps, found.examples, found.distortion)
        for callback in self.callbacks:
            callback.on_batch_end(self, record)
        return value

    def _why_eager(self, attack: TrainingAttack) -> str | None:
        """Return what keeps the update's passes from being replayed, as far as the settings say."""
        reasons = {
            "the ranks exchange their gradients": self._parallel is not None,
            "gradients are accumulated": self.accumulate > 1,
            "the weights are perturbed": bool(self.weight_perturbation),
            "a graph would freeze what the loss reads from Python": self._has_foreign_loss,
        }
        return attack.why_eager or next((why for why, holds in reasons.items() if holds), None)

    @property
    def _has_foreign_loss(self) -> bool:
        return self.loss is not None

    def _loss(
        self, attack: TrainingAttack, model: nn.Module, examples: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        """Return the user's loss, the objective or the task's loss, by sample or as a mean."""
        settings, reader = self.settings, attack.reader_of(self._behind_preprocess(model))
        if settings.label_smoothing:
            y = smoothed(class_shares(y, reader.classes), settings.label_smoothing)
        objective, targets = settings.checked_objective, targets_of(settings.task, reader, y)
        with reader.training_pass(attack.precision), reader.autocast():
            if settings.loss is not None:
                return torch.as_tensor(settings.loss(reader.output(examples), y))
            # In one call, BatchNorm moves once, and DistributedDataParallel meets one graph.
            inputs = torch.cat([examples, x]) if settings.reads_clean else examples
            logits = reader(inputs, goal=targets.goal).logits
        if objective is None:
            return targets.mean_loss(logits)
        return objective(logits[: len(y)], logits[-len(y) :], class_shares(y, reader.classes))

    def _prepared(
        self, x: Any, y: Any, side_inputs: GivenSideInputs | None, *, owns_weights: bool
    ) -> tuple[TrainingAttack, Tensor, Tensor]:
        """Return a batch's attack, and its inputs and labels as that attack takes them."""
        x, needs_labels = as_tensor("x", x), not self.settings.task.trains_without_labels
        y = self.task.encoded(y) if needs_labels else blank_labels(x)
        attack = self._attack_for(x, y, SideInputs.of(side_inputs, len(x)))
        x, y = attack.prepare(x, y, self._tally, owns_weights=owns_weights)
        return attack, x, y if needs_labels else self._references(attack, x)

    def _attack_for(self, x: Tensor, y: Tensor, side: SideInputs | None = None) -> TrainingAttack:
        """Return the attack for this batch. It is built anew only if the inputs' form changes."""
        if x.numel() == 0:
            raise InputError("The batch is empty. Skip it.")
        if self._attack is None or not self._attack.suits(x, side):
            self._attack = TrainingAttack(self.predictor(), self.settings, x, y, side)
        else:
            self._attack.take_side_inputs(side)
            if self._is_review_due:
                self._attack.review(x)
        self._is_review_due = False
        return self._attack

    def _behind_preprocess(self, model: nn.Module) -> nn.Module:
        preprocess = self.preprocess
        return (
            model
            if preprocess is None
            else Wrapped(lambda x, **side: model(preprocess(x), **side), model)
        )

    def _synchronised(self) -> nn.Module:
        """Return the model whose backward pass averages over the ranks."""
        if self._parallel is None and distributed.count() > 1:
            self._parallel = DistributedDataParallel(self.model, find_unused_parameters=True)
        return self.model if self._parallel is None else self._parallel

    def _require_update(self) -> Update:
        if self.update is None:
            raise InputError(
                "Give the trainer an optimizer, or call perturb() and update yourself."
            )
        return self.update

    # State

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context in which the model holds the averaged weights, if there are any."""
        return self._trained.averaged()

    def forget_epochs(self) -> None:
        """Begin a new run. The weights may be new too, so all that was learned about them goes."""
        self.history = []
        self.before = self.best_epoch = self.best_weights = None
        self.steering.forget_model()
        self._references = References()
        self._trained.forget_average()
        if self.update is not None:
            self.update.rate_factor = 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the run, as tensors and plain values, for your own checkpoint.

        Returns:
            The weights under ``"model"`` (the averaged ones, if there are any), with the state of
            the optimizer, the scheduler, the budget, the radius and the history.
        """
        return {
            "format_version": FORMAT_VERSION,
            **self._trained.state_dict(shows_average=True),
            **self.steering.state_dict(),
            **({} if self.update is None else self.update.state_dict()),
            "history": [asdict(epoch) for epoch in self.history],
            "before": None if self.before is None else asdict(self.before),
            "batches": self.batches,
            "reference weights": self._references.weights,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the model and the run.

        Args:
            state: What ``state_dict`` returned, in this release or an earlier one.
        """
        # Before format 2, a state that the user kept had no version.
        state = migrated("checkpoint", {"format_version": 1, **state})
        self._trained.load_state_dict(state)
        self.steering.load_state_dict(state)
        self.step_schedule.steps = self.settings.step_budget.resumed_at(self.step_schedule.steps)
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.before = None if state["before"] is None else Accuracies(**state["before"])
        self.best_epoch = best_of(self.history)
        self.batches = state["batches"]
        self._references = References(state["reference weights"])
        if self.update is not None:
            self.update.load_state_dict(state)


for _name in SETTING_NAMES:
    # The budget is shown as an object, however it was given.
    _getter = attrgetter(f"settings.{'step_budget' if _name == 'budget' else _name}")
    setattr(AdversarialTrainer, _name, property(_getter))
