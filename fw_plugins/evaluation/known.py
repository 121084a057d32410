"""What is known of a chunk's samples at one radius. It is all that a stage may read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.regions import Norm
from fw_plugins.models.bpda.rules import Kind
from fw_plugins.models.model import Model
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.search.search import Jobs

Found = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Known:
    """Plain values and tensors on the host, ``[samples]`` or ``[samples, classes]``."""

    norm: Norm
    shape: tuple[int, ...]
    draws: int
    obeys_seeds: bool
    noise: float
    returns_logits: bool
    needed: int
    """How many classes must lead at once."""
    labels: Tensor
    seeds: Tensor
    """From the run's seed and each sample's position in the data."""
    clean_margin: Tensor
    standing: Tensor
    margin: Tensor
    leads: Tensor
    """Each class's best lead over the label, at any point tried."""
    expected: Tensor
    """The lead that a gap promises, where no search has gone all the way. Otherwise NaN."""
    lead: Tensor
    gap: Tensor
    """At the clean input, for the classes whose gradient was taken. Otherwise NaN."""
    moved: Tensor
    """``[samples, classes, 2]``: the leads after a short and a long random move."""
    steepness: Tensor
    blind: Tensor
    """The gradient was absent, zero or not finite."""
    misled: Tensor
    """The gradient did not forecast what the model does."""
    flat: Tensor
    undefined: Tensor
    audited: Tensor
    """Chosen at random for the full effort."""
    has_gradient: bool = True
    obstacles: tuple[Kind, ...] | None = None
    """The kinds of surrogate that apply, once the model has been looked into."""
    tables: dict[str, Tensor] = field(default_factory=dict)
    """The stages' own records: who has met which search, and with what gain."""

    @classmethod
    def at_first(cls, model: Model, problem: Problem, best: Verifier, seeds: Tensor) -> "Known":
        space, no = problem.near.space, torch.zeros_like(best.undefined)
        unknown = best.margin.new_full((len(no), model.classes), torch.nan)
        return cls(
            norm=space.norm,
            shape=tuple(space.shape),
            draws=model.draws,
            obeys_seeds=model.obeys_seeds,
            noise=model.exact_noise,
            returns_logits=model.returns == "logits",
            needed=problem.goal.needed,
            labels=problem.goal.labels.cpu(),
            seeds=seeds,
            clean_margin=best.margin.clone(),
            standing=~best.success & problem.goal.is_possible.cpu(),
            margin=best.margin.clone(),
            leads=torch.full_like(unknown, -torch.inf),
            moved=unknown[..., None].repeat(1, 1, 2),
            **dict.fromkeys(("expected", "lead", "gap", "steepness"), unknown),  # type: ignore[arg-type]
            **dict.fromkeys(("blind", "misled", "flat", "undefined", "audited"), no),  # type: ignore[arg-type]
        )

    @cached_property
    def suspect(self) -> Tensor:
        """Where a third of the gradients are suspect, all are."""
        own, seen = self.blind | self.misled, self.blind | ~self.gap.isnan().all(1)
        return own | (own.sum() > seen.sum() / 3)

    @cached_property
    def estimate(self) -> Tensor:
        """Each class's lead at the best point that is known or promised by a sound gradient."""
        return self.leads.fmax(self.expected.masked_fill(self.suspect[:, None], torch.nan))

    @cached_property
    def best_estimate(self) -> Tensor:
        return self.estimate.amax(1).fmax(self.margin) if self.needed == 1 else self.margin

    @property
    def is_doubted(self) -> Tensor:
        """A randomised model's forecasts cannot be checked."""
        return self.suspect | (self.draws > 1)

    @property
    def unmoved(self) -> Tensor:
        return self.flat & (self.margin == self.clean_margin)

    @property
    def gets_full_effort(self) -> Tensor:
        return self.audited | self.flags("full effort")

    def ranked(self, values: Tensor, count: int) -> Tensor:
        """``[samples, count]``: the wrong classes with the highest values, best first."""
        values = values.nan_to_num(-torch.inf).clamp_min(torch.finfo(values.dtype).min)
        order = values.scatter(1, self.labels[:, None], -torch.inf).argsort(
            dim=1, descending=True, stable=True
        )
        return order[:, : min(count, values.shape[1] - 1)]

    def closest(self, among: Tensor, count: int) -> Tensor:
        """Flags for the ``count`` closest calls."""
        return highest(self.best_estimate, among & self.standing, count)

    def seeds_for(self, samples: Tensor, *keys: Tensor | int) -> Tensor:
        seeds = self.seeds[samples]
        for key in keys:
            seeds = derive(seeds, key)
        return seeds

    def flags(self, name: str, like: Tensor | None = None) -> Tensor:
        return self.tables.get(
            name, torch.zeros_like(self.standing if like is None else like, dtype=torch.bool)
        )

    def with_table(self, name: str, table: Tensor) -> "Known":
        return replace(self, tables=self.tables | {name: table})

    def with_flags(self, name: str, samples: Tensor) -> "Known":
        return self.with_table(name, self.flags(name).index_fill(0, samples, True))

    def after(self, best: Verifier) -> "Known":
        undefined = self.undefined | best.undefined
        return replace(
            self,
            standing=self.standing & ~best.success,
            margin=best.margin.clone(),
            undefined=undefined,
        )

    def seeing(self, samples: Tensor, found: Found) -> "Known":
        """With what any search reports."""
        rows = samples[:, None].expand_as(found["leads"])
        leads = self.leads.scatter_reduce(0, rows, found["leads"].float(), "amax")
        undefined = self.undefined.index_fill(0, samples[found["undefined"]], True)
        return replace(self, leads=leads, undefined=undefined)


def highest(values: Tensor, among: Tensor, count: int) -> Tensor:
    order = values.argsort(descending=True, stable=True)
    return torch.zeros_like(among).index_fill(0, order[among[order]][: max(count, 0)], True)


def put(table: Tensor, place: Tensor | tuple[Tensor, ...], values: Tensor | float) -> Tensor:
    """A copy with other values at ``place``."""
    table = table.clone()
    table[place] = values.to(table.dtype) if isinstance(values, Tensor) else values
    return table


@dataclass(frozen=True)
class Round:
    """One thing that a stage asks for next, and how it reads the outcome."""

    stage: str
    work: Jobs | Callable[[Model, Problem, Verifier], Found] | None
    """Jobs for the engine, or a call that is no search, or nothing for a mere decision."""
    learn: Callable[[Known, Found], Known]
    """``Found`` is empty if the jobs needed a gradient that the model does not have."""
