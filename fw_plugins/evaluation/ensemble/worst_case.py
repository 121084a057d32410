"""The search for each sample's worst case: its highest margin, and not just a positive one.

The ensemble spends only where a verdict could change. Where the margin itself is the figure, as the
share of wrong pixels or the size of an error is, every gain counts. So every sample gets one long
ascent. Each other method is tried on a few samples, and goes to all if it adds to their gain.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins import bpda
from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices
from fw_plugins.core.step_rules import Constant
from fw_plugins.evaluation.ensemble.evidence import Evidence, highest_among
from fw_plugins.evaluation.ensemble.methods import ascent
from fw_plugins.evaluation.ensemble.plan import Effort, Plan
from fw_plugins.evaluation.ensemble.policy import BatchAttack, attack_in_batches
from fw_plugins.evaluation.ensemble.stage import Stage, call, run_jobs
from fw_plugins.evaluation.ensemble.surrogates import ENTRIES, find_obstacles
from fw_plugins.evaluation.ensemble.targets import linearize, measure_random_moves
from fw_plugins.evaluation.result.findings import FindingKind
from fw_plugins.models.model import Model, Obstacle
from fw_plugins.search.finite_differences import FiniteDifferences
from fw_plugins.search.frank_wolfe import FrankWolfe
from fw_plugins.search.random_search import Square
from fw_plugins.search.search import Jobs, Search, Start
from fw_plugins.tasks.base import Task, WorstCaseObjectives

STAGE = "worst case"
# A method whose trial adds this share to the gain so far shows that the plain gradient was masked.
UNMASKING_GAIN = 0.25
# A further target is attacked if it could win by outdoing its forecast by this factor.
HEADROOM = 1.25
# The key that sets the choice of the trials' samples apart from the searches' random numbers.
DRAW = -8
TRIAL, FULL = 0, 1


@dataclass(frozen=True)
class WorstCaseBudget:
    """What the search may spend.

    Attributes:
        steps: The length of an ascent.
        trial_steps: That of a trial.
        tried: The number of a chunk's samples on which each method is tried.
        squares: The steps of Square and its queries in each, where it pays.
        blocks: The number of finite differences, where no gradient serves.
        telling_gain: A method goes to all samples if its trial adds this share to the gain so far.
    """

    steps: int
    trial_steps: int
    tried: int
    squares: tuple[int, int]
    blocks: int
    telling_gain: float = 0.02


FOR_FIGURES: dict[Effort, WorstCaseBudget] = {
    "quick": WorstCaseBudget(20, 10, 1, (8, 16), 192),
    "standard": WorstCaseBudget(120, 25, 3, (32, 32), 3072),
    "thorough": WorstCaseBudget(300, 100, 16, (128, 32), 3072),
}
"""For a task whose accuracy is the worst case."""
FOR_METRICS: dict[Effort, WorstCaseBudget] = {
    "quick": WorstCaseBudget(3, 3, 1, (3, 16), 192, telling_gain=0.1),
    "standard": WorstCaseBudget(5, 5, 3, (8, 16), 192, telling_gain=0.1),
    "thorough": WorstCaseBudget(32, 16, 16, (32, 32), 3072),
}
"""For a task whose accuracy the ensemble has settled."""


@dataclass(frozen=True)
class WorstCase:
    """The policy that raises every sample's margin as far as it can.

    Attributes:
        objectives: What the task says to maximise.
        budget: What the policy may spend.
        outside: Further attacks, each with its stage's name.
    """

    objectives: WorstCaseObjectives
    budget: WorstCaseBudget
    outside: Sequence[tuple[str, BatchAttack]] = ()

    @classmethod
    def of(
        cls, task: Task, model: Model, effort: Effort, outside: Sequence[tuple[str, BatchAttack]]
    ) -> "WorstCase":
        """Return the policy for a task. Unless that is graded, the ensemble has run ``outside``."""
        objectives = task.worst_case_objectives(model)
        effort = "standard" if effort == "reference" else effort
        if task.is_graded:
            return cls(objectives, FOR_FIGURES[effort], outside)
        return cls(objectives, FOR_METRICS[effort])

    def __call__(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Attack one chunk. Started again on saved evidence, it goes on where it was."""
        if not evidence.unbroken.any():
            return
        yield from self._follow_plain_gradient(evidence, plan)
        yield from find_obstacles(evidence, plan)
        kinds = yield from self._follow_surrogates(evidence, plan)
        yield from self._follow_guide(evidence, plan)
        if (jumps := self.objectives.jumps) is not None:
            steps, rule = self.objectives.jump_count, Constant(1.0)
            search = FrankWolfe(steps=steps, rule=rule, objective=jumps, surrogates=kinds)
            yield from _run(evidence, plan, "jumps", STAGE, search, "best")
        yield from self._search_without_gradient(evidence, plan)
        for number, (name, attack) in enumerate(self.outside):
            yield from attack_in_batches(evidence, f"outside {number}", name, attack)

    def _ascent(
        self, evidence: Evidence, plan: Plan, steps: int, kinds: frozenset[Obstacle] = frozenset()
    ) -> FrankWolfe:
        objective, plan = self.objectives.ascent, replace(plan, momentum=self.objectives.momentum)
        return ascent(evidence.traits, plan, steps, objective=objective, surrogates=kinds)

    def _follow_plain_gradient(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Ascend each sample's most promising margin, and then those that could still beat it."""
        if evidence.candidates.shape[1] > 1:
            yield from measure_random_moves(evidence, plan)
            yield from linearize(evidence, plan, every_target=True)
        search = self._ascent(evidence, plan, self.budget.steps)
        yield from _run(evidence, plan, "plain", STAGE, search, "clean", TRIAL)
        evidence.no_gradient |= evidence.of("plain").no_gradient
        yield from _run(evidence, plan, "plain", STAGE, search, "clean")
        if evidence.traits.is_sparse:  # the ascent's last steps are too short to reach a vertex
            search = FrankWolfe(steps=2, objective=self.objectives.ascent)
            yield from _run(evidence, plan, "vertex", STAGE, search, "best")

    def _follow_surrogates(self, evidence: Evidence, plan: Plan) -> Stage[frozenset[Obstacle]]:
        """Try each kind of surrogate on top of those that have paid, and return all of those."""
        present, kept, stage = (
            frozenset(evidence.obstacles),
            frozenset[Obstacle](),
            "surrogate gradient",
        )
        for entry in ENTRIES:
            if not entry.kinds & present:
                continue
            name, kinds = entry.name, kept | (present & (entry.kinds | entry.needs))
            trial = self._ascent(evidence, plan, self.budget.trial_steps, kinds)
            yield from _run(evidence, plan, name, stage, trial, "clean", TRIAL, self._few(evidence))
            pays = _pays(evidence, name, self.budget.telling_gain)
            if pays or evidence.of(name).has_run(FULL).any():
                search = self._ascent(evidence, plan, self.budget.steps, kinds)
                yield from _run(evidence, plan, name, stage, search, "clean")
            # Two masks in a row hide the gradient until both are lifted.
            if evidence.of(name).has_run(FULL).any() or evidence.of(name).no_gradient.any():
                kept = kinds
        return kept

    def _follow_guide(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Ascend along the gradient of the user's surrogate model, if there is one."""
        if not evidence.traits.has_surrogate or evidence.of("guide").has_run(FULL).any():
            return
        model = yield from call("relaxed model", lambda model, problem, verifier: model)
        assert model.surrogate is not None
        plain = self._ascent(evidence, plan, self.budget.steps)
        search = bpda.RelaxedFrankWolfe(
            steps=plain.steps,
            rule=plain.rule,
            objective=plain.objective,
            momentum=plain.momentum,
            guide=bpda.Guide(model.surrogate, model, frozenset(), None),
        )
        yield from _run(evidence, plan, "guide", "relaxed model", search, "clean")

    def _search_without_gradient(self, evidence: Evidence, plan: Plan) -> Stage[None]:
        """Test the gradients against random search, and take over where they have failed."""
        trial = Square(steps=3, width=16)
        few = self._few(evidence)
        yield from _run(evidence, plan, "square", "square search", trial, "best", TRIAL, few)
        unguided = _unguided(evidence)
        differences = FiniteDifferences.over(torch.Size(evidence.traits.shape), self.budget.blocks)
        yield from _run(
            evidence, plan, "differences", "finite differences", differences, "best", FULL, unguided
        )
        steps, width = self.budget.squares
        search = Square(steps=steps, width=width)
        yield from _run(evidence, plan, "square", "square search", search, "best", FULL, unguided)

    def _few(self, evidence: Evidence) -> Tensor:
        """Return the samples for a trial: random ones, and some that had no gradient."""
        order, attacked = derive(evidence.seeds, DRAW), evidence.unbroken
        return highest_among(
            order, attacked & evidence.no_gradient, self.budget.tried
        ) | highest_among(order, attacked & ~evidence.no_gradient, self.budget.tried)

    def count_findings(self, evidence: Evidence) -> Counter[FindingKind]:
        """Return each kind of finding, with the number of samples that it concerns."""
        found: Counter[FindingKind] = Counter()
        found["zero gradient" if evidence.has_gradient else "no gradient"] = int(
            evidence.no_gradient.sum()
        )
        for entry in ENTRIES:
            if entry.lifts_mask and _pays(evidence, entry.name, UNMASKING_GAIN):
                for kind in entry.kinds & frozenset(evidence.obstacles):
                    found[kind] = int(evidence.of(entry.name).has_run(FULL).sum())
        found["unguided"] = int(
            (evidence.of("differences").has_run(FULL) & evidence.unbroken).sum()
        )
        found["undefined"] = int((evidence.undefined & evidence.unbroken).sum())
        return +found


def _run(
    evidence: Evidence,
    plan: Plan,
    name: str,
    stage: str,
    search: Search[Any],
    start: Start,
    number: int = FULL,
    among: Tensor | None = None,
) -> Stage[None]:
    """Run a method's trial or its full round, unless that has been done, and record the gains."""
    record = evidence.of(name)
    wanted = evidence.unbroken if among is None else evidence.unbroken & among
    if record.has_run(number).any() or not wanted.any():
        return
    samples, targets = _targets(evidence, plan, name, search, number, wanted)
    if len(samples) == 0:
        return
    before = evidence.margin.clone()
    seeds = evidence.seeds_for(samples, number)
    outcome = yield from run_jobs(stage, Jobs.of(search, start, samples, seeds, targets))
    record.add_gains(number, samples, (evidence.margin - before)[samples])
    if search.has_gradient:
        record.aimed[samples, targets] = True
        record.no_gradient[samples] = True
        if outcome is not None:
            record.no_gradient[samples[~outcome.measures.no_gradient]] = False
        evidence.has_gradient &= outcome is not None or name != "plain"


def _targets(
    evidence: Evidence, plan: Plan, name: str, search: Search[Any], number: int, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the sample and the target of each job."""
    linear = evidence.linear
    ranked = evidence.ranked(evidence.reached.fmax(linear.margin + linear.gap), plan.targets)
    if not search.has_gradient:
        return indices(wanted), ranked[wanted]
    chosen = evidence.mask_of(ranked[:, :1])
    if number == FULL:
        # The best target has shown what share of its gap a sample really gains.
        share = ((evidence.reached - linear.margin) / linear.gap).nan_to_num(0, 0, 0).amax(1)
        could_gain = HEADROOM * share.clamp_min(1)[:, None] * linear.gap
        could_win = linear.margin + could_gain > evidence.margin[:, None]
        chosen |= evidence.mask_of(ranked) & (could_win | evidence.suspect[:, None])
    if name == "plain":  # its trial is a full ascent
        chosen &= ~evidence.of(name).aimed & ~evidence.of(name).no_gradient[:, None]
    samples, targets = (chosen & wanted[:, None]).nonzero().unbind(1)
    return samples, targets


def _pays(evidence: Evidence, name: str, share: float) -> bool:
    """Return whether a method's trial brought more than a share of all that its samples gained."""
    record = evidence.of(name)
    tried, gains = record.has_run(TRIAL), record.gain(TRIAL)
    gained = (evidence.margin - evidence.clean_margin).nan_to_num(0, 0, 0)
    restores = (gains[evidence.no_gradient] > 0).any()
    return bool(restores or gains[tried].sum() > share * gained[tried].sum())


def _unguided(evidence: Evidence) -> Tensor:
    """Return the samples that no gradient has served."""
    record = evidence.of("square")
    gained = (evidence.margin - evidence.clean_margin).nan_to_num(0, 0, 0)
    tried = record.has_run(TRIAL) & ~evidence.no_gradient
    if record.gain(TRIAL)[tried].sum() > UNMASKING_GAIN * gained[tried].sum():
        return evidence.unbroken
    is_guided = ~evidence.no_gradient
    for name in (*(entry.name for entry in ENTRIES), "guide"):
        is_guided |= evidence.of(name).has_run(FULL) & ~evidence.of(name).no_gradient
    return evidence.unbroken & ~is_guided
