"""How a Frank-Wolfe job moves in the regions that limit which pixels change: L0 and the patch.

These sets are not convex. From vertex to vertex, the oracle keeps choosing the pixels with the
steepest gradient, and misses those that pay only once they have moved far. So a job has four parts:

1. It tries the vertex that the first gradient points at, which is the optimum of a linear model.
2. It takes Frank-Wolfe steps in the convex hull of a wider region, which shrinks to the threat's.
3. It tries the members that this suggests. L0 and the patch differ in how.
4. It refines the values of the best member, and leaves its choice of pixels as it is.

Only a member counts as an example. The parts take fixed shares of the steps, and have step sizes
and a momentum of their own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from fw_plugins.core.random import derive, uniform
from fw_plugins.core.regions import PatchRegion, PixelRegion
from fw_plugins.core.rows import copy_where
from fw_plugins.core.step_rules import per_job
from fw_plugins.problem.feasible_set import FeasibleBatch
from fw_plugins.search.search import State

# The shares of the steps in which the hull shrinks, and in which the best member is refined.
SHRINKING_SHARE, REFINING_SHARE = 0.4, 0.15
# The hull begins with this many times the pixels, or with this many windows.
WIDEST = 16.0
# At its first point, every pixel has moved about this share of the way to a bound.
FIRST_WEIGHT = 0.4
# A value that has less than this share of its range to go starts towards the other bound.
LEAST_ROOM = 0.2
MOMENTUM = 0.5
# The first step sizes in the hull, where it falls by half, and in the refinement, where to zero.
HULL_SIZE, REFINING_SIZE = 0.3, 0.6
# The most steps at one place, and the share of a place's gap that a visit on top of it takes away.
VISIT_STEPS, DISCOUNT = 3, 0.6


def unrounded(feasible: FeasibleBatch) -> FeasibleBatch:
    """Return the batch that turns any point within the bounds into inputs, as the hull needs."""
    return replace(feasible, region=cast(PixelRegion, feasible.region).everywhere())


def _region(jobs: State) -> PixelRegion:
    return cast(PixelRegion, jobs.feasible.region)


def _last_shrinking_step(jobs: State) -> Tensor:
    return 1 + (SHRINKING_SHARE * (jobs.steps - 1)).long()


def _first_refining_step(jobs: State) -> Tensor:
    return (jobs.steps - 2 - (REFINING_SHARE * jobs.steps).long()).clamp_min(1)


@dataclass(frozen=True)
class Mixture:
    """A point in the hull, with a row for each job.

    Attributes:
        point: A mixture of vertices.
        weights: ``[B, pixels]``: the share of those vertices that chose each pixel.
        direction: The running mean of the gradients, each scaled to the length 1.
    """

    point: Tensor
    weights: Tensor
    direction: Tensor

    @classmethod
    def empty(cls, jobs: State) -> "Mixture":
        """Return the mixtures of new jobs."""
        zeros = jobs.feasible.space.origin(len(jobs.point))
        return cls(zeros, zeros[:, : _region(jobs).pixel_count], zeros)

    def observe(self, gradient: Tensor) -> Tensor:
        """Mix in a gradient, and return it scaled. Lengths differ widely across the hull."""
        unit: Tensor = gradient / vector_norm(gradient, dim=1, keepdim=True)
        self.direction.lerp_(unit.nan_to_num_(0, 0, 0), 1 - MOMENTUM)
        return unit

    def step(self, region: PixelRegion, width: Tensor, size: Tensor) -> None:
        """Take a Frank-Wolfe step in a region that is ``[B, 1]`` times as wide as this one."""
        chosen = region.select_wider(region.scores(self.direction, self.point), width)
        self.point.lerp_(region.corner(self.direction, self.point) * region.by_value(chosen), size)
        self.weights.lerp_(chosen.to(size.dtype), size)

    def spread(self, jobs: State, chosen: Tensor) -> None:
        """Move all pixels of the chosen jobs a little. Many have no gradient until they move."""
        region = _region(jobs)
        corner = region.corner(self.direction, torch.zeros_like(self.point))
        has_room = corner.abs() > LEAST_ROOM * (region.upper - region.lower)
        corner = corner.where(has_room, region.random_corner(derive(jobs.seed, 1)))
        weights = FIRST_WEIGHT * (0.5 + uniform(derive(jobs.seed, 2), region.pixel_count))
        weights = weights.to(corner.dtype) * region.changed(corner)
        copy_where(chosen, corner * region.by_value(weights), self.point)
        copy_where(chosen, weights, self.weights)

    def rounded(self, region: PixelRegion) -> Tensor:
        """Return the vertex of a region on the pixels that weigh most."""
        return region.corner(self.point, self.point) * region.by_value(region.select(self.weights))


@dataclass(frozen=True)
class Leader:
    """The member that has done best for each job's own aim.

    Attributes:
        point: The member.
        gradient: The gradient there.
        merit: How well it did.
    """

    point: Tensor
    gradient: Tensor
    merit: Tensor

    def observe(self, jobs: State, gradient: Tensor, merit: Tensor, is_member: Tensor) -> None:
        """Keep each job's point if it leads. Any member beats zero, which has nothing to refine."""
        leads = (merit > self.merit) | ~self.point.any(1) | (jobs.step == 0)
        leads &= is_member & ~jobs.done
        copy_where(leads, jobs.point, self.point)
        copy_where(leads, gradient, self.gradient)
        copy_where(leads, merit, self.merit)

    def refined(self, jobs: State, gradient: Tensor) -> Tensor:
        """Return the next point of the fourth part. After the last step, that is the leader."""
        region, first, last = _region(jobs), _first_refining_step(jobs), jobs.steps - 1
        returns = (jobs.step <= first)[:, None]
        point = self.point.where(returns, jobs.point)
        corner = region.corner(self.gradient.where(returns, gradient), point)
        vertex = corner * region.by_value(region.select(region.changed(point).to(point.dtype)))
        size = REFINING_SIZE * ((last - jobs.step) / (last - first).clamp_min(1)).clamp(0, 1)
        point = point.lerp(vertex, size.to(point.dtype)[:, None])
        return self.point.where((jobs.step >= last)[:, None], point)


