"""The ensemble as a sequence of stages. docs/method.md gives the same sequence as pseudocode.

A stage sees ``[samples, K]`` margins. It knows no classes, no norms and no names of methods.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fw_plugins.core.rows import indices
from fw_plugins.evaluation.ensemble.audit import audit
from fw_plugins.evaluation.ensemble.estimates import on_plateau
from fw_plugins.evaluation.ensemble.evidence import Evidence
from fw_plugins.evaluation.ensemble.methods import (
    absolute_score_jobs,
    full_asfw_jobs,
    unmasking_surrogates,
)
from fw_plugins.evaluation.ensemble.plan import Plan
from fw_plugins.evaluation.ensemble.schedule import schedule
from fw_plugins.evaluation.ensemble.stage import Stage, call, once, run_jobs
from fw_plugins.evaluation.ensemble.surrogates import (
    attack_through_guides,
    ensemble_methods,
    find_obstacles,
    gradient_methods,
)
from fw_plugins.evaluation.ensemble.targets import (
    attack_far_side,
    attack_sets_of_targets,
    attack_targets_in_reach,
    break_easy_samples,
)
from fw_plugins.models.model import Model
from fw_plugins.models.wrapping import estimator_of
from fw_plugins.problem.verifier import Problem, Verifier

BatchAttack = Callable[[Model, Problem, Verifier, Tensor], object]
"""Work with a loop of its own, which hands the verifier its examples for the given samples."""


def ensemble(
    evidence: Evidence, plan: Plan, outside: Sequence[tuple[str, BatchAttack]] = ()
) -> Stage[None]:
    """Attack one chunk at one radius, from the cheapest search to the dearest.

    Args:
        evidence: What is known of the samples. The stages add to it.
        plan: The budgets and thresholds.
        outside: Further attacks for the survivors, each with its stage's name.
    """
    yield from solve_if_possible(evidence, plan)
    yield from attack_constrained_rows(evidence, plan)
    yield from break_easy_samples(evidence, plan)
    yield from attack_targets_in_reach(evidence, plan)
    yield from attack_sets_of_targets(evidence, plan)
    yield from attack_far_side(evidence, plan)
    yield from find_obstacles_and_plateaus(evidence, plan)
    yield from attack_through_guides(evidence, plan)
    yield from schedule(evidence, plan, ensemble_methods)
    yield from attack_far_side_unmasked(evidence, plan)
    yield from attack_absolute_scores(evidence, plan)
    yield from run_asfw_where_gap_fails(evidence, plan)
    yield from audit(evidence, plan)
    for number, (name, attack) in enumerate(outside):
        yield from attack_in_batches(evidence, f"outside {number}", name, attack)


@once
def solve_if_possible(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Break or prove the samples of a model that an exact solver can read."""

    def solve(model: Model, problem: Problem, verifier: Verifier, samples: Tensor) -> None:
        may_be_read = (
            problem.feasible.space.has_constraints or estimator_of(model.module) is not None
        )
        if may_be_read and model.side_inputs is None:
            from fw_plugins.tables import solve_exactly

            reason = solve_exactly(model, problem, verifier, samples)
            evidence.unsolved = reason or evidence.unsolved

    yield from attack_in_batches(evidence, "solver", "exact solver", solve)


@once
def find_obstacles_and_plateaus(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Record which operations need a surrogate, and which samples' margins have levelled off."""
    yield from find_obstacles(evidence, plan)
    evidence.plateau = on_plateau(evidence, plan)


@once
def attack_far_side_unmasked(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Search the far side of a curved margin again, if a surrogate has lifted a mask since."""
    kinds = unmasking_surrogates(evidence, gradient_methods(evidence, plan))
    if evidence.traits.is_curved and kinds:
        yield from attack_far_side(evidence, plan, kinds)


@once
def attack_constrained_rows(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Search a table's categories, whole numbers and rules with an exact oracle."""

    def search(model: Model, problem: Problem, verifier: Verifier, samples: Tensor) -> None:
        if problem.feasible.space.has_constraints:
            from fw_plugins.tables import search_table

            is_responsive = search_table(model, problem, verifier, samples)
            # A large forest responds to any change too, but only in steps.
            evidence.responsive[samples] = is_responsive & (evidence.unsolved is None)

    yield from attack_in_batches(evidence, "table", "table search", search)


@once
def attack_absolute_scores(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Look for the successes that no margin leads to, where the model's output allows any."""
    if (jobs := absolute_score_jobs(evidence, plan)) is not None:
        yield from run_jobs("random restarts", jobs)


@once
def run_asfw_where_gap_fails(evidence: Evidence, plan: Plan) -> Stage[None]:
    """Call no sample with an untrusted gap unbroken until it has survived a full run of ASFW."""
    if (jobs := full_asfw_jobs(evidence, plan, gradient_methods(evidence, plan))) is not None:
        yield from run_jobs("full ASFW", jobs)


def attack_in_batches(evidence: Evidence, key: str, name: str, attack: BatchAttack) -> Stage[None]:
    """Run an attack on the unbroken samples, one batch to a round, so that a kill loses little.

    Args:
        evidence: What is known of the samples.
        key: The name of the attack's record, which no other attack shares.
        name: The name that its cost is booked under.
        attack: The attack.
    """
    record = evidence.of(key)

    def attack_batch(model: Model, problem: Problem, verifier: Verifier) -> Tensor:
        batch = indices(evidence.unbroken & ~record.has_run(0))[: model.batch_size]
        attack(model, problem, verifier, batch)
        return batch

    while (evidence.unbroken & ~record.has_run(0)).any():
        batch = yield from call(name, attack_batch)
        record.add_gains(0, batch, torch.zeros_like(evidence.margin[batch]))
