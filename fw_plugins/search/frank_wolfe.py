"""The Frank-Wolfe step of every attack here: SFW, ASFW, the ensemble and training."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fw_plugins.core.rows import copy_where, mapped
from fw_plugins.core.step_rules import Linear, Shrinking, Stepper, StepRule, at_step, per_step
from fw_plugins.problem.feasible_set import FeasibleSet
from fw_plugins.problem.goals import LossName, pick
from fw_plugins.search.balance import Balance
from fw_plugins.search.search import Response, Search, State

# On a round ball, a gap below this share of the loss puts the vertex at the point itself.
RESTING_GAP = 1e-3
# A smoothed gradient soon sees nothing left, while the true one may add this share of its gain.
UNSEEN_SHARE = 0.1


@dataclass
class FrankWolfeState(State):
    """A pass over ``[B, D]`` costs about 1% of a small gradient, so unused parts are None."""

    stepper: Stepper
    sign: Tensor
    direction: Tensor
    gap: Tensor
    first_gain: Tensor
    scale: Tensor
    """For a damped gradient: what the first step gained, and how many gaps that was, at least 1."""
    balance: Balance | None
    has_gradient: Tensor
    not_finite: Tensor
    top_loss: Tensor
    top_point: Tensor | None
    top_direction: Tensor | None
    """Where the loss was highest, for a rule that rewinds."""
    ball: FeasibleSet | None
    radii: Tensor | None
    """For a rule that shrinks ``near`` down to ``ball``."""
    signs: Tensor | None
    """``[B, 2, D]``: the direction's signs and their absolute values, mixed as the vertices are."""


