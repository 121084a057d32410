"""The one call that answers: do this model's gradients tell the truth?"""

from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fw_plugins.core.checks import require_count
from fw_plugins.core.regions import Norm
from fw_plugins.core.rows import indices
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds
from fw_plugins.diagnostics.measurements import black_box, judged, surface, white_box
from fw_plugins.diagnostics.result import Diagnosis
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.engine import Engine
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.models.isolation import seeded
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.goals import LossName
from fw_plugins.problem.threat import Numbers
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tasks import Classification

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
    """Run the usual checks for gradient masking, and say whether the gradients can be trusted.

    Args:
        model: A torch module, or a function from inputs to scores.
        data: The samples, in any form that ``evaluate`` takes.
        eps: The radius.
        norm: "Linf", "L2" or "L1".
        n: How many of the first samples to look at.
        queries: The budget of the black-box attack, for each sample.
        seed: The seed of all random choices.
        bounds: The valid range of the data. "data" takes the data's own, or else 0 and 1.
        normalization: The ``(mean, std)`` of each channel that was already applied to the inputs.
        batch_size: The most samples in one call of the model. None chooses.
        progress: Show a progress bar.

    Returns:
        The measurements, and the warning signs among them.

    Raises:
        InputError: If a setting or the data is unfit, or the model gets no sample right.
    """
    data = as_dataset(data, model, normalization=normalization)
    threat = data.threat(eps, norm, bounds, normalization)
    if not (isinstance(eps, Real) and eps > 0):
        raise InputError("A diagnosis needs room to attack in. Give one eps above 0, like 8/255.")
    for name, count in {"n": n, "queries": queries, "batch_size": batch_size or 1}.items():
        require_count(name, count)
    module = as_module(model, data.columns)
    first = list(islice(data.chunks(n, seed=seed), 1))
    if not first:
        raise NoSamplesError
    device = device_of(module, first[0].x.device)
    feasible = threat.around(first[0].x, device)
    with seeded(seed, device), EngineCache().engine_for(module, feasible, batch_size) as engine:
        problem = Problem(feasible, Classification().goal_for(engine.model, feasible.x, first[0].y))
        with tqdm(total=len(WHITE_BOX) + 2, desc="diagnose", disable=not progress) as bar:
            return _measure(engine, problem, eps, queries, bar)


def _measure(engine: Engine, problem: Problem, eps: float, queries: int, bar: Any) -> Diagnosis:
    model, clean = engine.model, Verifier.empty(problem)
    clean.verify_clean(model, problem)
    samples, classes, labels = indices(~clean.broken), model.classes, problem.goal.labels
    if len(samples) == 0:
        raise InputError(
            "The model classifies none of the samples correctly, so there is nothing to attack. "
            "Check the weights, the normalisation and the order of the classes."
        )
    targets = (labels + torch.randint_like(labels, 1, classes)) % classes
    runs, verdicts = [], {}
    for name, (loss, targeted) in WHITE_BOX.items():
        runs.append(white_box(engine, problem, samples, loss, targets if targeted else None))
        verdicts[name] = judged(model, problem, samples, runs[-1].verifier)
        bar.update()
    margins: Tensor = torch.stack([clean.margin, *(v.margin for v in verdicts.values())]).amax(0)
    verdicts["Square"] = black_box(engine, problem, samples, queries)
    bar.update()
    # Where the gradient leads nowhere, the picture follows what Square found.
    guide = (
        verdicts["Square"] if runs[0].no_gradient[samples[:SURFACES]].any() else runs[0].verifier
    )
    surfaces = [surface(model, problem, sample, guide) for sample in samples[:SURFACES, None]]
    bar.update()
    return Diagnosis(
        norm=problem.feasible.kind.name,
        eps=eps,
        classes=classes,
        labels=labels.cpu(),
        prediction=clean.prediction.cpu(),
        queries=queries,
        returns_probabilities=model.traits.returns == "shares",
        accuracy={
            name: int((~best.broken[samples]).sum()) / len(labels)
            for name, best in {"no attack": clean, **verdicts}.items()
        },
        distortion=runs[0].distortion[samples].cpu(),
        no_gradient=runs[0].no_gradient[samples].cpu(),
        clean_margin=clean.margin[samples].cpu(),
        white_box_margin=margins[samples].cpu(),
        square_margin=verdicts["Square"].margin[samples].cpu(),
        surfaces=surfaces,
    )
