"""The one call that answers: do this model's gradients tell the truth?"""

from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fw_plugins.attacks.run import AttackRun
from fw_plugins.core.checks import require_count
from fw_plugins.core.random import derive, symmetric
from fw_plugins.core.regions import Norm
from fw_plugins.core.rows import indices, select
from fw_plugins.core.step_rules import Harmonic
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds
from fw_plugins.engine.cache import EngineCache
from fw_plugins.engine.engine import Engine
from fw_plugins.engine.jobs import Submission
from fw_plugins.errors import InputError, NoSamplesError
from fw_plugins.evaluation.result.words import radius_text
from fw_plugins.models.isolation import new_seed, seeded
from fw_plugins.models.model import Model, NoGradientError
from fw_plugins.models.wrapping import UserModel, as_module, device_of
from fw_plugins.problem.goals import LossName, PredictLabel
from fw_plugins.problem.objectives import Loss
from fw_plugins.problem.threat import Numbers
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.frank_wolfe import AllSteps, FrankWolfe
from fw_plugins.search.random_search import Square
from fw_plugins.search.search import Jobs
from fw_plugins.tasks import Classification
from fw_plugins.tasks.classification import near_chance

# Shares of the samples that the white-box attacks left unbroken. A search without gradients beats
# a sound gradient only by luck, and a gradient is zero only where something hides it.
MASKED_SHARE, SUSPECT_SHARE = 0.25, 0.05
# As a share of the gradient's own gain. On a few dozen features, Square all but solves the problem,
# and so ends a hair ahead of a sound gradient about as often as behind it.
CLEAR_LEAD = 0.1
WHITE_BOX: dict[str, tuple[LossName, bool]] = {
    "untargeted, cross-entropy": ("ce", False),
    "untargeted, margin": ("margin", False),
    "random target, cross-entropy": ("ce", True),
    "random target, margin": ("margin", True),
}
SURFACES = 3
STEPS, SQUARE_WIDTH = 20, 5
SURFACE_POINTS, SURFACE_REACH = 21, 1.5


@dataclass(frozen=True)
class Surface:
    """Cross-entropy on a grid around one sample."""

    sample: int
    offsets: Tensor
    """In multiples of eps, the same on both axes."""
    loss: Tensor
    """Rows follow the attack's direction, and columns a random one at right angles to it."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of ``diagnose``. Print it for the measurements and the verdict.

    A margin is the best wrong class's lead in logits, and is negative where the model holds.

    Attributes:
        norm: The threat's norm.
        eps: Its radius.
        classes: The number of the model's classes.
        labels: Each sample's label.
        prediction: The model's class for each clean sample.
        queries: The budget of the black-box attack, for each sample.
        returns_probabilities: The model ends in a softmax or a sigmoid.
        accuracy: The accuracy under each attack.
        distortion: How steady the gradient's signs were. This and the next four have a row for
            each correctly classified sample.
        no_gradient: The gradient was absent, zero or not finite.
        clean_margin: The margin at the clean input.
        white_box_margin: The best margin of the gradient attacks.
        square_margin: The best margin of Square, which uses no gradient.
        surfaces: The loss around a few samples, for the pictures.
    """

    norm: str
    eps: float
    classes: int
    labels: Tensor
    prediction: Tensor
    queries: int
    returns_probabilities: bool
    accuracy: dict[str, float]
    distortion: Tensor
    no_gradient: Tensor
    clean_margin: Tensor
    white_box_margin: Tensor
    square_margin: Tensor
    surfaces: list[Surface]

    @property
    def square_won(self) -> Tensor:
        """Flags for the samples unbroken by the gradient, where Square got clearly closer."""
        gain = self.white_box_margin - self.clean_margin
        is_closer = self.square_margin > self.white_box_margin + CLEAR_LEAD * gain
        return is_closer & (self.white_box_margin <= 0)

    @property
    def square_wins(self) -> float:
        """The share of the samples unbroken by the gradient attacks on which Square won."""
        return self._share_of_held(self.square_won)

    @property
    def no_gradient_share(self) -> float:
        """The share of those samples that had no usable gradient."""
        return self._share_of_held(self.no_gradient)

    def _share_of_held(self, flags: Tensor) -> float:
        held = self.white_box_margin <= 0
        # Among a handful of survivors, one lucky query must not read as a large share.
        return int((flags & held).sum()) / max(int(held.sum()), min(len(held), 20), 1)

    @property
    def masked(self) -> bool:
        """Whether gradient attacks overstate the model's robustness."""
        return max(self.square_wins, self.no_gradient_share) >= MASKED_SHARE

    @property
    def verdict(self) -> str:
        """The conclusion and its evidence, in a few sentences."""
        if guessing := near_chance(self.labels, self.prediction, self.classes):
            return f"No verdict. {guessing[0]}"
        evidence = (
            f"Of the samples that gradient attacks left unbroken, Square, which uses no gradient, "
            f"did clearly better on {self.square_wins:.0%}, and the gradient was zero or "
            f"unusable on {self.no_gradient_share:.0%}."
        )
        if self.masked:
            return (
                f"The gradients are masked. {evidence} Gradient attacks such as PGD overstate this "
                "model's robustness. Run fw-plugins evaluate, which does not rely on them alone."
            )
        if max(self.square_wins, self.no_gradient_share) >= SUSPECT_SHARE:
            return (
                f"There are mild signs of gradient masking. {evidence} A short gradient attack may "
                "overstate robustness a little. Run fw-plugins evaluate for the figure."
            )
        if self.returns_probabilities:
            return (
                "The model returns probabilities, which mask gradients where they saturate. Our "
                "attacks look behind them and found no other masking, but PGD and APGD from other "
                "libraries may overstate robustness. Have the model return its logits."
            )
        if (self.white_box_margin > 0).all():
            return "No sign of gradient masking: gradient attacks broke every sample."
        return f"No sign of gradient masking. {evidence}"

    def __repr__(self) -> str:
        lines = [f"{len(self.labels):,} samples, {self.norm} {radius_text(self.eps)}"]
        lines += [f"{attack:<32}{share:8.1%}" for attack, share in self.accuracy.items()]
        lines.append(f"{'mean FW(20) distortion':<32}{float(self.distortion.mean()):8.3f}")
        return "\n".join([*lines, "", self.verdict])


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


