"""Searches: one step of one algorithm, taken by a batch of independent jobs.

A step proposes points, asks the model about them, and updates its state in place. It has fixed
shapes, reads nothing back from the device and has no side effect in Python, so it can be replayed
as a graph.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from fw_plugins import bpda
from fw_plugins.core.rows import concatenate, copy_where, mapped
from fw_plugins.core.step_rules import per_job
from fw_plugins.models.isolation import new_seed, seeded
from fw_plugins.models.model import Model, Obstacle
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.problem.goals import Goal, Output, pick

# Surrogates start at this width, which falls to zero over this share of the steps.
SMOOTHING, SMOOTHED_SHARE = 0.15, 0.8

Start = Literal["clean", "best", "vertex", "uniform"]
"""Where a job begins: at the sample, its best example, a random vertex or a random point."""


@dataclass(frozen=True)
class Jobs:
    """A table on the host, with a row for each job: one run of a search on one sample.

    Attributes:
        search: The algorithm.
        start: Where the jobs begin.
        sample: The sample of each job.
        target: ``[jobs, R]`` margins to aim at. -1 stands for any.
        seed: The source of each job's randomness.
        slack: A job with gradients ends once its loss stays negative even with this many times
            its gap added.
        smoothing: The first width of its surrogates, as a share of a tensor's root mean square.
        claims_close_calls: Whether a better margin goes before the verifier, and not only a
            success. That is not worth its pass if a better search follows.
    """

    search: "Search[Any]"
    start: Start
    sample: Tensor
    target: Tensor
    seed: Tensor
    slack: Tensor
    smoothing: Tensor
    claims_close_calls: bool = True

    @classmethod
    def of(
        cls,
        search: "Search[Any]",
        start: Start,
        sample: Tensor,
        seed: Tensor,
        target: Tensor | None = None,
        slack: Tensor | None = None,
    ) -> "Jobs":
        """Return jobs that by default have no target, and never give up."""
        target = torch.full_like(sample, -1) if target is None else target
        slack = torch.full_like(sample, torch.inf, dtype=torch.float32) if slack is None else slack
        target = target if target.ndim == 2 else target[:, None]
        return cls(search, start, sample, target, seed, slack, torch.full_like(slack, SMOOTHING))

    def __len__(self) -> int:
        return len(self.sample)

    @property
    def most_passes(self) -> int:
        """The passes of a job that takes all its steps, with that of its verification."""
        return self.search.steps * self.search.passes_per_step(self.target.shape[1]) + 1


@dataclass(frozen=True)
class Response:
    """The model at ``[W, B]`` points, averaged over its draws.

    Attributes:
        logits: ``[W, B, C]``.
        margins: ``[W, B, K]``, the goal's.
        margin: The one that decides success. Minus infinity where the output is undefined.
        fooled: Every draw's real output met the goal, by more than rounding can undo.
        undefined: Some draw gave NaN or infinity.
        gradients: ``[B, D]`` for each of the search's losses.
    """

    logits: Tensor
    margins: Tensor
    margin: Tensor
    fooled: Tensor
    undefined: Tensor
    gradients: list[Tensor]


@dataclass(frozen=True)
class State:
    """What every running job has, with a row for each. A search adds its own fields.

    A new state has its points on the device and its small fields on the host, where they are
    cheap to make. Its fields may share memory. The engine copies it into buffers on the device,
    and steps change those in place.

    Attributes:
        point: Where the job stands.
        steps: How many steps it may take.
        step: How many it has taken.
        done: It has ended, and what it has found stays as it is.
        best: The point with the highest margin so far.
        margin: That margin.
        fooled: The best point met the goal.
        margins: The highest value of each of the goal's margins, at any feasible point.
        undefined: The model answered some point with NaN or infinity.
    """

    feasible: FeasibleBatch
    goal: Goal
    target: Tensor
    seed: Tensor
    slack: Tensor
    smoothing: Tensor
    point: Tensor
    steps: Tensor
    step: Tensor
    done: Tensor
    best: Tensor
    margin: Tensor
    fooled: Tensor
    margins: Tensor
    undefined: Tensor

    @classmethod
    def at(cls, point: Tensor, feasible: FeasibleBatch, goal: Goal, jobs: Jobs) -> "State":
        """Return the state of new jobs. All four arguments have a row for each."""
        margin, no = per_job(-torch.inf, point), torch.zeros_like(jobs.seed, dtype=torch.bool)
        return State(
            feasible=feasible,
            goal=goal,
            target=jobs.target,
            seed=jobs.seed,
            slack=jobs.slack,
            smoothing=jobs.smoothing,
            point=point,
            steps=torch.full_like(jobs.seed, jobs.search.steps),
            step=torch.zeros_like(jobs.seed),
            done=no,
            best=point,
            margin=margin,
            fooled=no,
            margins=margin[:, None].expand(-1, goal.margin_count),
            undefined=no,
        )

    def shared(self) -> dict[str, Any]:
        """Return the fields that every search has, to build a subclass from."""
        return {field.name: getattr(self, field.name) for field in fields(State)}

    def observe(self, points: Tensor, response: Response, counts: Tensor | None = None) -> Tensor:
        """Keep the best of the ``[W, B]`` points that ``counts`` flags. Return all the margins."""
        ignored = self.done if counts is None else self.done | ~counts
        self.note_margins(response, ignored)
        margins = response.margin.to(self.margin.dtype).nan_to_num(-torch.inf, neginf=-torch.inf)
        fooled = response.fooled & ~ignored
        ranks = margins.masked_fill(ignored, -torch.inf).masked_fill_(fooled, torch.inf)
        if len(points) == 1:
            rank, point, margin, is_fooled = ranks[0], points[0], margins[0], fooled[0]
        else:
            rank, top = ranks.max(0)
            point = points.gather(0, top[None, :, None].expand(1, *points.shape[1:]))[0]
            margin, is_fooled = pick(margins.T, top), fooled.any(0)
        is_better = (rank > self.margin) & ~self.fooled
        copy_where(is_better, point, self.best)
        copy_where(is_better, margin, self.margin)
        self.fooled.logical_or_(is_fooled)
        return margins

    def note_margins(self, response: Response, ignored: Tensor) -> None:
        """Raise ``margins`` and ``undefined`` by the points that are not ``ignored``."""
        seen = response.margins.to(self.margins.dtype).masked_fill(ignored[..., None], -torch.inf)
        undefined = response.undefined & ~ignored
        is_single = len(seen) == 1
        torch.fmax(self.margins, seen[0] if is_single else seen.amax(0), out=self.margins)
        self.undefined.logical_or_(undefined[0] if is_single else undefined.any(0))

    def count_step(self, finished: Tensor | None = None) -> None:
        """Count a step for each running job, and end those that are finished or out of steps."""
        self.step.add_(~self.done)
        self.done.logical_or_(self.step >= self.steps)
        if finished is not None:
            self.done.logical_or_(finished)


S = TypeVar("S", bound=State)


@dataclass(frozen=True, kw_only=True)
class Search(ABC, Generic[S]):
    """An algorithm and its settings. All that changes while it runs lies in its state.

    Attributes:
        steps: The most steps of a job.
        width: The points that a job proposes in each step.
        surrogates: The kinds of operation whose gradients are replaced.
        is_exact: Whether it runs at full precision, and not in half precision or TF32.
        calls: A randomised model's calls for each step. None leaves that to the engine.
    """

    steps: int
    width: int = 1
    surrogates: frozenset[Obstacle] = frozenset()
    is_exact: bool = False
    calls: int | None = None

    has_gradient: ClassVar[bool] = False
    is_paired: ClassVar[bool] = False
    """Both halves of a step's points get the same random numbers, so that noise cancels."""

    @property
    def ends_early(self) -> bool:
        """Whether a job may end before its last step."""
        return True

    def shared_part(self) -> "Search[S]":
        """Return the search without what ``start`` puts in the state. Equal ones share a batch."""
        return self

    def passes_per_step(self, targets: int) -> int:
        """Return the cost of one step of a job that has so many targets."""
        return self.width + self.has_gradient

    @abstractmethod
    def start(self, state: State) -> S:
        """Return the state of new jobs, with this search's own fields added."""

    @abstractmethod
    def propose(self, state: S) -> Tensor:
        """Return the ``[width, B, D]`` points at which to ask the model."""

    @abstractmethod
    def update(self, state: S, points: Tensor, response: Response) -> None:
        """Change the state in place. What a finished job has found must stay as it is."""

    def inputs(self, state: S, points: Tensor) -> Tensor:
        """Return the model's inputs at the proposed points."""
        return state.feasible.inputs(points)

    def losses(self, state: S, logits: Tensor) -> Tensor:
        """Return the ``[B, R]`` losses whose gradients a search with gradients needs."""
        raise NotImplementedError

    def measures(self, state: S) -> Any:
        """Return a record of what finished jobs report besides their best points, or None.

        The state's small fields are on the host here, and its points on the device.
        """
        return None

    def strength(self, state: S) -> Tensor:
        """Return how much the surrogates smooth. They find a basin, and the true gradient ends."""
        return state.smoothing * (1 - state.step / (SMOOTHED_SHARE * state.steps)).clamp_min(0)

    def query(self, state: S, model: Model, inputs: Tensor) -> tuple[Output, list[Tensor]]:
        """Return one draw of the model at the proposed inputs, and the gradients of the losses."""
        if self.has_gradient:
            kinds = self.surrogates
            surrogate = bpda.Surrogate(kinds, self.strength(state)) if kinds else None
            return model.gradients(inputs, partial(self.losses, state), surrogate, state.goal)
        if not (self.is_paired and model.randomised):
            return scores_of(model, inputs, state.goal), []
        seed, halves = new_seed(), []
        for half in inputs.chunk(2):
            with seeded(seed, model.device):
                halves.append(scores_of(model, half, state.goal))
        return concatenate(halves), []


