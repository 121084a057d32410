"""The one call that answers: do this model's gradients tell the truth?"""

from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fw_plugins.attacks.ledger import Ledger
from fw_plugins.attacks.task import Task
from fw_plugins.core.regions import Norm
from fw_plugins.diagnostics.measurements import black_box, judged, surface, white_box
from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.evaluation.data import chunks
from fw_plugins.problem.checks import require_count
from fw_plugins.problem.devices import default_batch_size
from fw_plugins.problem.domain import Domain
from fw_plugins.problem.isolation import borrowed, seeded
from fw_plugins.problem.losses import LossName
from fw_plugins.problem.model import Classifier
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.wrapping import Model, as_module, device_of

WHITE_BOX: dict[str, tuple[LossName, bool]] = {
    "untargeted, cross-entropy": ("ce", False),
    "untargeted, margin": ("margin", False),
    "random target, cross-entropy": ("ce", True),
    "random target, margin": ("margin", True),
}
SURFACES = 3


def diagnose(
    model: Model,
    data: Any,
    eps: float = 8 / 255,
    norm: Norm = "Linf",
    *,
    n: int = 200,
    queries: int = 1000,
    seed: int = 0,
    bounds: tuple[Numbers, Numbers] | None = (0.0, 1.0),
    normalization: tuple[Numbers, Numbers] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Diagnosis:
    """Look at the first ``n`` samples of ``data``, in any form that ``evaluate`` takes."""
    threat = Threat(norm=norm, eps=eps, bounds=bounds, normalization=normalization)
    if not (isinstance(eps, Real) and eps > 0):
        raise InputError("A diagnosis needs room to attack in. Give one eps above 0, like 8/255.")
    for name, count in {"n": n, "queries": queries, "batch_size": batch_size or 1}.items():
        require_count(name, count)
    module = as_module(model)
    with seeded(seed, torch.device("cpu")):
        first = list(islice(chunks(data, n), 1))
    if not first:
        raise NoSamplesError
    device = device_of(module, first[0].x.device)
    with borrowed(module), seeded(seed, device):
        x = first[0].x.to(device)
        size = batch_size or default_batch_size(x[0], device)
        classifier, domain = Classifier(module, x, size), Domain(threat, x, device)
        task = Task.of(classifier, domain, first[0].y, targeted=False, batch_size=size)
        with tqdm(total=len(WHITE_BOX) + 2, desc="diagnose", disable=not progress) as bar:
            return _measure(task, eps, queries, bar)


def _measure(task: Task, eps: float, queries: int, bar: Any) -> Diagnosis:
    clean = Ledger(task)
    clean.offer_clean()
    samples, classes = (~clean.success).nonzero()[:, 0], task.classifier.classes
    if len(samples) == 0:
        raise InputError(
            "The model classifies none of the samples correctly, so there is nothing to attack. "
            "Check the weights, the normalisation and the order of the classes."
        )
    targets = (task.labels + torch.randint_like(task.labels, 1, classes)) % classes
    runs, verdicts = [], {}
    for name, (loss, targeted) in WHITE_BOX.items():
        runs.append(white_box(task, samples, loss, targets if targeted else None))
        verdicts[name] = judged(task, samples, runs[-1].ledger)
        bar.update()
    margins: Tensor = torch.stack([clean.margin, *(v.margin for v in verdicts.values())]).amax(0)
    verdicts["Square"] = black_box(task, samples, queries)
    bar.update()
    # Where the gradient leads nowhere, the picture follows what Square found.
    guide = verdicts["Square"] if runs[0].blind[samples[:SURFACES]].any() else runs[0].ledger
    surfaces = [surface(task, sample, guide) for sample in samples[:SURFACES, None]]
    bar.update()
    return Diagnosis(
        norm=task.domain.threat.norm,
        eps=eps,
        classes=classes,
        labels=task.labels.cpu(),
        prediction=clean.prediction.cpu(),
        queries=queries,
        returns_probabilities=task.classifier.returns_probabilities,
        accuracy={
            name: int((~ledger.success[samples]).sum()) / len(task.labels)
            for name, ledger in {"no attack": clean, **verdicts}.items()
        },
        distortion=runs[0].distortion[samples].cpu(),
        blind=runs[0].blind[samples].cpu(),
        clean_margin=clean.margin[samples].cpu(),
        white_box_margin=margins[samples].cpu(),
        square_margin=verdicts["Square"].margin[samples].cpu(),
        surfaces=surfaces,
    )
