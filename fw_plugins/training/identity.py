"""What must not change when a training run resumes."""

from collections.abc import Mapping, Sized
from dataclasses import asdict
from inspect import isroutine, signature
from typing import Any

from torch import Tensor, nn
from torch.utils.data import SequentialSampler

from fw_plugins.core import distributed
from fw_plugins.core.checks import as_tensor
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.runs import states
from fw_plugins.runs.fingerprints import Digest
from fw_plugins.training.contents import contents_of
from fw_plugins.training.extra import ExtraData
from fw_plugins.training.objectives import Trades
from fw_plugins.training.stepping import BatchTrainer
from fw_plugins.training.update import Update

OPTIMIZER_SETTINGS = ("lr", "momentum", "weight_decay", "radius")
# Arguments that are state, or that change only how the same result is computed.
INCIDENTAL = {"last_epoch", "verbose", "foreach", "fused", "capturable", "differentiable"}


def identity_of(
    trainer: BatchTrainer, loader: object, extra: ExtraData | None, more: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that the folder's manifest and its report show.

    One that is not in use is None, which is also what a folder from before that setting says.
    """
    assert trainer.update is not None
    threat, update = trainer.threat, trainer.update
    built, dataset = update.optimizer.defaults, getattr(loader, "dataset", None)
    budget, objective = trainer.budget, trainer.objective
    objective = Trades() if objective == "trades" else objective
    identity = {
        "kind": "training",
        "norm": threat.norm,
        "eps": as_tensor("eps", threat.eps).unique().tolist()[-1],
        "budget": budget.name,
        **asdict(budget),
        "c": None if budget.c == Harmonic.c else budget.c,
        "objective": None if objective == "ce" else _described("name", objective)["name"],
        "beta": objective.beta if isinstance(objective, Trades) else None,
        "average": trainer.average or None,
        "weight_perturbation": trainer.weight_perturbation or None,
        "eps_ramp": trainer.eps_ramp or None,
        "augment": None if trainer.augment == "none" else trainer.augment,
        "extra_share": extra and extra.share,
        "parameters": sum(weight.numel() for weight in trainer.network.parameters()),
        "optimizer": type(update.optimizer).__name__,
        "scheduler": update.scheduler and type(update.scheduler).__name__,
        "optimizer settings": {
            key: float(built[key]) for key in OPTIMIZER_SETTINGS if built.get(key)
        },
        "accumulate": update.accumulate,
        "max_grad_norm": update.max_grad_norm,
        "precision": trainer.precision,
        "samples": distributed.gather(len(dataset) if isinstance(dataset, Sized) else None)[0],
        **threat.scales(),
    }
    return dict(states.plain(identity | dict(more)))


def setup_of(
    trainer: BatchTrainer, loader: Any, validation: Any, extra: ExtraData | None, *, has_data: bool
) -> dict[str, Any]:
    """The rest, as far as it can be read. ``has_data`` says that the identity covers the data."""
    assert trainer.update is not None
    setup: dict[str, Any] = {
        "the model's layers": _layers(trainer.network),
        "eps": Digest.of([as_tensor("eps", trainer.threat.eps).float()]),
        **_described("the loss", trainer.loss),
        **(_described("the objective", trainer.objective) if callable(trainer.objective) else {}),
        **_described("preprocess", trainer.preprocess),
        **_update(trainer.update),
    }
    if size := getattr(loader, "batch_size", None):
        setup["the batch size"] = size * distributed.count()
        setup["drop_last"] = getattr(loader, "drop_last", False)
        setup["shuffle"] = not isinstance(getattr(loader, "sampler", None), SequentialSampler)
    sets = {"training": None if has_data else loader, "validation": validation}
    for name, data in (sets | {"extra": extra and extra.data}).items():
        if data is not None:
            for part, digest in contents_of(data).items():
                setup[f"the fingerprint of the {name} data's {part}"] = digest
    return dict(distributed.gather(states.plain(setup))[0])


def _layers(model: nn.Module) -> str:
    digest = Digest()
    for module in model.modules():
        if not any(module.children()):
            digest.add_text(type(module).__name__)
        if isinstance(module, nn.modules.dropout._DropoutNd):
            digest.add_text(str(module.p))
    digest.add_text(str([(tuple(part.shape), part.requires_grad) for part in model.parameters()]))
    return str(digest)


def _update(update: Update) -> dict[str, Any]:
    setup = _described("the scheduler", update.scheduler) | _described("plateau", update.plateau)
    setup["scheduler_interval"] = update.interval
    for number, group in enumerate(update.optimizer.param_groups):
        settings = _arguments(update.optimizer, group) | {"tensors": len(group["params"])}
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
    """Those of ``values`` that ``part`` was built from, and that are plain enough to compare."""
    names = set(signature(type(part).__init__).parameters) - INCIDENTAL
    found: dict[str, Any] = {}
    for name in sorted(names & set(values)):
        value = states.plain(values[name])
        if isinstance(value, Tensor):
            found[name] = Digest.of([value])
        elif isinstance(value, Mapping | list | tuple):
            if all(isinstance(item, int | float) for item in value):
                found[name] = str(list(value))
        elif isinstance(value, int | float | str | None):
            found[name] = value
    return found
