"""Auto-Stochastic Frank-Wolfe: APGD's counterpart, for evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fw_plugins.attacks.base import Attack
from fw_plugins.attacks.run import Leg, Run
from fw_plugins.core.iterate import Iterate
from fw_plugins.core.loop import Observation, StopRule, stop_on_success
from fw_plugins.core.steps import Halving, Linear
from fw_plugins.errors import InputError

WIDEST_L1_BALL = 4.0
MOST_WIDE_LEGS = 7
RESTING_GAP = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class ASFW(Attack):
    """Retires a sample once it is misclassified, and otherwise returns its closest call."""

    steps: int = 100
    momentum: float = 0.25
    seed: int | None = 0
    step_size: float | None = None
    """Algorithm 4's initial step size. None takes one full step and goes on at 0.75."""
    rho: float = 0.75
    margin_share: float = 0.5
    """The share of the steps, at the end, that ascend the margin itself instead of ``loss``."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.margin_share < 1:
            raise InputError(
                f"margin_share must be at least 0 and below 1, but is {self.margin_share}."
            )
        self._halving()

    def _halving(self) -> Halving:
        if self.step_size is None:
            return Halving(rho=self.rho, first=1.0)
        return Halving(self.step_size, self.rho)

    def legs(self) -> list[Leg]:
        """Algorithm 4 on ``loss``, then the margin, whose maximum decides the prediction."""
        finish = int(self.steps * self.margin_share)
        main = Leg(self.steps - finish, self.loss, self._halving(), self.momentum)
        if finish == 0:
            return [main]
        if self.norm == "L1" and self.steps >= 5:
            return shrinking_legs(main, self.steps)
        return [main, Leg(finish, "margin", Linear(0.75), self.momentum)]

    def _search(self, run: Run, advance: Callable[[int], object]) -> None:
        run.ledger.offer_clean()
        for restart in range(self.n_restarts):
            follow(run, self.legs(), at_random=restart > 0, advance=advance)


def shrinking_legs(opening: Leg, steps: int) -> list[Leg]:
    """For L1: find the features that matter in a wider ball, and shrink it to eps.

    At eps itself the oracle keeps choosing the few features with the steepest gradient, and
    misses those that pay only once they have moved far.
    """
    first, last = steps // 12, steps * 3 // 10
    wide = steps - first - last
    count = min(MOST_WIDE_LEGS, wide)
    # The opening retires the easy samples, and solves a linear model.
    legs = [replace(opening, steps=first)] if first else []
    for index in range(count):
        share = wide // count + (index < wide % count)
        rule = Linear(1.0 if index == 0 else 0.4)
        widen = WIDEST_L1_BALL ** (1 - index / count)
        legs.append(replace(opening, steps=share, rule=rule, widen=widen))
    return [*legs, replace(opening, steps=last, loss="margin", rule=Linear(0.3))]


def follow(run: Run, legs: list[Leg], *, at_random: bool, advance: Callable[[int], object]) -> None:
    """Take the unsettled samples through the legs, repacking the batches between legs."""
    task, x = run.task, run.task.domain.x
    points = x.new_zeros((len(x), x[0].numel()), dtype=task.domain.dtype)
    lost = torch.zeros_like(run.blind)
    steps_done = 0
    for leg in legs:
        unsettled = run.ledger.unsettled()
        advance((len(x) - len(unsettled)) * leg.steps)
        for samples in _batches(run, unsettled):
            near = task.domain.around(samples, leg.widen)
            start = near.region.pull_inside(points[samples.to(x.device)].to(samples.device))
            if at_random and steps_done == 0:
                start = near.region.random_point()
            elif lost[samples].any():
                start = near.region.random_vertex().where(lost[samples, None], start)
            stop = _stop_rule(run, leg)
            solution = run.climb(samples, near, start, leg, steps_done=steps_done, stop=stop)
            points[samples.to(x.device)] = solution.point.to(x.device)
            lost[samples] = solution.blind  # a flat spot is left only by a jump
            advance(len(samples) * leg.steps)
        steps_done += leg.steps


def _batches(run: Run, unsettled: Tensor) -> tuple[Tensor, ...]:
    task = run.task
    if task.classifier.mixes_samples:
        return task.batches(task.all_rows)
    # Without padding a short batch wastes nothing, and smaller tensors stay in a CPU's cache.
    return task.pools(unsettled) if task.classifier.sizes else task.batches(unsettled)


def _stop_rule(run: Run, leg: Leg) -> StopRule | None:
    # Success in a wider ball does not count, and batch statistics need the batch kept whole.
    if leg.widen > 1 or run.task.classifier.mixes_samples:
        return None
    return _stop_at_rest if run.task.domain.threat.norm == "L2" else stop_on_success


def _stop_at_rest(step: int, seen: Observation, state: Iterate, vertex: Tensor) -> Tensor:
    """On a round ball a tiny gap puts the vertex at the point itself, so no step would move it."""
    at_rest = state.gap(vertex) < RESTING_GAP * seen.value.abs()
    return stop_on_success(step, seen, state, vertex) | at_rest
