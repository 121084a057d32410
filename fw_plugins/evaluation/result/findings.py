"""Findings, which are the reasons to doubt a figure, in plain words.

The ensemble counts the samples to which each kind of finding applies. This file words the counts.
"""

import warnings
from collections.abc import Mapping

from fw_plugins.errors import listing
from fw_plugins.evaluation.result.words import count_words

FindingKind = str
"""A key of ``WORDING`` or ``OBSTACLES``, or a prefix below that is followed by the particulars."""

UNSOLVED = "unsolved: "
GUESSED = "guessed categories: "
BROKEN_RULE = "broken rule in row "
# The most rows that a finding lists.
MOST_LISTED = 10
WORDING: dict[FindingKind, str] = {
    "no gradient": (
        "The model gives no gradient with respect to its input, since it computes outside torch's "
        "autograd. Surrogate gradients, where they apply, and gradient-free searches took over. "
        "They can miss examples that a gradient would find."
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
        "have the model return scores that vary, such as its logits."
    ),
    "stepped scores": (
        "The scores change in steps for {samples} counted as robust, and neither a proof nor a "
        "surrogate gradient covers those steps. Do not rely on this figure: pass a differentiable "
        "surrogate of the model, or add an attack built for it as a member."
    ),
    "unguided": (
        "No gradient could guide the search for {samples}, and random searches fall far short of "
        "a worst case. Do not rely on this figure: pass a differentiable surrogate of the model."
    ),
    "cut short": (
        "max_passes cut the search short, with {samples} still counted as robust. Do not rely on "
        "this figure: it is only an upper bound. Raise max_passes, or leave it out."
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
        "The model is randomised. The robust accuracy counts a sample as broken when most fresh "
        "draws are wrong. An attacker who may try again does better."
    ),
}
OBSTACLES: dict[FindingKind, str] = {
    "rounding": "rounding, or a cast to whole numbers",
    "threshold": "a sign, a threshold or a comparison",
    "choice": "a choice, such as argmax or topk, as in a vote or among neighbours",
    "detach": "a step outside autograd, such as detach(), no_grad() or NumPy",
    "function": "an autograd.Function whose backward pass is zero or wrong",
    "int8": "int8 layers",
    "singularity": "an infinite slope, as of a square root at zero",
    "preprocessing": "what the model does to its input before the first layer",
    "saturation": "a saturated sigmoid, tanh or clamp",
    "softmax": "a confident softmax inside the model, as in an ensemble",
    "head": "what the model does to its logits after the last layer",
}
# With one of these, nothing bounds what another attack would break, and no gate is passed.
VOIDING: tuple[FindingKind, ...] = (
    "flat scores",
    "stepped scores",
    "unguided",
    "undefined",
    "cut short",
    GUESSED,
)


class FindingWarning(UserWarning):
    """The warning that carries a finding, where a host's interface returns only the examples."""


def warn_of(finding_counts: Mapping[FindingKind, int]) -> None:
    """Issue a ``FindingWarning`` for each finding, given the number of samples of each kind."""
    for finding in describe(finding_counts):
        warnings.warn(finding, FindingWarning, stacklevel=3)


def broken_rule(rule: str, row: int) -> FindingKind:
    """Return the key which says that a clean row, by its position in the data, breaks a rule."""
    return f"{BROKEN_RULE}{row}: {rule}"


def _describe_broken_rules(finding_counts: Mapping[FindingKind, int]) -> list[str]:
    rows: dict[str, list[int]] = {}
    for kind in finding_counts:
        if kind.startswith(BROKEN_RULE):
            row, _, rule = kind.removeprefix(BROKEN_RULE).partition(": ")
            rows.setdefault(rule, []).append(int(row))
    return [
        f"Before any attack, the rule {rule!r} is broken by row{'s' * (len(own) > 1)} "
        f"{listing(sorted(own), MOST_LISTED)} (counting from 0). The attacker may not break it "
        "further there. Check the rule and those rows."
        for rule, own in rows.items()
    ]


def describe(finding_counts: Mapping[FindingKind, int]) -> list[str]:
    """Return the findings as sentences, given the number of samples of each kind."""
    found = [
        wording.format(samples=count_words(count))
        for kind, wording in WORDING.items()
        if (count := finding_counts.get(kind))
    ]
    for kind, count in finding_counts.items():
        if count and kind.startswith(UNSOLVED):
            found.append(
                f"The trees were not solved exactly for {count_words(count)} counted as robust, "
                f"because {kind.removeprefix(UNSOLVED)}. Searches took over, which can miss "
                "examples in a tree model."
            )
        if count and kind.startswith(GUESSED):
            found.append(
                f"Only the evaluated rows show the categories of {kind.removeprefix(GUESSED)}, so "
                "the attacker may have had too few choices. Do not rely on this figure: in the "
                "constraints, list each column's values under categories, or name it under "
                "one_hot, whole or frozen."
            )
    found += _describe_broken_rules(finding_counts)
    if obstacles := [words for kind, words in OBSTACLES.items() if finding_counts.get(kind)]:
        found.append(
            f"In the gradient's way: {'; '.join(obstacles)}. A surrogate gradient saw through "
            "this gradient masking, and the unchanged model confirmed every example."
        )
    return found
