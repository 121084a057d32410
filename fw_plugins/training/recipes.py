"""The objects that a recipe names: the budget, the optimizer, the scheduler and the sampler."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer, lr_scheduler
from torch.utils.data import DistributedSampler

from fw_plugins.core import distributed
from fw_plugins.core.checks import require_count
from fw_plugins.errors import InputError
from fw_plugins.optim import SFW, GrowingBatchSampler, PowerLR
from fw_plugins.optim.combined import Combined
from fw_plugins.settings.values import settings_of
from fw_plugins.training.batches import checked_share
from fw_plugins.training.budgets import AdaptE, Budget, Fixed, named_budget
from fw_plugins.training.callbacks import EarlyStopping, TensorBoard
from fw_plugins.training.finetuning import inner_matrices, parameter_groups
from fw_plugins.training.keys import Recipe, TrainerKeys
from fw_plugins.training.losses import NAMES, Trades, UserObjective
from fw_plugins.training.settings import TrainingSettings

BUDGET_KEYS = settings_of(Recipe, of="budget")
OPTIMIZER_KEYS = settings_of(Recipe, of="optimizer")
FINETUNING_KEYS = settings_of(Recipe, of="layers")
RATE_KEYS = ("head_lr", "layer_decay")
SPECTRAL_RADIUS = 5.0
OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "sgd": (SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}),
    "adamw": (AdamW, {"lr": 1e-3, "weight_decay": 0.01}),
    "sfw": (SFW, {"lr": 0.1, "momentum": 0.9, "radius": 300.0, "weight_norm": "L2"}),
}
# Every word for a setting, in a recipe, in a trainer's constructor or in ART.
SETTINGS = {
    *settings_of(Recipe),
    *settings_of(TrainingSettings),
    *("model", "threat", "learning_rate", "scheduler", "scheduler_interval", "callbacks"),
    *("nb_epochs", "max_iter", "eps_step", "num_random_init", "verbose", "progress"),
}


def refuse_unread(name: str, read: Collection[str]) -> None:
    """Refuse to assign a setting that the trainer would never look at."""
    if name in SETTINGS and name not in read:
        raise InputError(
            f"Setting {name} on the trainer would have no effect. Give it when you build the "
            f"trainer or its optimizer, or call fit. These can be set: {', '.join(read)}."
        )


def given(recipe: Recipe, keys: Collection[str]) -> dict[str, Any]:
    """Return those of ``keys`` that the recipe sets, with their values."""
    return {key: value for key in keys if (value := getattr(recipe, key)) is not None}


def _require_known(owner: str, values: dict[str, Any], known: Any) -> None:
    for key in values:
        if key not in known:
            raise InputError(f"{key} means nothing to {owner}. Remove it, or choose another.")


def budget_of(recipe: Recipe) -> Budget:
    """Return the recipe's step budget."""
    implied = AdaptE.name if given(recipe, {*settings_of(AdaptE)} - {*settings_of(Fixed)}) else None
    budget, values = named_budget(recipe.budget or implied, recipe.out), given(recipe, BUDGET_KEYS)
    _require_known(f"the budget {budget.name}", values, settings_of(budget))
    return replace(budget, **values)


def _objective_of(recipe: Recipe, imported: Callable[[str], Any]) -> UserObjective:
    name = recipe.objective
    if recipe.beta is not None:
        if name != "trades":
            raise InputError("beta belongs to the objective trades. Name that, or remove beta.")
        return Trades(recipe.beta)
    if name not in NAMES and not all(name.rpartition(":")):
        raise InputError(f"{name!r} is no objective. Write ce, trades or file.py:function.")
    return name if name in NAMES else imported(name)