@dataclass(frozen=True, kw_only=True)
class FrankWolfe(Search[FrankWolfeState]):
    """Ascends the lead of each job's target class, or without one, ``loss``."""

    rule: StepRule = field(default_factory=Linear)
    loss: LossName = "margin"
    momentum: float = 0.0
    stops: bool = True
    """End a job once it succeeds or cannot move. Otherwise it takes every step."""
    backwards: bool = False
    """Go against the gradient, and still keep the highest margin."""
    absolute: bool = False
    """Raise the target's own score, or without one lower the label's, whatever the others do."""
    keeps_last: bool = False
    """Also report the last iterate, which the model has not seen."""
    distortion: bool = False

    has_gradient = True

    @property
    def _is_damped(self) -> bool:
        """Each layer of smoothed kinks shortens the gradient, so its gap promises too little."""
        return "relu" in self.surrogates

    def shared_part(self) -> "FrankWolfe":
        if type(self.rule) is not Linear:
            return self
        return replace(self, steps=0, rule=Linear(), backwards=False)

    def start(self, state: State) -> FrankWolfeState:
        point, value, ball, radii = state.point, state.margin, None, None
        if isinstance(self.rule, Shrinking):
            ball, radii = state.near, per_step(self.rule.radii(self.steps), value)
            state.near = mapped(torch.clone, ball).widened(radii[:, :1])
        is_joint = state.goal.is_joint
        return FrankWolfeState(
            **state.shared(),
            stepper=self.rule.start(self.steps, value),
            sign=torch.full_like(value, -1 if self.backwards else 1),
            direction=torch.zeros_like(point),
            gap=torch.zeros_like(value),
            first_gain=torch.zeros_like(value),
            scale=torch.ones_like(value),
            balance=Balance.over(self._conditions(state, state.leads)) if is_joint else None,
            has_gradient=torch.zeros_like(state.done),
            not_finite=torch.zeros_like(state.done),
            top_loss=value.clone(),
            top_point=point.clone() if self.rule.rewinds else None,
            top_direction=torch.zeros_like(point) if self.rule.rewinds else None,
            ball=ball,
            radii=radii,
            signs=point.new_zeros(len(point), 2, point.shape[1]) if self.distortion else None,
        )

    def propose(self, state: FrankWolfeState) -> Tensor:
        return state.point[None]

    def losses(self, state: FrankWolfeState, logits: Tensor) -> Tensor:
        target = state.target[:, 0]
        if self.absolute:
            lowered = -pick(logits, state.goal.labels)
            return lowered.where(target < 0, pick(logits, target.clamp_min(0)))[:, None]
        loss = state.goal.loss(self.loss, logits)
        if state.radii is not None:  # inside eps, the margin decides
            loss = loss.where(at_step(state.radii, state.step) > 1, state.goal.margin(logits))
        conditions = self._conditions(state, logits)
        aimed = conditions[:, 0] if state.balance is None else state.balance.weakest(conditions)
        loss = loss.where(target < 0, aimed)
        return (state.sign * loss)[:, None]

    def update(self, state: FrankWolfeState, points: Tensor, answer: Response) -> None:
        running = ~state.done
        is_inside = running if state.radii is None else at_step(state.radii, state.step) == 1
        loss = self.losses(state, answer.logits[0])[:, 0].to(state.gap.dtype)
        self._average(state, answer.gradients[0])
        if self.stops:
            state.observe(points, answer, is_inside)

        if self._is_damped:
            self._calibrate(state, loss)
        is_top = loss > state.top_loss
        state.top_loss = loss.where(is_top, state.top_loss)
        size, stalled = state.stepper.advance(state.step, loss, state.top_loss)
        if stalled is not None:
            for now, top in (
                (state.point, state.top_point),
                (state.direction, state.top_direction),
            ):
                assert top is not None
                copy_where(is_top, now, top)
                copy_where(stalled & running, top, now)

        move = state.near.region.vertex(state.direction, state.point).sub_(state.point)
        gap = torch.linalg.vecdot(move, state.direction)
        size = (size * running)[:, None]
        state.point.addcmul_(move, size)  # x <- x + gamma (v - x)

        if self._is_damped:
            gap = (state.scale * gap).maximum(UNSEEN_SHARE * state.first_gain)
        state.gap = gap.where(running, state.gap)
        if state.balance is not None:
            state.balance.advance(self._conditions(state, answer.logits[0]), size[:, 0], gap)
        if state.signs is not None:
            signs = state.direction.sign()
            state.signs[:, 0].lerp_(signs, size)
            state.signs[:, 1].lerp_(signs.abs_(), size)
        state.count_step(self._is_finished(state, loss) & is_inside)
        if state.ball is not None and state.radii is not None:
            wide = state.ball.widened(at_step(state.radii, state.step)[:, None])
            state.near = replace(wide, clean=state.near.clean, mask=state.near.mask)
            copy_where(running, wide.region.pull_inside(state.point), state.point)

    def _calibrate(self, state: FrankWolfeState, loss: Tensor) -> None:
        gain, is_due = (loss - state.top_loss).nan_to_num(0, 0, 0), (state.step == 1) & ~state.done
        state.first_gain = gain.where(is_due, state.first_gain)
        state.scale = (gain / state.gap).nan_to_num(1, 1, 1).clamp_min(1).where(is_due, state.scale)

    def _conditions(self, state: State, logits: Tensor) -> Tensor:
        return state.goal.conditions(logits, state.target.clamp_min(0))

    def _average(self, state: FrankWolfeState, gradient: Tensor) -> None:
        """``m <- beta m + (1 - beta) g``, rescaled to a mean so that the gap keeps its units."""
        weight = (1 - self.momentum) / (1 - self.momentum ** (state.step + 1).to(gradient.dtype))
        state.direction.lerp_(gradient, weight[:, None])
        length = torch.linalg.vector_norm(state.direction, dim=1)
        state.has_gradient = state.has_gradient | ((length > 0) & ~state.done)
        state.not_finite = state.not_finite | ~(length.isfinite() | state.done)
        state.direction.nan_to_num_(0.0, 1.0, -1.0)

    def _is_finished(self, state: FrankWolfeState, loss: Tensor) -> Tensor:
        if not self.stops:
            return state.done
        is_hopeless = (loss + state.slack * state.gap < 0) & state.slack.isfinite()
        if self._is_damped:  # until the scale is known
            is_hopeless &= state.step > 0
        is_stuck = ~state.has_gradient & (state.step > 0)  # a single mean of draws may cancel
        finished = state.fooled | is_stuck | is_hopeless
        if state.near.space.norm == "L2":
            is_final = state.has_gradient & ((self.strength(state) == 0) | (not self.surrogates))
            finished |= (state.gap < RESTING_GAP * loss.abs()) & is_final
        return finished

    def measures(self, state: FrankWolfeState) -> dict[str, Tensor]:
        """``blind``: the gradient was not finite at some step, or zero at every step."""
        found = {"gap": state.gap, "blind": state.not_finite | ~state.has_gradient}
        if state.signs is not None:
            mixed, support = state.signs.square().sum(2).sqrt().unbind(1)
            found["distortion"] = (mixed / support).nan_to_num(0.0)
        return found | ({"last": state.point} if self.keeps_last else {})
