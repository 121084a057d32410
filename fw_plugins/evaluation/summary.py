"""An evaluation's result in words: its headline, how sure it is, and its printed summary."""

from fw_plugins.evaluation.verdicts import Verdicts
from fw_plugins.evaluation.wording import count_words, threat_words, typed_radius
from fw_plugins.version import __version__

# How the facts begin that say what was made of a table's columns. The figure depends on them.
TABLE_FACTS = ("columns ", "constraints", "categories", "one-hot groups", "whole numbers")
# A summary prints so many of the values of a metric that has one for each class.
MOST_PRINTED = 8


def summary_of(result: Verdicts) -> str:
    """Return the text that a result prints: its figures, their cost, and the findings."""
    lines = [f"{result.samples:,} samples. Threat: {threat_of(result)}.", *remarks_on(result)]
    lines.append(f"{'':<22}accuracy   95% interval")
    rows = {"clean": (result.clean_accuracy, result.clean_interval)}
    is_union = bool(result.source.setup.identity.get("other norms"))
    for eps, interval in result.intervals.items():
        name = "robust" if is_union else f"robust at {typed_radius(result.source, eps)}"
        rows[name] = result.curve[eps], interval
    for name, (share, (low, high)) in rows.items():
        lines.append(f"{name:<21} {share:8.2%}   {low:.1%} to {high:.1%}")
    for name, curve in result.baselines.items():
        for eps, share in curve.items():
            title = f"{name} at {typed_radius(result.source, eps)}"
            lines.append(f"{title:<21} {share:8.2%}")
    for name, value in result.metrics.items():
        shown = value[:MOST_PRINTED] if isinstance(value, list) else [value]
        more = " ..." if isinstance(value, list) and len(value) > len(shown) else ""
        lines.append(f"{name:<21} {' '.join(f'{one:8.4g}' for one in shown)}{more}")
    lines.append(certainty_of(result))
    if result.autoattack is not None:
        lines.append(str(result.autoattack))
    lines += ["", f"{'stage':<22}{'broke':>8}{'passes':>13}{'seconds':>10}"]
    for name, cost in result.stages.items():
        lines.append(f"{name:<22}{cost.broken:8,}{cost.passes:13,}{cost.seconds:10.1f}")
    if result.execution is not None:
        lines.append(f"Execution: {result.execution}")
    return "\n".join(lines + [f"\nFinding: {finding}" for finding in result.findings])


def threat_of(result: Verdicts) -> str:
    """Return what the attacker may do at the largest radius."""
    return threat_words(result.source, result.norm, result.radii[-1])


def headline_of(result: Verdicts) -> str:
    """Return one sentence that says how robust the model is."""
    failing = result.samples - int(result.robust.sum())
    wrong = result.samples - int(result.correct.sum())
    threat, total = threat_of(result), _count_words(result, result.samples)
    if result.task.is_graded:
        return (
            f"If {threat}, {result.robust_accuracy:.1%} of the labelled pixels of {total} "
            f"stay right, against {result.clean_accuracy:.1%} without any change."
        )
    if not failing:
        return f"If {threat}, the attacks made none of {total} fail."
    unchanged = f", {wrong:,} of them without any change" if wrong else ""
    return f"If {threat}, {failing:,} of {total} can be made to fail{unchanged}."


def certainty_of(result: Verdicts) -> str:
    """Return a few sentences that say how much of the figure a longer search could still take."""
    proved = int((result.robust & result.proved).sum())
    if not result.robust.any():
        return "The model itself confirmed every failure, and no attack can go below zero."
    if result.task.is_graded:
        return (
            "The model itself confirmed one example for each image, and the figures are those "
            "of these examples. No bound is known on what a longer search would add."
        )
    if not result.unproved_count:
        return "The figure is exact: it is proved that no unbroken sample has an example."
    proofs = f"It is proved that {_count_words(result, proved)} cannot fail. " if proved else ""
    return proofs + _search_certainty(result)


def remarks_on(result: Verdicts) -> list[str]:
    """Return any sentences that are due on the scales, the samples left out and the release."""
    remarks = []
    if words := result.source.setup.scale_words:
        remarks.append(f"The scales: {words}.")
    for name, words in result.source.setup.about.items():
        if name.startswith(TABLE_FACTS):
            remarks.append(f"The {name}: {words:.300}{'...' * (len(words) > 300) or '.'}")
    if left_out := len(result) - result.samples:
        is_graded = result.task.is_graded
        why = "with no labelled pixel" if is_graded else "whose label is the attacker's target"
        remarks.append(f"Left out: {_count_words(result, left_out)} {why}.")
    if (release := result.source.setup.versions.get("fw-plugins", __version__)) != __version__:
        remarks.append(
            f"Release {release} of fw-plugins made this run. Repeat its command to have "
            f"{__version__} search the unbroken samples again."
        )
    return remarks


def _search_certainty(result: Verdicts) -> str:
    if not result.is_reliable:
        return "No bound is known on what another attack would break: see the findings."
    if not any(audit.spared for audit in result.audits):
        again = ""
        if count := round(result.could_fall * result.samples):
            again = (
                " On this model its random starts matter: with 95% confidence, another seed would "
                f"break at most another {_count_words(result, count)}."
            )
        return f"Every unbroken sample met our full effort.{again} Another attack may break more."
    if not (sampled := sum(audit.sampled for audit in result.audits)):
        is_quick = result.source.setup.identity.get("effort") == "quick"
        remedy = "at standard effort" if is_quick else "in a new folder"
        return (
            "No audit covers this figure, so no bound is known on what a longer search would "
            f"break. For one, evaluate {remedy}."
        )
    return (
        f"With 95% confidence, thorough effort would break at most another "
        f"{_count_words(result, round(result.could_fall * result.samples))}, or "
        f"{100 * result.could_fall:.1f} points, by an audit of {sampled:,} drawn at random. "
        "That bounds our own search, and not every attack."
    )


def _count_words(result: Verdicts, count: int) -> str:
    return count_words(count, result.source.shape)