def take_step(search: Search[S], state: S, model: Model, draws: int = 1) -> None:
    """Take one step for every job of the state, with the model averaged over ``draws`` calls."""
    draws = 1 if search.is_paired and model.traits.obeys_seeds else draws
    points = search.propose(state)
    inputs = search.inputs(state, points)
    # A search of a single step would not repay its compilation.
    with model.searching(is_exact=search.is_exact, may_compile=search.steps != 1):
        drawn = [search.query(state, model, inputs) for _ in range(draws)]
    error = 0.0 if search.is_exact else model.search_error
    response = _response(state, drawn, points.shape[:2], model.exact_noise, error)
    if model.search_dtype is not None and not search.is_exact:  # the engine watches for overflow
        sums = [gradient.sum(1).isfinite() for gradient in response.gradients]
        state.undefined.logical_or_(~torch.stack([*~response.undefined, *sums]).all(0))
    search.update(state, points, response)


@torch.no_grad()
def scores_of(model: Model, inputs: Tensor, goal: Goal) -> Output:
    """Unlike ``model.scores``, this leaves it to the engine to recover from a lack of memory."""
    return concatenate([model(batch, goal=goal) for batch in inputs.split(model.batch_size)])


def _response(
    state: State,
    drawn: list[tuple[Output, list[Tensor]]],
    shape: torch.Size,
    noise: float,
    error: float,
) -> Response:
    """``noise`` is the share by which rounding moves the logits, and ``error`` a further amount."""
    goal = state.goal
    outputs = [mapped(lambda part: part.unflatten(0, shape), output) for output, _ in drawn]
    gradients = [_mean(parts) for parts in zip(*(found for _, found in drawn), strict=True)]
    logits = _mean([output.logits for output in outputs])
    margins = goal.margins(logits)
    margin_by_draw = [goal.combine(margins)]
    if len(outputs) > 1:
        margin_by_draw = [goal.margin(output.logits) for output in outputs]

    undefined, fooled = [], []
    for output, margin in zip(outputs, margin_by_draw, strict=True):
        is_defined = goal.is_defined(output.real)
        least = noise * goal.magnitude(output.logits)
        is_thin = (margin > 0) & (margin < least)
        if error:  # then even a tie may be none
            is_thin = margin.abs() < least + goal.blur(error)
        undefined.append(~is_defined)
        fooled.append(goal.met(output.real) & is_defined & ~is_thin)
    is_undefined = undefined[0] if len(drawn) == 1 else torch.stack(undefined).any(0)
    return Response(
        logits=logits,
        margins=margins,
        margin=_mean(margin_by_draw).masked_fill(is_undefined, -torch.inf),
        fooled=fooled[0] if len(drawn) == 1 else torch.stack(fooled).all(0),
        undefined=is_undefined,
        gradients=[state.feasible.pull_back(gradient) for gradient in gradients],
    )


def _mean(draws: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)
