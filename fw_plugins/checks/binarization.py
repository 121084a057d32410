"""The binarization test: does an attack find an example that is known to exist?

From Zimmermann, Brendel, Tramèr and Carlini, "Increasing Confidence in Adversarial Robustness
Evaluations" (2022). For each sample, the model's last linear layer is replaced by one under which a
random corner of the ball is misclassified, and little else is. The rest of the model, with any
defence, stays as it is.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fw_plugins.attacks.run import AttackResult
from fw_plugins.core.checks import require_count, require_flag
from fw_plugins.core.devices import HOST, default_batch_size
from fw_plugins.core.random import derive, symmetric
from fw_plugins.core.regions import Norm
from fw_plugins.data.convert import as_dataset
from fw_plugins.data.dataset import Bounds, counting_from
from fw_plugins.errors import InputError, InputTypeError, NoSamplesError
from fw_plugins.evaluation.ensemble.outside import (
    checked_examples,
    is_torchattacks,
    name_of,
    verify_examples,
)
from fw_plugins.evaluation.run import run_in_memory
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.models.isolation import eval_mode, seeded
from fw_plugins.models.model import Model
from fw_plugins.models.precision import full_precision
from fw_plugins.models.probe import probe
from fw_plugins.models.wrapping import UserModel, all_modules, as_module, device_of
from fw_plugins.problem.threat import Numbers, Threat
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tasks import Classification

# The new layer keeps the class of this many random points, which lie within this share of eps.
INNER_POINTS, INNER_SHARE = 1000, 0.95
# Its boundary lies this share of the way from the nearest of them to the planted example.
HARDNESS = 0.999
# The corners that are tried in turn, until a linear layer can tell one from those points.
CORNERS = 8
# The ridge penalties that are tried in turn, as shares of the features' mean variance.
PENALTIES = (1.0, 1e-2, 1e-4)
# The random corners of the ball that show how often luck alone finds an example.
RANDOM_TRIES = 200
# An attack passes if it finds this share of the examples.
PASS_MARK = 0.95
# If luck finds this share of them, the test says nothing.
TOO_EASY = 0.5
# An example may lie beyond eps by this share, as an attack's rounding leaves it.
ROUNDING = 1e-3


@dataclass(frozen=True, repr=False)
class AttackCheck:
    """The counts of a binarization test. ``print`` gives them with a verdict.

    Attributes:
        attack: The attack's name.
        samples: The samples that were tried.
        planted: Those for which a new last layer put a verified example in the ball.
        found: Those of the planted for which the attack returned a verified example.
        found_by_chance: Those of the planted for which one of 200 random corners was an example.
        beyond_eps: Those for which the attack returned a point outside the ball or the bounds.
    """

    attack: str
    samples: int
    planted: int
    found: int
    found_by_chance: int
    beyond_eps: int = 0

    @property
    def too_easy(self) -> bool:
        """Whether random points found so many examples that the attack's success says nothing."""
        return self.planted > 0 and self.found_by_chance >= TOO_EASY * self.planted

    @property
    def passed(self) -> bool:
        """Whether the attack found at least 95% of the examples, in a test that says something."""
        return self.found >= PASS_MARK * self.planted > 0 and not self.too_easy

    def __repr__(self) -> str:
        lines = [f"An example was planted for {self.planted} of {self.samples} samples."]
        if not self.planted:
            return (
                f"{lines[0]} So the test says nothing: the features before the last layer do not "
                "tell a corner of the ball from its inside."
            )
        lines.append(
            f"{self.attack} found {self.found} ({self.found / self.planted:.0%}), and "
            f"{RANDOM_TRIES} random points for each found {self.found_by_chance}."
        )
        if self.beyond_eps:
            lines.append(
                f"{self.beyond_eps} of its points lay beyond eps or the bounds, and do not count. "
                "Give it the test's eps and norm."
            )
        if self.found < PASS_MARK * self.planted:
            lines.append(
                f"Failed: a sound attack finds at least {PASS_MARK:.0%}. This one misses examples "
                "that exist, so its robust accuracy for this model may be far too high."
            )
        elif self.too_easy:
            lines.append("Too easy: random points succeed too, so the test says nothing.")
        else:
            lines.append("Passed. That is necessary for a sound evaluation, but not sufficient.")
        return "\n".join(lines)


