"""The training attack's search: Frank-Wolfe on the training's own objective."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from fw_plugins.problem.goals import Goal, LossName
from fw_plugins.search.frank_wolfe import FrankWolfe, FrankWolfeState
from fw_plugins.search.search import Response
from fw_plugins.training.objectives import Objective, cross_entropy

# A divergence from the clean logits is flat at the clean point. This much cross-entropy with the
# predicted class chooses the first vertex there, since the oracle ignores scale. It is too little
# to weigh on the second.
TIE_BREAK = 1e-3


@dataclass(frozen=True, kw_only=True)
class TrainingGoal(Goal):
    shares: Tensor
    clean_logits: Tensor
    """The first step fills them in."""
    value: Tensor
    """The objective at the last point that the model has seen."""

    def loss(self, name: LossName, logits: Tensor) -> Tensor:
        """Cross-entropy. For a hard label, in the form whose gradient cannot underflow."""
        is_hard = self.shares.amax(1) == 1
        return super().loss(name, logits).where(is_hard, cross_entropy(logits, self.shares))


@dataclass(frozen=True, kw_only=True)
class Ascent(FrankWolfe):
    objective: Objective | None
    loss: LossName = "ce"
    stops: bool = False

    def values(self, state: FrankWolfeState, logits: Tensor) -> Tensor:
        shares = cast(TrainingGoal, state.goal).shares
        if self.objective is None:
            return cross_entropy(logits, shares)
        return self.objective(logits, _clean_logits(state, logits), shares)

    def losses(self, state: FrankWolfeState, logits: Tensor) -> Tensor:
        if self.objective is None:
            return state.goal.loss("ce", logits)[:, None]
        values = self.values(state, logits)
        if self.objective.reads_clean:
            doubt = Goal(logits.argmax(1)).loss("ce", logits)
            values = values + TIE_BREAK * (state.step == 0) * doubt
        return values[:, None]

    def update(self, state: FrankWolfeState, points: Tensor, answer: Response) -> None:
        goal, logits = cast(TrainingGoal, state.goal), answer.logits[0]
        goal.clean_logits.copy_(_clean_logits(state, logits))
        goal.value.copy_(self.values(state, logits).detach())
        super().update(state, points, answer)


def _clean_logits(state: FrankWolfeState, logits: Tensor) -> Tensor:
    known = cast(TrainingGoal, state.goal).clean_logits.to(logits.dtype)
    return logits.detach().where((state.step == 0)[:, None], known)
