"""Stages, radii and threats in plain words, and the record of a threat that gives those words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fw_plugins.core.checks import as_tensor
from fw_plugins.core.regions import Region, region_named
from fw_plugins.core.regions.pixels import PixelRegion
from fw_plugins.errors import InputError
from fw_plugins.problem.threat import Numbers, in_255ths

# The most columns whose scales are spelled out in a sentence.
MOST_SCALES = 12


STAGES = {
    "clean": "No attack: the model was wrong to begin with",
    "cross-entropy": "A few quick steps along the gradient",
    "targeted": "A search towards each wrong answer within reach",
    "surrogate gradient": "The gradient, with the steps that block it smoothed out",
    "relaxed model": "The gradient of the model with its discrete steps relaxed, or of a surrogate",
    "random restarts": "Longer searches from random starting points",
    "long search": "A long run that no gap cuts short, and a local search for the closest calls",
    "stochastic search": "Frank-Wolfe with momentum, on the chance that a random draw is wrong",
    "judgement": "No attack: each final example meets fresh draws",
    "every place": "The patch in every place, for the closest calls",
    "reversed gradient": "A search that first goes against the gradient, in case it misleads",
    "finite differences": "The gradient, estimated from the model's scores",
    "square search": "Random patches, kept if they help; needs no gradient",
    "coordinate search": "Random moves of a few features at a time; needs no gradient",
    "label-only search": "A search that sees only the predicted class",
    "exact solver": "An integer program that reads trees and linear models",
    "table search": "Frank-Wolfe over the rows that the constraints allow",
    "full ASFW": "100 steps of ASFW on the cross-entropy, where the gap cannot be trusted",
    "autoattack": "The field's reference attack",
    "worst case": "A search that goes on past the first failure, for the worst one",
    "each label": "The same attacks on each label that is still right, of the samples that failed",
    "smallest perturbation": "A search for the smallest change that makes each one fail",
    "FGSM": "For comparison: the standard attack of one step",
    "PGD-20": "For comparison: the standard attack of 20 steps",
}


def stage_words(name: str) -> str:
    """Return what the stage of this name does."""
    return STAGES.get(name, "An attack that was added to this evaluation")


def is_image(shape: Sequence[int]) -> bool:
    """Return whether one input of this shape is a grey or colour image."""
    return len(shape) == 3 and shape[0] in (1, 3)


def radius_text(eps: float) -> str:
    """Return a radius as people write it: "8/255" or "0.5/255" where that fits, or else "0.1"."""
    levels = in_255ths(eps) or (in_255ths(4 * eps) or 0) / 4
    return f"{levels:g}/255" if levels else f"{eps:g}"


def count_words(count: int, shape: Sequence[int] = ()) -> str:
    """Return "1 image" or "2,000 samples", for inputs of the given shape."""
    noun = "image" if is_image(shape) else "sample"
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def counts_places(norm: str) -> bool:
    """Return whether eps counts pixels or columns, which may then change by any amount."""
    return issubclass(_region(norm), PixelRegion)


def _region(norm: str) -> type[Region]:
    """Return a norm's region, or the base class for one that only a stored run knows."""
    try:
        return region_named(norm)
    except InputError:
        return Region


def limit_words(norm: str, eps: str, shape: Sequence[int] = ()) -> str:
    """Return what one ball allows, such as "each pixel may change by at most 8/255 (Linf)"."""
    template = _region(norm).limit_in_words
    return f"{template.format(eps=eps, value='pixel' if is_image(shape) else 'feature')} ({norm})"


def scaled_words(limit: str, is_scaled: bool) -> str:
    """Return a limit's words, with its units if the features have scales."""
    return f"{limit}, in units of each feature's scale" if is_scaled else limit


@dataclass(frozen=True, kw_only=True)
class ThreatRecord:
    """What the attacker of a run was allowed and had to achieve, apart from the radius.

    Attributes:
        norm: The norm of the radii.
        other_norms: For a union, each further norm with its radius.
        bounds: The inputs' ``[low, high]``, or None.
        normalization: The ``[mean, std]`` that the inputs had had applied, or None.
        goal_marks: What tells the goal from any wrong class, such as "top-2".
        scale_mark: A checksum of the features' scales, if they have any.
        constraints_mark: A checksum of a table's constraints, if it has any.
        goal_words: The goal in words that follow "the attacker must".
        scale_words: The scales in words.
        scales: For a table, each column's scale by its name.
        eps_texts: Radii as they were typed, such as "1/10", by the ``repr`` of their value.
    """

    norm: str
    other_norms: Sequence[tuple[str, float]] = ()
    bounds: Any = None
    normalization: Any = None
    goal_marks: Sequence[str] = ()
    scale_mark: str = ""
    constraints_mark: str = ""
    goal_words: str = ""
    scale_words: str = ""
    scales: Mapping[str, float] = field(default_factory=dict)
    eps_texts: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_plain_ball(self) -> bool:
        """Whether any wrong class within one ball is a success, which is all that others know."""
        return not (self.other_norms or self.goal_marks or self.scale_mark or self.constraints_mark)

    @property
    def key(self) -> tuple[str, str]:
        """What two threats must share for their figures to be compared: a text, and the norm."""
        marks = {"scale": self.scale_mark, "constraints": self.constraints_mark}
        words = [*self.goal_marks, *(f"{name} {mark}" for name, mark in marks.items() if mark)]
        union = "".join(f"{norm} {radius_text(eps)} and " for norm, eps in self.other_norms)
        return "".join(f"{word}, " for word in words) + union, self.norm

    def eps_text(self, eps: float) -> str:
        """Return a radius as it was typed, or else as ``radius_text`` gives it."""
        return self.eps_texts.get(repr(eps)) or radius_text(eps)

    def words(self, eps: float, shape: Sequence[int]) -> str:
        """Return the threat to inputs of this shape, as a clause that can follow "If"."""
        balls = [*self.other_norms, (self.norm, eps)]
        limits = [limit_words(norm, self.eps_text(size), shape) for norm, size in balls]
        words = scaled_words(", or else ".join(limits), bool(self.scale_words))
        return f"{words}, and the attacker must {self.goal_words}" if self.goal_words else words

    def label(self, eps: float | None) -> str:
        """Return a column's title, such as "Linf 4/255 or L2 0.5". None names the whole curve."""
        balls = [f"{norm} {self.eps_text(size)}" for norm, size in self.other_norms]
        balls.append(self.norm if eps is None else f"{self.norm} {self.eps_text(eps)}")
        words = " or ".join(balls) + (" scaled" if self.scale_words else "")
        return f"{words}, must {self.goal_words}" if self.goal_words else words


def scales_in_words(scale: Numbers | None, by_name: Mapping[str, float]) -> str:
    """Return the scales in a few words, or nothing if the features have none."""
    if scale is None:
        return ""
    values = as_tensor("scale", list(by_name.values()) or scale).flatten()
    free = values[values > 0]
    if not len(free):
        return "no number may change"
    if by_name and len(free) <= MOST_SCALES:
        words = ", ".join(f"{name} {size:g}" for name, size in by_name.items() if size)
    else:
        low, high = float(free.min()), float(free.max())
        words = f"{low:g}" if low == high else f"from {low:g} to {high:g}"
    if len(free) == len(values):
        return words
    if by_name:
        return f"{words}; the other columns of numbers are frozen"
    return f"{words}; the other {1 - len(free) / len(values):.1%} of the features are frozen"
