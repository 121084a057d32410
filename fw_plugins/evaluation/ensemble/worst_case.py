"""The search for each sample's worst case: its highest margin, and not just a positive one.

The ensemble spends only where a verdict could change. Where the margin itself is the figure, as the
share of wrong pixels or the size of an error is, every gain counts. So every sample gets one long
ascent. Each other method is tried on a few samples, and goes to all if it adds to their gain.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins import bpda
from fw_plugins.core.rows import indices
from fw_plugins.core.step_rules import Constant, Linear
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.methods import ascent
from fw_plugins.evaluation.ensemble.plan import Plan, WorstCaseBudget
from fw_plugins.evaluation.ensemble.policy import BatchAttack, attack_in_batches
from fw_plugins.evaluation.ensemble.schedule import Method, Run, schedule
from fw_plugins.evaluation.ensemble.stage import Stage
from fw_plugins.evaluation.ensemble.surrogates import ENTRIES, find_obstacles
from fw_plugins.evaluation.ensemble.targets import linearize
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.models.model import Model, Obstacle
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.random_search import Square
from fw_plugins.search.reallocation import Reallocation
from fw_plugins.search.search import Jobs, Search, Start
from fw_plugins.tasks.base import Task, WorstCaseObjectives

STAGE = "worst case"
TRIAL, FULL = 0, 1


@dataclass(frozen=True, kw_only=True, eq=False)
class GainMethod(Method):
    """A method for which every gain counts. Its first round is a trial, and its second is full."""

    start: Start = "clean"
    aims_at_all: bool = False
    """Whether its full round goes to every likely target, whatever its margin."""
    spreads_to: Tensor
    """The samples that get the full round."""

    def kinds_of_sample(self, evidence: Evidence) -> list[Tensor]:
        return [evidence.no_gradient, ~evidence.no_gradient]

    def worthwhile(self, evidence: Evidence, plan: Plan) -> list[Tensor]:
        return [torch.zeros_like(self.spreads_to), self.spreads_to]

    def tables(self, evidence: Evidence, plan: Plan, number: int, wanted: Tensor) -> list[Jobs]:
        linear, record = evidence.linear, evidence.of(self.name)
        ranked = evidence.ranked(evidence.reached.fmax(linear.margin + linear.gap), plan.targets)
        samples, targets = indices(wanted), ranked[wanted]
        if self.has_gradient:
            chosen = evidence.mask_of(ranked[:, :1])
            if number == FULL:
                # The best target has shown what share of its gap a sample really gains.
                share = (
                    ((evidence.reached - linear.margin) / linear.gap).nan_to_num(0, 0, 0).amax(1)
                )
                could_gain = plan.forecast_headroom * share.clamp_min(1)[:, None] * linear.gap
                could_win = linear.margin + could_gain > evidence.margin[:, None]
                chosen |= evidence.mask_of(ranked) & (
                    could_win | evidence.suspect[:, None] | self.aims_at_all
                )
            if self.required_for is not None:  # then its first round was a full one already
                chosen &= ~record.aimed & ~record.no_gradient[:, None]
            samples, targets = (chosen & wanted[:, None]).nonzero().unbind(1)
        seeds = evidence.seeds_for(samples, number)
        return [Jobs.of(self.searches[number], self.start, samples, seeds, targets)]

    def gains(self, evidence: Evidence, run: Run, before: Tensor) -> Tensor:
        record, samples = evidence.of(self.name), run.jobs.sample
        if self.has_gradient:
            record.aimed[samples, run.jobs.target[:, 0]] = True
            record.no_gradient[samples] = True
            if run.outcome is not None:
                record.no_gradient[samples[~run.outcome.measures.no_gradient]] = False
        if self.required_for is not None and run.number == TRIAL:
            evidence.no_gradient |= record.no_gradient
            evidence.has_gradient &= run.outcome is not None
        return super().gains(evidence, run, before)


@dataclass(frozen=True)
class WorstCase:
    """The policy that raises every sample's margin as far as it can.

    Attributes:
        objectives: What the task says to maximise.
        is_long: Whether a figure depends on a long search, and not only a metric on a short one.
        is_blind: Whether the margins only guide, so that none says how close a sample is.
        model: The model, which holds the user's surrogate.
        outside: Further attacks, each with its stage's name.
    """

    objectives: WorstCaseObjectives
    is_long: bool
    is_blind: bool
    model: Model
    outside: Sequence[tuple[str, BatchAttack]] = ()

    @classmethod
    def of(
        cls, task: Task, model: Model, outside: Sequence[tuple[str, BatchAttack]]
    ) -> "WorstCase":
        """Return the policy for a task. Before a short search, the ensemble has run ``outside``."""
        is_blind = not task.margin_decides
        is_long = task.is_graded or is_blind
        objectives = task.worst_case_objectives(model)
        return cls(objectives, is_long, is_blind, model, outside if is_long else ())

    def __call__(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Attack one chunk. Started again on saved evidence, it goes on where it was."""
        if not evidence.unbroken.any():
            return
        if evidence.candidates.shape[1] > 1:
            yield from linearize(evidence, plan, every_target=True)
        yield from schedule(evidence, plan, self._plain_methods)
        yield from find_obstacles(evidence, plan)
        yield from schedule(evidence, plan, self._further_methods)
        for number, (name, attack) in enumerate(self.outside):
            yield from attack_in_batches(evidence, f"outside {number}", name, attack)

    def _budget(self, plan: Plan) -> WorstCaseBudget:
        return plan.for_figures if self.is_long else plan.for_metrics

    def _ascent(
        self, evidence: Evidence, plan: Plan, steps: int, kinds: frozenset[Obstacle] = frozenset()
    ) -> FrankWolfe:
        objective, plan = self.objectives.ascent, replace(plan, momentum=self.objectives.momentum)
        return ascent(evidence.traits, plan, steps, objective=objective, surrogates=kinds)

    def _plain_methods(self, evidence: Evidence, plan: Plan) -> Iterator[list[Method]]:
        """Ascend each sample's most promising margin, and then those that could still beat it."""
        every, search = (
            torch.ones_like(evidence.unbroken),
            self._ascent(evidence, plan, self._budget(plan).steps),
        )
        options: dict[str, Any] = {"aims_at_all": self.is_blind}
        yield _method(evidence, "plain", STAGE, search, every, required_for=every, **options)
        if self.is_blind and not evidence.traits.is_sparse:  # nothing says which pace suits it
            slow = replace(search, rule=Linear(plan.long_step_size), momentum=plan.long_momentum)
            yield _method(evidence, "slow", STAGE, slow, every, **options)
        if evidence.traits.is_sparse:  # the ascent's last steps are too short to reach a vertex
            search = FrankWolfe(steps=2, objective=self.objectives.ascent)
            yield _method(evidence, "vertex", STAGE, search, every, start="best")

    def _further_methods(self, evidence: Evidence, plan: Plan) -> Iterator[list[Method]]:
        """Yield each kind of surrogate on top of those that have paid, and then all the rest."""
        budget, every = self._budget(plan), torch.ones_like(evidence.unbroken)
        present, kept = frozenset(evidence.obstacles), frozenset[Obstacle]()
        for entry in (entry for entry in ENTRIES if entry.kinds & present):
            kinds, record = kept | (present & (entry.kinds | entry.needs)), evidence.of(entry.name)
            trial, full = (
                self._ascent(evidence, plan, steps, kinds)
                for steps in (budget.trial_steps, budget.steps)
            )
            pays = _pays(evidence, entry.name, budget.telling_gain)
            yield _method(
                evidence, entry.name, "surrogate gradient", full, every & pays, trial, budget.tried
            )
            # Two masks in a row hide the gradient until both are lifted.
            if record.has_run(FULL).any() or record.no_gradient.any():
                kept = kinds
        plain = self._ascent(evidence, plan, budget.steps, kept)
        if self.model.surrogate is not None:
            guide = bpda.Guide(self.model.surrogate, self.model, frozenset(), None)
            settings = {
                name: getattr(plain, name) for name in ("steps", "rule", "objective", "momentum")
            }
            yield _method(
                evidence,
                "guide",
                "relaxed model",
                bpda.RelaxedFrankWolfe(guide=guide, **settings),
                every,
            )
        shared = self.objectives.under_budget
        if shared is not None and evidence.traits.is_sparse and not evidence.traits.counts_pixels:
            for size in plan.reallocation_sizes:
                options: dict[str, Any] = {"momentum": plain.momentum, "surrogates": kept}
                search = Reallocation(
                    steps=plain.steps, rule=Linear(size), objective=shared, **options
                )
                yield _method(evidence, f"reallocation {size}", STAGE, search, every)
        if (jumps := self.objectives.jumps) is not None:
            steps, rule = self.objectives.jump_count, Constant(1.0)
            jumping = FrankWolfe(steps=steps, rule=rule, objective=jumps, surrogates=kept)
            yield _method(evidence, "jumps", STAGE, jumping, every, start="best")
        # Random search tests the gradients, and takes over where they have failed.
        square, brief = (
            Square(steps=budget.squares[0], width=budget.squares[1]),
            Square(steps=plan.squares[0][0], width=plan.squares[0][1]),
        )
        yield _method(
            evidence, "square", "square search", square, ~every, brief, budget.tried, start="best"
        )
        unguided = _unguided(evidence, plan) | evidence.of("differences").has_run(FULL)
        differences = FiniteDifferences.over(torch.Size(evidence.traits.shape), budget.blocks)
        yield _method(
            evidence, "differences", "finite differences", differences, unguided, start="best"
        )
        yield _method(evidence, "square", "square search", square, unguided, start="best")

    def count_findings(self, evidence: Evidence, plan: Plan) -> Counter[FindingKind]:
        """Return each kind of finding, with the number of samples that it concerns."""
        found: Counter[FindingKind] = Counter()
        missing = "zero gradient" if evidence.has_gradient else "no gradient"
        found[missing] = int(evidence.no_gradient.sum())
        for entry in ENTRIES:
            if entry.lifts_mask and _pays(evidence, entry.name, plan.unmasking_gain):
                for kind in entry.kinds & frozenset(evidence.obstacles):
                    found[kind] = int(evidence.of(entry.name).has_run(FULL).sum())
        unguided = evidence.of("differences").has_run(FULL)
        found["unguided"] = int((unguided & evidence.unbroken).sum())
        found["undefined"] = int((evidence.undefined & evidence.unbroken).sum())
        return +found


