"""Reasons to doubt a figure, in plain words."""

import math
import warnings
from collections.abc import Mapping
from typing import Literal

from torch import Tensor

from fw_plugins.models.bpda.rules import Kind

Doubt = (
    Literal["no gradient", "zero gradient", "misleading gradient", "flat scores", "undefined"]
    | Literal["stepped scores", "rough", "randomised"]
    | Kind
)

WORDING: dict[Doubt, str] = {
    "no gradient": (
        "The model has no gradient with respect to its input: its forward pass leaves autograd. "
        "Surrogate gradients, where they apply, and gradient-free searches took over. Remove any "
        "detach(), no_grad() or NumPy step for a surer figure."
    ),
    "zero gradient": (
        "The gradient was zero or not finite for {samples}. That is gradient masking, as rounding, "
        "thresholds or saturation cause it, and not robustness. Other searches took over; "
        "an attack built for this defence may break more."
    ),
    "misleading gradient": (
        "The model's gradient is misleading: it did not tell how the scores change, or ignoring it "
        "led to better examples. That is gradient masking. Other searches took over; an attack "
        "built for this defence may break more."
    ),
    "flat scores": (
        "The scores did not respond to any change for {samples} counted as robust, so only the "
        "predicted class could guide the search, which is far weaker. Do not rely on this figure: "
        "have the model return its logits."
    ),
    "stepped scores": (
        "The scores change in steps for {samples} counted as robust, and neither a proof nor a "
        "surrogate gradient covers those steps. No bound is known on what another attack would "
        "break. Do not rely on this figure: add an attack built for this model as a member."
    ),
    "undefined": (
        "The model returned NaN within eps of {samples} counted as robust. NaN is no prediction, "
        "right or wrong. Do not rely on this figure: make the model's output finite."
    ),
    "rough": (
        "The loss surface is rough: a smoothed gradient or a restart gained well beyond what the "
        "plain one promised, so the search was widened. A longer search may break a few more."
    ),
    "randomised": (
        "The model is randomised. Gradients were averaged over its draws, and a sample counts as "
        "broken when most fresh draws misclassify it, so a single draw can be wrong more often."
    ),
}
OBSTACLES: dict[Doubt, str] = {
    "rounding": "rounding, or a cast to whole numbers",
    "threshold": "a sign, a threshold or a choice of the top values",
    "detach": "a step outside autograd, such as detach(), no_grad() or NumPy",
    "int8": "int8 layers",
    "singularity": "an infinite slope, as of a square root at zero",
    "preprocessing": "what the model does to its input before the first layer",
    "saturation": "a saturated sigmoid, tanh or clamp",
    "softmax": "a confident softmax inside the model, as in an ensemble",
    "head": "what the model does to its logits after the last layer",
}
# With one of these, the figure passes no threshold.
VOIDING: tuple[Doubt, ...] = ("flat scores", "stepped scores", "undefined")
FEWEST_TO_JUDGE = 10


class FindingWarning(UserWarning):
    """A finding, where a host's interface returns only the examples."""


def warn_of(doubts: Mapping[Doubt, int]) -> None:
    for finding in describe(doubts):
        warnings.warn(finding, FindingWarning, stacklevel=3)


def describe(doubts: Mapping[Doubt, int]) -> list[str]:
    found = [
        wording.format(samples=f"{count:,} sample{'s' * (count != 1)}")
        for doubt, wording in WORDING.items()
        if (count := doubts.get(doubt))
    ]
    if obstacles := [words for doubt, words in OBSTACLES.items() if doubts.get(doubt)]:
        found.append(
            f"In the gradient's way: {'; '.join(obstacles)}. A surrogate gradient saw through "
            "this gradient masking, and the unchanged model confirmed every example."
        )
    return found


def near_chance(labels: Tensor, prediction: Tensor, classes: int) -> list[str]:
    """A model that guesses, or always says the same, holds its answer without being robust."""
    if len(labels) < FEWEST_TO_JUDGE:
        return []
    accuracy, chance = float((prediction == labels).float().mean()), 1 / classes
    noise = math.sqrt(chance * (1 - chance) / len(labels))
    constant = len(prediction.unique()) == 1 < len(labels.unique())
    if accuracy > chance + min(chance / 2, 0.05) + 2 * noise and not constant:
        return []
    return [
        f"Clean accuracy is {accuracy:.1%}, near chance, so robust accuracy says little. "
        "Check the weights, the normalisation and the order of the classes."
    ]
