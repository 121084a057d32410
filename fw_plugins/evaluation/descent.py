"""After the ensemble at the largest radius: how much nearer each sample's example can come.

Two kinds of sweep take turns, each with a radius per sample. The radius search shortens the
examples. Then the ensemble attacks below them, and whatever falls there is shortened again. So
where the search has no gradient, or a bad one, the ensemble does its work.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fw_plugins.core.random import derive
from fw_plugins.core.regions import NORM_TOLERANCE
from fw_plugins.core.rows import indices, mapped, select
from fw_plugins.evaluation.group import Group
from fw_plugins.evaluation.known import Known, Round, highest
from fw_plugins.evaluation.radii import TOLERANCE, Radii
from fw_plugins.evaluation.result import Cost, Evaluation, add_costs
from fw_plugins.evaluation.shortening import SEARCHES, STAGE, smoothing_pays
from fw_plugins.evaluation.stages.doubts import doubts
from fw_plugins.problem.verifier import Verifier

LARGEST, BELOW, DONE = "largest", "below", "done"
# Before its polish, a distance may be too large by this share.
ROUGH_ERROR = 0.12
# The radius search is trusted up to this multiple of the worst error that it has been caught in.
HEADROOM = 1.5
# The state with a row per sample.
COLUMNS = ("active", "reach", "held", "falls", "errors", "doubted")


class Descent(Group):
    earlier: Evaluation | None = None
    """A stored result for the first samples, or all. Its examples are taken over."""
    trusts_earlier = False
    """So are the radii that its samples withstood, unless the effort has grown."""

    def __init__(self, *arguments: Any, below: Radii, is_reference: bool) -> None:
        super().__init__(*arguments)
        self.below, self.sweep, self.sweeps = below, LARGEST, 0
        self.is_reference = is_reference
        """AutoAttack follows the ensemble: on every sample, and at one radius at a time."""
        self.is_rough = self.model.randomised
        """Smoothing helps the search, or the gradient is suspect or noisy."""
        self._ensemble = self.stages, self.plan
        self.active = torch.ones_like(self._seeds, dtype=torch.bool)
        self.reach = torch.zeros_like(self._seeds, dtype=torch.float64)
        """Each active sample's radius in this sweep."""
        self.held = self.reach.clone()
        """The largest radius at which the ensemble has failed."""
        self.falls = torch.zeros_like(self._seeds)
        """How often the ensemble has outdone the radius search."""
        self.doubted = self.active & (self.model.randomised or is_reference)
        """The radius search is not taken at its word."""
        self.errors = self.reach.clone()
        """The share by which the radius at which it first fell lay below the search's example."""

    def _begin(self) -> None:
        super()._begin()
        self.nearest = self.best
        if (old := self.earlier) is None:
            return
        rows, fooled = self.problem.samples[: len(old)], (~old.robust).float()
        columns = old.margin, old.distance, old.adversarial_prediction, self.best.undefined[rows]
        _take(self.best, rows, Verifier(old.adversarial.to(self.best.examples), fooled, *columns))
        self.prediction[rows], self.withstood[rows] = old.prediction, -(~old.correct).long()
        self.broken_by[: len(old)] = old.broken_by
        self.costs = add_costs([old.stages, self.costs])
        if self.trusts_earlier:
            self.held[rows] = self.held.new_tensor([0, *old.radii])[old.withstood.clamp_min(0)]
            self.active = self.held < self.domain.eps.max()
            self.audits = old.audits if old.radii[-1] == float(self.domain.eps.max()) else ()
        self.known = self._updated(self.known)

    @property
    def is_done(self) -> bool:
        return self.sweep == DONE

    @property
    def survivors(self) -> Tensor:
        return super().survivors if self.sweep == LARGEST else ~self.nearest.success

    def share_done(self, of_radius: float) -> float:
        if not (self.below.is_exact or self.below.count_below(self.held + torch.inf).any()):
            return super().share_done(of_radius)
        return 1 - 0.7**self.sweeps * (1 - 0.3 * of_radius)  # no one knows how many will follow

    @property
    def _fell(self) -> Tensor:
        """The least radius within which the verifier would admit each example."""
        distance = self.nearest.distance.double() - self.domain.space.slack
        return (distance / (1 + 1.1 * NORM_TOLERANCE)).where(self.nearest.success, torch.inf)

    @property
    def _is_searched(self) -> Tensor:
        return torch.tensor([stage == STAGE for stage in self.broken_by], device="cpu")

    def _next(self) -> list[Round]:
        found = super()._next()
        return [replace(one, stage=STAGE) for one in found] if self.sweep in SEARCHES else found

    def _offer(self, samples: Tensor, points: Tensor) -> None:
        if self.sweep not in SEARCHES:
            return super()._offer(samples, points)
        found = Verifier.empty(self.problem)
        found.verify(self.model, self.problem, samples, points)
        for sample in self._keep_nearer(found).tolist():
            self.broken_by[sample] = STAGE
            self.reach[sample] = self.nearest.distance[sample]
        return self._enter()

    def _updated(self, known: Known) -> Known:
        known = known.after(self.best)
        return replace(known, standing=self.active & (known.standing | (self.sweep in SEARCHES)))

    def _keep_nearer(self, found: Verifier) -> Tensor:
        kept = self.nearest
        rows = indices(found.success & (~kept.success | (found.distance < kept.distance)))
        _take(kept, rows, select(found, rows))
        self.withstood[rows] = 0
        self.held = self.held.where(self.held < self._fell, 0.0)
        return rows

    def _end_sweep(self) -> None:
        """A sweep has ended."""
        if self.sweep == LARGEST:
            super()._end_sweep()
            if self.norms_done < len(self.domains):
                return
            if self.earlier is not None:
                self.doubts |= self.earlier.doubts
        elif self.sweep == BELOW:
            self._learn_below()
        self.doubted = self.doubted | self.known.suspect
        self._begin_sweep(*self._following())

    def _following(self) -> tuple[str, Tensor]:
        """The next sweep, and each sample's radius in it, or 0."""
        kept, fell, is_exact = self.nearest, self._fell, self.below.is_exact
        is_open = (self.below.highest(fell) > self.held) & kept.success
        share = 1 - self.below.highest(fell) / fell
        if self.problem.goal.is_joint:  # the radius search follows one condition alone
            return BELOW, self.below.next(fell, self.held, self.falls).where(is_open, 0.0)
        if self.sweep in (LARGEST, "from clean"):
            # In the widest ball the ensemble may miss what lies near, so its survivors come too.
            largest = self.domain.eps.flatten(1).amax(1).cpu().double()
            reach = kept.distance.double().where(kept.success, largest) * (is_open | is_exact)
            return "from clean" if self.sweep == LARGEST else "by target", reach
        # One error may be a freak, and only draws a further sample. Two are a habit.
        error = HEADROOM * float(pad(self.errors, (0, 1)).topk(2).values[1])
        self.is_rough |= smoothing_pays(self.known) or bool(self.known.suspect.all())
        trusted = max(TOLERANCE, error)
        if self.sweep == "by target":
            self.doubted = self.doubted | ~self._is_searched | (self.is_rough and not is_exact)
        # The search needs every draw to agree, and so cannot better what a majority has accepted.
        if self.sweep == "by target" or (self.sweep == BELOW and not self.model.randomised):
            is_new = self.active & self.best.success & is_open
            if (wanted := is_new & ((self.falls > 0) | (share < trusted + ROUGH_ERROR))).any():
                return "from example", kept.distance.double() * wanted
        if self.sweep == "from example":
            wanted = self.active & is_open & (share < trusted + ROUGH_ERROR / 2)
            if wanted.any():
                return "polish", kept.distance.double() * wanted
        is_close = torch.full_like(is_open, error > 0) if is_exact else share < trusted
        is_due = is_open & (self.doubted | is_close | self._drawn())
        radius = self.below.next(fell, self.held, self.falls).where(is_due, 0.0)
        return BELOW, radius * (radius == radius.max()) if self.is_reference else radius

    def _drawn(self) -> Tensor:
        fallen, plan = self.nearest.success & (self.withstood >= 0), self._ensemble[1]
        count = max(plan.audited, math.ceil(plan.audited_share * int(fallen.sum())))
        return highest(derive(self._seeds, -5), fallen, count * (1 + bool(self.errors.any())))

    def _learn_below(self) -> None:
        fallen = self.active & self.best.success
        self.doubts |= doubts(self.known, self.plan)
        self.held = self.reach.where((self.reach > 0) & ~fallen, self.held)
        self.errors = (1 - self.reach / self._fell).where(fallen & (self.falls == 0), self.errors)
        self.falls, self.doubted = self.falls + fallen, self.doubted | fallen
        self._keep_nearer(self.best)

    def _begin_sweep(self, sweep: str, reach: Tensor) -> None:
        self.sweep, self.reach, self.sweeps = sweep, reach, self.sweeps + 1
        self.best, self.active = self.nearest, reach > 0
        if not self.active.any():
            self.sweep = DONE
            return
        self._enter()
        if sweep == BELOW:
            self._start_below()
        fresh = Known.at_first(self.model, self.problem, self.best, self._seeds)
        if sweep == "by target":  # the example's own class is left to the later searches
            own = one_hot(self.nearest.prediction, self.model.classes).bool()
            fresh = fresh.with_table(sweep, own & self._is_searched[:, None])
        self.known = self._updated(replace(fresh, clean_margin=self.known.clean_margin))

    def _start_below(self) -> None:
        """From the nearest example, pulled inside."""
        region = self.problem.near.region
        self.active &= (region.lower < region.upper).any(1).cpu()  # not with less than one level
        margin, samples = self.known.clean_margin.clone(), indices(self.active)
        points = self.nearest.points(select(self.problem, samples), samples)
        self.best = replace(Verifier.empty(self.problem), margin=margin)
        with self._booked(STAGE):
            self.best.verify(self.model, self.problem, samples, points)

    def _enter(self) -> None:
        """Set up what follows from ``sweep`` and ``reach``."""
        near, (stages, plan) = self.problem.near, self._ensemble
        eps = self.reach[:, None].to(near.clean.dtype).to(near.clean.device)
        self.problem = replace(self.problem, near=near.space.around(near.clean, eps, near.mask))
        self.stages = SEARCHES.get(self.sweep, stages)
        self.plan = plan
        if self.sweep == BELOW:  # where every call is close, and so any gain would seem telling
            self.plan = replace(plan, telling_deficit=torch.inf)
            if plan.audited_share < 1:  # its sample bounds only the figure at the largest radius
                self.plan = replace(self.plan, audited=0, audited_share=0.0)
                if self.below.is_exact or not self.is_rough:  # Square must earn its rounds
                    self.plan = replace(self.plan, carried_roughness=0.0)

    def state(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("sweep", "sweeps", "is_rough", *COLUMNS)}
        own |= {"nearest": vars(self.nearest)}
        return super().state() | own

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for name in ("sweep", "sweeps", "is_rough", *COLUMNS):
            setattr(self, name, state[name])
        self.nearest = self.best
        if self.sweep == BELOW:
            examples = state["nearest"]["examples"].to(self.model.device)
            self.nearest = Verifier(**state["nearest"] | {"examples": examples})
        if self.sweep != LARGEST:
            self._enter()

    def result(self, radii: tuple[float, ...]) -> Evaluation:
        kept, device, broken = self.nearest, self.chunk.x.device, Counter(self.broken_by)
        withstood = self.withstood + self.below.count_below(self._fell) * (self.withstood >= 0)
        stages = add_costs([self.costs, {name: Cost() for name in broken if name}])
        examples, old = kept.examples.to(device), self.earlier
        if self.below.is_exact:  # a closest call from that far away is of no use
            rows = indices(~kept.success).to(device)
            examples = examples.index_copy(0, rows, self.chunk.x[rows])
        return replace(
            super().result(radii),
            withstood=withstood.to(device),
            adversarial=examples,
            adversarial_prediction=kept.prediction.to(device),
            margin=kept.margin.to(device),
            distance=kept.distance.to(device),
            stages={name: replace(cost, broken=broken[name]) for name, cost in stages.items()},
            held_against=old.held_against if old is not None and len(old) == len(examples) else {},
        )


def _take(best: Verifier, rows: Tensor, source: Verifier) -> None:
    """``source`` has been verified."""
    mapped(lambda kept, new: kept.index_copy_(0, rows.to(kept.device), new), best, source)
