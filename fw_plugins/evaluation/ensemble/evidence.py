"""The typed records of what the searches have shown about a chunk's samples at one radius.

A stage reads nothing else. Every tensor lies on the host, and has the shape ``[samples]``, or
``[samples, K]`` for a goal with K margins. The column of one margin is called a target.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.models.model import Obstacle


@dataclass(frozen=True, kw_only=True)
class ProblemTraits:
    """The facts about the model, the region and the goal that decide which searches apply."""

    shape: list[int]
    """The shape of one input."""
    is_sparse: bool = False
    """Whether the region's vertices move only a few features."""
    has_budget: bool = False
    """Whether the features share one budget, of which each may take any part."""
    counts_pixels: bool = False
    """Whether the region limits which pixels change, so that its radius is a count."""
    has_ties: bool = False
    """Whether a table's columns are tied by rules, or its categories may change."""
    has_places: bool = False
    """Whether the region is a union of boxes that can be tried one by one."""
    draws: int = 1
    """The number of runs over which a randomised model is averaged. It is 1 for any other."""
    obeys_seeds: bool = True
    """Whether the model's random numbers, if it draws any, can be repeated."""
    noise: float = 0.0
    """The share by which rounding moves the model's scores."""
    search_error: float = 0.0
    """By how much the searches' lower precision may move a margin."""
    returns_logits: bool = True
    has_surrogate: bool = False
    """Whether the user gave a surrogate model."""
    needed: int = 1
    """The number of margins that must be positive at once."""
    is_joint: bool = False
    """Whether a success needs several conditions to hold at once."""
    is_curved: bool = False
    """Whether a margin may curve upwards in the model's output, so that its gap is no bound."""
    has_kink: bool = False
    """Whether a margin may have a kink at the clean input, which no gradient can forecast."""
    has_grid: bool = False
    """Whether inputs are rounded so coarsely that a short move may leave them as they are."""
    wins_ties: Tensor | None = None
    """The targets that succeed at a margin of zero. None if the goal compares no scores."""

    @property
    def tests_forecasts(self) -> bool:
        """Whether a sound gradient must foretell what a short move does."""
        return self.draws == 1 and not self.has_kink


@dataclass(kw_only=True)
class LinearRecord:
    """Each margin's linear model at the clean input, and the real moves that test it."""

    margin: Tensor
    """The clean margin of each target whose gradient was taken, and NaN for the others."""
    gap: Tensor
    """The Frank-Wolfe gap of the same targets: what the linear model says they can gain."""
    clean: Tensor
    """Every target's clean margin, for the samples that have had random moves."""
    moved: Tensor
    """``[samples, K, 2]``: how a short and a long random move change the margins, or NaN."""
    forecast: Tensor
    """What the gradient promised for those two moves. It has the same shape."""
    steepness: Tensor
    """The root mean square of each margin's change under long random moves."""


@dataclass(kw_only=True)
class MethodRecord:
    """What one method has done so far."""

    gains: Tensor
    """``[rounds, samples]``: how far each round raised a margin. NaN where it has not run."""
    aimed: Tensor
    """The targets that it has attacked from the clean input."""
    no_gradient: Tensor
    """The samples on which it found no usable gradient."""

    def gain(self, number: int) -> Tensor:
        """Return the gains of one round, with NaN for the samples that it has not met."""
        if number < len(self.gains):
            return self.gains[number]
        return self.gains.new_full(self.gains.shape[1:], torch.nan)

    def has_run(self, number: int) -> Tensor:
        """Return a mask of the samples that one round has met."""
        return ~self.gain(number).isnan()

    def add_gains(self, number: int, samples: Tensor, gains: Tensor) -> None:
        """Record the gains of some jobs in one round. A sample keeps its largest, or else 0."""
        rounds = range(max(len(self.gains), number + 1))
        self.gains = torch.stack([self.gain(earlier) for earlier in rounds])
        row = self.gains[number]
        row[samples] = row[samples].nan_to_num(0)
        row.scatter_reduce_(0, samples, gains.nan_to_num(0, 0, 0), "amax")