class Candidates(ABC):
    """The third part of a job."""

    @abstractmethod
    def following(
        self, jobs: State, hull: "Hull", gradient: Tensor, unit: Tensor, merit: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each job's next point, and whether it is a member. Every step calls this."""


@dataclass(frozen=True)
class Roundings(Candidates):
    """The third part in L0. Every second step rounds the mixture, which goes on moving."""

    def following(
        self, jobs: State, hull: "Hull", gradient: Tensor, unit: Tensor, merit: Tensor
    ) -> tuple[Tensor, Tensor]:
        rounds = (_first_refining_step(jobs) - jobs.step) % 2 == 1
        rounded = hull.mixture.rounded(_region(jobs))
        return rounded.where(rounds[:, None], hull.mixture.point), rounds


@dataclass(frozen=True)
class Visits(Candidates):
    """The third part for a patch: the mixture's own place, and then the others by their gaps.

    One gradient gives the gap of every place. At a fixed place the region is a box, and a visit
    ends as soon as its own gap shows that it cannot beat the leader.

    Attributes:
        survey: The sum of the gradients of the first two parts.
        discounts: ``[B, places]``: what earlier visits have left of each place's gap.
        place: The place of the visit at hand.
        age: The number of steps that it has had.
    """

    survey: Tensor
    discounts: Tensor
    place: Tensor
    age: Tensor

    def following(
        self, jobs: State, hull: "Hull", gradient: Tensor, unit: Tensor, merit: Tensor
    ) -> tuple[Tensor, Tensor]:
        region, mixture = cast(PatchRegion, _region(jobs)), hull.mixture
        is_first = jobs.step == _last_shrinking_step(jobs)
        is_visiting = jobs.step > _last_shrinking_step(jobs)
        self.survey.add_(unit * ~is_visiting[:, None])
        self.age.add_(is_visiting)

        window = region.window(self.place)
        move = region.corner(gradient, jobs.point) * region.by_value(window) - jobs.point
        is_beaten = merit + vecdot(move, gradient) <= hull.leader.merit
        leaves = is_visiting & (is_beaten | (self.age >= VISIT_STEPS))
        onwards = jobs.point + move * (2 / (2 + self.age))[:, None]

        place = self._next_place(region, window, leaves)
        fresh = region.corner(self.survey, mixture.point) * region.by_value(region.window(place))
        copy_where(leaves, place, self.place)
        copy_where(is_first, region.window_sums(mixture.weights).argmax(1), self.place)
        self.age.mul_(~leaves)
        point = fresh.where(leaves[:, None], onwards)
        return mixture.rounded(region).where(is_first[:, None], point), torch.ones_like(leaves)

    def _next_place(self, region: PatchRegion, window: Tensor, leaves: Tensor) -> Tensor:
        """Strike out the place that a job leaves, discount those that overlap it, and choose."""
        overlap = region.window_sums(window.to(self.discounts.dtype)).clamp_min(0)
        kept = 1 - DISCOUNT * overlap / window.sum(1, keepdim=True).clamp_min(1)
        kept = kept.scatter(1, self.place[:, None], 0.0)
        copy_where(leaves, self.discounts * kept, self.discounts)
        gaps = region.window_sums(region.gains(self.survey))
        return (gaps * self.discounts).where(gaps.isfinite(), -torch.inf).argmax(1)


@dataclass(frozen=True)
class Hull:
    """The course of Frank-Wolfe jobs through the four parts, with a row for each job.

    Attributes:
        is_member: The job's point is a member of the threat's region.
    """

    mixture: Mixture
    leader: Leader
    candidates: Candidates
    is_member: Tensor

    @classmethod
    def start(cls, jobs: State) -> "Hull":
        """Return the course of new jobs, whose region is a ``PixelRegion``."""
        mixture = Mixture.empty(jobs)
        leader = Leader(mixture.point, mixture.point, per_job(-torch.inf, jobs.point))
        candidates: Candidates = Roundings()
        if isinstance(jobs.feasible.region, PatchRegion):
            candidates = Visits(mixture.point, mixture.weights + 1, jobs.step, jobs.step)
        return cls(mixture, leader, candidates, ~jobs.done)

    def advance(self, jobs: State, gradient: Tensor, merit: Tensor) -> tuple[Tensor, Tensor]:
        """Move each running job to its next point.

        Args:
            jobs: Their state.
            gradient: The gradient at their points.
            merit: ``[B]``, by which members are compared.

        Returns:
            The size of the step in the hull, and the gap in the hull at the point that was left.
        """
        region, step, dtype = _region(jobs), jobs.step, gradient.dtype
        self.leader.observe(jobs, gradient, merit, self.is_member)
        unit = self.mixture.observe(gradient)
        width = WIDEST ** (1 - step / _last_shrinking_step(jobs)).clamp_min(0).to(dtype)[:, None]
        size = HULL_SIZE * (1 - step / jobs.steps / 2).to(dtype)
        self.mixture.step(region, width, size[:, None])
        self.mixture.spread(jobs, step == 1)
        gains = region.gains(gradient)
        gap = (gains * region.select_wider(gains, width)).sum(1) - vecdot(jobs.point, gradient)

        is_first, is_shrinking = step == 0, step < _last_shrinking_step(jobs)
        is_refining = step >= _first_refining_step(jobs)
        point, is_member = self.candidates.following(jobs, self, gradient, unit, merit)
        point = self.mixture.point.where(is_shrinking[:, None], point)
        point = self.leader.refined(jobs, gradient).where(is_refining[:, None], point)
        point = region.vertex(gradient, jobs.point).where(is_first[:, None], point)
        copy_where(~jobs.done, point, jobs.point)
        self.is_member.copy_(is_first | is_refining | (is_member & ~is_shrinking))
        return size, gap.clamp_min(0)
