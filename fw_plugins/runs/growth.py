"""A run may grow: by more samples, by other radii, or by a higher effort."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch

from fw_plugins.evaluation.plan import Effort
from fw_plugins.evaluation.reported import ReportedEnsemble
from fw_plugins.evaluation.result import Audit, Evaluation
from fw_plugins.runs.chunks import chunk_path, read_chunk
from fw_plugins.runs.store import MANIFEST, read_manifest

EFFORTS = get_args(Effort)


def stored_identity(folder: Path) -> dict[str, Any]:
    """Of the evaluation in ``folder``, if there is one."""
    identity = read_manifest(folder)["identity"] if (folder / MANIFEST).is_file() else {}
    return identity if identity.get("kind") == "evaluation" else {}


def with_stored_work(ensemble: ReportedEnsemble, folder: Path) -> ReportedEnsemble:
    """The folder keeps its radii and its baselines, and new samples get them too."""
    stored, first = stored_identity(folder), chunk_path(folder, 0)
    if (
        ensemble.other_norms
        or stored.get("norm") != ensemble.threat.norm
        or stored.get("bounds") != ensemble.threat.scales()["bounds"]
    ):
        return ensemble
    *smaller, largest = sorted({*stored["eps"], *ensemble.radii})
    had_baselines = first.exists() and bool(read_chunk(first, examples=False).result.held_against)
    baselines = ensemble.baselines or had_baselines
    threat = replace(ensemble.threat, eps=largest)
    return replace(ensemble, threat=threat, smaller_eps=tuple(smaller), baselines=baselines)


def before_growth(
    identity: Mapping[str, Any], stored: Mapping[str, Any], beginning: str | None
) -> dict[str, Any]:
    """``identity`` without its growth, so that whatever still differs from ``stored`` is refused.

    ``beginning`` is the fingerprint of as many of the samples as the stored run has.
    """
    before = dict(identity)
    if identity["other norms"]:  # a stored verdict does not say which norm it belongs to
        return before
    if beginning is not None:
        before |= {"samples": stored["samples"], "data": beginning}
    if stored and set(stored["eps"]) <= set(identity["eps"]):
        before["eps"] = stored["eps"]
    if stored.get("effort") in EFFORTS[: EFFORTS.index(identity["effort"])]:
        before["effort"] = stored["effort"]
    return before


def at_radii(result: Evaluation, radii: tuple[float, ...]) -> Evaluation:
    """The part of a folder's result that was asked for. It has no examples."""
    if radii == result.radii:
        return result
    places = torch.tensor([result.radii.index(eps) for eps in radii], device="cpu")
    withstood = (result.withstood[:, None] > places).sum(1).where(result.correct, -1)
    # These fell only beyond the radii, so no closest call is known, and no audit covers them.
    beyond = (withstood == len(radii)) & ~result.robust
    pairs, count = zip(result.broken_by, beyond.tolist(), strict=True), int(beyond.sum())
    broken_by = tuple(None if is_beyond else stage for stage, is_beyond in pairs)
    broken = Counter(broken_by)
    shown = tuple(picture for picture in result.source.shown if not beyond[picture[0]])
    return replace(
        result,
        radii=radii,
        withstood=withstood,
        broken_by=broken_by,
        adversarial_prediction=result.prediction.where(beyond, result.adversarial_prediction),
        margin=result.margin.masked_fill(beyond, torch.nan),
        distance=result.distance.masked_fill(beyond, torch.nan),
        stages={name: replace(cost, broken=broken[name]) for name, cost in result.stages.items()},
        audits=(*result.audits, Audit(count, 0, 0, count)),
        held_against={key: held for key, held in result.held_against.items() if key[1] in radii},
        source=result.source._replace(shown=shown),
    )
