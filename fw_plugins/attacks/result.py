"""What an attack returns."""

from dataclasses import dataclass

from torch import Tensor

from fw_plugins.engine.executors import Execution


class GradientWarning(UserWarning):
    """Some samples survived an attack that had no usable gradient, so they were not tested."""


@dataclass(frozen=True)
class AttackResult:
    """The result of ``SFW`` or ``ASFW``. Each tensor has a row per sample, on the inputs' device.

    Attributes:
        adversarial: The examples, shaped and typed like the inputs. All lie within the threat.
        success: The verifier found the model wrong on the example, or giving the target. In
            segmentation that takes every labelled pixel.
        margin: How far the attacker's class leads, in logits, or else the task's margin. It is
            negative where the model holds. In segmentation it is minus the share of right pixels.
        distance: The norm of the perturbation.
        gap: The last Frank-Wolfe gap: what a linear model says is left to gain. It is NaN for a
            sample that was never attacked.
        distortion: How steady the gradient's signs were, from 0 to 1. It is NaN for ASFW, whose
            path doubles back.
        untested: The sample held, but its gradient was zero or not finite, so that proves nothing.
        execution: The device, and how many steps were replayed as graphs or why none was.
    """

    adversarial: Tensor
    success: Tensor
    margin: Tensor
    distance: Tensor
    gap: Tensor
    distortion: Tensor
    untested: Tensor
    execution: Execution
