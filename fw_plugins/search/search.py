"""What every search is: many small, independent problems that take steps in one batch.

A step has fixed shapes, reads nothing back from the device, and knows nothing about models.
"""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from torch import Tensor

from fw_plugins.core.rows import concatenate, copy_where
from fw_plugins.models.bpda.intercept import Surrogate
from fw_plugins.models.bpda.rules import Kind
from fw_plugins.models.isolation import full_precision, new_seed, seeded
from fw_plugins.models.model import Model, Output
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.goals import Goal, pick
from fw_plugins.problem.verifier import Problem

# Surrogates start at this width, which falls to zero over this share of the steps.
SMOOTHING, SMOOTHED_SHARE = 0.15, 0.8

Start = Literal["clean", "best", "vertex", "uniform"]


@dataclass(frozen=True)
class Jobs:
    """A table on the host, with a row for each run of ``search``."""

    search: "Search[Any]"
    start: Start
    sample: Tensor
    target: Tensor
    """``[jobs, R]`` classes to aim at. -1 stands for any."""
    seed: Tensor
    slack: Tensor
    """A job with gradients ends once its loss stays negative even with this many times its gap."""
    smoothing: Tensor
    """The first width of its surrogates, as a share of a tensor's root mean square."""
    claims_close_calls: bool = True
    """Otherwise only successes go before the verifier, since a better search follows."""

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
        target = torch.full_like(sample, -1) if target is None else target
        slack = torch.full_like(sample, torch.inf, dtype=torch.float32) if slack is None else slack
        target = target if target.ndim == 2 else target[:, None]
        return cls(search, start, sample, target, seed, slack, torch.full_like(slack, SMOOTHING))

    def __len__(self) -> int:
        return len(self.sample)


@dataclass(frozen=True)
class Response:
    """The model at ``[W, B]`` points, averaged over its draws."""

    logits: Tensor
    margin: Tensor
    fooled: Tensor
    """Every draw's real prediction met the goal, by more than rounding can undo."""
    undefined: Tensor
    gradients: list[Tensor]
    """``[B, D]`` for each of the search's losses."""


@dataclass
class State:
    """What every running job has. Each search adds its own fields, which share no memory."""

    near: FeasibleSet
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
    """At ``best``."""
    fooled: Tensor
    leads: Tensor
    """Each class's highest lead at any feasible point."""
    undefined: Tensor

    @classmethod
    def at(cls, point: Tensor, problem: Problem, jobs: Jobs, classes: int) -> "State":
        """``problem`` has a row for each of the ``jobs``."""
        columns = jobs.target, jobs.seed, jobs.slack, jobs.smoothing
        target, seed, slack, smoothing = (part.to(point.device, copy=True) for part in columns)
        margin, no = torch.full_like(point[:, 0], -torch.inf), torch.zeros_like(seed).bool()
        return State(
            *(problem.near, problem.goal, target, seed, slack, smoothing, point),
            steps=torch.full_like(seed, jobs.search.steps),
            step=torch.zeros_like(seed),
            done=no,
            best=point.clone(),
            margin=margin,
            fooled=no.clone(),
            leads=margin[:, None].repeat(1, classes),
            undefined=no.clone(),
        )

    def shared(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(State)}

    def observe(self, points: Tensor, answer: Response, counts: Tensor | None = None) -> Tensor:
        """Keep the best of the ``[W, B]`` points that ``counts``. Returns all their margins."""
        counts = ~self.done if counts is None else counts & ~self.done
        leads = self.goal.leads(answer.logits).to(self.leads.dtype)
        margins = answer.margin.to(leads.dtype).nan_to_num(-torch.inf, neginf=-torch.inf)
        self.leads = self.leads.fmax(leads.where(counts[..., None], -torch.inf).amax(0))
        self.undefined = self.undefined | (answer.undefined & counts).any(0)
        fooled = answer.fooled & counts
        margin, top = margins.where(counts, -torch.inf).masked_fill(fooled, torch.inf).max(0)
        better = (margin > self.margin) & ~self.fooled
        if len(points) > 1:
            points = points.gather(0, top[None, :, None].expand(1, *points.shape[1:]))
        copy_where(better, points[0], self.best)
        self.margin = pick(margins.T, top).where(better, self.margin)
        self.fooled = self.fooled | fooled.any(0)
        return margins

    def count_step(self, finished: Tensor) -> None:
        self.step = self.step + ~self.done
        self.done = self.done | finished | (self.step >= self.steps)


