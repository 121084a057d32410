"""What an attack returns."""

from dataclasses import dataclass

from torch import Tensor


class GradientWarning(UserWarning):
    """Some samples withstood an attack that had no usable gradient, so they were not tested."""


@dataclass(frozen=True)
class AttackResult:
    """One row per sample, on the inputs' device."""

    adversarial: Tensor
    """Shaped and typed like the inputs, and always within the threat model."""
    success: Tensor
    """The verifier found the example misclassified, or classified as its target."""
    margin: Tensor
    """How far the attacker's class leads in logits: negative where the model holds."""
    distance: Tensor
    """The perturbation's norm."""
    gap: Tensor
    """The last Frank-Wolfe gap: what a linear model says is left to gain. NaN if never attacked."""
    distortion: Tensor
    """How steady the gradient's signs were, from 0 to 1. NaN for ASFW, whose path doubles back."""
    untested: Tensor
    """The sample held, but its gradient was zero or not finite, so that proves nothing."""