def white_box(
    engine: Engine, problem: Problem, samples: Tensor, loss: LossName, targets: Tensor | None
) -> AttackRun:
    """Run 20 Frank-Wolfe steps from the clean point, all of them, and without any surrogate."""
    if targets is not None:
        problem = replace(problem, goal=PredictLabel(targets, engine.model.classes))
    run = AttackRun(engine, problem)
    search = FrankWolfe(
        steps=STEPS,
        objective=Loss(loss),
        rule=Harmonic(),
        stopping=AllSteps(),
        observes_distortion=True,
    )
    try:
        run.search(search, "clean", samples)
    except NoGradientError:
        run.no_gradient[:], run.distortion[:] = True, 0.0
    return run


def judged(model: Model, problem: Problem, samples: Tensor, found: Verifier) -> Verifier:
    """Return the verdicts on any attack's examples, against the true labels."""
    verifier = Verifier.empty(problem)
    verifier.verify_inputs(model, problem, samples, select(found.examples, samples))
    return verifier


def black_box(engine: Engine, problem: Problem, samples: Tensor, queries: int) -> Verifier:
    """Run Square from a random vertex, knowing nothing of what the gradient found."""
    steps = max(queries // (engine.model.draws * SQUARE_WIDTH), 1)
    search, seeds = Square(steps=steps, width=SQUARE_WIDTH), derive(samples, new_seed())
    verifier = Verifier.empty(problem)
    submission = Submission(Jobs.of(search, "vertex", samples, seeds), problem, verifier)
    verifier.verify(engine.model, problem, *engine.run(submission).claims())
    return verifier


def surface(model: Model, problem: Problem, sample: Tensor, found: Verifier) -> Surface:
    """Return the loss on a plane through one sample. It may leave the ball, but not the bounds."""
    batch = problem.feasible.batch(sample)
    along = found.points(batch, sample)
    across = batch.region.farthest(symmetric(derive(sample, new_seed()), along.shape[1]).to(along))
    overlap = (across * along).sum() / along.square().sum()
    across = across - overlap.nan_to_num(0.0) * along
    offsets = torch.linspace(-SURFACE_REACH, SURFACE_REACH, SURFACE_POINTS, device="cpu")
    wide, label, losses = batch.widened(2 * SURFACE_REACH), int(problem.goal.labels[sample]), []
    for weights in torch.cartesian_prod(offsets, offsets).to(along).split(model.batch_size):
        logits = model.scores(wide.inputs(weights[:, :1] * along + weights[:, 1:] * across)).logits
        losses.append(-logits.log_softmax(1)[:, label])
    return Surface(int(sample), offsets, torch.cat(losses).view(SURFACE_POINTS, -1).cpu())
