"""A recipe's words as the objects that they name."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer, lr_scheduler
from torch.utils.data import DistributedSampler

from fw_plugins.errors import InputError
from fw_plugins.optim import SFW, GrowingBatchSampler
from fw_plugins.problem.checks import require_count
from fw_plugins.runs import ranks
from fw_plugins.settings.recipe import Recipe
from fw_plugins.training.budgets import BUDGETS, Budget

BUDGET_KEYS = ("steps", "low_steps", "threshold", "window", "warmup_epochs")
OPTIMIZER_KEYS = ("lr", "momentum", "weight_decay", "radius", "weight_norm")
OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "sgd": (SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}),
    "adamw": (AdamW, {"lr": 1e-3, "weight_decay": 0.01}),
    "sfw": (SFW, {"lr": 0.1, "momentum": 0.9, "radius": 300.0, "weight_norm": "L2"}),
}
# Every word for a setting, in a recipe, in a trainer's constructor or in ART.
SETTINGS = {field.name for field in fields(Recipe)} | {
    *("model", "threat", "bounds", "normalization", "loss", "preprocess", "learning_rate"),
    *("scheduler", "scheduler_interval", "nb_epochs", "max_iter", "eps_step", "num_random_init"),
    *("verbose", "progress"),
}


def refuse_unread(name: str, read: Collection[str]) -> None:
    """Python lets any attribute be set, also one that the trainer would never look at."""
    if name in SETTINGS and name not in read:
        raise InputError(
            f"Setting {name} on the trainer would have no effect. Give it when you build the "
            f"trainer or its optimizer, or call fit. These can be set: {', '.join(read)}."
        )


def given(recipe: Recipe, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(recipe, key)) is not None}


def _require_known(owner: str, values: dict[str, Any], known: Any) -> None:
    for key in values:
        if key not in known:
            raise InputError(f"{key} means nothing to {owner}. Remove it, or choose another.")


def budget_of(recipe: Recipe) -> Budget:
    kind, values = BUDGETS[recipe.budget], given(recipe, BUDGET_KEYS)
    _require_known(f"the budget {recipe.budget}", values, [field.name for field in fields(kind)])
    return kind(**values)


def optimizer_of(recipe: Recipe, model: nn.Module) -> Optimizer:
    name, values = recipe.optimizer or "sgd", given(recipe, OPTIMIZER_KEYS)
    kind, defaults = OPTIMIZERS[name]
    _require_known(f"the optimizer {name}", values, defaults)
    options = {key.replace("weight_norm", "norm"): v for key, v in (defaults | values).items()}
    try:
        optimizer: Optimizer = kind([p for p in model.parameters() if p.requires_grad], **options)
    except ValueError as error:
        raise InputError(f"The optimizer {name} cannot be built: {error}") from None
    return optimizer


def scheduler_of(recipe: Recipe, optimizer: Optimizer) -> lr_scheduler.LRScheduler | None:
    milestones = recipe.milestones or ()
    if recipe.schedule is not None and (recipe.schedule == "steps") != bool(milestones):
        raise InputError("milestones and the schedule steps need each other. Give both or neither.")
    if any(epoch != int(epoch) or epoch < 1 for epoch in milestones):
        raise InputError(f"milestones must be epochs, counted from 1, but are {milestones}.")
    if milestones:
        return lr_scheduler.MultiStepLR(optimizer, [int(e) for e in milestones], recipe.decay)
    if recipe.schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs)
    return None


def sampler_of(recipe: Recipe, samples: Any, seed: int) -> GrowingBatchSampler:
    """This rank's share of each batch, in an order that depends on the seed and epoch alone."""
    require_count("batch_size", recipe.batch_size, ranks.count())
    order: DistributedSampler[Any] = DistributedSampler(
        samples, ranks.count(), ranks.rank(), seed=seed
    )
    size = recipe.batch_size // ranks.count()
    return GrowingBatchSampler(
        order, size, recipe.batch_growth, recipe.growth_every, max_batch_size=max(len(order), size)
    )


def trainer_settings(recipe: Recipe) -> dict[str, Any]:
    names = ("eps", "norm", "precision", "accumulate", "max_grad_norm")
    return {name: getattr(recipe, name) for name in names} | {"budget": budget_of(recipe)}


def identity_of(recipe: Recipe) -> dict[str, Any]:
    """What must not change on resuming. Epochs may be added, unless they shape the schedule."""
    cosine = {"the cosine schedule's length": recipe.epochs} if recipe.schedule == "cosine" else {}
    left_out = {"out", "epochs", "eps", "norm", "budget", "optimizer", "precision", *BUDGET_KEYS}
    left_out |= {"accumulate", "max_grad_norm", *OPTIMIZER_KEYS[:-1]}
    names = (field.name for field in fields(Recipe))
    return {name: getattr(recipe, name) for name in names if name not in left_out} | cosine
