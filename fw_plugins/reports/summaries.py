"""The content of ``report.json``."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.wording import certainty, headline
from fw_plugins.runs.fingerprints import Digest
from fw_plugins.runs.store import read_json
from fw_plugins.training.checkpoints import HISTORY

Summary = dict[str, Any]

FINGERPRINTS = ("model weights", "model code", "data")


def _provenance(manifest: dict[str, Any]) -> Summary:
    identity = manifest["identity"]
    return {
        "kind": identity["kind"],
        "about": manifest.get("about", {}),
        "settings": {k: v for k, v in identity.items() if k not in ("kind", *FINGERPRINTS)},
        "fingerprints": {key: identity[key] for key in FINGERPRINTS if key in identity},
        "versions": manifest["versions"],
        "device": manifest["device"],
    }


def radius_key(eps: float) -> float:
    """8/255 is one radius, whether it came as a float32 or a float64."""
    return float(f"{eps:.6g}")


def _samples_fingerprint(result: Evaluation) -> str | None:
    """A result that was saved from memory has this, and no fingerprint of its data."""
    digest = Digest()
    digest.add_text("".join(result.source.digests))
    return str(digest) if result.source.digests else None


def evaluation_summary(manifest: dict[str, Any], result: Evaluation) -> Summary:
    totals, correct, robust = (
        torch.bincount(result.labels[rows], minlength=result.classes).tolist()
        for rows in (torch.ones_like(result.correct), result.correct, result.robust)
    )
    return {
        "clean_accuracy": result.clean_accuracy,
        "robust_accuracy": result.robust_accuracy,
        "clean_interval": result.clean_interval,
        "robust_interval": result.robust_interval,
        "samples": len(result),
        "norm": result.norm,
        "eps": result.radii[-1],
        "findings": result.findings,
        "headline": headline(result),
        "certainty": certainty(result),
        "could_fall": result.could_fall,
        "audited": sum(audit.sampled for audit in result.audits),
        "threat": result.threat,
        "eps_texts": list(map(result.eps_text, result.radii)),
        "baselines": {name: list(curve.values()) for name, curve in result.baselines.items()},
        "samples_fingerprint": _samples_fingerprint(result),
        "passes": result.passes,
        "seconds": result.seconds,
        **_provenance(manifest),
        "curve": [
            {"eps": eps, "robust_accuracy": share, "interval": interval}
            for eps, (share, interval) in zip(result.radii, result.shares()[1:], strict=True)
        ],
        "stages": {name: asdict(cost) for name, cost in result.stages.items()},
        "classes": [
            {
                "label": label,
                "name": result.class_name(label),
                "samples": total,
                "clean_accuracy": correct[label] / total,
                "robust_accuracy": robust[label] / total,
            }
            for label, total in enumerate(totals)
            if total
        ],
    }


def training_summary(manifest: dict[str, Any], folder: Path) -> Summary:
    """The accuracies are the best epoch's, on the held-out data, by the quick ensemble."""
    is_begun = (folder / HISTORY).exists()
    history = read_json(folder / HISTORY) if is_begun else {"epochs": [], "best_epoch": None}
    epochs, number = history["epochs"], history["best_epoch"]
    best = epochs[number - 1] if number else {}
    return {
        "clean_accuracy": best.get("clean_accuracy"),
        "robust_accuracy": best.get("robust_accuracy"),
        "best_epoch": number,
        "norm": manifest["identity"]["norm"],
        "eps": manifest["identity"]["eps"],
        "findings": best.get("findings", []),
        "passes": sum(epoch["passes"] for epoch in epochs),
        "seconds": sum(epoch["seconds"] for epoch in epochs),
        **_provenance(manifest),
        "epochs": epochs,
    }
