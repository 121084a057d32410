"""One chunk's way through an evaluation, from its clean predictions to its result."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fw_plugins.core.devices import HOST, upload
from fw_plugins.core.random import derive
from fw_plugins.core.rows import indices, mapped, select
from fw_plugins.data.dataset import Chunk, counting_from
from fw_plugins.engine.jobs import Submission
from fw_plugins.errors import listing
from fw_plugins.evaluation.comparisons import Comparisons
from fw_plugins.evaluation.distances.radii import (
    Radii,
    RadiusRecord,
    RadiusSearch,
    broken_at,
    search_radii,
)
from fw_plugins.evaluation.ensemble.audit import audit_counts
from fw_plugins.evaluation.ensemble.finding_counts import count_findings
from fw_plugins.evaluation.ensemble.follow_up import FollowUp, FollowUpRecord
from fw_plugins.evaluation.ensemble.outside import (
    AUTOATTACK,
    OutsideAttack,
    autoattack_examples,
    member_examples,
    name_of,
    run_outside,
)
from fw_plugins.evaluation.ensemble.plan import Plan, plan_for
from fw_plugins.evaluation.ensemble.policy import ensemble
from fw_plugins.evaluation.ensemble.randomised import StochasticRecord, attack_randomised
from fw_plugins.evaluation.ensemble.sweep import Ledger, Sweep, Work, first_evidence
from fw_plugins.evaluation.ensemble.worst_case import WorstCase
from fw_plugins.evaluation.result.evaluation import Evaluation
from fw_plugins.evaluation.result.findings import GUESSED, FindingKind, broken_rule
from fw_plugins.evaluation.result.records import Cost, RunRecord, add_costs
from fw_plugins.evaluation.settings import EvaluationSettings
from fw_plugins.evaluation.state import ChunkState, from_plain, to_plain
from fw_plugins.models.isolation import reseed
from fw_plugins.models.model import Model
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.side_inputs import SideInputs
from fw_plugins.problem.verifier import Problem, Verifier

# For the progress bar: the share of what is left of a sweep that one more round usually leaves.
LEFT_AFTER_ROUND = 0.85
# The search over radii usually takes about as long as this many sweeps.
RADIUS_SWEEPS = 4


class ChunkRun:
    """One chunk under evaluation. ``_evaluate`` gives the order of its work.

    Attributes:
        chunk: The samples.
        submissions: The jobs that it waits for. The engine runs them beside those of other chunks.
        is_done: Whether it has no more work.
    """

    def __init__(
        self,
        chunk: Chunk,
        feasible_sets: Sequence[FeasibleSet],
        model: Model,
        settings: EvaluationSettings,
        run_samples: int | None = None,
    ) -> None:
        self.chunk, self._feasible_sets = chunk, feasible_sets
        self._side_inputs = SideInputs.of(chunk.side_inputs, len(chunk.x))
        self._run_samples = run_samples or chunk.first + len(chunk.x)
        self._model, self._settings, self._below = model, settings, settings.below
        attacks: list[tuple[str, OutsideAttack]] = [
            (name_of(member), partial(member_examples, member)) for member in settings.members
        ]
        if settings.effort == "reference":
            attacks.append((AUTOATTACK, autoattack_examples))
        outside = [(name, partial(run_outside, attack)) for name, attack in attacks]
        self._ensemble, self._has_outside = partial(ensemble, outside=outside), bool(outside)
        self._worst_case = WorstCase.of(settings.task, model, outside)
        self.submissions: list[Submission] = []
        self.is_done = False
        self._state: ChunkState | None = None
        self._earlier: Evaluation | None = None
        self._is_same_search = False
        positions = torch.arange(chunk.first, chunk.first + len(chunk.x), device="cpu")
        run_seed = derive(torch.full_like(positions, int(settings.seed) % 2**32), 0)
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
        """Do what the state still lacks: after a kill or a lack of memory, this starts again."""
        if self._state is None:
            with counting_from(self.chunk.first):
                self._state = self._check_clean()
        state, sets, below = self._state, self._feasible_sets, self._below
        if not state.is_searched:
            while state.norms_done < len(sets):
                yield from self._attack(state, sets[state.norms_done])
            # Distances have no metrics that would need a further search.
            follows_up = self._settings.task.follow_up and not self._settings.finds_distances
            while follows_up and state.follow_ups_done < len(sets):
                yield from self._follow_up(state, sets[state.follow_ups_done])
            if below is not None:
                yield from search_radii(self._radius_search(state, below))
            state.is_searched = True
        if self._settings.autoattack or self._settings.baselines:
            comparisons = Comparisons(
                settings=self._settings,
                model=self._model,
                chunk=self.chunk,
                problem=self._problem(sets[-1], state.labels),
                state=state,
                unbroken_radii=self._unbroken_radii,
            )
            comparisons.run_autoattack()
            comparisons.run_baselines()

    def _problem(self, feasible: FeasibleSet, labels: Tensor) -> Problem:
        goal = self._settings.task.goal(labels, self._model, self.chunk.first)
        return Problem(feasible, replace(goal, side_inputs=self._side_inputs))

    def _plan(self, problem: Problem) -> Plan:
        return plan_for(self._settings.effort, problem.goal, randomised=self._model.randomised)

    @property
    def _is_randomised(self) -> bool:
        """Whether the figures count draws. A graded task's count parts, by the usual draw."""
        return self._model.randomised and not self._settings.task.is_graded

    @property
    def _raises_every_margin(self) -> bool:
        """Whether no margin is too far from zero to matter."""
        return self._settings.task.is_graded or not self._settings.task.margin_decides

    def _run_policy(self, sweep: Sweep, plan: Plan) -> Work[None]:
        """Attack a sweep's samples in the way that suits the task and the model."""
        policy = self._worst_case if self._raises_every_margin else self._ensemble
        if self._is_randomised:
            state = self._state
            assert state is not None
            record = state.stochastic or StochasticRecord.of(sweep.problem, sweep.evidence, plan)
            state.stochastic = record
            yield from attack_randomised(sweep, plan, record, policy, has_outside=self._has_outside)
            state.stochastic = None
        else:
            sweep.update_evidence()
            yield from sweep.run(policy(sweep.evidence, plan))

    def _check_clean(self) -> ChunkState:
        """Find out which samples the model gets right, and take over an earlier run's examples."""
        model, task, count = self._model, self._settings.task, len(self.chunk.x)
        ledger = Ledger(broken_by=[None] * count)
        if self.chunk.number == 0:
            ledger.charge("clean", Cost(model.probing_passes))
        if model.randomised:
            reseed(int(derive(self._seeds[0], -1)), model.device)
        with ledger.charging("clean", model):
            with model.beside(self._side_inputs):
                labels = task.labels_for(model, self.chunk.x, self.chunk.y)
            problem = self._problem(self._feasible_sets[0], labels)
            verifier = Verifier.empty(problem, self._settings.draws)
            stricter = task.clean_goal(labels, model)
            goal = replace(stricter or problem.goal, side_inputs=self._side_inputs)
            verifier.verify_clean(model, replace(problem, goal=goal))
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
        if guessed := problem.feasible.space.guessed_columns:
            found[GUESSED + listing(guessed)] = count
        state = ChunkState(
            labels=labels,
            prediction=verifier.prediction.clone(),
            correct=~verifier.broken,
            clean_margin=verifier.margin.clone(),
            draws=torch.stack([1 - verifier.fooled, verifier.draws] * 2, 1)[
                :, : 4 * self._is_randomised
            ],
            verifier=verifier,
            ledger=ledger,
            robust_up_to=torch.zeros_like(self._seeds, dtype=torch.float64),
            proved=~verifier.broken,
            finding_counts=found,
        )
        if self._earlier is not None:
            self._keep_examples(state, problem, self._earlier)
        if (most := self._settings.max_passes) is not None:
            ledger.limit = most * count + (self._earlier.passes if self._earlier else 0)
        return state

    def _keep_examples(self, state: ChunkState, problem: Problem, earlier: Evaluation) -> None:
        """Take over a stored result's examples, and what it has settled. All else stays open."""
        verifier, rows = state.verifier, problem.samples[: len(earlier)]
        unbroken_radii = earlier.unbroken_radii.cpu()
        state.ledger.costs = add_costs([earlier.stages, state.ledger.costs])
        state.autoattack = earlier.autoattack
        if self._is_same_search:  # whose verifier has judged them already
            _adopt(verifier, earlier)
            if self._is_randomised:
                state.draws[rows] = earlier.draws
                verifier.fooled[rows], verifier.draws[rows] = (
                    1 - earlier.draws[:, 2],
                    earlier.draws[:, 3],
                )
            radii = state.robust_up_to.new_tensor([0, *earlier.radii])
            state.robust_up_to[rows] = radii[unbroken_radii.clamp_min(0)]
            state.proved[rows] &= earlier.proved.cpu() | ~self._is_settled(state)[rows]
            state.finding_counts = dict(Counter(state.finding_counts) | earlier.finding_counts)
            if earlier.radii[-1] == self._settings.radii[-1]:
                state.audits = list(earlier.audits)
            if len(earlier) == len(problem):
                state.baseline_counts = dict(earlier.baseline_counts)
        else:
            with state.ledger.charging("clean", self._model):
                for feasible in self._feasible_sets:
                    samples = indices(earlier.has_example.cpu() & ~verifier.broken[rows])
                    within, examples = replace(problem, feasible=feasible), earlier.adversarial
                    verifier.verify_inputs(self._model, within, samples, select(examples, samples))
        for row in indices(verifier.broken[rows] & state.correct[rows]).tolist():
            state.ledger.broken_by[row] = earlier.broken_by[row]

    def _is_settled(self, state: ChunkState) -> Tensor:
        """Return a mask of the samples that an earlier run has left unbroken at this radius."""
        return (state.robust_up_to > 0) & (state.robust_up_to >= self._settings.radii[-1])

    def _attack(self, state: ChunkState, feasible: FeasibleSet) -> Work[None]:
        """Run the ensemble at the largest radius of one norm."""
        model, verifier = self._model, state.verifier
        problem = self._problem(feasible, state.labels)
        plan = replace(self._plan(problem), run_samples=self._run_samples)
        is_settled = self._is_settled(state)
        if state.evidence is None:
            is_open = ~verifier.broken
            if self._is_randomised:  # whose mean accuracy counts the draws of every sample
                is_open = verifier.fooled < 1
                earlier = self._earlier if self._is_same_search else None
                if earlier is not None and earlier.radii[-1] >= self._settings.radii[-1]:
                    is_open[: len(earlier)] &= ~verifier.broken[: len(earlier)]
            is_due = is_open & ~is_settled & feasible.allows_change
            if state.norms_done and is_due.any():
                with state.ledger.charging("clean", model):
                    verifier.start_over(model, problem)
            state.evidence = first_evidence(model, problem, self._seeds, is_due, state.clean_margin)
        sweep = Sweep(model, problem, verifier, state.evidence, state.ledger)
        yield from self._run_policy(sweep, plan)
        if self._raises_every_margin:
            found = self._worst_case.count_findings(state.evidence, plan)
        else:
            found = count_findings(state.evidence, plan)
        if self._is_randomised:
            latest = torch.stack([1 - verifier.fooled, verifier.draws], 1)
            is_worst = (latest[:, 0] < state.draws[:, 2]) | (state.norms_done == 0)
            state.draws[is_worst, 2:] = latest[is_worst]
        state.finding_counts = dict(Counter(state.finding_counts) | found)
        state.audits.append(audit_counts(state.evidence, is_rough=found["rough"] > 0))
        state.proved &= is_settled | verifier.proved
        if self._below is not None:
            suspect = state.evidence.suspect | model.randomised
            state.distances = RadiusRecord.before_any_search(state.robust_up_to, suspect)
        state.evidence = None
        state.norms_done += 1

    def _follow_up(self, state: ChunkState, feasible: FeasibleSet) -> Work[None]:
        problem = self._problem(feasible, state.labels)
        record = state.follow_up = state.follow_up or FollowUpRecord(
            predictions=state.prediction.clone()
        )
        search = FollowUp(
            model=self._model,
            problem=problem,
            verifier=state.verifier,
            is_right=state.correct,
            ledger=state.ledger,
            record=record,
            plan=self._plan(problem),
            seeds=self._seeds,
        )
        if self._settings.task.follow_up == "each margin":
            yield from search.attack_each_margin(self._ensemble)
        else:
            goal = self._settings.task.worst_case_goal(problem.goal)
            yield from search.find_worst_cases(self._worst_case, goal)
        state.finding_counts = dict(Counter(state.finding_counts) | Counter(record.finding_counts))
        record.is_due = None
        state.follow_ups_done += 1

    def _radius_search(self, state: ChunkState, radii: Radii) -> RadiusSearch:
        assert state.distances is not None
        problem = self._problem(self._feasible_sets[-1], state.labels)
        return RadiusSearch(
            model=self._model,
            problem=problem,
            nearest=state.verifier,
            ledger=state.ledger,
            record=state.distances,
            radii=radii,
            plan=self._plan(problem),
            attack=self._run_policy,
            is_smooth=not any(state.finding_counts.values())
            and bool((~state.verifier.broken).any()),
            seeds=self._seeds,
            clean_margin=state.clean_margin,
            one_radius_at_a_time=self._settings.effort == "reference",
        )

    def _unbroken_radii(self, verifier: Verifier) -> Tensor:
        """Return the number of the radii that lie below each sample's example."""
        below = torch.zeros_like(self._seeds)
        if self._below is not None:
            slack = self._feasible_sets[-1].space.slack
            below = self._below.count_below(broken_at(verifier, slack))
        return below.where(verifier.broken, len(self._settings.radii))

    def start_from(self, earlier: Evaluation, *, is_same_search: bool) -> None:
        """Begin with the examples of a stored result for the chunk's first samples, or for all.

        Args:
            earlier: The stored result.
            is_same_search: Whether this very search made it, with at least this effort. Only then
                does a sample stay settled at the radii that left it unbroken.
        """
        self._earlier, self._is_same_search = earlier, is_same_search

    def add_comparisons_to(self, finished: Evaluation) -> None:
        """Take up the chunk's finished result as it is, so that only the comparisons run."""
        verifier = Verifier.empty(self._problem(self._feasible_sets[-1], finished.labels))
        _adopt(verifier, finished)
        self._state = ChunkState(
            labels=finished.labels,
            prediction=finished.prediction,
            correct=finished.unbroken_radii >= 0,
            draws=finished.draws,
            clean_margin=torch.full_like(finished.margin, torch.nan),  # only a search needs it
            verifier=verifier,
            ledger=Ledger(broken_by=list(finished.broken_by), costs=dict(finished.stages)),
            robust_up_to=torch.zeros_like(self._seeds, dtype=torch.float64),
            proved=finished.proved,
            finding_counts=dict(finished.finding_counts),
            audits=list(finished.audits),
            norms_done=len(self._feasible_sets),
            is_searched=True,
            autoattack=finished.autoattack,
            baseline_counts=dict(finished.baseline_counts),
        )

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
        sweeps = len(self._feasible_sets) if self._below is None else RADIUS_SWEEPS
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
        state, settings, device = self._state, self._settings, self.chunk.x.device
        verifier, examples = state.verifier, state.verifier.examples.to(device)
        if settings.finds_distances:  # a closest call from that far away is of no use
            rows = indices(~verifier.broken).to(device)
            examples = examples.index_copy(0, rows, self.chunk.x[rows])
        found = Counter(state.finding_counts)
        found |= Counter({} if state.distances is None else state.distances.finding_counts)
        if state.ledger.is_cut_short:
            found["cut short"] = int(verifier.open.sum())
        broken_by = state.ledger.broken_by
        if not settings.finds_distances:  # shortening an example breaks no sample
            broken_by = [state.ledger.first_broken_by.get(n, s) for n, s in enumerate(broken_by)]
        breaks = Counter(stage for stage in broken_by if stage is not None)
        costs = add_costs([state.ledger.costs, dict.fromkeys(breaks, Cost())])
        has_met_all_norms = state.norms_done == len(self._feasible_sets)
        no_follow_up = torch.zeros(len(examples), 0, device=HOST)
        result = Evaluation(
            norm=self._feasible_sets[-1].kind.name,
            radii=settings.radii,
            classes=self._model.classes,
            labels=state.labels,
            prediction=state.prediction,
            unbroken_radii=self._unbroken_radii(verifier).where(state.correct, -1),
            broken_by=tuple(broken_by),
            adversarial=examples,
            adversarial_prediction=verifier.prediction,
            margin=verifier.margin,
            distance=verifier.distance,
            stages={name: replace(cost, broken=breaks[name]) for name, cost in costs.items()},
            finding_counts=found,
            audits=tuple(state.audits),
            baseline_counts=dict(state.baseline_counts),
            proved=state.proved & ~verifier.broken & has_met_all_norms,
            counted=self._problem(self._feasible_sets[-1], state.labels).goal.is_possible,
            task=settings.task,
            record=RunRecord(threat=settings.threat_record()),
            draws=state.draws,
            worst_prediction=state.follow_up.predictions if state.follow_up else no_follow_up,
        )
        result = mapped(lambda part: upload(part, device), result)
        result = replace(result, autoattack=state.autoattack)
        return (
            result.with_inputs(self.chunk.x, self.chunk.names) if settings.is_reported else result
        )


def _adopt(verifier: Verifier, stored: Evaluation) -> None:
    """Give a verifier the verdicts that this same search has stored for its first samples."""
    rows = torch.arange(len(stored), device=HOST)
    verdicts = replace(
        select(verifier, rows),
        examples=stored.adversarial.to(verifier.examples.dtype),
        fooled=(stored.unbroken_radii < len(stored.radii)).float(),
        margin=stored.margin,
        distance=stored.distance,
        prediction=stored.adversarial_prediction,
    )
    verifier.adopt(rows, verdicts)