def _method(
    evidence: Evidence,
    name: str,
    stage: str,
    search: Search[Any],
    spreads_to: Tensor,
    trial: Search[Any] | None = None,
    trial_size: int = 0,
    **options: Any,
) -> list[Method]:
    """Return a group of one method, whose full round runs ``search``."""
    method = GainMethod(
        name=name,
        stage=stage,
        searches=[trial or search, search],
        applies=torch.ones_like(evidence.unbroken),
        trial_size=trial_size,
        spreads_to=spreads_to,
        **options,
    )
    return [method]


def _pays(evidence: Evidence, name: str, share: float) -> bool:
    """Return whether a method's trial brought more than a share of all that its samples gained."""
    record = evidence.of(name)
    tried, gains = record.has_run(TRIAL), record.gain(TRIAL)
    gained = (evidence.margin - evidence.clean_margin).nan_to_num(0, 0, 0)
    restores = (gains[evidence.no_gradient] > 0).any()
    return bool(restores or gains[tried].sum() > share * gained[tried].sum())


def _unguided(evidence: Evidence, plan: Plan) -> Tensor:
    """Return the samples that no gradient has served."""
    record = evidence.of("square")
    gained = (evidence.margin - evidence.clean_margin).nan_to_num(0, 0, 0)
    tried = record.has_run(TRIAL) & ~evidence.no_gradient
    if record.gain(TRIAL)[tried].sum() > plan.unmasking_gain * gained[tried].sum():
        return evidence.unbroken
    is_guided = ~evidence.no_gradient
    for name in (*(entry.name for entry in ENTRIES), "guide"):
        is_guided |= evidence.of(name).has_run(FULL) & ~evidence.of(name).no_gradient
    return evidence.unbroken & ~is_guided
