"""The gate, which decides whether a result is good enough for a CI job to pass."""

from fw_plugins.evaluation.result.evaluation import Evaluation

# The gate names at most this many of the classes that are below the threshold.
MOST_NAMED = 5


def reasons_to_fail(result: Evaluation, threshold: float, *, per_class: bool = False) -> list[str]:
    """Return why a result does not pass the gate, as sentences. An empty list means it passes.

    Args:
        result: The evaluation to judge, at its largest radius.
        threshold: The least robust accuracy that passes. Every result passes 0.
        per_class: Whether each class must reach the threshold too.
    """
    if threshold == 0:
        return []
    reasons = []
    if not result.robust_accuracy >= threshold:  # NaN, where no sample counts, fails too
        reasons.append(f"Robust accuracy {result.robust_accuracy:.2%} is below {threshold:.2%}.")
    weak = [one for one in result.per_class if per_class and one.robust_accuracy < threshold]
    weak.sort(key=lambda one: one.robust_accuracy)
    for one in weak[:MOST_NAMED]:
        reasons.append(
            f"Class {one.name} has a robust accuracy of {one.robust_accuracy:.2%}, "
            f"which is below {threshold:.2%}."
        )
    if len(weak) > MOST_NAMED:
        reasons.append(f"So have {len(weak) - MOST_NAMED:,} more classes.")
    if per_class and not result.per_class:
        reasons.append("This result has no figure for each class, so none can be held to one.")
    reasons += result.task.reasons_to_fail(result.answers)
    if not result.is_reliable:
        reasons.append("A finding says not to rely on this figure, so it passes no threshold.")
    return reasons
