"""The content of a training run's ``report.json``: the trade that it made, and its epochs."""

from collections.abc import Mapping
from typing import Any

from fw_plugins.evaluation.result.confidence import wilson_interval
from fw_plugins.evaluation.result.words import limit_words, radius_text, scaled_words
from fw_plugins.reports.summaries import Summary, provenance
from fw_plugins.runs.format import Manifest


def training_summary(manifest: Manifest, history: Mapping[str, Any] | None) -> Summary:
    """Return the record of a training run.

    Its accuracies are those of the best epoch's weights: on the test samples if the run ended with
    a comparison there, and otherwise on the held-out data.

    Args:
        manifest: The run's manifest.
        history: The content of ``history.json``, or None if the run has not written it yet.
    """
    history = history or {"epochs": [], "best_epoch": None, "comparison": None, "shortcomings": []}
    epochs, number, compared = history["epochs"], history["best_epoch"], history["comparison"]
    result = epochs[number - 1] if number else {}
    if compared is not None:
        result = _with_intervals(compared["after"])
        compared = {**compared, "before": _with_intervals(compared["before"]), "after": result}
    norm, eps = manifest.identity["norm"], manifest.identity["eps"]
    is_scaled = bool(manifest.identity.get("scaled"))
    return {
        "shortcomings": history["shortcomings"],
        "clean_accuracy": result.get("clean_accuracy"),
        "robust_accuracy": result.get("robust_accuracy"),
        "comparison": compared,
        "best_epoch": number,
        "norm": norm,
        "eps": eps,
        "threat": scaled_words(limit_words(norm, radius_text(eps)), is_scaled),
        "threat_label": f"{norm} {radius_text(eps)}",
        "findings": result.get("findings", []),
        "passes": sum(epoch["passes"] for epoch in epochs),
        "seconds": sum(epoch["seconds"] for epoch in epochs),
        **provenance(manifest),
        "epochs": epochs,
    }


def _with_intervals(figures: Mapping[str, Any]) -> Summary:
    samples = figures["samples"]
    found = {"samples": samples, "findings": figures["findings"]}
    for name in ("clean", "robust"):
        found[f"{name}_accuracy"] = figures[name]
        by_count = wilson_interval(round(figures[name] * samples), samples)
        found[f"{name}_interval"] = figures[f"{name}_interval"] or by_count
    return found
