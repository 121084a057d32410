"""The recipe, which says how to train."""

from dataclasses import dataclass
from typing import Literal

from fw_plugins.settings.values import names, number, numbers, setting, share


def _norm(value: object) -> str:
    """Read a norm's name in any case, and ART's inf, 2 and 1. The threat checks it."""
    word = str(value).strip().lower()
    order = word.removeprefix("l")
    return f"L{order}" if order == "inf" or order.isdigit() else word


def _epochs_or_auto(value: object) -> float | str:
    return "auto" if value == "auto" else number(value)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keys of a training config, which ``fw-plugins train`` and ART's trainer both read."""

    eps: float = setting(8 / 255, "the attack's radius; 0 trains without an attack", number)
    norm: str = setting("Linf", "the norm of eps", _norm)
    budget: Literal["auto", "adapt-e", "adapt-p", "halving", "fixed"] | None = setting(
        None, "how each batch's attack steps are chosen: by default auto"
    )
    steps: int | None = setting(None, "the high step count: 10, or 15 for halving")
    c: float | None = setting(None, "attack step k has size c / (c + k): 2", number)
    gain_share: float | None = setting(
        None, "for auto, the share of the full attack's gain in loss to reach: 0.85", share
    )
    check_every: int | None = setting(None, "for auto, one batch in so many takes all steps: 40")
    warm_start: bool | None = setting(
        None, "for auto, start each sample from its perturbation of the last epoch: false"
    )
    low_steps: int | None = setting(None, "the step count while distortion is high: 3")
    threshold: float | None = setting(
        None, "the distortion above which steps are saved: 0.92, or 0.9 for halving", number
    )
    window: int | None = setting(None, "the batches that a check reads: 3, or 1 for adapt-p")
    warmup_epochs: int | None = setting(None, "the epochs before the first check: 1")
    eps_ramp: float | str | None = setting(
        None,
        "the epochs over which eps rises from zero, or auto to follow the model: auto for the "
        "budget auto, and 0 for the others",
        _epochs_or_auto,
    )

    objective: str = setting("ce", "ce, trades, or a function as module:name or file.py:name")
    beta: float | None = setting(None, "for trades, the weight of the divergence: 6", number)
    average: float | None = setting(
        None, "validate and save a moving average of the weights, with a decay like 0.999", number
    )
    weight_perturbation: float | None = setting(
        None, "perturb each layer's weights by this share of their length, such as 0.005", number
    )
    augment: Literal["none", "crop", "crop-flip"] = setting("none", "random shifts and mirroring")
    extra_data: str | None = setting(None, "a folder or file whose samples join each batch")
    extra_share: float | None = setting(None, "their share of the joined batch: 0.5", share)

    epochs: int = setting(20, "epochs in all, counting those of an earlier start")
    batch_size: int = setting(128, "samples per batch, over all ranks together")
    batch_growth: float = setting(1.0, "multiplies the batch size after every growth_every epochs")
    growth_every: int = setting(1, "see batch_growth")
    accumulate: int = setting(1, "batches per update")
    max_grad_norm: float | None = setting(None, "clip the gradient to this length", number)
    precision: Literal["model", "bf16", "fp16"] = setting("model", "mixed precision")

    optimizer: Literal["sgd", "adamw", "sfw"] | None = setting(
        None, "by default sgd, or in ART the classifier's own"
    )
    lr: float | None = setting(None, "the learning rate: 0.1, or 1e-3 for adamw", number)
    momentum: float | None = setting(None, "for sgd and sfw: 0.9", number)
    weight_decay: float | None = setting(None, "5e-4 for sgd, 0.01 for adamw", number)
    radius: float | None = setting(None, "for sfw, the radius of the weights' ball: 300", number)
    weight_norm: Literal["Linf", "L2", "L1"] | None = setting(None, "for sfw, its norm: L2")
    schedule: Literal["constant", "cosine", "steps", "harmonic", "power"] | None = setting(
        None, "the learning rate's course: steps if there are milestones, or else constant"
    )
    lr_warmup: float = setting(0.0, "the epochs over which the learning rate rises to lr", number)
    milestones: tuple[float, ...] | None = setting(
        None, "the epochs after which the learning rate decays, such as 15,25", numbers
    )
    decay: float = setting(0.1, "multiplies the learning rate at each milestone", number)
    exponent: float | None = setting(
        None, "power gives update t the rate lr / (t + 1) ** exponent: 0.5; harmonic has 1", number
    )

    freeze: tuple[str, ...] | None = setting(
        None, "the modules or weights not to train, with wildcards, such as conv1,layer[12]", names
    )
    head_only: bool = setting(False, "train only the model's last layer")
    head_lr: float | None = setting(None, "another learning rate for the last layer", number)
    layer_decay: float | None = setting(
        None, "each layer's learning rate is this share of the next one's, such as 0.75", number
    )

    patience: int | None = setting(None, "stop after so many epochs without a better validation")
    tensorboard: str | None = setting(None, "a folder for TensorBoard's event files")
    out: str | None = setting(None, "the run folder; the same command again resumes")
