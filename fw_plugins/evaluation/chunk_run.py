"""One chunk's way through an evaluation, from its clean predictions to its result."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, mapped, select
from fw_plugins.core.transfers import upload
from fw_plugins.data.dataset import Chunk, counting_from
from fw_plugins.engine.jobs import Submission
from fw_plugins.evaluation.audit import audit_counts
from fw_plugins.evaluation.chunk_state import ChunkState, from_plain, to_plain
from fw_plugins.evaluation.costs import Cost, add_costs
from fw_plugins.evaluation.distances import (
    Policy,
    RadiusRecord,
    RadiusSearch,
    broken_at,
    search_radii,
)
from fw_plugins.evaluation.finding_counts import count_findings
from fw_plugins.evaluation.findings import FindingKind, broken_rule
from fw_plugins.evaluation.follow_up import FollowUp, FollowUpRecord
from fw_plugins.evaluation.plan import Effort, Plan, plan_for
from fw_plugins.evaluation.radii import Radii
from fw_plugins.evaluation.result import Evaluation
from fw_plugins.evaluation.sweep import Ledger, Sweep, Work, first_evidence
from fw_plugins.evaluation.worst_case import WorstCase
from fw_plugins.models.isolation import reseed
from fw_plugins.models.model import Model
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.verifier import Problem, Verifier
from fw_plugins.tasks import Task

# For the progress bar: the share of what is left of a sweep that one more round usually leaves.
LEFT_AFTER_ROUND = 0.85
# The search over radii usually takes about as long as this many sweeps.
RADIUS_SWEEPS = 4


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all the chunks of one evaluation share."""

    model: Model
    task: Task
    effort: Effort
    precision: torch.dtype | None
    ensemble: Policy
    worst_case: WorstCase
    seed: int
    radii: tuple[float, ...]
    """The radii that the result reports."""
    below: Radii | None
    """The radii of interest below the largest, if there are any."""
    one_radius_at_a_time: bool = False


