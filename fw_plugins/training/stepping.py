"""Adversarial training on the Frank-Wolfe attack, a batch at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor
from fw_plugins.core.devices import Precision
from fw_plugins.core.regions import Norm
from fw_plugins.errors import DivergedError, InputError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.problem.threat import Numbers
from fw_plugins.problem.verifier import UndefinedOutputError
from fw_plugins.training import devices
from fw_plugins.training.attack import TrainingAttack, class_shares
from fw_plugins.training.attacking import CHANGEABLE, BatchAttacker
from fw_plugins.training.augmentation import Augment
from fw_plugins.training.budgets import Budget
from fw_plugins.training.callbacks import Batch, Callback, checked_callbacks
from fw_plugins.training.history import Epoch, best_of
from fw_plugins.training.objectives import UserObjective
from fw_plugins.training.schedule import StepSchedule, Tracking
from fw_plugins.training.update import Interval, Update, check_update, in_training, require_share
from fw_plugins.training.weights import Average, Weights, copied, perturbed, restored


class BatchTrainer(BatchAttacker):
    """All of ``AdversarialTrainer`` but ``fit``."""

    average: float | None
    weight_perturbation: float | None
    callbacks: list[Callback]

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
        eps_ramp: float = 0,
        augment: Augment = "none",
        callbacks: Sequence[Callback] = (),
        scheduler: Any = None,
        scheduler_interval: Interval | None = None,
        precision: Precision = "model",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
        normalization: tuple[Numbers, Numbers] | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        given = locals()
        super().__init__(model, precision, {name: given[name] for name in CHANGEABLE})
        check_update(accumulate, max_grad_norm)
        for name, usual in {"average": 0.999, "weight_perturbation": 0.005}.items():
            require_share(name, given[name], usual)
            vars(self)[name] = given[name]
        vars(self).update(callbacks=checked_callbacks(callbacks))
        self._parallel = None if self.model is model else model
        self._average = Average(self.network, float(average)) if average else None
        self._fallback: dict[str, Any] | None = None
        self.update = None
        if optimizer is not None:
            scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
            self.update = Update(
                optimizer, scheduler, scheduler_interval, accumulate, max_grad_norm, scaler
            )
            self.update.average = self._average
            if set(self.update.weights).isdisjoint(model.parameters()):
                raise InputError("The optimizer holds none of the model's parameters. Rebuild it.")
        self.history: list[Epoch] = []
        self.best_epoch: Epoch | None = None
        self.best_weights: Weights | None = None
        self.batches = 0

    def perturb(self, x: Any, y: Any) -> Tensor:
        if self.update is None and (self.average or self.weight_perturbation):
            raise InputError(
                "average and weight_perturbation are part of the update, which perturb leaves to "
                "you. Drop them, or give the trainer an optimizer and call step."
            )
        return super().perturb(x, y)

    def step(self, x: Any, y: Any) -> float:
        """Attack one batch and train on the examples. Returns the loss."""
        return float(self._step(x, y))

    def _step(self, x: Any, y: Any) -> Tensor:
        """The loss stays on the device, so that the host need not wait for it."""
        update = self._require_update()
        x, y = as_tensor("x", x), as_tensor("y", y)
        attack = self.attack_for(x, y)
        if is_checked := devices.is_free_to_read(x):
            attack.check(x, y)
        model = self._synchronised()
        x, y = self._prepared(attack, x, y, checked=is_checked)
        found = self._perturb(attack, x, y, trains=True)

        def loss(model: nn.Module = self.model) -> Tensor:
            self._tally.passes += 2 * len(x) * (1 + self._reads_clean)
            return self._loss(attack, model, found.examples, x, y).mean()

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

    def end_epoch(self, validation: Any = None) -> Epoch:
        """Finish any accumulated update, validate, step the scheduler, and add to ``history``."""
        self._require_sound_batches()
        record = self._tally.record(len(self.history) + 1, self.threat.norm, self.device)
        if self.update is not None:
            self.update.flush()
            rate = float(self.update.optimizer.param_groups[0]["lr"])
            record = replace(record, learning_rate=rate)
        if not torch.stack([weight.isfinite().all() for weight in self.model.parameters()]).all():
            raise DivergedError
        if distributed.is_joined():  # each rank has BatchNorm statistics of its own
            for buffer in (*self.model.buffers(), *getattr(self._average, "values", ())):
                torch.distributed.broadcast(buffer, 0)
        with self.averaged():
            if validation is not None:
                record = distributed.gather(self._validated(record, validation))[0]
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

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside, the model holds the averaged weights, if there are any."""
        with restored([] if self._average is None else self._average.tensors):
            if self._average is not None:
                self._average.apply()
            yield

    def forget_epochs(self) -> None:
        """The weights may be new too, so what was learnt about them goes as well."""
        self.history, self.best_epoch, self.best_weights = [], None, None
        self._fallback = None
        self.step_schedule.forget_gains()
        if self._average is not None:
            self._average.values, self._average.updates = [], 0

    def state_dict(self) -> dict[str, Any]:
        state = self._weights()
        if self._average is not None:
            with self.averaged():  # so that whatever loads the model gets these
                state["model"] = copy.deepcopy(state["model"])
        return state | {
            "budget": asdict(self.step_schedule),
            "history": [asdict(epoch) for epoch in self.history],
            "batches": self.batches,
            "fallback": self._fallback,
            **({} if self.update is None else self.update.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load_weights(state)
        self.step_schedule = StepSchedule(**state["budget"])
        self.step_schedule.steps = self.budget.resumed_at(self.step_schedule.steps)
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_epoch = best_of(self.history)
        self.batches, self._fallback = state.get("batches", 0), state.get("fallback")
        if self.update is not None:
            self.update.load_state_dict(state)

    def _weights(self) -> dict[str, Any]:
        average = {} if self._average is None else {"average": self._average.state_dict()}
        return {"model": self.network.state_dict(), **average}

    def _load_weights(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["model"])
        if self._average is not None and "average" in state:
            self._average.load_state_dict(state["average"])

    def _after_tracking(self, tracking: Tracking) -> str:
        if tracking.has_collapsed and self._fallback is not None:
            self._load_weights(self._fallback)
            return f" The weights are back at those of {self._fallback['place']}."
        if tracking.is_enough:
            place = f"epoch {len(self.history) + 1}, batch {self.step_schedule.batch + 1}"
            self._fallback = copy.deepcopy(self._weights()) | {"place": place}
        return ""

    @property
    def _reads_clean(self) -> bool:
        return self._objective is not None and self._objective.reads_clean

    def _loss(
        self, attack: TrainingAttack, model: nn.Module, examples: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        reader = attack.model.in_any_mode(self._behind_preprocess(model))
        with reader.lowered(attack.precision), reader.autocast():
            if self.loss is not None:
                return self.loss(reader.output(examples), y)
            # In one call, BatchNorm moves once, and DistributedDataParallel meets one graph.
            logits = reader(torch.cat([examples, x]) if self._reads_clean else examples).logits
        shares = class_shares(y, reader.classes).to(logits)
        if self._objective is None:
            return nn.functional.cross_entropy(logits, shares)
        return self._objective(logits[: len(y)], logits[-len(y) :], shares)

    def _synchronised(self) -> nn.Module:
        """The model whose backward pass averages over the ranks."""
        if self._parallel is None and distributed.count() > 1:
            self._parallel = DistributedDataParallel(self.model)
        return self.model if self._parallel is None else self._parallel

    def _validated(self, record: Epoch, validation: Any) -> Epoch:
        if distributed.rank() > 0:
            return record
        try:
            result = Ensemble(**vars(self.threat), effort="quick")(self.predictor(), validation)
        except UndefinedOutputError as error:
            raise DivergedError from error
        return replace(
            record,
            clean_accuracy=result.clean_accuracy,
            robust_accuracy=result.robust_accuracy,
            validation_passes=result.passes,
            validation_seconds=result.seconds,
            findings=tuple(result.findings),
        )

    def _require_update(self) -> Update:
        if self.update is None:
            raise InputError(
                "Give the trainer an optimizer, or call perturb() and update yourself."
            )
        return self.update