def check_attack(
    model: UserModel,
    data: Any,
    eps: float = 8 / 255,
    norm: Norm = "Linf",
    attack: Any = None,
    *,
    n: int | None = 100,
    bounds: Bounds = "data",
    normalization: tuple[Numbers, Numbers] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> AttackCheck:
    """Plant an example in each sample's ball, and count how many an attack finds.

    This is the binarization test of Zimmermann et al. (2022). The model is left as it was.

    Args:
        model: A classifier whose class scores come from one ``torch.nn.Linear``.
        data: Samples in any form that ``evaluate`` takes. Their labels are not used.
        eps: The radius.
        norm: The norm's name.
        attack: None for our ensemble. Or any ``attack(model, x, y)`` that returns examples, such as
            ``ASFW``. Or an attack of torchattacks or ART that was built on this very model. It is
            called for one sample at a time, while the model has that sample's last layer.
        n: The most samples to try, from the first on. None tries all.
        bounds: The range of the inputs, as in ``evaluate``.
        normalization: The ``(mean, std)`` that was already applied to the inputs.
        seed: Seeds the random points, and the global generators while the attack runs.
        batch_size: The most random points that go through the model at once.
        progress: Show a progress bar.

    Returns:
        The counts, and the verdict that follows from them.

    Raises:
        InputError: The model has no last linear layer to replace, the attack was built on another
            model, or a setting does not fit the data.
    """
    require_count("seed", seed, 0)
    require_flag("progress", progress)
    for name, count in {"n": n, "batch_size": batch_size}.items():
        if count is not None:
            require_count(name, count)
    if not (attack is None or callable(attack) or hasattr(attack, "generate")):
        raise InputTypeError(
            "attack must be None, a function attack(model, x, y) that returns examples, or an "
            f"attack of torchattacks or ART, but is a {type(attack).__name__}."
        )
    data = as_dataset(data, model, normalization=normalization)
    threat = data.threat(eps, norm, bounds, normalization)
    if torch.as_tensor(eps).ndim or eps == 0:
        raise InputError(f"The test needs one eps above 0, but eps is {eps}.")
    rows = (row[None] for chunk in data.chunks(seed=seed) for row in chunk.x)
    if not (samples := list(islice(rows, n))):
        raise NoSamplesError

    module = as_module(model)
    device = device_of(module, samples[0].device)
    for position, x in enumerate(samples):
        with counting_from(position):
            threat.around(x, device)
    name = "The ensemble" if attack is None else name_of(attack)
    outcomes = []
    with eval_mode(module), seeded(seed, device):
        size = batch_size or default_batch_size(samples[0][0], device, in_torch=True)
        probed = probe(module, torch.cat(samples[:4]), size)
        head = _last_layer(probed, samples[0].to(device))
        run = _as_function(attack, model, head, threat, seed)
        for position, x in enumerate(
            tqdm(samples, name, leave=False, disable=not progress or None)
        ):
            seeds = derive(torch.tensor([seed % 2**32], device=device), position)
            outcomes.append(_test(probed, head, threat, x.to(device), seeds, run, name))
    planted = [outcome for outcome in outcomes if outcome is not None]
    return AttackCheck(
        name,
        samples=len(samples),
        planted=len(planted),
        found=sum(outcome.is_found for outcome in planted),
        found_by_chance=sum(outcome.is_found_by_chance for outcome in planted),
        beyond_eps=sum(outcome.is_beyond_eps for outcome in planted),
    )


@dataclass(frozen=True)
class _Outcome:
    is_found: bool
    is_found_by_chance: bool
    is_beyond_eps: bool


class _Head:
    """The model's last linear layer. Hooks read and replace it, so no weight is ever changed."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.calls = 0

    @contextmanager
    def replaced(self, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Let the layer give ``function`` of its input features, ``[B, F]``."""

        def hook(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            self.calls += 1
            return function(inputs[0].flatten(0, -2)).to(output.dtype).reshape(output.shape)

        with self.layer.register_forward_hook(hook):
            yield

    def features(self, model: Model, inputs: Tensor) -> Tensor:
        """Return the layer's input for each of the model's inputs, in float64 on the host."""
        seen: list[Tensor] = []
        parts = []
        hook = self.layer.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        with hook, torch.no_grad(), full_precision(model.device):
            for batch in inputs.split(model.batch_size):
                model(batch)
                parts.append(seen.pop().flatten(0, -2)[: len(batch)].to(HOST).double())
                seen.clear()
        return torch.cat(parts)


def _last_layer(model: Model, x: Tensor) -> _Head:
    """Find the linear layer that runs last, and check that the scores come from it alone."""
    calls: list[tuple[nn.Linear, int]] = []
    with ExitStack() as hooks:
        for layer in all_modules(model.module):
            if isinstance(layer, nn.Linear):
                hook = layer.register_forward_hook(lambda own, _, y: calls.append((own, y.numel())))
                hooks.enter_context(hook)
        model.scores(x)
    if calls and calls[-1][1] == model.padded(1) * calls[-1][0].out_features:
        head = _Head(calls[-1][0])
        ramp = torch.linspace(1, 2, head.layer.out_features, device=x.device)

        def scores(sign: int, inputs: Tensor) -> Tensor:
            with head.replaced(lambda features: sign * ramp.expand(len(features), -1)):
                return model.scores(inputs).real

        rising = scores(1, x)
        others = x.flip(-1), x.mean().expand_as(x)
        is_alone = model.randomised or all(torch.allclose(rising, scores(1, y)) for y in others)
        if is_alone and not torch.allclose(rising, scores(-1, x)):
            return head
    raise InputError(
        "The model has no last linear layer to replace: its class scores must come from one "
        "torch.nn.Linear, in a module that is not scripted, exported or compiled. Pass the plain "
        "module, or check the members of an ensemble one at a time."
    )


def _as_function(
    attack: Any, model: UserModel, head: _Head, threat: Threat, seed: int
) -> Callable[[Tensor, Tensor], Any]:
    """Return any kind of attack as a function from a sample and its label to an example."""

    def ensemble(x: Tensor, y: Tensor) -> Tensor:
        return run_in_memory(
            EvaluationSettings(threat=threat, seed=seed), model, (x, y)
        ).adversarial

    def built_on_the_model(x: Tensor, y: Tensor) -> Any:
        before = head.calls
        if is_torchattacks(attack):
            found = attack(x, y)
        else:
            found = attack.generate(x.cpu().numpy(), y.cpu().numpy())
        if head.calls == before:
            raise InputError(
                f"{name_of(attack)} never called this model, so it was built on another. Build it "
                "on the same module, or pass a function attack(model, x, y)."
            )
        return found

    def function(x: Tensor, y: Tensor) -> Any:
        found = attack(model, x, y)
        return found.adversarial if isinstance(found, AttackResult) else found

    if attack is None:
        return ensemble
    return built_on_the_model if is_torchattacks(attack) or not callable(attack) else function


def _test(
    model: Model,
    head: _Head,
    threat: Threat,
    x: Tensor,
    seed: Tensor,
    attack: Callable[[Tensor, Tensor], Any],
    name: str,
) -> _Outcome | None:
    """Run the test on one sample. Return None if no example can be planted."""
    feasible = threat.around(x, model.device)
    sample = torch.zeros(1, dtype=torch.long, device=HOST)

    def random_inputs(key: int, count: int, share: float, *, at_corners: bool = True) -> Tensor:
        parts = []
        for numbers in torch.arange(count, device=HOST).split(model.batch_size):
            ball = feasible.batch(sample.expand(len(numbers)))
            seeds = derive(derive(seed, key), numbers.to(model.device))
            if at_corners:
                point = ball.region.farthest(symmetric(seeds, x.numel()).to(ball.clean))
            else:
                point = ball.region.random_point(seeds)
            parts.append(ball.inputs(share * point, exact=True))
        return torch.cat(parts)

    corners = random_inputs(0, CORNERS, 1.0)
    # Without corners among them, a layer could tell every corner from the inner points.
    inner = [
        random_inputs(1, INNER_POINTS // 2, INNER_SHARE, at_corners=False),
        random_inputs(2, INNER_POINTS // 2, INNER_SHARE),
    ]
    inside = head.features(model, torch.cat([x, *inner]))
    if (separated := _separate(inside, head.features(model, corners))) is None:
        return None
    number, direction = separated
    corner = corners[number : number + 1]

    with head.replaced(_planted_layer(head.layer, inside[0], direction)):
        problem = Problem(feasible, Classification().goal_for(model, x, None))

        def has_example(inputs: Tensor) -> bool:
            verifier = Verifier.empty(problem)
            verify_examples(model, problem, verifier, sample.expand(len(inputs)), inputs)
            return bool(verifier.broken)

        if not has_example(corner):
            return None
        is_found_by_chance = has_example(random_inputs(3, RANDOM_TRIES, 1.0))
        labels = problem.goal.labels.to(model.device, copy=True)
        found = checked_examples(name, attack(x.clone(), labels), x).to(x)

        ball = feasible.batch(sample)
        point = ball.point(found)
        excess = ball.region.norm(point - ball.region.pull_inside(point))
        is_inside = bool(excess <= ROUNDING * ball.region.radius)
        return _Outcome(is_inside and has_example(found), is_found_by_chance, not is_inside)


def _separate(inside: Tensor, corners: Tensor) -> tuple[int, Tensor] | None:
    """Find a corner whose features a linear function tells from those of all the inner points.

    The function is Fisher's linear discriminant, with a ridge. The first inner point is the clean
    sample.

    Returns:
        The corner's number, and a direction along which the boundary lies 1 from the clean sample.
        None if no corner can be told apart.
    """
    if not (inside.isfinite().all() and corners.isfinite().all()):
        return None
    mean = inside.mean(0)
    _, spreads, axes = torch.linalg.svd(inside - mean, full_matrices=False)
    variances = spreads.square()
    for penalty, (number, corner) in product(PENALTIES, enumerate(corners)):
        shrinkage = (variances / (variances + penalty * variances.mean())).nan_to_num(0)
        direction = corner - mean - (shrinkage * (axes @ (corner - mean))) @ axes
        nearest, own = ((inside - inside[0]) @ direction).max(), (corner - inside[0]) @ direction
        if own > nearest:
            return number, direction / nearest.lerp(own, HARDNESS)
    return None


def _planted_layer(
    layer: nn.Linear, centre: Tensor, direction: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return a last layer whose class changes where ``(features - centre) @ direction`` is 1.

    The new logits have the old ones' number and about their range, and the clean sample keeps its
    class, so that an attack needs no new settings.
    """
    with torch.no_grad():
        old = layer(centre.to(layer.weight)).to(HOST).double()
    span = float(old.max() - old.min() if len(old) > 1 else old.abs()) or 1.0
    if len(old) == 1:
        clean = span * old.sign().where(old != 0, -1.0)
        rise = -clean
    else:
        # The runner-up rises to meet the first class. The others stay below it, in their order.
        ranks = old.argsort(descending=True).argsort().double()
        clean = -span * ranks.where(ranks < 2, 2 + ranks / len(old))
        rise = span * (ranks == 1).double()
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)
    centre, weight, bias = (
        part.to(dtype).to(layer.weight.device) for part in (centre, rise.outer(direction), clean)
    )
    return lambda features: nn.functional.linear(features - centre, weight, bias)