class ChunkRun:
    """Takes one chunk through the ensemble under each norm, and then through the smaller radii.

    Attributes:
        chunk: The samples.
        submissions: The jobs that it waits for. The engine runs them beside those of other chunks.
        is_done: Whether it has no more work.
    """

    def __init__(self, chunk: Chunk, feasible_sets: Sequence[FeasibleSet], setup: Setup) -> None:
        self.chunk, self._feasible_sets, self._setup = chunk, feasible_sets, setup
        self.submissions: list[Submission] = []
        self.is_done = False
        self._state: ChunkState | None = None
        self._earlier: Evaluation | None = None
        self._trusts_earlier = False
        positions = torch.arange(chunk.first, chunk.first + len(chunk.x), device="cpu")
        run_seed = derive(torch.full_like(positions, int(setup.seed) % 2**32), 0)
        self._seeds = derive(run_seed, positions)
        self._work = self._evaluate()

    def advance(self) -> None:
        """Take in what the ``submissions`` have found, and replace them by the next."""
        submissions = next(self._work, None)
        self.submissions, self.is_done = submissions or [], submissions is None

    def repeat_round(self) -> None:
        """Drop the work since the last round ended, so that ``advance`` asks for it again."""
        self.submissions, self._work = [], self._evaluate()

    def _evaluate(self) -> Work[None]:
        if self._state is None:
            with counting_from(self.chunk.first):
                self._state = self._check_clean()
        while self._state.norms_done < len(self._feasible_sets):
            yield from self._attack(self._state, self._feasible_sets[self._state.norms_done])
        while self._follows_up and self._state.follow_ups_done < len(self._feasible_sets):
            feasible = self._feasible_sets[self._state.follow_ups_done]
            yield from self._follow_up(self._state, feasible)
        if self._setup.below is not None:
            yield from search_radii(self._radius_search(self._state, self._setup.below))

    def _problem(self, feasible: FeasibleSet, labels: Tensor) -> Problem:
        return Problem(feasible, self._setup.task.goal(labels, self._setup.model, self.chunk.first))

    def _plan(self, problem: Problem) -> Plan:
        setup = self._setup
        return plan_for(
            setup.effort, setup.precision, problem.goal, randomised=setup.model.randomised
        )

    def _check_clean(self) -> ChunkState:
        """Find out which samples the model gets right, and take over an earlier run's examples."""
        model, task, count = self._setup.model, self._setup.task, len(self.chunk.x)
        ledger = Ledger(broken_by=[None] * count)
        if self.chunk.number == 0:
            ledger.charge("clean", Cost(model.probing_passes))
        if model.randomised:
            reseed(int(derive(self._seeds[0], -1)), model.device)
        with ledger.charging("clean", model):
            labels = task.labels_for(model, self.chunk.x, self.chunk.y)
            problem = self._problem(self._feasible_sets[0], labels)
            verifier = Verifier.empty(problem)
            stricter = task.clean_goal(labels, model)
            verifier.verify_clean(model, replace(problem, goal=stricter or problem.goal))
            if stricter is not None:
                verifier.start_over(model, problem)
        ledger.credit("clean", indices(verifier.broken))
        found: dict[FindingKind, int] = {}
        if model.randomised:
            found["randomised"] = count
        if model.traits.returns == "warped":  # the searches follow the last layer instead
            found["head"] = count
        for rule, rows in problem.feasible.space.broken_rules(self.chunk.x).items():
            found |= {broken_rule(rule, self.chunk.first + row): 1 for row in rows}
        state = ChunkState(
            labels=labels,
            prediction=verifier.prediction.clone(),
            correct=~verifier.broken,
            clean_margin=verifier.margin.clone(),
            verifier=verifier,
            ledger=ledger,
            robust_up_to=torch.zeros_like(self._seeds, dtype=torch.float64),
            proved=~verifier.broken,
            finding_counts=found,
        )
        if self._earlier is not None:
            self._take_over(state, problem, self._earlier)
        return state

    def _take_over(self, state: ChunkState, problem: Problem, earlier: Evaluation) -> None:
        model, count, verifier = self._setup.model, len(earlier), state.verifier
        unbroken_radii, rows = earlier.unbroken_radii.cpu(), problem.samples[:count]
        was_broken = unbroken_radii < len(earlier.radii)
        state.ledger.costs = add_costs([earlier.stages, state.ledger.costs])
        if self._trusts_earlier:
            stored = replace(
                select(verifier, rows),
                examples=earlier.adversarial.to(verifier.examples.dtype),
                fooled=was_broken.float(),
                margin=earlier.margin,
                distance=earlier.distance,
                prediction=earlier.adversarial_prediction,
            )
            verifier.adopt(rows, stored)
            radii = state.robust_up_to.new_tensor([0, *earlier.radii])
            state.robust_up_to[rows] = radii[unbroken_radii.clamp_min(0)]
            state.finding_counts = dict(Counter(state.finding_counts) | earlier.finding_counts)
            if earlier.radii[-1] == self._setup.radii[-1]:
                state.audits = list(earlier.audits)
            state.proved[rows] &= earlier.proved.cpu() | ~self._is_settled(state)[rows]
        else:
            with state.ledger.charging("clean", model):
                for feasible in self._feasible_sets:
                    # The closest calls of a graded task are its examples.
                    has_example = was_broken | self._setup.task.is_graded
                    samples = indices(has_example & ~verifier.broken[rows])
                    within = replace(problem, feasible=feasible)
                    examples = select(earlier.adversarial, samples)
                    verifier.verify_inputs(model, within, samples, examples)
        for row in indices(verifier.broken[rows] & state.correct[rows]).tolist():
            state.ledger.broken_by[row] = earlier.broken_by[row]

    def _is_settled(self, state: ChunkState) -> Tensor:
        """Return a mask of the samples that an earlier run has left unbroken at this radius."""
        return (state.robust_up_to > 0) & (state.robust_up_to >= self._setup.radii[-1])

    def _attack(self, state: ChunkState, feasible: FeasibleSet) -> Work[None]:
        """Run the ensemble at the largest radius of one norm."""
        setup, model, verifier = self._setup, self._setup.model, state.verifier
        problem = self._problem(feasible, state.labels)
        plan = self._plan(problem)
        if self.chunk.number > 0:
            plan = replace(plan, audited_bound=None)
        is_settled = self._is_settled(state)
        if state.evidence is None:
            is_due = ~verifier.broken & ~is_settled & feasible.allows_change
            if state.norms_done and is_due.any():
                with state.ledger.charging("clean", model):
                    verifier.start_over(model, problem)
            state.evidence = first_evidence(model, problem, self._seeds, is_due, state.clean_margin)
        sweep = Sweep(model, problem, verifier, state.evidence, state.ledger)
        sweep.update_evidence()
        if setup.task.is_graded:
            yield from sweep.run(setup.worst_case(state.evidence, plan))
            found = setup.worst_case.count_findings(state.evidence)
        else:
            yield from sweep.run(setup.ensemble(state.evidence, plan))
            found = count_findings(state.evidence, plan)
        state.finding_counts = dict(Counter(state.finding_counts) | found)
        state.audits.append(audit_counts(state.evidence, is_rough=found["rough"] > 0))
        state.proved &= is_settled | verifier.proved
        if self._setup.below is not None:
            suspect = state.evidence.suspect | model.randomised
            state.distances = RadiusRecord.before_any_search(state.robust_up_to, suspect)
        state.evidence = None
        state.norms_done += 1

    @property
    def _follows_up(self) -> bool:
        """Whether the task's metrics need a further search. Distances have no such metrics."""
        below = self._setup.below
        return self._setup.task.follow_up is not None and not (below and below.is_exact)

    def _follow_up(self, state: ChunkState, feasible: FeasibleSet) -> Work[None]:
        setup, problem = self._setup, self._problem(feasible, state.labels)
        record = state.follow_up = state.follow_up or FollowUpRecord(
            predictions=state.prediction.clone(), margin=state.clean_margin.clone()
        )
        search = FollowUp(
            model=setup.model,
            problem=problem,
            verifier=state.verifier,
            is_right=state.correct,
            ledger=state.ledger,
            record=record,
            plan=self._plan(problem),
            seeds=self._seeds,
        )
        if setup.task.follow_up == "each margin":
            yield from search.attack_each_margin(setup.ensemble)
        else:
            yield from search.find_worst_cases(setup.worst_case)
        state.finding_counts = dict(Counter(state.finding_counts) | Counter(record.finding_counts))
        record.is_due = None
        state.follow_ups_done += 1

    def _radius_search(self, state: ChunkState, radii: Radii) -> RadiusSearch:
        assert state.distances is not None
        problem = self._problem(self._feasible_sets[-1], state.labels)
        return RadiusSearch(
            model=self._setup.model,
            problem=problem,
            nearest=state.verifier,
            ledger=state.ledger,
            record=state.distances,
            radii=radii,
            plan=self._plan(problem),
            policy=self._setup.ensemble,
            seeds=self._seeds,
            clean_margin=state.clean_margin,
            one_radius_at_a_time=self._setup.one_radius_at_a_time,
        )

    def start_from(self, earlier: Evaluation, *, trusted: bool) -> None:
        """Begin with the examples of a stored result for the chunk's first samples, or for all.

        Args:
            earlier: The stored result.
            trusted: Also take over the radii that left its samples unbroken. Otherwise its examples
                are verified again, and all its other samples are attacked again.
        """
        self._earlier, self._trusts_earlier = earlier, trusted

    @property
    def has_begun(self) -> bool:
        """Whether it has a state to save, and a result so far."""
        return self._state is not None

    @property
    def survivors(self) -> Tensor:
        """A mask of the samples with no example. A job's success counts before it is verified."""
        assert self._state is not None
        unbroken = ~self._state.verifier.broken
        for submission in self.submissions if self._state.evidence is not None else ():
            unbroken[submission.samples[submission.ranks.isposinf()]] = False
        return unbroken

    @property
    def share_done(self) -> float:
        """A guess at how much of the work is behind it. The number of rounds is not known."""
        assert self._state is not None
        jobs = sum(len(submission.jobs) for submission in self.submissions)
        within = sum(
            submission.started + submission.finished for submission in self.submissions
        ) / max(2 * jobs, 1)
        sweeps = len(self._feasible_sets) if self._setup.below is None else RADIUS_SWEEPS
        return 1 - math.pow(LEFT_AFTER_ROUND, (self._state.ledger.rounds + within) / sweeps)

    def state(self) -> dict[str, Any]:
        """Return the state as plain values and tensors. They change when the run goes on."""
        return {"state": to_plain(self._state)}

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from what ``state`` returned, whose tensors may lie on the host."""
        self._state = from_plain(saved["state"], self._feasible_sets[0].home)

    def result(self) -> Evaluation:
        """Return the chunk's result, or before it is done, its result so far."""
        assert self._state is not None
        state, setup, device = self._state, self._setup, self.chunk.x.device
        verifier, examples = state.verifier, state.verifier.examples.to(device)
        unbroken_radii = torch.zeros_like(self._seeds)
        found = Counter(state.finding_counts)
        if setup.below is not None:
            unbroken_radii = setup.below.count_below(
                broken_at(verifier, self._feasible_sets[-1].space.slack)
            )
            found |= Counter({} if state.distances is None else state.distances.finding_counts)
            if setup.below.is_exact:  # a closest call from that far away is of no use
                rows = indices(~verifier.broken).to(device)
                examples = examples.index_copy(0, rows, self.chunk.x[rows])
        unbroken_radii = unbroken_radii.where(verifier.broken, len(setup.radii)).where(
            state.correct, -1
        )
        breaks = Counter(stage for stage in state.ledger.broken_by if stage is not None)
        costs = add_costs([state.ledger.costs, dict.fromkeys(breaks, Cost())])
        earlier = self._earlier
        has_baselines = (
            self._trusts_earlier and earlier is not None and len(earlier) == len(examples)
        )
        result = Evaluation(
            norm=self._feasible_sets[-1].kind.name,
            radii=setup.radii,
            classes=setup.model.classes,
            labels=state.labels,
            prediction=state.prediction,
            unbroken_radii=unbroken_radii,
            broken_by=tuple(state.ledger.broken_by),
            adversarial=examples,
            adversarial_prediction=verifier.prediction,
            margin=verifier.margin,
            distance=verifier.distance,
            stages={name: replace(cost, broken=breaks[name]) for name, cost in costs.items()},
            finding_counts=found,
            audits=tuple(state.audits),
            baseline_counts=earlier.baseline_counts if earlier and has_baselines else {},
            proved=(
                state.proved & ~verifier.broken & (state.norms_done == len(self._feasible_sets))
            ),
            counted=self._problem(self._feasible_sets[-1], state.labels).goal.is_possible,
            task=setup.task,
            worst_prediction=(
                state.follow_up.predictions
                if state.follow_up
                else torch.zeros(len(examples), 0, device="cpu")
            ),
        )
        return mapped(lambda part: upload(part, device), result)