@dataclass(kw_only=True)
class GuidedRecord:
    """What the searches that follow one guide have done. All margins are the guide's own."""

    blurred: Tensor
    """Each target's clean margin with the steps relaxed widely, which ranks the targets."""
    clean: Tensor
    """The same with the steps nearly sharp."""
    reached: Tensor
    """The highest margin at the end of a run, or NaN before the first."""
    attempts: Tensor
    """How many runs each target has had."""
    has_gradient: bool = True
    """Whether the guide leads anywhere at all."""
    has_won: bool = False
    """Whether it goes to all: it is required, or has won its trial, or has broken a survivor."""
    confirmed: int = 0
    """The runs that fooled the real model."""
    refuted: int = 0
    """The runs that fooled the guide, on samples that stayed unbroken."""


@dataclass(kw_only=True)
class AuditRecord:
    """The random sample of survivors that gets the full effort."""

    survivors: Tensor
    """The samples from which it was drawn."""
    drawn: Tensor
    shortfall: Tensor
    """What each sample seemed to lack at the time of the draw."""


@dataclass(kw_only=True)
class DistanceRecord:
    """The distances of the examples that the minimum-norm search has found, or infinity."""

    nearest: Tensor
    by_target: Tensor
    """``[samples, K]``: the nearest that a search aimed at each target has come."""