S = TypeVar("S", bound=State)


@dataclass(frozen=True, kw_only=True)
class Search(ABC, Generic[S]):
    steps: int
    width: int = 1
    """Points per job and step."""
    surrogates: frozenset[Kind] = frozenset()
    precision: torch.dtype | None = None
    has_gradient: ClassVar[bool] = False
    is_exact: ClassVar[bool] = False
    """It measures changes so small that TF32 would hide them."""
    is_paired: ClassVar[bool] = False
    """Both halves of a step's points get the same random numbers, so that noise cancels."""

    def shared_part(self) -> "Search[S]":
        """Without the settings that ``start`` puts in the state. Equal parts share a model call."""
        return self

    @abstractmethod
    def start(self, state: State) -> S: ...

    @abstractmethod
    def propose(self, state: S) -> Tensor:
        """``[width, B, D]`` points of ``state.near``."""

    @abstractmethod
    def update(self, state: S, points: Tensor, answer: Response) -> None:
        """What a finished job has found must stay as it is."""

    def losses(self, state: S, logits: Tensor) -> Tensor:
        """``[B, R]``, for a search with gradients."""
        raise NotImplementedError

    def strength(self, state: S) -> Tensor:
        """How strongly the surrogates smooth. They find the basin, and the true gradient ends."""
        return state.smoothing * (1 - state.step / (SMOOTHED_SHARE * state.steps)).clamp_min(0)

    def measures(self, state: S) -> dict[str, Tensor]:
        """What a job reports besides its best point."""
        return {}


def take_step(search: Search[S], state: S, model: Model, draws: int = 1) -> None:
    draws = 1 if search.is_paired and model.obeys_seeds else draws
    points = search.propose(state)
    inputs = state.near.inputs(points)
    with model.lowered(search.precision), full_precision() if search.is_exact else nullcontext():
        drawn = list(map(partial(_ask, search, state, model), [inputs] * draws))
        answer = _answer(state, drawn, points.shape[:2], model.noise)
    search.update(state, points, answer)


def _ask(search: Search[S], state: S, model: Model, inputs: Tensor) -> tuple[Output, list[Tensor]]:
    if search.has_gradient:
        surrogate = (
            Surrogate(search.surrogates, search.strength(state)) if search.surrogates else None
        )
        return model.gradients(inputs, partial(search.losses, state), surrogate)
    if not (search.is_paired and model.randomised):
        return model.scores(inputs), []
    seed, halves = new_seed(), []
    for half in inputs.chunk(2):
        with seeded(seed, model.device):
            halves.append(model.scores(half))
    return concatenate(halves), []


def _answer(
    state: State, drawn: list[tuple[Output, list[Tensor]]], shape: torch.Size, noise: float
) -> Response:
    logits = torch.stack([scores.logits for scores, _ in drawn]).unflatten(1, shape)
    prediction = torch.stack([scores.prediction for scores, _ in drawn]).unflatten(1, shape)
    real = torch.stack([scores.real for scores, _ in drawn]).unflatten(1, shape)
    margin = state.goal.margin(logits)
    is_thin = (margin > 0) & (margin < noise * logits.amax(-1).abs())
    gradients = [
        state.near.pull_back(parts[0] if len(parts) == 1 else torch.stack(parts).mean(0))
        for parts in zip(*(gradients for _, gradients in drawn), strict=True)
    ]
    undefined = (prediction < 0).any(0)
    fooled = (state.goal.met(prediction, real) & ~is_thin).all(0) & ~undefined
    return Response(
        logits.mean(0),
        margin.mean(0).masked_fill(undefined, -torch.inf),
        fooled,
        undefined,
        gradients,
    )
