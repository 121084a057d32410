"""Radii, threats and stages in plain words, the same wherever they are printed."""

from collections.abc import Sequence

from fw_plugins.core.regions import Region, region_named
from fw_plugins.errors import InputError
from fw_plugins.evaluation.source import Source, is_image
from fw_plugins.problem.threat import in_255ths

STAGES = {
    "clean": "No attack: the model was wrong to begin with",
    "cross-entropy": "A few quick steps along the gradient",
    "targeted": "A search towards each wrong answer within reach",
    "surrogate gradient": "The gradient, with the steps that block it smoothed out",
    "relaxed model": "The gradient of the model with its discrete steps relaxed, or of a surrogate",
    "random restarts": "Longer searches from random starting points",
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


def radius_text(eps: float) -> str:
    """Return a radius as people write it: "8/255" or "0.5/255" where that fits, or else "0.1"."""
    levels = in_255ths(eps) or (in_255ths(4 * eps) or 0) / 4
    return f"{levels:g}/255" if levels else f"{eps:g}"


def typed_radius(source: Source, eps: float) -> str:
    """Return a radius as it was typed on the command line, or else as ``radius_text`` gives it."""
    return source.setup.eps_texts.get(repr(eps)) or radius_text(eps)


def count_words(count: int, shape: Sequence[int] = ()) -> str:
    """Return "1 image" or "2,000 samples", for inputs of the given shape."""
    noun = "image" if is_image(shape) else "sample"
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def counts_places(norm: str) -> bool:
    """Return whether eps counts pixels or columns, which may then change by any amount."""
    return _region(norm).is_whole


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


def threat_words(source: Source, norm: str, eps: float) -> str:
    """Return the whole threat at radius ``eps``, as a clause that can follow "If"."""
    setup = source.setup
    limits = [limit_words(name, text, source.shape) for name, text in _balls(source, norm, eps)]
    words = scaled_words(", or else ".join(limits), bool(setup.scale_words))
    if setup.goal_words:
        words += f", and the attacker must {setup.goal_words}"
    return words


def threat_label(source: Source, norm: str, eps: float | None) -> str:
    """Return the threat in a few words, for a column's title, such as "Linf 4/255 or L2 0.5".

    Without ``eps``, the label names the whole curve.
    """
    setup = source.setup
    words = " or ".join(f"{name} {text}".strip() for name, text in _balls(source, norm, eps))
    if setup.scale_words:
        words += " scaled"
    return f"{words}, must {setup.goal_words}" if setup.goal_words else words


def _balls(source: Source, norm: str, eps: float | None) -> list[tuple[str, str]]:
    """Return each norm of a union, or the only one, with its radius as text."""
    balls = [*(source.setup.identity.get("other norms") or ()), (norm, eps)]
    return [(name, "" if size is None else typed_radius(source, size)) for name, size in balls]
