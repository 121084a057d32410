"""A result in plain words, for the report and for notebooks."""

from html import escape
from typing import TYPE_CHECKING

from fw_plugins.evaluation.source import is_image

if TYPE_CHECKING:
    from fw_plugins.evaluation.result import Evaluation

STAGES = {
    "clean": "No attack: the model was wrong to begin with",
    "opening": "A few quick steps along the gradient",
    "pairs": "A search towards each wrong class within reach",
    "surrogates": "The gradient, with the steps that block it smoothed out",
    "restarts": "Longer searches from random starting points",
    "reversal": "A search that first goes against the gradient, in case it misleads",
    "finite differences": "The gradient, estimated from the model's scores",
    "square": "Random patches, kept if they help; needs no gradient",
    "coordinates": "Random moves of a few features at a time; needs no gradient",
    "rays": "A search that sees only the predicted class",
    "trees": "A solver that reads the thresholds of decision trees",
    "audit": "The full effort on a random sample of those left",
    "autoattack": "The field's reference attack, on those left",
    "smallest perturbation": "A search for the smallest change that makes each one fail",
    "FGSM": "For comparison: the standard attack of one step",
    "PGD-20": "For comparison: the standard attack of 20 steps",
}
STAGES["secants"] = STAGES["finite differences"]  # its name in release 0.1


def stage_words(name: str) -> str:
    return STAGES.get(name, "An attack that was added to this evaluation")


def _counted(result: "Evaluation", count: int) -> str:
    return f"{count:,} {'image' if is_image(result.source.shape) else 'sample'}{'s' * (count != 1)}"


def headline(result: "Evaluation") -> str:
    """How robust the model is."""
    failing, wrong = int((~result.robust).sum()), int((~result.correct).sum())
    threat = f"{result.threat} " if result.variant else ""
    start = f"At {threat}{result.eps_text(result.radii[-1])}"
    total = _counted(result, len(result))
    if not failing:
        return f"{start}, the attacks made none of {total} fail."
    unchanged = f", {wrong:,} of them without any change" if wrong else ""
    return f"{start}, {failing:,} of {total} can be made to fail{unchanged}."


def certainty(result: "Evaluation") -> str:
    """How much of the figure a longer search could still take."""
    if not result.robust.any():
        return "The model itself confirmed every failure, and no attack can go below zero."
    if not any(audit.spared for audit in result.audits):
        return "Every sample that held was given the full effort."
    if not (sampled := sum(audit.sampled for audit in result.audits)):
        is_quick = result.source.record.get("identity", {}).get("effort") == "quick"
        cause = "Quick effort includes" if is_quick else "The release that made this run had"
        return (
            f"{cause} no audit, so there is no bound on what a longer search would break. "
            "For one, evaluate again at standard effort."
        )
    return (
        f"An audit gave the full effort to {sampled:,} of those that held, drawn at random. With "
        "95% confidence, thorough effort would break at most another "
        f"{_counted(result, round(result.could_fall * len(result)))}, or "
        f"{100 * result.could_fall:.1f} points of robust accuracy."
    )


def notebook_html(result: "Evaluation") -> str:
    """Without styles, so that it takes the notebook's own."""
    baselines = result.baselines
    rows = [[f"eps ({result.threat})", "Accuracy", "95% interval", *baselines]]
    for eps, (share, (low, high)) in zip((None, *result.radii), result.shares(), strict=True):
        others = [f"{curve[eps]:.2%}" if eps in curve else "" for curve in baselines.values()]
        name = "clean" if eps is None else result.eps_text(eps)
        rows.append([name, f"{share:.2%}", f"{low:.1%} to {high:.1%}", *others])
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * (len(rows) - 1), rows, strict=True)
    )
    notes = [certainty(result), *(f"Finding: {finding}" for finding in result.findings)]
    below = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return f"<p><b>{escape(headline(result))}</b></p><table>{table}</table>{below}"
