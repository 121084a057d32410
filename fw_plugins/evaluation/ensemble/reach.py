"""The ensemble's kind of method: it is worth a round on the samples within reach of its gains.

Breaks are too rare to sample, so a method is judged by its gain: how far it raises a margin beyond
what was known or promised.
"""

import zlib
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fw_plugins.core.random import uniform
from fw_plugins.core.rows import indices, select
from fw_plugins.evaluation.ensemble.estimates import (
    likely_targets,
    record_promises,
    slack,
    typical_gain,
)
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.plan import Plan, Restarts
from fw_plugins.evaluation.ensemble.schedule import Method, Run
from fw_plugins.models.model import Obstacle
from fw_plugins.search.finite_differences import DifferencesMeasures
from fw_plugins.search.search import SMOOTHING, Jobs, Start

# The shortfall at a margin of minus infinity, as the logarithm of a probability of 0 gives.
LARGEST_SHORTFALL = 1e6


@dataclass(frozen=True, kw_only=True, eq=False)
class MarginMethod(Method):
    """A method that raises margins to zero. It is tried on the closest calls."""

    audited_rounds: int = 1
    reach: Tensor | float
    """It goes to the samples that lack less than this many of its typical gains."""
    spreads: bool = True
    """It goes beyond its trial at all. Without that, it only waits for the next group."""
    has_targets: bool = True
    """Its jobs aim at targets. Otherwise they raise the goal's own loss."""
    continues: bool = False
    """It goes on from the best point. Otherwise it restarts, more often in each round."""
    carried: float | None = None
    """The share of a round's gain that the next expects, if not as the plan says for its kind."""
    prior: Tensor | None = None
    """The gain to expect of its first round, before that has run."""
    lasting_prior: Tensor | None = None
    """The same, where a first round without gain is no reason to give up."""
    pays: bool = False
    """Its first round has found much that the plain gradient did not promise."""
    finding: Literal["rough", "misleading gradient"] | None = "misleading gradient"
    """What it says about the model if it pays."""
    adds: frozenset[Obstacle] = frozenset()
    """The surrogates that it adds to those of the methods before it."""
    smoothing: float = SMOOTHING
    """The width at which its surrogates begin, in a job from the clean input or the best point."""
    restarts: Restarts | None = None
    """Its numbers of jobs for a sample, if not as the plan says for its kind."""
    tries_every_target: bool = False
    """Even its trial goes to every likely target, since the scores may misrank them."""
    aims_further: bool = True
    """After a sample's best target, it goes to the others in reach."""
    stops_by_gap: bool = True
    """Its gradient is in the scores' units, so a job may end once its gap is too small."""
    trusts_first_gap: bool = False
    """It skips the further targets that the plain gradient's gap puts far out of reach."""
    leaves_promise: bool = True
    """The gap of a job that ends early still says what its target could gain."""

    @property
    def aims_at_one(self) -> bool:
        """Whether each of its jobs goes all the way towards one target."""
        return self.has_gradient and self.has_targets and not self.continues

    def score(self, evidence: Evidence) -> Tensor:
        return evidence.best_estimate.clamp(-LARGEST_SHORTFALL, 0)

    def trial_order(self, evidence: Evidence) -> Tensor:
        return evidence.best_estimate

    def kinds_of_sample(self, evidence: Evidence) -> list[Tensor]:
        return [suspect := evidence.suspect, ~suspect]

    def reaches(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        """Return, for each round, the shortfall that each sample may hope to make up.

        That is a multiple of the typical gain. Gains are taken to have an exponential tail, so a
        round that costs twice as much is worth it over a reach that is shorter by a fixed amount.
        A gain far outside that tail is taken at its word, and once there are many gains, their
        largest says more than that assumption does.

        One price per pass for every method would be simpler, and misses breaks on rough models:

        - A method that goes on from the best point gains in jumps, after rounds that gain nothing,
          so it carries most of its hope on. A restart that gains nothing is nearly the last word.
        - The priors let a sample's own roughness speak for it. Without them, a hard sample that is
          evaluated alone has no neighbour whose gain would keep the method going.
        """
        record, expected = evidence.of(self.name), self.lasting_prior
        carried = plan.carried_continuing if self.continues else plan.carried_restarting
        carried = carried if self.carried is None else self.carried
        if expected is None:
            expected = torch.zeros_like(evidence.margin)
        found, is_lasting = [], expected > 0
        for number in range(len(self.searches)):
            gains = record.gain(number)
            expected = expected.fmax(typical_gain(evidence, gains))
            hoped = expected if number or self.prior is None else expected.fmax(self.prior)
            reach = self.reach * (1 - plan.reach_per_round * number) * hoped
            largest = gains.nan_to_num(0).max()
            if record.has_run(number).sum() >= plan.well_measured:
                cap = (plan.beyond_largest_gain * largest).expand_as(reach)
                reach = reach.minimum(cap).where(~is_lasting, reach)
            found.append(reach.clamp_min(largest))
            expected = carried * expected
        return found

    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        if not self.spreads:
            return [torch.zeros_like(evidence.unbroken)]
        record, score = evidence.of(self.name), self.score(evidence)
        found = []
        for number, reach in enumerate(self.reaches(evidence, plan)):
            has_run = record.has_run(number)
            is_due = (score > -reach) & (record.has_run(number - 1) if number else True)
            # The closest go first, in waves that double, since their gains may spare the others.
            wave = max(int(has_run.sum()), plan.well_measured)
            found.append(evidence.closest(is_due & ~has_run, wave))
        return found

    def further_targets(self, evidence: Evidence, plan: Plan) -> tuple[int, Tensor] | None:
        """They wait for each sample's best target, whose break would spare them."""
        aimed, required = evidence.of(self.name).aimed, torch.zeros_like(evidence.unbroken)
        is_open = aimed.any(1) & evidence.unbroken
        if not (
            self.aims_further and self.aims_at_one and evidence.traits.needed == 1 and is_open.any()
        ):
            return None
        if self.required_for is not None:
            required = self.required_for | evidence.full_effort
        reach = self.reaches(evidence, plan)[0][:, None]
        is_due = (evidence.estimate.clamp_min(-LARGEST_SHORTFALL) > -reach) | required[:, None]
        if self.trusts_first_gap:
            linear = evidence.linear
            is_far = linear.margin + _later_slack(evidence, plan)[:, None] * linear.gap < 0
            is_due &= ~is_far | evidence.suspect[:, None]
        targets = evidence.mask_of(likely_targets(evidence, plan))
        return 0, is_open[:, None] & targets & is_due & ~aimed

    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        restarts, allowed = self.restarts or plan.restarts, None
        is_trial = wanted.ndim == 1 and not evidence.of(self.name).has_run(0).any()
        if is_trial and self.tries_every_target and evidence.traits.needed == 1:
            wanted = wanted[:, None] & evidence.mask_of(likely_targets(evidence, plan))
        if wanted.ndim == 2:
            samples, targets = wanted.nonzero().unbind(1)
            turn = targets
            if self.stops_by_gap:
                allowed = _later_slack(evidence, plan)[samples]
        else:
            count = 1 if self.continues and not self.restarts else restarts.counts[number]
            samples = indices(wanted).repeat_interleave(count)
            turn = count + torch.arange(len(samples), device="cpu") % count
            targets = self._targets_by_turn(evidence, plan, number, samples, turn)
        seeds = evidence.seeds_for(samples, zlib.crc32(self.name.encode()), number, turn)
        start: Start = "best" if self.continues else "vertex" if number else "clean"
        jobs = Jobs.of(self.searches[number], start, samples, seeds, targets, allowed)
        if start != "vertex":
            jobs = replace(jobs, smoothing=torch.full_like(jobs.smoothing, self.smoothing))
            # Of several jobs that would go on from one point, half look for another basin.
            is_fresh = (turn % 2 == 0) & (self.continues and len(samples) > len(samples.unique()))
            fresh = replace(select(jobs, indices(is_fresh)), start="vertex")
            return [select(jobs, indices(~is_fresh)), fresh]
        least, most = restarts.smoothing  # no one width suits every model
        return [replace(jobs, smoothing=least * (most / least) ** uniform(seeds + 1, 1)[:, 0])]

    def _targets_by_turn(
        self, evidence: Evidence, plan: Plan, number: int, samples: Tensor, turn: Tensor
    ) -> Tensor:
        if not self.has_targets:
            return torch.full_like(samples, -1)
        ranked = likely_targets(evidence, plan)
        if not self.has_gradient:
            return ranked[samples]
        if evidence.subset is not None:
            return evidence.subset[samples]
        # Turns 1, 2, 3, 4, ... go to the targets ranked 0, 1, 0, 2, ...: each half as often.
        rank = (turn & -turn).log2().round().long() % ranked.shape[1] * (not self.continues)
        targets = ranked[samples, rank]
        if number == 0 and self.required_for is not None:
            # Surrogates are compared on one target, or a better target would pass for their gain.
            first = evidence.first_target[samples]
            return first.where(first >= 0, targets)
        return targets

    def gains(self, evidence: Evidence, run: Run, before: Tensor) -> Tensor:
        jobs, outcome, samples = run.jobs, run.outcome, run.jobs.sample
        if self.aims_at_one and jobs.start == "clean":
            self._note_aims(evidence, run)
        if outcome is None:
            return torch.zeros_like(before[samples])
        if isinstance(outcome.measures, DifferencesMeasures):
            evidence.flat[samples] = outcome.measures.flat
        margin, mark = outcome.margin.float(), before[samples]
        if (
            evidence.traits.draws > 1
        ):  # a job's best is its luckiest draw, so the verifier must agree
            margin = margin.minimum(evidence.margin[samples])
        if not self.continues:  # restarts that ran side by side share one gain
            mark = mark.maximum(evidence.restart_margin[samples].clamp_max(0))
            evidence.restart_margin.scatter_reduce_(0, samples, margin, "amax")
        # A job stops at a break, short of what it could gain, so a break counts double.
        return (margin - mark).where(~outcome.fooled, -2 * mark)

    def _note_aims(self, evidence: Evidence, run: Run) -> None:
        record, jobs, outcome = evidence.of(self.name), run.jobs, run.outcome
        record.aimed[jobs.sample, jobs.target[:, 0]] = True
        blind = jobs.sample if outcome is None else jobs.sample[outcome.measures.no_gradient]
        record.no_gradient[blind] = True
        if self.required_for is not None and run.wanted.ndim == 1 and not self.tries_every_target:
            evidence.first_target[jobs.sample] = jobs.target[:, 0]
        if outcome is not None and self.leaves_promise and evidence.traits.needed == 1:
            record_promises(evidence, jobs, outcome)


def _later_slack(evidence: Evidence, plan: Plan) -> Tensor:
    return slack(evidence, plan).clamp_min(plan.later_slack)
