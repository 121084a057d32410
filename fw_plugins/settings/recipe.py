"""How to train. ART's trainer and ``fw-plugins train`` read the same keys."""

from dataclasses import dataclass
from typing import Literal

from fw_plugins.settings.values import number, numbers, setting


@dataclass(frozen=True, kw_only=True)
class Recipe:
    eps: float = setting(8 / 255, "the attack's radius; 0 trains without an attack", number)
    norm: Literal["Linf", "L2", "L1"] = setting("Linf", "the norm of eps")
    budget: Literal["adapt-e", "adapt-p", "halving", "fixed"] = setting(
        "adapt-e", "how each batch's attack steps are chosen; L2 and L1 need fixed"
    )
    steps: int | None = setting(None, "the high step count: 10, or 15 for halving")
    low_steps: int | None = setting(None, "the step count while distortion is high: 3")
    threshold: float | None = setting(
        None, "the distortion above which steps are saved: 0.92, or 0.9 for halving", number
    )
    window: int | None = setting(None, "the batches that a check reads: 3, or 1 for adapt-p")
    warmup_epochs: int | None = setting(None, "the epochs before the first check: 1")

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
    schedule: Literal["constant", "cosine", "steps"] | None = setting(
        None, "the learning rate's course: steps if there are milestones, or else constant"
    )
    milestones: tuple[float, ...] | None = setting(
        None, "the epochs after which the learning rate decays, such as 15,25", numbers
    )
    decay: float = setting(0.1, "multiplies the learning rate at each milestone", number)

    out: str | None = setting(None, "the run folder; the same command again resumes")