@dataclass(kw_only=True)
class Evidence:
    """Everything that is known about a chunk's samples. It changes only between rounds."""

    traits: ProblemTraits
    seeds: Tensor
    """Each sample's seed, from the run's seed and the sample's position in the data."""
    candidates: Tensor
    """The targets that can count as a success."""
    unbroken: Tensor
    """The samples still under attack: they have no verified example and no proof."""
    clean_margin: Tensor
    margin: Tensor
    """The margin of each sample's best verified point."""
    reached: Tensor
    """Each target's highest margin at any point tried."""
    promised: Tensor
    """The margin that a gap promises for a target whose search did not finish, or else NaN."""
    linear: LinearRecord
    attacked: Tensor
    """The targets that have had a search of their own with the plain gradient."""
    no_gradient: Tensor
    """The samples whose gradient was absent, zero or not finite."""
    gradient_mismatch: Tensor
    """The samples whose gradient did not forecast what the model does."""
    plateau: Tensor
    """The samples whose margins levelled off far short of what their gaps promised."""
    flat: Tensor
    """The samples whose scores did not respond to finite differences."""
    responsive: Tensor
    """The rows of a table whose margin responded to nearly every change of a single column."""
    undefined: Tensor
    """The samples for which the model returned NaN at some point."""
    full_effort: Tensor
    """The samples that meet every method, however safe they look."""
    first_target: Tensor
    """The target on which a sample's surrogate gradients are compared, or -1 before the first."""
    restart_margin: Tensor
    """The highest margin that any restart has reached."""
    has_gradient: bool = True
    """Whether autograd reaches the model's input at all."""
    unsolved: str | None = None
    """Why the exact solver left samples of a model that it recognised."""
    subset: Tensor | None = None
    """``[samples, needed]``: the best set of targets, for a goal that needs several at once."""
    places: Tensor | None = None
    """``[samples, count]``: where a patch has done best, once all places have been tried."""
    distances: DistanceRecord | None = None
    obstacles: list[Obstacle] = field(default_factory=list)
    """The kinds of operation in the model for which a surrogate gradient exists."""
    has_working_surrogate: bool = False
    """Whether a relaxed model has been shown to see through the model's discrete steps."""
    guided: dict[str, GuidedRecord] = field(default_factory=dict)
    methods: dict[str, MethodRecord] = field(default_factory=dict)
    audit: AuditRecord | None = None
    finished: list[str] = field(default_factory=list)
    """The stages that have ended, which a resumed run skips."""

    @classmethod
    def before_any_search(
        cls,
        traits: ProblemTraits,
        seeds: Tensor,
        candidates: Tensor,
        unbroken: Tensor,
        margin: Tensor,
    ) -> "Evidence":
        """Return the evidence about samples of which only the clean ``margin`` is known."""
        unknown = torch.full_like(candidates, torch.nan, dtype=torch.float32)
        linear = LinearRecord(
            margin=unknown.clone(),
            gap=unknown.clone(),
            clean=unknown.clone(),
            moved=unknown[..., None].repeat(1, 1, 2),
            forecast=unknown[..., None].repeat(1, 1, 2),
            steepness=unknown.clone(),
        )
        return cls(
            traits=traits,
            seeds=seeds,
            candidates=candidates,
            unbroken=unbroken & candidates.any(1),
            clean_margin=margin.clone(),
            margin=margin.clone(),
            reached=torch.full_like(unknown, -torch.inf),
            promised=unknown,
            linear=linear,
            attacked=torch.zeros_like(candidates),
            no_gradient=torch.zeros_like(unbroken),
            gradient_mismatch=torch.zeros_like(unbroken),
            plateau=torch.zeros_like(unbroken),
            flat=torch.zeros_like(unbroken),
            responsive=torch.zeros_like(unbroken),
            undefined=torch.zeros_like(unbroken),
            full_effort=torch.zeros_like(unbroken),
            first_target=torch.full_like(seeds, -1),
            restart_margin=margin.clone(),
        )

    @property
    def suspect(self) -> Tensor:
        """The samples whose gradient cannot be believed. Where a third are such, all count."""
        own = self.no_gradient | self.gradient_mismatch
        tested = self.no_gradient | ~self.linear.gap.isnan().all(1)
        return own | (own.sum() > tested.sum() / 3)

    @property
    def unchecked_or_suspect(self) -> Tensor:
        """The suspect samples, or all if the gradients' forecasts allow no test."""
        return self.suspect | (not self.traits.tests_forecasts)

    @property
    def estimate(self) -> Tensor:
        """Each target's margin at the best point that is known, or that a sound gap promises."""
        return self.reached.fmax(self.promised.masked_fill(self.suspect[:, None], torch.nan))

    @property
    def best_estimate(self) -> Tensor:
        """Each sample's highest estimate. Its negative is the sample's shortfall."""
        if self.traits.needed > 1:
            return self.margin
        return self.estimate.amax(1).fmax(self.margin)

    @property
    def unmoved(self) -> Tensor:
        """The samples whose scores no search has changed."""
        return self.flat & (self.margin == self.clean_margin) & ~self.responsive

    def of(self, method: str) -> MethodRecord:
        """Return the record of a method, which is empty until it has run."""
        if method not in self.methods:
            self.methods[method] = MethodRecord(
                gains=self.margin.new_empty(0, len(self.margin)),
                aimed=torch.zeros_like(self.candidates),
                no_gradient=torch.zeros_like(self.unbroken),
            )
        return self.methods[method]

    def ranked(self, values: Tensor, count: int) -> Tensor:
        """Return each sample's ``count`` targets with the highest ``values``, the best first.

        NaN ranks last. A sample with fewer candidates than the others repeats its best.
        """
        values = values.nan_to_num(-torch.inf).clamp_min(torch.finfo(values.dtype).min)
        values = values.masked_fill(~self.candidates, -torch.inf)
        count = min(count, int(self.candidates.sum(1).max()))
        order = values.argsort(dim=1, descending=True, stable=True)[:, :count]
        return order.where(self.candidates.gather(1, order), order[:, :1])

    def mask_of(self, targets: Tensor) -> Tensor:
        """Return the ``[samples, K]`` mask of some ``[samples, count]`` targets."""
        return torch.zeros_like(self.candidates).scatter(1, targets, True)

    def closest(self, among: Tensor, count: int) -> Tensor:
        """Return a mask of the ``count`` unbroken samples of ``among`` that lack the least."""
        return highest_among(self.best_estimate, among & self.unbroken, count)

    def seeds_for(self, samples: Tensor, *keys: Tensor | int) -> Tensor:
        """Return a seed for each of the ``samples`` that is unrelated to those for other keys."""
        seeds = self.seeds[samples]
        for key in keys:
            seeds = derive(seeds, key)
        return seeds

    def add_margins(self, samples: Tensor, margins: Tensor, undefined: Tensor) -> None:
        """Record what any job reports: its ``[K]`` highest margins, and whether it met NaN."""
        rows = samples[:, None].expand_as(margins)
        self.reached.scatter_reduce_(0, rows, margins.float(), "amax")
        self.undefined[samples[undefined]] = True


def highest_among(values: Tensor, among: Tensor, count: int) -> Tensor:
    """Return a mask of the ``count`` samples of ``among`` with the highest ``values``."""
    order = values.argsort(descending=True, stable=True)
    return torch.zeros_like(among).index_fill(0, order[among[order]][: max(count, 0)], True)
