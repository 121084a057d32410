"""The content of ``report.json``, for an evaluation and for a training run."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from fw_plugins.evaluation.result.confidence import wilson_interval
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.words import limit_words, radius_text, scaled_words
from fw_plugins.reports.columns import column_use
from fw_plugins.runs.format import Manifest
from fw_plugins.runs.identity import Digest

Summary = dict[str, Any]

FINGERPRINTS = ("model weights", "model code", "data")


def radius_key(eps: float) -> float:
    """Return a radius rounded so that 8/255 is one key, as a float32 and as a float64."""
    return float(np.float32(eps))


def evaluation_summary(manifest: Manifest, result: Evaluation) -> Summary:
    """Return the figures and the words of a finished evaluation."""
    result.require_counted()
    digests, curve = result.source.digests, result.curve
    return {
        "clean_accuracy": result.clean_accuracy,
        "robust_accuracy": result.robust_accuracy,
        "clean_interval": result.clean_interval,
        "robust_interval": result.robust_interval,
        "samples": result.samples,
        "left_out": len(result) - result.samples,
        "proved": int((result.robust & result.proved).sum()),
        "norm": result.norm,
        "eps": result.radii[-1],
        "threat": result.threat,
        "threat_label": result.threat_label(result.radii[-1]),
        "task": result.task.record(),
        "metrics": {name: _finite(value) for name, value in result.metrics.items()},
        "metric_intervals": result.metric_intervals,
        "scales": dict(manifest.threat.scales),
        "columns": column_use(result),
        "headline": result.headline,
        "remarks": result.remarks,
        "findings": result.findings,
        "certainty": result.certainty,
        "reliable": result.is_reliable,
        "could_fall": result.could_fall,
        "audited": sum(audit.sampled for audit in result.audits),
        "eps_texts": list(map(result.eps_text, result.radii)),
        "baselines": {name: list(shares.values()) for name, shares in result.baselines.items()},
        "autoattack": _autoattack(result),
        "passes": result.passes,
        "seconds": result.seconds,
        "execution": None if result.execution is None else asdict(result.execution),
        # A result that was saved from memory has this, and no fingerprint of its data.
        "samples_fingerprint": Digest.of(digests) if digests else None,
        **provenance(manifest),
        "curve": [
            {"eps": eps, "robust_accuracy": curve[eps], "interval": interval}
            for eps, interval in result.intervals.items()
        ],
        "stages": {name: asdict(cost) for name, cost in result.stages.items()},
        "classes": [asdict(one) for one in result.per_class],
    }


def _finite(value: float | list[float]) -> Any:
    """Return a metric with None in place of NaN, which JSON does not have."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return value if np.isfinite(value) else None


def _autoattack(result: Evaluation) -> Summary | None:
    if (compared := result.autoattack) is None:
        return None
    return {
        "samples": len(compared),
        "unbroken": int(compared.robust.sum()),
        "our_unbroken": int(compared.ours.sum()),
        "only_autoattack_broke": compared.only_autoattack_broke,
        "only_we_broke": compared.only_we_broke,
        "passes": compared.passes,
        "our_passes": compared.our_passes,
        "seconds": compared.seconds,
        "our_seconds": compared.our_seconds,
        "sentence": str(compared),
    }


def provenance(manifest: Manifest) -> Summary:
    identity = manifest.identity
    return {
        "kind": identity["kind"],
        "about": manifest.about,
        "settings": {k: v for k, v in identity.items() if k not in ("kind", *FINGERPRINTS)},
        "fingerprints": {key: identity[key] for key in FINGERPRINTS if key in identity},
        "versions": manifest.versions,
        "device": manifest.device,
    }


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
        before = compared["before"] and _with_intervals(compared["before"])
        compared = {**compared, "before": before, "after": result}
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
