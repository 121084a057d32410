"""The keys of a recipe, which says how to train.

A key's flag, its name in a config, its attribute on the trainers and its place in a run's identity
all follow from its declaration here. Nothing here imports torch, so help is quick.
"""

from dataclasses import dataclass
from typing import Literal

from fw_plugins.settings.values import names, norm_name, number, numbers, setting, share


def _epochs_or_auto(value: object) -> float | str:
    return "auto" if value == "auto" else number(value)


@dataclass(frozen=True, kw_only=True)
class TrainerKeys:
    """The keys that ``AdversarialTrainer`` takes as they are. Those ``assignable`` may change."""

    eps: float = setting(
        8 / 255, "the attack's radius; 0 trains without an attack", number, assignable=True
    )
    norm: str = setting("Linf", "the norm of eps", norm_name, assignable=True)
    eps_ramp: float | str | None = setting(
        None,
        "the epochs over which eps rises from zero, or auto to follow the model: auto for the "
        "budget auto, and 0 for the others",
        _epochs_or_auto,
        assignable=True,
    )
    average: float | None = setting(
        None, "validate and save a moving average of the weights, with a decay like 0.999", number
    )
    weight_perturbation: float | None = setting(
        None, "perturb each layer's weights by this share of their length, such as 0.005", number
    )
    augment: Literal["none", "crop", "crop-flip"] = setting(
        "none", "random shifts and mirroring", assignable=True
    )
    accumulate: int = setting(1, "batches per update")
    max_grad_norm: float | None = setting(None, "clip the gradient to this length", number)
    precision: Literal["model", "bf16", "fp16"] = setting("model", "mixed precision")
    lr_warmup: float = setting(0.0, "the epochs over which the learning rate rises to lr", number)
    label_smoothing: float | None = setting(
        None,
        "the share of each label that the update spreads over all classes, such as 0.1",
        number,
    )
    compile: bool = setting(False, "train the compiled model", on_change="ignore")


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainerKeys):
    """The keys of a training config, which ``fw-plugins train`` and ART's trainer both read.

    ``of`` says what a key goes into, if not the loop of epochs itself: the budget, the optimizer,
    its groups of layers, or the choice of an object by its name.
    """

    budget: Literal["auto", "adapt-e", "adapt-p", "halving", "fixed"] | None = setting(
        None, "how each batch's attack steps are chosen: by default auto", of="choice"
    )
    steps: int | None = setting(None, "the high step count: 10, or 15 for halving", of="budget")
    c: float | None = setting(None, "attack step k has size c / (c + k): 2", number, of="budget")
    gain_share: float | None = setting(
        None,
        "for auto, the share of the full attack's gain in loss to reach: 0.85",
        share,
        of="budget",
    )
    check_every: int | None = setting(
        None, "for auto, one batch in so many takes all steps: 40", of="budget"
    )
    warm_start: bool | None = setting(
        None,
        "for auto, start each sample from its perturbation of the last epoch: false",
        of="budget",
    )
    low_steps: int | None = setting(None, "the step count while distortion is high: 3", of="budget")
    threshold: float | None = setting(
        None,
        "the distortion above which steps are saved: 0.92, or 0.9 for halving",
        number,
        of="budget",
    )
    window: int | None = setting(
        None, "the batches that a check reads: 3, or 1 for adapt-p", of="budget"
    )
    warmup_epochs: int | None = setting(None, "the epochs before the first check: 1", of="budget")

    objective: str = setting(
        "ce", "ce, trades, or a function as module:name or file.py:name", of="choice"
    )
    beta: float | None = setting(
        None, "for trades, the weight of the divergence: 6", number, of="choice"
    )
    extra_data: str | None = setting(
        None, "a folder or file whose samples join each batch", on_change="ignore"
    )
    extra_share: float | None = setting(
        None, "their share of the joined batch: 0.5", share, on_change="ignore"
    )

    epochs: int = setting(
        20, "epochs in all, counting those of an earlier start", on_change="ignore"
    )
    batch_size: int = setting(128, "samples per batch, over all ranks together")
    batch_growth: float = setting(1.0, "multiplies the batch size after every growth_every epochs")
    growth_every: int = setting(1, "see batch_growth")

    optimizer: Literal["sgd", "adamw", "sfw"] | None = setting(
        None, "by default sgd, or in ART the classifier's own", of="choice"
    )
    lr: float | None = setting(
        None, "the learning rate: 0.1, or 1e-3 for adamw", number, of="optimizer"
    )
    momentum: float | None = setting(None, "for sgd and sfw: 0.9", number, of="optimizer")
    weight_decay: float | None = setting(
        None, "5e-4 for sgd, 0.01 for adamw", number, of="optimizer"
    )
    radius: float | None = setting(
        None,
        "the radius of the weights' ball: 300 for sfw, 5 for spectral_lr",
        number,
        of="optimizer",
    )
    spectral_lr: float | None = setting(
        None,
        "train the inner layers by Frank-Wolfe on the spectral ball at this rate, such as 0.006, "
        "and only the rest by sgd or adamw",
        number,
        of="optimizer",
    )
    weight_norm: Literal["Linf", "L2", "L1"] | None = setting(
        None, "for sfw, its norm: L2", of="optimizer"
    )
    schedule: Literal["constant", "linear", "cosine", "steps", "harmonic", "power"] | None = (
        setting(None, "the learning rate's course: steps if there are milestones, or else constant")
    )
    milestones: tuple[float, ...] | None = setting(
        None, "the epochs after which the learning rate decays, such as 15,25", numbers
    )
    decay: float = setting(0.1, "multiplies the learning rate at each milestone", number)
    exponent: float | None = setting(
        None, "power gives update t the rate lr / (t + 1) ** exponent: 0.5; harmonic has 1", number
    )

    freeze: tuple[str, ...] | None = setting(
        None,
        "the modules or weights not to train, with wildcards, such as conv1,layer[12]",
        names,
        of="layers",
    )
    head_only: bool = setting(False, "train only the model's last layer", of="layers")
    head_lr: float | None = setting(
        None, "another learning rate for the last layer", number, of="layers"
    )
    layer_decay: float | None = setting(
        None,
        "each layer's learning rate is this share of the next one's, such as 0.75",
        number,
        of="layers",
    )

    patience: int | None = setting(
        None, "stop after so many epochs without a better validation", on_change="ignore"
    )
    tensorboard: str | None = setting(
        None, "a folder for TensorBoard's event files", on_change="ignore"
    )
    out: str | None = setting(
        None, "the run folder; the same command again resumes", on_change="ignore"
    )
