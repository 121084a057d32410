"""The one call that answers: do this model's gradients tell the truth?"""

from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fw_plugins.core.checks import require_count
from fw_plugins.core.devices import default_batch_size
from fw_plugins.core.regions import Norm
from fw_plugins.core.rows import indices
from fw_plugins.data.chunks import chunks
from fw_plugins.data.dataset import Bounds, bounds_for, fitted
from fw_plugins.diagnostics.measurements import black_box, judged, surface, white_box
from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.model import Model
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.goals import LossName
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.verifier import Problem, Verifier, goal_of

WHITE_BOX: dict[str, tuple[LossName, bool]] = {
    "untargeted, cross-entropy": ("ce", False),
    "untargeted, margin": ("margin", False),
    "random target, cross-entropy": ("ce", True),
    "random target, margin": ("margin", True),
}
SURFACES = 3


def diagnose(
    model: UserModel,
    data: Any,
    eps: float = 8 / 255,
    norm: Norm = "Linf",
    *,
    n: int = 200,
    queries: int = 1000,
    seed: int = 0,
    bounds: Bounds = "data",
    normalization: tuple[Numbers, Numbers] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Diagnosis:
    """Look at the first ``n`` samples of ``data``, in any form that ``evaluate`` takes."""
    data = fitted(data, model, normalization)
    threat = Threat(
        norm=norm, eps=eps, bounds=bounds_for(data, bounds), normalization=normalization
    )
    if not (isinstance(eps, Real) and eps > 0):
        raise InputError("A diagnosis needs room to attack in. Give one eps above 0, like 8/255.")
    for name, count in {"n": n, "queries": queries, "batch_size": batch_size or 1}.items():
        require_count(name, count)
    module = as_module(model)
    first = list(islice(chunks(data, n, seed=seed), 1))
    if not first:
        raise NoSamplesError
    device = device_of(module, first[0].x.device)
    with eval_mode(module), seeded(seed, device):
        x = first[0].x.to(device)
        size = batch_size or default_batch_size(x[0], device)
        near, known = Domain(threat, x, device).around(), probe(module, x, size)
        problem = Problem(near, goal_of(known, x, first[0].y, targeted=False))
        with tqdm(total=len(WHITE_BOX) + 2, desc="diagnose", disable=not progress) as bar:
            return _measure(known, problem, eps, queries, bar)


def _measure(model: Model, problem: Problem, eps: float, queries: int, bar: Any) -> Diagnosis:
    clean = Verifier.empty(problem)
    clean.verify_clean(model, problem)
    samples, classes, labels = indices(~clean.success), model.classes, problem.goal.labels
    if len(samples) == 0:
        raise InputError(
            "The model classifies none of the samples correctly, so there is nothing to attack. "
            "Check the weights, the normalisation and the order of the classes."
        )
    targets = (labels + torch.randint_like(labels, 1, classes)) % classes
    runs, verdicts = [], {}
    for name, (loss, targeted) in WHITE_BOX.items():
        runs.append(white_box(model, problem, samples, loss, targets if targeted else None))
        verdicts[name] = judged(model, problem, samples, runs[-1].best)
        bar.update()
    margins: Tensor = torch.stack([clean.margin, *(v.margin for v in verdicts.values())]).amax(0)
    verdicts["Square"] = black_box(model, problem, samples, queries)
    bar.update()
    # Where the gradient leads nowhere, the picture follows what Square found.
    guide = verdicts["Square"] if runs[0].blind[samples[:SURFACES]].any() else runs[0].best
    surfaces = [surface(model, problem, sample, guide) for sample in samples[:SURFACES, None]]
    bar.update()
    return Diagnosis(
        norm=problem.near.space.norm,
        eps=eps,
        classes=classes,
        labels=labels.cpu(),
        prediction=clean.prediction.cpu(),
        queries=queries,
        returns_probabilities=model.returns == "shares",
        accuracy={
            name: int((~best.success[samples]).sum()) / len(labels)
            for name, best in {"no attack": clean, **verdicts}.items()
        },
        distortion=runs[0].distortion[samples].cpu(),
        blind=runs[0].blind[samples].cpu(),
        clean_margin=clean.margin[samples].cpu(),
        white_box_margin=margins[samples].cpu(),
        square_margin=verdicts["Square"].margin[samples].cpu(),
        surfaces=surfaces,
    )