def optimizer_of(recipe: Recipe, model: nn.Module) -> Optimizer:
    """Freeze what the recipe says, and return its optimizer for the rest of the model."""
    name, values = recipe.optimizer or "sgd", given(recipe, OPTIMIZER_KEYS)
    kind, defaults = OPTIMIZERS[name]
    spectral: dict[str, Any] = {}
    if kind is not SFW and "spectral_lr" in values:
        spectral = {
            "lr": values.pop("spectral_lr"),
            "radius": values.pop("radius", SPECTRAL_RADIUS),
        }
    _require_known(f"the optimizer {name}", values, defaults)
    options = {key.replace("weight_norm", "norm"): v for key, v in (defaults | values).items()}
    if spectral and recipe.layer_decay is not None:
        raise InputError("spectral_lr gives all inner layers one rate. Omit it or layer_decay.")
    if kind is SFW and given(recipe, RATE_KEYS):
        raise InputError(
            "head_lr and layer_decay would give sfw several balls. Choose adamw or sgd."
        )
    groups = parameter_groups(model, options["lr"], **given(recipe, FINETUNING_KEYS))
    inner = dict.fromkeys(inner_matrices(model) if spectral else ())
    if spectral and not inner:
        raise InputError(
            "spectral_lr needs trained layers between the first and the last. Omit it."
        )
    for group in groups:
        group["params"] = [weight for weight in group["params"] if weight not in inner]
    try:
        optimizer: Optimizer = kind(groups, **options)
    except ValueError as error:
        raise InputError(f"The optimizer {name} cannot be built: {error}") from None
    if spectral:
        return Combined(optimizer, SFW(list(inner), norm="spectral", **spectral))
    return optimizer


def scheduler_of(recipe: Recipe, optimizer: Optimizer) -> lr_scheduler.LRScheduler | None:
    """Return the recipe's learning rate scheduler, or None for a constant rate."""
    milestones = recipe.milestones or ()
    if recipe.schedule is not None and (recipe.schedule == "steps") != bool(milestones):
        raise InputError("milestones and the schedule steps need each other. Give both or neither.")
    if any(epoch != int(epoch) or epoch < 1 for epoch in milestones):
        raise InputError(f"milestones must be epochs, counted from 1, but are {milestones}.")
    if recipe.exponent is not None and recipe.schedule != "power":
        raise InputError("exponent belongs to the schedule power. Name that, or remove exponent.")
    if recipe.schedule == "harmonic":
        return PowerLR(optimizer, 1.0)
    if recipe.schedule == "power":
        return PowerLR(optimizer, **given(recipe, ("exponent",)))
    if milestones:
        return lr_scheduler.MultiStepLR(optimizer, [int(e) for e in milestones], recipe.decay)
    if recipe.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs)
    if recipe.schedule == "linear":  # from the warm-up's end, as of the middle of each epoch
        epochs, falling = recipe.epochs, max(recipe.epochs - recipe.lr_warmup, 0.5)
        return lr_scheduler.LambdaLR(
            optimizer, lambda epoch: min(max(epochs - epoch - 0.5, 0) / falling, 1)
        )
    return None


def sampler_of(recipe: Recipe, samples: Any, seed: int) -> GrowingBatchSampler:
    """Return a sampler of this rank's share of each batch, ordered by the seed and the epoch."""
    require_count("batch_size", recipe.batch_size, distributed.count())
    order: DistributedSampler[Any] = DistributedSampler(
        samples, distributed.count(), distributed.rank(), seed=seed
    )
    size = recipe.batch_size // distributed.count()
    return GrowingBatchSampler(
        order, size, recipe.batch_growth, recipe.growth_every, max_batch_size=max(len(order), size)
    )


def trainer_settings(recipe: Recipe, imported: Callable[[str], Any]) -> dict[str, Any]:
    """Return the recipe as the trainer's arguments. ``imported`` finds a function by its name."""
    checked_share(recipe.extra_share)
    callbacks = [(EarlyStopping, recipe.patience), (TensorBoard, recipe.tensorboard)]
    return {name: getattr(recipe, name) for name in settings_of(TrainerKeys)} | {
        "budget": budget_of(recipe),
        "objective": _objective_of(recipe, imported),
        "callbacks": [kind(value) for kind, value in callbacks if value is not None],
    }


def recipe_identity(recipe: Recipe) -> dict[str, Any]:
    """Return the keys that must not change on resuming, and that the trainer never sees."""
    names = [
        name
        for part in (None, "layers")
        for name in settings_of(Recipe, on_change="refuse", of=part)
    ]
    identity = {name: getattr(recipe, name) for name in (*names, "weight_norm", "spectral_lr")}
    if recipe.schedule in ("linear", "cosine"):  # otherwise epochs may be added
        identity[f"the {recipe.schedule} schedule's length"] = recipe.epochs
    return {name: value for name, value in identity.items() if name not in settings_of(TrainerKeys)}
