"""FW-AT and FW-AT-Adapt (Tsiligkaridis and Roberts), a batch at a time."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fw_plugins.core.regions import Norm
from fw_plugins.errors import DivergedError, InputError, InputTypeError
from fw_plugins.evaluation.ensemble import Ensemble
from fw_plugins.problem.best import UndefinedOutputError
from fw_plugins.problem.checks import as_tensor, require_choice
from fw_plugins.problem.devices import PRECISIONS, Precision
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.wrapping import Wrapped, device_of, unwrapped
from fw_plugins.runs import ranks
from fw_plugins.training.attack import TrainingAttack, class_shares
from fw_plugins.training.budgets import Budget, StepSchedule, checked_budget
from fw_plugins.training.history import Epoch, Tally, best_of
from fw_plugins.training.recipes import refuse_unread
from fw_plugins.training.update import Interval, Update, check_update, in_training

THREAT = ("eps", "norm", "bounds", "normalization")
CHANGEABLE = (*THREAT, "budget", "loss", "preprocess")


class BatchTrainer:
    """All of ``AdversarialTrainer`` but ``fit``."""

    model: nn.Module
    threat: Threat
    budget: Budget
    precision: Precision
    loss: Callable[[Any, Tensor], Tensor] | None
    preprocess: Callable[[Tensor], Tensor] | None

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        eps: Numbers = 8 / 255,
        norm: Norm = "Linf",
        budget: Budget | str = "adapt-e",
        loss: Callable[[Any, Tensor], Tensor] | None = None,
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
        self._configure({name: given[name] for name in CHANGEABLE})
        check_update(accumulate, max_grad_norm)
        require_choice("precision", precision, PRECISIONS)
        if not isinstance(model, nn.Module):
            raise InputTypeError(
                f"The model must be a torch module, but is a {type(model).__name__}."
            )
        vars(self).update(model=unwrapped(model), precision=precision)
        self._parallel = None if self.model is model else model
        self.update = None
        if optimizer is not None:
            scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
            self.update = Update(
                optimizer, scheduler, scheduler_interval, accumulate, max_grad_norm, scaler
            )
            if set(self.update.weights).isdisjoint(model.parameters()):
                raise InputError("The optimizer holds none of the model's parameters. Rebuild it.")
        self.step_schedule = StepSchedule(self.budget.steps)
        self.history: list[Epoch] = []
        self.best_epoch: Epoch | None = None
        self.best_weights: dict[str, Tensor] | None = None
        self._tally = Tally()
        self._flawed: Tensor | bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting takes effect from the next batch, or is refused."""
        if name not in CHANGEABLE:
            refuse_unread(name, CHANGEABLE)
            super().__setattr__(name, value)
            return
        self._configure({key: getattr(self, key) for key in CHANGEABLE} | {name: value})
        if name == "budget":
            self.step_schedule.steps = self.budget.steps

    def _configure(self, settings: dict[str, Any]) -> None:
        threat = Threat(**{name: settings[name] for name in THREAT})
        budget = checked_budget(settings["budget"], threat.norm)
        for name in ("loss", "preprocess"):
            if not (settings[name] is None or callable(settings[name])):
                raise InputTypeError(f"{name} must be a function, but is {settings[name]!r:.60}.")
        vars(self).update(settings, threat=threat, budget=budget)
        self._is_plain = not as_tensor("eps", threat.eps).any()
        self._attack: TrainingAttack | None = None

    @property
    def device(self) -> torch.device:
        return device_of(self.model, torch.device("cpu"))

    @property
    def network(self) -> nn.Module:
        """The model outside ``torch.compile``, whose wrapper would rename the weights."""
        return getattr(self.model, "_orig_mod", self.model)

    def begin_epoch(self, batches: int | None = None) -> None:
        self._require_sound_batches()
        self.step_schedule.begin_epoch(batches)
        self._tally, self._attack = Tally(), None

    def perturb(self, x: Any, y: Any) -> Tensor:
        """The batch's adversarial examples, on the model's device. The model is left as it is."""
        x, y = as_tensor("x", x), as_tensor("y", y)
        return self._perturb(self.attack_for(x, y), x, y, checked=False)

    def _perturb(self, attack: TrainingAttack, x: Tensor, y: Tensor, *, checked: bool) -> Tensor:
        x, y = (part.to(attack.domain.device, non_blocking=True) for part in (x, y))
        if not checked:
            self._flawed = attack.is_flawed(x, y) | self._flawed
        if self._is_plain:
            self._tally.add_attack(0, x.new_full((len(x),), torch.nan))
            return torch.clone(x)
        is_check = self.step_schedule.is_check(self.budget)
        steps = self.budget.check_steps if is_check else self.step_schedule.steps
        examples, distortion = attack(x, y, steps)
        if is_check:
            self._require_sound_batches()
            reading = torch.stack([distortion.sum(), torch.ones_like(distortion).sum()])
            self.step_schedule.read(self.budget, *ranks.total(reading))
        self.step_schedule.advance(checked=is_check)
        self._tally.add_attack(steps, distortion)
        return examples

    def step(self, x: Any, y: Any) -> float:
        """Attack one batch and train on the examples. Returns the loss."""
        update = self._require_update()
        x, y = as_tensor("x", x), as_tensor("y", y)
        attack = self.attack_for(x, y)
        if x.is_cpu:  # where looking makes no device wait
            attack.check(x, y)
        model = self._synchronised()
        examples = self._perturb(attack, x, y, checked=x.is_cpu)
        with in_training(self.model):
            loss = self._loss(attack, model, examples, y.to(examples.device, non_blocking=True))
            value = update.add(loss.mean(), len(x))
        self._tally.add_update(value, len(x))
        return value

    def end_epoch(self, validation: Any = None) -> Epoch:
        """Finish any accumulated update, validate, step the scheduler, and add to ``history``."""
        self._require_sound_batches()
        record = self._tally.record(len(self.history) + 1, self.threat.norm, self.device)
        if self.update is not None:
            self.update.flush()
            record = replace(
                record, learning_rate=float(self.update.optimizer.param_groups[0]["lr"])
            )
        if not torch.stack([weight.isfinite().all() for weight in self.model.parameters()]).all():
            raise DivergedError
        if ranks.is_joined():
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        if validation is not None:
            record = ranks.gather(self._validated(record, validation))[0]
        self.history.append(record)
        self.best_epoch = best_of([self.best_epoch, record])
        if record is self.best_epoch:
            weights = self.network.state_dict()
            self.best_weights = {
                name: value.to("cpu", copy=True) for name, value in weights.items()
            }
        if self.update is not None:
            self.update.end_epoch(record)
        self.begin_epoch(self.step_schedule.batches)
        return record

    def forget_epochs(self) -> None:
        self.history, self.best_epoch, self.best_weights = [], None, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.network.state_dict(),
            "budget": asdict(self.step_schedule),
            "history": [asdict(epoch) for epoch in self.history],
            **({} if self.update is None else self.update.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["model"])
        self.step_schedule = StepSchedule(**state["budget"])
        self.step_schedule.steps = self.budget.resumed_at(self.step_schedule.steps)
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_epoch = best_of(self.history)
        if self.update is not None:
            self.update.load_state_dict(state)

    def attack_for(self, x: Tensor, y: Tensor) -> TrainingAttack:
        """Built and checked anew on each epoch's first batch, and when the inputs' form changes."""
        if x.numel() == 0:
            raise InputError("The batch is empty. Skip it.")
        if self._attack is None or not self._attack.suits(x):
            attack = TrainingAttack(self.predictor(), self.threat, x, PRECISIONS[self.precision])
            attack.check(x, y)
            self._attack = attack
        return self._attack

    def predictor(self) -> nn.Module:
        """The model as an attacker meets it."""
        return self._behind_preprocess(self.model)

    def _behind_preprocess(self, model: nn.Module) -> nn.Module:
        preprocess = self.preprocess
        return model if preprocess is None else Wrapped(lambda x: model(preprocess(x)), model)

    def _loss(self, attack: TrainingAttack, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        reader = attack.model.in_any_mode(self._behind_preprocess(model))
        with reader.lowered(attack.precision), reader.autocast():
            if self.loss is not None:
                return self.loss(reader.output(x), y)
            logits = reader(x).logits
        return nn.functional.cross_entropy(logits, class_shares(y, reader.classes).to(logits))

    def _synchronised(self) -> nn.Module:
        """The model whose backward pass averages over the ranks."""
        if self._parallel is None and ranks.count() > 1:
            self._parallel = DistributedDataParallel(self.model)
        return self.model if self._parallel is None else self._parallel

    def _validated(self, record: Epoch, validation: Any) -> Epoch:
        if ranks.rank() > 0:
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

    def _require_sound_batches(self) -> None:
        """Batches are checked on their device, and the outcome read when a wait is due anyway."""
        flawed, self._flawed = self._flawed, False
        if flawed:
            raise InputError(
                "A recent batch held NaN, inputs outside the bounds, or a label that is none of "
                "the model's classes. Repair the data, or declare its bounds or normalization."
            )

    def _require_update(self) -> Update:
        if self.update is None:
            raise InputError(
                "Give the trainer an optimizer, or call perturb() and update yourself."
            )
        return self.update
